"""`train` on Kubernetes: submit a job, and follow it unless it is detached."""

import contextlib
import json
from collections.abc import Callable, Mapping

from provision.events import Emit
from provision.jobs.attach import attach
from provision.jobs.events import Detached, JobEnd
from provision.jobs.kubernetes import manage, outputs
from provision.jobs.kubernetes.client import Client, KubectlError
from provision.jobs.kubernetes.follow import Follower
from provision.jobs.kubernetes.job import Job
from provision.jobs.kubernetes.kinds import KINDS
from provision.jobs.kubernetes.manifest import SHARED_KINDS, secret
from provision.jobs.kubernetes.status import JobStatus, read_job
from provision.jobs.kubernetes.template import Object
from provision.shared.errors import GpufabError, InputError
from provision.shared.kubectl import as_list
from provision.shared.kubernetes_jobs import TRANSIENT_LABEL


def server_dry_run(client: Client, job: Job, objects: list[Object]) -> list[Object]:
    """Have the API server validate the objects. Returns them without the shared ones that already exist."""
    kind = KINDS[job.kind]
    if kind.operator and not client.has_kind(kind.api, kind.title):
        cause = f"the cluster has no operator for a {kind.title}: it does not know {kind.resource}"
        raise GpufabError(cause, f"{kind.operator} Or use --kind job, which needs none.")
    claims = {
        item.claim: client.get(f"persistentvolumeclaim/{item.claim}", f"-n={job.namespace}") for item in job.volumes
    }
    for volume in job.volumes:
        if not (claims[volume.claim] or volume.nfs):
            fix = "Create it, or give the volume `nfs` so that gpufab creates it."
            raise InputError(f"the namespace {job.namespace} has no claim {volume.claim}", fix)

    def exists(item: Object) -> bool:
        claim = item["spec"].get("claimRef", item["metadata"])["name"]
        is_claimed = item["kind"].startswith("Persistent") and claims[claim]
        return bool(is_claimed or (item["kind"] != "PersistentVolumeClaim" and _get(client, item)))

    objects = [item for item in objects if item["kind"] not in SHARED_KINDS or not exists(item)]
    # A TrainJob is refused while its runtime is missing.
    lacks_runtime = any(item["kind"] == "ClusterTrainingRuntime" for item in objects)
    validated = objects[:-1] if lacks_runtime else objects
    without_code = [item for item in validated if TRANSIENT_LABEL not in item["metadata"].get("labels", {})]
    try:
        client.create(without_code, "--dry-run=server")
    except KubectlError as error:
        if error.reasons & {"BadRequest", "Invalid"}:
            raise InputError(f"the cluster refuses the job: {error.cause}", "Fix the job's settings.") from None
        raise
    return objects


def _get(client: Client, item: Object) -> list[Object]:
    return client.get(f"{item['kind']}/{item['metadata']['name']}")


def submit(client: Client, job: Job, objects: list[Object], secrets: Mapping[str, str]) -> JobStatus:
    """The workload comes last, and then owns the rest, so that deleting it leaves nothing."""
    *parts, workload = objects
    if shared := [item for item in parts if item["kind"] in SHARED_KINDS]:
        client.create(shared)
    parts = [item for item in parts if item not in shared]
    if secrets:
        parts.append(secret(job, secrets))
    try:
        client.create(parts)
        outputs.require_exclusive(client, job)  # of two jobs that are submitted at once, at least one sees the other
        created = json.loads(client.create([workload], "--output=json"))
        owner = {key: created[key] for key in ("apiVersion", "kind")} | {
            "name": job.name,
            "uid": created["metadata"]["uid"],
        }
        owned = [
            {
                **{key: item[key] for key in ("apiVersion", "kind")},
                "metadata": {**item["metadata"], "ownerReferences": [owner]},
            }
            for item in parts
        ]
        client.run("apply", "--server-side", "--filename=-", feed=as_list(owned))
        status = read_job(client, job.id, job.kind, job.namespace)
        if not status:
            raise GpufabError(f"job {job.id} was deleted as soon as it was created", "Ask the cluster's owner why.")
        return status
    except BaseException:
        with contextlib.suppress(GpufabError):
            manage.delete(client, job.id, job.kind, job.namespace)
        raise


def attach_to(client: Client, follower: Follower, emit: Emit, detach: bool, grace: int) -> JobEnd | Detached:
    def follow() -> JobEnd | None:
        return follower.run(lambda: detach and (follower.job.state == "running" or follower.is_queued))

    def begin_stop(seconds: int) -> Callable[[], JobEnd]:
        follower.reader.detach()
        return lambda: manage.stop(client, follower, seconds)

    return attach(follower.job.id, follow, begin_stop, grace, emit)
