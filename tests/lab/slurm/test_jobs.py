"""`--backend slurm` for users without rights. test_training.py has the jobs that need torch."""

import json
import re

import pytest

from provision.lab import wheels
from provision.lab.waiting import wait_until
from tests.lab.slurm.cluster import as_user, await_job, job_state, sbatch
from tests.lab.team.test_interactive import Screen
from tests.standins.wheels import write_wheel

pytestmark = pytest.mark.heavy

SECRET = "s3cret-of-alice"
TWO_NODES = ("--np", "2", "--nodes", "2")
NO_IMAGE = ("--image", "none")
RANKS = ("--launcher", "env", "--script", "train.py")
PLACE = """
import getpass, os, socket, sys
names = ["RANK", "WORLD_SIZE", "CUDA_VISIBLE_DEVICES", "TEXT", "SLURM_NTASKS"]
print(getpass.getuser(), socket.gethostname(), os.getcwd() == "/workspace", *map(os.getenv, names), sys.argv[1:])
"""
# It counts steps, and writes its checkpoint only when it is told to stop, which takes it a while.
SAVER = """
import os, pathlib, signal, sys, time
checkpoint = pathlib.Path(os.environ["GPUFAB_OUTPUT"], "step" + os.environ["RANK"])
if checkpoint.exists():
    sys.exit(print("resumed in attempt", os.environ["GPUFAB_ATTEMPT"], "from", checkpoint.read_text()))
stops = []
signal.signal(signal.SIGTERM, lambda *_: stops.append(1))
print("training")
while not stops:
    time.sleep(0.1)
time.sleep(2)
checkpoint.write_text("the checkpoint")
print("saved")
sys.exit(143)
"""


@pytest.fixture(autouse=True)
def _slurm_is_the_backend(alice, bob):
    for user in (alice, bob):
        user.configure(**user.settings, train_backend="slurm")


def gpufab(user, *words, **options):
    return user.run("gpufab", *words, **options)


@pytest.mark.parametrize("image", ["train", "none"])
def test_ranks_run_as_the_user_on_their_own_gpus_and_their_text_stays_text(site, alice, image):
    alice.write("train.py", PLACE)
    comment = "a \"b\" 'c' \\ #d $(id)"
    flags = ("--image", image, "--sbatch", f"comment={comment}", "--env", "TEXT=$(id) `id` 'a")
    # The image has no stand-in for the driver's library, and the hosts have.
    size = ("--np", "4", "--nodes", "2", *(["--cpu"] if image == "train" else []))
    done = alice.run("fab", "train", *RANKS, *size, *flags, "--", "$HOME", "a b")
    gpus = "" if image == "train" else "0,1"
    for rank, node in enumerate(["node1", "node1", "node2", "node2"]):
        expected = f"alice {node} {image == 'train'} {rank} 4 {gpus} $(id) `id` 'a None ['$HOME', 'a b']"
        assert f"[{node} rank {rank}] {expected}" in done.out, repr(done)
    slurm_id = re.search(r"Slurm's job (\d+)", done.out)[1]
    assert site.sh("node1", f"squeue -h -t all -j {slurm_id} -o %k") == comment
    assert "alice" not in site.sh("node1", "journalctl -q -t sudo || true")


def test_a_secret_reaches_the_ranks_and_not_slurm(site, alice):
    site.sh("node1", f"echo 'export TOKEN={SECRET}' > ~alice/.bash_profile")  # so that sbatch would save it
    try:
        line = 'echo "got $TOKEN, of ${#TOKEN} letters"; sleep 600'
        job = alice.submit(*TWO_NODES, "--cpu", "--secret", "TOKEN", "--command", line, env={"TOKEN": SECRET})
    finally:
        site.sh("node1", "rm ~alice/.bash_profile")
    alice.await_log(job, f"got ***, of {len(SECRET)} letters", times=2)
    slurm_id = alice.jobs()[job]["slurm_id"]
    script = site.sh("node1", f"scontrol write batch_script {slurm_id} -")
    assert job in script
    assert SECRET not in script + site.sh("node1", f"scontrol show job {slurm_id}; ps axww")
    places = site.sh("node1", "scontrol show config | awk '/^(StateSaveLocation|SlurmdSpoolDir)/ {print $3}'").split()
    assert "environment" in site.sh("node1", f"find {' '.join(places)} -path '*job.{slurm_id}*'")
    search = f"grep -rl {SECRET} {' '.join(places)} /mnt/shared/gpufab || true"
    assert site.sh("node1", search) == f"/mnt/shared/gpufab/alice/secrets/{job}/TOKEN"
    gpufab(alice, "stop", job)
    assert site.sh("node1", search) == ""


