"""The policy that bootstrap works out, and what a user's inventory makes of it. The nodes are stand-ins."""

import base64
import dataclasses
import json
import threading
import types

import pytest

from provision.config import inventory
from provision.config.access import Access
from provision.config.inventory import Login
from provision.config.inventory.starting import parse_login
from provision.config.member_inventory import render_member_inventory
from provision.config.policy import Policy
from provision.config.site import job_mounts
from provision.config.slots import job_host
from provision.config.stamps import Stamp, removed_hosts, suspended_hosts
from provision.engine import policy as engine
from provision.engine.bootstrap import Options, describe
from provision.jobs.ssh.client import JobClient
from provision.shared import paths
from provision.shared.clock import SYSTEM_CLOCK
from provision.shared.disk import record_text
from provision.shared.errors import GpufabError, InputError
from provision.shared.protocol.call import Call
from provision.shared.protocol.cluster import Cluster
from provision.ssh import UnreachableError
from provision.ssh.fleet import Fleet
from provision.ssh.reconcile import reconcile

HOSTS = "node1=1 node2=2 node3=3"


def key(word):
    return "ssh-ed25519 " + base64.b64encode(word.encode()).decode()


class Machine:
    """A node, and the session to it."""

    def __init__(self, address):
        self.host_key = key(address)
        self.connection = self
        self.files = {}
        self.is_up = True
        self.logins = 0
        self.requests = []

    def record(self, path):
        return json.loads(self.files.get(path, "{}"))

    def call(self, call, *_):
        self.requests.append(call.method)
        if call.method == "policy":
            return self.record(paths.POLICY_RECORD)
        return {**self.record(paths.POLICY_STAMP), "removed_serial": self.record(paths.REMOVED_RECORD).get("serial", 0)}

    def close(self):
        pass


class World:
    def __init__(self, directory, facts):
        self.directory = directory
        self.facts = facts
        self.machines = {number: Machine(f"192.0.2.{number}") for number in range(1, 6)}
        self.warnings = []

    def fleet(self, owner, hosts, variables):
        lines = [
            f"{name} ansible_host=192.0.2.{number}" for name, number in (word.split("=") for word in hosts.split())
        ]
        path = self.directory / f"{owner}.ini"
        path.write_text("\n".join([*lines, "[all:vars]", *variables.split()]))
        self.warnings.clear()
        return Fleet(inventory.load(path))

    def machine(self, login):
        return self.machines[int(login.address.rpartition(".")[2])]

    def emit(self, notice):
        self.warnings.append(notice.message)

    def bootstrap(self, variables="", hosts=HOSTS, limit=None, remove=""):
        fleet = self.fleet("admin", hosts, variables)
        cluster = describe(fleet, Options(limit=limit, remove=remove))
        if remove:
            cluster = dataclasses.replace(cluster, removed_record=record_text({"serial": 1, "nodes": [remove]}))
        for node in cluster.nodes:
            machine = self.machine(fleet.logins[node.name])
            if machine.is_up:
                node.known, node.files, fleet.sessions[node.name] = self.facts, machine.files, machine
        context = types.SimpleNamespace(
            fleet=fleet, connector=fleet.connector(Access()), clock=SYSTEM_CLOCK, emit=self.emit
        )
        cluster = engine.update(cluster, context, remove)
        for node in cluster.nodes:
            if node.selected and node.known:
                node.files.update({path: "".join(parts) for path, parts in cluster.policy_files(node.name).items()})
                node.files[paths.REMOVED_RECORD] = cluster.removed_record or "{}"
        return Policy.parse(json.loads("".join(cluster.policy_files(cluster.nodes[0].name)[paths.POLICY_RECORD])), "")

    def start_session(self, connector, label, login, timeout):
        machine = self.machine(login)
        machine.logins += 1
        if not machine.is_up:
            raise UnreachableError("no route")
        labels = connector.route(login).labels(label)
        connector.pins.presented[label] = machine.host_key
        connector.pins.check(labels, machine.host_key)
        connector.pins.pin(labels, machine.host_key)
        return machine

    def connect(self, variables="", hosts=HOSTS):
        fleet = self.fleet("member", hosts, variables)
        fleet.start_session = self.start_session
        reconcile(fleet, Access(), self.emit)
        return JobClient(fleet, Access(), self.emit)


