"""A simulated node: a disk, systemd and Docker, under the product's own requests, supervisor and coordinator."""

import contextlib
import functools
import types

from provision.node.dispatch import Dispatcher
from provision.node.jobs import claims, coordinator, coordinator_unit, enrolment, parking, units
from provision.node.jobs.peers import PeerPool
from provision.node.jobs.queue_watcher import QueueWatcher
from provision.node.jobs.requests import Requests
from provision.node.jobs.standby import Standby
from provision.node.jobs.supervisor import Supervisor
from provision.node.notifications import job_events
from provision.shared import paths
from provision.shared.errors import GpufabError
from provision.shared.protocol.call import Call
from provision.shared.protocol.jobs import Jobs
from tests.sim.clock import Condition, Process, VirtualClock
from tests.sim.container import Container
from tests.sim.network import Peer

GPUS = 2


class Node:
    """It has the methods of LocalNode."""

    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name
        self.scheduler = cluster.scheduler
        self.clock = VirtualClock(self.scheduler, self.scheduler.random.uniform(100, 1000))
        self.kernel = Process()
        self.files = {}
        self.units = {}
        self.containers = {}
        self._to_wake = set()
        self._unpark_signal = Condition(self.scheduler)
        self.dispatcher = Dispatcher({"Jobs": lambda: _Requests(self)})

    # Faults

    def power_off(self):
        self.kernel.is_killed = True
        for kind, job in list(self.units):
            self.stop_unit(kind, job)
        self.remove_tree(paths.RUNTIME)

    def boot(self):
        self.kernel = Process()
        self.clock.offset = self.scheduler.random.uniform(5, 20) - self.scheduler.now
        jobs = sorted(self._to_wake)
        coordinator_unit.wake(jobs, jobs, self)

    # Disk

    def lock(self, name):
        return contextlib.nullcontext()  # nothing waits while it holds one

    def read_record(self, path, newest_format=1):
        return self.files.get(path, {})

    def write_record(self, path, record, *, version=1, mode=None, create_directory=True):
        if not create_directory and path.rpartition("/")[0] not in self.files:
            raise FileNotFoundError(path)
        self.files[path] = record
        if path.endswith("/claim.json"):
            self.cluster.checker.claimed(self)
        elif path.endswith("/record.json") or "/.ended-" in path:
            self.cluster.checker.stored(self)

    def write_stream(self, path, chunks):
        self.files[path] = {}

    def exists(self, path):
        return path in self.files

    def glob(self, pattern):
        head, _, tail = pattern.partition("*")
        return sorted(path for path in self.files if path.endswith(tail) and path.startswith(head))

    def list_directory(self, path):
        inside = (name[len(path) + 1 :] for name in self.files if name.startswith(f"{path}/"))
        return sorted({name.partition("/")[0] for name in inside})

    def make_private_directory(self, path):
        pass

    def rename(self, path, new_path):
        self.files[new_path] = self.files.pop(path)

    def remove(self, path):
        self.files.pop(path, None)

    remove_durably = remove

    def remove_tree(self, path):
        self.files = {name: data for name, data in self.files.items() if not f"{name}/".startswith(f"{path}/")}

    # systemd

    def start_unit(self, kind, job, properties=(), is_parked=False):
        assert (kind, job) not in self.units
        self.units[kind, job] = Process(self.kernel)
        self.files[units.runtime_directory(kind, job)] = {}

        def run():
            if kind == units.SUPERVISOR:
                Supervisor(job, self, functools.partial(Container, self)).run()
            elif kind == units.STANDBY:
                Standby(self, self._connect, self._coordinated_on).run()
            elif kind == units.QUEUE_WATCHER:
                QueueWatcher(self, self._connect).run()
            else:
                self._coordinate(job, is_parked)
            self.stop_unit(kind, job)

        self.scheduler.spawn(self.units[kind, job], run, self.scheduler.random.uniform(0, 0.2))

    def _connect(self, spec, here):
        return PeerPool(here, functools.partial(Peer, self.cluster.network, self.name), self.clock)

    def _coordinated_on(self, name):
        if self.cluster.network.call(self.name, name, Call(Jobs.statuses_of, jobs=[])):
            return [job for kind, job in self.cluster.nodes[name].units if kind == units.COORDINATOR]
        return None

    def agent_id(self):
        return "agent"

    def notify_of(self, record, secrets):
        self.cluster.events.update((event.id, event.kind) for event in job_events.of_record(record, 0))

    def report_loss(self, record, name, reason, secrets):
        self.cluster.losses[record.spec.id].append(reason)

    def _coordinate(self, job, is_parked):
        while True:
            if is_parked:
                self.cluster.seen["parked"] += 1
                self._unpark_signal.wait_for(lambda: self.exists(parking.params_file(job)))
                self.scheduler.pause(self.scheduler.random.uniform(0, 0.5))
            params = coordinator_unit.read_start_params(job, self)
            record = parking.read_record(job, params, self)
            peers = self._connect(record.spec, record.lead)
            is_parked = coordinator.Coordinator(record, params, self, peers, _NoOutputs()).run()
            if not is_parked:
                return

    def signal_parked_unit(self, job):
        self._unpark_signal.notify_all()

    def stop_unit(self, kind, job):
        if unit := self.units.pop((kind, job), None):
            unit.is_killed = True
            if kind == units.SUPERVISOR and job in self.containers:
                self.containers.pop(job).kill()
            self.remove_tree(units.runtime_directory(kind, job))

    def is_unit_up(self, kind, job):
        return (kind, job) in self.units

    def wake_at_boot(self, job, wanted):
        self._to_wake.discard(job)
        if wanted:
            self._to_wake.add(job)

    # Docker

    def pass_drain_on(self):
        return []

    def other_schedulers_gpus(self):
        return set()

    def rank_report(self, job, attempt):
        container = self.containers.get(job)
        if container and container.stage["attempt"] == attempt:
            return container.report()
        return {"launcher": None}


