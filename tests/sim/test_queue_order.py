"""No job passes an earlier one while the queue moves between nodes, or while nodes come and go."""

import pytest

from provision.node.jobs import claims, tickets
from tests.sim.test_unattended import simulate

WORKERS = ["node2", "node3"]


def serve_in_order(cluster, jobs):
    """The first of them is running."""
    for job in jobs:
        cluster.until(lambda job=job: cluster.is_running(job), 120)
        cluster.finish(job)
    assert cluster.started == jobs


def lose_the_queues_node(cluster):
    running = cluster.submit(["node2", "node3"], candidates=["node2", "node3"])
    jobs = [cluster.submit(["node2", "node3"], wait=True, secrets={"TOKEN": "x"}) for _ in range(3)]
    numbers = [cluster.record(job).ticket for job in jobs]
    cluster.nodes["node1"].power_off()
    cluster.finish(running)
    cluster.until(lambda: cluster.is_running(jobs[0]))
    cluster.scheduler.pause(40)
    assert [cluster.record(job).ticket for job in jobs[1:]] == numbers[1:]
    cluster.nodes["node1"].boot()
    for job in jobs:
        cluster.until(lambda job=job: cluster.is_running(job))
        cluster.scheduler.pause(30)
        cluster.finish(job)
    assert cluster.started == [running, *jobs]
    assert not any(tickets.waiting(node) for node in cluster.nodes.values())
    assert not cluster.losses


def test_the_queue_keeps_its_order_when_its_node_dies_and_when_it_returns():
    simulate(3, lose_the_queues_node)


def submit_as_the_queues_node_returns(cluster):
    """The large job's coordinator goes on using node2's queue for a while, and node1 has never had its ticket."""
    holder = cluster.submit(["node2"], candidates=WORKERS)
    cluster.nodes["node1"].power_off()
    large = cluster.submit(WORKERS, wait=True, waits_on="node2", candidates=WORKERS)
    cluster.nodes["node1"].boot()
    small = cluster.submit(["node3"], wait=True, candidates=WORKERS)
    assert not cluster.is_running(small)
    cluster.scheduler.pause(30)
    assert cluster.record(large).ticket < cluster.record(small).ticket
    serve_in_order(cluster, [holder, large, small])


def test_a_job_that_was_queued_while_node_0_was_down_stays_ahead_of_later_ones():
    simulate(3, submit_as_the_queues_node_returns)


@pytest.mark.parametrize("seconds_down", [9, 30])
def test_the_order_outlasts_a_reboot_with_a_short_ticket_timeout(seconds_down):
    def scenario(cluster):
        holder = cluster.submit(["node2"], candidates=WORKERS)
        large = cluster.submit(WORKERS, wait=True, candidates=WORKERS, ticket_seconds=5)
        small = cluster.submit(["node3"], wait=True, candidates=WORKERS, ticket_seconds=5)
        cluster.nodes["node1"].power_off()
        cluster.scheduler.pause(seconds_down)
        cluster.nodes["node1"].boot()
        cluster.scheduler.pause(30)
        assert not cluster.is_running(small)
        serve_in_order(cluster, [holder, large, small])

    simulate(3, scenario)


def end_a_drain(cluster):
    """Neither large job reserves a node during the drain. Afterwards the first has node2, which the second needs."""
    holder = cluster.submit(["node2"], candidates=WORKERS)
    for name in ("node1", "node3"):
        claims.set_drain("ops", "", cluster.nodes[name])
    first = cluster.submit(["node1", "node2"], wait=True, candidates=["node1", "node2"])
    second = cluster.submit(WORKERS, wait=True, candidates=WORKERS)
    for name in ("node1", "node3"):
        claims.set_drain("", "", cluster.nodes[name])
    cluster.scheduler.pause(10)
    small = cluster.submit(["node3"], wait=True, candidates=["node3"])
    assert not cluster.is_running(small)
    serve_in_order(cluster, [holder, first, second, small])


def test_a_job_behind_another_reserves_its_nodes_again_when_a_drain_ends():
    simulate(3, end_a_drain)


def drain_and_return_a_further_node(cluster):
    """The large job could do without node4, but should not have to."""
    names = [*WORKERS, "node4"]
    cluster.submit(WORKERS, candidates=WORKERS)
    for name in ("node1", "node4"):
        claims.set_drain("ops", "", cluster.nodes[name])
    cluster.submit(["node1", "node2"], wait=True, candidates=["node1", "node2"])
    cluster.submit(WORKERS, wait=True, candidates=names)
    for name in ("node1", "node4"):
        claims.set_drain("", "", cluster.nodes[name])
        cluster.scheduler.pause(10)
    assert not cluster.is_running(cluster.submit(["node4"], wait=True, candidates=["node4"]))


def test_a_job_behind_another_also_reserves_a_node_that_was_away_when_it_was_queued():
    simulate(4, drain_and_return_a_further_node)
