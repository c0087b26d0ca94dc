"""Stands in for Python under a torchrun that the job's own command starts, through torchrun's PYTHON_EXEC.

It gives each rank its own log and exit code, as rank.py does. But this torchrun is the user's: it sees the rank's
real end, and it and the command decide what follows. So the report is only `provisional`.
"""

from __future__ import annotations

import fcntl
import os
import shutil
import sys
import time
from pathlib import Path

import job_files
import rdma_check
from job_files import Job
from reporters import reporter_for
from streams import Copier, Log
from supervision import Supervised, await_saving_ranks

FIRST_NODE_SECONDS = 1
CUT_OFF = (
    "this torchrun spans one node, so each node of the job would train a model of its own. Remove --standalone and "
    "--nnodes=1. If that is what you want, run `env -u PYTHON_EXEC torchrun ...`."
)


def launchers_python() -> str:
    """torchrun's Python, looked up on the PATH: /proc's link to the executable would lead out of a virtualenv."""
    first_word = os.fsdecode(Path(f"/proc/{os.getppid()}/cmdline").read_bytes().partition(b"\0")[0])
    return (shutil.which(first_word) if "python" in os.path.basename(first_word) else None) or default_python()


def default_python() -> str:
    return shutil.which("python") or sys.executable


def is_redirected(descriptor: int) -> bool:
    return os.readlink(f"/proc/self/fd/{descriptor}") != os.environ.get("GPUFAB_NODE_OUTPUT")


def node_output() -> int:
    """A descriptor that leads to the node's log, if the command has left this rank one."""
    streams = [stream for stream in (1, 2) if not is_redirected(stream)]
    return streams[0] if streams else os.open(os.devnull, os.O_WRONLY)


def copiers(job: Job, log: Log) -> list[Copier]:
    """For stdout and stderr, or one for both. What the command has sent to a file or a pipe still goes there."""
    streams = (1,) if os.path.sameopenfile(1, 2) else (1, 2)
    return [Copier(Log(stream), ()) if is_redirected(stream) else Copier(log, job.hidden) for stream in streams]


def run(job: Job, rank: int, world: int) -> int:
    reporter = reporter_for(job)
    log = reporter.rank_log(rank, node_output())
    if is_cut_off():
        log.say(CUT_OFF)
        reporter.report(str(rank), rank=rank, code=2, victim=False, disk_full=False, warning="", provisional=True)
        return 2
    if rank == 0:
        warn_of_size(job, world, log)
        warn_of_tcp(job, log)
    env = {name: value for name, value in os.environb.items() if name != b"PYTHON_EXEC"}
    argv = [os.fsencode(word) for word in (launchers_python(), *sys.argv[1:])]
    job.save_context(rank, env)
    script = Supervised(argv, job.with_hooks(env), log=log, copiers=copiers(job, log))
    report = script.finish(str(rank), job.grace)
    reporter.report(str(rank), rank=rank, **report, provisional=True)
    if report["code"]:
        script.delay_failure()
    return int(report["code"])


def is_cut_off() -> bool:
    """Scripts often set NNODES themselves, but not PET_NNODES."""
    return os.environ.get("GROUP_WORLD_SIZE") == "1" and os.environ.get("PET_NNODES", "1") != "1"


def forget_earlier_ranks() -> None:
    """Only the latest start of the latest torchrun counts, and it may have other ranks than the one before."""
    this_start = f"{os.getppid()} {os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    with open(job_files.RUN / "torchrun-start", "a+") as latest:
        fcntl.flock(latest, fcntl.LOCK_EX)
        latest.seek(0)
        if latest.read() != this_start:
            for report in job_files.RUN.glob("[0-9]*.exit"):
                report.unlink(missing_ok=True)
            latest.truncate(0)
            latest.write(this_start)


def warn_of_size(job: Job, world: int, log: Log) -> None:
    if world != job.ranks:
        advice = "Flags such as --nnodes and --nproc_per_node win over the job's sizes."
        log.say(f"this torchrun has a world of {world}, but the job has {job.ranks} ranks. {advice}")


def warn_of_tcp(job: Job, log: Log) -> None:
    """The check at the job's start could not see the variables that the command itself has set."""
    if job.rdma_ports and not (job_files.RUN / job_files.TCP_WARNED).exists():
        reason = rdma_check.disabled_by(job.rdma_ports, os.environ)
        if reason:
            log.say(rdma_check.warning(job.rdma_ports, reason))


def main() -> int:
    if "TORCHELASTIC_RUN_ID" not in os.environ:  # some shell scripts have a PYTHON_EXEC of their own
        os.execv(default_python(), [default_python(), *sys.argv[1:]])
    job, rank, world = Job(), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    forget_earlier_ranks()
    with job_files.marker(f"{rank}.running"):
        code = run(job, rank, world)
    if code:
        await_saving_ranks()
    if not code and rank == 0 and os.environ["LOCAL_WORLD_SIZE"] != str(world):
        # Rank 0's torchrun holds the store for the exit barrier. If it leaves first, the others print a traceback.
        time.sleep(FIRST_NODE_SECONDS)
    return code
