"""One Fabric connection to one sshd, with host key checking, retries of dropped handshakes, and clear errors."""

import base64
import logging
import random
import socket
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import fabric
import paramiko

from provision.config.access import Access
from provision.shared.errors import GpufabError
from provision.ssh import streams
from provision.ssh.auth import Authenticator, Credentials, LoginExpiredError
from provision.ssh.errors import RefusedError, UnreachableError
from provision.ssh.host_keys import HostKeys, HostKeyVerifier
from provision.ssh.pins import Pins
from provision.ssh.route import Route
from provision.ssh.streams import CommandStream, ConnectLimiter, Stream, Tunnel
from provision.ssh.transport import Transport

# sshd drops some handshakes when many come at once, or just after a boot. A jump host has other users too.
_MAX_ATTEMPTS = 6
_MAX_JUMP_ATTEMPTS = 9
_MAX_BACKOFF_SECONDS = 4
# They share one core. With many more at once, each would take as long as all together, and reach its timeouts.
_MAX_HANDSHAKES = 128
_IDLE_SECONDS = 3  # Paramiko would wake ten times a second for each node, for as long as the run lasts

# Without a handler, Paramiko's own thread prints a traceback for each failed handshake.
logging.getLogger("paramiko").addHandler(logging.NullHandler())

_log = logging.getLogger(__name__)

Dial = Callable[[], Stream]


@dataclass(frozen=True)
class Connection:
    transport: Transport
    stream: Stream
    user: str
    method: str  # "key" or "password"
    host_key: str
    name: str  # for the log
    sudo_password: str | None = field(default=None, repr=False)


class _HostKeyPolicy(paramiko.MissingHostKeyPolicy):
    def __init__(self, verifier: HostKeyVerifier) -> None:
        self._verifier = verifier

    def missing_host_key(self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey) -> None:
        blob = key.public_blob
        certificate = f"{blob.key_type} {base64.b64encode(blob.key_blob).decode()}" if blob else None
        self._verifier.check(f"{key.get_name()} {key.get_base64()}", certificate)

    def transport(self, sock: Stream, **_: object) -> Transport:
        transport = Transport(sock)
        options = transport.get_security_options()
        options.key_types = self._verifier.algorithms(options.key_types)
        # Prefer GCM, which encrypts and authenticates in one pass over the data.
        options.ciphers = sorted(options.ciphers, key=lambda name: "gcm" not in name)
        return transport


