"""Following a job until it ends, and ending one that cannot start or must stop."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Callable, Collection

from provision.events import Emit, Notice
from provision.jobs.events import JobEnd, Plan, Waiting
from provision.jobs.kubernetes import logs
from provision.jobs.kubernetes.client import Client, is_permanent
from provision.jobs.kubernetes.kinds import KINDS
from provision.jobs.kubernetes.pending_reasons import PendingReason, pending_reasons
from provision.jobs.kubernetes.status import OUTCOME_FIELDS, JobStatus, Pod, read_job
from provision.jobs.kubernetes.template import Object
from provision.jobs.labelled_logs import as_events
from provision.shared.disk import record_text
from provision.shared.errors import GpufabError
from provision.shared.jobs.record import Outcome, Part
from provision.shared.kubernetes_jobs import OUTCOME, TRANSIENT_LABEL, record_first_nodes

_POLL_SECONDS = 1
_QUIET_SECONDS = 5  # a pending reason is not shown until it has lasted this long
_LINGER_SECONDS = 15  # for pods to end by themselves, once their job has


def plan(job: JobStatus) -> Plan:
    record, per_pod = job.record, job.record["per_pod"]
    nodes = {pod.index: pod.node for pod in job.pods if pod.trains}
    parts = [Part(nodes.get(index) or "no node", index * per_pod, per_pod, [], []) for index in range(record["pods"])]
    return Plan(job.id, 1, record["launcher"], record["script"], record["image"], record["on_gpus"], parts)


def job_end(job: JobStatus) -> JobEnd:
    outcome, started = job.outcome, job.started
    assert outcome
    return JobEnd(
        job=job.id,
        state=outcome.state,
        exit_code=outcome.code,
        message=outcome.message,
        attempt=job.attempt,
        seconds=max(outcome.at - started, 0) if started else 0,
        outputs=job.record["outputs"] if job.may_have_outputs else "",
        backend="kubernetes",
    )


def record_outcome(client: Client, job: JobStatus, outcome: Outcome) -> None:
    """Record the job's outcome, unless one is already recorded."""
    if not job.recorded_outcome:
        fields = {name: getattr(outcome, name) for name in OUTCOME_FIELDS}
        text = record_text({**fields, "at": outcome.at or time.time()})
        client.run("annotate", "--overwrite", f"configmap/{job.name}", job.namespace_flag, f"{OUTCOME}={text}")


def record_nodes(client: Client, job: JobStatus) -> None:
    """For an output that may be on the nodes' own disks."""
    if job.has_host_path_output:
        record_first_nodes(client.run, job.holder, [pod.raw for pod in job.pods if pod.has_started])


def halt(client: Client, job: JobStatus, outcome: Outcome, grace: int | None = None) -> None:
    """Ranks get SIGTERM, and the job's own grace period or a shorter one."""
    kind = KINDS[job.record["kind"]]
    record_outcome(client, job, outcome)
    record_nodes(client, job)
    if job.workload:
        patch = json.dumps({"spec": kind.suspend})
        client.run("patch", f"{kind.resource}/{job.name}", job.namespace_flag, "--type=merge", f"--patch={patch}")
    _delete(client, job, job.live_pods, grace)


def _delete(client: Client, job: JobStatus, pods: Collection[Pod], grace: int | None) -> None:
    seconds = job.record["grace"] if grace is None else grace  # DLRover drops the pod's own
    flags = [job.namespace_flag, "--wait=false", "--ignore-not-found", f"--grace-period={seconds or 1}"]
    if pods:
        client.run("delete", "pods", *(pod.name for pod in pods), *flags)


def sweep(client: Client, ended: Collection[JobStatus]) -> None:
    """Delete the secrets and code of ended jobs. Secrets must not linger, and code would fill etcd."""
    for namespace_flag in {job.namespace_flag for job in ended}:
        ids = ",".join(job.id for job in ended if job.namespace_flag == namespace_flag)
        selector = f"--selector={TRANSIENT_LABEL} in ({ids})"
        with contextlib.suppress(GpufabError):  # they may be someone else's to delete
            client.run("delete", "secrets,configmaps", namespace_flag, selector, "--wait=false")


