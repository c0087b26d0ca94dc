"""An account's access and privileges: its home, keys, groups and sudo rule."""

from __future__ import annotations

import os
import pwd
import re
import shutil
import stat
from dataclasses import dataclass
from typing import Sequence

from provision.node.machine import Machine
from provision.node.resources.base import Drift, Resource
from provision.node.resources.text_file import diff
from provision.node.system import accounts, storage
from provision.shared import disk, edits, process
from provision.shared.errors import GpufabError

_BLOCK = "keys"
_RULES = {"password": "ALL", "nopasswd": "NOPASSWD: ALL"}


def _key_blobs(*lines: str) -> set[str]:
    """The base64 part of each public key, which identifies it whatever its options and comment are."""
    return set(re.findall(r"(?<!\S)AAAA[\w+/=]{40,}", "\n".join(lines)))


@dataclass(frozen=True)
class UserAccess(Resource):
    """An account's home, its `keys` in a block of authorized_keys, and `sudo`: "", "password" or "nopasswd".

    Other keys are kept, unless `only_keys` comments them out. A `withdrawn` account loses everything that gpufab gave
    it except its home. With `keeps_keys`, the home and its keys are not touched.
    """

    name: str
    keys: Sequence[str] = ()
    sudo: str = ""
    only_keys: bool = False
    withdrawn: bool = False
    keeps_keys: bool = False

    def label(self) -> str:
        return f"access of {self.name}"

    @property
    def _sudoers_path(self) -> str:
        # sudo skips a name with a dot. This one sorts before gpufab-train-users, whose rule must win.
        return f"/etc/sudoers.d/gpufab-site-{self.name.replace('.', '%')}"

    @property
    def _rule(self) -> str | None:
        user = (
            f'"{self.name}"' if self.name.isupper() else self.name
        )  # sudo reads an unquoted upper-case name as an alias
        return f"# Written by gpufab.\n{user} ALL=(ALL:ALL) {_RULES[self.sudo]}\n" if self.sudo else None

    def _with_keys(self, old: str) -> str:
        """Other lines with a listed key are commented out. Otherwise, dropping it from the list would not revoke it."""
        if self.withdrawn and not self.only_keys:
            listed = _key_blobs(*edits.block_lines(old, _BLOCK))  # a revoked key stays revoked
            return edits.uncomment(
                edits.with_block(old, _BLOCK, []), _BLOCK, lambda line: bool(_key_blobs(line) & listed)
            )
        text = edits.comment_out(
            old, _BLOCK, lambda line: self.only_keys or bool(_key_blobs(line) & _key_blobs(*self.keys))
        )
        return edits.with_block(text, _BLOCK, self.keys)

    def _key_texts(self, account: pwd.struct_passwd) -> tuple[str, str]:
        with accounts.acting_as(account):
            path = _keys_file(account)
            old = (disk.read(path) or "") if os.path.isfile(path) else ""
        return old, self._with_keys(old)

    def _needs_home(self, account: pwd.struct_passwd) -> bool:
        if self.withdrawn or account.pw_dir == "/nonexistent":
            return False
        with accounts.acting_as(account):
            return not os.path.lexists(account.pw_dir)

    def _world_writable(self, account: pwd.struct_passwd) -> list[str]:
        """The key file and its directory, if anyone may write to them. sshd ignores such keys."""
        with accounts.acting_as(account):
            paths = filter(os.path.exists, [os.path.dirname(_keys_file(account)), _keys_file(account)])
            return [path for path in paths if self.keys and os.stat(path).st_mode & stat.S_IWOTH]

    def read(self, machine: Machine) -> Drift | None:
        account = accounts.user(self.name) if self.withdrawn else accounts.required_user(self.name)
        steps = []
        key_diff = ""
        if disk.read(self._sudoers_path) != self._rule:
            steps.append("allow sudo" if self.sudo else "revoke sudo")
        if account and not self.keeps_keys:
            storage.resolve(account.pw_dir, machine.state)
            old, new = self._key_texts(account)
            if self._needs_home(account):
                steps.append("create its home")
            if new != old or self._world_writable(account):
                steps.append("update its keys")
            key_diff = diff(_keys_file(account), old, new)
        return Drift(", ".join(steps), key_diff) if steps else None

    def repair(self, machine: Machine) -> None:
        account = accounts.user(self.name)
        is_operator = self.name == accounts.operator()
        machine.state.put("access", self.name, machine.state.get("access", self.name) or [])
        if disk.read(self._sudoers_path) != self._rule:
            if is_operator:
                machine.guard.add_file(self._sudoers_path)
            if self._rule is None:
                disk.remove(self._sudoers_path)
            else:
                disk.write(self._sudoers_path, self._rule, 0o440)
        if account and not self.keeps_keys:
            if self._needs_home(account):
                _create_home(account)
            self._set_keys(machine, account, is_operator)

    def _set_keys(self, machine: Machine, account: pwd.struct_passwd, is_operator: bool) -> None:
        path = _keys_file(account)
        old, new = self._key_texts(account)
        if is_operator and not set(old.splitlines()) <= set(new.splitlines()):
            machine.guard.add_file(path)
        writable_paths = self._world_writable(account)
        with accounts.acting_as(account):
            for writable_path in writable_paths:
                os.chmod(writable_path, stat.S_IMODE(os.stat(writable_path).st_mode) & ~0o022)
            if new != old:
                os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
                disk.write(path, new, new_mode=0o600)

    @classmethod
    def undo_steps(cls, machine: Machine, name: str) -> list[Resource]:
        return [cls(name, withdrawn=True)]


