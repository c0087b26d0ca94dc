"""A whole bootstrap: check the input, gather facts, check the plan, and only then change anything."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence

from provision.config.access import Access
from provision.config.facts.model import Facts, address_of
from provision.config.inventory import Inventory
from provision.config.slots import max_ranks
from provision.engine import deferrals, first_python, membership, policy, support, suspension
from provision.engine.bundle import Bundle
from provision.engine.context import RunContext
from provision.engine.image_sources import ImageSources
from provision.engine.model import Cluster, Node
from provision.engine.phases import Phase
from provision.engine.plan import Step, check_conflicts, plan
from provision.engine.removal import Removal
from provision.engine.roles import Role, RoleLoader, report_role_errors
from provision.engine.runner import run_phases
from provision.engine.source_check import verify_sources
from provision.events import Emit, Notice, Result, Summary
from provision.node.resources.base import Resource
from provision.shared.errors import GpufabError, InputError
from provision.shared.protocol.provisioning import NodeState
from provision.ssh.fleet import Fleet, is_routable


@dataclasses.dataclass(frozen=True)
class Options:
    limit: str | None = None
    roles: Sequence[str] = ()  # apply only these, and only where cluster_roles lists them
    check: bool = False
    force: bool = False
    diff: bool = False  # whether results have the changes to files, line by line
    arguments: Mapping[str, str] = dataclasses.field(default_factory=dict)  # for the roles, as `cluster.arguments`
    image_include: Sequence[str] = ()  # patterns of --include, for a build context
    remove: str = ""  # a node whose keys are to be revoked
    readmit: str = ""  # a removed node to trust again
    open_bundle: Callable[[], Bundle] | None = None  # where all packages and images come from
    reboot: bool = False


def bootstrap(inventory: Inventory, access: Access, options: Options, emit: Emit) -> Summary:
    if inventory.vault_error:  # a run without those variables would undo what they had set up
        raise inventory.vault_error
    role_loader = RoleLoader(inventory.path.parent)
    recorder = deferrals.Deferrals(emit)
    emit = recorder
    with Fleet(inventory) as fleet:
        cluster = describe(fleet, options, emit)
        training_nodes = fleet.training_nodes()
        roles = choose_roles(role_loader, fleet, cluster, options)
        phases = phases_of(role_loader, cluster)
        files = files_to_read(role_loader, cluster)
        selected = [node.name for node in cluster.nodes if node.selected]
        python_for = functools.partial(first_python.archive, role_loader, cluster)
        context = RunContext(
            fleet,
            access,
            selected,
            emit,
            check=options.check,
            force=options.force,
            diff=options.diff,
            python_for=python_for,
        )
        skipped = gather_members(context, cluster, files)
        membership.require_same_registry_node(cluster)
        cluster = membership.update(cluster, context, options.remove, options.readmit)
        gather_facts(context, cluster, files, skipped)  # those that have been readmitted
        cluster = policy.update(cluster, context, options.remove, options.readmit)
        removal = Removal(context, cluster, options.remove) if options.remove else None
        is_whole = not (options.limit or options.roles)
        cluster = suspension.update(cluster, context, files, is_removal=bool(removal), is_whole=is_whole)
        has_registry = any(role.serves_images for role in role_loader.of_node(cluster.registry_node.roles, ""))
        execute(context, cluster, phases, roles, files=files, options=options, has_registry=has_registry)
        if removal:
            removal.finish()
        if not options.check:
            recorder.save(context, cluster, roles)
        healthy = {
            node.name: node for node in cluster.nodes if node.selected and node.known and context.is_healthy(node.name)
        }
        ready = [healthy[name] for name in training_nodes if name in healthy]
        return context.summary(max_ranks((node.settings, node.facts) for node in ready))


def gather_members(context: RunContext, cluster: Cluster, files: list[str]) -> set[str]:
    """Gather the facts of all nodes that have not been removed. Returns the names of the others.

    The registry's node is asked first, since a login would give a removed node the operator's passwords.
    """
    others = {node.name for node in cluster.nodes if node is not cluster.registry_node}
    context.fleet.log_in_early(context.connector, others)
    gather_facts(context, cluster, files, {cluster.registry_node.name})
    skipped = membership.distrusted(cluster) - {cluster.registry_node.name}
    gather_facts(context, cluster, files, others - skipped)
    return skipped


def files_to_read(role_loader: RoleLoader, cluster: Cluster) -> list[str]:
    role_names = list({name for node in cluster.nodes for name in node.roles})
    return sorted(
        {*membership.FILES, *deferrals.FILES}.union(*(role.files for role in role_loader.of_node(role_names, "")))
    )


def phases_of(role_loader: RoleLoader, cluster: Cluster) -> tuple[Phase, ...]:
    return role_loader.phases(name for node in cluster.nodes for name in node.roles)


def execute(
    context: RunContext,
    cluster: Cluster,
    phases: Sequence[Phase],
    roles: Mapping[str, list[Role]],
    *,
    files: list[str],
    options: Options,
    has_registry: bool = False,
) -> None:
    """Take the selected nodes through the phases, except those whose sources do not work."""
    cluster = cluster.remembering()
    reachable = {node.name: node for node in cluster.nodes if node.selected and node.known}
    steps: dict[str, list[Step]] = {name: [] for name in reachable}
    plans: dict[str, dict[str, list[Resource]]] = {name: {} for name in reachable}
    for name, node in reachable.items():
        for phase in phases:
            if any(role.function(phase.name) for role in roles[name]):
                planned = plan(phase.name, roles[name], cluster, node)
                steps[name] += planned
                plans[name][phase.name] = [step.item for step in planned if isinstance(step.item, Resource)]
        check_conflicts(name, steps[name])
    has_sources = context.on_each(
        reachable, lambda name: verify_sources(context, cluster, reachable[name], steps[name], options.check)
    )
    active = {name: plans[name] for name in reachable if has_sources.get(name)}
    if has_sources.get(cluster.registry_node.name) is False and has_registry:
        cause = f"the node was not changed, because the registry node {cluster.registry_node.name} cannot download"
        for name in active:
            context.add(Result(name, "", "", "blocked", cause, "Fix the registry node's sources and run again."))
        return
    for name in reachable.keys() - active.keys():
        reachable[name].stopped.update(reachable[name].roles)
    run_phases(context, cluster, phases, roles, active, files=files, check=options.check, reboot=options.reboot)


def describe(fleet: Fleet, options: Options, emit: Emit = lambda _: None) -> Cluster:
    """Build the cluster model from the inventory alone, without connecting."""
    selected = {host.name for host in fleet.inventory.select(options.limit)}
    nodes = {}
    for name, settings in fleet.settings.items():
        if name == options.remove:
            continue
        login = fleet.logins[name]
        address = settings.text("cluster_address") or (login.address if is_routable(login.address) else "")
        roles = tuple(dict.fromkeys(settings.words("cluster_roles")))
        nodes[name] = Node(name, settings, address, port=login.port or 22, roles=roles, selected=name in selected)
    registry = fleet.first.text("registry_node") or next(iter(fleet.settings))
    if registry == options.remove:
        raise InputError(f"{registry} hosts the registry", "Set registry_node to another host, and run this again.")
    if registry not in nodes:
        raise fleet.first.error("registry_node", f"is {registry!r}", "Name a host of this inventory.")
    bundle = options.open_bundle() if options.open_bundle else None
    return Cluster(
        tuple(nodes.values()),
        nodes[registry],
        ImageSources(fleet.first.local_path, fleet.private_files, bundle, options.image_include, emit),
        options.arguments,
    )


def choose_roles(role_loader: RoleLoader, fleet: Fleet, cluster: Cluster, options: Options) -> dict[str, list[Role]]:
    """Return the roles to apply on each node, after each role has validated the settings."""
    for name in options.roles:
        role_loader.load(name, "--roles")
        is_implied = any(role.name == name for role in role_loader.on_every_node)
        if not is_implied and not any(name in node.roles for node in cluster.nodes):
            raise fleet.first.error("cluster_roles", f"does not have the role {name}", "Add it there.")
    chosen = {}
    for node in cluster.nodes:
        roles = role_loader.of_node(node.roles, node.settings.where("cluster_roles").rstrip(": "))
        chosen[node.name] = [role for role in roles if node.selected and _is_chosen(role, options)]
        for role in chosen[node.name]:
            if validate := role.function("validate"):
                with report_role_errors(role.directory):
                    validate(cluster, node)
    phases = phases_of(role_loader, cluster)
    for role in dict.fromkeys(role for roles in chosen.values() for role in roles if not role.is_built_in):
        fleet.warnings += role.misspelt_phases(phases)
    return chosen


def _is_chosen(role: Role, options: Options) -> bool:
    if options.remove:
        return "remove" in role.rerun_on
    if options.readmit:
        return "trust" in role.rerun_on
    return not options.roles or role.name in options.roles


def gather_facts(context: RunContext, cluster: Cluster, files: list[str], names: Collection[str]) -> None:
    """Fill in these nodes' facts and files. Nodes outside --limit are only read, for their public keys."""
    nodes = {node.name: node for node in cluster.nodes if node.name in names}
    replies = context.begin(nodes, files)
    context.on_each(replies, lambda name: _store_facts(nodes[name], replies[name], context))
    owners: dict[str, str] = {}
    for node in cluster.nodes:
        if node.known and owners.setdefault(node.address, node.name) != node.name:
            raise node.settings.error(
                "ansible_host",
                f"leads to the same machine as {owners[node.address]}, at the address {node.address}",
                "List each machine once. If they are two machines behind NAT, set cluster_address for each.",
            )


def _store_facts(node: Node, reply: NodeState, context: RunContext) -> None:
    facts = Facts.parse(reply["facts"])
    fleet = context.fleet
    if warning := support.require(reply["facts"], node.settings):
        context.emit(Notice(f"{node.name}: {warning}", warning=True))
    address = address_of(node.settings, facts, fleet.logins[node.name].address)
    if not is_routable(address):
        raise GpufabError(
            "SSH reaches the node on a loopback address, which other nodes cannot use",
            "Set cluster_address to its address on the cluster's network. The node was not changed.",
        )
    node.known = facts
    node.files = reply["files"]
    node.address = address
    node.port = facts.ssh_port
    connection = fleet.sessions[node.name].connection
    node.root_by_password = connection.user == "root" and connection.method == "password"
