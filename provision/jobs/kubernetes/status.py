"""A job as the API shows it at one moment: its state, its pods, and why it failed."""

import calendar
import json
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from provision.jobs.kubernetes.client import Client
from provision.jobs.kubernetes.job import RECORD_FIELDS
from provision.jobs.kubernetes.kinds import KINDS
from provision.jobs.kubernetes.template import Object
from provision.jobs.summary import matches
from provision.shared.disk import parse_record
from provision.shared.errors import GpufabError
from provision.shared.jobs.record import Outcome, State
from provision.shared.jobs.verdict import Verdict, describe_exit
from provision.shared.kubernetes_jobs import JOB_LABEL, OUTCOME, RECORD, first_nodes, pod_index, trains
from provision.shared.text import format_duration

OUTCOME_FIELDS = ("state", "code", "message", "fix", "node", "rank", "at")  # in the annotation
_TERMINATED = 143  # the exit code after SIGTERM
_TIMED_OUT = 124
_MAX_SELECTED_IDS = 500


def seconds(timestamp: str | None) -> float:
    return calendar.timegm(time.strptime(timestamp[:19], "%Y-%m-%dT%H:%M:%S")) if timestamp else 0


def conditions(item: Object) -> dict[str, Object]:
    return {condition["type"]: condition for condition in (item.get("status") or {}).get("conditions") or ()}


@dataclass(frozen=True)
class Pod:
    raw: Object

    @property
    def name(self) -> str:
        return str(self.raw["metadata"]["name"])

    @property
    def node(self) -> str:
        return str(self.raw["spec"].get("nodeName", ""))

    @property
    def container(self) -> str:
        return str(self.raw["spec"]["containers"][0]["name"])

    @property
    def status(self) -> Object:
        """The status of the training container."""
        statuses = self.raw["status"].get("containerStatuses") or ()
        return next(
            (status for status in statuses if status["name"] == self.container), {"state": {}, "restartCount": 0}
        )

    @property
    def trains(self) -> bool:
        return trains(self.raw)

    @property
    def index(self) -> int:
        return pod_index(self.raw)

    @property
    def has_started(self) -> bool:
        return bool(self.status["state"].keys() & {"running", "terminated"} or self.status.get("lastState"))

    @property
    def has_ended(self) -> bool:
        return self.raw["status"].get("phase") in ("Succeeded", "Failed")

    @property
    def is_cut_off(self) -> bool:
        """The cluster marks the pods of a silent node as not ready, while their containers still show as ready."""
        is_ready = conditions(self.raw).get("Ready", {}).get("status") == "True"
        statuses = self.raw["status"].get("containerStatuses") or [{}]
        return not (self.has_ended or is_ready) and all(status.get("ready") for status in statuses)

    @property
    def left_no_outputs(self) -> bool:
        """By its termination message. False if it has none."""
        try:
            return json.loads(self.status["state"]["terminated"]["message"])["has_outputs"] is False
        except (KeyError, ValueError, TypeError):
            return False

    def failure(self, launcher: str) -> tuple[int, Outcome] | None:
        """The failure and its distance from the root cause: 0 for that cause, up to 2 for a rank that lost peers."""
        status, where = self.raw["status"], f"pod {self.name} on {self.node}"
        end = self.status["state"].get("terminated") or self.status.get("lastState", {}).get("terminated") or {}
        code, at = end.get("exitCode", 1), seconds(end.get("finishedAt"))
        if end.get("reason") == "OOMKilled":
            fix = "Raise `memory` in the job's resources, or use less. /dev/shm counts too."
            return 0, Outcome("failed", code or 137, f"{where} ran out of memory", self.node, fix=fix, at=at)
        if disruption := conditions(self.raw).get("DisruptionTarget") or (status.get("reason") and status):
            message = f"Kubernetes ended {where} ({disruption['reason']}): {disruption.get('message', '')}"
            fix = "Fix that, and start the job again."
            return 0, Outcome("failed", code or 1, message, self.node, fix=fix, at=at)
        for init_container in status.get("initContainerStatuses", ()):
            if init_code := init_container["state"].get("terminated", {}).get("exitCode"):
                fix = "A PyTorchJob's workers wait there for their Master, for as long as the operator lets them."
                message = f"{init_container['name']} of {where} {describe_exit(init_code)}"
                return 0, Outcome("failed", init_code, message, self.node, fix=fix)
        if not (end and code):
            return None
        try:
            report = json.loads(end["message"])
            distance = 2 if report["victim"] else 0
            return distance, self._reported(report, code, launcher)
        except (KeyError, ValueError, TypeError):
            message = f"{launcher if self.trains else self.name} on {self.node} {describe_exit(code)}"
            if end.get("reason") == "StartError":
                message += f": {end['message']}"
            distance = 2 if code == _TERMINATED else 1
            return distance, Outcome("failed", code, message, self.node, at=at)

    def _reported(self, report: Object, code: int, launcher: str) -> Outcome:
        """Worded as for a job over SSH. The pods of earlier releases report neither `disk_full` nor `ends_job`."""
        verdict = Verdict(launcher, ())
        optional = {name: report[name] for name in ("disk_full", "ends_job") if name in report}
        verdict.rank_exited(self.node, int(report["rank"]), code, victim=False, now=0, **optional)
        outcome = verdict.outcome(0)
        assert outcome
        return Outcome(
            "failed",
            code,
            outcome.message,
            node=self.node,
            rank=outcome.rank,
            hopeless=outcome.hopeless,
            at=float(report["at"]),
        )


