"""The pod that every kind of workload runs."""

import math
from typing import Any

from provision.entrypoints.installer import ENVIRONMENT
from provision.jobs.kubernetes.job import CODE, Job
from provision.jobs.kubernetes.options import Options
from provision.shared.jobs.plan import rank_command
from provision.shared.jobs.variables import NODE_VARIABLE, RUN, job_variables
from provision.shared.kubernetes_jobs import JOB_LABEL, NODES_VOLUME, first_nodes_name

Object = dict[str, Any]

ISTIO = "sidecar.istio.io/inject"
CHUNK_BYTES = 180_000  # of code in one ConfigMap: `kubectl apply` copies it into an annotation, which holds 256 KiB
_DAY_SECONDS = 86400


def present(**fields: Any) -> Object:
    """The fields that have a value."""
    return {name: value for name, value in fields.items() if value}


def code_names(job: Job) -> list[str]:
    return [f"{job.name}-code-{index:03}" for index in range(math.ceil(len(job.code) / CHUNK_BYTES))]


def shares_gpus(options: Options) -> bool:
    """Whether it asks for part of a GPU, as with aliyun.com/gpu-mem."""
    return any("gpu" in name or "/mig-" in name for name in options.resources.keys() - {options.gpu_resource})


def _literal(text: str) -> str:
    """Kubernetes expands $(NAME) in arguments and variables."""
    return text.replace("$", "$$")


def metadata(job: Job) -> Object:
    """A sidecar would keep the pod from ending, and Istio's gets between the ranks."""
    return {
        "labels": {ISTIO: "false", **job.options.labels, JOB_LABEL: job.id},
        "annotations": {ISTIO: "false", **job.options.annotations},
    }


def pull(job: Job, image: str) -> Object:
    """A tag may have moved, and a node's old copy of it must not run."""
    policy = job.options.pull_policy or ("IfNotPresent" if "@sha256:" in image else "Always")
    return {"image": image, "imagePullPolicy": policy}


def placement(job: Job) -> Object:
    options = job.options
    return present(
        nodeSelector=options.node_selector,
        tolerations=list(options.tolerations),
        serviceAccountName=options.service_account,
        priorityClassName=options.priority_class,
        imagePullSecrets=[{"name": name} for name in options.pull_secrets],
    )


def _command(job: Job) -> list[str]:
    flags = {
        "kind": job.kind,
        "launcher": job.launcher,
        "nodes": job.pods,
        "per-node": job.per_pod,
        "max-restarts": 0 if job.restarts_pods else job.restarts,
        "join-timeout": _DAY_SECONDS if job.request.wait else 3600,
        "grace": job.grace,
    }
    words = [f"--{name}={value}" for name, value in flags.items()]
    words += [f"--keep={name}" for name in job.request.env]
    return ["/bin/sh", "/gpufab/kit/pod.sh", *words, "--"]


def _variables(job: Job) -> dict[str, str]:
    cpus = job.options.resources.get("cpu", "")
    gpus: int | None = job.per_pod
    if not job.on_gpus:
        gpus = None if shares_gpus(job.options) else 0
    return job_variables(
        job=job.id,
        output=job.outputs,
        checkpoints=job.request.checkpoints,
        gpus=gpus,
        threads=max(int(cpus) // job.per_pod, 1) if cpus.isdigit() else 0,
    )


def pod(job: Job, container: str, port_name: str = "", port: int = 0, **env: str) -> Object:
    options, volumes = job.options, _volumes(job)
    amounts = {**options.resources, **({options.gpu_resource: str(job.per_pod)} if job.on_gpus else {})}
    main = {
        "name": container,
        **pull(job, job.image),
        "command": _command(job),
        "args": [_literal(word) for word in rank_command(job.entry, job.script, job.request.args)],
        "env": _env(job, env),
        **present(
            ports=port and [{"name": port_name, "containerPort": port}],
            resources=present(requests=amounts, limits=dict(amounts)),  # DLRover reads only the requests
            securityContext=options.capabilities and {"capabilities": {"add": list(options.capabilities)}},
        ),
        "volumeMounts": [mount for mount, _ in volumes],
    }
    user, _, group = options.run_as.partition(":")
    spec = {
        "restartPolicy": "OnFailure" if job.restarts_pods else "Never",
        "terminationGracePeriodSeconds": job.grace,
        **placement(job),
        **present(
            activeDeadlineSeconds=job.max_seconds,
            affinity=_affinity(job),
            securityContext=user and {"runAsUser": int(user), "runAsGroup": int(group)},
            hostNetwork=options.host_network,
            dnsPolicy=options.host_network and "ClusterFirstWithHostNet",
        ),
        "containers": [main],
        "volumes": [{"name": mount["name"], **source} for mount, source in volumes],
    }
    return {"metadata": metadata(job), "spec": spec}


def _env(job: Job, kind_env: dict[str, str]) -> list[Object]:
    request, options = job.request, job.options
    env = present(
        **_variables(job),
        GPUFAB_WORKDIR=job.workdir,
        GPUFAB_KEEPS_WORKDIR=job.keeps_workdir and "1",
        GPUFAB_SETUP=request.setup,
        PYTHONUNBUFFERED="1",
        # CUDA images ask for all GPUs by this variable, and would get those of other people's pods.
        NVIDIA_VISIBLE_DEVICES=not (job.on_gpus or shares_gpus(options)) and "void",
        # The image has no account of that number, and torch asks for its name and home.
        **dict.fromkeys(("USER", "LOGNAME"), options.run_as and job.owner),
        HOME=options.run_as and "/tmp",
    )
    field_paths = {NODE_VARIABLE: "spec.nodeName", "GPUFAB_ADDRESS": "status.podIP"}
    return [
        *({"name": name, "value": _literal(value)} for name, value in {**env, **kind_env, **request.env}.items()),
        *({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}} for name, path in field_paths.items()),
    ]


