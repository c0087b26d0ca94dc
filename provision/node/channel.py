"""A channel from this node to a new agent, which runs either locally or on another node over SSH as root."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import select
import shlex
import subprocess
import sys

from provision.node import policy, removed
from provision.shared import loader, wire
from provision.shared.errors import GpufabError
from provision.shared.protocol import frames

_SSH = ("ssh", "-T", "-l", "root", "-oBatchMode=yes", "-oConnectTimeout=5", "-oControlPath=none", "-oLogLevel=ERROR")
_PREFER_AES = "-oCiphers=^aes256-gcm@openssh.com"  # CPUs accelerate AES, but not OpenSSH's default cipher
_AGENT_ARGUMENTS = (*loader.PYTHON_FLAGS, "-c", loader.STUB)
_START_TIMEOUT_SECONDS = 30
# What ssh prints when sshd drops the connection because too many handshakes are in progress.
HANDSHAKE_REJECTED = re.compile("kex_exchange|reset by peer|Connection closed")


class NodeRemoved(GpufabError):
    """Nothing may be sent to the node, or taken from it."""


def require_member(name: str, allow_suspended: bool = False) -> None:
    """An empty name stands for this node."""
    if name in removed.names():
        raise NodeRemoved(f"{name} has been removed from the cluster", "Use the remaining nodes.")
    fix = "An admin's `gpufab bootstrap` reinstates it."
    if name in removed.suspended() and not allow_suspended:
        raise NodeRemoved(f"{name} is suspended, because it missed the removal of another node", fix)
    if name and removed.is_suspended_here():  # sshd would refuse it, and may block an address that keeps trying
        raise NodeRemoved("this node is suspended, because it missed the removal of another node", fix)


def _host(name: str, allow_suspended: bool = False) -> str:
    """The name by which ssh reaches a node, which may have been renamed since a job was submitted."""
    host = policy.current_name(name)
    require_member(host, allow_suspended)
    return host


def remote_agent_argv(name: str, python: str) -> list[str]:
    """The command that starts an agent on another node."""
    return [*_SSH, "--", _host(name), f'exec {shlex.join([python, *_AGENT_ARGUMENTS])} "$SSH_CONNECTION" peer']


def remote_shell_argv(name: str, line: str, allow_suspended: bool = False) -> list[str]:
    """The command that runs a shell line on another node. SSH sends keepalives, as a file stream has no heartbeats."""
    keepalives = ("-oServerAliveInterval=5", "-oServerAliveCountMax=4")
    return [*_SSH, *keepalives, _PREFER_AES, "--", _host(name, allow_suspended), line]


def local_agent_argv() -> list[str]:
    """The command that starts an agent on this node."""
    return [sys.executable, *_AGENT_ARGUMENTS, "", "peer"]


class Channel:
    """Raises TimeoutError after `timeout` idle seconds, and EOFError or BrokenPipeError if the other end closes."""

    def __init__(self, argv: list[str], timeout: float, stderr: int = subprocess.DEVNULL) -> None:
        self._timeout = timeout
        self._child = subprocess.Popen(argv, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr)
        assert self._child.stdin
        assert self._child.stdout
        self._outgoing, self._incoming = self._child.stdin.fileno(), self._child.stdout.fileno()
        os.set_blocking(self._outgoing, False)

    def load_agent(self) -> None:
        read = functools.partial(self._read, timeout=_START_TIMEOUT_SECONDS)
        output = b""
        while not output.endswith(f"{loader.READY}\n".encode()):  # root's shell may print a banner first
            output += wire.read_exactly(read, 1)
        self.write(b"\n")
        loader.start_agent(self.write, read)

    def read_frame(self) -> frames.Frame | bytes:
        frame: frames.Frame | bytes = wire.read_frame(self._read)
        return frame

    def write(self, data: bytes) -> None:
        remaining = memoryview(data)
        while remaining:
            self._wait_for(self._outgoing, select.POLLOUT)
            remaining = remaining[os.write(self._outgoing, remaining) :]

    def interrupt(self) -> None:
        """Abort a read or write that another thread is blocked in."""
        self._child.kill()

    def close(self) -> None:
        self._child.kill()
        with contextlib.suppress(BrokenPipeError), self._child:
            pass

    def _read(self, size: int, timeout: float = 0) -> bytes:
        self._wait_for(self._incoming, select.POLLIN, timeout)
        return os.read(self._incoming, size)

    def _wait_for(self, descriptor: int, event: int, timeout: float = 0) -> None:
        poller = select.poll()
        poller.register(descriptor, event)
        if not poller.poll(1000 * max(timeout, self._timeout)):
            raise TimeoutError
