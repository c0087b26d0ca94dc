"""Unpacking the code of a Slurm job or a pod into its working directory, which may hold the files of an earlier job."""

from __future__ import annotations

import hashlib
import os
import tarfile
from pathlib import Path
from typing import IO, Any

import slurm_files

MANIFEST = "snapshot.json"  # beside the working directory: each shipped file's digest, size and mtime


def _stamp(path: Path) -> list[int]:
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]


def _content(archive: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    file = archive.extractfile(member) if member.isfile() or member.islnk() else None
    return file.read() if file else os.fsencode(member.linkname)


def is_directory(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _set_aside(workdir: Path, job: str, name: Path) -> None:
    target = workdir.with_name("set-aside") / job / name
    target.parent.mkdir(parents=True, exist_ok=True)
    while os.path.lexists(target):  # an unpacking that was cut short has put the job's own file there
        target = target.with_name(f"{target.name}~")
    (workdir / name).rename(target)
    print(f"gpufab: the snapshot has a new {name}, so the earlier job's was moved to {target}")


def _make_directory(workdir: Path, job: str, name: Path) -> None:
    """Nothing is written through a link that a job has made."""
    for part in (*list(reversed(name.parents))[1:], name):
        if not is_directory(workdir / part):
            if os.path.lexists(workdir / part):
                _set_aside(workdir, job, part)
            (workdir / part).mkdir()


def _remove_unchanged(workdir: Path, shipped: dict[str, Any]) -> None:
    for name, (_, *stamp) in shipped.items():
        path = workdir / name
        if os.path.lexists(path) and _stamp(path) == stamp:
            path.unlink()


def unpack(code: IO[bytes], workdir: Path, job: str) -> None:
    """A file that a job has written stays, unless the user has since edited the file of that name."""
    earlier = slurm_files.read(workdir.with_name(MANIFEST))
    if earlier.get("job") == job:
        return
    before, shipped = earlier.get("files", {}), {}
    _remove_unchanged(workdir, before)
    with tarfile.open(fileobj=code) as archive:
        for member in archive:
            name, path = Path(member.name), workdir / member.name
            _make_directory(workdir, job, name if member.isdir() else name.parent)
            if member.isdir():
                continue
            content = _content(archive, member)
            digest = hashlib.sha256(content).hexdigest()
            if os.path.lexists(path):
                if before.get(member.name, [""])[0] == digest:
                    shipped[member.name] = before[member.name]
                    continue
                _set_aside(workdir, job, name)
            if member.issym():
                path.symlink_to(member.linkname)
            else:
                path.write_bytes(content)
                path.chmod(member.mode)
                os.utime(path, (member.mtime, member.mtime))
            shipped[member.name] = [digest, *_stamp(path)]
    slurm_files.write(workdir.with_name(MANIFEST), {"job": job, "files": shipped})
