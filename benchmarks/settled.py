"""A whole bootstrap that finds nothing to change on eight hosts, against `pdsh true`."""

import shutil
import subprocess
from collections.abc import Iterator

from benchmarks import hosts
from benchmarks.figures import Figure, in_turns


def measure(runs: int) -> Iterator[Figure]:
    if not shutil.which("pdsh"):
        subprocess.run(["apt-get", "-qqy", "--no-install-recommends", "install", "pdsh"], check=True)
    print(subprocess.getoutput("pdsh -V | head -n 1; ssh -V"))
    with hosts.root_site(8, train_image="python:3.11-slim-bookworm") as site:
        site.bootstrap()
        pdsh = [
            str(shutil.which("pdsh")),
            "-S",
            "-Rssh",
            "-w",
            ",".join(hosts.addresses(site)),
            "true",
        ]
        sides = {
            "gpufab": lambda: hosts.run(site, ["gpufab", "bootstrap", "--fail-on-change"]).seconds,
            "pdsh": lambda: hosts.run(site, pdsh, {"PDSH_SSH_ARGS_APPEND": hosts.ssh_options(site)}).seconds,
        }
        times = in_turns(sides, 3 * runs)
    yield Figure("Whole bootstrap, no change", "pdsh true", times["gpufab"], times["pdsh"], 1.8)
