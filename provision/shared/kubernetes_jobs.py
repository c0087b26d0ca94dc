"""The labels and annotations of a job's objects, and the record of where its pods started.

Both a `train` that follows the job and the control node's timer keep that record.
"""

from __future__ import annotations

import json
from typing import Any, Callable, Iterable, Mapping

from provision.shared.disk import parse_record

JOB_LABEL = "gpufab/job"  # on the workload, its pods and its record
PART_LABEL = "gpufab/part-of"  # on its other objects
TRANSIENT_LABEL = "gpufab/until-end-of"  # on its code and secrets, which are deleted when it has ended
RECORD, OUTCOME = "gpufab/record", "gpufab/outcome"  # annotations of the holder, the ConfigMap with the job's name
NODES = "gpufab/nodes"  # another, if the output is in a host path: the node that each pod started on, by its number
NODES_VOLUME = "gpufab-nodes"
_INDEX_LABELS = (
    "batch.kubernetes.io/job-completion-index",
    "training.kubeflow.org/replica-index",
    "elasticjob.dlrover/rank-index",
)


def trains(pod: Mapping[str, Any]) -> bool:
    return "/gpufab/kit/pod.sh" in pod["spec"]["containers"][0].get("command", ())


def pod_index(pod: Mapping[str, Any]) -> int:
    labels, container = pod["metadata"]["labels"], pod["spec"]["containers"][0]["name"]
    follows_master = labels.get("training.kubeflow.org/replica-type") == "worker" and container == "pytorch"
    index = int(next((labels[name] for name in _INDEX_LABELS if name in labels), 0))
    return index + 1 if follows_master else index


def first_nodes(holder: Mapping[str, Any]) -> dict[int, str]:
    """The node on which each pod was first seen, by the pod's number. It is recorded, since pods get deleted."""
    words = holder["metadata"]["annotations"].get(NODES, "").split()
    pairs = (word.partition("=") for word in words)
    return {int(index): node for index, _, node in pairs if index.isdigit()}


def first_nodes_name(job_name: str) -> str:
    """The ConfigMap that tells each pod, by its number, which node's disk has its outputs."""
    return f"{job_name}-nodes"


def owned_config_map(holder: Mapping[str, Any], name: str, data: Mapping[str, str]) -> dict[str, Any]:
    """Kubernetes deletes it with the holder."""
    held = holder["metadata"]
    metadata = {
        "name": name,
        "namespace": held["namespace"],
        "labels": {PART_LABEL: held["labels"][JOB_LABEL]},
        "ownerReferences": [{"apiVersion": "v1", "kind": "ConfigMap", "name": held["name"], "uid": held["uid"]}],
    }
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}


def record_first_nodes(
    kubectl: Callable[..., object], holder: Mapping[str, Any], started_pods: Iterable[Mapping[str, Any]]
) -> None:
    """If the output is on the nodes' own disks, a pod that replaces one of these elsewhere then refuses to start."""
    metadata, known = holder["metadata"], first_nodes(holder)
    nodes = {**{pod_index(pod): pod["spec"]["nodeName"] for pod in started_pods if trains(pod)}, **known}
    if nodes == known:
        return
    name = metadata["name"]
    if parse_record(metadata["annotations"][RECORD], name).get("has_local_output"):
        data = {str(index): node for index, node in nodes.items()}
        config_map = owned_config_map(holder, first_nodes_name(name), data)
        kubectl("apply", "--server-side", "--force-conflicts", "--filename=-", feed=json.dumps(config_map))
    text = " ".join(f"{index}={node}" for index, node in nodes.items())
    kubectl("annotate", "--overwrite", f"configmap/{name}", f"--namespace={metadata['namespace']}", f"{NODES}={text}")
