"""`jobs`, `status` and `train` on nodes that each have the records of 20,000 ended jobs, against none."""

import functools
import shlex
from collections.abc import Iterator

from benchmarks import hosts
from benchmarks.figures import Figure, in_turns, require
from benchmarks.waiting import light_site
from provision.shared import paths
from tests.lab.harness import Site

_JOBS = 20_000
_MOST = 1.5
_COPY_RECORD = """
import os, sys
job, count, text = sys.argv[1], int(sys.argv[2]), sys.stdin.read()
for number in range(count):
    copy = f"20200101-000000-{number:06x}"
    os.makedirs(copy)
    with open(f"{copy}/record.json", "w") as file:
        file.write(text.replace(job, copy))
"""
_TRAIN = ["train", "--np", "1", "--limit", "node1", "--script", "empty.py", "--output", "benchmark"]
_COMMANDS = {"jobs": ["jobs"], "status": ["status"], "train": _TRAIN}


def _turn(site: Site, side: str) -> dict[str, float]:
    hosts.everywhere(site, f"mv {paths.JOBS}.{side} {paths.JOBS}")
    seconds = {name: hosts.run(site, ["gpufab", *words]).seconds for name, words in _COMMANDS.items()}
    require(not site.leftovers(), "the job has left something running")
    hosts.everywhere(site, f"mv {paths.JOBS} {paths.JOBS}.{side}")
    return seconds


def measure_on(site: Site, runs: int) -> Iterator[Figure]:
    site.write("empty.py", "")
    job = site.run("gpufab", *_TRAIN, "--json").events[-1]["job"]
    require(not site.leftovers(), "the job has left something running")
    record = site.sh("node1", f"cat {paths.job(job)}/record.json")
    copy = shlex.join(["python3", "-c", _COPY_RECORD, job, str(_JOBS)])
    hosts.everywhere(site, f"mkdir -p {paths.JOBS}; cd {paths.JOBS}; {copy}; sync -f .", record)
    indexing = hosts.run(site, ["gpufab", "jobs"]).seconds
    oldest = site.run("gpufab", "wait", "20200101-000000-000000", "--json").events[-1]
    require("succeeded" in str(oldest), "the copied records cannot be opened")
    hosts.everywhere(site, f"mv {paths.JOBS} {paths.JOBS}.many; mkdir -m 700 {paths.JOBS}.none")
    turns = in_turns({side: functools.partial(_turn, site, side) for side in ("many", "none")}, 2 * runs + 1)
    for name in _COMMANDS:
        many, none = ([turn[name] for turn in turns[side]] for side in ("many", "none"))
        yield Figure(f"`{name}` with {_JOBS:,} ended jobs", "none", many, none, _MOST)
    yield Figure("The first `jobs`, which indexes them", "none", [indexing], [turn["jobs"] for turn in turns["none"]])


def measure(runs: int) -> Iterator[Figure]:
    with light_site() as site:
        yield from measure_on(site, runs)
