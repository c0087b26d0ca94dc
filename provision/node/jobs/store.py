"""What this node has on disk for jobs: their records, the highest term seen for each, and their code."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from provision.node.jobs import disks, ended_index
from provision.node.jobs.local_node import THIS_NODE, LocalNode
from provision.shared import paths
from provision.shared.errors import Superseded

# Readers of format 1 crash on a field that they do not know, but skip a newer format. New fields need no format 3.
RECORD_FORMAT = 2


def jobs(node: LocalNode = THIS_NODE) -> list[str]:
    return sorted(path.split("/")[-2] for path in node.glob(f"{paths.JOBS}/*/record.json"))


def saved_record(job: str, node: LocalNode) -> dict[str, Any]:
    return node.read_record(f"{paths.job(job)}/record.json", RECORD_FORMAT)


def record(job: str, node: LocalNode = THIS_NODE) -> dict[str, Any]:
    saved = saved_record(job, node)
    if saved and not saved.get("outcome") and (end := node.read_record(unsaved_end(job), RECORD_FORMAT)):
        return max(saved, end, key=lambda copy: (copy["term"], copy["revision"]))
    return saved


def unsaved_end(job: str) -> str:
    """Where an ended job's record is kept if the disk is full. Without it, the job would look lost."""
    return f"{paths.RUNTIME}/ended/{job}.json"


def term(job: str, node: LocalNode) -> list[Any]:
    return list(node.read_record(f"{paths.job(job)}/term.json").get("term", [0, ""]))


def admit(job: str, offered: Sequence[Any], node: LocalNode) -> None:
    """Refuse a term lower than one seen before, and remember a higher one. The caller holds the job's lock."""
    highest = term(job, node)
    if list(offered) < highest:
        raise Superseded("another coordinator has taken over the job")
    if list(offered) > highest:
        node.make_private_directory(paths.JOBS)
        node.write_record(f"{paths.job(job)}/term.json", {"term": offered})


def save(new: Mapping[str, Any], node: LocalNode) -> None:
    job = new["spec"]["id"]
    admit(job, new["term"], node)
    old = record(job, node)
    if not old or (old["term"], old["revision"]) < (list(new["term"]), new["revision"]):
        try:
            with ended_index.replacing(old, new, node):
                node.write_record(f"{paths.job(job)}/record.json", new, version=RECORD_FORMAT)
        except OSError as error:
            if not (error.errno in disks.FULL and new["outcome"]):
                raise
            node.write_record(unsaved_end(job), new, version=RECORD_FORMAT, mode=0o600)


def archive(job: str) -> str:
    """The snapshot as the submitter packed it, in the directory code/."""
    return f"{paths.job(job)}/parcel.tar.gz"
