"""The node's health at this moment, for those who cannot wait for the next check. Nothing here writes."""

from __future__ import annotations

import json
import sys
import time
from typing import Any, Mapping

from provision.node.health import baseline as baselines
from provision.node.health import faults, files, kernel_log, sensors
from provision.node.health.baseline import Baseline
from provision.node.health.quarantine import Ledger
from provision.node.system import boot
from provision.shared.errors import GpuError
from provision.shared.hardware import describe_quarantine
from provision.shared.protocol.health import Quarantine

_LOG_SECONDS = 2
_RECENT_SECONDS = 15 * 60


def quarantines(baseline: Baseline | None = None) -> list[Quarantine]:
    """The stored ones, and those that new Xids and missing GPUs are about to cause.

    A restart comes seconds after its fault, so it needs both.
    """
    baseline = baseline or baselines.read()
    if baseline is None:
        return []
    # The check saves the ledger before the cursor, so in this order no Xid is missed.
    xids = kernel_log.read(baseline, files.read_report().get("cursor", ""), _LOG_SECONDS).xids
    ledger = Ledger()
    missing = [fault for fault in faults.of_devices(baseline, sensors.devices(baseline)) if fault.kind == "gpu-missing"]
    ledger.add([*faults.of_xids(baseline, xids), *missing], baseline.node, boot.boot_id(), time.time())
    ignored = {entry.id for entry in ledger.forgive(baseline.ignored_gpus)}
    return [view for view in ledger.views(baseline.node) if view["id"] not in ignored]


def unusable_gpus() -> list[str]:
    """The bus ids of the GPUs that no job may get. Raises if the whole node is quarantined."""
    in_force = [quarantine for quarantine in quarantines() if not quarantine["withheld"]]
    for quarantine in in_force:
        if not quarantine["gpu"]:
            raise GpuError(describe_quarantine(quarantine), quarantine["fix"])
    return [quarantine["gpu"] for quarantine in in_force]


def why_out_of_service(drain: Mapping[str, Any]) -> str:
    """For Slurm and Kubernetes. They cannot withhold one GPU, so any quarantine takes the whole node."""
    for quarantine in quarantines():
        if not quarantine["withheld"]:
            return f"quarantined: {quarantine['cause']}"
    return f"drained by {drain['by']}: {drain['reason'] or 'no reason given'}" if drain else ""


def looks_bad() -> bool:
    """Whether a fault has appeared lately, even one that is not confirmed yet."""
    known = quarantines()
    if any(one["withheld"] or time.time() - one["since"] < _RECENT_SECONDS for one in known):
        return True
    quarantined = {one["gpu"] for one in known}
    suspects = files.read_report().get("faults", ())
    return any(fault["gpu"] not in quarantined and fault["kind"] != "slowdown" for fault in suspects)


def answer_peer() -> None:
    """The command with which another node's circuit breaker asks this one."""
    sys.stdout.write(json.dumps({"looks_bad": looks_bad()}) + "\n")
