"""kubeadm's configuration, for the control node and for one that joins it."""

import hashlib
import re
from typing import Any

from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from provision.role import Cluster, Node, kubernetes_name, paths

from . import images, network
from .node.member import KubernetesNode
from .runtime import DIRECTORY

TARGETS = (
    "kubeletconfiguration",
    "etcd",
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
    "corednsdeployment",
)
RESOLVERS = ("/etc/resolv.conf", "/run/systemd/resolve/resolv.conf")
OWN_RESOLVER = f"{DIRECTORY}/resolv.conf"
_API = "kubeadm.k8s.io/v1beta4"
_TEN_YEARS = "87600h"


def has_no_resolver(node: Node) -> bool:
    """With no name server beyond loopback, CoreDNS would not start, or would forward to itself."""
    text = "\n".join(node.files.get(path, "") for path in RESOLVERS)
    return not re.search(r"(?m)^nameserver\s+(?!127\.|::1\b)\S", text)


def init(cluster: Cluster, node: Node) -> KubernetesNode:
    pods, services = map(str, network.subnets(node).values())
    init_config = {
        "kind": "InitConfiguration",
        "localAPIEndpoint": {"advertiseAddress": node.address},
        "nodeRegistration": _registration(node),
        "bootstrapTokens": [{"ttl": "1m"}],  # kubeadm always creates a token, and this one is unused
    }
    cluster_config = {
        "kind": "ClusterConfiguration",
        "clusterName": "gpufab",
        "kubernetesVersion": f"v{images.version(node)}",
        "controlPlaneEndpoint": f"{node.address}:6443",
        "imageRepository": f"{cluster.registry}/{images.DIRECTORY}",
        "etcd": {"local": {"imageTag": images.tag(node, "etcd")}},
        "dns": {"imageTag": images.tag(node, "coredns")},
        "networking": {"podSubnet": pods, "serviceSubnet": services},
        "apiServer": {"certSANs": ["localhost", "127.0.0.1"]},  # for a tunnel through a jump host
        "certificateValidityPeriod": _TEN_YEARS,  # kubeadm's one year stops a cluster that nobody upgrades
    }
    proxy = {"apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration"}
    documents: list[dict[str, Any]] = [{"apiVersion": _API, **init_config}, {"apiVersion": _API, **cluster_config}]
    return KubernetesNode([*documents, {**node.settings.mapping("kubernetes_proxy_config"), **proxy}], _patches(node))


def has_joined(node: Node, control: Node) -> bool:
    ca = control.files.get(paths.KUBERNETES_CA)
    return paths.KUBELET_LOGIN in node.files and ca is not None and node.files.get(paths.KUBERNETES_CA) == ca


def join(node: Node, control: Node) -> KubernetesNode:
    discovery = {
        "apiServerEndpoint": f"{control.address}:6443",
        "caCertHashes": [control.shared(paths.KUBERNETES_CA, _public_key_hash)],
    }
    document = {
        "apiVersion": _API,
        "kind": "JoinConfiguration",
        "nodeRegistration": _registration(node),
        "discovery": {"bootstrapToken": discovery},
    }
    ticket = "" if has_joined(node, control) else control.shared(paths.KUBERNETES_TICKET)
    return KubernetesNode([document], _patches(node), control.shared(paths.KUBERNETES_CA), ticket)


def _registration(node: Node) -> dict[str, Any]:
    return {
        "name": kubernetes_name(node.name),
        "criSocket": f"unix://{paths.POD_SOCKET}",
        "taints": [],
        "ignorePreflightErrors": node.settings.words("kubernetes_skip_checks"),
        "kubeletExtraArgs": [{"name": "node-ip", "value": node.address}],
    }


def _patches(node: Node) -> dict[str, Any]:
    """Return kubeadm's patches by file name. Swap stays on for the host, but pods get none."""
    kubelet = {"failSwapOn": False, "containerLogMaxSize": "100Mi"}
    # By default, jobs are evicted from a disk that is 85% full, however much that leaves.
    thresholds = {"memory.available": "500Mi", "nodefs.available": "5Gi", "imagefs.available": "5Gi"}
    kubelet |= {"evictionHard": thresholds, "imageGCHighThresholdPercent": 95, "imageGCLowThresholdPercent": 90}
    if has_no_resolver(node):
        kubelet |= {"resolvConf": OWN_RESOLVER}
    user_patches = {f"{target}1.json": patch for target, patch in node.settings.mapping("kubernetes_patches").items()}
    return {"kubeletconfiguration0.json": kubelet, **user_patches}


def _public_key_hash(certificate: str) -> str:
    from cryptography import x509  # late, since every bootstrap imports this role for its phases

    key = x509.load_pem_x509_certificate(certificate.encode()).public_key()
    return f"sha256:{hashlib.sha256(key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)).hexdigest()}"
