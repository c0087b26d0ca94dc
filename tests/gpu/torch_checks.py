"""The bundled programs on one device. Each check's docstring is its title, and it returns a detail.

They also run on the CPU, in tests/cuda, so that a failure on a GPU is not a mistake in the check.
"""

import re

from provision.config.shipped import TRAINER
from tests.gpu.runner import records

FLIPPED_BIT = """
import sys, torch, burn_in
products = burn_in.Products(burn_in.open_device(sys.argv[1], 0))
products.multiply()
products.buffers[-1].view(torch.int16)[3, 5] ^= 1
products.compare()
print(products.wrong, products.count)
"""
OUTER_PRODUCT = """
import sys, torch
column, row = torch.ones(2, 64, 1, device=sys.argv[1]), torch.ones(2, 1, 32, device=sys.argv[1])
print(int(torch.bmm(column, row).sum()))
"""


def example(runner):
    """The example trains, and resumes from its checkpoint"""
    first = runner.python(TRAINER / "ddp.py", "--steps", "20")
    second = runner.python(TRAINER / "ddp.py", "--steps", "40")
    losses = [float(loss) for loss in re.findall(r"step \d+ loss (\S+)", first + second)]
    assert losses[-1] < losses[0], losses
    assert min(int(step) for step in re.findall(r"step (\d+) loss", second)) > 20, second
    return f"loss {losses[0]:g} to {losses[-1]:g}"


def benchmark(runner):
    """The benchmark of `scaling`"""
    output = runner.python(TRAINER / "benchmark.py", "--seconds", "2")
    speeds = [float(speed) for speed in re.findall(r"throughput (\S+) samples/s", output)]
    assert min(speeds) > 0, output
    return f"{speeds[-1]:.0f} samples/s"


def allreduce(runner):
    """The all-reduce probe, with one rank"""
    (result,) = records(runner.python(TRAINER / "allreduce.py"), "allreduce")
    assert result["backend"] == runner.backend, result
    return result["backend"]


def burn_in(runner):
    """Burn-in's load"""
    seconds = {"cuda": "20", "cpu": "1"}[runner.device]
    found = records(runner.python(TRAINER / "burn_in.py", "--device", runner.device, "--seconds", seconds), "burn-in")
    load = [record for record in found if record["record"] == "load"][-1]
    assert (load["finished"], load["wrong"]) == (True, 0), load
    assert [record["correct"] for record in found if record["record"] == "all-reduce"] == [True], found
    return f"{load['products']} products, none wrong, {load['flops'] / 1e12:.3g} TFLOP/s"


def flipped_bit(runner):
    """Burn-in finds one flipped bit"""
    wrong, count = runner.python("-c", FLIPPED_BIT, runner.device).split()
    assert wrong == "1"
    return f"1 of {count} products"


def outer_product(runner):
    """An outer product, for which torch 2.13 runs a C compiler"""
    assert runner.python("-c", OUTER_PRODUCT, runner.device).strip() == str(2 * 64 * 32)
    return "right"


ALL = (example, benchmark, allreduce, burn_in, flipped_bit, outer_product)
