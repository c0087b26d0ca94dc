"""Using and changing a cluster that the role slurm has made. tests/lab/test_slurm_lifecycle.py makes its own."""

import json

import pytest

from provision.lab.waiting import wait_until
from tests.lab.harness import read_until
from tests.lab.slurm.cluster import as_user, await_job, job_state, sbatch
from tests.standins import clear_xids, plant_xid

pytestmark = pytest.mark.heavy


def node_state(site, name):
    """The state and the reason."""
    return tuple(site.sh("node1", f"sinfo -h -p main -n {name} -o '%T|%E'").split("|"))


def await_return(site, name, state):
    """Slurm has a node register again before it uses it."""
    assert wait_until(lambda: node_state(site, name) == (state, "none"), seconds=60), node_state(site, name)


def test_a_second_run_and_a_check_change_nothing(site):
    site.assert_settled()
    site.assert_settled("--check")


def test_a_user_without_rights_runs_the_image_on_both_nodes(site):
    record = json.loads(as_user(site, "alice", "cat /etc/gpufab/slurm.json", "node2"))
    assert (record["control_node"], record["shared_dir"]) == ("node1", "/mnt/shared")
    program = "import getpass, socket, sys; print(socket.gethostname(), getpass.getuser(), sys.executable)"
    command = f"srun -N2 apptainer exec --unsquash {record['images']['train']} python3 -c '{program}'"
    output = as_user(site, "alice", f"! docker ps >/dev/null 2>&1; mkdir -p /mnt/shared/gpufab/alice; {command}")
    assert sorted(line.split()[:2] for line in output.splitlines()) == [["node1", "alice"], ["node2", "alice"]]


def test_secrets_and_the_database_are_closed_and_daemons_listen_only_on_the_cluster_address(site):
    private = "/etc/munge/munge.key /etc/gpufab/slurm-munge.key /run/gpufab-slurm-db /var/lib/gpufab-slurm/queue"
    private += " /var/lib/gpufab-slurm/accounting"
    site.sh("node1", f"ls -d {private}")
    assert as_user(site, "alice", f"for path in {private}; do test ! -r $path || echo $path; done") == ""
    rows = site.sh("node1", "ss -Hltnp | grep -E 'slurm|maria'").splitlines()
    address = site.lab.host("node1").address
    assert {row.split()[3] for row in rows} == {f"{address}:{port}" for port in (6817, 6818, 6819)}
    key = site.sh("node1", "cat /etc/munge/munge.key").encode()
    files = [path for top in (site.folder, site.home) for path in top.rglob("*") if path.is_file()]
    assert [path for path in files if key in path.read_bytes()] == []


def test_a_quota_holds_one_job_and_changing_it_leaves_the_running_one_alone(site, set_slurm):
    running = sbatch(site, "alice", "--gpus 2 --time 2:00:00")
    await_job(site, running, "RUNNING")
    set_slurm(slurm_users=[{"name": "alice", "max_gpus": 1, "max_time": "1h", "shares": 2}, "bob"])
    site.assert_settled("--roles", "slurm")
    held, others = sbatch(site, "alice", "--gpus 1"), sbatch(site, "bob", "--gpus 1")
    await_job(site, others, "RUNNING")
    await_job(site, held, "PENDING", "AssocGrpGRES")
    set_slurm(slurm_users=[{"name": "alice", "max_gpus": 3}])
    await_job(site, held, "RUNNING")
    assert [job_state(site, job)[0] for job in (running, others)] == ["RUNNING", "RUNNING"]
    assert "AssocMaxSubmitJobLimit" in as_user(site, "bob", "! sbatch --wrap true 2>&1")


def test_fair_share_lets_a_newcomer_ahead_of_a_long_sweep(site):
    site.sh("node1", "sacctmgr -i modify user name=alice,bob account=users set rawusage=0")
    running = sbatch(site, "alice", "-N2 --gpus-per-node 2")
    await_job(site, running, "RUNNING")
    sweep = [sbatch(site, "alice", "-N2 --gpus-per-node 2") for _ in range(3)]
    newcomer = sbatch(site, "bob", "-N2 --gpus-per-node 2")
    first_in_line = "squeue -h -t pending --sort=-p,i -o %i | head -1"
    assert wait_until(lambda: site.sh("node1", f"sleep 1; {first_in_line}") == newcomer, seconds=200)
    site.sh("node1", f"scancel {running}")
    await_job(site, newcomer, "RUNNING")
    assert {job_state(site, job)[0] for job in sweep} == {"PENDING"}


def test_a_job_of_a_preemptible_partition_is_requeued(site):
    low = sbatch(site, "alice", "-p low -N2 --gpus-per-node 2")
    await_job(site, low, "RUNNING")
    await_job(site, sbatch(site, "bob", "--gpus 1"), "RUNNING")
    await_job(site, low, "PENDING")


