"""A job belongs to the cluster: it outlives its controller, and anyone with the inventory can see to it."""

import json
import re
import shutil
import signal

import pytest

from provision.lab.waiting import wait_until
from tests.lab.harness import NET, read_until

ALICE, BOB = {"GPUFAB_USER": "alice"}, {"GPUFAB_USER": "bob"}


def job_of(text):
    return re.search(r"Job (\S+):", text).group(1)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGHUP])
@pytest.mark.promise("detach")
def test_the_job_outlives_its_controller_and_is_followed_from_another_folder(site, tmp_path, ending):
    process = site.start("fab", "train", "--np", "6", "--script", "hold.py", "--", ending.name)
    job = job_of(read_until(process, "alive", 6))
    process.send_signal(ending)
    site.finish(process, {signal.SIGKILL: -9, signal.SIGHUP: 143}[ending])
    shutil.copy(site.folder / "inventory.yml", tmp_path)
    assert re.search(rf"{job} +running +ops +6 +node1, node2 +1 ", site.run("gpufab", "jobs", cwd=tmp_path).out)
    follower = site.start("gpufab", "logs", "-f", job[-6:], "--rank", "5", cwd=tmp_path)
    read_until(follower, "[node2 rank 5] alive")
    (site.lab.shared / ending.name).touch()
    assert re.findall(r"\[.*", site.finish(follower).out) == ["[node2 rank 5] done"]
    assert site.run("gpufab", "logs").out.count("] done") == 6


@pytest.mark.heavy
def test_an_attached_train_picks_its_job_up_again_after_losing_its_link(site):
    site.configure(**site.settings, ssh_silence_timeout=6)
    process = site.start("fab", "train", "--np", "5", "--script", "hold.py", "--", "link")
    read_until(process, "alive", 5)
    for name in site.names:
        site.sh(name, f"ip route add blackhole {NET}.2")
    try:
        read_until(process, "No node of the job answers")
        (site.lab.shared / "link").touch()
    finally:
        for name in site.names:
            site.sh(name, f"ip route delete blackhole {NET}.2")
    assert site.finish(process).out.count("] done") == 5


def test_ctrl_c_while_the_job_starts_leaves_nothing(site):
    process = site.start("gpufab", "train", "--script", "hold.py")
    read_until(process, "Job ")
    process.send_signal(signal.SIGINT)
    site.finish(process, 130)
    assert site.leftovers() == {}


@pytest.mark.heavy
def test_stop_gives_a_grace_period_and_touches_no_other_job(site):
    saves = (
        "import signal, sys, time\nsignal.signal(15, lambda *_: (time.sleep(7), sys.exit(print('saved'))))\nimport hold"
    )
    jobs = [site.submit("--np", "3", "--script", site.write("saves.py", saves)) for _ in range(2)]
    for job in jobs:
        site.await_log(job, "alive", 3)
    site.run("fab", "stop", jobs[0])
    assert site.run("fab", "logs", jobs[0]).out.count("] saved") == 3
    assert [site.jobs()[job]["state"] for job in jobs] == ["stopped", "running"]
    site.run("fab", "stop", jobs[1], "--grace", "0")
    assert "saved" not in site.run("fab", "logs", jobs[1]).out
    assert "had already stopped" in site.run("fab", "stop", jobs[1]).out


@pytest.mark.heavy
def test_members_run_jobs_as_themselves_without_sudo(site):
    writes = (
        "import os\nopen(os.environ['GPUFAB_OUTPUT'] + '/' + os.environ['RANK'], 'w').write(os.popen('id').read())\n"
    )
    job = site.submit("--np", "5", "--script", site.write("mine.py", writes + "import hold"), env=ALICE)
    site.await_log(job, "alive", 5)
    files = list((site.lab.shared / "outputs" / job).iterdir())
    assert {(file.stat().st_uid, file.read_text().split()[0]) for file in files} == {(2001, "uid=2001(alice)")}
    assert site.lab.run("node1", ["runuser", "-u", "alice", "--", "sudo", "-n", "true"]).returncode
    assert "only an admin can" in site.bootstrap(code=1, env=ALICE).err

    assert "belongs to alice" in site.run("fab", "stop", job, env=BOB, code=1).err
    bobs = site.submit("--np", "1", "--script", "hold.py", "-u", "bob")
    site.run("fab", "stop", bobs, env=BOB)
    assert site.jobs()[job]["state"] == "running"
    site.run("fab", "stop", job, "--force")
    assert (site.jobs()[job]["user"], site.jobs()[job]["message"]) == ("alice", "stopped by ops")

    site.configure(**{**site.settings, "train_users": ["alice"]})
    site.bootstrap()
    assert "add the account to train_users" in site.run("fab", "jobs", env=BOB, code=1).err
    site.configure(**site.settings)
    site.bootstrap()


