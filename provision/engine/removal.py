"""What `remove` does about jobs: it ends those that cannot go on without the node, and says what to do next."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeVar

from provision.engine import membership
from provision.engine.context import RunContext
from provision.engine.model import Cluster
from provision.events import Notice
from provision.node.converge import serialize
from provision.node.resources.removal import NoJobsOnPeer
from provision.shared.fan_out import on_each
from provision.shared.jobs.record import Outcome, Record
from provision.shared.protocol.call import Answers, Call, Json
from provision.shared.protocol.events import ResourceResult
from provision.shared.protocol.jobs import Jobs, JobStatus
from provision.shared.protocol.provisioning import Provisioning
from provision.shared.text import list_all, list_some

R = TypeVar("R")


@dataclasses.dataclass(frozen=True)
class KnownJob:
    """A job's newest record, and its status on each remaining node that has a copy."""

    record: Record
    statuses: Mapping[str, JobStatus]

    @property
    def has_code(self) -> bool:
        return any(status["has_code"] for status in self.statuses.values())


class Removal:
    """Create it before the node's access is revoked, which ends some jobs, and call `finish` afterwards.

    Jobs never block a removal, because the node may be dead or compromised.
    """

    def __init__(self, context: RunContext, cluster: Cluster, name: str) -> None:
        self._context = context
        self._cluster = cluster
        self._name = name
        self._identity = membership.identities(cluster.removed_record)[name]
        self._names = {name, *self._identity["former_names"]}
        self._affected = {job for job, known in self._read_jobs().items() if depends_on(known.record, self._names)}

    def finish(self) -> None:
        is_idle = self._stop_its_jobs()
        jobs = self._read_jobs()
        lines = []
        for job, known in sorted(jobs.items()):
            if job in self._affected or depends_on(known.record, self._names):
                if must_end(known.record, self._names):
                    known = KnownJob(self._fence(known, is_idle), known.statuses)
                lines.append(f"  job {job} ({known.record.spec.owner}) {describe_fate(known, self._names)}")
        if lines:
            self._warn("\n".join([f"these jobs depended on {self._name}:", *lines]))
        if secrets := secrets_sent([known.record for known in jobs.values()], self._names):
            self._warn(f"{self._name} was sent these secrets, so their owners should rotate them: {secrets}.")
        if not is_idle:
            self._warn(f"{self._name} did not confirm that its jobs have stopped. If it is still on, power it off.")
        if missed := [node.name for node in self._cluster.nodes if not self._context.is_healthy(node.name)]:
            self._warn(
                f"{self._name} may still have root on {list_some(missed)}, until another node's timer or a bootstrap "
                f"gets there. If you do not trust {self._name}, keep it off the network until then."
            )

    def _warn(self, message: str) -> None:
        self._context.emit(Notice(message, warning=True))

    def _reachable(self) -> list[str]:
        totals = self._context.totals
        return [node.name for node in self._cluster.nodes if node.known and not totals[node.name].unreachable]

    def _ask(self, names: Collection[str], call: Call[R]) -> Answers[R]:
        sessions = self._context.fleet.sessions
        return on_each([name for name in self._reachable() if name in names], lambda name: sessions[name].call(call))

    def _read_jobs(self) -> dict[str, KnownJob]:
        sessions = self._context.fleet.sessions
        call = Call(Jobs.job_statuses, text="")
        copies: dict[str, dict[str, JobStatus]] = {}
        for name, reply in self._context.on_each(self._reachable(), lambda name: sessions[name].call(call)).items():
            for job, status in reply.items():
                copies.setdefault(job, {})[name] = status
        jobs = {}
        for job, statuses in copies.items():
            with contextlib.suppress(KeyError, TypeError):  # a damaged record must not prevent a removal
                jobs[job] = KnownJob(_newest(status["record"] for status in statuses.values()), statuses)
        return jobs

    def _stop_its_jobs(self) -> bool:
        """Returns whether the removed node has confirmed that it runs no job."""
        identity, reachable = self._identity, self._reachable()
        if not (reachable and identity["addresses"]):
            return False
        resource = NoJobsOnPeer(
            self._name, identity["addresses"][0], identity["port"], identity["known_hosts"], membership.ROOT_KEY
        )
        results: list[ResourceResult] = []
        call = Call(Provisioning.converge, items=[{"role": "remove", "needs": [], **serialize(resource)}], files=[])
        self._context.on_each(reachable[:1], lambda name: self._context.apply(name, call, results.append))
        return any(result["status"] in ("ok", "changed") for result in results)

    def _fence(self, known: KnownJob, is_idle: bool) -> Record:
        """End the job under a new term, so that its coordinator is refused even if its node is readmitted."""
        job = known.record.spec.id
        highest = max(status["term"][0] for status in known.statuses.values())
        term = (highest + 1, f"{self._context.clock.random.getrandbits(32):08x}")
        copies, _ = self._ask({*known.record.nodes, *known.statuses}, Call(Jobs.fence, job=job, term=term))
        if not any(copies.values()):  # someone has resumed it in the meantime
            return known.record
        record = _newest(copies.values())
        record.term, record.revision = term, 0
        stopped_on = [*copies, *self._names] if is_idle else list(copies)
        mark_failed(record, self._name, stopped_on, self._context.clock.time())
        forget_nodes(record, self._names, list(copies))
        self._ask(copies, Call(Jobs.store_record, record=record.raw(), with_code=False))
        self._ask(record.spec.queue_nodes, Call(Jobs.drop_ticket, job=job))
        return record


