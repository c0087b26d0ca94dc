"""The convergence loop that every resource goes through: read, compare, repair, read again."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any, Mapping, NamedTuple, Sequence

from provision.node import role_code
from provision.node.guard import Guard
from provision.node.machine import Machine
from provision.node.resources.base import Drift, Resource
from provision.node.resources.reboot import Reboot
from provision.node.unit_policy import policy_of
from provision.shared.errors import Deferred, GpufabError, Unknown
from provision.shared.protocol.events import ResourceResult, Status


class Item(NamedTuple):
    role: str
    needs: Sequence[str]
    resource: Resource


class _Outcome(NamedTuple):
    status: Status
    message: str = ""
    fix: str = ""
    diff: str = ""
    halts: bool = False


def serialize(resource: Resource) -> dict[str, Any]:
    """Serialize a resource in the form that `parse` takes."""
    kind = type(resource)
    return {"module": kind.__module__.rpartition(".")[2], "kind": kind.__name__, "fields": vars(resource)}


def parse(items: Sequence[dict[str, Any]]) -> list[Item]:
    code = {item["file"]: item["code"] for item in items if "code" in item}
    return [Item(item["role"], item["needs"], _build_resource(item, code)) for item in items]


def _build_resource(item: dict[str, Any], code: Mapping[str, role_code.RoleCode]) -> Resource:
    try:
        if "file" in item:
            module = role_code.load(**code[item["file"]])
        else:
            module = importlib.import_module(f"provision.node.resources.{item['module']}")
        resource: Resource = getattr(module, item["kind"])(**item["fields"])
    except Exception as error:
        if role_error := role_code.as_failure(error):
            raise role_error from None
        raise
    return resource


def converge(machine: Machine, items: Sequence[Item]) -> bool:
    """Converge each item and send its result. A failure stops its role and the roles that depend on it.

    Returns whether any change will be rolled back unless a new login confirms it.
    """
    machine.clear_cache()
    machine.guard = Guard(machine.run_options.confirm_seconds)
    for item in items:
        item.resource.announce(machine)
    stopped_roles: set[str] = set()
    try:
        for index, item in enumerate(items):
            if machine.link.disconnected.is_set():
                break
            outcome = _converge_item(machine, item) if stopped_roles.isdisjoint(item.needs) else _Outcome("blocked")
            if outcome.status == "failed" or outcome.halts:
                stopped_roles.add(item.role)
            if not machine.run_options.diff:
                outcome = outcome._replace(diff="")
            machine.link.send(_build_result(index, item, outcome))
        _revert_unapplied_networks(machine)
    finally:
        machine.guard.start_countdown()
    return machine.guard.is_armed


def _revert_unapplied_networks(machine: Machine) -> None:
    """Revert network settings whose unit has not restarted, because a login cannot confirm them until it has."""
    for unit in list(machine.guard.units):
        path = policy_of(unit).network_file
        if path and machine.pending_action(unit) == "restart" and machine.guard.has(path):
            machine.revert_unit(unit)


def _build_result(index: int, item: Item, outcome: _Outcome) -> ResourceResult:
    return ResourceResult(
        type="result",
        item=index,
        role=item.role,
        resource=item.resource.label(),
        status=outcome.status,
        message=outcome.message,
        fix=outcome.fix,
        diff=outcome.diff,
        halts=outcome.halts,
    )


def _converge_item(machine: Machine, item: Item) -> _Outcome:
    try:
        return _read_and_repair(machine, item)
    except Deferred as deferral:
        return _Outcome("deferred", message=deferral.cause, fix=deferral.fix, halts=deferral.halts)
    except GpufabError as failure:
        if isinstance(failure, Unknown) and machine.run_options.check:
            return _Outcome("unknown", message=failure.cause)
        status: Status = "warning" if item.resource.is_warn_only() else "failed"
        return _Outcome(status, message=failure.cause, fix=failure.fix)
    except Exception as error:
        if role_error := role_code.as_failure(error):
            return _Outcome("failed", message=role_error.cause, fix=role_error.fix)
        if isinstance(error, OSError):
            return _Outcome("failed", message=str(error), fix="Fix this error on the node and run again.")
        raise


def _read_and_repair(machine: Machine, item: Item) -> _Outcome:
    resource = item.resource
    drift = resource.read(machine)
    if drift is None:
        return _Outcome("ok")
    if not isinstance(drift, Drift):
        cause = f"{type(resource).__name__}.read() returned a {type(drift).__name__}"
        raise GpufabError(cause, "Return None if nothing needs to change, and otherwise a Drift.")
    if machine.run_options.check:
        machine.drifted = True
        return _Outcome("changed", message=drift.summary, diff=drift.diff)
    machine.link.send({"type": "repairing", "role": item.role, "resource": resource.label()})
    entry = {"role": item.role, "resource": resource.label(), "change": drift.summary}
    machine.log(status="began", **entry)  # first, so that even an interrupted change is logged
    status = "not done"
    try:
        resource.repair(machine)
        machine.clear_cache()
        # A reboot cannot be verified here, because only the controller sees it finish.
        remaining = None if isinstance(resource, Reboot) else resource.read(machine)
        if remaining is not None:
            raise GpufabError(
                f"the resource is still wrong after the repair (needs: {remaining.summary})",
                "Look on the node for something that undoes the change.",
            )
        status = "done"
    finally:
        machine.clear_cache()
        with contextlib.suppress(OSError):
            machine.log(status=status, **entry)
    return _Outcome("changed", message=drift.summary, diff=drift.diff)