def test_a_quarantine_drains_the_node_until_it_is_released(site):
    job = sbatch(site, "alice", "-w node2")
    await_job(site, job, "RUNNING")
    try:
        plant_xid(site.lab, "node2", 79)
        site.sh("node2", "systemctl start gpufab-health.service")
        state, reason = node_state(site, "node2")
        assert (state, reason.startswith("gpufab: quarantined"), "79" in reason) == ("draining", True, True)
        site.assert_settled("--roles", "slurm")
        site.run("gpufab", "release", "node2", "--seconds", "1")
        await_return(site, "node2", "mixed")
    finally:
        clear_xids(site.lab, "node2")
    assert job_state(site, job)[0] == "RUNNING"


def test_gpufabs_drain_reaches_slurm_and_an_admins_own_is_left_alone(site):
    site.run("gpufab", "drain", "node2", "--reason", 'a "new" fan')
    assert node_state(site, "node2") == ("drained", "gpufab: drained by ops: a 'new' fan")
    site.run("gpufab", "drain", "node2", "--undo")
    await_return(site, "node2", "idle")
    site.sh("node1", "scontrol update NodeName=node2 State=DRAIN Reason=mine")
    site.sh("node2", "systemctl start gpufab-health.service")
    assert node_state(site, "node2") == ("drained", "mine")
    site.sh("node1", "scontrol update NodeName=node2 State=RESUME")
    await_return(site, "node2", "idle")


def test_a_gpu_moves_to_the_built_in_queue_only_when_slurm_is_not_using_it(site, set_slurm):
    dry_run = ("gpufab", "train", "--np", "1", "--dry-run", "--json", "--limit", "node2", "--launcher", "env")
    assert "Slurm has GPUs" in site.run(*dry_run, code=2).text
    job = sbatch(site, "alice", "-w node2 --gpus 2")
    await_job(site, job, "RUNNING")
    deferred = set_slurm(slurm_keep_gpus=[0]).only("deferred")
    assert (deferred["node"], f"Slurm job {job}" in deferred["message"]) == ("node2", True)
    assert job_state(site, job)[0] == "RUNNING"
    site.sh("node1", f"scancel {job}")
    await_job(site, job, "CANCELLED")
    assert set_slurm(slurm_keep_gpus=[0]).results("deferred") == []
    kept, slurms = site.gpus["node2"]
    assert site.run(*dry_run).events[-1]["nodes"][0]["gpus"] == [kept]
    assert as_user(site, "alice", "srun -w node2 --gpus 1 printenv CUDA_VISIBLE_DEVICES") == slurms


def test_a_partition_is_not_dropped_under_its_jobs(site, set_slurm):
    job = sbatch(site, "alice", "-p low")
    await_job(site, job, "RUNNING")
    assert f"Slurm job {job}" in set_slurm(slurm_partitions=["main"]).only("deferred")["message"]
    assert job_state(site, job)[0] == "RUNNING"


@pytest.mark.parametrize("line", [{"KilWait": 3}, {"SchedulerType": "sched/nonesuch"}])
def test_a_line_that_slurm_rejects_is_undone(site, set_slurm, line):
    job = sbatch(site, "alice", "-N2")
    await_job(site, job, "RUNNING")
    failure = set_slurm(slurm_conf={**site.settings["slurm_conf"], **line}, code=1).only("failed")
    assert "undone" in failure["message"]
    assert job_state(site, job)[0] == "RUNNING"
    assert as_user(site, "alice", "srun -N2 hostname | sort", "node2").split() == site.names


def test_a_rolling_reboot_waits_for_the_running_job_and_keeps_the_queue(site):
    everything = "-N2 --gpus-per-node 2 --no-requeue"
    running = sbatch(site, "alice", everything, "until [ -e go-on ]; do sleep 0.2; done")
    await_job(site, running, "RUNNING")
    queued = sbatch(site, "bob", everything, "srun true")
    process = site.start("gpufab", "reboot")
    read_until(process, f"node2: waiting for Slurm job {running} (alice)")
    site.sh("node2", "systemctl start gpufab-health.service")  # which also gives Slurm the node's drain
    assert node_state(site, "node2") == ("draining", "gpufab upgrade or reboot")
    (site.lab.shared / "alice/go-on").touch()
    assert site.finish(process).out.count("has passed its checks") == 2
    await_job(site, queued, "COMPLETED")
    assert site.sh("node1", f"sacct -nPX -j {running} -o state") == "COMPLETED"
    for name in site.names:
        await_return(site, name, "idle")


def test_the_cluster_and_its_queue_come_back_after_a_power_cut(site):
    job = sbatch(site, "alice", "--hold --comment outlives-the-cut -N2 --gpus-per-node 1", "true")
    site.wait_for("node1", "grep -qa outlives-the-cut /var/lib/gpufab-slurm/queue/job_state")
    for action in (site.lab.power_off, site.lab.power_on):
        for name in site.names:
            action(name)
    site.wait_for("node1", f"scontrol release {job}")
    await_job(site, job, "COMPLETED")
