"""The Python environments that --requirements builds on top of an image."""

from __future__ import annotations

from typing import Sequence

from ..errors import Failure
from .inquiry import Ask
from .spec import Host, Spec


def lacking(ask: Ask, spec: Spec, nodes: Sequence[str]) -> list[str]:
    """Those of `nodes` that have yet to install the job's requirements."""
    return []


def install(ask: Ask, spec: Spec, nodes: Sequence[str]) -> dict[str, Failure]:
    """Returns the nodes to pass over. Raises Failure if no other node would do better."""
    return {}


def mounts(spec: Spec, host: Host) -> list[tuple[str, ...]]:
    return []


def shell_lines(spec: Spec) -> list[str]:
    """For a container's set-up script, after the job's variables and before its set-up line."""
    return []
