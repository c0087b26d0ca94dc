"""One minute's work. Each step runs in a process of its own, so one that hangs or fails harms no other."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import signal
import sys
import time
from typing import NamedTuple, Sequence

from provision.node import timer
from provision.node.health import files
from provision.node.timer.main import call
from provision.shared import disk, paths
from provision.shared.errors import GpufabError, cause_of

RECORD = f"{timer.RUNTIME}/tick.json"
_MAX_ERROR_BYTES = 1000  # less than a pipe holds, so that a step never blocks on its last write


class Step(NamedTuple):
    name: str
    target: str  # "module:function"
    seconds: float  # then it is killed, with its process group
    only_with: str = ""  # a file without which there is nothing to do


# The steps of one stage run at the same time.
STAGES: Sequence[Sequence[Step]] = (
    (
        Step("health", "provision.node.health.check:run", 120),
        Step("drains", "provision.node.health.drain_orders:offer", 30, files.stored(files.DRAIN_ORDERS)),
        Step("removals", "provision.node.timer.removals:offer", 30, paths.REMOVED_RECORD),
    ),
    (
        Step("notify", "provision.node.notifications.watch:run", seconds=25, only_with=paths.NOTIFY_SETTINGS),
        Step("slurm", "provision.node.slurm.drain:synchronize", seconds=45, only_with=paths.SLURMD_ENVIRONMENT),
        Step("cordon", "provision.node.kubernetes.cordon:synchronize", seconds=45, only_with=paths.KUBERNETES_RECORD),
        Step("pods", "provision.node.kubernetes.first_nodes:record", seconds=45, only_with=paths.KUBERNETES_ADMIN),
        Step("metrics", "provision.node.monitoring.collector:run", seconds=20, only_with=paths.MONITORING_RECORD),
        Step("alerts", "provision.node.monitoring.alerts:forward", seconds=20, only_with=paths.ALERT_FORWARDING),
    ),
)


class _Child(NamedTuple):
    step: Step
    pid: int
    pipe: int  # carries the step's error, and closes when it ends
    deadline: float


def run(stages: Sequence[Sequence[Step]] = STAGES, record: str = RECORD) -> None:
    """Run the steps, and record the error of each one that failed."""
    directory = os.path.dirname(record)
    os.makedirs(directory, exist_ok=True)
    errors = {}
    for stage in stages:
        children = []
        for step in stage:
            if step.only_with and not os.path.exists(step.only_with):
                continue
            try:
                children.append(_start(step, f"{directory}/{step.name}.lock"))
            except BlockingIOError:
                errors[step.name] = "an earlier run is still hung"
            except OSError as error:
                errors[step.name] = str(error)
        for child in sorted(children, key=lambda child: child.deadline):
            if failure := _finish(child):
                errors[child.step.name] = failure
    for name, failure in errors.items():
        sys.stderr.write(f"The step {name} failed: {failure}\n")
    disk.write_record(record, {"time": time.time(), "monotonic": time.monotonic(), "errors": errors})


def _start(step: Step, lock_path: str) -> _Child:
    """The child keeps the lock until it is gone, so processes that are stuck in the kernel do not pile up."""
    with open(os.open(lock_path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        reader, writer = os.pipe()
        pid = os.fork()
        if not pid:
            try:
                os.setsid()
                os.write(writer, _attempt(step).encode(errors="replace")[:_MAX_ERROR_BYTES])
                os._exit(0)
            finally:
                os._exit(1)
    os.close(writer)
    return _Child(step, pid, reader, time.monotonic() + step.seconds)


def _attempt(step: Step) -> str:
    """The step's error, or an empty string."""
    try:
        call(step.target)
    except (GpufabError, OSError) as error:
        return cause_of(error)
    except Exception as error:
        import traceback

        traceback.print_exc()
        return f"{type(error).__name__}: {error}"
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
    return ""


def _finish(child: _Child) -> str:
    with open(child.pipe, "rb", buffering=0) as pipe:
        if not select.select([pipe], [], [], max(child.deadline - time.monotonic(), 0))[0]:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # it is not reaped, as it may never exit
            return f"it did not finish in {child.step.seconds:g} s"
        error = pipe.read(_MAX_ERROR_BYTES).decode(errors="replace")
    _, status = os.waitpid(child.pid, 0)
    return error or ("its process died" if status else "")
