"""What a running job is doing to its outputs on this node: which files are logs, and whether it may be saving."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import json
import os
import re
import time
from typing import Any, Collection, Iterator, Mapping, NamedTuple, Sequence

from provision.node.jobs.outputs.tree import Tree
from provision.node.system import docker
from provision.shared import disk, paths
from provision.shared.jobs.outputs.files import WEIGHTS, is_dispensable, is_log_by_name
from provision.shared.jobs.outputs.versions import DIRECTORY, FILE, OUTPUT, WORKDIR, Manifest, Version
from provision.shared.jobs.plan import CODE, container_name

_CHECKPOINT_PATH = re.compile(r"checkpoint|ckpt", re.IGNORECASE)
_RANK_VARIABLES = (b"RANK=", b"HOROVOD_RANK=", b"OMPI_COMM_WORLD_RANK=")


class Processes(NamedTuple):
    """The processes in the job's container."""

    problem: str  # empty if all of the job is alive and running
    ranks: list[int]  # their process ids
    writing: dict[str, bool]  # the outputs that are open for writing, and whether only to append


class LogFinder:
    """Tells logs from checkpoints: a log has a log's name, or is text that has only been appended to for a while."""

    def __init__(self) -> None:
        self._growing: dict[str, tuple[float, int, bytes]] = {}  # since when, the size, and the first bytes
        self._known_logs: set[str] = set()

    def find(
        self,
        tree: Tree,
        files: Mapping[str, Version],
        writing: Mapping[str, bool],
        patterns: Sequence[str],
        quiet: float,
    ) -> set[str]:
        logs = set()
        for path, version in files.items():
            if is_log_by_name(path, patterns) or (
                version.kind == FILE and version.is_changed and self._acts_as_log(tree, path, version, writing, quiet)
            ):
                logs.add(path)
        return logs

    def _acts_as_log(self, tree: Tree, path: str, version: Version, writing: Mapping[str, bool], quiet: float) -> bool:
        if WEIGHTS.fullmatch(path) or _CHECKPOINT_PATH.search(os.path.basename(path)):
            return False
        since, size, start = self._growing.get(path, (time.monotonic(), -1, b""))
        if size == version.size and path not in writing:
            return path in self._known_logs
        first, last = _sample(tree.real(path))
        is_text = b"\0" not in first and last in (b"\n", b"\r", b"") and bool(first or path in writing)
        if not (is_text and version.size >= size and first.startswith(start)):
            since = time.monotonic()
            self._known_logs.discard(path)
        elif writing.get(path) or time.monotonic() - since >= max(quiet / 2, 5):
            self._known_logs.add(path)
        self._growing[path] = (since, version.size, first)
        return path in self._known_logs


def _sample(real: str) -> tuple[bytes, bytes]:
    """A file's first block, and its last line break if that is near its end."""
    try:
        with open(real, "rb") as file:
            first = file.read(4096)
            file.seek(max(os.fstat(file.fileno()).st_size - 4096, 0))
            end = file.read(4096)
    except OSError:
        return b"\0", b""
    return first, b"\n" if b"\n" in end or b"\r" in end else end[-1:]


def written(manifest: Manifest, state: Mapping[str, Any], logs: Collection[str]) -> dict[str, Version]:
    """The files that the attempt has created or changed, except logs."""
    baseline = state["baseline"]
    return {
        path: version
        for path, version in manifest.files.items()
        if path not in logs and version.id != baseline.get(path, {}).get("id")
    }


def checkpoint_key(written: Mapping[str, Version], deleted: Sequence[str], patterns: Sequence[str]) -> str:
    """A hash that changes whenever a file other than a log does. Empty if none has changed in this attempt."""
    deleted = [path for path in deleted if not is_log_by_name(path, patterns)]
    if not deleted and all(version.kind == DIRECTORY for version in written.values()):
        return ""
    ids = sorted(version.id for version in written.values())
    return hashlib.sha256(json.dumps([ids, sorted(deleted)]).encode()).hexdigest()


def is_idle(manifest: Manifest, patterns: Sequence[str]) -> bool:
    """Whether the job could continue without this copy, and lose only logs."""
    changed = {
        path: version
        for path, version in manifest.files.items()
        if version.is_changed and not is_dispensable(path, patterns)
    }
    return not checkpoint_key(changed, manifest.deleted, patterns)


def processes(job: str, output_in_container: str) -> Processes:
    """Call this as root."""
    state = (docker.container(container_name(job)) or {}).get("State") or {}
    if not state.get("Pid") or state.get("Paused") or _is_ending(job):
        return Processes("not all of the job's ranks are running", [], {})
    roots = {f"{CODE}/": WORKDIR, f"{output_in_container}/": OUTPUT}
    parent_of = {}
    with_rank = set()
    problem = ""
    writing: dict[str, bool] = {}
    for pid in _container_pids(state["Pid"]):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            status, parent = (disk.read(f"/proc/{pid}/stat") or ") X 0").rpartition(")")[2].split()[:2]
            parent_of[pid] = int(parent)
            if status in "Tt":
                problem = "a process of the job is paused"
            with open(f"/proc/{pid}/environ", "rb") as file:
                if any(variable.startswith(_RANK_VARIABLES) for variable in file.read().split(b"\0")):
                    with_rank.add(pid)
            for name, appends in _open_for_writing(pid):
                for root, top in roots.items():
                    if name.startswith(root):
                        path = f"{top}/{name[len(root) :]}"
                        writing[path] = appends and writing.get(path, True)
    # A rank's own children come and go, and those that it has left behind are init's.
    ranks = sorted(pid for pid in with_rank if parent_of[pid] not in (*with_rank, state["Pid"]))
    return Processes(problem, ranks, writing)


def _is_ending(job: str) -> bool:
    """Whether the job was told to stop, its launcher has exited, or a rank has failed."""
    run = f"{paths.running_job(job)}/run"
    if os.path.exists(f"{run}/stop") or os.path.exists(f"{run}/launcher"):
        return True
    return any(json.loads(disk.read(path) or "{}").get("code") for path in glob.glob(f"{run}/*.exit"))


def _container_pids(init: int) -> Iterator[int]:
    namespaces = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            namespaces[int(name)] = os.readlink(f"/proc/{name}/ns/pid")
    return (pid for pid, namespace in namespaces.items() if namespace == namespaces.get(init))


def _open_for_writing(pid: int) -> Iterator[tuple[str, bool]]:
    """Each path in the container, and whether it is opened to append.

    Nothing here touches the files, which may be on a hung mount.
    """
    for handle in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            link = f"/proc/{pid}/fd/{handle}"
            if os.lstat(link).st_mode & 0o200 and (name := os.readlink(link)).startswith("/"):
                flags = re.search(r"flags:\s*(\d+)", disk.read(f"/proc/{pid}/fdinfo/{handle}") or "")
                yield name, bool(flags and int(flags[1], 8) & os.O_APPEND)
    for mapped in re.finditer(r" .w.s \S+ \S+ \d+ +(/.*)", disk.read(f"/proc/{pid}/maps") or ""):
        yield mapped[1], False
