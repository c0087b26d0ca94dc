"""Listing jobs, and draining nodes."""

from collections.abc import Sequence
from typing import Any

from provision.jobs.ssh.client import JobClient, identify
from provision.jobs.ssh.follow import why_stranded
from provision.jobs.ssh.quarantine import leave_drain_order
from provision.jobs.ssh.rights import require_admin
from provision.jobs.summary import JobSummary, NodeShare
from provision.shared.fan_out import on_each
from provision.shared.jobs import masking
from provision.shared.jobs.view import JobView
from provision.shared.protocol.call import Answers, Call
from provision.shared.protocol.jobs import Jobs
from provision.shared.protocol.maintenance import Maintenance
from provision.ssh import UnreachableError

_MAX_POLL_SECONDS = 10


def summarize(job: JobView, is_own: bool = False) -> JobSummary:
    record = job.record
    spec = record.spec
    parts = record.attempts[-1].parts if record.attempts else ()
    return JobSummary(
        **vars(identify(record, is_own)),
        backend="ssh",
        state=job.state,
        attempt=max(len(record.attempts), 1),
        script=spec.script,
        launcher=spec.launcher,
        image=spec.image,
        np=sum(part.ranks for part in parts) or spec.np,
        max_np=spec.np,
        nodes={part.node: NodeShare(ranks=part.ranks, gpus=part.gpus, ports=part.ports) for part in parts},
        ticket=record.ticket,
        submitted=record.submitted,
        started=record.attempts[0].started if parts else None,
        ended=record.ended,
        exit_code=record.outcome.code if record.outcome else None,
        message=_message(job),
        arguments=masking.mask_arguments(spec.arguments),
        warning=record.warning if job.state == "running" else "",
        hook_error=record.hook_error,
        details={
            "output": spec.output,
            "replica": record.replica and {"taken": record.replica.taken, "nodes": record.replica.nodes},
            "replica_problem": record.replica_problem,
        },
    )


def _message(job: JobView) -> str:
    record = job.record
    if record.outcome:
        return record.outcome.message
    if job.is_orphaned and job.successors:
        return f"{job.successors[0]} is taking it over from {record.lead}"
    if job.is_stranded:
        return why_stranded(record)
    if job.state == "lost":
        return f"its coordinator on {record.lead} does not respond"
    return record.preparing or record.waiting_for


def drain(client: JobClient, node: str, reason: str, undo: bool) -> dict[str, Any]:
    """`held_by` names the nodes that keep the order, if the node itself is down."""
    with client.fleet.naming_node_in_errors(node):
        try:
            require_admin(client, "end a drain" if undo else "drain a node", node)
            by = "" if undo else client.user(node)
            return {**client.call(node, Call(Jobs.drain, by=by, reason=reason)), "held_by": []}
        except UnreachableError as error:
            if error.is_refusal:
                raise
            return {"jobs": [], "held_by": leave_drain_order(client, node, reason, undo)}


def drain_all(client: JobClient, patterns: Sequence[str], reason: str, undo: bool) -> Answers[dict[str, Any]]:
    """The patterns form one list, so that `gpu '!node3'` means what `gpu,!node3` does."""
    fleet = client.fleet
    names = [pattern for pattern in patterns if pattern in fleet.removed or pattern in fleet.aliases]
    if len(names) < len(patterns):
        names = [host.name for host in fleet.inventory.select(",".join(map(fleet.node_name, patterns)))]
    return on_each(names, lambda name: drain(client, name, reason, undo), client.clock)


def wait_until_idle(client: JobClient, nodes: Sequence[str], seconds: int | None) -> dict[str, list[str]]:
    """Returns the nodes that still have jobs after `seconds`, with those jobs. A silent node is asked again."""
    began = client.clock.monotonic()
    busy: dict[str, list[str]] = {name: [] for name in nodes}
    while True:
        claims, errors = client.ask(busy, lambda _: Call(Maintenance.running_jobs))
        busy = {name: claims.get(name, jobs) for name, jobs in busy.items() if name in errors or claims[name]}
        waited = client.clock.monotonic() - began
        if not busy or (seconds is not None and waited >= seconds):
            return busy
        client.clock.sleep(min(0.5 + waited / 60, _MAX_POLL_SECONDS))
