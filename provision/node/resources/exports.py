"""Directories that the kernel's NFS server exports."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import Mapping, Sequence

from provision.node.machine import Machine
from provision.node.resources.base import Drift, Resource, fingerprint
from provision.node.resources.peers import Peers, addresses_of, with_remembered
from provision.node.resources.text_file import diff
from provision.node.system import storage
from provision.shared import disk, edits, process
from provision.shared.errors import GpufabError

EXPORTS = "/etc/exports.d/gpufab.exports"


@dataclass(frozen=True)
class Export(Resource):
    """A directory exported to `peers`, which maps each node to its addresses. None removes the export.

    Peers that are `down` keep their previous addresses. A new directory is world-writable, like /tmp.
    """

    path: str
    peers: Peers | None
    down: Sequence[str] = ()
    options: Sequence[str] = ("rw", "sync", "no_subtree_check")

    def label(self) -> str:
        return f"export {self.path}"

    def _peers(self, machine: Machine) -> Peers:
        previous = machine.state.get("exports", self.path) or {}
        return with_remembered(self.peers or {}, self.down, previous.get("peers"))

    def _lines(self, machine: Machine) -> list[str]:
        """One line per address. No addresses give no line, because a line without one exports to everyone."""
        path = re.sub(r'[\s"#\\]', lambda match: f"\\{ord(match[0]):03o}", self.path)
        return [f"{path} {address}({','.join(self.options)})" for address in addresses_of(self._peers(machine))]

    def _text(self, machine: Machine, old: str | None) -> str | None:
        return edits.with_block(old or "", self.label(), self._lines(machine)) or None

    def _record(self, machine: Machine) -> Mapping[str, object] | None:
        applied = {"peers": self._peers(machine), "applied": fingerprint(self._lines(machine))}
        return None if self.peers is None else applied

    def _current_clients(self) -> set[str]:
        """The clients that the NFS server now exports the directory to."""
        rows = re.findall(r"(?m)^(\S+)\s+([^\s(]+)\(", process.run(["exportfs", "-s"]).out)
        return {client for path, client in rows if storage.unescaped(path) == os.path.realpath(self.path)}

    def read(self, machine: Machine) -> Drift | None:
        old = disk.read(EXPORTS)
        record = machine.state.get("exports", self.path)
        new = self._text(machine, old)
        if self.peers is None:
            return Drift("remove the export", diff(EXPORTS, old, new)) if record or new != old else None
        if storage.resolve(self.path, machine.state).is_remote:
            raise GpufabError(
                "the directory is on network storage itself", "Choose a directory on one of this node's disks."
            )
        addresses = addresses_of(self._peers(machine))
        clients = self._current_clients()
        is_applied = record == self._record(machine) and clients.issuperset(addresses)
        if new != old or not is_applied or not os.path.isdir(self.path):
            return Drift(f"export to {', '.join(addresses) or 'no other node'}", diff(EXPORTS, old, new))
        other_clients = ", ".join(sorted(clients.difference(addresses)))
        if other_clients:
            machine.say(
                f"{self.path} is also exported to {other_clients}, not by gpufab; see /etc/exports", lasting=True
            )
        return None

    def repair(self, machine: Machine) -> None:
        if self.peers is not None and not os.path.isdir(self.path):
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
            umask = os.umask(0)
            try:
                os.mkdir(self.path, 0o1777)
            finally:
                os.umask(umask)
        old = disk.read(EXPORTS)
        previous = machine.state.get("exports", self.path)
        machine.state.put("exports", self.path, {"peers": (previous or {}).get("peers", {})})
        machine.write(EXPORTS, self._text(machine, old), blocks=[self.label()])
        result = process.run(["exportfs", "-ra"])
        # The exit code is not used, because it also reflects errors in other people's exports.
        is_served = self._current_clients().issuperset(addresses_of(self._peers(machine)))
        if self.peers is not None and (EXPORTS in result.err or not is_served):
            machine.write(EXPORTS, old)
            process.run(["exportfs", "-ra"])
            machine.state.put("exports", self.path, previous)
            raise GpufabError(
                f"exportfs rejects the export, so the change was undone:\n{result.tail(4)}",
                "Fix the error above and run again.",
            )
        machine.state.put("exports", self.path, self._record(machine))

    @classmethod
    def undo_steps(cls, machine: Machine, name: str) -> list[Resource]:
        return [cls(name, None)]
