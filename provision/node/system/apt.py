"""dpkg and apt."""

from __future__ import annotations

import fcntl
import os
import re
import struct
import time
from typing import Iterable, Mapping, Sequence

from provision.node.system.packager import NO_REMOVALS_NOTE, Packager, Say, Swap, Upgrade
from provision.shared import disk, process
from provision.shared.errors import GpufabError

_LOCKS = ("/var/lib/dpkg/lock-frontend", "/var/lib/dpkg/lock", "/var/lib/apt/lists/lock")
_LOCK_TIMEOUT_SECONDS = 900
_FLOCK = struct.Struct("hhqqi")
# needrestart would restart other people's services after an install.
_ENV = {"DEBIAN_FRONTEND": "noninteractive", "NEEDRESTART_SUSPEND": "1", "APT_LISTCHANGES_FRONTEND": "none"}
_KEEP_CONFIG = ("--force-confdef", "--force-confold")
_INSTALL = (
    "apt-get",
    "install",
    "-qy",
    "--no-install-recommends",
    "--no-remove",
    "--fix-broken",
    "-oDpkg::Use-Pty=0",
    *(f"-oDpkg::Options::={option}" for option in _KEEP_CONFIG),
)
_UPGRADE = ("apt-get", "upgrade", "--with-new-pkgs", *_INSTALL[2:])  # a new kernel is a new package
_TOUCHES_SYSTEMD = re.compile(r"/systemd/system/|/init\.d/|systemctl|deb-systemd-|invoke-rc\.d")
_ISOLATION = """\
Dir::State::Lists "{0}/lists";
Dir::Cache "{0}/cache";
Acquire::Languages "none";
Acquire::Retries "1";
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
#clear APT::Update::Post-Invoke-Stats;
#clear Acquire::IndexTargets::deb::DEP-11;
#clear Acquire::IndexTargets::deb::DEP-11-icons-small;
#clear Acquire::IndexTargets::deb::DEP-11-icons;
#clear Acquire::IndexTargets::deb::Contents-deb;
#clear Acquire::IndexTargets::deb::CNF;
"""


