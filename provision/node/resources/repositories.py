"""Where packages come from: signed repositories, and a mirror of the distribution's own."""

from __future__ import annotations

import glob
import os
import re
from dataclasses import dataclass, field
from typing import Mapping, Sequence

from provision.node.machine import Machine
from provision.node.resources.base import Drift, Resource
from provision.node.resources.text_file import diff
from provision.node.sources import mirrors, network
from provision.node.system import openpgp
from provision.node.system.packager import Packager, Say
from provision.shared import disk
from provision.shared.errors import GpufabError

_PROXY_HINT = "or set a proxy or a mirror in the inventory (docs/guides/networks.md)."


class Repository(Resource):
    """A source signed by the key with this fingerprint."""

    name: str
    url: str
    key_url: str
    fingerprint: str

    @property
    def path(self) -> str:
        raise NotImplementedError

    @property
    def key_path(self) -> str:
        raise NotImplementedError

    def entry(self, root: str = "") -> str:
        """The text at `path`, with the key stored under `root`."""
        raise NotImplementedError

    def is_listed_by_others(self, machine: Machine) -> bool:
        return False

    def _require_single_words(self, *words: str) -> None:
        if not re.fullmatch(r'[!"$-~]+', "".join(words)):
            raise GpufabError(f"{self.url!r} cannot be a package source", "Write its URL without spaces or #.")

    def _is_expected_key(self, text: str | None) -> bool:
        return set(openpgp.fingerprints(text or "")) == {self.fingerprint.replace(" ", "").upper()}

    def may_download(self, machine: Machine) -> bool:
        return True

    def uses_sources(self) -> bool:
        return True

    def read(self, machine: Machine) -> Drift | None:
        old = disk.read(self.path)
        if self.is_listed_by_others(machine):
            return None if old is None else Drift("use the node's existing entry", diff(self.path, old, None))
        if old != self.entry():
            return Drift("add" if old is None else "update", diff(self.path, old, self.entry()))
        if machine.state.get("unfinished", self.label()):
            return Drift("validate an interrupted change")
        return None if self._is_expected_key(disk.read(self.key_path)) else Drift("fetch the signing key")

    def repair(self, machine: Machine) -> None:
        if self.is_listed_by_others(machine):
            machine.write(self.path, None)
            return
        previous = {path: disk.read(path) for path in (self.path, self.key_path)}
        if machine.state.get("unfinished", self.label()):
            previous = dict.fromkeys(previous)  # the current files were never validated
        key = self.fetch_key()
        machine.state.put("unfinished", self.label(), True)
        machine.write(self.key_path, key, 0o644)
        machine.write(self.path, self.entry(), 0o644)
        problem = machine.packager.source_problem(self.path, machine.say)
        if problem:
            for path, text in previous.items():
                machine.write(path, text)
        machine.state.put("unfinished", self.label(), None)
        if problem:
            raise self.unusable(problem, ", so the source was removed again")

    def unusable(self, problem: str, outcome: str = "") -> GpufabError:
        return network.SourceError(
            f"{self.label().split()[0]} cannot use {self.url}{outcome}:\n{problem}",
            f"Check that the node reaches it and that it has this release, {_PROXY_HINT}",
            evidence=problem,
        )

    def fetch_key(self) -> str:
        try:
            text = network.fetch(self.key_url).decode(errors="replace")
        except OSError as error:
            raise network.SourceError(
                f"cannot fetch the signing key {self.key_url}: {network.describe_error(error)}",
                f"Check that the node reaches it, {_PROXY_HINT}",
                evidence=str(error),
            ) from None
        if self._is_expected_key(text):
            return text
        fingerprints = openpgp.fingerprints(text)
        if not fingerprints:
            raise GpufabError(
                f"{self.key_url} is not a signing key; it begins {text[:60]!r}",
                "A portal or proxy may have answered in its place. Check the node's route to that address.",
            )
        raise GpufabError(
            f"{self.key_url} has the fingerprint {', '.join(fingerprints)}, not {self.fingerprint}",
            "If the vendor or your mirror really signs with that key, set its fingerprint in the inventory.",
        )


