"""The queue on this node, or its copy of another node's.

Tickets are on disk, but their renewal times are not. A ticket without one counts as renewed when the queue is next
used. A reboot therefore renews them all, and a copy starts to age only when this node has taken the queue over.
"""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, Mapping, Sequence

from provision.node.jobs import disks
from provision.node.jobs.local_node import LocalNode
from provision.shared import paths
from provision.shared.errors import GpufabError

QUEUE = f"{paths.STATE}/queue.json"
_RENEWED = f"{paths.RUNTIME}/queue.json"
_UNSAVED = f"{paths.RUNTIME}/queue-unsaved.json"  # takes the place of QUEUE while the disk is full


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


@contextlib.contextmanager
def _open_queue(node: LocalNode, renewing: Sequence[str] = ()) -> Iterator[dict[str, Any]]:
    """The queue without its expired tickets. Changes to it are saved, and the jobs `renewing` count as alive."""
    with node.lock("queue"):
        before = _read(node)
        now = node.clock.boot_time()
        saved_renewals = node.read_record(_RENEWED).get("at", {})
        renewed = {ticket["job"]: saved_renewals.get(ticket["job"], now) for ticket in before["tickets"]}
        unexpired = [ticket for ticket in before["tickets"] if now - renewed[ticket["job"]] < ticket["seconds"]]
        queue = {**before, "tickets": unexpired}
        yield queue
        if queue != before or node.exists(_UNSAVED):
            _write(queue, node)
        renewed.update(dict.fromkeys(renewing, now))
        if renewed != saved_renewals:
            node.write_record(_RENEWED, {"at": renewed})


def waiting(node: LocalNode) -> list[dict[str, Any]]:
    if not _read(node)["tickets"]:
        return []
    with _open_queue(node) as queue:
        return list(queue["tickets"])


def renew(requests: Sequence[Mapping[str, Any]], node: LocalNode) -> list[dict[str, Any]]:
    """A job that has no number takes one. Returns all tickets."""
    with _open_queue(node, [request["job"] for request in requests]) as queue:
        by_job = {ticket["job"]: ticket for ticket in queue["tickets"]}
        for request in requests:
            number = by_job.get(request["job"], request)["number"] or queue["issued"] + 1
            by_job[request["job"]] = {**request, "number": number}
            queue["issued"] = max(queue["issued"], number)
        # Two nodes may have issued the same number, so the job's id settles a tie.
        queue["tickets"] = sorted(by_job.values(), key=lambda ticket: (ticket["number"], ticket["job"]))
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
        node.remove(_RENEWED)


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
