"""`upgrade` and `reboot` on four hosts with jobs. node1 has the registry and the queue, and each host has two GPUs."""

import json
import signal

import pytest

from tests.lab.harness import fresh_site, read_until
from tests.lab.jobs.conftest import HOLD, gpu_cluster_settings
from tests.lab.maintenance.cluster import changes, install_tool, installed, note_boots, publish, steps
from tests.standins import plant_gpus

pytestmark = pytest.mark.heavy

DRIVER = "/var/lib/nvidia-standin/driver"
# It saves its count when it is told to stop, and ends once it has found one.
COUNTING = """
import os, signal, sys, time
path = os.environ["GPUFAB_OUTPUT"] + "/count"
if os.path.exists(path):
    sys.exit(print("resumed from", open(path).read()))
def save(*_):
    with open(path, "w") as file:
        file.write("42")
    sys.exit(0)
signal.signal(signal.SIGTERM, save)
print("alive", flush=True)
for _ in range(600):
    time.sleep(1)
"""


def set_up(site):
    site.settings = gpu_cluster_settings(site) | {"train_users": [], "train_lease_timeout": 10}
    for name in site.names:
        plant_gpus(site.lab, name, 2)
    site.configure(**site.settings)
    site.bootstrap()
    install_tool(site, site.names)
    note_boots(site)
    site.write("hold.py", HOLD)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with fresh_site(tmp_path_factory.mktemp("roll"), hosts=4) as site:
        set_up(site)
        yield site


@pytest.fixture(autouse=True)
def _nothing_is_left(site):
    site.configure(**site.settings)
    steps(site)
    yield
    for path in (*site.lab.shared.glob("block-*"), *site.lab.shared.glob("go-*")):
        path.unlink()
    site.recover()
    site.run("gpufab", "drain", "all", "--undo")


def hold(site, until, *flags):
    return site.submit("--script", "hold.py", *flags, "--", f"go-{until}", env={"TOKEN": "a secret"})


def running(site, until, *flags):
    job = hold(site, until, *flags)
    site.await_log(job, "alive 1")
    return job


def let_go(site, name):
    (site.lab.shared / f"go-{name}").touch()


def drains(site):
    texts = {name: site.sh(name, "cat /var/lib/gpufab/drain.json 2>/dev/null || true") for name in site.names}
    return {name: json.loads(text) for name, text in texts.items() if text}


def assert_all_succeed_at_once(site, *jobs):
    site.run("gpufab", "wait", "--timeout", "150", *jobs)
    listed = site.jobs()
    assert [listed[job]["attempt"] for job in jobs] == [1] * len(jobs)


def in_turn(*numbers):
    return [f"{step} node{number}" for number in numbers for step in ("install", "reboot")]


def test_a_busy_cluster_is_checked_and_then_upgraded_and_no_job_fails(site):
    version = publish(site)
    wide = running(site, "wide", "--np", "2", "--nodes", "2", "--limit", "node3,node4")
    single = running(site, "single", "--np", "1", "--max-restarts", "1", "--limit", "node2,node4")
    assert list(site.jobs()[single]["nodes"]) == ["node4"]
    let_go(site, "queued")
    queued = [hold(site, "queued", "--np", "8", "--wait", *flags) for flags in ((), (), ("--secret", "TOKEN"))]

    before = site.sh("node2", "ls -lR --full-time /var/lib/apt /var/lib/dpkg/status")
    preview = site.run("fab", "upgrade", "--check", "--json")
    assert changes(preview)["node2", "packages"] == f"install 1 package: lab-tool {version}"
    assert preview.events[-1]["awaiting_reboot"] == site.names
    assert f"node3 would wait for job {wide}" in preview.out
    assert site.sh("node2", "ls -lR --full-time /var/lib/apt /var/lib/dpkg/status") == before
    assert (steps(site), drains(site)) == ([], {})

    process = site.start("fab", "upgrade")
    read_until(process, f"node3: waiting for job {wide}")
    assert (steps(site), list(drains(site))) == (in_turn(2), ["node3"])
    let_go(site, "wide")
    read_until(process, f"node4: waiting for job {single}")
    let_go(site, "single")
    site.finish(process)
    assert (steps(site), drains(site)) == (in_turn(3, 4, 1), {})
    assert_all_succeed_at_once(site, wide, single, *queued)
    assert {installed(site, name) for name in site.names} == {f"installed {version}"}
    assert len(site.run("gpufab", "upgrade", "--json").results("skipped")) == 4


def test_a_killed_run_is_completed_by_the_next_which_outlasts_a_dropped_connection(site):
    version = publish(site)
    job = running(site, "job", "--np", "2", "--limit", "node4")
    site.run("gpufab", "drain", "node3", "--reason", "new fans")
    earlier = drains(site)
    let_go(site, "queued")
    queued = hold(site, "queued", "--np", "6", "--wait")
    blocks = {name: site.lab.shared / f"block-{name}" for name in ("node2", "node3")}
    for path in blocks.values():
        path.touch()

    process = site.start("gpufab", "upgrade")
    site.wait_for("node2", "grep -q 'install node2' /mnt/shared/steps")
    process.kill()
    site.finish(process, -signal.SIGKILL)
    site.wait_for("node2", "flock -n /run/gpufab/lock true")
    blocks["node2"].unlink()
    site.wait_for("node2", "test ! -d /run/gpufab-upgrade")
    assert (installed(site, "node2"), list(drains(site))) == (f"installed {version}", ["node2", "node3"])

    process = site.start("gpufab", "upgrade", "--json")
    site.wait_for("node3", "grep -q 'install node3' /mnt/shared/steps")
    site.sh("node3", "kill $(pgrep -u ops sshd)")
    blocks["node3"].unlink()
    read_until(process, f"node4: waiting for job {job}")
    let_go(site, "job")
    site.finish(process)
    assert (steps(site), drains(site)) == (in_turn(2, 3, 4, 1), earlier)
    assert_all_succeed_at_once(site, job, queued)
    assert site.sh("node2", "ls /var/lib/gpufab | grep maintenance || true") == ""


