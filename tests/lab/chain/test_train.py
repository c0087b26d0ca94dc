"""`fab train` on real containers, under both launchers."""

import re
import shlex
import signal

import pytest

from tests.lab.harness import assert_trained, read_until

NODES = ["node1", "node2", "node3"]
both_launchers = pytest.mark.parametrize("launcher", ["torchrun", "horovodrun"])

RANK = "import os, sys, time\nrank = int(os.environ.get('HOROVOD_RANK') or os.environ['RANK'])\n"
IDLE = RANK + "print('alive')\nfor _ in range(1000): time.sleep(1)\n"
# The rank at fault drops its connections well before it exits, so its victims die first.
SLOW_TO_DIE = {
    "torchrun": "import torch, torch.distributed as dist\ndist.init_process_group('gloo')\ndist.barrier()\n"
    "leave, reduce = dist.destroy_process_group, dist.all_reduce\n",
    "horovodrun": "import torch, horovod.torch as hvd\nhvd.init()\nhvd.barrier()\n"
    "leave, reduce = hvd.shutdown, hvd.allreduce\n",
}
FAIL = "if rank == 3:\n    leave(); print('my fault'); time.sleep(2); sys.exit(7)\nreduce(torch.ones(1))\n"


@pytest.fixture(autouse=True)
def _two_slots_and_nothing_left(site, _inventory_is_the_labs_own):
    site.configure(slots=2)
    yield
    assert site.leftovers() == {}


@both_launchers
@pytest.mark.promise("launchers")
def test_the_example_trains(site, launcher):
    done = site.run("fab", "train", "--np", "5", "--launcher", launcher)
    assert "the bundled example" in done.out
    assert_trained(done, 5, NODES)
    job = re.search(r"Job (\S+) succeeded", done.out).group(1)
    assert site.host("node1").file(f"/home/python_projects/outputs/{job}/checkpoint.pt").user == "ops"


@pytest.mark.heavy
@both_launchers
def test_a_job_with_the_same_output_name_goes_on_from_its_checkpoint(site, launcher):
    train = ("fab", "train", "--np", "3", "--launcher", launcher, "--output", launcher)
    site.run(*train, "--", "--steps", "10")
    assert "resumed from step 10" in site.run(*train).out


@pytest.mark.heavy
def test_torchrun_with_the_c10d_rendezvous(site):
    assert_trained(site.run("fab", "train", "--np", "3", "--launcher", "torchrun-elastic"), 3, NODES[:2])


@pytest.mark.heavy
@both_launchers
def test_a_job_that_fits_on_one_node(site, launcher):
    assert_trained(site.run("fab", "train", "--np", "2", "--launcher", launcher), 2, ["node1"])


@pytest.mark.heavy
@both_launchers
def test_24_ranks(site, launcher):
    site.configure(train_launcher=launcher)
    site.run("fab", "-i", "inventory.yml", "bootstrap")
    done = site.run("fab", "train", "--np", "24")
    assert f"under {launcher}" in done.out
    assert_trained(done, 24, NODES)


def test_edited_code_runs_with_no_rebuild_and_private_files_stay_behind(site):
    site.write(".gitignore", "*.bin\n")
    site.write("data.bin", "ignored")
    site.write("deploy_key", site.lab.key_file.read_text())
    site.write("lib/words.py", "WORD = 'first'")
    listing = "import os\nfrom lib.words import WORD\nprint(WORD, sorted(os.listdir()))"
    site.configure(slots=1, train_script=site.write("mine.py", listing))
    done = site.run("fab", "train", "--np", "3")
    assert "mine.py (the inventory's train_script)" in done.out
    shipped = re.search(r"\[node3 rank 2\] first (.*)", done.out).group(1)
    assert "mine.py" in shipped
    assert not re.search("data.bin|deploy_key|inventory", shipped)
    site.write("lib/words.py", "WORD = 'second'")
    assert "[node3 rank 2] second" in site.run("fab", "train", "--np", "3").out


@both_launchers
def test_arguments_arrive_untouched(site, launcher):
    arguments = ["--m", "a b", "$(x) $$ ${local_rank}", "'\"", "é\n", "", "--", "--json", "-i"]
    script = site.write("argv.py", "import sys\nprint(ascii(sys.argv[1:]))")
    done = site.run("fab", "train", "--np", "3", "--script", script, "--launcher", launcher, "--", *arguments)
    assert f"[node2 rank 2] {arguments!a}" in done.out


