"""The training image: fetched or built once on the registry's node, then pulled everywhere by digest."""

import contextlib
import re

from provision.role import (
    Barrier,
    Check,
    Cluster,
    GpufabError,
    Node,
    NodePlan,
    Phase,
    Postponed,
    PublishedImage,
    PulledImage,
    RefilledImage,
    Resources,
    Source,
    paths,
    working_gpus,
)

from . import default, mirrors

NEEDS = ("docker", "registry")
FILES = (f"{paths.PUBLISHED_IMAGES}/*.json", f"{paths.NODE_IMAGES}/*.json", paths.SOURCES_RECORD)
HOROVOD_FAILED = "/etc/gpufab/horovod-failed"
COMPRESSIONS = ("auto", "gzip", "none")
MIN_RELAY_NODES = 3  # fewer nodes gain too little
RERUN_ON = ("remove",)


def _has_registry(cluster: Cluster, node: Node, plan: NodePlan) -> bool:
    return node is cluster.registry_node


def _refills(cluster: Cluster, node: Node, plan: NodePlan) -> bool:
    return bool(plan.get("refill"))


def _loads_driver(cluster: Cluster, node: Node, plan: NodePlan) -> bool:
    return "load_driver" in plan


PHASES = (
    # A new registry gets back the images that other nodes still have.
    Phase("refill", after="populate", waits_for=[Barrier("populate", _has_registry)]),
    # The default image is chosen by every node's GPUs.
    Phase("publish", after="refill", waits_for=[Barrier("refill", _refills), Barrier("load_driver", _loads_driver)]),
    Phase("fetch", after="publish", waits_for=[Barrier("publish", _has_registry)]),
)


def validate(cluster: Cluster, node: Node) -> None:
    if node is cluster.registry_node:
        _configured_source(cluster, node)
        node.settings.text("image_compression", COMPRESSIONS)


def refill(cluster: Cluster, node: Node) -> Resources:
    for name, (holder, record) in cluster.once(_lost_images).items():
        if node is holder:
            yield RefilledImage(name, record, _registry(cluster))


def publish(cluster: Cluster, node: Node) -> Resources:
    if node is cluster.registry_node:
        for name, (_, record) in _lost_images(cluster).items():
            yield RefilledImage(name, record, _registry(cluster), adopts=True)
        source = _configured_source(cluster, node) or _default_source(cluster, node)
        compression = node.settings.text("image_compression", COMPRESSIONS)
        refresh = cluster.arguments.get("image_refresh", "")
        owner = cluster.arguments.get("image_owner", "")
        yield PublishedImage(_name(cluster), source, _registry(cluster), refresh, compression, owner)


def fetch(cluster: Cluster, node: Node) -> Resources:
    registry_node = cluster.registry_node
    if registry_node.known and registry_node.facts.architecture != node.facts.architecture:
        own, built_for = node.facts.architecture, registry_node.facts.architecture
        raise GpufabError(
            f"the node is {own}, and cannot run an image for {registry_node.name}'s {built_for}",
            "Keep each kind of processor in an inventory of its own.",
        )
    yield PulledImage(_name(cluster), registry_node.shared(_record_path(cluster)), _is_relayed(cluster, node))
    if node is cluster.registry_node and not _configured_source(cluster, node):
        script = f"test ! -e {HOROVOD_FAILED} || {{ cat {HOROVOD_FAILED}; exit 1; }}"
        yield Check(
            "Horovod in the image",
            ["docker", "run", "--rm", "--network=none", "--entrypoint=sh", cluster.image, "-c", script],
            problem="Horovod did not build, so the image runs torchrun but not horovodrun:",
            fix="Fix the cause and run `gpufab image build`, or set `image_horovod: false`.",
            once_for=[cluster.image],
            advice=True,
        )


def _name(cluster: Cluster) -> str:
    """`gpufab image` runs this role for other images too."""
    return cluster.arguments.get("image_name", "train")


def _registry(cluster: Cluster) -> str:
    """`gpufab image` passes the address that the nodes use, which a member's inventory may not have."""
    return cluster.arguments.get("image_registry") or cluster.registry


