"""The installer's entry point.

On a node, it starts as root with the request on stdin, and restarts as the job's user, under the job's Python.
In a pod it already runs that way, and its argument is a file with the request.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import sys
import threading
from pathlib import Path
from typing import Any, Mapping

from . import EXPLAINED, InstallError, credentials

_HOME = "/tmp/gpufab-home"
_ORDER = "GPUFAB_INSTALL"
_POD_INDEX = "A pod has only its image's package index, or the one in --env PIP_INDEX_URL."
_POD_SECRETS = Path("/gpufab/secrets")
_READY = "ready"  # in a pod's environment


def become_user(message: Mapping[str, Any]) -> None:
    user, ids = message["user"], message["account"]
    with open("/etc/passwd", "a", encoding="utf-8") as file:  # git and getpass need the entry
        file.write(f"\n{user}:*:{ids['uid']}:{ids['gid']}::{_HOME}:/bin/sh\n")
    os.setgroups(ids["groups"])
    os.setgid(ids["gid"])
    os.setuid(ids["uid"])
    os.makedirs(_HOME, exist_ok=True)
    os.environ.update({"HOME": _HOME, "USER": user, "LOGNAME": user, **message["env"]})
    os.environ[_ORDER] = json.dumps(message["order"])
    python = shutil.which("python") or shutil.which("python3")
    if not python:
        raise InstallError("the job's PATH has no Python", "Put its directory in --env PATH, or leave that out.")
    os.execv(python, [python, "-u", os.path.dirname(os.path.dirname(__file__))])


def end_with_input() -> None:
    """The agent holds the other end of stdin, so a job that is stopped or lost leaves no build behind."""
    with contextlib.suppress(OSError):
        os.read(0, 1)
    os._exit(1)


def install(order: Mapping[str, Any]) -> None:
    if sys.version_info < (3, 8):  # noqa: UP036
        raise InstallError("the image's Python is older than 3.8, which uv needs", "Use a newer image.")
    from .build import Order, build

    parsed = Order(**order)
    try:
        build(parsed, os.getcwd())
    except InstallError as error:
        error.args = (credentials.masked(str(error), parsed.secrets),)
        raise


def install_in_pod(order: Mapping[str, Any]) -> None:
    """The environment outlasts a restart of the container. The cache is deleted, since nothing reuses it."""
    ready = Path(order["environment"], _READY)
    if ready.exists():
        return
    print(f"gpufab: installing {order['requirements']}")
    shutil.rmtree(ready.with_name("lib"), ignore_errors=True)  # of an install that failed or was killed
    credentials.load(_POD_SECRETS, order["secrets"])
    try:
        install(order)
    except InstallError:
        print(f"gpufab: {order['requirements']} could not be installed. {_POD_INDEX}")
        raise
    shutil.rmtree(order["cache"], ignore_errors=True)
    ready.touch()


def main() -> int:
    try:
        if sys.argv[1:]:
            install_in_pod(json.loads(Path(sys.argv[1]).read_bytes()))
            return 0
        if _ORDER not in os.environ:
            become_user(json.loads(sys.stdin.readline()))
        threading.Thread(target=end_with_input, daemon=True).start()
        install(json.loads(os.environ.pop(_ORDER)))
    except InstallError as error:
        print(error)
        return EXPLAINED
    return 0
