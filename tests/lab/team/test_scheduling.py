"""Time limits, idle GPUs, CPU jobs, and what a waiting job does about nodes that are full, cut off or down."""

import contextlib

import pytest

from tests.lab.harness import NET
from tests.standins.gpus import set_gpu_use

SAVES = """
import os, signal, sys, time
note = os.environ["GPUFAB_OUTPUT"] + "/saved"
print("found", os.path.exists(note))
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1), open(note, "w"), sys.exit(0)))
import hold
"""
HOLD = ("--script", "hold.py")


@contextlib.contextmanager
def full_disk(admin, name):
    """gpufab's own directory moves to a small filesystem, which `fill` then fills."""
    state = "/var/lib/gpufab"
    admin.sh(name, "mkdir -p /small; mount -t tmpfs -o size=128m small /small")
    # The registry's container keeps its own mount of its data.
    admin.sh(name, f"tar -C {state} --exclude=./registry -c . | tar -C /small -x; mount --bind /small {state}")
    try:
        yield lambda: admin.sh(name, f"cat /dev/zero > {state}/filler 2>/dev/null || true")
    finally:
        admin.sh(name, f"rm -f {state}/filler")
        admin.recover()
        admin.sh(name, f"umount -l {state}; rm -rf {state}/jobs; cp -a /small/. {state}; umount -l /small")


@pytest.mark.promise("time-limit")
def test_a_time_limit_gives_the_grace_period_and_the_job_can_be_resumed(alice):
    script = alice.write("saves.py", SAVES)
    done = alice.run(
        "fab", "train", "--np", "1", "--script", script, "--time", "6s", "--max-restarts", "2", "--json", code=124
    )
    end = done.events[-1]
    assert (end["state"], end["attempt"]) == ("stopped", 1)
    assert "reached its time limit of 6 s" in end["message"]
    assert any("reaches its time limit" in event.get("message", "") for event in done.events[:-1])
    resumed = alice.run("fab", "resume", end["job"], "--time", "8", code=124)
    assert "found True" in resumed.out
    assert "time limit of 8 s" in resumed.err


@pytest.mark.heavy
def test_the_admins_limits_bind_everyone_and_also_a_job_that_was_already_waiting(admin, alice, bob, set_policy):
    holder = admin.submit("--np", "4", "--limit", "node1", *HOLD)
    waiting = alice.submit("--np", "4", "--limit", "node1", "--wait", *HOLD)
    set_policy(train_max_time="8s")
    assert "longer than train_max_time" in bob.run("fab", "train", "--time", "1h", *HOLD, code=2).err
    assert "time limit of 8 s" in bob.run("fab", "train", "--np", "1", *HOLD, code=124).err
    assert admin.jobs()[holder]["state"] == "running"
    admin.run("fab", "stop", holder)
    assert admin.await_job(waiting, state="stopped")["exit_code"] == 124


@pytest.mark.heavy
def test_idle_gpus_are_freed_after_a_warning_and_busy_ones_are_not(admin, alice, bob, set_policy):
    set_policy(train_idle_timeout="16s")
    set_gpu_use(admin.lab, "node2", 80)
    try:
        busy = bob.submit("--np", "2", "--limit", "node2", *HOLD)
        no_gpus = bob.submit("--cpu", *HOLD)
        idle = alice.submit("--np", "2", "--limit", "node3", *HOLD)
        assert (
            "idle"
            in alice.await_job(
                idle, warning="its GPUs are idle, and it will be stopped unless it uses them within 8 s"
            )["warning"]
        )
        assert "train_idle_timeout" in alice.await_job(idle, state="stopped")["message"]
        assert "will be stopped" in alice.run("fab", "logs", idle).err
        assert [(bob.jobs()[job]["state"], bob.jobs()[job]["warning"]) for job in (busy, no_gpus)] == [
            ("running", "")
        ] * 2
    finally:
        set_gpu_use(admin.lab, "node2", 0)


def test_a_cpu_job_holds_no_gpu_and_does_not_queue_behind_jobs_that_need_one(admin, alice, bob):
    sees = bob.write(
        "sees.py", "import os\nprint('gpus', os.environ['GPUFAB_GPUS'], os.system('nvidia-smi -L') != 0)\nimport hold"
    )
    first = bob.submit("--cpu", "--script", sees)
    assert "gpus 0 True" in bob.await_log(first, "alive")
    everything = alice.submit("--np", "8", *HOLD)
    waiting = alice.submit("--np", "1", "--wait", *HOLD)
    second = bob.submit("--cpu", "--np", "2", *HOLD)
    jobs = admin.jobs()
    assert [jobs[job]["state"] for job in (first, everything, waiting, second)] == [
        "running",
        "running",
        "waiting",
        "running",
    ]
    assert [part["gpus"] for part in jobs[second]["nodes"].values()] == [[]]
    assert jobs[waiting]["message"] == "it needs 1 slot, and 0 are free"


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["node1", "node3"])
def test_a_node_with_a_full_disk_is_passed_over_and_its_jobs_are_not_lost(admin, alice, name):
    go = f"full-{name}"
    others = ",".join(other for other in admin.names if other != name)
    with full_disk(admin, name) as fill:
        there = alice.submit("--np", len(admin.gpus[name]), "--limit", name, *HOLD, "--", go)
        elsewhere = alice.submit("--limit", others, *HOLD)
        waiting = [alice.submit("--np", "1", "--wait", *HOLD, "--", go) for _ in range(2)]
        alice.await_log(there, "alive", len(admin.gpus[name]))
        fill()
        waiting.append(alice.submit("--np", "1", "--wait", *HOLD, "--", go))
        (admin.lab.shared / go).touch()
        assert alice.run("fab", "logs", "-f", "--json", there, code=None).events[-1]["state"] in ("succeeded", "failed")
        alice.run("fab", "stop", elsewhere)
        for job in waiting:
            assert name not in alice.await_job(job, state="succeeded")["nodes"]
        assert alice.jobs()[there]["ended"]
        new = alice.run("fab", "train", "--np", "2", *HOLD, "--", go)
        assert f"{name} is left out: the disk /var/lib/gpufab is full" in new.err


