"""A pod's working directory on the output volume, with the pod's real scripts."""

import json
import subprocess
import sys

import pytest

from provision.config import shipped
from provision.jobs.kubernetes.kinds import KINDS
from tests.standins.wheels import write_wheel
from tests.unit.test_pods import make_pods, start  # noqa: F401
from tests.unit.test_render import IMAGE, gpufab  # noqa: F401

# ruff: noqa: F811
COUNTS = """
import os, pathlib
os.makedirs("out", exist_ok=True)
path = pathlib.Path("out", os.environ["RANK"])
path.write_text(path.read_text() + "x" if path.exists() else "x")
print(path.read_text(), open("notes.txt").read())
"""


@pytest.fixture
def volume(tmp_path_factory):
    return tmp_path_factory.mktemp("volume")


@pytest.fixture
def flags(volume):
    return "--launcher", "env", "--mount", volume, "--output", "sweep/a"


def test_pods_that_start_at_once_share_it_and_a_rerun_has_their_files_and_the_new_code(start, flags, volume, tmp_path):
    volume.chmod(0o1777)
    (tmp_path / "notes.txt").write_text("old")
    (tmp_path / "dropped.py").touch()
    assert [pod.wait() for pod in start(COUNTS, *flags, pods=3)] == [(0, f"[rank {n}] x old\n") for n in range(3)]
    (tmp_path / "notes.txt").write_text("new")
    (tmp_path / "dropped.py").unlink()
    pods = start(COUNTS, *flags, pods=2, kind="pytorchjob")
    assert [pod.wait() for pod in pods] == [(0, f"[rank {n}] xx new\n") for n in range(2)]
    beside = volume / "outputs/sweep/a+gpufab"
    assert sorted(path.name for path in beside.iterdir()) == ["locks", "snapshot.json", "workdir"]
    assert not (beside / "workdir/dropped.py").exists()
    assert (volume / "outputs").stat().st_mode == volume.stat().st_mode


@pytest.mark.parametrize("has_volume", [True, False])
def test_a_restarted_container_keeps_a_shipped_file_that_the_job_has_changed(start, flags, tmp_path, has_volume):
    (tmp_path / "notes.txt").write_text("a")
    program = "print(open('notes.txt').read()); open('notes.txt', 'a').write('b'); raise SystemExit(5)"
    (pod,) = start(program, *(flags if has_volume else flags[:2]), "--max-restarts", "1")
    assert (pod.wait(), pod.start().wait()) == ((5, "[rank 0] a\n"), (5, "[rank 0] ab\n"))


def test_the_code_is_still_in_workspace_and_what_is_created_there_is_kept(start, flags, volume):
    line = "cd /workspace && test -f train.py && mkdir -p new && echo x >>new/file; exit 3"
    assert [start("", *flags[2:], "--command", line)[0].wait() for _ in range(2)] == [(3, "")] * 2
    assert (volume / "outputs/sweep/a+gpufab/workdir/new/file").read_text() == "x\nx\n"


def test_a_job_does_not_start_if_its_working_directory_cannot_be_made(start, flags, volume):
    (volume / "outputs").touch()
    code, log = start("print('ran')", *flags)[0].wait()
    assert (code, "--set workdir=" in log, "ran\n" in log, "Traceback" in log) == (127, True, False, False)


def test_the_installer_gets_the_secret_that_the_requirements_name(start, flags, tmp_path):
    pytest.importorskip("uv")
    write_wheel(tmp_path / "hunter22", "tokens", "1.5")
    (tmp_path / "requirements.txt").write_text("--no-index\n--find-links ${TOKEN}\ntokens\n")
    flags += ("--requirements", "requirements.txt", "--secret", "TOKEN", "--setup", 'echo "set-up ${TOKEN-without}"')
    (pod,) = start("import tokens; print(tokens.VERSION)", *flags, secrets={"TOKEN": "hunter22"})
    assert pod.wait() == (0, "gpufab: installing requirements.txt\nset-up without\n[rank 0] 1.5\n")


def test_the_next_pod_takes_over_from_one_that_died_while_unpacking(tmp_path):
    (tmp_path / "job.0").write_text("..")
    once = "pod_workdir.run_once(pathlib.Path(), 'job', lambda: print('unpacked'), timeout=0)"
    argv = [sys.executable, "-Bc", f"import pathlib, pod_workdir; {once}; {once}"]
    assert subprocess.check_output(argv, cwd=tmp_path, env={"PYTHONPATH": shipped.ENTRYPOINTS}) == b"unpacked\n"


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_works_on_its_claim_or_the_user_is_told(gpufab, kind):
    render = ("render", kind, "--np", "2", "--per-node", "1", "--image", IMAGE, "--offline", "--output", "a")
    claim = ("--set", "volumes=[{mount: /data, claim: data}]")
    kept = gpufab(*render, *claim, "--json")
    assert json.dumps({"name": "GPUFAB_WORKDIR", "value": "/data/outputs/a+gpufab/workdir"}) in kept.out
    assert "deleted with its pods" not in kept.out + kept.err
    assert "has no volume" in gpufab(*render).err
    assert "working directory is on no volume" in gpufab(*render, *claim, "--set", "workdir=/workspace").err
