"""The cluster's status, from the nodes' reports: each node's GPUs, their holders and its disks, and the jobs."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from provision.jobs.ssh.manage import summarize
from provision.shared.errors import GpufabError
from provision.shared.hardware import LOW_DISK_SHARE, describe_quarantine
from provision.shared.jobs import drains
from provision.shared.jobs.offers import usable
from provision.shared.jobs.record import Record
from provision.shared.jobs.spec import Host
from provision.shared.jobs.view import JobView, newest

_RECENT_JOBS = 3

Report = Mapping[str, Any]


@dataclass(frozen=True)
class GpuStatus:
    """Memory is in MiB, and `use` in per cent. A number is None if the driver does not give it."""

    index: int
    uuid: str
    name: str
    use: int | None
    memory_used: int | None
    memory_total: int | None
    temperature: int | None
    job: str
    user: str
    processes: Sequence[Mapping[str, str]]
    excluded: bool
    mig: bool = False
    quarantined: bool = False


@dataclass(frozen=True)
class NodeStatus:
    """`state`: up, drained, quarantined, blank (not bootstrapped), unreachable, or connecting.

    `fix` belongs to the first problem, and `fixes` has each problem's own, if it has one. Disk sizes are in bytes.
    """

    name: str
    state: str
    problems: Sequence[str] = ()
    fix: str = ""
    slots: int = 0
    free: int = 0
    gpus: Sequence[GpuStatus] = ()
    jobs: Sequence[Mapping[str, Any]] = ()
    disks: Sequence[Mapping[str, Any]] = ()
    deferred: Sequence[Mapping[str, str]] = ()
    drain: Mapping[str, Any] = field(default_factory=dict)
    docker: str = ""
    load: float | None = None
    cpus: int | None = None
    caches: Mapping[str, int] = field(default_factory=dict)  # by user, environments included
    quarantines: Sequence[Mapping[str, Any]] = ()
    fixes: Mapping[str, str] = field(default_factory=dict)


def node_status(
    name: str, host: Host, takes_jobs: bool, report: Report, drain_order: dict[str, Any] | None = None
) -> NodeStatus:
    """`drain_order` is the latest that other nodes hold for this one."""
    job_report = report["jobs"] or {}
    docker = report["docker"] or {}
    health = report.get("health") or {}
    claims = job_report.get("claims", [])
    drain = drains.in_force(job_report.get("drain", {}), health.get("drain_orders", {}), drain_order)
    quarantines = health.get("quarantines", [])
    quarantined = [quarantine["gpu"] for quarantine in quarantines if not quarantine["withheld"]]
    gpu_report = {**(report["gpus"] or {}), "quarantined_gpus": quarantined}
    fixes = {describe_quarantine(quarantine): quarantine["fix"] for quarantine in quarantines}
    slots = 0
    allowed = None
    try:
        if "gpus" in gpu_report:
            slots, working, _ = usable(host, gpu_report)
            allowed = {gpu["uuid"] for gpu in working}
    except GpufabError as failure:
        fixes[re.sub(r" on the PCI bus \(.*\)", "", failure.cause).replace("\n", ": ", 1)] = failure.fix
    fixes.update({problem["cause"]: problem["fix"] for problem in health.get("problems", ())})
    gpus = _gpus(gpu_report, claims, allowed)
    free = max(slots - sum(claim["slots"] for claim in claims), 0)
    if allowed:
        free = min(free, sum(not (gpu.job or gpu.processes or gpu.excluded) for gpu in gpus))
    state = _state(report, is_drained=bool(drain), is_quarantined="" in quarantined)
    return NodeStatus(
        name=name,
        state=state,
        problems=[*fixes, *_problems(report)],
        fix=next(iter(fixes.values()), ""),
        fixes=fixes,
        quarantines=quarantines,
        slots=slots if takes_jobs else 0,
        free=free if takes_jobs and state == "up" and docker.get("state") == "running" else 0,
        gpus=gpus,
        jobs=[{"id": claim["job"], "user": claim["owner"], "slots": claim["slots"]} for claim in claims],
        disks=_disks(report),
        deferred=(report["deferred"] or {}).get("changes", ()),
        drain={key: drain[key] for key in ("by", "reason", "since")} if drain else {},
        docker="hung" if "error" in docker else docker.get("state", ""),
        load=round(report["load"], 2),
        cpus=report["cpus"],
        caches=(report.get("caches") or {}).get("bytes", {}),
    )


def drain_orders_of(reports: Mapping[str, Report]) -> dict[str, dict[str, Any]]:
    return drains.newest_orders((report.get("health") or {}).get("drain_orders", {}) for report in reports.values())


def _state(report: Report, is_drained: bool, is_quarantined: bool) -> str:
    if is_quarantined:
        return "quarantined"
    if is_drained:
        return "drained"
    return "up" if report["managed"] else "blank"


def _gpus(gpu_report: Report, claims: Sequence[Report], allowed: set[str] | None) -> list[GpuStatus]:
    gpus = [_gpu(index, gpu, claims, gpu_report, allowed) for index, gpu in enumerate(gpu_report.get("gpus", ()))]
    owners = dict.fromkeys(gpu_report.get("kubernetes_gpus", ()), "Kubernetes")
    owners |= dict.fromkeys(gpu_report.get("slurm_gpus", ()), "Slurm")
    return [replace(gpu, job=owners[gpu.uuid]) if gpu.uuid in owners else gpu for gpu in gpus]


def _gpu(index: int, gpu: Report, claims: Sequence[Report], gpu_report: Report, allowed: set[str] | None) -> GpuStatus:
    users = gpu_report["users"]
    claim = next((claim for claim in claims if gpu["uuid"] in claim["gpus"]), {})
    # Without a UUID, nvidia-smi could not say which GPU a process is on.
    processes = [
        {key: user[key] for key in ("pid", "name", "user")} for user in users if user["uuid"] in (gpu["uuid"], "")
    ]
    return GpuStatus(
        index,
        **{key: gpu[key] for key in ("uuid", "name", "use", "memory_used", "memory_total", "temperature")},
        job=claim.get("job", ""),
        user=claim.get("owner") or (processes[0]["user"] if processes else ""),
        processes=processes,
        excluded=allowed is not None and gpu["uuid"] not in allowed,
        mig=gpu["mig"],
        quarantined=gpu["bus"] in gpu_report["quarantined_gpus"],
    )


def _disks(report: Report) -> list[Report]:
    """Each filesystem once, the fullest first."""
    mounts = {disk["mount"]: disk for disk in report["disks"].values() if disk and disk.get("size")}
    return sorted(mounts.values(), key=lambda disk: disk["free"] / disk["size"])


def _problems(report: Report) -> Iterator[str]:
    answers = {
        "nvidia-smi": report["gpus"],
        "Docker": report["docker"],
        "job records": report["jobs"],
        "node state": report["deferred"],
        "health records": report.get("health"),
        **report["disks"],
    }
    for what, answer in answers.items():
        if answer and "error" in answer:
            yield answer["error"] if answer["error"].startswith(what) else f"{what}: {answer['error']}"
    if report["managed"] and report["docker"] == {"state": "stopped"}:
        yield "Docker is not running"
    for disk in _disks(report):
        if disk["free_inodes"] == 0:
            yield f"{disk['mount']} has no inodes left"
        elif disk["free"] < disk["size"] * LOW_DISK_SHARE:
            yield f"{disk['mount']} is {1 - disk['free'] / disk['size']:.0%} full"


def _job_statuses(reports: Mapping[str, Report]) -> dict[str, Mapping[str, Any]]:
    """By node, for the nodes that could read their records."""
    job_reports = {name: report["jobs"] or {} for name, report in reports.items()}
    return {name: report["job_statuses"] for name, report in job_reports.items() if "job_statuses" in report}


def _job_views(reports: Mapping[str, Report]) -> list[JobView]:
    by_job: dict[str, dict[str, Any]] = {}
    for name, statuses in _job_statuses(reports).items():
        for job, status in statuses.items():
            by_job.setdefault(job, {})[name] = status
    return [JobView(newest(status["record"] for status in copies.values()), copies) for copies in by_job.values()]


def unreported_jobs(reports: Mapping[str, Report], node_name: Callable[[str], str]) -> dict[str, set[str]]:
    """By node, those of its jobs that it has left out and another reports as unfinished. They may have ended."""
    reporting = _job_statuses(reports)
    by_node: dict[str, set[str]] = {}
    for view in _job_views(reports):
        for name in map(node_name, () if view.record.outcome else view.record.nodes):
            if name in reporting and name not in view.statuses:
                by_node.setdefault(name, set()).add(view.record.spec.id)
    return by_node


def jobs_of(reports: Mapping[str, Report], unreported: Sequence[Record] = ()) -> list[dict[str, Any]]:
    """Unfinished jobs, and then the last few that ended, each as `jobs` describes it.

    `unreported` are copies that the reports leave out. A job is skipped if one of them has a later end.
    """
    jobs = []
    for view in _job_views(reports):
        ends = [copy for copy in unreported if copy.outcome and copy.spec.id == view.record.spec.id]
        if all(copy.version <= view.record.version for copy in ends):
            jobs.append(summarize(view).row())
    unfinished = sorted((job for job in jobs if not job["ended"]), key=lambda job: job["submitted"])
    return unfinished + sorted((job for job in jobs if job["ended"]), key=lambda job: -job["ended"])[:_RECENT_JOBS]
