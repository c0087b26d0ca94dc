"""Keeping Docker's address ranges off networks that the node must reach.

Docker avoids only the node's own links. A bridge on the campus range cuts off everyone who is behind a router there.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import Any

from provision.role import Cluster, GpufabError, Node

Network = IPv4Network | IPv6Network

_BRIDGE = ip_network("172.17.0.0/16")
_POOLS = [*(ip_network(f"172.{n}.0.0/16") for n in range(18, 32)), ip_network("192.168.0.0/16")]
_FALLBACK_RANGES = [*(f"10.{n}.0.0/16" for n in range(254, 199, -1)), *(f"100.{n}.0.0/16" for n in range(127, 63, -1))]


@dataclass(frozen=True)
class NetworksInUse:
    """What a node must reach: the cluster's nodes, and its `own` networks, each with a description for messages."""

    cluster: Cluster
    own: Mapping[Network, str]

    def overlap(self, network: Network) -> str:
        return _find_overlap(network, self.own) or self.cluster.once(_overlapping_node, network)


def networks_in_use(cluster: Cluster, node: Node) -> NetworksInUse:
    return NetworksInUse(cluster, _parse(node.facts.networks))


def _node_addresses(cluster: Cluster) -> dict[Network, str]:
    return _parse({node.address: f"{node.name}'s address" for node in cluster.nodes})


def _overlapping_node(cluster: Cluster, network: Network) -> str:
    return _find_overlap(network, cluster.once(_node_addresses))


def _parse(descriptions: Mapping[str, str]) -> dict[Network, str]:
    networks = {}
    for text, description in descriptions.items():
        with contextlib.suppress(ValueError):  # "default", or a node whose address is not known
            network = ip_network(text, strict=False)
            if network.prefixlen >= 8:  # a VPN's 0.0.0.0/1 is a default route by another name
                networks[network] = description
    return networks


def _find_overlap(network: Network, in_use: Mapping[Network, str]) -> str:
    return next((f"{other} ({description})" for other, description in in_use.items() if network.overlaps(other)), "")


def _configured_ranges(settings: Mapping[str, Any]) -> list[tuple[str, Network]]:
    try:
        texts = [(key, settings[key]) for key in ("bip", "bip6", "fixed-cidr", "fixed-cidr-v6") if settings.get(key)]
        texts += [("default-address-pools", pool["base"]) for pool in settings.get("default-address-pools") or ()]
        # With a bridge of the operator's own, fixed-cidr is meant to lie on one of the node's networks.
        return [
            (key, ip_network(text, strict=False))
            for key, text in texts
            if not (settings.get("bridge") and "cidr" in key)
        ]
    except (ValueError, TypeError, KeyError) as error:
        raise GpufabError(f"Docker's address ranges cannot be read: {error}", "Fix docker_daemon_json.") from None


def check_overlaps(settings: Mapping[str, Any], in_use: NetworksInUse) -> None:
    # A route as wide as 10.0.0.0/8 says little of what is in use, and the operator may know better.
    in_use = replace(in_use, own={network: why for network, why in in_use.own.items() if network.prefixlen > 12})
    for key, network in _configured_ranges(settings):
        if overlap := in_use.overlap(network):
            raise GpufabError(
                f"Docker's {key}, {network}, overlaps {overlap}, and would cut the node off from it",
                "Choose another range in docker_daemon_json, or set none and let gpufab choose.",
            )


def choose_free(settings: Mapping[str, Any], in_use: NetworksInUse) -> dict[str, Any]:
    """Return settings that move each of Docker's default ranges that overlaps a network in use."""
    in_use = replace(in_use, own={**in_use.own, **{network: key for key, network in _configured_ranges(settings)}})
    candidates = (network for network in (*_POOLS, *map(ip_network, _FALLBACK_RANGES)) if not in_use.overlap(network))
    chosen: dict[str, Any] = {}
    bridge_is_set = "bip" in settings or "bridge" in settings
    if not bridge_is_set and in_use.overlap(_BRIDGE):
        chosen["bip"] = f"{_next_free(candidates)[1]}/16"
    if "default-address-pools" not in settings and any(map(in_use.overlap, _POOLS)):
        chosen["default-address-pools"] = [{"base": str(_next_free(candidates)), "size": 24}]
        if not bridge_is_set:  # otherwise Docker would take its bridge's range from that pool
            chosen.setdefault("bip", f"{_BRIDGE[1]}/16")
    return chosen


def _next_free(candidates: Iterator[Network]) -> Network:
    network = next(candidates, None)
    if network is None:
        raise GpufabError(
            "every private range that Docker could use is routed from this node",
            "Set bip and default-address-pools in docker_daemon_json to ranges that nothing uses.",
        )
    return network
