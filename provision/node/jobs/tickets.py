"""The queue on this node, or its copy of another node's.

Tickets are on disk, but their renewal times are not. A ticket without one starts to age when the queue is next used.
A reboot therefore renews them all, and a copy starts to age only when this node has taken the queue over.
"""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, Mapping, Sequence

from provision.node.jobs import disks
from provision.node.jobs.local_node import LocalNode
from provision.shared import paths
from provision.shared.errors import GpufabError
from provision.shared.protocol.jobs import ticket_order

QUEUE = f"{paths.STATE}/queue.json"
_RENEWED = f"{paths.RUNTIME}/queue.json"
_UNSAVED = f"{paths.RUNTIME}/queue-unsaved.json"  # takes the place of QUEUE while the disk is full
_TAKEOVER_SECONDS = 60  # the least life of a ticket without a renewal time, whose job may have to move to another node


def _read(node: LocalNode) -> dict[str, Any]:
    return node.read_record(_UNSAVED) or node.read_record(QUEUE) or {"issued": 0, "tickets": []}


def _write(queue: Mapping[str, Any], node: LocalNode) -> None:
    try:
        node.write_record(QUEUE, queue)
    except OSError as error:
        if error.errno not in disks.FULL:
            raise
        node.write_record(_UNSAVED, queue)
    else:
        node.remove(_UNSAVED)


def _renewal_time(ticket: Mapping[str, Any], saved: Mapping[str, float], now: float) -> float:
    grace: float = max(_TAKEOVER_SECONDS - ticket["seconds"], 0)
    return saved.get(ticket["job"], now + grace)


@contextlib.contextmanager
def _open_queue(node: LocalNode, renewing: Sequence[str] = ()) -> Iterator[dict[str, Any]]:
    """The queue without its expired tickets. Changes to it are saved, and the jobs `renewing` count as alive."""
    with node.lock("queue"):
        before = _read(node)
        now = node.clock.boot_time()
        saved = node.read_record(_RENEWED)
        renewed = {ticket["job"]: _renewal_time(ticket, saved.get("at", {}), now) for ticket in before["tickets"]}
        unexpired = [ticket for ticket in before["tickets"] if now - renewed[ticket["job"]] < ticket["seconds"]]
        queue = {**before, "tickets": unexpired}
        yield queue
        if queue != before or node.exists(_UNSAVED):
            _write(queue, node)
        # `at` decides when a ticket expires. `here` has only the times at which the job itself renewed it here.
        here = {job: time for job, time in saved.get("here", {}).items() if job in renewed}
        just_renewed = dict.fromkeys(renewing, now)
        times = {"at": {**renewed, **just_renewed}, "here": {**here, **just_renewed}}
        if times != saved:
            node.write_record(_RENEWED, times)


def waiting(node: LocalNode) -> list[dict[str, Any]]:
    if not _read(node)["tickets"]:
        return []
    with _open_queue(node) as queue:
        return list(queue["tickets"])


def renewed_here(node: LocalNode) -> list[dict[str, Any]]:
    """The tickets of the jobs that use this node's queue, without mere copies. Reading them makes no copy age."""
    times, now = node.read_record(_RENEWED).get("here", {}), node.clock.boot_time()
    tickets = _read(node)["tickets"] if times else []
    return [ticket for ticket in tickets if ticket["job"] in times and now - times[ticket["job"]] < ticket["seconds"]]


def renew(requests: Sequence[Mapping[str, Any]], node: LocalNode, after: int = 0) -> list[dict[str, Any]]:
    """A job that has no number takes one, which is higher than `after`. Returns all tickets."""
    with _open_queue(node, [request["job"] for request in requests]) as queue:
        queue["issued"] = max(queue["issued"], after)
        by_job = {ticket["job"]: ticket for ticket in queue["tickets"]}
        for request in requests:
            known = by_job.get(request["job"], request)
            if list(request["term"]) < list(known.get("term", ())):  # a replaced coordinator, back from a partition
                continue
            number = known["number"] or queue["issued"] + 1
            by_job[request["job"]] = {**request, "number": number}
            queue["issued"] = max(queue["issued"], number)
        queue["tickets"] = sorted(by_job.values(), key=ticket_order)
        return list(queue["tickets"])


def with_all_names(tickets: Sequence[Mapping[str, Any]], node: LocalNode) -> list[dict[str, Any]]:
    """Jobs from before and after a rename know a node by different names, yet must wait their turn for it."""
    entries = node.read_record(paths.POLICY_RECORD).get("nodes", ()) if tickets else ()
    renamed = [[entry["name"], *entry["former_names"]] for entry in entries if entry["former_names"]]
    synonyms = {name: names for names in renamed for name in names}

    def widen(names: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(other for name in names for other in synonyms.get(name, [name])))

    return [{**ticket, **{key: widen(ticket.get(key, ())) for key in ("nodes", "silent")}} for ticket in tickets]


def keep_copies(tickets: Sequence[Mapping[str, Any]], node: LocalNode) -> None:
    """`tickets` are all that the queue has up to the last of them, so any other copy before that is out of date."""
    with node.lock("queue"):
        queue = _read(node)
        last, jobs = tickets[-1]["number"], {ticket["job"] for ticket in tickets}
        later = [ticket for ticket in queue["tickets"] if ticket["number"] > last and ticket["job"] not in jobs]
        _write({"issued": max(queue["issued"], last), "tickets": [*tickets, *later]}, node)
        node.write_record(_RENEWED, {**node.read_record(_RENEWED), "at": {}})


def drop_if_served(record: Mapping[str, Any], node: LocalNode) -> None:
    """The coordinator could not drop the ticket here if this node was down when the job left the queue."""
    has_started = record["attempts"] and not record["attempts"][-1]["outcome"]
    with contextlib.suppress(GpufabError):  # a damaged queue must not keep records from being stored
        if (record["outcome"] or has_started) and _read(node)["tickets"]:
            drop(record["spec"]["id"], node)


def drop(job: str, node: LocalNode) -> None:
    with node.lock("queue"):
        queue = _read(node)
        remaining = [ticket for ticket in queue["tickets"] if ticket["job"] != job]
        if remaining != queue["tickets"]:
            _write({**queue, "tickets": remaining}, node)
