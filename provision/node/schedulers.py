"""Slurm and Kubernetes, as an admin's `drain` and `release` deal with both."""

from __future__ import annotations

import contextlib
import os

from provision.node.kubernetes import cordon, membership
from provision.node.slurm import drain
from provision.node.slurm import membership as slurm
from provision.shared import paths
from provision.shared.errors import GpufabError


def jobs() -> list[str]:
    return membership.user_pods() + slurm.jobs()


def synchronize() -> None:
    """Tell them whether the node is in service. If one does not answer, the timer tries again and reports the error."""
    for evidence, step in (
        (paths.SLURMD_ENVIRONMENT, drain.synchronize),
        (paths.KUBERNETES_RECORD, cordon.synchronize),
    ):
        if os.path.exists(evidence):
            with contextlib.suppress(GpufabError):
                step()
