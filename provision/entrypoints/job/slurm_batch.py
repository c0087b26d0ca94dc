"""What a Slurm job's batch script runs, on its first node: one attempt, and then the job's end or its requeue.

It starts slurm_task.py on every node with srun. Slurm gives a cancelled job only KillWait to save, and may signal every
process of it. So gpufab's own stops go through files, with the job's own grace period.

Usage: slurm_batch.py JOB_DIRECTORY
"""

from __future__ import annotations

import contextlib
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Dict, NamedTuple

import slurm_files
import workdir
from processes import stop_event
from slurm_files import SlurmJob
from streams import masked, raw

End = Dict[str, Any]

INTERRUPTED = "interrupted"  # the state of an attempt that Slurm has taken back, which uses no restart
TIMED_OUT, STOPPED = 124, 130
_FAILURE_GRACE_SECONDS = 5
_KILL_SECONDS = 20  # for the nodes to obey `kill`, before srun is ended
_HOOK_SECONDS = 60
_RETRY_SECONDS = 30
_NOT_SHARED = 78
_OWN_OUTPUT = "/proc/self/fd/2"
# srun's own error for a missing program would not say why it is missing.
_TASK = f'[ -f "$3" ] || {{ echo "gpufab: $SLURMD_NODENAME cannot see $3"; exit {_NOT_SHARED}; }}; exec "$@"'


