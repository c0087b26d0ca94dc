"""The entry point of the installed agent."""

from __future__ import annotations

import importlib
import os
import sys
from typing import Sequence

from provision.shared.errors import GpufabError

# Each is "module:function". The function takes the remaining arguments.
COMMANDS = {
    "tick": "provision.node.timer.tick:run",
    "return-to-service": "provision.node.health.release:by_itself",
    "looks-bad": "provision.node.health.current:answer_peer",
    "drain-orders": "provision.node.health.drain_orders:print_held",
    "apply-drain": "provision.node.health.drain_orders:receive",
    "apply-removals": "provision.node.timer.removals:receive",
    "notify": "provision.node.notifications.service:deliver",
    "notify-boot": "provision.node.notifications.service:record_boot",
    "notify-shutdown": "provision.node.notifications.service:announce_shutdown",
}


def call(target: str, *arguments: str) -> None:
    """Call "module:function". Only what runs is imported, since imports are most of a tick's cost."""
    module, _, function = target.partition(":")
    getattr(importlib.import_module(module), function)(*arguments)


def main(arguments: Sequence[str]) -> int:
    if not arguments or arguments[0] not in COMMANDS:
        sys.stderr.write(f"Give one of these commands: {', '.join(COMMANDS)}.\n")
        return 2
    os.chdir("/")
    os.umask(0o022)
    os.environ.update(
        PATH="/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", HOME="/root", LC_ALL="C.UTF-8"
    )
    os.environ.pop("LANGUAGE", None)
    try:
        call(COMMANDS[arguments[0]], *arguments[1:])
    except GpufabError as error:
        sys.stderr.write(f"{error}\n")
        return 1
    return 0
