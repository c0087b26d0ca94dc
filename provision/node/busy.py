"""Finding the workloads that make a node busy."""

from __future__ import annotations

from typing import Any, Mapping

from provision.node.jobs import claims
from provision.node.kubernetes import membership
from provision.node.slurm import membership as slurm
from provision.node.system import docker, gpus
from provision.shared.docker_run import JOB_LABEL, ROLE_LABEL
from provision.shared.errors import Unknown


def list_workloads(facts: Mapping[str, Any]) -> list[str]:
    """Describe each workload that a Docker restart, a systemd reload, a driver change or a reboot would disturb."""
    workloads = [f"job {claim['job']}" for claim in claims.held()] + membership.user_pods() + slurm.jobs()
    if facts["gpu_buses"]:
        workloads += dict.fromkeys(
            f"the GPU process {gpu_process['name']} (pid {gpu_process['pid']})" for gpu_process in gpus.users()
        )
    try:
        running = docker.request("GET", "/containers/json") if docker.is_running() else []
    except Unknown:
        running = []
    for container in running:
        name, labels = docker.name_of(container), docker.own_labels(container)
        role = labels.get(ROLE_LABEL)
        if role == "workspace" and docker.has_user_processes(name):
            workloads.append(f"a user's work in {name}")
        elif role not in docker.LONG_LIVED_ROLES and f"job {labels.get(JOB_LABEL)}" not in workloads:
            workloads.append(f"the container {name}")
    return workloads
