"""From a request and what the login node knows, to a complete Slurm job."""

import math
import os
import posixpath
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from provision.config import schema
from provision.config.settings import Settings
from provision.config.site import job_mounts
from provision.config.slots import job_host
from provision.entrypoints.installer import requirement_files
from provision.events import Emit, Notice
from provision.jobs import flags
from provision.jobs.entry import Code, find_code
from provision.jobs.request import Request
from provision.jobs.requirements import Requirements, find_requirements
from provision.jobs.slurm import sizing
from provision.jobs.slurm.client import Client
from provision.jobs.slurm.script import Job
from provision.jobs.submission import new_id, time_limit
from provision.shared.errors import InputError
from provision.shared.jobs import masking
from provision.shared.jobs.launchers import LAUNCHERS
from provision.shared.jobs.plan import rank_command
from provision.shared.jobs.variables import job_variables
from provision.shared.protocol.call import Call
from provision.shared.protocol.slurm_jobs import Nodes, SlurmJobs
from provision.shared.text import list_some

NO_IMAGE = "none"
_PIP_SETTINGS = "/etc/xdg/pip"  # where bootstrap names the cluster's mirror


def build_job(request: Request, client: Client, directory: Path, emit: Emit, is_detached: bool = False) -> Job:
    """Every check that needs no cluster runs before the login."""
    settings = client.settings
    request.require_supported("slurm")
    if request.kubernetes or request.kind:
        raise InputError("the job file's `kind` and `kubernetes` are for Kubernetes", "Leave them out for Slurm.")
    options = {**_configured_options(settings), **request.sbatch}
    launcher = request.launcher or settings.text("train_launcher", ("", *LAUNCHERS))
    code = find_code(request, launcher, settings, client.fleet.private_files, directory)
    if code.snapshot.summary:
        emit(Notice(code.snapshot.summary))
    requirements = find_requirements(request, settings, code.snapshot)
    if settings.duration("train_idle_timeout"):
        emit(Notice("the setting train_idle_timeout does not apply on Slurm", warning=True))
    seconds = time_limit(request.time, settings.duration("train_max_time"))

    login, cluster = client.login, client.call(Call(SlurmJobs.nodes))
    options = {**login["default_options"], **options}
    excluded = _excluded_nodes(request, client, cluster)
    size = sizing.choose(request, cluster, options, excluded, is_own_cluster=login["images"] is not None)
    image = _image(request, client)
    job_id = new_id()
    output = request.output or job_id
    cluster_mounts = _cluster_mounts(request, client) if image else []
    _check_paths(request, image, [*cluster_mounts, *((login[name],) * 2 for name in ("root", "home"))])
    spec = {
        **_program(request, code, requirements, is_detached),
        "id": job_id,
        "submitted": time.time(),
        "image": image,
        "nodes": size.nodes,
        "per_node": size.per_node,
        "on_gpus": size.on_gpus,
        "output": output,
        "mounts": request.mounts,
        "cluster_mounts": cluster_mounts,
        "variables": job_variables(
            job=job_id,
            output=f"{login['root']}/outputs/{output}",
            checkpoints=request.checkpoints,
            gpus=size.per_node if size.on_gpus else 0,
            threads=0,
        ),
        "on_end": request.on_end or settings.text("train_on_end"),
        "grace": settings.number("train_stop_grace"),
        "time_seconds": seconds,
        "network": job_host(settings).network,
        "first_port": settings.port("train_master_port"),
    }
    return Job(
        id=job_id,
        root=login["root"],
        python=login["python"],
        options=_sbatch_options(spec, size, options, excluded),
        spec=spec,
        code=code.snapshot.pack({}),
    )


def _program(request: Request, code: Code, requirements: Requirements, is_detached: bool) -> dict[str, Any]:
    launcher = LAUNCHERS[code.launcher]
    return {
        "name": request.name,
        "launcher": code.launcher,
        "has_driver": launcher.has_driver,
        "script": code.script,
        "arguments": masking.mask_arguments(request.args),
        "command": rank_command(code.entry, code.script, request.args),
        "is_shell": request.is_shell,
        "awaits_shell": request.is_shell and not (is_detached and request.args),  # or else it runs that command
        "env": dict(request.env),
        "secrets": [name for name in dict.fromkeys([*request.secrets, launcher.token_variable]) if name],
        "setup": request.setup,
        "requirements": requirements.path,
        "requirements_hash": requirements.content_hash,
        "requirements_secrets": requirements.secrets,
        "editable": requirements.editable,
        "may_be_editable": _may_be_editable(code.snapshot.root, requirements.path),
        "max_restarts": request.max_restarts or 0,
        "stall_seconds": request.stall_timeout,
    }