@pytest.mark.heavy
def test_lines_that_a_full_disk_has_swallowed_are_reported(admin, alice):
    loud = alice.write("loud.py", "import hold\nfor n in range(2000): print(n, 'x' * 100)")
    with full_disk(admin, "node3") as fill:
        flags = ("--np", "1", "--limit", "node3", "--secret", "TOKEN", "--script", loud, "--", "swallowed")
        job = alice.submit(*flags, env={"TOKEN": "not-to-be-shown"})
        alice.await_log(job, "alive")
        fill()
        (admin.lab.shared / "swallowed").touch()
        assert "of its log could not be written" in alice.await_job(job, state="succeeded")["message"]


@pytest.mark.heavy
def test_a_node_that_cannot_reach_the_others_is_passed_over(admin, alice):
    rule = f"INPUT -s {NET}.0/24 -p tcp --syn --dport 30000:65535 -j DROP"
    flags = ("--nodes", "2", "--np", "2", "--launcher", "env", *HOLD, "--", "links")
    holder = admin.submit("--np", "8", *HOLD)
    waiting = alice.submit("--wait", *flags)
    admin.sh("node2", f"iptables -I {rule}")
    try:
        admin.run("fab", "stop", holder)
        assert list(alice.await_job(waiting, state="running")["nodes"]) == ["node1", "node3"]
        alice.run("fab", "stop", waiting)
        assert list(alice.await_job(alice.submit(*flags), state="running")["nodes"]) == ["node1", "node3"]
    finally:
        admin.sh("node2", f"iptables -D {rule}")


@pytest.mark.heavy
def test_the_queue_goes_on_in_order_while_its_node_is_down(admin, alice):
    flags = ("--np", "4", "--limit", "node2,node3", *HOLD)
    holder = alice.submit(*flags)
    first, second = (alice.submit("--wait", *flags) for _ in range(2))
    assert alice.jobs()[second]["message"] == "1 job is ahead of it in the queue"
    admin.lab.power_off("node1")
    assert {alice.jobs()[job]["state"] for job in (first, second)} == {"waiting"}
    third = alice.submit("--wait", *flags)
    alice.run("fab", "stop", holder)
    alice.await_job(first, state="running")
    admin.lab.power_on("node1")
    alice.run("fab", "stop", first)
    alice.await_job(second, state="running")
    assert alice.jobs()[third]["state"] == "waiting"


@pytest.mark.heavy
def test_no_job_passes_one_that_still_uses_the_queues_copy_after_its_node_is_back(admin, alice):
    flags = ("--limit", "node2,node3", *HOLD, "--np")
    holder = alice.submit(*flags, "3")
    admin.lab.power_off("node1")
    large = alice.submit("--wait", *flags, "4")
    alice.await_job(large, message="it needs 4 slots, and 1 is free")
    rule = f"OUTPUT -d {admin.lab.hosts[0].address} -p tcp --syn -j REJECT"  # node1 still reaches node2
    admin.sh("node2", f"iptables -I {rule}")
    try:
        admin.lab.power_on("node1")
        for limit in ("node2,node3", "node3"):  # the second leaves out the node that has the ticket
            refused = alice.run("fab", "train", "--detach", "--limit", limit, *HOLD, "--np", "1", code=1)
            assert f"(job {large} of alice)" in refused.err
        small = alice.submit("--wait", *flags, "1")
        assert alice.await_job(small, message="1 job is ahead of it in the queue")["state"] == "waiting"
    finally:
        admin.sh("node2", f"iptables -D {rule}")
    alice.run("fab", "stop", holder)
    alice.await_job(large, state="running")
    assert alice.jobs()[small]["state"] == "waiting"


@pytest.mark.heavy
def test_without_a_quorum_a_job_stays_waiting_and_says_for_which_node(admin, alice):
    flags = ("--np", "2", "--limit", "node3", *HOLD)
    holder, waiting = alice.submit(*flags), alice.submit("--wait", *flags)
    for name in ("node2", "node1"):
        admin.lab.power_off(name)
    alice.await_job(waiting, state="waiting", message="node1, which has the queue, does not answer")
    for name in ("node1", "node2"):
        admin.lab.power_on(name)
    alice.run("fab", "stop", holder)
    alice.await_job(waiting, state="running")
