"""Passing a coordinator's orders to the job's keeper on this node, and reading how its container is doing."""

from __future__ import annotations

import contextlib
import glob
import json
import os
from typing import Any

from .. import disk, paths
from . import claims, store
from .keeper import ENDED, IDLE_SECONDS


def hold(job: str) -> None:
    """Keep the claim between attempts."""
    _order(job, hold=store.clock() + IDLE_SECONDS)


def _order(job: str, **orders: Any) -> None:
    path = f"{paths.running_job(job)}/orders.json"
    if claims.of(job):
        disk.write_record(path, {**disk.read_record(path), **orders}, new_folder=False)


def poll(job: str, attempt: int, order: str, until: float, hold_seconds: float) -> dict[str, Any]:
    """Pass on an order with a lease that ends at `until` on this node's clock, and say how things stand."""
    runtime, now = paths.running_job(job), store.clock()
    if not claims.of(job):
        return {"clock": now, "phase": ENDED, "gone": True}
    before = disk.read_record(f"{runtime}/orders.json")
    until = max(until, before["until"]) if before.get("attempt") == attempt else until
    _order(job, attempt=attempt, order=order, until=until, hold=now + hold_seconds)
    status = disk.read_record(f"{runtime}/status.json")
    status = status if status.get("attempt") == attempt else {"phase": ""}
    launcher = (disk.read(f"{runtime}/run/launcher") or "").strip()
    # Read last, so that a rank's exit is never reported later than its launcher's.
    exits = _exits(f"{runtime}/run")
    progress = max(map(os.path.getmtime, glob.glob(f"{runtime}/run/progress")), default=0)
    printed = _printed(job, attempt)
    if glob.glob(f"{runtime}/run/*.finishing"):  # waiting for a finished rank's children is no stall
        printed, progress = printed + now, progress and progress + now
    return {
        **status,
        "clock": now,
        "exits": exits,
        "start_failure": _start_failure(f"{runtime}/run/start-failure"),
        # A container that ended with no code was removed by force.
        "launcher": int(launcher) if launcher.isdigit() else 137 if status["phase"] == ENDED else None,
        "ranks": len(glob.glob(f"{runtime}/run/*.running")),
        "printed": printed,
        "progress": progress,
    }


def _exits(folder: str) -> list[dict[str, Any]]:
    """The reports of ranks and commands that have ended, the oldest first."""
    found = []
    for path in glob.glob(f"{folder}/*.exit"):
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:  # torchrun may restart a rank
            found.append((os.fstat(file.fileno()).st_mtime, json.load(file)))
    reports = [report for _, report in sorted(found, key=lambda pair: pair[0])]
    # Whether a rank's failure under the job's own torchrun ends the job is for its command to say.
    return [report for report in reports if not report.get("provisional")]


def _start_failure(path: str) -> dict[str, Any] | None:
    """Why kit/start_check.py has kept the launcher from starting."""
    text = disk.read(path)
    return dict(json.loads(text)) if text else None


def _printed(job: str, attempt: int) -> float:
    """A launcher's own lines are no sign of progress, but a command's are."""
    has_command = bool(glob.glob(f"{paths.running_job(job)}/run/command.*"))
    pattern = "*.log" if has_command else "rank-*.log"
    return sum(map(os.path.getsize, glob.glob(f"{paths.job(job)}/logs/{attempt}/{pattern}")))
