"""The inventory as the rest of gpufab sees it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from provision.config.inventory import patterns
from provision.config.inventory.login import Login, address_variable, read_endpoint, read_login, require_ssh
from provision.config.inventory.masking import is_password, masked
from provision.config.inventory.names import server_identity
from provision.config.inventory.values import Scope, UnresolvedError, Variables, has_template
from provision.config.secrets import MASK
from provision.config.source import Place, Var
from provision.shared.errors import InputError

Servers = dict[tuple[str, int], Variables]  # by address and port
# How variables without templates are shown, by name and id. Each is kept beside that, so that its id is not reused.
ShownValues = dict[tuple[str, int], tuple[Var, object]]


@dataclass(frozen=True)
class Host:
    name: str
    _variables: Variables = field(repr=False, compare=False)

    def names(self) -> tuple[str, ...]:
        """The variables that this host has, its groups' included."""
        return self._variables.names()

    def has(self, name: str) -> bool:
        return self._variables.find(name) is not None

    def count_variables(self) -> int:
        """Quickly, so a variable counts once for each place that sets it."""
        return sum(map(len, self._variables.layers))

    def get(self, name: str, default: object = None) -> object:
        """A variable's value. Raises InputError if it cannot be decrypted or its template cannot be evaluated."""
        if self._variables.find(name) is None:
            return default
        value = self._variables.resolve(name)
        if type(value) in (int, float) and is_password(name):
            return str(self._variables.resolve(name, spelled=True))
        return value

    def is_decrypted(self, name: str) -> bool:
        """Whether any part of a variable's value comes from Ansible Vault."""
        return self._variables.find(name) is not None and self._variables.is_decrypted(name)

    def decrypt(self, text: str) -> bytes:
        """The content of an encrypted file. Raises VaultError."""
        return self._variables.scope.project.vault.decrypt(text)

    def origin(self, name: str, item: int | None = None) -> str:
        """FILE:LINE of the effective value, or of one item of it, or of the host if it has no such variable."""
        var = self._variables.find(name)
        place = self._variables.origin(name)
        if var and item is not None and item < len(var.lines):
            place = place._replace(line=var.lines[item])
        return str(place)

    def render(self, name: str, source: str) -> object:
        """Evaluate a template as if it were the value of the variable `name`."""
        return self._variables.render(name, source)

    def shown(self, cache: ShownValues | None = None) -> dict[str, object]:
        """Every variable as JSON data, with secrets masked. One that cannot be evaluated is shown as written.

        With one `cache` for many hosts, a plain value of their group is masked only once.
        """
        cache = {} if cache is None else cache
        shown = {}
        for name in self.names():
            var = self._variables.find(name)
            assert var
            if known := cache.get((name, id(var))):
                shown[name] = known[1]
                continue
            try:
                shown[name] = self._variables.resolve(name, mask=True)
            except UnresolvedError:
                shown[name] = MASK if var.is_secret else masked(name, var.value)
            if not has_template(var.value):
                cache[name, id(var)] = var, shown[name]
        return shown

    def login(self) -> Login:
        return read_login(self._variables)

    def require_ssh(self) -> None:
        require_ssh(self._variables)

    def claim_server(self, servers: Servers) -> None:
        """Add this host's SSH server to `servers`, unless another host has it. Rejects a bad address or port."""
        variables = self._variables
        try:
            address, port = server_identity(*read_endpoint(variables))
        except UnresolvedError:
            return
        first = servers.setdefault((address, port), variables)
        if first is not variables:
            raise variables.origin(address_variable(variables)).error(
                f"{variables.host} has the same address and port ({address}, {port}) as "
                f"{first.host} ({first.origin(address_variable(first))})",
                "Correct one address, or list the machine once and use that name in every group.",
            )


@dataclass(frozen=True)
class Inventory:
    sources: tuple[Path, ...]  # the files and directories that were named
    hosts: tuple[Host, ...]  # node 0 first
    groups: Mapping[str, tuple[str, ...]]  # with the hosts of their children, and with those that are left out
    files: tuple[Path, ...]  # the inventory and its variable files
    warnings: tuple[str, ...]
    vault_error: InputError | None = None  # variables are missing, because the vault password is
    left_out: Mapping[str, InputError] = field(default_factory=dict)  # hosts that cannot be used, with the reason

    @property
    def path(self) -> Path:
        """The first source. Pins, roles and local files are beside it."""
        return self.sources[0]

    def select(self, pattern: str | None) -> tuple[Host, ...]:
        """The hosts that match a `--limit` pattern, in inventory order."""
        if pattern is None:
            return self.hosts
        names = patterns.matching(pattern, self.groups)
        hosts = tuple(host for host in self.hosts if host.name in names)
        if not hosts and (unusable := names & self.left_out.keys()):
            raise self.left_out[min(unusable)]
        return hosts

    def variable_names(self) -> Iterator[tuple[str, Host]]:
        """Each name once, with the first host that has it."""
        seen_layers = set()
        seen_names: set[str] = set()
        for host in self.hosts:
            for layer in host._variables.layers:
                if id(layer) not in seen_layers:
                    seen_layers.add(id(layer))
                    yield from [(name, host) for name in layer if name not in seen_names]
                    seen_names.update(layer)

    def require_hosts(self) -> None:
        if not self.hosts:
            raise InputError(
                f"{self.path} has no hosts",
                "Add your machines to it, or move it away and run `gpufab init USER@ADDRESS...`.",
            )

    def require_distinct(self) -> None:
        """Reject a bad address or port, and two names for one machine, whose runs would collide."""
        servers: Servers = {}
        for host in self.hosts:
            host.claim_server(servers)


def empty_host() -> Host:
    """A host without variables, for use when there is no inventory."""
    scope = Scope(groups={}, hosts={})
    return Host("", Variables(host="", place=Place("the defaults", 0), groups=(), layers=[], scope=scope))
