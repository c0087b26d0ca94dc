"""Reading and changing Slurm's nodes with scontrol."""

from __future__ import annotations

import re
from typing import NamedTuple

from provision.shared import process

FIX = "Check `systemctl status slurmctld` on the control node, and `systemctl status munge` on both."
_SECONDS = 20
_LISTING_SECONDS = 120  # for all the nodes of a large or busy cluster


class NodeState(NamedTuple):
    name: str
    hostname: str
    flags: list[str]  # such as IDLE and DRAIN
    reason: str
    has_registered: bool


def _parse(block: str) -> NodeState:
    fields = dict(reversed(re.findall(r"(?<!\S)(NodeName|NodeHostName|State)=(\S+)", block)))
    reason = re.search(r"(?m)^ +Reason=(.*?)(?: \[[^][]*@[^][]*\])?$", block)
    return NodeState(
        name=fields["NodeName"],
        hostname=fields.get("NodeHostName", ""),
        flags=fields["State"].replace("*", "+NOT_RESPONDING").split("+"),  # older releases write the star
        reason=reason[1] if reason else "",
        has_registered="SlurmdStartTime=None" not in block,
    )


def _show(*names: str) -> list[NodeState]:
    result = process.run(["scontrol", "--all", "show", "node", *names], _SECONDS if names else _LISTING_SECONDS)
    listing = result.check("asking Slurm about the node", FIX)
    return [_parse(block) for block in re.split(r"(?m)^(?=NodeName=)", listing)[1:]]


def all_nodes() -> list[NodeState]:
    return _show()


def node(name: str) -> NodeState:
    return _show(name)[0]


def update(name: str, *changes: str) -> None:
    process.run(["scontrol", "update", f"NodeName={name}", *changes], _SECONDS).check("scontrol update", FIX)
