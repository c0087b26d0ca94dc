"""A pod's place among the job's pods, which each kind of workload gives differently, and the exit barrier."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

HOSTFILE = Path("/gpufab/kit/hostfile")
_PLACE_VARIABLES = {  # for the pod's number, and for the first pod's name and port
    "job": ("JOB_COMPLETION_INDEX", "MASTER_ADDR", "MASTER_PORT"),
    "pytorchjob": ("RANK", "MASTER_ADDR", "MASTER_PORT"),
    "trainjob": ("PET_NODE_RANK", "PET_MASTER_ADDR", "PET_MASTER_PORT"),
}
_LONE_WORKER = {
    "cluster": {"worker": ["localhost:2222"]},
    "task": {"index": 0},
}  # a TFJob sets no TF_CONFIG for one worker
_SUCCEEDED = b"+"


@dataclass(frozen=True)
class Place:
    index: int
    names: list[str]  # of all pods, in the cluster's DNS
    port: int


def find_place(kind: str) -> Place:
    names = [line.split()[0] for line in HOSTFILE.read_text().splitlines()]
    if kind == "elasticjob":  # its master numbers the pods, and tells only the launcher
        return Place(0, names, 0)
    if kind == "tfjob":
        config = json.loads(os.environ.get("TF_CONFIG") or json.dumps(_LONE_WORKER))
        workers = [worker.rpartition(":") for worker in config["cluster"]["worker"]]
        return Place(config["task"]["index"], [name for name, _, _ in workers], int(workers[0][2]))
    index, first, port = (os.environ[name] for name in _PLACE_VARIABLES[kind])
    return Place(int(index), [first, *names[1:]], int(port))


def addresses(place: Place, timeout: int, dials_every_node: bool) -> list[str]:
    """An address for each pod. Waits until those that the launcher needs resolve."""
    if dials_every_node:
        for name in place.names:
            _await_name(name, timeout)
        return place.names
    hosts = list(place.names)
    # Its own name is not in the DNS until the operator has made a Service for it.
    hosts[place.index] = os.environ["GPUFAB_ADDRESS"]
    if place.index:
        hosts[0] = _await_name(hosts[0], timeout)
    return hosts


def _await_name(host: str, seconds: int) -> str:
    """A pod's name exists only once that pod has an address, and the launchers give up before that."""
    deadline, is_announced = time.monotonic() + seconds, False
    while True:
        try:
            return str(socket.getaddrinfo(host, None)[0][4][0])
        except OSError as error:
            if time.monotonic() > deadline:
                sys.exit(f"gpufab: {host} has not resolved in {seconds} s: {error}. Check the cluster's DNS.")
            if not is_announced:
                print(f"gpufab: waiting for {host}")
            is_announced = True
            time.sleep(0.5)


class FirstPod:
    """The first pod's side of the exit barrier. The others' connections wait in the backlog until it has succeeded."""

    def __init__(self, address: str, port: int, others: int, timeout: int) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._server = socket.create_server((address, port), family=family, backlog=others + 1)
        self._server.settimeout(timeout)
        self._others, self._timeout = others, timeout

    def await_others(self) -> None:
        """Tell each other pod of the success, and wait until it hangs up."""
        for _ in range(self._others):
            try:
                connection = self._server.accept()[0]
            except OSError:
                return
            with connection, contextlib.suppress(OSError):
                connection.settimeout(self._timeout)
                connection.sendall(_SUCCEEDED)
                connection.recv(1)


def report_success(address: str, port: int, timeout: int) -> None:
    """Tell the first pod that it need not wait for this one. It may not listen yet, as while it pulls its image."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            socket.create_connection((address, port), 10).close()
            return
        time.sleep(0.2)


class DriverWatch:
    """In a pod that only serves the driver in the first pod, and so ends when that does."""

    def __init__(self, address: str, port: int) -> None:
        self.is_connected = False
        self.has_succeeded = False
        self.lost_at: float | None = None  # when the first pod ended without success
        threading.Thread(target=self._watch, args=(address, port), daemon=True).start()

    def _watch(self, address: str, port: int) -> None:
        while not self.is_connected:
            try:
                # It stays open until this process ends, so that the first pod's services outlive this pod's.
                self._connection = socket.create_connection((address, port), 10)
                self.is_connected = True
            except OSError:
                time.sleep(0.2)
        self._connection.settimeout(None)
        with contextlib.suppress(OSError):
            self.has_succeeded = self._connection.recv(1) == _SUCCEEDED
        if not self.has_succeeded:
            self.lost_at = time.time()