def _volumes(job: Job) -> list[tuple[Object, Object]]:
    """The mount and the source of each volume."""

    def volume(name: str, path: str, read_only: bool = False, **source: Any) -> tuple[Object, Object]:
        return {"name": name, "mountPath": path, **present(readOnly=read_only)}, source

    volumes = [
        # A container's own 64 MB is too little for NCCL and data loaders.
        volume("shm", "/dev/shm", emptyDir={"medium": "Memory", **present(sizeLimit=job.options.shm_size)}),
        volume("gpufab-kit", "/gpufab/kit", True, configMap={"name": job.name}),
        volume("gpufab-run", RUN, emptyDir={}),
    ]
    if job.code:
        pieces = [{"configMap": {"name": name}} for name in code_names(job)]
        volumes.append(volume("gpufab-code", "/gpufab/code", True, projected={"sources": pieces}))
        volumes.append(volume("gpufab-workspace", CODE, emptyDir={}))
    if job.has_local_output:
        first_nodes = {"name": first_nodes_name(job.name), "optional": True}
        volumes.append(volume(NODES_VOLUME, "/gpufab/nodes", True, configMap=first_nodes))
    if job.requirements:
        volumes.append(volume("gpufab-env", ENVIRONMENT, emptyDir={}))
    if job.secret_names:
        volumes.append(volume("gpufab-secrets", "/gpufab/secrets", True, secret={"secretName": job.name}))
    for index, claimed in enumerate(job.volumes):
        volumes.append(
            volume(
                f"claim-{index}", claimed.mount, claimed.read_only, persistentVolumeClaim={"claimName": claimed.claim}
            )
        )
    for index, (source, target, *flags) in enumerate(job.host_paths):
        host_path = {"path": source, "type": "DirectoryOrCreate" if "create" in flags else "Directory"}
        volumes.append(volume(f"folder-{index}", target, "readonly" in flags, hostPath=host_path))
    return volumes


def _affinity(job: Job) -> Object:
    named = [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [name]}]} for name in job.hosts]
    return present(
        nodeAffinity=named and {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": named}},
        podAntiAffinity=job.pods > 1 and _anti_affinity(job),
    )


def _anti_affinity(job: Job) -> Object:
    """With --nodes, each pod has its own node. Nothing is reserved for CPU ranks, so they would all fit on one."""
    selector: Object = {"matchLabels": {JOB_LABEL: job.id}}
    others = {"labelSelector": selector, "topologyKey": "kubernetes.io/hostname"}
    if job.request.nodes:
        if job.kind == "elasticjob":  # its master has the job's label too
            role = {"key": "elasticjob.dlrover/replica-type", "operator": "NotIn", "values": ["dlrover-master"]}
            selector["matchExpressions"] = [role]
        return {"requiredDuringSchedulingIgnoredDuringExecution": [others]}
    if job.on_gpus:
        return {}
    return {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": others}]}
