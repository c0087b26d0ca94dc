"""Jobs that nobody looks after: the nodes themselves keep them going, or say that they cannot."""

import contextlib
import dataclasses
import itertools
import os

import pytest

from provision.jobs.ssh import retention
from provision.jobs.ssh import takeover as ssh_takeover
from provision.node.jobs import enrolment, standby, store, tickets
from provision.shared import paths
from provision.shared.errors import GpufabError
from provision.shared.jobs import takeover
from provision.shared.jobs.record import Record
from provision.shared.jobs.selection import Selection
from provision.shared.jobs.view import newest
from provision.shared.protocol.call import Call
from provision.shared.protocol.jobs import Jobs
from tests.sim.checker import AttemptsOverlap, JobUnaccountedFor
from tests.sim.clock import Process
from tests.sim.cluster import LAPTOPS, LEASE, Cluster, job_spec
from tests.sim.node import GPUS

SEEDS = range(int(os.environ.get("GPUFAB_SCHEDULES", "2000")) // 100)
WORK_SECONDS = 1e9  # until the test lets the job finish


class Unattended(Cluster):
    """`scenario` takes the cluster. No user resumes anything."""

    def __init__(self, seed, nodes, scenario):
        super().__init__(seed, sizes=[nodes])
        self._schedule = lambda: scenario(self)
        self.started = []  # a job for each attempt, in the order in which they began to run
        self.submitted = 0

    def behaviour(self, job, attempt):
        if (job, attempt) not in self._behaviours:
            self._behaviours[job, attempt] = (WORK_SECONDS, 0)
            self.started.append(job)
        return self._behaviours[job, attempt]

    def submit(self, on, *, restarts=0, wait=False, secrets=None, waits_on="node1", **fields):
        """A job with as many nodes as `on`, which is sent to the first of those, or with `wait` to `waits_on`."""
        self.submitted += 1
        job, names = f"20260101-000000-{self.submitted:06x}", list(self.nodes)
        spec = job_spec(job, names, len(on), GPUS, restarts, wait)
        fields = {"restart_seconds": 200, "ticket_seconds": 60, **fields}
        spec = dataclasses.replace(spec, secrets=list(secrets or ()), **fields)
        likely = [] if wait else on
        witnesses = list(dict.fromkeys([*(likely or [waits_on]), *names]))[: 5 if restarts else 3]
        record = Record(spec, (1, "first"), witnesses[0], witnesses, self.scheduler.now, restarts)
        params = {"secrets": secrets or {}, "likely": likely}
        self._client().call(record.lead, Call(Jobs.coordinate, record=record.raw(), start_parameters=params))
        self.until(lambda: self.is_running(job) or self.record(job).waiting_for)
        self.scheduler.pause(8)
        return job

    def record(self, job):
        return newest(store.record(job, node) for node in self.nodes.values())

    def running_on(self, job):
        return [name for name, node in self.nodes.items() if job in node.containers and node.containers[job].is_running]

    def is_running(self, job, after=0):
        record = self.record(job)
        return len(record.attempts) > after and record.current and self.running_on(job) == sorted(record.current.nodes)

    def until(self, condition, seconds=300):
        deadline = self.scheduler.now + seconds
        while not condition():
            if self.scheduler.now > deadline:
                raise JobUnaccountedFor(f"nothing happened for {seconds} s")
            self.scheduler.pause(0.5)

    def finish(self, job):
        for name in self.running_on(job):
            self.nodes[name].containers[job].hurry()
        self.until(lambda: self.record(job).outcome)
        assert self.record(job).state == "succeeded"

    def power_cut(self):
        """The nodes come back at very different times."""
        for node in self.nodes.values():
            node.power_off()
        boots = [self.scheduler.spawn(Process(), node.boot, self.random.uniform(1, 90)) for node in self.nodes.values()]
        for boot in boots:
            boot.join()

    def isolated(self, *names):
        others = [other for other in (*self.nodes, *LAPTOPS) if other not in names]
        return self.network.cut({*itertools.product(names, others), *itertools.product(others, names)})


def simulate(nodes, scenario):
    for seed in SEEDS:
        try:
            Unattended(seed, nodes, scenario).run()
        except (AssertionError, JobUnaccountedFor) as error:
            raise AssertionError(f"seed {seed} fails: {error!r}") from error


def survive_faults(cluster):
    size = cluster.random.randint(1, len(cluster.nodes) - 1)
    job = cluster.submit(cluster.random.sample(list(cluster.nodes), size), restarts=20)
    for fault in cluster.random.choices(["power off", "isolate", "crash", "power cut"], k=3):
        record = cluster.record(job)
        attempts = len(record.attempts)
        victim = cluster.nodes[cluster.random.choice([record.lead, *record.current.nodes])]

        def has_restarted(attempts=attempts):
            return cluster.is_running(job, after=attempts)

        if fault == "power off":
            victim.power_off()
            cluster.until(has_restarted, 90)
            victim.boot()
        elif fault == "isolate":
            with cluster.isolated(victim.name):
                cluster.until(has_restarted, 90)
        elif fault == "crash":
            cluster.nodes[record.lead].stop_unit("coordinator", job)
        else:
            cluster.power_cut()
        cluster.until(has_restarted)
        cluster.scheduler.pause(2.5 * LEASE)
        assert cluster.is_running(job)
    cluster.finish(job)
    assert not cluster.losses
    assert {kind for _, kind in cluster.events} == {"job-restarted"}
    assert len(cluster.events) == len(cluster.record(job).attempts) - 1 == 3
    cluster.until(lambda: not cluster.checker.leftovers())


@pytest.mark.parametrize("nodes", [3, 5])
def test_a_job_goes_on_whichever_node_fails_and_each_fault_costs_one_restart(nodes):
    simulate(nodes, survive_faults)


def restart_ahead_of_the_queue(cluster):
    running = cluster.submit(["node1", "node2"], restarts=1, min_np=1)
    waiting = [cluster.submit(["node2", "node3"], wait=True) for _ in range(2)]
    cluster.power_cut()
    cluster.until(lambda: cluster.is_running(running, after=1))
    assert cluster.running_on(running) == ["node1", "node2"]
    for job in (running, *waiting):
        cluster.until(lambda job=job: cluster.is_running(job))
        cluster.finish(job)
    assert cluster.started == [running, running, *waiting]


def test_after_a_power_cut_a_job_restarts_at_its_full_size_and_ahead_of_the_queue():
    simulate(3, restart_ahead_of_the_queue)


def lose_secrets(cluster):
    job = cluster.submit(["node1", "node2"], restarts=3, secrets={"TOKEN": "not-on-disk"})
    cluster.nodes["node1"].power_off()
    cluster.until(lambda: cluster.is_running(job, after=1))
    cluster.nodes["node1"].boot()
    cluster.power_cut()
    cluster.until(lambda: cluster.losses)
    cluster.scheduler.pause(100)
    assert ["secrets" in reason for reason in cluster.losses[job]] == [True]
    assert cluster._client().find(job).state == "lost"
    assert "not-on-disk" not in str([node.files for node in cluster.nodes.values()])


def test_secrets_outlast_one_node_but_not_a_power_cut_and_then_the_loss_is_reported_once():
    simulate(3, lose_secrets)


def lose_the_quorum(cluster):
    job = cluster.submit(["node1", "node2"], restarts=3)
    cluster.nodes["node1"].power_off()
    cluster.until(lambda: cluster.losses)
    cluster.scheduler.pause(100)
    assert ["too few nodes" in reason for reason in cluster.losses[job]] == [True]
    assert (cluster._client().find(job).state, len(cluster.record(job).attempts)) == ("lost", 1)
    cluster.nodes["node1"].boot()
    cluster.until(lambda: cluster.is_running(job, after=1))


def test_without_a_quorum_the_loss_is_reported_and_the_job_goes_on_when_the_node_is_back():
    simulate(2, lose_the_quorum)


def lose_a_job_without_restarts(cluster):
    job = cluster.submit(["node1", "node2"][: cluster.random.randint(1, 2)])
    cluster.nodes["node1"].power_off()
    cluster.until(lambda: cluster.losses)
    cluster.nodes["node1"].boot()
    cluster.scheduler.pause(100)
    assert (len(cluster.losses[job]), len(cluster.record(job).attempts)) == (1, 1)
    assert not any(node.units for node in cluster.nodes.values())


def test_a_job_without_restarts_is_reported_once_and_left_alone():
    simulate(3, lose_a_job_without_restarts)


def stop_during_a_takeover(cluster):
    job = cluster.submit(["node1", "node2"], restarts=3)
    cluster.nodes["node1"].power_off()
    cluster.scheduler.pause(cluster.random.uniform(LEASE, 2 * LEASE))
    cluster._stop(job)
    cluster.nodes["node1"].boot()
    cluster.scheduler.pause(60)
    assert (cluster.record(job).state, cluster.running_on(job)) == ("stopped", [])


def test_a_stop_is_not_undone_by_a_takeover():
    simulate(3, stop_during_a_takeover)


def take_over_twice(cluster):
    job = cluster.submit(["node1", "node2"], restarts=1)
    record = cluster.record(job)
    for _ in range(2):
        assert record.may_continue
        takeover.use_restart(record)
        record = Record.parse(record.raw())
    assert (record.restarts_left, record.may_continue) == (0, True)


def test_a_takeover_that_is_itself_taken_over_uses_one_restart():
    Unattended(0, 3, take_over_twice).run()


def boot_without_a_network(cluster):
    job = cluster.submit(["node1"], restarts=3)
    cluster.nodes["node1"].power_off()
    client = cluster._client()
    ssh_takeover.stop(client, client.find(job), grace=2, assume_off=True)
    with cluster.isolated("node1"):
        cluster.nodes["node1"].boot()
        cluster.scheduler.pause(60)
    cluster.until(lambda: not cluster.checker.leftovers())
    assert (cluster.record(job).state, cluster.started) == ("stopped", [job])


def test_a_node_that_boots_before_its_network_does_not_restart_a_stopped_job():
    simulate(2, boot_without_a_network)


def test_the_scenario_notices_a_node_that_does_not_wait_for_the_witnesses(monkeypatch):
    monkeypatch.setattr(standby.Standby, "_are_all_nodes_back", lambda *_: True)
    with pytest.raises(AssertionError):
        simulate(2, boot_without_a_network)


def stop_behind_a_fence(cluster):
    """The coordinator obeys the stop, cut off from a standby that has just begun to take the job over."""
    cluster.submit(["node2", "node3"])
    job = cluster.submit(["node2", "node3"], wait=True)
    client = cluster._client()
    with cluster.network.cut({pair for name in ("node2", "node3") for pair in (("node1", name), (name, "node1"))}):
        client.ask(["node2", "node3"], lambda _: Call(Jobs.fence, job=job, term=(2, "standby")))
        ssh_takeover.stop(client, client.find(job), grace=2, assume_off=False)
        cluster.scheduler.pause(60)
    assert {store.record(job, node)["outcome"]["state"] for node in cluster.nodes.values()} == {"stopped"}


def test_a_stop_overrules_a_takeover_that_has_begun():
    simulate(3, stop_behind_a_fence)


def resume_without_reaching_the_attempt(cluster):
    """The witnesses have a quorum, but the job's nodes still reach each other, and so keep their leases."""
    job = cluster.submit(["node1", "node2"], restarts=1)
    with cluster.isolated("node1", "node2"):
        client = cluster._client()
        with contextlib.suppress(GpufabError):
            ssh_takeover.resume(client, client.find(job), {}, is_manual=True)
        cluster.scheduler.pause(6 * LEASE)
    cluster.finish(job)
    assert len(cluster.record(job).attempts) == 1


def test_a_job_is_not_resumed_while_it_may_be_running_out_of_reach(monkeypatch):
    simulate(5, resume_without_reaching_the_attempt)
    monkeypatch.setattr(takeover, "_require_proof", lambda *_: None)
    with pytest.raises(AttemptsOverlap):
        simulate(5, resume_without_reaching_the_attempt)


def end_behind_a_failed_takeover(cluster):
    job = cluster.submit(["node1"])
    cluster._client().call("node3", Call(Jobs.fence, job=job, term=(2, "abandoned")))
    with cluster.isolated("node3"):
        cluster.finish(job)
        cluster.scheduler.pause(6 * LEASE)
    cluster.until(lambda: not cluster.checker.leftovers())


def test_a_node_that_a_failed_takeover_fenced_still_gives_up_the_secrets_of_an_ended_job():
    simulate(3, end_behind_a_failed_takeover)


@pytest.mark.parametrize("end", ["stop", "stall"])
def test_stacks_are_saved_on_every_node_before_the_ranks_are_told_to_stop(end):
    def scenario(cluster):
        job = cluster.submit(["node1", "node2"], stall_seconds=60 if end == "stall" else 0)
        containers = [cluster.nodes[name].containers[job] for name in cluster.running_on(job)]
        if end == "stop":
            client = cluster._client()
            ssh_takeover.stop(client, client.find(job), grace=0, assume_off=False)
        cluster.until(lambda: cluster.record(job).outcome)
        assert [container.stacks_request for container in containers] == [(end, True)] * 2
        assert cluster.record(job).outcome.code == {"stop": 130, "stall": 124}[end]

    simulate(3, scenario)


def damage_a_record(cluster):
    damaged = cluster.submit(["node3"])
    job = cluster.submit(["node1", "node2"], restarts=1, min_np=1)
    for name in ("node2", "node3"):
        node = cluster.nodes[name]
        path = f"{paths.job(damaged)}/record.json"
        node.files[path] = {key: value for key, value in node.files[path].items() if key != "witnesses"}
    cluster.scheduler.pause(20)
    cluster.nodes["node1"].power_off()
    cluster.until(lambda: cluster.is_running(job, after=1))


def test_one_damaged_record_does_not_keep_a_standby_from_the_other_jobs():
    Unattended(0, 3, damage_a_record).run()


def test_a_ticket_reserves_a_renamed_node_under_each_of_its_names():
    node = Cluster(0).nodes["node1"]
    node.files[paths.POLICY_RECORD] = {"nodes": [{"name": "new", "former_names": ["old"]}]}
    widened = tickets.with_all_names([{"nodes": ["old", "other"]}, {"nodes": ["new"], "silent": ["new"]}], node)
    assert widened == [
        {"nodes": ["new", "old", "other"], "silent": []},
        {"nodes": ["new", "old"], "silent": ["new", "old"]},
    ]


def prune_while_a_node_is_down(cluster):
    restartable, plain = cluster.submit(["node1"], restarts=3), cluster.submit(["node2"])
    cluster.nodes["node3"].power_off()
    for job in (restartable, plain):
        cluster.finish(job)
    client = cluster._client()
    jobs = client.list_jobs()
    assert [job.record.spec.id for job in retention._safe_to_forget(client, jobs, are_named=False)] == [plain]
    with pytest.raises(GpufabError, match="1 job cannot be pruned without node3"):
        retention._safe_to_forget(client, jobs, are_named=True)


def test_a_job_is_not_pruned_while_a_node_that_would_restart_it_is_down():
    Unattended(0, 3, prune_while_a_node_is_down).run()


def miss_an_end(cluster):
    missed = cluster.submit(["node1"])
    cluster.nodes["node3"].power_off()
    cluster.finish(missed)
    latest = cluster.submit(["node1"], name="latest")
    cluster.finish(latest)
    cluster.nodes["node3"].boot()
    with cluster.network.cut({("node3", "node1"), ("node3", "node2")}):
        client = cluster._client()
        assert not store.record(missed, cluster.nodes["node3"])["outcome"]
        assert [job.state for job in client.select(Selection(last=1))] == ["succeeded"] * 2
        assert client.find("latest").record.spec.id == latest


def test_a_short_list_does_not_take_a_stale_copy_for_an_unfinished_job():
    Unattended(0, 3, miss_an_end).run()


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "scenario"),
    [
        (enrolment, "reservations", lambda node: [], restart_ahead_of_the_queue),
        (standby.Standby, "_are_all_nodes_back", lambda *_: True, restart_ahead_of_the_queue),
    ],
)
def test_the_scenarios_notice_a_missing_rule(monkeypatch, owner, name, replacement, scenario):
    monkeypatch.setattr(owner, name, replacement)
    with pytest.raises(AssertionError):
        simulate(3, scenario)
