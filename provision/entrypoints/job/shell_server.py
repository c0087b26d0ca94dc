"""Serves `gpufab shell` in a job's container, as the job's user, on a socket that nobody else can open.

It also runs stack_sampler.py, which needs the same user and lifetime.

Usage: shell_start.py [--terminal | --pipes]

With a flag, the job is a shell: the server also runs the job's own program, and the two end together. On a terminal,
that program starts at once and outlives its clients. On pipes, it starts when its one client connects.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from typing import Any, Mapping, Sequence

import job_files
import shell_sshd
import stack_sampler
from job_files import NO_RANK, RUN, Job
from processes import STOP
from reporters import FileReporter
from shell_children import Child, Children, Command, end_descendants
from shell_streams import Client, Terminal, in_background, serve_debugger, serve_pipes
from streams import masked, raw

SOCKET = RUN / "shell.sock"
_TERM = b"xterm-256color"  # images lack most terminals' descriptions, and the next client may have another terminal
_DEFAULT_SIZE = (80, 24)
_POLL_SECONDS = 0.1
_CLIENT_SECONDS = 120  # how long a program on pipes waits for its client
_SUBMITTER_SECONDS = 5  # a quick command on a terminal may end before its submitter has connected
_LAST_OUTPUT_SECONDS = 2


class Server:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._children = Children()
        self._terminal: Terminal | None = None
        self._awaits_client = False
        self.main: Child | None = None  # the job's own program
        self.main_clients: list[threading.Thread] = []
        self.is_abandoned = False  # the program is on pipes, and has no client

    def listen(self) -> None:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(f"{SOCKET}.new")
        listener.listen(64)
        os.rename(f"{SOCKET}.new", SOCKET)
        in_background(self._accept, listener)
        in_background(stack_sampler.serve, self._job)

    def start_terminal(self) -> Terminal:
        # When a command's first process exits, the kernel would hang up those that are still saving.
        command = self._command(0, self._job.command[1:])
        self._terminal = Terminal(self._children, command, _DEFAULT_SIZE, ignores_hangup=bool(command.argv[1:]))
        self.main = self._terminal.child
        return self._terminal

    def expect_client(self) -> None:
        self._awaits_client = True

    def _accept(self, listener: socket.socket) -> None:
        while True:
            in_background(self._serve, Client(listener.accept()[0]))

    def _serve(self, client: Client) -> None:
        with contextlib.closing(client), contextlib.suppress(EOFError):
            try:
                self._answer(client, client.read_request())
            except OSError as error:
                client.send("error", cause=f"the shell could not be started: {error}", fix="Check the job's log.")

    def _answer(self, client: Client, request: Mapping[str, Any]) -> None:
        words, size, rank = request["command"], request["size"], request["rank"]
        if request["ssh_key"]:
            self._serve_sshd(client, request["ssh_key"], self._command(rank))
        elif request["is_submitter"] and self._awaits_client:
            self._serve_main_on_pipes(client)
        elif self._terminal and size and not words:
            self.main_clients.append(threading.current_thread())
            client.send("opened", kind="main_terminal")
            self._terminal.enter(client, size, request["offset"])
        elif not words and (debugger := connect_to_debugger(rank)):
            client.send("opened", kind="debugger")
            serve_debugger(client, debugger)
        else:
            # Through the shell, which reports a missing program in the usual way.
            self._serve_command(client, self._command(rank, ["-c", 'exec "$@"', "sh", *words] if words else []), size)

    def _command(self, rank: int, shell_arguments: Sequence[str] = ()) -> Command:
        env, directory = self._job.context_of(rank)
        shell = os.fsencode(shutil.which("bash", path=os.fsdecode(env.get(b"PATH", b""))) or job_files.SHELL)
        env = {b"SHELL": shell, b"TERM": _TERM, **env}
        return Command([shell, *map(raw, shell_arguments)], env, directory)

    def _serve_command(self, client: Client, command: Command, size: Sequence[int] | None = None) -> None:
        if size:
            terminal = Terminal(self._children, command, size)
            child = terminal.child
            client.send("opened", kind="terminal")
            terminal.serve(client)
        else:
            child = self._children.start(command)
            client.send("opened", kind="pipes")
            serve_pipes(client, child)
        child.hang_up()

    def _serve_main_on_pipes(self, client: Client) -> None:
        self._awaits_client = False
        self.main_clients.append(threading.current_thread())
        self.main = self._children.start(self._command(0, self._job.command[1:]))
        client.send("opened", kind="main_pipes")
        serve_pipes(client, self.main)
        self.is_abandoned = True

    def _serve_sshd(self, client: Client, key: Mapping[str, str], shell: Command) -> None:
        sshd = shell_sshd.find_sshd()
        if not sshd:
            fix = "Use an image with the package openssh-server, as the default image is. `gpufab shell` needs none."
            client.send("error", cause="the job's image has no sshd", fix=fix)
            return
        with tempfile.TemporaryDirectory(prefix="sshd-", dir=RUN) as directory:
            self._serve_command(client, shell_sshd.prepare(sshd, directory, key, shell))


def connect_to_debugger(rank: int) -> socket.socket | None:
    """See gpufab_breakpoint.py. Several processes or threads of a rank may be at breakpoints."""
    for path in sorted(RUN.glob(f"breakpoint-{rank}-*.sock")):
        debugger = socket.socket(socket.AF_UNIX)
        try:
            debugger.connect(str(path))
        except OSError:  # its process was killed
            debugger.close()
            path.unlink(missing_ok=True)
        else:
            return debugger
    return None


def await_end(server: Server) -> None:
    deadline = time.monotonic() + _CLIENT_SECONDS
    while not (STOP.exists() or server.is_abandoned or (server.main and server.main.exited.is_set())):
        if not server.main and time.monotonic() > deadline:
            FileReporter.node_log.say("this shell was started on pipes, and the command that started it has gone")
            return
        time.sleep(_POLL_SECONDS)


def run_shell(job: Job, server: Server, terminal: Terminal | None) -> int:
    """Returns the job's exit code."""
    await_end(server)
    deadline = time.monotonic() + job.grace
    end_descendants(is_overdue=lambda: not STOP.exists() and time.monotonic() > deadline)  # a stop has its own limit
    if terminal and not server.main_clients and not STOP.exists():
        terminal.end_was_seen.wait(_SUBMITTER_SECONDS)
    for client in server.main_clients:
        client.join(_LAST_OUTPUT_SECONDS if terminal or STOP.exists() else None)
    if not server.main:
        return 1
    server.main.exited.wait()
    has_command = bool(job.command[1:])
    if terminal and has_command and not terminal.end_was_seen.is_set():
        # Not earlier: others can read the log, and a running Jupyter prints its token.
        FileReporter.node_log.copy(masked([terminal.recent_output()[0].replace(b"\r\n", b"\n")], job.hidden))
    # An interactive shell exits with its last command's code, which says nothing about the job.
    return 0 if terminal and not has_command and not server.main.was_killed else server.main.code


def main() -> int:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # users signal their own programs with pkill
    job = Job()
    server = Server(job)
    if not sys.argv[1:]:
        server.listen()
        while not STOP.exists():
            time.sleep(5 * _POLL_SECONDS)
        end_descendants(is_overdue=lambda: False)
        job_files.idle()
    with job_files.marker("command.running"):
        terminal = server.start_terminal() if "--terminal" in sys.argv else None
        if not terminal:
            server.expect_client()
        server.listen()
        code = run_shell(job, server, terminal)
        FileReporter().report("command", rank=NO_RANK, code=code, victim=False)
    if code:
        job_files.idle()
    return 0


if __name__ == "__main__":
    sys.exit(main())
