"""The jobs for which this node stands by, to take them over or to report them as lost.

An enrolment is a file in /run, since it holds the job's secrets. After a reboot it is made again, without them.
"""

from __future__ import annotations

import contextlib
from typing import Any, Iterable, Mapping

from provision.node.jobs import release_units, store, units
from provision.node.jobs.local_node import LocalNode
from provision.shared import paths
from provision.shared.errors import GpufabError
from provision.shared.jobs.record import Record
from provision.shared.protocol.jobs import Reservation, Standby

_RESERVATIONS = f"{paths.RUNTIME}/reservations.json"
_RESERVATION_MARGIN_SECONDS = 120  # beyond the time for which a takeover waits for the other nodes to boot


def _file(job: str) -> str:
    return f"{units.ENROLMENTS}/{job}.json"


def _name_file(job: str) -> str:
    """Holds the name that the job's record has for this node."""
    return f"{paths.job(job)}/standby.json"


def enrol(job: str, name: str, secrets: Mapping[str, str] | None, node: LocalNode) -> None:
    """`secrets` is None after a reboot. The caller holds the job's lock."""
    with contextlib.suppress(OSError):  # with a full disk, the node stands by only until it reboots
        if not node.exists(_name_file(job)):
            node.write_record(_name_file(job), {"node": name})
        node.wake_at_boot(job, True)
    with release_units.running(units.STANDBY, node):
        node.write_record(_file(job), {"agent": node.agent_id(), "node": name, "secrets": secrets}, mode=0o600)


def name_in_record(job: str, node: LocalNode) -> str:
    return str(node.read_record(_name_file(job)).get("node", ""))


def jobs(node: LocalNode) -> list[str]:
    return [path[len(units.ENROLMENTS) + 1 : -len(".json")] for path in node.glob(_file("*"))]


def read(job: str, node: LocalNode) -> dict[str, Any]:
    return node.read_record(_file(job))


def update(job: str, node: LocalNode, **fields: Any) -> None:
    with node.lock(job):
        current = read(job, node)
        if current and any(current.get(name) != value for name, value in fields.items()):
            node.write_record(_file(job), {**current, **fields}, mode=0o600)


def is_own(job: str, node: LocalNode) -> bool:
    """Whether it is this release that stands by for the job here."""
    return bool(read(job, node).get("agent") == node.agent_id())


def withdraw(job: str, node: LocalNode) -> None:
    node.wake_at_boot(job, False)
    node.remove(_file(job))


def can_continue(record: Record, enrolment: Mapping[str, Any], node: LocalNode) -> bool:
    """Whether this node has all that it needs to take the job over, given a quorum."""
    has_secrets = set(record.spec.secrets) <= set(enrolment["secrets"] or ())
    return record.may_continue and has_secrets and node.exists(store.archive(record.spec.id))


def state(job: str, raw_record: Mapping[str, Any], node: LocalNode) -> Standby:
    enrolment = read(job, node)
    if not (enrolment and raw_record):
        return ""
    if enrolment.get("reported_term") == list(raw_record["term"]):
        return "reported"
    is_ready = not enrolment.get("is_blocked") and can_continue(Record.parse(raw_record), enrolment, node)
    return "ready" if is_ready else "watching"


def reserve_after_boot(jobs: Iterable[str], node: LocalNode) -> None:
    """Keep the slots of interrupted jobs that will restart, so that the queue does not take them first."""
    if node.exists(_RESERVATIONS):
        return
    reserved = []
    for job in jobs:
        with contextlib.suppress(GpufabError, KeyError, TypeError):  # one damaged record must not hide the others
            reserved += _reservations_of(Record.parse(store.record(job, node)), node)
    node.write_record(_RESERVATIONS, {"jobs": reserved})


def _reservations_of(record: Record, node: LocalNode) -> list[dict[str, Any]]:
    spec = record.spec
    if record.outcome or record.starts_afresh or not record.may_continue or spec.secrets or spec.avoids_gpus:
        return []
    until = node.clock.boot_time() + spec.restart_seconds + _RESERVATION_MARGIN_SECONDS
    return [
        {
            "attempt": len(record.attempts),
            "until": until,
            "claim": Reservation(job=spec.id, owner=spec.owner, slots=part.ranks, gpus=part.gpus, ports=[]),
        }
        for part in record.attempts[-1].parts
        if part.node == name_in_record(spec.id, node)
    ]


def reservations(node: LocalNode) -> list[Reservation]:
    """A reservation ends when its job restarts or ends, or after a while."""
    valid = []
    for reserved in node.read_record(_RESERVATIONS).get("jobs", ()):
        if node.clock.boot_time() < reserved["until"]:
            record = store.record(reserved["claim"]["job"], node)
            if record and not record["outcome"] and len(record["attempts"]) == reserved["attempt"]:
                valid.append(reserved["claim"])
    return valid
