"""Runs gpufab and its peers on the same lab hosts, in turns, and prints medians and ratios."""

import argparse
import compileall
import dataclasses
import importlib
import json
import os
import platform
import sys

from benchmarks.figures import Figure
from provision import lab
from tests.lab.harness import REPOSITORY

NAMES = (
    "startup",
    "resources",
    "latency",
    "settled",
    "blank",
    "fanout",
    "training",
    "growth",
    "simulated",
    "inputs",
    "recovery",
    "replication",
    "soak",
    "health",
    "waiting",
    "ended",
)
WITHOUT_LAB = {"simulated", "inputs"}
RESULTS = REPOSITORY / "build/bench"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}; default: all")
    parser.add_argument("--runs", type=int, default=3, help="turns of each side; the quick ones get more")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"there is no benchmark {min(unknown)}; choose from {', '.join(NAMES)}")
    if options.runs < 1:
        parser.error("--runs must be 1 or more")
    needs_lab = not WITHOUT_LAB.issuperset(options.names or NAMES)
    if needs_lab and (reason := lab.why_not() or (lab.status() and "A lab is up. Run `gpufab lab down` first.")):
        sys.exit(str(reason))
    print(f"{os.cpu_count()} cores, Linux {platform.release()}, Python {platform.python_version()}")
    for package in ("provision", "roles"):  # as pip has done for the peers
        compileall.compile_dir(REPOSITORY / package, quiet=1)
    RESULTS.mkdir(parents=True, exist_ok=True)
    figures: list[Figure] = []
    for name in options.names or NAMES:
        print(f"\n{name}", flush=True)
        found = list(importlib.import_module(f"benchmarks.{name}").measure(options.runs))
        (RESULTS / f"{name}.json").write_text(json.dumps([dataclasses.asdict(one) for one in found]))
        print(*(one.row() for one in found), sep="\n", flush=True)
        figures += found
    print("\n| Work | Against | gpufab | That | Ratio | Target |\n|---|---|---|---|---|---|")
    print(*(one.row() for one in figures), sep="\n")


if __name__ == "__main__":
    main()
