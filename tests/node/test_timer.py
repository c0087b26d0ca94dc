"""The installed agent, and the isolation of a tick's steps."""

import fcntl
import json
import marshal
import os
import signal
import subprocess
import threading
import types
from pathlib import Path

import pytest

from provision.node.resources.agent import InstalledAgent
from provision.node.timer import tick
from provision.shared import disk
from provision.shared.errors import GpufabError


def succeed():
    Path(os.environ["STEP_MARK"]).touch()


def fail():
    raise GpufabError("no such hook")


def crash():
    return 1 / 0


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def hang():
    threading.Event().wait()


def run_steps(directory, *stages):
    tick.run(stages, str(directory / "tick.json"))
    return json.loads((directory / "tick.json").read_text())["errors"]


def step(name, seconds=30, only_with=""):
    return tick.Step(name, f"{__name__}:{name}", seconds, only_with)


def test_a_step_that_fails_or_hangs_harms_no_other(tmp_path, monkeypatch):
    monkeypatch.setenv("STEP_MARK", str(tmp_path / "mark"))
    errors = run_steps(tmp_path, [step("hang", 0.2), step("fail")], [step("crash"), step("die"), step("succeed")])
    assert sorted(errors) == ["crash", "die", "fail", "hang"]
    assert errors["fail"] == "no such hook"
    assert (tmp_path / "mark").exists()


def test_a_step_is_skipped_without_its_file_or_while_its_last_run_is_stuck(tmp_path):
    with open(tmp_path / "crash.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        errors = run_steps(tmp_path, [step("fail", only_with=str(tmp_path / "absent")), step("crash")])
    assert errors == {"crash": "an earlier run is still hung"}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    directory = tmp_path_factory.mktemp("agent")
    agent = InstalledAgent(str(directory / "run"), str(directory / "agent.bin"))
    assert agent.read(None)
    agent.repair(types.SimpleNamespace(write=disk.write))
    return agent


def test_the_installed_agent_is_private_and_settled(installed):
    assert installed.read(None) is None
    assert {os.stat(path).st_mode & 0o077 for path in (installed.program, installed.archive)} == {0}
    assert "tick" in subprocess.run([installed.program], capture_output=True, text=True).stderr


def test_after_an_upgrade_of_python_it_still_runs_and_is_compiled_again(installed):
    with open(installed.archive, "r+b") as file:
        digest, _ = marshal.load(file)
        contents = marshal.loads(file.read())
        file.seek(0)
        file.write(marshal.dumps((digest, b"old")) + marshal.dumps({**contents, "compiled": {}}))
    assert "tick" in subprocess.run([installed.program], capture_output=True, text=True).stderr
    assert installed.read(None)
