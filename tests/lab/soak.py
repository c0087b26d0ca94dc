"""A seeded series of faults under a training run on five hosts. The soak test and its benchmark share it.

The run is observed only through a file that its ranks append to, so nobody runs a gpufab command meanwhile.
"""

import collections
import json
import random
import time
from dataclasses import dataclass

from provision.config.shipped import TRAINER
from provision.lab.waiting import wait_until
from tests.lab.harness import WEIGHTS
from tests.standins import plant_gpus, vendor_repositories
from tests.standins.xids import plant_xid

SEED = 1
HOSTS, RANKS = 5, 3
STEP_SECONDS = 0.3
CALM_STEPS = 50  # between a recovery and the next fault
ARGUMENTS = ("--steps", "2000", "--checkpoint-every", "20")
KINDS = ["kill"] * 8 + ["power off"] * HOSTS + ["partition"] * 5 + ["xid", "power cut"]
# The example, slowed to the pace of a real model until the file `hurry` exists.
SCRIPT = f"""
import os, signal, socket, sys, time
import ddp, training
folder, batch, began, first = os.environ["SOAK"], training._batch, time.time(), []
def paced(ranks, step):
    first.append(step)
    if not os.path.exists(folder + "/hurry"):
        if step > first[0]:
            with open(folder + "/steps", "a") as file:
                file.write(f"{{time.time()}} {{began}} {{socket.gethostname()}} {{ranks.rank}} {{step - 1}}\\n")
        time.sleep({STEP_SECONDS})
    return batch(ranks, step)
training._batch = paced
signal.signal = lambda *_: None  # or a rank that waits for a dead peer outlasts SIGTERM, which costs torchrun 30 s
sys.exit(ddp.main())
"""
FILES = {"soak.py": SCRIPT, **{name: (TRAINER / name).read_text() for name in ("ddp.py", "training.py")}}
EVENTS = "events.jsonl"
_REPORT_SECONDS = 150  # a node reports that it has lost power at its second health check after the boot


def bootstrap(site):
    """Each host gets one stand-in GPU. Storage and time-outs keep their defaults."""
    vendors = vendor_repositories(site.lab)
    for name in site.names:
        plant_gpus(site.lab, name, 1)
    (site.lab.shared / EVENTS).write_text("")
    (site.lab.shared / EVENTS).chmod(0o666)
    site.configure(
        slots=None,
        nvidia_repository=vendors.nvidia_url,
        nvidia_key_fingerprint=vendors.fingerprint,
        train_image="build:image",
        notify_command=f"cat >> /mnt/shared/{EVENTS}",
    )
    wheels = f"--index-url {site.lab.url}/simple --trusted-host {site.lab.url.split('/')[2]}"
    site.write("image/Dockerfile", f"FROM python:3.11-slim-bookworm\nRUN pip install --no-cache-dir {wheels} torch\n")
    site.bootstrap()
    for name, text in FILES.items():
        site.write(name, text)


def folder_for(site, name):
    folder = site.lab.shared / name
    folder.mkdir()
    folder.chmod(0o777)
    (folder / "steps").touch()
    (folder / "steps").chmod(0o666)
    return folder


def train_flags(folder):
    """torch's build for CPUs cannot use the stand-in GPUs."""
    variables = ("--env", f"SOAK=/mnt/shared/{folder.name}", "--env", "CUDA_VISIBLE_DEVICES=-1")
    return ("--np", RANKS, "--script", "soak.py", "--mount", "/mnt/shared", *variables)


@dataclass(frozen=True)
class Step:
    time: float
    process_began: float
    node: str
    rank: int
    number: int


@dataclass
class Fault:
    kind: str
    node: str  # empty for a power cut
    hit_the_run: bool
    time: float
    seconds: float | None = None  # until the next step; None if none came