@dataclass(frozen=True)
class UserGroups(Resource):
    """An account's supplementary groups. It leaves only those that gpufab added and that are no longer listed."""

    name: str
    groups: Sequence[str]

    def label(self) -> str:
        return f"groups of {self.name}"

    def _changes(self, machine: Machine) -> tuple[list[str], list[str]]:
        """The groups to join, and the groups to leave."""
        current_gids = os.getgrouplist(self.name, accounts.required_user(self.name).pw_gid) if self.groups else []
        to_join = [name for name in self.groups if accounts.required_group(name).gr_gid not in current_gids]
        added = filter(None, map(accounts.group, machine.state.get("access", self.name) or ()))
        return to_join, [
            group.gr_name for group in added if group.gr_name not in self.groups and self.name in group.gr_mem
        ]

    def read(self, machine: Machine) -> Drift | None:
        to_join, to_leave = self._changes(machine)
        steps = [f"join {name}" for name in to_join] + [f"leave {name}" for name in to_leave]
        return Drift(", ".join(steps)) if steps else None

    def repair(self, machine: Machine) -> None:
        to_join, to_leave = self._changes(machine)
        is_operator = self.name == accounts.operator()
        added = sorted({*(machine.state.get("access", self.name) or ()), *to_join})
        machine.state.put("access", self.name, added)
        if is_operator:
            for path in filter(os.path.exists, ("/etc/group", "/etc/gshadow")):
                machine.guard.add_file(path)
        for flag, names in (("--add", to_join), ("--delete", to_leave)):
            for name in names:
                process.run(["gpasswd", flag, self.name, name]).check("gpasswd", "The group must be in /etc/group.")
        if not is_operator:  # the guard may still roll back a change to the operator's groups
            machine.state.put("access", self.name, [name for name in added if name not in to_leave])

    @classmethod
    def undo_steps(cls, machine: Machine, name: str) -> list[Resource]:
        return [cls(name, [])]


def _keys_file(account: pwd.struct_passwd) -> str:
    return os.path.join(account.pw_dir, ".ssh/authorized_keys")


def _create_home(account: pwd.struct_passwd) -> None:
    """Create a home atomically: the run may be interrupted, and on shared storage other nodes create it too."""
    home = account.pw_dir.rstrip("/")
    temporary = disk.temporary_path(home)
    shutil.rmtree(temporary, ignore_errors=True)
    try:
        os.makedirs(os.path.dirname(home), exist_ok=True)
        os.mkdir(temporary, 0o700)
    except PermissionError:
        raise GpufabError(
            f"root may not create {home}", "If its server squashes root, create the directory there."
        ) from None
    try:
        if os.path.isdir("/etc/skel"):
            process.run(["cp", "-RT", "/etc/skel", temporary]).check("copying /etc/skel")
        process.run(["chown", "-hR", f"{account.pw_uid}:{account.pw_gid}", temporary]).check("chown")
        if process.run(["mv", "-T", temporary, home]).code and not os.path.isdir(home):
            raise GpufabError(f"{home} cannot be created", "Create it by hand, and run again.")
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
    process.run(["restorecon", "-R", home])  # this command exists only with SELinux
