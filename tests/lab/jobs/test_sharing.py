"""Many jobs and people on the same GPUs."""

import itertools
import json
import random
import re

import pytest

from provision.lab.waiting import wait_until

APPS = "/var/lib/nvidia-standin/apps"
# Notes which GPUs and ports its container has, and from when to when.
TENANT = """
import json, os, re, socket, time
config = json.loads(os.environ["TF_CONFIG"])
host, port = config["cluster"]["worker"][config["task"]["index"]].split(":")
listener = socket.create_server((host, int(port)))
gpus, began = re.findall(r"UUID: (GPU-[\\w-]+)", os.popen("nvidia-smi -L").read()), time.time()
print("holding")
while not os.path.exists("/usr/local/python_projects/crowd"):
    time.sleep(0.1)
time.sleep(3)
json.dump([gpus, began, time.time()], open(f"{os.environ['GPUFAB_OUTPUT']}/{os.environ['RANK']}", "w"))
"""


def gpus_of(site, *flags):
    plan = site.run("fab", "train", "--dry-run", "--json", *flags).events[-1]
    return {node["node"]: node["gpus"] for node in plan["nodes"]}


def kill_coordinator_and_standbys(site, job):
    """Whether any node had one. Until it dies, a coordinator may enrol standbys again, and they may replace it."""
    script = f"""
        systemctl stop 'gpufab-standby-*'
        systemctl kill -s KILL gpufab-coordinator-{job} 2>/dev/null && echo killed
        rm -fv /run/gpufab/enrolments/{job}.json
    """
    found = [site.sh(name, script) for name in site.names]
    return any(found)


@pytest.mark.heavy
def test_20_simultaneous_jobs_all_finish_and_never_share_a_gpu(site):
    sizes = random.Random(4).choices([1, 1, 2, 2, 3, 5], k=20)
    script = site.write("tenant.py", TENANT)
    site.configure(**{**site.settings, "ssh_connect_timeout": 30})
    flags = ("gpufab", "train", "--wait", "--detach", "--json", "--script", script, "--np")
    # These run while the others arrive, so that some jobs overlap however slowly the rest start.
    jobs = [site.run(*flags, 1).events[-1]["job"] for _ in range(3)]
    for job in jobs:
        site.await_log(job, "holding")
    jobs += [site.finish(process).events[-1]["job"] for process in [site.start(*flags, size) for size in sizes]]
    (site.lab.shared / "crowd").touch()
    spans = {}
    for job, size in zip(jobs, [1, 1, 1, *sizes], strict=True):
        site.run("gpufab", "logs", "-f", job)
        ranks = [json.loads(file.read_text()) for file in (site.lab.shared / "outputs" / job).iterdir()]
        gpus = {uuid for uuids, _, _ in ranks for uuid in uuids}
        assert len(ranks) == len(gpus) == size
        spans[job] = (gpus, min(began for _, began, _ in ranks), max(ended for *_, ended in ranks))
    for (gpus, began, ended), (others, start, end) in itertools.combinations(spans.values(), 2):
        assert ended < start or end < began or not gpus & others
    assert max(sum(start <= began < end for _, start, end in spans.values()) for _, began, _ in spans.values()) >= 3


def test_launches_at_the_same_instant_without_a_queue_get_different_gpus(site):
    flags = ("gpufab", "train", "--detach", "--json", "--script", "hold.py", "--np", "2")
    jobs = [site.finish(process).events[-1]["job"] for process in [site.start(*flags) for _ in range(4)]]
    parts = [(name, part) for job in jobs for name, part in site.jobs()[job]["nodes"].items()]
    assert sorted(uuid for _, part in parts for uuid in part["gpus"]) == sorted(itertools.chain(*site.gpus.values()))
    ports = [(name, port) for name, part in parts for port in part["ports"]]
    assert len(set(ports)) == len(ports)


def test_placement_avoids_processes_started_by_hand_and_excluded_gpus(site):
    first, second = site.gpus["node1"], site.gpus["node2"]
    site.sh("node1", f"printf '{first[0]}, 1, 30100, /usr/bin/python3\\n{first[1]}, 2, 25, kwin\\n' > {APPS}")
    site.write("host_vars/node1", f"train_exclude_gpus: [3, {second[0]}]")
    try:
        assert gpus_of(site, "--np", "4", "--limit", "node1,node2") == {"node1": first[1:3], "node2": second}
        job = site.submit("--np", "2", "--script", "hold.py", "--limit", "node3", "-u", "bob")
        short = site.run("fab", "train", "--np", "5", code=1).err
        assert "only 4 of 7 are free" in short
        assert "node1: python3 (pid 1, root), started by hand, has 1" in short
        assert f"node3: job {job} (bob) has 2" in short
    finally:
        site.sh("node1", f"rm {APPS}")
        (site.folder / "host_vars/node1").unlink()


def test_train_group_keeps_jobs_off_the_other_nodes(site):
    site.configure(**site.settings, train_group="all,!node1")
    assert "--np 4" in site.run("fab", "bootstrap").out
    job = site.submit("--wait", "--script", "hold.py")
    assert list(site.await_job(job, state="running")["nodes"]) == ["node2", "node3"]


@pytest.mark.heavy
def test_a_drained_node_takes_nobodys_jobs_and_holds_up_no_queue(site):
    running = site.submit("--np", "1", "--script", "hold.py", "--limit", "node1")
    assert running in site.run("fab", "drain", "node1", "--reason", "new fans").out
    try:
        assert "drained by ops (new fans)" in site.run("fab", "train", "--np", "5", "-u", "alice", code=1).err
        large = site.submit("--np", "7", "--wait", "--script", "hold.py")
        small = site.submit("--np", "3", "--wait", "--script", "hold.py")
        assert list(site.await_job(small, state="running")["nodes"]) == ["node2", "node3"]
        site.run("fab", "stop", small)
    finally:
        site.run("fab", "drain", "node1", "--undo")
    site.await_job(large, state="running")
    assert site.jobs()[running]["state"] == "running"


@pytest.mark.heavy
@pytest.mark.promise("queue")
def test_tickets_are_served_in_order_outlast_a_reboot_and_expire_with_their_waiter(site):
    site.configure(**site.settings, train_ticket_timeout=10)
    flags = ("--script", "hold.py", "--limit", "node2,node3", "--np")
    holder = site.submit(*flags, "3")
    dead, large, small = (site.submit("--wait", *flags, size, "--", f"go{size}") for size in "241")
    tickets = [site.jobs()[job]["ticket"] for job in (dead, large, small)]
    assert tickets == list(range(tickets[0], tickets[0] + 3))
    assert f"reserved for ticket {tickets[0]} (job {dead} of ops)" in site.run("fab", "train", *flags, "1", code=1).err

    site.lab.reboot("node1")
    assert [(site.jobs()[job]["state"], site.jobs()[job]["ticket"]) for job in (dead, large, small)] == [
        ("waiting", ticket) for ticket in tickets
    ]
    assert wait_until(lambda: not kill_coordinator_and_standbys(site, dead), seconds=60)
    site.await_job(dead, state="lost")
    site.run("fab", "stop", holder)
    site.await_job(large, state="running")
    assert [site.jobs()[job]["state"] for job in (dead, small)] == ["lost", "waiting"]
    (site.lab.shared / "go4").touch()
    assert re.search(r"1 GPU rank under tf-config on node[23]", site.await_log(small, "alive"))
