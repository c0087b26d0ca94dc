"""Requests to many nodes that both a controller and a coordinator send, each over its own channels."""

from __future__ import annotations

from typing import Any, Iterable, Mapping, Sequence, TypedDict

from provision.shared.errors import GpufabError
from provision.shared.jobs import drains
from provision.shared.jobs.offers import Offer, offer
from provision.shared.jobs.spec import Spec
from provision.shared.protocol.call import Answers, Ask, Call, Json
from provision.shared.protocol.jobs import Jobs, Survey, ticket_order
from provision.shared.text import list_some

MARKER = ".gpufab-shared-"


def survey(ask: Ask, spec: Spec, names: Iterable[str]) -> tuple[list[Offer], Answers[Survey]]:
    mounts = [mount[0] for mount in spec.mounts]

    def request(name: str) -> Call[Survey]:
        return Call(Jobs.survey, user=spec.hosts[name].user, mounts=mounts, project=spec.hosts[name].workspace_dir)

    replies, errors = ask(names, request)
    orders = drains.newest_orders(reply.get("drain_orders", {}) for reply in replies.values())
    offers = []
    for name, reply in replies.items():
        if name in orders:  # the node itself refuses claims until it has received the end of a drain
            reply["drain"] = reply["drain"] or drains.in_force({}, reply["drain_orders"], orders[name])
        try:
            if not reply["images"]:
                raise GpufabError("the node has no training image", "Run `gpufab bootstrap` (admins only).")
            offers.append(offer(spec, name, reply))
        except GpufabError as failure:
            errors[name] = failure
    return offers, (replies, errors)


class _Marker(TypedDict):
    path: str
    user: str


def _marker(spec: Spec, name: str) -> _Marker:
    return {"path": f"{spec.checkpoints_on(name)}/{MARKER}{spec.id}", "user": spec.hosts[name].user}


def nodes_sharing_checkpoints(ask: Ask, spec: Spec, anchor: str | None, names: Sequence[str]) -> list[str]:
    """Those of `names` that see the job's marker in their checkpoint directory, once `anchor` has created it.

    The marker stays, so that a node that comes back without its mount can be told from the others.
    """
    if anchor:
        _, errors = ask([anchor], lambda name: Call(Jobs.mark, **_marker(spec, name), present=True))
        if error := errors.get(anchor):
            raise GpufabError(f"{anchor}: {error.cause}", error.fix)
    sees_marker, _ = ask(names, lambda name: Call(Jobs.sees, **_marker(spec, name)))
    return [name for name in sees_marker if sees_marker[name]]


def unmark(ask: Ask, spec: Spec, anchor: str) -> None:
    ask([anchor], lambda name: Call(Jobs.mark, **_marker(spec, name), present=False))


def ask_queue(ask: Ask, names: Sequence[str], call: Call[list[Json]]) -> tuple[str, list[Json]] | None:
    """Send `call` to the first of the queue's nodes that answers. Returns that node and all tickets, or None.

    The tickets include those that are being renewed on the later nodes, by jobs that have not yet found the first one
    to be back, or cannot reach it.
    """
    if not names:
        return None
    first = names[0]
    replies, _ = ask(names, lambda name: call if name == first else Call(Jobs.tickets_renewed_here))
    answering = [name for name in names if name in replies]
    if first not in answering:
        return ask_queue(ask, answering, call)
    by_job: dict[str, Json] = {}
    for name in answering:
        for ticket in replies[name]:
            by_job.setdefault(ticket["job"], ticket)
    return first, sorted(by_job.values(), key=ticket_order)


def competing(tickets: Sequence[Json], spec: Spec, names: Iterable[str]) -> list[Json]:
    """The tickets that wait for the same kind of slot as the job, on any of these nodes."""
    nodes = set(names)
    same_kind = [ticket for ticket in tickets if ticket.get("on_gpus", spec.on_gpus) == spec.on_gpus]
    return [ticket for ticket in same_kind if nodes.intersection(ticket["nodes"])]


def reserved_nodes(tickets: Sequence[Mapping[str, Any]]) -> set[str]:
    """The nodes that are reserved for these waiting jobs."""
    return {name for ticket in tickets for name in ticket["nodes"]}


def queue_is_down(node: str) -> str:
    return f"{node}, which has the queue, does not answer"


def describe_tickets(tickets: Sequence[Mapping[str, Any]]) -> str:
    named = (f"ticket {ticket['number']} (job {ticket['job']} of {ticket['owner']})" for ticket in tickets)
    return list_some(named, 3)
