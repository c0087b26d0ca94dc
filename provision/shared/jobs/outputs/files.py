"""Identifying the files of an output, on a node or in the directory that they are fetched to."""

from __future__ import annotations

import fnmatch
import hashlib
import os
import re
import stat
from typing import Any, Sequence

from provision.shared.jobs.outputs.versions import DIRECTORY, FILE, LINK, Version

CHUNK = 1 << 20


SET_ASIDE = "set-aside"
_LOG_NAME = re.compile(
    r".*\.(log(\.\d+)?|out|err|wandb|lock)"
    r"|.*tfevents.*|(.*[._-])?(logs?|stdout|stderr|metrics|heartbeat)([._-][^/]*)?",
    re.IGNORECASE,
)
# They change as often as logs do, but they may be what the job is run for.
_DATA_NAME = re.compile(r".*\.(jsonl|csv|tsv|png|jpg|svg|html|db|db-journal|db-wal|db-shm)", re.IGNORECASE)
_TRACKER_DIRECTORIES = {"wandb", "mlruns", "swanlog", ".aim", ".neptune"}
WEIGHTS = re.compile(r".*\.(pt|pth|bin|ckpt|safetensors|distcp|npz|npy|pkl|pickle|h5|keras|msgpack|tar|index|data-.*)")


def kind_of(status: os.stat_result) -> str:
    """Empty for a socket, a pipe or a device."""
    return {stat.S_IFREG: FILE, stat.S_IFLNK: LINK, stat.S_IFDIR: DIRECTORY}.get(stat.S_IFMT(status.st_mode), "")


def signature(status: os.stat_result) -> list[Any]:
    """The signature differs after any write: a program can set a file's mtime, but not its ctime."""
    if stat.S_ISDIR(status.st_mode):
        return [DIRECTORY]
    return [kind_of(status), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def file_digest(real: str) -> str:
    kind = kind_of(os.lstat(real))
    if kind == DIRECTORY:
        return DIRECTORY
    if kind == LINK:
        return f"{LINK} {os.readlink(real)}"
    digest = hashlib.sha256()
    with open(real, "rb") as file:
        while chunk := file.read(CHUNK):
            digest.update(chunk)
    return digest.hexdigest()


def is_log_by_name(path: str, patterns: Sequence[str]) -> bool:
    """Whether the file is no part of a checkpoint."""
    name = os.path.basename(path)
    return is_dispensable(path, patterns) or bool(_DATA_NAME.fullmatch(name) and not WEIGHTS.fullmatch(name))


def is_dispensable(path: str, patterns: Sequence[str]) -> bool:
    """Whether the file's name shows that it is only a log, so that a job can go on without it."""
    *directories, name = path.split("/")
    inner = path.partition("/")[2]
    if any(fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(inner, pattern) for pattern in patterns):
        return True
    if WEIGHTS.fullmatch(name):
        return False
    return bool(_LOG_NAME.fullmatch(name)) or not _TRACKER_DIRECTORIES.isdisjoint([*directories, name])


def replica_path(version: Version) -> str:
    """Where a replica stores this version, as a path for `Tree.real`."""
    return f"replica/files/{version.id}"
