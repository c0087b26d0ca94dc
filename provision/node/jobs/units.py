"""The transient systemd units in which a job's supervisors, coordinator and standbys run, and the usage ledger's.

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
from typing import Sequence

from provision.node.jobs import cap, locks
from provision.shared import disk, loader, paths, process

SUPERVISOR, COORDINATOR, STANDBY = "keeper", "coordinator", "standby"
LEDGER = "usage-ledger"
ENROLMENTS = f"{paths.RUNTIME}/enrolments"  # they hold secrets, and outlast the standby's unit
METER = "meter.json"  # in a supervisor's directory: for how long the job has held its slots
BOOT_UNIT = "/etc/systemd/system/gpufab-waiting.service"
BOOT_LINK = "/etc/systemd/system/multi-user.target.wants/gpufab-waiting.service"
_BOOT_UNIT_TEXT = f"""\
[Unit]
Description=Wake the gpufab jobs that were waiting or running
Before=ssh.service sshd.service

[Service]
Type=oneshot
TimeoutStartSec=60
ExecStart=/bin/sh -c 'for file in {paths.JOBS}/*/wake.py; do [ ! -x "$$file" ] || "$$file"; done'

[Install]
WantedBy=multi-user.target
"""


def runtime_directory(kind: str, job: str) -> str:
    """The unit's runtime directory. systemd creates and removes it with the unit, so nothing in it goes stale."""
    parents = {SUPERVISOR: paths.RUNNING_JOBS, COORDINATOR: paths.COORDINATED_JOBS, STANDBY: f"{paths.RUNTIME}/standby"}
    return f"{parents[kind]}/{job}"


def is_up(kind: str, job: str) -> bool:
    return os.path.isdir(runtime_directory(kind, job))


def agent_id() -> str:
    """It takes the place of the job in the name of a standby unit, which serves all jobs of one release."""
    return loader.agent_id()[:16]


def _agent_argv(purpose: str) -> list[str]:
    """A unit runs a copy of this agent, so that other releases on the node cannot affect it."""
    program = f"{paths.RUNTIME}/agent-{agent_id()}.py"
    with locks.lock("units"):
        if not os.path.exists(program):
            disk.write(program, loader.program(), 0o600)
    return [sys.executable, *loader.PYTHON_FLAGS, program, "", purpose]


def start(kind: str, job: str, properties: Sequence[str] = ()) -> None:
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
    argv += [*_agent_argv(kind), job]
    deadline = time.monotonic() + 10
    # The name stays taken for a moment after the last unit that had it.
    while (result := process.run(argv)).code and "already" in result.err and time.monotonic() < deadline:
        if kind == STANDBY and is_up(kind, job):  # systemd has restarted it after a crash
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


def wake_at_boot(job: str, enabled: bool) -> None:
    path = f"{paths.job(job)}/wake.py"
    if not enabled:
        disk.remove(path)
    elif not os.path.exists(path):
        with locks.lock("units"):
            disk.install_boot_unit(BOOT_UNIT, BOOT_LINK, _BOOT_UNIT_TEXT)
        head = f"#!{sys.executable} -ISB\nimport sys; sys.argv[1:] = '', 'wake', {job!r}\n"
        disk.write(path, head + loader.program(), 0o700)


def any_up() -> bool:
    """Whether this node runs a job, or stands by for one."""
    patterns = (runtime_directory(SUPERVISOR, "*"), runtime_directory(COORDINATOR, "*"), f"{ENROLMENTS}/*")
    return any(map(glob.glob, patterns))


def stop_all() -> None:
    for path in glob.glob(f"{paths.JOBS}/*/wake.py"):
        with contextlib.suppress(OSError):
            os.unlink(path)
    process.run(["systemctl", "stop", *(f"gpufab-{kind}-*" for kind in (STANDBY, COORDINATOR, SUPERVISOR))])
    shutil.rmtree(ENROLMENTS, ignore_errors=True)
