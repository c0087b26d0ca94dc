"""The role's files, and the nodes that take part."""

import functools
import json
from pathlib import Path
from typing import Any

from provision.role import Cluster, Node, paths, read_yaml, slurm_control_node

ROLE = "slurm"
CLUSTER_NAME = "gpufab"
ACCOUNT = "slurm"  # the packages create it
HEADER = "# Written by gpufab.\n"
KEY = f"{paths.CONFIG}/slurm-munge.key"  # on the control node, from which the others get it
CGROUP_CONF = "/etc/slurm/cgroup.conf"
TASK_PROLOG = "/etc/slurm/gpufab-task-prolog"
DATABASE = f"{paths.SLURM_DATA}/accounting"
QUEUE = f"{paths.SLURM_DATA}/queue"


@functools.cache
def releases() -> dict[str, Any]:
    return dict(read_yaml(Path(__file__).with_name("releases.yml")))


def members(cluster: Cluster) -> list[Node]:
    return [node for node in cluster.nodes if ROLE in node.roles]


def control(cluster: Cluster) -> Node:
    return _control(cluster.nodes)


@functools.lru_cache(1)
def _control(nodes: tuple[Node, ...]) -> Node:
    name = slurm_control_node({node.name: node.settings for node in nodes})
    return next(node for node in nodes if node.name == name)


def is_compute(node: Node) -> bool:
    return node.settings.flag("slurm_compute")


def removed(cluster: Cluster) -> list[str]:
    return list(json.loads(cluster.removed_record or "{}").get("nodes", ()))


def stored(node: Node, path: str) -> dict[str, Any]:
    """A record that the node has now. It is empty if the file is missing or damaged."""
    try:
        return dict(json.loads(node.files[path]))
    except (KeyError, TypeError, ValueError):
        return {}
