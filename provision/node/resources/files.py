"""The kinds of file: whole files, and parts of files that others write too."""

from __future__ import annotations

import base64
import os
import re
from dataclasses import dataclass, field
from typing import Any, Callable, Mapping, Sequence

from provision.node.machine import Machine
from provision.node.resources.base import Resource
from provision.node.resources.services import Service, is_only_unit_file
from provision.node.resources.text_file import TextFile
from provision.node.state import State
from provision.shared import edits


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
