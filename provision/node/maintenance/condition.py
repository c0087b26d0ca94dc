"""What works on this node. The same checks run before its maintenance and after it."""

from __future__ import annotations

import os
import sys
from typing import Any, Mapping, Sequence

from provision.node.health import baseline as baselines
from provision.node.health import check, faults, quarantine
from provision.node.images import records
from provision.node.maintenance import slurm
from provision.node.system import docker, gpus, storage
from provision.shared import disk, loader, paths, process
from provision.shared.docker_run import ROLE_LABEL, gpu_flags
from provision.shared.errors import GpufabError
from provision.shared.protocol.maintenance import Condition

_SERVICES = (
    *("docker", "containerd", "nvidia-fabricmanager", "nfs-server", "kubelet", "gpufab-containerd"),
    *("munge", "slurmd", "slurmctld", "slurmdbd"),
)
_GPU_SECONDS = 300  # without persistence mode, each GPU takes seconds to start


def read(node: str) -> Condition:
    cards = [gpu for gpu in gpus.survey()["gpus"] if not gpu["mig"]]
    checks = {**_services(), **_mounts(), **_slurm(node)}
    if cards:
        checks["CUDA"] = _cuda(cards)
    if not checks["the service docker"]:
        try:
            checks.update(_containers(cards))
        except GpufabError as error:
            checks["the service docker"] = error.cause
    return {"checks": checks, "faults": _faults()}


def _services() -> dict[str, str]:
    states = process.run(["systemctl", "is-active", *_SERVICES]).out.split() or ["unknown"] * len(_SERVICES)
    problems = ["" if state == "active" else f"it is {state}" for state in states]
    return {f"the service {name}": problem for name, problem in zip(_SERVICES, problems)}


def _mounts() -> dict[str, str]:
    """Those of /etc/fstab that are mounted at boot."""
    mounted = storage.table()
    rows = [line.split() for line in (disk.read("/etc/fstab") or "").splitlines() if not line.lstrip().startswith("#")]
    points = [storage.unescaped(row[1]) for row in rows if len(row) > 3 and "noauto" not in row[3].split(",")]
    return {f"the mount at {point}": "" if point in mounted else "it is not mounted" for point in points}


def _slurm(node: str) -> dict[str, str]:
    try:
        found = slurm.find(node)
    except GpufabError as error:
        return {"Slurm": error.cause}
    return {"Slurm": slurm.problem(found)} if found else {}


def _cuda(cards: Sequence[Mapping[str, Any]]) -> str:
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": ",".join(gpu["uuid"] for gpu in cards)}
    program = loader.entrypoints()["cuda_check.py"]
    result = process.run([sys.executable, "-I", "-", str(len(cards))], _GPU_SECONDS, program, env)
    return (result.tail(2) or f"the test exited with {result.code}") if result.code else ""


def _containers(cards: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    checks = {}
    for container in docker.containers():
        if docker.own_labels(container).get(ROLE_LABEL) in docker.LONG_LIVED_ROLES:
            state = container["State"]
            checks[f"the container {docker.name_of(container)}"] = "" if state == "running" else f"it is {state}"
    image = records.records(paths.NODE_IMAGES).get("train", {}).get("reference")
    if image and docker.image(image):
        checks["a container of the training image"] = _try_container(image, cards)
    return checks


def _try_container(image: str, cards: Sequence[Mapping[str, Any]]) -> str:
    uuids = [gpu["uuid"] for gpu in cards]
    flags = gpu_flags(uuids, gpus.access(cards, docker.has_cdi())) if cards else []
    argv = ["docker", "run", "--rm", "--network=none", *flags, "--entrypoint=sh", image]
    result = process.run([*argv, "-c", "nvidia-smi -L" if cards else "true"], _GPU_SECONDS)
    if result.code:
        return result.tail(3) or f"it exited with {result.code}"
    visible = [uuid for uuid in uuids if uuid in result.out]
    return "" if visible == uuids else f"it sees {len(visible)} of the node's {len(uuids)} GPUs"


def _faults() -> dict[str, str]:
    """All that the health check sees now, including what it would overlook so soon after a boot."""
    baseline = baselines.read()
    if baseline is None:
        return {}
    with quarantine.lock():
        ledger = quarantine.Ledger()
        report = check.examine(baseline, ledger, is_thorough=True)
    seen = [faults.Fault(**fault) for fault in report["all_faults"]]
    # An Xid is read only once, and then remains as a quarantine.
    seen += [fault for entry in ledger.entries.values() for fault in entry.faults if fault.kind in faults.XID_KINDS]
    return {fault.key: fault.cause for fault in seen}
