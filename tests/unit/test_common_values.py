"""What all nodes are sent is computed once, travels only when a node lacks it, and arrives unchanged."""

import contextlib
import dataclasses
import json
import os
import sys
import types

import pytest

from provision.config import inventory
from provision.engine import policy
from provision.engine.bootstrap import Options, choose_roles, describe, phases_of
from provision.engine.common_values import MIN_BYTES, Offered, common
from provision.engine.model import find_placeholder, placeholder
from provision.engine.plan import messages, plan_all
from provision.node import channel
from provision.node import common_values as on_node
from provision.node.converge import parse, serialize
from provision.node.resources.base import Resource
from provision.role import Block, FirewallPeers, Keep
from provision.shared.protocol.call import Call
from provision.shared.protocol.exchange import exchange
from provision.shared.protocol.provisioning import Provisioning
from provision.ssh.fleet import Fleet

LINES = [f"line {number}" for number in range(MIN_BYTES // 5)]


@pytest.fixture
def receive(tmp_path, monkeypatch):
    """Send items as a node receives them. Returns its resources, and how many values it has downloaded."""
    monkeypatch.setattr(on_node, "DIRECTORY", str(tmp_path / "common"))

    def receive(items, may_write=True):
        offered, downloads = Offered(), []
        request = json.loads(json.dumps([offered.by_reference(item) for item in items]))
        assert all(len(json.dumps(item["fields"])) < MIN_BYTES + 1000 for item in request)

        def download(upload, digest):
            downloads.append(digest)
            return offered.upload(digest)

        on_node.fill_in(request, types.SimpleNamespace(download=download), may_write)
        return [item.resource for item in parse(request)], len(downloads)

    return receive


def block(lines, path="/file"):
    return {"role": "r", "needs": [], **serialize(Block(path, "b", common("lines", lines)))}


def test_a_value_is_downloaded_only_if_the_copy_differs(receive, tmp_path):
    def downloads(lines):
        (resource,), count = receive([block(lines)])
        assert resource.lines == lines
        return count

    assert [downloads(LINES), downloads(LINES), downloads([*LINES, "new"]), downloads(LINES)] == [1, 0, 1, 1]
    (copy,) = (tmp_path / "common").iterdir()
    assert (copy.stat().st_mode & 0o777, copy.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    copy.write_text('["damaged"]')
    assert [downloads(LINES), downloads(LINES)] == [1, 0]


def test_no_copy_is_kept_under_check_or_of_a_small_value(receive, tmp_path):
    assert receive([block(LINES)], may_write=False)[1] == 1
    assert receive([block(["a"])])[1] == 0
    assert not (tmp_path / "common").exists()


def test_a_copy_that_cannot_be_written_fails_nothing(receive, tmp_path):
    (tmp_path / "common").touch()
    assert receive([block(LINES)])[0][0].lines == LINES


def test_a_missing_file_is_still_found():
    assert find_placeholder(common("lines", [*LINES, placeholder("node2", "/key")])).groups() == ("node2", "/key")


@pytest.mark.parametrize("wants_diff", [False, True])
def test_a_real_agent_asks_for_the_value(tmp_path, wants_diff):
    offered, events = Offered(), []
    item = offered.by_reference(block([*LINES, Keep("x", "kept")], str(tmp_path / "file")))
    settings = {"check": True, "force": False, "diff": wants_diff, "operator": "", "confirm_seconds": 0}
    with contextlib.closing(channel.Channel(channel.local_agent_argv(), 600)) as line:
        line.load_agent()
        for call in (
            Call(Provisioning.facts, files=[], run_options=settings, timeout=600),
            Call(Provisioning.converge, items=[item], files=[]),
        ):
            uploads = {"common": offered.upload}
            exchange(call, write=line.write, read_frame=line.read_frame, uploads=uploads, on_event=events.append)
    (result,) = events
    assert result["status"] == "changed"
    assert result["diff"].splitlines()[4:-1] == ([f"+{line}" for line in (*LINES, "kept")] if wants_diff else [])


def test_a_node_does_not_open_its_firewall_to_itself():
    machine = types.SimpleNamespace(state=types.SimpleNamespace(get=lambda *_: None))
    assert FirewallPeers({"a": ["192.0.2.1"], "b": ["192.0.2.2"]}, own="a")._peers(machine) == {"b": ["192.0.2.2"]}


@pytest.fixture
def planner(tmp_path, role_loader, make_facts):
    """A cluster of this size with the default roles, and a function that plans all phases of a node."""

    def planner(size):
        (tmp_path / "inventory.ini").write_text(f"node[1:{size}]\n[all:vars]\ntrain_image=image:1\n")
        fleet = Fleet(inventory.load(tmp_path / "inventory.ini"))
        cluster = describe(fleet, Options())
        for number, node in enumerate(cluster.nodes):
            key = f"ssh-ed25519 {os.urandom(150).hex()} root"
            node.known, node.address = make_facts(), f"172.17.{number // 200}.{number % 200 + 1}"
            node.files = {"/root/.ssh/gpufab_ed25519.pub": key, "/etc/ssh/ssh_host_ed25519_key.pub": key}
        cluster = dataclasses.replace(cluster, policy_files=policy.files_of(policy.build(cluster, fleet, None, {})))
        roles, phases = choose_roles(role_loader, fleet, cluster, Options()), phases_of(role_loader, cluster)
        return cluster, lambda cluster, node: plan_all(phases, roles[node.name], cluster, node)

    return planner


def test_a_large_clusters_plan_arrives_unchanged(planner, receive):
    cluster, plan = planner(120)
    remembering = cluster.remembering()
    plan(remembering, cluster.nodes[1])
    steps = [step for step in plan(remembering, cluster.nodes[-1]) if isinstance(step.item, Resource)]
    alone = [step for step in plan(cluster, cluster.nodes[-1]) if isinstance(step.item, Resource)]
    resources, downloads = receive(messages(steps))
    assert downloads == 3  # the policy, authorized_keys and known_hosts
    assert json.dumps(list(map(vars, resources))) == json.dumps([vars(step.item) for step in alone])


def test_planning_one_more_node_makes_no_more_calls_in_a_larger_cluster(planner):
    def count_calls(size):
        cluster, plan = planner(size)
        cluster = cluster.remembering()

        def prepare_to_send(node):
            for step in plan(cluster, node):
                find_placeholder(vars(step.item))

        prepare_to_send(cluster.nodes[1])
        calls = []
        sys.setprofile(lambda *_: calls.append(None))
        try:
            prepare_to_send(cluster.nodes[-1])
        finally:
            sys.setprofile(None)
        return len(calls)

    assert count_calls(120) <= count_calls(5)
