"""The real accelerate, DeepSpeed and Ray, each installed with --requirements."""

import contextlib
import re
import signal

import pytest

from provision.lab.layout import SERVER_ADDRESS
from tests.lab.chain.test_launch import assert_one_world, project  # noqa: F401
from tests.lab.harness import read_until
from tests.standins.stacks import offered

pytestmark = pytest.mark.heavy

ACCELERATE = """
import accelerate, torch
accelerator = accelerate.Accelerator()
torch.manual_seed(accelerator.process_index)
model = torch.nn.Linear(2, 1)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
for _ in range(3):
    optimizer.zero_grad()
    accelerator.backward(model(torch.randn(4, 2)).pow(2).mean())
    optimizer.step()
print("world", accelerator.num_processes, "weights", accelerator.unwrap_model(model).weight.sum().item())
accelerator.wait_for_everyone()
accelerator.end_training()
"""
DEEPSPEED = """
import argparse, deepspeed, torch
parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int, required=True)
print("local rank", parser.parse_args().local_rank)
deepspeed.init_distributed()
torch.manual_seed(torch.distributed.get_rank())
model = torch.nn.Linear(2, 1)
config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 1}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters(), 0.1), config=config)
for _ in range(3):
    engine.backward(engine(torch.randn(4, 2)).pow(2).mean())
    engine.step()
print("world", engine.world_size, "weights", model.weight.sum().item())
torch.distributed.barrier()
"""
RAY_TRAIN = """
import os, ray, ray.train.torch, torch
from shared_code import RATE

def train():
    context = ray.train.get_context()
    torch.manual_seed(context.get_world_rank())
    model = ray.train.torch.prepare_model(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(4, 2)).pow(2).mean().backward()
        optimizer.step()
    ends = [None] * context.get_world_size()
    torch.distributed.all_gather_object(ends, (os.environ["GPUFAB_NODE"], model.module.weight.sum().item()))
    ray.get(ray.get_actor("results").keep.remote(ends))

@ray.remote(num_cpus=0)
class Results:
    def keep(self, ends):
        self.ends = ends
    def read(self):
        return self.ends

ray.init()
print("driver starts")
results = Results.options(name="results").remote()
scaling = ray.train.ScalingConfig(num_workers=2, placement_strategy="STRICT_SPREAD")
ray.train.torch.TorchTrainer(train, scaling_config=scaling).fit()
ends = ray.get(results.read.remote())
print("trained on", sorted(node for node, _ in ends), "weights", len({weights for _, weights in ends}))
"""
RAY_HOLDS = """
import os, ray, signal, sys, time
ray.init()
signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved", ray.get(job_of_a_worker.remote()))))
job_of_a_worker = ray.remote(lambda: os.environ["GPUFAB_JOB"])
print("own cluster:", ray.get(job_of_a_worker.remote()) == os.environ["GPUFAB_JOB"], len(ray.nodes()))
for _ in range(1000):
    time.sleep(1)
"""
RAY_WITHOUT_TOKEN = """
import http.client, os, ray, subprocess, sys
host, port = ray.init().dashboard_url.split(":")
dashboard = http.client.HTTPConnection(host, port)
dashboard.request("GET", "/api/jobs/")
print("dashboard:", host, dashboard.getresponse().status)
env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_AUTH")}
tried = subprocess.run([sys.executable, "-c", "import ray; ray.init()"], env=env, capture_output=True, text=True)
print("refused:", tried.returncode != 0 and "AuthenticationError" in tried.stderr)
sys.exit(7)
"""


@pytest.fixture
def needing(project):  # noqa: F811
    """Gives the project, with a stack in its requirements and in the lab's index."""
    with contextlib.ExitStack() as stacks:

        def needing(stack, requirement, slots=1):
            stacks.enter_context(offered(project.site.lab, stack))
            project.site.configure(slots=slots, train_requirements=project.write("requirements.txt", requirement))
            project.flags += ["--env", f"PIP_INDEX_URL={project.site.lab.url}/simple"]
            project.flags += ["--env", f"PIP_TRUSTED_HOST={SERVER_ADDRESS}"]
            return project

        yield needing


def test_accelerate_trains_as_one_world(needing):
    job = needing("accelerate", "accelerate", slots=2)
    flags = ("--launcher", "accelerate", "--script", job.write("train.py", ACCELERATE))
    assert_one_world(job.train("--np", "4", *flags), ["node1", "node1", "node2", "node2"])
    assert_one_world(job.train("--np", "1", *flags), ["node1"])


def test_deepspeed_trains_as_one_world(needing):
    job = needing("deepspeed", "deepspeed")
    done = job.train("--np", "2", "--launcher", "deepspeed", "--script", job.write("train.py", DEEPSPEED))
    assert_one_world(done, ["node1", "node2"])
    assert "[node2 rank 1] local rank 0" in done.out


def test_ray_trains_as_one_world_from_one_driver(needing):
    job = needing("ray", "ray[default,train]")
    done = job.train("--np", "2", "--launcher", "ray", "--script", job.write("train.py", RAY_TRAIN))
    assert re.findall(r"\[(.*)\] driver starts", done.out) == ["node1 ray"]
    assert "trained on ['node1', 'node2'] weights 1" in done.out
    assert "State API" not in done.out


def test_two_ray_jobs_share_a_node_and_open_no_dashboard_or_client_server(needing):
    job = needing("ray", "ray[default,train]", slots=2)
    flags = ("--np", "1", "--limit", "node1", "--launcher", "ray", "--script", job.write("holds.py", RAY_HOLDS))
    processes = []
    try:
        for _ in range(2):
            processes.append(job.start(*flags))
            assert "own cluster: True 1" in read_until(processes[-1], "own cluster")
        listening = job.site.sh("node1", "ss -Hltnp")
        assert len(set(re.findall(r'"gcs_server",pid=(\d+)', listening))) == 2
        assert not re.search(r":(8265|10001|52365|44217|44227) ", listening), listening
        assert len(re.findall(r"127.0.0.1:295\d\d .*(?:python|ray-dashboard)", listening)) >= 2, listening
        assert "ray.util.client.server" not in job.site.sh("node1", "ps -eww -o args")
    finally:
        for process in processes:
            process.send_signal(signal.SIGINT)
        ends = [job.site.finish(process, 130) for process in processes]
    assert all("ray] saved" in done.out for done in ends)


def test_ray_refuses_a_client_without_the_jobs_token_and_ends_with_its_drivers_code(needing):
    job = needing("ray", "ray[default,train]")
    line = f"python {job.write('driver.py', RAY_WITHOUT_TOKEN)}"
    done = job.train("--np", "1", "--launcher", "ray", "--command", line, code=7)
    assert "refused: True" in done.out
    assert "dashboard: 127.0.0.1 401" in done.out
    assert "the driver on node1 exited with code 7" in done.err
