"""The file that names a job's Python packages."""

from dataclasses import dataclass

from provision.cluster.settings import Settings
from provision.jobs.request import Request
from provision.jobs.snapshot import Snapshot


@dataclass(frozen=True)
class Requirements:
    """The spec's fields `requirements`, `requirements_hash` and `unused_requirements`."""

    path: str = ""
    content_hash: str = ""
    unused: str = ""
    editable: bool = False


def find_requirements(request: Request, settings: Settings, snapshot: Snapshot) -> Requirements:
    return Requirements()
