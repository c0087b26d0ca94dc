"""Containers."""

from __future__ import annotations

import shutil
import time
from dataclasses import dataclass
from typing import Any, Mapping, Sequence

from provision.node import facts
from provision.node.machine import Machine
from provision.node.resources.base import Drift, Resource, fingerprint
from provision.node.system import docker, gpus
from provision.shared import disk, edits, process
from provision.shared.docker_run import NAME_LABEL, ContainerDescription
from provision.shared.errors import Deferred, GpufabError

_SPEC_LABEL = "gpufab.spec"
GPU_PROOF = "GPUs in a container"
_START_TIMEOUT_SECONDS = 60


def gpu_access(machine: Machine, uuids: Sequence[str]) -> dict[str, Any]:
    if not uuids:
        return {}
    # Docker looks for NVIDIA's hook only when it starts.
    if machine.pending_action("docker") == "restart" and not machine.state.get("proven", GPU_PROOF):
        raise Deferred("GPU access waits for Docker's restart", "Run bootstrap again when the node is idle.")
    return gpus.access(machine.facts["gpus"], docker.has_cdi())


@dataclass(frozen=True)
class Container(ContainerDescription, Resource):
    """A container on the host's network, recreated when its description or `revision` changes.

    `mounts` are (node path, container path) or (node path, container path, "readonly"). `role` is
    "service", "workspace" (not replaced while someone works in it) or "job". It is ready once it listens on `port`.
    """

    port: int | None = None
    revision: str = ""

    def label(self) -> str:
        return f"container {self.name}"

    def _fingerprint(self) -> str:
        fields = self.image, self.command, self.env, self.mounts, self.gpus, self.options, self.role
        return fingerprint(*fields, self.revision)

    def read(self, machine: Machine) -> Drift | None:
        container = docker.container(self.name)
        if container is None:
            return Drift("create")
        labels = container["Config"]["Labels"] or {}
        if labels.get(NAME_LABEL) != self.name:
            raise GpufabError(
                "a container that gpufab did not create has this name",
                f"Keep it under another name (`docker rename {self.name} {self.name}-old`) and run again.",
            )
        is_running = container["State"]["Status"] == "running"
        if labels[_SPEC_LABEL] == self._fingerprint():
            if not is_running:
                return Drift("start")
            if not docker.has_saved_start(container):
                return Drift("have Docker save that it runs")
            return Drift("bring its /etc/hosts up to date") if self._has_stale_hosts(container) else None
        if (
            is_running
            and self.role == "workspace"
            and not machine.run_options.force
            and docker.has_user_processes(self.name)
        ):
            raise Deferred(
                "the container is out of date, but someone is working in it",
                "Run bootstrap again when they have left, or now with --force.",
            )
        return Drift("replace")

    def repair(self, machine: Machine) -> None:
        container = docker.container(self.name)
        is_current = container and container["Config"]["Labels"][_SPEC_LABEL] == self._fingerprint()
        if is_current and container["State"]["Status"] == "running":
            if not docker.has_saved_start(container):
                docker.save_state(container)
            if self._has_stale_hosts(container):
                # The file is overwritten in place, because the container has this inode mounted.
                shutil.copyfile("/etc/hosts", container["HostsPath"])
        elif is_current:
            process.run(["docker", "restart", self.name]).check("docker restart", self._next_step())
        else:
            self._create(machine, replace=bool(container))
        self._wait_until_ready()

    def _create(self, machine: Machine, replace: bool) -> None:
        flags = [] if self.role == "job" else [f"--label={_SPEC_LABEL}={self._fingerprint()}", "--restart=always"]
        argv = self.argv(gpu_access(machine, self.gpus), extra_flags=flags)
        if replace:
            docker.remove(self.name)
        if self.port in facts.listening_ports():
            raise GpufabError(
                f"something else listens on port {self.port}",
                f"Find it with `ss -ltnp sport = {self.port}`; stop it, or set another port in the inventory.",
            )
        process.run(argv, 300).check("docker run", self._next_step())

    def _has_stale_hosts(self, container: Mapping[str, Any]) -> bool:
        """A container copies the node's file when it starts, and would never learn of a node added since."""
        on_node = edits.block_lines(disk.read("/etc/hosts") or "", "hosts")
        in_container = edits.block_lines(disk.read(container["HostsPath"]) or "", "hosts")
        return self.role == "workspace" and on_node != in_container

    def _next_step(self) -> str:
        return f"Fix the error above, run `docker rm -f {self.name}` on the node, and run again."

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while time.monotonic() < deadline and docker.container(self.name)["State"]["Status"] == "running":
            if self.port is None or self.port in facts.listening_ports():
                return
            time.sleep(0.05)
        logs = process.run(["docker", "logs", "--tail=8", self.name]).tail()
        raise GpufabError(f"the container did not come up:\n{logs}", self._next_step())
