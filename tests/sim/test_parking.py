"""Waiting jobs that have no coordinator process, and the queue watcher that stands in for them."""

import pytest

from provision.jobs.ssh import takeover
from provision.node.jobs import claims, parking, queue_watcher, store, tickets, units
from provision.shared.protocol.call import Call
from provision.shared.protocol.jobs import Jobs
from tests.sim.test_unattended import Unattended

ALL = ["node1", "node2", "node3"]


def simulate(scenario):
    for seed in range(2):
        Unattended(seed, 3, scenario).run()


def parked(cluster, name="node1"):
    return [one.job for one in parking.find_all(cluster.nodes[name])]


def fill_the_queue(cluster, count=3, **fields):
    return cluster.submit(ALL), [cluster.submit(ALL, wait=True, **fields) for _ in range(count)]


def serve(cluster, jobs):
    for job in jobs:
        cluster.until(lambda job=job: cluster.is_running(job), 60)
        cluster.finish(job)
    assert cluster.started[-len(jobs) :] == jobs
    cluster.until(lambda: not cluster.checker.leftovers())


def test_only_the_first_in_line_has_a_coordinator_and_the_others_keep_their_tickets_and_reasons():
    def scenario(cluster):
        holder, jobs = fill_the_queue(cluster)
        cluster.scheduler.pause(70)
        assert parked(cluster) == jobs[1:]
        for node in cluster.nodes.values():
            assert [ticket["job"] for ticket in tickets._read(node)["tickets"]] == jobs
        assert [cluster.record(job).waiting_for[:5] for job in jobs[1:]] == ["1 job", "2 job"]
        cluster.finish(holder)
        cluster.until(lambda: cluster.record(jobs[2]).waiting_for.startswith("1 job"), 30)
        serve(cluster, jobs)

    simulate(scenario)


def test_jobs_with_one_output_are_parked_behind_each_other():
    def scenario(cluster):
        holder, jobs = fill_the_queue(cluster, output="shared")
        assert parked(cluster) == jobs[1:]
        assert jobs[1] in cluster.record(jobs[2]).waiting_for
        serve(cluster, [holder, *jobs])

    simulate(scenario)


def test_jobs_that_need_a_drained_node_are_all_parked_and_let_others_pass():
    def scenario(cluster):
        claims.set_drain("ops", "", cluster.nodes["node3"])
        jobs = [cluster.submit(ALL, wait=True) for _ in range(3)]
        small = cluster.submit(["node1"], wait=True)
        assert cluster.is_running(small)
        assert parked(cluster) == jobs
        assert {cluster.record(job).waiting_for for job in jobs} == {"node3 is drained"}
        claims.set_drain("", "", cluster.nodes["node3"])
        serve(cluster, [small, *jobs])

    simulate(scenario)


def test_a_stopped_sweep_starts_few_coordinators_at_once_and_no_job(monkeypatch):
    monkeypatch.setattr(queue_watcher, "_MAX_STARTING", 1)

    def scenario(cluster):
        holder, (first, *rest) = fill_the_queue(cluster, 4)
        cluster._client().call("node1", Call(Jobs.request_stop, jobs=rest, by="ann", grace=0))

        def have_ended():
            assert len(set(queued(cluster)) - {first, *parked(cluster)}) <= 1
            return all(cluster.record(job).state == "stopped" for job in rest)

        cluster.until(have_ended, 30)
        serve(cluster, [holder, first])

    simulate(scenario)


def queued(cluster):
    return [ticket["job"] for ticket in tickets.waiting(cluster.nodes["node1"])]


@pytest.mark.parametrize("fault", ["the watcher is stopped", "the node reboots"])
def test_parked_jobs_start_in_order_after_a_fault(fault):
    def scenario(cluster):
        node = cluster.nodes["node1"]
        holder = cluster.submit(ALL[1:])
        jobs = [cluster.submit(ALL[1:], wait=True, candidates=ALL[1:]) for _ in range(3)]
        if fault == "the watcher is stopped":
            node.stop_unit(units.QUEUE_WATCHER, node.agent_id())
        else:
            node.power_off()
            node.boot()
            assert parked(cluster) == jobs
        cluster.scheduler.pause(20)
        serve(cluster, [holder, *jobs])

    simulate(scenario)


def test_an_unparked_job_continues_from_its_witnesses_revision_if_its_own_disk_is_behind():
    def scenario(cluster):
        node, (_, (_, job)) = cluster.nodes["node1"], fill_the_queue(cluster, 2)
        published = cluster.record(job).version
        store.saved_record(job, node)["revision"] = 0
        assert parking.read_record(job, node.read_record(parking.find(job, node).file), node).version >= published

    simulate(scenario)


def test_a_job_that_was_stopped_while_its_node_was_down_is_not_left_parked():
    def scenario(cluster):
        holder = cluster.submit(ALL[1:])
        first, second = (cluster.submit(ALL[1:], wait=True, candidates=ALL[1:]) for _ in range(2))
        cluster.nodes["node1"].power_off()
        client = cluster._client()
        takeover.stop(client, client.find(second), grace=0, assume_off=False)
        cluster.nodes["node1"].boot()
        cluster.until(lambda: not cluster.nodes["node1"].is_unit_up(units.COORDINATOR, second), 20)
        serve(cluster, [holder, first])

    simulate(scenario)


def test_tickets_are_renewed_while_a_node_holds_the_watcher_up(monkeypatch):
    def scenario(cluster):
        holder, jobs = fill_the_queue(cluster)
        with monkeypatch.context() as patch:
            patch.setattr(queue_watcher._Group, "_report", lambda self: cluster.scheduler.pause(80))
            cluster.scheduler.pause(75)
        assert queued(cluster) == jobs
        serve(cluster, [holder, *jobs])

    simulate(scenario)


def test_a_restart_that_has_joined_the_queue_is_parked_and_starts_when_its_node_is_back():
    def scenario(cluster):
        job = cluster.submit(ALL, wait=True, restarts=1)
        cluster.nodes["node3"].power_off()
        cluster.until(lambda: parked(cluster) == [job], 400)
        cluster.nodes["node3"].boot()
        cluster.until(lambda: cluster.is_running(job, after=1), 60)

    simulate(scenario)