@pytest.fixture
def world(tmp_path, make_facts, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return World(tmp_path, make_facts())


def answering(client):
    return list(client.ask(client.fleet.settings, lambda _: Call(Cluster.stamp))[0])


def test_the_serial_rises_only_with_the_content(world):
    first = world.bootstrap()
    assert world.bootstrap("train_on_end=true ssh_connect_timeout=3") == first
    world.machines[3].is_up = False
    assert world.bootstrap() == first
    changed = world.bootstrap("slots=0")
    assert (changed.serial, changed.nodes[2].slots, changed.nodes[2].host_keys) == (2, 0, first.nodes[2].host_keys)


def test_no_secret_is_stored(world):
    world.bootstrap("ansible_password=hunter2 train_on_end=hunter2 proxy=http://a:hunter2@proxy:3128")
    assert "hunter2" not in str(world.machines[1].files)


def test_a_limited_bootstrap_changes_only_its_nodes_and_users_get_the_newest_copy(world):
    world.bootstrap("slots=4")
    world.bootstrap("slots=1", limit="node3")
    for machine in world.machines.values():
        machine.requests.clear()
    assert [job_host(own).slots for own in world.connect().fleet.settings.values()] == [4, 4, 1]
    assert [number for number, machine in world.machines.items() if "policy" in machine.requests] == [3]


def test_the_queue_stays_on_its_node_until_it_is_moved(world):
    world.bootstrap()
    assert world.bootstrap(hosts="node2=2 head=1 node3=3").queue == "head"
    world.machines[1].files.clear()  # reinstalled
    assert (world.bootstrap(hosts="node2=2 head=1 node3=3").queue, world.warnings) == ("head", [])
    assert world.connect(hosts="node3=3 node1=1").queue_node == "head"
    assert world.bootstrap("train_queue_node=node3").queue == "node3"
    assert "the queue moves" in world.warnings[0]
    with pytest.raises(InputError, match="train_queue_node"):
        world.bootstrap("train_queue_node=node9")


def test_a_copied_disk_is_a_new_node(world):
    first = world.bootstrap()
    world.machines[4].files.update(world.machines[1].files)
    second = world.bootstrap(hosts=f"node4=4 {HOSTS}")
    assert [node.id for node in second.nodes[1:]] == [node.id for node in first.nodes]
    assert (second.nodes[0].former_names, second.nodes[0].since) == ([], 2)


def test_omitted_settings_are_the_clusters(world):
    mounts = 'site_mounts=[{"path":"/data","source":"a:/b","jobs":True,"options":["ro"]}]'
    world.bootstrap(f"workspace_dir=/big slots=2 train_max_time=2h train_group=node2 cluster_roles=site {mounts}")
    fleet = world.connect().fleet
    host = job_host(fleet.settings["node2"])
    assert (host.workspace_dir, host.slots, fleet.first.duration("train_max_time")) == ("/big", 2, 7200)
    assert job_mounts(list(fleet.settings.values()), []) == [("/data", "/data", "readonly")]
    assert (fleet.training_nodes(), world.warnings) == (["node2"], [])


def test_an_inventory_narrows_without_a_warning(world):
    world.bootstrap("slots=4 train_exclude_gpus=0 train_max_time=2h")
    own = "slots=1 train_exclude_gpus=0,1 train_max_time=1h train_idle_timeout=60 train_stop_grace=5"
    fleet = world.connect(own, hosts="node2=2").fleet
    host = job_host(fleet.settings["node2"])
    assert (host.slots, host.excluded_gpus, fleet.training_nodes(), world.warnings) == (1, ["0", "1"], ["node2"], [])
    assert [fleet.first.duration(f"train_{name}") for name in ("max_time", "idle_timeout", "stop_grace")] == [
        3600,
        60,
        5,
    ]


def test_anything_wider_is_overridden_in_one_warning(world):
    world.bootstrap("slots=0 train_exclude_gpus=0 train_max_time=2h")
    fleet = world.connect("slots=4 train_exclude_gpus=1 train_max_time=0 workspace_dir=/mine", f"new=4 {HOSTS}").fleet
    host = job_host(fleet.settings["node1"])
    assert (host.slots, host.excluded_gpus, host.workspace_dir) == (0, ["0", "1"], "/home/python_projects")
    assert (fleet.first.duration("train_max_time"), fleet.training_nodes()) == (7200, ["node1", "node2", "node3"])
    (warning,) = world.warnings
    assert all(word in warning for word in ("slots", "train_exclude_gpus", "train_max_time", "workspace_dir", "new"))


def test_without_a_policy_the_inventory_decides(world):
    client = world.connect("slots=3", hosts="b=2 a=1")
    assert (client.queue_node, client.fleet.training_nodes(), client.fleet.first.number("slots")) == (
        "b",
        ["b", "a"],
        3,
    )


def test_the_users_names_and_former_names_lead_to_the_node(world):
    world.bootstrap()
    world.bootstrap(hosts="node1=1 node2=2 gpu3=3")
    world.machines[2].is_up = False
    fleet = world.connect(hosts="c=3 b=2 a=1").fleet
    assert (list(fleet.settings), world.warnings) == (["node1", "node2", "gpu3"], [])
    assert fleet.training_nodes("b,gpu3") == ["node2", "gpu3"]
    assert [fleet.node_name(name) for name in ("c", "node3")] == ["gpu3", "gpu3"]


def test_swapped_names_mean_what_the_cluster_means(world):
    world.bootstrap()
    client = world.connect(hosts="node1=2 node2=1 node3=3")
    client.close_sessions()
    assert client.call("node1", Call(Cluster.stamp))["name"] == "node1"
    assert "names" in world.warnings[0]


def test_a_node_that_the_inventory_lacks_is_asked_and_is_used_if_it_is_new(world):
    world.bootstrap()
    world.bootstrap(hosts=f"{HOSTS} node4=4")
    client = world.connect("cluster_policy_serial=1", hosts="node2=2 node3=3")
    assert answering(client) == ["node1", "node2", "node3", "node4"]
    assert (client.fleet.training_nodes(), world.warnings) == (["node2", "node3", "node4"], [])
    world.machines[4].host_key = key("another machine")
    assert "node4" not in answering(world.connect(hosts="node2=2"))


def test_each_node_is_logged_in_to_once_even_if_it_is_dead(world):
    world.bootstrap()
    world.machines[3].is_up = False
    assert answering(world.connect()) == ["node1", "node2"]
    assert [world.machines[number].logins for number in (1, 2, 3)] == [1, 1, 1]


def test_a_silent_node_does_not_hold_up_the_others(world, monkeypatch):
    world.bootstrap()
    released = threading.Event()
    monkeypatch.setattr(world.machines[3], "call", lambda *_: released.wait() and {})
    monkeypatch.setattr("provision.ssh.reconcile._GRACE_SECONDS", 0)
    assert world.connect().call("node1", Call(Cluster.stamp))["name"] == "node1"
    released.set()


def test_a_removed_node_is_neither_believed_nor_used(world):
    world.bootstrap()
    world.bootstrap(remove="node3")
    removed = world.machines[3]
    stamp = {**removed.record(paths.POLICY_STAMP), "name": "other", "serial": 99, "removed": {"node1": [], "node2": []}}
    removed.files[paths.POLICY_STAMP] = json.dumps(stamp)
    for _ in range(2):
        client = world.connect(hosts="mine=3 node1=1 node2=2")
        assert (answering(client), len(world.warnings)) == (["node1", "node2"], 1)
    for name in ("mine", "node3"):
        with pytest.raises(UnreachableError, match="removed"):
            client.call(name, Call(Cluster.stamp))
    assert (removed.logins, removed.requests) == (1, ["stamp"])


def test_a_suspended_node_is_neither_believed_nor_used(world):
    world.bootstrap()
    suspension = {"suspended": {"node3": []}}
    claims = {"serial": 99, "removed": {"node1": []}, "suspended": {"node2": []}}
    for number, fields in ((1, suspension), (2, suspension), (3, claims)):
        machine = world.machines[number]
        machine.files[paths.POLICY_STAMP] = json.dumps(machine.record(paths.POLICY_STAMP) | fields)
    client = world.connect()
    assert (answering(client), world.warnings) == (["node1", "node2"], [])
    with pytest.raises(UnreachableError, match="suspended"):
        client.call("node3", Call(Cluster.stamp))
    assert (world.machines[3].logins, world.machines[3].requests) == (1, ["stamp"])


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        ({"a": (1, "c"), "b": (1, "c"), "c": (9, "")}, "c"),  # c cannot reinstate itself
        ({"a": (1, "c"), "c": (1, "c")}, "c"),  # the timer has told it
        ({"a": (2, ""), "b": (1, "c"), "c": (2, "")}, ""),  # b was down when c was reinstated
    ],
)
def test_which_hosts_count_as_suspended(records, expected):
    stamps = {
        host: Stamp(suspended={name: [] for name in names}, removed_serial=serial)
        for host, (serial, names) in records.items()
    }
    assert suspended_hosts(stamps, dict.fromkeys("abc", ())) == set(expected)


