"""`bootstrap`."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from provision.cli import backend
from provision.cli.common import Invocation, connects, json_option, limit_option
from provision.events import Summary

if TYPE_CHECKING:
    from provision.engine.bootstrap import Options
    from provision.offline.bundle_file import Bundle


def run_engine(invocation: Invocation, options: "Options", next_step: Callable[[Summary], str]) -> Summary:
    from provision.cli.report import Report
    from provision.engine.bootstrap import bootstrap

    inventory = invocation.inventory()
    with Report(invocation.as_json, options.check, options.diff) as report:
        summary = bootstrap(inventory, invocation.access, options, report)
    report.finish(summary, next_step(summary))
    return summary


def train_command(invocation: Invocation, summary: Summary, *flags: str) -> str:
    if backend.has_kubernetes_role(invocation):
        return invocation.command("train", "--backend", "kubernetes", *flags)
    # A new image is not in Slurm until the next bootstrap.
    if backend.has_slurm_role(invocation) and not (summary.slots or flags):
        return invocation.command("train", "--backend", "slurm")
    if summary.slots:
        return invocation.command("train", "--np", str(summary.slots), *flags)
    if flags:  # an image's, whose publisher may be a member with no slots in their inventory
        return invocation.command("train", *flags)
    return f"no GPU was found, so set `slots: 2` in the inventory, then {invocation.command('train', '--np', '2')}"


@click.command()
@click.option("--check", is_flag=True, help="Show what would change, and write nothing.")
@click.option("--diff", is_flag=True, help="Show changes to files line by line.")
@limit_option
@click.option("--roles", metavar="A,B", default="", help="Only these roles.")
@click.option("--bundle", metavar="FILE", help="Take all packages and images from this file, made by `bundle`.")
@click.option("--reboot", is_flag=True, help="Do a rolling reboot of the nodes whose driver needs one.")
@click.option("--force", is_flag=True, help="Apply changes that would be deferred on a busy node.")
@click.option("--fail-on-change", is_flag=True, help="Exit 1 if anything changed, or would change with --check.")
@json_option
@connects
def bootstrap(
    invocation: Invocation,
    check: bool,
    diff: bool,
    limit: str | None,
    roles: str,
    bundle: str | None,
    reboot: bool,
    force: bool,
    fail_on_change: bool,
) -> int:
    """Provision every node for training, starting from only SSH access."""
    from provision.engine.bootstrap import Options

    def open_bundle(path: str) -> "Bundle":
        from provision.offline.bundle_file import Bundle

        return Bundle(Path(os.path.expanduser(path)))

    def next_step(summary: Summary) -> str:
        if (check and summary.has_drift) or summary.awaiting_reboot:
            flags = {"--limit": limit, "--roles": roles, "--bundle": bundle}
            words = [word for flag, value in flags.items() if value for word in (flag, value)]
            if reboot or summary.awaiting_reboot:
                words.append("--reboot")
            return invocation.command("bootstrap", *words)
        if not summary.slots and any(totals.deferred for totals in summary.nodes.values()):
            return "resolve the deferred changes, and run the same command again"
        if limit and not roles and not summary.slots:  # the training nodes may be outside the limit
            return invocation.command("train")
        return invocation.command("bootstrap") if roles else train_command(invocation, summary)

    opener = None if bundle is None else functools.partial(open_bundle, bundle)
    options = Options(
        limit,
        roles.replace(",", " ").split(),
        check=check,
        force=force,
        diff=diff,
        open_bundle=opener,
        reboot=reboot,
    )
    summary = run_engine(invocation, options, next_step)
    return int(summary.has_failures or (fail_on_change and summary.has_drift))
