"""What a replica adds to the time of a training step, with a checkpoint a minute."""

import functools
import re
import shutil
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks import hosts
from benchmarks.figures import Figure, in_turns, require
from tests.lab.harness import Site

MEGABYTES = 256


class Step(NamedTuple):
    """A turn's mean, in milliseconds."""

    elapsed: float
    cpu: float


def _step(site: Site, restarts: int) -> Step:
    job = site.submit("--np", "2", "--max-restarts", str(restarts), "--script", "saving.py", "--", str(MEGABYTES))
    said = site.await_log(job, "step: ")
    site.run("gpufab", "stop", "--grace", "0", job)
    copies = site.sh("node3", f"find /home/python_projects/outputs -path '*{job}*/replica/files/*' -size +1M").split()
    require(len(copies) == 2 * restarts, f"node3 has replicas of {len(copies)} checkpoints")
    site.run("gpufab", "jobs", "prune", job, "--outputs", "--yes")
    elapsed, cpu = re.findall(r"step: (\S+) ms, CPU (\S+) ms", said)[0]
    return Step(float(elapsed), float(cpu))


def measure(runs: int) -> Iterator[Figure]:
    with hosts.root_site(3, "torch", slots=1) as site:
        site.bootstrap()
        yield from compare(site, runs)


def compare(site: Site, runs: int) -> Iterator[Figure]:
    shutil.copy(hosts.PROGRAMS / "saving.py", site.folder)
    steps = in_turns({"replica": functools.partial(_step, site, 1), "none": functools.partial(_step, site, 0)}, runs)
    work = f"A step, with a replica of {MEGABYTES} MB a minute"
    measured = {side: [step.elapsed for step in turns] for side, turns in steps.items()}
    yield Figure(work, "no replica", measured["replica"], measured["none"], 1.03, "ms")

    # A shared machine's speed drifts by more than the target. The rank's own CPU time for the same work tracks that.
    usual_cpu = statistics.median(step.cpu for turns in steps.values() for step in turns)
    corrected = {side: [step.elapsed * usual_cpu / step.cpu for step in turns] for side, turns in steps.items()}
    yield Figure("The same, at equal CPU speed", "no replica", corrected["replica"], corrected["none"], 1.03, "ms")
