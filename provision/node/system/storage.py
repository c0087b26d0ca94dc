"""Reading mounts, and resolving a path without hanging on a dead server or writing beneath a missing mount."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import re
import struct
from typing import Iterable, Mapping, NamedTuple

from provision.node.state import State
from provision.shared import disk, process
from provision.shared.errors import GpufabError, Unknown

TIMEOUT_SECONDS = 10
_REMOTE = re.compile(r"nfs4?|cifs|smb3|ceph|lustre|beegfs|gpfs|glusterfs|wekafs|9p|virtiofs|fuse(\..*)?")
_IMMUTABLE = 0x10
_MAX_SYMLINKS = 40


class Mounted(NamedTuple):
    source: str
    root: str  # the directory of the source that shows here
    type: str
    flags: str


class ResolvedPath(NamedTuple):
    path: str  # without symlinks
    is_remote: bool


def is_remote(kind: str) -> bool:
    return bool(_REMOTE.fullmatch(kind))


def unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)


def escaped(field: str) -> str:
    return re.sub(r"[ \t\n\\]", lambda match: f"\\{ord(match[0]):03o}", field)


def table() -> Mapping[str, Mounted]:
    """The topmost mount at each mount point. This reads only /proc, so it cannot hang."""
    return _parse_table(disk.read("/proc/self/mountinfo") or "")


@functools.lru_cache(maxsize=1)  # every file of a run needs it, and a node with many containers has a long one
def _parse_table(text: str) -> Mapping[str, Mounted]:
    mounts = {}
    for line in text.split("\n")[:-1]:
        head, _, tail = line.partition(" - ")
        _, _, _, root, mount_point, flags, *_ = head.split(" ")
        kind, source, *_ = tail.split(" ")
        mounts[unescaped(mount_point)] = Mounted(unescaped(source), unescaped(root), kind, flags)
    return mounts


def is_stale(mount_point: str, mount: Mounted) -> bool:
    """Whether the mount is stale. Raises if its server does not answer. A child process asks, since that can hang."""
    result = process.run(["stat", "--file-system", "--", mount_point], TIMEOUT_SECONDS)
    if result.code == process.TIMED_OUT:
        raise GpufabError(
            f"{mount_point} is mounted from {mount.source}, which gave no answer in {TIMEOUT_SECONDS} s",
            "Bring that server back, and run again.",
        )
    return bool(re.search("Stale file handle|not connected", result.err))


def resolve(path: str, state: State, strict: bool = False) -> ResolvedPath:
    """Resolve `path` step by step. Raises if a mount on the way does not answer, or a managed mount is missing.

    With `strict`, only root's symlinks are followed, since another user's could lead root to any file.
    """
    mounts = table()
    expected = {state.get("mounts", name)["place"] for name in state.keys("mounts")}
    current = "/"
    remaining = path.split("/")
    symlinks_followed = 0
    remote: list[str] = []
    while remaining:
        parent = current
        current = os.path.normpath(os.path.join(parent, remaining.pop(0)))
        mount = mounts.get(current)
        if mount and is_remote(mount.type) and current not in ("/", *remote):
            remote.append(current)
            if is_stale(current, mount):
                raise Unknown(
                    f"the mount at {current} is stale", "Run `gpufab bootstrap` (admins only), or remount it."
                )
        elif not mount and current in expected:
            raise Unknown(
                f"{current} is not mounted",
                "Run `gpufab bootstrap` (admins only), which mounts it or says why it cannot.",
            )
        elif not mount and os.path.islink(current) and symlinks_followed < _MAX_SYMLINKS:
            if strict and os.lstat(current).st_uid != 0:
                raise GpufabError(
                    f"{current} is a symlink that root does not own", "Use the path of its target instead."
                )
            target = os.readlink(current)
            current = "/" if target.startswith("/") else parent
            remaining = [*target.split("/"), *remaining]
            symlinks_followed += 1
    return ResolvedPath(current, any(f"{current}/".startswith(f"{mount_point}/") for mount_point in remote))


def not_local(paths: Iterable[str], state: State) -> list[str]:
    """Those of `paths` that are on network storage, or cannot be reached."""
    remote = tuple(
        f"{mount_point}/" for mount_point, mount in table().items() if mount_point != "/" and is_remote(mount.type)
    )

    def is_local(path: str) -> bool:
        try:
            return not f"{path}/".startswith(remote) and not resolve(path, state).is_remote
        except GpufabError:
            return False

    return [path for path in paths if not is_local(path)]


def seal(directory: str, sealed: bool) -> None:
    """Make a bare mount point immutable, so that not even root writes there while the mount is missing."""
    get_flags, set_flags = 0x80086601, 0x40086602  # FS_IOC_GETFLAGS and FS_IOC_SETFLAGS
    if os.uname().machine.startswith("ppc"):  # PowerPC encodes an ioctl's direction differently
        get_flags, set_flags = 0x40086601, 0x80086602
    with contextlib.suppress(OSError):  # not every filesystem has the flag
        descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            flags = struct.unpack_from("i", fcntl.ioctl(descriptor, get_flags, bytes(8)))[0]
            flags = flags | _IMMUTABLE if sealed else flags & ~_IMMUTABLE
            fcntl.ioctl(descriptor, set_flags, struct.pack("ii", flags, 0))
        finally:
            os.close(descriptor)


def unseal_beneath(mount_point: str) -> None:
    """Unseal a mount point that stays mounted. A non-recursive bind of its parent shows the directory beneath."""
    import tempfile

    bind_mount = tempfile.mkdtemp(dir="/run")
    if process.run(["mount", "--bind", "--make-private", "--", os.path.dirname(mount_point), bind_mount]).code == 0:
        seal(os.path.join(bind_mount, os.path.basename(mount_point)), sealed=False)
        process.run(["umount", "--", bind_mount]).check("umount")
    os.rmdir(bind_mount)
