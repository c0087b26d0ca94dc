"""The handler of the requests of `upgrade` and `reboot`."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Mapping, cast

from provision.node import busy, schedulers
from provision.node.jobs import claims, job_status, listing, publisher
from provision.node.jobs.local_node import THIS_NODE
from provision.node.kubernetes import membership
from provision.node.link import Link
from provision.node.machine import Machine, RunOptions
from provision.node.maintenance import condition, packages, slurm
from provision.node.resources import reboot as reboots
from provision.node.state import State
from provision.node.system import driver, gpus
from provision.node.system.boot import boot_id
from provision.shared import disk, os_release, paths
from provision.shared.errors import GpufabError
from provision.shared.protocol.maintenance import (
    DRAIN_REASON,
    Condition,
    InstallStatus,
    Maintenance,
    Progress,
    Status,
    UpgradePlan,
    Workloads,
)
from provision.shared.text import list_some

_NFS_TABLE = "/var/lib/nfs/etab"  # it also has the exports that gpufab did not make


class Requests(Maintenance):
    def __init__(self, link: Link) -> None:
        self._link = link

    def _machine(self, operator: str = "") -> Machine:
        return Machine(self._link, State(), os_release.current(), RunOptions(operator=operator))

    def status(self, node: str) -> Status:
        exported = [line.split()[0] for line in (disk.read(_NFS_TABLE) or "").splitlines() if line.strip()]
        exports = sorted({*exported, *State().keys("exports")})
        services = {
            "has the registry": disk.read_record(paths.CLUSTER_RECORD).get("registry_node") == node,
            f"exports {list_some(exports)}": exports,
            "is the control node of Kubernetes": os.path.exists(paths.KUBERNETES_ADMIN),
            "is Slurm's controller": slurm.is_controller(),
        }
        return {
            "progress": cast(Progress, _progress()),
            "boot": boot_id(),
            "reboot_reason": packages.reboot_reason(self._machine().packager),
            "kernel_without_driver": driver.next_kernel_without_module(),
            "services": [service for service, is_here in services.items() if is_here],
            "has_exports": bool(exports),
        }

    def save_progress(self, changes: Mapping[str, Any]) -> None:
        progress = {name: value for name, value in {**_progress(), **changes}.items() if value}
        if progress:
            disk.write_record(paths.MAINTENANCE_RECORD, progress)
        elif os.path.exists(paths.MAINTENANCE_RECORD):
            THIS_NODE.remove_durably(paths.MAINTENANCE_RECORD)

    def drain(self, node: str, by: str) -> None:
        with THIS_NODE.lock("drain-orders"):  # as `gpufab drain` does
            if not claims.drain():
                claims.set_drain(by, DRAIN_REASON, THIS_NODE)
        if found := slurm.find(node):
            slurm.drain(found)

    def undrain(self, node: str) -> None:
        with THIS_NODE.lock("drain-orders"):
            if claims.drain().get("reason") == DRAIN_REASON:
                claims.set_drain("", "", THIS_NODE)
        if found := slurm.find(node):
            slurm.undrain(found)

    def running_jobs(self) -> list[str]:
        return [claim["job"] for claim in claims.held()] + schedulers.jobs()

    def workloads(self, node: str, is_thorough: bool) -> Workloads:
        statuses = {}
        unfinished = {job for job, heading in listing.headings().items() if not heading.state}
        for job in sorted(unfinished.union(THIS_NODE.list_directory(paths.COORDINATED_JOBS))):
            with contextlib.suppress(GpufabError):  # a job with a damaged record still has its claim
                status = job_status.read(job, THIS_NODE)
                if status["leading"] or (status["record"] and not status["record"]["outcome"]):
                    statuses[job] = status
        held = [claim["job"] for claim in claims.held()]
        others = []
        if is_thorough:
            scheduled = {*(f"job {job}" for job in held), *membership.user_pods()}
            others = [work for work in busy.list_workloads({"gpu_buses": gpus.on_pci_bus()}) if work not in scheduled]
        found = slurm.find(node)
        return {
            "statuses": statuses,
            "claims": held,
            "slurm_jobs": slurm.jobs(found) if found else [],
            "others": others,
            "inhibitors": reboots.inhibitors() if is_thorough else [],
        }

    def resend_secrets(self, job: str) -> None:
        with contextlib.suppress(FileNotFoundError):  # the job has moved
            disk.write(publisher.broadcast_request_file(job), "", create_directory=False)

    def plan_upgrade(self, check: bool) -> UpgradePlan:
        return packages.plan(self._machine(), check)

    def start_install(self, operator: str, summary: str) -> None:
        machine = self._machine(operator)
        machine.log(status="began", role="upgrade", resource="packages", change=summary)
        packages.start_install(machine)

    def install_status(self, wait_seconds: float) -> InstallStatus:
        return packages.install_status(wait_seconds)

    def reboot(self, boot: str, operator: str, reason: str, force: bool) -> None:
        if boot == boot_id():
            machine = self._machine(operator)
            machine.packager.wait_for_lock(machine.say)  # an unattended upgrade must not be cut short
            machine.log(status="began", role="upgrade", resource="reboot", change=f"reboot {reason}")
            reboots.start(force)

    def condition(self, node: str) -> Condition:
        return condition.read(node)

    def gpu_facts(self) -> dict[str, Any]:
        return gpus.survey()


def _progress() -> dict[str, Any]:
    return {name: value for name, value in disk.read_record(paths.MAINTENANCE_RECORD).items() if name != "format"}
