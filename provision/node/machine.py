"""The node as resources see it: cached queries, and changes that are recorded, guarded and logged."""

from __future__ import annotations

import json
import os
import time
from typing import Any, Iterable, Mapping, NamedTuple

from provision.node.guard import Guard, lockout_risk
from provision.node.link import Link
from provision.node.state import State
from provision.node.system.packager import packager_for
from provision.node.unit_policy import policy_of
from provision.shared import disk, paths, process
from provision.shared.errors import Deferred
from provision.shared.text import list_some

_UNIT_PROPERTIES = "LoadState,ActiveState,UnitFileState,InvocationID,NeedDaemonReload"


class RunOptions(NamedTuple):
    """What the operator asked for."""

    check: bool = False
    force: bool = False
    operator: str = ""
    confirm_seconds: int = 60
    diff: bool = True


class Machine:
    def __init__(
        self, link: Link, state: State, facts: Mapping[str, Any], run_options: RunOptions, log: str = paths.LOG
    ) -> None:
        self.link = link
        self.state = state
        self.facts = facts
        self.run_options = run_options
        self.guard = Guard(run_options.confirm_seconds)
        self.drifted = False  # under --check: an earlier resource would have changed
        self.packager = packager_for(facts)
        self.lists_are_fresh = False
        self._log_path = log
        self._expected: dict[str, set[str]] = {"package": set(), "unit": set()}
        self._packages: dict[str, str] | None = None
        self._units: dict[str, dict[str, str]] | None = None
        self._last_message = ""

    def expect(self, packages: Iterable[str] = (), units: Iterable[str] = ()) -> None:
        """Register names that will be queried, so that one call to dpkg or rpm and one to systemd cover them all."""
        for kind, names in (("package", set(packages)), ("unit", set(units))):
            if not names <= self._expected[kind]:
                self._expected[kind] |= names
                self.clear_cache()

    def clear_cache(self) -> None:
        """Drop the cached package versions and unit properties."""
        self._packages = self._units = None

    def version(self, package: str) -> str | None:
        """The installed version of a package, or None."""
        self.expect(packages=[package])
        if self._packages is None:
            self._packages = self.packager.installed(self._expected["package"])
        return self._packages.get(package)

    def unit(self, name: str) -> dict[str, str]:
        """A unit's properties, as `systemctl show` reports them."""
        self.expect(units=[name])
        if self._units is None:
            names = sorted(self._expected["unit"])
            output = process.run(["systemctl", "show", "-p", _UNIT_PROPERTIES, "--", *names]).check("systemctl")
            self._units = {
                unit: dict(line.split("=", 1) for line in block.splitlines())
                for unit, block in zip(names, output.strip().split("\n\n"))
            }
        return self._units[name]

    def notify(self, unit: str, action: str, files: Mapping[str, list[str | None]] | None = None) -> None:
        """Record that a unit must reload or restart. Call this before the write that makes it necessary.

        `files` gives each path's old and new text, so that even a later run can undo what the unit rejects.
        """
        pending_action = self.pending_action(unit)
        has_expired = not pending_action and self.unit(unit)["ActiveState"] == "active"
        changes = {} if has_expired else dict(self._pending_files(unit))
        for path, (old, new) in (files or {}).items():
            oldest = changes[path][0] if path in changes else old
            changes[path] = [oldest, new]
        if pending_action == "restart":
            action = "restart"
        invocation = self.unit(unit).get("InvocationID")
        self.state.put("pending", unit, {"action": action, "run": invocation, "files": changes})

    def _pending_files(self, unit: str) -> Mapping[str, list[str | None]]:
        pending: dict[str, Any] = self.state.get("pending", unit) or {}
        return dict(pending.get("files", {}))

    def revert_unit(self, unit: str) -> list[str]:
        """Undo the writes that a unit has not yet loaded, except to files edited since. Returns the paths."""
        files = self._pending_files(unit)
        reverted = [path for path, (_, new) in files.items() if disk.read(path) == new]
        for path in reverted:
            self.write(path, files[path][0])
        self.state.put("pending", unit, None)
        return reverted

    def pending_action(self, unit: str) -> str | None:
        """The pending reload or restart. It expires if the unit stops or restarts, as a start rereads its files."""
        pending = self.state.get("pending", unit)
        if pending and self.unit(unit)["ActiveState"] == "active" and pending["run"] == self.unit(unit)["InvocationID"]:
            return str(pending["action"])
        return None

    def active_workloads(self) -> list[str]:
        from provision.node.busy import list_workloads

        return [] if self.run_options.force else list_workloads(self.facts)

    def defer_if_busy(self, need: str, halts: bool = False) -> None:
        """Raise Deferred if the node is busy. `need` describes the change. If it `halts`, its dependents wait too."""
        workloads = self.active_workloads()
        if workloads:
            fix = "Run again when the node is idle, or now with --force."
            raise Deferred(Deferred.cause_for(need, list_some(workloads, 6)), fix, halts=halts)

    def guard_unit(self, name: str) -> None:
        self.guard.add_unit(name, self.unit(name))
        self.link.send({"type": "guarded"})

    def write(
        self, path: str, text: str | None, mode: int | None = None, new_mode: int = 0o644, **undo_info: Any
    ) -> None:
        """Write a file, or remove it (None). `undo_info` tells `reset` which part of it is gpufab's."""
        self.state.remember(path, **undo_info)
        unit = lockout_risk(path, disk.read(path), text)
        if unit is not None:
            self.guard.add_file(path)
            if unit:
                if self.facts.get("family") == "rhel":
                    unit = policy_of(unit).name_on_rhel or unit
                self.guard_unit(unit)
        if text is None:
            disk.remove(path)
        else:
            disk.write(path, text, mode, new_mode)

    def say(self, text: str, lasting: bool = False) -> None:
        """Tell the operator what a slow step is doing: as transient progress, or as a `lasting` notice."""
        if text != self._last_message:
            self._last_message = text
            self.link.send({"type": "notice" if lasting else "detail", "text": text})

    def log(self, **entry: str) -> None:
        identity = {"operator": self.run_options.operator, "login": os.environ.get("SUDO_USER", "root")}
        timestamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        line = json.dumps({"time": timestamp, "format": 1, **identity, **entry})
        with open(os.open(self._log_path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o640), "r+b") as file:
            size = file.seek(0, os.SEEK_END)
            if size and os.pread(file.fileno(), 1, size - 1) != b"\n":  # the last entry was cut short
                line = f"\n{line}"
            file.write(f"{line}\n".encode())
