"""`train` on three nodes: its start and its steps against a hand-written script, its preflight, and a flood of log."""

import functools
import re
import shutil
import time
from collections.abc import Iterator

from benchmarks import hosts
from benchmarks.figures import Figure, in_turns, require
from benchmarks.hosts import PROGRAMS, Argv
from provision.lab.layout import SERVER_ADDRESS
from provision.lab.waiting import wait_until
from tests.lab.harness import Site
from tests.standins.wheels import write_wheel


def _steps(site: Site, argv: Argv) -> tuple[float, float]:
    seconds, said = hosts.time_to("first all-reduce: 3", site, argv, {"SSH": f"ssh -n {hosts.ssh_options(site)}"})
    return seconds, float(re.findall(r"step: (\S+) ms", said)[0])


def _requirements(site: Site) -> list[str]:
    """The flags for a requirement that the image lacks. uv comes from the lab's index."""
    (site.folder / "wheels").mkdir()
    write_wheel(site.folder / "wheels", "tiny", "1.0")
    site.write("requirements.txt", "--find-links wheels\ntiny\n")
    index = ["--env", f"PIP_INDEX_URL={site.lab.url}/simple", "--env", f"PIP_TRUSTED_HOST={SERVER_ADDRESS}"]
    return ["--requirements", "requirements.txt", *index]


def _start(site: Site, runs: int) -> Iterator[Figure]:
    train = ["gpufab", "train", "--np", "3", "--script", "steps.py"]
    by_hand: Argv = ["/bin/sh", PROGRAMS / "torchrun-by-hand.sh", *hosts.addresses(site)]
    commands: dict[str, Argv] = {"gpufab": train, "no preflight": [*train, "--no-preflight"], "by hand": by_hand}
    commands["requirements"] = [*train, *_requirements(site)]
    hosts.run(site, commands["requirements"])  # which builds the environment
    turns = in_turns({name: functools.partial(_steps, site, argv) for name, argv in commands.items()}, 2 * runs + 1)
    starts, steps = ({name: [turn[index] for turn in turns[name]] for name in turns} for index in (0, 1))
    yield Figure("train to its first all-reduce", "a script", starts["gpufab"], starts["by hand"], 1.15)
    yield Figure("The same, with cached requirements", "a script", starts["requirements"], starts["by hand"], 1.15)
    yield Figure("train to its first all-reduce", "--no-preflight", starts["gpufab"], starts["no preflight"])
    yield Figure("A step of training", "a script", steps["gpufab"], steps["by hand"], 1, "ms")


def _chatter(site: Site, megabytes: int, is_read: bool) -> tuple[float, float]:
    """The controller's memory, and the rank's own seconds. A terminal that is not read is the slowest there is."""
    mark = site.lab.shared / "mark"
    mark.unlink(missing_ok=True)
    train = ["gpufab", "train", "--np", "1", "--launcher", "env", "--script", "chatter.py"]
    process = hosts.start(site, [*train, "--", str(megabytes), "/usr/local/python_projects/mark"])
    if not is_read:
        require(wait_until(mark.exists, seconds=300), "the rank waits for the terminal")
    lines = sum(bool(re.search(r"\] \d{99}$", line)) for line in process.stdout or ())
    cost = hosts.finish(process, time.monotonic())
    require(lines == megabytes * 10_000, f"{lines} lines of {megabytes} MB arrived")
    return cost.megabytes, round(float(mark.read_text()), 2)


def _log(site: Site, runs: int) -> Iterator[Figure]:
    sides = {"10 MB": (10, False), "100 MB": (100, False), "100 MB, read at once": (100, True)}
    turns = in_turns({name: functools.partial(_chatter, site, *how) for name, how in sides.items()}, runs)
    memory, seconds = ({name: [turn[index] for turn in turns[name]] for name in turns} for index in (0, 1))
    work = "100 MB of log to a stalled terminal"
    yield Figure(f"{work}: controller's memory", "10 MB", memory["100 MB"], memory["10 MB"], 1.1, "MB")
    yield Figure(f"{work}: the rank's time", "a fast one", seconds["100 MB"], seconds["100 MB, read at once"], 1)


def measure(runs: int) -> Iterator[Figure]:
    with hosts.root_site(3, "torch", slots=1, workspace_dir="/mnt/shared") as site:
        site.bootstrap()
        for folder in (site.folder, site.lab.shared):
            shutil.copytree(PROGRAMS, folder, dirs_exist_ok=True)
        print(site.sh("node1", "docker -v; docker exec horovod-env python -m pip freeze | grep ^torch="))
        yield from _start(site, runs)
        yield from _log(site, runs)