def test_the_registrys_node_waits_for_jobs_elsewhere_and_ctrl_c_ends_the_drains(site):
    job = running(site, "job", "--np", "1", "--limit", "node4")
    process = site.start("gpufab", "reboot", "--limit", "node1")
    read_until(process, f"waiting for job {job} (ops), since node1 has the registry")
    assert list(drains(site)) == site.names
    assert "another run is in progress" in site.run("gpufab", "reboot", "--limit", "node2", code=1).err
    process.send_signal(signal.SIGINT)
    site.finish(process, 130)
    assert (steps(site), drains(site)) == ([], {})


def test_reboot_moves_a_job_that_allows_restarts_and_waits_for_any_other(site):
    fixed = running(site, "fixed", "--np", "1", "--limit", "node2")
    script = site.write("count.py", COUNTING)
    movable = site.submit("--script", script, "--np", "1", "--max-restarts", "1", "--limit", "node2,node3")
    site.await_log(movable, "alive")
    assert list(site.jobs()[movable]["nodes"]) == ["node2"]
    process = site.start("gpufab", "reboot", "--limit", "node2", "--move")
    read_until(process, f"Job {fixed} is not moved")
    assert list(site.await_job(movable, state="succeeded")["nodes"]) == ["node3"]
    assert "resumed from 42" in site.run("gpufab", "logs", movable).out
    let_go(site, "fixed")
    site.finish(process)
    assert (steps(site), drains(site)) == (["reboot node2"], {})
    assert_all_succeed_at_once(site, fixed)


def test_drain_takes_patterns_and_waits(site):
    job = running(site, "job", "--np", "1", "--limit", "node3")
    done = site.run("fab", "drain", "node*", "!node1", "--wait", "--timeout", "1", "--json", code=124)
    assert (list(drains(site)), done.events[-1]["busy"]) == (site.names[1:], {"node3": [job]})
    completing = {"_GPUFAB_COMPLETE": "bash_complete", "COMP_WORDS": "gpufab stop ", "COMP_CWORD": "2"}
    assert site.run("gpufab", env=completing).out == f"plain,{job}\n"
    process = site.start("gpufab", "drain", "node2,node3", "--wait")
    read_until(process, f"node[2-3] take no new jobs. Still running there: {job}")
    let_go(site, "job")
    site.finish(process)
    assert site.sh("node3", "docker ps -q --filter label=gpufab.job") == ""
    site.run("gpufab", "drain", "node2", "nod3", "--undo", code=2)
    assert list(drains(site)) == site.names[1:]


def test_run_streams_and_goes_in_turn_until_a_node_fails(site):
    line = "echo began; until [ -e /mnt/shared/go-run ]; do sleep 0.1; done; [ $(hostname) != node2 ]"
    process = site.start("gpufab", "run", "--serial", "1", "--stream", "--become", line)
    assert read_until(process, "began") == "[node1] began\n"
    let_go(site, "run")
    rest = "[node2] began\nnode1: exit 0\nnode[3-4] (2 nodes): not run, because it failed on node2\nnode2: exit 1\n"
    assert site.finish(process, 1).out == rest


def test_run_lets_apt_finish_past_its_default_limit_and_after_ctrl_c(site):
    version = publish(site, tail="")
    processes = {}
    for name in ("node2", "node3"):
        (site.lab.shared / f"block-{name}").touch()
        processes[name] = site.start("gpufab", "run", "-b", "--limit", name, "apt-get update && apt-get -y upgrade")
        site.wait_for(name, f"grep -q 'install {name}' /mnt/shared/steps")
    processes["node3"].send_signal(signal.SIGINT)
    site.finish(processes["node3"], 130)
    site.wait_for("node2", "! pgrep -xf 'timeout 60 cat'")
    for path in site.lab.shared.glob("block-*"):
        path.unlink()
    site.finish(processes["node2"])
    site.wait_for("node3", "! pgrep -x apt-get")
    assert [installed(site, name) for name in processes] == [f"installed {version}"] * 2


def test_a_node_that_comes_back_without_its_gpus_stops_the_roll(site):
    site.configure(**site.settings, driver_reboot_timeout=40)
    publish(site, f"touch /run/reboot-required; echo not-loaded > {DRIVER}")
    done = site.run("gpufab", "upgrade", "--json", code=1)
    failure = done.only("failed")
    assert (failure["node"], "no working driver" in failure["message"]) == ("node2", True)
    assert [result["node"] for result in done.results("blocked")] == ["node3", "node4", "node1"]
    assert (steps(site), list(drains(site))) == (in_turn(2), ["node2"])

    site.sh("node2", f"echo working > {DRIVER}; systemctl restart nvidia-standin")  # which makes its device nodes
    site.run("gpufab", "upgrade", "--limit", "node2")
    assert (steps(site), drains(site)) == ([], {})
