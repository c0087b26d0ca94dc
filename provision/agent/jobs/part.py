"""Setting up this node's part of an attempt, on behalf of its coordinator."""

from __future__ import annotations

import os
import shutil
from typing import Any, Mapping

from .. import disk, paths, process
from ..errors import Failure
from ..sources import network
from . import caches, claims, store, users


def stage(job: str, what: Mapping[str, Any], files: Mapping[str, str], user: str) -> None:
    """Lay out all that an attempt's container mounts, and then hand `what` to the keeper."""
    runtime = paths.running_job(job)
    if not claims.of(job):
        raise Failure("the job's claim on it has lapsed")
    ids = users.required_account(user)
    # Once for each keeper: after a power cut, files that were never flushed may be empty.
    if not os.path.exists(f"{runtime}/stage.json"):
        _unpack(job, ids)
    shutil.rmtree(f"{runtime}/run", ignore_errors=True)
    caches.make(user)
    for folder in (what["logs"], f"{paths.job(job)}/kit", f"{runtime}/run", f"{runtime}/key"):
        os.makedirs(folder, 0o700, exist_ok=True)
        os.chown(folder, ids["uid"], ids["gid"])
    # Not in the container's description, which is in the job's record and shows in `ps`.
    files = {**files, f"{runtime}/key/sources.env": network.as_lines()}
    for path, text in files.items():
        disk.write(path, text, 0o600)
        os.chown(path, ids["uid"], ids["gid"])
    disk.write_record(f"{runtime}/stage.json", what, new_folder=False)


def _unpack(job: str, ids: Mapping[str, Any]) -> None:
    """Over what an earlier attempt left, since it may have written to relative paths."""
    home = paths.job(job)
    os.makedirs(f"{home}/code", exist_ok=True)
    process.run(["tar", "-xzf", store.archive(job), "--no-same-owner", "-C", home, "code"], 600).must(
        "unpacking the code"
    )
    process.run(["chown", "-hR", f"{ids['uid']}:{ids['gid']}", f"{home}/code"], 600).must("chown")
