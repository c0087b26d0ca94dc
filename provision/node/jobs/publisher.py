"""Storing a coordinator's record on the job's nodes, and emitting the events that it shows."""

from __future__ import annotations

import contextlib
from typing import Callable, Mapping, Sequence

from provision.node.jobs import units
from provision.node.jobs.local_node import LocalNode
from provision.node.jobs.peers import LeadershipLost, PeerPool
from provision.shared.jobs.record import Record
from provision.shared.protocol.call import Answers, Call
from provision.shared.protocol.jobs import Enrolment, Jobs

_BROADCAST_SECONDS = 300


def broadcast_request_file(job: str) -> str:
    """While it exists, a waiting job is to send its secrets to its witnesses again, as after their reboot."""
    return f"{units.runtime_directory(units.COORDINATOR, job)}/broadcast-requested"


class Publisher:
    def __init__(self, record: Record, secrets: Mapping[str, str], node: LocalNode, peers: PeerPool) -> None:
        self._record = record
        self._secrets = secrets
        self._here = record.lead
        self._node = node
        self._peers = peers
        self._next_broadcast = 0.0

    def is_report_due(self, reason: str) -> bool:
        return reason != self._record.waiting_for or self._is_broadcast_due()

    def _is_broadcast_due(self) -> bool:
        is_requested = bool(self._secrets) and self._node.exists(broadcast_request_file(self._record.spec.id))
        return is_requested or self._node.clock.monotonic() > self._next_broadcast

    def report_waiting(self, reason: str) -> None:
        """All nodes get the record now and then, which shows whether the job was stopped while this one was cut off."""
        record, clock = self._record, self._node.clock
        if not self.is_report_due(reason):
            return
        is_broadcast_due = self._is_broadcast_due() or not record.waiting_for
        record.waiting_for = reason
        if is_broadcast_due:
            self._node.remove(broadcast_request_file(record.spec.id))
            standbys = [self._here, *record.witnesses]
            self.publish(with_code=standbys, standbys=standbys)
            self._next_broadcast = clock.monotonic() + _BROADCAST_SECONDS
        else:
            self.publish(names=[])

    def publish_in_thread(self) -> None:
        """For the thread that renews the leases, which must not wait."""
        send = self.prepare_background_publish()

        def run() -> None:
            with contextlib.closing(self._peers.clone()) as peers, contextlib.suppress(LeadershipLost):
                send(peers)

        self._node.clock.start_thread(run)

    def prepare_background_publish(self) -> Callable[[PeerPool], object]:
        """Take the record as it is now, during an attempt. Returns a function that sends it."""
        record = self._record
        record.revision += 1
        call, names = Call(Jobs.store_record, record=record.raw(), with_code=False, holds=False), record.nodes
        self._node.notify_of(record, self._secrets)
        return lambda peers: peers.ask(names, lambda _: call)

    def publish(
        self, names: Sequence[str] | None = None, with_code: Sequence[str] = (), standbys: Sequence[str] = ()
    ) -> Answers[None]:
        """Store the record on this node and on `names`, by default all of the job's.

        Those `with_code` also get the code, and the `standbys` watch this coordinator from now on.
        """
        record = self._record
        record.revision += 1
        raw = record.raw()
        # A node that could neither take the job over nor run its --on-end command has no need of the secrets.
        secrets = self._secrets if record.may_continue or record.spec.on_end else {}

        def request(name: str) -> Call[None]:
            enrolment = Enrolment(node=name, secrets=secrets) if name in standbys else None
            return Call(Jobs.store_record, record=raw, with_code=name in with_code, enrolment=enrolment)

        answers = self._peers.ask([self._here, *(record.nodes if names is None else names)], request)
        self._node.notify_of(record, self._secrets)
        return answers
