"""Listening to all nodes at once for `status`, so that a slow node does not delay the others."""

import contextlib
import functools
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from provision.config.access import Access
from provision.config.slots import job_host
from provision.jobs.ssh.overview import NodeStatus, Report, drain_orders_of, jobs_of, node_status, unreported_jobs
from provision.shared.clock import SYSTEM_CLOCK
from provision.shared.errors import GpufabError
from provision.shared.jobs import drains
from provision.shared.jobs.record import Record
from provision.shared.protocol.call import Call
from provision.shared.protocol.events import NodeEvent
from provision.shared.protocol.jobs import Jobs
from provision.ssh import Session, UnreachableError
from provision.ssh.fleet import Fleet

_FIRST_SECONDS = 10  # for the first node to answer
_STRAGGLER_SECONDS = 1.5  # after the most recent first answer
_PROBE_SECONDS = 3
_WATCHED_PROBE_SECONDS = 10
_SILENT_SECONDS = 6
_RETRY_SECONDS = 2
_REFUSED_RETRY_SECONDS = 600  # wrong passwords in a row would lock the account


@dataclass(frozen=True)
class Overview:
    nodes: Sequence[NodeStatus]
    jobs: Sequence[dict[str, Any]]


@dataclass
class _Listener:
    session: Session | None = None
    report: Report | None = None
    last_report: float = 0
    error: GpufabError | None = None
    asked_about: set[str] = field(default_factory=set)  # jobs that its report leaves out
    unreported: Sequence[Record] = ()  # its copies of them

    @property
    def is_final(self) -> bool:
        return bool(self.error or (self.report and self.report["is_whole"]))


class Monitor:
    """If `every` is not 0, each node reports at that interval in seconds, and unreachable nodes are retried."""

    def __init__(
        self,
        fleet: Fleet,
        access: Access,
        names: Sequence[str],
        timeout: float | None,
        every: float,
        started: float = 0,
    ) -> None:
        """`started` is when the logins began, by the monotonic clock, if that was earlier."""
        self._fleet = fleet
        self._timeout = timeout
        self._interval = every
        self._hosts = {name: job_host(fleet.settings[name]) for name in names}
        self._training_nodes = set(fleet.training_nodes())
        self._probe_seconds = timeout or (_WATCHED_PROBE_SECONDS if every else _PROBE_SECONDS)
        self._connector = fleet.connector(access)
        self._listeners = {name: _Listener() for name in names}
        self._updated = threading.Event()
        self._closed = threading.Event()
        self._started = started or time.monotonic()
        self._arrivals: list[float] = []
        self._waited = 0.0  # set when `gather` stops waiting for the remaining nodes

    def __enter__(self) -> "Monitor":
        for name, listener in self._listeners.items():
            threading.Thread(target=self._listen, args=(name, listener), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        for listener in self._listeners.values():
            if session := listener.session:
                session.close()

    def _listen(self, name: str, listener: _Listener) -> None:
        def on_event(event: NodeEvent) -> None:
            if event["type"] != "status":
                return
            if not listener.last_report:
                self._arrivals.append(time.monotonic())
            listener.last_report = time.monotonic()
            listener.report = event["report"]
            listener.error = None
            self._updated.set()

        call = Call(
            Jobs.status,
            directories=[self._hosts[name].workspace_dir],
            timeout=self._probe_seconds,
            every=self._interval,
        )
        while not self._closed.is_set():
            try:
                with contextlib.closing(self._fleet.log_in(self._connector, name)) as listener.session:
                    listener.session.call(call, on_event)
            except GpufabError as error:
                listener.error = error
                listener.report = None
                self._updated.set()
            listener.session = None
            if not self._interval:
                return
            is_refused = isinstance(listener.error, UnreachableError) and listener.error.is_refusal
            self._closed.wait(_REFUSED_RETRY_SECONDS if is_refused else _RETRY_SECONDS)

    def _deadline(self, listener: _Listener) -> float:
        """Healthy nodes answer at about the same time, however slow the link or large the cluster."""
        if listener.last_report:
            return listener.last_report + (0 if self._interval else self._probe_seconds + 2)
        if self._timeout or not self._arrivals:
            return self._started + (self._timeout or _FIRST_SECONDS)
        return self._arrivals[-1] + max(_STRAGGLER_SECONDS, self._arrivals[0] - self._started)

    def gather(self) -> Iterator[list[NodeStatus]]:
        """Yield the nodes whose reports have become final, until every node has answered or is overdue."""
        awaited = dict(self._listeners)
        while any(time.monotonic() < self._deadline(listener) for listener in awaited.values()):
            if self._updated.wait(0.05):
                self._updated.clear()
                final = [name for name, listener in awaited.items() if listener.is_final]
                for name in final:
                    del awaited[name]
                yield [self._status(name) for name in final]
        self._waited = time.monotonic() - self._started
        yield [self._status(name) for name in awaited]

    def overview(self) -> Overview:
        reports = {name: report for name, listener in self._listeners.items() if (report := listener.report)}
        orders = drain_orders_of(reports)
        nodes = [self._status(name, orders.get(name)) for name in self._listeners]
        return Overview(nodes, jobs_of(reports, self._unreported_copies(reports)))

    def _unreported_copies(self, reports: Mapping[str, Report]) -> list[Record]:
        """A node reports only its latest ends, so it is asked about a job whose end another may have missed."""
        threads = []
        unreported = unreported_jobs(reports, self._fleet.node_name)
        for name, listener in self._listeners.items():
            asked_before, listener.asked_about = listener.asked_about, unreported.get(name, set())
            if listener.asked_about - asked_before:
                threads.append(SYSTEM_CLOCK.start_thread(functools.partial(self._fetch_unreported, name, listener)))
        deadline = time.monotonic() + (self._interval or self._probe_seconds)
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        return [copy for listener in self._listeners.values() for copy in listener.unreported]

    def _fetch_unreported(self, name: str, listener: _Listener) -> None:
        call = Call(Jobs.statuses_of, jobs=sorted(listener.asked_about))
        with contextlib.suppress(GpufabError), contextlib.closing(self._fleet.log_in(self._connector, name)) as session:
            listener.unreported = [Record.parse(status["record"]) for status in session.call(call).values()]

    def drop_silent(self) -> None:
        """Close silent sessions. A node that has lost power never closes its connection, and needs a new one."""
        for listener in self._listeners.values():
            session = listener.session
            if (
                session
                and listener.report
                and time.monotonic() - listener.last_report > self._interval + _SILENT_SECONDS
            ):
                listener.error = GpufabError("the node has stopped answering", "Check the node and its link.")
                listener.report = None
                session.close()

    def _status(self, name: str, drain_order: dict[str, Any] | None = None) -> NodeStatus:
        if report := self._listeners[name].report:
            return node_status(name, self._hosts[name], name in self._training_nodes, report, drain_order)
        return replace(self._status_without_report(name), drain=drains.in_force({}, {}, drain_order))

    def _status_without_report(self, name: str) -> NodeStatus:
        if error := self._listeners[name].error:
            return NodeStatus(name, "unreachable", [error.cause], error.fix)
        if self._waited:
            fix = "Check the node and its link. If it is only slow, add --timeout 20."
            return NodeStatus(name, "unreachable", [f"no answer in {self._waited:.1f} s"], fix)
        return NodeStatus(name, "connecting")
