"""One node exports a folder to the others, which mount it at the same path."""

import re

from provision.role import (
    Barrier,
    Cluster,
    Dropped,
    Export,
    GpufabError,
    Mount,
    Node,
    NodePlan,
    Packages,
    Phase,
    Resources,
    Service,
    mount_options,
    mount_point,
    peers_of,
)

FILES = ("/etc/fstab",)
SERVER_PACKAGE = {"debian": "nfs-kernel-server", "rhel": "nfs-utils"}
CLIENT_PACKAGE = {"debian": "nfs-common", "rhel": "nfs-utils"}


def _exports(cluster: Cluster, node: Node, plan: NodePlan) -> bool:
    return any(isinstance(resource, Export) for resources in plan.values() for resource in resources)


PHASES = (Phase("attach", after="serve", waits_for=[Barrier("serve", _exports)]),)


def validate(cluster: Cluster, node: Node) -> None:
    settings, server = node.settings, _server(cluster, node)
    mount_options(settings, "nfs_options")
    for option in settings.words("nfs_export_options"):
        if not re.fullmatch(r"[\w=:/@.+-]+", option, re.ASCII):
            raise settings.error("nfs_export_options", f"has {option!r}", "List options of exports(5).")
    if not re.fullmatch(r"[\w/.+@-]+", mount_point(settings, "nfs_dir"), re.ASCII):
        raise settings.error("nfs_dir", "has a space or a symbol in it", "Use letters, digits and . _ - only.")
    for other in (server, next(one for one in cluster.nodes if "nfs" in one.roles)):
        for name in ("nfs_server", "nfs_dir"):
            if settings.text(name) != other.settings.text(name):
                raise settings.error(name, f"differs between {node.name} and {other.name}", "Set it once, for all.")


def system(cluster: Cluster, node: Node) -> Resources:
    is_server, folder = node is _server(cluster, node), node.settings.node_path("nfs_dir")
    yield Dropped("nfs_dir", "Export", [folder] if is_server else [])
    yield Dropped("nfs_dir", "Mount", [] if is_server else [folder])
    yield Packages([(SERVER_PACKAGE if is_server else CLIENT_PACKAGE)[node.facts.family]])


def serve(cluster: Cluster, node: Node) -> Resources:
    if node is _server(cluster, node):
        peers, down = peers_of(node, [other for other in cluster.nodes if "nfs" in other.roles])
        peers |= {node.name: [node.address]} if "kubernetes" in node.roles else {}  # its own pods mount it too
        yield Export(node.settings.node_path("nfs_dir"), peers, down, node.settings.words("nfs_export_options"))
        yield Service("nfs-server")


def attach(cluster: Cluster, node: Node) -> Resources:
    server, folder = _server(cluster, node), node.settings.node_path("nfs_dir")
    if node is server:
        return
    # The address at which SSH would reach a server that is down need not be its own.
    host = server.address if server.known else _mounted_from(node, folder) or server.address
    if not host:
        raise GpufabError(f"the NFS server {server.name} is down", "Bring it up and run again.")
    source = f"[{host}]:{folder}" if ":" in host else f"{host}:{folder}"
    yield Mount(folder, source, "nfs", mount_options(node.settings, "nfs_options"))


def _mounted_from(node: Node, folder: str) -> str:
    found = re.search(rf"(?m)^\[?([\da-fA-F.:]+)\]?:\S+ {re.escape(folder)} nfs ", node.files.get("/etc/fstab", ""))
    return found[1] if found else ""


def _server(cluster: Cluster, node: Node) -> Node:
    name = node.settings.text("nfs_server")
    server = next((other for other in cluster.nodes if other.name == name), None)
    if server is None:
        problem = f"is {name!r}, which is not a node of this cluster" if name else "is not set"
        fix = f"Name the host that is to keep the shared folder, as in `nfs_server: {cluster.nodes[0].name}`."
        raise node.settings.error("nfs_server", problem, fix)
    if "nfs" not in server.roles:
        raise node.settings.error("nfs_server", f"is {name}, which lacks the role nfs", "Add it to its cluster_roles.")
    return server
