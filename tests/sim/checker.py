"""The promises that must hold in every schedule. The checker sees all the nodes at once, as no real process can."""

import collections
import itertools

from provision.node.jobs import claims, ended_index, enrolment, store, tickets, units
from provision.shared.jobs.record import LEASE_MARGIN


class Violation(BaseException):
    """Not an Exception, so that the code under test cannot catch it."""


class AttemptsOverlap(Violation):
    pass


class GpuClaimedTwice(Violation):
    pass


class JobUnaccountedFor(Violation):
    pass


class Checker:
    def __init__(self, scheduler, nodes):
        self._scheduler, self._nodes = scheduler, nodes
        self._finished = collections.defaultdict(set)

    def claimed(self, node):
        gpus = [gpu for claim in claims.held(node) for gpu in claim["gpus"]]
        if len(gpus) != len(set(gpus)):
            raise GpuClaimedTwice(f"the claims on {node.name} are for {gpus}")

    def stored(self, node):
        """After each write, since the node may lose power before the next."""
        for job in store.jobs(node):
            if job in ended_index.read(job[-1], node) and not store.saved_record(job, node)["outcome"]:
                raise JobUnaccountedFor(f"{node.name} has the unfinished job {job} in its index of ended jobs")

    def started(self, container):
        for other in container.node.containers.values():
            if other is not container and other.is_running and set(other.gpus) & set(container.gpus):
                raise GpuClaimedTwice(f"{container.job} and {other.job} run on one GPU of {container.node.name}")
        self.no_overlap()

    def finished(self, container):
        self._finished[container.job, container.stage["attempt"]].add(container.node.name)

    def staged(self, job, term, attempt):
        """By now the new attempt's outputs have been copied, so the ranks of an earlier one must be gone already."""
        for container in self._running():
            if container.job == job and (container.stage["term"], container.stage["attempt"]) < (term, attempt):
                raise AttemptsOverlap(f"attempt {attempt} of job {job} is staged beside {_describe(container)}")

    def no_overlap(self):
        for first, second in itertools.combinations(self._running(), 2):
            if first.job == second.job and _attempt(first) != _attempt(second):
                raise AttemptsOverlap(f"job {first.job} runs as {_describe(first)} and {_describe(second)}")

    def _running(self):
        """Ranks on a frozen node do not run. When it thaws, its supervisor has LEASE_MARGIN to kill them."""
        now = self._scheduler.now
        awake = [node for node in self._nodes.values() if node.kernel.frozen_until + LEASE_MARGIN <= now]
        return [container for node in awake for container in node.containers.values() if container.is_running]

    def ended(self, record):
        outcome, job = record.outcome, record.spec.id
        if outcome.state == "succeeded":
            last = record.attempts[-1]
            if self._finished[job, last.number] != set(last.nodes):
                raise JobUnaccountedFor(f"job {job} succeeded, though not all of its ranks finished")
        elif not outcome.message or "Traceback" in outcome.message:
            raise JobUnaccountedFor(f"job {job} {outcome.state} without a proper reason: {outcome.message}")

    def leftovers(self):
        """What is still held. It must be nothing, soon after all jobs have ended."""
        held = []
        for name, node in self._nodes.items():
            held += [f"{kind} of {job} on {name}" for kind, job in node.units if kind != units.STANDBY]
            held += [f"enrolment of {job}" for job in enrolment.jobs(node) if enrolment.read(job, node)["agent"]]
            held += [f"ticket of {ticket['job']}" for ticket in tickets.waiting(node)]
        return held


def _attempt(container):
    return container.stage["term"], container.stage["attempt"]


def _describe(container):
    term, attempt = _attempt(container)
    return f"attempt {attempt} of term {term} on {container.node.name}"
