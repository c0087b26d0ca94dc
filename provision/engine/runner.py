"""Running the phases on each node."""

import contextlib
import dataclasses
import functools
import inspect
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from provision.config.facts.model import Facts
from provision.engine import common_values
from provision.engine.chain import Chain
from provision.engine.context import RunContext
from provision.engine.model import Cluster, Node, Note, Postponed, find_placeholder, placeholder
from provision.engine.phases import IDENTITY, LOGIN, Barrier, NodePlan, Phase
from provision.engine.plan import Step, messages, plan
from provision.engine.reboots import RollingReboot, reboot_blocker
from provision.engine.roles import Role, report_role_errors
from provision.events import Progress, Result
from provision.node.resources.base import Resource
from provision.node.resources.reboot import Reboot
from provision.shared.errors import GpufabError
from provision.shared.protocol.call import Call
from provision.shared.protocol.events import ResourceResult, Status, most_severe
from provision.shared.protocol.exchange import Upload
from provision.shared.protocol.provisioning import Provisioning
from provision.ssh import UnreachableError


@dataclasses.dataclass(frozen=True)
class Run:
    """What the nodes of one bootstrap share."""

    cluster: Cluster
    cluster_in: Mapping[str, Cluster]  # for planning each phase
    context: RunContext
    files: list[str]
    check: bool
    phases: Sequence[Phase]
    barriers: Mapping[str, Sequence[tuple[str, Sequence[str]]]]  # phase -> what must be finished first, and where
    finished: Mapping[str, Mapping[str, threading.Event]]  # node -> phase; only nodes that take part
    rolling_reboots: Mapping[str, RollingReboot]  # for each phase that may reboot
    reboot: bool  # whether the operator allows it
    postponed: set[tuple[str, str]] = dataclasses.field(default_factory=set)  # (node, role), until GPUs work
    chain: Chain = dataclasses.field(default_factory=Chain)


def run_phases(
    context: RunContext,
    cluster: Cluster,
    phases: Sequence[Phase],
    roles: Mapping[str, Sequence[Role]],
    plans: Mapping[str, NodePlan],
    *,
    files: list[str],
    check: bool,
    reboot: bool,
) -> None:
    """Run the phases on all nodes that have `plans`, each at its own pace between barriers."""
    nodes = {node.name: node for node in cluster.nodes if node.name in plans}

    def resolve_barrier(barrier: Barrier) -> tuple[str, list[str]]:
        with report_role_errors(Path(inspect.getfile(barrier.nodes)).parent):
            return barrier.phase, [name for name, node in nodes.items() if barrier.nodes(cluster, node, plans[name])]

    def rolling_reboot(phase: Phase) -> RollingReboot:
        return RollingReboot([name for name in nodes if phase.name in plans[name]], context.clock)

    run = Run(
        cluster=cluster,
        cluster_in={phase.name: cluster.remembering() for phase in phases},
        context=context,
        files=files,
        check=check,
        phases=phases,
        barriers={phase.name: list(map(resolve_barrier, phase.waits_for)) for phase in phases},
        finished={name: {phase.name: context.clock.event() for phase in phases} for name in nodes},
        rolling_reboots={phase.name: rolling_reboot(phase) for phase in phases if phase.may_reboot},
        reboot=reboot,
    )
    context.on_each(nodes, lambda name: NodeRunner(run, nodes[name], roles[name]).run())


