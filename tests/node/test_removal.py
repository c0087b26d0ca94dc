"""A node's side of a removal: which sessions end, and that nothing more is sent."""

import json
import os
import shlex
import subprocess

import pytest

from provision.node import channel, lock
from provision.node.jobs.peers import Peer, Silent
from provision.node.resources.removal import RevokedPeers
from provision.node.state import State
from provision.node.system import ssh_sessions
from provision.node.system.ssh_sessions import Endpoint, Session
from provision.node.timer import removals
from provision.shared import disk, edits, paths, process
from provision.shared.keys import fingerprint
from provision.shared.protocol.call import Call
from provision.shared.protocol.jobs import Jobs


@pytest.fixture
def _records(tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "REMOVED_RECORD", str(tmp_path / "removed.json"))
    monkeypatch.setattr(paths, "POLICY_RECORD", str(tmp_path / "policy.json"))
    disk.write_record(paths.REMOVED_RECORD, {"nodes": ["gone"]})
    disk.write_record(paths.POLICY_RECORD, {"nodes": [{"name": "new", "former_names": ["old"]}]})


@pytest.mark.usefixtures("_records")
def test_a_renamed_node_is_reached_by_its_current_name():
    assert channel.remote_shell_argv("old", "true")[-2] == "new"
    assert channel.remote_agent_argv("old", "python3")[-2] == "new"


@pytest.mark.usefixtures("_records")
def test_nothing_connects_to_a_removed_node():
    with pytest.raises(channel.NodeRemoved):
        channel.remote_shell_argv("gone", "true")
    with pytest.raises(Silent, match="removed"):
        Peer("gone", "python3", "job", 10).call(Call(Jobs.queue))


@pytest.mark.parametrize(
    ("address", "key", "started", "ends"),
    [
        ("192.0.2.9", "SHA256:removed", 50, True),  # through NAT
        ("192.0.2.1", "SHA256:admin", 50, False),  # through the removed node as a jump host
        ("192.0.2.1", "", 50, False),  # with a password
        ("192.0.2.1", None, 50, True),
        ("192.0.2.1", None, 150, False),  # the key was revoked by then
        ("192.0.2.9", None, 50, False),
    ],
)
def test_the_key_decides_which_sessions_end_and_else_the_address(tmp_path, monkeypatch, address, key, started, ends):
    authorized_keys = tmp_path / "authorized_keys"
    authorized_keys.touch()
    os.utime(authorized_keys, (100, 100))
    monkeypatch.setattr(ssh_sessions, "incoming", lambda table: [Session(Endpoint(address, 4000), [], key, started)])
    monkeypatch.setattr(paths, "RUNNING_JOBS", str(tmp_path / "jobs"))
    resource = RevokedPeers(["gone"], ["SHA256:removed"], ["192.0.2.1"], str(authorized_keys))
    assert bool(resource.read(None)) == ends


def test_a_detached_process_is_known_by_its_connection():
    def start(port):
        environment = {"SSH_CONNECTION": f"::ffff:192.0.2.1 {port} 192.0.2.2 22"}
        child = subprocess.Popen(
            ["/bin/cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, bufsize=0
        )
        child.stdin.write(b"x")
        child.stdout.read(1)  # it has started, so its environment can be read
        return child

    with start(4000) as detached, start(40000):
        session = Session(Endpoint("192.0.2.1", 4000), [], None, 0)
        assert ssh_sessions.members(ssh_sessions.processes(), [session]) == {detached.pid}


KEYS = {"gone": "ssh-ed25519 AAAA", "stale": "ssh-ed25519 BBBB", "member": "ssh-ed25519 CCCC"}
RECORD = {
    "format": 1,
    "serial": 2,
    "nodes": ["gone"],
    "identities": {"gone": {"former_names": [], "keys": [fingerprint(KEYS["gone"])], "addresses": []}},
    "suspended": {"stale": [fingerprint(KEYS["stale"])]},
}


@pytest.fixture
def become(tmp_path, monkeypatch):
    """A function that makes this the node `name`, with all three keys and this record of removals."""
    for name in ("REMOVED_RECORD", "POLICY_RECORD", "POLICY_STAMP", "ROOT_AUTHORIZED_KEYS", "RUNNING_JOBS", "RUNTIME"):
        monkeypatch.setattr(paths, name, str(tmp_path / name))
    monkeypatch.setattr(lock, "_PATH", str(tmp_path / "lock"))
    monkeypatch.setattr(removals, "State", lambda: State(str(tmp_path / "state")))
    monkeypatch.setattr(ssh_sessions, "processes", dict)

    def become(name, record=None):
        disk.write_record(paths.POLICY_STAMP, {"name": name})
        disk.write_record(paths.POLICY_RECORD, {"nodes": [{"name": node, "former_names": []} for node in KEYS]})
        lines = [f"{key} gpufab:{node}" for node, key in KEYS.items()]
        disk.write(paths.ROOT_AUTHORIZED_KEYS, edits.with_block("ssh-rsa DDDD admin\n", "cluster", lines))
        if record:
            disk.write_record(paths.REMOVED_RECORD, record)

    return become


def accepted():
    return [line.split()[-1] for line in disk.read(paths.ROOT_AUTHORIZED_KEYS).splitlines() if line[0] != "#"]


def test_only_the_removal_is_sent_to_a_suspended_node(become, monkeypatch):
    become("member", RECORD)
    with pytest.raises(Silent, match="suspended"):
        Peer("stale", "python3", "job", 10).call(Call(Jobs.queue))
    sent = []
    monkeypatch.setattr(process, "run", lambda argv, _: sent.append(argv[-2:]) or process.CommandResult(0, "{}", ""))
    removals.offer()
    [(host, line)] = sent
    _, command, text = shlex.split(line)
    assert (host, command, json.loads(text)) == ("stale", "apply-removals", RECORD)


def test_a_node_that_is_offered_a_removal_revokes_the_keys_and_stops_calling_the_others(become, monkeypatch):
    become("stale")
    ended = []
    monkeypatch.setattr(RevokedPeers, "end", lambda self: ended.append((self.names, accepted())))
    removals.receive(json.dumps(RECORD))
    assert ended == [(["gone"], ["admin", "gpufab:member"])]
    assert disk.read_record(paths.REMOVED_RECORD) == RECORD
    with pytest.raises(channel.NodeRemoved):
        channel.remote_shell_argv("member", "true")
    channel.require_member("")


def test_an_offer_changes_nothing_if_it_is_old_or_a_run_has_the_node(become):
    become("stale", {"serial": 3, "nodes": []})
    removals.receive(json.dumps(RECORD))
    with lock.unless_held():
        removals.receive(json.dumps({**RECORD, "serial": 4}))
    assert (len(accepted()), disk.read_record(paths.REMOVED_RECORD)["serial"]) == (4, 3)
