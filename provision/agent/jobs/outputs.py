"""A job's output and checkpoint folders. They are handled as its user, since NFS may squash root."""

from __future__ import annotations

import contextlib
import os
import stat
import time
from typing import Iterator

from .. import disk
from ..errors import Failure
from .users import acting_as, required_account

_CHUNK = 256 * 1024


def make(path: str, user: str) -> None:
    """Where the user may not make the folder, root makes it for them."""
    with contextlib.suppress(PermissionError), acting_as(user):
        os.makedirs(path, exist_ok=True)
    with acting_as(user):
        exists = os.path.isdir(path)
    if not exists:
        with contextlib.suppress(PermissionError, FileExistsError):
            ids = required_account(user)
            os.makedirs(path)
            os.chown(path, ids["uid"], ids["gid"])
    # On shared storage, another node may have made it this instant, and be about to hand it over.
    deadline = time.monotonic() + 2
    while time.monotonic() < deadline:
        with acting_as(user):
            if os.access(path, os.W_OK, effective_ids=True):
                return
        time.sleep(0.1)
    raise Failure(f"{user} may not write to {path}", "Give the job another --output, or change that folder's owner.")


def mark(path: str, user: str, present: bool) -> None:
    if present:
        make(os.path.dirname(path), user)
    with acting_as(user):
        if present:
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o644))
        else:
            disk.remove(path)


def discard(folder: str, user: str) -> None:
    """A folder that holds only a mark."""
    with contextlib.suppress(OSError), acting_as(user):
        disk.remove(f"{folder}/mark")
    with contextlib.suppress(OSError):
        os.rmdir(folder)
    with contextlib.suppress(OSError), acting_as(user):
        os.rmdir(folder)


def sees(path: str, user: str) -> bool:
    with acting_as(user):
        for folder in (os.path.dirname(os.path.dirname(path)), os.path.dirname(path)):
            with contextlib.suppress(OSError):
                os.close(os.open(folder, os.O_RDONLY))  # NFS then forgets what it has cached of the folder
        return os.path.exists(path)


def listing(root: str, user: str) -> dict[str, list[int]]:
    """Path -> size and time, of the plain files below `root`."""

    def unless_gone(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise error

    files = {}
    with acting_as(user):
        for folder, _, names in os.walk(root, onerror=unless_gone):
            for path in (os.path.join(folder, name) for name in names):
                with contextlib.suppress(FileNotFoundError):
                    found = os.lstat(path)
                    if stat.S_ISREG(found.st_mode):
                        files[os.path.relpath(path, root)] = [found.st_size, found.st_mtime_ns]
    return files


def content(path: str, user: str) -> Iterator[bytes]:
    with acting_as(user):
        file = open(path, "rb")  # noqa: SIM115
    with file:
        yield from iter(lambda: file.read(_CHUNK), b"")
