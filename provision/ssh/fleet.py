"""An inventory's hosts with their settings, and sessions to many of them at once."""

import contextlib
import dataclasses
import functools
import ipaddress
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from provision.config import policy
from provision.config.access import Access
from provision.config.inventory import Inventory, Login, empty_host
from provision.config.settings import Settings, misspelling_warnings, project_defaults
from provision.config.site import secret_sources
from provision.shared.errors import GpufabError, InputError
from provision.shared.fan_out import on_each
from provision.shared.text import list_some
from provision.ssh.errors import UnreachableError
from provision.ssh.greeting import Greeting

if TYPE_CHECKING:
    from provision.ssh import Connector, Session


@dataclasses.dataclass(frozen=True)
class Member:
    """A host as the cluster's policy and the inventory together make it."""

    name: str  # the cluster's
    label: str  # what its host key is pinned to: the inventory's name, if it `is_listed` there
    is_listed: bool
    login: Login
    settings: Settings
    takes_jobs: bool
    former_names: Sequence[str] = ()
    greeting: Greeting | None = None
    is_suspended: bool = False  # it missed a removal, and counts as unreachable


class Fleet:
    """Checks all that can be checked without a connection. As a context manager, it closes its sessions."""

    def __init__(self, inventory: Inventory, defaults: Mapping[str, Any] | None = None, for_jobs: bool = False) -> None:
        defaults = defaults or project_defaults(inventory.path.parent)
        inventory.require_hosts()
        inventory.require_distinct()
        self.inventory = inventory
        self._for_jobs = for_jobs
        self.settings = {host.name: Settings(host, defaults, inventory.path.parent) for host in inventory.hosts}
        self.logins = {host.name: host.login() for host in inventory.hosts}
        self.first = self.settings[inventory.hosts[0].name]  # cluster-wide settings are node 0's
        self.warnings = [*inventory.warnings, *misspelling_warnings(inventory, defaults)]
        self.sessions: dict[str, Session] = {}
        self.queue_node = inventory.hosts[0].name
        self.aliases: dict[str, str] = {}  # from the inventory's names and from former names, to the cluster's
        self.removed: set[str] = set()
        self._listed = (self.settings, self.logins)
        self._members: dict[str, Member] = {}
        self._greetings: dict[str, Greeting] = {}
        self._connectors: list[Connector] = []
        self._shared_connector: Connector | None = None
        for settings in self.settings.values():
            settings.check_types()
            policy.refuse_decrypted(settings)
        self._check_addresses()

    def _check_addresses(self) -> None:
        owners: dict[str, str] = {}
        for name, settings in self.settings.items():
            address = settings.text("cluster_address")
            if address and not is_routable(address):
                raise settings.error("cluster_address", f"is {address!r}", "Use an IP address other than loopback.")
            if address and owners.setdefault(address, name) != name:
                raise settings.error("cluster_address", f"is also {owners[address]}'s", "Give each node its own.")

    def adopt(self, members: Sequence[Member], queue_node: str, removed: Iterable[str], connector: "Connector") -> None:
        """From now on, be these hosts. The inventory's groups and names still select them."""
        self._members = {member.name: member for member in members}
        listed = {member.label: member.name for member in members if member.is_listed}
        former = {name: member.name for member in members for name in member.former_names}
        self.aliases = {alias: name for alias, name in (former | listed).items() if alias not in self._members}
        self.removed = set(removed) - self._members.keys() - self.aliases.keys()
        self.first = next(self._members[listed[label]].settings for label in self.settings if label in listed)
        self.settings = {member.name: member.settings for member in members}
        self.logins = {member.name: member.login for member in members}
        self.queue_node = queue_node
        self._greetings = {member.name: member.greeting for member in members if member.greeting}
        self._shared_connector = connector

        groups: dict[str, tuple[str, ...]] = dict.fromkeys(self.removed, ())
        left_out = self.inventory.left_out  # they keep their places in groups, for patterns such as gpu[1]
        groups |= {name: (name,) for name in left_out}
        groups |= {alias: (name,) for alias, name in self.aliases.items() if alias in listed}
        for group, labels in self.inventory.groups.items():
            groups[group] = tuple(listed.get(label, label) for label in labels if label in listed or label in left_out)
        groups["all"] = tuple(self._members)
        by_name = {listed[host.name]: host for host in self.inventory.hosts if host.name in listed}
        hosts = tuple(dataclasses.replace(by_name.get(name) or empty_host(), name=name) for name in self._members)
        self.inventory = dataclasses.replace(self.inventory, hosts=hosts, groups=groups)

    def node_name(self, name: str) -> str:
        """The cluster's name for a node that the user, or an older job's record, calls `name`."""
        return self.aliases.get(name, name)

    @property
    def pins_file(self) -> Path:
        configured = self.first.text("ssh_known_hosts_file")
        return self.first.local_path(configured) if configured else self.inventory.path.with_suffix(".known_hosts")

    @property
    def private_files(self) -> set[Path]:
        """What must never be shipped to a node as code or as a build context."""
        listed_settings, listed_logins = self._listed
        keys = [login.key_file for login in listed_logins.values() if login.key_file]
        secrets = [path for settings in listed_settings.values() for path in secret_sources(settings)]
        return {path.resolve() for path in (*self.inventory.files, self.pins_file, *keys, *secrets)}

    def training_nodes(self, limit: str | None = None) -> list[str]:
        """The hosts of train_group that match `limit`, in inventory order."""
        if self._members:
            return self._training_members(limit)
        group = self.first.text("train_group") or "all"
        try:
            members = {host.name for host in self.inventory.select(group)}
        except InputError as error:
            raise InputError(f"{self.first.where('train_group')}{error.cause}", error.fix) from None
        names = [host.name for host in self.inventory.select(limit) if host.name in members]
        if not names:
            raise self.first.error(
                "train_group",
                f"is {group!r}, which has no host of --limit {limit}",
                "Name hosts of that group, or add these to it.",
            )
        return names

    def _training_members(self, limit: str | None) -> list[str]:
        selected = [host.name for host in self.inventory.select(limit)]
        names = [name for name in selected if self._members[name].takes_jobs]
        if not names:
            raise InputError(
                f"jobs may not run on {list_some(selected)}",
                "Jobs use the hosts that are in the train_group of both the cluster and this inventory. "
                "Name such hosts, or add these to it. Only an admin's bootstrap changes the cluster's.",
            )
        return names

    def _require_node(self, name: str) -> None:
        if name in self.removed:
            raise GpufabError(f"{name} has been removed from the cluster", "Use another node.")
        if self.node_name(name) not in self.settings:
            if name in self.inventory.left_out:
                raise self.inventory.left_out[name]
            fix = f"Name one of: {list_some(self.settings, 8)}."
            raise InputError(f"{self.inventory.path} has no host named {name!r}", fix)

    @contextlib.contextmanager
    def naming_node_in_errors(self, name: str) -> Iterator[None]:
        """For a command about one node: check that the node exists, and put its name before any error."""
        self._require_node(name)
        try:
            yield
        except InputError:
            raise
        except GpufabError as error:
            raise GpufabError(f"{name}: {error.cause}", error.fix) from None

    def connector(self, access: Access, save_pins: bool = True, only: str | None = None) -> "Connector":
        """Resolves the route to every node, or `only` to one, so that a bad SSH configuration fails before changes."""
        from provision.ssh import Connector, Pins  # late, so that verbs without SSH never load Paramiko

        if self._shared_connector:
            return self._shared_connector
        timeout = self.first.number("ssh_connect_timeout", 1)
        silence_timeout = max(map(self.silence_timeout, self.settings))
        connector = Connector(access, Pins(self.pins_file, save_pins), timeout, silence_timeout)
        routes, _ = on_each([only] if only else self.logins, lambda name: connector.route(self.logins[name]))
        connector.register_routes({self.logins[name]: route for name, route in routes.items()})
        self._connectors.append(connector)
        return connector

    def open(self, connector: "Connector", name: str) -> "Session":
        self.sessions[name] = self.log_in(connector, name)
        return self.sessions[name]

    def log_in_early(self, connector: "Connector", names: Iterable[str]) -> None:
        """Start logins in the background, for `log_in` to take, before it is known which nodes have been removed.

        A login by key gives a node nothing that it could use elsewhere. Any that might give it a password is left out.
        """
        for name in names:
            login = self.logins[name]
            if name not in connector.pins.removed and not connector.has_password(login):
                start = functools.partial(self.start_session, connector, name, login, self.silence_timeout(name))
                self._greetings[name] = Greeting(start, reads_stamp=False)

    def log_in(self, connector: "Connector", name: str) -> "Session":
        """A session that the caller must close."""
        name = self.node_name(name)
        if name in self._members and self._members[name].is_suspended:
            raise UnreachableError(
                "the node is suspended, because it missed the removal of another node",
                "An admin's `gpufab bootstrap` reinstates it, once it is up.",
            )
        greeting = self._greetings.pop(name, None)
        if greeting and (session := greeting.take()):
            return session
        return self.start_session(connector, self.label(name), self.logins[name], self.silence_timeout(name))

    def label(self, name: str) -> str:
        """The name under which a Connector must open this node, since its host key is pinned to that."""
        return self._members[name].label if name in self._members else name

    def start_session(self, connector: "Connector", label: str, login: Login, timeout: int) -> "Session":
        from provision.ssh import Session

        return Session(connector.open(label, login, timeout), login.python, timeout, self._for_jobs)

    def close_sessions(self, keep: Iterable[str] = ()) -> None:
        """Close the idle sessions, except those to the nodes in `keep`."""
        kept = set(map(self.node_name, keep))
        for name in self.sessions.keys() - kept:
            self.sessions.pop(name).close()
        for name in self._greetings.keys() - kept:
            self._greetings.pop(name).close()

    def verify_login(self, connector: "Connector", name: str) -> "Session":
        """`log_in`, to verify that a change has not locked us out of this node, or of the nodes behind it."""
        session = self.log_in(connector, name)
        try:
            connector.verify_jump_hosts(self.logins[name], session.connection)
        except BaseException:
            session.close()
            raise
        return session

    def silence_timeout(self, name: str) -> int:
        return self.settings[self.node_name(name)].number("ssh_silence_timeout", 5)

    def __enter__(self) -> "Fleet":
        return self

    def __exit__(self, *_: object) -> None:
        for session in list(self.sessions.values()):
            session.close()
        for greeting in list(self._greetings.values()):
            greeting.close()
        for connector in self._connectors:
            connector.close()


def is_routable(address: str) -> bool:
    try:
        return not ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False
