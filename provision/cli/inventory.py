"""`init` and `inventory`."""

import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from provision.cli import output
from provision.cli.common import (
    FABFILE,
    Invocation,
    connects,
    inventory_option,
    json_option,
    limit_option,
    pass_invocation,
)
from provision.config import limits
from provision.shared.errors import InputError
from provision.shared.text import counted

if TYPE_CHECKING:
    from provision.config.inventory.model import Host, ShownValues

_PINS = Path("inventory.known_hosts")
_ENCODER = json.JSONEncoder(ensure_ascii=False)


def _create(path: Path, text: str, mode: int) -> bool:
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        return False
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}", "Run init in a writable directory.") from None
    return True


def _join(invocation: Invocation, source: str, jump: str, private_key: Path | None) -> str:
    """Pin the cluster's host keys, and return the text of an inventory for it."""
    from provision.config.inventory.starting import parse_login
    from provision.config.member_inventory import render_member_inventory
    from provision.shared.keys import fingerprint
    from provision.ssh import Pins
    from provision.ssh.joining import join

    if invocation.inventory_paths not in ([], ["inventory.yml"]):
        raise InputError("init --from always writes inventory.yml", "Leave out -i. To name a key, use --private-key.")
    login = dataclasses.replace(parse_login(source, jump), key_file=private_key)
    joined = join(login, invocation.access, _PINS)
    pins = Pins(_PINS)
    for labels, key in joined.pins:
        pins.pin(labels, key)
    if joined.unreached:
        name, error = next(iter(joined.unreached.items()))
        output.warn(f"cannot log in to {output.names(list(joined.unreached))} now. {name}: {error.cause}")
    if not invocation.as_json:
        nodes = counted(len(joined.logins), "node")
        output.say(f"{login.address} has the host key {fingerprint(joined.host_key)}, and its cluster has {nodes}.")
    return render_member_inventory(joined.policy, joined.logins)


@click.command()
@click.argument("hosts", metavar="[[NAME=][USER@]ADDRESS[:PORT]]...", nargs=-1)
@click.option("--from", "source", metavar="[USER@]NODE[:PORT]", help="Join the cluster that NODE belongs to.")
@click.option("-J", "--jump", metavar="[USER@]HOST[:PORT]", default="", help="With --from: the jump host, as in ssh.")
@click.option(
    "--private-key",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
    help="With --from: your key, if ssh does not find it by itself.",
)
@json_option
@connects
def init(
    invocation: Invocation, hosts: tuple[str, ...], source: str | None, jump: str, private_key: Path | None
) -> None:
    """Write inventory.yml and fabfile.py here, for new machines or to join a cluster. Overwrites nothing."""
    from provision.config.inventory import find, is_available, render_starter_inventory

    if source is None and (jump or private_key):
        raise InputError("--jump and --private-key need --from", "Add --from USER@NODE, or leave them out.")
    if source is not None and hosts:
        raise InputError("--from takes the hosts from the cluster", "Leave out the other hosts.")
    text = render_starter_inventory(hosts)
    existing = next(
        (name for name in ("inventory.yml", "inventory.yaml", "inventory.ini") if os.path.lexists(name)), ""
    )
    next_step = f"fab -i {existing or 'inventory.yml'} bootstrap"
    if existing and hosts:
        raise InputError(f"{existing} already exists, and init never overwrites", "Add the hosts to that file.")
    if source is not None:
        if existing:
            fix = "Move it away, or run init in another directory."
            raise InputError(f"{existing} already exists, and init never overwrites", fix)
        text = _join(invocation, source, jump, private_key)
    elif not (existing or hosts) and is_available((), {}, Path.cwd()):  # a new file would hide ansible.cfg's
        existing = os.path.relpath(find((), {}, Path.cwd())[0])
        next_step = "fab bootstrap"
    written: dict[str, bool] = {}
    if existing:
        written[existing] = False
    else:
        written["inventory.yml"] = _create(Path("inventory.yml"), text, 0o600)  # users may add passwords to it
    if source is not None:
        written[_PINS.name] = True
    written["fabfile.py"] = _create(Path("fabfile.py"), FABFILE, 0o666)
    if invocation.as_json:
        output.say_json(event="init", written=[name for name in written if written[name]])
        return
    for name, is_new in written.items():
        output.say(f"Wrote {name}." if is_new else f"Kept {name}, which already exists.")
    if not (os.path.isfile("fabfile.py") and b"provision.cli.fab" in Path("fabfile.py").read_bytes()):
        output.say(f"To use gpufab's verbs with `fab`, add this line to fabfile.py: {FABFILE.strip()}")
    if source is not None:
        output.say(f"Next: {invocation.program} status")
        return
    first = "" if hosts or existing else "add your machines to inventory.yml, then "
    output.say(f"Next: {first}{next_step}")


def _shown_variables(hosts: Sequence["Host"]) -> dict[str, dict[str, object]]:
    """Every host is shown with its groups' variables, so a small file can make an output that no memory would hold."""
    fix = "Show fewer hosts, with --limit. Other commands are not affected."
    if sum(host.count_variables() for host in hosts) > limits.SHOWN_VALUES:
        raise InputError(f"the hosts have more than {limits.SHOWN_VALUES:,} variables in all, too many to show", fix)
    cache: ShownValues = {}
    shown = {}
    size = 0
    for host in hosts:
        shown[host.name] = host.shown(cache)
        size += len(_ENCODER.encode(shown[host.name]))
        if size > limits.SHOWN_CHARS:
            raise InputError(f"the hosts' variables have more than {limits.SHOWN_CHARS:,} characters in all", fix)
    return shown


@click.command()
@inventory_option
@limit_option
@json_option
@pass_invocation
def inventory(invocation: Invocation, limit: str | None) -> None:
    """Show the parsed inventory, without connecting to any host."""
    from provision.config.needed_hosts import without_unusable
    from provision.config.settings import misspelling_warnings, project_defaults

    loaded = invocation.read_inventory()
    usable = without_unusable(loaded)
    usable.require_distinct()
    for warning in (*usable.warnings, *misspelling_warnings(loaded, project_defaults(loaded.path.parent))):
        output.warn(warning)
    hosts = _shown_variables(loaded.select(limit))
    groups = {name: [host for host in members if host in hosts] for name, members in loaded.groups.items()}
    if invocation.as_json:
        output.say_json(hosts=hosts, groups=groups)
        return
    lines = [f"{', '.join(map(str, loaded.sources))}: {counted(len(hosts), 'host')}"]
    remarks = {host.name: " (node 0)" for host in usable.hosts[:1]} | dict.fromkeys(usable.left_out, " (left out)")
    for name, variables in hosts.items():
        lines.append(f"\n{name}{remarks.get(name, '')}")
        lines += [f"    {key}: {_ENCODER.encode(value)}" for key, value in variables.items()]
    lines += ["", *(f"{name}: {output.names(members, 20)}" for name, members in groups.items() if members)]
    output.say(output.plain("\n".join(lines)))
