"""What only a node's own kernel shows: cgroup v2, its OOM killer, and its log."""

import json

import pytest

from tests.lab.vm.guests import docker_site
from tests.standins import plant_gpus

pytestmark = pytest.mark.heavy

WAITS = """
import os, time
print("alive", flush=True)
while not os.path.exists(os.environ["GPUFAB_OUTPUT"] + "/go"):
    time.sleep(0.2)
memory = b"x" * 400_000_000
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with docker_site(tmp_path_factory.mktemp("kernel"), 1) as site:
        site.bootstrap()
        site.write("waits.py", WAITS)
        yield site


def start_job(site):
    """A running job, and its container's cgroup."""
    job = site.submit("--np", "1", "--script", "waits.py")
    site.await_log(job, "alive")
    container = site.sh("node1", f"docker ps --quiet --no-trunc --filter label=gpufab.job={job}")
    return job, f"/sys/fs/cgroup/system.slice/docker-{container}.scope"


def test_a_job_runs_under_cgroup_v2_outlasts_a_reload_of_systemd_and_leaves_no_cgroup(site):
    info = json.loads(site.sh("node1", "docker info --format '{{json .}}'"))
    assert (info["CgroupVersion"], info["CgroupDriver"]) == ("2", "systemd")
    job, cgroup = start_job(site)
    site.sh("node1", "systemctl daemon-reload")
    assert "populated 1" in site.sh("node1", f"cat {cgroup}/cgroup.events")
    assert site.jobs()[job]["state"] == "running"
    site.run("gpufab", "stop", "--grace", "0", job)
    assert site.leftovers(60) == {}
    site.wait_for("node1", f"test ! -e {cgroup}")


def test_a_kill_is_put_down_to_memory_only_if_the_kernel_says_so(site):
    script = site.write("killed.py", "import os; os.kill(os.getpid(), 9)")
    end = site.run("gpufab", "train", "--json", "--np", "1", "--script", script, code=137).events[-1]
    assert [one["kind"] for one in end["findings"]] == ["killed"]

    job, cgroup = start_job(site)
    site.sh("node1", f"echo 200M > {cgroup}/memory.max; touch /home/python_projects/outputs/{job}/go")
    site.await_job(job, state="failed")
    (found,) = site.run("gpufab", "explain", job, "--json").events[-1]["findings"]
    assert (found["nodes"], found["kind"]) == (["node1"], "host-out-of-memory")
    assert any("Memory cgroup out of memory: Killed process" in line for line in found["evidence"])


@pytest.fixture
def gpu(site):
    """A stand-in GPU, on a planted bus that hides the guest's own."""
    (gpu,) = plant_gpus(site.lab, "node1", 1)
    site.sh("node1", "mount --bind /run/lab-pci /sys/bus/pci/devices")
    yield gpu
    site.sh("node1", "umount /sys/bus/pci/devices")
    plant_gpus(site.lab, "node1", 0)


def xid_findings(site):
    done = site.run("gpufab", "doctor", "--json", "--skip", "speed", "--skip", "all-reduce", code=None)
    return [one for one in done.events[-1]["findings"] if one["kind"] == "xid"]


def test_doctor_finds_an_xid_in_the_kernel_log_until_the_next_boot(site, gpu):
    line = f"NVRM: Xid (PCI:{gpu.address.removesuffix('.0')}): 79, pid=7, name=python, GPU has fallen off the bus."
    # The journal takes the first word of a line from user space for the program's name, and removes it.
    site.sh("node1", "cat > /dev/kmsg", f"<4>kernel: {line}\n")
    (found,) = xid_findings(site)
    assert (found["nodes"], found["severity"], found["evidence"]) == (["node1"], "error", [line])

    # The kernel keeps only its latest lines. A firewall that logs, or a flood of other Xids, soon pushes this one out.
    site.sh(
        "node1", "while dmesg | grep -q Xid; do for _ in $(seq 50); do printf '<7>%0900d\\n' 0 > /dev/kmsg; done; done"
    )
    assert xid_findings(site) == [found]

    site.lab.reboot("node1")
    site.sh("node1", "mount --bind /run/lab-pci /sys/bus/pci/devices")
    assert xid_findings(site) == []