class _Requests(Requests):
    """Only the requests that look at hardware, or lay out a container's files, are replaced."""

    def __init__(self, node):
        super().__init__(types.SimpleNamespace(download=lambda name: ()), "", node)

    def survey(self, user, mounts, project):
        name = self._node.name
        gpus = [{"uuid": f"{name}-gpu{n}", "bus": f"bus{n}", "name": "Card", "mig": False} for n in range(GPUS)]
        facts = {"gpus": gpus, "gpu_buses": [], "cpus": 8, "memory": 1 << 36, "interfaces": {}}
        return {
            "facts": {**facts, "can_raise_limits": True, "infiniband": False},
            "gpu_access": {"cdi": True},
            "account": {"uid": 1000, "gid": 1000, "groups": []},
            "claims": claims.held(self._node),
            "reserved": enrolment.reservations(self._node),
            "images": ["train"],
            "policy": None,
            "drain": claims.drain(self._node),
            **{key: [] for key in ("gpu_users", "rdma_ports", "ports", "missing")},
        }

    def mark(self, path, user, present):
        pass

    def sees(self, path, user):
        return False

    def stage(self, job, term, user, directories, what, files):
        with self._under_term(job, term):
            if not claims.of(job, self._node):
                raise GpufabError("the job's claim on the node has expired")
            self._node.write_record(f"{paths.running_job(job)}/stage.json", {**what, "term": term})
            self._node.cluster.checker.staged(job, term, what["attempt"])


class _NoOutputs:
    """The jobs write nothing. tests/node/test_replicas.py covers outputs under faults."""

    def locate(self, ask, is_restart):
        return []

    def to_copy(self, nodes):
        return []

    def carry(self, ask):
        return None

    def begin(self, carried):
        return False

    def replicating(self, peers, running, spares, publish):
        return contextlib.nullcontext()

    def settle(self, ask):
        pass

    def drop_replicas(self, ask):
        pass
