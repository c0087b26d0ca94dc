"""What the verbs share: finding the inventory, credentials, and their flags."""

import dataclasses
import functools
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from provision.cli import asking
from provision.config.access import Access
from provision.config.secrets import SECRETS

if TYPE_CHECKING:
    from provision.config.inventory import Inventory

Verb = TypeVar("Verb", bound=Callable[..., Any])

FABFILE = "from provision.cli.fab import namespace  # noqa: F401\n"
_WAKEUPS_PER_SECOND = 2000
_MAX_SWITCH_SECONDS = 0.5


def _limit_thread_wakeups(hosts: int) -> None:
    """Each host has its threads, and every thread that waits for the GIL wakes once in each switch interval."""
    interval = min(hosts / _WAKEUPS_PER_SECOND, _MAX_SWITCH_SECONDS)
    sys.setswitchinterval(max(interval, sys.getswitchinterval()))


@dataclasses.dataclass
class Invocation:
    """The options common to all verbs, from either `gpufab` or `fab`."""

    program: str = "gpufab"
    inventory_paths: list[str] = dataclasses.field(default_factory=list)
    vault_ids: list[str] = dataclasses.field(default_factory=list)  # from all three flags, as --vault-id takes them
    limit: str | None = None
    access: Access = dataclasses.field(default_factory=Access)
    as_json: bool = False
    cluster: dict[str, str] = dataclasses.field(default_factory=dict)  # --backend, --kubeconfig, and so on
    _inventory: "Inventory | None" = None

    def inventory(self) -> "Inventory":
        """The inventory, without the hosts that this command cannot use and does not need."""
        from provision.config.needed_hosts import without_unusable

        if self._inventory is None:
            self._inventory = without_unusable(self.read_inventory(), self.limit)
            _limit_thread_wakeups(len(self._inventory.hosts))
        return self._inventory

    def read_inventory(self) -> "Inventory":
        from provision.config import inventory
        from provision.config.inventory.finding import override_warnings
        from provision.config.project import open_project

        sources = inventory.find(self.inventory_paths, os.environ, Path.cwd())
        ask = asking.ask if asking.has_terminal() else None
        if ask is None and any(vault_id.split("@", 1)[-1] == "prompt" for vault_id in self.vault_ids):
            ask = _prompt_on_stdin
        project = open_project(Path.cwd(), os.environ, self.access, self.vault_ids, ask)
        loaded = inventory.load(sources, project)
        warnings = override_warnings(self.inventory_paths, os.environ, Path.cwd(), project.config)
        return dataclasses.replace(loaded, warnings=(*warnings, *loaded.warnings))

    def command(self, *words: str) -> str:
        """A command for the user to type next, with -i only if it would not find this inventory by itself."""
        paths = self.inventory_paths
        if paths == [os.environ.get("GPUFAB_INVENTORY", "inventory.yml")]:
            paths = []
        flags = [word for path in paths for word in ("-i", path)]
        cluster = [f"--{name}={value}" for name, value in self.cluster.items()]
        return shlex.join([self.program, *flags, *self.vault_flags(), *words, *cluster])

    def vault_flags(self) -> list[str]:
        return [f"--vault-id={vault_id}" for vault_id in self.vault_ids]


def _prompt_on_stdin(question: str) -> str:
    answer: str = click.prompt(question, hide_input=True, err=True)
    return answer


def count_after_dashes(args: Sequence[str]) -> int:
    return len(args) - args.index("--") - 1 if "--" in args else 0


