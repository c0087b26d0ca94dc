"""`trust`, `remove` and `reset`: changing the cluster's membership."""

import click

from provision.cli import output
from provision.cli.bootstrap import run_engine
from provision.cli.common import Invocation, connects, json_option, limit_option
from provision.events import Notice


def _name_inventory(invocation: Invocation) -> None:
    """An ansible.cfg, even the one in the home directory, may have chosen a cluster that the user did not expect."""
    message = f"Using the inventory {', '.join(map(str, invocation.inventory().sources))}."
    if invocation.as_json:
        output.say_event(Notice(message))
    else:
        output.say(output.plain(message))


@click.command()
@click.argument("node")
@json_option
@connects
def trust(invocation: Invocation, node: str) -> int:
    """Accept the new host key of a reinstalled NODE, here and on every node, or of a jump host.

    For a member, only this machine's pin changes.
    """
    from provision.engine.bootstrap import Options
    from provision.shared.keys import fingerprint
    from provision.ssh.errors import AdminRequired
    from provision.ssh.fleet import Fleet

    with Fleet(invocation.inventory()) as fleet:
        connector = fleet.connector(invocation.access)
        jump_host = None if node in fleet.logins else connector.jump_host(node)
        if jump_host:
            old_keys, new_key = connector.trust_jump_host(jump_host)
        else:
            with fleet.naming_node_in_errors(node):
                old_keys, new_key = connector.trust_node(node, fleet.logins[node])
    old, new = sorted(map(fingerprint, old_keys)), fingerprint(new_key)
    if invocation.as_json:
        output.say_json(event="trusted", node=node, fingerprint=new, replaced=old)
    else:
        replaced = f", in place of {', '.join(old)}" if old and old != [new] else ""
        output.say(f"Pinned {new} for {node}{replaced}.")
    if jump_host:  # the nodes do not store a jump host's key
        return 0
    try:
        summary = run_engine(invocation, Options(readmit=node), lambda _: invocation.command("bootstrap"))
    except AdminRequired:
        output.warn(f"only this machine's pin was changed. For the nodes, an admin must run `gpufab trust {node}`.")
        return 0
    return int(summary.has_failures)


@click.command()
@click.argument("node")
@click.option("--force", is_flag=True, help="Replace workspaces even if they are in use.")
@json_option
@connects
def remove(invocation: Invocation, node: str, force: bool) -> int:
    """End NODE's access to all other nodes, and its jobs, and rotate the cluster's secrets. NODE may be down."""
    from provision.engine.bootstrap import Options

    _name_inventory(invocation)
    next_step = f"delete {node} from the inventory, if it is still there"
    return int(run_engine(invocation, Options(force=force, remove=node), lambda _: next_step).has_failures)


@click.command()
@limit_option
@click.option(
    "--data",
    is_flag=True,
    help="Also DELETE jobs' outputs and logs, the project directory, users' caches, the registry's images "
    "and Slurm's accounting.",
)
@click.option("--yes", is_flag=True, help="Do not ask for confirmation.")
@click.option("--force", is_flag=True, help="Reset a node that is busy, or that jobs depend on.")
@json_option
@connects
def reset(invocation: Invocation, limit: str | None, data: bool, yes: bool, force: bool) -> int:
    """Remove what gpufab added, and restore the originals. Lists the changes and asks first."""
    from provision.cli.report import Report
    from provision.engine.reset import reset

    def confirm(nodes: list[str]) -> bool:
        report.pause()
        ending = ", and DELETE the data, with all jobs' outputs?" if data else "? Data is kept."
        question = f"Reset {output.names(nodes)}{ending}"
        try:
            confirmed = yes or (not invocation.as_json and click.confirm(question, err=True))
        except click.Abort:
            return False
        if confirmed:
            report.resume(check=False)
        return confirmed

    inventory = invocation.inventory()
    _name_inventory(invocation)
    with Report(invocation.as_json, check=True, diff=False) as report:
        summary = reset(inventory, invocation.access, limit, data, force, confirm, report)
    if summary is None:
        output.say("\nNothing was changed. To reset without being asked, add --yes.", err=True)
        return 1
    report.finish(summary, "")
    return int(summary.has_failures)
