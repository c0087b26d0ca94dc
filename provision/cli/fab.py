"""gpufab's verbs as tasks for Fabric's own `fab`.

Invoke's parser cannot take `-- ARGS`, optional positionals or a bad number without a traceback. So when
`fab` imports this module, each verb's words are removed from its command line, to be parsed as `gpufab` would.
"""

import functools
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click
from fabric.main import program
from invoke.collection import Collection
from invoke.exceptions import Exit, ParseError
from invoke.tasks import Task

from provision.cli.common import Invocation
from provision.cli.main import fail, gpufab, run
from provision.config.access import Access
from provision.shared.errors import InputError
from provision.shared.text import did_you_mean

# Fabric's own flags that may follow a task, with the number of values that each takes.
_FABRIC_FLAGS = {
    **dict.fromkeys(("-i", "--identity", "-S", "--ssh-config", "-t", "--connect-timeout", "-H", "--hosts"), 1),
    **dict.fromkeys(("--prompt-for-login-password", "--prompt-for-sudo-password", "--prompt-for-passphrase"), 0),
}
_LEADING_FLAG = re.compile(r"--json|--inventory|--vault-password-file|--vault-id|--ask-vault-pass|--verbose|-v+")


class Call(NamedTuple):
    verb: str
    words: list[str]  # as they would follow `gpufab`


def _own_options_with_values(command: click.Command) -> set[str]:
    own = [param for param in command.params if isinstance(param, click.Option) and not (param.is_flag or param.count)]
    return {flag for option in own for flag in option.opts}


def _options_with_values(command: click.Command) -> set[str]:
    nested = command.commands.values() if isinstance(command, click.Group) else ()
    return _own_options_with_values(command).union(*map(_options_with_values, nested))


def split(words: Sequence[str]) -> tuple[list[str], list[Call], list[str]]:
    """Return the words for Fabric, each verb with its command line, and the keys that -i names after a verb."""
    for_fabric: list[str] = []
    calls: list[list[str]] = []
    identities: list[str] = []
    inventories: dict[int, list[str]] = {}  # from -i, by the index of the call that it follows
    command = None
    rest = list(words)
    leading = []  # gpufab's own flags, which Fabric does not know, before the first verb
    while rest and _LEADING_FLAG.fullmatch(rest[0].partition("=")[0]):
        leading.append(rest.pop(0))
        if leading[-1] in _own_options_with_values(gpufab) and rest:
            leading.append(rest.pop(0))
    while rest:
        word = rest.pop(0)
        if not word.startswith("-") and not _takes_positionals(command):  # the next task
            command = gpufab.commands.get(word)
            for_fabric.append(word)
            if command:
                calls.append([word])
        elif command is None:
            for_fabric.append(word)
        elif word in ("-i", "--identity") and rest:
            if _is_key(Path(os.path.expanduser(rest[0]))):
                identities.append(rest.pop(0))
            else:
                inventories.setdefault(len(calls) - 1, []).append(f"--inventory={rest.pop(0)}")
        elif word.partition("=")[0] in _FABRIC_FLAGS.keys() - {"-i"}:
            for_fabric.append(word)
            if rest and _FABRIC_FLAGS.get(word):
                for_fabric.append(rest.pop(0))
        else:
            calls[-1].append(word)
            if rest and word in _options_with_values(command):
                calls[-1].append(rest.pop(0))
    if len(inventories) == 1:  # as one of Fabric's own flags, it counts for every verb
        inventories = dict.fromkeys(range(len(calls)), inventories.popitem()[1])
    lines = [Call(own[0], [*leading, *inventories.get(index, ()), *own]) for index, own in enumerate(calls)]
    return for_fabric, lines, identities


def _takes_positionals(command: click.Command | None) -> bool:
    params = command.params if command else []
    return isinstance(command, click.Group) or any(isinstance(param, click.Argument) for param in params)


def _is_key(path: Path) -> bool:
    """As with ssh, -i may name a private key, or the public half of one that is in the agent."""
    try:
        with path.open("rb") as file:
            start = file.read(64).lstrip()
    except OSError:
        return False
    return start.startswith((b"-----BEGIN ", b"PuTTY-User-Key", b"ssh-ed25519 ", b"ssh-rsa ", b"ecdsa-sha2-"))


def _invocation(config: Any, identities: Iterable[str]) -> Invocation:
    connect_kwargs = config.connect_kwargs
    key_files = connect_kwargs.get("key_filename") or []
    paths = dict.fromkeys([*([key_files] if isinstance(key_files, str) else key_files), *identities])
    keys = [path for path in paths if _is_key(Path(os.path.expanduser(path)))]
    inventories = [path for path in paths if path not in keys]
    access = Access(
        key_files=tuple(Path(os.path.expanduser(path)) for path in keys),
        password=connect_kwargs.get("password"),
        sudo_password=config.sudo.password,
        passphrase=connect_kwargs.get("passphrase"),
        ssh_config=program.args["ssh-config"].value,
        timeout=connect_kwargs.get("timeout"),
    )
    return Invocation("fab", inventory_paths=inventories, access=access)


def _may_show_help() -> bool:
    return not _CALLS or bool(program.args["list"].value or program.args["help"].value)


def _task(name: str) -> Task[Any]:
    def body(context: Any) -> None:
        words = _CALLS.pop(0).words if _CALLS and _CALLS[0].verb == name else [name]
        try:
            if program.args.hosts.value:
                raise InputError("gpufab takes its hosts from the inventory, not from -H", "Use --limit.")
            code = run(words, _invocation(context.config, _IDENTITIES))
        except InputError as error:
            code = fail(error, "--json" in words)
        if code:
            raise Exit(code=code)

    body.__name__ = name
    if _may_show_help():  # which needs every verb to be imported
        summary = gpufab.commands[name].get_short_help_str(100)
        body.__doc__ = f"{summary}\n\nFor its flags, see `fab {name} --help`."
    return Task(body, name=name, auto_shortflags=False)


def _parse_tasks_or_explain(parse_tasks: Callable[[], None]) -> None:
    """Explain an unknown word. Only after parsing is it known that the word is not one of the fabfile's own tasks."""
    try:
        parse_tasks()
    except ParseError as error:
        if not (unknown := re.fullmatch("No idea what '([^-].*)' is!", str(error))):
            raise
        suggestion = did_you_mean(unknown[1], program.collection.task_names, cutoff=0.75)
        fix = suggestion or "Nodes are chosen with --limit. `fab --list` shows the verbs."
        input_error = InputError(f"{unknown[1]!r} is neither a verb nor a task of the fabfile", fix)
        raise Exit(code=fail(input_error, "--json" in sys.argv)) from None


def _extract_verb_arguments() -> tuple[list[Call], list[str]]:
    core = getattr(program, "core", None)  # set only while `fab` itself is running
    if core is None:
        return [], []
    core.unparsed, calls, identities = split(core.unparsed)
    program.parse_tasks = functools.partial(_parse_tasks_or_explain, program.parse_tasks)
    if calls and "--" in sys.argv:
        calls[-1].words.extend(sys.argv[sys.argv.index("--") :])  # from argv, since Invoke's copy has lost the quoting
        core.remainder = ""
    return calls, identities


_CALLS, _IDENTITIES = _extract_verb_arguments()
namespace = Collection(*map(_task, gpufab.commands))
