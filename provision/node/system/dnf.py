"""rpm and dnf."""

from __future__ import annotations

import glob
import os
import re
from typing import Iterable, Sequence

from provision.node.system.packager import NO_REMOVALS_NOTE, Packager, Say, Swap, Upgrade
from provision.shared import disk, os_release, process
from provision.shared.errors import GpufabError

_FIELDS = "%{name} %{version} %{release} %{arch}\n"
_INSTALL = ("install", "--setopt=best=1", "--setopt=install_weak_deps=0")
_ROW = re.compile(r"^ (\S+)\s+(\S+)\s+(?:\d+:)?(\S+-\S+)\s+\S+\s+[\d.]+ [ kMG]", re.MULTILINE)
_TOUCHES_SYSTEMD = re.compile(r"/systemd/system/|systemctl|systemd-update-helper")
_TIMEOUT_SECONDS = 900


def _parse_versions(listing: str) -> dict[str, str]:
    """Map every form of each listed package's name (with version, release or architecture) to its version."""
    versions = {}
    for row in map(str.split, listing.splitlines()):
        if len(row) == 4:
            name, version, release, arch = row
            full = f"{name}-{version}-{release}"
            spellings = (name, f"{name}.{arch}", f"{name}-{version}", full, f"{full}.{arch}")
            versions.update(dict.fromkeys(spellings, f"{version}-{release}"))
    return versions


def _parse_transaction(table: str, heading: str) -> list[tuple[str, str]]:
    """The (name, file name) of each package in dnf's table, under the headings that start with `heading`."""
    sections = re.findall(rf"^(?:{heading})[^\n]*:\n((?: .*\n)*)", table, re.MULTILINE)
    return [(name, f"{name}-{version}.{arch}.rpm") for name, arch, version in _ROW.findall("".join(sections))]