def _record_path(cluster: Cluster) -> str:
    return f"{paths.PUBLISHED_IMAGES}/{_name(cluster)}.json"


def _is_relayed(cluster: Cluster, node: Node) -> bool:
    relays = cluster.once(_relays)
    return node in relays and len(relays) >= MIN_RELAY_NODES and node.settings.flag("image_relay")


def _relays(cluster: Cluster) -> set[Node]:
    """Relaying uses root's SSH between nodes, so it needs the role ssh_keys."""
    others = [peer for peer in cluster.nodes if peer is not cluster.registry_node]
    return {peer for peer in others if peer.selected and peer.known and "ssh_keys" in peer.roles}


def _lost_images(cluster: Cluster) -> dict[str, tuple[Node, str]]:
    """Return the images that the registry's node has no record of, each with the node that has its newest version."""
    registry_node = cluster.registry_node
    if not (registry_node.known and registry_node.selected):
        return {}
    copies = []
    for peer in cluster.nodes:
        for path, record in peer.files.items():
            if peer.selected and path.startswith(paths.NODE_IMAGES):
                name = path.rpartition("/")[2].removesuffix(".json")
                if f"{paths.PUBLISHED_IMAGES}/{name}.json" not in registry_node.files:
                    copies.append((name, peer, record))
    oldest_first = sorted(copies, key=lambda copy: re.findall(r'"pushed": "(.*)"', copy[2]))
    return {name: (peer, record) for name, peer, record in oldest_first}


def _build_args(node: Node) -> dict[str, str]:
    node.settings.refuse_decrypted("image_build_args", "`docker history`")
    return {str(name): str(value) for name, value in node.settings.mapping("image_build_args").items()}


def _configured_source(cluster: Cluster, node: Node) -> Source | None:
    override = cluster.arguments.get("image_source")
    text = override or node.settings.text("train_image")
    origin = "" if override else node.settings.where("train_image")
    if not text:
        return None
    source = cluster.sources.get(text, _build_args(node), origin)
    stored = mirrors.stored_arguments(node, _build_args(node)) if override else {}
    return {**source, "mirror_args": stored | mirrors.arguments(node, {}, _build_args(node))}


def _default_source(cluster: Cluster, node: Node) -> Source:
    given = {"HOROVOD": str(int(node.settings.flag("image_horovod"))), **_build_args(node)}
    arguments = given if {"BASE_IMAGE", "TORCH"} <= given.keys() else _base_arguments(cluster, node) | given
    if "BASE_IMAGE" in given and "HOST_DRIVER_ONLY" not in given:
        arguments.pop("HOST_DRIVER_ONLY", None)  # the operator's base may need its compatibility libraries
    source = cluster.sources.default(default.title(arguments), arguments)
    mirror_args = mirrors.arguments(node, arguments, given)
    source = {**source, "mirror_args": mirror_args}
    if source["form"] == "build":
        source |= mirrors.needs(arguments | mirror_args, given)
    return source


def _base_arguments(cluster: Cluster, node: Node) -> dict[str, str]:
    gpus_by_node = []
    for peer in cluster.nodes:
        with contextlib.suppress(GpufabError):
            gpus_by_node.append(working_gpus(peer.settings, peer.facts))
    # While some node's GPUs cannot be read, the image that was chosen earlier is kept.
    previous = default.arguments_in(node.files.get(_record_path(cluster), ""))
    gpus = [gpu for node_gpus in gpus_by_node for gpu in node_gpus]
    if previous and len(gpus_by_node) < len(cluster.nodes) and not (gpus and previous == default.arguments_for([])):
        return previous
    pending = [peer.name for peer in cluster.nodes if "driver" in peer.roles and peer.known and _awaits_driver(peer)]
    if pending and not gpus and not previous:
        raise Postponed(
            f"the default image is chosen by the GPUs, and those of {pending[0]} do not work yet",
            "Run again when its driver is loaded.",
        )
    return default.arguments_for(gpus)


def _awaits_driver(node: Node) -> bool:
    ignored = {bus.lower() for bus in node.settings.words("nvidia_ignore")}
    return bool(set(node.facts.gpu_buses) - ignored - {gpu.bus for gpu in node.facts.gpus})
