"""Listing, stopping and deleting jobs."""

import contextlib
import time
from collections.abc import Sequence

from provision.jobs.backend import PruneOptions
from provision.jobs.events import JobEnd
from provision.jobs.kubernetes import outputs
from provision.jobs.kubernetes.client import Client
from provision.jobs.kubernetes.follow import Follower, halt, sweep
from provision.jobs.kubernetes.kinds import KINDS
from provision.jobs.kubernetes.pending_reasons import pending_reasons
from provision.jobs.kubernetes.status import JobStatus, find_jobs
from provision.jobs.summary import JobSummary, NodeShare
from provision.shared.jobs.record import Outcome
from provision.shared.kubernetes_jobs import JOB_LABEL, PART_LABEL

_SUBMITTING_SECONDS = 600
_OPEN_LOGS_SECONDS = 3


def summarize(job: JobStatus, user: str) -> JobSummary:
    record, outcome = job.record, job.outcome
    nodes = [pod.node for pod in job.pods if pod.trains and pod.node]
    np = record["pods"] * record["per_pod"]
    return JobSummary(
        id=job.id,
        name=job.name,
        user=record["owner"],
        is_own=record["owner"] == user,
        has_ended=bool(outcome),
        backend="kubernetes",
        state=job.state,
        attempt=job.attempt,
        script=record["script"],
        arguments=record.get("arguments", ()),
        launcher=record["launcher"],
        image=record["image"],
        np=np,
        max_np=np,
        nodes={node: NodeShare(ranks=nodes.count(node) * record["per_pod"], gpus=[], ports=[]) for node in nodes},
        submitted=job.submitted,
        started=job.started,
        ended=outcome.at if outcome else None,
        exit_code=outcome.code if outcome else None,
        message=outcome.message if outcome else next((reason.cause for reason in pending_reasons(job, ())), ""),
        outputs_path=record["outputs"],
        details={"kind": record["kind"], "namespace": job.namespace},
    )


def sweep_ended(client: Client, jobs: Sequence[JobStatus]) -> None:
    """Nothing in the cluster cleans up after a job that ended unwatched, so a listing does."""
    # A job that is being submitted has no workload yet.
    settled = [job for job in jobs if job.workload or time.time() - job.submitted > _SUBMITTING_SECONDS]
    sweep(client, [job for job in settled if job.outcome and not job.live_pods])


def begin_stop(client: Client, followers: Sequence[Follower], grace: int | None) -> None:
    # A pod's log is deleted with the pod, so the ranks' last lines reach only a stream that is already open.
    deadline = time.monotonic() + (0 if grace == 0 else _OPEN_LOGS_SECONDS)
    for follower in followers:
        with contextlib.suppress(OSError):  # the job must stop even if its lines cannot be printed
            follower.open_logs()
    for follower in followers:
        with contextlib.suppress(OSError):
            follower.await_logs(deadline)
        job = follower.job
        if not job.outcome or job.live_pods:
            halt(client, job, job.outcome or Outcome("stopped", 130, f"stopped by {client.user()}"), grace)


def stop(client: Client, follower: Follower, grace: int | None) -> JobEnd:
    begin_stop(client, [follower], grace)
    while True:
        with contextlib.suppress(OSError):  # the terminal may have closed
            if end := follower.run():
                return end


def delete(client: Client, job: str, kind: str, namespace: str) -> None:
    """Delete a job's objects, but not its volumes."""
    flags = f"--namespace={namespace}", "--wait=false"
    client.run("delete", "configmaps,secrets,services", f"--selector={PART_LABEL}={job}", *flags)
    client.run("delete", KINDS[kind].resource, f"--selector={JOB_LABEL}={job}", *flags)


def prune(client: Client, options: PruneOptions) -> list[str]:
    old = [
        job
        for job in find_jobs(client)
        if job.outcome and options.selects(job.record["owner"] == client.user(), time.time() - job.outcome.at)
    ]
    if not options.check:
        for job in old:
            outputs.note_nodes(client, job)
            delete(client, job.id, job.record["kind"] if job.workload else "job", job.namespace)
    return [job.id for job in old]
