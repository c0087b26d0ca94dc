"""What this node knows about a finished attempt: its logs, stacks, kernel messages, GPUs and disks."""

from __future__ import annotations

import functools
import glob
import os
import re
import time
from typing import Sequence

from provision.node.jobs import logs, stacks
from provision.node.system import docker, gpus
from provision.node.system.probes import Probe, space
from provision.shared import paths, process
from provision.shared.protocol.jobs import Evidence, LogExcerpt

_KERNEL = re.compile(r"NVRM: |Killed process")
_KERNEL_ENTRIES = 5000
_KERNEL_LINES = 40
_TIMEOUT_SECONDS = 5


def gather(job: str, attempt: int, since: float, until: float, size: int, job_directories: Sequence[str]) -> Evidence:
    """`size` limits the bytes taken from each log. Kernel messages are read from `since` to `until`."""
    kernel = Probe(lambda: {"lines": _kernel_lines(since, until)}).ask()
    gpu_probe = Probe(gpus.survey).ask()
    directories = (*job_directories, paths.job(job), docker.data_directory())
    disks = {path: Probe(functools.partial(space, path)).ask() for path in directories}
    excerpts: list[LogExcerpt] = []
    for path in sorted(glob.glob(f"{paths.job(job)}/logs/{attempt}/*.log")):
        match = re.fullmatch(r"rank-(\d+)\.log|launcher\.log", os.path.basename(path))
        if match and not os.path.islink(path):  # the job's user may write to this directory
            rank = int(match[1]) if match[1] else None
            age = time.time() - os.path.getmtime(path)
            excerpts.append({"rank": rank, "age": age, "lines": logs.excerpt(path, size)})
    return {
        "logs": excerpts,
        "stacks": stacks.saved(job, attempt),
        "kernel": (kernel.wait(_TIMEOUT_SECONDS) or {}).get("lines", []),
        "gpus": (gpu_probe.wait(_TIMEOUT_SECONDS) or {}).get("gpus", []),
        "driver_error": (gpu_probe.answer or {}).get("driver_error", ""),
        "disks": {
            path: usage for path, probe in disks.items() if "mount" in (usage := probe.wait(_TIMEOUT_SECONDS) or {})
        },
    }


def _kernel_lines(since: float, until: float) -> list[str]:
    """This avoids `journalctl -k`, which leaves out earlier boots."""
    window = [f"--since=@{since:.0f}", f"--until=@{until:.0f}", f"--lines={_KERNEL_ENTRIES}"]
    result = process.run(
        ["journalctl", "--quiet", "--no-pager", "--output=cat", *window, "_TRANSPORT=kernel"], _TIMEOUT_SECONDS
    )
    return list(dict.fromkeys(filter(_KERNEL.search, result.out.splitlines())))[:_KERNEL_LINES]
