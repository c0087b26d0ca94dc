"""Filling the spool from the upstream nodes of the chain, nearest first, and finally from the registry."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from typing import IO, Callable, Iterator, NamedTuple, Sequence

from provision.node import channel
from provision.shared import wire
from provision.shared.errors import GpufabError
from provision.shared.protocol import frames
from provision.shared.protocol.call import Call
from provision.shared.protocol.provisioning import Provisioning

_TIMEOUT_SECONDS = 4 * wire.HEARTBEAT_SECONDS
_STALL_SECONDS = 120  # for a node that sends heartbeats but no data, as when its disk hangs


class Upstream(NamedTuple):
    name: str
    python: str
    directory: str  # its spool


class Intake:
    """`origin` reads a layer from the registry, starting at an offset. Setting `cancelled` stops the download."""

    def __init__(
        self, origin: Callable[[str, int], Iterator[bytes]], cancelled: threading.Event, warn: Callable[[str], None]
    ) -> None:
        self._origin = origin
        self._cancelled = cancelled
        self._warn = warn
        self._channels: dict[str, channel.Channel] = {}
        self._failed_nodes: set[str] = set()

    def fill(self, file: IO[bytes], digest: str, size: int, upstreams: Sequence[Upstream]) -> None:
        """Each source resumes from where the previous one stopped."""
        sources: list[Callable[[str, int], Iterator[bytes]]] = [
            functools.partial(self._from_node, upstream) for upstream in upstreams
        ]
        for source in (*sources, self._origin):
            if file.tell() >= size:
                return
            for chunk in source(digest, file.tell()):
                file.write(chunk)
                file.flush()
                if self._cancelled.is_set():
                    raise GpufabError("the layer's download was cancelled")
        if file.tell() < size:
            raise GpufabError(f"the registry sent only {file.tell()} of a layer's {size} bytes")

    def _from_node(self, upstream: Upstream, digest: str, offset: int) -> Iterator[bytes]:
        name = upstream.name
        call = Call(Provisioning.relay_layer, directory=upstream.directory, digest=digest, offset=offset)
        if name in self._failed_nodes:
            return
        try:
            if name not in self._channels:
                self._channels[name] = channel.Channel(
                    channel.remote_agent_argv(name, upstream.python), _TIMEOUT_SECONDS
                )
                self._channels[name].load_agent()
            connection = self._channels[name]
            connection.write(wire.message_frame(frames.request(call)))
            last_data_at = time.monotonic()
            while time.monotonic() - last_data_at < _STALL_SECONDS:
                frame = connection.read_frame()
                if isinstance(frame, bytes):
                    yield frame
                    last_data_at = time.monotonic()
                elif frame["type"] == "heartbeat":
                    yield b""
                else:
                    return
            raise TimeoutError
        except (OSError, EOFError, channel.NodeRemoved):
            self._failed_nodes.add(name)
            self._warn(f"{name} stopped relaying the image, so the next source is used")

    def close(self) -> None:
        while self._channels:
            with contextlib.suppress(OSError):
                self._channels.popitem()[1].close()
