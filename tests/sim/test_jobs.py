"""Jobs under partitions, freezes, reboots, crashes, stops and takeovers."""

import collections
import concurrent.futures
import multiprocessing
import os
import subprocess
import sys

import pytest

from provision.node.jobs import admission, attempt, claims, polling, store
from provision.shared.jobs import takeover
from provision.shared.jobs.record import Record
from tests.sim.checker import AttemptsOverlap, GpuClaimedTwice, JobUnaccountedFor, Violation
from tests.sim.cluster import Cluster

SCHEDULES = int(os.environ.get("GPUFAB_SCHEDULES", "2000"))


def run(seed):
    try:
        return Cluster(seed).run().seen
    except (Exception, Violation) as error:
        raise AssertionError(f"Cluster({seed}).run() fails: {error!r}") from error


def test_no_schedule_breaks_a_promise():
    with concurrent.futures.ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        seen = sum(pool.map(run, range(SCHEDULES), chunksize=50), collections.Counter())

    faults = ("partition", "freeze", "reboot", "crash", "stall")
    actions = ("stop", "restart", "resume of a lost job", "resume of a failed job", "resume of a stopped job")
    for name in (*faults, *actions, "succeeded", "failed", "stopped", "node-down", "parked"):
        assert seen[name] > SCHEDULES / 50, name


def test_a_seed_gives_the_same_schedule_in_every_process():
    program = "from tests.sim.cluster import Cluster; print([Cluster(seed).run().scheduler.now for seed in range(20)])"
    outputs = [
        subprocess.check_output([sys.executable, "-c", program], env={**os.environ, "PYTHONHASHSEED": hash_seed})
        for hash_seed in ("1", "2")
    ]
    assert outputs[0] == outputs[1]


def accept_any_term(patch):
    real = store.admit
    patch(store, "admit", lambda job, offered, node: real(job, max(list(offered), store.term(job, node)), node))


def let_leases_last_a_minute_on_nodes(patch):
    real = polling.poll
    patch(
        polling,
        "poll",
        lambda job, node, attempt, order, until, hold_seconds: real(job, node, attempt, order, until + 60, 60),
    )


def restart_without_waiting_for_the_ranks_to_end(patch):
    patch(attempt.AttemptMonitor, "_stop_ranks", lambda self, grace: None)


def resume_without_waiting_for_silent_nodes(patch):
    patch(takeover, "LEASE_MARGIN", -100)


def renew_leases_while_any_node_answers(patch):
    def lease_end(self):
        return max(contact.sent_at for contact in self._members.values()) + self._lease_seconds

    patch(attempt.AttemptMonitor, "_lease_end", lease_end)


def take_any_witness_for_a_quorum(patch):
    patch(Record, "is_quorum", lambda self, nodes: bool(nodes))


def claim_without_checking_other_claims(patch):
    real = claims.take
    patch(claims, "take", lambda claim, slots, container, node: real(claim, slots, container, _Blind(node)))


class _Blind:
    def __init__(self, node):
        self._node = node

    def __getattr__(self, name):
        return getattr(self._node, name)

    def glob(self, pattern):
        return []


def wait_for_slots_for_ever(patch):
    patch(admission.Admission, "claim", lambda self, plans: False)


@pytest.mark.parametrize(
    ("remove_fence", "violation"),
    [
        (accept_any_term, AttemptsOverlap),
        (let_leases_last_a_minute_on_nodes, AttemptsOverlap),
        (restart_without_waiting_for_the_ranks_to_end, AttemptsOverlap),
        (resume_without_waiting_for_silent_nodes, AttemptsOverlap),
        (renew_leases_while_any_node_answers, AttemptsOverlap),
        (take_any_witness_for_a_quorum, AttemptsOverlap),
        (claim_without_checking_other_claims, GpuClaimedTwice),
        (wait_for_slots_for_ever, JobUnaccountedFor),
    ],
)
def test_the_simulation_notices_a_missing_fence(monkeypatch, remove_fence, violation):
    remove_fence(monkeypatch.setattr)
    assert any(isinstance(violation_in(seed), violation) for seed in range(2000))


def violation_in(seed):
    try:
        Cluster(seed).run()
    except Violation as error:
        return error
    return None
