"""One shell command on a node, with no agent and no terminal, within a time limit."""

import contextlib
import hashlib
import shlex
import time
from collections.abc import Callable
from dataclasses import dataclass

import paramiko

from provision.config.inventory import Login
from provision.ssh import Connector, UnreachableError, sudo

_KEPT_BYTES = 512 * 1024  # of the output's start, and again of its end
_GRACE_SECONDS = 2  # between SIGTERM and SIGKILL
_QUIET_SECONDS = 1  # after the command exits, since a background process may hold its output open forever
DEFAULT_SECONDS = 60
_PACKAGE_MANAGERS = "apt|apt-get|aptitude|dpkg|unattended-upgr|dnf|dnf-3|dnf5|yum|rpm"
# The script's own reports, on stderr.
_STILL_INSTALLING = b"\1"  # each second, while the soft limit waits for a package manager
_STOPPED = b"\2"  # at the soft limit
# Run as: sh -c SCRIPT sh HARD_LIMIT SOFT_LIMIT COMMAND, where a limit of 0 seconds is none.
_SCRIPT = "; ".join(
    [
        "exec 3<&0 5>&1",
        'report() { (printf "\\00$1" >&2); }',  # in a subshell, which alone dies if the channel has closed
        # `timeout` leads the command's process group, which is the fifth field of stat.
        f'installs() {{ grep -qsE "^[0-9]+ [(]({_PACKAGE_MANAGERS})[)] [^Z] [0-9]+ $command " /proc/[0-9]*/stat; }}',
        # The pause bridges the gap between two of them, as in `apt-get update && apt-get upgrade`.
        "spare() { while installs; do while installs; do report 1; sleep 1; done; sleep 1; done; }",
        # sshd signals nothing that has no terminal, but stdin ends with the channel.
        'watch() { timeout "$1" cat <&3 2>/dev/null; spare; report 2; kill $command 2>/dev/null; }',
        f'run() {{ timeout -k {_GRACE_SECONDS} "$1" "$(command -v bash || echo sh)" -c "$3" </dev/null 2>&1 3<&- 4>&- &'
        ' command=$!; watch "$2" >/dev/null 4>&- & watcher=$!',
        "wait $command 2>/dev/null; code=$?; kill $watcher 2>/dev/null; echo $code >&4; }",
        # The second cat takes the output once the channel has closed, or SIGPIPE would kill a package manager.
        "relay() { exec >&5 2>/dev/null 3<&- 4>&- 5>&-; cat; exec cat >/dev/null; }",
        '{ { exec 5>&-; run "$@"; } | relay & } 4>&1 | { read -r code; exit "$code"; }',
    ]
)


@dataclass(frozen=True)
class CommandResult:
    """`code` is None if the command was not seen to exit. `digest` covers all output, including what was dropped."""

    code: int | None
    output: str
    digest: str
    error: str = ""


class _Output:
    def __init__(self) -> None:
        self._head = b""
        self._tail = b""
        self._size = 0
        self._hash = hashlib.sha256()

    def add(self, data: bytes) -> None:
        room = _KEPT_BYTES - len(self._head)
        self._head += data[:room]
        self._tail = (self._tail + data[room:])[-_KEPT_BYTES:]
        self._size += len(data)
        self._hash.update(data)

    def to_result(self, code: int | None, error: str = "") -> CommandResult:
        dropped = self._size - len(self._head) - len(self._tail)
        gap = f"\n[gpufab: {dropped} bytes left out here]\n".encode() if dropped else b""
        text = (self._head + gap + self._tail).decode(errors="replace")
        return CommandResult(code, output=text, digest=self._hash.hexdigest(), error=error)


def execute(
    connector: Connector,
    name: str,
    login: Login,
    command: str,
    as_root: bool,
    seconds: int | None,
    on_output: Callable[[bytes], None],
) -> CommandResult:
    """Raises UnreachableError only if the command was not started.

    Without `seconds`, the default limit applies. Like the end of the channel, it waits for a package manager to exit.
    """
    limit = seconds or DEFAULT_SECONDS
    arguments = [str(seconds or 0), "0" if seconds else str(limit), command]
    connection = connector.open(name, login)
    with contextlib.closing(connection.transport):
        try:
            channel = connection.transport.open_session(timeout=limit + 10)
            if as_root:
                sudo.start(connection, channel, f"shift; {sudo.ANNOUNCE}; {_SCRIPT}", *arguments)
            else:
                channel.exec_command(shlex.join(["sh", "-c", _SCRIPT, "sh", *arguments]))
        except (OSError, EOFError, paramiko.SSHException) as error:
            raise UnreachableError(f"the command could not be sent: {error}", "Check the node and its link.") from None
        return _collect(channel, limit, on_output)


def _collect(channel: paramiko.Channel, seconds: int, on_output: Callable[[bytes], None]) -> CommandResult:
    output = _Output()
    started = time.monotonic()
    deadline = started + seconds + _GRACE_SECONDS + 5
    was_stopped = False

    def add(data: bytes) -> None:
        output.add(data)
        on_output(data)

    def read_stderr() -> None:
        """Besides the script's reports, it has only the errors of the login shell and of the script itself."""
        nonlocal deadline, was_stopped
        while channel.recv_stderr_ready():
            data = channel.recv_stderr(1 << 16)
            if _STILL_INSTALLING in data:
                deadline = max(deadline, time.monotonic() + DEFAULT_SECONDS)
            was_stopped = was_stopped or _STOPPED in data
            add(data.translate(None, _STILL_INSTALLING + _STOPPED))

    channel.settimeout(_QUIET_SECONDS)
    while time.monotonic() < deadline:
        read_stderr()
        try:
            data = channel.recv(1 << 18)
        except TimeoutError:
            if channel.exit_status_ready():
                break
            continue
        if not data:
            channel.status_event.wait(deadline - time.monotonic())
            break
        add(data)
    read_stderr()
    if not channel.exit_status_ready():
        return output.to_result(
            None, f"no exit within {seconds} s; the node is silent, or the command cannot be killed"
        )
    if channel.exit_status < 0:
        return output.to_result(None, "the connection was lost")
    timed_out = channel.exit_status in (124, 137) and time.monotonic() - started > seconds - 0.5
    if timed_out or was_stopped:
        return output.to_result(124, f"timed out after {seconds} s; see --timeout")
    return output.to_result(channel.exit_status)