def slurm(*argv: str) -> str | None:
    """A command's output, or None if it failed. It outlives the SIGTERM that its own requeue causes."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    result = subprocess.run(
        argv,
        env={**env, "SLURM_TIME_FORMAT": "%s"},
        stdout=subprocess.PIPE,
        errors="replace",
        preexec_fn=lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN),
    )
    return None if result.returncode else result.stdout


class QueueEntry(NamedTuple):
    is_requeued: bool
    is_preempted: bool
    end_time: float


def ask_slurm() -> QueueEntry | None:
    fields = "--Format=RestartCnt:|,PreemptTime:|,EndTime:|"
    row = slurm("squeue", "--noheader", "--states=all", f"--jobs={os.environ['SLURM_JOB_ID']}", fields)
    if not row:
        return None
    restarts, preempted, end_time = (word.strip() for word in row.split("|")[:3])
    return QueueEntry(
        is_requeued=int(restarts) > int(os.environ.get("SLURM_RESTART_COUNT", "0")),
        is_preempted=preempted.isdigit(),
        end_time=int(end_time) if end_time.isdigit() else math.inf,
    )


def allocated_nodes() -> list[dict[str, str]]:
    """In the order of srun's tasks."""
    names = (slurm("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]) or "").split()
    listing = slurm("scontrol", "--oneliner", "show", "node", os.environ["SLURM_JOB_NODELIST"]) or ""
    addresses = dict(re.findall(r"(?m)^NodeName=(\S+) .*? NodeAddr=(\S+)", listing))
    return [{"name": name, "address": addresses.get(name, name)} for name in names]


def end(state: str, code: int, message: str, **details: Any) -> End:
    return {"state": state, "code": code, "message": message, **details}


def failure(report: dict[str, Any]) -> End:
    """From a node's exit-I.json."""
    message = f"{report['subject']} on {report['node']} exited with code {report['code']}"
    with contextlib.suppress(ValueError):
        message += f" ({signal.Signals(report['code'] - 128).name})"
    if report["disk_full"]:
        message += f", on a full {'disk' if report['disk_full'] is True else report['disk_full']}"
    details = {name: report[name] for name in ("node", "rank", "hopeless")}
    return end("failed", report["code"], message, has_exited=True, **details)


def unpack(job: SlurmJob) -> None:
    for directory in (job.output, job.workdir.parent, job.workdir):
        directory.mkdir(0o750, parents=True, exist_ok=True)
    with (job.directory / "code.tar.gz").open("rb") as code:
        workdir.unpack(code, job.workdir, job.directory.name)


class Attempt:
    def __init__(self, job: SlurmJob, number: int, seconds_left: float) -> None:
        self.directory = job.directory / "attempts" / str(number)
        self.terminated = stop_event()
        self._job, self._spec = job, job.spec
        self._nodes = allocated_nodes()
        self._started = time.time()
        self._log_offset = os.path.getsize(_OWN_OUTPUT)
        self._own_deadline = self._started + seconds_left
        self._slurm_deadline = 0.0
        self._end: End | None = None  # a cause other than the nodes' own reports
        self._is_halting = False
        self._kill_at = math.inf
        self._progress: object = None
        self._progress_at = math.inf

    def run(self) -> End:
        self.directory.mkdir(parents=True)
        slurm_files.write(self.directory / "start.json", {"started": self._started, "nodes": self._nodes})
        try:
            unpack(self._job)
        except OSError as error:
            return end("failed", 1, f"the code could not be unpacked: {error}", hopeless=True)
        srun = subprocess.Popen(self._srun(), stdin=subprocess.DEVNULL)
        while srun.poll() is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                srun.wait(2 * slurm_files.POLL_SECONDS)
            self._check()
            if time.time() >= self._kill_at:
                (self.directory / "kill").touch()
            if time.time() >= self._kill_at + _KILL_SECONDS:
                srun.terminate()
        return self._end or self._verdict(srun.returncode)

    def _srun(self) -> list[str]:
        """A task that has left its report exits with 0, so srun ends the others only if one could not."""
        count = len(self._nodes)
        argv = ["srun", f"--nodes={count}", f"--ntasks={count}", "--ntasks-per-node=1", "--kill-on-bad-exit=1"]
        argv += ["--wait=0", "--mpi=none", "--cpu-bind=none", "--export=ALL", "--chdir=/", "--quiet"]
        if "SLURM_CPUS_PER_TASK" in os.environ:  # the srun of 22.05 and 23.02 does not inherit it
            argv.append(f"--cpus-per-task={os.environ['SLURM_CPUS_PER_TASK']}")
        task = [sys.executable, "-EsBu", str(self._job.kit / "slurm_task.py"), str(self.directory)]
        return [*argv, "/bin/sh", "-c", _TASK, "sh", *task]

    def _halt(self, cause: End | None, grace: float) -> None:
        if not self._is_halting:
            self._is_halting, self._end = True, cause
            (self.directory / "stop").touch()
        self._kill_at = min(self._kill_at, time.time() + grace)

    def _check(self) -> None:
        reports = slurm_files.read_each(self.directory, "exit")
        if len(reports) == len(self._nodes) and not any(report["code"] for report in reports.values()):
            return
        if order := slurm_files.read(self._job.directory / "stop.json"):
            self._halt(order["end"], order["grace"])
        if not self._is_halting and (self.terminated.is_set() or slurm_files.exists(self.directory / "signalled")):
            self._halt(self._why_signalled(), math.inf)
            # Now, since Slurm may kill this process before the ranks have saved.
            slurm_files.write(self.directory / "end.json", {**(self._end or {}), "ended": time.time()})
        if self._spec["has_driver"] and 0 in reports:
            self._halt(None if reports[0]["code"] else end("succeeded", 0, reports[0]["warning"]), 0)
        if self._is_halting:
            return
        if any(report["code"] for report in reports.values()):
            self._halt(None, _FAILURE_GRACE_SECONDS)
        elif self._is_out_of_time():
            self._halt(end("stopped", TIMED_OUT, "the job reached its time limit"), self._spec["grace"])
        elif self._has_stalled():
            message = f"the job made no progress for {self._spec['stall_seconds']} s"
            self._halt(end("failed", TIMED_OUT, message), _FAILURE_GRACE_SECONDS)

    def _why_signalled(self) -> End:
        entry = ask_slurm()
        log = self._slurm_log()  # not sinfo, since the node may be back already
        if down := re.search(r"srun: error: Node failure on (\S+)", log):
            return end("failed", 1, f"Slurm has marked {down[1]} as down", node=down[1])
        if "DUE TO NODE FAILURE" in log:
            return end("failed", 1, "Slurm has marked one of the job's nodes as down")
        if entry and entry.is_preempted:
            return end(INTERRUPTED, STOPPED, "Slurm preempted the job")
        if entry and not entry.is_requeued:
            return end("stopped", STOPPED, "the job was cancelled in Slurm")
        return end(INTERRUPTED, STOPPED, "Slurm requeued the job" if entry else "Slurm took the job's nodes back")

    def _is_out_of_time(self) -> bool:
        """The grace period must fit within Slurm's limit. That is read again before it counts: it can be raised."""
        now = time.time()
        if now >= self._slurm_deadline:
            entry = ask_slurm()
            if not entry or entry.is_preempted:  # a preempted job's limit is the end of its GraceTime
                self._slurm_deadline = now + _RETRY_SECONDS
            else:
                self._slurm_deadline = entry.end_time - min(self._spec["grace"], (entry.end_time - self._started) / 4)
        return now >= min(self._own_deadline, self._slurm_deadline)

    def _has_stalled(self) -> bool:
        """The clock starts when all nodes have their requirements. Opening a file makes NFS look at it afresh."""
        if not self._spec["stall_seconds"] or len(list(self.directory.glob("place-*.json"))) < len(self._nodes):
            return False
        progress = []
        for path in list(self.directory.glob("progress")) or sorted(self.directory.glob("*.log")):
            with path.open("rb") as file:
                status = os.fstat(file.fileno())
                progress.append((status.st_size, status.st_mtime_ns))
        if progress != self._progress:
            self._progress, self._progress_at = progress, time.time()
        return bool(time.time() - self._progress_at > self._spec["stall_seconds"])

    def _verdict(self, srun_code: int) -> End:
        reports = slurm_files.read_each(self.directory, "exit")
        failed = [report for report in reports.values() if report["code"]]
        failed.sort(key=lambda report: (report["victim"], report["at"]))
        silent = [index for index in range(len(self._nodes)) if index not in reports]
        if failed and not (silent and failed[0]["victim"]):
            return failure(failed[0])
        if not silent:
            return end("succeeded", 0, "\n".join(filter(None, (report["warning"] for report in reports.values()))))
        blind = re.findall(r"gpufab: (\S+) cannot see", self._slurm_log())
        if blind:
            message = f"{blind[-1]} cannot see {self._job.root}, and Slurm jobs need storage that all nodes share"
            return end("failed", 1, message, node=blind[-1], hopeless=True, is_unshared=True)
        name = self._nodes[silent[0]]["name"]
        return end("failed", max(srun_code, 1), f"the job's task on {name} ended without a report", node=name)

    def _slurm_log(self) -> str:
        """What Slurm has written to the batch script's own output during this attempt."""
        if not os.path.isfile(_OWN_OUTPUT):
            return ""
        return Path(_OWN_OUTPUT).read_bytes()[self._log_offset :].decode(errors="replace")


def run_hook(job: SlurmJob, outcome: End) -> str:
    """Run the --on-end command. Returns its error, or "" on success."""
    try:
        secrets = job.secret_values()
    except OSError as error:
        return f"its secrets could not be read: {error}"
    env = {**os.environ, **job.spec["env"], **secrets, "GPUFAB_JOB": job.directory.name}
    env.update(GPUFAB_STATE=outcome["state"], GPUFAB_EXIT_CODE=str(outcome["code"]))
    env.update(GPUFAB_MESSAGE=outcome["message"], GPUFAB_OUTPUT=str(job.output))
    with tempfile.TemporaryFile() as output:
        argv = ["timeout", "--signal=KILL", str(_HOOK_SECONDS), "/bin/sh", "-c", job.spec["on_end"]]
        code = subprocess.call(argv, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        text = b"".join(masked([os.pread(output.fileno(), 1 << 20, 0)], map(raw, secrets.values())))
    if not code:
        return ""
    return f"the command exited with code {code}: {text.decode(errors='replace').strip()[-500:]}".rstrip(": ")


def finish(job: SlurmJob, outcome: End) -> int:
    ended = time.time()
    hook_error = run_hook(job, outcome) if job.spec["on_end"] else ""
    shutil.rmtree(job.secrets, ignore_errors=True)
    slurm_files.write(job.directory / "end.json", {**outcome, "ended": ended, "hook_error": hook_error})
    return int(outcome["code"])


def conclude(job: SlurmJob, attempt: Attempt, outcome: End, has_restart: bool) -> int:
    """End the job, or leave it for its next attempt."""
    slurm_id = os.environ["SLURM_JOB_ID"]
    if outcome["state"] == INTERRUPTED:
        # Within a preemption's GraceTime. If this exited now, Slurm would count the job as ended, and not requeue it.
        attempt.terminated.wait()
    entry = ask_slurm()
    if outcome["state"] == INTERRUPTED:
        return 1 if not entry or entry.is_requeued else finish(job, {**outcome, "state": "stopped"})
    if outcome["state"] == "failed" and has_restart and not outcome.get("hopeless"):
        if not entry or entry.is_requeued or slurm("scontrol", "requeue", slurm_id) is not None:
            return 1
        outcome["message"] += "\nSlurm refused to requeue the job."
    code = finish(job, outcome)
    if entry and entry.is_requeued:
        slurm("scancel", slurm_id)
    return code


def main() -> int:
    job = SlurmJob(Path(sys.argv[1]))
    if not slurm_files.exists(job.directory / "slurm.json"):  # a rendered script was submitted by hand
        identity = {"id": os.environ["SLURM_JOB_ID"], "cluster": os.environ["SLURM_CLUSTER_NAME"]}
        slurm_files.write(job.directory / "slurm.json", identity)
    if outcome := slurm_files.read(job.directory / "end.json"):
        print("gpufab: this job has already ended, so it is not run again")
        return int(outcome["code"])
    if order := slurm_files.read(job.directory / "stop.json"):
        return finish(job, order["end"])
    earlier = list(job.directory.glob("attempts/*"))
    ends = {path: slurm_files.read(path / "end.json") for path in earlier}
    restarts_left = job.spec["max_restarts"] - sum(one.get("state") != INTERRUPTED for one in ends.values())
    if restarts_left < 0:
        return finish(job, end("failed", 1, "the job's first node failed, and no restart is left"))
    used = sum(one["ended"] - slurm_files.read(path / "start.json")["started"] for path, one in ends.items() if one)
    attempt = Attempt(job, len(earlier) + 1, (job.spec["time_seconds"] or math.inf) - used)
    outcome = attempt.run()
    slurm_files.write(attempt.directory / "end.json", {**outcome, "ended": time.time()})
    return conclude(job, attempt, outcome, has_restart=restarts_left > 0)


if __name__ == "__main__":
    sys.exit(main())
