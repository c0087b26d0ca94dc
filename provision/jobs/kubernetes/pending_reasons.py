"""Why a job's pods are not running, and how long to tolerate each reason."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from provision.jobs.kubernetes.kinds import KINDS
from provision.jobs.kubernetes.status import JobStatus, Pod, conditions
from provision.jobs.kubernetes.template import Object
from provision.shared.jobs.record import Outcome

_SCHEDULING_SECONDS = 20  # for the previous job's pods to terminate
_SILENCE_SECONDS = 15  # on top of the minute that the cluster takes to notice
_READ_LOG_SECONDS = 2  # ending a job deletes its pods, and their logs with them
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName", "RegistryUnavailable")
_PERMANENT_PULL_FAILURE = re.compile(
    r"not found|manifest unknown|access denied|unauthorized|Never|InvalidImageName|Failed to apply"
)


class PendingReason(NamedTuple):
    key: str
    cause: str
    fix: str
    tolerated_seconds: float
    node: str = ""
    failure: Outcome | None = None  # what the pod itself reported, if it has run

    @property
    def outcome(self) -> Outcome:
        """How the job ends if the reason lasts too long."""
        return self.failure or Outcome("failed", 1, self.cause, self.node, fix=self.fix)


def pending_reasons(job: JobStatus, events: Sequence[Object]) -> Iterator[PendingReason]:
    """`events` are the warnings of the job's namespace."""
    timeout, waits = job.record["start_timeout"], job.record["wait"]
    latest = {event["involvedObject"].get("uid"): event for event in sorted(events, key=_event_time)}
    for pod in job.live_pods:
        event = latest.get(pod.raw["metadata"]["uid"], {})
        if not pod.node:
            yield _unscheduled(pod, event, timeout, waits)
        elif pod.is_cut_off:
            cause = f"{pod.node} no longer answers the cluster"
            fix = "Check its power and its link, and start the job again."
            yield PendingReason(f"silent {pod.name}", cause, fix, _SILENCE_SECONDS, pod.node)
        yield from _left_output_behind(job, pod)
        yield from _futile_restart(pod, job.record["launcher"])
        yield from _waiting_containers(pod, timeout)
        yield from _sandbox_failure(pod, event, timeout)
    created = sum(pod.trains for pod in job.pods)
    if job.workload and created < job.record["pods"] and all(pod.has_started for pod in job.pods):
        yield _missing_pods(job, job.workload["spec"], latest.get(job.workload["metadata"]["uid"], {}), created)


def _event_time(event: Object) -> str:
    return str(event.get("lastTimestamp") or event.get("eventTime") or "")


def _missing_pods(job: JobStatus, spec: Object, event: Object, created: int) -> PendingReason:
    timeout, waits = job.record["start_timeout"], job.record["wait"]
    kind = KINDS[job.record["kind"]]
    if spec.get("suspend") or spec.get("runPolicy", {}).get("suspend"):
        fix = "Add --wait, if a queue such as Kueue should start it."
        return PendingReason("held", f"its {kind.title} is suspended", fix, math.inf if waits else timeout)
    if event:
        is_queued = waits and "exceeded quota" in event["message"]
        seconds = math.inf if is_queued else min(timeout, _SCHEDULING_SECONDS)
        return PendingReason("refused", f"its pods cannot be made: {event['message']}", "Fix that.", seconds)
    creator = "its master" if job.pods and kind.title == "ElasticJob" else f"the {kind.title} controller"
    fix = f"Check that {creator} runs, and see its log."
    if kind.operator:
        fix += " Or use --kind job, which needs none."
    cause = f"{creator} has made {created} of its {job.record['pods']} pods"
    return PendingReason("idle", cause, fix, 3 * timeout if job.pods else timeout)


def _unscheduled(pod: Pod, event: Object, timeout: int, waits: bool) -> PendingReason:
    condition = conditions(pod.raw).get("PodScheduled", {})
    message = str(condition.get("message") or event.get("message") or "no scheduler has looked at it")
    message = message.partition(" preemption:")[0].partition(" no new claims")[0]
    if "unbound immediate PersistentVolumeClaims" in message:  # a binding that loses a race is retried after 15 s
        fix = "See why with `kubectl describe pvc`. If it is only slow, raise the job's `start_timeout`."
        cause = f"pod {pod.name} has a claim that no volume is bound to"
        return PendingReason(f"claim {pod.name}", cause, fix, timeout)
    fix = "Add --wait to queue for what is in use. Otherwise fix its resources, node_selector or volumes."
    seconds = math.inf if waits else min(timeout, _SCHEDULING_SECONDS)
    return PendingReason(f"schedule {pod.name}", f"pod {pod.name} cannot be scheduled: {message}", fix, seconds)


def _left_output_behind(job: JobStatus, pod: Pod) -> Iterator[PendingReason]:
    if failure := job.moved_failure(pod):
        yield PendingReason(f"moved {pod.name}", failure.message, failure.fix, 0, pod.node)


def _futile_restart(pod: Pod, launcher: str) -> Iterator[PendingReason]:
    """Kubernetes restarts a container whatever ended it, even a full disk or a command that cannot run."""
    if pod.raw["spec"].get("restartPolicy") == "Never":
        return
    _, outcome = pod.failure(launcher) or (0, None)
    if outcome and outcome.hopeless:
        fix = "A restart would not help. Fix the cause, and start the job again."
        yield PendingReason(f"failed {pod.name}", outcome.message, fix, _READ_LOG_SECONDS, pod.node, failure=outcome)


def _waiting_containers(pod: Pod, timeout: int) -> Iterator[PendingReason]:
    subject = f"pod {pod.name} on {pod.node}"
    pod_status = pod.raw["status"]
    for status in (*pod_status.get("initContainerStatuses", ()), *pod_status.get("containerStatuses", ())):
        waiting = status["state"].get("waiting", {})
        reason, message = waiting.get("reason", ""), waiting.get("message", "")
        if reason in _PULL_FAILURES:
            cause = f"{subject} cannot pull {status['image']}: {message or reason}"
            fix = "Check the image's name, the job's `pull_secrets`, and that the node reaches and trusts the registry."
            seconds = 0 if _PERMANENT_PULL_FAILURE.search(reason + message) else timeout
            yield PendingReason(f"pull {pod.name}", cause, fix, seconds, pod.node)
        elif reason.startswith(("Create", "Run")):
            cause = f"{subject} cannot start: {message}"
            yield PendingReason(f"start {pod.name}", cause, "Fix that.", timeout, pod.node)


def _sandbox_failure(pod: Pod, event: Object, timeout: int) -> Iterator[PendingReason]:
    # A warning stays on record after its cause has cleared, and by then the pod has its sandbox.
    has_sandbox = conditions(pod.raw).get("PodReadyToStartContainers", {}).get("status") == "True"
    if not pod.node or pod.has_started or has_sandbox:
        return
    if event.get("reason", "FailedScheduling") == "FailedScheduling":
        return
    if not re.search("failed to sync|not registered", event["message"]):
        cause = f"pod {pod.name} on {pod.node} cannot start: {event['message']}"
        fix = "Fix that. If it is only slow, raise the job's `start_timeout`."
        yield PendingReason(f"mount {pod.name}", cause, fix, timeout, pod.node)