@pytest.mark.parametrize("grace_time", [0, 15])
def test_a_preempted_job_resumes_from_its_checkpoint_and_uses_no_restart(site, alice, grace_time):
    alice.write("train.py", SAVER)
    site.sh("node1", f"scontrol update PartitionName=low GraceTime={grace_time}")
    job = alice.submit(*RANKS, *NO_IMAGE, "--np", "4", "--sbatch", "partition=low")
    alice.await_log(job, "training", times=4)
    urgent = sbatch(site, "bob", "-N2 --gpus-per-node 2", "true")
    done = gpufab(alice, "logs", "-f", job)
    assert job_state(site, urgent)[0] == "COMPLETED"
    assert "Attempt 1 ended: Slurm preempted the job" in done.out, repr(done)
    assert done.out.count("resumed in attempt 2 from the checkpoint") == 4, repr(done)


def test_a_failed_job_is_requeued_and_then_explained(site, alice):
    program = "import os, time\nif os.environ['RANK'] == '0': time.sleep(600)\nimport no_such_module"
    alice.write("train.py", program)
    events = gpufab(alice, "train", *RANKS, *TWO_NODES, "--cpu", "--max-restarts", "1", "--json", code=1).events
    end = events[-1]
    assert (end["attempt"], end["message"]) == (2, "rank 1 on node2 exited with code 1"), events
    assert site.sh("node1", f"squeue -h -t all -j {alice.jobs()[end['job']]['slurm_id']} -O RestartCnt") == "1"
    (finding, *_) = gpufab(alice, "explain", "--json").events[-1]["findings"]
    assert (finding["nodes"], "no_such_module" in finding["cause"]) == (["node2"], True)


@pytest.mark.parametrize(("restarts", "state"), [(0, "failed"), (1, "succeeded")])
def test_a_node_that_goes_down_uses_a_restart(site, alice, restarts, state):
    line = 'echo running; [ "$GPUFAB_ATTEMPT" = 2 ] || sleep 600'
    job = alice.submit(*TWO_NODES, *NO_IMAGE, "--max-restarts", restarts, "--command", line)
    alice.await_log(job, "] running", times=2)
    site.sh("node1", "scontrol update NodeName=node2 State=down Reason=test")  # it returns as soon as it answers
    end = gpufab(alice, "wait", job, "--json", code=None).events[-1]
    assert (end["state"], end["attempt"], "node2" in end["message"]) == (state, restarts + 1, not restarts), end


def test_a_held_job_and_a_refused_one_have_slurms_reason(site, alice):
    site.sh("node1", "sacctmgr -i modify user alice set GrpTRES=gres/gpu=1")
    try:
        done = gpufab(alice, "train", *NO_IMAGE, "--np", "2", "--command", "true", "--name", "held", "--detach")
        assert "quota of GPUs (AssocGrpGRES)" in done.out, repr(done)
        assert "quota of GPUs" in gpufab(alice, "jobs", "--state", "waiting").out
        assert "quota of GPUs" in gpufab(alice, "explain", "held").out
        gpufab(alice, "wait", "held", "--timeout", "1", code=124)
        assert gpufab(alice, "stop", "held", "--json").events[-1]["message"] == "stopped by alice"
    finally:
        site.sh("node1", "sacctmgr -i modify user alice set GrpTRES=gres/gpu=-1")
    for more in ((), ("--dry-run",)):
        refused = gpufab(alice, "train", "--cpu", "--command", "true", "--sbatch", "account=other", *more, code=1)
        assert re.search(r"Slurm refused the job: .*Invalid account.*\nNext: Give --sbatch account", refused.err)


