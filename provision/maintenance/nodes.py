"""The roll's access to the cluster: requests that outlast a dropped connection, and all schedulers as one."""

import contextlib
import threading
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from provision.config.kubernetes import kubernetes_control_node, kubernetes_members
from provision.engine.context import RunContext, operator
from provision.engine.model import Cluster
from provision.engine.reboots import reboot_blocker
from provision.events import Notice, Progress
from provision.maintenance.kubernetes import Kubernetes, Pod
from provision.shared import hardware
from provision.shared.errors import GpuError, GpufabError
from provision.shared.process import CommandResult
from provision.shared.protocol import kubernetes
from provision.shared.protocol.call import Call
from provision.shared.protocol.events import NodeEvent
from provision.shared.protocol.maintenance import (
    Condition,
    InstallStatus,
    Maintenance,
    Status,
    UpgradePlan,
    Workloads,
)
from provision.ssh import UnreachableError

R = TypeVar("R")

_RETRY_SECONDS = 2
_SCHEDULER_SECONDS = 120  # for Kubernetes's API or slurmctld to come back after their packages were upgraded
_INSTALL_POLL_SECONDS = 2


class Nodes:
    """Any thread may use it. The nodes must have been locked, through `context`."""

    def __init__(self, context: RunContext, cluster: Cluster) -> None:
        self._context = context
        self._clock = context.clock
        self._nodes = {node.name: node for node in cluster.nodes}
        self._locks = {name: threading.Lock() for name in self._nodes}
        self._disconnected = {node.name for node in cluster.nodes if not node.known}
        settings = {node.name: node.settings for node in cluster.nodes}
        self._control_node = kubernetes_control_node(settings)
        self._kubernetes = Kubernetes(self._kubectl, kubernetes_members(settings))
        self.names = list(self._nodes)

    def timeout(self, name: str) -> int:
        """The seconds for which the node may be away."""
        return self._nodes[name].settings.number("driver_reboot_timeout", 1)

    def reboot_blocker(self, name: str) -> str:
        return reboot_blocker(self._nodes[name], list(self._nodes.values()))

    def _retry(self, work: Callable[[], R], silent_seconds: float, error_seconds: float) -> R:
        """Retry for so long if the node does not answer, and for so long after any other error."""
        began = self._clock.monotonic()
        has_reconnected = False
        while True:
            try:
                return work()
            except UnreachableError:
                if not has_reconnected:  # the connection may have dropped long ago
                    has_reconnected = True
                    continue
                if self._clock.monotonic() - began >= silent_seconds:
                    raise
            except GpufabError:
                if self._clock.monotonic() - began >= error_seconds:
                    raise
            self._clock.sleep(_RETRY_SECONDS)

    def _call(self, name: str, call: Call[R]) -> R:
        return self._retry(lambda: self._call_once(name, call), self.timeout(name), 0)

    def _call_once(self, name: str, call: Call[R]) -> R:
        def on_event(event: NodeEvent) -> None:
            if event["type"] == "notice":
                self._context.emit(Notice(f"{name}: {event['text']}"))

        with self._locks[name]:
            try:
                if name in self._disconnected:
                    self._reconnect(name)
                return self._context.fleet.sessions[name].call(call, on_event)
            except UnreachableError:
                self._disconnected.add(name)
                raise

    def _reconnect(self, name: str) -> None:
        try:
            self._context.reconnect(name)
            self._disconnected.discard(name)
        finally:
            self._context.emit(Progress(name, ""))

    def _call_scheduler(self, name: str, call: Call[R], is_needed: bool) -> R:
        """For a request that may ask Slurm. Only a node that `is_needed` is waited for."""
        limits = (self.timeout(name), _SCHEDULER_SECONDS) if is_needed else (0, 0)
        return self._retry(lambda: self._call_once(name, call), *limits)

    def _kubectl(self, arguments: Sequence[str]) -> str:
        call = Call(kubernetes.Kubernetes.run, arguments=arguments)

        def run() -> str:
            result = CommandResult(*self._call_once(self._control_node, call))
            return result.check(f"kubectl {arguments[0]}", f"See `journalctl -u kubelet` on {self._control_node}.")

        return self._retry(run, _SCHEDULER_SECONDS, _SCHEDULER_SECONDS)

    def status(self, name: str) -> Status:
        return self._call(name, Call(Maintenance.status, node=name))

    def save_progress(self, name: str, **changes: object) -> None:
        self._call(name, Call(Maintenance.save_progress, changes=changes))

    def drain(self, name: str, is_needed: bool) -> None:
        user = self._context.connector.user(self._context.fleet.logins[name])
        self._call_scheduler(name, Call(Maintenance.drain, node=name, by=user), is_needed)

    def undrain(self, name: str) -> None:
        self._call_scheduler(name, Call(Maintenance.undrain, node=name), is_needed=False)

    def cordon(self, names: Collection[str]) -> None:
        self._kubernetes.cordon(names)

    def uncordon(self, names: Collection[str]) -> None:
        self._kubernetes.uncordon(names)

    def pods(self) -> list[Pod]:
        return self._kubernetes.pods()

    def workloads(self, name: str, is_needed: bool) -> Workloads:
        return self._call_scheduler(name, Call(Maintenance.workloads, node=name, is_thorough=is_needed), is_needed)

    def resend_secrets(self, name: str, job: str) -> None:
        """If the node does not answer, another takes the job over, and sends them then."""
        if name in self._nodes:
            with contextlib.suppress(GpufabError):
                self._call_once(name, Call(Maintenance.resend_secrets, job=job))

    def plan_upgrade(self, name: str, check: bool) -> UpgradePlan:
        return self._call(name, Call(Maintenance.plan_upgrade, check=check))

    def start_install(self, name: str, summary: str) -> None:
        self._call(name, Call(Maintenance.start_install, operator=operator(), summary=summary))

    def wait_for_install(self, name: str) -> InstallStatus:
        call = Call(Maintenance.install_status, wait_seconds=_INSTALL_POLL_SECONDS)
        while (status := self._call(name, call))["is_running"]:
            self._context.emit(Progress(name, "installing", status["output"].rpartition("\n")[2]))
        return status

    def reboot(self, name: str, boot: str, reason: str, force: bool) -> None:
        """Returns once the node has finished a later boot than `boot`."""
        call = Call(Maintenance.reboot, boot=boot, operator=operator(), reason=reason, force=force)
        with contextlib.suppress(UnreachableError):  # the shutdown may end the connection before the reply is sent
            self._call_once(name, call)
        with self._locks[name]:
            self._disconnected.add(name)
            self._context.wait_for_reboot(name, [], boot, self.timeout(name))
            self._disconnected.discard(name)

    def condition(self, name: str) -> Condition:
        condition = self._call(name, Call(Maintenance.condition, node=name))
        condition["checks"] |= self._kubernetes.readiness(name)
        return condition

    def gpu_problem(self, name: str) -> str:
        """Empty if every GPU on the bus works, as the role `driver` requires after a reboot."""
        facts = self._call(name, Call(Maintenance.gpu_facts))
        try:
            hardware.working_gpus(facts, self._nodes[name].settings.words("nvidia_ignore"))
        except GpuError as error:
            return error.cause
        return ""
