"""The cluster's images. One node fetches them into the registry, so mirrors and bundles serve all nodes."""

import re
from collections.abc import Iterator
from pathlib import Path

from provision.role import Cluster, MirroredImage, Node, mirror, read_yaml

RELEASES = read_yaml(Path(__file__).with_name("releases.yml"))
DIRECTORY = "kubernetes"  # in the registry
PLUGIN = "k8s-device-plugin"
_PROGRAMS = ("kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy")
_MIRRORS = {"registry.k8s.io": "mirror_k8s_images", "nvcr.io": "mirror_nvcr", "ghcr.io": "mirror_ghcr"}


def version(node: Node) -> str:
    text = node.settings.text("kubernetes_version").removeprefix("v")
    if not re.fullmatch(r"\d+\.\d+\.\d+", text) or minor(text) not in RELEASES["kubernetes"]:
        known = " or ".join(RELEASES["kubernetes"])
        raise node.settings.error("kubernetes_version", f"is {text!r}", f"Give a release of {known}, such as 1.34.3.")
    return text


def minor(release: str) -> str:
    return release.rpartition(".")[0]


def of_kubernetes(control: Node) -> dict[str, str]:
    """Map the name of each of Kubernetes's own images to its upstream reference."""
    release = version(control)
    tags = {**dict.fromkeys(_PROGRAMS, f"v{release}"), **RELEASES["kubernetes"][minor(release)]}
    return {path.rpartition("/")[2]: f"registry.k8s.io/{path}:{tag}" for path, tag in tags.items()}


def all_images(control: Node) -> dict[str, str]:
    images = {**of_kubernetes(control), PLUGIN: RELEASES["device_plugin"]}
    for operator in RELEASES["operators"].values():
        images |= operator["images"]
    return images


def tag(control: Node, name: str) -> str:
    return all_images(control)[name].rpartition(":")[2]


def in_registry(cluster: Cluster, control: Node, name: str) -> str:
    return f"{cluster.registry}/{DIRECTORY}/{name}:{tag(control, name)}"


def mirrored(cluster: Cluster, control: Node, names: list[str]) -> Iterator[MirroredImage]:
    overrides = control.settings.mapping("kubernetes_images")
    for name in names:
        reference = all_images(control)[name]
        host, _, rest = reference.partition("/")
        if host in _MIRRORS and (url := mirror(control, _MIRRORS[host])):
            reference = f"{url.partition('://')[2]}/{rest}"
        origin = control.settings.where("kubernetes_images" if name in overrides else _MIRRORS.get(host, name))
        source = cluster.sources.get(str(overrides.get(name) or reference), origin=origin)
        yield MirroredImage(name, source, cluster.registry, f"{DIRECTORY}/{name}", tag(control, name))
