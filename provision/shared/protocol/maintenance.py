"""The requests with which `upgrade` and `reboot` take a node out of service, change it, and check it."""

from __future__ import annotations

from typing import Any, Mapping, Protocol, TypedDict

from provision.shared.protocol.call import Json
from provision.shared.protocol.jobs import JobStatus

# It tells a later run which drains to end, so it is part of a stored format.
DRAIN_REASON = "gpufab upgrade or reboot"


class Condition(TypedDict):
    """What a node must still have after its maintenance, and what was wrong with it already."""

    checks: dict[str, str]  # a subject, such as "the service docker", and its problem, which is empty if it works
    faults: dict[str, str]  # the health check's, by key


class RebootOrder(TypedDict):
    nodes: list[str]  # all that the same `reboot` command selected
    boot: str  # the id of the boot that must end


class Progress(TypedDict, total=False):
    """What a node stores while a run is unfinished."""

    before: Condition  # present from the first change until the node has passed its checks
    reboot: RebootOrder
    moving: dict[str, int]  # the jobs that were stopped and must be resumed, each with its number of attempts


class Status(TypedDict):
    progress: Progress
    boot: str
    reboot_reason: str  # completes "the node must reboot". Empty if it need not
    kernel_without_driver: str  # the kernel that boots next, if it has no NVIDIA module
    services: list[str]  # what it does for jobs on other nodes, such as "has the registry"
    has_exports: bool


class Workloads(TypedDict):
    statuses: dict[str, JobStatus]  # of the jobs that this node does not know to be over
    claims: list[str]  # the jobs that hold slots here
    slurm_jobs: list[str]
    others: list[str]  # what no scheduler started
    inhibitors: list[str]


class UpgradePlan(TypedDict):
    packages: dict[str, str]  # the new version of each
    kept_back: list[str]
    source_errors: list[str]
    reboot_reason: str  # that the new packages are expected to give


class InstallStatus(TypedDict):
    is_running: bool
    exit_code: int | None  # None unless an install has run to its end since the boot
    output: str  # its last lines


class Maintenance(Protocol):
    """Every request may be repeated. `node` is the inventory's name for the node that is asked."""

    def status(self, *, node: str) -> Status: ...

    def save_progress(self, *, changes: Mapping[str, Any]) -> None:
        """Replace these fields of the Progress. None removes one."""

    def drain(self, *, node: str, by: str) -> None:
        """Drain the node for the built-in queue and for Slurm. An existing drain is left as it is."""

    def undrain(self, *, node: str) -> None:
        """End only the drains that `drain` made."""

    def running_jobs(self) -> list[str]:
        """Those of all schedulers."""

    def workloads(self, *, node: str, is_thorough: bool) -> Workloads:
        """`others` and `inhibitors` are looked for only if it `is_thorough`."""

    def resend_secrets(self, *, job: str) -> None:
        """Have a job that waits on this node give them to its witnesses again."""

    def plan_upgrade(self, *, check: bool) -> UpgradePlan:
        """Refresh the package lists, under `check` in a private copy, and simulate the upgrade."""

    def start_install(self, *, operator: str, summary: str) -> None:
        """Upgrade the packages in a unit of its own, which outlives this agent."""

    def install_status(self, *, wait_seconds: float) -> InstallStatus: ...

    def reboot(self, *, boot: str, operator: str, reason: str, force: bool) -> None:
        """Does nothing unless the node is still in that boot."""

    def condition(self, *, node: str) -> Condition: ...

    def gpu_facts(self) -> Json: ...