def test_an_inventory_of_only_a_removed_node_is_refused(world):
    world.bootstrap()
    world.bootstrap(remove="node3")
    with pytest.raises(GpufabError, match="removed"):
        world.connect(hosts="node3=3")


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        ({"a": (1, "c"), "b": (0, ""), "c": (0, "")}, "c"),  # b was down during the removal
        ({"a": (2, ""), "b": (1, "c"), "c": (2, "")}, ""),  # b was down during the readmission
        ({"a": (1, "c"), "b": (1, "c"), "c": (9, "")}, "c"),  # c cannot readmit itself
        ({"a": (1, "c"), "c": (9, "a")}, "ac"),  # one word against another
    ],
)
def test_which_hosts_count_as_removed(records, expected):
    stamps = {
        host: Stamp(removed={name: [] for name in names}, removed_serial=serial)
        for host, (serial, names) in records.items()
    }
    assert removed_hosts(stamps, dict.fromkeys("abc", ())) == set(expected)


def test_a_new_host_key_is_accepted_only_once_the_policy_has_it(world):
    world.bootstrap()
    world.connect()
    world.machines[2].host_key = key("reinstalled")
    assert answering(world.connect()) == ["node1", "node3"]
    world.bootstrap()
    assert (answering(world.connect()), len(world.warnings)) == (["node1", "node2", "node3"], 1)
    assert key("reinstalled") in (world.directory / "member.known_hosts").read_text()
    world.connect()
    assert world.warnings == []


