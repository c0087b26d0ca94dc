"""The Slurm backend from the command line to the ranks, with the real agent, and stand-ins for Slurm's commands."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import types
from pathlib import Path

import pytest

from provision.cli.common import Invocation
from provision.cli.main import run
from provision.lab.waiting import wait_until
from provision.node.channel import Channel
from provision.shared import loader
from provision.shared.protocol.exchange import exchange
from tests.standins import slurm_commands
from tests.standins.wheels import write_wheel

SAVER = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved")))
open(os.environ["GPUFAB_OUTPUT"] + "/alive" + os.environ["RANK"], "w").close()
for _ in range(600):
    time.sleep(1)
"""
RANKS = ("--launcher", "env", "--script", "train.py")
TWO_NODES = ("--np", "2", "--nodes", "2")


class LocalSession:
    """The agent as a local process, in place of one over SSH."""

    def __init__(self, connection, python, timeout, for_jobs, as_user):
        assert as_user
        self._channel = Channel([sys.executable, *loader.PYTHON_FLAGS, "-c", loader.STUB, "", "user"], timeout)
        self._channel.load_agent()
        self.close = self._channel.close

    def call(self, call, on_event=None, uploads=None):
        channel = self._channel
        return exchange(call, write=channel.write, read_frame=channel.read_frame, uploads=uploads, on_event=on_event)


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    for name, value in slurm_commands.install(tmp_path / "slurm").items():
        monkeypatch.setenv(name, value)
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.delenv("GPUFAB_INVENTORY", raising=False)
    settings = {"train_backend": "slurm", "train_slurm_image": "none", "train_slurm_dir": str(tmp_path / "shared")}
    Path("inventory.yml").write_text(json.dumps({"all": {"hosts": {"login": {}}, "vars": settings}}))
    monkeypatch.setattr("provision.cli.main.signal.signal", lambda *_: None)
    monkeypatch.setattr("provision.jobs.slurm.client.Session", LocalSession)
    monkeypatch.setattr("provision.jobs.slurm.follow._POLL_SECONDS", 0.1)
    monkeypatch.setattr("provision.ssh.Connector.open", lambda *_: None)
    yield types.SimpleNamespace(root=tmp_path / "shared", slurm=tmp_path / "slurm")
    for path in (tmp_path / "slurm").glob("*.json"):
        if group := json.loads(path.read_text()).get("group"):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)


@pytest.fixture
def gpufab(cluster, capsys):
    def gpufab(*words, code=0, program=None):
        if program:
            Path("train.py").write_text(program)
        assert run(words, Invocation()) == code, capsys.readouterr()
        out, err = capsys.readouterr()
        events = [json.loads(line) for line in out.splitlines()] if "--json" in words else []
        return types.SimpleNamespace(out=out, err=err, events=events)

    return gpufab


def test_ranks_get_their_places_their_text_as_it_is_and_a_secret_that_slurm_never_sees(gpufab, cluster, monkeypatch):
    program = """
import os, sys
print(*map(os.getenv, ["RANK", "WORLD_SIZE", "GPUFAB_NODE", "TOKEN", "TEXT", "SLURM_RESTART_COUNT"]), sys.argv[1:])
"""
    monkeypatch.setenv("TOKEN", "hunter22")
    flags = ("--np", "4", "--nodes", "2", "--secret", "TOKEN", "--env", "TEXT=$(id) 'a", "--", "$HOME", "a\nb")
    done = gpufab("train", *RANKS, *flags, program=program)
    for rank, node in enumerate(["n1", "n1", "n2", "n2"]):
        assert f"[{node} rank {rank}] {rank} 4 {node} *** $(id) 'a None ['$HOME', 'a\\nb']" in done.out
    for path in (*cluster.slurm.rglob("*"), *cluster.root.rglob("*")):
        assert not (path.is_file() and b"hunter22" in path.read_bytes()), path
    assert gpufab("logs", "--rank", "3", "--tail", "1").out.count(" rank ") == 1


def test_a_failed_job_is_requeued_as_often_as_it_may_and_then_has_the_code_of_the_rank_at_fault(gpufab, cluster):
    program = """
import os, time
if os.environ["RANK"] == "0":
    time.sleep(600)
print("attempt", os.environ["GPUFAB_ATTEMPT"])
import no_such_module
"""
    hook = f'echo "$GPUFAB_STATE $GPUFAB_EXIT_CODE" >> {cluster.root}/hook'
    flags = ("--max-restarts", "1", "--on-end", hook, "--json")
    events = gpufab("train", *RANKS, *TWO_NODES, *flags, program=program, code=1).events
    assert [event["attempt"] for event in events if event["event"] in ("plan", "restart")] == [1, 2, 2]
    assert "attempt 2" in [line for event in events for line in event.get("lines", ())]
    assert events[-1]["message"] == "rank 1 on n2 exited with code 1"
    assert "no_such_module" in events[-1]["findings"][0]["cause"]
    assert (cluster.root / "hook").read_text() == "failed 1\n"


def test_a_failed_set_up_line_is_not_retried(gpufab):
    end = gpufab("train", "--command", "true", "--setup", "false", "--max-restarts", "3", "--json", code=127).events[-1]
    assert end["attempt"] == 1


