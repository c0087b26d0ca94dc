"""A pod's working directory on the job's output volume, where it outlasts the pod.

The pod makes it under its own uid. A subPath mount would be made by the kubelet, as root, which fails where root is
squashed and locks out other users. So /workspace stays the pod's own, and holds links to what is in the directory.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import shutil
import sys
import threading
import time
import uuid
from pathlib import Path
from typing import Callable

import workdir
from job_files import ROOT, RUN

CODE = Path("/gpufab/code")
_ABANDONED_SECONDS = 60
_POLL_SECONDS = 0.25
_DONE = b"done"


def kept_directory() -> Path | None:
    """None if the working directory is not gpufab's to keep."""
    return Path(os.environ["GPUFAB_WORKDIR"]) if os.environ.get("GPUFAB_KEEPS_WORKDIR") else None


def run_once(locks: Path, name: str, work: Callable[[], None], timeout: float = _ABANDONED_SECONDS) -> None:
    """The first pod does the work while the others wait. If its lock file stops growing, the next takes over.

    flock does not work across nodes on every shared filesystem, but exclusive creation does.
    """
    for number in itertools.count():
        lock = locks / f"{name}.{number}"
        try:
            lock.touch(exist_ok=False)
        except FileExistsError:
            if _await_done(lock, timeout):
                return
        else:
            _work_holding(lock, work)
            return


def _append(lock: Path, text: bytes) -> None:
    with lock.open("ab") as file:  # NFS shows a write to other nodes once the file is closed
        file.write(text)


def _work_holding(lock: Path, work: Callable[[], None]) -> None:
    finished = threading.Event()

    def beat() -> None:
        while not finished.wait(1):
            _append(lock, b".")

    heartbeat = threading.Thread(target=beat)
    heartbeat.start()
    try:
        work()
    finally:
        finished.set()
        heartbeat.join()
    _append(lock, _DONE)


def _await_done(lock: Path, timeout: float) -> bool:
    """False if the lock's holder has died."""
    seen, changed_at = b"", time.monotonic()
    while not (content := lock.read_bytes()).endswith(_DONE):
        if content != seen:
            seen, changed_at = content, time.monotonic()
        if time.monotonic() - changed_at > timeout:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _make_parent(directory: Path) -> None:
    """outputs/ gets the volume's own mode, or the first user's would lock out the others."""
    if not directory.is_dir():
        _make_parent(directory.parent)
        with contextlib.suppress(FileExistsError):
            directory.mkdir()
            shutil.copymode(directory.parent, directory)


def unpack(directory: Path, job: str) -> None:
    beside = directory.parent
    _make_parent(beside.parent)
    mode = 0o750 if os.getuid() else 0o755  # the user could not read what belongs to root
    for path in (beside, directory, beside / "locks"):
        path.mkdir(mode, exist_ok=True)
    archive = io.BytesIO(b"".join(piece.read_bytes() for piece in sorted(CODE.glob("[!.]*"))))
    run_once(beside / "locks", job, lambda: workdir.unpack(archive, directory, job))


def link(directory: Path) -> None:
    """Replace the copy of the code in ROOT, which only the installer needed, with links."""
    is_cleared = RUN / "workspace-cleared"
    if not is_cleared.exists():
        for path in Path(ROOT).iterdir():
            if workdir.is_directory(path):
                shutil.rmtree(path)
            else:
                path.unlink()
        is_cleared.touch()
    for path in directory.iterdir():
        with contextlib.suppress(FileExistsError):
            Path(ROOT, path.name).symlink_to(path)


def _copy_new_files(source: Path, target: Path) -> None:
    for path in source.iterdir():
        copy = target / path.name
        if path.name == "__pycache__" or (path.is_symlink() and os.readlink(path) == str(copy)):
            continue
        if workdir.is_directory(path):
            copy.mkdir(exist_ok=True)
            _copy_new_files(path, copy)
        elif path.is_file() or path.is_symlink():
            temporary = target / f".gpufab-{uuid.uuid4().hex}"  # other pods may copy a file of the same name
            shutil.copy2(path, temporary, follow_symlinks=False)
            temporary.replace(copy)


def keep_new_files(directory: Path) -> bool:
    """Copy what the job has created in ROOT itself, beside the links. False if that fails."""
    try:
        _copy_new_files(Path(ROOT), directory)
    except OSError as error:
        print(f"gpufab: what the job wrote in {ROOT} could not be copied to {directory}: {error}")
        return False
    return True


def main() -> None:
    directory = kept_directory()
    assert directory
    try:
        unpack(directory, os.environ["GPUFAB_JOB"])
        link(directory)
    except OSError as error:
        print(f"gpufab: the code could not be unpacked into the job's working directory {directory}: {error}")
        fix = f"Let uid {os.getuid()} write there, or change `run_as` or `volumes`."
        sys.exit(f"{fix} With --set workdir={ROOT}, the job works in a directory that is deleted with its pod.")


if __name__ == "__main__":
    main()
