"""The interface that apt and dnf both implement."""

from __future__ import annotations

import abc
from typing import Iterable, Mapping, NamedTuple, Protocol, Sequence

from provision.shared import process

NO_REMOVALS_NOTE = "gpufab never removes a package to make room for another."


class Say(Protocol):
    def __call__(self, text: str, lasting: bool = False) -> None: ...


class Swap(NamedTuple):
    """Package names. The `changed` packages are upgraded or downgraded."""

    added: list[str]
    changed: list[str]
    removed: list[str]


class Upgrade(NamedTuple):
    versions: dict[str, str]  # the new one of each package that is upgraded or added
    kept_back: list[str]


class Packager(abc.ABC):
    """If `scratch` names a directory, the sources come from a private copy in it, and the package lists stay there."""

    SETTINGS: tuple[str, ...]  # the directories and files that say where packages come from

    def __init__(self, scratch: str = "") -> None:
        self.scratch = scratch

    @abc.abstractmethod
    def installed(self, names: Iterable[str]) -> dict[str, str]:
        """Name -> version, for those of `names` that are fully installed."""

    def installed_by_name(self, names: Sequence[str]) -> list[str]:
        """Those of `names` that are installed under exactly that name, and not just provided by another package."""
        return sorted(self.installed(names))

    @abc.abstractmethod
    def is_at_least(self, version: str, minimum: str) -> bool: ...

    @abc.abstractmethod
    def update(self, say: Say) -> list[str]:
        """Refresh the package lists. Errors are returned, since one broken source does not stop the others."""

    @abc.abstractmethod
    def source_problem(self, path: str, say: Say) -> str:
        """Why the sources in this file cannot be used. Empty if they work."""

    @abc.abstractmethod
    def candidates(self, names: Sequence[str]) -> dict[str, str]:
        """Name -> the version that would be installed, for those that the sources offer."""

    @abc.abstractmethod
    def missing_package_fix(self, name: str) -> str:
        """The next step when the sources lack a package."""

    @abc.abstractmethod
    def simulate(self, names: Sequence[str]) -> process.CommandResult:
        """Dry-run an install. The result is a failure if the install would fail."""

    @abc.abstractmethod
    def new_packages(self, names: Sequence[str]) -> list[str]:
        """What installing `names` would add to the node, dependencies included."""

    @abc.abstractmethod
    def would_disturb(self, names: Sequence[str], say: Say) -> str:
        """Inspect the packages of this install, and name the first that would reload systemd or change the driver."""

    @abc.abstractmethod
    def install(self, names: Sequence[str], say: Say) -> None: ...

    @abc.abstractmethod
    def removable(self, names: Sequence[str]) -> list[str]:
        """Those of `names` that no other installed package depends on."""

    @abc.abstractmethod
    def remove(self, names: Sequence[str], say: Say) -> None: ...

    @abc.abstractmethod
    def versions(self, patterns: Sequence[str], exclude_origin: str) -> dict[str, list[str]]:
        """Every available version of each matching package, ignoring holds and sources whose origin is `but_from`."""

    @abc.abstractmethod
    def plan_swap(self, names: Sequence[str], conflicting: Sequence[str]) -> Swap:
        """What `swap` would do. Raises if it would fail."""

    @abc.abstractmethod
    def swap(self, names: Sequence[str], conflicting: Sequence[str], say: Say) -> None:
        """Install, downgrading and removing as needed. The `conflicting` packages may be removed, not upgraded."""

    @abc.abstractmethod
    def plan_upgrade(self, held: Sequence[str]) -> Upgrade:
        """What `upgrade_commands` would do. Raises if they would fail."""

    @abc.abstractmethod
    def upgrade_commands(self, held: Sequence[str]) -> list[list[str]]:
        """The commands that upgrade all packages but `held` and the node's own holds. The last exit code counts."""

    @abc.abstractmethod
    def install_times(self) -> list[tuple[str, float]]:
        """Each installed package, with the time of its latest install or upgrade."""

    def asking_for_reboot(self, versions: Mapping[str, str], say: Say) -> list[str]:
        """Download these packages, and name those whose scripts may ask for a reboot."""
        return []

    def wait_for_lock(self, say: Say) -> None:  # noqa: B027
        """Wait until no other program is installing, if the package manager does not wait by itself."""

    def finish_interrupted(self, say: Say) -> None:  # noqa: B027
        """Finish an interrupted install, if the next install would not."""

    # For a scratch copy only.

    @abc.abstractmethod
    def isolate(self) -> None:
        """Keep lists, caches and hooks apart from the node's own. Call this after SETTINGS has been copied."""

    @abc.abstractmethod
    def use_only(self, directory: str) -> None:
        """Replace every source with this local directory."""

    @abc.abstractmethod
    def files_for(self, names: Sequence[str], offered: Iterable[str]) -> list[str]:
        """Those of the local source's files that an install would read."""

    @abc.abstractmethod
    def download_all(self, names: Sequence[str], directory: str, say: Say) -> None:
        """Download into `directory` everything that a machine with no packages installed would need."""

    @abc.abstractmethod
    def index(self, directory: str) -> None:
        """Write the index that makes a directory of packages a source."""


def packager_for(facts: Mapping[str, object], scratch: str = "") -> Packager:
    if facts.get("family") == "rhel":
        from provision.node.system.dnf import Dnf

        return Dnf(scratch)
    from provision.node.system.apt import Apt

    return Apt(scratch)
