"""`shell`: entering a job's container, and staying with it until the program there ends or the user leaves."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from provision.events import Emit, Event, Notice
from provision.jobs.events import Detached, Exited, JobEnd, Plan, Restart
from provision.jobs.ssh.client import JobClient
from provision.jobs.ssh.follow import Follower
from provision.jobs.ssh.forward import Forwarder, node_of_rank
from provision.jobs.ssh.rights import require_admin
from provision.jobs.ssh.shell_stream import DETACH_KEYS, ShellStream
from provision.shared import paths
from provision.shared.errors import GpufabError, InputError
from provision.shared.jobs.launchers import LAUNCHERS
from provision.shared.jobs.record import Record
from provision.shared.jobs.selection import Selection
from provision.shared.jobs.spec import INTERACTIVE
from provision.shared.jobs.view import JobView
from provision.shared.protocol.call import Call
from provision.shared.protocol.interactive import SHELL_SOCKET, Interactive, ShellRequest, SshKey
from provision.shared.text import list_some
from provision.ssh import UnreachableError, relay, terminal

_RETRY_SECONDS = 0.2
_NOTICE_SECONDS = 5  # of waiting for a container, before saying so
_RANK_SECONDS = 20  # how long a launcher has to start the rank whose environment is wanted
_END_SECONDS = 30  # how long a job's record may lag behind its container
_SIGPIPE_CODE = 141


@dataclass(frozen=True, kw_only=True)
class Target:
    """What to connect to in a job."""

    rank: int = 0
    command: Sequence[str] = ()
    on_terminal: bool = False
    is_submitter: bool = False
    ssh_key: SshKey | None = None


class Shell:
    def __init__(self, client: JobClient, follower: Follower, target: Target) -> None:
        self._client = client
        self._follower = follower
        self._target = target
        self._job = follower.record.spec.id
        self._stream: ShellStream | None = None
        self._cleanup = contextlib.ExitStack()
        self._offset = 0 if target.is_submitter else None
        self._next_try = 0.0
        self._waiting_since: float | None = None
        self._ready_since: float | None = None
        self._has_said_waiting = False
        self._has_terminal = False  # it has been attached to the job's own terminal

    def run(self) -> JobEnd | Detached | Exited:
        try:
            while True:
                with self._cleanup:
                    last = self._follower.run(self._try_to_connect) or self._stay()
                if last:
                    return last
        except KeyboardInterrupt:
            if self._has_terminal:  # while it reconnects, Ctrl-C must not end the programs there
                return Detached(self._job)
            raise

    def _try_to_connect(self, record: Record) -> bool:
        now = time.monotonic()
        if not record.current or now < self._next_try:
            return False
        self._next_try = now + _RETRY_SECONDS
        self._waiting_since = self._waiting_since or now
        try:
            if node := self._find_node(record):
                self._stream = self._open(node)
                return True
        except (relay.NotListeningError, EOFError, OSError):  # the container is starting or ending
            self._cleanup.close()
        except UnreachableError as error:
            self._cleanup.close()
            if error.is_refusal or not (self._has_terminal or self._target.is_submitter):
                raise
        if now - self._waiting_since > _NOTICE_SECONDS and not (self._has_said_waiting or self._has_terminal):
            self._has_said_waiting = True
            self._client.emit(Notice(f"Waiting for the container of job {self._job} to start."))
        return False

    def _find_node(self, record: Record) -> str | None:
        """The rank's node, once its container can be entered. Some launchers number the ranks in their own way."""
        rank, attempt = self._target.rank, record.attempts[-1]
        planned = node_of_rank(record, rank)
        if not planned:
            last = sum(part.ranks for part in attempt.parts) - 1
            raise InputError(f"job {self._job} has no rank {rank}", f"Use 0 to {last}.")
        request = Call(Interactive.container_status, job=self._job)
        status = self._client.call(planned, request)
        if status["is_too_old"]:
            cause = f"job {self._job} was started by an earlier gpufab, and cannot be entered"
            raise GpufabError(cause, "Stop it and resume it.")
        if status["has_ended"] and len(attempt.nodes) > 1:  # with one node, the job's own end follows at once
            cause = f"the part of job {self._job} on {planned}, with rank {rank}, has ended"
            raise GpufabError(cause, "Give --rank a rank on another node.")
        if not status["is_ready"]:
            return None
        if rank in status["ranks"]:
            return planned
        others, _ = self._client.ask([node for node in attempt.nodes if node != planned], lambda _: request)
        if found := [node for node, other in others.items() if rank in other["ranks"]]:
            return found[0]
        if LAUNCHERS[record.spec.launcher].runs_once:
            return planned
        self._ready_since = self._ready_since or time.monotonic()
        if time.monotonic() - self._ready_since < _RANK_SECONDS:
            return None
        self._client.emit(Notice(f"rank {rank} has not started, so its own variables are missing.", warning=True))
        return planned

    def _open(self, node: str) -> ShellStream:
        fleet, target = self._client.fleet, self._target
        session = self._cleanup.enter_context(contextlib.closing(self._client.take_session(node)))
        node = fleet.node_name(node)
        directory, timeout = f"{paths.running_job(self._job)}/run", fleet.silence_timeout(node)
        connection = relay.to_job_socket(
            session.connection, fleet.logins[node].python, directory, SHELL_SOCKET, timeout
        )
        connection.set_silence_timeout(timeout)
        request = ShellRequest(
            rank=target.rank,
            command=list(target.command),
            size=terminal.size() if target.on_terminal else None,
            offset=self._offset,
            is_submitter=target.is_submitter,
            ssh_key=target.ssh_key,
        )
        return ShellStream(connection, request)

    def _stay(self) -> JobEnd | Detached | Exited | None:
        """Copy the streams, and show the job's messages meanwhile. None means that it must connect again."""
        stream = self._stream
        assert stream
        attempt = len(self._follower.record.attempts)
        self._greet(stream)
        with stream.copying():
            end = self._follower.run(lambda _: bool(stream.ending))
            stream.wait()
        if stream.kind not in ("main_terminal", "main_pipes"):
            return self._after_guest(stream, end, attempt)
        if stream.kind == "main_terminal" and not end:
            self._offset = stream.offset
            if stream.ending in ("detached", "unread"):
                return Detached(self._job)
            if stream.ending == "lost":
                self._client.emit(Notice("The connection was lost. The shell keeps running. Reconnecting..."))
            if stream.ending != "exited":
                return None
        self._cleanup.close()  # a program on pipes ends when its client has gone
        end = end or self._follower.run()
        assert end
        if end.state != "succeeded":
            return end
        return replace(end, exit_code=stream.code if stream.ending == "exited" else _SIGPIPE_CODE)

    def _greet(self, stream: ShellStream) -> None:
        job, rank = self._job, self._target.rank
        if stream.kind == "main_terminal" and self._has_terminal:
            self._client.emit(Notice("Reconnected."))
        elif stream.kind == "main_terminal":
            self._has_terminal = True
            ways_out = f"Exiting ends the job. {DETACH_KEYS} detaches, and `gpufab shell {job}` comes back."
            self._client.emit(Notice(f"Files in /workspace are kept as outputs. {ways_out}"))
        elif stream.kind == "debugger":
            self._client.emit(Notice(f"Rank {rank} is at a breakpoint. `c` continues it, and Ctrl-D leaves it there."))

    def _after_guest(self, stream: ShellStream, end: JobEnd | None, attempt: int) -> Exited:
        """The end of a program that is not the job's own."""
        if stream.ending == "unread":
            return Exited(_SIGPIPE_CODE)
        if stream.ending == "exited" and not stream.is_job_stopping:
            return Exited(stream.code)
        if stream.ending != "lost" and not end:
            deadline = time.monotonic() + self._follower.record.spec.grace_seconds + _END_SECONDS
            end = self._follower.run(
                lambda record: bool(record.attempts[attempt - 1].outcome) or time.monotonic() > deadline
            )
        outcome = end or self._follower.record.attempts[attempt - 1].outcome
        if outcome:
            reason = outcome.message or outcome.state
            raise GpufabError(f"the container of job {self._job} has ended: {reason}", "See `gpufab jobs`.")
        fix = "The rank still waits. Run this again." if stream.kind == "debugger" else "Run this again."
        raise GpufabError(f"the connection to job {self._job} was lost", fix)


