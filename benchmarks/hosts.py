"""A lab on which root logs in by key, and commands that are timed against it."""

import contextlib
import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.figures import require
from tests.lab.harness import REPOSITORY, Site, fresh_site

PEERS = REPOSITORY / ".venv-peers/bin"
PROGRAMS = Path(__file__).parent / "programs"
Argv = Sequence[str | Path]


class Cost(NamedTuple):
    seconds: float
    cpu: float
    megabytes: float


@contextlib.contextmanager
def root_site(hosts: int, wheels: str = "none", **settings: Any) -> Iterator[Site]:
    with tempfile.TemporaryDirectory() as folder, fresh_site(Path(folder), hosts, wheels=wheels) as site:
        site.settings = {"ansible_user": "root", "ansible_become_password": None, **settings}
        site.configure(**site.settings)
        admit_root(site)
        yield site


def admit_root(site: Site) -> None:
    """For blank hosts. Their keys go where OpenSSH, and so every side, finds them."""
    key = site.lab.key_file.with_name(f"{site.lab.key_file.name}.pub").read_text()
    everywhere(site, "mkdir -p -m 700 /root/.ssh; cat > /root/.ssh/authorized_keys", key)
    keys = everywhere(site, "cat /etc/ssh/ssh_host_*_key.pub")
    lines = [f"{host.address} {line}\n" for host in site.lab.hosts for line in keys[host.name].splitlines()]
    (site.home / ".ssh").mkdir(exist_ok=True)
    (site.home / ".ssh/known_hosts").write_text("".join(lines))


def addresses(site: Site) -> list[str]:
    return [host.address for host in site.lab.hosts]


def ssh_options(site: Site) -> str:
    known = f"-oUserKnownHostsFile={site.home}/.ssh/known_hosts"
    return shlex.join(["-F/dev/null", known, f"-oIdentityFile={site.lab.key_file}", "-oUser=root", "-oBatchMode=yes"])


def everywhere(site: Site, script: str, feed: str | None = None) -> dict[str, str]:
    """Through the lab's own door, which no side can have broken."""
    with ThreadPoolExecutor(8) as pool:
        return dict(zip(site.names, pool.map(lambda name: site.sh(name, script, feed), site.names), strict=True))


def start(site: Site, argv: Argv, env: Mapping[str, str] | None = None, **streams: Any) -> subprocess.Popen[str]:
    process: subprocess.Popen[str] = site.start(*argv, env=env, **{"stderr": subprocess.STDOUT, **streams})
    return process


def finish(process: subprocess.Popen[str], began: float, said: str = "") -> Cost:
    """Its CPU and memory include those of the programs that it has run on this machine."""
    for line in process.stdout or ():
        said = said[-4000:] + line
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    require(process.returncode == 0, f"{process.args!r} ended with {process.returncode}:\n{said}")
    cost = time.monotonic() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
    return Cost(*(round(one, 3) for one in cost))


def run(site: Site, argv: Argv, env: Mapping[str, str] | None = None) -> Cost:
    began = time.monotonic()
    return finish(start(site, argv, env), began)


def time_to(text: str, site: Site, argv: Argv, env: Mapping[str, str] | None = None) -> tuple[float, str]:
    """The seconds until it prints `text`, and all that it prints."""
    began, seconds, said = time.monotonic(), 0.0, ""
    process = start(site, argv, env)
    for line in process.stdout or ():
        said += line
        seconds = seconds or (time.monotonic() - began) * (text in line)
    finish(process, began, said)
    require(seconds, f"{argv} never printed {text!r}:\n{said[-4000:]}")
    return round(seconds, 3), said
