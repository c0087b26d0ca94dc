"""Host key verification: revocations first, then the pins, then the operator's own known_hosts."""

import contextlib
import shlex
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.serialization import SSHCertificate, SSHCertificateType

from provision.shared.errors import GpufabError
from provision.shared.keys import fingerprint
from provision.ssh.known_hosts import AUTHORITY, REVOKED, Entry, matches_pattern, parse_line
from provision.ssh.pins import Pins
from provision.ssh.route import Route

_CERTIFICATE_SUFFIX = "-cert-v01@openssh.com"


class HostKeys:
    """The operator's files are read, and never written."""

    def __init__(self, pins: Pins) -> None:
        self.pins = pins
        self._lock = threading.Lock()
        self._files: dict[Path, list[Entry]] = {}

    def verifier_for(self, route: Route, labels: list[str]) -> "HostKeyVerifier":
        with self._lock:
            for path in set(route.known_hosts) - self._files.keys():
                self._files[path] = list(_read_entries(path))
        entries = [entry for path in route.known_hosts for entry in self._files[path]]
        entries += [rule for rule in self.pins.rules if rule.marker]
        # As in ssh, a line without a port is valid for any port.
        names = {route.known_as, route.alias or route.host}
        matching = [entry for entry in entries if any(map(entry.matches, names))]
        return HostKeyVerifier(self.pins, route, labels, matching)


class HostKeyVerifier:
    """Checks the key that one host presents against the pins and known_hosts entries for that host."""

    def __init__(self, pins: Pins, route: Route, labels: list[str], entries: Sequence[Entry]) -> None:
        self._pins = pins
        self._route = route
        self._labels = labels
        plain = [entry for entry in entries if not entry.marker and route.strict is not False]
        self._accepted_keys = {entry.key for entry in plain}
        self._known = [entry for entry in plain if entry.matches(route.known_as)]
        if route.alias:
            self._known += [Entry("", route.alias, key, str(pins.path)) for key in pins.of(route.alias)]
        self._authorities = {entry.key for entry in entries if entry.marker == AUTHORITY}
        self._revoked = {entry.key: entry.place for entry in entries if entry.marker == REVOKED}
        self._is_renewed = False
        self.key = ""

    def algorithms(self, supported: Sequence[str]) -> list[str]:
        """Ask first for a key of a known type, in case the host has gained another since."""
        types = self._pins.types(self._labels) or {entry.key.split()[0] for entry in self._known}
        known = " ".join(types).replace("ssh-rsa", "rsa-sha2-512 rsa-sha2-256").split()
        offered = [name + _CERTIFICATE_SUFFIX for name in supported] if self._authorities else []
        offered += supported
        return sorted(offered, key=lambda name: name.removesuffix(_CERTIFICATE_SUFFIX) not in known)

    def check(self, key: str, certificate_text: str | None) -> None:
        self.key = key
        certificate, signer = _read_certificate(certificate_text)
        self._refuse_revoked([key, *filter(None, [signer, certificate_text])], certificate_text or key)
        self._pins.presented[self._labels[0]] = key
        problem = self._certificate_problem(certificate) if certificate and signer in self._authorities else None
        is_certified = problem == ""
        pinned = [self._pins.of(label) for label in self._labels]
        # A certificate authenticates the address. It cannot show that a node's name has moved to another machine.
        self._is_renewed = is_certified and all(keys == pinned[0] for keys in pinned) and key not in pinned[0]
        if self._is_renewed:
            return
        self._pins.check(self._labels, key)
        if any(pinned) or is_certified or self._pins.is_forgotten(self._labels[0]):
            return
        if key not in self._accepted_keys.union(entry.key for entry in self._known):
            self._check_unknown_key(problem)

    def pin(self) -> None:
        """Only after the login, so that a mistyped address does not pin some other machine to this name."""
        if self._is_renewed:
            self._pins.forget(self._labels)
        self._pins.pin(self._labels, self.key)

    def _check_unknown_key(self, problem: str | None) -> None:
        presented = fingerprint(self.key)
        trust = f"run `gpufab trust {shlex.quote(self._labels[0])}`"
        if problem:
            fix = f"Have it signed again, or check {presented} and {trust}."
            raise GpufabError(f"the host certificate {problem}", fix)
        if self._known:
            entry = self._known[0]
            raise GpufabError(
                f"the host key has changed: the host presents {presented}, "
                f"but {entry.place} has {fingerprint(entry.key)} for {self._route.known_as}",
                f"If the machine was reinstalled or replaced, {trust}. "
                "If not, someone may be intercepting the connection.",
            )
        if self._route.strict:
            raise GpufabError(
                f"the host key {presented} is not known, and StrictHostKeyChecking is yes",
                f"If that is its key, {trust}, or add it to your known_hosts.",
            )

    def _certificate_problem(self, certificate: SSHCertificate) -> str:
        """Why a certificate that names a trusted authority does not count. Empty if it does."""
        try:
            certificate.verify_cert_signature()
        except (InvalidSignature, UnsupportedAlgorithm, ValueError):
            return "has a bad signature"
        name = (self._route.alias or self._route.host).lower()
        principals = [principal.decode(errors="replace") for principal in certificate.valid_principals]
        if certificate.type != SSHCertificateType.HOST or certificate.critical_options:
            return "is not a plain certificate for a host"
        if time.time() < certificate.valid_after:
            return "is not valid yet"
        if time.time() >= certificate.valid_before:
            return "has expired"
        if principals and not any(matches_pattern(name, principal) for principal in principals):
            return f"is for {', '.join(principals)}, not for {name}"
        return ""

    def _refuse_revoked(self, keys: Sequence[str], presented: str) -> None:
        place = next((self._revoked[key] for key in keys if key in self._revoked), None)
        if not place and self._route.revoked_keys and _is_revoked_in(self._route.revoked_keys, keys, presented):
            place = str(self._route.revoked_keys)
        if place:
            raise GpufabError(
                f"the host key {fingerprint(self.key)}, or the authority that signed it, is revoked in {place}",
                "Give the machine new host keys. Until then, someone may be impersonating it.",
            )


