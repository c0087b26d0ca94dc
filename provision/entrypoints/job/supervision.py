"""Running a rank or a command to its end, and classifying that end. It is the same over SSH and in a pod."""

from __future__ import annotations

import os
import re
import signal
import time
from typing import Any, Callable, Collection, Mapping, Sequence

import job_files
from processes import STOP, Process, Program, stop_event
from streams import LOST_A_PEER, TAIL_BYTES, Copier, Log

VICTIM_SECONDS = 5  # how long a rank that has lost a peer waits, so that the rank at fault ends first
SHM = "/dev/shm"
_DISK_FULL = re.compile(rb"No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing")


class Supervised:
    """Starts a program. `copiers` take its stdout and stderr; without any, it writes straight to `log`, a file."""

    def __init__(
        self,
        argv: Sequence[bytes],
        env: Mapping[bytes, bytes],
        *,
        log: Log,
        copiers: Sequence[Copier],
        exempt: Callable[[Sequence[Process]], Collection[int]] = lambda _: (),
    ) -> None:
        self._log, self._copiers = log, copiers
        self._stop_requested = stop_event()
        self._has_lost_a_peer = False
        outputs = [copier.inlet for copier in copiers] or [log.descriptor]
        self.program = Program(argv, env, self._stop_requested, exempt, stdout=outputs[0], stderr=outputs[-1])
        for copier in copiers:
            copier.start()

    def finish(self, name: str, grace: int) -> dict[str, Any]:
        """Wait for the program, and after a success for what it left running. Returns the fields of its report."""
        self.program.exited.wait()
        warning = ""
        if not self.program.code:
            with job_files.marker(f"{name}.finishing"):
                warning = self.program.await_children(grace, self._log.say)
        code = self.program.code
        last_output = self._last_output()
        if self._log.lost_bytes:
            loss = f"{self._log.lost_bytes} bytes of its log could not be written, because the disk was full"
            warning = "; ".join(filter(None, [warning, loss]))
        self._has_lost_a_peer = bool(code and LOST_A_PEER.search(last_output))
        return {
            "code": code,
            "victim": self._has_lost_a_peer or bool(code and self._stop_requested.is_set()),
            "disk_full": self._what_is_full(code, last_output),
            "warning": warning,
        }

    def delay_failure(self) -> None:
        """Before a failed rank exits to its launcher, which will end all the others at once."""
        if self._has_lost_a_peer:
            self._stop_requested.wait(VICTIM_SECONDS)
        self.program.all_exited.wait(None if self._stop_requested.is_set() else VICTIM_SECONDS)

    def _last_output(self) -> bytes:
        if not self._copiers:
            size = os.fstat(self._log.descriptor).st_size
            return os.pread(self._log.descriptor, TAIL_BYTES, max(size - TAIL_BYTES, 0))
        for copier in self._copiers:
            copier.wait()
        return b"\n".join(copier.tail for copier in self._copiers)

    def _what_is_full(self, code: int, last_output: bytes) -> bool | str:
        """True for a disk, or else the name of what is full, if that is why the program failed."""
        is_logged = bool(code and _DISK_FULL.search(last_output))
        if is_logged or code == 128 + signal.SIGBUS:
            usage = os.statvfs(SHM)
            if usage.f_bavail < usage.f_blocks / 100:
                self._log.say(f"{SHM} is full")  # it is deleted with the container, so log this now
                return SHM
        return is_logged


def await_saving_ranks() -> None:
    """During a stop, a launcher that saw this rank fail would kill those that are still saving."""
    while STOP.exists() and any(job_files.RUN.glob("[0-9]*.running")):
        time.sleep(0.1)
