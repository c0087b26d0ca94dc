"""The unit that notices when a job's coordinator is gone, and then takes the job over or reports it as lost.

It only decides when to act. That two attempts never overlap follows from shared/jobs/takeover.py, as for `resume`.
A node has one such unit for each release that has enrolled it, and the unit exits when it has no job left.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import traceback
from dataclasses import dataclass
from typing import Any, Callable, Collection, Mapping, Optional

from provision.node.jobs import enrolment, job_status, parking, release_units, store, tickets, units
from provision.node.jobs.local_node import LocalNode
from provision.node.jobs.peers import LeadershipLost, PeerPool, Silent
from provision.shared import paths
from provision.shared.errors import GpufabError, Superseded
from provision.shared.jobs import queries, takeover
from provision.shared.jobs.record import Record
from provision.shared.jobs.spec import Spec
from provision.shared.jobs.view import JobView, newest
from provision.shared.protocol.call import Call
from provision.shared.protocol.jobs import Jobs

ListCoordinated = Callable[[str], Optional[Collection[str]]]  # the jobs that a node leads; None if it does not answer

_TICK_SECONDS = 0.5
_LINGER_SECONDS = 30  # a sweep's next job then finds the unit running
_QUIET_SECONDS = 3  # asking the coordinator's node this early lets the connection time out while the lease runs out
_PROBE_SECONDS = 15
_SILENT_NODE_SECONDS = 10  # for which a node that did not answer is not asked again
_TURN_SECONDS = 5  # each successor's head start over the next
_UNPROVEN_SECONDS = 60  # before a job that may still be running is reported as lost
_CUT_OFF_SECONDS = 300  # the same, if this node reaches so few others that it may be the one at fault
_BUG_SECONDS = 60  # after an unexpected error
_PASSING_ERRORS = (GpufabError, OSError, LeadershipLost)  # such as another node's takeover, or a node lost during ours


@dataclass
class _Watch:
    leases: object = None  # they change with every renewal
    next_check: float = 0
    orphaned_since: float | None = None
    peers: PeerPool | None = None

    def disconnect(self) -> None:
        if self.peers:
            self.peers.close()
            self.peers = None


class Standby:
    def __init__(
        self, node: LocalNode, connect: Callable[[Spec, str], PeerPool], list_coordinated: ListCoordinated
    ) -> None:
        self._node = node
        self._clock = node.clock
        self._agent = node.agent_id()
        self._connect = connect
        self._list_coordinated = list_coordinated
        self._watches: dict[str, _Watch] = {}
        self._reporters: list[threading.Thread] = []
        self._listings: dict[str, tuple[float, Collection[str] | None]] = {}  # by node, with their expiry

    def run(self) -> None:
        last_needed = self._clock.monotonic()
        while True:
            jobs = self._jobs()
            for job in self._watches.keys() - jobs.keys():
                self._watches.pop(job).disconnect()
            for job, enrolled in jobs.items():
                self._tend(job, enrolled, self._watches.setdefault(job, _Watch()))
            if jobs:
                last_needed = self._clock.monotonic()
            elif self._clock.monotonic() - last_needed > _LINGER_SECONDS and self._may_leave():
                return
            self._clock.sleep(_TICK_SECONDS)

    def _jobs(self) -> dict[str, Mapping[str, Any]]:
        enrolments = {job: enrolment.read(job, self._node) for job in enrolment.jobs(self._node)}
        return {job: enrolled for job, enrolled in enrolments.items() if enrolled.get("agent") == self._agent}

    def _may_leave(self) -> bool:
        while self._reporters:
            self._reporters.pop().join()
        return release_units.may_leave(units.STANDBY, self._node, self._jobs)

    def _tend(self, job: str, enrolled: Mapping[str, Any], watch: _Watch) -> None:
        node = self._node
        hold = node.read_record(f"{paths.running_job(job)}/orders.json").get("hold")
        leases = (hold, node.read_record(job_status.witness_lease_file(job)).get("until"))
        if leases != watch.leases:
            watch.leases = leases
            watch.next_check = self._clock.monotonic() + (_QUIET_SECONDS if job_status.has_lease(job, node) else 0)
        if self._clock.monotonic() < watch.next_check:
            return
        try:
            pause = self._check(job, enrolled, watch)
        except Exception as error:  # one damaged record must not leave the other jobs unwatched
            if isinstance(error, _PASSING_ERRORS):
                pause = self._clock.random.uniform(1, _TURN_SECONDS)
            else:
                traceback.print_exc()
                pause = _BUG_SECONDS
            watch.orphaned_since = None
            watch.disconnect()
        watch.next_check = self._clock.monotonic() + pause

    def _check(self, job: str, enrolled: Mapping[str, Any], watch: _Watch) -> float:
        """Returns the seconds until the next check."""
        raw = store.record(job, self._node)
        if not raw or raw["outcome"]:
            self._withdraw_if_unchanged(job, raw)
            return 0
        record, here = Record.parse(raw), enrolled["node"]
        if self._node.is_unit_up(units.COORDINATOR, job):
            parking.keep_watched(job, self._node)
            return self._note_alive(job, watch)
        coordinated = () if record.lead == here else self._coordinated_on(record.lead)
        if job in (coordinated or ()):
            return self._note_alive(job, watch)
        if job_status.has_lease(job, self._node):
            return 0

        peers = watch.peers = watch.peers or self._connect(record.spec, here)
        peers.forget_failures()
        if coordinated is None and not self._is_booting(record, enrolled):  # or it may have come back since
            peers.mark_unreachable(record.lead, Silent("the node does not answer"))
        view, answering = self._ask_about(record, peers)
        if view.record.version > record.version:
            self._catch_up(view.record)
            if view.record.outcome:
                self._withdraw_if_unchanged(job, raw)  # if the record was stored, the next check does this
                return 0
        if not view.is_orphaned:
            self._note_alive(job, watch)
            return _QUIET_SECONDS if coordinated is None and record.current else _PROBE_SECONDS
        pause = self._act(view, answering, enrolled, watch, peers)
        if pause >= _PROBE_SECONDS or not record.current:  # a long queue must not keep an agent for each job
            watch.disconnect()
        return pause

    def _catch_up(self, record: Record) -> None:
        """A takeover that fenced this node and then failed leaves a term here under which nothing can be stored."""
        with self._node.lock(record.spec.id):
            with contextlib.suppress(Superseded):
                store.save(record.raw(), self._node)
            tickets.drop_if_served(record.raw(), self._node)

    def _withdraw_if_unchanged(self, job: str, raw: Mapping[str, Any]) -> None:
        """This also deletes the job's secrets. A record that has changed may be that of a `resume`."""
        with self._node.lock(job):
            if store.record(job, self._node) == raw:
                enrolment.withdraw(job, self._node)

    def _note_alive(self, job: str, watch: _Watch) -> float:
        watch.orphaned_since = None
        watch.disconnect()
        enrolment.update(job, self._node, is_blocked=None, reported_term=None)
        return _PROBE_SECONDS

    def _coordinated_on(self, name: str) -> Collection[str] | None:
        expiry, jobs = self._listings.get(name, (0, None))
        if self._clock.monotonic() >= expiry:
            jobs = self._list_coordinated(name)
            seconds = _SILENT_NODE_SECONDS if jobs is None else _QUIET_SECONDS
            self._listings[name] = (self._clock.monotonic() + seconds, jobs)
        return jobs

    def _ask_about(self, record: Record, peers: PeerPool) -> tuple[JobView, list[str]]:
        """The job, and the nodes that answer. A newer record may name nodes that this node's copy does not."""
        job = record.spec.id
        replies, errors = peers.ask(record.nodes, lambda _: Call(Jobs.statuses_of, jobs=[job]))
        statuses = {name: reply[job] for name, reply in replies.items() if job in reply}
        latest = newest([record.raw(), *(status["record"] for status in statuses.values())])
        if set(latest.nodes) - {*replies, *errors}:
            return self._ask_about(latest, peers)
        return JobView(latest, statuses), list(replies)

    def _act(
        self, view: JobView, answering: list[str], enrolled: Mapping[str, Any], watch: _Watch, peers: PeerPool
    ) -> float:
        record, here, now = view.record, enrolled["node"], self._clock.monotonic()
        if watch.orphaned_since is None:
            watch.orphaned_since = now
        orphaned_for = now - watch.orphaned_since
        has_proof = not takeover.missing_proof(record, answering)
        is_able = enrolment.can_continue(record, enrolled, self._node)
        if is_able and self._is_booting(record, enrolled) and not self._are_all_nodes_back(record, answering, peers):
            watch.orphaned_since = None  # the turns begin when the last node is back
            return _QUIET_SECONDS
        enrolment.update(record.spec.id, self._node, is_blocked=not has_proof)
        if is_able and has_proof:
            turn = view.successors.index(here) if here in view.successors else len(view.successors)
            if orphaned_for >= turn * _TURN_SECONDS:
                self._take_over(view, answering, enrolled, peers)
                watch.orphaned_since = None
            return _TURN_SECONDS / 2
        if view.is_stranded or set(view.successors) - {here}:
            return _PROBE_SECONDS
        if orphaned_for < _report_delay(record, answering):
            return _QUIET_SECONDS
        self._report(view, enrolled, is_final=not is_able)
        return _PROBE_SECONDS

    def _is_booting(self, record: Record, enrolled: Mapping[str, Any]) -> bool:
        """Whether this node went down during the job, so recently that the others may still be booting too."""
        return enrolled["secrets"] is None and self._clock.boot_time() < record.spec.restart_seconds

    def _are_all_nodes_back(self, record: Record, answering: Collection[str], peers: PeerPool) -> bool:
        """After a power cut, starting without a node that is still booting would shrink the job or lose its work.

        This node may also be up before its network is, while a witness knows of a takeover with --assume-off.
        """
        if not set(record.witnesses) <= set(answering):
            return False
        names = [] if record.starts_afresh else record.attempts[-1].nodes
        offers, _ = queries.survey(peers.ask, record.spec, names)
        return len(offers) == len(names)

    def _take_over(self, view: JobView, answering: list[str], enrolled: Mapping[str, Any], peers: PeerPool) -> None:
        record, fenced = takeover.fence(peers.ask, self._clock, view, answering)
        if record.outcome:  # it has ended in the meantime
            takeover.store(peers.ask, record, fenced)
            return
        here = enrolled["node"]
        takeover.use_restart(record)
        params = takeover.reopen(peers.ask, self._clock, record, view, fenced, lead=here)
        params.update(secrets=enrolled["secrets"] or {}, down=peers.backed_off(), is_new=record.starts_afresh)
        peers.peer(here).call(Call(Jobs.coordinate, record=record.raw(), start_parameters=params))

    def _report(self, view: JobView, enrolled: Mapping[str, Any], is_final: bool) -> None:
        """The first of the nodes that stand by reports the loss, and the others take its word."""
        record, here = view.record, enrolled["node"]
        states = {name: status["standby"] for name, status in view.statuses.items() if status["standby"]}
        if "reported" not in states.values():
            if min(states, default=here) != here:
                return
            report = functools.partial(self._node.report_loss, record, here, _why_lost(view), enrolled["secrets"] or {})
            self._reporters.append(self._clock.start_thread(report))  # the owner's command may take a minute
        enrolment.update(record.spec.id, self._node, reported_term=list(record.term))
        if is_final:  # the enrolment stays as the note that the loss was reported, but no unit tends it
            enrolment.update(record.spec.id, self._node, agent="", secrets=None)
            with contextlib.suppress(OSError):
                self._node.wake_at_boot(record.spec.id, False)


def _report_delay(record: Record, answering: Collection[str]) -> float:
    if not takeover.missing_proof(record, answering):
        return 0
    is_cut_off = 2 * sum(name in answering for name in record.witnesses) < len(record.witnesses)
    return _CUT_OFF_SECONDS if is_cut_off else _UNPROVEN_SECONDS


def _why_lost(view: JobView) -> str:
    record = view.record
    loss = f"the job's coordinator on {record.lead} was lost"
    if takeover.missing_proof(record, view.statuses):
        return f"{loss}, and too few nodes answer to prove that the job has stopped"
    if not record.may_continue:
        return f"{loss}, and the job has no restart left"
    return f"{loss}, and no node has its {'secrets' if record.spec.secrets else 'code'} any more"
