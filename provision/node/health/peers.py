"""Short commands on other nodes, over root's SSH. They run the agent that is installed there, so none is sent."""

from __future__ import annotations

import contextlib
import json
import shlex
from typing import Any, Sequence

from provision.node import channel, timer
from provision.node.health.netcheck import map_in_threads
from provision.shared import process
from provision.shared.errors import GpufabError


def ask(
    names: Sequence[str], arguments: Sequence[str], seconds: float, allow_suspended: bool = False
) -> dict[str, Any]:
    """The JSON line with which each node answers. A node that fails or is too slow is left out."""
    line = shlex.join([timer.PROGRAM, *arguments])

    def ask_one(name: str) -> Any:
        with contextlib.suppress(GpufabError, ValueError):
            result = process.run(channel.remote_shell_argv(name, line, allow_suspended), seconds)
            return json.loads(result.out.strip().rpartition("\n")[2])  # root's shell may print a banner first
        return None

    answers = map_in_threads(ask_one, names, seconds + 1)
    return {name: answer for name, answer in zip(names, answers) if answer is not None}
