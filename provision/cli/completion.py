"""`completion`, and the completion of nodes and jobs. Click completes the verbs and flags."""

import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import click
from click import shell_completion

from provision.cli import output
from provision.cli.common import Invocation

Completer = Callable[[click.Context, click.Parameter, str], list[str]]

_VARIABLE = "_GPUFAB_COMPLETE"
_TIMEOUT_SECONDS = 10
_PLAIN_WORD = re.compile(r"[\w.@+-]+")


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes verbs, flags, nodes and jobs in a shell.

    For example, add this line to ~/.bashrc: eval "$(gpufab completion bash)"
    """
    script_class = shell_completion.get_completion_class(shell)
    assert script_class
    output.say(script_class(context.find_root().command, {}, "gpufab", _VARIABLE).source())


def _ask(context: click.Context, *words: str) -> dict[str, Any]:
    """A verb's last JSON line, or nothing. It runs without a terminal, so it cannot prompt, and for a limited time."""
    _, *arguments = shlex.split(context.ensure_object(Invocation).command(*words, "--json"))
    env = {name: value for name, value in os.environ.items() if name != _VARIABLE}
    if user := context.params.get("user"):
        env["GPUFAB_USER"] = user
    try:
        done = subprocess.run(
            [sys.executable, sys.argv[0], *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=env,
            timeout=_TIMEOUT_SECONDS,
            start_new_session=True,
        )
        return dict(json.loads(done.stdout.splitlines()[-1]))
    except (OSError, ValueError, IndexError, subprocess.TimeoutExpired):
        return {}


def _starting_with(incomplete: str, words: list[str | None]) -> list[str]:
    plain = [word for word in words if word and _PLAIN_WORD.fullmatch(word)]
    return [word for word in dict.fromkeys(plain) if word.startswith(incomplete)]


def _nodes(context: click.Context, _: click.Parameter, incomplete: str) -> list[str]:
    return _starting_with(incomplete, list(_ask(context, "inventory").get("hosts", ())))


def _patterns(context: click.Context, _: click.Parameter, incomplete: str) -> list[str]:
    """The last term of a list such as `gpu,!node3`."""
    inventory = _ask(context, "inventory")
    head = re.sub(r"[^,:!&]*$", "", incomplete)
    names = [*inventory.get("hosts", ()), *inventory.get("groups", ())]
    return [head + name for name in _starting_with(incomplete.removeprefix(head), names)]


def _jobs(*states: str) -> Completer:
    """The jobs in these states, or all. Ids begin with the date, so their short, unique end is offered too."""

    def complete(context: click.Context, _: click.Parameter, incomplete: str) -> list[str]:
        jobs = [job for job in _ask(context, "jobs").get("jobs", ()) if not states or job["state"] in states]
        words = [word for job in jobs for word in (job["name"], job["id"])]
        if incomplete:
            words += [job["id"].rpartition("-")[2] for job in jobs if job["backend"] == "ssh"]
        return _starting_with(incomplete, words)

    return complete


def _jobs_or_nodes(context: click.Context, parameter: click.Parameter, incomplete: str) -> list[str]:
    return [*_jobs("running")(context, parameter, incomplete), *_nodes(context, parameter, incomplete)]


_ARGUMENTS: dict[str, Completer] = {  # of each verb's first argument
    **dict.fromkeys(("release", "trust", "remove"), _nodes),
    **dict.fromkeys(("logs", "wait", "explain", "jobs fetch", "jobs prune"), _jobs()),
    "drain": _patterns,
    "stop": _jobs("waiting", "running", "lost"),
    "resume": _jobs("failed", "stopped", "lost"),
    "ssh-config": _jobs("running"),
    "shell": _jobs_or_nodes,
}


def add_completers(command: click.Command, verb: str) -> None:
    """Give this command, and all its subcommands, the completion of their nodes and jobs."""
    arguments = [param for param in command.params if isinstance(param, click.Argument)]
    if verb in _ARGUMENTS:
        arguments[0]._custom_shell_complete = _ARGUMENTS[verb]
    for param in command.params:
        if "--limit" in param.opts:
            param._custom_shell_complete = _patterns
    if isinstance(command, click.Group):
        for name, subcommand in command.commands.items():
            add_completers(subcommand, f"{verb} {name}")