def test_outputs_are_fetched_from_unshared_disks_too(site, tmp_path):
    site.configure(**{**site.settings, "workspace_dir": "/srv"})
    writes = """
import os
os.chdir(os.environ["GPUFAB_OUTPUT"]); os.makedirs("a b", exist_ok=True)
open("a b/" + os.environ["RANK"], "wb").write(bytes(range(256)) * 3000); open("empty", "w")
open("who", "w").write(os.environ["GPUFAB_NODE"])
"""
    job = job_of(site.run("fab", "train", "--np", "5", "--script", site.write("writes.py", writes)).out)
    site.run("fab", "jobs", "fetch", job, tmp_path)
    assert [(tmp_path / f"a b/{rank}").read_bytes() for rank in range(5)] == [bytes(range(256)) * 3000] * 5
    assert [(tmp_path / name).read_text() for name in ("who", "who.node2", "empty")] == ["node1", "node2", ""]
    assert "Fetched 0 files" in site.run("gpufab", "jobs", "fetch", job, tmp_path).out


@pytest.mark.heavy
def test_logs_are_capped_and_old_jobs_are_pruned(site):
    site.configure(**site.settings, train_max_log_mb=1)
    loud = site.write("loud.py", "print('first')\nfor n in range(200_000): print(n, 'x' * 100)\nprint('last', end='')")
    job = site.submit("--np", "1", "--script", loud)
    (node,) = site.await_job(job, state="succeeded")["nodes"]
    assert int(site.sh(node, f"du -sk /var/lib/gpufab/jobs/{job}/logs").split()[0]) < 1100
    lines = site.run("fab", "logs", job).out.splitlines()
    assert (lines[1].split()[-1], lines[-1].split()[-1]) == ("first", "last")
    assert sum("MB dropped here" in line for line in lines) == 1

    running = site.submit("--np", "1", "--script", "hold.py")
    assert site.run("fab", "jobs", "prune", "--json").events[-1]["jobs"] == []
    site.run("fab", "jobs", "prune", "--days", "0", "--force")
    assert list(site.jobs()) == [running]
    listing = "ls --ignore='0-agent-*' /var/lib/gpufab/jobs"  # that directory has the agent that wakes jobs at boot
    assert {line for name in site.names for line in site.sh(name, listing).split()} == {running}
    assert not list((site.lab.shared / "outputs").glob(f"{job}*"))  # it wrote nothing


def test_variables_mounts_and_a_set_up_line_reach_every_rank_and_secrets_nothing_else(site):
    secret, odd = "wandb-0123456789-key", "a b $(x) 'é\"\n"
    shows = """
import json, os
print(json.dumps([os.environ["ODD"], os.environ["SET_UP"], os.environ["VERSION"], open("/data/hostname").read()]))
print("key", os.environ["API_KEY"], os.environ["API_KEY"][::-1], os.access("/data", os.W_OK))
import hold
"""
    site.write("job.yml", "np: 5\nscript: shows.py\nargs: [shown]\nenv: {VERSION: 1.10}\nsecrets: [API_KEY]\n")
    site.write("shows.py", shows)
    flags = ("--env", f"ODD={odd}", "--mount", "/etc:/data:ro", "--setup", "export SET_UP=$(id -un)")
    hook = ("--on-end", 'echo "$GPUFAB_STATE $GPUFAB_EXIT_CODE $API_KEY" > $GPUFAB_OUTPUT/hook')
    job = site.submit("--job", "job.yml", *flags, *hook, env={"API_KEY": secret})
    said = site.await_log(job, "alive", 5)
    assert f"[node2 rank 4] {json.dumps([odd, 'ops', '1.10', 'node2' + chr(10)])}" in said
    assert said.count(f"key *** {secret[::-1]} False") == 5
    search = f"""
        docker inspect $(docker ps -q); ps -eww -o args; journalctl; grep -ra . /var/lib/gpufab/jobs/{job}
        cat /proc/$(pgrep -f '[p]ython /gpufab/kit/spawn.py' | tail -n 1)/environ | tr '\\0' ' '
    """
    assert all(
        secret not in site.lab.run(name, ["sh", "-c", f"({search}) | tr -cd ' -~'"]).stdout for name in site.names
    )
    (site.lab.shared / "shown").touch()
    told = site.lab.shared / "outputs" / job / "hook"
    assert wait_until(lambda: told.exists() and told.read_text() == f"succeeded 0 {secret}\n", seconds=60)
    assert site.leftovers() == {}
    assert all(site.lab.run(name, ["grep", "-rqs", secret, "/run/gpufab"]).returncode for name in site.names)

    broken = site.run("fab", "train", "--np", "1", "--script", "hold.py", "--setup", "conda activate x", code=127)
    assert "the set-up line failed" in broken.err
    assert "no /nowhere to mount" in site.run("fab", "train", "--mount", "/nowhere", code=1).err


def test_each_node_trains_on_its_own_interface_in_the_subnet(site):
    site.configure(**site.settings, train_network="10.99.0.0/24")
    for number in (1, 2):
        site.sh(f"node{number}", f"ip link add ib{number} type veth; ip address add 10.99.0.{number}/24 dev ib{number}")
    done = site.run("fab", "train", "--np", "5", "--dry-run", "--json")
    second = done.events[-1]["commands"][1]
    assert second["rank_env"]["NCCL_SOCKET_IFNAME"] == "=ib2"
    assert json.loads(second["each_rank"][0]["TF_CONFIG"])["cluster"]["worker"][4] == "10.99.0.2:29500"
    assert "no address in 10.99.0.0/24" in done.only("warning")["message"]
    for number in (1, 2):
        site.sh(f"node{number}", f"ip link delete ib{number}")
