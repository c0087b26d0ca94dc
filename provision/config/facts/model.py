"""A node's facts: the system, network and GPUs that its agent reports."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from provision.config.facts.driver import Driver, roles_with_driver
from provision.config.facts.rdma import Rdma
from provision.config.facts.slurm import Slurm
from provision.config.settings import Settings
from provision.shared import hardware
from provision.shared.errors import GpufabError


@dataclass(frozen=True)
class Gpu:
    uuid: str
    bus: str
    name: str
    driver: str
    capability: float | None
    mig: bool = False  # in MIG mode, so jobs do not use it


@dataclass(frozen=True)
class Facts:
    hostname: str
    system: str
    distribution: str  # "debian", "ubuntu", "rocky", "almalinux" or "rhel", also for their derivatives
    family: str  # "debian" for the first two, "rhel" for the others
    version: str  # such as "24.04", "12" or "9.6"
    codename: str
    kernel: str  # as `uname -r`
    architecture: str
    memory: int
    cpus: int
    interfaces: Mapping[str, str]  # address -> interface
    networks: Mapping[str, str]  # address or range -> why the node must reach it
    ssh_address: str  # the local address on which sshd accepted the connection
    ssh_port: int
    dockerd: str  # its path, if there is one
    installed_by_gpufab: Sequence[str]  # packages
    can_raise_limits: bool
    infiniband: bool
    gpu_buses: tuple[str, ...]  # NVIDIA GPUs on the PCI bus, with or without a driver
    gpus: tuple[Gpu, ...]  # the GPUs that the driver reports
    driver_error: str
    missing_programs: Sequence[str] = ()  # the required programs that the node lacks
    is_managed: bool = False  # whether gpufab has changed it before
    boot_id: str = ""
    ssh_client: str = ""  # where gpufab's connection comes from
    kubernetes_gpus: Sequence[str] = ()  # UUIDs
    slurm_gpus: Sequence[str] = ()
    slurm_install: Slurm = dataclasses.field(default_factory=Slurm)
    driver: Driver = dataclasses.field(default_factory=Driver)
    rdma: Rdma = dataclasses.field(default_factory=Rdma)

    @classmethod
    def parse(cls, raw: Mapping[str, Any]) -> "Facts":
        parsed = {
            "gpu_buses": tuple(raw["gpu_buses"]),
            "gpus": tuple(Gpu(**gpu) for gpu in raw["gpus"]),
            "kubernetes_gpus": tuple(raw.get("kubernetes_gpus", ())),
            "slurm_gpus": tuple(raw.get("slurm_gpus", ())),
            "slurm_install": Slurm(**raw.get("slurm_install", {})),
            "missing_programs": tuple(raw.get("missing_programs", ())),
            "driver": Driver.parse(raw.get("driver", {})),
            "rdma": Rdma.parse(raw.get("rdma", {})),
        }
        return cls(**{**raw, **parsed})


def address_of(settings: Settings, facts: Facts, ssh_target: str) -> str:
    """The address at which other nodes reach this one. Behind NAT or a DNS name, the controller uses another."""
    if configured := settings.text("cluster_address"):
        return configured
    return ssh_target if ssh_target in facts.interfaces else facts.ssh_address


def working_gpus(settings: Settings, facts: Facts) -> list[Gpu]:
    """The node's GPUs, except those that the inventory ignores. Raises unless every one of them works."""
    raw = {**vars(facts), "gpus": [vars(gpu) for gpu in facts.gpus]}  # asdict would copy every fact, which is slow
    try:
        return [Gpu(**gpu) for gpu in hardware.working_gpus(raw, settings.words("nvidia_ignore"))]
    except GpufabError as failure:
        fix = failure.fix
        if "command not found" in facts.driver_error and "driver" not in settings.words("cluster_roles"):
            fix = (
                f"Install the NVIDIA driver: put `{roles_with_driver(settings.words('cluster_roles'))}` in the "
                "inventory, and run `gpufab bootstrap --reboot` (admins only). "
                "To skip a GPU, list its bus id in nvidia_ignore."
            )
        raise GpufabError(failure.cause, fix) from None
