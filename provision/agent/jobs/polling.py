"""Passing a coordinator's orders to the job's keeper on this node, and reading how its container is doing."""

from __future__ import annotations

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
    exits = sorted(glob.glob(f"{runtime}/run/*.exit"), key=os.path.getmtime)
    progress = glob.glob(f"{runtime}/run/progress")
    return {
        **status,
        "clock": now,
        "exits": [json.loads(disk.read(path) or "") for path in exits],
        # A container that ended with no code was removed by force.
        "launcher": int(launcher) if launcher.isdigit() else 137 if status["phase"] == ENDED else None,
        "ranks": len(glob.glob(f"{runtime}/run/*.running")),
        "printed": sum(map(os.path.getsize, glob.glob(f"{paths.job(job)}/logs/{attempt}/rank-*.log"))),
        "progress": max(map(os.path.getmtime, progress), default=0),
    }