@dataclass(frozen=True)
class JobStatus:
    holder: Object  # the ConfigMap with the record
    record: dict[str, Any]
    workload: Object | None
    pods: Sequence[Pod]

    @property
    def id(self) -> str:
        return str(self.record["id"])

    @property
    def name(self) -> str:
        return str(self.holder["metadata"]["name"])

    @property
    def namespace(self) -> str:
        return str(self.holder["metadata"]["namespace"])

    @property
    def namespace_flag(self) -> str:
        return f"--namespace={self.namespace}"

    @property
    def submitted(self) -> float:
        return seconds(self.holder["metadata"]["creationTimestamp"])

    @property
    def started(self) -> float | None:
        return min((seconds(pod.raw["status"].get("startTime")) for pod in self.pods if pod.has_started), default=None)

    @property
    def attempt(self) -> int:
        return 1 + max((int(pod.status["restartCount"]) for pod in self.pods), default=0)

    @property
    def live_pods(self) -> list[Pod]:
        return [pod for pod in self.pods if not pod.has_ended]

    @property
    def has_host_path_output(self) -> bool:
        return bool(self.record.get("storage", "").startswith("/"))

    @cached_property
    def first_nodes(self) -> dict[int, str]:
        return first_nodes(self.holder)

    @property
    def nodes(self) -> list[str]:
        """Those on which it may have written."""
        started = [pod for pod in self.pods if pod.trains and pod.has_started]
        if self.record.get("has_local_output"):  # a pod that has been moved does not run the job
            started = [pod for pod in started if pod.index not in self.first_nodes]
        return sorted({*self.first_nodes.values(), *(pod.node for pod in started)})

    @property
    def has_terminating_pods(self) -> bool:
        return any(pod.raw["metadata"].get("deletionTimestamp") and not pod.is_cut_off for pod in self.live_pods)

    @property
    def recorded_outcome(self) -> Outcome | None:
        """The outcome that gpufab has recorded, if it stopped the job, gave up on it, or saw it fail."""
        text = self.holder["metadata"]["annotations"].get(OUTCOME)
        fields = _parsed(text, self.holder) if text else {}
        return Outcome(**{name: fields[name] for name in OUTCOME_FIELDS if name in fields}) if fields else None

    @property
    def outcome(self) -> Outcome | None:
        if recorded_outcome := self.recorded_outcome:
            return recorded_outcome
        title = KINDS[self.record["kind"]].title
        if self.workload is None:
            return Outcome("lost", 1, f"its {title} {self.name} is not there", at=self.submitted)
        true_conditions = {
            name: condition for name, condition in conditions(self.workload).items() if condition["status"] == "True"
        }
        if phase := (self.workload.get("status") or {}).get("phase"):  # DLRover's older conditions may still hold
            true_conditions = {phase: true_conditions.get(phase, {})}
        for name in ("Failed", "FailureTarget", "Complete", "Succeeded"):
            if name in true_conditions:
                at = seconds(true_conditions[name].get("lastTransitionTime")) or self.submitted
                if name in ("Complete", "Succeeded"):
                    return replace(self._overlooked_failure() or Outcome("succeeded", 0), at=at)
                if self._has_reached_time_limit(true_conditions[name], at):
                    message = f"it reached its time limit of {format_duration(self.record['max_seconds'])}"
                    return Outcome("stopped", _TIMED_OUT, message, at=at)
                message = (
                    f"the {title} failed: {true_conditions[name].get('message') or true_conditions[name].get('reason')}"
                )
                return replace(self.first_failure() or Outcome("failed", 1, message), at=at)
        return None

    def _has_reached_time_limit(self, failure: Object, at: float) -> bool:
        """Kubeflow gives all failures the same reason, so there the time tells."""
        if not (self.workload and self.record.get("max_seconds")):
            return False
        reasons = [failure.get("reason"), *(pod.raw["status"].get("reason") for pod in self.pods)]
        started, deadline = seconds(self.workload["status"].get("startTime")), self.record.get("workload_deadline")
        return "DeadlineExceeded" in reasons or bool(started and deadline and at - started >= deadline)

    @property
    def may_have_outputs(self) -> bool:
        trainers = [pod for pod in self.pods if pod.trains]
        is_empty = len(trainers) >= self.record["pods"] and all(pod.left_no_outputs for pod in trainers)
        return bool(self.started and self.record.get("outputs_last") and not is_empty)

    def _failures(self, pods: Iterable[Pod]) -> list[tuple[int, Outcome]]:
        failures = filter(None, (pod.failure(self.record["launcher"]) for pod in pods))
        return sorted(failures, key=lambda pair: (pair[0], pair[1].at))

    def moved_failure(self, pod: Pod) -> Outcome | None:
        """A pod that is replaced on another node would start from nothing, so it does not run the job."""
        if not (self.record.get("has_local_output") and pod.trains and pod.node):
            return None
        first = self.first_nodes.get(pod.index, pod.node)
        if pod.node == first:
            return None
        cause = f"pod {pod.name} is on {pod.node}, but replaces one whose outputs are on the disk of {first}"
        fix = "Start the job again with the same --output, or keep its outputs on a shared volume."
        return Outcome("failed", 1, cause, pod.node, fix=fix)

    def first_failure(self) -> Outcome | None:
        moved = [failure for pod in self.pods if (failure := self.moved_failure(pod))]
        return next(iter(moved or [outcome for _, outcome in self._failures(self.pods)]), None)

    def _overlooked_failure(self) -> Outcome | None:
        """A failure that the operator overlooks: DLRover needs only one worker to succeed, Kubeflow only the Master."""
        done = {pod.index for pod in self.pods if pod.trains and pod.raw["status"].get("phase") == "Succeeded"}
        failed = (pod for pod in self.pods if pod.raw["status"].get("phase") == "Failed" and pod.index not in done)
        return next((outcome for distance, outcome in self._failures(failed) if not distance), None)

    @property
    def state(self) -> State:
        trainers = [pod for pod in self.pods if pod.trains]
        is_running = len(trainers) >= self.record["pods"] and all(pod.has_started for pod in trainers)
        if outcome := self.outcome:
            return outcome.state
        return "running" if is_running else "waiting"


