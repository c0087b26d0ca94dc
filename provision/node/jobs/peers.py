"""A coordinator's channels to the agents on other nodes, over root's SSH, and to the one on its own."""

from __future__ import annotations

import contextlib
import os
import random
import tempfile
import threading
import time
from typing import Callable, Iterable, Iterator, TypeVar

from provision.node import channel
from provision.node.jobs import store
from provision.shared import paths, process, wire
from provision.shared.clock import SYSTEM_CLOCK, Clock
from provision.shared.errors import GpufabError, Superseded
from provision.shared.fan_out import Backoff, on_each
from provision.shared.jobs.spec import Spec
from provision.shared.protocol import frames
from provision.shared.protocol.call import Answers, Call
from provision.shared.protocol.exchange import exchange

R = TypeVar("R")

_BACKOFF_SECONDS = 20
_LISTING_TIMEOUT_SECONDS = 10
_CHUNK_BYTES = 256 * 1024


class Silent(GpufabError):
    """The node cannot be reached, or has stopped answering."""


class LeadershipLost(Exception):
    """A node has seen a higher term, so this coordinator must do nothing more.

    It is not a GpufabError, because a coordinator continues after those.
    """


@contextlib.contextmanager
def stepping_down() -> Iterator[None]:
    """Turn a node's refusal of our term into LeadershipLost. It surrounds each request that a coordinator sends."""
    try:
        yield
    except Superseded:
        raise LeadershipLost from None


class Peer:
    """The agent on the node `name`, whose interpreter is `python`. An empty name stands for this node."""

    def __init__(self, name: str, python: str, job: str, timeout: float) -> None:
        self._name = name
        self._python = python
        self._job = job
        self._timeout = timeout
        self._channel: channel.Channel | None = None
        self._lock = threading.Lock()
        self._closed = False

    def call(self, call: Call[R]) -> R:
        """Every request is idempotent, so it is sent again if the connection drops."""
        with self._lock, tempfile.TemporaryFile(dir="/run") as stderr, stepping_down():
            for retries in range(6):
                is_new = self._channel is None
                try:
                    channel.require_member(self._name)  # also on a channel that was opened before the removal
                    connection = self._channel or self._connect(stderr.fileno())
                    return self._exchange(connection, call)
                except channel.NodeRemoved as error:
                    self._disconnect()
                    raise Silent(error.cause, error.fix) from None
                except TimeoutError:
                    self._disconnect()
                    raise Silent(f"the node has been silent for {self._timeout:g} s") from None
                except (EOFError, BrokenPipeError):
                    self._disconnect()
                    output = os.pread(stderr.fileno(), 4000, 0).decode(errors="replace")
                    last_error = output.strip().rpartition("\n")[2]
                    if self._closed or (is_new and not channel.HANDSHAKE_REJECTED.search(last_error)):
                        break
                    time.sleep(random.uniform(0, 0.3 * retries))
            raise Silent(
                f"root cannot reach the node over SSH: {last_error or 'the connection was lost'}",
                "Check the node and its link. An admin's `gpufab bootstrap` fixes keys and names.",
            )

    def close(self) -> None:
        """Another thread may call this to abort a call."""
        self._closed = True
        if connection := self._channel:
            connection.interrupt()
        with self._lock:
            self._disconnect()

    def _disconnect(self) -> None:
        connection, self._channel = self._channel, None
        if connection:
            connection.close()

    def _connect(self, stderr: int) -> channel.Channel:
        if self._closed:
            raise EOFError
        argv = channel.remote_agent_argv(self._name, self._python) if self._name else channel.local_agent_argv()
        self._channel = channel.Channel(argv, self._timeout, stderr)
        self._channel.load_agent()
        return self._channel

    def _exchange(self, connection: channel.Channel, call: Call[R]) -> R:
        began = time.monotonic()

        def on_heartbeat() -> None:
            if time.monotonic() - began > call.time_limit:
                self._disconnect()
                cause = f"the node has not finished a request in {call.time_limit} s"
                raise Silent(cause, "Look for a hung mount there.")
            # Without an answer, the agent would assume that this coordinator has died.
            connection.write(wire.message_frame(frames.HEARTBEAT))

        def read_code() -> Iterator[bytes]:
            nonlocal began
            # The queue watcher sends the records of many jobs over one channel.
            job = call.arguments["record"]["spec"]["id"] if "record" in call.arguments else self._job
            with open(store.archive(job), "rb") as file:
                while chunk := file.read(_CHUNK_BYTES):
                    yield chunk
            began = time.monotonic()

        return exchange(
            call,
            write=connection.write,
            read_frame=connection.read_frame,
            uploads={"code": read_code},
            on_heartbeat=on_heartbeat,
        )