class ArgumentsAfterDashes(click.Command):
    """A command that accepts positional arguments only after `--`.

    Otherwise `train mine.py` would run the default script, with mine.py as its argument.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        after_dashes = count_after_dashes(args)
        rest = super().parse_args(ctx, args)
        words = next(ctx.params[str(param.name)] for param in self.params if isinstance(param, click.Argument))
        if len(words) > after_dashes:
            word = shlex.quote(words[0])
            hint = "Quote a value that has spaces." if ctx.params["script"] else f"Did you mean --script {word}?"
            ctx.fail(f"{word} is not a flag. {hint} The script's own arguments go after --.")
        return rest


def _store(field: str) -> Callable[[click.Context, click.Parameter, Any], None]:
    def callback(context: click.Context, _: click.Parameter, value: Any) -> None:
        if value:
            setattr(context.ensure_object(Invocation), field, value)

    return callback


def _add_inventories(context: click.Context, _: click.Parameter, paths: Sequence[str]) -> None:
    context.ensure_object(Invocation).inventory_paths += paths


def _add_vault_ids(context: click.Context, parameter: click.Parameter, value: Any) -> None:
    if parameter.name == "ask_vault_pass":
        vault_ids = ["prompt"] if value else []
    elif parameter.name == "vault_id":
        vault_ids = list(value)
    else:
        vault_ids = [f"default@{name}" for name in value]
    context.ensure_object(Invocation).vault_ids += vault_ids
    for vault_id in vault_ids:  # here, because a command may ship files without reading an inventory
        SECRETS.password_files.add(Path(os.path.realpath(os.path.expanduser(vault_id.split("@", 1)[-1]))))


def inventory_option(command: Verb) -> Verb:
    """Add -i and Vault's flags. Each may come before or after the verb."""
    vault_option = functools.partial(click.option, expose_value=False, callback=_add_vault_ids)
    options = (
        click.option(
            "-i",
            "--inventory",
            metavar="PATH",
            multiple=True,
            expose_value=False,
            callback=_add_inventories,
            help="An inventory file or directory. Repeatable. "
            "Default: $GPUFAB_INVENTORY, then ./inventory.yml, .yaml or .ini, then that of ansible.cfg.",
        ),
        vault_option("--vault-password-file", metavar="FILE", multiple=True, help="Ansible Vault's password."),
        vault_option("--ask-vault-pass", is_flag=True, help="Ask for it (or set GPUFAB_VAULT_PASSWORD)."),
        vault_option("--vault-id", metavar="ID@FILE", multiple=True, help="One of several passwords; or ID@prompt."),
    )
    for option in reversed(options):
        command = option(command)
    return command


json_option = click.option(
    "--json",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_store("as_json"),
    help="Print JSON Lines.",
)
limit_option = click.option("--limit", metavar="PATTERN", help="Only the hosts that match, as in Ansible.")
pass_invocation = click.make_pass_decorator(Invocation, ensure=True)


def connects_with(user_option: Sequence[str]) -> Callable[[Callable[..., int | None]], Callable[..., int | None]]:
    """Like `connects`, for a verb whose --user means something else."""
    return functools.partial(connects, user_option=user_option)


def connects(
    verb: Callable[..., int | None], user_option: Sequence[str] = ("-u", "--user")
) -> Callable[..., int | None]:
    """Decorate a verb that logs in to nodes: add the login flags, and pass the Invocation as its first argument."""

    @inventory_option
    @click.option("-k", "--ask-pass", is_flag=True, help="Ask for the SSH password (or set GPUFAB_PASSWORD).")
    @click.option(
        "-K", "--ask-become-pass", is_flag=True, help="Ask for sudo's password (or set GPUFAB_SUDO_PASSWORD)."
    )
    @click.option(
        *user_option, "user", metavar="NAME", help="Log in as NAME, not as ansible_user (or set GPUFAB_USER)."
    )
    @pass_invocation
    @functools.wraps(verb)
    def with_access(
        invocation: Invocation, /, ask_pass: bool, ask_become_pass: bool, user: str | None, **options: Any
    ) -> int | None:
        def read_secret(ask: bool, prompt: str, given: str | None, variable: str) -> str | None:
            typed: str | None = click.prompt(prompt, hide_input=True, err=True) if ask else None
            return typed or given or os.environ.get(variable)

        access = invocation.access
        invocation.access = dataclasses.replace(
            access,
            user=user or access.user or os.environ.get("GPUFAB_USER"),
            password=read_secret(ask_pass, "SSH password", access.password, "GPUFAB_PASSWORD"),
            sudo_password=read_secret(ask_become_pass, "sudo password", access.sudo_password, "GPUFAB_SUDO_PASSWORD"),
            passphrase=access.passphrase or os.environ.get("GPUFAB_PASSPHRASE"),
            ask=asking.ask if asking.has_terminal() else None,
        )
        invocation.limit = options.get("limit")
        return verb(invocation, **options)

    return with_access