def _read_entries(path: Path) -> Iterator[Entry]:
    """As in ssh, a file or a line that cannot be read is skipped."""
    try:
        lines = path.read_text("utf-8-sig", "replace").splitlines()
    except OSError:
        return
    for number, line in enumerate(lines, 1):
        with contextlib.suppress(ValueError):
            if entry := parse_line(line, f"{path}:{number}"):
                yield entry


def _read_certificate(text: str | None) -> tuple[SSHCertificate | None, str]:
    """The certificate and the key that claims to have signed it. One that cannot be read counts as none."""
    with contextlib.suppress(ValueError, UnsupportedAlgorithm):
        identity = serialization.load_ssh_public_identity(text.encode()) if text else None
        if isinstance(identity, SSHCertificate):
            encoding, key_format = serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
            return identity, identity.signature_key().public_bytes(encoding, key_format).decode()
    return None, ""


def _is_revoked_in(path: Path, keys: Sequence[str], presented: str) -> bool:
    """RevokedHostKeys is a list of keys, or a KRL. As in ssh, no host is accepted while it cannot be read."""
    fix = "Fix that file, or RevokedHostKeys in ~/.ssh/config."
    try:
        listing = path.read_bytes()
        if not listing.startswith(b"SSHKRL"):
            lines = listing.decode("utf-8-sig", "replace").split("\n")
            return any(" ".join(line.split()[:2]) in keys for line in lines)
        with tempfile.NamedTemporaryFile("w", buffering=1) as file:
            file.write(f"{presented}\n")
            result = subprocess.run(["ssh-keygen", "-Q", "-f", path, file.name], capture_output=True, text=True)
    except OSError as error:
        raise GpufabError(f"cannot check for revoked host keys: {error.filename}: {error.strerror}", fix) from None
    if result.returncode and "REVOKED" not in result.stdout:
        raise GpufabError(f"cannot check for revoked host keys in {path}: {result.stderr.strip()}", fix)
    return bool(result.returncode)
