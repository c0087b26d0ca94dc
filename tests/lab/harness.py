"""An operator's folder and a lab, driven through the real commands."""

import json
import os
import re
import shlex
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import testinfra.backend.base
import testinfra.host
import yaml

from provision import lab as labs
from provision.cli.common import FABFILE
from provision.config.policy import CLUSTER_SETTINGS, LIMITS, NODE_SETTINGS
from provision.lab import cgroups, layout
from provision.lab.waiting import wait_until
from tests.signals import heed_signals

REPOSITORY = Path(__file__).resolve().parents[2]
NET = str(layout.SUBNET.network_address).removesuffix(".0")  # such as 10.213.0
NO_DOCKER = ["hosts", "ssh_keys", "sshd"]
BASICS = {"cluster_roles": NO_DOCKER, "ssh_connect_timeout": 3}
_POLICY_SETTINGS = {"slots", "train_group", *NODE_SETTINGS, *CLUSTER_SETTINGS, *LIMITS} - {"cluster_roles"}
WEIGHTS = re.compile(r"^\[(\w+) rank (\d+)\] rank \2 of (\d+) on \1: weights (\w+)$", re.MULTILINE)


@dataclass
class Done:
    code: int
    out: str
    err: str

    def __repr__(self):
        out = re.sub(r'.*"(event": "progress|status": "ok)".*\n', "", self.out)
        return f"exit {self.code}\n{out[-6000:]}\n{self.err[-4000:]}"

    @property
    def text(self):
        return self.out + self.err

    @property
    def events(self):
        return [json.loads(line) for line in self.out.splitlines()]

    def nodes_in_rows(self, status, text):
        """The nodes that bootstrap's rows name, with node[1-2,4] unfolded."""
        rows = re.findall(rf"(?m)^node\[?([\d,-]+)\]? +{status} +{re.escape(text)}", self.out)
        spans = [span.split("-") for row in rows for span in row.split(",")]
        return {f"node{number}" for span in spans for number in range(int(span[0]), int(span[-1]) + 1)}

    def totals(self, field):
        return {name: totals[field] for name, totals in self.events[-1]["nodes"].items()}

    def only(self, status):
        results = self.results(status)
        assert len(results) == 1, results
        return results[0]

    def results(self, status):
        return [event for event in self.events if event.get("status") == status]


class _Backend(testinfra.backend.base.BaseBackend):
    """testinfra through the lab's own door, so that its view does not depend on what is being tested."""

    NAME = "lab"

    def __init__(self, lab, name):
        self.lab = lab
        super().__init__(name)

    def run(self, command, *args, **kwargs):
        command = self.get_command(command, *args)
        done = self.lab.run(self.hostname, ["sh", "-c", command])
        return self.result(done.returncode, command.encode(), done.stdout, done.stderr)


