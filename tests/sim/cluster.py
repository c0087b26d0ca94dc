"""One schedule: a few nodes, a few jobs, their users, and faults, all drawn from one seed."""

import collections
import contextlib
import functools
import itertools

from provision.jobs.ssh import takeover
from provision.jobs.ssh.client import JobClient
from provision.node.jobs import units
from provision.shared.errors import GpufabError, Superseded
from provision.shared.jobs.record import LEASE_MARGIN, Record
from provision.shared.jobs.spec import Host, Spec
from provision.shared.protocol.call import Call
from provision.shared.protocol.jobs import Jobs
from tests.sim.checker import Checker, JobUnaccountedFor
from tests.sim.clock import Process, Scheduler, VirtualClock
from tests.sim.network import Fleet, Network
from tests.sim.node import GPUS, Node

LEASE = 10
LAPTOPS = ("laptop1", "laptop2")
FAULTY_SECONDS = 10  # faults begin within this time
TIME_LIMIT = 900


class Cluster:
    def __init__(self, seed, sizes=(2, 3, 3, 3, 4, 5)):
        # A supervisor's timer is never later than LEASE_MARGIN, which the protocol takes for granted.
        self.scheduler = Scheduler(seed, slack=LEASE_MARGIN - 0.2)
        self.random = self.scheduler.random
        self.nodes = {}
        self.network = Network(self.scheduler, self.nodes)
        self.checker = Checker(self.scheduler, self.nodes)
        for number in range(1, self.random.choice(sizes) + 1):
            self.nodes[f"node{number}"] = Node(self, f"node{number}")
        self.seen = collections.Counter()  # what happened, so that a test can tell that its schedules are not idle
        self.records = {}
        self.events = set()  # their ids and kinds
        self.losses = collections.defaultdict(list)  # the reasons that were reported, by job
        self._behaviours = {}
        self._are_faults_over = False

    def run(self):
        """Raises a Violation if a promise is broken."""
        if not self.scheduler.run(self.scheduler.spawn(Process(), self._schedule), TIME_LIMIT):
            states = {job: (record.state, record.waiting_for) for job, record in self.records.items()}
            raise JobUnaccountedFor(f"after {TIME_LIMIT} s, the jobs are {states}; held: {self.checker.leftovers()}")
        return self

    def behaviour(self, job, attempt):
        """For how long an attempt's ranks work, and their exit code. A first attempt may outlast any takeover."""
        if (job, attempt) not in self._behaviours:
            is_long = attempt == 1 and not self._are_faults_over and self.random.random() < 0.9
            seconds = self.random.uniform(LEASE, 3 * LEASE) if is_long else self.random.uniform(0.5, 3)
            self._behaviours[job, attempt] = (seconds, 1 if self.random.random() < 0.2 else 0)
        return self._behaviours[job, attempt]

    def _schedule(self):
        random = self.random
        jobs = [f"20260101-000000-{number:06x}" for number in range(random.choice([1, 1, 1, 2, 3]))]
        faults = [self._partition] * 4 + [self._freeze, self._reboot, self._crash, self._stall]
        work = [(functools.partial(self._submit, job), random.uniform(0, 0.5)) for job in jobs]
        for _ in range(random.choice([1, 1, 2, 3])):
            start = random.triangular(0, FAULTY_SECONDS, 0.7 * FAULTY_SECONDS)
            work.append((random.choice(faults), start))
            for _ in range(random.randint(0, 2)):  # users react to it
                react = random.choice([self._resume, self._stop, self._stop_and_resume, self._stop_and_resume])
                work.append((functools.partial(react, random.choice(jobs)), start + random.triangular(0, 2 * LEASE, 0)))
        for thread in [self.scheduler.spawn(Process(), action, delay) for action, delay in work]:
            thread.join()
        self._are_faults_over = True
        self._run_jobs_to_end()

    # Users

    def _client(self):
        """Each command starts afresh, on either of two machines."""
        fleet = Fleet(self.network, self.random.choice(LAPTOPS), self.nodes)
        return JobClient(fleet, None, lambda event: None, clock=VirtualClock(self.scheduler))

    def _submit(self, job):
        random, names = self.random, list(self.nodes)
        restarts = random.choice([0, 1, 2, 2])
        # As at a real submission, the job is sent to where it fitted a moment ago, and these are its first witnesses.
        likely = random.sample(names, random.choice([1, 2, 2, 2, 2, min(len(names), 3)]))
        spec = job_spec(job, names, len(likely), random.randint(1, GPUS), restarts, wait=random.random() < 0.5)
        witnesses = list(dict.fromkeys([*likely, *names]))[: 5 if restarts else 3]
        record = Record(spec, (1, "first"), likely[0], witnesses, self.scheduler.now, restarts)
        with contextlib.suppress(GpufabError):
            params = {"secrets": {}, "likely": likely}
            self._client().call(record.lead, Call(Jobs.coordinate, record=record.raw(), start_parameters=params))
            self.records[job] = record

    def _resume(self, job):
        client = self._client()
        with contextlib.suppress(GpufabError):
            known = client.find(job)
            self.scheduler.pause(self.random.choice([0, 0, 0, 5]))  # what it saw may be out of date
            is_manual = not (known.is_orphaned and known.record.restarts_left and self.random.random() < 0.5)
            takeover.resume(client, known, {}, is_manual=is_manual)
            self.seen[f"resume of a {'lost' if known.is_orphaned else known.state} job"] += 1

    def _stop(self, job):
        client = self._client()
        with contextlib.suppress(GpufabError):
            takeover.stop(client, client.find(job), grace=2, assume_off=False)
            self.seen["stop"] += 1

    def _stop_and_resume(self, job):
        self._stop(job)
        self._resume(job)

    def _run_jobs_to_end(self):
        """With the faults over, each job must end, or be shown as lost and then be resumable."""
        while True:
            client = self._client()
            jobs = client.list_jobs()
            if missing := self.records.keys() - {known.record.spec.id for known in jobs}:
                raise JobUnaccountedFor(f"no node knows {sorted(missing)}")
            self.records = {known.record.spec.id: known.record for known in jobs}
            for known in jobs:
                if known.state == "lost":
                    with contextlib.suppress(Superseded):  # a node that stands by was quicker
                        takeover.resume(client, known, {}, is_manual=True)
                        self.seen["resume of a lost job"] += 1
            if all(known.record.outcome for known in jobs) and not self.checker.leftovers():
                break
            for node in self.nodes.values():
                for container in node.containers.values():
                    container.hurry()
            self.scheduler.pause(4)
        for record in self.records.values():
            self.checker.ended(record)
            self.seen[record.state] += 1
            self.seen.update(attempt.outcome.failure_kind for attempt in record.attempts if attempt.outcome)
            self.seen["restart"] += max(len(record.attempts) - 1, 0)

    # Faults

    def _duration(self):
        return self.random.uniform(0.5, LEASE) if self.random.random() < 0.3 else self.random.uniform(LEASE, 2 * LEASE)

    def _any_node(self):
        """Mostly one that has something to lose."""
        up = [node for node in self.nodes.values() if not node.kernel.is_killed]
        busy = [node for node in up if node.units]
        return self.random.choice(busy if busy and self.random.random() < 0.8 else up or list(self.nodes.values()))

    def _partition(self):
        machines = [*self.nodes, *LAPTOPS]
        side = {self._any_node().name, *(name for name in machines if self.random.random() < 0.1)}
        links = set(itertools.product(side, set(machines) - side))
        if self.random.random() < 0.7:
            links |= {(target, source) for source, target in links}
        self.seen["partition"] += 1
        with self.network.cut(links):
            self.scheduler.pause(self._duration())

    def _freeze(self):
        """A whole node, as when a virtual machine is paused."""
        kernel, seconds = self._any_node().kernel, self._duration()
        kernel.frozen_until = max(kernel.frozen_until, self.scheduler.now + seconds)
        self.seen["freeze"] += 1
        self.scheduler.pause(seconds + LEASE_MARGIN + 0.01)
        self.checker.no_overlap()

    def _reboot(self):
        node = self._any_node()
        if not node.kernel.is_killed:
            node.power_off()
            self.seen["reboot"] += 1
            self.scheduler.pause(self._duration())
            node.boot()

    def _crash(self):
        """A coordinator, a supervisor, a standby or a queue watcher is killed."""
        node = self._any_node()
        if node.units:
            kind, job = self.random.choice(list(node.units))
            node.stop_unit(kind, job)
            if kind in (units.STANDBY, units.QUEUE_WATCHER):  # systemd restarts it
                node.start_unit(kind, job)
            self.seen["crash"] += 1

    def _stall(self):
        """A coordinator alone is frozen, as by SIGSTOP or swapping."""
        running = [unit for node in self.nodes.values() for key, unit in node.units.items() if units.COORDINATOR in key]
        if running:
            seconds = self._duration()
            self.random.choice(running).frozen_until = self.scheduler.now + seconds
            self.seen["stall"] += 1
            self.scheduler.pause(seconds)


def job_spec(job, names, nodes, gpus_each, restarts, wait):
    hosts = {
        name: Host("ann", "python3", f"192.0.2.{number}", None, [], [], "", "/projects", "/projects", "1g")
        for number, name in enumerate(names, 1)
    }
    return Spec(
        id=job,
        owner="ann",
        launcher="torchrun",
        script="train.py",
        arguments=[],
        image="registry/train@sha256:0",
        np=nodes * gpus_each,
        min_np=nodes * gpus_each,
        nodes=nodes,
        on_gpus=True,
        output=job,
        checkpoints="",
        env={},
        secrets=[],
        mounts=[],
        setup="",
        on_end="",
        wait=wait,
        max_restarts=restarts,
        stall_seconds=0,
        lease_seconds=LEASE,
        restart_seconds=10,
        ticket_seconds=15,
        log_mb=1,
        first_port=29500,
        candidates=names,
        queue=names[0],
        hosts=hosts,
    )
