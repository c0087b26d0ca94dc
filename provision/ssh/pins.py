"""Host keys: pinned at the first login, and checked at every later one."""

import contextlib
import fcntl
import re
import shlex
import threading
from collections.abc import Callable, Collection
from pathlib import Path

from provision.config.secrets import SECRETS
from provision.shared.errors import GpufabError, InputError
from provision.shared.keys import fingerprint
from provision.ssh.known_hosts import Entry, hash_name, parse_line

_FORMAT = 1
_HEADER = f"# Host keys pinned by gpufab, format {_FORMAT}. Lines are those of OpenSSH's known_hosts.\n"
_REMOVED = "# Removed from the cluster: "


class Pins:
    """A key is pinned to both a node's name and its address, so changing one of them does not unpin it."""

    def __init__(self, path: Path, save: bool = True) -> None:
        self.path = path
        self._save = save
        self._lock = threading.Lock()
        self._forgotten: set[str] = set()
        self.rules: list[Entry] = []  # lines that people add: hashed names, patterns, authorities, revocations
        self.removed: set[str] = set()  # hosts that job commands do not log in to
        self.presented: dict[str, str] = {}  # the key that each host has last shown, even if it was refused
        try:
            self._keys = self._parse(path.read_text("utf-8-sig", "replace") if path.exists() else "")
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}", "Fix its permissions.") from None

    def _parse(self, text: str) -> dict[str, set[str]]:
        version = re.match(r"# Host keys pinned by gpufab, format (\d+)", text)
        if version and int(version.group(1)) > _FORMAT:
            raise InputError(f"{self.path} was written by a newer gpufab", "Upgrade gpufab on this machine.")
        keys: dict[str, set[str]] = {}
        for number, line in enumerate(text.splitlines(), 1):
            if line.startswith(_REMOVED):
                self.removed.update(line.removeprefix(_REMOVED).split())
            try:
                entry = parse_line(line, f"{self.path}:{number}")
            except ValueError:
                raise InputError(
                    f"{self.path}:{number}: this is not a line of the form NAMES TYPE KEY",
                    "Fix or delete the line. A node without one is pinned at the next login.",
                ) from None
            if entry and entry.is_literal:
                for label in entry.hosts.split(","):
                    keys.setdefault(label, set()).add(entry.key)
            elif entry:
                self.rules.append(entry)
        return keys

    def of(self, label: str) -> set[str]:
        """The keys that are pinned to a label. A line that spells it out wins over patterns and hashed names."""
        if label in self._keys or label in self._forgotten:
            return self._keys.get(label, set())
        return {rule.key for rule in self.rules if not rule.marker and rule.matches(label)}

    def is_forgotten(self, label: str) -> bool:
        return label in self._forgotten

    def types(self, labels: list[str]) -> set[str]:
        return {key.split()[0] for label in labels for key in self.of(label)}

    def check(self, labels: list[str], key: str) -> None:
        for label in labels:
            pinned = self.of(label)
            if pinned and key not in pinned:
                raise GpufabError(
                    f"the host key has changed: the host presents {fingerprint(key)}, "
                    f"but {self.path} has {fingerprint(min(pinned))} for {label}",
                    f"If the machine was reinstalled or replaced, run `gpufab trust {shlex.quote(labels[0])}`. "
                    "If not, someone may be intercepting the connection.",
                )

    def forget(self, labels: list[str]) -> set[str]:
        """Accept any key for these labels at the next login. The file changes only when one is pinned."""
        with self._lock:
            old = {key for label in labels for key in self.of(label)}
            self._forgotten.update(labels)
            for label in labels:
                self._keys.pop(label, None)
            return old

    def pin(self, labels: list[str], key: str) -> None:
        with self._lock:
            unpinned = [label for label in labels if not self.of(label)]
            self._forgotten.difference_update(labels)
            self._keys.update({label: {key} for label in unpinned})
            if not unpinned or not self._save:
                return
            try:
                self._store(unpinned, key)
            except OSError as error:
                raise GpufabError(
                    f"cannot pin the host key in {self.path}: {error.strerror}",
                    "Make that file writable, or set ssh_known_hosts_file in the inventory.",
                ) from None

    def expect(self, labels: list[str], keys: Collection[str]) -> None:
        """Accept only these keys for these labels, without changing the file."""
        with self._lock:
            self._keys.update({label: set(keys) for label in labels})

    def remember_removed(self, hosts: Collection[str]) -> None:
        """A login would give a removed node the passwords, before any other node could say that it is removed."""
        with self._lock:
            if set(hosts) != self.removed and self._save:
                added = f"{_REMOVED}{' '.join(sorted(hosts))}\n" if hosts else ""
                with contextlib.suppress(OSError):  # the nodes say it again
                    self._rewrite(lambda line: line.startswith(_REMOVED), added)
            self.removed = set(hosts)

    def _store(self, labels: list[str], key: str) -> None:
        """An address from Ansible Vault is stored as a hashed name, on a line of its own."""
        secret = [label for label in labels if SECRETS.appear_in(label)]
        plain = ",".join(label for label in labels if label not in secret)

        def is_replaced(line: str) -> bool:
            if line.startswith("|") and (entry := parse_line(line, "")):
                return any(map(entry.matches, secret))
            return not set(labels).isdisjoint(_labels_of(line))

        self._rewrite(is_replaced, "".join(f"{hosts} {key}\n" for hosts in (plain, *map(hash_name, secret)) if hosts))

    def _rewrite(self, is_replaced: Callable[[str], bool], added: str) -> None:
        with self.path.open("a+", encoding="utf-8", errors="surrogateescape") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            text = file.read()
            lines = text.splitlines()
            kept = [line for line in lines if not is_replaced(line)]
            if kept != lines:
                file.truncate(0)
                file.writelines(f"{line}\n" for line in kept)
            elif not text.endswith("\n"):
                file.write("\n" if text else _HEADER)
            file.write(added)


def _labels_of(line: str) -> list[str]:
    fields = line.split()
    return fields[0].split(",") if fields else []
