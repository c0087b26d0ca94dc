"""Working out the policy that a bootstrap stores, from the inventory and from the policy that the nodes have."""

import contextlib
import dataclasses
import functools
import hashlib
import ipaddress
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from provision.config import policy as model
from provision.config.policy import Policy, PolicyNode
from provision.config.secrets import SECRETS
from provision.config.slots import job_host
from provision.config.stamps import Stamp, policy_sources
from provision.engine.common_values import common
from provision.engine.context import RunContext
from provision.engine.model import Cluster, Node
from provision.events import Notice
from provision.shared import paths
from provision.shared.disk import parse_record, record_text
from provision.shared.errors import GpufabError, InputError
from provision.shared.protocol import cluster as protocol
from provision.shared.protocol.call import Call
from provision.ssh.fleet import Fleet

_NODE_KEY = '\n  "node": '


def update(cluster: Cluster, context: RunContext, remove: str = "", readmit: str = "") -> Cluster:
    """Return the cluster with the policy's files. `remove` and `trust` change only its members and their keys."""
    stamps = read_stamps(cluster)
    trusted = {name: stamp for name, stamp in stamps.items() if name != readmit and name not in cluster.suspended}
    trusted = trusted or stamps
    removed = parse_record(cluster.removed_record, paths.REMOVED_RECORD)["nodes"] if cluster.removed_record else []
    context.connector.pins.remember_removed(context.fleet.logins.keys() & removed)
    if not stamps and (remove or readmit):
        return cluster
    previous = _read_previous(context, trusted)
    for node in previous.nodes if previous else ():
        if node.name in context.fleet.inventory.left_out and node.name not in removed:
            error = context.fleet.inventory.left_out[node.name]
            cause = f"{node.name} is a node of the cluster, so it cannot be left out. {error.cause}"
            raise InputError(cause, f"{error.fix} Or run `gpufab remove {node.name}`.")
    policy = build(cluster, context.fleet, previous, stamps, removed, keeps_settings=bool(remove or readmit))
    if policy != previous:
        serial = max((stamp.serial for stamp in trusted.values()), default=0) + 1
        nodes = [dataclasses.replace(node, since=node.since or serial) for node in policy.nodes]
        policy = dataclasses.replace(policy, serial=serial, written=context.clock.time(), nodes=nodes)
    if previous and _queue_id(previous) != _queue_id(policy):
        advice = "New jobs do not queue behind those that wait now, so stop those and submit them again."
        context.emit(Notice(f"the queue moves from {previous.queue} to {policy.queue}. {advice}", warning=True))
    return dataclasses.replace(cluster, policy_files=files_of(policy))


def read_stamps(cluster: Cluster) -> dict[str, Stamp]:
    """A damaged stamp counts as none, and is written again."""
    stamps = {}
    for node in cluster.nodes:
        with contextlib.suppress(KeyError, GpufabError):
            stamps[node.name] = Stamp.parse(parse_record(node.files[paths.POLICY_STAMP], paths.POLICY_STAMP))
    return stamps


def _read_previous(context: RunContext, stamps: Mapping[str, Stamp]) -> Policy | None:
    for name in policy_sources(stamps):
        try:
            return Policy.parse(context.fleet.sessions[name].call(Call(protocol.Cluster.policy)), name)
        except GpufabError as error:
            context.emit(Notice(f"{name}: cannot read the cluster's policy: {error.cause}", warning=True))
    return None


def files_of(policy: Policy) -> Callable[[str], dict[str, tuple[str, str]]]:
    """A function from a node's name to its files. The stamp is last, so that it never announces a missing policy."""
    # Encoding is slow, so the text that all nodes share is encoded once.
    before, _, after = record_text({**policy.raw(), "node": ""}).partition(f'{_NODE_KEY}""')
    after = common("policy_record", after)
    ids = {node.name: node.id for node in policy.nodes}

    def files(name: str) -> dict[str, tuple[str, str]]:
        stamp = Stamp(name, ids[name], policy.cluster, policy.serial, policy.written, policy.removed)
        fields = {key: value for key, value in vars(stamp).items() if key not in ("removed_serial", "suspended")}
        return {
            paths.POLICY_RECORD: (f"{before}{_NODE_KEY}{json.dumps(name)}", after),
            paths.POLICY_STAMP: (record_text(fields), ""),
        }

    return files


def build(
    cluster: Cluster,
    fleet: Fleet,
    previous: Policy | None,
    stamps: Mapping[str, Stamp],
    removed: Collection[str] = (),
    keeps_settings: bool = False,
) -> Policy:
    """The new policy, under the previous serial. A node outside --limit keeps its settings."""
    earlier = _earlier_entries(cluster.nodes, previous, stamps, removed)
    training = set(fleet.training_nodes())
    names = {node.name for node in cluster.nodes}
    nodes = []
    for node in cluster.nodes:
        old = earlier.get(node.name)
        identity = _identity(node, fleet, old, names)
        if old and (keeps_settings or not node.selected):
            nodes.append(dataclasses.replace(old, **identity))
        else:
            nodes.append(PolicyNode(**identity, **_node_settings(node, fleet, node.name in training)))
    queue = _queue(fleet, nodes, previous)
    basis = previous if previous and keeps_settings else _without_nodes(fleet, previous, nodes[0].id)
    settings = {**basis.settings, "registry_node": cluster.registry_node.name, "train_queue_node": queue}
    removals = _removed_traits(removed, previous, nodes)
    return dataclasses.replace(basis, queue=queue, settings=settings, nodes=nodes, removed=removals)


