"""Connections to an inventory's nodes, each by its own route."""

import contextlib
import functools
import threading
from collections.abc import Mapping
from dataclasses import replace

import paramiko

from provision.config.access import Access
from provision.config.inventory import Login
from provision.ssh.errors import JumpError, UnreachableError
from provision.ssh.handshake import Connection, Handshaker
from provision.ssh.jump import JumpConfig, JumpHost
from provision.ssh.pins import Pins
from provision.ssh.route import Route, Router
from provision.ssh.streams import Stream

_HANDSHAKES_PER_JUMP_HOST = 2


class Connector:
    def __init__(self, access: Access, pins: Pins, timeout: int, silence_timeout: int = 60) -> None:
        self.pins = pins
        self._access = access
        self._router = Router(access)
        self._handshaker = Handshaker(access, pins, timeout, silence_timeout)
        self._lock = threading.Lock()
        self._jumps: dict[Route, JumpHost] = {}
        self._handshake_limits: dict[tuple[Route | None, str, int], threading.Semaphore] = {}

    def route(self, login: Login) -> Route:
        """Connects to nothing. Raises InputError for an SSH configuration that cannot be used."""
        return self._router.route(login)

    def register_routes(self, logins: Mapping[Login, Route]) -> None:
        """Give each jump host its targets, their keys and, if it is itself a node, its password."""
        passwords = {
            (route.host, route.port, route.user): self._for_current_user(login).password
            for login, route in logins.items()
        }
        for login, route in logins.items():
            for hop, target in route.hops():
                config = self._get_jump_host(hop).config
                config.targets.append(target)
                keys = list(self._access.key_files)
                if login.key_file:
                    keys.append(login.key_file)
                config.fallback_keys += [key for key in keys if key not in config.fallback_keys]
                if (hop.host, hop.port, hop.user) in passwords:
                    config.password = self._access.password or passwords[hop.host, hop.port, hop.user]

    def user(self, login: Login) -> str:
        return self.route(login).user

    def has_password(self, login: Login) -> bool:
        """Whether there is one to give the node, at the login or to sudo."""
        login = self._for_current_user(login)
        return any((self._access.password, self._access.sudo_password, login.password, login.become_password))

    def open(self, name: str, login: Login, silence_timeout: int | None = None) -> Connection:
        route = self.route(login)
        login = self._for_current_user(login)
        password = self._access.password or login.password
        dial = functools.partial(self._dial, route, silence_timeout or self._handshaker.silence_timeout)
        connection = self._handshaker.log_in(route, route.labels(name), dial, password)
        return replace(connection, sudo_password=self._access.sudo_password or login.become_password or password)

    def verify_jump_hosts(self, login: Login, connection: Connection) -> None:
        """If this node is also a jump host, raise unless a new connection to it reaches the nodes behind it."""
        if not self._jumps:
            return
        host = self.route(login).host
        keys = {connection.host_key, *self._host_keys_of(connection)}
        for route, jump in list(self._jumps.items()):
            if route.host == host or any(self.pins.of(label) & keys for label in route.labels()):
                try:
                    jump.verify()
                except UnreachableError as error:
                    raise JumpError(f"other nodes are reached through this one: {error.cause}", error.fix) from None

    def jump_host(self, name: str) -> Route | None:
        """Find a jump host by any name that error messages use for it."""
        return next((route for route in self._jumps if name in (route.name, *route.labels())), None)

    def trust_node(self, name: str, login: Login) -> tuple[set[str], str]:
        """Pin whatever key the node presents, also for its use as a jump host. Returns the old keys and the new one."""
        route = self.route(login)
        same = [jump for jump in self._jumps if (jump.jump, jump.known_as) == (route.jump, route.known_as)]
        labels = list(dict.fromkeys([*route.labels(name), *(label for jump in same for label in jump.labels())]))
        old = self.pins.forget(labels)
        connection = self.open(name, login)
        connection.transport.close()
        self.pins.pin(labels, connection.host_key)
        return old, connection.host_key

    def trust_jump_host(self, route: Route) -> tuple[set[str], str]:
        old = self.pins.forget(route.labels())
        connection = self._get_jump_host(route).log_in()
        connection.transport.close()
        return old, connection.host_key

    def close(self) -> None:
        for jump in list(self._jumps.values()):
            jump.close()

    def _for_current_user(self, login: Login) -> Login:
        """Drop the inventory's passwords if --user names another account."""
        return login if self._access.user in (None, login.user) else replace(login, password=None, become_password=None)

    def _dial(self, route: Route, silence_timeout: int) -> Stream:
        if route.jump:
            jump = self._get_jump_host(route.jump)
            return jump.connect(route.behind, self._handshaker.timeout(route), silence_timeout)
        return self._handshaker.dial(route, silence_timeout)

    def _get_jump_host(self, route: Route) -> JumpHost:
        with self._lock:
            if route not in self._jumps:
                sshd = (route.jump, route.host, route.port)
                handshake_limit = self._handshake_limits.setdefault(
                    sshd, threading.Semaphore(_HANDSHAKES_PER_JUMP_HOST)
                )
                dial = functools.partial(self._dial, route, self._handshaker.silence_timeout)
                self._jumps[route] = JumpHost(route, JumpConfig(), self._handshaker, dial, handshake_limit)
            return self._jumps[route]

    def _host_keys_of(self, connection: Connection) -> set[str]:
        """All of the node's host keys, since a jump host may be known by another address and another type of key."""
        with contextlib.suppress(OSError, EOFError, paramiko.SSHException):
            with connection.transport.open_session(timeout=self._handshaker.silence_timeout) as channel:
                channel.settimeout(self._handshaker.silence_timeout)
                channel.exec_command("cat /etc/ssh/ssh_host_*_key.pub")
                lines = channel.makefile("rb").read(65536).decode(errors="replace").splitlines()
            return {" ".join(line.split()[:2]) for line in lines}
        return set()
