"""A job's output among those of other jobs: one job at a time writes it, and one on a node's disk stays there."""

import hashlib
import json
import time
from collections.abc import Mapping
from typing import Any

from provision.jobs.kubernetes.client import Client
from provision.jobs.kubernetes.job import Job, Storage
from provision.jobs.kubernetes.status import JobStatus, find_records, with_workloads
from provision.shared.errors import GpufabError
from provision.shared.jobs.outputs import names

_OUTPUT_LABEL = "gpufab/output"  # on the ConfigMap with the nodes of an output whose jobs have been pruned
_SUBMITTING_SECONDS = 60  # from a job's record to its workload


def _name(record: Mapping[str, Any]) -> str:
    return names.split(record["outputs"])[1]


def _is_on(other: JobStatus, storage: Storage, namespace: str) -> bool:
    """The records of earlier releases have only the path in the pod."""
    source = other.record.get("storage")
    is_reachable = other.namespace == namespace or "/" in storage.source  # a claim's name is the namespace's
    is_same = source == storage.source if source else other.record["outputs"].startswith(f"{storage.mount}/")
    return bool(other.record.get("outputs_last") and is_reachable and is_same)


def _may_write(job: JobStatus) -> bool:
    is_being_submitted = not job.workload and time.time() - job.submitted < _SUBMITTING_SECONDS
    return is_being_submitted or not job.outcome or any(pod.trains and not pod.is_cut_off for pod in job.live_pods)


def require_exclusive(client: Client, job: Job) -> None:
    """Refuse an output that a live job has, or that would contain another job's, or be inside it."""
    name, storage = job.request.output, job.storage
    if not (name and storage):
        return
    others = [other for other in find_records(client) if other.id != job.id and _is_on(other, storage, job.namespace)]
    for other in others:
        if names.overlap(_name(other.record), name):
            raise names.overlap_error(name, _name(other.record))
    for other in with_workloads(client, [other for other in others if _name(other.record) == name]):
        if _may_write(other):
            raise GpufabError(
                f"the output {name} is in use by job {other.id} of {other.record['owner']}",
                f"Use another --output, or first run `gpufab wait {other.id}` or `gpufab stop {other.id}`.",
            )


def _key(source: str, name: str) -> str:
    return hashlib.sha256(json.dumps([source, name]).encode()).hexdigest()[:16]


def _last_nodes(client: Client, storage: Storage, name: str) -> list[str]:
    earlier = [job for job in find_records(client) if _name(job.record) == name and _is_on(job, storage, "")]
    for job in reversed(with_workloads(client, earlier)):
        if job.nodes:
            return job.nodes
    notes = client.get("configmaps", *client.scope(), f"--selector={_OUTPUT_LABEL}={_key(storage.source, name)}")
    return sorted({node for note in notes for node in note.get("data", {}).get("nodes", "").split()})


def earlier_node(client: Client, storage: Storage, name: str) -> str:
    """The node whose disk has the output, or nothing for a new one."""
    nodes = _last_nodes(client, storage, name)
    if len(nodes) > 1:  # the pods of a workload share one template, so none can be sent to a node of its own
        raise unreachable_error(name, f"the disks of {', '.join(nodes)}, and each pod would find only part of it")
    return "".join(nodes)


def unreachable_error(name: str, where: str) -> GpufabError:
    return GpufabError(
        f"the output {name} is on {where}",
        f"Copy outputs/{name} and outputs/{name}+gpufab to a shared volume, and put that in `volumes`. If that "
        "directory is shared already, or to start with what each node has, add --skip-missing-outputs.",
    )


def note_nodes(client: Client, job: JobStatus) -> None:
    """For a job that is about to be pruned. A named output stays on its nodes, and a later job must find it."""
    source, name = job.record.get("storage", ""), _name(job.record)
    if job.has_host_path_output and job.nodes and name != job.id:
        key = _key(source, name)
        metadata = {"name": f"gpufab-output-{key}", "namespace": job.namespace, "labels": {_OUTPUT_LABEL: key}}
        data = {"directory": f"{source}/outputs/{name}", "nodes": " ".join(job.nodes)}
        note = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}
        client.run("apply", "--filename=-", feed=json.dumps(note))
