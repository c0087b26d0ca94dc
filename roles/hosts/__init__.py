"""Every node's name in /etc/hosts, none of them on a loopback address, and firewall rules for the other nodes."""

import functools
import ipaddress
from collections.abc import Mapping

import yaml

from provision.role import Cluster, File, FirewallPeers, HostsFile, Keep, Node, Resources, common, peers_of

FILES = ("/etc/cloud/cloud.cfg", "/etc/cloud/cloud.cfg.d/*.cfg")
CLOUD_DROP_IN = "/etc/cloud/cloud.cfg.d/zz-gpufab.cfg"


def identity(cluster: Cluster, node: Node) -> Resources:
    lines = _lines(cluster, node) if _is_address(node.name) else cluster.once(_common_lines)
    yield HostsFile(lines, node.name, node.facts.hostname)
    if "/etc/cloud/cloud.cfg" in node.files:
        yield File(CLOUD_DROP_IN, _cloud_config(node.files))
    if node.settings.flag("hosts_open_firewall"):
        yield FirewallPeers(*cluster.once(_all_peers), own=node.name)
    else:
        yield FirewallPeers({}, [])


def _lines(cluster: Cluster, own: Node | None = None) -> list[str | Keep]:
    """A node whose name is an address needs a line only on itself, for its host name."""
    return [_line(peer) for peer in cluster.nodes if peer is own or not _is_address(peer.name)]


def _common_lines(cluster: Cluster) -> list[str | Keep]:
    return common("hosts", _lines(cluster))


def _all_peers(cluster: Cluster) -> tuple[dict[str, list[str]], list[str]]:
    peers, down = peers_of(None, cluster.nodes)
    return common("peers", peers), down


@functools.cache
def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _line(peer: Node) -> str | Keep:
    line = f"{peer.address} {peer.name}" if peer.address else ""
    return line if peer.known else Keep(peer.name, line)


def _cloud_config(files: Mapping[str, str]) -> str:
    """User data outranks `manage_etc_hosts: false`, so the module that acts on it is left out as well."""
    config: dict[str, object] = {"manage_etc_hosts": False}
    for path in sorted(files):
        if path.startswith("/etc/cloud/") and path != CLOUD_DROP_IN:
            try:
                stages = dict(yaml.safe_load(files[path]))
            except (yaml.YAMLError, TypeError, ValueError):
                continue  # cloud-init skips such a file too
            for stage in ("cloud_init_modules", "cloud_config_modules", "cloud_final_modules"):
                modules = stages.get(stage) or []
                kept = [module for module in modules if "update_etc_hosts" not in str(module).replace("-", "_")]
                if kept != modules:
                    config[stage] = kept
                elif modules:
                    config.pop(stage, None)
    return "# Written by gpufab: keeps cloud-init from rewriting /etc/hosts at boot.\n" + yaml.safe_dump(config)
