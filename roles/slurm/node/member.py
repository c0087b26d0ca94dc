"""A node's place in Slurm: its GPUs, and its state."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import dataclass
from typing import Mapping, Sequence

from provision.node.jobs import claims, locks
from provision.node.kubernetes import membership as kubernetes
from provision.node.machine import Machine
from provision.node.resources.base import Drift, Resource
from provision.node.slurm import drain, membership, scontrol
from provision.node.system import gpus
from provision.shared import disk, paths
from provision.shared.errors import Deferred, GpufabError, Unknown
from provision.shared.text import list_some

_REGISTER_SECONDS = 120
_NOT_REGISTERED = {"UNKNOWN", "NOT_RESPONDING", "INVALID_REG"}
# Slurm drains a node that reports less than slurm.conf says, as one does between the two daemons' restarts.
_MISMATCHES = ("gres/gpu count", "Low RealMemory", "Low CPUs", "Low socket")


@dataclass(frozen=True)
class SlurmGpus(Resource):
    """The GPUs that belong to Slurm, each with its uuid and bus. None is reassigned while it may be in use."""

    gpus: Sequence[Mapping[str, str]]

    def label(self) -> str:
        return "GPUs for Slurm"

    def read(self, machine: Machine) -> Drift | None:
        if disk.read_record(paths.SLURM_GPUS).get("gpus", []) == list(self.gpus):
            return None
        gained = {gpu["uuid"] for gpu in self.gpus}.difference(membership.gpus())
        if gained.intersection(kubernetes.gpus()) and not machine.drifted:
            fix = "List them in kubernetes_keep_gpus, and run again once Kubernetes has given them up."
            raise Deferred("GPUs must move to Slurm, but Kubernetes still has them", fix)
        if not machine.run_options.force and (users := membership.jobs() or _users(gained)):
            fix = "Run again when that has ended. `gpufab drain` keeps new jobs off the node."
            raise Deferred(Deferred.cause_for("Slurm's GPUs must change", list_some(users, 6)), fix)
        return Drift(f"give it {len(self.gpus)}, in place of {len(membership.gpus())}")

    def repair(self, machine: Machine) -> None:
        if os.path.exists(paths.SLURMD_ENVIRONMENT):  # until slurmd restarts, a new job could get a GPU that has left
            name = membership.record()["node"]
            with contextlib.suppress(GpufabError):  # a slurmctld that does not answer starts no job
                if "DRAIN" not in scontrol.node(name).flags:
                    scontrol.update(name, *drain.draining("its GPUs are changing"))
        with locks.lock("claims"):
            self.read(machine)  # a job may have started since
            machine.write(paths.SLURM_GPUS, disk.record_text({"gpus": list(self.gpus)}))


def _users(uuids: set[str]) -> list[str]:
    if not uuids:
        return []
    jobs = [f"job {claim['job']}" for claim in claims.held() if uuids.intersection(claim["gpus"])]
    return jobs or [f"{user['name']} (pid {user['pid']})" for user in gpus.users() if user["uuid"] in uuids]


@dataclass(frozen=True)
class SlurmNode(Resource):
    """The node has registered, and is drained only if its health or an admin says so."""

    name: str

    def label(self) -> str:
        return "state in Slurm"

    def read(self, machine: Machine) -> Drift | None:
        changes = self._changes(machine)
        return Drift("drain" if "State=DRAIN" in changes else "return to service") if changes else None

    def repair(self, machine: Machine) -> None:
        for _ in range(2):  # a node that returns from a mismatch may have to be drained for its health
            if changes := self._changes(machine):
                scontrol.update(self.name, *changes)

    def _changes(self, machine: Machine) -> list[str]:
        if machine.drifted:
            raise Unknown("the node's state depends on the changes above")
        state = self._registered_state(machine)
        if "DRAIN" in state.flags and state.reason.startswith(_MISMATCHES):
            return ["State=UNDRAIN"]
        return drain.needed_changes(state)

    def _registered_state(self, machine: Machine) -> scontrol.NodeState:
        deadline = time.monotonic() + (0 if machine.run_options.check else _REGISTER_SECONDS)
        while True:
            state = scontrol.node(self.name)
            if state.has_registered and set(state.flags).isdisjoint(_NOT_REGISTERED):
                return state
            if time.monotonic() > deadline or machine.link.disconnected.is_set():
                raise GpufabError(
                    f"Slurm has the node as {'+'.join(sorted(state.flags))}: {state.reason or 'it has not registered'}",
                    "See `journalctl -u slurmd` there. Check slurm_node_conf, and that the nodes' clocks agree.",
                )
            machine.say("waiting for slurmd to register")
            time.sleep(0.3)
