"""The control node's record of where pods started, for jobs that nobody follows and whose outputs are on the nodes."""

from __future__ import annotations

import contextlib
from typing import Any

from provision.node.kubernetes import kubectl
from provision.shared.errors import GpufabError
from provision.shared.kubernetes_jobs import JOB_LABEL, NODES_VOLUME, RECORD, record_first_nodes


def _running_pods() -> dict[tuple[str, str], list[dict[str, Any]]]:
    """By namespace and job. There are none while the API server is down, and no pod is replaced then either."""
    pods: dict[tuple[str, str], list[dict[str, Any]]] = {}
    flags = ("--all-namespaces", f"--selector={JOB_LABEL}", "--field-selector=status.phase=Running")
    with contextlib.suppress(GpufabError):
        for pod in kubectl.get("pods", *flags, "--request-timeout=20s"):
            if any(volume["name"] == NODES_VOLUME for volume in pod["spec"].get("volumes", ())):
                pods.setdefault(_job_of(pod), []).append(pod)
    return pods


def _job_of(item: dict[str, Any]) -> tuple[str, str]:
    return item["metadata"]["namespace"], item["metadata"]["labels"][JOB_LABEL]


def record() -> None:
    """The timer's step."""
    pods = _running_pods()
    if not pods:
        return
    selector = f"--selector={JOB_LABEL} in ({','.join(job for _, job in pods)})"
    failures = []
    for holder in kubectl.get("configmaps", "--all-namespaces", selector):
        if RECORD in holder["metadata"].get("annotations", {}):
            try:
                record_first_nodes(kubectl.admin, holder, pods.get(_job_of(holder), ()))
            except GpufabError as error:
                failures.append(f"{'/'.join(_job_of(holder))}: {error.cause}")
    if failures:
        raise GpufabError(f"cannot record where these jobs' pods run: {'; '.join(failures)}")
