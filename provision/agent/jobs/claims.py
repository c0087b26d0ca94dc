"""Who has this node's slots, GPUs and ports. A claim lasts exactly as long as its job's keeper."""

from __future__ import annotations

import glob
import time
from typing import Any, Mapping

from .. import disk, paths
from ..kubernetes import share
from . import caches, store, units

DRAIN = f"{paths.STATE}/drain.json"


def held() -> list[dict[str, Any]]:
    return list(filter(None, map(disk.read_record, sorted(glob.glob(f"{paths.RUNNING_JOBS}/*/claim.json")))))


def of(job: str) -> dict[str, Any]:
    return disk.read_record(f"{paths.running_job(job)}/claim.json")


def take(claim: Mapping[str, Any], slots: int, container: str) -> bool:
    """False if another job has got in since the survey. A job's new claim replaces its old one."""
    job = claim["job"]
    is_renewal = of(job).get("term") == claim["term"]
    if not is_renewal:
        units.stop(units.KEEPER, job)
    with store.turn("claims"):
        others = [other for other in held() if other["job"] != job]
        taken = {thing for other in others for thing in other["gpus"] + other["ports"]} | {*share.gpus()}
        if taken.intersection(claim["gpus"] + claim["ports"]) or sum(one["slots"] for one in (*others, claim)) > slots:
            return False
        if not is_renewal:
            if drain():
                return False
            # However the keeper ends, its container goes before its claim does.
            cleanup = f"ExecStopPost=-/usr/bin/env docker rm --force --volumes {container}"
            units.start(units.KEEPER, job, ["After=docker.service", cleanup, caches.MEASURE_AFTER_UNIT])
        disk.write_record(f"{paths.running_job(job)}/claim.json", claim, new_folder=False)
    return True


def drain() -> dict[str, Any]:
    return disk.read_record(DRAIN)


def set_drain(by: str, reason: str) -> None:
    """Without `by`, the node takes jobs again."""
    with store.turn("claims"):
        if by:
            disk.write_record(DRAIN, {"by": by, "reason": reason, "since": time.time()})
        else:
            disk.remove(DRAIN)