class Dnf(Packager):
    SETTINGS = ("/etc/yum.repos.d", "/etc/dnf/dnf.conf")

    def _argv(self, *words: str) -> list[str]:
        # rpm knows the release only through the distribution's own package, which an empty root lacks.
        options = [f"--releasever={_release()}"] if "--installroot" in " ".join(words) else []
        if self.scratch:
            directories = {"reposdir": "/etc/yum.repos.d", "cachedir": "/cache", "logdir": "/log"}
            options += [f"--setopt={name}={self.scratch}{path}" for name, path in directories.items()]
            options += [f"--config={self.scratch}/etc/dnf/dnf.conf"]
        return ["dnf", "--setopt=*.skip_if_unavailable=1", *options, *words]

    def installed(self, names: Iterable[str]) -> dict[str, str]:
        names = list(names)
        if not names:
            return {}
        result = process.run(["rpm", "-q", "--qf", _FIELDS, "--", *names])
        if result.code and not re.search("is not installed", result.out):
            result.check("rpm")
        return self._resolve_names(names, result.out, ["rpm", "-q", "--qf", _FIELDS, "--whatprovides"])

    def installed_by_name(self, names: Sequence[str]) -> list[str]:
        versions = _parse_versions(process.run(["rpm", "-q", "--qf", _FIELDS, "--", *names]).out)
        return sorted(name for name in names if name in versions)

    def _resolve_names(self, names: Sequence[str], listing: str, provider_query: Sequence[str]) -> dict[str, str]:
        """The version of each name. A name may be provided by another package, as curl is by curl-minimal."""
        versions = _parse_versions(listing)
        for name in set(names) - versions.keys():
            result = process.run([*provider_query, name], _TIMEOUT_SECONDS)
            if not result.code:
                for version in _parse_versions(result.out).values():
                    versions[name] = version
        return {name: versions[name] for name in names if name in versions}

    def is_at_least(self, version: str, minimum: str) -> bool:
        if not re.fullmatch(r"[\w.+~^-]+", minimum):
            raise GpufabError(f"{minimum!r} is not a version", "Use a version such as 1.19.1.")
        compare = f'%{{lua:print(rpm.vercmp("{version}", "{minimum}"))}}'
        return int(process.run(["rpm", "--eval", compare]).check("rpm")) >= 0

    def update(self, say: Say) -> list[str]:
        result = process.stream(self._argv("-y", "--refresh", "makecache"), say)
        return re.findall(r"^(?:Error|Failed to|  - ).*", result.out, re.MULTILINE)

    def source_problem(self, path: str, say: Say) -> str:
        sections = re.findall(r"^\[(.+)\]((?:\n(?!\[).*)*)", disk.read(self.scratch + path) or "", re.MULTILINE)
        names = [name for name, body in sections if not re.search(r"(?mi)^enabled\s*=\s*(0|false|no)", body)]
        if not names:
            return ""
        strict = [f"--repo={','.join(names)}", "--setopt=*.skip_if_unavailable=0"]
        result = process.stream(self._argv("-y", *strict, "--refresh", "makecache"), say)
        return result.tail(5) if result.code else ""

    def candidates(self, names: Sequence[str]) -> dict[str, str]:
        query = self._argv("-qy", "repoquery", "--latest-limit=1", "--qf", _FIELDS)
        listing = process.run([*query, "--", *names], _TIMEOUT_SECONDS).out if names else ""
        return {**self.installed(names), **self._resolve_names(names, listing, [*query, "--whatprovides"])}

    def missing_package_fix(self, name: str) -> str:
        return f"Check the node's sources and mirror with `dnf repolist` and `dnf info {name}`."

    def simulate(self, names: Sequence[str]) -> process.CommandResult:
        return self._dry_run(*_INSTALL, *names)

    def _dry_run(self, *words: str) -> process.CommandResult:
        result = process.run(self._argv("--assumeno", *words), _TIMEOUT_SECONDS)
        return result._replace(code=0) if "Operation aborted" in result.err else result

    def new_packages(self, names: Sequence[str]) -> list[str]:
        return [name for name, _ in _parse_transaction(self.simulate(names).out, "Installing")]

    def would_disturb(self, names: Sequence[str], say: Say) -> str:
        import tempfile

        with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
            download = self._argv("-y", *_INSTALL, "--downloadonly", f"--destdir={directory}", *names)
            process.stream(download, say).check("dnf")
            for file in sorted(os.listdir(directory)):
                contents = process.run(
                    ["rpm", "-qp", "--nosignature", "--list", "--scripts", f"{directory}/{file}"]
                ).out
                if re.search("nvidia|cuda", file) or _TOUCHES_SYSTEMD.search(contents):
                    return file.rsplit("-", 2)[0]
        return ""

    def install(self, names: Sequence[str], say: Say) -> None:
        if names:
            result = process.stream(self._argv("-y", *_INSTALL, *names), say)
            result.check("dnf install", f"Fix what dnf reports and run again. {NO_REMOVALS_NOTE}")

    def versions(self, patterns: Sequence[str], exclude_origin: str) -> dict[str, list[str]]:
        ignore_holds = ["--disableplugin=versionlock"]
        if self.scratch:
            ignore_holds.append("--disableexcludes=main")
        query = self._argv("-qy", *ignore_holds, "repoquery", "--qf", _FIELDS, "--", *patterns)
        versions: dict[str, list[str]] = {}
        for row in map(str.split, process.run(query, _TIMEOUT_SECONDS).check("dnf repoquery").splitlines()):
            if len(row) == 4:
                versions.setdefault(row[0], []).append(row[1])
        return versions

    def plan_swap(self, names: Sequence[str], conflicting: Sequence[str]) -> Swap:
        table = self.simulate(["--allowerasing", *names]).check("planning the swap", "Fix what dnf reports.")

        def names_under(heading: str) -> list[str]:
            return [name for name, _ in _parse_transaction(table, heading)]

        return Swap(added=names_under("Inst"), changed=names_under("Upgr|Downgr"), removed=names_under("Removing"))

    def swap(self, names: Sequence[str], conflicting: Sequence[str], say: Say) -> None:
        result = process.stream(self._argv("-y", *_INSTALL, "--allowerasing", *names), say)
        result.check("dnf install", "Fix what dnf reports and run again.")

    def plan_upgrade(self, held: Sequence[str]) -> Upgrade:
        table = self._dry_run(*_upgrade_words(held)).check("planning the upgrade", "Fix what dnf reports.")
        files = _parse_transaction(table, "Installing|Upgrading")
        versions = {name: file[len(name) + 1 :].rsplit(".", 2)[0] for name, file in files}
        return Upgrade(versions, sorted({name for name, _ in _parse_transaction(table, "Skipping")} - set(versions)))

    def upgrade_commands(self, held: Sequence[str]) -> list[list[str]]:
        return [self._argv("-y", *_upgrade_words(held))]

    def install_times(self) -> list[tuple[str, float]]:
        listing = process.run(["rpm", "-qa", "--qf", "%{name} %{installtime}\n"]).check("rpm")
        return [(name, float(at)) for name, at in re.findall(r"(?m)^(\S+) (\d+)$", listing)]

    def removable(self, names: Sequence[str]) -> list[str]:
        names = list(names)
        while names:
            errors = process.run(["rpm", "--erase", "--test", "--", *names]).err
            requirements = re.findall(r"^\s+(\S+).* is needed by", errors, re.MULTILINE)
            needed = process.run(
                ["rpm", "-q", "--qf", "%{name}\n", "--whatprovides", "--", *requirements]
            ).out.splitlines()
            if not set(needed).intersection(names):
                break
            names = [name for name in names if name not in needed]
        return names

    def remove(self, names: Sequence[str], say: Say) -> None:
        # dnf would also remove every package that depends on them.
        process.stream(["rpm", "--erase", "--", *names], say).check("rpm --erase")

    def isolate(self) -> None:
        os.makedirs(f"{self.scratch}/etc/yum.repos.d", exist_ok=True)
        if disk.read(f"{self.scratch}/etc/dnf/dnf.conf") is None:
            disk.write(f"{self.scratch}/etc/dnf/dnf.conf", "[main]\n")

    def use_only(self, directory: str) -> None:
        import shutil

        shutil.rmtree(f"{self.scratch}/etc/yum.repos.d")
        source = f"[gpufab-bundle]\nname=gpufab-bundle\nbaseurl=file://{directory}\ngpgcheck=0\nmodule_hotfixes=1\n"
        disk.write(f"{self.scratch}/etc/yum.repos.d/bundle.repo", source)

    def files_for(self, names: Sequence[str], offered: Iterable[str]) -> list[str]:
        rows = _parse_transaction(self.simulate(names).out, "Installing|Upgrading|Downgrading")
        return sorted({file for _, file in rows}.intersection(offered))

    def download_all(self, names: Sequence[str], directory: str, say: Say) -> None:
        empty_system = [
            f"--installroot={self.scratch}/root",
            "--setopt=varsdir=/etc/dnf/vars",
            f"--setopt=module_platform_id=platform:el{_release()}",
            "--disableplugin=versionlock",  # this machine's holds do not apply to the nodes
        ]
        argv = self._argv("-y", *empty_system, *_INSTALL, "--downloadonly", f"--destdir={directory}")
        process.stream([*argv, *names], say).check("dnf", "Fix what dnf reports and run again.")
        if siblings := _siblings(directory):  # these are optional, so a failure is ignored
            process.stream([*argv, "--setopt=best=0", "--skip-broken", "--setopt=strict=0", *siblings], say)

    def index(self, directory: str) -> None:
        process.run(["createrepo_c", "--no-database", directory], _TIMEOUT_SECONDS).check("createrepo_c")


def _upgrade_words(held: Sequence[str]) -> list[str]:
    """With best=1, a hold that rules out a package's newest version would fail the whole upgrade."""
    return ["upgrade", "--setopt=best=0", "--setopt=install_weak_deps=0", *(f"--exclude={name}" for name in held)]


def _release() -> str:
    return os_release.current()["version"].partition(".")[0]


def _siblings(directory: str) -> list[str]:
    """Packages built from one source require each other's exact version, so a node must upgrade them together."""

    def sources(*query: str) -> dict[str, str]:
        listing = process.run(["rpm", "--nosignature", "--qf", "%{name} %{sourcerpm}\n", *query], _TIMEOUT_SECONDS).out
        return {name: source.rsplit("-", 2)[0] for name, source in re.findall(r"(?m)^(\S+) (\S+)$", listing)}

    downloaded = sources("-qp", *glob.glob(f"{directory}/*.rpm"))
    return [name for name, source in sources("-qa").items() if source in downloaded.values() and name not in downloaded]
