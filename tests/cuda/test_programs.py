"""The bundled programs under a CUDA build of torch that finds no GPU."""

import os
import subprocess
import time

import pytest

from provision.config.shipped import TRAINER
from tests.gpu import explain_checks, nccl_checks, torch_checks
from tests.gpu.runner import Runner

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="this machine has a GPU; run `make test-gpu`"),
]


@pytest.mark.parametrize("check", [*torch_checks.ALL, *nccl_checks.ALL, *explain_checks.HANGS])
def test_the_checks_for_a_gpu_pass_on_the_cpu(venv, tmp_path, check):
    assert check(Runner(venv / "bin/python", "cpu", tmp_path, time.monotonic() + 900))


@pytest.mark.parametrize("program", [["ddp.py"], ["allreduce.py"], ["benchmark.py"], ["burn_in.py", "--device=cuda"]])
def test_a_program_that_was_given_gpus_does_not_fall_back_to_the_cpu(venv, tmp_path, program):
    env = {**os.environ, "LOCAL_RANK": "0", "GPUFAB_GPUS": "1"}
    argv = [venv / "bin/python", "-B", TRAINER / program[0], *program[1:]]
    ran = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert ran.returncode == 1
    assert "Found no NVIDIA driver" in ran.stderr
