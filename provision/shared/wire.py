"""Frames on the channel between controller and agent: a type byte, a length, and JSON or raw bytes."""

from __future__ import annotations

import json
import struct
from typing import Any, Callable, Mapping

_HEADER = struct.Struct("!cI")
HEARTBEAT_SECONDS = 2
HEARTBEATS_PER_TIMEOUT = 6  # a side that slows its heartbeats still sends this many in the silence timeout


def message_frame(message: Mapping[str, object]) -> bytes:
    body = json.dumps(message, separators=(",", ":")).encode()
    return _HEADER.pack(b"J", len(body)) + body


def data_frame(chunk: bytes) -> bytes:
    """A piece of a file. An empty piece ends an upload."""
    return _HEADER.pack(b"B", len(chunk)) + chunk


def read_frame(read: Callable[[int], bytes]) -> Any:
    """The next frame, as a dict or as bytes. Raises EOFError when the other side is gone."""
    kind, size = _HEADER.unpack(read_exactly(read, _HEADER.size))
    body = read_exactly(read, size)
    return json.loads(body) if kind == b"J" else body


def read_exactly(read: Callable[[int], bytes], size: int) -> bytes:
    parts = []
    while size:
        part = read(size)
        if not part:
            raise EOFError
        parts.append(part)
        size -= len(part)
    return b"".join(parts)
