"""`upgrade` and `reboot`."""

from collections.abc import Callable
from typing import Any

import click

from provision.cli.common import Invocation, connects, json_option, limit_option
from provision.config import schema
from provision.shared.errors import InputError

_OPTIONS = (
    click.option("--check", is_flag=True, help="Show what would be done and waited for, and change nothing."),
    limit_option,
    click.option(
        "--serial",
        metavar="N",
        type=click.IntRange(1),
        help="Take this many nodes at a time. Default: driver_reboot_batch.",
    ),
    click.option("--move", is_flag=True, help="Stop the jobs that allow restarts, and resume them on other nodes."),
    click.option("--timeout", metavar="DURATION", help="Give up if a batch has waited this long, such as 2h."),
    click.option("--force", is_flag=True, help="Wait only for jobs, and not for other containers or GPU processes."),
    click.option("--abort", is_flag=True, help="End the drains that an unfinished run has left, without any check."),
    json_option,
    connects,
)


def _roll_options(verb: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(_OPTIONS):
        verb = option(verb)
    return verb


@click.command()
@_roll_options
def upgrade(invocation: Invocation, **flags: Any) -> int:
    """For admins: upgrade the nodes' packages in turn, without failing a job, and reboot those that need it."""
    return _roll(invocation, with_packages=True, **flags)


@click.command()
@_roll_options
def reboot(invocation: Invocation, **flags: Any) -> int:
    """For admins: reboot the nodes in turn, without failing a job."""
    return _roll(invocation, with_packages=False, **flags)


def _roll(invocation: Invocation, timeout: str | None, **flags: Any) -> int:
    from provision.cli.report import Report
    from provision.maintenance.command import maintain
    from provision.maintenance.options import Options

    seconds = None if timeout is None else schema.parse_at("--timeout", schema.duration(), timeout)
    options = Options(timeout=seconds, **flags)
    if options.check and options.abort:
        raise InputError("--check and --abort cannot be combined", "--check alone shows which nodes are unfinished.")
    inventory = invocation.inventory()
    with Report(invocation.as_json, options.check, diff=False) as report:
        summary = maintain(inventory, invocation.access, options, report)
    is_pending = options.check and any(totals.changed or totals.unknown for totals in summary.nodes.values())
    report.finish(summary, "run the same command without --check" if is_pending else "")
    return int(summary.has_failures)