@pytest.mark.parametrize(
    "change",
    [
        {"name": "a b"},
        {"address": "-oProxyCommand=id"},
        {"login_address": "{{ 1 }}"},
        {"port": "22"},
        {"host_keys": [key("a") + "\n* " + key("b")]},
        {"settings": []},
    ],
)
def test_a_policy_with_a_bad_value_is_refused(world, change):
    raw = json.loads(json.dumps(world.bootstrap().raw()))
    raw["nodes"][1].update(change)
    with pytest.raises(GpufabError, match="damaged"):
        Policy.parse(raw, "node1")


def written_inventory(world, policy):
    logins = {node.name: Login(node.address, 22, "ann", ssh_args=("-J", "ann@gate")) for node in policy.nodes}
    path = world.directory / "inventory.yml"
    path.write_text(render_member_inventory(policy, logins))
    return inventory.load(path).hosts


def test_a_members_inventory_says_only_how_to_log_in(world):
    hosts = written_inventory(world, world.bootstrap("slots=2 workspace_dir=/big", hosts="no=1 007=2"))
    assert [host.name for host in hosts] == ["no", "007"]
    assert hosts[1].login() == Login("192.0.2.2", None, "ann", ssh_args=("-J", "ann@gate"))
    assert [name for name in hosts[1].names() if not name.startswith("ansible_")] == ["cluster_policy_serial"]


def test_text_from_a_node_stays_text_in_a_members_inventory(world):
    policy = world.bootstrap("cluster_roles=kubernetes")
    text = "/{{ 6 * 7 }}\nansible_ssh_common_args: x"
    policy.nodes[0].settings["workspace_dir"] = text
    host = written_inventory(world, policy)[0]
    assert (host.get("workspace_dir"), host.get("cluster_roles")) == (text, ["kubernetes"])


def test_the_node_to_join_and_its_jump_hosts():
    assert parse_login("ann@[2001:db8::1]:2222", "a, me@b:22") == Login(
        "2001:db8::1", 2222, "ann", ssh_args=("-J", "a,me@b:22")
    )
    for node, jump in [("", ""), ("a=b", ""), ("ann:secret@a", ""), ("a", "-oProxyCommand"), ("a", "b,")]:
        with pytest.raises(InputError):
            parse_login(node, jump)
