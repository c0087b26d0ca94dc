"""Docker, the registry, the image, and a container's resource limits."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from provision.diagnose.doctor.node_report import NodeReport
from provision.diagnose.findings import Finding
from provision.shared.jobs.launchers import LAUNCHERS

_MIN_SHM_BYTES = 256 << 20
_RECOMMENDED_SHM_BYTES = 1 << 30
_MIN_MEMLOCK_BYTES = 1 << 30
_RUN_BOOTSTRAP = "Run `gpufab bootstrap` (admins only)."


def pulled_image(node: NodeReport) -> Mapping[str, Any]:
    return dict(node.readings.get("engine", {}).get("pulled", {}).get("train", {}))


def check_docker(nodes: Sequence[NodeReport]) -> Iterator[Finding]:
    for node in nodes:
        errors = node.readings.get("errors", {})
        if "engine" in errors and not node.facts["dockerd"]:
            yield Finding([node.name], "error", "docker", "Docker is not installed", _RUN_BOOTSTRAP)
        elif "engine" in errors:
            cause = f"Docker hangs: {errors['engine']}" if "engine" in node.readings["hung"] else errors["engine"]
            fix = "`gpufab bootstrap` (admins only) starts a stopped Docker. See `journalctl -u docker` on the node."
            yield Finding([node.name], "error", "docker", cause, fix)


def check_failed_readings(nodes: Sequence[NodeReport]) -> Iterator[Finding]:
    """Warn of each reading that failed, so that the node does not pass for healthy."""
    titles = {"gpu_health": "nvidia-smi", "own_registry": "the registry", "xids": "dmesg", "use": "the node's claims"}
    for node in nodes:
        for part, error in node.readings.get("errors", {}).items():
            if part != "engine":
                cause = f"{titles.get(part, part)} could not be checked: {error}"
                yield Finding([node.name], "warning", "unread", cause, "Run doctor again, or check that by hand.")


def check_registry(nodes: Sequence[NodeReport]) -> Iterator[Finding]:
    """The registry is at fault if its own node cannot use it, or if most nodes cannot reach it."""
    replies = {node.name: node.readings["own_registry"] for node in nodes if node.readings.get("own_registry")}
    server = next((reply["node"] for reply in replies.values() if reply["node"]), "")
    errors = {name: reply["problem"] for name, reply in replies.items() if reply["problem"]}
    affected = [name for name in errors if server in errors or not replies[name]["is_client_fault"]]
    if server and len(affected) > len(replies) / 2 and (server in errors or server not in replies):
        fix = (
            "`gpufab bootstrap` (admins only) starts the registry again. "
            f"See `docker logs gpufab-registry` on {server}."
        )
        # If a single client fails, either end may be at fault.
        suspects = [server] if server in errors or len(affected) > 1 else [server, *affected]
        yield Finding(suspects, "error", "registry", errors.get(server) or errors[affected[0]], fix)
        return
    for name, error in errors.items():
        fix = "`gpufab bootstrap` (admins only) renews the node's certificate and credential."
        yield Finding([name], "error", "registry", error, fix)
    if server and any(reply.get("has_image") is False for reply in replies.values()):
        yield Finding([server], "error", "registry", "the registry has lost the training image", _RUN_BOOTSTRAP)


def check_images(nodes: Sequence[NodeReport]) -> Iterator[Finding]:
    nodes = [node for node in nodes if "engine" in node.readings]
    records = [node.readings["engine"][kind].get("train") for node in nodes for kind in ("published", "pulled")]
    newest = max(filter(None, records), key=lambda record: str(record["pushed"]), default=None)
    for node in nodes:
        pulled = pulled_image(node)
        if not pulled:
            yield Finding([node.name], "error", "image", "the node does not have the training image", _RUN_BOOTSTRAP)
        elif newest and pulled["reference"] != newest["reference"]:
            cause = (
                f"the node's training image is {_short_digest(pulled)}, but the newest is {_short_digest(newest)}; "
                "a job would pull that first"
            )
            yield Finding([node.name], "warning", "image", cause, _RUN_BOOTSTRAP)


def _short_digest(image: Mapping[str, Any]) -> str:
    return str(image["reference"].partition("@")[2][:19])


def check_limits(nodes: Sequence[NodeReport]) -> Iterator[Finding]:
    for node in nodes:
        if not node.container:
            continue
        names = [node.name]
        shm = node.container["shm"]
        memlock = node.container["memlock"]
        torch = node.container["torch"]
        if shm < _RECOMMENDED_SHM_BYTES:
            cause = f"containers have {shm >> 20} MB of shared memory, too little for NCCL and data loaders"
            fix = "Unset workspace_shm_size, or raise it to 1g or more, and run `gpufab bootstrap` (admins only)."
            yield Finding(names, "error" if shm < _MIN_SHM_BYTES else "warning", "shm", cause, fix)
        if node.facts["infiniband"] and 0 <= memlock < _MIN_MEMLOCK_BYTES:
            cause = f"ranks may lock only {memlock >> 10} kB of memory (memlock), too little for InfiniBand"
            fix = "Give the node CAP_SYS_RESOURCE, or set LimitMEMLOCK=infinity for docker and containerd."
            yield Finding(names, "error", "memlock", cause, fix)
        if torch and "error" in torch:
            fix = "Fix the image, and run `gpufab bootstrap` (admins only)."
            yield Finding(names, "error", "torch", "the image's torch cannot be imported", fix, [torch["error"]])
        elif torch is None and _needs_torch(node.settings.text("train_launcher")):
            fix = "Use an image that has it, or set train_launcher to env or tf-config."
            yield Finding(names, "warning", "torch", "the image has no torch, unless a job's --setup finds one", fix)


def _needs_torch(launcher: str) -> bool:
    return launcher not in LAUNCHERS or LAUNCHERS[launcher].needs_torch
