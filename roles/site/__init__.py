"""Users, packages, files, services, sysctls, mounts and time sync, straight from the inventory."""

from provision.role import Cluster, Dropped, File, Node, Packages, Phase, Resources, programs

from . import files, machine, users

FILES = ("/etc/passwd", "/etc/group", *machine.TIME_UNITS)
RERUN_ON = ()
# For what may lie on a mount, or needs another role's groups: homes, keys and files.
PHASES = (Phase("populate", after="attach"),)


def validate(cluster: Cluster, node: Node) -> None:
    users.validate(cluster, node)
    files.listed(node.settings)
    machine.validate(node)


def system(cluster: Cluster, node: Node) -> Resources:
    settings = node.settings
    mounts, sysctls = machine.mounts(settings), machine.sysctls(settings)
    if users.listed(settings) or settings.value("site_groups"):
        yield from programs(node, "useradd")
    yield from users.first(cluster, node)
    yield from files.of_stage(node, "sources")
    yield from machine.packages(node)
    if any(person.access.sudo for person in users.listed(settings)):
        yield Packages(["sudo"])
    yield from users.after_packages(cluster, node)
    yield from files.of_stage(node, "settings")
    yield Dropped("site_sysctls", "Sysctl", [one.key for one in sysctls])
    yield from sysctls
    yield machine.time_sync(settings)
    yield Dropped("site_mounts", "Mount", [one.path for one in mounts])
    yield from (one for one in mounts if not machine.needs_nfs(node, one))


def populate(cluster: Cluster, node: Node) -> Resources:
    """What may lie on any role's mount, or name any role's group, such as docker."""
    settings = node.settings
    yield from (one for one in machine.mounts(settings) if machine.needs_nfs(node, one))
    yield from users.after_mounts(node)
    wanted = [one for one in files.listed(settings) if isinstance(one, File) and one.content is not None]
    others = [one.path for one in files.listed(settings) if one not in wanted]
    yield Dropped("site_files", "File", [one.path for one in wanted], others)
    yield from files.of_stage(node, "rest")
    yield from machine.services(settings)
