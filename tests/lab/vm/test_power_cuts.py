"""Power cuts on guests, which lose whatever was not flushed."""

import hashlib

import pytest

from tests.lab.vm.guests import docker_site

pytestmark = pytest.mark.heavy

MODEL = b"weights " * 100_000
# Like most training scripts, it never calls fsync.
SAVES = """
import hashlib, os, sys, time
path = os.environ["GPUFAB_OUTPUT"] + "/model.pt"
if os.environ["GPUFAB_ATTEMPT"] != "1":
    print("found", hashlib.sha256(open(path, "rb").read()).hexdigest())
    sys.exit()
with open(path, "wb") as file:
    file.write(b"weights " * 100_000)
print("saved", flush=True)
time.sleep(int(sys.argv[1]))
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with docker_site(tmp_path_factory.mktemp("power"), 2, train_replica_quiet=2) as site:
        stop_writeback(site)
        site.bootstrap()
        site.write("saves.py", SAVES)
        yield site


def stop_writeback(site):
    """From now on, the kernel writes to the disk only when it is asked to, so that no test passes by being slow."""
    for name in site.names:
        site.sh(name, "sysctl vm.dirty_writeback_centisecs=0 vm.dirty_background_ratio=60 vm.dirty_ratio=80")


def cut_power(site):
    """All nodes at once. Each shows that it has lost an unflushed file."""
    for name in site.names:
        site.sh(name, "rm -f /srv/unflushed; echo lost > /srv/unflushed")
    for name in site.names:
        site.lab.power_off(name)
    for name in site.names:
        site.lab.host(name).start()
    for name in site.names:
        site.lab.power_on(name)
        assert site.sh(name, "cat /srv/unflushed || true") == ""
    stop_writeback(site)


def test_all_that_bootstrap_did_survives(site):
    states = {name: site.sh(name, "cat /var/lib/gpufab/state.json") for name in site.names}
    cut_power(site)
    assert {name: site.sh(name, "cat /var/lib/gpufab/state.json") for name in site.names} == states
    site.assert_settled()
    done = site.run("gpufab", "train", "--script", site.write("hello.py", "import ssl; print('hello')"))
    assert done.out.count("] hello") == len(site.names)


def test_the_record_and_the_outputs_of_a_finished_job_survive(site):
    job = site.run("gpufab", "train", "--json", "--np", "1", "--script", "saves.py", "--", "0").events[-1]["job"]
    cut_power(site)
    assert site.jobs()[job]["state"] == "succeeded"
    site.run("gpufab", "jobs", "fetch", job, "fetched")
    assert (site.folder / "fetched/model.pt").read_bytes() == MODEL
    assert "saved" in site.run("gpufab", "logs", job).out


def test_a_job_resumes_from_its_replica_when_its_own_checkpoint_is_lost(site):
    job = site.submit("--np", "1", "--max-restarts", "1", "--script", "saves.py", "--", "9999")
    site.await_log(job, "saved")
    (node,) = site.jobs()[job]["nodes"]
    (other,) = set(site.names) - {node}
    site.wait_for(other, f"grep -qs model.pt /home/python_projects/outputs/{job}+gpufab/replica/*.json")
    site.await_replica(job)
    cut_power(site)
    site.await_job(job, state="succeeded", attempt=2)  # it has a restart left, so it goes on by itself
    done = site.run("gpufab", "logs", job)
    assert f"from the replica on {other}" in done.text
    assert f"found {hashlib.sha256(MODEL).hexdigest()}" in done.out
