"""The unit that owns a job's container and cap on one node. It obeys its coordinator for as long as its lease lasts.

The two talk through files in the unit's folder: stage.json says what to run, orders.json how far to go
and until when, and status.json how far it has gone.
"""

from __future__ import annotations

import contextlib
import glob
import os
import signal
import threading
import time
from typing import Any, Mapping

from .. import disk, docker, facts, paths, process, registry
from ..errors import Failure
from . import cap, logs, store
from .outputs import tree

PREPARE, START, HALT, KILL = "prepare", "start", "halt", "kill"  # orders
READY, STARTING, RUNNING, ENDED = "ready", "starting", "running", "ended"  # phases
IDLE_SECONDS = 60  # how long a claim outlasts its coordinator's last word while no attempt is under way
_TICK = 0.03
_SSHD_PATIENCE = 120


class _Run:
    """One attempt's container. Docker may hang, so only `enforce` is called from the keeper's own thread."""

    def __init__(self, job: str, stage: Mapping[str, Any]) -> None:
        self.stage = stage
        self.expired = False
        self._job, self._folder = job, paths.running_job(job)
        self._started = threading.Event()
        self._over = threading.Event()
        self._pid = 0
        self.thread = threading.Thread(target=self._live, daemon=True)
        self.thread.start()

    def enforce(self, orders: Mapping[str, Any]) -> None:
        if orders.get("attempt") != self.stage["attempt"]:
            return
        if orders["order"] == START:
            self._started.set()
        if orders["order"] == HALT:
            os.close(os.open(f"{self._folder}/run/stop", os.O_CREAT, 0o644))
        is_late = self._started.is_set() and store.clock() > orders["until"]
        self.expired = self.expired or (is_late and not self._over.is_set())
        if is_late or orders["order"] == KILL:
            self.kill()

    def kill(self) -> None:
        self._over.set()
        if pid := self._pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)  # the container's init, which takes all else with it

    def _say(self, phase: str, **more: Any) -> None:
        status = {"attempt": self.stage["attempt"], "phase": phase, "expired": self.expired, **more}
        disk.write_record(f"{self._folder}/status.json", status)

    def _live(self) -> None:
        error = ""
        try:
            self._run()
        except (Failure, OSError) as failure:
            error = f"{failure}\n{getattr(failure, 'fix', '')}".strip()
        self.kill()
        with contextlib.suppress(Failure):
            docker.discard(self.stage["container"])
        self._pid = 0
        self._report_killed()
        cap.take_off(self._job, self.stage["logs"])
        with contextlib.suppress(OSError):
            tree.flush(glob.glob(f"{self.stage['logs']}/*.log"))
        self._say(ENDED, error=error)

    def _report_killed(self) -> None:
        """Say in the node's log what was cut off at the end of the grace period, since it may have been saving."""
        names = sorted(os.path.basename(path).split(".")[0] for path in glob.glob(f"{self._folder}/run/*.running"))
        ranks = [name for name in names if name.isdigit()]
        if names and os.path.exists(f"{self._folder}/run/stop"):
            who = f"rank {', '.join(ranks)}" if ranks else "the command"
            logs.append(self.stage["logs"], f"gpufab: killed {who}, or a child of it, at the end of the grace period")

    def _run(self) -> None:
        stage = self.stage
        if not docker.image(stage["image"]):
            registry.pull(stage["image"], lambda _: None, self._over)
        docker.discard(stage["container"])
        if stage["cap"]:
            cap.put_on(self._job, stage["cap"])
        self._say(READY)
        while not self._started.wait(_TICK):
            if self._over.is_set():
                return
        if self._over.is_set():
            return
        self._say(STARTING)
        process.run(stage["argv"], 600).must("docker run", "Run `gpufab bootstrap` to check this node.")
        self._pid = ((docker.container(stage["container"]) or {}).get("State") or {}).get("Pid", 0)
        deadline = time.monotonic() + _SSHD_PATIENCE
        while stage["listens"] and stage["listens"] not in facts.listening_ports():
            if not self._goes_on(_TICK):
                return
            if time.monotonic() > deadline:
                raise Failure(f"the job's sshd did not start on port {stage['listens']}")
        self._say(RUNNING)
        while self._goes_on(0.1):
            logs.cap(stage["logs"], stage["log_mb"])
        logs.cap(stage["logs"], stage["log_mb"])

    def _goes_on(self, seconds: float) -> bool:
        if self._over.wait(seconds):
            return False
        if not os.path.exists(f"/proc/{self._pid}"):
            self._pid = 0
        return bool(self._pid)


def keep(job: str) -> None:
    folder = paths.running_job(job)
    run: _Run | None = None
    born = store.clock()

    def end(*_: object) -> None:
        """The unit's own clean-up goes through Docker, which may be down while its containers run on."""
        if run:
            run.kill()
        os._exit(0)

    signal.signal(signal.SIGTERM, end)
    while True:
        orders = disk.read_record(f"{folder}/orders.json")
        stage = disk.read_record(f"{folder}/stage.json")
        if stage and (run is None or run.stage["attempt"] != stage["attempt"]):
            if run:
                run.kill()
                run.thread.join()
            run = _Run(job, stage)
        if run:
            run.enforce(orders)
        if store.clock() > orders.get("hold", born + IDLE_SECONDS):
            break
        time.sleep(_TICK if not run or orders.get("order") != START else 0.1)
    if run:
        run.kill()
        run.thread.join(60)
        # No lease of the attempt, on any node, lasts as long as this node's silence has.
        with contextlib.suppress(OSError):
            disk.write_record(f"{paths.job(job)}/lapsed.json", {"attempt": run.stage["attempt"]})
    disk.remove(f"{folder}/claim.json")
    if run and run.stage["is_deputy"]:
        from .hook import announce_loss

        announce_loss(job, run.stage["node"], disk.read_record(f"{folder}/key/secrets.json")["secrets"])
