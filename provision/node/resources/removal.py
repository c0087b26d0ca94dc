"""Ending what still connects a removed node with the cluster."""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import tempfile
import time
from dataclasses import dataclass
from typing import Any, Collection, Mapping, Sequence

from provision.node import removed
from provision.node.jobs import boot_unit, locks, store, units
from provision.node.machine import Machine
from provision.node.resources.base import Drift, Resource
from provision.node.resources.text_file import TextFile
from provision.node.system import ssh_sessions
from provision.shared import edits, paths, process
from provision.shared.errors import GpufabError
from provision.shared.jobs.record import Record
from provision.shared.keys import fingerprint
from provision.shared.text import counted, list_some

_BLOCK = "cluster"
_KILL_TIMEOUT_SECONDS = 10
_STOP_TIMEOUT_SECONDS = 90


@dataclass(frozen=True)
class RevokedKeys(TextFile):
    """The cluster's block in an authorized_keys file has none of the keys with these fingerprints."""

    path: str
    keys: Sequence[str]

    def part(self) -> dict[str, Any]:
        return {"blocks": [_BLOCK]}

    def edit(self, old: str | None) -> str | None:
        lines = [line.rstrip() for line in edits.block_lines(old or "", _BLOCK)]
        kept = [line for line in lines if _fingerprint(line) not in self.keys]
        return old if kept == lines else edits.with_block(old or "", _BLOCK, kept)


def _fingerprint(line: str) -> str:
    try:
        return fingerprint(line)
    except (IndexError, ValueError):
        return ""


@dataclass(frozen=True)
class RevokedPeers(Resource):
    """Removed nodes have no SSH session with this one, in either direction, and share no attempt with it.

    sshd checks a key only at login, so this must follow the keys' removal from the file `authorized_keys`.
    `keys` are fingerprints.
    """

    names: Sequence[str]
    keys: Sequence[str]
    addresses: Sequence[str]
    authorized_keys: str

    @classmethod
    def of(cls, record: Mapping[str, Any], members: Collection[str]) -> RevokedPeers:
        """From the record of removals. One of the `members` may have taken a removed node's former name."""
        identities = record.get("identities", {})
        former_names = {name for identity in identities.values() for name in identity["former_names"]}
        return cls(
            names=sorted({*identities, *former_names.difference(members)}),
            keys=removed.revoked_keys(record),
            addresses=[address for identity in identities.values() for address in identity["addresses"]],
            authorized_keys=paths.ROOT_AUTHORIZED_KEYS,
        )

    def label(self) -> str:
        return "access of removed nodes"

    def read(self, machine: Machine) -> Drift | None:
        table = ssh_sessions.processes()
        steps = []
        if sessions := self._sessions(table):
            steps.append(f"end {counted(len(sessions), 'root session')}")
        if channels := ssh_sessions.outgoing(table, self.names):
            steps.append(f"close {counted(len(channels), 'channel')}")
        if jobs := [job for job in _supervised_jobs() if _shares_attempt(job, self.names)]:
            steps.append(f"end the ranks of job {list_some(jobs)}")
        return Drift(", ".join(steps)) if steps else None

    def repair(self, machine: Machine) -> None:
        self.end()

    def end(self) -> None:
        self._kill_sessions()
        # A removed node has the attempt's key, and so could log in to its containers.
        for job in _supervised_jobs():
            with locks.lock(job):
                if _shares_attempt(job, self.names):
                    units.stop(units.SUPERVISOR, job)

    def _sessions(self, table: dict[int, ssh_sessions.Process]) -> list[ssh_sessions.Session]:
        """The key decides, since others may come from the same address, through a jump host or NAT."""
        addresses = set(map(ssh_sessions.plain_address, self.addresses))
        revoked_at = os.path.getmtime(self.authorized_keys) if os.path.exists(self.authorized_keys) else time.time()

        def is_revoked(session: ssh_sessions.Session) -> bool:
            if session.key is not None:
                return session.key in self.keys
            return session.client.address in addresses and session.started <= revoked_at

        return list(filter(is_revoked, ssh_sessions.incoming(table)))

    def _kill_sessions(self) -> None:
        """This repeats, because a process may start another before it is killed."""
        sessions = self._sessions(ssh_sessions.processes())
        deadline = time.monotonic() + _KILL_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            table = ssh_sessions.processes()
            pids = table.keys() & {*ssh_sessions.members(table, sessions), *ssh_sessions.outgoing(table, self.names)}
            if not pids:
                return
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.05)


def _supervised_jobs() -> list[str]:
    return sorted(os.listdir(paths.RUNNING_JOBS)) if os.path.isdir(paths.RUNNING_JOBS) else []


def _shares_attempt(job: str, nodes: Collection[str]) -> bool:
    try:
        record = Record.parse(store.record(job))
    except (GpufabError, KeyError, TypeError):  # none yet, or unreadable. Its lease ends it without the removed node
        return False
    return any(name in nodes for name in (record.lead, *(record.current.nodes if record.current else ())))


@dataclass(frozen=True)
class NoJobsOnPeer(Resource):
    """A removed node runs no job, if it still obeys this one. `known_hosts` are its former lines in that file.

    A node asks, and not the controller, whose login would give the removed node the operator's passwords.
    """

    name: str
    address: str
    port: int
    known_hosts: Sequence[str]
    identity_file: str

    def label(self) -> str:
        return f"jobs on {self.name}"

    def read(self, machine: Machine) -> Drift | None:
        traces = f"{paths.RUNNING_JOBS}/*/ {paths.COORDINATED_JOBS}/*/ {paths.JOBS}/*/wake.py {units.ENROLMENTS}/*"
        listing = f"ls -d {traces} 2>/dev/null; true"
        return Drift("stop them") if paths.RUNTIME in (found := self._run(listing)) or paths.JOBS in found else None

    def repair(self, machine: Machine) -> None:
        patterns, leftovers = shlex.join(units.JOB_UNITS), f"{units.ENROLMENTS} {boot_unit.markers_directory()}"
        self._run(f"rm -f {paths.JOBS}/*/wake.py; systemctl stop {patterns} && rm -rf {leftovers}")

    def _run(self, line: str) -> str:
        with tempfile.NamedTemporaryFile("w", dir="/run") as known_hosts:
            known_hosts.write("".join(f"{entry}\n" for entry in self.known_hosts))
            known_hosts.flush()
            argv = ["ssh", "-F", "/dev/null", "-T", "-l", "root", "-i", self.identity_file, "-p", str(self.port)]
            argv += ["-oBatchMode=yes", "-oConnectTimeout=5", "-oStrictHostKeyChecking=yes"]
            argv += [f"-oUserKnownHostsFile={known_hosts.name}", "--", self.address, line]
            return process.run(argv, _STOP_TIMEOUT_SECONDS).check("ssh")
