"""The context of one command: locks nodes, reports their results, and confirms changes that risk a lockout."""

import contextlib
import getpass
import socket
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from provision.config.access import Access
from provision.config.secrets import SECRETS
from provision.events import Emit, Notice, Progress, Result, SudoRefusal, Summary, Totals
from provision.shared.clock import SYSTEM_CLOCK, Clock
from provision.shared.errors import Deferred, GpufabError, InputError
from provision.shared.fan_out import on_each
from provision.shared.protocol.call import Call
from provision.shared.protocol.events import NodeEvent, ResourceResult, Status
from provision.shared.protocol.exchange import Upload
from provision.shared.protocol.provisioning import Applied, NodeState, Provisioning, RunSettings
from provision.ssh import NoPythonError, Session, UnreachableError, install
from provision.ssh.errors import SudoError
from provision.ssh.fleet import Fleet

T = TypeVar("T")
A = TypeVar("A", bound=Applied)
_REBOOT_POLL_SECONDS = 1


class RunContext:
    """Only `selected` nodes are changed and counted, and unless it `locks_all`, only they are locked.

    `python_for` builds a Python installer for a node.
    """

    def __init__(
        self,
        fleet: Fleet,
        access: Access,
        selected: Sequence[str],
        emit: Emit,
        *,
        check: bool = False,
        force: bool = False,
        diff: bool = False,
        locks_all: bool = False,
        python_for: Callable[[str, Mapping[str, str]], Iterable[bytes]] | None = None,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self.clock = clock
        self.fleet = fleet
        self.emit = emit
        self.totals = {name: Totals() for name in selected}
        self.awaiting_reboot: set[str] = set()
        self.connector = fleet.connector(access, save_pins=not check)
        self._check = check
        self._force = force
        self._diff = diff
        self._locks_all = locks_all
        self._python_for = python_for
        self._started = self.clock.monotonic()
        self._earlier_round_trips: dict[str, int] = {}  # of the session that a reboot ended
        for warning in fleet.warnings:
            emit(Notice(warning, warning=True))

    def add(self, result: Result) -> None:
        totals = self.totals[result.node]
        if result.status == "unreachable":
            totals.unreachable = True
        elif hasattr(totals, result.status):
            setattr(totals, result.status, getattr(totals, result.status) + 1)
        self.emit(result)

    def is_healthy(self, name: str) -> bool:
        return not self.totals[name].has_failures

    def summary(self, slots: int = 0) -> Summary:
        for name in self.totals.keys() & self.fleet.sessions.keys():
            before_reboot = self._earlier_round_trips.get(name, 0)
            self.totals[name].round_trips = before_reboot + self.fleet.sessions[name].round_trips
        awaiting = tuple(name for name in self.totals if name in self.awaiting_reboot)
        return Summary(self.totals, self._check, round(self.clock.monotonic() - self._started, 2), slots, awaiting)

    def on_each(self, names: Iterable[str], work: Callable[[str], T]) -> dict[str, T]:
        """Return the results where `work` succeeds. A failure is reported at once, and stops no other node."""

        def run_and_report(name: str) -> T:
            try:
                return work(name)
            except InputError:
                raise
            except GpufabError as error:
                status: Status = "unreachable" if isinstance(error, UnreachableError) else "failed"
                if name in self.totals:
                    result_type = SudoRefusal if isinstance(error, SudoError) else Result
                    self.add(result_type(name, "", "", status, error.cause, error.fix))
                else:
                    self.emit(Notice(f"{name} is outside --limit and cannot be read: {error.cause}", warning=True))
                raise
            finally:
                self.emit(Progress(name, ""))

        return on_each(names, run_and_report, self.clock)[0]

    def begin(self, names: Iterable[str], files: Sequence[str] = ()) -> dict[str, NodeState]:
        """Lock the nodes and return their facts and files. Raise if another run has locked any of them."""

        def begin(name: str) -> NodeState | Deferred:
            try:
                return self._begin(name, files)
            except Deferred as lock:
                return lock

        states = {}
        for name, reply in self.on_each(names, begin).items():
            if isinstance(reply, Deferred):
                raise GpufabError(
                    f"another run is in progress: {name} is locked by {reply.cause}", "Run again when it has ended."
                )
            states[name] = reply
        return states

    def _begin(self, name: str, files: Sequence[str]) -> NodeState:
        """Raise Deferred if another run has locked the node."""
        will_change = (name in self.totals or self._locks_all) and not self._check
        self.emit(Progress(name, "connecting"))
        try:
            session = self.fleet.open(self.connector, name)
        except NoPythonError as missing:
            if not (will_change and self._python_for) or self.fleet.logins[name].python:
                raise
            session = self._open_with_python(name, self._python_for(name, missing.files))
        if will_change:
            session.keep_alive(sessions=len(self.fleet.logins))
        run_options: RunSettings = {
            "check": self._check,
            "force": self._force,
            "diff": self._diff,
            "operator": operator() if will_change else "",
            "confirm_seconds": self._seconds_to_confirm(name),
        }

        def on_event(event: NodeEvent) -> None:
            if event["type"] == "notice":
                self.emit(Notice(f"{name}: {event['text']}"))

        timeout = self.fleet.silence_timeout(name)
        return session.call(Call(Provisioning.facts, files=files, run_options=run_options, timeout=timeout), on_event)

    def _open_with_python(self, name: str, archive: Iterable[bytes]) -> Session:
        self.emit(Progress(name, "installing python3"))
        output = install(self.connector.open(name, self.fleet.logins[name], self.fleet.silence_timeout(name)), archive)
        try:
            session = self.fleet.open(self.connector, name)
        except NoPythonError as missing:
            fix = "Fix the apt error, set a proxy or a mirror, or use a bundle (docs/guides/networks.md)."
            raise UnreachableError(f"{missing.cause}, and apt could not install it:\n{output}", fix) from None
        self.add(Result(name, "", "package python3", "changed", "install python3"))
        return session

    def wait_for_reboot(self, name: str, files: Sequence[str], old_boot: str, timeout: int) -> NodeState:
        """Wait for a node that is rebooting, lock it again, and return its facts and files."""
        old = self.fleet.sessions[name]
        self._earlier_round_trips[name] = old.round_trips
        old.close()
        deadline = self.clock.monotonic() + timeout
        while reason := self._not_back_reason(name, old_boot):
            if self.clock.monotonic() > deadline:
                raise UnreachableError(
                    f"the node did not come back within {timeout} s of its reboot: {reason}",
                    "Check its console. If it only boots slowly, raise driver_reboot_timeout and run again.",
                )
            self.emit(Progress(name, "rebooting", reason.partition("\n")[0]))
            self.clock.sleep(_REBOOT_POLL_SECONDS)
        return self.reconnect(name, files)

    def reconnect(self, name: str, files: Sequence[str] = ()) -> NodeState:
        """Replace the node's session, and lock the node again."""
        if old := self.fleet.sessions.get(name):
            old.close()
        try:
            return self._begin(name, files)
        except Deferred as lock:
            raise GpufabError(
                f"while it was disconnected, the node was locked by {lock.cause}", "Run again when that run has ended."
            ) from None

    def _not_back_reason(self, name: str, old_boot: str) -> str:
        """Return why the node is not back from its reboot yet, or an empty string if it is."""
        try:
            with contextlib.closing(self.fleet.log_in(self.connector, name)) as session:
                has_booted = session.call(Call(Provisioning.has_booted, since=old_boot))
                return "" if has_booted else "the node has not shut down"
        except UnreachableError as error:
            return error.cause

    def _seconds_to_confirm(self, name: str) -> int:
        return self.fleet.settings[name].number("ssh_confirm_timeout", 5)

    def apply(
        self,
        name: str,
        call: Call[A],
        on_result: Callable[[ResourceResult], None] | None = None,
        uploads: Mapping[str, Upload] | None = None,
    ) -> A:
        """Have a node converge some resources, and confirm any change that waits for a fresh login."""
        activity = ""
        guarded = False

        def on_event(event: NodeEvent) -> None:
            nonlocal activity, guarded
            if event["type"] == "guarded":
                guarded = True
            elif event["type"] == "notice":
                self.emit(Notice(f"{name}: {event['text']}"))
            elif event["type"] == "detail":
                self.emit(Progress(name, activity, event["text"]))
            elif event["type"] == "repairing":
                activity = f"{event['role']}: {event['resource']}"
                self.emit(Progress(name, activity))
            elif event["type"] == "result":
                if on_result:
                    on_result(event)
                else:
                    self.add(_as_result(name, event))

        try:
            reply = self.fleet.sessions[name].call(call, on_event, uploads)
        except UnreachableError as error:
            note = self._undo_notice(name) if guarded else ""
            raise UnreachableError(error.cause + note, error.fix) from None
        if reply["guarded"]:
            self._confirm(name)
        return reply

    def _undo_notice(self, name: str) -> str:
        return f"\nThe unconfirmed change will be undone within {self._seconds_to_confirm(name)} s."

    def _confirm(self, name: str) -> None:
        self.emit(Progress(name, "trying a fresh login"))
        try:
            with contextlib.closing(self.fleet.verify_login(self.connector, name)) as fresh:
                is_confirmed = fresh.call(Call(Provisioning.confirm))
        except UnreachableError as error:
            try:
                self.fleet.sessions[name].call(Call(Provisioning.undo))
                outcome = "\nThe change has been undone."
            except UnreachableError:
                outcome = self._undo_notice(name)
            raise GpufabError(
                f"a fresh login failed after a change to sshd, keys or Docker's network: {error.cause}{outcome}",
                "Find which of the changes above locks you out, and remove it from the inventory or the role.",
            ) from None
        if not is_confirmed:
            raise GpufabError(
                "a change was undone before a fresh login could confirm it",
                "Raise ssh_confirm_timeout and run again.",
            )


def _as_result(node: str, event: ResourceResult) -> Result:
    return Result(
        node=node,
        role=event["role"],
        resource=event["resource"],
        status=event["status"],
        message=event["message"],
        fix=event["fix"],
        diff="(secret, not shown)" if SECRETS.appear_in(event["diff"]) else event["diff"],  # it has the old secret too
    )


def operator() -> str:
    try:
        return f"{getpass.getuser()}@{socket.gethostname()}"
    except (OSError, KeyError):  # a uid without a name, as in some containers
        return socket.gethostname()
