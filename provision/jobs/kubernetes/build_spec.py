"""From a request, an inventory if there is one, and a cluster if it answers, to a complete job."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from provision.config.kubernetes import kubernetes_members, kubernetes_name
from provision.config.settings import Settings, default_settings
from provision.config.site import job_mounts, mount_options
from provision.config.yaml_tree import Node
from provision.events import Emit, Notice
from provision.jobs.entry import Code, code_in_image, find_code, refuse_reserved
from provision.jobs.kubernetes import images, limits, outputs, sizing
from provision.jobs.kubernetes.client import Client, KubectlError, local_user
from provision.jobs.kubernetes.entrypoints import entrypoint_files
from provision.jobs.kubernetes.job import CODE, Job, Storage, storages
from provision.jobs.kubernetes.kinds import KINDS, launchers_of
from provision.jobs.kubernetes.options import Options, Volume, read_options
from provision.jobs.request import Request
from provision.jobs.requirements import Requirements, find_requirements
from provision.jobs.submission import new_id
from provision.shared.errors import GpufabError, InputError
from provision.shared.jobs import masking
from provision.shared.jobs.launchers import DEFAULT_LAUNCHER, LAUNCHERS
from provision.ssh.fleet import Fleet

_MAX_CODE_BYTES = 16_000_000  # the code is stored in etcd, with all of the cluster's state


@dataclasses.dataclass(frozen=True)
class _Hosts:
    """Where the inventory lets the job run."""

    allowed: Sequence[str]  # by their names in Kubernetes; empty for any
    slots: Mapping[str, int]  # only for the hosts that set `slots`
    has_all_slots: bool
    own_nodes: Sequence[Settings]  # empty unless the cluster is the inventory's own


def build_job(
    request: Request,
    fleet: Fleet | None,
    client: Client,
    cwd: Path,
    emit: Emit,
    reach: images.Reach,
    skip_missing_outputs: bool = False,
) -> Job:
    """Every check that needs no cluster runs before the cluster is queried."""
    options = _options(request, client)
    settings = fleet.first if fleet else default_settings()
    request.require_supported("kubernetes")
    code = _code(request, options, fleet, settings, cwd)
    if code.snapshot.summary:
        emit(Notice(code.snapshot.summary))
    requirements = _requirements(request, options, settings, code, emit)
    kind, launcher = _kind_and_launcher(request, code.launcher, emit)
    _refuse_unsupported(request, options, kind, launcher, client.is_own)
    per_pod = sizing.stated_per_pod(options, launcher)
    archive = _pack(code)
    hosts = _hosts(request, fleet, client)
    volumes, host_paths = _storage(request, options, hosts.own_nodes, bool(archive))
    storage = next(iter(storages(volumes, host_paths)), None)
    has_local_output = bool(storage and _is_local(storage, hosts) and not skip_missing_outputs)
    if storage and has_local_output and request.output and reach == "must":
        hosts = _near_output(request, storage, hosts, client, emit)
    size, reach = _size(request, options, per_pod, hosts, client, emit, reach)
    max_seconds = limits.time_limit(request.time, settings, _cluster_limit(client, emit, reach), emit)
    image = master_image = images.resolve(request.image, options, settings, fleet, client, emit, reach)
    if options.master_image:
        master_image = images.resolve(options.master_image, options, settings, fleet, client, emit, reach)
    job = Job(
        id=new_id(),
        namespace=options.namespace or _default_namespace(kind, volumes, client, reach),
        kind=kind,
        launcher=launcher,
        owner=client.user() if reach == "must" else local_user(),
        entry=code.entry,
        script=code.script,
        requirements=requirements.path,
        image=image,
        master_image=master_image,
        pods=size.pods,
        per_pod=size.per_pod,
        on_gpus=size.on_gpus,
        hosts=hosts.allowed,
        volumes=volumes,
        host_paths=host_paths,
        has_local_output=has_local_output,
        grace=settings.number("train_stop_grace"),
        max_seconds=max_seconds,
        request=request,
        options=options,
        entrypoints=entrypoint_files(requirements),
        code=archive,
    )
    _check_job(job, emit)
    limits.check(job, emit)
    return job


def _options(request: Request, client: Client) -> Options:
    given = list(request.kubernetes)
    namespace = client.choice.namespace
    if namespace:
        given.append(("namespace", Node(namespace, 1, namespace), "--namespace"))
    if request.name and not any(key == "name" for key, _, _ in given):
        given.append(("name", Node(request.name, 1, request.name), "--name"))
    return read_options(given)


def _hosts(request: Request, fleet: Fleet | None, client: Client) -> _Hosts:
    if not fleet:
        return _Hosts(allowed=(), slots={}, has_all_slots=False, own_nodes=())
    members = kubernetes_members(fleet.settings) if client.is_own else []
    usable = [name for name in fleet.training_nodes(request.limit) if name in members or not members]
    if members and not usable:
        raise InputError("no host of train_group and --limit is in Kubernetes", "Name hosts that are.")
    nodes = {} if client.choice.names_a_cluster else {kubernetes_name(name): fleet.settings[name] for name in usable}
    slots = {name: node.number("slots") for name, node in nodes.items() if node.value("slots") is not None}
    return _Hosts(
        allowed=[kubernetes_name(name) for name in usable] if len(usable) < len(members) else [],
        slots=slots,
        has_all_slots=bool(nodes) and len(slots) == len(nodes),
        own_nodes=list(nodes.values()) if members else [],
    )


def _is_local(storage: Storage, hosts: _Hosts) -> bool:
    """A host path counts as the node's own disk, unless the inventory mounts shared storage there."""
    shared = [mount[0] for mount in job_mounts(hosts.own_nodes, ())]
    return storage.source.startswith("/") and not any(Path(storage.source).is_relative_to(path) for path in shared)


