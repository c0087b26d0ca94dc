"""Jobs that the first release started, under this one."""

import subprocess
import sys

import pytest

from tests.lab.harness import REPOSITORY

FIRST_RELEASE = "24b09ec"
# Adds 1000 to a number in the working directory and to one in the output directory, and waits for the file `go`.
COUNT = """
import os, sys, time
for path in ("counted/last.txt", os.environ["GPUFAB_OUTPUT"] + "/step"):
    before = int(open(path).read()) if os.path.exists(path) else 0
    open(path, "w").write(str(before + 1000))
    print(os.path.basename(path), "from", before, "on", os.environ["GPUFAB_NODE"], flush=True)
while not os.path.exists(os.environ["GPUFAB_OUTPUT"] + "/go"):
    time.sleep(0.1)
"""

pytestmark = pytest.mark.heavy


@pytest.fixture
def old_job(site, tmp_path):
    archive = subprocess.run(["git", "archive", FIRST_RELEASE], cwd=REPOSITORY, capture_output=True, check=True)
    (tmp_path / "old").mkdir()
    subprocess.run(["tar", "-x", "-C", tmp_path / "old"], input=archive.stdout, check=True)
    site.configure(slots=1, train_launcher="tf-config")
    site.write("counted/last.txt", "5")
    flags = ("--np", "1", "--detach", "--json", "--script", site.write("counts.py", COUNT))
    old = (sys.executable, site.bin / "gpufab", "train", *flags)
    job = site.run(*old, env={"PYTHONPATH": str(tmp_path / "old")}).events[-1]["job"]
    site.await_log(job, "step from 0 on node1")
    assert '"format": 1' in site.sh("node1", f"cat /var/lib/gpufab/jobs/{job}/record.json")
    yield job
    site.recover()
    site.run("fab", "drain", "node1", "--undo")


def test_it_runs_to_its_end_and_its_working_directory_outlasts_a_prune(site, old_job, tmp_path):
    site.sh("node1", f"touch /home/python_projects/outputs/{old_job}/go")
    site.run("fab", "logs", "-f", old_job)
    assert site.leftovers() == {}
    site.run("fab", "jobs", "prune", old_job)
    assert old_job not in site.jobs()
    site.run("fab", "jobs", "fetch", old_job, tmp_path / "got")
    assert [(tmp_path / "got" / path).read_text() for path in ("step", "workdir/counted/last.txt")] == ["1000", "1005"]


def test_it_is_stopped_and_resumed_on_another_node_with_all_that_it_wrote(site, old_job):
    site.run("fab", "stop", old_job)
    site.run("fab", "drain", "node1")
    site.run("fab", "resume", old_job, "--detach")
    assert "last.txt from 1005 on node2" in site.await_log(old_job, "step from 1000 on node2")