def test_a_job_is_listed_stopped_fetched_counted_and_pruned(site, alice, bob):
    alice.write("train.py", SAVER)
    job = alice.submit(*RANKS, *NO_IMAGE, *TWO_NODES, "--name", "verbs")
    alice.await_log(job, "training", times=2)
    listed = bob.jobs()[job]
    assert (listed["user"], listed["state"], list(listed["nodes"])) == ("alice", "running", site.names)
    assert "belongs to alice" in gpufab(bob, "logs", job, code=1).err
    assert "does not let you" in gpufab(bob, "stop", job, "--force", code=1).err
    node = gpufab(bob, "status", "--json").events[-1]["nodes"]["node2"]
    assert (node["slots"], node["free"], node["jobs"]) == (2, 1, [{"id": job, "user": "alice"}])
    assert "GPUs: 2 of 4 free" in gpufab(alice, "status").out
    entered = gpufab(
        alice, "shell", "verbs", "--rank", "1", "--", "sh", "-c", "hostname; cat; exit 3", code=3, input="in"
    )
    assert entered.out == "node2\nin"

    gpufab(alice, "stop", "verbs")
    gpufab(alice, "wait", "verbs", code=130)
    assert re.findall(r"\[.* rank .*", gpufab(alice, "logs", "--tail", "1", "--rank", "1").out) == [
        "[node2 rank 1] saved"
    ]
    gpufab(alice, "jobs", "fetch", "verbs", "../fetched")
    assert (alice.folder / "../fetched/step1").read_text() == "the checkpoint"

    def counted():
        return [row for row in gpufab(alice, "usage", "--json").events[-1]["jobs"] if row["id"] == job]

    assert wait_until(counted, seconds=30)
    (row,) = counted()
    assert row["name"] == "verbs"
    assert row["gpu_hours"] == pytest.approx(2 * (row["end"] - row["start"]) / 3600, abs=1e-6)
    gpufab(alice, "jobs", "prune", "verbs", "--outputs", "--yes")
    assert not list(site.lab.shared.glob(f"gpufab/alice/*/{job}*"))


@pytest.mark.parametrize("how", ["stop", "scancel"])
def test_ranks_in_the_image_have_time_to_save(site, alice, how):
    alice.write("train.py", SAVER)
    job = alice.submit(*RANKS, *TWO_NODES, "--cpu")
    alice.await_log(job, "training", times=2)
    if how == "stop":
        gpufab(alice, "stop", job)
    else:
        as_user(site, "alice", "scancel --me")
    done = gpufab(alice, "logs", "-f", job, code=130)
    assert done.out.count("] saved") == 2, repr(done)


def test_an_admin_stops_anothers_job_and_scancel_lets_the_ranks_save(site, alice):
    alice.write("train.py", SAVER)
    job = alice.submit(*RANKS, *NO_IMAGE, *TWO_NODES)
    alice.await_log(job, "training", times=2)
    site.sh("node1", f"sacctmgr -i modify user {site.lab.user} set AdminLevel=Operator")
    assert gpufab(site, "stop", job, "--force", "--backend", "slurm", "--json").events[-1]["state"] == "stopped"
    done = gpufab(alice, "logs", "-f", job, code=130)
    assert (done.out.count("] saved"), "cancelled in Slurm" in done.err) == (2, True), repr(done)


def test_the_ranks_are_stopped_before_slurms_own_time_limit(site, alice):
    alice.write("train.py", SAVER)
    site.sh("node1", "scontrol update PartitionName=low DefaultTime=1")
    try:
        done = gpufab(alice, "train", *RANKS, *NO_IMAGE, "--np", "1", "--sbatch", "partition=low", code=124)
    finally:
        site.sh("node1", "scontrol update PartitionName=low DefaultTime=INFINITE")
    assert ("] saved" in done.out, "DUE TO TIME LIMIT" in done.out) == (True, False), repr(done)


def test_a_shell_has_its_gpus_and_ends_its_job(site, alice):
    with Screen(alice, "gpufab", "shell", "--gpus", "2", *NO_IMAGE, "--name", "mine") as screen:
        screen.see(rb"a shell with 2 GPUs")
        screen.see(rb"\$ ")
        screen.type(b"echo $(id -un) has $CUDA_VISIBLE_DEVICES; tty; exit 7\n")
        screen.see(rb"alice has 0,1\s+/dev/pts")
        assert screen.code() == 7
    site.wait_for("node1", 'test -z "$(squeue -h)"')