class Site:
    def __init__(self, lab, folder):
        self.lab = lab
        self.names = [host.name for host in lab.hosts]
        self.folder = folder / "project"
        self.home = folder / "home"
        self.bin = Path(sys.executable).parent
        self.keeps_policy_current = False
        self._policy = {}
        self.folder.mkdir()
        self.home.mkdir()
        (self.folder / "fabfile.py").write_text(FABFILE)

    def configure(self, **variables):
        """With `keeps_policy_current`, this also stores a changed policy on the nodes, as an admin would."""
        self.lab.write_inventory(self.folder / "inventory.yml", **variables)
        policy = {name: value for name, value in variables.items() if name in _POLICY_SETTINGS}
        if self.keeps_policy_current and policy != self._policy:
            self.bootstrap("--roles", "policy")
        self._policy = policy

    def keep_hosts(self, *names):
        """Take all other hosts out of the inventory."""
        path = self.folder / "inventory.yml"
        inventory = yaml.safe_load(path.read_text())
        inventory["all"]["hosts"] = {name: inventory["all"]["hosts"][name] for name in names}
        path.write_text(path.read_text().partition("\n")[0] + "\n" + yaml.safe_dump(inventory, sort_keys=False))

    def add_role(self, name, body):
        (self.folder / "roles" / name).mkdir(parents=True, exist_ok=True)
        (self.folder / "roles" / name / "__init__.py").write_text(f"from provision.role import *\n{body}")

    def use_resources(self, *resources, **settings):
        """An inventory of node1 alone, with one role that yields these."""
        self.add_role("mine", f"def system(cluster, node):\n    return [{', '.join(resources)}]")
        self.configure(**{**BASICS, "cluster_roles": ["mine"], **settings})
        self.keep_hosts("node1")

    def wait_for(self, name, condition):
        self.sh(name, f"timeout 120 sh -c {shlex.quote(f'until {condition}; do sleep 0.05; done')} >&2")

    def start(self, *argv, env=None, cwd=None, **options):
        clean = {name: value for name, value in os.environ.items() if not name.startswith(("SSH_", "GPUFAB_"))}
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            [self.bin / argv[0], *map(str, argv[1:])],
            cwd=cwd or self.folder,
            env={**clean, "HOME": str(self.home), **(env or {})},
            text=True,
            preexec_fn=heed_signals,
            **{**streams, **options},
        )

    def finish(self, process, code=0, input=None):
        try:
            out, err = process.communicate(input, timeout=900)
        finally:
            process.kill()
        done = Done(process.returncode, out, err)
        assert code in (None, done.code), repr(done)
        assert self.lab.password not in done.text
        # A rank's own traceback is labelled or indented; one of gpufab's would start a line.
        assert not re.search(r"^Traceback|agent has a bug", done.text, re.MULTILINE), repr(done)
        return done

    def run(self, *argv, code=0, input=None, **options):
        stdin = {} if input is None else {"stdin": subprocess.PIPE}
        return self.finish(self.start(*argv, **stdin, **options), code, input)

    def bootstrap(self, *flags, **options):
        return self.run("gpufab", "bootstrap", "--json", *flags, **options)

    def assert_settled(self, *flags):
        done = self.bootstrap(*flags)
        unsettled = done.results("changed") + done.results("deferred") + done.results("unknown")
        assert not unsettled, unsettled

    def host(self, name):
        return testinfra.host.Host(_Backend(self.lab, name))

    def sh(self, name, script, input=None):
        done = self.lab.run(name, ["sh", "-ec", script], input)
        assert done.returncode == 0, f"{name}: {script}\n{done.stdout}{done.stderr}"
        return done.stdout.strip()

    def files_state(self, name):
        """Every file that provisioning could touch, with its inode, mode and time."""
        folders = "/etc /root /usr/local /home /var/lib/gpufab /var/lib/dpkg /var/lib/apt /run/gpufab"
        return set(self.sh(name, f"find {folders} -printf '%p %i %m %T@\\n' 2>/dev/null || true").splitlines())

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        return name

    def submit(self, *flags, **options):
        return self.run("gpufab", "train", "--detach", "--json", *flags, **options).events[-1]["job"]

    def jobs(self):
        return {job["id"]: job for job in self.run("gpufab", "jobs", "--json").events[-1]["jobs"]}

    def await_job(self, job, **fields):
        """The job's line in `jobs`, once it has these fields."""
        deadline = time.monotonic() + 240
        while not fields.items() <= (found := self.jobs().get(job, {})).items():
            assert time.monotonic() < deadline, f"{found}\n{self.run('gpufab', 'jobs').text}"
            time.sleep(0.5)  # each try starts an agent on every node, which would starve the job
        return found

    def await_replica(self, job, after=0):
        """The job's replica, once it has one that was taken `after` that time."""
        deadline = time.monotonic() + 120
        while not ((found := self.jobs()[job])["replica"] and found["replica"]["taken"] > after):
            assert time.monotonic() < deadline, found
        return found["replica"]

    @contextmanager
    def frozen(self, name):
        """As a paused virtual machine is."""
        switch = cgroups.hierarchies()[0] / layout.NAME / name / "cgroup.freeze"
        switch.write_text("1")
        try:
            yield
        finally:
            switch.write_text("0")

    def recover(self):
        """Bring every node back, and stop every job."""
        for name in self.names:
            self.lab.partition(name, healed=True)
            self.lab.power_on(name)
            self.wait_for(name, "docker ps")
        for job in self.jobs().values():
            if not job["ended"]:
                self.run("gpufab", "stop", "--force", "--grace", "0", job["id"])
        assert self.leftovers(30) == {}

    def await_log(self, job, text, times=1):
        with self.start("gpufab", "logs", "-f", job) as process:
            try:
                return read_until(process, text, times)
            finally:
                process.kill()

    def leftovers(self, seconds=10):
        """Whatever jobs left running, listening or claimed, on any node that is on. A coordinator goes last."""
        wait_until(lambda: not self._leftovers(), seconds=seconds)
        return self._leftovers()

    def _leftovers(self):
        script = (
            "docker ps -aq --filter label=gpufab.job; pgrep -af '[r]ank.py|[h]orovodrun|[d]istributed.run' || true;"
            "ls -d /run/gpufab/jobs/*/ /run/gpufab/coordinators/*/ 2>/dev/null || true;"
            "ss -Hltn '( sport >= 29500 and sport < 29600 ) or ( sport >= 12345 and sport < 12400 )'"
        )
        return {name: left for name in self.names if self.lab.is_on(name) and (left := self.sh(name, script))}


@contextmanager
def fresh_site(
    folder,
    hosts=3,
    suite="bookworm",
    wheels="none",
    kubelet=False,
    *,
    vm=False,
    pcie_root_port=False,
    iommu=False,
    preinstalled=(),
    **variables,
):
    guests = {"vm": vm, "pcie_root_port": pcie_root_port, "iommu": iommu, "preinstalled": preinstalled}
    try:
        site = Site(labs.up(hosts, suite, wheels=wheels, kubelet=kubelet, **guests), folder)
        site.configure(**variables)
        yield site
    finally:
        labs.down()


def assert_trained(done, ranks, nodes):
    """Every rank ran where its label says and ended with the same weights, and the loss fell."""
    ends = WEIGHTS.findall(done.out)
    assert sorted(int(rank) for _, rank, _, _ in ends) == list(range(ranks)), repr(done)
    assert {int(size) for _, _, size, _ in ends} == {ranks}
    assert sorted({node for node, *_ in ends}) == nodes
    assert len({weights for *_, weights in ends}) == 1
    losses = [float(loss) for loss in re.findall(r"rank 0\] step \d+ loss (\S+)", done.out)]
    assert losses[-1] < losses[0]
    return ends[0][3]


def read_until(process, text, times=1):
    seen = []
    while sum(text in line for line in seen) < times:
        seen.append(process.stdout.readline())
        assert seen[-1], f"it ended before saying {text!r}:\n{''.join(seen)}{process.stderr.read()}"
    return "".join(seen)


def small_images(site):
    """Settings for a cluster that bootstraps in seconds, on an image that has only a shell."""
    (site.folder / "image").mkdir(exist_ok=True)
    (site.folder / "image/Dockerfile").write_text("FROM registry:3\nRUN echo one > /version\n")
    return {"registry_image": f"docker-archive:{site.lab.image_archive('registry')}", "train_image": "build:image"}
