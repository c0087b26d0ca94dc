"""The order of a rolling upgrade or reboot, and each node's steps in it.

The nodes store all progress, and every step may be repeated, so a second run continues an interrupted one.
"""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from provision.engine.context import RunContext
from provision.events import Notice, Progress, Result
from provision.maintenance.blockers import Batch
from provision.maintenance.drains import Drains, Move
from provision.maintenance.nodes import Nodes
from provision.maintenance.options import Options
from provision.node.health.faults import BOOT_SECONDS
from provision.shared import paths
from provision.shared.errors import GpufabError
from provision.shared.protocol import events
from provision.shared.protocol.maintenance import Condition, Status, UpgradePlan
from provision.shared.text import counted, list_some

_CHECK_SECONDS = 3
_STAYS_DRAINED = "The node stays drained. Fix it and run again, or leave it out with --limit."


class _Reboot(NamedTuple):
    boot: str  # the id of the boot that must end
    reason: str


class Roll:
    def __init__(self, context: RunContext, nodes: Nodes, options: Options, move: Move) -> None:
        self._context = context
        self._clock = context.clock
        self._nodes = nodes
        self._options = options
        self._drains = Drains(context, nodes, options, move)
        self._selected = list(context.totals)
        self._statuses: dict[str, Status] = {}  # at the start
        self._unfinished: set[str] = set()  # changed and not yet checked, so they must stay drained

    def run(self, reachable: Sequence[str], batch_size: int) -> None:
        due = self._context.on_each(self._read_statuses(reachable), self._is_due)
        batches = self._batches([name for name in due if due[name]], batch_size)
        if self._options.check:
            self._drains.preview(batches, rebooting=self._context.awaiting_reboot)
            return
        # A node that does not answer may be one that an earlier run has broken.
        if missing := [name for name in self._selected if name not in due]:
            fix = f"Fix the problems above, or go on without those nodes, as in --limit 'all:!{missing[0]}'."
            raise GpufabError(f"nothing was begun, because of {list_some(missing)}", fix)
        try:
            for position, batch in enumerate(batches):
                if failed := self._run_batch(batch):
                    for name in (name for later in batches[position + 1 :] for name in later.names):
                        self._report(name, "", "blocked", f"the roll stopped at {list_some(failed)}")
                    return
            if not self._options.with_packages:
                self._context.on_each(self._selected, lambda name: self._nodes.save_progress(name, reboot=None))
        finally:
            self._end_drains()

    def abort(self, reachable: Sequence[str]) -> None:
        """Give the selected nodes their earlier drain state without checking them, and forget their progress."""

        def forget(name: str) -> None:
            self._nodes.wait_for_install(name)
            self._nodes.save_progress(name, before=None, reboot=None)
            if name in self._unfinished:
                self._unfinished.discard(name)
                self._report(name, "", "changed", "return to service without a check")

        self._context.on_each(self._read_statuses(reachable), forget)
        self._end_drains()

    def _read_statuses(self, reachable: Sequence[str]) -> list[str]:
        """Returns the selected nodes that have answered."""
        self._statuses = self._context.on_each(reachable, self._nodes.status)
        self._drains.drained.update(self._statuses)
        for name, status in self._statuses.items():
            if "before" in status["progress"]:
                self._unfinished.add(name)
            if not self._options.check:
                self._drains.finish_moves(name, status["progress"].get("moving", {}))
        return [name for name in self._selected if name in self._statuses]

    def _report(self, name: str, resource: str, status: events.Status, message: str = "", fix: str = "") -> None:
        self._context.add(Result(name, "", resource, status, message, fix))

    def _end_drains(self) -> None:
        """While a node that all jobs depend on is unfinished, the queue's jobs would fail wherever they started."""
        unfinished = self._unfinished.intersection(self._selected)
        if not any(self._statuses[name]["services"] for name in unfinished):
            self._drains.undrain(keep=self._unfinished)
        if drained := sorted(self._drains.drained):
            message = f"still drained: {list_some(drained, 8)}. Run again to continue, or with --abort to give up."
            with contextlib.suppress(OSError):  # after a hang-up, there is no terminal to print on
                self._context.emit(Notice(message, warning=True))

    # Which nodes need what, and in which order

    def _is_due(self, name: str) -> bool:
        """Whether the node must be taken out of service. Under --check, this also reports what would be done."""
        options, status = self._options, self._statuses[name]
        is_unfinished = name in self._unfinished
        if is_unfinished and not options.check:  # its package manager may still be running
            return True
        packages, reason = "", self._reboot_reason(status)
        if options.with_packages:
            plan = self._plan(name)
            packages, reason = _describe(plan), reason or plan["reboot_reason"]
        if not (packages or reason or is_unfinished):
            why = "it is up to date" if options.with_packages else "an interrupted run has already rebooted it"
            self._report(name, "", "skipped", why)
            return False
        if packages and not options.check:  # whether it reboots is decided after the install
            return True
        if packages:
            self._report(name, "packages", "changed", packages)
        will_reboot = bool(reason) and not self._defers_reboot(name, reason)
        if will_reboot and not packages:
            _require_driver(status)
        if will_reboot and options.check:
            self._context.awaiting_reboot.add(name)
            self._report(name, "reboot", "changed", reason)
        if is_unfinished:
            self._report(name, "checks", "unknown", "an earlier run has left the node drained and unchecked")
        return bool(packages) or will_reboot

    def _plan(self, name: str) -> UpgradePlan:
        self._context.emit(Progress(name, "reading the package lists"))
        plan = self._nodes.plan_upgrade(name, self._options.check)
        if plan["source_errors"]:
            message = "\n".join(["some cannot be read, so their upgrades are missing:", *plan["source_errors"][:4]])
            self._report(name, "package sources", "failed", message, "Fix or remove those sources, and run again.")
        if plan["kept_back"]:
            self._report(name, "packages", "skipped", f"kept back: {', '.join(plan['kept_back'])}")
        return plan

    def _reboot_reason(self, status: Status) -> str:
        """`reboot` skips a node that an interrupted run for the same nodes has rebooted."""
        if self._options.with_packages:
            return status["reboot_reason"]
        order = status["progress"].get("reboot")
        is_done = order and order["nodes"] == self._selected and order["boot"] != status["boot"]
        return "" if is_done else "on request"

    def _defers_reboot(self, name: str, reason: str) -> bool:
        if blocker := self._nodes.reboot_blocker(name):
            self._context.awaiting_reboot.add(name)
            message = f"the node must reboot {reason}, but {blocker}"
            self._report(name, "reboot", "deferred", message, "Drain it, and reboot it by hand.")
        return bool(blocker)

    def _batches(self, names: Sequence[str], size: int) -> list[Batch]:
        """Unfinished nodes come first. Those that all jobs depend on come last, one at a time."""
        batches = []
        for is_unfinished in (True, False):
            group = [name for name in names if (name in self._unfinished) == is_unfinished]
            workers = [name for name in group if not self._statuses[name]["services"]]
            batches += [Batch(workers[start : start + size]) for start in range(0, len(workers), size)]
            for name in group:
                status = self._statuses[name]
                if services := [f"{name} {service}" for service in status["services"]]:
                    batches.append(Batch([name], services, status["has_exports"]))
        return batches

    # One batch

    def _run_batch(self, batch: Batch) -> list[str]:
        """Returns the nodes that have failed."""
        drains = self._drains
        drained = drains.drain(batch)  # first, or a waiting job could start here when the last batch is given back
        drains.undrain(keep=self._unfinished.union(drained))
        drains.wait_until_idle(batch, is_reboot=not self._options.with_packages)
        self._unfinished.update(batch.names)  # not in their threads, which go on for a moment after Ctrl-C
        reboots = self._context.on_each(batch.names, self._upgrade)
        if rebooting := [name for name in reboots if reboots[name]]:
            # Jobs may have started on other nodes in the meantime, with these as their witnesses.
            drains.wait_until_idle(Batch(rebooting, batch.services, batch.has_exports), is_reboot=True)
        passed = self._context.on_each(reboots, lambda name: self._reboot_and_check(name, reboots[name]))
        return [name for name in batch.names if name not in passed]

    def _upgrade(self, name: str) -> _Reboot | None:
        nodes = self._nodes
        nodes.wait_for_install(name)  # of an interrupted run
        was_begun = "before" in self._statuses[name]["progress"]
        if not was_begun:
            self._context.emit(Progress(name, "checking"))
            nodes.save_progress(name, before=nodes.condition(name))
        if self._options.with_packages:
            self._install(name, repairs=was_begun)
        status = nodes.status(name)
        reason = self._reboot_reason(status)
        if not reason or self._defers_reboot(name, reason):
            return None
        _require_driver(status)
        if not self._options.with_packages:
            nodes.save_progress(name, reboot={"nodes": self._selected, "boot": status["boot"]})
        return _Reboot(status["boot"], reason)

    def _install(self, name: str, repairs: bool) -> None:
        """The lists are read again, since the wait may have taken days."""
        self._context.emit(Progress(name, "reading the package lists"))
        packages = _describe(self._nodes.plan_upgrade(name, check=False))
        if not (packages or repairs):
            return
        self._nodes.start_install(name, packages or "complete an interrupted upgrade")
        result = self._nodes.wait_for_install(name)
        if result["exit_code"] != 0:
            how = "was cut short" if result["exit_code"] is None else f"failed (exit {result['exit_code']})"
            fix = f"See {paths.UPGRADE_LOG} there. {_STAYS_DRAINED}"
            raise GpufabError(f"the upgrade {how}:\n{result['output']}", fix)
        if packages:
            self._report(name, "packages", "changed", packages)

    def _reboot_and_check(self, name: str, reboot: _Reboot | None) -> None:
        nodes = self._nodes
        if reboot:
            nodes.reboot(name, reboot.boot, reboot.reason, self._options.force)
            self._report(name, "reboot", "changed", reboot.reason)
        status = nodes.status(name)
        deadline = self._clock.monotonic() + min(BOOT_SECONDS, nodes.timeout(name))
        self._context.emit(Progress(name, "checking"))
        while problems := self._problems(name, status["progress"]["before"]):
            if self._clock.monotonic() >= deadline:
                nodes.save_progress(name, reboot=None)  # so that the next `reboot` does not skip it
                raise GpufabError("\n".join(["the node has failed its checks:", *problems]), _STAYS_DRAINED)
            self._context.emit(Progress(name, "checking", problems[0].partition("\n")[0]))
            self._clock.sleep(_CHECK_SECONDS)
        nodes.save_progress(name, before=None)
        self._unfinished.discard(name)
        self._report(name, "checks", "ok")
        self._context.emit(Notice(f"{name} has passed its checks."))

    def _problems(self, name: str, before: Condition) -> list[str]:
        """What worked before and does not now. All GPUs must work in any case."""
        if problem := self._nodes.gpu_problem(name):
            return [problem]
        now = self._nodes.condition(name)
        worked = [subject for subject, problem in before["checks"].items() if not problem]
        problems = {subject: now["checks"].get(subject, "it is missing") for subject in worked}
        new_faults = [cause for key, cause in now["faults"].items() if key not in before["faults"]]
        return [*(f"{subject}: {problem}" for subject, problem in problems.items() if problem), *new_faults]


def _require_driver(status: Status) -> None:
    if kernel := status["kernel_without_driver"]:
        raise GpufabError(
            f"kernel {kernel} has no NVIDIA module, so the node would boot without its GPUs",
            f"Run `dkms autoinstall -k {kernel}` there, which builds it or says why it cannot, and run again.",
        )


def _describe(plan: UpgradePlan) -> str:
    """Empty if there is nothing to install."""
    listed = ", ".join(f"{name} {version}" for name, version in sorted(plan["packages"].items()))
    return f"install {counted(len(plan['packages']), 'package')}: {listed}" if listed else ""
