"""Reading and atomically writing files. Text keeps every byte, whatever its encoding."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import stat
import zlib
from typing import Any, Mapping

from provision.shared.errors import GpufabError

FORMAT = 1


def read(path: str) -> str | None:
    try:
        with open(path, encoding="utf-8", errors="surrogateescape", newline="") as file:
            return file.read()
    except (FileNotFoundError, NotADirectoryError):
        return None


def temporary_path(path: str) -> str:
    """The temporary name under which `path` is written. The next write reuses a leftover.

    apt, cron and run-parts ignore a name that ends in a tilde. The name differs by node, since several nodes may
    write one file on shared storage.
    """
    directory, name = os.path.split(path)
    return os.path.join(directory, f".{name}.{zlib.crc32(os.fsencode(os.uname().nodename)):x}.gpufab~")


def write(path: str, text: str, mode: int | None = None, new_mode: int = 0o644, create_directory: bool = True) -> None:
    """Replace the file, through any symlink. It keeps its owner, labels and (unless given) its mode."""
    path = os.path.realpath(path)
    if create_directory:
        os.makedirs(os.path.dirname(path), exist_ok=True)
    old = os.stat(path) if os.path.exists(path) else None
    if mode is None:
        mode = stat.S_IMODE(old.st_mode) if old else new_mode
    data = text.encode("utf-8", "surrogateescape")
    temporary = temporary_path(path)
    try:
        remove(temporary)
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
            file.flush()
            if old:
                _copy_owner(old, file.fileno())
                _copy_labels(path, temporary)
            os.fchmod(file.fileno(), mode)
            os.fsync(file.fileno())
        _move(temporary, path, data)
    finally:
        remove(temporary)


def write_volatile(path: str, text: str, uid: int, gid: int) -> None:
    """Write a user's private file without waiting for the disk. It is for files that nothing reads after a reboot."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    remove(path)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(text.encode("utf-8", "surrogateescape"))
        os.fchown(file.fileno(), uid, gid)


def set_owner(path: str, uid: int, gid: int, mode: int | None = None) -> None:
    """`path` must be resolved: a symlink that has been swapped in since is refused. -1 leaves an id unchanged."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        if os.readlink(f"/proc/self/fd/{descriptor}") != path:
            raise GpufabError(f"{path} was moved while gpufab worked on it", "Run again.")
        mode = stat.S_IMODE(os.fstat(descriptor).st_mode) if mode is None else mode
        os.fchown(descriptor, uid, gid)
        os.fchmod(descriptor, mode)  # chown clears the setuid bit
    finally:
        os.close(descriptor)


def _copy_owner(old: os.stat_result, descriptor: int) -> None:
    try:
        os.fchown(descriptor, old.st_uid, old.st_gid)
    except PermissionError:
        if os.geteuid() == 0:  # someone writing in their own home may keep the file for themselves
            raise


def _copy_labels(source: str, target: str) -> None:
    with contextlib.suppress(OSError):  # not every filesystem has extended attributes
        for label in os.listxattr(source):
            os.setxattr(target, label, os.getxattr(source, label))


def _move(temporary: str, path: str, data: bytes) -> None:
    try:
        os.replace(temporary, path)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        with open(path, "r+b") as file:  # a bind mount, as /etc/hosts can be, cannot be renamed over
            file.write(data)
            file.truncate()
    sync_parent_directory(path)


def sync_parent_directory(path: str) -> None:
    """Flush the directory that contains `path`, so that the entry survives a power cut."""
    directory = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def parse_record(text: str, path: str, newest: int = FORMAT) -> dict[str, Any]:
    """One of gpufab's own JSON files, all of which carry a format number."""
    try:
        record: dict[str, Any] = json.loads(text)
        newer = record["format"] > newest
    except (ValueError, KeyError, TypeError):
        raise GpufabError(f"{path} is damaged", "Move it aside and run bootstrap again.") from None
    if newer:
        raise GpufabError(f"{path} was written by a newer gpufab", "Upgrade gpufab on this machine.")
    return record


def record_text(record: Mapping[str, Any], format_number: int = FORMAT) -> str:
    return json.dumps({**record, "format": format_number}, indent=2, sort_keys=True) + "\n"


def read_record(path: str, newest: int = FORMAT) -> dict[str, Any]:
    text = read(path)
    return {} if text is None else parse_record(text, path, newest)


def write_record(path: str, record: Mapping[str, Any], mode: int | None = None, create_directory: bool = True) -> None:
    write(path, record_text(record), mode, create_directory=create_directory)


def install_boot_unit(unit: str, link: str, text: str) -> None:
    if read(unit) != text:
        write(unit, text)
    if not os.path.islink(link):
        os.symlink(unit, link)  # by hand, since `systemctl enable` would reload systemd
        sync_parent_directory(link)
