"""The jobs that this node attends to when it boots, and the unit and programs that do so.

Each release that has such jobs keeps one copy of its agent on disk, and an empty file for each job. Older releases
keep a copy for each job, as JOBS/JOB/wake.py.
"""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import sys

from provision.node.jobs import locks
from provision.shared import disk, loader, paths

UNIT = "/etc/systemd/system/gpufab-waiting.service"
LINK = "/etc/systemd/system/multi-user.target.wants/gpufab-waiting.service"
# An older release replaces the unit with one that runs JOBS/*/wake.py in turn. With this name, that runs ours first.
_PREFIX = "0-agent-"
_TEXT = f"""\
[Unit]
Description=Wake the gpufab jobs that were waiting or running
Before=ssh.service sshd.service

[Service]
Type=oneshot
# After the timeout the boot goes on, and so do the programs.
TimeoutStartSec=60
KillMode=process
ExecStart=/bin/sh -c 'for file in {paths.JOBS}/{_PREFIX}*/wake.py; do [ ! -x "$$file" ] || "$$file" & done; wait'

[Install]
WantedBy=multi-user.target
"""


def markers_directory() -> str:
    return f"{paths.STATE}/wake"


def _program(agent: str) -> str:
    return f"{paths.JOBS}/{_PREFIX}{agent}/wake.py"


def add(job: str, agent: str) -> None:
    """`agent` is this release, which takes the job from any other."""
    marker = f"{markers_directory()}/{agent}/{job}"
    if os.path.exists(marker) and os.path.exists(_program(agent)):
        return
    with locks.lock("units"):
        disk.install_boot_unit(UNIT, LINK, disk.read(UNIT) or _TEXT)  # an older release's jobs need its text
        if not os.path.exists(_program(agent)):
            head = f"#!{sys.executable} -ISB\nimport sys; sys.argv[1:] = '', 'wake', {agent!r}\n"
            disk.write(_program(agent), head + loader.program(), 0o700)
        os.makedirs(markers_directory(), 0o700, exist_ok=True)
        disk.write(marker, "")
    remove(job, keep=marker)


def remove(job: str, keep: str = "") -> None:
    disk.remove(f"{paths.job(job)}/wake.py")
    for marker in set(glob.glob(f"{markers_directory()}/*/{job}")) - {keep}:
        disk.remove(marker)
        _remove_if_unused(marker.split("/")[-2])


def _remove_if_unused(agent: str) -> None:
    with locks.lock("units"), contextlib.suppress(OSError):
        if not jobs(agent):
            for directory in (os.path.dirname(_program(agent)), f"{markers_directory()}/{agent}"):
                shutil.rmtree(directory, ignore_errors=True)
            os.rmdir(markers_directory())


def jobs(agent: str) -> list[str]:
    """`agent` may be *, for all releases that keep one copy."""
    return sorted(map(os.path.basename, glob.glob(f"{markers_directory()}/{agent}/*")))


def all_jobs() -> list[str]:
    return [*jobs("*"), *_jobs_of_older_releases()]


def _jobs_of_older_releases() -> list[str]:
    if disk.read(UNIT) == _TEXT:
        return []
    names = (path.split("/")[-2] for path in glob.glob(f"{paths.JOBS}/*/wake.py"))
    return [name for name in names if not name.startswith(_PREFIX)]


def tidy(agent: str) -> None:
    """Only for the boot, when sshd has not started and so no older release can be adding a job."""
    _remove_if_unused(agent)
    with locks.lock("units"), contextlib.suppress(OSError):
        if not _jobs_of_older_releases():
            disk.install_boot_unit(UNIT, LINK, _TEXT)


def remove_all() -> None:
    for path in glob.glob(f"{paths.JOBS}/*/wake.py"):
        with contextlib.suppress(OSError):
            os.unlink(path)
    for directory in (*glob.glob(f"{paths.JOBS}/{_PREFIX}*"), markers_directory()):
        shutil.rmtree(directory, ignore_errors=True)
