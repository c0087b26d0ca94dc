"""The kinds of workload, and each one's own objects. The workload comes last."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from provision.jobs.kubernetes import template
from provision.jobs.kubernetes.job import Job
from provision.jobs.kubernetes.template import Object, present
from provision.shared.jobs.launchers import LAUNCHERS
from provision.shared.kubernetes_jobs import JOB_LABEL, PART_LABEL

RUNTIME = "gpufab"


@dataclass(frozen=True)
class Kind:
    title: str
    api: str
    container: str  # the name by which the operator finds the one to give its variables to
    objects: Callable[[Job], list[Object]]
    host_name: Callable[[str, int], str]  # in the cluster's DNS, from the workload's name and the pod's number
    reserved: Sequence[str]  # the variables by which each pod learns its place
    suspend: Mapping[str, Any]  # the fields of `spec` that end its pods
    operator: str = ""  # how to get it
    own_options: Sequence[str] = ()
    lacks: Sequence[str] = ()  # options that it has no field for

    @property
    def resource(self) -> str:
        return f"{self.title.lower()}s.{self.api.partition('/')[0]}"


def _workload(job: Job, **spec: Any) -> Object:
    kind, options = KINDS[job.kind], job.options
    metadata = {"name": job.name, **present(namespace=job.namespace, annotations=dict(options.annotations))}
    metadata["labels"] = {**options.labels, JOB_LABEL: job.id}
    return {"apiVersion": kind.api, "kind": kind.title, "metadata": metadata, "spec": spec}


def _backoff(job: Job) -> int:
    """Kubernetes counts the restarts of all pods together, and fails the job when the count reaches this."""
    return job.restarts * job.pods + 1 if job.restarts_pods else 0


def _deadline(job: Job) -> Object:
    return present(activeDeadlineSeconds=job.workload_deadline)


def _job(job: Job) -> list[Object]:
    port = job.options.master_port or 29500
    pod = template.pod(
        job, "main", "master", port, MASTER_ADDR=KINDS["job"].host_name(job.name, 0), MASTER_PORT=str(port)
    )
    pod["spec"]["subdomain"] = job.name
    service = {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": job.name, **present(namespace=job.namespace), "labels": {PART_LABEL: job.id}},
        "spec": {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {JOB_LABEL: job.id}},
    }
    sizes = {"completionMode": "Indexed", "completions": job.pods, "parallelism": job.pods}
    return [service, _workload(job, **sizes, **_deadline(job), backoffLimit=_backoff(job), template=pod)]


def _replicas(job: Job, count: int, port_name: str, port: int) -> Object:
    pod = template.pod(job, KINDS[job.kind].container, port_name, job.options.master_port or port)
    return {"replicas": count, "restartPolicy": pod["spec"]["restartPolicy"], "template": pod}


def _run_policy(job: Job) -> Object:
    """Kubeflow's own default leaves the other ranks waiting, with their GPUs, when one has failed."""
    clean_pod_policy = job.options.clean_pod_policy or "Running"
    return {"cleanPodPolicy": clean_pod_policy, **present(backoffLimit=_backoff(job)), **_deadline(job)}


def _pytorchjob(job: Job) -> list[Object]:
    counts = present(Master=1, Worker=job.pods - 1)
    replicas = {role: _replicas(job, count, "pytorchjob-port", 23456) for role, count in counts.items()}
    return [_workload(job, nprocPerNode=str(job.per_pod), runPolicy=_run_policy(job), pytorchReplicaSpecs=replicas)]


def _tfjob(job: Job) -> list[Object]:
    workers = {"Worker": _replicas(job, job.pods, "tfjob-port", 2222)}
    return [_workload(job, runPolicy=_run_policy(job), successPolicy="AllWorkers", tfReplicaSpecs=workers)]


def _elasticjob(job: Job) -> list[Object]:
    """A master of one's own gets no command from the operator. Its image must be the workers' release of DLRover."""
    start = "python -m dlrover.python.master.main --platform pyk8s --port 50001"
    master = {
        "name": "main",
        **template.pull(job, job.master_image),
        "command": [*start.split(), "--namespace", job.namespace, "--job_name", job.name],
        "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],
    }
    replicas = {
        "worker": {
            "replicas": job.pods,
            "autoScale": False,
            "restartCount": job.restarts,
            **present(priority=job.options.priority_class),  # the master overwrites the pod's own field with it
            "template": template.pod(job, "main"),
        },
        "dlrover-master": {
            "template": {
                "metadata": template.metadata(job),
                "spec": {"restartPolicy": "Never", **template.placement(job), "containers": [master]},
            }
        },
    }
    mode = job.options.optimize_mode or "single-job"
    return [_workload(job, distributionStrategy="AllreduceStrategy", optimizeMode=mode, replicaSpecs=replicas)]


