"""The unit that waits in the queue for all the jobs that one release has parked on this node.

It renews their tickets, keeps their reasons for waiting current, and unparks a job when its turn may have come or a
user stops it. It never claims a slot. The job's coordinator decides afresh, so a mistake here cannot start a job.
"""

from __future__ import annotations

import contextlib
import json
import traceback
from typing import Any, Callable, Iterable, Sequence, TypeVar

from provision.node.jobs import parking, queue_client, release_units, units
from provision.node.jobs.admission import Admission
from provision.node.jobs.local_node import LocalNode
from provision.node.jobs.parking import Parked
from provision.node.jobs.peers import LeadershipLost, PeerPool
from provision.node.jobs.publisher import Publisher
from provision.shared import paths
from provision.shared.errors import GpufabError
from provision.shared.jobs import queries
from provision.shared.jobs.placement import Shortage
from provision.shared.jobs.record import Record
from provision.shared.jobs.spec import Spec
from provision.shared.protocol.call import Answers, Call, Json
from provision.shared.protocol.jobs import Jobs

R = TypeVar("R")

_TICK_SECONDS = 0.5
_LINGER_SECONDS = 10  # a sweep's next job then finds the unit running
_SURVEY_SECONDS = 5
_REPORTING_SECONDS = 0.25  # of each round, so that the records of a long queue do not delay its first job
_MAX_STARTING = 4  # coordinators that are unparked at once, as when a whole sweep is stopped
_STARTING_SECONDS = 10


class _SharedSurveys:
    """An `ask` that sends the same request to a node only once, for all jobs."""

    def __init__(self, peers: PeerPool) -> None:
        self._peers = peers
        self.answers: dict[tuple[str, str], Any] = {}

    def __call__(self, names: Iterable[str], call_for: Callable[[str], Call[R]], /) -> Answers[R]:
        keys = {name: (name, json.dumps(call_for(name).arguments)) for name in names}
        replies, errors = self._peers.ask([name for name in keys if keys[name] not in self.answers], call_for)
        self.answers.update({keys[name]: answer for name, answer in (*replies.items(), *errors.items())})
        answers = {name: self.answers[key] for name, key in keys.items()}
        errors = {name: answer for name, answer in answers.items() if isinstance(answer, GpufabError)}
        return {name: answer for name, answer in answers.items() if name not in errors}, errors


class _Job:
    def __init__(self, parked: Parked, params: Json, record: Record, node: LocalNode, group: _Group) -> None:
        self.parked = parked
        self.record = record
        self.admission = Admission(record, group.peers, node.clock, (), group.surveys)
        self.admission.awaited = params.get("awaited", self.admission.awaited)
        self.admission.exclude({name: GpufabError(*reason) for name, reason in params.get("excluded", {}).items()})
        self.reason = ""  # for waiting, once it is known
        self.reported_at = 0.0
        self.needs_coordinator = False  # it is being stopped, or has met an error that its coordinator will report
        self._params = params
        self._node = node
        self._publisher = Publisher(record, params["secrets"], node, group.peers)

    def may_be_its_turn(self, ahead: Sequence[Json]) -> bool:
        # Behind a job that no node can take, as after a power cut, a survey is cheaper than a coordinator.
        if self.admission.is_first_in_line(ahead) and all(ticket["nodes"] for ticket in ahead):
            return True
        try:
            self.admission.find_behind(ahead, queues=True)
        except Shortage as shortage:
            self.reason = shortage.reason
            return not self.admission.can_park
        except Exception:
            traceback.print_exc()
        return True

    def has_news(self) -> bool:
        return bool(self.reason) and not self.needs_coordinator and self._publisher.is_report_due(self.reason)

    def report(self) -> None:
        self.reported_at = self._node.clock.monotonic()
        params = {**self._params, "record": self.record.raw(), "awaited": self.admission.awaited}
        try:
            if parking.save(self.parked, params, self._node):
                self._publisher.report_waiting(self.reason)
        except LeadershipLost:
            parking.discard(self.parked, self._node)
        except Exception:
            traceback.print_exc()
            self.needs_coordinator = True


