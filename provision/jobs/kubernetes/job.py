"""A fully resolved job, from which its manifests are built without querying any cluster."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from provision.jobs.kubernetes.options import Options, Volume
from provision.jobs.request import Request
from provision.shared.jobs.launchers import LAUNCHERS

# The fields of a Job that every release has put in its record. One that lacks any of them is damaged.
RECORD_FIELDS = ("id", "kind", "launcher", "owner", "script", "image", "pods", "per_pod", "on_gpus", "outputs")
CODE = "/workspace"


class Storage(NamedTuple):
    """A writable directory that outlives a pod."""

    mount: str
    source: str  # an NFS export, a claim, or a host path


def storages(volumes: Sequence[Volume], host_paths: Sequence[Sequence[str]]) -> list[Storage]:
    """The one for outputs comes first."""
    on_nodes = [mount for mount in host_paths if "readonly" not in mount[2:]]
    on_nodes.sort(key=lambda mount: "create" not in mount[2:])
    claimed = [Storage(volume.mount, volume.nfs or volume.claim) for volume in volumes if not volume.read_only]
    return [*claimed, *(Storage(mount[1], mount[0]) for mount in on_nodes)]


@dataclass(frozen=True, kw_only=True)
class Job:
    id: str
    namespace: str
    kind: str
    launcher: str
    owner: str
    entry: str  # as in Spec
    script: str
    requirements: str  # a path within the code
    image: str
    master_image: str
    pods: int
    per_pod: int  # ranks
    on_gpus: bool  # whole ones, one for each rank
    hosts: Sequence[str]  # the nodes that it may use; empty for any
    volumes: Sequence[Volume]
    host_paths: Sequence[Sequence[str]]  # the node's directory, the pod's, and "readonly" or "create"
    has_local_output: bool  # it is on the nodes' own disks, so no pod may go on elsewhere
    grace: int
    max_seconds: int  # 0 for no time limit
    request: Request
    options: Options
    entrypoints: Mapping[str, str | bytes] = field(repr=False)
    code: bytes = field(repr=False)  # a tar.gz; empty if the script is in the image or on a volume

    @property
    def name(self) -> str:
        return self.options.name or f"gpufab-{self.id}"

    @property
    def restarts(self) -> int:
        return self.request.max_restarts or 0

    @property
    def restarts_pods(self) -> bool:
        """Without a launcher that restarts its ranks, Kubernetes must restart their containers."""
        return bool(self.restarts) and not LAUNCHERS[self.launcher].kubernetes.restarts_ranks

    @property
    def workload_deadline(self) -> int:
        """A pod that is replaced gets a new deadline, and a TrainJob cannot give its pods one. See limits.py."""
        return self.max_seconds if self.restarts_pods or self.kind == "trainjob" else 0

    @property
    def secret_names(self) -> list[str]:
        """The names of the user's secrets, and of the launcher's token."""
        token = LAUNCHERS[self.launcher].token_variable
        return [name for name in dict.fromkeys([*self.request.secrets, token]) if name]

    def is_persistent(self, path: str) -> bool:
        return any(f"{path}/".startswith(f"{storage.mount}/") for storage in storages(self.volumes, self.host_paths))

    @property
    def storage(self) -> Storage | None:
        """Where its outputs are."""
        return next(iter(storages(self.volumes, self.host_paths)), None)

    @property
    def outputs(self) -> str:
        return f"{self.storage.mount if self.storage else CODE}/outputs/{self.request.output or self.id}"

    @property
    def keeps_workdir(self) -> bool:
        """Whether the code is unpacked beside the outputs, as over SSH."""
        return bool(self.code and self.storage and not self.options.workdir)

    @property
    def workdir(self) -> str:
        """Empty for the image's."""
        if self.keeps_workdir:
            return f"{self.outputs}+gpufab/workdir"
        return self.options.workdir or (CODE if self.code else "")
