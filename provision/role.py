"""What roles import."""

import functools
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from provision.config.facts.driver import Device, roles_with_driver
from provision.config.facts.model import Facts, Gpu, working_gpus
from provision.config.kubernetes import kubernetes_control_node, kubernetes_members, kubernetes_name, nfs_volume
from provision.config.settings import Entry, Settings, read_yaml
from provision.config.site import mount_options, mount_point, plain_path
from provision.config.slurm import slurm_control_node
from provision.config.training import WORKSPACE, entrypoint_text, job_gate, shared_memory, training_container
from provision.engine.common_values import common
from provision.engine.image_sources import Source
from provision.engine.mirrors import mirror, pip_variables
from provision.engine.model import Cluster, Node, Note, Postponed
from provision.engine.openssh import include_drop_in
from provision.engine.peers import peers_of
from provision.engine.phases import Barrier, NodePlan, Phase
from provision.engine.programs import programs
from provision.node.machine import Machine
from provision.node.resources.access import UserAccess, UserGroups
from provision.node.resources.base import Drift, Resource
from provision.node.resources.clock import TimeSync
from provision.node.resources.commands import Check, Command, KeyPair
from provision.node.resources.containers import Container
from provision.node.resources.directories import Directory
from provision.node.resources.exports import Export
from provision.node.resources.files import Block, File, HostsFile, JoinedFile, JsonKeys
from provision.node.resources.firewall import FirewallPeers
from provision.node.resources.images import Image, MirroredImage, PublishedImage, PulledImage, RefilledImage
from provision.node.resources.kubernetes import KubernetesObjects
from provision.node.resources.lists import Dropped
from provision.node.resources.modules import KernelModules
from provision.node.resources.mounts import Mount
from provision.node.resources.packages import Packages
from provision.node.resources.reboot import Reboot
from provision.node.resources.repositories import AptRepository, DistributionMirror, DnfRepository
from provision.node.resources.services import Service
from provision.node.resources.sysctls import Sysctl
from provision.node.resources.users import Group, User
from provision.shared import paths
from provision.shared.disk import record_text
from provision.shared.edits import Keep
from provision.shared.errors import GpufabError

if TYPE_CHECKING:
    import jinja2

__all__ = [  # noqa: RUF022
    # The stable API, which docs/reference/role-api.md describes.
    "AptRepository",
    "Barrier",
    "Block",
    "Check",
    "Cluster",
    "Command",
    "Container",
    "Directory",
    "DnfRepository",
    "Drift",
    "Dropped",
    "Export",
    "File",
    "FirewallPeers",
    "GpufabError",
    "Group",
    "JsonKeys",
    "Keep",
    "KernelModules",
    "KeyPair",
    "KubernetesObjects",
    "Machine",
    "MirroredImage",
    "Mount",
    "Node",
    "Note",
    "Packages",
    "Phase",
    "Reboot",
    "Resource",
    "Resources",
    "Service",
    "Sysctl",
    "TimeSync",
    "User",
    "UserAccess",
    "UserGroups",
    "mirror",
    "peers_of",
    "template",
    # For the built-in roles. These may change in any release.
    "WORKSPACE",
    "Device",
    "DistributionMirror",
    "Entry",
    "Facts",
    "Gpu",
    "HostsFile",
    "Image",
    "JoinedFile",
    "NodePlan",
    "Postponed",
    "PublishedImage",
    "PulledImage",
    "RefilledImage",
    "Settings",
    "Source",
    "common",
    "entrypoint_text",
    "include_drop_in",
    "job_gate",
    "kubernetes_control_node",
    "kubernetes_members",
    "kubernetes_name",
    "mount_options",
    "mount_point",
    "nfs_volume",
    "paths",
    "pip_variables",
    "plain_path",
    "programs",
    "read_yaml",
    "record_text",
    "roles_with_driver",
    "shared_memory",
    "slurm_control_node",
    "training_container",
    "working_gpus",
]

Resources: TypeAlias = Iterator[Resource | Note]
_TEMPLATE_LOCK = threading.Lock()


def template(role_file: str, name: str, /, **values: object) -> str:
    """Render templates/NAME of the role whose `__file__` is given. An undefined variable is an error."""
    with _TEMPLATE_LOCK:  # otherwise each node's thread would compile it
        compiled = _templates(Path(role_file).parent / "templates").get_template(name)
    return compiled.render(values)


@functools.cache
def _templates(directory: Path) -> "jinja2.Environment":
    import jinja2

    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(directory),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
    )
