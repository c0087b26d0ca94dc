"""Files, parts of files, and directories."""

from __future__ import annotations

import base64
import os
import re
import stat
from dataclasses import dataclass, field
from typing import Any, Callable, Mapping, Sequence

from provision.node import guard
from provision.node.machine import Machine
from provision.node.resources.base import Drift, Resource
from provision.node.resources.services import Service, is_only_unit_file
from provision.node.state import State
from provision.node.system import accounts, storage
from provision.node.unit_policy import policy_of
from provision.shared import disk, edits, process
from provision.shared.errors import GpufabError

_VALIDATORS = {"/etc/ssh/sshd_config": ("sshd", "-t"), "/etc/sudoers": ("visudo", "-cq")}


def diff(path: str, old: str | None, new: str | None) -> str:
    import difflib

    before, after = ((text or "").splitlines() for text in (old, new))
    return "\n".join(difflib.unified_diff(before, after, path, path, lineterm=""))


def _mode_drift(path: str, mode: int | None) -> Drift | None:
    current = stat.S_IMODE(os.stat(path).st_mode)
    return None if mode in (None, current) else Drift(f"change mode {current:04o} to {mode:04o}")


def _owner_drift(path: str, owner: str, group: str) -> Drift | None:
    status = os.stat(path)
    uid, gid = accounts.ids(owner, group)
    if uid in (-1, status.st_uid) and gid in (-1, status.st_gid):
        return None
    return Drift(f"change owner {status.st_uid}:{status.st_gid} to {':'.join(filter(None, (owner, group)))}")


def _original_owner(state: State, path: str) -> dict[str, str]:
    """The owner of a path before gpufab first changed it, for the state file. Empty if it is already recorded."""
    entry = state.get("files", path) or {}
    if "owner" in entry:
        return {}
    if not os.path.exists(path):
        return {"owner": "0", "group": "0"}
    status = os.stat(path)
    return {"owner": str(status.st_uid), "group": str(status.st_gid)}


def _make_parents(path: str, uid: int) -> None:
    """Create missing parents. Inside a directory that `uid` owns, such as a home, they belong to `uid` too."""
    parent = os.path.dirname(path)
    if not os.path.exists(parent):
        _make_parents(parent, uid)
        grandparent = os.stat(os.path.dirname(parent))
        os.makedirs(parent, exist_ok=True)
        if grandparent.st_uid == uid:
            disk.set_owner(parent, uid, grandparent.st_gid)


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
            return _mode_drift(self.path, self._option("mode")) or _owner_drift(self.path, *self._owners())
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
            machine.state.remember(self.path, **undo_info, **_original_owner(machine.state, self.path))
            _make_parents(real_path, ids[0])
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


@dataclass(frozen=True)
class File(TextFile):
    """A whole file, absent if `content` is None. If the command `validate` then fails, the old file is restored.

    `owner` and `group` are names or numbers. The content of a `binary` file is in base64.
    """

    path: str
    content: str | None
    mode: int | None = None
    secret: bool = False
    validate: Sequence[str] = ()
    reloads: str = ""
    restarts: str = ""
    owner: str = ""
    group: str = ""
    binary: bool = False

    def edit(self, old: str | None) -> str | None:
        if self.binary and self.content is not None:
            return base64.b64decode(self.content).decode("utf-8", "surrogateescape")
        return self.content

    @classmethod
    def undo_steps(cls, machine: Machine, name: str) -> list[Resource]:
        entry = machine.state.get("files", name)
        if not entry:  # gpufab never had to change the file
            return []
        file = restored(machine.state, name, entry)
        steps: list[Resource] = []
        for unit in file.units():
            # A unit cannot be restarted once its only file is removed, so it is stopped first.
            if not entry["existed"] and os.path.exists(name) and is_only_unit_file(name, unit):
                steps.append(Service(unit, running=False, enabled=False if machine.state.get("units", unit) else None))
        return [*steps, file, *(Service(unit, running=None, enabled=None) for unit in file.units())]


@dataclass(frozen=True)
class JoinedFile(TextFile):
    """A whole file in two parts, so that the controller needs only one copy of a `tail` that all nodes have."""

    path: str
    head: str
    tail: str
    mode: int

    def edit(self, old: str | None) -> str | None:
        return self.head + self.tail


