"""Mounts, now and in /etc/fstab."""

from __future__ import annotations

import contextlib
import os
import re
import socket
from dataclasses import dataclass
from typing import Any, Mapping, Sequence

from provision.node.machine import Machine
from provision.node.resources.base import Drift, Resource
from provision.node.resources.text_file import diff
from provision.node.system import storage
from provision.shared import disk, edits, process
from provision.shared.errors import Deferred, GpufabError
from provision.shared.text import list_some

FSTAB = "/etc/fstab"
_MOUNT_TIMEOUT_SECONDS = 60
_IN_MEMORY = ("tmpfs", "ramfs")
_TAGGED = re.compile(r"(PART)?(UUID|LABEL)=")


def _canonical_source(source: str) -> str:
    """The canonical name of a disk, or of a directory on a server."""
    if _TAGGED.match(source):
        source = process.run(["findfs", source.replace('"', "")]).out.strip() or source
    return os.path.realpath(source) if source.startswith("/dev/") else source.rstrip("/")


def _is_same_source(first: str, second: str) -> bool:
    return _canonical_source(first) == _canonical_source(second)


@dataclass(frozen=True)
class Mount(Resource):
    """`source` mounted at `path`, with a line in fstab that cannot stop a boot. None removes gpufab's mount.

    A mount point that is not empty is refused, unless the mount `hides` its content on purpose.
    """

    path: str
    source: str | None
    type: str = "auto"
    options: Sequence[str] = ()
    hides: bool = False

    def label(self) -> str:
        return f"mount {self.path}"

    def claims(self) -> list[tuple[str, ...]]:
        return [(FSTAB, f"block {self.label()}")]

    @property
    def _is_nfs(self) -> bool:
        return self.type in ("nfs", "nfs4")

    @property
    def _is_bind(self) -> bool:
        return bool({"bind", "rbind"}.intersection(self.options))

    def _fstab_line(self, source: str) -> str:
        # NFS keeps trying in the background, as its server may boot later. Docker waits for the rest, for a while.
        options = [*self.options, "nofail"]
        if storage.is_remote(self.type):
            options.append("_netdev")
        options.append("bg" if self._is_nfs else "x-systemd.before=docker.service")
        is_disk = not self._is_bind and (_TAGGED.match(source) or source.startswith("/dev/"))
        fields = [source, self.path, self.type, ",".join(dict.fromkeys(options)), "0", "2" if is_disk else "0"]
        return " ".join(map(storage.escaped, fields))

    def _is_for_this_path(self, line: str) -> bool:
        fields = line.split()
        return len(fields) > 1 and storage.unescaped(fields[1]).rstrip("/") == self.path

    def _edit_fstab(self, old: str) -> str:
        """The new text of fstab. An existing line for this path is commented out until gpufab's line is removed."""
        if self.source is None:
            return edits.uncomment(edits.with_block(old, self.label(), []), self.label())
        for line in filter(self._is_for_this_path, edits.foreign_lines(old)):
            other = line.split()[0]
            if self.type not in _IN_MEMORY and not _is_same_source(storage.unescaped(other), self.source):
                raise GpufabError(f"{FSTAB} has another source for this path: {other}", "Delete one of the two.")
        text = edits.comment_out(old, self.label(), self._is_for_this_path)
        return edits.with_block(text, self.label(), [self._fstab_line(self.source)])

    def _entry(self, machine: Machine) -> dict[str, Any]:
        """The mount's entry in the state file.

        `place` is the mount point with symlinks resolved. Once it is mounted, `asked` has the requested source, type
        and options, and `shown` has what the kernel reported for them.
        """
        parent, name = os.path.split(self.path)
        recorded = machine.state.get("mounts", self.path)
        if recorded and self.source is None:
            return dict(recorded)
        return {
            **(recorded or {}),
            "place": os.path.join(storage.resolve(parent, machine.state, strict=True).path, name),
        }

    def _has_source(self, mounted: storage.Mounted, entry: Mapping[str, Any], source: str) -> bool:
        if entry.get("asked", [])[:2] == [source, self.type] and entry["shown"][:3] == list(mounted[:3]):
            return True
        if self._is_bind:
            return (
                not storage.is_remote(mounted.type) and os.path.exists(source) and os.path.samefile(source, self.path)
            )
        if self.type in _IN_MEMORY:
            return mounted.type == self.type
        return _is_same_source(mounted.source, source)

    def _next_step(self, machine: Machine, entry: Mapping[str, Any]) -> str:
        """The change that the running system needs, or an empty string."""
        mount_point = entry["place"]
        mounted = storage.table().get(mount_point)
        previous = Mount(self.path, *entry["asked"]) if "asked" in entry else None
        is_managed = bool(mounted and previous and previous._has_source(mounted, entry, str(previous.source)))
        holds_data = is_managed and entry["asked"][1] in _IN_MEMORY and bool(os.listdir(mount_point))
        if self.source is None:
            step = "unmount" if is_managed and not entry.get("adopted") and not holds_data else ""
        elif mounted is None:
            self._check_mount_point(mount_point)
            return "mount"
        elif not self._has_source(mounted, entry, self.source):
            if not is_managed or holds_data:
                raise GpufabError(
                    f"{mounted.source} ({mounted.type}) is mounted there", "Unmount that, or choose another path."
                )
            step = "mount again"
        elif storage.is_remote(mounted.type) and storage.is_stale(mount_point, mounted):
            step = "mount again"
        elif self._has_options(mounted, entry):
            step = ""
        else:  # a network filesystem takes few of its options in a remount
            step = "mount again" if storage.is_remote(mounted.type) and not self._is_bind else "remount"
        if step:
            machine.defer_if_busy(f"the filesystem must {step}")
        return step

    def _has_options(self, mounted: storage.Mounted, entry: Mapping[str, Any]) -> bool:
        if "asked" not in entry:  # someone else mounted it
            return ("ro" in self.options) == mounted.flags.startswith("ro")
        return bool(entry["asked"][2] == list(self.options) and entry["shown"][3] == mounted.flags)

    def _check_mount_point(self, mount_point: str) -> None:
        if os.path.islink(mount_point) or os.path.isfile(mount_point):
            raise GpufabError(
                "the mount point is a file or a symlink, not a directory", "Move it away, or choose another path."
            )
        names = sorted(os.listdir(mount_point)) if os.path.isdir(mount_point) and not self.hides else []
        if names:
            raise GpufabError(
                f"the mount would hide existing files: {list_some(names, 3)}", "Move them away, or choose another path."
            )

    def read(self, machine: Machine) -> Drift | None:
        if self.source is None and not machine.state.get("mounts", self.path):
            return None
        entry = self._entry(machine)
        if not machine.run_options.check and entry["place"] not in storage.table():
            machine.state.put("mounts", self.path, entry)  # from now on, jobs know that it is missing
        old = disk.read(FSTAB) or ""
        new = self._edit_fstab(old)
        step = self._next_step(machine, entry)
        steps = [step] if step else []
        if self.source is None:
            steps.append("remove it from fstab" if new != old else "forget it")
        elif new != old or not (step or "asked" in entry):
            steps.append("add it to fstab")
        # The diff shows only gpufab's block, because other lines may hold passwords.
        blocks = ("".join(edits.block_lines(text, self.label())) for text in (old, new))
        return Drift(" and ".join(steps), diff(FSTAB, *blocks)) if steps else None

    def repair(self, machine: Machine) -> None:
        entry = self._entry(machine)
        mount_point = entry["place"]
        step = self._next_step(machine, entry)
        if self.source is None:
            self._write_fstab(machine)
            self._remove(entry, step)
            machine.state.put("mounts", self.path, None)
            return
        if step == "remount":
            self._run_mount(mount_point, ["remount"] if "ro" in self.options else ["remount", "rw"])
        elif step:
            self._mount(machine, entry, self.source, unmount_first=step != "mount")
        elif "asked" not in entry and "made" not in entry:
            entry["adopted"] = True
        entry.update(asked=[self.source, self.type, list(self.options)], shown=list(storage.table()[mount_point]))
        machine.state.put("mounts", self.path, entry)
        self._write_fstab(machine)  # last, so that only what has mounted is tried at boot

    def _write_fstab(self, machine: Machine) -> None:
        old = disk.read(FSTAB) or ""
        if self._edit_fstab(old) != old:
            machine.write(FSTAB, self._edit_fstab(old), blocks=[self.label()])

    def _remove(self, entry: Mapping[str, Any], step: str) -> None:
        if step:
            _unmount(entry["place"])
        if "made" not in entry:  # gpufab has never touched the directory
            return
        if entry["place"] in storage.table():
            storage.unseal_beneath(entry["place"])
            return
        storage.seal(entry["place"], False)
        if entry["made"]:
            with contextlib.suppress(OSError):
                os.rmdir(entry["place"])

    def _mount(self, machine: Machine, entry: dict[str, Any], source: str, unmount_first: bool) -> None:
        mount_point = entry["place"]
        if unmount_first:
            self._check_source(machine, source)
            _unmount(mount_point)
        entry.setdefault("made", not os.path.isdir(mount_point))
        machine.state.put("mounts", self.path, entry)
        os.makedirs(mount_point, exist_ok=True)
        storage.seal(mount_point, True)
        try:
            self._check_source(machine, source)
            self._run_mount(mount_point)
        except GpufabError:
            if unmount_first and "asked" in entry:
                with contextlib.suppress(GpufabError):
                    Mount(self.path, *entry["asked"])._run_mount(mount_point)
            raise

    def _check_source(self, machine: Machine, source: str) -> None:
        """Fail early with a clear error in cases where mount would hang or bind the wrong directory."""
        if self._is_bind:
            storage.resolve(source, machine.state, strict=True)
        if self._is_nfs and not any(re.match("port=|(proto=)?(rdma|udp)", option) for option in self.options):
            server = source.partition(":/")[0].strip("[]")
            try:
                socket.create_connection((server, 2049), 5).close()
            except OSError as error:
                raise GpufabError(
                    f"no NFS server answers at {server}: {error.strerror or error}",
                    "Bring the server up, allow this node through its firewall, and run again.",
                ) from None

    def _run_mount(self, mount_point: str, extra_options: Sequence[str] = ()) -> None:
        """Run mount directly, since systemd would need a reload to learn of the line in fstab."""
        options = [*extra_options, *self.options]
        if self._is_nfs:
            options += ["fg", "retry=0"]
        argv = ["mount", "-t", self.type, "-o", ",".join(options) or "defaults", "--", str(self.source), mount_point]
        result = process.run(
            ["timeout", "-k", "2", str(_MOUNT_TIMEOUT_SECONDS), *argv]
        )  # `timeout` also kills mount's helper
        if result.code or mount_point not in storage.table():
            reason = f"no answer in {_MOUNT_TIMEOUT_SECONDS} s" if result.code == process.TIMED_OUT else result.tail(4)
            fix = "Check the source, type and options."
            if self._is_nfs:
                fix += " The server must export it to this node."
            raise GpufabError(f"{self.source} failed to mount: {reason}", fix)

    @classmethod
    def undo_steps(cls, machine: Machine, name: str) -> list[Resource]:
        return [cls(name, None)]


def _unmount(mount_point: str) -> None:
    mounted = storage.table()[mount_point]
    lazy_flags = []
    if storage.is_remote(mounted.type):
        try:
            storage.is_stale(mount_point, mounted)
        except GpufabError:
            lazy_flags = ["--lazy", "--internal-only"]  # anything else would wait for the dead server
    result = process.run(["umount", "--no-canonicalize", *lazy_flags, "--", mount_point], _MOUNT_TIMEOUT_SECONDS)
    if result.code and "busy" in result.err:
        raise Deferred(
            "the filesystem must be unmounted, but is in use", f"See `fuser -vm {mount_point}`, and run again later."
        )
    result.check("umount")
