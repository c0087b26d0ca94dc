"""Nodes that miss a removal, through the engine and the role that writes the keys. The nodes are stand-ins."""

import base64
import json
import types

import pytest

from provision.config import inventory
from provision.config.access import Access
from provision.engine import membership, suspension
from provision.engine.bootstrap import Options, describe
from provision.engine.context import RunContext
from provision.node import converge
from provision.node.resources.commands import KeyPair
from provision.node.resources.files import Block
from provision.node.resources.text_file import TextFile
from provision.shared import edits, paths
from provision.shared.disk import record_text
from provision.shared.errors import GpufabError
from provision.ssh.fleet import Fleet
from roles import ssh_keys

PUBLIC = f"{membership.ROOT_KEY}.pub"


class Machine:
    """A node's files, and the session to it."""

    def __init__(self, name):
        self.name = name
        self.files = {}
        self.is_full = False
        self.generate_key()

    def generate_key(self):
        self.files[PUBLIC] = (
            "ssh-ed25519 " + base64.b64encode(f"{self.name}{self.files.get(PUBLIC)}".encode()).decode() + " gpufab"
        )

    def apply(self, resource):
        if isinstance(resource, KeyPair):
            self.generate_key()
        elif isinstance(resource, TextFile) and (text := resource.edit(self.files.get(resource.path))):
            self.files[resource.path] = text

    def call(self, call, on_event=None, uploads=None):
        for item in converge.parse(call.arguments["items"]):
            if not self.is_full:
                self.apply(item.resource)
            status = "failed" if self.is_full else "changed"
            on_event({"type": "result", "resource": "", "status": status, "message": "", "fix": ""})
        return {"files": dict(self.files), "guarded": False}

    def accepts(self, public_key):
        return public_key.split()[1] in self.files[paths.ROOT_AUTHORIZED_KEYS].split()

    def record(self):
        return json.loads(self.files[paths.REMOVED_RECORD])


@pytest.fixture
def world(tmp_path, make_facts, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    machines = {name: Machine(name) for name in "abcd"}

    def run(remove="", readmit="", down="", hosts="abcd", limit=None, renamed=None):
        """As much of a bootstrap as concerns root's keys."""
        names = {(renamed or {}).get(name, name): name for name in hosts}
        lines = [f"{name} ansible_host=192.0.2.{ord(machine)}\n" for name, machine in names.items()]
        (tmp_path / "hosts.ini").write_text("".join(lines))
        fleet = Fleet(inventory.load(tmp_path / "hosts.ini"))
        cluster = describe(fleet, Options(limit=limit, remove=remove))
        context = RunContext(fleet, Access(), [node.name for node in cluster.nodes], lambda _: None)
        for node in cluster.nodes:
            if names[node.name] not in down:
                machine = fleet.sessions[node.name] = machines[names[node.name]]
                node.known, node.files = make_facts(), dict(machine.files)
        cluster = membership.update(cluster, context, remove, readmit)
        cluster = suspension.update(cluster, context, [], is_removal=bool(remove), is_whole=not limit)
        for node in cluster.nodes:
            machine = machines[names[node.name]]
            if node.known and node.selected and not machine.is_full:
                machine.apply(next(iter(ssh_keys.identity(cluster, node))))
                for resource in ssh_keys.trust(cluster, node):
                    if isinstance(resource, Block):
                        machine.apply(resource)
        return cluster

    run()
    return types.SimpleNamespace(run=run, **machines)


@pytest.mark.parametrize("how", [{"down": "c"}, {"hosts": "abd"}, {}])
def test_a_node_that_misses_a_removal_is_shut_out_until_it_has_a_new_key(world, how):
    old_key = world.c.files[PUBLIC]
    world.c.is_full = not how
    world.run(remove="d", **how)
    assert world.c.accepts(world.d.files[PUBLIC])
    assert not any(node.accepts(old_key) or node.accepts(world.d.files[PUBLIC]) for node in (world.a, world.b))
    assert world.a.accepts(world.b.files[PUBLIC])

    world.c.is_full = False
    assert not world.run().suspended
    assert not world.c.accepts(world.d.files[PUBLIC])
    assert world.a.accepts(world.c.files[PUBLIC])
    assert not world.a.accepts(old_key)
    settled = [dict(node.files) for node in (world.a, world.b, world.c)]
    world.run()
    assert [node.files for node in (world.a, world.b, world.c)] == settled


def test_a_removal_that_reaches_all_nodes_suspends_none_even_if_one_is_renamed(world):
    assert not world.run(remove="d", renamed={"c": "x"}).suspended
    assert world.a.record().keys() == {"format", "serial", "removals", "nodes", "identities"}


@pytest.mark.parametrize("how", [{"limit": "c"}, {"limit": "a,b"}, {"down": "c"}])
def test_a_suspension_outlasts_a_run_that_leaves_nodes_out(world, how):
    world.run(remove="d", down="c")
    assert world.run(**how).suspended == {"c"}
    assert not world.a.accepts(world.c.files[PUBLIC])
    assert not world.run().suspended


def test_a_suspended_node_is_known_by_its_key_under_a_new_name(world):
    old_key = world.c.files[PUBLIC]
    world.run(remove="d", down="c")
    assert world.run(renamed={"c": "x"}, limit="a").suspended == {"x"}
    world.run(renamed={"c": "x"})
    assert (world.a.record()["suspended"], world.a.accepts(old_key)) == ({}, False)


def test_a_node_that_returns_last_drops_the_old_key_of_one_that_is_down_again(world):
    old_key = world.c.files[PUBLIC]
    world.run(remove="d", down="bc")
    world.run(down="b")
    world.run(down="c")
    assert not world.b.accepts(old_key)


def test_a_suspended_node_can_be_removed_and_returns_with_a_new_key(world):
    old_key = world.c.files[PUBLIC]
    world.run(remove="d", down="c")
    world.run(remove="c")
    assert not world.run(readmit="c").suspended
    assert (world.a.accepts(world.c.files[PUBLIC]), world.a.accepts(old_key)) == (True, False)


@pytest.mark.parametrize("stale", ["a", "c"])  # a has the registry
def test_a_suspended_node_cannot_remove_or_readmit_others(world, stale):
    world.run(remove="d", down=stale)
    claim = {"serial": 99, "removals": 9, "nodes": ["b"]}
    getattr(world, stale).files[paths.REMOVED_RECORD] = record_text(claim)
    assert [node.name for node in world.run().nodes] == ["a", "b", "c"]
    assert world.a.record()["nodes"] == ["d"]


def test_one_word_against_another_changes_nothing(world):
    world.run(remove="d", down="c")
    world.c.files[paths.REMOVED_RECORD] = record_text({"serial": 99, "removals": 9, "nodes": ["a", "b"]})
    with pytest.raises(GpufabError, match="list each other"):
        world.run()
    assert len(edits.block_lines(world.a.files[paths.ROOT_AUTHORIZED_KEYS], "cluster")) == 2
