"""This node in Slurm, whoever installed it. Only Slurm's own commands are used."""

from __future__ import annotations

import os
import socket

from provision.node.slurm import scontrol
from provision.node.slurm.scontrol import NodeState
from provision.shared import process
from provision.shared.protocol.maintenance import DRAIN_REASON

_CONFIGS = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")
_WAS_DOWN = "; was down: "


def _unit_is(state: str, unit: str) -> bool:
    return process.run(["systemctl", f"is-{state}", "--quiet", unit]).code == 0


def is_controller() -> bool:
    return _unit_is("active", "slurmctld")


def _has_slurmd() -> bool:
    """Whether it runs here, or should. Debian enables it even if Slurm has not been configured."""
    return _unit_is("active", "slurmd") or (any(map(os.path.exists, _CONFIGS)) and _unit_is("enabled", "slurmd"))


def find(name: str) -> NodeState | None:
    """This node, under the inventory's name or else its host name. None if it runs no Slurm jobs."""
    if not _has_slurmd():
        return None
    nodes = scontrol.all_nodes()
    hostname = socket.gethostname().partition(".")[0]
    matches = [node for node in nodes if node.hostname.partition(".")[0] == hostname]
    matches += [node for node in nodes if node.name == name]
    return matches[0] if matches else None


def drain(node: NodeState) -> None:
    """A node that is down is drained too, since Slurm may return it to service when slurmd restarts."""
    if "DRAIN" in node.flags:
        return
    was_set_down = "DOWN" in node.flags and node.reason != "Not responding"
    scontrol.update(node.name, "State=DRAIN", f"Reason={DRAIN_REASON}{_WAS_DOWN + node.reason if was_set_down else ''}")


def undrain(node: NodeState) -> None:
    if not node.reason.startswith(DRAIN_REASON):
        return
    _, was_down, earlier_reason = node.reason.partition(_WAS_DOWN)
    if was_down:
        scontrol.update(node.name, "State=DOWN", f"Reason={earlier_reason}")
        scontrol.update(node.name, "State=UNDRAIN")
    elif {"DRAIN", "DOWN"}.intersection(node.flags):
        scontrol.update(node.name, "State=RESUME")  # which also clears the DOWN that Slurm sets after a reboot


def jobs(node: NodeState) -> list[str]:
    listing = process.run(["squeue", "--all", "--noheader", f"--nodelist={node.name}", "--format=%i (%u)"])
    return [f"Slurm job {line}" for line in listing.check("squeue", scontrol.FIX).splitlines()]


def problem(node: NodeState) -> str:
    bad = {"NOT_RESPONDING", "INVALID_REG", "UNKNOWN"}.intersection(node.flags)
    return f"its state is {'+'.join(node.flags)}" if bad else ""