class Apt(Packager):
    SETTINGS = ("/etc/apt",)

    def _argv(self, *words: str) -> list[str]:
        # Only this variable is read early enough to move apt.conf.d.
        return ["env", f"APT_CONFIG={self.scratch}/apt.conf", *words] if self.scratch else list(words)

    def installed(self, names: Iterable[str]) -> dict[str, str]:
        result = process.run(["dpkg-query", "-W", "-f", "${Package} ${db:Status-Status} ${Version}\n", "--", *names])
        if result.code not in (0, 1):  # 1: some of the names are unknown
            result.check("dpkg-query")
        rows = (line.split() for line in result.out.splitlines())
        return {row[0]: row[2] for row in rows if row[1] == "installed"}

    def is_at_least(self, version: str, minimum: str) -> bool:
        return process.run(["dpkg", "--compare-versions", version, "ge", minimum]).code == 0

    def update(self, say: Say) -> list[str]:
        return re.findall(r"^[EW]: .*", self._update(say).out, re.MULTILINE)

    def _update(self, say: Say, *options: str) -> process.CommandResult:
        argv = self._argv("apt-get", "-q", *(f"-o{option}" for option in options), "update")
        return process.stream(argv, say) if self.scratch else self._run_locked(argv, say)

    def source_problem(self, path: str, say: Say) -> str:
        result = process.run(self._argv("apt-get", "indextargets"))  # fails if one URL is listed with two keys
        if not result.code:
            result = self._update(
                say,
                f"Dir::Etc::SourceList={self.scratch}{path}",
                "Dir::Etc::SourceParts=-",
                "APT::Get::List-Cleanup=0",
                "APT::Update::Error-Mode=any",
            )
        return result.tail(5) if result.code else ""

    def candidates(self, names: Sequence[str]) -> dict[str, str]:
        policy = process.run(self._argv("apt-cache", "policy", "--", *names)).check("apt-cache policy")
        offers = re.findall(r"^(\S+):\n.*\n\s+Candidate: (\S+)", policy, re.MULTILINE)
        return {name: version for name, version in offers if version != "(none)"}

    def missing_package_fix(self, name: str) -> str:
        return f"Check the node's sources, mirror and pins with `apt-cache policy {name}`."

    def finish_interrupted(self, say: Say) -> None:
        if os.listdir("/var/lib/dpkg/updates"):
            # This fails for a package whose dependency was never unpacked. The install that follows fixes that.
            self._run_locked(["dpkg", *_KEEP_CONFIG, "--configure", "-a"], say)

    def simulate(self, names: Sequence[str]) -> process.CommandResult:
        return process.run(self._argv(*_INSTALL, "--simulate", *names))

    def new_packages(self, names: Sequence[str]) -> list[str]:
        return re.findall(r"^Inst (\S+) \(", self.simulate(names).out, re.MULTILINE)

    def would_disturb(self, names: Sequence[str], say: Say) -> str:
        import tempfile

        if process.run(["dpkg", "--audit"]).out.strip():
            return "what an earlier install left unconfigured"
        with tempfile.TemporaryDirectory(dir="/var/cache/apt") as directory:
            os.chmod(directory, 0o755)
            download = self._argv(*_INSTALL, "--download-only", f"-oDir::Cache::archives={directory}", *names)
            self._run_locked(download, say).check("apt-get")
            for file in _deb_files(directory):
                contents = _contents_and_scripts(f"{directory}/{file}")
                if re.search("nvidia|cuda", file) or _TOUCHES_SYSTEMD.search(contents):
                    return file.partition("_")[0]
        return ""

    def install(self, names: Sequence[str], say: Say) -> None:
        result = self._run_locked(self._argv(*_INSTALL, *names), say)
        result.check("apt-get install", f"Fix what apt reports and run again. {NO_REMOVALS_NOTE}")

    def versions(self, patterns: Sequence[str], exclude_origin: str) -> dict[str, list[str]]:
        import fnmatch

        all_names = process.run(self._argv("apt-cache", "pkgnames")).check("apt-cache").split()
        names = sorted({name for pattern in patterns for name in fnmatch.filter(all_names, pattern)})
        sources = process.run(self._argv("apt-cache", "policy")).out
        excluded = re.findall(rf"^ *-?\d+ (.*)\n +release .*\bo={exclude_origin}", sources, re.MULTILINE)
        listing = process.run(self._argv("apt-cache", "madison", "--", *names)).out
        versions: dict[str, list[str]] = {}
        for name, version, source in re.findall(r"^ *(\S+) \| +(\S+) \| (.* Packages)$", listing, re.MULTILINE):
            if source not in excluded:
                versions.setdefault(name, []).append(version)
        return versions

    def _swap_argv(self, names: Sequence[str], conflicting: Sequence[str]) -> list[str]:
        words = [word for word in _INSTALL if word not in ("--no-remove", "--fix-broken")]
        return self._argv(*words, "--allow-downgrades", *names, *(f"{name}-" for name in conflicting))

    def plan_swap(self, names: Sequence[str], conflicting: Sequence[str]) -> Swap:
        result = process.run([*self._swap_argv(names, conflicting), "--simulate"])
        output = result.check("planning the swap", "Fix what apt reports.")
        return Swap(
            added=re.findall(r"(?m)^Inst (\S+) \(", output),
            changed=re.findall(r"(?m)^Inst (\S+) \[", output),
            removed=re.findall(r"(?m)^Remv (\S+)", output),
        )

    def swap(self, names: Sequence[str], conflicting: Sequence[str], say: Say) -> None:
        self._run_locked(self._swap_argv(names, conflicting), say).check(
            "apt-get install", "Fix what apt reports and run again."
        )

    def _upgrade_argv(self, held: Sequence[str]) -> list[str]:
        versions = self.installed(held) if held else {}
        return self._argv(*_UPGRADE, *(f"{name}={version}" for name, version in versions.items()))

    def plan_upgrade(self, held: Sequence[str]) -> Upgrade:
        result = process.run([*self._upgrade_argv(held), "--simulate"])
        output = result.check("planning the upgrade", f"Fix what apt reports. {NO_REMOVALS_NOTE}")
        kept_back = re.search(r"have been kept back:\n((?: .*\n)*)", output)
        versions = dict(re.findall(r"(?m)^Inst (\S+) (?:\[\S+\] )?\((\S+)", output))
        return Upgrade(versions, kept_back[1].split() if kept_back else [])

    def upgrade_commands(self, held: Sequence[str]) -> list[list[str]]:
        env = ["env", *(f"{name}={value}" for name, value in _ENV.items())]
        return [
            [*env, "dpkg", *_KEEP_CONFIG, "--configure", "-a"],  # what a power cut has interrupted
            [*env, *self._upgrade_argv(held), f"-oDPkg::Lock::Timeout={_LOCK_TIMEOUT_SECONDS}"],
        ]

    def install_times(self) -> list[tuple[str, float]]:
        fields = "${db:Status-Status} ${Package} ${db-fsys:Last-Modified}\n"
        listing = process.run(["dpkg-query", "-W", "-f", fields]).check("dpkg-query")
        return [(name, float(at)) for name, at in re.findall(r"(?m)^installed (\S+) (\d+)$", listing)]

    def asking_for_reboot(self, versions: Mapping[str, str], say: Say) -> list[str]:
        directory = f"{self.scratch}/cache/archives"
        download = self._argv("apt-get", "-q", "download", *(f"{name}={versions[name]}" for name in versions))
        process.stream(["env", f"--chdir={directory}", *download], say).check("apt-get download")
        files = _deb_files(directory)
        return [file.partition("_")[0] for file in files if "reboot-required" in _scripts(f"{directory}/{file}")]

    def removable(self, names: Sequence[str]) -> list[str]:
        names = list(names)
        while names:
            result = process.run(["dpkg", "--simulate", "--remove", "--", *names])
            needed = set(re.findall(r"prevent removal of ([^:\s]+)", result.err)).intersection(names)
            if not needed:
                break
            names = [name for name in names if name not in needed]
        return names

    def remove(self, names: Sequence[str], say: Say) -> None:
        self._run_locked(["dpkg", "--remove", "--", *names], say).check("dpkg --remove")

    def wait_for_lock(self, say: Say) -> None:
        """apt's timers hold its locks after every boot."""
        deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
        while holder := _lock_holder():
            if time.monotonic() > deadline:
                raise GpufabError(
                    f"{holder} has held the package lock for {_LOCK_TIMEOUT_SECONDS} s",
                    "Wait for that process to finish, or stop it, and run again.",
                )
            say(f"waiting for the package lock, held by {holder}", lasting=True)
            time.sleep(0.5)

    def _run_locked(self, argv: list[str], say: Say) -> process.CommandResult:
        for _ in range(20):  # another program can take the lock between the wait and the command
            self.wait_for_lock(say)
            result = process.stream(argv, say, env=_ENV)
            if not (result.code and re.search("Could not get lock|locked by another", result.out)):
                break
        return result

    def isolate(self) -> None:
        for directory in ("lists/partial", "cache/archives/partial"):
            os.makedirs(f"{self.scratch}/{directory}")
        disk.write(f"{self.scratch}/apt.conf", f'Dir::Etc "{self.scratch}/etc/apt";\n')
        disk.write(f"{self.scratch}/etc/apt/apt.conf.d/zzzz-scratch", _ISOLATION.format(self.scratch))

    def use_only(self, directory: str) -> None:
        import shutil

        shutil.rmtree(f"{self.scratch}/etc/apt/sources.list.d", ignore_errors=True)
        disk.write(f"{self.scratch}/etc/apt/sources.list", f"deb [trusted=yes] copy:{directory} ./\n")

    def files_for(self, names: Sequence[str], offered: Iterable[str]) -> list[str]:
        from urllib.parse import unquote

        listed = process.run(self._argv(*_INSTALL, "--print-uris", "-oDebug::NoLocking=1", *names)).out
        needed = {os.path.basename(unquote(uri)) for uri in re.findall(r"^'(.*?)' ", listed, re.MULTILINE)}
        return sorted(needed.intersection(offered))

    def download_all(self, names: Sequence[str], directory: str, say: Say) -> None:
        disk.write(f"{self.scratch}/status", "")
        empty_system = [f"-oDir::State::status={self.scratch}/status", f"-oDir::Cache::archives={directory}"]
        argv = self._argv(*_INSTALL, "--download-only", "-oDebug::NoLocking=1", *empty_system, *names)
        process.stream(argv, say).check("apt-get", "Fix what apt reports and run again.")
        self._download_siblings(directory, say)

    def _download_siblings(self, directory: str, say: Say) -> None:
        """Packages built from one source require each other's exact version, so a node must upgrade them together."""
        listing = process.run(["dpkg-query", "-W", "-f", "${Package} ${source:Package}\n"]).check("dpkg-query")
        sources = dict(line.split() for line in listing.splitlines())
        downloaded = {file.partition("_")[0] for file in _deb_files(directory)}
        downloaded_sources = {sources.get(name) for name in downloaded}
        siblings = [name for name in sources if sources[name] in downloaded_sources and name not in downloaded]
        versions = process.run(self._argv("apt-cache", "madison", "--", *siblings)).out
        offered = sorted(set(re.findall(r"^\s*(\S+) \|.* Packages$", versions, re.MULTILINE)))
        if offered:  # these are optional, so a failure is ignored
            process.stream(["env", f"--chdir={directory}", *self._argv("apt-get", "-q", "download", *offered)], say)

    def index(self, directory: str) -> None:
        stanzas = []
        for original in _deb_files(directory):
            name = original.replace("%3a", ".")  # apt would not quote the % again when it asks for the file
            os.rename(f"{directory}/{original}", f"{directory}/{name}")
            control = process.run(["dpkg-deb", "--field", f"{directory}/{name}"]).check("dpkg-deb").rstrip("\n")
            digest = process.run(["sha256sum", f"{directory}/{name}"]).check("sha256sum").split()[0]
            size = os.path.getsize(f"{directory}/{name}")
            stanzas.append(f"{control}\nFilename: ./{name}\nSize: {size}\nSHA256: {digest}\n")
        disk.write(f"{directory}/Packages", "\n".join(stanzas))
        disk.remove(f"{directory}/lock")


def _deb_files(directory: str) -> list[str]:
    return sorted(name for name in os.listdir(directory) if name.endswith(".deb"))


def _contents_and_scripts(deb: str) -> str:
    """The package's file list and maintainer scripts, as one text."""
    return process.run(["dpkg-deb", "--contents", deb]).out + _scripts(deb)


def _scripts(deb: str) -> str:
    names = ("preinst", "postinst", "prerm", "postrm")
    return "\n".join(process.run(["dpkg-deb", "--info", deb, name]).out for name in names)


def _lock_holder() -> str:
    for path in filter(os.path.exists, _LOCKS):
        with open(path, "rb") as file:
            lock = fcntl.fcntl(file, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
        kind, _, _, _, pid = _FLOCK.unpack(lock)
        if kind != fcntl.F_UNLCK:
            return f"{(disk.read(f'/proc/{pid}/comm') or 'a process').strip()} (pid {pid})"
    return ""
