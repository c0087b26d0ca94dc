"""Runs a job's command once on this node, and reports how it ended. With --driver, its end is the job's end."""

from __future__ import annotations

import os
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any, Sequence

import job_files
from job_files import NO_RANK, Job
from processes import Process, Program, below, descendants
from reporters import reporter_for
from streams import Copier, Log, raw
from supervision import Supervised

_TOLD_TO_STOP = (128 + signal.SIGINT, 128 + signal.SIGTERM)
_WRAPPER = """#!{python} -ES
import sys
sys.path[0] = {entrypoints!r}
import torchrun_rank
sys.exit(torchrun_rank.main())
"""


def install_wrapper() -> bytes:
    """A program that torchrun runs in place of Python. The entrypoints themselves cannot be executed."""
    path = Path(tempfile.mkdtemp(prefix=".gpufab-", dir=os.environ.get("GPUFAB_HOME", job_files.RUN)), "python")
    path.write_text(_WRAPPER.format(python=sys.executable, entrypoints=os.path.dirname(os.path.abspath(__file__))))
    path.chmod(0o700)
    return os.fsencode(path)


def ranks_and_launchers(wrapper: bytes, processes: Sequence[Process]) -> set[int]:
    """The pids that get no signal, since ranks see the stop file. On SIGTERM, torchrun would kill them in 30 s."""
    ranks = [process for process in processes if wrapper in process.argv[:3]]
    pids = {rank.pid for rank in ranks}
    return {*pids, *(rank.parent for rank in ranks), *(process.pid for process in below(pids, processes))}


def is_standalone_torchrun(process: Process) -> bool:
    is_torchrun = any(word.endswith((b"torchrun", b"torch.distributed.run")) for word in process.argv[:4])
    return is_torchrun and b"--standalone" in process.argv


def await_exit(program: Program, log: Log) -> None:
    is_watching = os.environ.get("NNODES", "1") != "1"
    while not program.exited.wait(2):
        if is_watching and any(map(is_standalone_torchrun, descendants())):
            log.say("torchrun has --standalone, so it cannot reach the job's other nodes. Remove that flag.")
            is_watching = False


def failed_rank() -> dict[str, Any] | None:
    """The first of this node's ranks that failed by itself, or else the first that lost a peer."""
    failed = [report for report in job_files.reports() if report["code"]]
    return min(failed, key=lambda report: report["victim"], default=None)


def with_ranks(report: dict[str, Any]) -> dict[str, Any]:
    """The command's report, with what the ranks of its torchrun have reported."""
    warnings = [report["warning"]]
    warnings += [f"rank {other['rank']}: {other['warning']}" for other in job_files.reports() if other["warning"]]
    rank = failed_rank()
    if rank and report["code"] == 0 and rank["victim"] and rank["code"] in _TOLD_TO_STOP:  # as by `timeout`
        warnings.append(f"rank {rank['rank']} exited with code {rank['code']}, but the command exited with 0")
    elif rank and report["code"] in (0, 1):  # a pipe hides torchrun's code, which is 1 for every failure
        report = {name: rank[name] for name in report}
    return {**report, "warning": "; ".join(filter(None, warnings))}


def run(job: Job, is_driver: bool) -> int:
    reporter, wrapper = reporter_for(job), install_wrapper()
    copier = Copier(reporter.node_log, job.hidden)
    env = job.with_hooks(job.environment(os.environb))
    if not is_driver:
        env.setdefault(b"PYTHON_EXEC", wrapper)
        env[b"GPUFAB_NODE_OUTPUT"] = raw(os.readlink(f"/proc/self/fd/{copier.inlet}"))
    command = Supervised(
        job.argv(env),
        env,
        log=reporter.node_log,
        copiers=[copier],
        exempt=lambda processes: ranks_and_launchers(wrapper, processes),
    )
    await_exit(command.program, reporter.node_log)
    report = with_ranks({"rank": NO_RANK, **command.finish("command", job.grace)})
    reporter.report("command", **report, ends_job=is_driver)
    if report["code"]:
        command.program.all_exited.wait()
    return command.program.code or int(report["code"])


def main() -> int:
    job = Job()
    with job_files.marker("command.running"):
        code = run(job, is_driver="--driver" in sys.argv)
        for stale in job_files.RUN.glob("[0-9]*.running"):  # of ranks that torchrun has killed
            stale.unlink(missing_ok=True)
    if code and not job.in_pod:
        job_files.idle()
    return code


if __name__ == "__main__":
    sys.exit(main())
