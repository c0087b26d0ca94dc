"""The controller's end of the channel to a node's agent."""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import paramiko

from provision.shared import wire
from provision.shared.errors import GpufabError
from provision.shared.loader import PYTHON_FLAGS, STUB, start_agent
from provision.shared.protocol import frames
from provision.shared.protocol.call import Call
from provision.shared.protocol.events import NodeEvent, OnEvent
from provision.shared.protocol.exchange import Upload, exchange
from provision.ssh import loader, login_shell, sudo
from provision.ssh.errors import UnreachableError
from provision.ssh.handshake import Connection

R = TypeVar("R")

_HEARTBEATS_PER_SECOND = 100  # of all sessions together

_log = logging.getLogger(__name__)


def heartbeat_interval(sessions: int, silence_timeout: int) -> float:
    """A run on more hosts also lasts longer, so at a fixed interval its heartbeats would grow with their square."""
    wanted = min(sessions / _HEARTBEATS_PER_SECOND, silence_timeout / wire.HEARTBEATS_PER_TIMEOUT)
    return max(wanted, wire.HEARTBEAT_SECONDS)


class Session:
    """An agent on one node, which runs as root unless `as_user` is set. It ends, and cleans up, with the session."""

    def __init__(
        self, connection: Connection, python: str | None, silence_timeout: int, for_jobs: bool, as_user: bool = False
    ) -> None:
        self.connection = connection
        self.round_trips = 0
        self._silence_timeout = silence_timeout
        self._closed = threading.Event()
        self._send_lock = threading.Lock()
        try:
            with self._translating_errors():
                self._channel = connection.transport.open_session(timeout=silence_timeout)
                self._start(python or "python3", for_jobs, as_user)
        except BaseException:
            self.close()
            raise

    def _start(self, python: str, for_jobs: bool, as_user: bool) -> None:
        if as_user:
            fix = "Set ansible_python_interpreter to a Python 3.8 or later."
            argv = [python, *PYTHON_FLAGS, "-c", STUB, "", "user"]
            login_shell.start(self.connection, self._channel, 'exec "$@"', *argv, fix=fix)
        else:
            output = sudo.start(self.connection, self._channel, loader.SCRIPT, python, STUB, for_jobs=for_jobs)
            if loader.NO_PYTHON in output:
                raise loader.NoPythonError(python, output)
        self._channel.settimeout(self._silence_timeout)
        start_agent(self._send, self._channel.recv)
        _log.info("%s: the agent has started under %s", self.connection.name, python)

    def call(self, call: Call[R], on_event: OnEvent | None = None, uploads: Mapping[str, Upload] | None = None) -> R:
        """One round trip. Events flow back while the agent works."""
        name = self.connection.name
        started = time.monotonic()
        _log.info("%s: %s", name, call.name)
        try:
            reply = self._exchange(call, on_event, uploads or {})
        except GpufabError as error:
            _log.info(
                "%s: %s failed after %.2f s: %s", name, call.name, time.monotonic() - started, type(error).__name__
            )
            raise
        _log.info("%s: %s took %.2f s", name, call.name, time.monotonic() - started)
        return reply

    def _exchange(self, call: Call[R], on_event: OnEvent | None, uploads: Mapping[str, Upload]) -> R:
        def forward_event(event: NodeEvent) -> None:
            if event["type"] == "repairing" or event["type"] == "result":
                status = event["status"] if event["type"] == "result" else "repairing"
                _log.debug("%s: %s: %s: %s", self.connection.name, event["role"], event["resource"], status)
            if on_event:
                on_event(event)

        self.round_trips += 1
        counted = {name: functools.partial(self._upload, upload) for name, upload in uploads.items()}
        return exchange(call, write=self._write, read_frame=self._read_frame, uploads=counted, on_event=forward_event)

    def _write(self, data: bytes) -> None:
        with self._translating_errors():
            self._send(data)

    def _read_frame(self) -> frames.Frame | bytes:
        with self._translating_errors():
            frame: frames.Frame | bytes = wire.read_frame(self._channel.recv)
        return frame

    def keep_alive(self, sessions: int = 1) -> None:
        """Send heartbeats, by which an agent that holds a lock knows that its controller is still there."""
        interval = heartbeat_interval(sessions, self._silence_timeout)

        def beat() -> None:
            while not self._closed.wait(interval):
                with contextlib.suppress(OSError, EOFError, paramiko.SSHException):
                    self._send(wire.message_frame(frames.HEARTBEAT))

        threading.Thread(target=beat, daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self.connection.transport.close()

    def _send(self, data: bytes) -> None:
        with self._send_lock:
            while data:
                buffered = len(self._channel.in_buffer)
                try:
                    sent = self._channel.send(data)
                except TimeoutError:
                    # `docker load` may stop reading for a long while, but then heartbeats still come.
                    if len(self._channel.in_buffer) > buffered:
                        continue
                    raise
                if not sent:
                    raise EOFError
                data = data[sent:]

    def _upload(self, upload: Upload, /, **arguments: Any) -> Iterator[bytes]:
        self.round_trips += 1
        try:
            yield from upload(**arguments)
        except OSError as error:
            self.close()
            raise GpufabError(
                f"cannot read {error.filename}: {error.strerror}", "Fix the error above and run again."
            ) from None

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        fix = "Check the node and its link, then run again."
        try:
            yield
        except TimeoutError:
            self.close()
            silent = UnreachableError(f"the node has been silent for {self._silence_timeout} s", fix)
            raise self.connection.stream.fault() or silent from None
        except (OSError, EOFError, paramiko.SSHException):
            channel = getattr(self, "_channel", None)
            output = channel.recv_stderr(4000) if channel and channel.recv_stderr_ready() else b""
            lost = UnreachableError(f"the connection was lost\n{output.decode(errors='replace')}".strip(), fix)
            if self._closed.is_set() or output:
                raise lost from None
            raise self.connection.stream.fault() or lost from None
