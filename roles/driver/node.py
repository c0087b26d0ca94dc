"""The NVIDIA driver's version: choosing an available one, switching to it, and holding it against upgrades."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from typing import Any, Callable, Iterator, Sequence

from provision.node.machine import Machine
from provision.node.resources.base import Drift, Resource
from provision.node.resources.bundled import REBUILD_BUNDLE, BundledPackages
from provision.node.resources.files import Block, File
from provision.node.resources.text_file import TextFile
from provision.node.sources.network import SourceError
from provision.node.system import boot, driver
from provision.node.system.packager import Packager
from provision.shared import disk, edits, process
from provision.shared.errors import GpufabError

APT_HOLD = "/etc/apt/preferences.d/gpufab-driver"  # read before nvidia-driver-pin, and the first match wins
DNF_HOLD = "/etc/dnf/plugins/versionlock.list"
_PACKAGE_PATTERNS = ("*nvidia*", "libcuda*", "libnv*", "libxnvctrl*", "cuda-drivers*")
_ANY_DRIVER = r"/^[3-9][0-9][0-9]\.[0-9]/"


def _hold(family: str, version: str, names: Sequence[str], exclude_ubuntu: bool = False) -> TextFile:
    """Return the file that holds packages at a driver version. For apt, `names` may be patterns."""
    if family == "rhel":
        lines: list[edits.Line] = [f"{name}-{version}-*" for name in names]
        return Block(DNF_HOLD, "driver", lines)
    branch, packages = version.partition(".")[0], " ".join(names)
    stanzas = [(packages, f"version {version}-*", 1001), (packages, f"version {_ANY_DRIVER}", -1)]
    if exclude_ubuntu:
        # Ubuntu's archive has packages of the same names and versions, with the files divided differently.
        stanzas.insert(0, (f"*nvidia-*{branch} *nvidia-*{branch}-*", "release o=Ubuntu*", -1))
    text = "\n".join(
        f"Package: {pattern}\nPin: {pin}\nPin-Priority: {priority}\n" for pattern, pin, priority in stanzas
    )
    header = "# Written by gpufab: an upgrade of the driver under its loaded module stops new GPU work.\n"
    return File(APT_HOLD, header + text if names else None)


@dataclass(frozen=True)
class DriverHold(Resource):
    """These packages, at this version of the driver and no other. Without `names`, nothing is held."""

    version: str
    names: Sequence[str]

    def label(self) -> str:
        return "driver version"

    def affects_sources(self) -> bool:
        return True

    def read(self, machine: Machine) -> Drift | None:
        drift = _hold(machine.facts["family"], self.version, self.names).read(machine)
        summary = f"hold at {self.version}" if self.names else "end the hold"
        return drift._replace(summary=summary) if drift else None

    def repair(self, machine: Machine) -> None:
        _hold(machine.facts["family"], self.version, self.names).repair(machine)

    def collect_packages(
        self, machine: Machine, packager: Packager, package_directory: str, errors: Sequence[str]
    ) -> None:
        """Make a scratch copy of the sources offer what the held node is offered."""
        family = machine.facts["family"]
        if self.names:
            _pin_scratch_sources(packager, family, self.version, _hold(family, self.version, self.names))


@dataclass(frozen=True)
class DriverVersion(Resource):
    """A hold at the newest version within `wanted` that all `packages` are offered in. Once chosen, it stays.

    `wanted` is a branch, a version, or empty for any. `Packages` then installs that version on a node without a
    driver. An existing driver is swapped here, in one transaction, if the node is idle.
    """

    wanted: str
    flavour: str
    packages: Sequence[str]
    headers: str  # the package for the kernel that the node boots next

    def label(self) -> str:
        return "driver version"

    def _matches(self, version: str) -> bool:
        return not self.wanted or f"{version}.".startswith(f"{self.wanted}.")

    def _saved_choice(self, machine: Machine) -> dict[str, Any] | None:
        choice: dict[str, Any] | None = machine.state.get("driver", "choice")
        return choice if choice and self._matches(choice["version"]) and choice["flavour"] == self.flavour else None

    def _driver_to_replace(self, machine: Machine) -> str:
        """Describe the installed driver that must be replaced, or return an empty string if there is none."""
        choice = self._saved_choice(machine)
        versions = set(driver.packages(machine.facts["family"]).values())
        if os.path.exists(driver.UNINSTALLER):
            return "the .run installer's driver"
        if choice and choice["version"] in versions and not machine.state.get("driver", "swapping"):
            return ""
        return " and ".join(sorted(versions))

    @staticmethod
    def _file(family: str, choice: dict[str, Any]) -> TextFile:
        return _hold(family, choice["version"], choice["names"], exclude_ubuntu=True)

    def missing_packages(self, machine: Machine) -> list[str]:
        return self._required_packages(machine)

    def uses_sources(self) -> bool:
        return True

    def read(self, machine: Machine) -> Drift | None:
        choice = self._saved_choice(machine)
        old = self._driver_to_replace(machine)
        new = f"{self.wanted or 'the newest'} ({self.flavour})"
        if old:  # the hold is deferred too, or an unattended upgrade would follow it
            machine.defer_if_busy(f"{old} will be replaced with {new}", halts=True)
            return Drift(f"replace {old} with {new}")
        if not choice or machine.state.get("driver", "swapping"):
            return Drift(f"choose {new}, and hold it")
        drift = self._file(machine.facts["family"], choice).read(machine)
        return drift._replace(summary=f"hold at {choice['version']}") if drift else None

    def _required_packages(self, machine: Machine) -> list[str]:
        """Return the packages that will be requested from the sources."""
        return list(self.packages) if not self._saved_choice(machine) or self._driver_to_replace(machine) else []

    def repair(self, machine: Machine) -> None:
        state = machine.state
        family = machine.facts["family"]
        choice = self._saved_choice(machine)
        must_swap = bool(self._driver_to_replace(machine))
        if must_swap or not choice:
            with self._sources(machine) as (packager, errors):
                versions = _offered(packager)
                choice = choice or self._choose(packager, versions, family, errors)
                self._require_headers(packager)
            if must_swap:
                self._swap(machine, choice, versions)
                return
            state.put("driver", "chosen_in", boot.boot_id())
        state.update("driver", {"choice": choice, "swapping": None})
        self._file(family, choice).repair(machine)

    def pinned_packages(self, machine: Machine) -> list[str]:
        return self._required_packages(machine)

    def from_bundle(self, package_directory: str, files: Sequence[str]) -> Resource:
        return BundledDriverVersion(**vars(self), package_directory=package_directory, files=files)

    def try_sources(self, machine: Machine, packager: Packager, update: Callable[[], Sequence[str]] | None) -> None:
        if update:
            self._require_offers(machine, packager, update())

    def _require_offers(self, machine: Machine, packager: Packager, errors: Sequence[str]) -> None:
        """Raise if this scratch copy of the sources lacks the driver or the kernel headers."""
        self._choose(packager, _offered(packager), machine.facts["family"], errors)
        self._require_headers(packager)

    def collect_packages(
        self, machine: Machine, packager: Packager, package_directory: str, errors: Sequence[str]
    ) -> None:
        """Make a scratch copy of the sources offer the version that a blank node will get, and no other."""
        family = machine.facts["family"]
        choice = self._choose(packager, _offered(packager), family, [])
        _pin_scratch_sources(packager, family, choice["version"], self._file(family, choice))
        # They are downloaded here too, because an equal Packages of another node is collected only once.
        packager.download_all(self.packages, package_directory, machine.say)

    @contextlib.contextmanager
    def _sources(self, machine: Machine) -> Iterator[tuple[Packager, list[str]]]:
        """Yield the packager with updated package lists, and the errors of that update."""
        errors = [] if machine.lists_are_fresh else machine.packager.update(machine.say)
        machine.lists_are_fresh = True
        yield machine.packager, errors

    def _receive(self, machine: Machine, packager: Packager, names: Sequence[str]) -> None:
        """Make these packages available, if the package manager does not fetch them itself."""

    def _choose(
        self, packager: Packager, versions: dict[str, set[str]], family: str, errors: Sequence[str]
    ) -> dict[str, Any]:
        complete = sorted(
            set.intersection(*(versions.get(name, set()) for name in self.packages)), key=boot.version_numbers
        )
        matching = list(filter(self._matches, complete))
        if not matching:
            cause = f"the sources do not offer all of {', '.join(self.packages)} in {self.wanted or 'one version'}"
            newest = {version.partition(".")[0]: version for version in complete}
            suggestions = [
                version for version in complete if version.startswith(self.wanted[:3]) or version in newest.values()
            ]
            if suggestions:
                fix = f"Set driver_version to an available version: {', '.join(suggestions[-8:])}."
            else:
                fix = f"Set driver_version to another branch. {packager.missing_package_fix(self.packages[0])}"
            raise SourceError("\n".join([cause, *errors[:4]]), fix, evidence="\n".join(errors[:4]))
        if family == "rhel":
            names = sorted(name for name in versions if matching[-1] in versions[name])
        else:
            names = list(_PACKAGE_PATTERNS)
        return {"version": matching[-1], "flavour": self.flavour, "names": names}

    def _require_headers(self, packager: Packager) -> None:
        if not packager.candidates([self.headers]):
            raise GpufabError(
                f"the sources offer no {self.headers}, without which the driver's module cannot be built",
                "Distributions drop the headers of old kernels. Install the current kernel, and run again with "
                "--reboot. If the kernel is your own, install its headers.",
            )

    def _swap(self, machine: Machine, choice: dict[str, Any], versions: dict[str, set[str]]) -> None:
        state = machine.state
        family = machine.facts["family"]
        version = choice["version"]
        old = driver.packages(family)
        hold = self._file(family, choice)
        obsolete = [name for name in old if version not in versions.get(name, ())]

        def with_version(packages: Sequence[str]) -> list[str]:
            return [f"{name}-{version}" if family == "rhel" else name for name in packages]

        names = [self.headers, *with_version(self.packages)]  # without headers, DKMS could not build the module
        machine.packager.wait_for_lock(machine.say)
        self.read(machine)  # work may have begun meanwhile
        machine.packager.finish_interrupted(machine.say)
        before = {key: state.get("driver", key) for key in ("choice", "swapping")}
        old_hold = disk.read(hold.path)
        with contextlib.ExitStack() as cleanup:
            state.update("driver", {"choice": choice, "swapping": True})
            try:
                hold.repair(machine)
                packager, _ = cleanup.enter_context(self._sources(machine))
                # NVIDIA's dependencies say "or later", so a downgrade would leave newer libraries in place.
                handled = {*self.packages, *obsolete, *packager.plan_swap(names, obsolete).removed}
                names += with_version([name for name in old if name not in handled])
                plan = packager.plan_swap(names, obsolete)
                _check_removals(plan.removed)
                self._receive(machine, packager, [*plan.added, *plan.changed])
            except GpufabError:
                machine.write(hold.path, old_hold, **hold.part())
                state.update("driver", before)
                raise
            if not before["choice"] or not (before["swapping"] or before["choice"]["version"] in old.values()):
                state.put("driver", "replaced", True)  # gpufab did not install the old driver
            state.put("driver", "swapped_in", boot.boot_id())
            state.update("packages", dict.fromkeys(plan.added, True))
            if os.path.exists(driver.UNINSTALLER):
                process.stream([driver.UNINSTALLER, "--silent"], machine.say).check("nvidia-uninstall")
            packager.swap(names, obsolete, machine.say)
        others = [name for name, installed in driver.packages(family).items() if installed != version]
        if leftovers := machine.packager.removable(others):
            machine.packager.remove(leftovers, machine.say)
        state.put("driver", "swapping", None)


@dataclass(frozen=True)
class BundledDriverVersion(DriverVersion):
    """Chosen from the versions that the bundle has."""

    package_directory: str = ""
    files: Sequence[str] = ()

    @property
    def _bundle(self) -> BundledPackages:
        return BundledPackages([], package_directory=self.package_directory, files=self.files)

    def try_sources(self, machine: Machine, packager: Packager, update: Callable[[], Sequence[str]] | None) -> None:
        with self._sources(machine) as (bundle, _):
            self._require_offers(machine, bundle, [f"The sources are the bundle's. {REBUILD_BUNDLE}"])

    @contextlib.contextmanager
    def _sources(self, machine: Machine) -> Iterator[tuple[Packager, list[str]]]:
        with self._bundle.open_repository(machine) as (packager, _):
            yield packager, []

    def _receive(self, machine: Machine, packager: Packager, names: Sequence[str]) -> None:
        starts = tuple(name + dash for name in names for dash in "_-")
        self._bundle.fetch(machine, packager, (file for file in self.files if file.startswith(starts)))


def _check_removals(removed: Sequence[str]) -> None:
    others = [name for name in removed if not driver.NVIDIA_PACKAGE.match(name) or "container" in name]
    if others:
        raise GpufabError(
            f"the new driver would remove {', '.join(others)}, so the old one stays",
            "Remove those packages yourself, or revert the change to the inventory.",
        )


def _offered(packager: Packager) -> dict[str, set[str]]:
    """Map each package name to the driver versions in which NVIDIA offers it."""
    offers = packager.versions(_PACKAGE_PATTERNS, exclude_origin="Ubuntu")
    offered = {name: {match[1] for match in map(driver.VERSION.match, offers[name]) if match} for name in offers}
    return {name: versions for name, versions in offered.items() if versions}


def _pin_scratch_sources(packager: Packager, family: str, version: str, hold: TextFile) -> None:
    """Restrict a scratch copy of the sources to one driver version."""
    if family != "rhel":
        disk.write(packager.scratch + APT_HOLD, hold.edit(None) or "")
        return
    # dnf's versionlock reads only the node's own list. dnf takes the last of two equal settings.
    others = [f"{name}-{other}" for name, versions in _offered(packager).items() for other in versions - {version}]
    path = f"{packager.scratch}/etc/dnf/dnf.conf"
    disk.write(path, f"{disk.read(path)}\nexcludepkgs={','.join(sorted(others))}\n")
