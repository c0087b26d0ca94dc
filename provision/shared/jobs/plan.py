"""A placed job as exact commands. A dry run prints these, and a coordinator sends them."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass, replace
from typing import Any, Mapping, NamedTuple, Sequence

from provision.shared import paths
from provision.shared.docker_run import JOB_LABEL, ContainerDescription
from provision.shared.jobs import cache_layout, container, masking
from provision.shared.jobs.launchers import LAUNCHERS
from provision.shared.jobs.launchers.base import ENTRYPOINTS_MOUNT, Launch, Node, Placed
from provision.shared.jobs.placement import Allocation, free_ports
from provision.shared.jobs.record import Part
from provision.shared.jobs.spec import COMMAND, INTERACTIVE, MODULE, Host, Spec
from provision.shared.jobs.variables import RUN, job_variables

CODE = "/workspace"
SHELL = "/bin/sh"  # a `rank_command` that starts with this is for bash if there is one. Any other is for Python
# The `script` of a job that is a shell: on a terminal that outlives its users, or on the pipes of its submitter.
TERMINAL_SHELL, PIPED_SHELL = "shell", "piped-shell"
USES_ARGUMENTS = re.compile(r"\$\{?[@*]")


@dataclass(frozen=True)
class NodePlan:
    part: Part
    slots: int  # all that the node has
    command: Sequence[str]
    listens: int | None
    rank_command: Sequence[str]
    rank_env: Mapping[str, str]
    each_rank: Sequence[Mapping[str, str]]
    interface: str
    rdma_ports: Sequence[str]


class Directories(NamedTuple):
    """The directories on the node that a job's container mounts."""

    entrypoints: str
    key: str
    code: str
    logs: str
    run: str


def container_name(job: str) -> str:
    return f"gpufab-job-{job}"


def setup_script(spec: Spec, with_secrets: bool = False) -> str:
    """What each container runs before its launcher. Ranks inherit the variables that it leaves.

    Secrets are masked unless `with_secrets` is set.
    """
    exports = []
    for name, value in spec.env.items():
        is_shown = with_secrets or not masking.looks_secret(name, value)
        exports.append(f"export {name}={shlex.quote(value) if is_shown else masking.MASK}")
    activation = cache_layout.activation_lines() if spec.requirements else []
    lines = [*cache_layout.cache_exports(spec.env), *exports, *activation, spec.setup]
    return "\n".join(filter(None, lines))


def make_plan(spec: Spec, attempt: int, shares: Sequence[Allocation]) -> list[NodePlan]:
    launcher = LAUNCHERS[spec.launcher]
    nodes = [_launcher_node(share) for share in shares]
    ports = free_ports(spec.first_port, launcher.ports(nodes), shares)
    launches = launcher.launches(Placed(f"{spec.id}-{attempt}", nodes, ports))
    if spec.entry == INTERACTIVE:
        mode = "--pipes" if spec.script == PIPED_SHELL else "--terminal"
        server = ["python", "-ESB", f"{ENTRYPOINTS_MOUNT}/shell_start.py", mode]
        launches = [replace(launch, command=server) for launch in launches]
    plans = []
    for share, node, launch in zip(shares, nodes, launches):
        rank_env = {**_variables(spec, attempt, share), **node.interface_env, **launch.rank_env}
        plan = NodePlan(
            part=Part(node.name, node.first_rank, node.ranks, share.gpus, ports),
            slots=share.node.slots,
            command=_docker_run(spec, attempt, share, launch),
            listens=launch.listens,
            rank_command=rank_command(spec.entry, spec.script, spec.arguments),
            rank_env={name: value for name, value in rank_env.items() if name not in spec.env},
            each_rank=launch.each_rank,
            interface=node.interface,
            rdma_ports=share.node.rdma_ports,
        )
        plans.append(plan)
    return plans


