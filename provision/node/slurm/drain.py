"""Keeping the node drained in Slurm while it is quarantined or drained. An admin's own drain in Slurm is left alone."""

from __future__ import annotations

import re
from typing import NamedTuple

from provision.node.health import current
from provision.node.jobs import claims
from provision.node.slurm import membership
from provision.shared import process

_PREFIX = "gpufab: "
_SECONDS = 20
_FIX = "Check `systemctl status slurmctld` on the control node, and `systemctl status munge` on both."


class NodeState(NamedTuple):
    flags: frozenset[str]  # such as IDLE and DRAIN
    reason: str
    has_registered: bool


def state(name: str) -> NodeState:
    text = process.run(["scontrol", "show", "node", name], _SECONDS).check("asking Slurm about the node", _FIX)
    flags = "".join(re.findall(r"(?m)^\s*State=(\S+)", text)).split("+")
    reason = "".join(re.findall(r"(?m)^\s*Reason=(.*?)(?: \[\S+@\S+\])?$", text))
    return NodeState(frozenset(flags), reason, "SlurmdStartTime=None" not in text)


def update(name: str, *changes: str) -> None:
    process.run(["scontrol", "update", f"NodeName={name}", *changes], _SECONDS).check("scontrol update", _FIX)


def draining(cause: str) -> list[str]:
    """The arguments of `update` that drain a node."""
    return ["State=DRAIN", f"Reason={_reason(cause)}"]


def _reason(cause: str) -> str:
    return _PREFIX + " ".join(cause.replace('"', "'").split())[:200].strip()


def needed_changes(node: NodeState) -> list[str]:
    cause = current.why_out_of_service(claims.drain())
    is_drained = "DRAIN" in node.flags
    is_own = node.reason.startswith(_PREFIX)
    if not cause:
        return ["State=UNDRAIN"] if is_drained and is_own else []
    if is_drained and (not is_own or node.reason.startswith(_reason(cause))):
        return []
    return draining(cause)


def synchronize() -> None:
    """The timer's step."""
    name = membership.record()["node"]
    if changes := needed_changes(state(name)):
        update(name, *changes)