def _near_output(request: Request, storage: Storage, hosts: _Hosts, client: Client, emit: Emit) -> _Hosts:
    """Nothing copies an output between nodes, so a job that continues one must run where it is."""
    assert request.output
    node = outputs.earlier_node(client, storage, request.output)
    if not node:
        return hosts
    if (request.nodes or 1) > 1 or (hosts.allowed and node not in hosts.allowed):
        raise outputs.unreachable_error(request.output, f"the disk of {node}, and the job asks for other nodes")
    advice = "To start elsewhere without it, add --skip-missing-outputs."
    emit(Notice(f"The output {request.output} is on the disk of {node}, so the job runs only there. {advice}"))
    slots = {name: count for name, count in hosts.slots.items() if name == node}
    return dataclasses.replace(hosts, allowed=[node], slots=slots or hosts.slots)


def _size(
    request: Request, options: Options, per_pod: int, hosts: _Hosts, client: Client, emit: Emit, reach: images.Reach
) -> tuple[sizing.Size, images.Reach]:
    """Also returns what may still be queried: a cluster that has not answered is not queried again."""
    if request.cpu:
        return sizing.without_gpus(request.np, request.nodes, per_pod, options), reach
    np = request.np
    if request.nodes:
        np, per_pod = sizing.over_nodes(request.nodes, np, per_pod)
    has_size = hosts.has_all_slots or (np and (per_pod or options.gpus is False))
    gpus = None
    if reach == "must" or (reach == "may" and (client.is_own or client.choice.names_a_cluster)):
        try:
            gpus = sizing.cluster_gpus(client, options, hosts.allowed, count_free=reach == "must" and not request.wait)
        except GpufabError as error:
            is_forbidden = isinstance(error, KubectlError) and "Forbidden" in error.reasons
            if not has_size or (reach == "must" and not is_forbidden):
                fix = f"{error.fix} Or give --np and --per-node." if reach == "may" else error.fix
                raise GpufabError(error.cause, fix) from None
            if reach == "may":
                emit(Notice(f"the cluster was not asked, so the stated slots count: {error.cause}", warning=True))
                reach = "registries"
    return sizing.choose(np, per_pod, options, hosts.slots, gpus, nodes=request.nodes or 0), reach