def _launcher_node(share: Allocation) -> Node:
    return Node(
        name=share.node.name,
        address=share.node.address,
        first_rank=share.first_rank,
        ranks=share.ranks,
        gpus=share.gpus,
        threads=share.node.threads,
        interface=share.node.interface,
    )


def rank_command(entry: str, script: str, arguments: Sequence[str]) -> list[str]:
    """What the rank wrapper runs: a shell's command line, or else arguments for Python."""
    if entry == COMMAND:
        # As the shell's parameters, the arguments are never parsed.
        appends = arguments and not USES_ARGUMENTS.search(script)
        return [SHELL, "-c", "--", f'{script} "$@"' if appends else script, "bash", *arguments]
    if entry == INTERACTIVE:
        return [SHELL, "-c", 'exec "$@"', "sh", *arguments] if arguments else [SHELL]
    if entry == MODULE:
        return ["-m", script, *arguments]
    return [f"./{script}" if script.startswith("-") else script, *arguments]


def _docker_run(spec: Spec, attempt: int, share: Allocation, launch: Launch) -> list[str]:
    node, home, runtime = share.node, paths.job(spec.id), paths.running_job(spec.id)
    groups = list(node.account["groups"])
    if spec.cap_bits:
        groups.append(spec.cap_group)
    return job_container(
        container_name(spec.id),
        spec.image,
        Directories(
            entrypoints=f"{home}/kit",
            key=f"{runtime}/key",
            code=spec.workdir_on(node.name),
            logs=f"{home}/logs/{attempt}",
            run=f"{runtime}/run",
        ),
        launch,
        host=node.host,
        facts=node.facts,
        user=user_line(spec.owner, {**node.account, "groups": groups}),
        gpus=share.gpus,
        mounts=[*cache_layout.cache_mounts(node.host), *cache_layout.environment_mounts(spec, node.host), *spec.mounts],
        options=[f"--label={JOB_LABEL}={spec.id}"],
    ).argv(node.gpu_access)


def job_container(
    name: str,
    image: str,
    directories: Directories,
    launch: Launch,
    *,
    host: Host,
    facts: Mapping[str, Any],
    user: str,
    gpus: Sequence[str],
    mounts: Sequence[Sequence[str]] = (),
    options: Sequence[str] = (),
) -> ContainerDescription:
    env = {
        "GPUFAB_USER": user,
        # Not --add-host, with which Docker leaves out all of the node's own /etc/hosts.
        "GPUFAB_HOSTS": ",".join(f"{address} {name}" for name, address in launch.hosts.items()),
        "GPUFAB_BESIDE": shlex.join(launch.beside),
        "PYTHONUNBUFFERED": "1",
        **launch.env,
    }
    return container.describe(
        name,
        "job",
        image,
        facts=facts,
        shm_size=host.shm_size,
        gpus=gpus,
        project=(host.workspace_dir, host.workspace_mount),
        entrypoints=directories.entrypoints,
        key=directories.key,
        command=[f"{ENTRYPOINTS_MOUNT}/job.sh", *launch.command],
        workdir=CODE,
        env=env,
        mounts=[(directories.code, CODE), (directories.logs, "/gpufab/logs"), (directories.run, RUN), *mounts],
        # With --rm, Docker itself clears the container away after a power cut.
        options=["--rm", *options],
    )


def user_line(name: str, account: Mapping[str, Any]) -> str:
    """One name on all nodes, for SSH between the containers, with each node's own ids."""
    return f"{name}:{account['uid']}:{account['gid']}:{','.join(map(str, account['groups']))}"


def _variables(spec: Spec, attempt: int, share: Allocation) -> dict[str, str]:
    return job_variables(
        job=spec.id,
        output=f"{share.node.host.workspace_mount}/outputs/{spec.output}",
        checkpoints=spec.checkpoints,
        gpus=len(share.gpus),
        threads=share.node.threads,
        attempt=attempt,
        node=share.node.name,
    )