class NodeRunner:
    def __init__(self, run: Run, node: Node, roles: Sequence[Role]) -> None:
        self._run = run
        self._node = node
        self._roles = roles
        self._postponed: dict[str, Status] = {}  # the status of each role that stopped without a failure
        self._deferred: set[tuple[str, str]] = set()
        self._unwritten: dict[str, str] = {}  # files that a real run would have written by now

    def run(self) -> None:
        finished = self._run.finished[self._node.name]
        try:
            for phase in self._run.phases:
                roles = [role for role in self._roles if role.function(phase.name) and self._may_continue(role)]
                if roles:
                    for earlier, names in self._run.barriers[phase.name]:
                        self._wait_for(names, earlier)
                    self._run_phase(phase, roles)
                if phase.may_reboot:
                    self._run.rolling_reboots[phase.name].leave(self._node.name, is_healthy=True)
                finished[phase.name].set()
        except BaseException:
            self._node.stopped.update(self._node.roles)
            raise
        finally:
            for rolling in self._run.rolling_reboots.values():
                rolling.leave(self._node.name, is_healthy=False)
            for event in finished.values():
                event.set()
            self._show_progress("")

    def _show_progress(self, activity: str) -> None:
        self._run.context.emit(Progress(self._node.name, activity))

    def _wait_for(self, names: Sequence[str], phase: str) -> None:
        for name in reversed(names):  # nodes tend to finish in order, and each would wake all that wait
            finished = self._run.finished[name][phase]
            if not finished.is_set():
                self._show_progress(f"waiting for {name}")
                finished.wait()

    def _run_phase(self, phase: Phase, roles: Sequence[Role]) -> None:
        run, node = self._run, self._node
        steps = plan(phase.name, roles, run.cluster_in[phase.name], node, has_begun=True)
        changes = run.context.totals[node.name].changed
        if phase.may_reboot:
            self._run_phase_with_reboot(phase, roles, steps)
        else:
            allowed = " or ".join(f"{name}()" for name in run.rolling_reboots)
            self._converge(_reject_reboots(steps, "this phase does not allow reboots", f"Yield it from {allowed}."))
        # Without `ip`, the facts had no interfaces or routes, which address ranges must avoid.
        alters_facts = phase.refresh_facts or (phase is IDENTITY and "ip" in node.facts.missing_programs)
        if alters_facts and run.context.totals[node.name].changed > changes and not run.check:
            node.known = Facts.parse(run.context.fleet.sessions[node.name].call(Call(Provisioning.survey)))

    def _run_phase_with_reboot(self, phase: Phase, roles: Sequence[Role], steps: list[Step]) -> None:
        """The node keeps its reboot slot until the phase, planned again after the reboot, has finished."""
        run, node = self._run, self._node
        rolling = run.rolling_reboots[phase.name]
        position = next((index for index, step in enumerate(steps) if isinstance(step.item, Reboot)), len(steps))
        self._converge(steps[:position])
        if position == len(steps):
            return
        role, reboot = steps[position].role, steps[position].item
        assert isinstance(reboot, Reboot)
        if not (self._may_continue(role) and self._may_reboot(role, reboot, rolling) and self._reboot(role, reboot)):
            rolling.leave(node.name, is_healthy=True)
            self._converge(_reject_reboots(steps[position + 1 :], "another role's reboot is deferred", "Run again."))
            return
        failures = run.context.totals[node.name].failed
        replanned = plan(phase.name, roles, run.cluster, node, has_begun=True)
        self._converge(_reject_reboots(replanned, "it has just rebooted", "Check `journalctl -b -k` there."))
        rolling.leave(node.name, is_healthy=run.context.totals[node.name].failed == failures)

    def _may_reboot(self, role: Role, reboot: Reboot, rolling: RollingReboot) -> bool:
        """Wait until the node may reboot, or report why it may not."""
        run, node = self._run, self._node
        message = f"the node must reboot {reboot.reason}"
        status: Status = "deferred"
        if reason := reboot_blocker(node, run.cluster.nodes):
            message += f", but {reason}"
            fix = "Reboot it by hand, and run again."
        elif not run.reboot:
            run.context.awaiting_reboot.add(node.name)
            fix = "Run bootstrap with --reboot, or reboot it by hand and run again."
        elif run.check:
            return True
        else:
            self._wait_for(list(run.finished), LOGIN.name)  # another node may be logging in to this one
            self._show_progress("waiting for its turn to reboot")
            failed_node = rolling.enter(node.name, reboot.at_once)
            if not failed_node:
                return True
            message += f", but the reboots stopped at {failed_node}"
            status = "blocked"
            fix = f"Fix {failed_node} first, because this node may fail in the same way, and run again."
        self._report(role, reboot.label(), status, message, fix, halts=True)
        return False

    def _reboot(self, role: Role, reboot: Reboot) -> bool:
        """Return whether the node has rebooted. The agent declines on a busy node, and under --check."""
        run, node = self._run, self._node
        results: list[ResourceResult] = []
        items = messages([Step(role, reboot)])
        with contextlib.suppress(UnreachableError) if not run.check else contextlib.nullcontext():
            # The shutdown may end the connection before the reply is sent.
            run.context.apply(node.name, Call(Provisioning.converge, items=items, files=[]), results.append)
        if results and (outcome := results[0])["status"] != "changed":
            self._report(role, reboot.label(), outcome["status"], outcome["message"], outcome["fix"], halts=True)
            return False
        if run.check:
            node.stopped.add(role.name)
            self._postponed[role.name] = "unknown"
        else:
            reply = run.context.wait_for_reboot(node.name, run.files, node.facts.boot_id, reboot.timeout)
            node.known, node.files = Facts.parse(reply["facts"]), reply["files"]
        self._report(role, reboot.label(), "changed", f"reboot {reboot.reason}")
        return not run.check

    def _may_continue(self, role: Role) -> bool:
        stopped = sorted(self._node.stopped.intersection(role.needs))
        if stopped and role.name not in stopped:
            status = most_severe(self._postponed.get(name, "blocked") for name in stopped)
            self._report(role, "", status, f"this role needs the role {stopped[0]}", halts=True)
        return not stopped

    def _report(
        self,
        role: Role,
        resource: str,
        status: Status,
        message: str = "",
        fix: str = "",
        diff: str = "",
        halts: bool = False,
    ) -> None:
        if halts or status in ("failed", "blocked"):
            self._node.stopped.add(role.name)
            if status in ("deferred", "unknown"):
                self._postponed[role.name] = status
        if status == "deferred" and resource:
            if (resource, message) in self._deferred:  # several roles wait for one restart
                return
            self._deferred.add((resource, message))
        self._run.context.add(Result(self._node.name, role.name, resource, status, message, fix, diff))

    def _converge(self, steps: list[Step]) -> None:
        """Send a phase in one message, without the steps that the controller can report itself."""
        batch = [(step.role, step.item) for step in steps if self._should_send(step)]
        if not batch:
            return

        def on_result(result: ResourceResult) -> None:
            role, resource = batch[result["item"]]
            assert isinstance(resource, Resource)
            if result["status"] == "blocked":
                self._may_continue(role)
            else:
                self._report_result(role, resource, result)

        offered = common_values.Offered()
        items = list(map(offered.by_reference, messages(Step(role, item) for role, item in batch)))
        run = self._run
        self._show_progress("checking")
        name = self._node.name
        join = functools.partial(run.chain.join, name, run.context.fleet.logins[name].python or "python3")
        uploads: dict[str, Upload] = {**run.cluster.sources.uploads, "chain": join, "common": offered.upload}
        try:
            reply = run.context.apply(
                name, Call(Provisioning.converge, items=items, files=run.files), on_result, uploads
            )
        finally:
            run.chain.leave(name)
        self._node.files = {**reply["files"], **self._unwritten}

    def _mark_unwritten(self, resource: Resource) -> None:
        self._unwritten |= {path: placeholder(self._node.name, path) for path in resource.writes()}

    def _report_result(self, role: Role, resource: Resource, result: ResourceResult) -> None:
        if self._run.check and result["status"] in ("changed", "unknown"):
            self._mark_unwritten(resource)
        self._report(
            role,
            resource.label(),
            result["status"],
            message=result["message"],
            fix=result["fix"],
            diff=result["diff"],
            halts=result["halts"],
        )

    def _should_send(self, step: Step) -> bool:
        """Return whether the node must run this step. Any other step is reported here."""
        role, item = step.role, step.item
        if not self._may_continue(role):
            return False
        if isinstance(item, Note):
            self._report(role, "", "warning" if item.warning else "skipped", item.message)
        elif isinstance(item, Postponed):
            self._postpone(role, "", item.cause, item.fix)
        elif isinstance(item, GpufabError):
            self._report(role, "", "failed", item.cause, item.fix)
        elif missing := find_placeholder(vars(item)):
            self._report_missing_file(role, item, *missing.groups())
        else:
            return True
        return False

    def _postpone(self, role: Role, resource: str, message: str, fix: str = "") -> None:
        run = self._run
        run.postponed.add((self._node.name, role.name))
        self._report(role, resource, "unknown" if run.check and run.reboot else "deferred", message, fix, halts=True)

    def _report_missing_file(self, role: Role, resource: Resource, owner: str, path: str) -> None:
        source = next(node for node in self._run.cluster.nodes if node.name.replace(":", ".") == owner)
        if self._run.check and path in source.files:
            self._mark_unwritten(resource)
            self._report(role, resource.label(), "unknown", f"not known until {source.name} has made {path}")
            return
        if (source.name, role.name) in self._run.postponed:
            self._postpone(role, resource.label(), f"{path} is needed from {source.name}, which has deferred it")
            return
        if source.known is None or source.stopped:
            reason = "which could not create it"
            fix = f"Fix {source.name} and run again."
        else:
            reason = "which has not created it yet"
            fix = "Run bootstrap once without --limit and --roles."
        self._report(role, resource.label(), "blocked", f"{path} is needed from {source.name}, {reason}", fix)


def _reject_reboots(steps: Sequence[Step], reason: str, fix: str) -> list[Step]:
    """Replace each Reboot step with an error."""
    replaced = []
    for step in steps:
        if isinstance(step.item, Reboot):
            step = Step(step.role, GpufabError(f"the node must reboot {step.item.reason}, but {reason}", fix))
        replaced.append(step)
    return replaced
