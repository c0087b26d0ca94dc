"""All that a job needs to run, and to run again, without the machine that submitted it."""

from __future__ import annotations

import zlib
from dataclasses import dataclass, field
from typing import Any, Mapping, Sequence

from provision.shared.jobs import stored

SCRIPT, MODULE, COMMAND, INTERACTIVE = "script", "module", "command", "shell"  # the values of Spec.entry
OUTPUT_SUFFIX = "+gpufab"  # of the directory beside an output that holds its working directory, state and replica
CAP_VARIABLE = "GPUFAB_CAP_BITS"  # ranks read their cap from it, so the spec needs no second copy
_QUEUE_BACKUPS = 2
_FIRST_CAP_GROUP = 2_100_000_000  # above the ranges of SSSD and of containers, and below 2**31


@dataclass(frozen=True)
class Host:
    """A node's settings, as the inventory had them."""

    user: str  # whose uid the ranks have there
    python: str
    address: str  # empty if the node was down and the inventory does not say
    slots: int | None
    ignored_gpus: Sequence[str]
    excluded_gpus: Sequence[str]
    network: str
    workspace_dir: str
    workspace_mount: str
    shm_size: str


@dataclass(frozen=True)
class Spec:
    id: str
    owner: str
    launcher: str
    script: str  # by `entry`: a path within the snapshot, a module's name, or a shell line
    arguments: Sequence[str]
    image: str  # by digest
    np: int
    min_np: int
    on_gpus: bool
    output: str  # the name of the job's directory under outputs/
    checkpoints: str  # in the container; empty for the output directory
    env: Mapping[str, str]
    secrets: Sequence[str]  # names only
    mounts: Sequence[Sequence[str]]
    setup: str
    on_end: str
    wait: bool
    max_restarts: int
    stall_seconds: int
    lease_seconds: int
    restart_seconds: int
    ticket_seconds: int
    log_mb: int
    first_port: int
    candidates: Sequence[str]  # the nodes to choose from, in inventory order
    queue: str  # node 0
    hosts: dict[str, Host]  # the whole inventory: any node may hold outputs
    name: str = ""
    entry: str = SCRIPT
    nodes: int = 0  # exactly this many; 0 for as few as will do
    grace_seconds: int = 60  # train_stop_grace
    silence_seconds: int = 0  # the lease of an attempt that could not continue without one of its nodes
    replica_quiet_seconds: int = 30
    log_patterns: Sequence[str] = ()
    left_out: Mapping[str, str] = field(default_factory=dict)  # some paths that the snapshot lacks, and why
    requirements: str = ""  # a path within the snapshot
    requirements_editable: bool = False  # it is a pyproject.toml or uv.lock whose project is installed too
    requirements_hash: str = ""  # of all that decides what is installed
    requirements_secrets: Sequence[str] = ()  # those of `secrets` that the installer gets
    unused_requirements: str = ""  # a requirements file that the project has, if the job was not given one
    avoids_gpus: bool = False  # --cpu: it may also run on a GPU node, where it takes CPU slots
    time_seconds: int = 0  # --time: how long it may run, from its start or from a manual resume; 0 for no limit
    max_seconds: int = 0  # train_max_time
    idle_seconds: int = 0  # train_idle_timeout
    checks_links: bool = False  # before it starts on nodes that the preflight has not tested

    @classmethod
    def parse(cls, raw: Mapping[str, Any]) -> Spec:
        return stored.load(cls, raw, hosts={name: stored.load(Host, host) for name, host in raw["hosts"].items()})

    @property
    def queue_nodes(self) -> list[str]:
        """The queue's node, and those that take its place, in this order, while it does not answer."""
        return [self.queue, *sorted(self.hosts.keys() - {self.queue})[:_QUEUE_BACKUPS]]

    @property
    def cap_bits(self) -> int:
        """The most that the job may send from each node, in bits a second. 0 for no cap."""
        word = self.env.get(CAP_VARIABLE, "")
        return int(word) if word.isdecimal() else 0

    @property
    def cap_group(self) -> int:
        """The group by which a capped job's packets are told from all others."""
        return _FIRST_CAP_GROUP + zlib.crc32(self.id.encode()) % (1 << 24)

    def outputs_on(self, node: str) -> str:
        return f"{self.hosts[node].workspace_dir}/outputs/{self.output}"

    def workdir_on(self, node: str) -> str:
        """What the job's containers there have as their working directory."""
        return f"{self.outputs_on(node)}{OUTPUT_SUFFIX}/workdir"

    def checkpoints_on(self, node: str) -> str | None:
        """None if the directory is in no writable mount, and so would be lost with the container."""
        host = self.hosts[node]
        if not self.checkpoints:
            return self.outputs_on(node)
        mounts = [(host.workspace_dir, host.workspace_mount), *self.mounts]
        for source, target, *options in sorted(mounts, key=lambda mount: -len(mount[1])):
            if f"{self.checkpoints}/".startswith(f"{target}/"):
                return None if options else source + self.checkpoints[len(target) :]
        return None