class Handshaker:
    def __init__(self, access: Access, pins: Pins, timeout: int, silence_timeout: int) -> None:
        self.limiter = ConnectLimiter()
        self.silence_timeout = silence_timeout
        self._access = access
        self._timeout = timeout
        self._host_keys = HostKeys(pins)
        self._credentials = Credentials(access)
        self._handshakes = threading.Semaphore(_MAX_HANDSHAKES)

    def timeout(self, route: Route) -> int:
        return self._access.timeout or max(self._timeout, route.timeout)

    def dial(self, route: Route, silence_timeout: int) -> Stream:
        """For a route without a jump host."""
        if route.command:
            return CommandStream.proxy(route.command, self.limiter, silence_timeout)
        return streams.connect(route, self.timeout(route), silence_timeout)

    def log_in(
        self, route: Route, labels: list[str], dial: Dial, password: str | None, fallback_keys: Sequence[Path] = ()
    ) -> Connection:
        where = f"{route.host} port {route.port}"
        settings = "its HostName and Port, or ProxyJump" if route.is_jump else "its ansible_host and ansible_port"
        try:
            return self._log_in_with_retries(route, labels, dial, password, fallback_keys)
        except UnreachableError:
            raise
        except GpufabError as error:
            raise UnreachableError(error.cause, error.fix) from None
        except (socket.gaierror, UnicodeError):
            fix = f"Check {settings}." if route.is_jump else "Set ansible_host to the node's address."
            raise UnreachableError(f"the name {route.host} does not resolve", fix) from None
        except OSError as error:
            reason = error.strerror or f"no answer in {self.timeout(route)} s"
            machine = "jump host" if route.is_jump else "node"
            raise UnreachableError(
                f"cannot connect to {where}: {reason}", f"Check that the {machine} is on and runs sshd, and {settings}."
            ) from None
        except paramiko.ssh_exception.IncompatiblePeer as error:
            raise RefusedError(
                f"no SSH session with {where}: {error}", "Let its sshd offer one of OpenSSH's default algorithms."
            ) from None
        except (paramiko.SSHException, EOFError) as error:
            raise UnreachableError(
                f"no SSH session with {where}: {str(error) or 'the server closed the connection'}",
                "Check with `ssh -v` that sshd listens there, and that its MaxStartups is high enough.",
            ) from None

    def _log_in_with_retries(
        self, route: Route, labels: list[str], dial: Dial, password: str | None, fallback_keys: Sequence[Path]
    ) -> Connection:
        name = labels[0]
        via = _describe_proxy(route)
        attempts = 0
        while True:
            attempts += 1
            verifier = self._host_keys.verifier_for(route, labels)
            authenticator = Authenticator(route, fallback_keys, password, self._credentials)
            _log.info("%s: connecting to %s port %s as %s%s", name, route.host, route.port, route.user, via)
            stream = dial()
            try:
                with self._handshakes:  # after the dial, so that nodes that are down delay no others
                    started = time.monotonic()
                    transport = self._open(route, stream, verifier, authenticator)
                _log.info("%s: logged in by %s to %s", name, authenticator.method, transport.remote_version)
                return Connection(
                    transport, stream, user=route.user, method=authenticator.method, host_key=verifier.key, name=name
                )
            except LoginExpiredError:
                continue
            except RefusedError as error:
                # A tunnel that dies during the login also looks like a refusal.
                fault = stream.fault() if isinstance(stream, Tunnel) else None
                raise fault or error from None
            except paramiko.ssh_exception.IncompatiblePeer:
                raise
            except (paramiko.SSHException, EOFError, ConnectionError) as error:
                _log.info("%s: handshake %d failed: %r", name, attempts, error)
                is_shared = route.is_jump or isinstance(stream, CommandStream)
                max_attempts = _MAX_JUMP_ATTEMPTS if is_shared else _MAX_ATTEMPTS
                is_silent = time.monotonic() - started > self.timeout(route)
                if is_silent or attempts >= max_attempts or not stream.is_retryable():
                    raise stream.fault() or error from None
            time.sleep(random.uniform(0.5, 1.5) * min(0.1 * 2**attempts, _MAX_BACKOFF_SECONDS))

    def _open(self, route: Route, stream: Stream, verifier: HostKeyVerifier, authenticator: Authenticator) -> Transport:
        policy = _HostKeyPolicy(verifier)
        seconds = 2 * self.timeout(route)
        target = fabric.Connection(
            "node",  # the stream leads there already, and Fabric would read a user or a port into some addresses
            user=route.user,
            # Not shared, since a Connection modifies its Config and another thread could see it half changed.
            config=fabric.Config(lazy=True, ssh_config=paramiko.SSHConfig()),
            forward_agent=False,
            connect_timeout=seconds,
            connect_kwargs={"banner_timeout": seconds},
        )
        target.client.set_missing_host_key_policy(policy)
        target.connect_kwargs.update(sock=stream, auth_strategy=authenticator, transport_factory=policy.transport)
        try:
            target.open()
            verifier.pin()
        except BaseException:
            target.client.close()
            stream.close()
            raise
        transport: Transport = target.transport
        transport.set_keepalive(30)
        stream.settimeout(_IDLE_SECONDS)
        return transport


def _describe_proxy(route: Route) -> str:
    if route.jump:
        return f" through {route.jump.host}"
    return " through a ProxyCommand" if route.command else ""
