"""Commands, modules, requirements and the launchers beyond torchrun, in real pods."""

import contextlib
import re

import pytest

from provision.lab.layout import SERVER_ADDRESS
from tests.lab.chain.test_frameworks import ACCELERATE
from tests.lab.kubernetes.cluster import TRAIN, needs_crds
from tests.standins.stacks import offered

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("no_pod_is_left_running")]

ON_BOTH_NODES = ("--np", "2", "--nodes", "2")
ALL_REDUCE = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1.0])
dist.all_reduce(total)
print("world", dist.get_world_size(), "weights", total.item())
dist.destroy_process_group()
"""
COUNTS = """
import os, pathlib
path = pathlib.Path("out", os.environ["RANK"])
path.parent.mkdir(exist_ok=True)
path.write_text(path.read_text() + "x" if path.exists() else "x")
print("VERSION", path.read_text())
"""
RAY_DRIVER = """
import os, ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as On
ray.init()
where = ray.remote(lambda: os.environ["GPUFAB_NODE"])
nodes = ray.get([where.options(scheduling_strategy=On(node["NodeID"], False)).remote() for node in ray.nodes()])
print("ran on", sorted(nodes), "with the token", os.environ["RAY_AUTH_TOKEN"])
"""


@contextlib.contextmanager
def requiring(site, stack):
    """The flags that have each pod install `stack` from the lab's index."""
    index = ("--env", f"PIP_INDEX_URL={site.lab.url}/simple", "--env", f"PIP_TRUSTED_HOST={SERVER_ADDRESS}")
    with offered(site.lab, stack):
        yield "--requirements", site.write("requirements.txt", stack), *index


def assert_one_world(done):
    ends = re.findall(r"(?m)^\[(\w+) rank (\d)\] world 2 weights (\S+)", done.out)
    nodes, ranks, weights = map(set, zip(*ends, strict=True))
    assert (nodes, ranks, len(weights)) == ({"node1", "node2"}, {"0", "1"}, 1), repr(done)


def test_a_shell_script_with_a_bare_torchrun_forms_one_world(site):
    site.write("train.py", ALL_REDUCE)
    script = site.write("run.sh", 'set -e\necho "node $NODE_RANK of $NNODES got $1"\ntorchrun train.py\n')
    done = site.run(*TRAIN, *ON_BOTH_NODES, "--script", script, "--", "$(x)")
    assert_one_world(done)
    assert " command] node 1 of 2 got $(x)\n" in done.out


def test_a_module_trains_under_accelerate_from_its_requirements(site):
    site.write("pkg/train.py", ACCELERATE)
    job = ("--launcher", "accelerate", "--module", "pkg.train", "--requirements", site.write("needs.txt", "accelerate"))
    index = ("--secret", "PIP_INDEX_URL", "--env", f"PIP_TRUSTED_HOST={SERVER_ADDRESS}")
    with offered(site.lab, "accelerate"):
        done = site.run(*TRAIN, *ON_BOTH_NODES, *job, *index, env={"PIP_INDEX_URL": f"{site.lab.url}/simple"})
    assert_one_world(done)


@needs_crds
def test_deepspeed_starts_the_ranks_of_a_pytorchjob(site, operators):
    job = ("--kind", "pytorchjob", "--launcher", "deepspeed", "--script", site.write("train.py", ALL_REDUCE))
    with requiring(site, "deepspeed") as flags:
        assert_one_world(site.run(*TRAIN, *ON_BOTH_NODES, *flags, *job))


def test_a_ray_driver_reaches_both_pods_and_its_end_is_theirs(site):
    job = ("--launcher", "ray", "--command", f"python {site.write('driver.py', RAY_DRIVER)}")
    with requiring(site, "ray") as flags:
        done = site.run(*TRAIN, *ON_BOTH_NODES, *flags, *job)
    assert done.out.count("ray] ran on ['node1', 'node2'] with the token ***") == 1, repr(done)


def test_a_command_that_fills_its_disk_is_not_run_again(site):
    line = 'echo "attempt $GPUFAB_ATTEMPT"; /bin/echo x >/dev/full'
    done = site.run(*TRAIN, "--np", "1", "--command", line, "--max-restarts", "1", "--json", code=1)
    assert re.fullmatch(r"the command on node\d exited with code 1, on a full disk", done.events[-1]["message"])
    assert "attempt 2" not in done.out


def count(site, version, *flags):
    """Runs a job that counts its runs in a relative path. Returns what each rank said, with its node."""
    script = site.write("counts.py", COUNTS.replace("VERSION", version))
    done = site.run(*TRAIN, "--launcher", "env", "--script", script, *flags)
    return sorted(re.findall(r"(?m)^\[(\w+) rank \d\] (\w+ x+)$", done.out))


def test_the_working_directory_is_kept_on_the_shared_volume_for_one_job_at_a_time(site):
    flags = ("--output", "kept", "--set", "run_as='1234:1234'")
    assert count(site, "old", *ON_BOTH_NODES, *flags) == [("node1", "old x"), ("node2", "old x")]
    job = site.submit("--backend", "kubernetes", "--np", "1", "--command", "sleep 600", *flags)
    refused = site.run(*TRAIN, "--np", "1", "--command", "true", *flags, code=None)
    site.run("gpufab", "stop", job, "--grace", "0")
    assert (refused.code, f"in use by job {job}" in refused.err) == (1, True), repr(refused)
    assert count(site, "new", *ON_BOTH_NODES, *flags) == [("node1", "new xx"), ("node2", "new xx")]
    assert site.sh("node1", "cat /shared/outputs/kept+gpufab/workdir/out/*") == "xxxx"


def test_without_shared_storage_a_rerun_goes_to_the_node_of_its_output_or_is_refused(site):
    local = ("--mount", "/shared:/shared:ro", "--output")  # so that the outputs are in the project directory
    assert count(site, "old", "--np", "1", *local, "one", "--limit", "node2") == [("node2", "old x")]
    site.run("gpufab", "jobs", "prune", "--days", "0", "--force")
    assert "on the disk of node2" in site.run(*TRAIN, "--np", "1", *local, "one", "--limit", "node1", code=1).err
    assert count(site, "new", "--np", "1", *local, "one") == [("node2", "new xx")]
    assert len(count(site, "old", *ON_BOTH_NODES, *local, "two")) == 2
    assert "on the disks of node1, node2" in site.run(*TRAIN, *ON_BOTH_NODES, *local, "two", code=1).err