@dataclass(frozen=True)
class _Restored(TextFile):
    """A file without gpufab's part. Anything that others have written to it since is kept."""

    path: str
    entry: Mapping[str, Any]
    original: str | None
    restarts: str
    mode: int | None
    owner: str
    group: str
    secret: bool = True  # the state file does not say which files are secret

    def _validator(self, machine: Machine) -> Callable[[], str] | None:
        # The distribution's own archive may be unreachable, which is why the node had a mirror.
        return None if "mirrored" in self.entry else super()._validator(machine)

    def edit(self, old: str | None) -> str | None:
        if not {"blocks", "json", "mirrored"} & self.entry.keys():
            return self.original
        if old is None:
            return None
        text, original = old, self.original or ""
        if "mirrored" in self.entry:
            from provision.node.sources import mirrors

            text = mirrors.unmirrored(text)
        if "json" in self.entry:
            text = edits.without_keys(text, original, self.entry["json"])
        for name in self.entry.get("blocks", ()):
            text = edits.without_hosts(text, original) if name == "hosts" else edits.with_block(text, name, [])
            text = edits.uncomment(text, name)
        return self.original if text in (original, f"{original}\n") else text


def restored(state: State, path: str, entry: Mapping[str, Any]) -> TextFile:
    """The resource that undoes gpufab's changes to a file, given the file's entry in the state file."""
    return _Restored(
        path=path,
        entry=entry,
        original=state.original(path),
        restarts=entry.get("unit", ""),
        mode=entry.get("mode") if entry.get("chmod") else None,
        owner=entry.get("owner", ""),
        group=entry.get("group", ""),
    )


@dataclass(frozen=True)
class Block(TextFile):
    """Lines between two markers in a file that others write too. A new `private` file gets mode 0600.

    While the block has lines, other lines that begin with the pattern `replaces` are commented out.
    A new block goes at the end of the file, unless `at_top`.
    """

    path: str
    name: str
    lines: Sequence[edits.Line]
    private: bool = False
    secret: bool = False
    validate: Sequence[str] = ()
    reloads: str = ""
    restarts: str = ""
    replaces: str = ""
    at_top: bool = False

    def claims(self) -> list[tuple[str, ...]]:
        return [(self.path, f"block {self.name}")]

    def part(self) -> dict[str, Any]:
        return {"blocks": [self.name]}

    def edit(self, old: str | None) -> str | None:
        text = edits.uncomment(old or "", self.name)
        if self.replaces and self.lines:
            text = edits.comment_out(text, self.name, re.compile(self.replaces).match)
        text = edits.with_block(text, self.name, self.lines, self.at_top)
        if old is None and not text:  # an empty block is no reason to create the file
            return None
        return text


@dataclass(frozen=True)
class HostsFile(TextFile):
    """The cluster's lines in /etc/hosts, with this node (`own`) off the loopback addresses."""

    lines: Sequence[edits.Line]
    own: str
    hostname: str
    path: str = "/etc/hosts"

    def claims(self) -> list[tuple[str, ...]]:
        return [(self.path, "block hosts")]

    def part(self) -> dict[str, Any]:
        return {"blocks": ["hosts"]}

    def edit(self, old: str | None) -> str | None:
        return edits.with_hosts(old or "", self.lines, self.own, self.hostname)


@dataclass(frozen=True)
class JsonKeys(TextFile):
    """Keys merged into a JSON file. If only `reload_keys` change, the unit is reloaded, not restarted."""

    path: str
    values: Mapping[str, Any]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    secret: bool = False
    validate: Sequence[str] = ()
    restarts: str = ""
    reload_keys: Sequence[str] = ()

    def claims(self) -> list[tuple[str, ...]]:
        def leaves(value: Any, *keys: str) -> list[tuple[str, ...]]:
            if not isinstance(value, Mapping):
                return [keys]
            return [leaf for key in value for leaf in leaves(value[key], *keys, key)]

        return leaves(self.values, self.path)

    def part(self) -> dict[str, Any]:
        return {"json": edits.merged(dict(self.defaults), self.values)}

    def edit(self, old: str | None) -> str | None:
        return edits.with_keys(old or "", self.values, self.defaults) or old

    def action(self, old: str | None) -> str:
        return "reload" if edits.changed_keys(old, self.edit(old)) <= set(self.reload_keys) else "restart"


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
        return _mode_drift(self.path, self.mode) or _owner_drift(self.path, self.owner, self.group)

    def repair(self, machine: Machine) -> None:
        has_owner = bool(self.owner or self.group)
        ids = accounts.ids(self.owner, self.group)
        real_path = storage.resolve(self.path, machine.state, strict=has_owner).path
        original_owner = _original_owner(machine.state, self.path) if has_owner else {}
        machine.state.remember(self.path, directory=True, data=self.data, chmod=self.mode is not None, **original_owner)
        _make_parents(real_path, ids[0])
        os.makedirs(self.path, 0o700 if self.private or self.mode is not None else 0o755, exist_ok=True)
        if has_owner:
            disk.set_owner(real_path, *ids, self.mode)
        elif self.mode is not None:
            os.chmod(self.path, self.mode)
