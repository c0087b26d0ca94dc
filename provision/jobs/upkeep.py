"""Listing jobs, dropping old ones, and draining nodes."""

import time
from typing import Any

from provision.jobs.roster import Known, Roster


def describe(known: Known) -> dict[str, Any]:
    record, spec = known.record, known.record.spec
    parts = record.attempts[-1].parts if record.attempts else ()
    why_lost = f"no word from its coordinator on {record.lead}" if known.state == "lost" else ""
    return {
        "id": spec.id,
        "state": known.state,
        "attempt": max(len(record.attempts), 1),
        "user": spec.owner,
        "script": spec.script,
        "launcher": spec.launcher,
        "image": spec.image,
        "np": sum(part.ranks for part in parts) or spec.np,
        "nodes": {part.node: {"ranks": part.ranks, "gpus": part.gpus, "ports": part.ports} for part in parts},
        "ticket": record.ticket,
        "submitted": record.submitted,
        "started": record.attempts[0].started if parts else None,
        "ended": record.ended,
        "exit_code": record.outcome and record.outcome.code,
        "message": record.outcome.message if record.outcome else why_lost or record.preparing or record.waiting_for,
        "hook_error": record.hook_error,
        "backend": "ssh",
    }


def prune(roster: Roster, days: float, everyones: bool, check: bool) -> list[str]:
    """Remove the records, logs and code of jobs that ended more than `days` ago. Outputs stay."""
    jobs = [job for job in roster.look() if everyones or roster.is_owner(job.record)]
    old = [job.record.spec.id for job in jobs if job.record.ended and job.record.ended <= time.time() - days * 86400]
    if old and not check:
        roster.report(roster.ask(roster.answering(), "forget", lambda _: {"jobs": old})[1])
    return old


def drain(roster: Roster, node: str, reason: str, undo: bool) -> dict[str, Any]:
    with roster.fleet.blaming(node):
        by = "" if undo else roster.user(node)
        return dict(roster.call(node, "drain", by=by, reason=reason))
