"""Gives a Slurm job the environment with its requirements. The first node builds it, and the others wait.

Locks do not work across nodes on every shared filesystem. So each build has its own directory, and a finished one is
published by a link that is named after all that went into it.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

import slurm_files
from slurm_files import SlurmJob

if TYPE_CHECKING:
    from provision.entrypoints.installer import InstallError, credentials
    from provision.entrypoints.installer.main import install
else:
    sys.path.insert(0, str(Path(__file__).with_name("installer.zip")))
    from installer import InstallError, credentials
    from installer.main import install


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def base_key(job: SlurmJob) -> str:
    """Identifies the Python and the packages that the environment goes on top of."""
    if job.spec["image"]:
        return _digest(job.spec["image"], os.environ["GPUFAB_IMAGE_STAMP"], sys.executable)
    libraries = [path for path in sys.path if path.endswith("-packages") and os.path.isdir(path)]
    return _digest(sys.executable, sys.version, [sorted(os.listdir(path)) for path in libraries])


def build(job: SlurmJob, attempt: Path) -> Path:
    spec, base = job.spec, base_key(job)
    # An editable package is tied to the project's path, which only a container keeps the same for all jobs.
    key = _digest(base, spec["requirements_hash"], os.getcwd() if spec["may_be_editable"] else "")
    published = job.root / "environments" / key
    published.parent.mkdir(exist_ok=True)
    if slurm_files.exists(published) and published.exists():
        return published.resolve()
    environment = published.with_name(f"{key}-{job.directory.name}-{attempt.name}")
    print(f"gpufab: installing {spec['requirements']}")
    order = {"requirements": spec["requirements"], "editable": spec["editable"], "environment": str(environment)}
    order["secrets"] = spec["requirements_secrets"]
    try:
        credentials.load(job.secrets, order["secrets"])
        install({**order, "cache": str(job.root / "cache"), "image": base, "pins": "", "distrust_cache": False})
    except InstallError as error:
        shutil.rmtree(environment, ignore_errors=True)
        sys.exit(f"gpufab: {spec['requirements']} could not be installed.\n{error}")
    with contextlib.suppress(FileExistsError):  # another job was quicker
        published.symlink_to(environment.name)
    return environment


def main() -> None:
    attempt = Path(os.environ["GPUFAB_ATTEMPT_DIR"])
    link = attempt / "environment"
    if os.environ["GPUFAB_NODE_INDEX"] == "0" and not slurm_files.exists(link):
        job = SlurmJob.of_attempt(attempt)
        link.symlink_to(job.root / "environments" / build(job, attempt).name)
    while not slurm_files.exists(link):
        time.sleep(slurm_files.POLL_SECONDS)


if __name__ == "__main__":
    main()
