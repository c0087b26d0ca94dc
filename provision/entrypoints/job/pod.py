"""The first process of a job's pod: starts its launcher, and ends with the code of the first rank that failed.

It does for a pod what the coordinator does for a container over SSH.

Usage: pod.py FLAGS -- RANK_COMMAND
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, Mapping, NoReturn

import job_files
import pod_peers
import pod_workdir
from cuda_check import CudaError, start_cuda
from job_files import NO_RANK, RUN
from processes import STOP, exit_code
from supervision import VICTIM_SECONDS

if TYPE_CHECKING:
    from provision.shared.jobs.launchers import LAUNCHERS
    from provision.shared.jobs.launchers.base import CANNOT_RUN, FAILURE_GRACE_SECONDS, Launch, Launcher, Node, Placed
else:
    sys.path.insert(0, str(Path(__file__).absolute().with_name("launchers.zip")))
    from launchers import LAUNCHERS
    from launchers.base import CANNOT_RUN, FAILURE_GRACE_SECONDS, Launch, Launcher, Node, Placed

TERMINATION_MESSAGE = Path("/dev/termination-log")
FIRST_NODES = Path("/gpufab/nodes")
STOPPED = 128 + signal.SIGTERM
NOT_FOUND = 127
_POLL_SECONDS = 0.1


def parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    for name in ("kind", "launcher"):
        parser.add_argument(f"--{name}", required=True)
    for name in ("nodes", "per-node", "max-restarts", "join-timeout", "grace"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--keep", action="append", default=[], help="a variable of --env, which wins over a launcher's")
    end = words.index("--")  # argparse would also drop a -- within the command
    return parser.parse_args(words[:end], argparse.Namespace(command=words[end + 1 :]))


def placed(job: argparse.Namespace, launcher: Launcher, place: pod_peers.Place) -> Placed:
    addresses = pod_peers.addresses(place, job.join_timeout, launcher.kubernetes.dials_every_node)
    gpus = [str(index) for index in range(int(os.environ.get("GPUFAB_GPUS", "0")))]
    nodes = [
        Node(name=name, address=address, first_rank=index * job.per_node, ranks=job.per_node, gpus=gpus)
        for index, (name, address) in enumerate(zip(place.names, addresses))
    ]
    return Placed(
        name=os.environ["GPUFAB_JOB"],
        nodes=nodes,
        ports=range(place.port, place.port + launcher.ports(nodes)),
        kind=job.kind,
        max_restarts=job.max_restarts,
        join_timeout=job.join_timeout,
    )


def start(job: argparse.Namespace, launch: Launch, root: str) -> subprocess.Popen[bytes]:
    """`root` is the project's directory, or empty if none was shipped."""

    def unless_kept(env: Mapping[str, str]) -> dict[str, str]:
        return {name: value for name, value in env.items() if name not in job.keep}

    for_ranks = {
        "command": job.command,
        "env": unless_kept({**launch.rank_env, "GPUFAB_ATTEMPT": str(job_files.count_start("container"))}),
        "each_rank": [unless_kept(env) for env in launch.each_rank],
        "grace": job.grace,
        "ranks": job.nodes * job.per_node,
        "held_ranks": 0,
        "gpus": int(os.environ.get("GPUFAB_GPUS", "0")),
        "rdma_ports": None,
        "root": root,
    }
    job_files.write(job_files.POD_JOB.name, json.dumps(for_ranks))
    env = {
        name: value
        for name, value in os.environ.items()
        if name in job.keep or not is_operator_variable(name, job.kind)
    }
    env.update(unless_kept(launch.env))

    def spawn(program: str, *arguments: str) -> subprocess.Popen[bytes]:
        return subprocess.Popen([sys.executable if program == "python" else program, *arguments], env=env)

    if launch.beside:
        spawn(*launch.beside)
    return spawn(*launch.command)


def is_operator_variable(name: str, kind: str) -> bool:
    """torchrun would take an operator's PET_ variables for flags, and a PyTorchJob's RANK is the pod's number."""
    return name.startswith("PET_") or (kind == "pytorchjob" and name in ("RANK", "WORLD_SIZE"))


def failures() -> list[dict[str, Any]]:
    """The failure reports: the latest attempt's first, and among these the cause before its victims."""
    failed = [report for report in job_files.reports() if report["code"] and not report.get("provisional")]
    return sorted(failed, key=lambda report: (-report["attempt"], report["victim"], report["at"]))


def is_retryable(report: Mapping[str, Any]) -> bool:
    return not (report["disk_full"] or (report["rank"] == NO_RANK and report["code"] in CANNOT_RUN))


def is_anything_running() -> bool:
    return any(RUN.glob("*.running"))


