"""The transient systemd units in which jobs are supervised, coordinated and watched, and the usage ledger's.

None needs a daemon-reload.
"""

from __future__ import annotations

import contextlib
import glob
import os
import shlex
import shutil
import sys
import time
from typing import NoReturn, Sequence

from provision.node.jobs import boot_unit, cap, locks
from provision.shared import disk, loader, paths, process

SUPERVISOR, COORDINATOR, STANDBY = "keeper", "coordinator", "standby"
QUEUE_WATCHER = "queue-watcher"
JOB_UNITS = [f"gpufab-{kind}-*" for kind in (STANDBY, QUEUE_WATCHER, COORDINATOR, SUPERVISOR)]
LEDGER = "usage-ledger"
ENROLMENTS = f"{paths.RUNTIME}/enrolments"  # they hold secrets, and outlast the standby's unit
METER = "meter.json"  # in a supervisor's directory: for how long the job has held its slots
START_PARAMS = "brief.json"  # in a coordinator's directory
_UNPARK_PIPE = "unpark"  # the same


def runtime_directory(kind: str, job: str) -> str:
    """The unit's runtime directory. systemd creates and removes it with the unit, so nothing in it goes stale."""
    parents = {SUPERVISOR: paths.RUNNING_JOBS, COORDINATOR: paths.COORDINATED_JOBS}
    parent = parents.get(kind, f"{paths.RUNTIME}/{kind}")
    return f"{parent}/{job}"


def is_up(kind: str, job: str) -> bool:
    return os.path.isdir(runtime_directory(kind, job))


def agent_id() -> str:
    """It takes the place of the job in the name of a unit that serves all jobs of one release."""
    return loader.agent_id()[:16]


def _agent_argv(purpose: str) -> list[str]:
    """A unit runs a copy of this agent, so that other releases on the node cannot affect it."""
    program = f"{paths.RUNTIME}/agent-{agent_id()}.py"
    whole = f"{paths.RUNTIME}/agent-{agent_id()}-whole.py"
    with locks.lock("units"):
        if not os.path.exists(program):
            disk.write(whole, loader.program(), 0o600)
            disk.write(program, loader.unit_program(whole), 0o600)
    return [sys.executable, *loader.PYTHON_FLAGS, program, "", purpose]


def start(kind: str, job: str, properties: Sequence[str] = (), is_parked: bool = False) -> None:
    if kind == SUPERVISOR:  # ahead of its other clean-up, which hangs when Docker does
        uncap = f"{runtime_directory(kind, job)}/{cap.UNDO_SCRIPT}"
        properties = [f"ExecStopPost=-/bin/sh -c 'test ! -e {uncap} || sh {uncap}'", *properties]
        properties = [*properties, _close_meter(job)]
    properties = [f"RuntimeDirectory={os.path.relpath(runtime_directory(kind, job), '/run')}", *properties]
    argv = [
        "systemd-run",
        "--quiet",
        "--collect",
        "--service-type=exec",
        f"--unit=gpufab-{kind}-{job}",
        *(f"--property={setting}" for setting in properties),
    ]
    if is_parked:  # the description would otherwise be the shell's script
        argv += [f"--description=The coordinator of gpufab's job {job}", *_parked_argv(job)]
    else:
        argv += [*_agent_argv(kind), job]
    deadline = time.monotonic() + 10
    # The name stays taken for a moment after the last unit that had it.
    while (result := process.run(argv)).code and "already" in result.err and time.monotonic() < deadline:
        if kind in (STANDBY, QUEUE_WATCHER) and is_up(kind, job):  # systemd has restarted it after a crash
            return
        time.sleep(0.1)
    result.check(f"starting the job's {kind}", "See `systemctl status` on the node.")


def stop(kind: str, job: str) -> None:
    if is_up(kind, job):
        result = process.run(["systemctl", "stop", f"gpufab-{kind}-{job}"])
        if is_up(kind, job):
            result.check(f"stopping the job's {kind}", "See `systemctl status` on the node.")


def ended_meters_directory() -> str:
    return f"{paths.RUNTIME}/usage"


def copy_request_file() -> str:
    """While it exists, the ledger's unit has yet to compare all its files with the other nodes'."""
    return f"{ended_meters_directory()}/copy-requested"


def _ledger_directory() -> str:
    return f"{paths.RUNTIME}/{LEDGER}"


def _start_ledger_argv() -> list[str]:
    """If the unit is already running, its name keeps a second one from starting."""
    directory = f"--property=RuntimeDirectory={os.path.relpath(_ledger_directory(), '/run')}"
    options = ["--quiet", "--collect", "--no-block", "--nice=10", f"--unit=gpufab-{LEDGER}", directory]
    return ["systemd-run", *options, *_agent_argv(LEDGER)]


def _close_meter(job: str) -> str:
    """A supervisor's last clean-up step, which runs however it ends. The claim ends right after it."""
    ended = f"{ended_meters_directory()}/$$INVOCATION_ID"
    script = (
        f'test -d {_ledger_directory()} || "$$@"; mkdir -p {ended_meters_directory()};'
        f" cat /proc/uptime {paths.running_job(job)}/{METER} >{ended}; exec mv {ended} {ended}.ended"
    )
    return f"ExecStopPost=-/bin/sh -c '{script}' sh {shlex.join(_start_ledger_argv())}"


def start_ledger() -> None:
    if not is_ledger_up():
        process.run(_start_ledger_argv(), 10)


def stop_ledger() -> None:
    process.run(["systemctl", "stop", f"gpufab-{LEDGER}"])


def is_ledger_up() -> bool:
    return os.path.isdir(_ledger_directory())


def _parked_argv(job: str) -> list[str]:
    """A shell that becomes the job's coordinator once the start parameters exist. A line in the pipe makes it look."""
    directory = runtime_directory(COORDINATOR, job)
    pipe, params = shlex.quote(f"{directory}/{_UNPARK_PIPE}"), shlex.quote(f"{directory}/{START_PARAMS}")
    script = (
        f"test -p {pipe} || mkfifo -m 600 {pipe}; exec 3<>{pipe}; until test -e {params}; do read -r line <&3; done;"
        f" exec {shlex.join([*_agent_argv(COORDINATOR), job])} 3<&-"
    )
    return ["/bin/sh", "-c", script]


def become_parked(job: str) -> NoReturn:
    """Replace the coordinator's process, which frees its memory."""
    argv = _parked_argv(job)
    os.execv(argv[0], argv)


def signal_parked(job: str) -> None:
    """A shell that has not opened its pipe yet needs no signal, since it looks first. Nor does a coordinator."""
    with contextlib.suppress(OSError):
        pipe = os.open(f"{runtime_directory(COORDINATOR, job)}/{_UNPARK_PIPE}", os.O_WRONLY | os.O_NONBLOCK)
        with open(pipe, "wb", buffering=0) as file:
            file.write(b"\n")


def any_up() -> bool:
    """Whether this node runs a job, or stands by for one."""
    patterns = (runtime_directory(SUPERVISOR, "*"), runtime_directory(COORDINATOR, "*"), f"{ENROLMENTS}/*")
    return any(map(glob.glob, patterns))


def stop_all() -> None:
    boot_unit.remove_all()
    process.run(["systemctl", "stop", *JOB_UNITS])
    shutil.rmtree(ENROLMENTS, ignore_errors=True)
