"""What a replica adds to the time of a training step, with a checkpoint a minute."""

import functools
import re
import shutil
from collections.abc import Iterator

from benchmarks import hosts
from benchmarks.figures import Figure, in_turns, require
from tests.lab.harness import Site

MEGABYTES = 256


def _step(site: Site, restarts: int) -> float:
    job = site.submit("--np", "2", "--max-restarts", str(restarts), "--script", "saving.py", "--", str(MEGABYTES))
    said = site.await_log(job, "step: ")
    site.run("gpufab", "stop", "--grace", "0", job)
    copies = site.sh("node3", f"find /home/python_projects/outputs -path '*{job}*/replica/files/*' -size +1M").split()
    require(len(copies) == 2 * restarts, f"node3 has replicas of {len(copies)} checkpoints")
    site.run("gpufab", "jobs", "prune", job, "--outputs", "--yes")
    return float(re.findall(r"step: (\S+) ms", said)[0])


def measure(runs: int) -> Iterator[Figure]:
    with hosts.root_site(3, "torch", slots=1) as site:
        site.bootstrap()
        yield from compare(site, runs)


def compare(site: Site, runs: int) -> Iterator[Figure]:
    shutil.copy(hosts.PROGRAMS / "saving.py", site.folder)
    steps = in_turns({"replica": functools.partial(_step, site, 1), "none": functools.partial(_step, site, 0)}, runs)
    work = f"A step, with a replica of {MEGABYTES} MB a minute"
    yield Figure(work, "no replica", steps["replica"], steps["none"], 1.03, "ms")