def _may_be_editable(root: Path, name: str) -> bool:
    if os.path.basename(name) in ("", "pyproject.toml", "uv.lock"):
        return bool(name)
    return any(line.option == "--editable" for line in requirement_files.read(str(root / name)))


def _configured_options(settings: Settings) -> dict[str, str]:
    options: dict[str, str] = {}
    for name, value in settings.mapping("train_slurm_options").items():
        text = str(name) if value is True or value is None else f"{name}={value}"
        options.update([schema.parse_at(settings.where("train_slurm_options").rstrip(": "), flags.sbatch_option, text)])
    return options


def _sbatch_options(
    spec: Mapping[str, Any], size: sizing.Size, given: Mapping[str, str], excluded: Sequence[str]
) -> dict[str, str]:
    """The job's name carries its id, since Slurm's accounts keep no comment by default."""
    options = {"job-name": f"{spec['name'] or 'gpufab'}.{spec['id']}", "nodes": str(size.nodes), "ntasks-per-node": "1"}
    if size.on_gpus:
        options["gres"] = ":".join(filter(None, ["gpu", given.get("gpu-type"), str(size.per_node)]))
    if "cpus-per-gpu" not in given:
        options["cpus-per-task"] = str(size.cpus)
    if spec["time_seconds"]:
        options["time"] = str(math.ceil(spec["time_seconds"] / 60))
    options |= {"no-requeue" if spec["is_shell"] else "requeue": "", "open-mode": "append"}
    options |= {name: value for name, value in given.items() if name != "gpu-type"}
    if excluded:
        options["exclude"] = ",".join(filter(None, [given.get("exclude"), *excluded]))
    return options


def _excluded_nodes(request: Request, client: Client, cluster: Nodes) -> list[str]:
    if not client.members and request.limit:
        raise InputError("--limit names hosts that have the role slurm", "Use --sbatch nodelist=... or exclude=....")
    if not client.members or not (request.limit or client.settings.text("train_group") != "all"):
        return []
    allowed = client.fleet.training_nodes(request.limit)
    return [node["name"] for node in cluster["nodes"] if node["name"] not in allowed]


def _image(request: Request, client: Client) -> str:
    """Its path on the nodes, or "" for no container."""
    name = request.image
    if name == "train":
        name = client.settings.text("train_slurm_image") or name
    known = client.login["images"] or {}
    if name == NO_IMAGE or name in known:
        return known.get(name, "")
    choices = "Give --image PATH for a SIF file on shared storage, or --image none to use your own environment."
    if name.startswith(("/", "~/")):
        path = posixpath.normpath(name if name.startswith("/") else client.login["home"] + name[1:])
        if not client.call(Call(SlurmJobs.exists, path=path)):
            raise InputError(f"{client.host} has no image {path}", choices)
        return path
    if set(name) & set("/:@"):
        fix = f"Run `apptainer pull FILE.sif docker://NAME` on {client.host}. {choices}"
        raise InputError(f"a Slurm job takes an image by its absolute path, and {name[:80]!r} is none", fix)
    if known:
        choices = f"It has {list_some(known, 8)}; an admin adds others to slurm_images. {choices}"
    raise InputError(f"the Slurm cluster has no image named {name[:80]!r}", choices)


def _cluster_mounts(request: Request, client: Client) -> list[Sequence[str]]:
    """What a job over SSH would have. A node mounts those that it has."""
    if not client.members:
        return []
    nodes, settings = [client.fleet.settings[name] for name in client.members], client.settings
    mounts = [
        (settings.node_path("workspace_dir"), settings.node_path("workspace_mount")),
        (_PIP_SETTINGS, _PIP_SETTINGS, "readonly"),
        *job_mounts(nodes, ()),
    ]
    return [mount for mount in mounts if all(mount[1] != requested[1] for requested in request.mounts)]


def _check_paths(request: Request, image: str, given_mounts: Sequence[Sequence[str]]) -> None:
    if not image:
        for source, target, *read_only in request.mounts:
            if source != target or read_only:
                cause = f"without a container, --mount cannot move {source} or make it read-only"
                raise InputError(cause, "Leave it out: the job sees the node's own directories.")
        return
    checkpoints = f"{request.checkpoints}/"
    holding = [mount for mount in (*request.mounts, *given_mounts) if checkpoints.startswith(f"{mount[1]}/")]
    if request.checkpoints and (not holding or max(holding, key=lambda mount: len(mount[1]))[2:]):
        cause = f"--checkpoints {request.checkpoints} is not in a writable mount of the job's container"
        raise InputError(cause, "Add a --mount for it.")
