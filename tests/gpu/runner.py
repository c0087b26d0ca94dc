"""Starts programs as a job's ranks, with the variables that torchrun and gpufab would set."""

import dataclasses
import json
import os
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from provision.config.shipped import TRAINER
from tests.ports import free_port


def records(output, word):
    return [json.loads(text) for text in re.findall(rf"(?m)^{word} (\{{.*)", output)]


@dataclasses.dataclass
class Runner:
    interpreter: Path
    device: str  # cuda or cpu
    directory: Path
    deadline: float

    @property
    def backend(self):
        return {"cuda": "nccl", "cpu": "gloo"}[self.device]

    def environments(self, count):
        """One for each of `count` nodes with one rank.

        NCCL refuses two ranks on one GPU of one host. With a host id each, they share the GPU and talk over TCP.
        """
        common = {
            **os.environ,
            **{"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1"},
            **{"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "=lo", "PYTHONPATH": str(TRAINER)},
            "MASTER_PORT": str(free_port()),
            "GPUFAB_GPUS": "1" if self.device == "cuda" else "0",
        }
        environments = []
        for rank in range(count):
            numbers = dict.fromkeys(("RANK", "GROUP_RANK"), str(rank))
            names = dict.fromkeys(("GPUFAB_NODE", "NCCL_HOSTID"), f"node{rank + 1}")
            environments.append({**common, **numbers, **names})
        return environments

    def run(self, arguments, env):
        return subprocess.run(
            [self.interpreter, "-B", *arguments],
            cwd=self.directory,
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=min(max(self.deadline - time.monotonic(), 1), 90 if self.device == "cuda" else 900),
        )

    def run_ranks(self, count, arguments, **variables):
        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(lambda env: self.run(arguments, {**env, **variables}), self.environments(count)))

    def python(self, *arguments, ranks=1, **variables):
        """The output of all ranks, which must succeed."""
        results = self.run_ranks(ranks, arguments, **variables)
        assert not any(ran.returncode for ran in results), "\n".join(ran.stdout[-4000:] for ran in results)
        return "".join(ran.stdout for ran in results)
