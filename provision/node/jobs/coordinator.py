"""The unit that takes a job from its submission to its end. All of its state is in the job's record."""

from __future__ import annotations

import contextlib
import dataclasses
import traceback
from concurrent.futures import Future
from typing import Any, Callable, Mapping, NoReturn, Sequence, TypeVar

from provision.node.jobs import environments, hook, link_check, parking, staging
from provision.node.jobs.admission import Admission, NoQuorum
from provision.node.jobs.attempt import AttemptMonitor
from provision.node.jobs.limits import Limits
from provision.node.jobs.local_node import LocalNode
from provision.node.jobs.outputs.manager import OutputManager
from provision.node.jobs.peers import LeadershipLost, PeerPool, Silent
from provision.node.jobs.publisher import Publisher
from provision.shared.errors import GpufabError
from provision.shared.jobs import queries
from provision.shared.jobs.launchers import LAUNCHERS
from provision.shared.jobs.outputs.locate import NodeFailure
from provision.shared.jobs.outputs.recovery import OutputShortage
from provision.shared.jobs.placement import Allocation, Shortage
from provision.shared.jobs.plan import NodePlan, make_plan
from provision.shared.jobs.record import Attempt, Outcome, Record
from provision.shared.protocol.call import Call
from provision.shared.protocol.jobs import Jobs

T = TypeVar("T")

_HOLD_SECONDS = 10
_RACE_SECONDS = 3  # for a job that does not wait: another job's claims may be about to be released


class _Stopped(Exception):
    """A user has asked for the job to be stopped."""


class _Relinquished(Exception):
    """The job now belongs to another coordinator, or to none."""


class _Parked(Exception):
    """The job now waits under the queue watcher."""


