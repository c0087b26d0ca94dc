"""Where each output was last written, as its nodes and its job's witnesses know. This outlasts the job's record.

An output is given by its path here, since two inventories may have different project directories.
"""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import time
import zlib
from typing import Any, Mapping

from provision.node.jobs import listing, locks, store
from provision.shared import disk, paths
from provision.shared.errors import GpufabError
from provision.shared.jobs.outputs import names
from provision.shared.jobs.outputs.entry import FIRST_FORMAT, Entry


def _directory(parent: str) -> str:
    return f"{paths.STATE}/outputs/{zlib.crc32(os.fsencode(parent)):08x}"


def _stem(output: str) -> str:
    """The directories of a nested name get a suffix, so that the names `a` and `a.json/b` cannot collide."""
    root, name = names.split(output)
    return f"{_directory(root)}/{name.replace('/', '+/')}"


def _file(output: str) -> str:
    return f"{_stem(output)}.json"


def read(output: str) -> dict[str, Any]:
    entry = disk.read_record(_file(output))
    if not entry and os.path.isdir(paths.JOBS):
        return _entry_of_first_format(output)
    return entry


def write(output: str, entry: Mapping[str, Any]) -> None:
    with locks.lock("outputs"):
        if entry["epoch"] >= disk.read_record(_file(output)).get("epoch", FIRST_FORMAT):
            disk.write_record(_file(output), {**entry, "written": time.time()}, 0o600)


def remove(output: str) -> None:
    disk.remove(_file(output))


def entries(parent: str) -> list[dict[str, Any]]:
    return _entries_in(_directory(parent))


def overlapping(output: str) -> list[str]:
    """The names of the outputs that contain this one, or are inside it."""
    root, name = names.split(output)
    around = [parent for parent in names.parents(name) if read(f"{root}/{parent}")]
    return [*around, *(entry["name"] for entry in _entries_in(f"{_stem(output)}+"))]


def _entries_in(directory: str) -> list[dict[str, Any]]:
    records = []
    for path in sorted(glob.glob(f"{directory}/**/*.json", recursive=True)):
        with contextlib.suppress(GpufabError):
            records.append(disk.read_record(path))
    return list(filter(None, records))


def paths_of(spec: Mapping[str, Any]) -> set[str]:
    """The paths that a stored spec's output has on any of its nodes."""
    return {f"{host['workspace_dir']}/outputs/{spec['output']}" for host in spec["hosts"].values()}


def _entry_of_first_format(output: str) -> dict[str, Any]:
    """From the latest job of record format 1 that had this output. Those jobs kept no index."""
    jobs = _jobs_of_first_format(paths.JOBS, os.stat(paths.JOBS).st_mtime_ns).get(names.split(output)[1], ())
    for job in sorted(jobs, reverse=True):
        with contextlib.suppress(GpufabError):
            record = store.record(job)
            attempts = record.get("attempts", ())
            old_attempts = [attempt for attempt in attempts if attempt.get("epoch", FIRST_FORMAT) == FIRST_FORMAT]
            if old_attempts and output in paths_of(spec := record["spec"]):
                copies = [[part["node"]] for part in old_attempts[-1]["parts"]]
                return Entry(spec["output"], spec["owner"], job, FIRST_FORMAT, copies).raw()
    return {}


@functools.lru_cache(maxsize=1)
def _jobs_of_first_format(_jobs: str, _modified: int) -> dict[str, list[str]]:
    """By the name of their output. The arguments are only the cache's key."""
    by_name: dict[str, list[str]] = {}
    for job, heading in listing.headings().items():
        if heading.unregistered_output:
            by_name.setdefault(heading.unregistered_output, []).append(job)
    return by_name
