"""Every kind of resource."""

from __future__ import annotations

from .access import UserAccess, UserGroups
from .base import Resource
from .bundled import BundledDriverVersion, BundledPackages, BundledRepository
from .clock import TimeSync
from .commands import Check, Command, KeyPair
from .containers import Container
from .driver import DriverHold, DriverVersion
from .exports import Export
from .files import Block, Directory, File, HostsFile, JsonKeys
from .firewall import FirewallPeers
from .gpu_check import GpuCheck
from .images import Image, MirroredImage, PublishedImage, PulledImage, RefilledImage
from .kubernetes_cluster import KubernetesDepartures, KubernetesMembers, KubernetesObjects, KubernetesTicket
from .kubernetes_node import KubernetesGpus, KubernetesNode, KubernetesReady
from .lists import Dropped
from .modules import KernelModules
from .mounts import Mount
from .operators import KubernetesOperator
from .packages import Packages
from .reboot import Reboot
from .repositories import AptRepository, DistributionMirror, DnfRepository
from .services import Service
from .sysctls import Sysctl
from .users import Group, User

__all__ = [
    "KINDS",
    "AptRepository",
    "Block",
    "BundledDriverVersion",
    "BundledPackages",
    "BundledRepository",
    "Check",
    "Command",
    "Container",
    "Directory",
    "DistributionMirror",
    "DnfRepository",
    "DriverHold",
    "DriverVersion",
    "Dropped",
    "Export",
    "File",
    "FirewallPeers",
    "GpuCheck",
    "Group",
    "HostsFile",
    "Image",
    "JsonKeys",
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
    "Packages",
    "PublishedImage",
    "PulledImage",
    "Reboot",
    "RefilledImage",
    "Service",
    "Sysctl",
    "TimeSync",
    "User",
    "UserAccess",
    "UserGroups",
]

KINDS: dict[str, type[Resource]] = {name: globals()[name] for name in __all__ if name != "KINDS"}
