"""Keeping the node drained in Slurm while it is quarantined or drained. An admin's own drain in Slurm is left alone."""

from __future__ import annotations

from provision.node.health import current
from provision.node.jobs import claims
from provision.node.slurm import membership, scontrol

_PREFIX = "gpufab: "


def draining(cause: str) -> list[str]:
    """The arguments of `scontrol.update` that drain a node."""
    return ["State=DRAIN", f"Reason={_reason(cause)}"]


def _reason(cause: str) -> str:
    return _PREFIX + " ".join(cause.replace('"', "'").split())[:200].strip()


def needed_changes(node: scontrol.NodeState) -> list[str]:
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
    if changes := needed_changes(scontrol.node(name)):
        scontrol.update(name, *changes)