def _cluster_limit(client: Client, emit: Emit, reach: images.Reach) -> int:
    if reach not in ("must", "may"):
        return 0
    try:
        return client.max_seconds()
    except GpufabError as error:
        if reach == "must":
            raise
        emit(Notice(f"the cluster was not asked for its time limit: {error.cause}", warning=True))
        return 0


def _default_namespace(kind: str, volumes: Sequence[Volume], client: Client, reach: images.Reach) -> str:
    if kind == "elasticjob":  # DLRover's manifests give its masters their rights in that namespace alone
        return "dlrover"
    if reach == "must":
        return client.default_namespace()
    return "default" if any(volume.nfs for volume in volumes) else ""


def _check_job(job: Job, emit: Emit) -> None:
    checkpoints = job.request.checkpoints
    if checkpoints and not job.is_persistent(checkpoints):
        cause = f"--checkpoints {checkpoints} is on no writable volume, so it would be deleted with the pod"
        raise InputError(cause, "Give a path below one of the job's `volumes`.")
    for name, value in job.request.env.items():
        if masking.looks_secret(name, value):
            emit(Notice(f"--env {name} is in the manifests, for all who may read them. Use --secret.", warning=True))
    if not job.storage:
        emit(Notice("the job has no volume, so what it writes is deleted with its pods. See `volumes`.", warning=True))
    elif not job.is_persistent(job.workdir):
        cause = "the job's working directory is on no volume, so what it writes there is deleted with its pods"
        emit(Notice(f"{cause}. Write to $GPUFAB_OUTPUT, or see `workdir`.", warning=True))


def _code(request: Request, options: Options, fleet: Fleet | None, settings: Settings, cwd: Path) -> Code:
    if request.kind and request.kind not in KINDS:
        raise InputError(f"{request.kind[:40]!r} is not a kind of workload", f"Use {', '.join(KINDS)}.")
    launcher = request.launcher or settings.text("train_launcher", ("", *LAUNCHERS))
    if request.kind and not request.launcher and launcher not in (of_kind := launchers_of(request.kind)):
        launcher = "" if DEFAULT_LAUNCHER in of_kind else of_kind[0]  # the script's imports may still select another
    if options.ship_code:
        private = fleet.private_files if fleet else ()
        return find_code(request, launcher, settings, private, cwd, place=CODE if options.workdir else "")
    if request.include:
        raise InputError("with `ship_code: false` nothing is shipped, so --include has no effect", "Leave it out.")
    return code_in_image(request, launcher, settings, cwd)


def _requirements(request: Request, options: Options, settings: Settings, code: Code, emit: Emit) -> Requirements:
    if not options.ship_code:
        requested = settings.text("train_requirements") if request.requirements is None else request.requirements
        if requested:
            cause = f"with `ship_code: false` nothing is shipped, so the pods cannot install {requested}"
            raise InputError(cause, "Add --requirements '' to run with the image's own packages, or ship the code.")
        return Requirements()
    requirements = find_requirements(request, settings, code.snapshot)
    sources = [name for name in ("mirror_pip", "mirror_preset", "proxy") if settings.value(name)]
    if requirements.path and sources and "PIP_INDEX_URL" not in (*request.env, *request.secrets):
        advice = "If the image's own package index is out of reach, add --env PIP_INDEX_URL=URL."
        emit(Notice(f"the setting {sources[0]} does not apply in pods. {advice}", warning=True))
    return requirements


def _kind_and_launcher(request: Request, launcher: str, emit: Emit) -> tuple[str, str]:
    declared = LAUNCHERS[launcher].kubernetes
    if not declared.kinds:
        raise InputError(f"{launcher} {declared.why_not or 'works only over SSH'}", "Use --backend ssh.")
    kind = request.kind or declared.kinds[0]
    if kind not in declared.kinds:
        reason = f", which {declared.why_not}" if declared.why_not else f", only {' or '.join(launchers_of(kind))}"
        fix = f"Use the kind {' or '.join(declared.kinds)}, or another launcher."
        raise InputError(f"a {KINDS[kind].title} cannot run {launcher}{reason}", fix)
    if request.max_restarts and declared.for_restarts:
        emit(Notice(f"The job uses {declared.for_restarts}, because {launcher} cannot restart its ranks in pods."))
        return kind, declared.for_restarts
    return kind, launcher