class Follower:
    """The job runs without a follower. Only one that `manages` it gives up on it, or ends pods that outlive it."""

    def __init__(
        self, client: Client, job: JobStatus, emit: Emit, manages: bool, shows_logs: bool, ranks: Collection[int] = ()
    ) -> None:
        self.job = job
        self.reader = logs.Reader(client, tail_only=not shows_logs)
        self.is_queued = False
        self._client = client
        self._emit = emit
        self._manages = manages
        self._shows_logs = shows_logs
        self._ranks = ranks
        self._polled_at = 0.0
        self._ended_at = 0.0
        self._pods: dict[str, Pod] = {}  # also those that have been deleted since
        self._since: dict[str, float] = {}
        self._announced: set[str] = set()
        self._is_cut_off = False

    def run(self, should_detach: Callable[[], bool] = lambda: False) -> JobEnd | None:
        """Returns None if `should_detach` becomes true before the job ends."""
        while not (self._ended_at and self._is_over()):
            if should_detach() and not self._ended_at:
                return None
            try:
                self.step()
                self._is_cut_off = False
            except GpufabError as error:
                if is_permanent(error):
                    raise GpufabError(f"job {self.job.id} cannot be followed: {error.cause}", error.fix) from None
                if not self._is_cut_off:
                    self._emit(
                        Notice(
                            f"{error.cause}\nThe job continues without this machine, which keeps trying.", warning=True
                        )
                    )
                self._is_cut_off = True
                self.reader.detach()
                time.sleep(2)
        return self._end()

    def step(self) -> None:
        if time.monotonic() - self._polled_at > _POLL_SECONDS:
            self._poll()
        for pod, lines in self.reader.read(_POLL_SECONDS / 4):
            if self._shows_logs:
                for log in as_events(pod.node, lines, self.job.attempt, self._ranks):
                    self._emit(log)

    def open_logs(self) -> None:
        self._poll()

    def await_logs(self, deadline: float) -> None:
        """Wait for each open stream to deliver. A silent pod uses all the time."""
        while not self.reader.has_caught_up and time.monotonic() < deadline:
            self.step()

    def _poll(self) -> None:
        old = self.job
        job = read_job(self._client, old.id, old.record["kind"], old.namespace)
        job = self.job = job or dataclasses.replace(old, workload=None, pods=[])
        self._pods |= {pod.raw["metadata"]["uid"]: pod for pod in job.pods}
        if self._manages:
            record_nodes(self._client, job)
        placed = [pod for pod in job.pods if pod.trains and pod.node]
        if len(placed) >= job.record["pods"] and self._is_first_time("plan"):
            self._emit(plan(job))
        if not job.outcome:
            self._check_pending_reasons()
        elif not self._ended_at:
            self._ended_at = time.monotonic()
        elif self._manages and time.monotonic() - self._ended_at > _LINGER_SECONDS and self._is_first_time("linger"):
            _delete(self._client, job, job.live_pods, None)
        self.reader.attach(job)
        self._polled_at = time.monotonic()

    @property
    def with_deleted_pods(self) -> JobStatus:
        return dataclasses.replace(self.job, pods=list(self._pods.values()))

    def mark_announced(self, key: str) -> None:
        self._announced.add(key)

    def _is_first_time(self, key: str) -> bool:
        is_new = key not in self._announced
        self._announced.add(key)
        return is_new

    def _check_pending_reasons(self) -> None:
        job, now = self.job, time.monotonic()
        events: list[Object] = []
        if job.state == "waiting":
            with contextlib.suppress(GpufabError):  # events only add detail
                events = self._client.get("events", job.namespace_flag, "--field-selector=type=Warning")
        reasons = list(pending_reasons(job, events))
        self._since = {reason.key: self._since.get(reason.key, now) for reason in reasons}
        for reason in reasons:
            lasted = now - self._since[reason.key]
            if self._manages and lasted >= reason.tolerated_seconds:
                self._give_up(reason)
                return
            if lasted > _QUIET_SECONDS and self._is_first_time(reason.key.partition(" ")[0]):
                self.is_queued |= reason.tolerated_seconds == float("inf")
                self._emit(Waiting(job.id, None, reason.cause))

    def _give_up(self, reason: PendingReason) -> None:
        halt(self._client, self.job, reason.outcome)

    def _is_over(self) -> bool:
        if not self._manages and time.monotonic() - self._ended_at > _LINGER_SECONDS and self.job.live_pods:
            return not any(pod.raw["metadata"].get("deletionTimestamp") and not pod.is_cut_off for pod in self.job.pods)
        return self.reader.is_drained and all(pod.is_cut_off for pod in self.job.live_pods)

    def _end(self) -> JobEnd:
        job = self.with_deleted_pods
        outcome, tails = job.outcome, self.reader.tails.values()
        assert outcome
        with contextlib.suppress(GpufabError):
            if outcome.state in ("failed", "stopped") and self._manages:  # the pod at fault may be deleted
                record_outcome(self._client, job, outcome)
            logs.save_deleted(self._client, self.job, tails)
            if outcome.state != "lost":
                sweep(self._client, [job])
        for tail in tails:
            if tail.problem and not tail.lines and self._shows_logs:
                self._emit(Notice(f"the log of {tail.pod.name} could not be read: {tail.problem}", warning=True))
        at_fault = [log for tail in tails if tail.pod.node == outcome.node for log in as_events("", tail.lines, 1)]
        last_lines = [line for log in at_fault if log.rank == outcome.rank for line in log.lines][-8:]
        unconfirmed = sorted({pod.node for pod in self.job.live_pods})
        return dataclasses.replace(job_end(job), last_lines=last_lines, unconfirmed=unconfirmed)
