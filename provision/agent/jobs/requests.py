"""What a controller or a coordinator can ask of this node about jobs. Each public method is a request."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from typing import Any, Iterator, Mapping

from .. import disk, docker, facts, gpus, images, paths, rdma_ports, storage
from ..errors import Failure
from ..link import Link
from ..state import State
from . import claims, logs, outputs, part, polling, store, tickets, units, users

_WATCH_SECONDS = 1


class Requests:
    def __init__(self, link: Link, ssh_connection: str) -> None:
        self._link = link
        self._ssh_connection = ssh_connection

    # Placing

    def survey(self, user: str, mounts: list[str], project: str) -> dict[str, Any]:
        for path in (project, *mounts):  # or the job would write to the disk beneath a missing mount
            storage.reach(path, State())
        node = facts.gather(self._ssh_connection)
        has_cdi = docker.has_cdi()  # asked on every node, as the proof that Docker runs
        return {
            "facts": node,
            "gpu_access": gpus.access(node["gpus"], has_cdi) if node["gpus"] else {},
            "gpu_users": gpus.users() if node["gpus"] else [],
            "rdma_ports": rdma_ports.active(),
            "claims": claims.held(),
            "drain": claims.drain(),
            "ports": facts.listening_ports(),
            "images": images.known(),
            "account": users.account(user),
            "missing": [path for path in mounts if not os.path.exists(path)],
        }

    def mark(self, path: str, user: str, present: bool) -> None:
        outputs.mark(path, user, present)

    def sees(self, path: str, user: str) -> bool:
        return outputs.sees(path, user)

    def queue(self) -> list[dict[str, Any]]:
        return tickets.waiting()

    def renew_ticket(self, ticket: Mapping[str, Any]) -> list[dict[str, Any]]:
        return tickets.renew(ticket)

    def drop_ticket(self, job: str) -> None:
        tickets.drop(job)

    def drain(self, by: str, reason: str) -> dict[str, Any]:
        before = claims.drain()
        claims.set_drain(by, reason)
        return {"was": before, "jobs": [claim["job"] for claim in claims.held()]}

    # From the holder of a term

    @contextlib.contextmanager
    def _under(self, job: str, term: list[Any]) -> Iterator[None]:
        with store.turn(job):
            store.admit(job, term)
            yield

    def claim(self, claim: Mapping[str, Any], slots: int, container: str) -> bool:
        with self._under(claim["job"], claim["term"]):
            granted = claims.take(claim, slots, container)
            polling.hold(claim["job"])
        return granted

    def keep(self, record: Mapping[str, Any], with_code: bool, holds: bool = True) -> None:
        job = record["spec"]["id"]
        if with_code and not os.path.exists(store.archive(job)):  # first, so that no record lacks its code
            with self._under(job, record["term"]):
                polling.hold(job)
            store.receive_archive(job, self._link.download("code"))
        with store.turn(job):
            store.keep(record)
            if holds:  # while an attempt runs, its leases alone decide how long the claim lasts
                polling.hold(job)
            if record["outcome"]:
                disk.remove(_vouch_file(job))

    def stage(self, job: str, term: list[Any], user: str, folders: list[str], **arguments: Any) -> None:
        for folder in folders:  # not in the job's turn: network storage may hang
            outputs.make(folder, user)
        with self._under(job, term):
            part.stage(job, user=user, **arguments)

    def poll(self, job: str, term: list[Any], **arguments: Any) -> dict[str, Any]:
        with self._under(job, term):
            return polling.poll(job, **arguments)

    def hold(self, job: str, term: list[Any]) -> None:
        with self._under(job, term):
            polling.hold(job)

    def vouch(self, job: str, term: list[Any], seconds: float) -> None:
        """As a witness: no higher term has been here."""
        with self._under(job, term):
            disk.write_record(_vouch_file(job), {"until": store.clock() + seconds})

    def release(self, job: str, term: list[Any]) -> None:
        with self._under(job, term):
            units.stop(units.KEEPER, job)
            if not store.record(job):  # a claim that came to nothing
                shutil.rmtree(paths.job(job), ignore_errors=True)

    def fence(self, job: str, term: list[Any]) -> dict[str, Any]:
        """Shut out all earlier coordinators, end what they run here, and return this node's record."""
        with self._under(job, term):
            units.wake_at_boot(job, False)
            for kind in (units.COORDINATOR, units.KEEPER):
                units.stop(kind, job)
            return store.record(job)

    def coordinate(self, record: Mapping[str, Any], brief: Mapping[str, Any]) -> None:
        """Start the job's coordinator here. `brief` holds the secrets, which stay in memory."""
        self.keep(record, with_code=True)
        with self._under(record["spec"]["id"], record["term"]):
            start_coordinator(record["spec"]["id"], brief)

    # Looking on

    def sightings(self, text: str) -> dict[str, Any]:
        """The jobs that have `text` in their id, or as their name."""
        found, may_be_a_name = {}, not store.ID.fullmatch(text)
        for job in store.jobs():
            with contextlib.suppress(Failure):  # one damaged record must not hide the others
                if text in job or (may_be_a_name and store.spec_has(job, "name", text)):
                    found[job] = _sighting(job)
        return {job: sighting for job, sighting in found.items() if sighting["record"]}

    def watch(
        self, job: str, version: list[Any], offsets: dict[str, int] | None, ranks: list[int], finished: int, wait: bool
    ) -> dict[str, Any]:
        """Wait a moment for a newer record than `version`, or for more of the logs (unless `offsets` is None)."""
        deadline = time.monotonic() + _WATCH_SECONDS * wait
        while True:
            sighting = _sighting(job)
            record = sighting["record"]
            if record and [*record["term"], record["revision"]] <= version:
                sighting["record"] = {}
            pieces = [] if offsets is None else logs.read(job, offsets, ranks, finished)
            if pieces or sighting["record"] or time.monotonic() >= deadline:
                return {**sighting, "logs": pieces}
            time.sleep(0.1)

    def status(self, **arguments: Any) -> None:
        from .. import status

        status.report(self._link, _sighting, **arguments)

    def evidence(self, **arguments: Any) -> dict[str, Any]:
        from . import evidence

        return evidence.gather(**arguments)

    def stop(self, job: str, by: str, grace: int) -> None:
        """Tell the coordinator, if it is here, and wait a moment for it to finish."""
        path = f"{units.folder(units.COORDINATOR, job)}/stop.json"
        with contextlib.suppress(FileNotFoundError), store.turn(job):
            grace = min(grace, disk.read_record(path).get("grace", grace))
            disk.write_record(path, {"by": by, "grace": grace}, new_folder=False)
        deadline = time.monotonic() + 3 * _WATCH_SECONDS
        while units.is_up(units.COORDINATOR, job) and not store.record(job)["outcome"] and time.monotonic() < deadline:
            time.sleep(0.05)

    def forget(self, jobs: list[str], wait: bool = False) -> None:
        """`wait`: for the units of a job that has only just ended."""
        deadline = time.monotonic() + 10 * wait
        for job in jobs:
            while time.monotonic() < deadline and _sighting(job)["alive"]:
                time.sleep(0.05)
            with store.turn(job):
                # In record format 1, the working directory may hold outputs that have yet to be moved.
                if not _sighting(job)["alive"] and not os.path.isdir(f"{paths.job(job)}/code"):
                    shutil.rmtree(paths.job(job), ignore_errors=True)


def start_coordinator(job: str, brief: Mapping[str, Any]) -> None:
    units.stop(units.COORDINATOR, job)
    units.start(units.COORDINATOR, job)
    disk.write_record(f"{units.folder(units.COORDINATOR, job)}/brief.json", brief, 0o600, new_folder=False)


def _vouch_file(job: str) -> str:
    return f"{paths.RUNTIME}/vouched/{job}.json"


def _sighting(job: str) -> dict[str, Any]:
    """`alive`: the job's coordinator is here, or this node has heard from it within its lease."""
    leading = units.is_up(units.COORDINATOR, job)  # first, since a coordinator writes its record and then goes
    vouched = store.clock() < disk.read_record(_vouch_file(job)).get("until", 0)
    return {
        "leading": leading,
        "alive": leading or vouched or bool(claims.of(job)),
        "has_code": os.path.exists(store.archive(job)),
        "term": store.term(job),
        "lapsed": disk.read_record(f"{paths.job(job)}/lapsed.json").get("attempt"),
        "record": store.record(job),
        "time": time.time(),
    }
