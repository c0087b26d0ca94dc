"""A parked job's coordinator unit is up, but holds only a shell, which waits for the file of start parameters.

To park a job is to rename that file, and to unpark it is to rename it back. The unit, with its secrets and its stop
request, therefore looks the same to every other process and release. In between, the queue watcher owns the record.
"""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

from provision.node.jobs import release_units, store, units
from provision.node.jobs.local_node import LocalNode
from provision.shared import paths
from provision.shared.jobs.record import Record


class Parked(NamedTuple):
    job: str
    file: str  # it has a new name each time that the job is parked


def _directory(job: str) -> str:
    return units.runtime_directory(units.COORDINATOR, job)


def params_file(job: str) -> str:
    return f"{_directory(job)}/{units.START_PARAMS}"


def stop_file(job: str) -> str:
    return f"{_directory(job)}/stop.json"


def _prefix(node: LocalNode) -> str:
    return f"parked-{node.agent_id()}-"


def _new_file(job: str, node: LocalNode) -> str:
    return f"{_directory(job)}/{_prefix(node)}{node.clock.random.getrandbits(32):08x}.json"


def park(job: str, params: Mapping[str, Any], node: LocalNode) -> None:
    """For the job's coordinator, which must then send no more requests. If this raises, the job is not parked."""
    with release_units.running(units.QUEUE_WATCHER, node):
        node.write_record(params_file(job), params, mode=0o600, create_directory=False)
        node.rename(params_file(job), _new_file(job, node))


def start_parked(job: str, params: Mapping[str, Any], node: LocalNode) -> None:
    """The caller holds the job's lock."""
    node.stop_unit(units.COORDINATOR, job)
    with release_units.running(units.QUEUE_WATCHER, node):
        node.start_unit(units.COORDINATOR, job, is_parked=True)
        try:
            node.write_record(_new_file(job, node), params, mode=0o600, create_directory=False)
        except OSError:  # nothing would ever unpark it
            node.stop_unit(units.COORDINATOR, job)
            raise


def find(job: str, node: LocalNode) -> Parked | None:
    """None unless this release has parked the job."""
    names = [name for name in node.list_directory(_directory(job)) if name.startswith(_prefix(node))]
    return Parked(job, f"{_directory(job)}/{names[0]}") if names else None


def find_all(node: LocalNode) -> list[Parked]:
    return [parked for job in sorted(node.list_directory(paths.COORDINATED_JOBS)) if (parked := find(job, node))]


def keep_watched(job: str, node: LocalNode) -> None:
    """Start the queue watcher again if someone has stopped it while the job is parked."""
    if find(job, node):
        with release_units.running(units.QUEUE_WATCHER, node):
            pass


def read_record(job: str, params: Mapping[str, Any], node: LocalNode) -> Record:
    """A parked job's record is among its start parameters, since a full disk may have only an earlier revision."""
    if "record" not in params:
        return Record.parse(store.record(job, node))
    record = Record.parse(params["record"])
    record.revision += 1  # it is saved before it is published, so other nodes may have the next revision
    return record


def save(parked: Parked, params: Mapping[str, Any], node: LocalNode) -> bool:
    """False if the job is no longer parked, as after a takeover."""
    with node.lock(parked.job):
        if not node.exists(parked.file):
            return False
        node.write_record(parked.file, params, mode=0o600, create_directory=False)
        return True


def unpark(parked: Parked, node: LocalNode) -> None:
    with node.lock(parked.job):
        if node.exists(parked.file):
            node.rename(parked.file, params_file(parked.job))
            node.signal_parked_unit(parked.job)


def discard(parked: Parked, node: LocalNode) -> None:
    """End the unit of a job that another coordinator has taken over."""
    with node.lock(parked.job):
        if node.exists(parked.file):
            node.stop_unit(units.COORDINATOR, parked.job)
