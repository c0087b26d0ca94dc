"""Setting up, ordering and reading this node's part of a job, on behalf of its coordinator."""

from __future__ import annotations

import glob
import json
import os
import shutil
from typing import Any, Mapping

from .. import disk, paths, process
from ..errors import Failure
from ..sources import network
from . import caches, claims, store, users
from .keeper import ENDED, IDLE_SECONDS


def stage(job: str, what: Mapping[str, Any], files: Mapping[str, str], user: str) -> None:
    """Lay out all that an attempt's container mounts, and then hand `what` to the keeper."""
    runtime = paths.running_job(job)
    if not claims.of(job):
        raise Failure("the job's claim on it has lapsed")
    ids = users.required_account(user)
    # Once for each keeper: after a power cut, files that were never flushed may be empty.
    if not os.path.exists(f"{runtime}/stage.json"):
        _unpack(job, ids)
    shutil.rmtree(f"{runtime}/run", ignore_errors=True)
    caches.make(user)
    for folder in (what["logs"], f"{paths.job(job)}/kit", f"{runtime}/run", f"{runtime}/key"):
        os.makedirs(folder, 0o700, exist_ok=True)
        os.chown(folder, ids["uid"], ids["gid"])
    # Not in the container's description, which is in the job's record and shows in `ps`.
    files = {**files, f"{runtime}/key/sources.env": network.as_lines()}
    for path, text in files.items():
        disk.write(path, text, 0o600)
        os.chown(path, ids["uid"], ids["gid"])
    disk.write_record(f"{runtime}/stage.json", what, new_folder=False)


def _unpack(job: str, ids: Mapping[str, Any]) -> None:
    """Over what an earlier attempt left, since it may have written to relative paths."""
    home = paths.job(job)
    os.makedirs(f"{home}/code", exist_ok=True)
    process.run(["tar", "-xzf", store.archive(job), "--no-same-owner", "-C", home, "code"], 600).must(
        "unpacking the code"
    )
    process.run(["chown", "-hR", f"{ids['uid']}:{ids['gid']}", f"{home}/code"], 600).must("chown")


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
