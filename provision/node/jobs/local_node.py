"""The disk, systemd and clock of the node that this code runs on.

Terms, claims, leases and the queue reach the node through this class alone, so a simulation can replace it.
"""

from __future__ import annotations

import glob
import os
import shutil
from typing import Any, ContextManager, Iterable, Mapping, Sequence

from provision.node.jobs import boot_unit, locks, rank_reports, units
from provision.node.kubernetes import membership
from provision.node.slurm import membership as slurm
from provision.shared import disk
from provision.shared.clock import SYSTEM_CLOCK, Clock
from provision.shared.jobs.record import Outcome, Record


class LocalNode:
    def __init__(self, clock: Clock) -> None:
        self.clock = clock

    def lock(self, name: str) -> ContextManager[None]:
        return locks.lock(name)

    def read_record(self, path: str, newest_format: int = disk.FORMAT) -> dict[str, Any]:
        """Empty if there is no such file."""
        return disk.read_record(path, newest_format)

    def write_record(
        self,
        path: str,
        record: Mapping[str, Any],
        *,
        version: int = disk.FORMAT,
        mode: int | None = None,
        create_directory: bool = True,
    ) -> None:
        disk.write(path, disk.record_text(record, version), mode, create_directory=create_directory)

    def write_stream(self, path: str, chunks: Iterable[bytes]) -> None:
        """The file appears only when it is complete and on disk."""
        temporary = f"{path}.{os.getpid()}"
        try:
            with open(temporary, "wb") as file:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, path)
        finally:
            disk.remove(temporary)

    def exists(self, path: str) -> bool:
        return os.path.exists(path)

    def glob(self, pattern: str) -> list[str]:
        return sorted(glob.glob(pattern))

    def list_directory(self, path: str) -> list[str]:
        """In any order. Empty if there is no such directory."""
        try:
            return os.listdir(path)
        except FileNotFoundError:
            return []

    def make_private_directory(self, path: str) -> None:
        os.makedirs(path, 0o700, exist_ok=True)

    def rename(self, path: str, new_path: str) -> None:
        os.replace(path, new_path)

    def remove(self, path: str) -> None:
        disk.remove(path)

    def remove_durably(self, path: str) -> None:
        """The file does not come back after a power cut."""
        disk.remove(path)
        disk.sync_parent_directory(path)

    def remove_tree(self, path: str) -> None:
        shutil.rmtree(path, ignore_errors=True)

    def start_unit(self, kind: str, job: str, properties: Sequence[str] = (), is_parked: bool = False) -> None:
        units.start(kind, job, properties, is_parked)

    def signal_parked_unit(self, job: str) -> None:
        units.signal_parked(job)

    def stop_unit(self, kind: str, job: str) -> None:
        units.stop(kind, job)

    def is_unit_up(self, kind: str, job: str) -> bool:
        return units.is_up(kind, job)

    def wake_at_boot(self, job: str, enabled: bool) -> None:
        if enabled:
            boot_unit.add(job, units.agent_id())
        else:
            boot_unit.remove(job)

    def agent_id(self) -> str:
        return units.agent_id()

    def notify_of(self, record: Record, secrets: Mapping[str, str]) -> None:
        """Emit the job's latest events. Those that were emitted before are dropped."""
        from provision.node.notifications import job_events, outbox

        outbox.emit(job_events.of_record(record, self.clock.time(), secrets.values()))

    def report_loss(self, record: Record, name: str, reason: str, secrets: Mapping[str, str]) -> None:
        """Tell the admin, and run the owner's --on-end command on this node, whose name in the record is `name`."""
        from provision.node.jobs import hook
        from provision.node.notifications import job_events, outbox

        outbox.emit([job_events.lost(record, self.clock.time(), reason)])
        hook.run(record, name, Outcome("lost", 1, reason), secrets)

    def other_schedulers_gpus(self) -> set[str]:
        return {*membership.gpus(), *slurm.gpus()}

    def pass_drain_on(self) -> list[str]:
        """To Slurm and Kubernetes. Returns their jobs on this node."""
        from provision.node import schedulers

        schedulers.synchronize()
        return schedulers.jobs()

    def rank_report(self, job: str, attempt: int) -> dict[str, Any]:
        return rank_reports.read(job, attempt, self.clock.boot_time())


THIS_NODE = LocalNode(SYSTEM_CLOCK)
