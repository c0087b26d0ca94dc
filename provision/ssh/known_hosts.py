"""OpenSSH's known_hosts format: patterns, hashed names, @cert-authority and @revoked."""

import base64
import functools
import hmac
import os
import re
from dataclasses import dataclass

from provision.shared.keys import fingerprint

AUTHORITY = "@cert-authority"
REVOKED = "@revoked"


@dataclass(frozen=True)
class Entry:
    marker: str
    hosts: str
    key: str  # "TYPE BASE64"
    place: str  # FILE:LINE

    @functools.cached_property
    def is_literal(self) -> bool:
        return not self.marker and not re.search(r"[|*?!]", self.hosts)

    def matches(self, name: str) -> bool:
        name = name.lower()
        if self.is_literal:
            return name in self.hosts.lower().split(",")
        if self.hosts.startswith("|"):
            try:
                salt, digest = map(base64.b64decode, self.hosts.removeprefix("|1|").split("|"))
            except ValueError:
                return False
            return hmac.digest(salt, name.encode(), "sha1") == digest
        patterns = self.hosts.lower().split(",")
        matched = [pattern for pattern in patterns if matches_pattern(name, pattern.removeprefix("!"))]
        return bool(matched) and not any(pattern.startswith("!") for pattern in matched)


def hash_name(name: str) -> str:
    """A name as OpenSSH's HashKnownHosts writes it."""
    salt = os.urandom(20)
    parts = (salt, hmac.digest(salt, name.lower().encode(), "sha1"))
    return "|1|" + "|".join(base64.b64encode(part).decode() for part in parts)


def matches_pattern(name: str, pattern: str) -> bool:
    if "*" not in pattern and "?" not in pattern:
        return name == pattern
    return bool(re.fullmatch(re.escape(pattern).replace(r"\*", ".*").replace(r"\?", "."), name))


def parse_line(line: str, place: str) -> Entry | None:
    """None for a comment or a blank line. Raises ValueError for anything else that is not an entry."""
    fields = line.partition("#")[0].split()
    if not fields:
        return None
    marker = fields.pop(0) if fields[0].startswith("@") else ""
    if marker not in ("", AUTHORITY, REVOKED) or len(fields) < 3:
        raise ValueError(place)
    key = " ".join(fields[1:3])
    fingerprint(key)  # raises ValueError if the key is not base64
    return Entry(marker, fields[0], key, place)
