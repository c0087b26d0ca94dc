"""The index of the jobs that have ended, which spares readers their records.

It is only a cache: a job that it lacks is looked up in its record. A job leaves it before its record is replaced, and
enters it afterwards, so a crash between the two writes never hides an unfinished job.
"""

from __future__ import annotations

import contextlib
from typing import Any, ContextManager, Iterator, Mapping

from provision.node.jobs.local_node import LocalNode
from provision.shared import paths
from provision.shared.errors import GpufabError
from provision.shared.jobs.outputs.entry import FIRST_FORMAT
from provision.shared.jobs.selection import Heading

SHARDS = "0123456789abcdef"  # by an id's last digit, so that a job's end rewrites only a small file


def _file(shard: str) -> str:
    return f"{paths.JOBS}/.ended-{shard}.json"


def locked(node: LocalNode) -> ContextManager[None]:
    """Held from reading or writing a record until the index agrees with it."""
    return node.lock("ended")


def heading_of(record: Mapping[str, Any]) -> Heading:
    spec = record["spec"]
    is_unregistered = any(attempt.get("epoch", FIRST_FORMAT) == FIRST_FORMAT for attempt in record["attempts"])
    return Heading(
        submitted=int(record["submitted"] * 1e6),
        ended=int((record["ended"] or 0) * 1e6),
        state=record["outcome"]["state"] if record["outcome"] else "",
        owner=spec["owner"],
        name=spec.get("name", ""),
        unregistered_output=spec["output"] if is_unregistered else "",
    )


def read(shard: str, node: LocalNode) -> dict[str, Heading]:
    """Empty if the file is missing, damaged, or of a newer format."""
    try:
        columns = node.read_record(_file(shard))
        rows = zip(*(columns[field] for field in Heading._fields))
        return dict(zip(columns["jobs"], map(Heading._make, rows)))
    except (GpufabError, KeyError, TypeError):
        return {}


def write(shard: str, headings: Mapping[str, Heading], node: LocalNode) -> None:
    """If the file cannot be written, as on a full disk, it is removed."""
    if headings:
        columns = dict(zip(Heading._fields, zip(*headings.values())))  # they are read much faster than rows
        with contextlib.suppress(OSError):
            node.write_record(_file(shard), {"jobs": list(headings), **columns})
            return
    node.remove_durably(_file(shard))


@contextlib.contextmanager
def replacing(old: Mapping[str, Any], new: Mapping[str, Any], node: LocalNode) -> Iterator[None]:
    """Surrounds the write of a job's record."""
    if old and not old.get("outcome") and not new.get("outcome"):
        yield
        return
    job = new["spec"]["id"]
    with locked(node):
        headings = read(job[-1], node)
        if headings.pop(job, None):
            write(job[-1], headings, node)
        yield
        if new.get("outcome"):
            write(job[-1], {**headings, job: heading_of(new)}, node)
