"""The files that wake jobs at boot, and the shell that a parked job leaves in its unit."""

import glob
import os
import subprocess
from pathlib import Path

import pytest

from provision.node.jobs import boot_unit, units
from provision.shared import disk, loader, paths

OLD_JOB = "20260101-000000-000000"


@pytest.fixture(autouse=True)
def _private_node(tmp_path, monkeypatch):
    for name in ("STATE", "JOBS", "RUNTIME", "COORDINATED_JOBS"):
        monkeypatch.setattr(paths, name, str(tmp_path / name))
    for name in ("UNIT", "LINK"):
        monkeypatch.setattr(boot_unit, name, str(tmp_path / name))
    monkeypatch.setattr(loader, "program", lambda: "pass\n")


def programs():
    return sorted(glob.glob(f"{paths.JOBS}/*/wake.py"))


def test_a_release_keeps_one_program_for_as_long_as_it_has_jobs():
    for job, agent in (("a", "first"), ("b", "first"), ("c", "second")):
        boot_unit.add(job, agent)
    assert (boot_unit.jobs("first"), len(programs())) == (["a", "b"], 2)
    boot_unit.add("c", "first")
    boot_unit.remove("a")
    assert (boot_unit.all_jobs(), len(programs())) == (["b", "c"], 1)
    for job in "bc":
        boot_unit.remove(job)
    assert os.listdir(paths.JOBS) == os.listdir(paths.STATE) == []


def test_an_older_releases_unit_stays_until_its_jobs_are_gone_and_runs_this_release_first():
    old_program = f"{paths.job(OLD_JOB)}/wake.py"
    disk.write(boot_unit.UNIT, "old")
    disk.write(old_program, "")
    boot_unit.add("new", "agent")
    boot_unit.tidy("agent")
    assert (disk.read(boot_unit.UNIT), boot_unit.all_jobs()) == ("old", ["new", OLD_JOB])
    assert programs()[1:] == [old_program]
    boot_unit.remove(OLD_JOB)
    boot_unit.tidy("agent")
    assert "ExecStart" in disk.read(boot_unit.UNIT)


@pytest.mark.parametrize("is_early", [True, False])
def test_a_parked_shell_becomes_the_coordinator_only_once_it_has_parameters(monkeypatch, is_early):
    directory = Path(units.runtime_directory(units.COORDINATOR, "job"))
    directory.mkdir(parents=True)
    params = directory / units.START_PARAMS
    monkeypatch.setattr(units, "_agent_argv", lambda purpose: ["sh", "-c", 'cat "$0"', str(params)])

    def unpark():
        disk.write(str(params), "ready")
        units.signal_parked("job")

    if is_early:
        unpark()
    with subprocess.Popen(["timeout", "20", *units._parked_argv("job")], stdout=subprocess.PIPE) as shell:
        if not is_early:
            while not (directory / "unpark").exists():
                assert shell.poll() is None
            units.signal_parked("job")
            unpark()
        assert shell.stdout.read() == b"ready"