def _newest(copies: Iterable[Json]) -> Record:
    return Record.parse(max(filter(None, copies), key=lambda raw: (raw["term"], raw["revision"])))


def depends_on(record: Record, nodes: Collection[str]) -> bool:
    """Whether an unfinished job is coordinated, queued or running on any of these nodes."""
    if record.outcome:
        return False
    needed = record.current.nodes if record.current else [record.spec.queue] if record.ticket else []
    return any(name in nodes for name in (record.lead, *needed))


def must_end(record: Record, nodes: Collection[str]) -> bool:
    """Whether the job depends on these nodes, and its coordinator cannot restart it without them."""
    has_quorum = record.is_quorum([name for name in record.witnesses if name not in nodes])
    can_restart = bool(record.current and record.restarts_left) and has_quorum and record.lead not in nodes
    return depends_on(record, nodes) and not can_restart


def mark_failed(record: Record, removed: str, stopped_on: Collection[str], now: float) -> None:
    """`stopped_on` are the nodes where no rank can be running. For any other, `resume` waits out the lease."""
    record.outcome = record.outcome or Outcome("failed", 1, f"{removed} was removed from the cluster")
    record.ended = record.ended or now
    record.waiting_for = ""
    record.preparing = ""
    record.ticket = None
    if attempt := record.current:
        attempt.unconfirmed = [name for name in attempt.nodes if name not in stopped_on]
        attempt.outcome = None if attempt.unconfirmed else record.outcome


def forget_nodes(record: Record, nodes: Collection[str], fenced: Sequence[str]) -> None:
    """Let the job be resumed without the votes or the slots of these nodes."""
    record.witnesses = [name for name in record.witnesses if name not in nodes] or fenced[:1]
    candidates = [name for name in record.spec.candidates if name not in nodes]
    record.spec = dataclasses.replace(record.spec, candidates=candidates or record.spec.candidates)


def describe_fate(known: KnownJob, nodes: Collection[str]) -> str:
    """What has become of a job, and the next step. It completes "job ID ..."."""
    record, spec = known.record, known.record.spec
    if not record.outcome:
        return "restarts by itself on the remaining nodes."
    if record.outcome.state == "succeeded":
        return "has succeeded."
    if not known.has_code or set(spec.candidates) <= set(nodes):
        advice = f"No remaining node can resume it, so train again with `--output {spec.output}`."
    else:
        advice = f"Its owner can continue it with `gpufab resume {spec.id}`."
    if any(name in nodes for attempt in record.attempts[-1:] for name in attempt.nodes):
        advice += " If some outputs were only on the removed node, that command says so."
    return f"has {record.outcome.state}. {advice}"


def secrets_sent(records: Sequence[Record], nodes: Collection[str]) -> str:
    """The names of the secrets that these nodes have had, with their owners. Jobs that have ended count too."""
    by_owner: dict[str, set[str]] = {}
    for record in records:
        holders = {record.lead, *record.witnesses[:1], *(name for past in record.attempts for name in past.nodes)}
        if record.spec.max_restarts or record.spec.on_end or record.spec.wait or record.resumed:
            holders.update(record.witnesses)  # they have stood by with the secrets
        if record.spec.wait:  # its coordinator may have waited there
            holders.add(record.spec.queue)
        if record.spec.secrets and not holders.isdisjoint(nodes):
            by_owner.setdefault(record.spec.owner, set()).update(record.spec.secrets)
    return "; ".join(f"{list_all(sorted(names))} ({owner})" for owner, names in sorted(by_owner.items()))
