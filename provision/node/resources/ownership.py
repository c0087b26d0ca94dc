"""The owner and mode of a file or directory."""

from __future__ import annotations

import os
import stat

from provision.node.resources.base import Drift
from provision.node.state import State
from provision.node.system import accounts
from provision.shared import disk


def mode_drift(path: str, mode: int | None) -> Drift | None:
    current = stat.S_IMODE(os.stat(path).st_mode)
    return None if mode in (None, current) else Drift(f"change mode {current:04o} to {mode:04o}")


def owner_drift(path: str, owner: str, group: str) -> Drift | None:
    status = os.stat(path)
    uid, gid = accounts.ids(owner, group)
    if uid in (-1, status.st_uid) and gid in (-1, status.st_gid):
        return None
    return Drift(f"change owner {status.st_uid}:{status.st_gid} to {':'.join(filter(None, (owner, group)))}")


def original_owner(state: State, path: str) -> dict[str, str]:
    """The owner of a path before gpufab first changed it, for the state file. Empty if it is already recorded."""
    entry = state.get("files", path) or {}
    if "owner" in entry:
        return {}
    if not os.path.exists(path):
        return {"owner": "0", "group": "0"}
    status = os.stat(path)
    return {"owner": str(status.st_uid), "group": str(status.st_gid)}


def make_parents(path: str, uid: int) -> None:
    """Create missing parents. Inside a directory that `uid` owns, such as a home, they belong to `uid` too."""
    parent = os.path.dirname(path)
    if not os.path.exists(parent):
        make_parents(parent, uid)
        grandparent = os.stat(os.path.dirname(parent))
        os.makedirs(parent, exist_ok=True)
        if grandparent.st_uid == uid:
            disk.set_owner(parent, uid, grandparent.st_gid)
