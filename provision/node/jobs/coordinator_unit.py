"""Where the processes of a coordinator, a standby and a queue watcher start: in their systemd units, and at boot."""

from __future__ import annotations

import contextlib
import traceback
from typing import Any, Sequence

from provision.node.jobs import boot_unit, parking, store, units
from provision.node.jobs.coordinator import Coordinator
from provision.node.jobs.local_node import THIS_NODE, LocalNode
from provision.node.jobs.outputs.manager import OutputManager
from provision.node.jobs.peers import coordinated_over_ssh, over_ssh
from provision.shared.errors import GpufabError
from provision.shared.jobs.record import Record

_PARAMS_TIMEOUT_SECONDS = 30


def read_start_params(job: str, node: LocalNode) -> dict[str, Any]:
    """The file is written just after the unit has started. Empty if whoever started the unit died before that."""
    path = parking.params_file(job)
    deadline = node.clock.monotonic() + _PARAMS_TIMEOUT_SECONDS
    while not (params := node.read_record(path)) and node.clock.monotonic() < deadline:
        node.clock.sleep(0.01)
    return params


def coordinate(job: str) -> None:
    if params := read_start_params(job, THIS_NODE):
        record = parking.read_record(job, params, THIS_NODE)
        peers = over_ssh(record.spec, record.lead)
        if Coordinator(record, params, THIS_NODE, peers, OutputManager(record)).run():
            peers.close()
            units.become_parked(job)


def stand_by() -> None:
    from provision.node.jobs.standby import Standby

    Standby(THIS_NODE, over_ssh, coordinated_over_ssh).run()


def watch_queue() -> None:
    from provision.node.jobs.queue_watcher import QueueWatcher

    QueueWatcher(THIS_NODE, over_ssh).run()


def wake_release(agent: str) -> None:
    boot_unit.tidy(agent)
    wake(boot_unit.jobs(agent), boot_unit.all_jobs(), THIS_NODE)


def wake(jobs: Sequence[str], jobs_of_all_releases: Sequence[str], node: LocalNode) -> None:
    from provision.node.jobs import enrolment

    with node.lock("boot"):
        enrolment.reserve_after_boot(jobs_of_all_releases, node)
    for job in jobs:
        try:
            with node.lock(job):
                _wake_job(job, node)
        except Exception:  # one damaged record must not keep the other jobs from waking
            traceback.print_exc()


def _wake_job(job: str, node: LocalNode) -> None:
    """Stand by for an unfinished job again, and park it if it was waiting here.

    A job with secrets has lost them here, so only another node or `resume` can continue it.
    """
    from provision.node.jobs import enrolment

    raw, here = store.record(job, node), enrolment.name_in_record(job, node)
    if not raw or raw["outcome"]:
        enrolment.withdraw(job, node)
        return
    record = Record.parse(raw)
    is_own = record.lead == here and list(record.term) == store.term(job, node)
    try:
        if is_own and record.ticket and record.state == "waiting" and not record.spec.secrets:
            parking.start_parked(job, {"secrets": {}, "is_new": True}, node)
    finally:  # last, or the standby would find the job without a coordinator
        with contextlib.suppress(GpufabError, OSError):  # the job can wait without this node standing by
            enrolment.enrol(job, here, None, node)
