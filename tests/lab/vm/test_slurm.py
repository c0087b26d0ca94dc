"""Slurm with the role's own defaults, which need a kernel with cgroup v2."""

import pytest

from tests.lab.harness import fresh_site
from tests.lab.slurm.cluster import NO_CONTAINERS, USERS, as_user, await_job, new_user, prepare_host, sbatch
from tests.lab.vm.guests import SLOW
from tests.standins import slurm

pytestmark = pytest.mark.heavy

# The stand-in's device files are all /dev/null, which a cgroup could not tell apart. These are unused consoles.
DISTINCT_DEVICES = "for n in $(seq 0 8); do rm -f /dev/nvidia$n; mknod -m 666 /dev/nvidia$n c 4 4$n; done"
OPENABLE = "for n in $(seq 0 7); do if (: </dev/nvidia$n) 2>/dev/null; then echo $n; fi; done"


@pytest.fixture(scope="module", params=["bookworm", "trixie"])
def site(tmp_path_factory, request):
    with fresh_site(tmp_path_factory.mktemp("slurm"), 1, request.param, vm=True) as site:
        slurm.offer_packages(site.lab)
        site.sh("node1", "mkdir -p /mnt/shared")
        site.gpus = prepare_host(site, "node1", 9)  # Slurm gets eight, as in a usual server
        site.sh("node1", "mount --bind /run/lab-pci /sys/bus/pci/devices")
        site.sh("node1", DISTINCT_DEVICES)
        # The guest has fewer processors than the two jobs need.
        processors = {"CPUs": 2, "SocketsPerBoard": 1, "CoresPerSocket": 2, "ThreadsPerCore": 1}
        small = {"slurm_conf": {"SlurmdParameters": "config_overrides"}, "slurm_node_conf": processors}
        site.settings = {**SLOW, **NO_CONTAINERS, **small, "slots": None, "slurm_shared_dir": "/mnt/shared"}
        site.configure(**site.settings, slurm_users=list(USERS), slurm_keep_gpus=[8])
        site.bootstrap()
        yield site


def test_a_job_cannot_open_another_jobs_gpu(site):
    assert as_user(site, "bob", OPENABLE).split() == list("01234567")
    assert as_user(site, "bob", f"srun sh -c '{OPENABLE}'") == ""
    job = sbatch(site, "alice", "--gpus 1 -o out", f"{OPENABLE}; echo ready; sleep infinity")
    site.wait_for("node1", "grep ready /mnt/shared/alice/out")
    assert site.sh("node1", "cat /mnt/shared/alice/out").split() == ["0", "ready"]
    output = as_user(site, "bob", f"srun --gpus 1 sh -c '{OPENABLE}; printenv CUDA_VISIBLE_DEVICES'")
    assert output.split() == ["1", site.gpus[1]]
    site.sh("node1", "systemctl restart slurmd")
    assert as_user(site, "alice", f"srun --jobid {job} sh -c '{OPENABLE}'") == "0"
    site.sh("node1", f"scancel {job}")
    await_job(site, job, "CANCELLED")


def test_a_job_cannot_exceed_its_memory(site):
    job = sbatch(site, "alice", "--mem 60", "exec python3 -c 'b\"x\" * 300_000_000'")
    await_job(site, job, "OUT_OF_MEMORY", seconds=180)


def test_a_training_job_is_confined_too_and_has_time_to_save(site, tmp_path):
    alice = new_user(site, "alice", tmp_path)
    alice.configure(**alice.settings, **SLOW, train_backend="slurm")
    line = f"echo opens $({OPENABLE}); trap 'sleep 2; echo saved; exit' TERM; echo ready; sleep infinity & wait"
    job = alice.submit("--np", "2", "--image", "none", "--command", line)
    alice.await_log(job, "] ready")
    alice.run("gpufab", "stop", job)
    log = alice.run("gpufab", "logs", job).out
    assert ("] opens 0 1\n" in log, "] saved" in log) == (True, True), log
    site.wait_for("node1", "! pgrep -u alice sleep")