def test_a_shell_in_the_image_outlives_its_connection(alice):
    with Screen(alice, "gpufab", "shell", "--cpu", "--name", "kept") as screen:
        screen.see(rb"[$>] ")
        screen.type(b"pwd | tee where\n")
        screen.see(rb"/workspace\r")
    assert gpufab(alice, "shell", "kept", "--", "cat", "where").out == "/workspace\n"
    assert gpufab(alice, "stop", "kept", "--json").events[-1]["state"] == "stopped"


def test_requirements_and_mounts_work_in_the_image(site, alice):
    (alice.folder / "wheels").mkdir()
    write_wheel(alice.folder / "wheels", "tiny", "1.0")
    alice.write("requirements.txt", "--find-links wheels\ntiny\n")
    alice.write("train.py", "import os, tiny; print('tiny', tiny.VERSION, os.access('/da,ta', os.W_OK))")
    wheels.fill(site.lab.wheelhouse, horovod=False, say=print)  # for uv
    index = ("--env", f"PIP_INDEX_URL={site.lab.url}/simple", "--env", f"PIP_TRUSTED_HOST={site.lab.url[7:]}")
    flags = (*RANKS, *TWO_NODES, "--cpu", *index, "--requirements", "requirements.txt")
    flags += ("--mount", "/mnt/shared/alice:/da,ta:ro")
    first, second = (gpufab(alice, "train", *flags).out for _ in range(2))
    assert [(out.count("installing"), out.count("tiny 1.0 False")) for out in (first, second)] == [(1, 2), (0, 2)]


def test_a_rendered_script_runs_under_plain_sbatch(site, alice):
    script = gpufab(alice, "render", "sbatch", *TWO_NODES, *NO_IMAGE, "--name", "hand", "--command", "hostname").out
    (site.lab.shared / "alice/job.sbatch").write_text(script)
    await_job(site, as_user(site, "alice", "sbatch --parsable job.sbatch"), "COMPLETED")
    assert "[node2 command] node2" in gpufab(alice, "logs", "-f", "hand").out


def test_an_inventory_with_only_a_login_node_is_enough_and_unshared_storage_is_named(site, bob):
    def configure(**settings):
        login = {"ansible_host": site.lab.host("node2").address, "ansible_user": "bob"}
        login |= {
            "ansible_ssh_private_key_file": str(bob.key),
            "ansible_ssh_common_args": "-o StrictHostKeyChecking=no",
        }
        variables = {"train_backend": "slurm", "train_slurm_image": "none", **settings}
        bob.write("inventory.yml", json.dumps({"all": {"hosts": {"login": login}, "vars": variables}}))

    site.sh("node2", "mv /etc/gpufab /etc/gpufab.aside")  # as on a cluster that gpufab has never seen
    try:
        configure(train_slurm_dir="/mnt/shared/%u/runs")
        assert "needs a size" in gpufab(bob, "train", "--command", "true", code=2).err
        gpufab(bob, "train", "--np", "4", "--output", "o", "--command", "echo $GPUFAB_GPUS > $GPUFAB_OUTPUT/$NODE_RANK")
        gpufab(bob, "jobs", "fetch", "o")
        assert (bob.folder / "outputs/o/1").read_text() == "2\n"
        for verb in ("jobs", "logs", "status", "usage", "explain"):
            assert not gpufab(bob, verb).err

        configure()  # the home directory, which is not shared here
        for nodes in ("node1", "node2"):
            flags = ("--np", "1", "--sbatch", f"nodelist={nodes}", "--command", "true")
            done = gpufab(bob, "train", *flags, code=int(nodes == "node1"))
            assert "is on a local disk" in done.err
            assert ("before it wrote to" in done.err) == (nodes == "node1"), repr(done)
    finally:
        site.sh("node2", "mv /etc/gpufab.aside /etc/gpufab")
        (bob.folder / "inventory.yml").unlink()
    assert "bob" not in site.sh("node2", "journalctl -q -t sudo || true")


def test_a_node_that_cannot_see_the_jobs_directory_is_named(alice):
    alice.configure(**alice.settings, train_backend="slurm", train_slurm_dir="~/local")
    try:
        end = gpufab(alice, "train", *TWO_NODES, *NO_IMAGE, "--command", "true", "--json", code=1).events[-1]
    finally:
        alice.configure(**alice.settings)
    assert end["message"].startswith("node2 cannot see /home/alice/local"), end
