"""The lock that allows one run per node. The kernel releases it when the agent exits, so it cannot go stale."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from typing import IO, Any, Iterator

from provision.node.link import Link
from provision.shared import paths, wire
from provision.shared.errors import Deferred

_PATH = f"{paths.RUNTIME}/lock"
_ORPHAN_TIMEOUT_SECONDS = 1800


def take(link: Link, operator: str, timeout: float) -> IO[str]:
    """Acquire the lock, which is held until the returned file is closed.

    The holder touches the file whenever its controller sends something. So if the other run is alive, this one is
    refused within seconds, and if it was interrupted, this one waits for its agent to exit.
    """
    os.makedirs(paths.RUNTIME, 0o700, exist_ok=True)  # whoever can open a lock file can hold it
    file = open(_PATH, "a+", encoding="utf-8")  # noqa: SIM115
    started = time.monotonic()
    touch_times = [os.path.getmtime(_PATH)]
    has_notified = False
    while not try_lock(file):
        modified_at = os.path.getmtime(_PATH)
        if modified_at not in touch_times:
            touch_times.append(modified_at)
        waited = time.monotonic() - started
        file.seek(0)
        # One touch proves nothing: a connection that recovers delivers the queued heartbeats of a dead controller.
        is_live = len(touch_times) > 2 and touch_times[-1] - touch_times[1] > wire.HEARTBEAT_SECONDS / 2
        if is_live or waited > _ORPHAN_TIMEOUT_SECONDS or link.disconnected.is_set():
            with file:
                raise Deferred(file.read())
        if waited > 3 * wire.HEARTBEAT_SECONDS and not has_notified:
            has_notified = True
            link.send({"type": "notice", "text": f"waiting for a run that may have been interrupted: {file.read()}"})
        time.sleep(0.1)
    file.truncate(0)
    file.write(f"{operator}, since {time.strftime('%Y-%m-%d %H:%M:%S %Z')} (pid {os.getpid()} on the node)")
    file.flush()
    link.expect_heartbeats(timeout, lambda: os.utime(_PATH))
    return file


@contextlib.contextmanager
def unless_held() -> Iterator[bool]:
    """Hold the lock for a moment's work, and yield whether it was free. A run that starts meanwhile waits."""
    os.makedirs(paths.RUNTIME, 0o700, exist_ok=True)
    with open(_PATH, "a", encoding="utf-8") as file:
        yield try_lock(file)


def try_lock(file: IO[Any], shared: bool = False) -> bool:
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
