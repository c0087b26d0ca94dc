"""What a launcher starts for each rank, on either backend: runs the script, with its own log and exit code.

Launchers interleave their ranks' output and exit with 1 whatever happened.
"""

from __future__ import annotations

import os
import sys
from pathlib import Path

import job_files
from job_files import Job
from reporters import reporter_for
from streams import Copier
from supervision import Supervised, await_saving_ranks

RANK_VARIABLES = ("HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "RANK")


def inherited_environment() -> dict[bytes, bytes]:
    """horovodrun is kept from passing variables on, so its ranks read those that their container's set-up left."""
    saved = job_files.RUN / "environment"
    own = job_files.variables(saved.read_bytes().split(b"\0")) if saved.exists() else {}
    return {**os.environb, **own}


def add_local_rank(job: Job) -> None:
    """DeepSpeed gives every script --local_rank. Some rely on that, and the others would refuse it."""
    script = Path(job.command[0])
    if sys.argv[1:] and script.is_file() and b"--local_rank" in script.read_bytes():
        job.command[1:1] = sys.argv[1:]


def run(job: Job, rank: int) -> int:
    reporter = reporter_for(job)
    log = reporter.rank_log(rank)
    env = {**job.environment(inherited_environment()), **reporter.start_rank()}
    copiers = [Copier(log, job.hidden)] if job.hidden or log.label else []
    job.save_context(rank, env)
    script = Supervised(job.argv(env), job.with_hooks(env), log=log, copiers=copiers)
    report = script.finish(str(rank), job.grace)
    reporter.report(str(rank), rank=rank, **report)
    if report["code"] and job.in_pod:
        script.delay_failure()
    elif report["code"]:
        script.program.all_exited.wait()
    return int(report["code"])


def await_coordinator(job: Job, code: int) -> None:
    """Over SSH, a rank stays until its container is ended wherever its launcher would do harm on seeing it exit."""
    if code:
        # The launcher would kill the others at once: one that is saving a checkpoint, or the one at fault before it
        # has its exit code.
        job_files.idle()
    if job.held_ranks:
        codes = [report["code"] for report in job_files.reports()]
        if len(codes) == job.held_ranks and not any(codes):
            job_files.write("launcher", "0")
        job_files.idle()


def main() -> int:
    rank = next(int(os.environ[name]) for name in RANK_VARIABLES if name in os.environ)
    job = Job()
    add_local_rank(job)
    with job_files.marker(f"{rank}.running"):
        code = run(job, rank)
    if not job.in_pod:
        await_coordinator(job, code)
    elif code:
        await_saving_ranks()
    return code


if __name__ == "__main__":
    sys.exit(main())
