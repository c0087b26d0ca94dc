"""All that a role may import. docs/roles.md describes it."""

import functools
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from provision.agent import paths
from provision.agent.disk import record_text
from provision.agent.edits import Keep
from provision.agent.kinds.base import Resource
from provision.agent.kinds.catalogue import (
    AptRepository,
    Block,
    Check,
    Command,
    Container,
    Directory,
    DistributionMirror,
    DnfRepository,
    DriverHold,
    DriverVersion,
    Dropped,
    Export,
    File,
    FirewallPeers,
    GpuCheck,
    Group,
    HostsFile,
    Image,
    JsonKeys,
    KernelModules,
    KeyPair,
    KubernetesDepartures,
    KubernetesGpus,
    KubernetesMembers,
    KubernetesNode,
    KubernetesObjects,
    KubernetesOperator,
    KubernetesReady,
    KubernetesTicket,
    MirroredImage,
    Mount,
    Packages,
    PublishedImage,
    PulledImage,
    Reboot,
    RefilledImage,
    Service,
    Sysctl,
    TimeSync,
    User,
    UserAccess,
    UserGroups,
)
from provision.cluster.driver import Device
from provision.cluster.facts import Facts, Gpu, working_gpus
from provision.cluster.kubernetes import kubernetes_control_node, kubernetes_members, kubernetes_name, nfs_volume
from provision.cluster.settings import Entry, Settings
from provision.cluster.site import mount_options, mount_point, plain_path
from provision.cluster.training import WORKSPACE, job_gate, kit_file, shared_memory, training_container
from provision.engine.driver_hold import unheld_driver_warning
from provision.engine.mirrors import mirror, pip_variables
from provision.engine.model import Cluster, Node, Note, Postponed
from provision.engine.openssh import include_drop_in
from provision.engine.peers import peers_of
from provision.engine.programs import programs
from provision.engine.sources import Source
from provision.errors import GpufabError

if TYPE_CHECKING:
    import jinja2

__all__ = [
    "WORKSPACE",
    "AptRepository",
    "Block",
    "Check",
    "Cluster",
    "Command",
    "Container",
    "Device",
    "Directory",
    "DistributionMirror",
    "DnfRepository",
    "DriverHold",
    "DriverVersion",
    "Dropped",
    "Entry",
    "Export",
    "Facts",
    "File",
    "FirewallPeers",
    "Gpu",
    "GpuCheck",
    "GpufabError",
    "Group",
    "HostsFile",
    "Image",
    "JsonKeys",
    "Keep",
    "KernelModules",
    "KeyPair",
    "KubernetesDepartures",
    "KubernetesGpus",
    "KubernetesMembers",
    "KubernetesNode",
    "KubernetesObjects",
    "KubernetesOperator",
    "KubernetesReady",
    "KubernetesTicket",
    "MirroredImage",
    "Mount",
    "Node",
    "Note",
    "Packages",
    "Postponed",
    "PublishedImage",
    "PulledImage",
    "Reboot",
    "RefilledImage",
    "Resources",
    "Service",
    "Settings",
    "Source",
    "Sysctl",
    "TimeSync",
    "User",
    "UserAccess",
    "UserGroups",
    "include_drop_in",
    "job_gate",
    "kit_file",
    "kubernetes_control_node",
    "kubernetes_members",
    "kubernetes_name",
    "mirror",
    "mount_options",
    "mount_point",
    "nfs_volume",
    "paths",
    "peers_of",
    "pip_variables",
    "plain_path",
    "programs",
    "record_text",
    "shared_memory",
    "template",
    "training_container",
    "unheld_driver_warning",
    "working_gpus",
]

Resources: TypeAlias = Iterator[Resource | Note]
_TEMPLATE_LOCK = threading.Lock()


def template(role_file: str, name: str, /, **values: object) -> str:
    """Render templates/NAME of the role whose `__file__` is given. An undefined variable is an error."""
    with _TEMPLATE_LOCK:  # or each node's thread would compile it
        compiled = _templates(Path(role_file).parent / "templates").get_template(name)
    return compiled.render(values)


@functools.cache
def _templates(folder: Path) -> "jinja2.Environment":
    import jinja2

    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
    )