def test_a_stop_lets_the_ranks_save_and_an_output_has_one_job_at_a_time(gpufab, cluster):
    gpufab("train", *RANKS, *TWO_NODES, "--name", "a", "--output", "o", "--detach", program=SAVER)
    assert wait_until(lambda: len(list(cluster.root.glob("outputs/o/alive*"))) == 2, seconds=60)
    assert "is using the output" in gpufab("train", *RANKS, "--output", "o", code=1).err
    assert "--dependency=afterany:1" in gpufab("train", *RANKS, "--output", "o", "--wait", "--dry-run").out
    assert gpufab("stop", "a", "--json").events[-1]["state"] == "stopped"
    assert gpufab("logs", "a").out.count("] saved") == 2
    gpufab("wait", "a", code=130)


@pytest.mark.parametrize(("flag", "state"), [("--time", "stopped"), ("--stall-timeout", "failed")])
def test_a_job_is_ended_at_its_limit(gpufab, flag, state):
    assert gpufab("train", *RANKS, flag, "1", "--json", program=SAVER, code=124).events[-1]["state"] == state


def test_a_held_job_has_its_reason_and_loses_its_secret_when_slurm_cancels_it(gpufab, cluster, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter22")
    done = gpufab("train", "--command", "true", "--sbatch", "partition=closed", "--secret", "TOKEN", "--detach")
    assert "its partition is closed (PartitionDown)" in done.out
    assert gpufab("explain", "--json").events[-1]["findings"][0]["kind"] == "slurm"
    (secret,) = cluster.root.glob("secrets/*/TOKEN")
    assert (secret.stat().st_mode & 0o777, secret.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    subprocess.run(["scancel", "1"], check=True)
    assert gpufab("jobs", "--json").events[-1]["jobs"][0]["state"] == "stopped"
    assert not secret.exists()
    (cluster.slurm / "1.json").unlink()  # Slurm forgets the job
    assert gpufab("jobs", "--json").events[-1]["jobs"][0]["state"] == "stopped"


def test_a_refused_job_leaves_nothing(gpufab, cluster):
    assert "account=NAME" in gpufab("train", "--command", "true", "--sbatch", "account=nobody", code=1).err
    assert not list(cluster.root.glob("*/*"))


def test_outputs_outlast_new_code_unless_the_user_edited_them_and_fetch_leaves_the_code_out(gpufab):
    for name in ("kept", "edited", "stale"):
        Path(name).write_text("shipped")
    gpufab("train", "--output", "a/b", "--command", "echo job | tee kept edited $GPUFAB_OUTPUT/result")
    Path("edited").write_text("edited")
    Path("stale").unlink()
    gpufab("train", "--output", "a/b", "--command", "! test -e stale && cat kept edited > seen")
    gpufab("jobs", "fetch", "a/b", "../got", "--all")
    got = {path.name: path.read_text() for path in Path("../got").rglob("[!.]*") if path.is_file()}
    assert got == {"result": "job\n", "kept": "job\n", "seen": "job\nedited", "edited": "job\n"}
    assert list(Path("../got/set-aside").glob("*/edited"))
    assert "inside the output" in gpufab("train", "--output", "a/b/c", "--command", "true", code=1).err
    pruned = gpufab("jobs", "prune", "a/b", "--outputs", "--yes", "--json").events[-1]
    assert (len(pruned["jobs"]), pruned["outputs"]["a/b"]["files"]) == (2, 4)
    assert not list(Path("../shared").glob("*/*"))


def test_requirements_are_installed_with_their_secret_once_for_all_nodes_and_jobs(gpufab, monkeypatch):
    Path("wheels").mkdir()
    write_wheel(Path("wheels"), "tiny", "1.0")
    Path("requirements.txt").write_text("--no-index\n--find-links ${TOKEN}\ntiny\n")
    monkeypatch.setenv("TOKEN", "wheels")
    flags = ("--requirements", "requirements.txt", "--secret", "TOKEN", *RANKS)
    first = gpufab("train", *flags, *TWO_NODES, program="import tiny; print('imported')").out
    assert (first.count("installing"), first.count("imported")) == (1, 2)
    assert "installing" not in gpufab("train", *flags).out


def test_a_rendered_script_is_complete(gpufab):
    script = gpufab("render", "sbatch", *RANKS, "--name", "r", program="print('by hand')").out
    subprocess.run(["sbatch"], input=script, text=True, check=True)
    assert wait_until(lambda: gpufab("jobs", "--json").events[-1]["jobs"], seconds=60)
    assert "[n1 rank 0] by hand" in gpufab("logs", "-f", "r").out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--min-np", "1"], "only over SSH"),
        (["--forward", "80"], "only over SSH"),
        (["--limit", "login"], "--limit"),
        (["--mount", "/a:/b"], "without a container"),
        (["--image", "other"], "no image named"),
        (["--image", "docker://ubuntu"], "absolute path"),
        (["--image", "/no/such.sif"], "has no image"),
        (["--image", "/", "--checkpoints", "/nowhere"], "writable mount"),
        (["--sbatch", "export=ALL"], "is not an option"),
        (["--sbatch", "comment=a\nid"], "line break"),
        (["--sbatch", "partition=mian"], "Did you mean main"),
        (["--np", "3", "--nodes", "2"], "not a multiple"),
    ],
)
def test_what_cannot_be_honoured_is_refused(gpufab, cluster, flags, cause):
    assert cause in gpufab("train", "--command", "true", *flags, code=2).err
    assert not cluster.root.exists()


@pytest.mark.parametrize(
    "verb", [("resume",), ("jobs", "fetch"), ("shell",), ("jobs", "prune"), ("stop",), ("explain",)]
)
def test_an_unknown_job_is_not_looked_for_with_sudo(gpufab, verb):
    assert "no job" in gpufab(*verb, "abc", code=2).err
