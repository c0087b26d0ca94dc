"""This node in Slurm, whoever installed it. Only Slurm's own commands are used."""

from __future__ import annotations

import os
import re
import socket
from typing import NamedTuple

from provision.shared import process
from provision.shared.protocol.maintenance import DRAIN_REASON

_CONFIGS = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")
_FIX = "Check that slurmctld runs, with `scontrol ping` on the node."
_WAS_DOWN = "; was down: "


class SlurmNode(NamedTuple):
    name: str
    hostname: str
    states: list[str]  # such as IDLE and DRAIN
    reason: str


def _unit_is(state: str, unit: str) -> bool:
    return process.run(["systemctl", f"is-{state}", "--quiet", unit]).code == 0


def is_controller() -> bool:
    return _unit_is("active", "slurmctld")


def _has_slurmd() -> bool:
    """Whether it runs here, or should. Debian enables it even if Slurm has not been configured."""
    return _unit_is("active", "slurmd") or (any(map(os.path.exists, _CONFIGS)) and _unit_is("enabled", "slurmd"))


def parse_nodes(listing: str) -> list[SlurmNode]:
    """`listing` is the output of `scontrol show nodes`."""
    nodes = []
    for block in re.split(r"(?m)^(?=NodeName=)", listing)[1:]:
        fields = dict(reversed(re.findall(r"(?<!\S)(NodeName|NodeHostName|State)=(\S+)", block)))
        reason = re.search(r"(?m)^ +Reason=(.*?)(?: \[[^][]*@[^][]*\])?$", block)
        states = fields["State"].replace("*", "+NOT_RESPONDING").split("+")  # older releases write the star
        nodes.append(SlurmNode(fields["NodeName"], fields.get("NodeHostName", ""), states, reason[1] if reason else ""))
    return nodes


def find(name: str) -> SlurmNode | None:
    """This node, under the inventory's name or else its host name. None if it runs no Slurm jobs."""
    if not _has_slurmd():
        return None
    nodes = parse_nodes(process.run(["scontrol", "--all", "show", "nodes"]).check("scontrol show nodes", _FIX))
    hostname = socket.gethostname().partition(".")[0]
    matches = [node for node in nodes if node.hostname.partition(".")[0] == hostname]
    matches += [node for node in nodes if node.name == name]
    return matches[0] if matches else None


def _update(node: SlurmNode, *settings: str) -> None:
    process.run(["scontrol", "update", f"NodeName={node.name}", *settings]).check("scontrol update", _FIX)


def drain(node: SlurmNode) -> None:
    """A node that is down is drained too, since Slurm may return it to service when slurmd restarts."""
    if "DRAIN" in node.states:
        return
    was_set_down = "DOWN" in node.states and node.reason != "Not responding"
    _update(node, "State=DRAIN", f"Reason={DRAIN_REASON}{_WAS_DOWN + node.reason if was_set_down else ''}")


def undrain(node: SlurmNode) -> None:
    if not node.reason.startswith(DRAIN_REASON):
        return
    _, was_down, earlier_reason = node.reason.partition(_WAS_DOWN)
    if was_down:
        _update(node, "State=DOWN", f"Reason={earlier_reason}")
        _update(node, "State=UNDRAIN")
    elif {"DRAIN", "DOWN"}.intersection(node.states):
        _update(node, "State=RESUME")  # which also clears the DOWN that Slurm sets after a reboot


def jobs(node: SlurmNode) -> list[str]:
    listing = process.run(["squeue", "--all", "--noheader", f"--nodelist={node.name}", "--format=%i (%u)"])
    return [f"Slurm job {line}" for line in listing.check("squeue", _FIX).splitlines()]


def problem(node: SlurmNode) -> str:
    bad = {"NOT_RESPONDING", "INVALID_REG", "UNKNOWN"}.intersection(node.states)
    return f"its state is {'+'.join(node.states)}" if bad else ""
