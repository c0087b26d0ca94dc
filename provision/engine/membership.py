"""The membership that nodes record: where the registry is, and which nodes have been removed."""

import contextlib
import dataclasses
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypedDict

from provision.engine.context import RunContext
from provision.engine.model import Cluster, Node
from provision.events import Notice
from provision.shared import paths
from provision.shared.disk import parse_record, record_text
from provision.shared.errors import GpufabError, InputError
from provision.shared.fan_out import on_each
from provision.shared.keys import fingerprint
from provision.shared.protocol.call import Call
from provision.shared.protocol.provisioning import Provisioning
from provision.shared.text import list_some

FILES = (paths.CLUSTER_RECORD, paths.REMOVED_RECORD)
ROOT_KEY = "/root/.ssh/gpufab_ed25519"
_AUTHORIZED_KEYS = paths.ROOT_AUTHORIZED_KEYS
_KNOWN_HOSTS = "/etc/ssh/ssh_known_hosts"


class Identity(TypedDict):
    """How the other nodes knew a removed node. It is recorded for those that were down at its removal."""

    former_names: list[str]
    keys: list[str]  # the fingerprints of root's keys
    addresses: list[str]
    port: int
    known_hosts: list[str]


def identities(removed_record: str | None) -> dict[str, Identity]:
    """By name. Removals by older releases have none."""
    return dict(parse_record(removed_record, paths.REMOVED_RECORD).get("identities", {})) if removed_record else {}


def distrusted(cluster: Cluster) -> set[str]:
    """The nodes that the registry's node knows to have been removed."""
    return {name for record in _records([cluster.registry_node], paths.REMOVED_RECORD) for name in record["nodes"]}


def update(cluster: Cluster, context: RunContext, remove: str, readmit: str) -> Cluster:
    """Return the cluster without its removed nodes, which are excluded even if the inventory still lists them."""
    if remove and remove not in context.fleet.settings and not context.connector.pins.types([remove]):
        raise InputError(f"no host named {remove!r} is in the inventory or has been pinned", "Check the name.")
    empty: dict[str, Any] = {"serial": 0, "removals": 0, "nodes": []}
    untrusted = distrusted(cluster)
    trusted = _undisputed([node for node in cluster.nodes if node.name not in untrusted])
    latest = max([empty, *_records(trusted, paths.REMOVED_RECORD)], key=lambda record: int(record["serial"]))
    removed = sorted({*latest["nodes"], remove} - {readmit, ""})
    known = {name: identity for name, identity in latest.get("identities", {}).items() if name in removed}
    if remove and remove not in known:
        traces = _read_traces(context, trusted, [_AUTHORIZED_KEYS, _KNOWN_HOSTS, paths.POLICY_RECORD])
        known[remove] = identify(remove, traces, [node.name for node in cluster.nodes])
    excluded = {*removed, *latest.get("suspended", ())}
    known = without_members(known, [node for node in cluster.nodes if node.name not in excluded])
    if removed != latest["nodes"] or known != latest.get("identities", {}):
        removals = latest["removals"] + 1 if remove and remove not in latest["nodes"] else latest["removals"]
        latest = without_suspensions(latest, removed)
        latest |= {"serial": latest["serial"] + 1, "removals": removals, "nodes": removed, "identities": known}
    if cluster.registry_node.name in removed:
        name = cluster.registry_node.name
        raise InputError(f"{name} has been removed", f"Delete it from the inventory, or run `gpufab trust {name}`.")
    for name in {node.name for node in cluster.nodes}.intersection(removed):
        context.totals.pop(name, None)
        advice = f"Delete it from the inventory, or have an admin readmit it with `gpufab trust {name}`."
        context.emit(Notice(f"{name} has been removed, and is skipped. {advice}", warning=True))
    return with_record(cluster, latest)


def with_record(cluster: Cluster, record: Mapping[str, Any]) -> Cluster:
    """The cluster under this record of removals. A node that missed one is also known by its key, under any name."""
    nodes = tuple(node for node in cluster.nodes if node.name not in record["nodes"])
    suspended = record.get("suspended", {})
    stale_keys = set(record.get("retired_keys", ())).union(*suspended.values())
    return dataclasses.replace(
        cluster,
        nodes=nodes,
        removed_record=record_text(record) if record["serial"] else None,
        removals=record["removals"],
        suspended=frozenset(node.name for node in nodes if node.name in suspended or root_keys(node) & stale_keys),
    )