def _refuse_unsupported(request: Request, options: Options, kind: str, launcher: str, is_own: bool) -> None:
    """Refuse each flag or option that would otherwise be silently ignored."""
    if request.limit and not is_own:
        raise InputError("--limit names hosts of the inventory's own cluster", "Use `node_selector`.")
    title = KINDS[kind].title
    of_other_kinds = {name for other in KINDS.values() for name in other.own_options} - {*KINDS[kind].own_options}
    unsupported = sorted(name for name in (*of_other_kinds, *KINDS[kind].lacks) if getattr(options, name))
    if unsupported:
        raise InputError(f"a {title} has no field for `{unsupported[0]}`", "Leave it out, or use another kind.")
    if kind == "elasticjob" and options.priority_class not in ("", "high", "low"):
        raise InputError("DLRover makes no pods of another priority class than high or low", "Use one of those.")
    if kind == "trainjob" and request.max_restarts and not LAUNCHERS[launcher].kubernetes.restarts_ranks:
        cause = f"a TrainJob does not restart its pods, and {launcher} does not restart its ranks"
        raise InputError(cause, "Use the kind job or --launcher torchrun, or leave --max-restarts out.")
    reason = f"a {title} sets it for each pod"
    refuse_reserved(request, {"MASTER_PORT"} & {*KINDS[kind].reserved}, reason, "Use `master_port`.")
    refuse_reserved(request, KINDS[kind].reserved, reason)


def _pack(code: Code) -> bytes:
    if not code.snapshot.files:
        return b""
    archive = code.snapshot.pack({})
    if len(archive) > _MAX_CODE_BYTES:
        size = len(archive) / 1e6
        raise InputError(
            f"{code.snapshot.root} packs to {size:.0f} MB, and Kubernetes takes {_MAX_CODE_BYTES // 10**6} MB of code",
            "List data in .gitignore and keep it on a volume. Or put the code there too, with `ship_code: false`.",
        )
    return archive


def _storage(
    request: Request, options: Options, nodes: Sequence[Settings], has_code: bool
) -> tuple[list[Volume], list[Sequence[str]]]:
    """The job's volumes and host paths. On the inventory's cluster, these include the mounts of a job over SSH."""
    volumes = [
        dataclasses.replace(volume, claim=volume.claim or f"nfs-{hashlib.sha256(volume.nfs.encode()).hexdigest()[:8]}")
        for volume in options.volumes
    ]
    for claim in {volume.claim for volume in volumes}:
        if len({volume.nfs for volume in volumes if volume.claim == claim and volume.nfs}) > 1:
            raise InputError(f"the claim {claim} would be for two NFS exports", "Give each a claim of its own.")
    taken = [*(volume.mount for volume in volumes), *(mount[1] for mount in request.mounts)]
    reserved = ["/", "/dev/shm", CODE] if has_code else ["/", "/dev/shm"]
    for path in taken:
        if taken.count(path) > 1 or path in reserved or f"{path}/".startswith("/gpufab/"):
            raise InputError(f"{path} is taken by another of the pod's volumes", "Mount it elsewhere.")
    if not nodes:
        return volumes, list(request.mounts)
    first = nodes[0]
    nfs_dir, project = first.node_path("nfs_dir"), first.node_path("workspace_mount")
    if "nfs" in first.words("cluster_roles") and nfs_dir not in taken:
        export = f"{first.text('nfs_server')}:{nfs_dir}"
        volumes.append(Volume(nfs_dir, "shared", export, options=mount_options(first, "nfs_options")))
    claimed = {volume.mount for volume in volumes}
    paths = [mount for mount in job_mounts(nodes, request.mounts) if mount[1] not in claimed]
    if project not in taken:
        return volumes, [*paths, (first.node_path("workspace_dir"), project, "create")]
    return volumes, list(paths)