class DamagedRecord(GpufabError):
    def __init__(self, holder: Object) -> None:
        name, namespace = holder["metadata"]["name"], holder["metadata"]["namespace"]
        super().__init__(
            f"the job record in the ConfigMap {namespace}/{name} is damaged, or was written by a newer gpufab",
            f"Upgrade gpufab, or delete the job's objects, which have the label {JOB_LABEL}={_job_of(holder)}.",
        )


def _job_of(item: Object) -> str:
    return str(item["metadata"]["labels"][JOB_LABEL])


def _parsed(text: str, holder: Object) -> dict[str, Any]:
    try:
        return parse_record(text, holder["metadata"]["name"])
    except GpufabError:
        raise DamagedRecord(holder) from None


def _is_readable(holder: Object) -> bool:
    annotations = holder["metadata"]["annotations"]
    try:
        record = _parsed(annotations[RECORD], holder)
        if annotations.get(OUTCOME) and not {"state", "code"} <= _parsed(annotations[OUTCOME], holder).keys():
            return False
    except DamagedRecord:
        return False
    return record.keys() >= set(RECORD_FIELDS) and str(record["kind"]) in KINDS


def _assemble(items: Sequence[Object]) -> list[JobStatus]:
    by_job: dict[tuple[str, str], list[Object]] = {}
    for item in items:
        by_job.setdefault((item["metadata"]["namespace"], _job_of(item)), []).append(item)
    job_statuses = []
    for objects in by_job.values():
        for holder in (item for item in objects if RECORD in item["metadata"].get("annotations", {})):
            record = _parsed(holder["metadata"]["annotations"][RECORD], holder)
            workload = next((item for item in objects if item["kind"] == KINDS[record["kind"]].title), None)
            pods = sorted(
                (Pod(item) for item in objects if item["kind"] == "Pod"), key=lambda pod: (pod.index, pod.name)
            )
            job_statuses.append(JobStatus(holder, record, workload, pods))
    return sorted(job_statuses, key=lambda item: (item.submitted, item.id))