def _trainjob(job: Job) -> list[Object]:
    pod = template.pod(job, "node")
    spec, (main,) = pod["spec"], pod["spec"].pop("containers")
    del spec["restartPolicy"]
    spec.pop("activeDeadlineSeconds", None)
    spec["containers"] = [{key: main[key] for key in ("name", "volumeMounts", "securityContext") if key in main}]
    trainer = {key: main[key] for key in ("image", "command", "args", "env")}
    trainer |= present(numNodes=job.pods, numProcPerNode=job.per_pod, resourcesPerNode=main.get("resources"))
    patch = {"template": {"spec": {"replicatedJobs": [{"name": "node", "template": {"spec": {"template": pod}}}]}}}
    workload = _workload(
        job,
        runtimeRef={"name": job.options.runtime or RUNTIME},
        **_deadline(job),
        trainer=trainer,
        runtimePatches=[{"manager": "gpufab", "trainingRuntimeSpec": patch}],
    )
    return [workload] if job.options.runtime else [_runtime(), workload]


def _runtime() -> Object:
    """One for all jobs. Unlike Kubeflow's torch-distributed, it does not run a failed script six more times."""
    pod = {"restartPolicy": "Never", "containers": [{"name": "node"}]}
    node = {
        "metadata": {"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}},
        "spec": {"backoffLimit": 0, "template": {"spec": pod}},
    }
    return {
        "apiVersion": KINDS["trainjob"].api,
        "kind": "ClusterTrainingRuntime",
        "metadata": {"name": RUNTIME, "labels": {"trainer.kubeflow.org/framework": "torch"}},
        "spec": {
            "mlPolicy": {"numNodes": 1, "torch": {}},
            "template": {"spec": {"replicatedJobs": [{"name": "node", "template": node}]}},
        },
    }


def _install(name: str) -> str:
    return f"Add {name} to kubernetes_operators and run bootstrap, or ask the cluster's owner."


_KUBEFLOW: dict[str, Any] = {
    "suspend": {"runPolicy": {"suspend": True}},
    "operator": _install("kubeflow"),
    "own_options": ("clean_pod_policy",),
}
_MASTER = ("MASTER_ADDR", "MASTER_PORT")
_PET = ("PET_MASTER_ADDR", "PET_MASTER_PORT", "PET_NNODES", "PET_NODE_RANK", "PET_NPROC_PER_NODE")
KINDS: dict[str, Kind] = {
    "job": Kind(
        title="Job",
        api="batch/v1",
        container="main",
        objects=_job,
        host_name=lambda name, index: f"{name}-{index}.{name}",
        reserved=(*_MASTER, "JOB_COMPLETION_INDEX"),
        suspend={"suspend": True},
    ),
    "pytorchjob": Kind(
        title="PyTorchJob",
        api="kubeflow.org/v1",
        container="pytorch",
        objects=_pytorchjob,
        host_name=lambda name, index: f"{name}-worker-{index - 1}" if index else f"{name}-master-0",
        reserved=(*_MASTER, *_PET, "RANK", "WORLD_SIZE"),
        **_KUBEFLOW,
    ),
    "tfjob": Kind(
        title="TFJob",
        api="kubeflow.org/v1",
        container="tensorflow",
        objects=_tfjob,
        host_name=lambda name, index: f"{name}-worker-{index}",
        reserved=("TF_CONFIG",),
        **_KUBEFLOW,
    ),
    "elasticjob": Kind(
        title="ElasticJob",
        api="elastic.iml.github.io/v1alpha1",
        container="main",
        objects=_elasticjob,
        host_name=lambda name, index: f"{name}-edljob-worker-{index}",
        reserved=(*_MASTER, "RANK", "WORLD_SIZE", "NODE_RANK", "NODE_ID", "NODE_NUM"),
        suspend={"suspend": True},
        operator=_install("dlrover"),
        own_options=("master_image", "optimize_mode"),
        lacks=("master_port",),
    ),
    "trainjob": Kind(
        title="TrainJob",
        api="trainer.kubeflow.org/v1alpha1",
        container="node",
        objects=_trainjob,
        host_name=lambda name, index: f"{name}-node-0-{index}.{name}",
        reserved=_PET,
        suspend={"suspend": True},
        operator="Install Kubeflow Trainer 2.3 or later, with JobSet.",
        own_options=("runtime",),
        lacks=("master_port", "pull_policy", "priority_class", "host_network"),
    ),
}


def launchers_of(kind: str) -> list[str]:
    """Those that it can run, the default first."""
    return [name for name, launcher in LAUNCHERS.items() if kind in launcher.kubernetes.kinds]