def find_own(client: JobClient, text: str, force: bool) -> JobView:
    """The job that `text` names, if the user may enter it."""
    view = client.find(text, quietly=True)
    is_own = client.is_owner(view.record)
    if not is_own and not force:
        spec = view.record.spec
        raise GpufabError(f"job {spec.id} belongs to {spec.owner}", "Only an admin can enter it, with --force.")
    if not is_own:
        require_admin(client, f"enter {view.record.spec.owner}'s job")
    return view


def find_only_shell(client: JobClient) -> JobView:
    """The user's unfinished shell, if there is exactly one."""
    jobs = [job for job in client.select(Selection(last=0), quietly=True) if job.state in ("running", "waiting")]
    shells = [job for job in jobs if job.record.spec.entry == INTERACTIVE and client.is_owner(job.record)]
    if not shells:
        raise InputError("you have no shell on the cluster", "Start one with `gpufab shell --gpus 1`, or name a job.")
    if len(shells) > 1:
        names = list_some([job.record.spec.name or job.record.spec.id for job in shells], 4)
        raise InputError(f"you have {len(shells)} shells", f"Name one of them: {names}.")
    return shells[0]


def enter(
    client: JobClient, view: JobView, target: Target, ports: Sequence[tuple[int, int]] = ()
) -> JobEnd | Detached | Exited:
    """Leaving never stops the job. Without a terminal or a command, `ports` are all that the user can want."""
    record, job = view.record, view.record.spec.id
    if view.state == "waiting" and target.ssh_key:
        raise GpufabError(f"job {job} is still waiting", f"`gpufab shell {job}` waits for it to start.")
    if view.state not in ("running", "waiting"):
        fix = "Start another." if view.state == "succeeded" else f"`gpufab resume {job} --detach` starts it again."
        raise GpufabError(f"job {job} is not running: its state is {view.state}", fix)
    client.emit = _without_history(client.emit, record)
    client.close_sessions(keep=record.nodes)
    with contextlib.closing(Forwarder(client, ports)) as forwarder, Follower(client, record, logs=False) as follower:
        forwarder.start(lambda: node_of_rank(follower.record, target.rank))
        if ports and not (target.on_terminal or target.command):
            return _only_forward(follower)
        last = Shell(client, follower, target).run()
    # A job may succeed before it could be entered, and then the user's command has not run.
    if isinstance(last, JobEnd) and not last.exit_code and (target.command or target.ssh_key):
        raise GpufabError(f"job {job} has ended", "See `gpufab jobs`.")
    return last


def _only_forward(follower: Follower) -> JobEnd | Detached:
    with contextlib.suppress(KeyboardInterrupt):
        if end := follower.run():
            return end
    return Detached(follower.record.spec.id)


def _without_history(emit: Emit, record: Record) -> Emit:
    """A follower begins with all that has happened so far, which is noise around a command's output."""
    earlier = [Notice(message.text, message.warning) for message in record.messages]

    def emit_if_new(event: Event) -> None:
        if isinstance(event, Notice) and event in earlier:
            earlier.remove(event)
        elif not isinstance(event, Plan | Restart) or event.attempt > len(record.attempts):
            emit(event)

    return emit_if_new
