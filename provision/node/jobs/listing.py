"""The jobs of which this node has a record. Only the records that the index of ended jobs lacks are read."""

from __future__ import annotations

import contextlib
from typing import Collection

from provision.node.jobs import ended_index, enrolment, store
from provision.node.jobs.local_node import THIS_NODE, LocalNode
from provision.shared import paths
from provision.shared.errors import GpufabError
from provision.shared.jobs.selection import Heading

_UNREADABLE = (GpufabError, KeyError, TypeError)  # one damaged record must not hide the others


def headings(node: LocalNode = THIS_NODE, updates_index: bool = False) -> dict[str, Heading]:
    """With `updates_index`, the index gains the ended jobs that it lacks, and loses those that have been pruned."""
    by_shard: dict[str, set[str]] = {shard: set() for shard in ended_index.SHARDS}
    for name in node.list_directory(paths.JOBS):
        by_shard.setdefault(name[-1], set()).add(name)
    # An older release resumes a job without taking it out of the index.
    active = {*node.list_directory(paths.COORDINATED_JOBS), *enrolment.jobs(node)}
    found: dict[str, Heading] = {}
    for shard, jobs in by_shard.items():
        indexed = ended_index.read(shard, node)
        unindexed = _read_headings((jobs - indexed.keys()) | (jobs & active), node)
        found.update(indexed)
        found.update(unindexed)
        pruned = indexed.keys() - jobs
        for job in pruned:
            del found[job]
        changed = [job for job, heading in unindexed.items() if indexed.get(job) != _if_ended(heading)]
        if updates_index and (changed or pruned):
            with contextlib.suppress(OSError):  # such as a read-only disk
                _update_index(shard, [*changed, *pruned], node)
    return found


def _if_ended(heading: Heading | None) -> Heading | None:
    return heading if heading and heading.state else None


def _read_headings(jobs: Collection[str], node: LocalNode) -> dict[str, Heading]:
    found = {}
    for job in sorted(jobs):
        with contextlib.suppress(*_UNREADABLE):
            if record := store.record(job, node):
                found[job] = ended_index.heading_of(record)
    return found


def _update_index(shard: str, jobs: Collection[str], node: LocalNode) -> None:
    """The records are read again under the lock, since a job may have been resumed meanwhile."""
    with ended_index.locked(node):
        indexed = ended_index.read(shard, node)
        for job in jobs:
            indexed.pop(job, None)
            with contextlib.suppress(*_UNREADABLE):
                record = store.saved_record(job, node)  # an end that is only in memory does not outlast a reboot
                if record and record["outcome"]:
                    indexed[job] = ended_index.heading_of(record)
        ended_index.write(shard, indexed, node)
