"""The order of `upgrade` and `reboot`, against nodes that exist only in memory and that refuse an unsafe step."""

import copy
import dataclasses
import itertools
from types import SimpleNamespace

import pytest

from provision.config.access import Access
from provision.engine.context import RunContext
from provision.events import Result
from provision.maintenance.options import Options
from provision.maintenance.roll import Roll
from provision.shared.clock import Clock
from provision.shared.errors import GpufabError
from provision.ssh import UnreachableError
from provision.ssh.fleet import Fleet

NAMES = ["node1", "node2", "node3"]
OURS = "ours"
NEVER = 10**9


class Killed(BaseException):
    pass


class InstantClock(Clock):
    now = 0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def start_thread(self, work):
        work()
        return SimpleNamespace(join=lambda: None)


@dataclasses.dataclass
class Machine:
    packages: dict = dataclasses.field(default_factory=lambda: {"tool": "2"})
    asks_for_reboot: bool = True
    reboot_reason: str = ""
    boots: int = 0
    drain: str = ""
    job_seconds: int = 0  # its job ends at this time
    others: tuple = ()
    services: tuple = ()
    progress: dict = dataclasses.field(default_factory=dict)
    is_installing: bool = False
    install_code: int = 0
    after_reboot: str = ""  # Docker's problem then
    is_lost_at_reboot: bool = False
    blocker: str = ""
    kernel_without_driver: str = ""


class Cluster:
    """It has the methods of `Nodes`."""

    def __init__(self, **machines):
        self.names = NAMES
        self.machines = {name: Machine(**machines.get(name, {})) for name in NAMES}
        self.clock = InstantClock()
        self.changes = []

    def timeout(self, name):
        return 900

    def reboot_blocker(self, name):
        return self.machines[name].blocker

    def status(self, name):
        machine = self.machines[name]
        return {
            "progress": copy.deepcopy(machine.progress),
            "boot": str(machine.boots),
            "reboot_reason": machine.reboot_reason,
            "kernel_without_driver": machine.kernel_without_driver,
            "services": list(machine.services),
            "has_exports": False,
        }

    def save_progress(self, name, **changes):
        machine = self.machines[name]
        machine.progress = {key: value for key, value in (machine.progress | changes).items() if value}

    def drain(self, name, is_needed):
        self.machines[name].drain = self.machines[name].drain or OURS

    def undrain(self, name):
        machine = self.machines[name]
        if machine.drain == OURS:
            assert not machine.is_installing
            assert "before" not in machine.progress
            machine.drain = ""

    def cordon(self, names):
        pass

    uncordon = cordon

    def pods(self):
        return []

    def workloads(self, name, is_needed):
        machine = self.machines[name]
        claims = ["a"] if self.clock.now < machine.job_seconds else []
        return {"statuses": {}, "claims": claims, "slurm_jobs": [], "others": machine.others, "inhibitors": []}

    def plan_upgrade(self, name, check):
        machine = self.machines[name]
        assert check or not machine.is_installing
        reason = "for tool" if check and machine.packages and machine.asks_for_reboot else ""
        return {"packages": machine.packages, "kept_back": [], "source_errors": [], "reboot_reason": reason}

    def _change(self, name, what):
        for other in NAMES if self.machines[name].services else [name]:
            assert self.machines[other].drain
            assert self.clock.now >= self.machines[other].job_seconds
        assert not self.machines[name].is_installing
        self.changes.append(f"{what} {name}")

    def start_install(self, name, summary):
        self._change(name, "install")
        self.machines[name].is_installing = True

    def wait_for_install(self, name):
        machine = self.machines[name]
        if machine.is_installing and machine.packages and not machine.install_code:
            machine.packages = {}
            machine.reboot_reason = "for tool" if machine.asks_for_reboot else ""
        machine.is_installing = False
        return {"is_running": False, "exit_code": machine.install_code, "output": "E: broken"}

    def reboot(self, name, boot, reason, force):
        self._change(name, "reboot")
        machine = self.machines[name]
        machine.boots += 1
        machine.reboot_reason = ""
        if machine.is_lost_at_reboot:
            raise UnreachableError("the node did not come back")

    def condition(self, name):
        machine = self.machines[name]
        checks = {"docker": machine.after_reboot if machine.boots else "", "nfs-server": "it is inactive"}
        return {"checks": checks, "faults": {"slowdown gpu0": "it is hot"}}

    def gpu_problem(self, name):
        return ""

    def each(self, field):
        return [getattr(machine, field) for machine in self.machines.values()]


