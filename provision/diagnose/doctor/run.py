"""`doctor`: the order of the checks. Causes come before their effects, so the first finding is the one to act on."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from provision.config.site import shared_directories
from provision.config.slots import job_host
from provision.config.training import entrypoint_text
from provision.diagnose.doctor import allreduce, gpu_stack, logins, pairs, shared_storage
from provision.diagnose.doctor.checks import catalog, containers, counters, names, storage
from provision.diagnose.doctor.checks.catalog import Stage
from provision.diagnose.doctor.node_report import NodeReport
from provision.diagnose.doctor.prober import NodeProber
from provision.diagnose.findings import Diagnosis, Finding, Remark, has_errors, in_order
from provision.events import Progress
from provision.jobs.ssh.client import JobClient
from provision.shared.errors import GpufabError
from provision.shared.fan_out import on_each
from provision.shared.jobs.offers import training_address
from provision.shared.protocol.call import Call
from provision.shared.protocol.doctor import Doctor
from provision.shared.text import list_some

_TEST_READINGS = ("firewall", "own_registry", "use", "error_counters")  # for the tests that are not in the catalog
_READ_TIMEOUT_SECONDS = 5
_ENTRYPOINTS = ("job.sh", "launch.sh", "enter.sh", "cuda_check.py", "rdma_check.py")
# After a finding of one of these kinds, any other connection between the nodes may fail too.
_CONNECTIVITY_KINDS = ("hostname", "loopback", "name", "blocked", "path-mtu")


class DoctorRun:
    def __init__(self, client: JobClient, limit: str | None, skipped: Collection[str]) -> None:
        self._client, self._skipped = client, skipped
        self._names = client.fleet.training_nodes(limit)
        self._prober = NodeProber(client)
        self._findings: list[Finding] = []
        self._notes: list[str] = []
        self._remarks: dict[str, dict[str, None]] = {}  # text -> its nodes, in order
        self._busy_ports: set[int] = set()

    def run(self) -> Diagnosis:
        prober = self._prober
        self._report_progress("reading the nodes")
        self._findings += self._gather_facts()
        readings = catalog.readings_for(catalog.CHECKS, extra=_TEST_READINGS)
        prober.read(readings, _writable_directories, timeout=_READ_TIMEOUT_SECONDS)
        self._report_progress("starting containers")
        container_failures = list(self._start_containers())
        self._report_progress("connecting all pairs")
        self._findings += names.check_unique(prober.nodes)
        self._findings += names.check_resolution(prober.nodes)
        self._findings += prober.connect_all(keep_listening=True)
        self._run_checks(Stage.HOST)
        self._findings += container_failures
        self._run_checks(Stage.CONTAINER)
        self._findings += gpu_stack.check(prober, self._nodes_without("driver", "container-gpus", "fabric-manager"))
        self._run_checks(Stage.HARDWARE)
        self._findings += containers.check_registry(self._nodes_without(*_CONNECTIVITY_KINDS, "docker"))
        self._test_logins_and_storage()
        links = [] if "speed" in self._skipped else self._measure_links()
        prober.clean_up()
        measured = None if "all-reduce" in self._skipped else self._run_allreduce()
        self._compare_counters()
        self._report_progress("")
        unreachable = [
            Finding([name], "error", "unreachable", error.cause, error.fix) for name, error in prober.lost.items()
        ]
        remarks = [f"{list_some(nodes)}: {text}." for text, nodes in self._remarks.items()]
        return Diagnosis(
            findings=in_order([*unreachable, *self._findings]),
            nodes=self._names,
            links=links,
            allreduce=measured,
            notes=[*remarks, *self._notes],
        )

    def _run_checks(self, stage: Stage) -> None:
        for check in catalog.CHECKS:
            if check.stage is stage:
                self._add(check.run(self._prober.nodes))

    def _test_logins_and_storage(self) -> None:
        prober = self._prober
        self._report_progress("testing logins and storage")
        self._findings += logins.check_root_ssh(prober, self._nodes_without(*_CONNECTIVITY_KINDS))
        connected = self._nodes_without(*_CONNECTIVITY_KINDS)
        self._findings += logins.check_container_ssh(prober, connected, self._ssh_port())
        directories = [directory for node in prober.nodes for directory in _writable_directories(node)]
        for directory in dict.fromkeys(directories):
            nodes = [node for node in prober.nodes if directory in _writable_directories(node)]
            self._findings += shared_storage.check_directory(prober, nodes, directory)

    def _add(self, results: Iterable[Finding | Remark]) -> None:
        for result in results:
            if isinstance(result, Remark):
                self._remarks.setdefault(result.text, {})[result.node] = None
            else:
                self._findings.append(result)

    def _compare_counters(self) -> None:
        """This runs last, so that the speed test and the all-reduce have loaded the links since the first reading."""
        prober = self._prober
        with_counters = [node for node in prober.nodes if any(node.readings.get("error_counters", {}).values())]
        second_readings = prober.each(with_counters, lambda node: prober.call(node.name, Call(Doctor.error_counters)))
        self._add(counters.check_growth(prober.nodes, second_readings))

    def _report_progress(self, activity: str) -> None:
        self._client.emit(Progress("doctor", activity))

    def _measure_links(self) -> list[dict[str, Any]]:
        self._report_progress("measuring pairs")
        speeds, usual = self._prober.measure_speeds(
            self._idle_nodes(self._nodes_without("blocked", "path-mtu"), "the speed test")
        )
        self._findings += pairs.check_speeds(speeds, usual)
        return pairs.as_links(speeds)

    def _run_allreduce(self) -> dict[str, Any] | None:
        self._report_progress("running an all-reduce")
        at_fault = {name for finding in self._findings if finding.severity == "error" for name in finding.nodes}
        healthy = self._idle_nodes([node for node in self._prober.nodes if node.name not in at_fault], "the all-reduce")
        measured, findings, note = allreduce.run(self._client, healthy, self._findings)
        self._findings += findings
        if note:
            self._notes.append(note)
        return measured

    def _nodes_without(self, *kinds: str) -> list[NodeReport]:
        """The nodes that have no finding of these kinds."""
        blamed = {name for finding in self._findings if finding.kind in kinds for name in finding.nodes}
        return [node for node in self._prober.nodes if node.name not in blamed]

    def _idle_nodes(self, nodes: Sequence[NodeReport], test: str) -> list[NodeReport]:
        """A test at full speed would slow a job down, and be slowed by it."""
        in_use = self._prober.each(nodes, lambda node: self._prober.call(node.name, Call(Doctor.is_in_use)))
        busy = [node for node in nodes if in_use.get(node.name, True)]
        if busy:
            self._notes.append(f"Left out of {test} (in use): {', '.join(node.name for node in busy)}.")
        return [node for node in nodes if not in_use.get(node.name, True)]

    def _gather_facts(self) -> Iterator[Finding]:
        client, fleet = self._client, self._client.fleet
        hosts = {name: job_host(fleet.settings[name], client.user(name)) for name in self._names}
        replies, self._prober.lost = on_each(
            hosts, lambda name: self._prober.call(name, Call(Doctor.gather_facts, user=hosts[name].user))
        )
        for name, reply in replies.items():
            facts = reply["facts"]
            target = fleet.logins[name].address
            reached_at = target if target in facts["interfaces"] else facts["ssh_address"]
            host = dataclasses.replace(hosts[name], address=hosts[name].address or reached_at)
            self._busy_ports.update(reply["ports"])
            try:
                address = training_address(host, facts)
            except GpufabError as failure:
                yield Finding([name], "error", "interface", failure.cause, failure.fix)
            else:
                self._prober.nodes.append(
                    NodeReport(name, fleet.settings[name], host, facts, reply["account"], address)
                )

    def _ssh_port(self) -> int:
        """A free port away from train_ssh_port, which a job that starts meanwhile would try first."""
        first: int = self._client.fleet.first.port("train_ssh_port")
        ports: list[int] = [*range(first + 90, 65536), *range(1024, first)]
        return next(port for port in ports if port not in self._busy_ports)

    def _start_containers(self) -> Iterator[Finding]:
        """Start a container on each node as a job would, and take the readings inside it."""
        prober = self._prober
        node_names = [node.name for node in prober.nodes]
        files = {f"kit/{name}": entrypoint_text(name) for name in _ENTRYPOINTS} | logins.generate_key_files()
        ready = [
            node
            for node in prober.nodes
            if containers.pulled_image(node) and not has_errors(storage.check_disks([node]))
        ]

        def start(node: NodeReport) -> str | None:
            image = containers.pulled_image(node)["reference"]
            host = dataclasses.asdict(node.host)
            enter = Call(Doctor.start_container, host=host, image=image, files=files, ssh_port=self._ssh_port())
            if error := prober.call(node.name, enter):
                return error
            look = Call(Doctor.look, names=node_names, has_gpus=bool(node.gpus), load_torch=bool(node.gpus))
            readings = prober.call(node.name, look)
            node.container = readings or {}
            return None if node.container else "the container exited during the checks"

        cause = "a job's container does not start"
        fix = (
            "Fix the Docker error above. "
            "`gpufab bootstrap` (admins only) sets up the project directory and the container toolkit."
        )
        for name, error in prober.each(ready, start).items():
            yield Finding([name], "error", "container", cause, fix, error.splitlines()[-4:])


def _writable_directories(node: NodeReport) -> list[str]:
    """The directories that the node's jobs write to."""
    shared = [directory.path for directory in shared_directories(node.settings) if "readonly" not in directory.mount]
    return [node.host.workspace_dir, *shared]
