"""Setting up this node's part of an attempt, on behalf of its coordinator."""

from __future__ import annotations

import os
import shutil
from typing import Any, Mapping

from provision.node.jobs import caches, claims, users
from provision.node.sources import network
from provision.shared import disk, paths
from provision.shared.errors import GpufabError


def stage(job: str, settings: Mapping[str, Any], files: Mapping[str, str], user: str) -> None:
    """Create all that an attempt's container mounts, and then pass the container's `settings` to the supervisor."""
    runtime = paths.running_job(job)
    if not claims.of(job):
        raise GpufabError("the job's claim on the node has expired")
    ids = users.required_account(user)
    shutil.rmtree(f"{runtime}/run", ignore_errors=True)
    caches.make(user)
    for directory in (settings["logs"], f"{paths.job(job)}/kit", f"{runtime}/run", f"{runtime}/key"):
        os.makedirs(directory, 0o700, exist_ok=True)
        os.chown(directory, ids["uid"], ids["gid"])
    # These variables stay out of the container's description, which is in the job's record and shows in `ps`.
    files = {**files, f"{runtime}/key/sources.env": network.as_lines()}
    for path, text in files.items():
        disk.write_volatile(path, text, ids["uid"], ids["gid"])  # each attempt gets all of them again
    disk.write_record(f"{runtime}/stage.json", settings, create_directory=False)
