"""Keeping the node cordoned in Kubernetes while it is quarantined or drained. Any other cordon is left alone."""

from __future__ import annotations

import json
import os
from typing import Any, Mapping

from provision.node.health import current, files
from provision.node.jobs import claims
from provision.node.kubernetes import kubectl
from provision.shared import disk, paths
from provision.shared.protocol.maintenance import DRAIN_REASON

_ANNOTATION = "gpufab/out-of-service"
_MAY_BE_CORDONED = "cordon.json"  # without it, a node that is in service need not ask the cluster
_SECONDS = 12
_FIX = "See `journalctl -u kubelet` on this node and on the control node."


def _as_kubelet(*arguments: str) -> str:
    """A kubelet may change its own node, and no other."""
    return kubectl.as_user_of(paths.KUBELET_LOGIN).run(arguments, "", _SECONDS).check(f"kubectl {arguments[0]}", _FIX)


def needed_patch(node: Mapping[str, Any], cause: str) -> dict[str, Any]:
    is_own = _ANNOTATION in node["metadata"].get("annotations", {})
    is_needed = not node["spec"].get("unschedulable") if cause else is_own
    patch = {"metadata": {"annotations": {_ANNOTATION: cause or None}}, "spec": {"unschedulable": bool(cause)}}
    return patch if is_needed else {}


def synchronize() -> None:
    """The timer's step. `upgrade` and `reboot` set their own cordons."""
    if not os.path.exists(paths.KUBELET_LOGIN):
        return
    drain = claims.drain()
    cause = current.why_out_of_service({} if drain.get("reason") == DRAIN_REASON else drain)
    if not files.read(_MAY_BE_CORDONED):
        if not cause:
            return
        files.write(_MAY_BE_CORDONED, {"cause": cause})
    user = _as_kubelet("auth", "whoami", "--output=jsonpath={.status.userInfo.username}")
    name = user.rpartition(":")[2]
    if patch := needed_patch(json.loads(_as_kubelet("get", "node", name, "--output=json")), cause):
        _as_kubelet("patch", "node", name, "--type=merge", f"--patch={json.dumps(patch)}")
    if not cause:
        disk.remove(files.stored(_MAY_BE_CORDONED))
        disk.remove(files.until_reboot(_MAY_BE_CORDONED))
