"""The node's firewall, where it has one, opened to the other nodes."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Sequence

from provision.node.machine import Machine
from provision.node.resources.base import Drift, Resource
from provision.node.resources.peers import Peers, addresses_of, with_remembered
from provision.node.system import firewalls
from provision.shared import process
from provision.shared.errors import GpufabError
from provision.shared.text import list_some

_MAX_NAMED = 16


@dataclass(frozen=True)
class FirewallPeers(Resource):
    """An active ufw or firewalld allows all traffic from `peers`, which maps each node to its addresses.

    Peers that are `down` keep their previous addresses. No firewall is turned on or off.
    The peer named `own` is left out, so that all nodes can be given the same mapping.
    """

    peers: Peers
    down: Sequence[str] = ()
    own: str = ""

    def label(self) -> str:
        return "firewall"

    def is_warn_only(self) -> bool:
        return True  # the node's own rules may be enough, and the login between nodes is tested anyway

    def announce(self, machine: Machine) -> None:
        machine.expect(units=["firewalld"] if os.path.isdir("/etc/firewalld") else [])

    def _peers(self, machine: Machine) -> Peers:
        others = {name: addresses for name, addresses in self.peers.items() if name != self.own}
        return with_remembered(others, self.down, machine.state.get("firewall", "peers"))

    def _surveys(self, machine: Machine) -> list[firewalls.Survey]:
        addresses = addresses_of(self._peers(machine))
        is_running = os.path.isdir("/etc/firewalld") and machine.unit("firewalld")["ActiveState"] == "active"
        return [firewalls.ufw(addresses), firewalls.firewalld(addresses, is_running)]

    def read(self, machine: Machine) -> Drift | None:
        surveys = self._surveys(machine)
        if not machine.run_options.check and any(survey.is_active for survey in surveys):
            machine.state.put("firewall", "peers", self._peers(machine) or None)
        steps = []
        for survey in surveys:
            opened = sorted({change.address for change in survey.changes if change.opens})
            closed = sorted({change.address for change in survey.changes}.difference(opened))
            if opened:
                steps.append(f"open {survey.name} to {list_some(opened, _MAX_NAMED)}")
            if closed:
                steps.append(f"close {survey.name} to {list_some(closed, _MAX_NAMED)}")
        if steps:
            return Drift("; ".join(steps))
        for survey in surveys:
            if survey.denied:
                raise GpufabError(
                    f"an existing {survey.name} rule blocks {', '.join(survey.denied)}",
                    "Jobs need the nodes to reach each other. Delete that rule, and run again.",
                )
        return None

    def repair(self, machine: Machine) -> None:
        for survey in self._surveys(machine):
            # The operator may be connected from an address that will be blocked.
            machine.guard.add_commands(
                [change.undo for change in survey.changes if survey.is_active and not change.opens]
            )
            for argv in firewalls.commands(survey.changes):
                process.run(argv).check(
                    argv[0], "Fix the error above, or set `hosts_open_firewall: false` and open the firewall yourself."
                )
