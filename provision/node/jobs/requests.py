"""What a controller or a coordinator can ask of this node about jobs."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Iterator, Mapping, Sequence

from provision.node import facts, policy
from provision.node.health import current, drain_orders
from provision.node.images import records
from provision.node.jobs import (
    claims,
    disks,
    job_status,
    listing,
    logs,
    outputs,
    parking,
    part,
    polling,
    stacks,
    store,
    tickets,
    units,
    users,
)
from provision.node.jobs import enrolment as enrolments
from provision.node.jobs.local_node import THIS_NODE, LocalNode
from provision.node.jobs.tickets import keep_copies, renew, with_all_names
from provision.node.link import Link
from provision.node.state import State
from provision.node.system import docker, gpus, rdma_ports, storage
from provision.shared import paths
from provision.shared.errors import GpufabError
from provision.shared.jobs.selection import ID, Selection
from provision.shared.protocol.jobs import (
    Claim,
    Drained,
    Enrolment,
    Evidence,
    Jobs,
    JobStatus,
    PollReply,
    Survey,
    TakenStacks,
    Term,
    TicketRequest,
    Watched,
)

_WATCH_SECONDS = 1
_FORGET_SECONDS = 10


class Requests(Jobs):
    def __init__(self, link: Link, ssh_connection: str, node: LocalNode = THIS_NODE) -> None:
        self._node = node
        self._clock = node.clock
        self._link = link
        self._ssh_connection = ssh_connection

    # Placement

    def survey(self, user: str, mounts: list[str], project: str) -> Survey:
        quarantined_gpus = current.unusable_gpus()  # first, because the rest may hang on a quarantined node
        drain_orders.ask_once_after_boot()
        for path in (project, *mounts):  # or the job would write to the disk beneath a missing mount
            storage.resolve(path, State())
        gathered = facts.gather(self._ssh_connection)
        engine = docker.request("GET", "/info")  # asked on every node, as the proof that Docker runs
        has_cdi = bool(engine.get("CDISpecDirs"))
        disks.require_room([paths.STATE, paths.RUNTIME, engine["DockerRootDir"], project])
        return {
            "facts": {**gathered, "quarantined_gpus": quarantined_gpus},
            "gpu_access": gpus.access(gathered["gpus"], has_cdi) if gathered["gpus"] else {},
            "gpu_users": gpus.users() if gathered["gpus"] else [],
            "rdma_ports": rdma_ports.active(),
            "claims": claims.held(self._node),
            "reserved": enrolments.reservations(self._node),
            "drain": claims.drain(self._node),
            "drain_orders": drain_orders.known(self._node),
            "ports": facts.listening_ports(),
            "images": records.known(),
            "account": users.account(user),
            "missing": [path for path in mounts if not os.path.exists(path)],
            "policy": policy.own(self._node),
        }

    def claimants(self) -> list[str]:
        return [claim["job"] for claim in claims.held(self._node)]

    def mark(self, path: str, user: str, present: bool) -> None:
        outputs.mark(path, user, present)

    def sees(self, path: str, user: str) -> bool:
        return outputs.sees(path, user)

    def queue(self) -> list[dict[str, Any]]:
        return with_all_names(tickets.waiting(self._node), self._node)

    def tickets_renewed_here(self) -> list[dict[str, Any]]:
        return with_all_names(tickets.renewed_here(self._node), self._node)

    def renew_tickets(self, tickets: Sequence[TicketRequest], after: int = 0) -> list[dict[str, Any]]:
        return with_all_names(renew(tickets, self._node, after), self._node)

    def copy_tickets(self, tickets: Sequence[dict[str, Any]]) -> None:
        keep_copies(tickets, self._node)

    def drop_ticket(self, job: str) -> None:
        tickets.drop(job, self._node)

    def is_admin(self, user: str) -> bool:
        return users.is_admin(user)

    def drain(self, by: str, reason: str) -> Drained:
        before = claims.drain(self._node)
        drain_orders.apply({"by": by, "reason": reason, "since": self._clock.time()}, self._node, is_direct=True)
        others = self._node.pass_drain_on()
        return {"was": before, "jobs": self.claimants() + others}

    # Requests from a coordinator or a takeover, which are refused if their term is out of date

    @contextlib.contextmanager
    def _under_term(self, job: str, term: Term) -> Iterator[None]:
        with self._node.lock(job):
            store.admit(job, term, self._node)
            yield

    def claim(self, claim: Claim, slots: int, container: str) -> bool:
        with self._under_term(claim["job"], claim["term"]):
            granted = claims.take(claim, slots, container, self._node)
            polling.hold(claim["job"], self._node)
        return granted

    def store_record(
        self, record: Mapping[str, Any], with_code: bool, holds: bool = True, enrolment: Enrolment | None = None
    ) -> None:
        job = record["spec"]["id"]
        if with_code and not self._node.exists(store.archive(job)):  # first, so that no record lacks its code
            with self._under_term(job, record["term"]):
                polling.hold(job, self._node)
            self._node.write_stream(store.archive(job), self._link.download("code"))
        with self._node.lock(job):
            store.save(record, self._node)
            tickets.drop_if_served(store.record(job, self._node), self._node)
            if holds:  # while an attempt runs, its leases alone decide how long the claim lasts
                polling.hold(job, self._node)
            if record["outcome"]:
                self._node.remove(job_status.witness_lease_file(job))
                enrolments.withdraw(job, self._node)
            elif enrolment:
                with contextlib.suppress(GpufabError, OSError):  # the job can run without this node standing by
                    enrolments.enrol(job, enrolment["node"], enrolment["secrets"], self._node)

    def stage(
        self, job: str, term: Term, user: str, directories: list[str], what: Mapping[str, Any], files: Mapping[str, str]
    ) -> None:
        for directory in directories:  # not under the job's lock: network storage may hang
            outputs.make(directory, user)
        with self._under_term(job, term):
            part.stage(job, what, files, user)

    def poll(self, job: str, term: Term, attempt: int, order: str, until: float, hold_seconds: float) -> PollReply:
        with self._under_term(job, term):
            return polling.poll(job, self._node, attempt, order, until, hold_seconds)

    def hold(self, job: str, term: Term) -> None:
        with self._under_term(job, term):
            polling.hold(job, self._node)

    def renew_witness_lease(self, job: str, term: Term, seconds: float) -> None:
        with self._under_term(job, term):
            self._node.write_record(job_status.witness_lease_file(job), {"until": self._clock.boot_time() + seconds})

    def release(self, job: str, term: Term) -> None:
        with self._under_term(job, term):
            self._node.stop_unit(units.SUPERVISOR, job)
            if not store.record(job, self._node):  # the job never started here
                self._node.remove_tree(paths.job(job))

    def fence(self, job: str, term: Term) -> dict[str, Any]:
        with self._under_term(job, term):
            if not enrolments.is_own(job, self._node):  # an earlier release would start its coordinator at boot
                self._node.wake_at_boot(job, False)
            for kind in (units.COORDINATOR, units.SUPERVISOR):
                self._node.stop_unit(kind, job)
            return store.record(job, self._node)

    def coordinate(self, record: Mapping[str, Any], start_parameters: Mapping[str, Any]) -> None:
        self.store_record(record, with_code=True)
        with self._under_term(record["spec"]["id"], record["term"]):
            start_coordinator(record["spec"]["id"], start_parameters, self._node)

    # Requests from observers and users

    def job_statuses(self, text: str) -> dict[str, JobStatus]:
        jobs = [text] if ID.fullmatch(text) else [job for job in store.jobs(self._node) if text in job]
        return self.statuses_of(jobs)

    def select(self, selection: Mapping[str, Any]) -> Mapping[str, Sequence[Any]]:
        return Selection(**selection).apply(listing.headings(self._node, updates_index=True))

    def statuses_of(self, jobs: Sequence[str]) -> dict[str, JobStatus]:
        statuses = {}
        for job in jobs:
            with contextlib.suppress(GpufabError):  # one damaged record must not hide the others
                statuses[job] = self._job_status(job)
        return {job: status for job, status in statuses.items() if status["record"]}

    def log_tails(self, job: str, attempt: int, lines: int) -> dict[str, int]:
        return logs.tail_offsets(job, attempt, lines)

    def watch(
        self,
        job: str,
        version: Sequence[Any],
        offsets: Mapping[str, int] | None,
        ranks: list[int],
        finished: int,
        wait: bool,
    ) -> Watched:
        deadline = self._clock.monotonic() + (_WATCH_SECONDS if wait else 0)
        while True:
            status = self._job_status(job)
            record = status["record"]
            if record and [*record["term"], record["revision"]] <= list(version):
                status["record"] = {}
            pieces = [] if offsets is None else logs.read(job, offsets, ranks, finished)
            if pieces or status["record"] or self._clock.monotonic() >= deadline:
                return {**status, "logs": pieces}
            self._clock.sleep(0.1)

    def status(self, directories: Sequence[str], timeout: float, every: float) -> None:
        from provision.node.health import status

        status.report(self._link, self._job_status, directories, timeout, every)

    def evidence(
        self, job: str, attempt: int, since: float, until: float, size: int, directories: Sequence[str]
    ) -> Evidence:
        from provision.node.jobs import evidence

        return evidence.gather(job, attempt, since, until, size, directories)

    def take_stacks(self, job: str) -> TakenStacks:
        return stacks.take(job)

    def request_stop(self, jobs: Sequence[str], by: str, grace: int) -> None:
        for job in jobs:
            path = parking.stop_file(job)
            with contextlib.suppress(FileNotFoundError), self._node.lock(job):
                shortest = min(grace, self._node.read_record(path).get("grace", grace))
                self._node.write_record(path, {"by": by, "grace": shortest}, create_directory=False)

    def stop(self, job: str, by: str, grace: int) -> None:
        self.request_stop([job], by, grace)
        deadline = self._clock.monotonic() + 3 * _WATCH_SECONDS
        while self._node.is_unit_up(units.COORDINATOR, job) and self._clock.monotonic() < deadline:
            if store.record(job, self._node)["outcome"]:
                return
            self._clock.sleep(0.05)

    def forget(self, jobs: list[str], wait: bool = False) -> None:
        deadline = self._clock.monotonic() + (_FORGET_SECONDS if wait else 0)
        for job in jobs:
            while self._clock.monotonic() < deadline and self._job_status(job)["alive"]:
                self._clock.sleep(0.05)
            with self._node.lock(job):
                # In record format 1, the working directory may hold outputs that have yet to be moved.
                if not self._job_status(job)["alive"] and not os.path.isdir(f"{paths.job(job)}/code"):
                    self._node.remove_tree(paths.job(job))
                    self._node.remove(store.unsaved_end(job))
                    enrolments.withdraw(job, self._node)
        listing.headings(self._node, updates_index=True)

    def _job_status(self, job: str) -> JobStatus:
        return job_status.read(job, self._node)


def start_coordinator(job: str, params: Mapping[str, Any], node: LocalNode) -> None:
    node.stop_unit(units.COORDINATOR, job)
    node.start_unit(units.COORDINATOR, job)
    node.write_record(parking.params_file(job), params, mode=0o600, create_directory=False)