class Mortal:
    """The connections of a controller that is killed after some requests."""

    def __init__(self, cluster, requests):
        self.names = cluster.names
        self._cluster = cluster
        self._requests = requests

    def __getattr__(self, method):
        self._requests -= 1
        if self._requests < 0:
            raise Killed
        return getattr(self._cluster, method)


@pytest.fixture
def roll(make_fleet, monkeypatch):
    fleet = make_fleet()
    monkeypatch.setattr(Fleet, "connector", lambda *_, **__: None)

    def roll(cluster, verb="upgrade", selected=NAMES, reachable=NAMES, size=1, requests=NEVER, **flags):
        """Returns the statuses of each node's results."""
        events = []
        options = Options(with_packages=verb == "upgrade", **flags)
        context = RunContext(fleet, Access(), selected, events.append, check=options.check, clock=cluster.clock)
        rolling = Roll(context, Mortal(cluster, requests), options, move=None)
        if options.abort:
            rolling.abort(reachable)
        else:
            rolling.run(reachable, size)
        results = [event for event in events if isinstance(event, Result)]
        return {name: [one.status for one in results if one.node == name] for name in selected}

    return roll


def busy_cluster():
    return Cluster(node1={"services": ["has the registry"]}, node2={"drain": "new fans"}, node3={"job_seconds": 50})


def test_nodes_go_in_turn_after_their_jobs_and_a_server_goes_last(roll):
    cluster = busy_cluster()
    assert roll(cluster) == {name: ["changed", "changed", "ok"] for name in NAMES}
    assert cluster.changes == [f"{step} node{n}" for n in (2, 3, 1) for step in ("install", "reboot")]
    assert (cluster.each("drain"), cluster.each("progress")) == (["", "new fans", ""], [{}, {}, {}])


def test_only_what_is_needed_is_done(roll):
    cluster = Cluster(
        node1={"packages": {}, "job_seconds": NEVER},
        node2={"asks_for_reboot": False},
        node3={"packages": {}, "reboot_reason": "for an upgrade by hand"},
    )
    assert roll(cluster, timeout=0)["node1"] == ["skipped"]
    assert cluster.changes == ["install node2", "reboot node3"]


def test_a_batch_is_installed_together_but_never_with_a_server(roll):
    cluster = Cluster(node2={"services": ["exports /data"]})
    roll(cluster, size=3)
    assert cluster.changes[:4] == ["install node1", "install node3", "reboot node1", "reboot node3"]


def test_a_server_waits_for_jobs_outside_the_limit(roll):
    cluster = busy_cluster()
    roll(cluster, selected=["node1"])
    assert cluster.clock.now >= 50
    assert (cluster.each("boots"), cluster.each("drain")) == ([1, 0, 0], ["", "new fans", ""])


@pytest.mark.parametrize("verb", ["upgrade", "reboot"])
def test_a_run_that_is_killed_at_any_request_is_completed_by_the_next(roll, verb):
    for requests in itertools.count():
        cluster = busy_cluster()
        cluster.machines["node3"].job_seconds = 2
        try:
            roll(cluster, verb, requests=requests)
            break
        except Killed:
            # Once `reboot` has rebooted all nodes and begun to forget that, the next run is a new one.
            is_complete = verb == "reboot" and all(cluster.each("boots")) and not all(cluster.each("progress"))
            roll(cluster, verb, abort=is_complete)
        assert (cluster.each("drain"), cluster.each("progress")) == (["", "new fans", ""], [{}, {}, {}]), requests
        assert cluster.each("boots") == [1, 1, 1], requests
        assert verb == "reboot" or not any(cluster.each("packages"))
    assert requests > 50