class PeerPool:
    def __init__(self, here: str, connect: Callable[[str], Peer], clock: Clock) -> None:
        self._connect = connect
        self._clock = clock
        self._here = here
        self._peers: dict[str, Peer] = {}
        self._backoff = Backoff(_BACKOFF_SECONDS, clock)
        self._is_closed = False

    def peer(self, name: str) -> Peer:
        if self._is_closed:
            raise Silent("the channel to the node was closed")
        if name not in self._peers:
            self._peers[name] = self._connect(name)
        return self._peers[name]

    def mark_unreachable(self, name: str, error: GpufabError) -> None:
        self._backoff.add(name, error)
        self.disconnect([name])

    def forget_failures(self) -> None:
        """Ask every node again, however recently it failed to answer."""
        for name in list(self._backoff):
            self._backoff.discard(name)

    def backed_off(self) -> list[str]:
        """The nodes that failed to answer so recently that they are not asked yet."""
        return [name for name in self._backoff if self._backoff.recent_error(name)]

    def disconnect(self, names: Iterable[str]) -> None:
        for name in list(names):
            with contextlib.suppress(KeyError):
                self._peers.pop(name).close()

    def close(self) -> None:
        """Abort the running requests and refuse later ones. Another thread may call this."""
        self._is_closed = True
        self.disconnect(self._peers)

    def clone(self) -> PeerPool:
        """A new pool, with its own channels to the same nodes."""
        return PeerPool(self._here, self._connect, self._clock)

    def split(self) -> PeerPool:
        """A new pool, which takes over the open channels. This one opens new ones if it needs them."""
        other = self.clone()
        other._peers = self._peers
        other._backoff = self._backoff
        self._peers = {}
        return other

    def rejoin(self, other: PeerPool) -> None:
        """Take back the channels of a pool that has finished its work."""
        for name in other._peers.keys() - self._peers.keys():
            self._peers[name] = other._peers.pop(name)

    def keep_only(self, names: Iterable[str]) -> None:
        kept = {*names, self._here}
        self.disconnect([name for name in self._peers if name not in kept])

    def ask(self, names: Iterable[str], call_for: Callable[[str], Call[R]]) -> Answers[R]:
        """Send a request to many nodes at once. Returns the replies and the errors, by node."""
        names = list(dict.fromkeys(names))
        skipped = {name: error for name in names if name != self._here and (error := self._backoff.recent_error(name))}
        peers = {name: self.peer(name) for name in names if name not in skipped}

        def call(name: str) -> R:
            try:
                return peers[name].call(call_for(name))
            except Silent as error:
                self._backoff.add(name, error)
                raise

        replies, failed = on_each(peers, call, self._clock)
        errors = {**skipped, **failed}
        return replies, {name: errors[name] for name in names if name in errors}


def coordinated_over_ssh(name: str) -> list[str] | None:
    """The jobs whose coordinator runs on another node, or None if it does not answer. This starts no agent."""
    try:
        argv = channel.remote_shell_argv(name, f"ls {paths.COORDINATED_JOBS} 2>/dev/null; true")
    except channel.NodeRemoved:
        return None
    result = process.run(argv, _LISTING_TIMEOUT_SECONDS)
    return None if result.code else result.out.split()


def over_ssh(spec: Spec, here: str) -> PeerPool:
    """The channels from the node `here` to the job's nodes."""

    def connect(name: str) -> Peer:
        timeout = max(spec.lease_seconds / 4, 10)
        if name == here:
            return Peer("", "", spec.id, timeout)
        return Peer(name, spec.hosts[name].python, spec.id, timeout)

    return PeerPool(here, connect, SYSTEM_CLOCK)
