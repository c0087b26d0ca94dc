"""The controller's channels to the nodes, and what the nodes together know of each job."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from provision.config.access import Access
from provision.config.inventory import Inventory
from provision.events import Emit, Notice, Result
from provision.jobs import summary
from provision.shared.clock import SYSTEM_CLOCK, Clock
from provision.shared.errors import GpufabError
from provision.shared.fan_out import Backoff, on_each
from provision.shared.jobs.record import Record
from provision.shared.jobs.selection import ID, Selection, parse_headings
from provision.shared.jobs.view import JobView, newest
from provision.shared.protocol.call import Answers, Call
from provision.shared.protocol.events import OnEvent
from provision.shared.protocol.exchange import Upload
from provision.shared.protocol.jobs import Jobs, JobStatus
from provision.ssh import Session, UnreachableError
from provision.ssh.fleet import Fleet
from provision.ssh.reconcile import reconcile

R = TypeVar("R")

_BACKOFF_SECONDS = 15


class JobClient:
    def __init__(
        self, fleet: Fleet, access: Access, emit: Emit, save_pins: bool = True, clock: Clock = SYSTEM_CLOCK
    ) -> None:
        self.clock = clock
        self.fleet = fleet
        self.emit = emit
        self.unreachable = Backoff(_BACKOFF_SECONDS, clock)
        self._connector = fleet.connector(access, save_pins)
        for name in fleet.removed:
            self.unreachable.add(name, _removed_error())

    @property
    def queue_node(self) -> str:
        """The node that holds the queue."""
        return self.fleet.queue_node

    def user(self, name: str) -> str:
        """The login user on that node."""
        return self._connector.user(self.fleet.logins[self.fleet.node_name(name)])

    def answering(self, among: Iterable[str] | None = None) -> list[str]:
        """The nodes that are not known to be unreachable. Call this after a request to all nodes.

        `among` may have former names, as a job's record does.
        """
        current = {name: self.fleet.node_name(name) for name in (self.fleet.settings if among is None else among)}
        return [name for name, node in current.items() if node in self.fleet.settings and node not in self.unreachable]

    def take_session(self, name: str) -> Session:
        """A session for the caller's exclusive use. The caller closes it, or puts it back in the fleet."""
        name = self.fleet.node_name(name)
        if name in self.fleet.removed:
            raise _removed_error()
        if name not in self.fleet.settings:
            raise UnreachableError(
                "the node is not in this inventory", "Use the inventory that the job was submitted with."
            )
        return self.fleet.sessions.pop(name, None) or self.fleet.log_in(self._connector, name)

    def call(
        self, name: str, call: Call[R], on_event: OnEvent | None = None, uploads: Mapping[str, Upload] | None = None
    ) -> R:
        name = self.fleet.node_name(name)
        if error := self.unreachable.recent_error(name):
            raise error
        try:
            session = self.take_session(name)
            try:
                reply = session.call(call, on_event, uploads)
            except BaseException:
                session.close()
                raise
        except UnreachableError as unreachable:
            for known_as in (name, *(alias for alias, node in self.fleet.aliases.items() if node == name)):
                self.unreachable.add(known_as, unreachable)
            raise
        self.unreachable.discard(name)
        if previous := self.fleet.sessions.pop(name, None):
            previous.close()
        self.fleet.sessions[name] = session
        return reply

    def ask(self, names: Iterable[str], call_for: Callable[[str], Call[R]]) -> Answers[R]:
        return on_each(names, lambda name: self.call(name, call_for(name)), self.clock)

    def close_sessions(self, keep: Iterable[str] = ()) -> None:
        """Close the idle sessions, except those to the nodes in `keep`."""
        self.fleet.close_sessions(keep)

    def report(self, errors: Mapping[str, GpufabError]) -> None:
        """Warn about each node that was left out because of an error."""
        for name, error in errors.items():
            self.emit(Result(name, "", "", "warning", f"left out: {error.cause}", error.fix))

    def list_jobs(self, text: str = "", quietly: bool = False) -> list[JobView]:
        """The jobs with `text` in their id, and those that it may mean as a name, oldest first."""
        if not text or ID.fullmatch(text):
            return self._views(Call(Jobs.job_statuses, text=text), quietly)
        jobs = self.select(Selection(words=[text]), quietly)
        return [job for job in jobs if summary.matches(text, job.record.spec.id, job.record.spec.name)]

    def select(self, selection: Selection, quietly: bool = False) -> list[JobView]:
        """Oldest first. All nodes are asked about each job that any has selected, since its copy may be stale."""
        if selection == Selection():
            return self.list_jobs(quietly=quietly)
        replies, errors = self.ask(self.fleet.settings, lambda _: Call(Jobs.select, selection=selection._asdict()))
        copies = [copy for reply in replies.values() for copy in parse_headings(reply).items()]
        ended = {job: heading for job, heading in copies if heading.state}
        jobs = sorted({*selection.apply(ended), *(job for job, heading in copies if not heading.state)})
        return self._views(Call(Jobs.statuses_of, jobs=jobs), quietly, errors)

    def _views(
        self, call: Call[dict[str, JobStatus]], quietly: bool, left_out: Mapping[str, GpufabError] | None = None
    ) -> list[JobView]:
        left_out = left_out or {}
        for is_retry in (False, True):
            replies, errors = self.ask([name for name in self.fleet.settings if name not in left_out], lambda _: call)
            jobs = [self._merge(job, replies) for job in {job for reply in replies.values() for job in reply}]
            # Nodes answer at different instants, and a coordinator may have moved or ended between them.
            if is_retry or all(not job.is_orphaned for job in jobs):
                break
        if not quietly:
            self.report({**left_out, **errors})
        if not replies:
            raise GpufabError("no node is reachable", "Check your connection to the cluster.")
        return sorted(jobs, key=lambda job: job.record.submitted)

    def _merge(self, job: str, replies: Mapping[str, Mapping[str, JobStatus]]) -> JobView:
        statuses = {name: reply[job] for name, reply in replies.items() if job in reply}
        record = newest(status["record"] for status in statuses.values())
        if self.fleet.aliases:
            recorded = {self.fleet.node_name(name): name for name in record.spec.hosts}
            statuses = {recorded.get(name, name): status for name, status in statuses.items()}
        return JobView(record, statuses, has_lead_left=self.fleet.node_name(record.lead) not in self.fleet.settings)

    def find(self, text: str, quietly: bool = False) -> JobView:
        return self.choose(text, self.list_jobs(text, quietly))

    def choose(self, text: str, jobs: Sequence[JobView]) -> JobView:
        by_id = {job.record.spec.id: job for job in jobs}
        identities = [identify(job.record, self.is_owner(job.record)) for job in jobs]
        return by_id[summary.choose(text, identities).id]

    def is_owner(self, record: Record) -> bool:
        hosts = record.spec.hosts
        known = (name for name in hosts if self.fleet.node_name(name) in self.fleet.logins)
        return any(hosts[name].user == self.user(name) for name in known)

    def require_owner(self, record: Record, verb: str, force: bool) -> None:
        summary.require_owner(identify(record, self.is_owner(record)), verb, force)


def identify(record: Record, is_own: bool) -> summary.JobIdentity:
    spec = record.spec
    return summary.JobIdentity(
        id=spec.id, name=spec.name or None, user=spec.owner, is_own=is_own, has_ended=bool(record.outcome)
    )


def _removed_error() -> UnreachableError:
    return UnreachableError("the node has been removed from the cluster", "An admin can readmit it with `trust`.")


@contextlib.contextmanager
def connect(inventory: Inventory, access: Access, emit: Emit, save_pins: bool = True) -> Iterator[JobClient]:
    with Fleet(inventory, for_jobs=True) as fleet:
        for warning in fleet.warnings:
            emit(Notice(warning, warning=True))
        reconcile(fleet, access, emit, save_pins)
        yield JobClient(fleet, access, emit, save_pins)
