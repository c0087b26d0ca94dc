"""Directories."""

from __future__ import annotations

import os
from dataclasses import dataclass

from provision.node.machine import Machine
from provision.node.resources.base import Drift, Resource
from provision.node.resources.ownership import make_parents, mode_drift, original_owner, owner_drift
from provision.node.system import accounts, storage
from provision.shared import disk


@dataclass(frozen=True)
class Directory(Resource):
    """A directory. Without a `mode`, one that exists is left as it is, and a new `private` one gets 0700.

    `reset` leaves what is in it, but `reset --data` deletes a `data` directory that gpufab made.
    """

    path: str
    mode: int | None = None
    private: bool = False
    data: bool = False
    owner: str = ""
    group: str = ""

    def label(self) -> str:
        return self.path

    def read(self, machine: Machine) -> Drift | None:
        storage.resolve(self.path, machine.state, strict=bool(self.owner or self.group))
        if not os.path.isdir(self.path):
            return Drift("create")
        return mode_drift(self.path, self.mode) or owner_drift(self.path, self.owner, self.group)

    def repair(self, machine: Machine) -> None:
        has_owner = bool(self.owner or self.group)
        ids = accounts.ids(self.owner, self.group)
        real_path = storage.resolve(self.path, machine.state, strict=has_owner).path
        old_owner = original_owner(machine.state, self.path) if has_owner else {}
        machine.state.remember(self.path, directory=True, data=self.data, chmod=self.mode is not None, **old_owner)
        make_parents(real_path, ids[0])
        os.makedirs(self.path, 0o700 if self.private or self.mode is not None else 0o755, exist_ok=True)
        if has_owner:
            disk.set_owner(real_path, *ids, self.mode)
        elif self.mode is not None:
            os.chmod(self.path, self.mode)
