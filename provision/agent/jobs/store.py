"""What this node has on disk for jobs: their records, the highest term seen for each, and their code."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import json
import os
import re
import time
from typing import Any, Iterable, Iterator, Mapping, Sequence

from .. import disk, paths
from ..errors import Failure

SUPERSEDED = "another coordinator has taken over the job"
# Readers of format 1 crash on a field that they do not know, but pass over a newer format. New fields need no format 3.
RECORD_FORMAT = 2
ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}")


def clock() -> float:
    """The node's one clock for leases: nobody can set it, and it runs on through a suspend."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


@contextlib.contextmanager
def turn(name: str) -> Iterator[None]:
    """One agent at a time on this node."""
    for folder in (paths.RUNTIME, f"{paths.RUNTIME}/turns"):
        os.makedirs(folder, 0o700, exist_ok=True)
    with open(f"{paths.RUNTIME}/turns/{name}", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def jobs() -> list[str]:
    return sorted(path.split("/")[-2] for path in glob.glob(f"{paths.JOBS}/*/record.json"))


def record(job: str) -> dict[str, Any]:
    return disk.read_record(f"{paths.job(job)}/record.json", RECORD_FORMAT)


def spec_has(job: str, key: str, value: str) -> bool:
    """Most records need not be parsed to say no."""
    text = disk.read(f"{paths.job(job)}/record.json") or ""
    return f'"{key}": {json.dumps(value)}' in text and record(job)["spec"].get(key) == value


def term(job: str) -> list[Any]:
    return list(disk.read_record(f"{paths.job(job)}/term.json").get("term", [0, ""]))


def admit(job: str, offered: Sequence[Any]) -> None:
    """Refuse a term lower than one seen before, and remember a higher one. Call it in the job's turn."""
    known = term(job)
    if list(offered) < known:
        raise Failure(SUPERSEDED)
    if list(offered) > known:
        os.makedirs(paths.JOBS, 0o700, exist_ok=True)
        disk.write_record(f"{paths.job(job)}/term.json", {"term": offered})


def keep(new: Mapping[str, Any]) -> None:
    job = new["spec"]["id"]
    admit(job, new["term"])
    old = record(job)
    if not old or (old["term"], old["revision"]) < (list(new["term"]), new["revision"]):
        disk.write(f"{paths.job(job)}/record.json", disk.record_text(new, RECORD_FORMAT))


def archive(job: str) -> str:
    """The snapshot as the submitter packed it, in the directory code/."""
    return f"{paths.job(job)}/parcel.tar.gz"


def receive_archive(job: str, chunks: Iterable[bytes]) -> None:
    draft = f"{archive(job)}.{os.getpid()}"
    try:
        with open(draft, "wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, archive(job))
    finally:
        disk.remove(draft)