class Supervisor:
    def __init__(self, launcher: subprocess.Popen[bytes], restarts: bool, driver: pod_peers.DriverWatch | None) -> None:
        self._launcher, self._restarts, self._driver = launcher, restarts, driver
        self._code: int | None = None  # the launcher's
        self.was_signalled = False
        signal.signal(signal.SIGTERM, self._stop)

    def run(self) -> int:
        while self._reap() is None and not self._has_failed():
            if self._driver and self._driver.has_succeeded:
                return 0
            if self._driver and self._driver.lost_at and STOP.exists():
                return STOPPED
            time.sleep(_POLL_SECONDS)
        if STOP.exists():  # ranks that have saved and left on being told to stop have not finished
            return self._code or STOPPED
        if self._code == 0:
            return 0
        STOP.touch()
        deadline = time.monotonic() + FAILURE_GRACE_SECONDS
        while is_anything_running() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return STOPPED if self._driver and self._driver.lost_at else self._code or 1

    def _stop(self, *_: object) -> None:
        self.was_signalled = True
        STOP.touch()  # not a signal to the launcher, which would give ranks only its own 30 s to save
        serves_driver = self._driver and self._driver.is_connected  # which may need this pod while it saves
        if not (is_anything_running() or serves_driver):
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._launcher.pid, signal.SIGTERM)

    def _reap(self) -> int | None:
        """The launcher's code, once it has one. As process 1, this also reaps orphans."""
        while self._code is None:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                break
            if pid == self._launcher.pid:
                self._code = exit_code(status)
        return self._code

    def _has_failed(self) -> bool:
        """A pod whose ranks only lost a peer waits, so that the pod at fault ends first, and Kubernetes keeps that."""
        if STOP.exists():  # Kubernetes enforces the grace period
            return False
        cutoff = time.time() - VICTIM_SECONDS
        if self._driver and self._driver.lost_at:
            return self._driver.lost_at < cutoff
        if self._restarts:
            return not all(map(is_retryable, failures()))
        return any(not report["victim"] or report["at"] < cutoff for report in failures())


def has_outputs() -> bool:
    return any(files for _, _, files in os.walk(os.environ["GPUFAB_OUTPUT"]))


def leave_message(report: Mapping[str, Any]) -> None:
    """Kubernetes keeps the termination message in the pod's status, where `train` and `explain` read it."""
    with contextlib.suppress(OSError):
        TERMINATION_MESSAGE.write_text(json.dumps({**report, "has_outputs": has_outputs()}))


def conclude(code: int) -> NoReturn:
    failed = failures() if code else []
    if not failed:
        for report in job_files.reports():
            if report["rank"] == NO_RANK and report["warning"]:
                print(f"gpufab: warning: {report['warning']}")
        leave_message({})
        sys.exit(code)
    first = min(failed, key=is_retryable)
    leave_message(first)
    sys.exit(first["code"])


def clear_earlier_start() -> None:
    """RUN outlasts a restart of the container. Kubernetes restarts it whatever the cause, so it is refused here."""
    if not all(map(is_retryable, failures())):
        print("gpufab: the program is not started again, since a restart would not fix its failure")
        conclude(1)
    for stale in (*RUN.glob("*.exit"), *RUN.glob("*.running"), *RUN.glob("*.finishing"), STOP):
        stale.unlink(missing_ok=True)


def check_image(launcher: Launcher) -> None:
    if launcher.needs and not shutil.which(launcher.needs):
        fix = "Install it with --requirements, or use an image that has it."
        print(f"gpufab: the image has no {launcher.needs}. {fix}")
        sys.exit(NOT_FOUND)
    # A pod that was given GPUs must not fall back to CPUs.
    count, visible = int(os.environ.get("GPUFAB_GPUS", "0")), os.environ.get("CUDA_VISIBLE_DEVICES")
    if count and visible not in ("", "-1"):
        try:
            start_cuda(count if visible is None else 1, with_contexts=False)
        except CudaError as error:
            sys.exit(f"gpufab: {error.cause}. {error.fix}")


def check_node(kind: str, place: pod_peers.Place) -> None:
    """A pod must not go on without the outputs that the one before it left on another node's disk."""
    # DLRover's master gives a replacement a new name, and the NODE_RANK of the pod that it replaces.
    recorded = FIRST_NODES / (os.environ.get("NODE_RANK", "0") if kind == "elasticjob" else str(place.index))
    if recorded.exists() and recorded.read_text() != os.environ["GPUFAB_NODE"]:
        print(f"gpufab: this pod replaces one whose outputs are on the disk of {recorded.read_text()}.")
        print("gpufab: start the job again with the same --output, or keep its outputs on a shared volume.")
        sys.exit(NOT_FOUND)


def run(job: argparse.Namespace, launcher: Launcher, place: pod_peers.Place) -> int:
    placement = placed(job, launcher, place)
    master, port = placement.master, place.port + len(placement.ports)
    # The first pod's name leaves the DNS when it ends, and a slower pod may still be waiting for that name.
    # A PyTorchJob also ends with its Master, which would cut off workers that still write.
    needs_barrier = job.kind in ("job", "pytorchjob", "trainjob") and not launcher.has_exit_barrier
    first_pod = driver = None
    if place.index == 0 and (needs_barrier or launcher.has_driver):
        first_pod = pod_peers.FirstPod(master, port, others=job.nodes - 1, timeout=job.join_timeout)
    elif launcher.has_driver:
        driver = pod_peers.DriverWatch(master, port)
    kept = pod_workdir.kept_directory()
    root = str(kept or job_files.ROOT) if pod_workdir.CODE.is_dir() else ""
    process = start(job, launcher.launches(placement)[place.index], root)
    code = Supervisor(process, restarts=job.max_restarts > 0, driver=driver).run()
    if kept and not pod_workdir.keep_new_files(kept):
        code = code or 1
    if code == 0:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        if first_pod:
            first_pod.await_others()
        elif needs_barrier:
            pod_peers.report_success(master, port, job.join_timeout)
    return code


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(STOPPED))  # process 1 would otherwise ignore it
    job = parse(sys.argv[1:])
    launcher = LAUNCHERS[job.launcher]
    clear_earlier_start()
    place = pod_peers.find_place(job.kind)
    check_node(job.kind, place)
    check_image(launcher)
    with contextlib.suppress(OSError):
        os.makedirs(os.environ["GPUFAB_OUTPUT"], exist_ok=True)
    conclude(run(job, launcher, place))


if __name__ == "__main__":
    main()
