"""Refusing a workload that the API server would accept, though it cannot do what was meant.

gpufab's own fields pass, so whatever fails here has come from the job's `patch`, `labels` or `annotations`.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from provision.config.schema import one_of
from provision.jobs.kubernetes.job import Job
from provision.jobs.kubernetes.kinds import KINDS
from provision.jobs.kubernetes.template import Object
from provision.shared.errors import InputError
from provision.shared.kubernetes_jobs import JOB_LABEL

_ROLES = {  # the field, the roles that train, and the others
    "pytorchjob": ("pytorchReplicaSpecs", ("Master", "Worker"), ()),
    "tfjob": ("tfReplicaSpecs", ("Worker",), ()),
    "elasticjob": ("replicaSpecs", ("worker",), ("dlrover-master",)),
}
_POLICIES = {
    "restartPolicy": ("Never", "OnFailure", "ExitCode", "Always"),
    "cleanPodPolicy": ("None", "Running", "All"),
    "successPolicy": ("", "AllWorkers"),
    "imagePullPolicy": ("Always", "IfNotPresent", "Never"),
    "dnsPolicy": ("ClusterFirst", "ClusterFirstWithHostNet", "Default", "None"),
    "distributionStrategy": ("AllreduceStrategy",),
    "optimizeMode": ("manual", "single-job", "cluster"),
}
_COUNTS = ("replicas", "backoffLimit", "restartCount", "activeDeadlineSeconds", "ttlSecondsAfterFinished")
_FREE_TEXT = ("labels", "annotations", "nodeSelector", "matchLabels")


def review(job: Job, workload: Object) -> None:
    try:
        _check_values(workload["spec"], "spec")
        pods = list(_training_pods(job, workload["spec"]))
        if (total := sum(count for _, count, _ in pods)) != job.pods:
            raise InputError(f"it has {total} pods that train, but their launchers expect {job.pods}", "Use --np.")
        for where, _, pod in pods:
            _pod(job, where, pod)
        head = workload["apiVersion"], workload["kind"], *map(workload["metadata"].get, ("name", "namespace"))
        if head != (KINDS[job.kind].api, KINDS[job.kind].title, job.name, job.namespace or None):
            raise InputError("it has another kind, name or namespace", "Use --kind, `name` and `namespace`.")
        if workload["metadata"]["labels"][JOB_LABEL] != job.id:
            raise InputError(f"it has another label {JOB_LABEL}", "Leave that to gpufab.")
    except InputError as error:
        raise InputError(f"the patched {KINDS[job.kind].title} is wrong: {error.cause}", error.fix) from None
    except (KeyError, TypeError, AttributeError, IndexError, ValueError) as error:
        cause = f"the patch removes or reshapes a field that the job needs ({error!r})"
        raise InputError(cause, "Compare it with what `gpufab render` gives without the patch.") from None


def _check_choice(where: str, word: Any, *words: str) -> None:
    try:
        one_of(*words)(word)
    except InputError as error:
        raise InputError(f"{where}: {error.cause}", error.fix) from None


def _check_values(value: Any, where: str) -> None:
    """The operators' schemas take any text for a policy, and any number for a count."""
    if not isinstance(value, Mapping | list):
        return
    entries = value.items() if isinstance(value, Mapping) else enumerate(value)
    for key, child in entries:
        if key in _POLICIES:
            _check_choice(f"{where}.{key}", child, *_POLICIES[key])
        elif key in _COUNTS and not (type(child) is int and child >= 0):
            raise InputError(f"{where}.{key} is {child!r}", "Give a whole number from 0 up.")
        elif key not in _FREE_TEXT:
            _check_values(child, f"{where}.{key}")


def _training_pods(job: Job, spec: Object) -> Iterator[tuple[str, int, Object]]:
    """Where each template is, how many pods it makes, and the template."""
    processes = spec.get("nprocPerNode") or spec.get("trainer", {}).get("numProcPerNode") or job.per_pod
    if str(processes) != str(job.per_pod):
        raise InputError(f"it says {processes} processes a pod, but {job.per_pod} are started", "Use `per_node`.")
    if job.kind == "job":
        _check_choice("spec.completionMode", spec["completionMode"], "Indexed")
        if spec["parallelism"] != spec["completions"]:
            raise InputError("its parallelism is not its completions, and ranks must all run at once", "Use --np.")
        yield "spec.template", spec["completions"], spec["template"]
    elif job.kind == "trainjob":
        jobs = spec["runtimePatches"][0]["trainingRuntimeSpec"]["template"]["spec"]["replicatedJobs"]
        pod = jobs[0]["template"]["spec"]["template"]
        main, *others = pod["spec"]["containers"]
        main = {**main, **spec["trainer"], "resources": spec["trainer"].get("resourcesPerNode", {})}
        whole = {**pod, "spec": {**pod["spec"], "containers": [main, *others]}}
        yield "spec.trainer", spec["trainer"]["numNodes"], whole
    else:
        field, training, auxiliary = _ROLES[job.kind]
        if training[0] not in spec[field]:
            raise InputError(f"it has no {training[0]}", "Leave that role in.")
        for role, replica in spec[field].items():
            _check_choice(f"spec.{field}", role, *training, *auxiliary)
            if role == "Master" and replica["replicas"] != 1:
                raise InputError(f"it has {replica['replicas']} Masters", "Keep one; the others are Workers.")
            if replica.get("restartPolicy") == "Always":
                raise InputError(f"its {role} would restart forever, even after success", "Use --max-restarts.")
            if role in training:
                yield f"spec.{field}.{role}.template", replica["replicas"], replica["template"]


def _pod(job: Job, where: str, pod: Object) -> None:
    name, gpu = KINDS[job.kind].container, job.options.gpu_resource
    main, *others = pod["spec"]["containers"]
    for item in (main, *others):
        if "image" not in item or (item is main) != (item.get("name") == name):
            fix = f"The training container must be called {name}. Any other container needs an image."
            raise InputError(f"{where} has a container {item.get('name')!r}", fix)
    if "/gpufab/kit/pod.sh" not in main["command"]:
        raise InputError(f"{where} has another command than the one that starts the ranks", "Use --setup or --script.")
    for bound in ("limits", "requests"):
        reserved = str(main.get("resources", {}).get(bound, {}).get(gpu, 0))
        if reserved != str(job.per_pod if job.on_gpus else 0):
            fix = "Set `per_node`, and the GPUs follow from it."
            raise InputError(f"{where} reserves {reserved} of {gpu} for {job.per_pod} processes", fix)
    shm = [mount["name"] for mount in main["volumeMounts"] if mount["mountPath"] == "/dev/shm"]
    volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
    if not shm or volumes[shm[0]].get("emptyDir", {"medium": "Memory"}).get("medium") != "Memory":
        raise InputError(f"{where} has no memory at /dev/shm", "Leave that volume as it is; `shm_size` sets its size.")
    if any(item["name"] == "MASTER_PORT" for item in main["env"]) and job.kind != "job":
        raise InputError(f"{where} sets MASTER_PORT, which the operator sets too", "Use `master_port`.")
    if pod["metadata"]["labels"][JOB_LABEL] != job.id:
        raise InputError(f"{where} has another label {JOB_LABEL}", "Leave that to gpufab.")
