"""`shell`: a new job with a terminal, a running job's container, or a node's workspace."""

import contextlib
import dataclasses
import io
import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from provision.cli import backend
from provision.cli.common import Invocation, connects, count_after_dashes, json_option
from provision.cli.train import conclude, force_option, option_for
from provision.jobs.backend import SubmitOptions
from provision.jobs.request import FLAGS, read_request
from provision.shared.errors import GpufabError, InputError

if TYPE_CHECKING:
    from provision.events import Emit, Event
    from provision.jobs.summary import JobSummary

_NEW_JOB_FLAGS = (
    "cpu",
    "name",
    "time",
    "image",
    "requirements",
    "include",
    "env",
    "secrets",
    "mounts",
    "setup",
    "output",
    "limit",
    "sbatch",
)
_BEST_SHELL = ["sh", "-c", "command -v bash >/dev/null && exec bash || exec sh"]
_ENTER = """\
[ "$(docker inspect -f '{{.State.Running}}' "$1" 2>/dev/null)" = true ] || { echo "$2" >&2; exit 1; }
shift 2; [ ! -s /etc/gpufab/sources.env ] || set -- --env-file=/etc/gpufab/sources.env "$@"
exec docker exec "$@"
""".replace("\n", ";").rstrip(";")


class _ShellCommand(click.Command):
    """Tells JOB from COMMAND, which click cannot: the first word after `--` is never a job."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        after_dashes = count_after_dashes(args)
        rest = super().parse_args(ctx, args)
        words = ctx.params.pop("words", ())
        has_target = len(words) > after_dashes
        ctx.params.update(target=words[0] if has_target else None, command=words[1:] if has_target else words)
        return rest


def _job_options(verb: Callable[..., Any]) -> Callable[..., Any]:
    for key in reversed((*_NEW_JOB_FLAGS, "forward")):
        verb = option_for(FLAGS[key])(verb)
    return verb


@click.command(cls=_ShellCommand)
@click.argument("words", metavar="[JOB | NODE] [-- COMMAND]", nargs=-1)
@click.option("--gpus", metavar="N", type=click.IntRange(1), help="Start a shell with this many GPUs of one node.")
@_job_options
@click.option("--detach", is_flag=True, help="Start the shell, and return once it has its node or is queued.")
@click.option("--rank", metavar="N", type=click.IntRange(0), help="The rank of JOB to enter or debug. Default: 0.")
@force_option
@backend.backend_options
@json_option
@connects
def shell(
    invocation: Invocation, target: str | None, command: tuple[str, ...], rank: int | None, force: bool, **flags: Any
) -> int:
    """Get a terminal on GPUs from the queue, or in a running JOB, or in NODE's workspace.

    With --gpus or --cpu, the shell is a job, on a snapshot of this directory. It survives a dropped connection, and
    ends when you exit it. COMMAND runs in place of the shell.
    """
    if invocation.as_json and not flags["detach"]:
        raise click.UsageError("--json needs --detach, since a shell's output is its own.")
    if target is None:
        _refuse({"rank": rank, "force": force}, "needs a JOB to enter")
        return _start(invocation, command, **flags)
    forward = flags.pop("forward")
    _refuse(flags, f"is for a new shell, so it cannot be used with {target!r}. A command goes after --")
    if not invocation.cluster and any(host.name == target for host in invocation.inventory().hosts):
        _refuse({"rank": rank, "force": force, "forward": forward}, f"is for a job, and {target} is a node")
        return _enter_workspace(invocation, target, command)
    ports = read_request({"forward": forward}, None).forward
    return _enter_job(invocation, target, command, rank or 0, force, ports)


def _refuse(flags: dict[str, Any], reason: str) -> None:
    for key, value in flags.items():
        if value is not None and value is not False and value != ():
            raise click.UsageError(f"{FLAGS[key].option if key in FLAGS else f'--{key}'} {reason}.")


@contextlib.contextmanager
def messages_on_stderr() -> Iterator[None]:
    """Stdout belongs to the program in the container. A terminal may be in raw mode, where lines need a return."""
    newline = "\r\n" if os.isatty(2) else "\n"
    stream = io.TextIOWrapper(io.FileIO(2, "w", closefd=False), errors="replace", newline=newline, write_through=True)
    with contextlib.redirect_stdout(stream), contextlib.redirect_stderr(stream):
        yield


def shell_viewer(invocation: Invocation, is_new: bool = False) -> "Emit":
    from provision.cli.job_view import viewer
    from provision.events import Notice
    from provision.jobs.events import Detached, Plan
    from provision.shared.text import counted

    show = viewer(invocation)

    def show_for_shell(event: "Event") -> None:
        if isinstance(event, Plan) and is_new:
            part = event.nodes[0]
            gpus = counted(part.ranks, "GPU") if event.on_gpus else "no GPU"
            event = Notice(f"Job {event.job}: a shell with {gpus} on {part.node}")
        elif isinstance(event, Detached):
            enter, stop = invocation.command("shell", event.job), invocation.command("stop", event.job)
            event = Notice(f"Job {event.job} keeps running in the background.\n  {enter}\n  {stop}")
        show(event)

    return show if invocation.as_json else show_for_shell


def show_end(last: "Event", show: "Emit") -> int:
    """Returns the exit code. Detaching from a shell is a success, since it is there to come back to."""
    return conclude(last, show if last.event != "exited" else lambda _: None, detach_requested=True)


def _start(invocation: Invocation, command: Sequence[str], gpus: int | None, detach: bool, **flags: Any) -> int:
    from provision.shared.jobs.plan import PIPED_SHELL, TERMINAL_SHELL
    from provision.ssh import terminal

    if bool(gpus) == flags["cpu"]:
        raise click.UsageError(
            "Give --gpus N or --cpu, not both." if gpus else "Give --gpus N, --cpu, a JOB or a NODE."
        )
    if invocation.cluster.keys() - {"backend"} or invocation.cluster.get("backend") == "kubernetes":
        raise InputError("shells run only over SSH and on Slurm", "Leave out --backend and the flags for Kubernetes.")
    request = dataclasses.replace(
        read_request({**flags, "args": command}, None),
        is_shell=True,
        script=TERMINAL_SHELL if detach or terminal.is_interactive() else PIPED_SHELL,
        np=gpus or 1,
        nodes=1,
        wait=True,
        backend="slurm" if backend.is_on_slurm(invocation) else "ssh",
    )
    options = SubmitOptions(directory=Path.cwd(), detach=detach, preflight=True, skip_missing_outputs=False)
    with contextlib.nullcontext() if detach else messages_on_stderr():
        show = shell_viewer(invocation, is_new=True)
        with backend.job_service(invocation, show) as service:
            return show_end(service.submit(request, (), options), show)


def require_ssh_job(invocation: Invocation, text: str, job: "JobSummary | None") -> None:
    if not job or job.backend != "kubernetes":
        backend.require_ssh(invocation, text, job, "Enter it with `gpufab shell`. Its ports cannot be forwarded.")
        return
    from provision.shared.kubernetes_jobs import JOB_LABEL

    choice = [
        f"--{name}={invocation.cluster[name]}" for name in ("kubeconfig", "context") if name in invocation.cluster
    ]
    kubectl = shlex.join(["kubectl", *choice, "-n", job.details["namespace"]])
    raise InputError(
        f"job {job.id} is on Kubernetes, where kubectl enters containers",
        f"Run `{kubectl} get pods -l {JOB_LABEL}={job.id}`, and then `{kubectl} exec -it POD -- bash`. "
        f"For a port, use `{kubectl} port-forward POD PORT`.",
    )


def _enter_job(
    invocation: Invocation, text: str, command: Sequence[str], rank: int, force: bool, ports: Sequence[tuple[int, int]]
) -> int:
    from provision.jobs.ssh.client import connect
    from provision.jobs.ssh.shell import Target, enter, find_own
    from provision.jobs.summary import NoSuchJob
    from provision.ssh import terminal

    target = Target(rank=rank, command=command, on_terminal=terminal.is_interactive())
    with messages_on_stderr():
        job, show = backend.job_outside_ssh(invocation, text), shell_viewer(invocation)
        if job and job.backend == "slurm" and not ports:
            from provision.cli import slurm

            return show_end(slurm.enter(invocation, job, rank, command, show), show)
        require_ssh_job(invocation, text, job)
        with connect(invocation.inventory(), invocation.access, show) as client:
            try:
                view = find_own(client, text, force)
            except NoSuchJob:
                fix = f"See `{invocation.command('jobs')}` and `{invocation.command('inventory')}`."
                raise InputError(f"no job or node matching {text!r} was found", fix) from None
            return show_end(enter(client, view, target, ports), show)


def _enter_workspace(invocation: Invocation, node: str, command: Sequence[str]) -> int:
    from provision.config.training import WORKSPACE
    from provision.ssh import terminal
    from provision.ssh.errors import AdminRequired
    from provision.ssh.fleet import Fleet

    fleet = Fleet(invocation.inventory())
    not_running_message = f"error: {node}: {WORKSPACE} is not running. Run `{invocation.command('bootstrap')}`."
    flags = ["-it", "--env=TERM"] if terminal.is_interactive() else ["-i"]
    argv = ["sh", "-c", _ENTER, "sh", WORKSPACE, not_running_message, *flags, WORKSPACE, *(command or _BEST_SHELL)]
    with fleet, fleet.naming_node_in_errors(node):
        connector = fleet.connector(invocation.access, only=node)
        if node in connector.pins.removed:  # it must not be sent the sudo password
            raise GpufabError("the node was removed from the cluster", "Delete it from the inventory.")
        connection = connector.open(node, fleet.logins[node])
        with connection.transport:
            try:
                return terminal.attach(connection, argv)
            except AdminRequired:
                own = invocation.command("shell", "--gpus", "1", "--limit", node)
                raise AdminRequired(
                    f"only an admin can enter {node}'s workspace, which runs as root and sees every GPU",
                    f"For a shell of your own there, run `{own}`, or use --cpu in place of --gpus.",
                ) from None
