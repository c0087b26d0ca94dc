"""What 200 waiting jobs cost on node 0, and how soon the first of them gets a slot that has become free."""

import contextlib
import shlex
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks import hosts
from benchmarks.figures import Figure, require
from provision.node.jobs import store
from provision.shared import paths
from tests.lab.harness import Site

_JOBS = 200
_MOST_MEGABYTES = 2
_MOST_SECONDS = 2
_SUBMIT = ("--np", "1", "--script", "sleep.py")
_SCRIPT = """
import os, time
print("running", flush=True)
while not os.path.exists(os.environ["GPUFAB_OUTPUT"] + "/end"):
    time.sleep(0.2)
"""
_SETTLE_SECONDS = 8  # for the last job's start to be over
_KILOBYTES = (
    "cat /proc/[0-9]*/smaps_rollup 2>/dev/null | awk '/^Pss:/ { sum += $2 } END { print sum }'; du -sk /run | cut -f1"
)
# Prints the seconds for which the node's one slot stays unclaimed.
_TIME_GAP = f"""
import glob, time
def wait(is_claimed):
    while bool(glob.glob("{paths.RUNNING_JOBS}/*/claim.json")) != is_claimed:
        time.sleep(0.01)
    return time.monotonic()
freed = wait(False)
print(wait(True) - freed)
"""


@contextlib.contextmanager
def light_site() -> Iterator[Site]:
    """Three nodes with one slot each, and an image that has only Python."""
    with hosts.root_site(3) as site:
        bootstrap(site)
        yield site


def bootstrap(site: Site) -> None:
    registry = f"docker-archive:{site.lab.image_archive('registry')}"
    image = {"registry_image": registry, "train_image": "python:3.11-slim-bookworm", "train_launcher": "tf-config"}
    site.configure(**site.settings, **image, slots=1)
    site.bootstrap()


def megabytes(site: Site) -> float:
    """The proportional set size of all processes on node 0, and its files in memory."""
    return sum(map(int, site.sh("node1", _KILOBYTES).split())) / 1024


def _fill_queue(site: Site, count: int) -> list[str]:
    first = site.submit("--wait", *_SUBMIT)
    code = site.sh("node1", f"base64 {store.archive(first)}")

    def submit(copies: int) -> str:
        return str(site.run("python", hosts.PROGRAMS / "submit_copies.py", first, copies, input=code).out)

    with ThreadPoolExecutor() as pool:
        return [first, *"".join(pool.map(submit, [count // 2, (count - 1) // 2])).split()]


def _gap(site: Site, node: str) -> float:
    running = next(job for job in site.jobs().values() if job["state"] == "running" and node in job["nodes"])
    with ThreadPoolExecutor() as pool:
        gap = pool.submit(site.sh, node, shlex.join(["timeout", "120", "python3", "-c", _TIME_GAP]))
        site.await_log(running["id"], "running")
        site.sh(node, f"touch /home/python_projects/outputs/{running['id']}/end")
        return round(float(gap.result()), 2)


def measure_on(site: Site, runs: int, count: int = _JOBS) -> Iterator[Figure]:
    site.write("sleep.py", _SCRIPT)
    for _ in site.names:
        site.await_log(site.submit(*_SUBMIT), "running")
    before = megabytes(site)
    jobs = _fill_queue(site, count)
    time.sleep(_SETTLE_SECONDS)
    each = (megabytes(site) - before) / count
    listed = site.jobs()
    require(all(listed[job]["state"] == "waiting" for job in jobs), "not all jobs are waiting")
    yield Figure(f"Node 0's memory for each of {count} waiting jobs", "the limit", [each], [_MOST_MEGABYTES], 1, "MB")
    gaps = []
    for node in site.names * runs:
        gaps.append(_gap(site, node))
        print(f"  {node}: {gaps[-1]}", flush=True)
        time.sleep(_SETTLE_SECONDS)
    started = {job["id"] for job in site.jobs().values() if job["id"] in jobs and job["started"]}
    first = sorted(jobs, key=lambda job: listed[job]["ticket"])[: len(gaps)]
    require(started == set(first), "the jobs did not start in order")
    yield Figure("From a free slot to the next job's claim", "the limit", gaps, [_MOST_SECONDS], 1)


def measure(runs: int) -> Iterator[Figure]:
    with light_site() as site:
        yield from measure_on(site, runs)
