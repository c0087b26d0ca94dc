"""Nodes lose power, or freeze, under jobs that allow restarts, on a cluster whose nodes share no storage."""

import json
import random
import re
import time

import pytest

from tests.lab.harness import read_until

CUTS = 22
# Two ranks save a shard each, a piece at a time and with no temporary name. It goes on from the highest directory.
SHARDED = """
import glob, os, shutil, socket, time
rank, address = int(os.environ["RANK"]), (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
peer = socket.create_server(address).accept()[0] if rank == 0 else None
while not peer:
    try:
        peer = socket.create_connection(address)
    except ConnectionRefusedError:
        time.sleep(0.05)

def barrier():
    peer.sendall(b".")
    peer.recv(1) or time.sleep(999)

def say(*words):
    rank or print(*words, flush=True)

def piece(step, shard):
    return f"{step:07}{shard}".encode() * 500_000

def read(path):
    return open(path, "rb").read() if os.path.exists(path) else b""

step = max((int(path.split("-")[1]) for path in glob.glob("out/step-*")), default=0)
shards = [read(f"out/step-{step}/shard{shard}.pt") == piece(step, shard) * 5 for shard in (0, 1)]
is_whole = not step or (all(shards) and read(f"out/step-{step}/done") == b"yes")
print("resumed", step, "whole" if is_whole else "PARTIAL", flush=True)
while True:
    time.sleep(6)
    step += 1
    barrier()
    say("saving", step)
    os.makedirs(f"out/step-{step}")
    for _ in range(5):
        with open(f"out/step-{step}/shard{rank}.pt", "ab") as file:
            file.write(piece(step, rank))
        time.sleep(0.2)
    barrier()
    rank or open(f"out/step-{step}/done", "w").write("yes")
    shutil.rmtree(f"out/step-{step - 1}", ignore_errors=True)
    say("saved", step)
"""
LIGHT = {"slots": 1, "train_preflight": False, "ssh_connect_timeout": 3, "train_lease_timeout": 6}


@pytest.fixture(autouse=True)
def _recover(site):
    yield
    site.recover()


def replicated_step(site, job):
    """The step of the latest generation that every running node with a part in it has finished."""
    latest = []
    for name in filter(site.lab.is_on, site.names):
        directory = f"/home/python_projects/outputs/{job}+gpufab/replica"
        if text := site.sh(name, f"cd {directory} && cat $(ls -v *.json | tail -n 1) </dev/null || true"):
            generation = json.loads(text)
            steps = [int(step) for step in re.findall(r"step-(\d+)", " ".join(generation["merged"]))]
            latest.append((generation["entry"]["epoch"], -max(steps)))
    return -max(latest, default=(0, 0))[1]


@pytest.mark.heavy
@pytest.mark.timeout(2400)
def test_a_job_never_resumes_from_a_partial_replica_nor_from_zero_once_there_is_one(site):
    chance = random.Random(13)
    site.configure(**LIGHT, train_replica_quiet=2)
    flags = ("--np", "2", "--launcher", "env", "--max-restarts", CUTS, "--script", site.write("sharded.py", SHARDED))
    resumed = []
    with site.start("fab", "train", *flags) as process:
        try:
            job = re.search(r"Job (\S+):", read_until(process, "resumed 0 whole", 2)).group(1)
            for cut in range(CUTS):
                victim = chance.choice(sorted(site.jobs()[job]["nodes"]))
                # A save takes a second. Its copy begins two seconds after its end.
                word, latest = chance.choice([("saving", 1.1), ("saved", 5)])
                read_until(process, word, 1 + (cut % 4 == 1))
                time.sleep(chance.uniform(latest / 3 if word == "saved" else 0, latest))
                site.lab.power_off(victim)
                floor = replicated_step(site, job)
                said = read_until(process, "] resumed", 2)
                (step, state), *others = set(re.findall(r"resumed (\d+) (\w+)", said))
                assert (state, others) == ("whole", []), said
                assert int(step) >= max([floor, *resumed]), said
                resumed.append(int(step))
                site.lab.power_on(victim)
                site.wait_for(victim, "docker ps")
        finally:
            process.kill()
    print("resumed from", resumed)
    assert len(set(resumed)) > 3


@pytest.mark.parametrize("np", ["3", pytest.param("1", marks=pytest.mark.heavy)])
def test_a_job_with_restarts_and_nowhere_to_go_outlasts_a_frozen_node(site, np):
    site.configure(**LIGHT)
    hold = site.write("waits.py", "import time\nwhile True: print('alive', flush=True); time.sleep(1)")
    limit = ("--limit", "node2") if np == "1" else ()
    job = site.submit("--np", np, *limit, "--launcher", "tf-config", "--max-restarts", "1", "--script", hold)
    site.await_log(job, "[node2 rank")
    for _ in range(2):
        with site.frozen("node2"):
            time.sleep(LIGHT["train_lease_timeout"] + 3)
        lines = site.run("fab", "logs", job).out.count("[node2 rank")
        site.await_log(job, "[node2 rank", lines + 2)
    assert (site.jobs()[job]["state"], site.jobs()[job]["attempt"]) == ("running", 1)
