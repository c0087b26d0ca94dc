"""The record of the hardware that the health check expects."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass
from typing import Sequence

from provision.node.health import baseline, files, sensors
from provision.node.health.baseline import Baseline
from provision.node.machine import Machine
from provision.node.resources.base import Drift, Resource
from provision.node.system import boot, docker, rdma_ports, storage
from provision.shared import paths
from provision.shared.errors import GpufabError
from provision.shared.text import counted, list_some

_NVLINK_SECONDS = 40


@dataclass(frozen=True)
class ExpectedHardware(Resource):
    """Records the GPUs, NVLinks and RDMA ports that work. What has vanished stays on record, with a warning."""

    node: str
    ignored_gpus: Sequence[str]
    project_directory: str

    def label(self) -> str:
        return "expected hardware"

    def is_warn_only(self) -> bool:
        return True

    def read(self, machine: Machine) -> Drift | None:
        old, seen = baseline.read(), self._seen(machine)
        new = baseline.grown(old, seen)
        if old is None or new.text() != old.text():
            return Drift(f"record {counted(len(new.gpus), 'GPU')} and {counted(len(new.rdma_ports), 'RDMA port')}")
        if lost := baseline.losses(old, seen):
            raise GpufabError(
                f"the node lacks what an earlier bootstrap saw: {list_some(lost)}",
                f"Repair it, or if the change is deliberate, run `gpufab release {self.node} --accept`.",
            )
        return None

    def repair(self, machine: Machine) -> None:
        machine.write(files.stored(baseline.NAME), baseline.grown(baseline.read(), self._seen(machine)).text())

    def _seen(self, machine: Machine) -> Baseline:
        ignored = sorted(bus.lower() for bus in self.ignored_gpus)
        cards = [gpu for gpu in machine.facts["gpus"] if gpu["bus"] not in ignored]
        # A known GPU that is on the bus has not vanished, even if its driver is broken or awaits a reboot.
        old = baseline.read()
        known = set(old.gpus if old else ()).intersection(machine.facts["gpu_buses"]).difference(ignored)
        return Baseline(
            node=self.node,
            boot=boot.boot_id(),
            since=time.time(),
            gpus=sorted({*known, *(gpu["bus"] for gpu in cards)}),
            ignored_gpus=ignored,
            nvlinks=sensors.Sensors(_NVLINK_SECONDS, is_exclusive=False).nvlinks(cards) if len(cards) > 1 else {},
            rdma_ports=rdma_ports.active(),
            directories=self._directories(machine),
        )

    def _directories(self, machine: Machine) -> list[str]:
        state = machine.state
        directories = {"/", *(state.get("mounts", name)["place"] for name in state.keys("mounts"))}
        for path in (paths.STATE, docker.data_directory(), self.project_directory):
            resolved = path
            with contextlib.suppress(GpufabError):  # a mount that is down is another role's to report
                resolved = storage.resolve(path, state).path
            directories.add(resolved)
        return sorted(directories)
