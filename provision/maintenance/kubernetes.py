"""Cordoning nodes of the inventory's Kubernetes cluster, and finding their pods."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from provision.config.kubernetes import kubernetes_name
from provision.node.kubernetes.membership import is_system_pod
from provision.shared.kubectl import is_ready
from provision.shared.protocol.maintenance import DRAIN_REASON

_ANNOTATION = "gpufab/cordoned-by"
_PART_OF_THE_NODE = {"DaemonSet", "Node"}  # owners of pods that come back with their node
_NEVER_ENDING = {"ReplicaSet", "StatefulSet"}


class Pod(NamedTuple):
    title: str
    node: str
    is_job: bool  # it ends by itself


class Kubernetes:
    """`kubectl` returns the output for its arguments. All names are the inventory's, and non-members are skipped."""

    def __init__(self, kubectl: Callable[[Sequence[str]], str], members: Iterable[str]) -> None:
        self._kubectl = kubectl
        self._members = {kubernetes_name(name): name for name in members}

    def _get(self, *arguments: str) -> list[dict[str, Any]]:
        return list(json.loads(self._kubectl(["get", *arguments, "--output=json"]))["items"])

    def _nodes(self, names: Collection[str]) -> list[dict[str, Any]]:
        wanted = {member for member, name in self._members.items() if name in names}
        return [node for node in self._get("nodes") if node["metadata"]["name"] in wanted] if wanted else []

    def _patch(self, node: Mapping[str, Any], is_cordoned: bool) -> None:
        """One patch has the cordon and the note of whose it is, so an interrupted run leaves both or neither."""
        patch = {
            "metadata": {"annotations": {_ANNOTATION: DRAIN_REASON if is_cordoned else None}},
            "spec": {"unschedulable": is_cordoned},
        }
        self._kubectl(["patch", "node", node["metadata"]["name"], "--type=merge", f"--patch={json.dumps(patch)}"])

    def cordon(self, names: Collection[str]) -> None:
        for node in self._nodes(names):
            if not node["spec"].get("unschedulable"):
                self._patch(node, is_cordoned=True)

    def uncordon(self, names: Collection[str]) -> None:
        """Only those that `cordon` has cordoned."""
        for node in self._nodes(names):
            if _ANNOTATION in node["metadata"].get("annotations", {}):
                self._patch(node, is_cordoned=False)

    def readiness(self, name: str) -> dict[str, str]:
        """As the checks of a Condition."""
        nodes = self._nodes([name])
        return {"Kubernetes": "" if is_ready(nodes[0]) else "the node is not Ready"} if nodes else {}

    def pods(self) -> list[Pod]:
        """The users' pods that have a node, including those that are still starting."""
        if not self._members:
            return []
        pods = []
        for pod in self._get(
            "pods", "--all-namespaces", "--field-selector=status.phase!=Succeeded,status.phase!=Failed"
        ):
            metadata, node = pod["metadata"], self._members.get(pod["spec"].get("nodeName", ""))
            owners = {owner["kind"] for owner in metadata.get("ownerReferences", ())}
            if node and not owners & _PART_OF_THE_NODE and not is_system_pod(metadata["namespace"], metadata["name"]):
                title = f"the pod {metadata['namespace']}/{metadata['name']}"
                pods.append(Pod(title, node, is_job=not owners & _NEVER_ENDING))
        return pods