@both_launchers
def test_the_exit_code_is_that_of_the_rank_at_fault(site, launcher):
    script = site.write("fails.py", RANK + SLOW_TO_DIE[launcher] + FAIL)
    done = site.run("fab", "train", "--np", "5", "--script", script, "--launcher", launcher, code=7)
    assert re.search(r"rank 3 on node2 exited with code 7\n +my fault", done.err)


def test_a_killed_rank_ends_the_ranks_that_never_notice(site):
    script = site.write("killed.py", RANK + "os.kill(os.getpid(), 9) if rank == 4 else time.sleep(1000)")
    done = site.run("gpufab", "train", "--script", script, "--json", code=137)
    assert done.events[-1]["message"] == "rank 4 on node3 exited with code 137 (SIGKILL)"


@both_launchers
def test_ctrl_c_tells_every_rank_and_leaves_nothing_running(site, launcher):
    saves = (
        "import signal, socket\nsignal.signal(15, lambda *_: sys.exit(print('saved')))\nsocket.gethostbyname('node3')\n"
    )
    process = site.start("fab", "train", "--script", site.write("saves.py", saves + IDLE), "--launcher", launcher)
    read_until(process, "alive", 6)
    process.send_signal(signal.SIGINT)
    done = site.finish(process, 130)
    assert done.out.count("] saved") == 6
    assert "did not confirm" not in done.err


@pytest.mark.heavy
def test_jobs_share_neither_slots_nor_ports(site):
    site.configure(slots=3)
    first = site.start("fab", "train", "--np", "7", "--script", site.write("idle.py", IDLE))
    try:
        read_until(first, "alive", 7)
        assert "only 2 of 9 are free" in site.run("fab", "train", "--np", "3", code=1).err
        assert_trained(site.run("fab", "train", "--np", "2"), 2, ["node3"])
        assert first.poll() is None
    finally:
        first.send_signal(signal.SIGINT)
        site.finish(first, 130)


def test_a_dry_run_prints_the_commands_that_a_real_run_sends(site):
    flags = ("--np", "3", "--script", site.write("idle.py", IDLE), "--launcher", "horovodrun")
    for name in site.names:  # the last job's usage is still being copied for a moment
        site.wait_for(name, "test ! -d /run/gpufab/usage-ledger && test ! -d /run/gpufab/gpu-samples")
    before = site.files_state("node1")
    dry = site.run("fab", "train", *flags, "--dry-run").out
    assert site.files_state("node1") == before
    assert "horovodrun -np 3 -H node1:2,node2:1 -p 12345" in dry
    process = site.start("fab", "train", *flags)
    try:
        job = re.search(r"Job (\S+):", read_until(process, "alive", 3)).group(1)
        commands = re.findall("^docker run .*", dry.replace(re.search(r"Job (\S+):", dry).group(1), job), re.MULTILINE)
        for name, command in zip(NODES[:2], map(shlex.split, commands), strict=True):
            real = site.host(name).docker(f"gpufab-job-{job}").inspect()
            assert command[command.index(real["Config"]["Image"]) + 1 :] == real["Config"]["Cmd"]
            assert {word[6:] for word in command if word.startswith("--env=")} <= set(real["Config"]["Env"])
    finally:
        process.send_signal(signal.SIGINT)
        site.finish(process, 130)


def test_too_many_ranks_are_refused_with_the_numbers(site):
    done = site.run("fab", "train", "--np", "7", code=2)
    assert "--np 7 needs 7 slots, but the cluster has 6 (node1: 2, node2: 2, node3: 2)" in done.err


@pytest.mark.heavy
@both_launchers
def test_nodes_may_call_their_interfaces_by_different_names(site, launcher):
    rename = "ip link set {0} down; ip link set {0} name {1}; ip link set {1} up"
    site.sh("node2", rename.format("eth0", "ens3"))
    try:
        assert_trained(site.run("fab", "train", "--np", "3", "--launcher", launcher), 3, NODES[:2])
    finally:
        site.sh("node2", rename.format("ens3", "eth0"))