class _Group:
    """The jobs that have the same nodes and queue, and so can share their channels."""

    def __init__(self, spec: Spec, peers: PeerPool, node: LocalNode) -> None:
        self._spec = spec
        self._node = node
        self._clock = node.clock
        self.peers = peers
        self.surveys = _SharedSurveys(peers)
        self.jobs: dict[str, _Job] = {}
        self._spare_peers = peers.clone()
        self._renewed_at = self._clock.monotonic()
        self._next_survey = 0.0
        self._considered: list[Json] = []  # the tickets, when the jobs' turns were last worked out
        self._copied: set[tuple[str, Parked]] = set()  # by the node that had the queue
        self._unparked_at: dict[str, float] = {}

    def close(self) -> None:
        self.peers.close()
        self._spare_peers.close()

    def serve(self) -> None:
        for job in self.jobs.values():
            if self._node.exists(parking.stop_file(job.parked.job)):
                job.needs_coordinator = True
                job.admission.yield_nodes()
        tickets: list[Json] = []
        ready = []
        if answer := self._renew(self.peers):
            queue_node, tickets = answer
            self._copy(queue_node, tickets)
            ready = self._find_ready(tickets)
        else:
            self._considered = []
            for job in self.jobs.values():
                job.reason = queries.queue_is_down(self._spec.queue)
        if ready:
            self._renew(self.peers)  # their tickets keep later jobs off the nodes while their coordinators start
        # `stop` also begins with the end of the queue.
        self._unpark([*ready, *(job for job in reversed(self.jobs.values()) if job.needs_coordinator)], tickets)
        self._report()

    def renew_if_overdue(self) -> None:
        """For another thread, so that a node that hangs in `serve` costs no job its ticket."""
        timeouts = [job.record.spec.ticket_seconds for job in list(self.jobs.values())]
        if timeouts and self._clock.monotonic() - self._renewed_at > min(timeouts) / 3:
            self._renew(self._spare_peers)

    def _renew(self, peers: PeerPool) -> tuple[str, list[Json]] | None:
        """The node that has the queue, and all its tickets."""
        jobs = [job for job in list(self.jobs.values()) if self._node.exists(job.parked.file)]
        call = Call(Jobs.renew_tickets, tickets=[job.admission.ticket() for job in jobs])
        answer = queries.ask_queue(peers.ask, self._spec.queue_nodes, call)
        self._renewed_at = self._clock.monotonic()
        return answer

    def _copy(self, queue_node: str, tickets: Sequence[Json]) -> None:
        current = {(queue_node, job.parked) for job in self.jobs.values()}
        if tickets and current - self._copied:
            queue_client.copy_to_backups(self.peers, self._spec, queue_node, tickets)
            self._considered = []
        self._copied = current

    def _find_ready(self, tickets: list[Json]) -> list[_Job]:
        """The jobs whose turn it may be, in order. The others learn why they wait."""
        if self._clock.monotonic() >= self._next_survey:
            self.surveys.answers.clear()
            self._next_survey = self._clock.monotonic() + _SURVEY_SECONDS
        elif tickets == self._considered:
            return []
        ready = []
        ahead: list[Json] = []
        for ticket in tickets:
            updated = ticket
            if (job := self.jobs.get(ticket["job"])) and not job.needs_coordinator:
                job.record.ticket = ticket["number"]
                before = job.admission.awaited.copy()
                if job.may_be_its_turn(ahead):
                    ready.append(job)
                if job.admission.awaited != before:
                    updated = {**ticket, **job.admission.awaited}
            ahead.append(updated)
        self._considered = [] if ready else tickets
        return ready

    def _unpark(self, jobs: Sequence[_Job], tickets: Sequence[Json]) -> None:
        """A coordinator counts as starting until it has left the queue or is parked again."""
        now = self._clock.monotonic()
        awake = {ticket["job"] for ticket in tickets} - self.jobs.keys()
        self._unparked_at = {
            job: since for job, since in self._unparked_at.items() if job in awake and now - since < _STARTING_SECONDS
        }
        for job in jobs[: _MAX_STARTING - len(self._unparked_at)]:
            del self.jobs[job.parked.job]
            parking.unpark(job.parked, self._node)
            self._unparked_at[job.parked.job] = now

    def _report(self) -> None:
        deadline = self._clock.monotonic() + _REPORTING_SECONDS
        for job in sorted(self.jobs.values(), key=lambda job: job.reported_at):
            if self._clock.monotonic() < deadline and job.has_news():
                job.report()


class QueueWatcher:
    def __init__(self, node: LocalNode, connect: Callable[[Spec, str], PeerPool]) -> None:
        self._node = node
        self._clock = node.clock
        self._connect = connect
        self._groups: dict[object, _Group] = {}

    def run(self) -> None:
        for job in self._node.list_directory(paths.COORDINATED_JOBS):  # the last watcher may have died in `unpark`
            self._node.signal_parked_unit(job)
        self._clock.start_thread(self._keep_tickets)
        last_needed = self._clock.monotonic()
        while True:
            self._update_groups()
            for group in self._groups.values():
                group.serve()
                last_needed = self._clock.monotonic()
            if self._clock.monotonic() - last_needed > _LINGER_SECONDS and self._may_leave():
                return
            self._clock.sleep(_TICK_SECONDS)

    def _may_leave(self) -> bool:
        return release_units.may_leave(units.QUEUE_WATCHER, self._node, lambda: parking.find_all(self._node))

    def _keep_tickets(self) -> None:
        while True:
            self._clock.sleep(1)
            for group in list(self._groups.values()):
                with contextlib.suppress(GpufabError):  # the group has just been closed
                    group.renew_if_overdue()

    def _update_groups(self) -> None:
        found = set(parking.find_all(self._node))
        for group in self._groups.values():
            group.jobs = {name: job for name, job in group.jobs.items() if job.parked in found}
        known = {job.parked for group in self._groups.values() for job in group.jobs.values()}
        for parked in sorted(found - known):
            try:
                self._add(parked)
            except Exception:  # one damaged record must not leave the other jobs unwatched
                traceback.print_exc()
                parking.unpark(parked, self._node)
        for key in [key for key, group in self._groups.items() if not group.jobs]:
            self._groups.pop(key).close()

    def _add(self, parked: Parked) -> None:
        params = self._node.read_record(parked.file)
        if not params:  # its unit has just been stopped
            return
        record = parking.read_record(parked.job, params, self._node)
        spec = record.spec
        key = (record.lead, spec.queue, *((name, host.python) for name, host in spec.hosts.items()))
        if key not in self._groups:
            self._groups[key] = _Group(spec, self._connect(spec, record.lead), self._node)
        self._groups[key].jobs[parked.job] = _Job(parked, params, record, self._node, self._groups[key])
