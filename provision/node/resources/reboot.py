"""A reboot. The controller decides when, and waits for the node."""

from __future__ import annotations

import json
from dataclasses import dataclass

from provision.node.machine import Machine
from provision.node.resources.base import Drift, Resource
from provision.shared import process
from provision.shared.errors import Deferred

_LOGIND = ("org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager")


@dataclass(frozen=True)
class Reboot(Resource):
    """A role requests it in the phase `load_driver`, which is planned again with fresh facts once the node is back.

    `reason` completes "the node must reboot". `at_once` nodes may be down together, each for `timeout` seconds.
    """

    reason: str
    timeout: int = 900
    at_once: int = 1

    def label(self) -> str:
        return "reboot"

    def claims(self) -> list[tuple[str, ...]]:
        return []

    def read(self, machine: Machine) -> Drift:
        need = f"the node must reboot {self.reason}"
        machine.defer_if_busy(need, halts=True)
        blocking = [] if machine.run_options.force else inhibitors()
        if blocking:
            fix = "Run again when `systemd-inhibit --list` no longer shows that, or now with --force."
            raise Deferred(f"{need}, but shutdown is inhibited by {', '.join(blocking)}", fix, halts=True)
        return Drift(f"reboot {self.reason}")

    def repair(self, machine: Machine) -> None:
        machine.packager.wait_for_lock(machine.say)  # an unattended upgrade must not be cut short
        self.read(machine)  # a workload may have started during the wait
        start(machine.run_options.force)


def start(force: bool) -> None:
    flags = ["--ignore-inhibitors"] if force else []
    result = process.run(["systemctl", "--no-block", *flags, "reboot"])
    if result.code > 0:  # below 0, the shutdown has already ended systemctl
        result.check("systemctl reboot", "Fix the error above or reboot the node by hand, and run again.")


def inhibitors() -> list[str]:
    """The programs that block a shutdown. Most releases of systemd do not enforce these locks for root."""
    result = process.run(["busctl", "--json=short", "call", *_LOGIND, "ListInhibitors"])
    rows = json.loads(result.out)["data"][0] if result.code == 0 else []
    return [f"{who} ({why})" for what, who, why, mode, *_ in rows if "shutdown" in what and mode.startswith("block")]
