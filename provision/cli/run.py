"""`run`."""

import contextlib
import dataclasses
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from provision.cli import output, verbose
from provision.cli.common import Invocation, connects, count_after_dashes, json_option, limit_option
from provision.cli.ranges import fold
from provision.shared.errors import InputError

if TYPE_CHECKING:
    from provision.ssh.fan_out import Answer


class _Run(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        after_dashes, verbosity = count_after_dashes(args), verbose.count(ctx)
        try:
            rest = super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            ctx.fail(f"{error.option_name} is not a flag of run. A command that has flags goes after --.")
        # Otherwise `run pkill -v NAME` would lose its -v, and do the opposite.
        if len(ctx.params["words"] or ()) > after_dashes and verbose.count(ctx) > verbosity:
            ctx.fail("-v could be a flag of run or of the command. Put the command after --.")
        return rest


@click.command("run", cls=_Run)
@limit_option
@click.option("-b", "--become", "--sudo", "as_root", is_flag=True, help="Run as root instead of the login user.")
@click.option(
    "--timeout",
    metavar="SECONDS",
    type=click.IntRange(1, 7 * 86400),
    help="Kill the command after this long. Default: 60, or later if a package manager is running.",
)
@click.option(
    "--serial", metavar="N", type=click.IntRange(1), help="Run on N nodes at a time, and stop if it fails on one."
)
@click.option("--stream", is_flag=True, help="Show each line as it comes, after its node's name.")
@json_option
@click.argument("words", metavar="-- COMMAND", nargs=-1)
@connects
def run_everywhere(
    invocation: Invocation,
    limit: str | None,
    as_root: bool,
    timeout: int | None,
    serial: int | None,
    stream: bool,
    words: Sequence[str],
) -> int:
    """Run COMMAND on all nodes at once, and show equal outputs once.

    A single word is a shell line, which may use pipes and variables. Several words are a program and its arguments.
    """
    from provision.ssh import Pins
    from provision.ssh.fan_out import group_answers, run_on
    from provision.ssh.fleet import Fleet

    answers: dict[str, Answer] = {}

    def on_answer(answer: "Answer") -> None:
        is_shown = stream and not invocation.as_json
        answers[answer.nodes[0]] = dataclasses.replace(answer, output="", digest="") if is_shown else answer
        if invocation.as_json:
            with contextlib.suppress(BrokenPipeError):
                output.say_json(event="ran", node=answer.nodes[0], **_fields(answer))

    def on_line(node: str, line: str) -> None:
        with contextlib.suppress(BrokenPipeError):
            if invocation.as_json:
                output.say_json(event="line", node=node, text=line)
            else:
                output.say(f"{click.style(f'[{node}]', 'cyan')} {output.plain(line)}")

    with Fleet(invocation.inventory()) as fleet:
        names = [host.name for host in fleet.inventory.select(limit)]
        for warning in fleet.warnings:
            output.warn(warning)
        if removed := Pins(fleet.pins_file).removed.intersection(names):  # a login would give them the passwords
            names = [name for name in names if name not in removed]
            cause = f"the cluster has removed {output.names(sorted(removed))}"
            if not names:
                raise InputError(cause, "Name other hosts, or readmit one with `gpufab trust NODE`.")
            output.warn(f"{cause}, so the command does not run there. Delete removed hosts from the inventory.")
        command = words[0] if len(words) == 1 else shlex.join(words)
        try:
            show_line = on_line if stream else None
            run_on(
                fleet, invocation.access, names, command, as_root, timeout, on_answer, serial=serial, on_line=show_line
            )
        except KeyboardInterrupt:
            _show(group_answers(names, dict(answers)), invocation.as_json, stream)
            raise
    _show(group_answers(names, answers), invocation.as_json, stream)
    return int(any(answer.exit_code != 0 for answer in answers.values()))


def _fields(answer: "Answer") -> dict[str, Any]:
    return {"exit_code": answer.exit_code, "output": answer.output, "error": answer.error, "fix": answer.fix}


def _show(groups: Sequence["Answer"], as_json: bool, was_streamed: bool) -> None:
    with contextlib.suppress(BrokenPipeError):
        if as_json:
            output.say_json(event="run", groups=[{"nodes": group.nodes, **_fields(group)} for group in groups])
            return
        for group in groups:
            _show_group(group, was_streamed)


def _show_group(group: "Answer", was_streamed: bool) -> None:
    nodes = fold(group.nodes)
    if len(group.nodes) > 1:
        nodes += f" ({len(group.nodes)} nodes)"
    heading = output.plain(f"{nodes}: {_status(group, was_streamed)}".rstrip())
    output.say(click.style(heading, "green" if group.exit_code == 0 else "red", bold=True))
    # The text is indented, so that a node's output cannot be mistaken for another node's heading.
    if group.output:
        output.say(output.indent(group.output.replace("\r\n", "\n").replace("\r", "\n")))
    if group.fix:
        output.say(output.indent(f"Next: {group.fix}".replace("\r", "\n")))


def _status(group: "Answer", was_streamed: bool) -> str:
    if group.error:
        return group.error
    if group.exit_code or was_streamed:
        return f"exit {group.exit_code}"
    return "" if group.output else "no output"
