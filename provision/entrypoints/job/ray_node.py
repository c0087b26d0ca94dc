"""Runs one node of a job's own Ray cluster. The head waits for the others, and then runs the job's driver.

Usage: ray_node.py NODES HEAD_ADDRESS RAYLET_PORT [OPTIONS OF `ray start`]
"""

from __future__ import annotations

import importlib.metadata
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import IO, Mapping, NoReturn

import job_files
from job_files import Job
from streams import masked, say

LOG = 1
JOIN_SECONDS = 300
FIRST_WITH_TOKENS = (2, 52)
NOT_USABLE = 127  # as for a launcher that is missing, the job is not restarted
_NO_TOKENS = (
    "this Ray has no authentication, so whoever reaches its port could run code as you. Use Ray 2.52 or later, "
    "or accept that with --env GPUFAB_RAY_WITHOUT_TOKEN=1."
)
# `ray start` has no option against the client server, which would listen on the node's address.
_RAY = """
import sys, ray._private.node, ray.scripts.scripts
ray._private.node.Node.start_ray_client_server = lambda _: None
sys.exit(ray.scripts.scripts.main())
"""
# Without tokens, the dashboard and its agents would take jobs from anyone. Ray leaves them out if it finds no aiohttp.
_WITHOUT_DASHBOARD = "import sys; sys.modules['aiohttp'] = None"
_AWAIT_NODES = """
import sys, time, ray
ray.init(log_to_driver=False)
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[1]):
    time.sleep(0.2)
"""


def fail(job: Job, output: IO[bytes], message: str) -> NoReturn:
    size = os.fstat(output.fileno()).st_size
    os.write(LOG, b"".join(masked([os.pread(output.fileno(), 8192, max(size - 8192, 0))], job.hidden)))
    say(LOG, message)
    os._exit(1)  # from any thread


def await_head(address: str, port: int) -> None:
    """Until the head's raylet listens, which is the last to start. Ray's own retries may give up before that."""
    while True:
        try:
            socket.create_connection((address, port), 5).close()
            return
        except OSError:
            time.sleep(0.2)


def run_ray(job: Job, options: list[str], env: Mapping[bytes, bytes], output: IO[bytes]) -> NoReturn:
    program = _RAY if has_tokens() else _WITHOUT_DASHBOARD + _RAY
    command = [sys.executable, "-c", program, "start", "--block", *options]
    code = subprocess.call(command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    fail(job, output, f"Ray has ended on this node, with code {code}")


def has_tokens() -> bool:
    return tuple(map(int, re.findall(r"\d+", importlib.metadata.version("ray"))[:2])) >= FIRST_WITH_TOKENS


def main() -> None:
    nodes, head, raylet_port, *options = sys.argv[1:]
    job = Job()
    env = job.environment(os.environb)
    if not has_tokens() and env.get(b"GPUFAB_RAY_WITHOUT_TOKEN") != b"1":
        say(LOG, _NO_TOKENS)
        sys.exit(NOT_USABLE)
    with tempfile.TemporaryFile("a+b") as output:  # Ray's advice on starting a cluster by hand would mislead
        if "--head" not in options:
            await_head(head, int(raylet_port))
            run_ray(job, options, env, output)
        threading.Thread(target=run_ray, args=(job, options, env, output), daemon=True).start()
        await_head(head, int(raylet_port))
        try:
            command = [sys.executable, "-c", _AWAIT_NODES, nodes]
            subprocess.run(command, env=env, stdout=output, stderr=output, timeout=JOIN_SECONDS, check=True)
        except subprocess.SubprocessError:
            fail(job, output, f"Ray's {nodes} nodes did not all join. Check that no firewall is between them.")
        code = subprocess.call([sys.executable, str(Path(__file__).with_name("command.py")), "--driver"])
        if code or job.in_pod:  # there, pod.py ends the other nodes
            sys.exit(code)
        job_files.idle()


if __name__ == "__main__":
    main()