class Coordinator:
    """Runs one job, attempt after attempt.

    The start parameters, `params`, have the job's `secrets`, and may have:
    - `likely`: the nodes on which the job fitted a moment ago;
    - `down` and `shunned`: the nodes that do not answer, and those to exclude;
    - `settle`: the seconds until an earlier coordinator's leases have run out;
    - `previous_lead`: that coordinator's node;
    - `is_new`: the next attempt is not an automatic restart;
    - `waited`: the seconds for which it has already waited for slots.
    """

    def __init__(
        self, record: Record, params: Mapping[str, Any], node: LocalNode, peers: PeerPool, outputs: OutputManager
    ) -> None:
        self._record = record
        self._spec = record.spec
        self._params = params
        self._here = record.lead
        self._node = node
        self._clock = node.clock
        self._peers = peers
        self._outputs = outputs
        self._publisher = Publisher(record, params["secrets"], node, peers)
        self._admission = Admission(record, peers, node.clock, params.get("likely", ()))
        for name in params.get("down", ()):
            self._peers.mark_unreachable(name, Silent("the node does not answer"))
        self._admission.exclude({name: GpufabError(*reason) for name, reason in params.get("shunned", {}).items()})

    def run(self) -> bool:
        """Returns whether the job has been parked."""
        try:
            try:
                outcome = self._run_attempts()
            except _Parked:
                return True
            except _Stopped:
                outcome = self._stopped_outcome()
            except GpufabError as failure:
                outcome = Outcome("failed", 1, f"{failure.cause}\n{failure.fix}".strip())
            except (_Relinquished, LeadershipLost):
                raise
            except Exception:
                outcome = Outcome("failed", 1, f"gpufab's coordinator has a bug:\n{traceback.format_exc()}")
            self._finish(outcome)
        except (_Relinquished, LeadershipLost):
            for name in list(self._admission.claimed_nodes):
                with contextlib.suppress(LeadershipLost):
                    self._admission.release([name])
        return False

    def _run_attempts(self) -> Outcome:
        record = self._record
        if "likely" not in self._params:  # resumed or unparked: perhaps only to learn that the job has ended
            self._publisher.publish(standbys=[self._here])
        if record.current:
            self._clock.sleep(self._params.get("settle", 0))
            loss = f"the job's coordinator on {self._params.get('previous_lead', record.lead)} was lost"
            record.current.outcome = Outcome("failed", 1, loss)
        while True:
            plans = self._acquire()
            outcome = self._run_attempt(plans)
            if outcome.state != "failed" or outcome.hopeless or not record.restarts_left:
                return outcome
            record.restarts_left -= 1
            self._publisher.publish()

    def _stop_request(self) -> Mapping[str, Any]:
        return self._node.read_record(parking.stop_file(self._spec.id))

    def _stopped_outcome(self) -> Outcome:
        return Outcome("stopped", 130, f"stopped by {self._stop_request()['by']}")

    def _acquire(self) -> list[NodePlan]:
        """Wait for slots and claim them. A restart goes ahead of the queue for a while, and keeps the slots it has."""
        spec, admission = self._spec, self._admission
        began = self._clock.monotonic() - self._params.get("waited", 0)
        timeout = spec.restart_seconds if self._record.attempts and not self._params.get("is_new") else 0
        is_restart = bool(timeout)
        self._params = {**self._params, "is_new": False, "waited": 0}
        while True:
            if self._stop_request():
                raise _Stopped
            waited = self._clock.monotonic() - began
            queues = spec.wait and waited >= timeout
            if queues:
                admission.release(admission.claimed_nodes)
            try:
                allocations = admission.find(queues, yields=not is_restart)
                nodes = [allocation.node.name for allocation in allocations]
                if self._prefers_other_nodes(nodes, is_restart):
                    continue
                self._learn_addresses(allocations)
                self._require_quorum()
                if self._has_faulty_link(allocations):
                    continue
                if self._record.lead not in nodes:
                    self._hand_over(nodes, is_new=not is_restart)
                if self._install_requirements(nodes):
                    began = self._clock.monotonic()
                    continue  # other jobs may have started meanwhile
                plans = make_plan(spec, len(self._record.attempts) + 1, allocations)
                if admission.claim(plans):
                    # If two jobs with the same output claim at once, at least one of them now sees the other.
                    self._outputs.locate(self._peers.ask, is_restart)
                    return plans
                # Another job claimed the slots first. A random pause avoids a second collision.
                self._clock.sleep(self._clock.random.uniform(0.05, 0.5))
            except Shortage as shortage:
                self._pause_or_give_up(shortage, waited=waited, timeout=timeout)

    def _pause_or_give_up(self, shortage: Shortage, *, waited: float, timeout: int) -> None:
        """`timeout` is how long a restart may wait for slots, and is 0 for any other start."""
        spec, admission = self._spec, self._admission
        if isinstance(shortage, OutputShortage):
            admission.yield_nodes()
        if waited >= timeout:
            admission.release(admission.claimed_nodes)
        # Cut off from its witnesses, a restart cannot know whether the other side has resumed the job.
        is_cut_off = isinstance(shortage, NoQuorum) and bool(timeout)
        if not (spec.wait or is_cut_off) and waited > max(timeout, _RACE_SECONDS):
            raise self._final_error(shortage, timeout) from None
        if spec.wait or timeout:
            self._publisher.report_waiting(shortage.reason)
        if admission.can_park and not self._stop_request():
            self._park(timeout)
        interval = min(0.5 + waited / 60, 5, spec.ticket_seconds / 5)
        admission.wait_for_change(interval * self._clock.random.uniform(0.8, 1.2))

    def _prefers_other_nodes(self, nodes: Sequence[str], is_restart: bool) -> bool:
        """True if the placement was made before it was known that other nodes have the outputs."""
        holders = self._outputs.locate(self._peers.ask, is_restart)
        has_changed = set(holders) != set(self._admission.preferred)
        self._admission.preferred = holders
        return has_changed and bool(holders) and not set(nodes) <= set(holders)

    def _has_faulty_link(self, allocations: Sequence[Allocation]) -> bool:
        """Exclude a node that cannot reach the others, unless these nodes have just been tested or used together."""
        addresses = {allocation.node.name: allocation.node.address for allocation in allocations}
        attempts = self._record.attempts
        tested = {*self._params.get("likely", ()), *(attempts[-1].nodes if attempts else ())}
        if not self._spec.checks_links or len(addresses) == 1 or tested.issuperset(addresses):
            return False
        errors = link_check.faulty_node(self._peers.ask, addresses, LAUNCHERS[self._spec.launcher].uses_fixed_ports)
        self._admission.exclude(errors)
        return bool(errors)

    def _install_requirements(self, nodes: Sequence[str]) -> bool:
        """False if all these nodes have the job's environment already."""
        lacking = environments.lacking(self._peers.ask, self._spec, nodes)
        if not lacking:
            return False
        self._record.preparing = f"installing {self._spec.requirements} on {', '.join(lacking)}"
        self._publisher.publish(with_code=lacking)
        secrets = self._params["secrets"]
        errors = self._run_slow_work(lambda peers: environments.install(peers.ask, self._spec, lacking, secrets))
        self._record.preparing = ""
        self._admission.exclude(errors)
        return True

    def _run_slow_work(self, work: Callable[[PeerPool], T]) -> T:
        """Do slow work over separate channels, while the job keeps its claims and its ticket, and can be stopped."""
        peers = self._peers.split()
        result: Future[T] = Future()

        def run() -> None:
            try:
                result.set_result(work(peers))
            except Exception as error:
                result.set_exception(error)

        thread = self._clock.start_thread(run)
        renewed = self._clock.monotonic()
        try:
            while not result.done():
                thread.join(0.1)
                if self._stop_request():
                    raise _Stopped
                if self._clock.monotonic() - renewed > min(_HOLD_SECONDS, self._spec.ticket_seconds / 5):
                    self._admission.renew()
                    renewed = self._clock.monotonic()
            self._peers.rejoin(peers)
            return result.result()
        finally:
            peers.close()

    def _final_error(self, shortage: Shortage, timeout: int) -> Exception:
        if not self._record.attempts:
            return shortage
        if isinstance(shortage, NoQuorum):
            return _Relinquished()  # the other side may have resumed the job, so it must not be marked as failed
        fix = f"`gpufab resume {self._spec.id}` continues the job once the slots are free."
        if isinstance(shortage, OutputShortage):
            fix = f"{shortage.fix} Then run `gpufab resume {self._spec.id}`." if timeout else shortage.fix
        within = f" within {timeout} s" if timeout else ""
        return GpufabError(f"the job could not restart{within}: {shortage.cause}", fix)

    def _park(self, timeout: int) -> None:
        """Returns only if the job could not be parked. A restart stays one, and has used up its `timeout`."""
        params = {"secrets": self._params["secrets"], "is_new": not timeout, "waited": timeout}
        params.update(record=self._record.raw(), awaited=self._admission.awaited, excluded=self._excluded())
        with contextlib.suppress(GpufabError, OSError):
            parking.park(self._spec.id, params, self._node)
            raise _Parked

    def _excluded(self) -> dict[str, list[str]]:
        return {name: [error.cause, error.fix] for name, error in self._admission.excluded().items()}

    def _learn_addresses(self, allocations: Sequence[Allocation]) -> None:
        """Fill in the addresses of nodes that were down at submission. A coordinator on such a node needs its own."""
        for node in (allocation.node for allocation in allocations if not allocation.node.host.address):
            host = dataclasses.replace(node.host, address=node.facts["ssh_address"])
            self._spec.hosts[node.name] = host

    def _require_quorum(self) -> None:
        record = self._record
        stored_on, errors = self._publisher.publish(record.witnesses)
        if not record.is_quorum(stored_on):
            reason = "".join(f"\n  {name}: {error.cause}" for name, error in errors.items())
            cause = f"too few of the nodes that keep the job's record answer{reason}"
            raise NoQuorum(cause, "Check those nodes.", is_transient=True)

    def _hand_over(self, nodes: Sequence[str], is_new: bool) -> None:
        """Move the coordinator to one of `nodes`, so that the job depends on no node that it does not run on."""
        record = self._record
        record.lead = nodes[0]
        # Observers learn of the move while this coordinator is still running.
        _, errors = self._publisher.publish(with_code=[record.lead])
        if error := errors.get(record.lead):
            self._cancel_hand_over(error)
        self._admission.release(self._admission.claimed_nodes)
        params = {
            "secrets": self._params["secrets"],
            "likely": nodes,
            "down": self._peers.backed_off(),
            "is_new": is_new,
            "shunned": self._excluded(),
        }
        call = Call(Jobs.coordinate, record=record.raw(), start_parameters=params)
        _, errors = self._peers.ask([record.lead], lambda _: call)
        error = errors.get(record.lead)
        if error and not isinstance(error, Silent):
            self._cancel_hand_over(error)
        raise _Relinquished  # even without an answer, because the new coordinator may have started

    def _cancel_hand_over(self, error: GpufabError) -> NoReturn:
        other = self._record.lead
        self._record.lead = self._here
        self._admission.exclude({other: error})
        self._publisher.publish()
        raise Shortage(f"{other}: {error.cause}", error.fix, is_transient=True)

    def _run_attempt(self, plans: Sequence[NodePlan]) -> Outcome:
        record = self._record
        self._admission.queue.leave()
        attempt = self._new_attempt(plans)
        record.attempts.append(attempt)
        record.waiting_for = ""
        errors = self._prepare_nodes(attempt, plans)
        self._admission.exclude(errors)
        if errors:
            name, error = next(iter(errors.items()))
            attempt.outcome = Outcome.node_error(name, f"{error.cause}\n{error.fix}".rstrip())
            return attempt.outcome
        self._peers.keep_only([*attempt.nodes, *(record.witnesses if attempt.witnessed else ())])
        limits = Limits(record, self._admission.policies(attempt.nodes), self._publisher.publish_in_thread)
        monitor = AttemptMonitor(record, plans, self._peers, self._clock, limits)
        peers = self._peers.clone()
        spares = self._admission.spares(attempt.nodes)
        with self._outputs.replicating(
            peers, monitor.running, spares, lambda: self._publisher.prepare_background_publish()(peers)
        ):
            outcome, attempt.unconfirmed = monitor.run(self._stop_request)
        attempt.outcome = outcome
        record.warning = ""
        self._admission.exclude(monitor.failed_nodes)
        self._admission.claimed_nodes = [name for name in attempt.nodes if name not in attempt.unconfirmed]
        self._outputs.settle(self._peers.ask)
        return outcome

    def _prepare_nodes(self, attempt: Attempt, plans: Sequence[NodePlan]) -> dict[str, GpufabError]:
        """Send the record, the outputs and the container's files. Returns the errors of the first step that fails."""
        record = self._record
        witnesses = record.witnesses if self._spec.max_restarts else ()
        stored_on, errors = self._publisher.publish(
            with_code=[*attempt.nodes, *witnesses], standbys=[*attempt.nodes, *record.witnesses]
        )
        if record.is_quorum(stored_on):
            errors = {name: errors[name] for name in attempt.nodes if name in errors}
        if not errors:
            errors = self._carry_outputs(attempt)
        if not errors:
            errors = staging.stage(self._peers, record, plans, self._params["secrets"])
        return errors

    def _new_attempt(self, plans: Sequence[NodePlan]) -> Attempt:
        record, spec = self._record, self._spec
        nodes = [plan.part.node for plan in plans]
        # Giving up on a silent node early helps only if the job can continue without it.
        can_lose_a_node = bool(record.restarts_left) and self._admission.could_lose_any_of(nodes)
        lease = spec.lease_seconds if can_lose_a_node else max(spec.lease_seconds, spec.silence_seconds)
        # A job on one node has no second node that could notice its loss, so it relies on the witnesses.
        witnessed = len(plans) == 1 and bool(record.restarts_left and self._admission.spares(nodes))
        return Attempt(
            number=len(record.attempts) + 1,
            started=self._clock.time(),
            parts=[plan.part for plan in plans],
            witnessed=witnessed,
            lease_seconds=lease,
            epoch=None,
        )

    def _carry_outputs(self, attempt: Attempt) -> dict[str, GpufabError]:
        """Copy the outputs to the attempt's nodes. Returns the error of a node that failed, if one did."""
        record = self._record
        if lacking := self._outputs.to_copy(attempt.nodes):
            record.preparing = f"copying its outputs to {', '.join(lacking)}"
            self._publisher.publish()
        try:
            carried = self._run_slow_work(lambda peers: self._outputs.carry(peers.ask))
        except NodeFailure as error:
            return {error.node: error.failure}
        except _Stopped:
            attempt.outcome = self._stopped_outcome()
            raise
        finally:
            record.preparing = ""
        if self._outputs.begin(carried) or lacking:
            self._publisher.publish()
        return {}

    def _finish(self, outcome: Outcome) -> None:
        record = self._record
        self._admission.queue.leave()
        self._admission.release(self._admission.claimed_nodes)
        if outcome.state == "succeeded":
            self._outputs.drop_replicas(self._peers.ask)
            if record.sharers:
                queries.unmark(self._peers.ask, self._spec, self._here)
        record.outcome = outcome
        record.ended = self._clock.time()
        record.waiting_for = ""
        record.preparing = ""
        self._publisher.publish()
        record.hook_error = hook.run(record, record.lead, outcome, self._params["secrets"])
        if record.hook_error:
            self._publisher.publish()
