"""Each user's cache on this node's local disk, for packages, models and compiled kernels."""

from __future__ import annotations

from .spec import Host


def make(user: str) -> None:
    """Before each attempt's container starts."""


def mounts(host: Host) -> list[tuple[str, ...]]:
    return []


def shell_lines() -> list[str]:
    """For a container's set-up script, ahead of the job's own variables."""
    return []
