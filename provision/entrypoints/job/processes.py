"""A program and every process that it starts: waiting for them all, and telling them all to stop."""

from __future__ import annotations

import contextlib
import ctypes
import glob
import os
import re
import signal
import stat
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Collection, Mapping, Sequence

# A file, since sshd and mpirun would not pass a signal on.
STOP = Path(os.environ.get("GPUFAB_RUN_DIR", "/gpufab/run"), "stop")
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.2
_QUIET_SECONDS = 3  # helpers such as multiprocessing's end by themselves within this
_CHECKPOINT_FILE = re.compile(r"(?i)\.(pt|pth|bin|ckpt|safetensors|distcp|npz|npy|pkl|h5|keras|msgpack)([._-][^/]*)?$")


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int
    session: int
    name: str
    argv: Sequence[bytes]
    stdin: str
    outputs: Collection[str]

    def is_managed_by(self, parent: Process) -> bool:
        """Whether it is a worker, as a data loader's is, or a service that `parent` has shielded from signals."""
        if self.parent != parent.pid:
            return False
        is_worker = self.argv == parent.argv or any(b"from multiprocessing." in word for word in self.argv)
        return is_worker or self.session != parent.session

    def reads_from(self, other: Process) -> bool:
        return self.stdin.startswith("pipe:") and self.stdin in other.outputs and other.pid != self.pid


def _opened(pid: int, descriptor: int) -> str:
    try:
        return os.readlink(f"/proc/{pid}/fd/{descriptor}")
    except OSError:
        return ""


def descendants() -> list[Process]:
    """The live processes below this one, parents before their children."""
    processes = []
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
        with contextlib.suppress(OSError):  # it has ended meanwhile
            head, _, rest = os.fsdecode(Path(f"/proc/{pid}/stat").read_bytes()).rpartition(")")
            state, parent, _, session = rest.split()[:4]
            argv = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
            outputs = (_opened(pid, 1), _opened(pid, 2))
            if state != "Z":
                name = head.partition("(")[2]
                processes.append(Process(pid, int(parent), int(session), name, argv, _opened(pid, 0), outputs))
    return below({os.getpid()}, processes)


def checkpoints_being_written() -> dict[str, int]:
    """The files with a checkpoint's suffix that any process below this one has open for writing, and their sizes."""
    sizes = {}
    for process in descendants():
        for link in glob.glob(f"/proc/{process.pid}/fd/*"):
            with contextlib.suppress(OSError):  # it has been closed meanwhile
                path = os.readlink(link)
                if os.lstat(link).st_mode & stat.S_IWUSR and _CHECKPOINT_FILE.search(path):
                    sizes[path] = os.stat(link).st_size
    return sizes


def below(pids: Collection[int], processes: Sequence[Process]) -> list[Process]:
    children = [process for process in processes if process.parent in pids]
    if not children:
        return []
    return children + below({child.pid for child in children}, processes)


def stop_event() -> threading.Event:
    """An event that is set when this process gets a signal to stop."""
    event = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: event.set())
    return event


def exit_code(status: int) -> int:
    """As a shell gives it, from the status that os.wait returns."""
    return 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def send_signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def _describe(processes: Sequence[Process]) -> str:
    """By name only, since arguments may hold a secret."""
    named = ", ".join(f"{process.name} (pid {process.pid})" for process in processes[:4])
    return f"{named} and {len(processes) - 4} more" if len(processes) > 4 else named


class Program:
    """Starts a program, and adopts the orphans below it. A process can have only one, and no other children.

    `exempt` picks the processes that are told to stop in some other way. `options` are those of Popen.
    """

    def __init__(
        self,
        argv: Sequence[bytes],
        env: Mapping[bytes, bytes],
        stop_requested: threading.Event,
        exempt: Callable[[Sequence[Process]], Collection[int]] = lambda _: (),
        **options: Any,
    ) -> None:
        self.code = 0
        self.exited = threading.Event()
        self.all_exited = threading.Event()
        self._exempt = exempt
        adopt_orphans()
        self._child = subprocess.Popen(
            argv,
            env=env,
            stdin=subprocess.DEVNULL,
            close_fds=False,  # MPI passes a descriptor
            start_new_session=True,  # so that a signal reaches the program once, from here
            preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),  # and SIGKILL too
            **options,
        )
        self._stop_requested = stop_requested
        threading.Thread(target=self._reap, daemon=True).start()
        threading.Thread(target=self._stop_on_request, daemon=True).start()

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status = os.wait()
                if pid == self._child.pid and not self.exited.is_set():
                    self.code = exit_code(status)
                    self.exited.set()
        self.all_exited.set()

    def _stop_on_request(self) -> None:
        while not (self._stop_requested.wait(_POLL_SECONDS) or STOP.exists()):
            pass
        self._stop_requested.set()
        self._terminate()

    def _terminate(self) -> None:
        """Send SIGTERM once to each process that is there now. Those that start later are part of saving.

        A managed process gets it only after its parent has exited, since torch treats a dead data loader as a failure.
        Likewise, the reader of a pipe, such as tee, gets it only after its writer has exited.
        """
        pending = {process.pid for process in descendants()}
        while pending:
            live = descendants()
            pending &= {process.pid for process in live}
            exempt = self._exempt(live)
            for process in live:
                if process.pid not in pending or process.pid in exempt:
                    continue
                if not any(process.is_managed_by(other) or process.reads_from(other) for other in live):
                    pending.remove(process.pid)
                    send_signal(process.pid, signal.SIGTERM)
            time.sleep(_POLL_SECONDS)

    def await_children(self, grace: int, say: Callable[[str], None]) -> str:
        """Once the program has exited: wait for what it left running. Returns a warning if any had to be ended.

        They may be saving, with no handler for SIGTERM. So they have the grace period before the signal, and again
        after it. If that cuts a checkpoint short, `code` is set. During a stop, the coordinator enforces the timeout.
        """
        if self.all_exited.wait(min(_QUIET_SECONDS, grace)) or not (left := descendants()):
            return ""
        if not self._stop_requested.is_set():
            say(f"waiting up to {grace} s for {_describe(left)}, which it left running")
        unfinished = self._await_save(grace, first_wait=grace - _QUIET_SECONDS)
        if not (left := descendants()):
            return ""
        if self._stop_requested.is_set():
            self.all_exited.wait()
            return ""
        threading.Thread(target=self._terminate, daemon=True).start()
        warning = f"{_describe(left)} was still running after {grace} s, and was ended with SIGTERM"
        if not self.all_exited.wait(max(grace, 1)):
            left = descendants() or left
            warning = f"{_describe(left)} was still running {grace} s after SIGTERM, and was killed"
            for process in left:
                send_signal(process.pid, signal.SIGKILL)
        if unfinished:
            warning += f" while it was writing {unfinished[0]}"
            self.code = 1
        say(warning)
        return warning

    def _await_save(self, grace: int, first_wait: int) -> list[str]:
        """Wait until all have exited, or no checkpoint has grown for `grace` seconds. Returns those that are open."""
        deadline = time.monotonic() + first_wait
        sizes: dict[str, int] = {}
        while not self.all_exited.wait(_POLL_SECONDS):
            earlier, sizes = sizes, checkpoints_being_written()
            if sizes != earlier:
                deadline = time.monotonic() + grace
            if time.monotonic() >= deadline:
                return sorted(sizes)
        return []
