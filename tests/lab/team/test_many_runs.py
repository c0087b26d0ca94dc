"""A sweep, as a member runs it beside another member's jobs."""

import pytest

from tests.lab.harness import read_until

# Counts to 100 and writes its arguments to its output. Then it exits with --code, or holds until it gets SIGTERM.
RUN = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved")))
with open(os.environ["GPUFAB_OUTPUT"] + "/result", "w") as file:
    file.write(" ".join(sys.argv[1:]))
print("\\n".join(f"step {step}" for step in range(1, 101)), flush=True)
if "--code" in sys.argv:
    sys.exit(int(sys.argv[-1]))
for _ in range(600):
    time.sleep(1)
"""


def submit(site, name, *arguments, flags=()):
    site.write("run.py", RUN)
    return site.submit("--script", "run.py", "--np", "1", "--name", name, "--no-preflight", *flags, "--", *arguments)


def listed(site, *flags):
    return [job["id"] for job in site.run("gpufab", "jobs", "--json", *flags).events[-1]["jobs"]]


def test_a_sweep_is_listed_and_stopped_without_starting_its_next_run(alice, bob):
    whole_node = ("--np", "2", "--limit", "node2", "--wait")
    bobs = submit(bob, "lr-1", flags=("--limit", "node3"))
    runs = [submit(alice, f"lr-{number}", "--lr", f"0.{number}", flags=whole_node) for number in (1, 2, 3)]
    table = bob.run("gpufab", "jobs", "--user", "alice", "--state", "waiting").out
    assert [row.split()[0] for row in table.splitlines()[1:]] == runs[1:]
    assert "lr-3  run.py --lr 0.3" in table
    with alice.start("gpufab", "wait", "lr-*", "--json") as waiting:
        alice.await_log(runs[0], "step 100")
        ends = alice.run("gpufab", "stop", "lr-*", "--json").events
        assert [(end["job"], end["attempt"]) for end in ends] == [(runs[2], 0), (runs[1], 0), (runs[0], 1)]
        assert sorted(end["job"] for end in alice.finish(waiting, code=1).events) == sorted(runs)
    tail = alice.run("gpufab", "logs", runs[0], "--rank", "1", "--tail", "2").out
    assert tail.splitlines()[1:] == ["[node2 rank 1] step 100", "[node2 rank 1] saved"]
    assert "only an admin" in alice.run("gpufab", "stop", "lr-*", "--force", code=1).err
    assert "only an admin" in alice.run("gpufab", "jobs", "prune", "--force", code=1).err
    assert listed(alice, "--name", "lr-*", "--state", "running") == [bobs]


@pytest.mark.heavy
def test_two_members_nest_their_outputs_under_one_name(alice, bob):
    try:
        first = submit(alice, "nest-a", "--code", "0", flags=("--output", "nest/a"))
        second = submit(bob, "nest-b", "--code", "7", flags=("--output", "nest/b"))
        alice.run("gpufab", "wait", first)
        alice.run("gpufab", "wait", second, code=7)
        for name, cause in (("nest", "would contain"), ("nest/a/x", "would be inside"), ("nest/a", "belongs to alice")):
            assert cause in bob.run("gpufab", "train", "--script", "run.py", "--np", "1", "--output", name, code=1).err
        alice.run("gpufab", "jobs", "prune", first)
        alice.run("gpufab", "jobs", "fetch", "nest/a")
        assert (alice.folder / "outputs/nest/a/result").read_text() == "--code 0"
        alice.run("gpufab", "jobs", "prune", "nest/a", "--outputs", "--yes")
        assert alice.sh("node1", "ls /mnt/shared/outputs/nest").split() == ["b", "b+gpufab"]
        bob.run("gpufab", "jobs", "prune", "nest/b", "--outputs", "--yes")
        alice.sh("node1", "test ! -e /mnt/shared/outputs/nest")
    finally:
        for site, name in ((alice, "nest/a"), (bob, "nest/b")):
            site.run("gpufab", "jobs", "prune", name, "--outputs", "--yes", code=None)


@pytest.mark.heavy
def test_wait_outlasts_a_silent_node_and_a_tail_can_be_followed(admin, alice):
    job = submit(alice, "long")
    (node,) = alice.await_job(job, state="running")["nodes"]
    alice.await_log(job, "step 100")
    alice.run("gpufab", "wait", job, "--timeout", "1", code=124)
    with alice.start("gpufab", "logs", "-f", "--tail", "1", "--rank", "0", job) as following:
        try:
            assert "step 99" not in read_until(following, "step 100")
        finally:
            following.kill()
    admin.lab.partition(node)
    with alice.start("gpufab", "wait", "--json", job) as waiting:
        try:
            read_until(waiting, "keeps retrying")
        finally:
            admin.lab.partition(node, healed=True)
        alice.run("gpufab", "stop", job)
        assert job in alice.finish(waiting, code=None).out.splitlines()[-1]
        assert waiting.returncode == alice.jobs()[job]["exit_code"]