def _selector(ids: Collection[str]) -> str:
    """For these jobs. It selects all if there are no ids, or too many for one argument."""
    if not ids or len(ids) > _MAX_SELECTED_IDS:
        return f"--selector={JOB_LABEL}"
    return f"--selector={JOB_LABEL} in ({','.join(sorted(ids))})"


def find_jobs(
    client: Client, text: str = "", on_damaged: Callable[[DamagedRecord], None] = lambda _: None
) -> list[JobStatus]:
    """The jobs with `text` in their id, or with that name, oldest first."""
    return with_workloads(
        client, [job for job in find_records(client, text, on_damaged) if matches(text, job.id, job.name)]
    )


def find_records(
    client: Client,
    text: str = "",
    on_damaged: Callable[[DamagedRecord], None] = lambda _: None,
    ids: Collection[str] = (),
) -> list[JobStatus]:
    """All jobs or those with `ids`, without workloads and pods. A damaged record raises only if `text` names it."""
    readable = []
    for holder in client.get("configmaps", *client.scope(), _selector(ids)):
        if RECORD not in holder["metadata"].get("annotations", {}):
            continue
        if _is_readable(holder):  # one damaged record must not hide the others
            readable.append(holder)
        elif text in (holder["metadata"]["name"], _job_of(holder)):
            raise DamagedRecord(holder)
        else:
            on_damaged(DamagedRecord(holder))
    return [job for job in _assemble(readable) if job.id in ids or not ids]


def with_workloads(client: Client, jobs: Sequence[JobStatus]) -> list[JobStatus]:
    if not jobs:
        return []
    selector = _selector([job.id for job in jobs])
    kinds = [KINDS[name] for name in sorted({job.record["kind"] for job in jobs})]
    resources = [kind.resource for kind in kinds if not kind.operator or client.has_kind(kind.api, kind.title)]
    rest = client.get(",".join([*resources, "pods"]), *client.scope(), selector)
    return _assemble([*(job.holder for job in jobs), *rest])


def read_job(client: Client, job: str, kind: str, namespace: str) -> JobStatus | None:
    """The workload is read before its pods, so that they are no older than its verdict."""
    what = f"configmaps,{KINDS[kind].resource},pods"
    return next(iter(_assemble(client.get(what, f"--namespace={namespace}", f"--selector={JOB_LABEL}={job}"))), None)