def _without_nodes(fleet: Fleet, previous: Policy | None, first_id: str) -> Policy:
    return Policy(
        cluster=previous.cluster if previous else first_id,
        serial=previous.serial if previous else 0,
        written=previous.written if previous else 0,
        queue="",
        max_seconds=fleet.first.duration("train_max_time"),
        idle_seconds=fleet.first.duration("train_idle_timeout"),
        settings=model.read_settings(fleet.first, model.CLUSTER_SETTINGS | model.LIMITS | model.DEFAULTS),
        nodes=[],
    )


def _earlier_entries(
    nodes: Sequence[Node], previous: Policy | None, stamps: Mapping[str, Stamp], removed: Collection[str]
) -> dict[str, PolicyNode]:
    """Each node's previous entry. A node that is down or reinstalled has no stamp, but has its name or address."""
    unclaimed = {entry.id: entry for entry in previous.nodes if entry.name not in removed} if previous else {}
    by_name = {entry.name: entry.id for entry in unclaimed.values()}
    by_address = {entry.address: entry.id for entry in unclaimed.values() if entry.address}
    stamped = {name: stamp.id for name, stamp in stamps.items()}
    clues = (
        {name: node_id for name, node_id in stamped.items() if by_name.get(name) == node_id},  # not a copy of its disk
        stamped,
        by_name,
        {node.name: by_address.get(node.address, "") for node in nodes},
    )
    entries: dict[str, PolicyNode] = {}
    for ids in clues:
        for node in nodes:
            if node.name not in entries and ids.get(node.name) in unclaimed:
                entries[node.name] = unclaimed.pop(ids[node.name])
    return entries


def _identity(node: Node, fleet: Fleet, old: PolicyNode | None, names: Collection[str]) -> dict[str, Any]:
    texts = [text for path, text in sorted(node.files.items()) if path.startswith("/etc/ssh/ssh_host_")]
    keys = list(filter(model.is_host_key, (" ".join(text.split()[:2]) for text in texts)))
    if session := fleet.sessions.get(node.name):  # sshd may have its keys elsewhere
        keys = sorted({*keys, session.connection.host_key})
    former_names = [*old.former_names, old.name] if old else []
    naming = {
        "name": node.name,
        "id": old.id if old else hashlib.sha256(repr((node.name, node.address, keys)).encode()).hexdigest()[:16],
        "former_names": [name for name in former_names if name not in names],
        "since": old.since if old else 0,
    }
    if old and not node.known:
        kept = ("address", "port", "login_address", "login_port", "host_keys")
        return naming | {key: getattr(old, key) for key in kept}
    login = fleet.logins[node.name]
    return naming | {
        "address": node.address,
        "port": node.port,
        "login_address": _unless_secret(login.address) if _is_of_use_to_others(login.address) else "",
        "login_port": login.port or node.port,
        "host_keys": keys,
    }


def _unless_secret(text: str) -> str:
    return "" if SECRETS.appear_in(text) else text


@functools.cache
def _is_of_use_to_others(address: str) -> bool:
    """A name without a dot may be an alias in the admin's SSH configuration, and loopback is the admin's tunnel."""
    try:
        return not ipaddress.ip_address(address).is_loopback
    except ValueError:
        return "." in address


def _node_settings(node: Node, fleet: Fleet, takes_jobs: bool) -> dict[str, Any]:
    host = job_host(node.settings)
    settings = model.read_settings(node.settings, model.NODE_SETTINGS)
    return {
        "python": _unless_secret(fleet.logins[node.name].python or ""),
        "takes_jobs": takes_jobs,
        "slots": host.slots,
        "excluded_gpus": list(host.excluded_gpus),
        "settings": {**settings, "site_mounts": model.job_directories(node.settings)},
    }


def _queue_id(policy: Policy) -> str:
    return next(node.id for node in policy.nodes if node.name == policy.queue)


def _queue(fleet: Fleet, nodes: Sequence[PolicyNode], previous: Policy | None) -> str:
    """The queue stays on its node whatever the inventory's order, since waiting jobs have their tickets there."""
    if chosen := fleet.first.text("train_queue_node"):
        if not any(node.name == chosen for node in nodes):
            raise fleet.first.error("train_queue_node", f"is {chosen!r}", "Name a host that stays in the cluster.")
        return chosen
    current = _queue_id(previous) if previous else ""
    return next((node.name for node in nodes if node.id == current), nodes[0].name)


def _removed_traits(
    removed: Collection[str], previous: Policy | None, nodes: Sequence[PolicyNode]
) -> dict[str, Sequence[str]]:
    """Without what a member has too: addresses are reused, and machines from one image may share host keys."""
    known = {**previous.removed, **{node.name: node.traits for node in previous.nodes}} if previous else {}
    in_use = {trait for node in nodes for trait in node.traits}
    return {name: [trait for trait in known.get(name, ()) if trait not in in_use] for name in removed}
