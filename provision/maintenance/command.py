"""Connecting to the cluster, and running the roll."""

import functools

from provision.config.access import Access
from provision.config.inventory import Inventory
from provision.engine import bootstrap, membership
from provision.engine.context import RunContext
from provision.events import Emit, Summary
from provision.maintenance.moving import move
from provision.maintenance.nodes import Nodes
from provision.maintenance.options import Options
from provision.maintenance.roll import Roll
from provision.ssh.fleet import Fleet


def maintain(inventory: Inventory, access: Access, options: Options, emit: Emit) -> Summary:
    with Fleet(inventory) as fleet:
        batch_size = options.serial or fleet.first.number("driver_reboot_batch", 1)
        cluster = bootstrap.describe(fleet, bootstrap.Options(options.limit))
        selected = [node.name for node in cluster.nodes if node.selected]
        # Two rolls with different limits could take down most of a job's witnesses, and end each other's drains.
        context = RunContext(fleet, access, selected, emit, check=options.check, locks_all=True)
        bootstrap.gather_members(context, cluster, list(membership.FILES))
        cluster = membership.update(cluster, context, remove="", readmit="")
        roll = Roll(context, Nodes(context, cluster), options, functools.partial(move, inventory, access, emit))
        reachable = [node.name for node in cluster.nodes if node.known]
        if options.abort:
            roll.abort(reachable)
        else:
            roll.run(reachable, batch_size)
        return context.summary()
