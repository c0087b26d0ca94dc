"""The handler of the requests that read and change this node's configuration."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import TYPE_CHECKING, Any, Mapping, Sequence

from provision.node import agent_archive, facts, guard, lock
from provision.node.link import Link
from provision.node.state import State
from provision.node.system import boot
from provision.node.usage import LEDGER_DIRECTORY
from provision.shared import disk, paths, wire
from provision.shared.errors import GpufabError
from provision.shared.protocol.provisioning import (
    Applied,
    Converged,
    Dependents,
    HeldImages,
    NodeState,
    Probed,
    Provisioning,
    RunSettings,
)

if TYPE_CHECKING:
    from provision.node.machine import Machine


class Requests(Provisioning):
    """Imports are late because every module is compiled on arrival."""

    _machine: Machine  # set by the `facts` request

    def __init__(self, link: Link, ssh_connection: str, cleanup: contextlib.ExitStack) -> None:
        self._link = link
        self._cleanup = cleanup
        self._ssh_connection = ssh_connection

    @functools.cached_property
    def _facts(self) -> dict[str, Any]:
        from provision.node.slurm import membership as slurm
        from provision.node.system import rdma

        gathered = facts.gather(self._ssh_connection)
        gathered["rdma"] = rdma.survey(gathered)
        gathered["slurm_install"] = slurm.survey()
        gathered["boot_id"] = boot.boot_id()
        gathered["ssh_client"] = self._ssh_connection.partition(" ")[0]
        if not gathered["gpu_buses"]:
            return {**gathered, "driver": {}}
        from provision.node.system import driver

        return {**gathered, "driver": driver.survey(gathered, State())}

    def facts(self, files: Sequence[str], run_options: RunSettings, timeout: int) -> NodeState:
        from provision.node.machine import Machine, RunOptions

        self._link.heartbeat_interval_seconds = timeout / wire.HEARTBEATS_PER_TIMEOUT
        if run_options["operator"]:
            self._cleanup.enter_context(lock.take(self._link, run_options["operator"], timeout))
            self._cleanup.callback(_copy_usage_if_nodes_changed, _policy_nodes())
            if self.undo():
                self._link.send({"type": "notice", "text": "undid a change that an interrupted run had not confirmed"})
        self._machine = Machine(self._link, State(), self._facts, RunOptions(**run_options))
        return {"facts": self._facts, "files": facts.read_files(files)}

    def survey(self) -> dict[str, Any]:
        del self._facts
        self._machine.facts = self._facts
        return self._facts

    def has_booted(self, since: str) -> bool:
        is_new = boot.boot_id() != since
        if is_new:
            boot.wait_until_booted()
        return is_new

    def converge(self, items: list[dict[str, Any]], files: Sequence[str]) -> Converged:
        from provision.node import common_values
        from provision.node.converge import converge, parse
        from provision.node.sources import overrides

        common_values.fill_in(items, self._link, may_write=not self._machine.run_options.check)
        batch = overrides.without_bundled(self._machine, parse(items))
        overrides.adopt_proxy([item.resource for item in batch])
        guarded = converge(self._machine, batch)
        if self._machine.run_options.operator:  # only a run that has the lock may write
            agent_archive.update_cache()
        return {"guarded": guarded, "files": facts.read_files(files)}

    def probe(self, items: list[dict[str, Any]]) -> Probed:
        from provision.node.converge import parse

        machine, batch = self._machine, parse(items)
        for item in batch:
            item.resource.announce(machine)
        with contextlib.suppress(GpufabError):  # the probe reports it again, with the resource's name
            if not any(item.resource.may_download(machine) for item in batch):
                return {"guarded": False, "problems": []}
        from provision.node.sources import probe

        return {"guarded": False, "problems": probe.problems(machine, batch)}

    def relay_layer(self, directory: str, digest: str, offset: int) -> None:
        from provision.node.images.transfer import spool

        self._link.expect_heartbeats(float("inf"), lambda: None)
        for chunk in spool.follow(directory, digest, offset):
            self._link.send_data(chunk)

    def collect_packages(self, items: list[dict[str, Any]]) -> None:
        from provision.node.converge import parse
        from provision.node.sources import collect

        collect.packages(self._machine, [item.resource for item in parse(items)])

    def collect_image(self, name: str, source: Mapping[str, Any]) -> None:
        from provision.node.sources import collect

        collect.image(self._machine, name, source)

    def collect_archive(self, url: str) -> None:
        from provision.node.sources.archives import download

        for chunk in download(url):
            self._link.send_data(chunk)

    def defer(self, changes: Sequence[Mapping[str, str]]) -> None:
        from provision.node import deferrals

        deferrals.save(changes)

    def confirm(self) -> bool:
        return guard.confirm()

    def undo(self) -> bool:
        return guard.undo()

    def reset(self, data: bool, check: bool) -> Applied:
        from provision.node import reset
        from provision.node.converge import converge

        self._machine.run_options = self._machine.run_options._replace(check=check)
        return {"guarded": converge(self._machine, reset.items(self._machine, data))}

    def dependents(self) -> Dependents:
        from provision.node import dependents

        return dependents.report()

    def forget(self) -> None:
        from provision.node import reset

        reset.forget(self._machine)

    def needed_images(self) -> list[str]:
        from provision.node.images import prune

        return prune.needed()

    def prune(self, keep: list[str], registry_too: bool) -> Applied:
        from provision.node.converge import converge
        from provision.node.images import prune

        return {"guarded": converge(self._machine, prune.items(keep, registry_too))}

    def images(self) -> HeldImages:
        from provision.node.images import records

        return records.held()


def _policy_nodes() -> list[Any]:
    with contextlib.suppress(GpufabError):  # bootstrap replaces a damaged file
        return list(disk.read_record(paths.POLICY_RECORD).get("nodes", ()))
    return []


def _copy_usage_if_nodes_changed(before: list[Any]) -> None:
    """The history of a reinstalled, renamed or removed node must regain its copies, even if no job runs."""
    if _policy_nodes() not in (before, []) and os.path.isdir(LEDGER_DIRECTORY):
        from provision.node.jobs import units

        with contextlib.suppress(OSError):
            disk.write(units.copy_request_file(), "")
            units.start_ledger()