class Soak:
    def __init__(self, site, folder):
        self._site = site
        self._folder = folder
        self._random = random.Random(SEED)
        self._steps = []
        self._offset = 0
        self._never_off = list(site.names)
        self._kinds = self._random.sample(KINDS, len(KINDS))

    def steps(self):
        """Every rank's steps so far."""
        with (self._folder / "steps").open() as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith("\n"):
                    break
                at, began, node, rank, number = line.split()
                self._steps.append(Step(float(at), float(began), node, int(rank), int(number)))
                self._offset += len(line)
        return self._steps

    def faults(self, most_seconds):
        """Yields each fault once it is over. Stops early if the run does not come back even after the fault."""
        if not self._train_calmly(300):
            return
        for kind in self._kinds:
            fault = self._strike(kind)
            if fault.hit_the_run:
                self._await_restart(fault, most_seconds)
            self._undo(fault)
            is_alive = self._train_calmly(most_seconds)
            if fault.hit_the_run and is_alive:
                self._await_restart(fault, 0)
            print(f"  {fault}", flush=True)
            yield fault
            if not is_alive:
                return

    def _nodes(self):
        return sorted({step.rank: step.node for step in self.steps()}.values())

    def _strike(self, kind):
        site, nodes = self._site, self._nodes()
        victim = self._random.choice(nodes)
        if kind == "power off":  # each host once, and if possible while it trains
            victim = min(self._never_off, key=lambda name: name not in nodes)
            self._never_off.remove(victim)
        if kind == "xid":
            plant_xid(site.lab, victim, 79)
        fault = Fault(kind, "" if kind == "power cut" else victim, victim in nodes, time.time())
        if kind in ("kill", "xid"):  # a real Xid 79 ends the program
            site.sh(victim, "pkill -KILL -f -- '[-]u soak.py'")
        elif kind == "partition":
            site.lab.partition(victim)
        elif kind == "power off":
            site.lab.power_off(victim)
        else:
            for name in site.names:
                site.lab.power_off(name)
            for name in self._random.sample(site.names, HOSTS):
                site.lab.power_on(name)
        return fault

    def _await_restart(self, fault, seconds):
        def first_step():
            return next((step for step in self.steps() if step.process_began > fault.time), None)

        wait_until(first_step, seconds=seconds)
        if step := first_step():
            fault.seconds = step.time - fault.time

    def _undo(self, fault):
        if fault.kind == "partition":
            self._site.lab.partition(fault.node, healed=True)
        elif fault.kind == "power off":
            self._site.lab.power_on(fault.node)
            self._site.wait_for(fault.node, "docker ps")

    def _train_calmly(self, most_seconds):
        enough = len(self.steps()) + CALM_STEPS * RANKS
        return wait_until(lambda: len(self.steps()) >= enough, seconds=most_seconds)


def under_gpufab(site, most_seconds):
    """Run a detached job through all faults, and check its result and the reports. Returns the faults and its steps."""
    folder = folder_for(site, "gpufab")
    job = site.submit(*train_flags(folder), "--max-restarts", "40", "--", *ARGUMENTS)
    run = Soak(site, folder)
    faults = list(run.faults(most_seconds))
    steps = list(run.steps())
    hits = [fault for fault in faults if fault.hit_the_run]
    assert len(faults) == len(KINDS) >= 20, site.run("gpufab", "logs", job, code=None).out
    assert all(fault.seconds for fault in hits)
    (xid,) = (fault for fault in faults if fault.kind == "xid")
    after_xid = [step for step in steps if step.process_began > xid.time]
    assert xid.node not in {step.node for step in after_xid[:CALM_STEPS]}

    (folder / "hurry").touch()
    disturbed = site.run("gpufab", "logs", "-f", job).out
    undisturbed = site.run("gpufab", "train", *train_flags(folder), "--", *ARGUMENTS).out
    assert _weights(disturbed) == _weights(undisturbed)
    assert site.jobs()[job]["attempt"] == len(hits) + 1
    _check_reports(site, faults)
    return faults, steps


def _weights(text):
    (digest,) = {digest for *_, digest in WEIGHTS.findall(text)}
    return digest


def _reported(site):
    """The nodes at fault, by kind and id. An event may be delivered more than once."""
    events = collections.defaultdict(dict)
    for event in map(json.loads, (site.lab.shared / EVENTS).read_text().splitlines()):
        events[event["kind"]][event["id"]] = event["node"]
    return events


def _outages(events):
    by_id = {**events["node-down"], **events["node-cut-off"], **events["node-restarted"]}
    return collections.Counter(by_id.values())


def _check_reports(site, faults):
    (cut,) = (fault for fault in faults if fault.kind == "power cut")
    # A node that loses power again before it could report is covered by the power cut's event.
    required = {f.node for f in faults if f.kind == "power off" and not 0 < cut.time - f.time < 2 * _REPORT_SECONDS}
    # A partition is an outage too if it lasts for two health checks.
    possible = collections.Counter(fault.node for fault in faults if fault.kind in ("power off", "partition"))

    def are_all_in():
        events = _reported(site)
        return events["power-cut"] and required <= _outages(events).keys()

    wait_until(are_all_in, seconds=2 * _REPORT_SECONDS)
    events = _reported(site)
    print(dict(events), flush=True)
    assert are_all_in()
    assert _outages(events) <= possible
    assert len(events["job-restarted"]) == sum(fault.hit_the_run for fault in faults)
    assert len(events["power-cut"]) == 1
    quarantined = [*events["gpu-down"].values(), *events["node-quarantined"].values()]
    assert quarantined == [fault.node for fault in faults if fault.kind == "xid"]
    assert [events[kind] for kind in ("job-lost", "job-failed", "job-shrunk")] == [{}] * 3
