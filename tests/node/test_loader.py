"""Starting the agent from what a node has stored."""

import importlib.util
import marshal
import subprocess
import sys

import pytest

from provision.node.channel import Channel
from provision.shared import loader

ARGV = [sys.executable, *loader.PYTHON_FLAGS, "-c", loader.STUB, ""]


def start_agent(archive):
    """An agent that is given no request exits at once."""
    program = loader.program().replace(repr(loader.AGENT_ARCHIVE), repr(str(archive)), 1)
    return subprocess.run(ARGV, input=b"\n" + loader.packed(program), capture_output=True)


@pytest.mark.parametrize("difference", ["none", "source", "python", "truncated", "layout"])
def test_an_agent_takes_a_compiled_module_only_if_the_source_and_python_are_the_same(tmp_path, difference):
    name = "provision.node.server"
    source = (False, "# another release") if difference == "source" else loader.sources()[name]
    magic = b"old" if difference == "python" else importlib.util.MAGIC_NUMBER
    contents = {
        "sources": {name: source},
        "entrypoints": {},
        "compiled": {name: marshal.dumps(compile("raise SystemExit(7)", "", "exec"))},
    }
    data = marshal.dumps(("", magic)) + marshal.dumps({} if difference == "layout" else contents)
    (tmp_path / "agent.bin").write_bytes(data[:-9] if difference == "truncated" else data)
    assert start_agent(tmp_path / "agent.bin").returncode == (7 if difference == "none" else 0)


@pytest.mark.parametrize("place", ["AGENT_ARCHIVE", "AGENT_CACHE"])
@pytest.mark.parametrize("difference", ["none", "python", "release", "truncated", "absent"])
def test_the_code_is_sent_only_to_a_node_that_lacks_it(tmp_path, monkeypatch, place, difference):
    agent_id = "another" if difference == "release" else loader.agent_id()
    magic = b"old" if difference == "python" else importlib.util.MAGIC_NUMBER
    compiled = {"provision.node.server": b"for another Python"} if difference == "python" else {}
    contents = {"sources": loader.sources(), "entrypoints": loader.entrypoints(), "compiled": compiled}
    data = marshal.dumps((agent_id, magic)) + marshal.dumps(contents)
    if difference != "absent":
        (tmp_path / "agent.bin").write_bytes(data[:-9] if difference == "truncated" else data)
    payload, sent = loader.payload(), []
    monkeypatch.setattr(loader, "payload", lambda: sent.append(payload) or payload)
    monkeypatch.setattr(loader, place, str(tmp_path / "agent.bin"))
    channel = Channel(ARGV, timeout=60)
    try:
        channel.load_agent()  # it returns once the agent has sent a heartbeat
    finally:
        channel.close()
    assert bool(sent) == (difference not in ("none", "python"))


@pytest.mark.parametrize("release", ["same", "another"])
def test_a_unit_never_runs_the_archive_of_another_release(tmp_path, monkeypatch, release):
    name = "provision.node.server"
    compiled = {name: marshal.dumps(compile("raise SystemExit(7)", "", "exec"))}
    header = loader.agent_id() if release == "same" else release, importlib.util.MAGIC_NUMBER
    contents = {"sources": loader.sources(), "entrypoints": {}, "compiled": compiled}
    (tmp_path / "agent.bin").write_bytes(marshal.dumps(header) + marshal.dumps(contents))
    (tmp_path / "whole.py").write_text("raise SystemExit(8)")
    monkeypatch.setattr(loader, "AGENT_ARCHIVE", str(tmp_path / "agent.bin"))
    done = subprocess.run([sys.executable, *loader.PYTHON_FLAGS, "-c", loader.unit_program(str(tmp_path / "whole.py"))])
    assert done.returncode == (7 if release == "same" else 8)
