"""All the objects of a job, in the order in which they can be created."""

import base64
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from provision.config.kubernetes import nfs_volume
from provision.jobs.kubernetes import limits, template
from provision.jobs.kubernetes.job import RECORD_FIELDS, Job
from provision.jobs.kubernetes.kinds import KINDS
from provision.jobs.kubernetes.review import review
from provision.jobs.kubernetes.template import CHUNK_BYTES, Object, present
from provision.shared.disk import record_text
from provision.shared.jobs import masking
from provision.shared.jobs.launchers.base import hostfile
from provision.shared.kubernetes_jobs import JOB_LABEL, PART_LABEL, RECORD, TRANSIENT_LABEL

SHARED_KINDS = ("PersistentVolume", "PersistentVolumeClaim", "ClusterTrainingRuntime")  # they outlive a job
_MAX_ARGUMENT_BYTES = 16_000


def manifest(job: Job) -> list[Object]:
    """The job's objects, with the workload last. The Secret is left out, so that they can be shown."""
    *others, unpatched = KINDS[job.kind].objects(job)
    workload = merged(unpatched, job.options.patch)
    review(job, workload)
    limits.require_unpatched(unpatched, workload)
    volumes = []
    for volume in {volume.claim: volume for volume in job.volumes if volume.nfs}.values():
        server, _, path = volume.nfs.partition(":/")
        where = volume.claim, job.namespace or "default", server, f"/{path}"
        volumes += nfs_volume(
            *where, volume.size, volume.storage_class, labels=dict(volume.labels), options=list(volume.options)
        )
    return [*volumes, _record(job), *_code(job), *others, workload]


def part(kind: str, name: str, job: str, namespace: str, **content: Any) -> Object:
    metadata = {"name": name, **present(namespace=namespace), "labels": {PART_LABEL: job}}
    return {"apiVersion": "v1", "kind": kind, "metadata": metadata, **content}


def secret(job: Job, values: Mapping[str, str]) -> Object:
    data = {name: base64.b64encode(value.encode(errors="surrogateescape")).decode() for name, value in values.items()}
    return _transient_part(job, "Secret", job.name, data=data)


def _transient_part(job: Job, kind: str, name: str, **content: Any) -> Object:
    item = part(kind, name, job.id, job.namespace, **content)
    item["metadata"]["labels"][TRANSIENT_LABEL] = job.id
    return item


def _record(job: Job) -> Object:
    """The ConfigMap with the programs that start the ranks, and with the record that `jobs` shows."""
    record = {name: getattr(job, name) for name in RECORD_FIELDS}
    record |= {"grace": job.grace, "outputs_last": bool(job.storage)}
    record |= {"storage": job.storage.source if job.storage else "", "has_local_output": job.has_local_output}
    record |= {"wait": job.request.wait, "start_timeout": job.options.start_timeout}
    record |= {"max_seconds": job.max_seconds, "workload_deadline": job.workload_deadline}
    record["arguments"] = _recorded_arguments(job.request.args)
    hosts = {KINDS[job.kind].host_name(job.name, index): job.per_pod for index in range(job.pods)}
    files = {**job.entrypoints, "hostfile": hostfile(hosts)}
    texts = {name: content for name, content in files.items() if isinstance(content, str)}
    binaries = {name: base64.b64encode(data).decode() for name, data in files.items() if isinstance(data, bytes)}
    config_map = part("ConfigMap", job.name, job.id, job.namespace, immutable=True, data=texts, binaryData=binaries)
    config_map["metadata"]["labels"][JOB_LABEL] = job.id
    config_map["metadata"]["annotations"] = {RECORD: record_text(record)}
    return config_map


def _recorded_arguments(arguments: Sequence[str]) -> list[str]:
    """Masked, and cut to fit in an annotation."""
    masked = masking.mask_arguments(arguments)
    sizes = itertools.accumulate(len(json.dumps(argument)) for argument in masked)
    count = sum(size <= _MAX_ARGUMENT_BYTES for size in sizes)
    return masked if count == len(masked) else [*masked[:count], "..."]


def _code(job: Job) -> list[Object]:
    pieces = (
        base64.b64encode(job.code[offset : offset + CHUNK_BYTES]).decode()
        for offset in range(0, len(job.code), CHUNK_BYTES)
    )
    return [
        _transient_part(job, "ConfigMap", name, immutable=True, binaryData={name[-3:]: piece})
        for name, piece in zip(template.code_names(job), pieces, strict=True)
    ]


def merged(base: Any, patch: Any) -> Any:
    """Mappings merge by key, and null removes one. Lists whose items all have a name merge by that."""
    if isinstance(patch, Mapping):
        base = base if isinstance(base, dict) else {}
        combined = {**base, **{key: merged(base.get(key), value) for key, value in patch.items()}}
        return {key: value for key, value in combined.items() if value is not None}
    if not (isinstance(base, list) and isinstance(patch, list) and patch):
        return patch
    if all(isinstance(item, dict) and isinstance(item.get("name"), str) for item in (*base, *patch)):
        by_name = merged({item["name"]: item for item in base}, {item["name"]: item for item in patch})
        return list(by_name.values())
    return patch


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        """Go's YAML takes more words for booleans and numbers than Python's does."""
        is_ambiguous = data.lower() in ("y", "n") or data[:1].isdigit() or (data[:1] in "+-." and data[1:2].isdigit())
        style = "|" if "\n" in data else '"' if is_ambiguous else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def as_yaml(objects: list[Object]) -> str:
    return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, width=120)
