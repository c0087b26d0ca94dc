"""A client of QEMU's guest agent, which runs commands in a guest without using its network."""

import base64
import fcntl
import json
import secrets
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BufferedRWPair
from pathlib import Path
from typing import Any

_RESET = b"\xff"  # never in JSON: it makes the agent drop half a request, and marks the start of its answer
_POLL_SECONDS = 0.1


class GuestAgentError(Exception):
    """The agent does not answer, or has refused a request."""


class GuestAgent:
    def __init__(self, socket_path: Path, timeout: float) -> None:
        """`timeout` is for each answer. A command may take any time."""
        self._socket_path = socket_path
        self._timeout = timeout

    def run(self, argv: Sequence[str], input: str | None = None) -> subprocess.CompletedProcess[str]:
        pid = self.start(argv, input)
        while not (status := self._request("guest-exec-status", {"pid": pid}))["exited"]:
            time.sleep(_POLL_SECONDS)
        if status.get("out-truncated") or status.get("err-truncated"):
            raise GuestAgentError("the command printed more than 16 MiB")
        code = status["exitcode"] if "exitcode" in status else -status["signal"]
        out, err = (base64.b64decode(status.get(key, "")).decode(errors="replace") for key in ("out-data", "err-data"))
        return subprocess.CompletedProcess(argv, code, out, err)

    def start(self, argv: Sequence[str], input: str | None = None) -> int:
        """Start a command, and return its process id."""
        arguments = {"path": argv[0], "arg": list(argv[1:]), "capture-output": True}
        if input:
            arguments["input-data"] = base64.b64encode(input.encode()).decode()
        pid: int = self._request("guest-exec", arguments)["pid"]
        return pid

    def _request(self, name: str, arguments: dict[str, Any]) -> Any:
        try:
            with self._connect() as stream:
                _synchronize(stream)
                _send(stream, name, arguments)
                answer = json.loads(_read_line(stream))
        except (OSError, ValueError) as error:
            raise GuestAgentError(str(error)) from error
        if "error" in answer:
            raise GuestAgentError(answer["error"]["desc"])
        return answer["return"]

    @contextmanager
    def _connect(self) -> Iterator[BufferedRWPair]:
        """QEMU serves one client at a time, so each request has a connection of its own, under a lock."""
        with self._socket_path.with_suffix(".lock").open("w") as lock, socket.socket(socket.AF_UNIX) as connection:
            fcntl.flock(lock, fcntl.LOCK_EX)
            connection.settimeout(self._timeout)
            connection.connect(str(self._socket_path))
            with connection.makefile("rwb") as stream:
                yield stream


def _synchronize(stream: BufferedRWPair) -> None:
    """Skip answers that were meant for an earlier client. The agent cannot tell where a connection ends."""
    token = secrets.randbits(31)
    stream.write(_RESET)
    _send(stream, "guest-sync-delimited", {"id": token})
    while True:
        _, mark, answer = _read_line(stream).rpartition(_RESET)
        if mark and answer.endswith(b"}\n") and json.loads(answer).get("return") == token:
            return


def _send(stream: BufferedRWPair, name: str, arguments: dict[str, Any]) -> None:
    stream.write(json.dumps({"execute": name, "arguments": arguments}).encode() + b"\n")
    stream.flush()


def _read_line(stream: BufferedRWPair) -> bytes:
    line = stream.readline()
    if not line:
        raise ConnectionError("QEMU closed the connection")
    return line
