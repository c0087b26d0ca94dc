"""The table of verbs. Each is imported when it is first needed, since importing all would slow every command."""

import collections
import functools
import importlib
from typing import Any

import click

from provision.cli import verbose
from provision.cli.completion import add_completers

# Each verb's module in this package, and its click command there.
_VERBS = {
    "init": "inventory:init",
    "inventory": "inventory:inventory",
    "bootstrap": "bootstrap:bootstrap",
    "upload": "upload:upload",
    "train": "train:train",
    "jobs": "jobs:jobs",
    "logs": "jobs:logs",
    "stop": "jobs:stop",
    "wait": "wait:wait",
    "resume": "train:resume",
    "doctor": "doctor:doctor",
    "explain": "explain:explain",
    "status": "status:status",
    "usage": "usage:usage",
    "scaling": "scaling:scaling",
    "burn-in": "burn_in:burn_in",
    "render": "render:render",
    "kubeconfig": "kubeconfig:kubeconfig",
    "shell": "shell:shell",
    "ssh-config": "ssh_config:ssh_config",
    "run": "run:run_everywhere",
    "image": "image:image",
    "cache": "cache:cache",
    "bundle": "bundle:bundle",
    "drain": "drain:drain",
    "upgrade": "maintenance:upgrade",
    "reboot": "maintenance:reboot",
    "release": "release:release",
    "notify": "notify:notify",
    "trust": "membership:trust",
    "remove": "membership:remove",
    "reset": "membership:reset",
    "lab": "lab:lab",
    "completion": "completion:completion",
}


@functools.cache
def _import_verb(name: str) -> click.Command:
    module, _, attribute = _VERBS[name].partition(":")
    command: click.Command = getattr(importlib.import_module(f"provision.cli.{module}"), attribute)
    verbose.add_option(command)
    add_completers(command, name)
    return command


class Verbs(collections.UserDict[str, Any]):
    """The `commands` of a click group."""

    def __init__(self) -> None:
        super().__init__(_VERBS)

    def __getitem__(self, name: str) -> click.Command:
        return _import_verb(name)
