"""How any kind of file is compared, written, validated and put back if it is invalid."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from provision.node import guard
from provision.node.machine import Machine
from provision.node.resources.base import Drift, Resource
from provision.node.resources.ownership import make_parents, mode_drift, original_owner, owner_drift
from provision.node.system import accounts, storage
from provision.node.unit_policy import policy_of
from provision.shared import disk, process
from provision.shared.errors import GpufabError

_VALIDATORS = {"/etc/ssh/sshd_config": ("sshd", "-t"), "/etc/sudoers": ("visudo", "-cq")}


def diff(path: str, old: str | None, new: str | None) -> str:
    import difflib

    before, after = ((text or "").splitlines() for text in (old, new))
    return "\n".join(difflib.unified_diff(before, after, path, path, lineterm=""))


class TextFile(Resource):
    """A file whose desired text is computed from its current text."""

    path: str

    def edit(self, old: str | None) -> str | None:
        raise NotImplementedError

    def action(self, old: str | None) -> str:
        """What `units` must do once the file has changed."""
        return "restart"

    def _option(self, name: str) -> Any:
        return getattr(self, name, None)  # the kinds share these fields, but no kind has them all

    def label(self) -> str:
        return self.path

    def writes(self) -> list[str]:
        return [self.path]

    def units(self) -> list[str]:
        return [unit for unit in (self._option("reloads"), self._option("restarts")) if unit]

    def part(self) -> dict[str, Any]:
        """Which part of the file is gpufab's, for `reset`. An empty result means the whole file."""
        return {}

    def _owners(self) -> tuple[str, str]:
        return self._option("owner") or "", self._option("group") or ""

    def read(self, machine: Machine) -> Drift | None:
        storage.resolve(self.path, machine.state, strict=any(self._owners()))
        old = disk.read(self.path)
        new = self.edit(old)
        if new == old:
            if machine.state.get("unvalidated", self.path):
                return Drift("validate an interrupted change")
            if old is None:
                return None
            return mode_drift(self.path, self._option("mode")) or owner_drift(self.path, *self._owners())
        # The write itself is deferred. Otherwise the next reboot would apply it, with no login to confirm it.
        unit = guard.lockout_risk(self.path, old, new)
        if unit and policy_of(unit).network_file == self.path and machine.unit(unit)["ActiveState"] == "active":
            machine.defer_if_busy(policy_of(unit).network_change)
        return self._content_drift(old, new)

    def _content_drift(self, old: str | None, new: str | None) -> Drift:
        if old is None:
            summary = "create"
        elif new is None:
            summary = "remove"
        else:
            summary = "update"
        if self._option("secret"):
            return Drift(summary, "(secret, not shown)")
        if self._option("binary"):
            return Drift(summary, "(binary, not shown)")
        return Drift(summary, diff(self.path, old, new))

    def repair(self, machine: Machine) -> None:
        old = disk.read(self.path)
        new = self.edit(old)
        ids = accounts.ids(*self._owners()) if new is not None and any(self._owners()) else None
        pending_before = {unit: machine.state.get("pending", unit) for unit in self.units()}
        validator = self._validator(machine) if new is not None else None
        unvalidated = machine.state.get("unvalidated", self.path)
        last_valid = unvalidated[0] if unvalidated else old
        machine.state.put("unvalidated", self.path, [last_valid] if validator else None)
        if new != old:
            for unit in self.units():
                action = "reload" if unit == self._option("reloads") else self.action(old)
                machine.notify(unit, action, {self.path: [old, new]})
        self._write(machine, new, ids)
        problem = validator() if validator else ""
        if problem:
            machine.write(self.path, last_valid)
            machine.state.update("pending", pending_before)
        machine.state.put("unvalidated", self.path, None)
        if problem:
            raise GpufabError(
                f"the file does not pass validation, so the change was undone:\n{problem}",
                "Fix the error above and run again.",
            )

    def _write(self, machine: Machine, text: str | None, ids: tuple[int, int] | None) -> None:
        mode = self._option("mode")
        undo_info = dict(self.part())
        if units := self.units():
            undo_info["unit"] = units[0]
        if mode is not None:
            undo_info["chmod"] = True
        if ids:
            real_path = storage.resolve(self.path, machine.state, strict=True).path
            machine.state.remember(self.path, **undo_info, **original_owner(machine.state, self.path))
            make_parents(real_path, ids[0])
        is_private = self._option("secret") or self._option("private")
        machine.write(self.path, text, mode=mode, new_mode=0o600 if is_private else 0o644, **undo_info)
        if ids:  # after the write, so that the guard's link to the old file keeps the old owner
            disk.set_owner(real_path, *ids)

    def _validator(self, machine: Machine) -> Callable[[], str] | None:
        """A function that returns what is wrong with the written file, or an empty string."""
        default = next((argv for prefix, argv in _VALIDATORS.items() if self.path.startswith(prefix)), ())
        argv: Sequence[str] = self._option("validate") or default

        def run() -> str:
            result = process.run(argv)
            if not result.code:
                return ""
            may_quote_secret = self._option("secret") and argv is not default
            output = "" if may_quote_secret else result.tail()
            return output or f"{argv[0]} exited with {result.code}"

        if argv:
            return run
        if self.path.startswith("/etc/apt/sources.list") and self.path.endswith((".list", ".sources")):
            from provision.node.system.apt import Apt

            return lambda: Apt().source_problem(self.path, machine.say)
        return None
