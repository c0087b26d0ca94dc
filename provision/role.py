"""All that a role may import. docs/roles.md describes it."""

import functools
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from provision.agent import paths
from provision.agent.disk import record_text
from provision.agent.edits import Keep
from provision.agent.kinds.access import UserAccess, UserGroups
from provision.agent.kinds.base import Drift, Resource
from provision.agent.kinds.clock import TimeSync
from provision.agent.kinds.commands import Check, Command, KeyPair
from provision.agent.kinds.containers import Container
from provision.agent.kinds.driver import DriverHold, DriverVersion
from provision.agent.kinds.exports import Export
from provision.agent.kinds.files import Block, Directory, File, HostsFile, JsonKeys
from provision.agent.kinds.firewall import FirewallPeers
from provision.agent.kinds.gpu_check import GpuCheck
from provision.agent.kinds.images import Image, MirroredImage, PublishedImage, PulledImage, RefilledImage
from provision.agent.kinds.kubernetes_cluster import (
    KubernetesDepartures,
    KubernetesMembers,
    KubernetesObjects,
    KubernetesTicket,
)
from provision.agent.kinds.kubernetes_node import KubernetesGpus, KubernetesNode, KubernetesReady
from provision.agent.kinds.lists import Dropped
from provision.agent.kinds.modules import KernelModules
from provision.agent.kinds.mounts import Mount
from provision.agent.kinds.operators import KubernetesOperator
from provision.agent.kinds.packages import Packages
from provision.agent.kinds.reboot import Reboot
from provision.agent.kinds.repositories import AptRepository, DistributionMirror, DnfRepository
from provision.agent.kinds.services import Service
from provision.agent.kinds.sysctls import Sysctl
from provision.agent.kinds.users import Group, User
from provision.agent.machine import Machine
from provision.cluster.driver import Device, roles_with_driver
from provision.cluster.facts import Facts, Gpu, working_gpus
from provision.cluster.kubernetes import kubernetes_control_node, kubernetes_members, kubernetes_name, nfs_volume
from provision.cluster.settings import Entry, Settings
from provision.cluster.site import mount_options, mount_point, plain_path
from provision.cluster.training import WORKSPACE, job_gate, kit_file, shared_memory, training_container
from provision.engine.mirrors import mirror, pip_variables
from provision.engine.model import Cluster, Node, Note, Postponed
from provision.engine.openssh import include_drop_in
from provision.engine.peers import peers_of
from provision.engine.phases import Barrier, NodePlan, Phase
from provision.engine.programs import programs
from provision.engine.sources import Source
from provision.errors import GpufabError

if TYPE_CHECKING:
    import jinja2

__all__ = [
    "WORKSPACE",
    "AptRepository",
    "Barrier",
    "Block",
    "Check",
    "Cluster",
    "Command",
    "Container",
    "Device",
    "Directory",
    "DistributionMirror",
    "DnfRepository",
    "Drift",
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
    "Machine",
    "MirroredImage",
    "Mount",
    "Node",
    "NodePlan",
    "Note",
    "Packages",
    "Phase",
    "Postponed",
    "PublishedImage",
    "PulledImage",
    "Reboot",
    "RefilledImage",
    "Resource",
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
    "roles_with_driver",
    "shared_memory",
    "template",
    "training_container",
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