def without_suspensions(record: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """The keys that these nodes had stay revoked, since a node that is down may still accept them."""
    suspended = record.get("suspended", {})
    if suspended.keys().isdisjoint(names):
        return dict(record)
    retired = {*record.get("retired_keys", ()), *(key for name in names for key in suspended.get(name, ()))}
    remaining = {name: keys for name, keys in suspended.items() if name not in names}
    return {**record, "suspended": remaining, "retired_keys": sorted(retired)}


def _undisputed(nodes: Sequence[Node]) -> list[Node]:
    """The nodes that no other one lists as removed or suspended. Those that are listed may claim anything."""
    holders = [node for node in nodes if paths.REMOVED_RECORD in node.files]
    disputed: set[str] = set()
    for node, record in zip(holders, _records(holders, paths.REMOVED_RECORD), strict=True):
        disputed |= {*record["nodes"], *record.get("suspended", ())} - {node.name}
    if any(node.name not in disputed for node in holders):
        return [node for node in nodes if node.name not in disputed]
    if len({node.files[paths.REMOVED_RECORD] for node in holders}) > 1:
        raise GpufabError(
            f"{list_some(node.name for node in holders)} list each other as removed or suspended",
            f"Delete removed nodes from the inventory, and {paths.REMOVED_RECORD} on those that missed the last "
            "`gpufab remove`. Then repeat each removal that the remaining copies of that file lack.",
        )
    return list(nodes)


def root_keys(node: Node) -> set[str]:
    """The fingerprint of the key with which root logs in to the other nodes, if it has one."""
    return _fingerprints([node.files.get(f"{ROOT_KEY}.pub", "")])


def accepted_keys(context: RunContext, nodes: Sequence[Node]) -> dict[str, set[str]]:
    """The fingerprints of the root keys that any of these nodes accepts, by the node that each belongs to."""
    texts = {files.get(_AUTHORIZED_KEYS, "") for files in _read_traces(context, nodes, [_AUTHORIZED_KEYS])}
    keys: dict[str, set[str]] = {}
    for text in texts:
        for key, name in re.findall(r"^(\S+ \S+) gpufab:(\S+)$", text, re.MULTILINE):
            keys.setdefault(name, set()).update(_fingerprints([key]))
    return keys


def _read_traces(context: RunContext, nodes: Sequence[Node], files: list[str]) -> Iterable[Mapping[str, str]]:
    """Each node's files about its peers. They grow with the cluster, so only `remove` reads them."""
    call = Call(Provisioning.converge, items=[], files=files)
    names = [node.name for node in nodes if node.known]
    return on_each(names, lambda name: context.fleet.sessions[name].call(call)["files"])[0].values()


def identify(name: str, traces: Iterable[Mapping[str, str]], remaining: Sequence[str]) -> Identity:
    """Collect a node's identity from the other nodes' files, since the node itself may be dead or compromised."""
    former_names, known_hosts = set(), set()
    keys: set[str] = set()
    tagged_line = re.compile(rf"^(.+) gpufab:{re.escape(name)}$", re.MULTILINE)
    for files in traces:
        lines = tagged_line.findall(files.get(_AUTHORIZED_KEYS, ""))
        keys.update(_fingerprints(" ".join(line.split()[-2:]) for line in lines))
        known_hosts.update(tagged_line.findall(files.get(_KNOWN_HOSTS, "")))
        if paths.POLICY_RECORD in files:
            for entry in parse_record(files[paths.POLICY_RECORD], paths.POLICY_RECORD)["nodes"]:
                if entry["name"] == name:
                    former_names.update(entry["former_names"])
    # A line begins with NAME,ADDRESS, or with [NAME]:PORT,[ADDRESS]:PORT.
    hosts = sorted({line.split()[0].rpartition(",")[2] for line in known_hosts})
    endpoints = [host.removeprefix("[").partition("]:") for host in hosts]
    return Identity(
        former_names=sorted(former_names.difference(remaining)),
        keys=sorted(keys),
        addresses=[address for address, _, _ in endpoints],
        port=int(endpoints[0][2] or 22) if endpoints else 22,
        known_hosts=sorted(known_hosts),
    )


def without_members(known: Mapping[str, Identity], members: Sequence[Node]) -> dict[str, Identity]:
    """Addresses are reused, and a machine may return under another name. A member's sessions must not be ended."""
    keys = {key for node in members for key in root_keys(node)}
    addresses = {node.address for node in members}
    return {
        name: {
            **identity,
            "keys": [key for key in identity["keys"] if key not in keys],
            "addresses": [address for address in identity["addresses"] if address not in addresses],
        }
        for name, identity in known.items()
    }


def _fingerprints(keys: Iterable[str]) -> set[str]:
    """Of those that are well-formed."""
    found = set()
    for key in keys:
        with contextlib.suppress(IndexError, ValueError):
            found.add(fingerprint(key))
    return found


def _records(nodes: Sequence[Node], path: str) -> list[dict[str, Any]]:
    return [parse_record(node.files[path], f"{node.name}:{path}") for node in nodes if path in node.files]


def require_same_registry_node(cluster: Cluster) -> None:
    settings = cluster.nodes[0].settings
    current = cluster.registry_node.name
    others = {record["registry_node"] for record in _records(cluster.nodes, paths.CLUSTER_RECORD)} - {current}
    if others and not settings.text("registry_node"):
        previous = min(others)
        raise settings.error(
            "registry_node",
            f"is not set, so the registry would move from {previous} to {current}, which is now the first host",
            f"Set `registry_node: {previous}` to keep it there, or `registry_node: {current}` to move it.",
        )
