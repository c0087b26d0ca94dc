"""`drain`."""

from collections.abc import Mapping, Sequence
from typing import Any

import click

from provision.cli import output
from provision.cli.common import Invocation, connects, json_option
from provision.cli.ranges import fold
from provision.config import schema
from provision.shared.errors import GpufabError, InputError
from provision.shared.text import format_duration, inflect

_TIMED_OUT = 124


@click.command()
@click.argument("patterns", metavar="NODE...", nargs=-1, required=True)
@click.option("--reason", metavar="TEXT", default="", help="Shown to users whose jobs find too few slots.")
@click.option("--undo", is_flag=True, help="Let the nodes take jobs again.")
@click.option("--wait", is_flag=True, help="Return when no job runs on them any more.")
@click.option("--timeout", metavar="DURATION", help="With --wait: give up after this long, and exit with 124.")
@json_option
@connects
def drain(
    invocation: Invocation, patterns: Sequence[str], reason: str, undo: bool, wait: bool, timeout: str | None
) -> int:
    """For admins: keep all new jobs off each NODE, even if it is down now. Jobs that are running there continue.

    NODE may be a group or a pattern, as in --limit.
    """
    from provision.cli.job_view import viewer
    from provision.jobs.ssh import manage
    from provision.jobs.ssh.client import connect

    if wait and undo:
        raise InputError("--wait and --undo cannot be combined", "Give one of them.")
    if timeout is not None and not wait:
        raise InputError("--timeout needs --wait", "Add --wait.")
    seconds = None if timeout is None else schema.parse_at("--timeout", schema.duration(), timeout)
    with connect(invocation.inventory(), invocation.access, viewer(invocation)) as client:
        results, errors = manage.drain_all(client, patterns, reason, undo)
        _show(invocation, results, undo)
        if errors:
            causes = "\n".join(error.cause for error in errors.values())
            raise GpufabError(causes, next(iter(errors.values())).fix)
        if not wait:
            return 0
        if down := [node for node, result in results.items() if result["held_by"]]:
            output.warn(f"not waiting for {fold(down)}, which cannot be reached")
        busy = manage.wait_until_idle(client, [node for node in results if node not in down], seconds)
    if invocation.as_json:
        output.say_json(event="drain_wait", busy=busy, unreachable=down)
    elif busy:
        output.say(f"After {format_duration(seconds or 0)}, jobs still run on {fold(busy)}.")
    elif len(down) < len(results):
        output.say(f"No job is running on {fold(node for node in results if node not in down)}.")
    return _TIMED_OUT if busy else int(bool(down))


def _show(invocation: Invocation, results: Mapping[str, Mapping[str, Any]], undo: bool) -> None:
    if invocation.as_json:
        for node, result in results.items():
            output.say_json(event="drain", node=node, drained=not undo, jobs=result["jobs"], held_by=result["held_by"])
        return
    effect = "jobs again" if undo else "no new jobs"
    for node, result in results.items():
        if holders := output.names(result["held_by"], 3):
            output.say(f"{node} cannot be reached. When it is back, it takes {effect}. The order is kept on {holders}.")
    reached = [node for node, result in results.items() if not result["held_by"]]
    if not reached:
        return
    sentence = f"{fold(reached)} {inflect(len(reached), 'takes', 'take')} {effect}."
    if undo:
        output.say(sentence)
        return
    running = sorted({job for node in reached for job in results[node]["jobs"]})
    still = f"Still running there: {', '.join(running)}." if running else "No job is running there."
    output.say(f"{sentence} {still}\nTo undo: {invocation.command('drain', *results, '--undo')}")