@pytest.mark.parametrize(
    "fault",
    [
        {"after_reboot": "it is failed"},
        {"install_code": 100},
        {"is_lost_at_reboot": True},
        {"kernel_without_driver": "6.9"},
    ],
)
def test_the_first_bad_node_stays_drained_and_stops_the_roll(roll, fault):
    cluster = Cluster(node2=fault)
    results = roll(cluster)
    assert results["node2"][-1] in ("failed", "unreachable")
    assert (results["node3"], cluster.each("drain")) == (["blocked"], ["", OURS, ""])
    assert cluster.machines["node3"].packages

    for field in fault:
        setattr(cluster.machines["node2"], field, getattr(Machine(), field))
    roll(cluster)
    assert (cluster.each("boots"), cluster.each("drain")) == ([1, 1, 1], ["", "", ""])


def test_a_bad_node_also_stops_the_next_run_unless_it_is_left_out(roll):
    cluster = Cluster(node2={"after_reboot": "it is failed"})
    roll(cluster, selected=["node2"])
    assert roll(cluster) == {"node1": ["blocked"], "node2": ["failed"], "node3": ["blocked"]}
    with pytest.raises(GpufabError, match="node2"):
        roll(cluster, reachable=["node1", "node3"])
    roll(cluster, selected=["node1", "node3"])
    assert (cluster.each("boots"), cluster.each("drain")) == ([1, 1, 1], ["", OURS, ""])


def test_reboot_tries_a_node_again_that_failed_its_checks(roll):
    cluster = Cluster(node2={"after_reboot": "it is failed"})
    roll(cluster, "reboot")
    cluster.machines["node2"].after_reboot = ""
    roll(cluster, "reboot")
    assert cluster.each("boots") == [1, 2, 1]
    roll(cluster, "reboot")
    assert cluster.each("boots") == [2, 3, 2]


def test_a_bad_server_keeps_all_nodes_drained_until_the_run_is_given_up(roll):
    cluster = busy_cluster()
    cluster.machines["node1"].after_reboot = "it is failed"
    roll(cluster)
    assert cluster.each("drain") == [OURS, "new fans", OURS]
    roll(cluster, abort=True)
    assert (cluster.each("drain"), cluster.each("progress")) == (["", "new fans", ""], [{}, {}, {}])


def test_a_node_that_is_never_rebooted_still_gets_its_packages(roll):
    cluster = Cluster(node1={"blocker": "gpufab itself runs on it"})
    assert roll(cluster)["node1"] == ["changed", "deferred", "ok"]
    assert roll(cluster, "reboot")["node1"] == ["deferred"]
    assert (cluster.each("boots"), cluster.each("drain")) == ([0, 2, 2], ["", "", ""])


def test_a_timeout_ends_the_drain_and_force_skips_all_but_jobs(roll):
    cluster = Cluster(node1={"others": ["the container theirs"]}, node2={"job_seconds": NEVER})
    with pytest.raises(GpufabError, match="the container theirs"):
        roll(cluster, timeout=60)
    assert (cluster.changes, cluster.each("drain")) == ([], ["", "", ""])
    with pytest.raises(GpufabError, match="job a"):
        roll(cluster, timeout=60, force=True)
    assert (cluster.each("boots"), cluster.each("drain")) == ([1, 0, 0], ["", "", ""])


@pytest.mark.parametrize(("verb", "changes"), [("upgrade", [2, 1, 2]), ("reboot", [1, 1, 1])])
def test_check_reports_and_changes_nothing(roll, verb, changes):
    cluster = busy_cluster()
    cluster.machines["node2"].asks_for_reboot = False
    before = copy.deepcopy(cluster.machines)
    assert list(roll(cluster, verb, check=True).values()) == [["changed"] * count for count in changes]
    assert cluster.machines == before


def test_a_reboot_that_gave_up_does_not_make_a_later_one_skip_a_node(roll):
    cluster = Cluster(node1={"job_seconds": 100})
    with pytest.raises(GpufabError):
        roll(cluster, "reboot", timeout=0)
    roll(cluster)
    roll(cluster, "reboot")
    assert cluster.each("boots") == [2, 2, 2]
