"""The node's report for `status`. It writes nothing, and everything that can hang has a timeout."""

from __future__ import annotations

import contextlib
import functools
import heapq
import os
import shutil
import time
from typing import Any, Callable, Mapping, Sequence

from provision.node import deferrals
from provision.node.health.problems import HealthReader
from provision.node.jobs import caches, claims, listing
from provision.node.kubernetes import membership
from provision.node.link import Link
from provision.node.slurm import membership as slurm
from provision.node.system import docker, gpus
from provision.node.system.probes import Probe, space
from provision.shared import paths, process
from provision.shared.errors import GpufabError
from provision.shared.protocol.events import StatusReport

_FIELDS = (
    "uuid,pci.bus_id,driver_version,utilization.gpu,memory.used,memory.total,temperature.gpu,mig.mode.current,name"
)
_NUMBERS = ("use", "memory_used", "memory_total", "temperature")
_FIRST_REPORT_SECONDS = 0.3
_GPU_BACKOFF_SECONDS = 120  # each nvidia-smi that hangs may stay in the kernel forever
_RECENT_JOBS = 3


def report(
    link: Link, job_status: Callable[[str], Mapping[str, Any]], directories: Sequence[str], timeout: float, every: float
) -> None:
    """Send a partial report quickly, and another once it is complete. With `every`, repeat at that interval."""
    gauge = caches.CacheSizes()
    probes = {
        "gpus": Probe(_GpuReader(timeout).read),
        "docker": Probe(lambda: _docker_state(timeout)),
        "deferred": Probe(lambda: {"changes": deferrals.outstanding()}),
        "jobs": Probe(lambda: _read_jobs(job_status)),
        "caches": Probe(lambda: {"bytes": gauge.read()}),
        "health": Probe(HealthReader(timeout).read),
    }
    disks = {
        path: Probe(functools.partial(space, path))
        for path in ("/", paths.STATE, docker.data_directory(), *directories)
    }
    all_probes = [*probes.values(), *disks.values()]
    limit = timeout + 0.5  # so that a program that has hung is killed first

    def send() -> bool:
        def latest(probe: Probe) -> dict[str, Any] | None:
            return {"error": f"no answer in {timeout:g} s"} if probe.is_overdue(limit) else probe.answer

        answers = {name: latest(probe) for name, probe in probes.items()}
        spaces = {path: latest(probe) for path, probe in disks.items()}
        is_whole = None not in (*answers.values(), *spaces.values())
        snapshot: StatusReport = {
            "managed": os.path.exists(f"{paths.STATE}/state.json"),
            "load": os.getloadavg()[0],
            "cpus": os.cpu_count(),
            "gpus": answers["gpus"],
            "docker": answers["docker"],
            "deferred": answers["deferred"],
            "jobs": answers["jobs"],
            "caches": answers["caches"],
            "health": answers["health"],
            "disks": spaces,
            "is_whole": is_whole,
        }
        link.send({"type": "status", "report": snapshot})
        return is_whole

    while True:
        for probe in all_probes:
            probe.ask()
        for probe in all_probes:
            probe.wait(_FIRST_REPORT_SECONDS)
        is_complete = send()
        if not is_complete and not every:
            for probe in all_probes:
                probe.wait(limit + 0.05)
            send()
        if not every or link.has_input(every):
            return


def parse_gpus(text: str) -> list[dict[str, Any]]:
    """A number is None where nvidia-smi prints a word in brackets, as for the utilization of a GPU under MIG."""
    rows = [line.split(", ") for line in text.splitlines()]
    numbers_by_uuid = {row[0]: row[3:7] for row in rows}
    cards = gpus.parse_query(text, _FIELDS)
    for card in cards:
        for name, value in zip(_NUMBERS, numbers_by_uuid[card["uuid"]]):
            card[name] = int(value) if value.isdigit() else None
    return cards


class _GpuReader:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._backoff_until = 0.0

    def read(self) -> dict[str, Any]:
        timed_out = {"error": f"no answer in {self._timeout:g} s"}
        if time.monotonic() < self._backoff_until:
            return timed_out
        buses = gpus.on_pci_bus()
        if not buses:
            return {"gpu_buses": [], "gpus": [], "driver_error": "", "users": []}
        result = process.run(["nvidia-smi", f"--query-gpu={_FIELDS}", "--format=csv,noheader,nounits"], self._timeout)
        if result.code == process.TIMED_OUT:
            self._backoff_until = time.monotonic() + _GPU_BACKOFF_SECONDS
            return timed_out
        errors = [line for line in result.tail(20).splitlines() if line and not line.startswith("GPU-")]
        error = "\n".join(errors[:3]) if result.code else ""
        cards = {"gpu_buses": buses, "gpus": parse_gpus(result.out), "driver_error": error}
        return {**cards, "users": gpus.users(), "kubernetes_gpus": membership.gpus(), "slurm_gpus": slurm.gpus()}


def _docker_state(timeout: float) -> dict[str, Any]:
    if not docker.is_running():
        return {"state": "stopped" if shutil.which("dockerd") else "absent"}
    docker.request("GET", "/containers/json", timeout)
    return {"state": "running"}


def _read_jobs(job_status: Callable[[str], Mapping[str, Any]]) -> dict[str, Any]:
    """The unfinished jobs, and the last few that ended."""
    headings = listing.headings()
    unfinished = [job for job, heading in headings.items() if not heading.state]
    recent = heapq.nlargest(_RECENT_JOBS, headings, key=lambda job: headings[job].ended)
    statuses = {}
    for job in {*unfinished, *recent}:
        with contextlib.suppress(GpufabError, OSError, KeyError):  # damaged, or just pruned
            statuses[job] = job_status(job)
    return {
        "job_statuses": {job: status for job, status in statuses.items() if status["record"]},
        "claims": claims.held(),
        "drain": claims.drain(),
    }
