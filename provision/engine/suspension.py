"""Nodes that missed a removal. The removed node still has root on them, so the others shut them out as well.

A suspension begins and ends before the roles run, so that they are planned with its outcome.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from provision.engine import membership
from provision.engine.context import RunContext
from provision.engine.model import Cluster, Node
from provision.events import Notice, Result
from provision.node import removed
from provision.node.converge import serialize
from provision.node.resources.base import Resource
from provision.node.resources.commands import KeyPair
from provision.node.resources.files import File
from provision.node.resources.removal import RevokedKeys, RevokedPeers
from provision.shared import paths
from provision.shared.disk import parse_record, record_text
from provision.shared.protocol.call import Call
from provision.shared.protocol.events import ResourceResult
from provision.shared.protocol.provisioning import Provisioning
from provision.shared.text import inflect, list_some

_ROLE = "remove"  # as the results are labelled


def update(cluster: Cluster, context: RunContext, files: list[str], *, is_removal: bool, is_whole: bool) -> Cluster:
    """Revoke the keys, suspend the nodes that a removal does not reach, and reinstate those that are back.

    Only a run that `is_whole`, without --limit and --roles, can give all nodes a reinstated node's new key.
    """
    if not cluster.removed_record:
        return cluster
    record = parse_record(cluster.removed_record, paths.REMOVED_RECORD)
    cluster = membership.with_record(cluster, record)  # a readmitted node's key has only just been read
    answering = [node for node in cluster.nodes if node.known]
    returned = [node for node in answering if node.name in cluster.suspended and is_whole]
    due = [node for node in (answering if is_removal else returned) if membership.root_keys(node)]
    members = [node for node in due if node.name not in cluster.suspended]
    keys = membership.accepted_keys(context, members)
    if is_removal and due:
        record = _suspend(record, _absent(cluster, keys, members).difference(record["nodes"]), keys, members)
    updated = _revoke(cluster, context, files, record, due, writes_record=is_removal)
    failed = _names(due) - _names(updated)
    if is_removal and updated:
        record = _suspend(record, failed, keys, [node for node in members if node.name not in failed])
    record = _reinstate(record, _replace_keys(context, files, [node for node in returned if node.name not in failed]))
    cluster = membership.with_record(cluster, record)
    if names := sorted(cluster.suspended):
        context.emit(
            Notice(
                f"{list_some(names)} missed a removal, and {inflect(len(names), 'is', 'are')} suspended: out of use, "
                "and refused by the other nodes, until reached by a bootstrap without --limit and --roles.",
                warning=True,
            )
        )
    return cluster


def _names(nodes: Sequence[Node]) -> set[str]:
    return {node.name for node in nodes}


def _absent(cluster: Cluster, keys: Mapping[str, set[str]], members: Sequence[Node]) -> set[str]:
    """The nodes that are down, and those that the inventory lacks, unless it has them under a new name."""
    in_use = _keys_of(members)
    unlisted = {name for name in keys.keys() - _names(cluster.nodes) if keys[name] - in_use}
    return unlisted.union(node.name for node in cluster.nodes if not node.known)


def _keys_of(nodes: Sequence[Node]) -> set[str]:
    return {key for node in nodes for key in membership.root_keys(node)}


def _suspend(
    record: dict[str, Any], names: Collection[str], keys: Mapping[str, set[str]], members: Sequence[Node]
) -> dict[str, Any]:
    """A key that one of the `members` has too, as on a cloned disk, stays accepted."""
    suspended = record.get("suspended", {})
    in_use = _keys_of(members)
    added = {name: sorted(keys.get(name, set()) - in_use) for name in names if name not in suspended}
    return {**record, "serial": record["serial"] + 1, "suspended": suspended | added} if added else record


def _reinstate(record: dict[str, Any], old_keys: Mapping[str, set[str]]) -> dict[str, Any]:
    """`old_keys` are those of the nodes to reinstate. They identify a node that was suspended under another name."""
    replaced = {key for keys in old_keys.values() for key in keys}
    names = [name for name, keys in record.get("suspended", {}).items() if name in old_keys or replaced & set(keys)]
    if not names:
        return record
    return {**membership.without_suspensions(record, names), "serial": record["serial"] + 1}


def _revoke(
    cluster: Cluster,
    context: RunContext,
    files: list[str],
    record: Mapping[str, Any],
    nodes: Sequence[Node],
    writes_record: bool,
) -> list[Node]:
    """Returns the nodes on which the revoked keys now give no access."""
    # The record is first, since it is then all that an interrupted `remove` can learn the keys from.
    first: list[Resource] = [File(paths.REMOVED_RECORD, record_text(record))] if writes_record else []
    first.append(RevokedKeys(paths.ROOT_AUTHORIZED_KEYS, removed.revoked_keys(record)))
    nodes = _apply(context, files, nodes, lambda _: first)
    # Only now, so that no coordinator restarts a job on the removed node.
    sessions = RevokedPeers.of(record, _names(cluster.nodes))
    return _apply(context, files, nodes, lambda _: [sessions])


def _replace_keys(context: RunContext, files: list[str], nodes: Sequence[Node]) -> dict[str, set[str]]:
    """The removed node could have copied these nodes' keys. Returns the old ones of each node that has a new one."""
    old_keys = {node.name: membership.root_keys(node) for node in nodes}
    resources = [File(membership.ROOT_KEY, None, secret=True), KeyPair(membership.ROOT_KEY)]
    # A reinstalled node has no key yet, and may lack ssh-keygen.
    replaced = _apply(context, files, nodes, lambda node: resources if old_keys[node.name] else [])
    return {node.name: old_keys[node.name] for node in replaced}


def _apply(
    context: RunContext, files: list[str], nodes: Sequence[Node], resources_of: Callable[[Node], Sequence[Resource]]
) -> list[Node]:
    """Returns the nodes on which all the resources have converged."""
    by_name = {node.name: node for node in nodes}

    def converge(name: str) -> bool:
        items = [{"role": _ROLE, "needs": [_ROLE], **serialize(resource)} for resource in resources_of(by_name[name])]
        statuses = []

        def report(result: ResourceResult) -> None:
            status = result["status"]
            statuses.append(status)
            context.add(Result(name, _ROLE, result["resource"], status, result["message"], result["fix"]))

        by_name[name].files = context.apply(name, Call(Provisioning.converge, items=items, files=files), report)[
            "files"
        ]
        return len(statuses) == len(items) and all(status in ("ok", "changed") for status in statuses)

    converged = context.on_each(by_name, converge)
    return [node for node in nodes if converged.get(node.name)]
