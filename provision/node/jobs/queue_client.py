"""A job's place in the queue, as its coordinator keeps it.

The queue is on the first of `spec.queue_nodes` that answers. The others hold copies of the tickets, and a job keeps
its number when it moves between them. The queue decides only the order of jobs: claims keep them off each other's GPUs.
"""

from __future__ import annotations

from typing import Sequence

from provision.node.jobs.peers import PeerPool
from provision.shared.jobs import queries
from provision.shared.jobs.placement import Shortage
from provision.shared.jobs.record import Record
from provision.shared.jobs.spec import Spec
from provision.shared.protocol.call import Call, Json
from provision.shared.protocol.jobs import Jobs, TicketRequest


def copy_to_backups(peers: PeerPool, spec: Spec, queue_node: str, tickets: Sequence[Json]) -> None:
    """`tickets` are the first of those on `queue_node`."""
    backups = spec.queue_nodes[spec.queue_nodes.index(queue_node) + 1 :]
    peers.ask(backups, lambda _: Call(Jobs.copy_tickets, tickets=tickets))


class QueueClient:
    def __init__(self, record: Record, peers: PeerPool) -> None:
        self._record = record
        self._spec = record.spec
        self._peers = peers
        self._copied_from = ""  # the node that had the queue when the other nodes last got a copy
        self.node = self._spec.queue  # the one that last answered

    def waiting(self) -> list[Json]:
        """All tickets, for a job that has none."""
        answer = queries.ask_queue(self._peers.ask, self._spec.queue_nodes, Call(Jobs.queue))
        return answer[1] if answer else []

    def renew(self, ticket: TicketRequest) -> list[Json]:
        """Join the queue, or stay in it. Returns the tickets that are ahead of the job's."""
        spec, record = self._spec, self._record
        # The queue's node does not know the numbers that another has issued in its absence.
        after = 0 if record.ticket else max((other["number"] for other in self.waiting()), default=0)
        call = Call(Jobs.renew_tickets, tickets=[ticket], after=after)
        answer = queries.ask_queue(self._peers.ask, spec.queue_nodes, call)
        if not answer:
            raise Shortage(queries.queue_is_down(spec.queue), "Check that node.", is_transient=True)
        self.node, tickets = answer
        position = [other["job"] for other in tickets].index(spec.id)
        record.ticket = tickets[position]["number"]
        if record.waiting_for and self._copied_from != self.node:  # a job that starts at once needs no copies
            self._copied_from = self.node
            copy_to_backups(self._peers, spec, self.node, tickets[: position + 1])
        return tickets[:position]

    def leave(self) -> None:
        record = self._record
        if record.ticket:
            holders = self._spec.queue_nodes if record.waiting_for or record.resumed else [self.node]
            self._peers.ask(holders, lambda _: Call(Jobs.drop_ticket, job=self._spec.id))
            record.ticket = None
            self._copied_from = ""
