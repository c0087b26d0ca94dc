"""The bundled programs under NCCL, with ranks that share the GPU. Each check's docstring is its title.

Like those of torch_checks.py, they also run on the CPU, under Gloo.
"""

import re
import unittest

from provision.config.shipped import TRAINER
from tests.gpu.runner import records

BURN_IN_LINKS = """
import os, sys, burn_in
burn_in.WORKLOADS[sys.argv[1]].message_bytes[:] = [1 << 20]
burn_in.run_all_reduces(burn_in.open_device(sys.argv[1], 0), burn_in.Place(os.environ["GPUFAB_NODE"], 0))
"""


def weights(output):
    return re.findall(r"weights (\w{16})", output)


def example(runner):
    """Two ranks of the example end with the same weights, whether or not they were resumed"""
    whole = runner.python(TRAINER / "ddp.py", "--steps=40", "--output=whole", ranks=2)
    runner.python(TRAINER / "ddp.py", "--steps=20", "--output=resumed", ranks=2)
    resumed = runner.python(TRAINER / "ddp.py", "--steps=40", "--output=resumed", ranks=2)
    assert "resumed from step 20" in resumed, resumed
    assert weights(whole + resumed) == weights(whole)[:1] * 4, whole + resumed
    return "equal to the last bit"


def torchrun(runner):
    """The example under torchrun"""
    output = runner.python("-m", "torch.distributed.run", "--standalone", TRAINER / "ddp.py")
    assert len(weights(output)) == 1, output
    return "trains"


def lightning(runner):
    """The Lightning example, with two ranks"""
    if runner.run(["-c", "import lightning"], None).returncode:
        raise unittest.SkipTest("Lightning is not installed")
    output = runner.python(TRAINER / "lightning_ddp.py", ranks=2)
    first, second = weights(output)
    assert first == second
    return "the same weights"


def probe(runner):
    """Doctor's all-reduce between three ranks, and the line that shows NCCL's use of TCP"""
    output = runner.python(TRAINER / "allreduce.py", "--pairs", ranks=3, NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT")
    (result,) = records(output, "allreduce")
    assert (result["backend"], len(result["ranks"]), len(result["pairs"])) == (runner.backend, 3, 3), result
    if runner.device == "cpu":
        return "Gloo"
    assert "NCCL INFO Using network Socket" in output, output
    return re.search(r"NCCL version [\d.]+", output)[0]


def burn_in(runner):
    """Burn-in's all-reduces between three ranks"""
    found = records(runner.python("-c", BURN_IN_LINKS, runner.device, ranks=3), "burn-in")
    measured = [(record["scope"], record["correct"]) for record in found if record["record"] == "all-reduce"]
    assert sorted(measured) == [("all", True), *[("pair", True)] * 3, ("rail", True)], found
    return "all sums right"


def benchmark(runner):
    """The benchmark of `scaling`, with two ranks"""
    output = runner.python(TRAINER / "benchmark.py", "--seconds", "2", ranks=2)
    assert float(re.findall(r"throughput (\S+) samples/s", output)[-1]) > 0, output
    return "reports its throughput"


ALL = (example, torchrun, lightning, probe, burn_in, benchmark)