@dataclass(frozen=True)
class AptRepository(Repository):
    """If the node already lists the URL, that entry is used instead."""

    name: str
    url: str
    suite: str
    components: Sequence[str]
    key_url: str
    fingerprint: str

    def label(self) -> str:
        return f"apt source {self.name}"

    @property
    def path(self) -> str:
        return f"/etc/apt/sources.list.d/gpufab-{self.name}.list"

    @property
    def key_path(self) -> str:
        return f"/etc/apt/keyrings/gpufab-{self.name}.asc"

    def entry(self, root: str = "") -> str:
        self._require_single_words(self.url, self.suite, *self.components)
        return " ".join(["deb", f"[signed-by={root}{self.key_path}]", self.url, self.suite, *self.components]) + "\n"

    def is_listed_by_others(self, machine: Machine) -> bool:
        """A second entry for one URL with another key would break all of apt."""
        lists = ["/etc/apt/sources.list", *glob.glob("/etc/apt/sources.list.d/*.list")]
        stanzas = [disk.read(path) or "" for path in lists if path != self.path]
        for path in glob.glob("/etc/apt/sources.list.d/*.sources"):
            stanzas += re.split(r"\n\s*\n", disk.read(path) or "")
        enabled = "\n".join(text for text in stanzas if not re.search(r"(?im)^Enabled:\s*no", text))
        words = re.sub(r"#.*", "", enabled).replace("$(ARCH)", machine.facts["architecture"]).split()
        return self.url.partition("://")[2].rstrip("/") in {word.partition("://")[2].rstrip("/") for word in words}


@dataclass(frozen=True)
class DnfRepository(Repository):
    """Its packages must be signed, unless `options`, which are further lines of the .repo file, say otherwise."""

    name: str
    url: str
    key_url: str
    fingerprint: str
    options: Mapping[str, str] = field(default_factory=dict)

    def label(self) -> str:
        return f"dnf source {self.name}"

    @property
    def path(self) -> str:
        return f"/etc/yum.repos.d/gpufab-{self.name}.repo"

    @property
    def key_path(self) -> str:
        return f"/etc/pki/rpm-gpg/gpufab-{self.name}.asc"

    def entry(self, root: str = "") -> str:
        self._require_single_words(self.url)
        key = f"file://{root}{self.key_path}"
        values = {"name": self.name, "baseurl": self.url, "gpgcheck": "1", "gpgkey": key, **self.options}
        return f"[gpufab-{self.name}]\n" + "".join(f"{name}={value}\n" for name, value in values.items())


@dataclass(frozen=True)
class DistributionMirror(Resource):
    """The distribution's own sources, pointed at the archives under `base`. An empty `base` restores them.

    If it `must_answer` and does not, the change is undone.
    """

    base: str
    must_answer: bool = True

    def label(self) -> str:
        return "the distribution's sources"

    def changes(self) -> dict[str, tuple[str, str]]:
        """Map the path of each file that must change to its old and new text."""
        patterns = ("/etc/apt/sources.list", "/etc/apt/sources.list.d/*", "/etc/yum.repos.d/*")
        paths = sorted(path for pattern in patterns for path in glob.glob(pattern))
        texts = {path: disk.read(path) or "" for path in paths if path.endswith((".list", ".sources", ".repo"))}
        new = {path: mirrors.mirrored(os.path.basename(path), text, self.base) for path, text in texts.items()}
        return {path: (text, new[path]) for path, text in texts.items() if text != new[path]}

    def may_download(self, machine: Machine) -> bool:
        return True

    def uses_sources(self) -> bool:
        return True

    def read(self, machine: Machine) -> Drift | None:
        changes = self.changes()
        redacted_diff = re.sub(
            r"(?<=://)[^/\s]+@", "***@", "\n".join(diff(path, *texts) for path, texts in changes.items())
        )
        return Drift(f"use {self.base}" if self.base else "use no mirror", redacted_diff) if changes else None

    def repair(self, machine: Machine) -> None:
        changes = self.changes()
        for path, (_, new) in changes.items():
            machine.write(path, new, mirrored=True)
        machine.lists_are_fresh = False
        try:
            self.require_usable(machine.packager, list(changes), machine.say)
        except GpufabError:
            for path, (old, _) in changes.items():
                machine.write(path, old, mirrored=True)
            raise

    def require_usable(self, packager: Packager, paths: Sequence[str], say: Say) -> None:
        if not self.base or not self.must_answer:
            return
        for path in paths:
            problem = packager.source_problem(path, say)
            if self.base.partition("://")[2] in problem:  # ignore errors of other sources in the same file
                raise network.SourceError(
                    f"the mirror {self.base} cannot be used:\n{problem}",
                    "Give the parent of debian/, ubuntu/, rocky/ or almalinux/, and check that the node reaches it.",
                    evidence=problem,
                )
