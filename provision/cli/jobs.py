"""`jobs`, `logs` and `stop`."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from provision.cli import backend, output
from provision.cli.common import Invocation, connects, connects_with, json_option
from provision.cli.train import assume_off_option, conclude, force_option
from provision.jobs.backend import OutputUsage, PruneOptions
from provision.shared.errors import GpufabError, InputError
from provision.shared.text import counted, format_size

if TYPE_CHECKING:
    from provision.jobs.download import Fetched
    from provision.jobs.ssh.client import JobClient

_RECENT_JOBS = 10
_STATES = ("waiting", "running", "succeeded", "failed", "stopped", "lost")
_all_option = click.option(
    "--all", "include_all", is_flag=True, help=f"List all ended jobs, not only the last {_RECENT_JOBS}."
)


@contextlib.contextmanager
def _connect(invocation: Invocation) -> Iterator["JobClient"]:
    from provision.cli.job_view import viewer
    from provision.jobs.ssh.client import connect

    with connect(invocation.inventory(), invocation.access, viewer(invocation)) as client:
        yield client


@click.group(invoke_without_command=True)
@_all_option
@click.option("--user", "owners", metavar="NAME", multiple=True, help="Only this user's jobs. Repeatable.")
@click.option("--state", "states", type=click.Choice(_STATES), multiple=True, help="Only this state. Repeatable.")
@click.option("--name", "patterns", metavar="PATTERN", multiple=True, help="Only names like 'sweep-*'. Repeatable.")
@backend.backend_options
@json_option
@connects_with(user_option=["-u"])
def jobs(
    invocation: Invocation, include_all: bool, owners: Sequence[str], states: Sequence[str], patterns: Sequence[str]
) -> None:
    """List the cluster's jobs, fetch a job's outputs, or prune old jobs."""
    from provision.cli.job_table import job_table
    from provision.jobs.summary import JobFilter
    from provision.shared.jobs.selection import Selection

    if subcommand := click.get_current_context().invoked_subcommand:
        if owners or states or patterns:
            cause = f"--user, --state and --name filter the list of jobs, and do not apply to {subcommand}"
            raise InputError(cause, "Leave them out. To log in as another user, give -u.")
        return
    wanted = JobFilter(owners, states, patterns)
    last = None if include_all or invocation.as_json else _RECENT_JOBS + 1  # one more shows that there are older ones
    selection = Selection(owners=owners, states=states, patterns=patterns, last=last)
    with backend.job_service(invocation) as service:
        listed = [job.row() for job in service.list_jobs(selection) if wanted.accepts(job)]
    if invocation.as_json:
        output.say_json(event="jobs", jobs=listed)
        return
    ended = [job["id"] for job in listed if job["ended"]]
    hidden = set() if include_all else set(ended[:-_RECENT_JOBS])
    with contextlib.suppress(BrokenPipeError):
        output.say("\n".join(job_table([job for job in listed if job["id"] not in hidden], output.terminal_width())))
        if hidden:
            output.say("Older jobs are not shown. See --all.")


@jobs.command()
@click.argument("job")
@click.argument("directory", required=False)
@click.option("--all", "include_all", is_flag=True, help="Also fetch the files that were moved aside.")
@backend.backend_options
@json_option
@connects
def fetch(invocation: Invocation, job: str, directory: str | None, include_all: bool) -> int:
    """Copy the outputs of JOB to DIRECTORY (default: outputs/NAME).

    JOB may also be an output's name. Only new and changed files are copied.
    """
    job_id, name, target, fetched = _fetch(invocation, job, directory, include_all)
    if invocation.as_json:
        details = {"missed": fetched.missed, "problems": fetched.problems, "set_aside": fetched.set_aside}
        output.say_json(event="fetched", job=job_id, output=name, files=list(map(str, fetched.files)), **details)
    else:
        output.say(f"Fetched {counted(len(fetched.files), 'file')} to {target}.")
        if fetched.set_aside:
            output.say(f"Left on the nodes: {counted(fetched.set_aside, 'file')} moved aside. --all fetches those too.")
    for problem in fetched.problems:
        output.warn(problem)
    if fetched.missed:
        output.warn(f"files that exist only on {output.names(fetched.missed)} were not fetched")
    return int(bool(fetched.missed or fetched.problems))


def _fetch(
    invocation: Invocation, text: str, directory: str | None, everything: bool
) -> tuple[str | None, str, Path, "Fetched"]:
    """The job's id, the output's name, where it went, and what came."""
    from provision.cli import slurm
    from provision.jobs.ssh.fetch import fetch
    from provision.jobs.ssh.retention import find_output

    job = backend.job_outside_ssh(invocation, text)
    is_for_slurm = job.backend == "slurm" if job else backend.is_on_slurm(invocation)
    if is_for_slurm and (result := slurm.fetch(invocation, text, job, directory, everything)):
        return job.id if job else None, *result
    fix = f"Copy its outputs from their volume, which its pods mounted at {job and job.outputs_path}."
    backend.require_ssh(invocation, text, job, fix)
    with _connect(invocation) as client:
        found, view = find_output(client, text)
        target = Path(directory or f"outputs/{found.name}")
        fetched = fetch(client, found, target, everything, client.fleet.first.words("train_log_patterns"))
    return view.record.spec.id if view else None, found.name, target, fetched


@jobs.command()
@click.argument("names", metavar="[JOB]...", nargs=-1)
@click.option(
    "--days", type=click.IntRange(0), default=30, show_default=True, help="Keep jobs that ended in this many days."
)
@click.option("--outputs", "with_outputs", is_flag=True, help="Delete their outputs too, after a preview.")
@click.option("--yes", is_flag=True, help="Do not ask before deleting outputs.")
@click.option("--check", is_flag=True, help="List what would be removed, and remove nothing.")
@click.option("--force", is_flag=True, help="For admins: also remove other users' jobs.")
@backend.backend_options
@json_option
@connects
def prune(
    invocation: Invocation, names: tuple[str, ...], days: int, with_outputs: bool, yes: bool, check: bool, force: bool
) -> int:
    """Remove the records, logs and code of your old jobs, or of each JOB. Outputs are kept unless you add --outputs."""
    options = PruneOptions(
        names=names,
        days=days,
        force=force,
        with_outputs=with_outputs,
        check=check,
        confirm=lambda usages: _preview(invocation, usages, must_ask=not (check or yes)),
    )
    with backend.job_service(invocation) as service:
        pruned = service.prune(options)
    if invocation.as_json:
        outputs = {
            usage.name: {"nodes": usage.nodes, "files": usage.files, "bytes": usage.bytes} for usage in pruned.outputs
        }
        output.say_json(event="pruned", jobs=pruned.jobs, outputs=outputs, check=check)
    else:
        what = counted(len(pruned.jobs), "job")
        if with_outputs:
            what += f" and {counted(len(pruned.outputs), 'output')}"
        output.say("\n".join([*pruned.jobs, f"{'Would remove' if check else 'Removed'} {what}."]))
    return 0 if pruned.is_complete else 1


def _preview(invocation: Invocation, usages: Sequence[OutputUsage], must_ask: bool) -> None:
    if usages and not invocation.as_json:
        rows = [(usage.name, str(usage.files), format_size(usage.bytes), output.names(usage.nodes)) for usage in usages]
        for line in output.table([("OUTPUT", "FILES", "SIZE", "NODES"), *rows]):
            output.say(line)
    if must_ask and any(usage.files for usage in usages):
        if invocation.as_json or not sys.stdin.isatty():
            raise InputError("deleting outputs needs confirmation", "List them with --check, and add --yes.")
        if not click.confirm("Permanently delete these outputs?", err=True):
            raise GpufabError("nothing was removed", "Leave --outputs out to remove only the jobs.")


@click.command()
@click.argument("job", required=False)
@click.option("-f", "--follow", is_flag=True, help="Follow the logs until the job ends, and exit with its code.")
@click.option("--rank", "ranks", metavar="N", type=click.IntRange(0), multiple=True, help="Only this rank.")
@click.option("--tail", metavar="N", type=click.IntRange(0), help="Begin with each rank's last N lines.")
@backend.backend_options
@json_option
@connects
def logs(invocation: Invocation, job: str | None, follow: bool, ranks: tuple[int, ...], tail: int | None) -> int:
    """Print the logs of JOB, or of your latest job."""
    from provision.cli.job_view import viewer

    show = viewer(invocation)
    with backend.job_service(invocation, show) as service, contextlib.suppress(BrokenPipeError):
        if end := service.logs(job, ranks, until_end=follow, tail=tail):
            return conclude(end, show, detach_requested=True)
    return 0


@click.command()
@click.argument("jobs", metavar="JOB...", nargs=-1, required=True)
@click.option(
    "--grace", metavar="SECONDS", type=click.IntRange(0), help="Time for the ranks to save. Default: train_stop_grace."
)
@force_option
@assume_off_option
@backend.backend_options
@json_option
@connects
def stop(invocation: Invocation, jobs: tuple[str, ...], grace: int | None, force: bool, assume_off: bool) -> None:
    """Stop each JOB. Its ranks get SIGTERM, and a grace period to write a checkpoint.

    JOB may be a pattern, such as 'sweep-*', for your unfinished jobs with such names. With --force, for everyone's.
    """
    from provision.cli.job_view import viewer, warn_of_unconfirmed

    with backend.job_service(invocation) as service:
        for before, end in service.stop(jobs, grace, force, assume_off):
            with contextlib.suppress(BrokenPipeError):  # the other jobs must stop all the same
                if invocation.as_json:
                    viewer(invocation)(end)
                else:
                    output.say(f"Job {end.job} {'had already' if before.has_ended else 'has'} {end.state}.")
                    warn_of_unconfirmed(end)
