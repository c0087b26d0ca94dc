"""What must end before some nodes can be upgraded or rebooted. No I/O."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from provision.maintenance.kubernetes import Pod
from provision.shared.jobs.record import Record
from provision.shared.jobs.spec import INTERACTIVE
from provision.shared.jobs.view import JobView, newest
from provision.shared.protocol.jobs import JobStatus
from provision.shared.protocol.maintenance import Workloads

_LAST_SECRETS = "which waits, until another node has its secrets"


@dataclass(frozen=True)
class Blocker:
    text: str
    is_job: bool = True  # --force does not wait for anything else
    record: Record | None = None  # of a running job of the built-in queue, which --move may stop
    lacks_copies: Record | None = None  # of a waiting job whose secrets only the batch has


@dataclass(frozen=True)
class Batch:
    names: Sequence[str]
    services: Sequence[str] = ()  # what its nodes do for all jobs, such as "node1 has the registry"
    has_exports: bool = False


def find(
    batch: Batch, reports: Mapping[str, Workloads], silent: Collection[str], pods: Sequence[Pod], is_reboot: bool
) -> list[Blocker]:
    """`reports` are those of all nodes that answer. Waiting jobs survive a reboot, so few of them block one."""
    scope = list(reports) if batch.services else batch.names
    jobs = _jobs(reports)
    blockers = []
    for job in jobs:
        if reason := _reason(job, batch, reports, is_reboot):
            spec = job.record.spec
            record = job.record if job.record.current and not (job.record.preparing or job.is_orphaned) else None
            lacks_copies = job.record if reason == _LAST_SECRETS else None
            blockers.append(
                Blocker(f"job {spec.id} ({spec.owner}), {reason}", record=record, lacks_copies=lacks_copies)
            )
    named = " ".join(blocker.text for blocker in blockers)
    for name in scope:
        blockers += [Blocker(f"job {job}") for job in reports[name]["claims"] if job not in named]
        blockers += map(Blocker, reports[name]["slurm_jobs"])
    blockers += [Blocker(pod.title) for pod in pods if pod.is_job and (batch.services or pod.node in batch.names)]
    others = [pod.title for pod in pods if not pod.is_job and pod.node in batch.names]
    for name in batch.names:
        others += reports[name]["others"]
        if is_reboot:
            others += [f"the shutdown inhibitor {inhibitor}" for inhibitor in reports[name]["inhibitors"]]
    if batch.has_exports:  # a job on one node may have no record elsewhere, and would hang without its NFS server
        others += [f"any job on {name}, which does not answer" for name in silent]
    blockers += [Blocker(text, is_job=False) for text in others]
    return list({blocker.text: blocker for blocker in blockers}.values())


def why_not_movable(record: Record) -> str:
    """Empty if the job may be stopped and resumed for its owner."""
    spec = record.spec
    if spec.entry == INTERACTIVE:
        return "it is a shell"
    if not spec.max_restarts:
        return "it does not allow restarts, so it may not resume from a checkpoint"
    if spec.secrets:
        return "only its owner has its secrets"
    return "a newer gpufab submitted it" if record.unknown_options else ""


def _jobs(reports: Mapping[str, Workloads]) -> list[JobView]:
    copies: dict[str, dict[str, JobStatus]] = {}
    for name, report in reports.items():
        for job, status in report["statuses"].items():
            copies.setdefault(job, {})[name] = status
    return [JobView(newest(one["record"] for one in copies[job].values()), copies[job]) for job in sorted(copies)]


def _reason(job: JobView, batch: Batch, reports: Mapping[str, Workloads], is_reboot: bool) -> str:
    """Why the job needs the batch. Empty if it does not."""
    record = job.record
    leaders = [name for name in batch.names if name in job.statuses and job.statuses[name]["leading"]]
    if record.outcome:
        return "which is ending" if leaders else ""
    attempt = record.current
    may_run_unseen = attempt and not set(attempt.nodes) & reports.keys()
    if job.state == "lost" and not may_run_unseen:
        return ""
    if record.preparing:  # it may be reading outputs from any node
        return f"which is {record.preparing}"
    if not attempt:
        if not (record.ticket and record.waiting_for):
            return "which is about to start"
        has_secrets = [name for name, status in job.statuses.items() if status["standby"] == "ready"]
        if is_reboot and record.spec.secrets and has_secrets and set(has_secrets) <= set(batch.names):
            return _LAST_SECRETS
        return ""
    if here := [name for name in batch.names if name in attempt.nodes]:
        return f"which runs on {here[0]}"
    if batch.services:
        return f"since {batch.services[0]}"
    # A witness that has only just rebooted counts once the coordinator has renewed a lease on it.
    remaining = [name for name, status in job.statuses.items() if status["alive"] and name not in batch.names]
    is_witness = set(batch.names) & set(record.witnesses)
    if is_reboot and attempt.witnessed and is_witness and not record.is_quorum(remaining):
        return "which would lose most of its witnesses"
    return ""
