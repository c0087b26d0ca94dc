"""Bringing a removal to the nodes that missed it.

The record only travels to a suspended node, which cannot log in to the others, and it only ever takes access away.
"""

from __future__ import annotations

import json
import random
import sys

from provision.node import lock, policy, removed
from provision.node.health import peers
from provision.node.resources.removal import RevokedKeys, RevokedPeers
from provision.node.state import State
from provision.shared import disk, paths

_OFFERS_A_MINUTE = 8  # from the whole cluster, on average
_SECONDS = 10


def offer() -> None:
    """The timer's step. It is repeated until a bootstrap ends the suspension, so no answer has to be believed."""
    suspended = removed.suspended()
    if not suspended or removed.is_suspended_here():
        return
    members = policy.node_names()
    if random.random() * len(set(members).difference(suspended)) > _OFFERS_A_MINUTE:
        return
    names = [name for name in suspended if policy.current_name(name) in members]
    text = json.dumps(disk.read_record(paths.REMOVED_RECORD))
    peers.ask(names, ["apply-removals", text], _SECONDS, allow_suspended=True)


def receive(text: str) -> None:
    """The command with which another node offers its record."""
    record = disk.parse_record(text, "the offered record of removals")
    with lock.unless_held() as is_locked:  # otherwise a run is changing the same files
        own = disk.read_record(paths.REMOVED_RECORD)
        if is_locked and record["serial"] >= own.get("serial", 0):
            # The keys are first, and need no other write, in case the disk is nearly full.
            old = disk.read(paths.ROOT_AUTHORIZED_KEYS)
            new = RevokedKeys(paths.ROOT_AUTHORIZED_KEYS, removed.revoked_keys(record)).edit(old)
            if new is not None and new != old:
                disk.write(paths.ROOT_AUTHORIZED_KEYS, new)
            RevokedPeers.of(record, policy.node_names()).end()
            if record != own:
                State().remember(paths.REMOVED_RECORD)  # for `reset`
                disk.write_record(paths.REMOVED_RECORD, record)
    sys.stdout.write("{}\n")
