"""The addresses from which nodes talk to each other."""

import ipaddress
from collections.abc import Iterable

from provision.engine.model import Node


def peers_of(node: Node | None, nodes: Iterable[Node]) -> tuple[dict[str, list[str]], list[str]]:
    """Return each other node's addresses, including those in train_network, and the names of the nodes down."""
    others = [other for other in nodes if other is not node]
    return {other.name: _addresses(other) for other in others}, [other.name for other in others if not other.known]


def _addresses(node: Node) -> list[str]:
    addresses = [node.address] if node.address else []
    if not (configured := node.settings.text("train_network")):
        return addresses
    try:
        network = ipaddress.ip_network(configured, strict=False)
    except ValueError:  # `train` will refuse it
        return addresses
    interfaces = node.known.interfaces if node.known else {}
    # Docker gives its bridges the same addresses on every node.
    in_network = [
        address
        for address in interfaces
        if ipaddress.ip_address(address) in network and interfaces[address] != "docker0"
    ]
    return list(dict.fromkeys([*addresses, *in_network]))
