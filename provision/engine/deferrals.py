"""Recording on each node the changes that a run has deferred there, for `status`."""

import contextlib
from collections.abc import Mapping, Sequence

from provision.engine.context import RunContext
from provision.engine.model import Cluster, Node
from provision.engine.roles import Role
from provision.events import Emit, Event, Result
from provision.node.deferrals import RECORD
from provision.shared import disk
from provision.shared.errors import GpufabError
from provision.shared.fan_out import on_each
from provision.shared.protocol.call import Call
from provision.shared.protocol.provisioning import Provisioning

FILES = (RECORD,)


class Deferrals:
    """Wraps a run's `emit`, and collects the results of unfinished work."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._results: dict[str, list[Result]] = {}  # by node

    def __call__(self, event: Event) -> None:
        if isinstance(event, Result) and event.status in ("deferred", "failed", "blocked"):
            self._results.setdefault(event.node, []).append(event)
        self._emit(event)

    def save(self, context: RunContext, cluster: Cluster, roles: Mapping[str, Sequence[Role]]) -> None:
        """Write each node's list. This costs a round trip only where the list has changed."""
        calls = {}
        for node in cluster.nodes:
            if node.selected and node.known and not context.totals[node.name].unreachable:
                before = _read_record(node)
                after = self.updated(node.name, before, [role.name for role in roles[node.name]], node.roles)
                if after != before:
                    calls[node.name] = Call(Provisioning.defer, changes=after)
        # Errors are ignored, because the list is only informational.
        on_each(calls, lambda name: context.fleet.sessions[name].call(calls[name]))

    def updated(
        self, name: str, before: Sequence[Mapping[str, str]], applied: Sequence[str], assigned: Sequence[str]
    ) -> list[Mapping[str, str]]:
        """Return a node's new list. A role that this run skipped or could not finish keeps its entries."""
        results = self._results.get(name, [])
        unfinished = {result.role for result in results if result.status != "deferred"}
        finished = set() if "" in unfinished else set(applied) - unfinished
        current_roles = {*applied, *assigned}
        changes = {
            (entry["role"], entry["resource"]): entry for entry in before if entry["role"] in current_roles - finished
        }
        for result in results:
            if result.status == "deferred":
                entry = {"role": result.role, "resource": result.resource, "message": result.message}
                changes[result.role, result.resource] = entry
        return list(changes.values())


def _read_record(node: Node) -> list[Mapping[str, str]]:
    with contextlib.suppress(KeyError, GpufabError):
        return list(disk.parse_record(node.files[RECORD], RECORD)["changes"])
    return []
