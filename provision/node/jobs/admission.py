"""Getting slots for a job's next attempt: the queue, the survey, the placement and the claims."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Collection, Mapping, Sequence

from provision.node.jobs.peers import PeerPool, Silent
from provision.node.jobs.queue_client import QueueClient
from provision.shared.clock import Clock
from provision.shared.errors import GpufabError
from provision.shared.jobs import queries
from provision.shared.jobs.launchers import LAUNCHERS
from provision.shared.jobs.offers import Offer
from provision.shared.jobs.placement import Allocation, Shortage, could_fit, place
from provision.shared.jobs.plan import NodePlan, container_name
from provision.shared.jobs.record import Record
from provision.shared.protocol.call import Ask, Call, Json
from provision.shared.protocol.jobs import Awaited, Claim, Jobs, NodePolicy, TicketRequest, UnderTerm
from provision.shared.text import counted, inflect, list_some

_EXCLUDE_SECONDS = 60
_WATCH_SECONDS = 0.2
_WATCH_SECONDS_PER_NODE = 0.005


class NoQuorum(Shortage):
    """Too few witnesses answer to rule out that another coordinator is at work."""


class Admission:
    def __init__(
        self, record: Record, peers: PeerPool, clock: Clock, likely: Sequence[str], ask_surveys: Ask | None = None
    ) -> None:
        self._record = record
        self._spec = record.spec
        self._peers = peers
        self._clock = clock
        self._job_and_term: UnderTerm = {"job": self._spec.id, "term": record.term}
        self._even = LAUNCHERS[self._spec.launcher].even
        # Where the job fitted a moment ago. These nodes are surveyed first, unless the job needs to know its spares.
        self._likely = () if self._spec.max_restarts else likely
        self._ask_surveys = ask_surveys or peers.ask
        self._claimants: dict[str, set[str]] = {}  # by node, at the last survey
        self._jobs_ahead: set[str] = set()
        self._excluded: dict[str, tuple[float, GpufabError]] = {}
        self._pool: Sequence[Offer] = ()  # the nodes that were available to the job at the last survey
        self.queue = QueueClient(record, peers)
        self.awaited = Awaited(nodes=list(record.sharers or self._spec.candidates), silent=[])
        self.can_park = False  # after a shortage: whether the job can leave its wait to the queue watcher
        self.claimed_nodes: list[str] = []  # the nodes on which the job has a claim
        self.preferred: Sequence[str] = ()  # the nodes that have its outputs

    def exclude(self, errors: Mapping[str, GpufabError]) -> None:
        """Avoid these nodes for a while. A node that answers but fails, as with a full disk, would be chosen again."""
        until = self._clock.monotonic() + _EXCLUDE_SECONDS
        self._excluded.update({name: (until, error) for name, error in errors.items()})

    def excluded(self) -> dict[str, GpufabError]:
        return {name: error for name, (until, error) in self._excluded.items() if self._clock.monotonic() < until}

    def find(self, queues: bool, yields: bool) -> list[Allocation]:
        """Where the job could start now. Raises Shortage if it cannot start anywhere.

        With `queues`, the job takes or renews a ticket. With `yields`, it leaves queued jobs the nodes that they need.
        """
        self._peers.ask(self.claimed_nodes, lambda _: Call(Jobs.hold, **self._job_and_term))
        self.can_park = False
        self._claimants, self._jobs_ahead = {}, set()
        ahead = self.queue.renew(self.ticket()) if queues else []
        if yields and not queues and not self._likely:
            ahead = self.queue.waiting()
        self._jobs_ahead = {ticket["job"] for ticket in ahead}
        return self.find_behind(ahead, queues)

    def find_behind(self, ahead: Sequence[Json], queues: bool) -> list[Allocation]:
        """As `find`, given the tickets that are ahead of the job's."""
        try:
            return self._place_behind(ahead, queues)
        except Shortage:
            self.can_park = queues and not self.is_first_in_line(ahead)
            raise

    def is_first_in_line(self, ahead: Sequence[Json]) -> bool:
        """Whether the job waits for a node that no earlier job does. Only one job for each node can be."""
        reserved = queries.reserved_nodes(queries.competing(ahead, self._spec, self.awaited["nodes"]))
        return not reserved.issuperset(self.awaited["nodes"]) and not self._with_same_output(ahead)

    def _with_same_output(self, tickets: Sequence[Json]) -> list[Json]:
        output = self._spec.outputs_on(self._spec.queue)
        return [ticket for ticket in tickets if ticket.get("output") == output]

    def _place_behind(self, ahead: Sequence[Json], queues: bool) -> list[Allocation]:
        if queues and (earlier := self._with_same_output(ahead)):
            self.yield_nodes()
            raise Shortage(f"job {earlier[-1]['job']} is ahead of it, with the same output", "", is_transient=True)
        # A node that has just come back goes to the earlier job, which may not have noticed yet.
        same_kind = [ticket for ticket in ahead if ticket.get("on_gpus") == self._spec.on_gpus]
        awaited = {name for ticket in same_kind for name in ticket.get("silent", ())}
        ahead = queries.competing(ahead, self._spec, self._spec.candidates)
        reserved = queries.reserved_nodes(ahead)
        names = [name for name in self._spec.candidates if name not in reserved]
        if queues and reserved and not self.awaited["nodes"]:
            self._survey(self._spec.candidates)  # the nodes that it lacked may be back
        likely = [name for name in names if name in self._likely]
        self._likely = ()
        if likely:
            with contextlib.suppress(Shortage):
                return self._place(likely, awaited)
        try:
            return self._place(names, awaited)
        except Shortage:
            if len(names) < len(self._spec.candidates):
                cause = f"the free slots are reserved for {queries.describe_tickets(ahead)}"
                reason = f"{counted(len(ahead), 'job is', 'jobs are')} ahead of it in the queue"
                raise Shortage(cause, "Add --wait.", is_transient=True, reason=reason) from None
            raise

    def wait_for_change(self, seconds: float) -> None:
        """After a shortage, wait this long, or until a claim is released or an earlier job has left the queue."""
        deadline = self._clock.monotonic() + seconds
        interval = _WATCH_SECONDS + _WATCH_SECONDS_PER_NODE * len(self._claimants)
        while deadline - self._clock.monotonic() > interval:
            self._clock.sleep(interval)
            replies, _ = self._peers.ask(self._claimants, lambda _: Call(Jobs.claimants))
            if any(self._claimants[name].difference(jobs) for name, jobs in replies.items()):
                return
            if self._jobs_ahead and self._jobs_ahead.difference(ticket["job"] for ticket in self.queue.waiting()):
                return
        self._clock.sleep(max(deadline - self._clock.monotonic(), 0))

    def ticket(self) -> TicketRequest:
        spec = self._spec
        return TicketRequest(
            **self._job_and_term,
            owner=spec.owner,
            number=self._record.ticket,
            nodes=self.awaited["nodes"],
            silent=self.awaited["silent"],
            seconds=spec.ticket_seconds,
            output=spec.outputs_on(spec.queue),
            on_gpus=spec.on_gpus,
        )

    def yield_nodes(self) -> None:
        """Let later jobs go first, while this one waits for something other than slots."""
        self.awaited = Awaited(nodes=[], silent=[])

    def renew(self) -> None:
        """Keep the claims and the ticket that the job has."""
        self._peers.ask(self.claimed_nodes, lambda _: Call(Jobs.hold, **self._job_and_term))
        if self._record.ticket:
            with contextlib.suppress(Shortage):
                self.queue.renew(self.ticket())

    def _survey(self, names: Sequence[str]) -> tuple[list[Offer], dict[str, GpufabError]]:
        """The offers that are of use to the job, and the other nodes' errors. This also updates what it waits for."""
        record, spec = self._record, self._spec
        offers, (replies, errors) = queries.survey(self._ask_surveys, spec, names)
        self._claimants = {name: {claim["job"] for claim in reply["claims"]} for name, reply in replies.items()}
        self.awaited["silent"] = [name for name, error in errors.items() if isinstance(error, Silent)]
        errors.update(self.excluded())
        pool = [offer for offer in offers if offer.on_gpus == spec.on_gpus and offer.slots and offer.name not in errors]
        usable = [offer for offer in pool if not offer.drained and offer.name in (record.sharers or names)]
        if len(names) == len(spec.candidates):
            # A job that could not start even on idle nodes must not hold up those behind it.
            fits_when_idle = could_fit(spec.np, usable, self._even, spec.nodes)
            self.awaited["nodes"] = [offer.name for offer in usable] if fits_when_idle else []
        elif self.awaited["nodes"]:
            self.awaited["nodes"] = list(dict.fromkeys([*self.awaited["nodes"], *(offer.name for offer in usable)]))
        return pool, errors

    def _place(self, names: Sequence[str], awaited: Collection[str]) -> list[Allocation]:
        record = self._record
        if not names:
            raise Shortage("no node is available to the job", "", is_transient=True)
        previous_layout = {part.node: part.ranks for part in record.attempts[-1].parts} if record.attempts else {}
        pool, errors = self._survey(names)
        pool = [dataclasses.replace(offer, free=0) if offer.name in awaited else offer for offer in pool]
        try:
            allocations = self._fit(pool, previous_layout)
            if record.sharers:
                pool = self._filter_by_shared_storage(pool, errors)
                allocations = self._fit(pool, previous_layout)
        except Shortage as shortage:
            left_out = "".join(f"\n  {name}: {error.cause}" for name, error in errors.items())
            reason = self._obstacle(pool, errors) or shortage.reason
            raise Shortage(shortage.cause + left_out, shortage.fix, shortage.is_transient, reason) from None
        self._pool = pool
        return allocations

    def _obstacle(self, pool: Sequence[Offer], errors: Mapping[str, GpufabError]) -> str:
        """What keeps the job from starting even when the other jobs have ended. Empty if nothing does."""
        if could_fit(self._spec.np, [offer for offer in pool if not offer.drained], self._even, self._spec.nodes):
            return ""
        if errors:
            name, error = next(iter(errors.items()))
            problem = "the node does not answer" if isinstance(error, Silent) else error.cause.partition("\n")[0]
            return f"{name}: {problem}"
        drained = [offer.name for offer in pool if offer.drained]
        return f"{list_some(drained, 2)} {inflect(len(drained), 'is', 'are')} drained" if drained else ""

    def policies(self, nodes: Sequence[str]) -> list[NodePolicy]:
        """These nodes' copies of the policy, at the last survey."""
        return [offer.policy for offer in self._pool if offer.name in nodes and offer.policy]

    def _fit(self, pool: Sequence[Offer], previous_layout: Mapping[str, int]) -> list[Allocation]:
        spec = self._spec
        min_ranks = spec.min_np if previous_layout else spec.np
        return place(spec.np, min_ranks, pool, self._even, previous_layout, nodes=spec.nodes, preferred=self.preferred)

    def spares(self, nodes: Sequence[str]) -> list[str]:
        """The other nodes that the job could use, the last in the inventory first, and drained ones last."""
        others = [offer for offer in reversed(self._pool) if offer.name not in nodes]
        return [offer.name for offer in sorted(others, key=lambda offer: offer.drained)]

    def could_lose_any_of(self, nodes: Sequence[str]) -> bool:
        """Whether enough slots were free at the last survey for a restart without any one of these nodes."""
        by_size = {(offer.free, offer.model): offer for offer in self._pool if offer.name in nodes}
        try:
            for lost in by_size.values():
                self._fit([offer for offer in self._pool if offer is not lost], {lost.name: 0})
        except Shortage:
            return False
        return True

    def _filter_by_shared_storage(self, pool: Sequence[Offer], errors: dict[str, GpufabError]) -> list[Offer]:
        """The offers of the nodes that share the checkpoint directory. The other nodes are added to `errors`.

        This is checked each time, because a node may have rebooted and lost its mount.
        """
        names = [offer.name for offer in pool]
        anchor = next((name for name in self.claimed_nodes if name in names), None)  # a node that has stayed up
        try:
            sharing_nodes = queries.nodes_sharing_checkpoints(self._peers.ask, self._spec, anchor, names)
            if names and not sharing_nodes:  # someone has emptied the directory
                remarked = queries.nodes_sharing_checkpoints(self._peers.ask, self._spec, names[0], names)
                sharing_nodes = remarked if len(remarked) > 1 or len(self._spec.candidates) == 1 else []
                if not sharing_nodes:
                    queries.unmark(self._peers.ask, self._spec, names[0])
        except GpufabError as failure:
            raise Shortage(
                f"the checkpoint directory could not be checked: {failure.cause}", failure.fix, is_transient=True
            ) from None
        for name in names:
            if name not in sharing_nodes:
                errors[name] = GpufabError("the node does not see the checkpoint directory")
        return [offer for offer in pool if offer.name in sharing_nodes]

    def claim(self, plans: Sequence[NodePlan]) -> bool:
        """Claim all of the nodes or none. The first by name is claimed first, so one of two competing jobs wins."""
        by_node = {plan.part.node: plan for plan in plans}
        beside_gpus = {offer.name for offer in self._pool if offer.is_beside_gpus}

        def request(name: str) -> Call[bool]:
            part = by_node[name].part
            claim = Claim(
                **self._job_and_term,
                owner=self._spec.owner,
                image=self._spec.image,
                slots=0 if name in beside_gpus else part.ranks,
                cpu_slots=part.ranks if name in beside_gpus else 0,
                gpus=part.gpus,
                ports=part.ports,
                output=self._spec.outputs_on(name),
            )
            return Call(Jobs.claim, claim=claim, slots=by_node[name].slots, container=container_name(self._spec.id))

        first, *rest = sorted(by_node)
        granted, errors = self._peers.ask([first], request)
        if granted.get(first):
            granted, errors = self._peers.ask(rest, request)
        is_granted = all(granted.values()) and not errors
        kept = by_node if is_granted else self.claimed_nodes
        self.release([name for name in (*self.claimed_nodes, *by_node) if name not in kept])
        if is_granted:
            self.claimed_nodes = list(by_node)
        self.exclude(errors)
        return is_granted

    def release(self, names: Sequence[str]) -> None:
        self._peers.ask(names, lambda _: Call(Jobs.release, **self._job_and_term))
        self.claimed_nodes = [name for name in self.claimed_nodes if name not in names]
