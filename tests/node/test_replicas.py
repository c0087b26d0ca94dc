"""A replica holds whole checkpoints, soon after they are saved."""

import contextlib
import random
import shutil

import pytest

from provision.node.jobs.outputs.activity import Processes
from provision.shared.jobs.outputs.recovery import OutputShortage
from tests.node.simulated_nodes import Nodes


@pytest.fixture
def nodes(tmp_path, monkeypatch):
    return Nodes(tmp_path, monkeypatch)


@pytest.fixture
def job(nodes):
    job = nodes.job(max_restarts=3)
    job.start("node1", "node2")
    return job


def restart_without(job, dead):
    job.nodes.power_off(dead)
    job.end()
    return job.start(*(name for name in job.nodes.names if name != dead), is_restart=True)


def test_logs_that_never_stop_growing_do_not_prevent_a_replica(job):
    job.write("node1", "model.pt", "1")
    for _ in range(32):
        for path in ("train.log", "runs/events.out.tfevents.1", "wandb/run/state"):
            job.write("node1", path, "line\n", "a")
        job.run_for(1)
    assert "from the replica on node3" in restart_without(job, "node1")
    assert job.files("node2")["model.pt"] == "1"
    assert job.files("node2")["train.log"].startswith("line\n")


def test_results_that_are_written_like_logs_get_a_replica_without_any_checkpoint(job):
    job.write("node1", "results.jsonl", "{}\n")
    job.run_for(305)
    assert "from the replica on node3" in restart_without(job, "node1")
    assert job.files("node2") == {"results.jsonl": "{}\n"}


@pytest.mark.parametrize(("name", "is_needed"), [("shard-1.jsonl", True), ("metrics.jsonl", False), ("a.log", False)])
def test_a_node_is_needed_for_its_results_but_not_for_its_logs(nodes, name, is_needed):
    job = nodes.job()
    job.start("node1", "node2")
    job.write("node1", "model.pt", "1")
    job.write("node2", name, "line\n")
    job.end()
    nodes.power_off("node2")
    with pytest.raises(OutputShortage, match="are on node2") if is_needed else contextlib.nullcontext():
        job.start("node1")


@pytest.mark.parametrize(
    "seen",
    [
        Processes("", [1], {"workdir/ckpt-2/a": False}),
        Processes("a process of the job is paused", [1], {}),
        Processes("not all of the job's ranks are running", [], {}),
        Processes("", [], {}),
    ],
    ids=["open", "paused", "killed", "vanished"],
)
def test_a_save_that_has_only_gone_quiet_is_not_replicated_and_that_is_reported(job, seen):
    job.write("node1", "ckpt-1/a", "whole")
    job.run_for(32)
    job.write("node2", "ckpt-2/a", "half")
    job.run_for(1)
    job.nodes.processes["node2"] = seen
    job.run_for(95)
    assert "is 91 s behind" in job.record.messages[-1].text
    restart_without(job, "node2")
    assert job.files("node3") == {"ckpt-1/a": "whole"}


def test_going_back_sets_newer_files_aside_on_the_survivor_and_on_the_dead_node(job):
    for name in ("node1", "node2"):
        job.write(name, f"shard-{name}", "old")
    job.run_for(32)
    for name in ("node1", "node2"):
        job.write(name, f"shard-{name}", f"newer on {name}")
    restart_without(job, "node1")
    assert job.files("node2") == {"shard-node1": "old", "shard-node2": "old"}
    job.end()
    job.nodes.down.clear()
    job.start("node1")
    assert [job.set_aside(name) for name in ("node1", "node2")] == [["newer on node1"], ["newer on node2"]]


def test_without_a_replica_yet_the_restart_says_so(job):
    job.write("node1", "model.pt", "1")
    job.run_for(5)
    assert "there was no replica yet. The job resumes from the beginning" in restart_without(job, "node1")


def test_a_job_whose_replica_is_out_of_reach_too_does_not_start_from_zero(job):
    job.write("node1", "model.pt", "1")
    job.run_for(32)
    job.nodes.power_off("node3")
    with pytest.raises(OutputShortage, match=r"are on node1.*replica on node3 is unavailable"):
        restart_without(job, "node1")


def test_a_job_that_saves_more_often_than_the_quiet_time_lags_by_less_than_a_minute(job):
    for step in range(1, 13):
        job.write("node1", "last.pt", str(step))
        job.run_for(10)
        assert job.record.replica or step < 6
    restart_without(job, "node1")
    assert int(job.files("node2")["last.pt"]) > 12 - 6


def test_one_long_save_with_pauses_between_its_files_is_not_taken_for_many(job):
    for shard in range(40):
        job.write("node1", f"ckpt/shard-{shard}", "x")
        job.run_for(4)
    assert not job.record.replica


def test_two_generations_are_kept_and_unchanged_files_are_stored_once(job):
    job.write("node1", "tokenizer.json", "same")
    for step in "123":
        job.write("node1", "model.pt", step)
        job.run_for(32)
    assert sorted(text for path, text in job.files("node3", "replica").items() if "files/" in path) == [*"23", "same"]


def test_a_full_disk_moves_the_replica_elsewhere_and_is_reported_when_no_node_has_room(job, monkeypatch):
    full = {"node3"}

    def space(path):
        return {"mount": "/", "free": 0 if any(f"/{name}/" in path for name in full) else 10**12}

    monkeypatch.setattr("provision.node.jobs.outputs.copying.space", space)
    job.write("node1", "model.pt", "1")
    job.run_for(35)
    assert job.record.replica.nodes == ["node2", "node1"]
    full.update(job.nodes.names)
    job.write("node1", "model.pt", "2")
    job.run_for(60)
    assert "has 0 MB free" in job.record.replica_problem
    full.clear()
    job.run_for(25)
    assert "up to date again" in job.record.messages[-1].text


@pytest.mark.parametrize("seed", range(40))
def test_a_power_cut_never_leads_to_a_partial_checkpoint_nor_to_zero_once_there_is_a_replica(nodes, seed):
    """Each save has a shard from both nodes and then a mark, and removes the one before. Two nodes die in turn."""
    chance = random.Random(seed)
    job = nodes.job(max_restarts=3, replica_quiet_seconds=4)
    job.start("node1", "node2")
    step = replicated = 0
    for _ in range(2):
        first, second = job.record.attempts[-1].nodes
        victim, by_second = chance.choice([first, second]), chance.random() < 0.5
        nodes.fuse = None if by_second else (victim, chance.randrange(120))
        actions = chance.randrange(1, 16) if by_second else 60
        job.run_for(1)  # it loads its checkpoint
        while actions and not nodes.down:
            step += 1
            saving = [(first, "shard-0"), (second, "shard-1"), (first, "done")]
            for index, (name, file) in enumerate(saving[:actions]):
                if nodes.down:
                    break
                job.write(name, f"ckpt-{step}/{file}", str(step))
                if index == 2:
                    for one in (first, second):
                        shutil.rmtree(job.workdir(one) / f"ckpt-{step - 1}", ignore_errors=True)
                before, actions = job.record.replica, actions - 1
                job.run_for(chance.randrange(3) if index < 2 else chance.randrange(5, 9))
                replicated = step if job.record.replica is not before and index == 2 else replicated
        nodes.fuse = None
        restart_without(job, victim)
        files = [job.files(name) for name in job.record.attempts[-1].nodes]
        step = max(map(int, files[0].values()), default=0)
        whole = {f"ckpt-{step}/{file}": str(step) for file in ("shard-0", "shard-1", "done") if step}
        assert files == [whole, whole]
        assert step >= replicated
        nodes.down.clear()
