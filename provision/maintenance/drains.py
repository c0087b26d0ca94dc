"""Keeping new jobs off a batch, waiting for the running ones, and giving the nodes back."""

from collections.abc import Callable, Collection, Mapping, Sequence

from provision.engine.context import RunContext
from provision.events import Notice, Progress
from provision.maintenance import blockers
from provision.maintenance.blockers import Batch, Blocker
from provision.maintenance.nodes import Nodes
from provision.maintenance.options import Options
from provision.shared.errors import GpufabError
from provision.shared.fan_out import on_each
from provision.shared.text import format_duration, list_some
from provision.ssh import UnreachableError

Move = Callable[[str, int], None]  # takes a job's id, and the number of attempts that it has made

_MAX_POLL_SECONDS = 15
_MAX_LISTED = 4


class Drains:
    def __init__(self, context: RunContext, nodes: Nodes, options: Options, move: Move) -> None:
        self._context = context
        self._clock = context.clock
        self._nodes = nodes
        self._options = options
        self._move = move
        self._said: set[str] = set()
        self.drained: set[str] = set()  # the nodes that may have a drain of this run, or of an earlier one

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._context.emit(Notice(message))

    def drain(self, batch: Batch) -> Sequence[str]:
        """Returns the drained nodes. Those are all of them if the batch has a service that any job may need."""
        names = batch.names
        if batch.services:
            names = self._nodes.names
            self._say_once(f"{batch.services[0]}, so all nodes are drained until it is done.")
        self.drained.update(names)
        _, errors = on_each(names, lambda name: self._nodes.drain(name, name in batch.names), self._clock)
        _require_answers(errors, batch)
        self._nodes.cordon(names)
        return names

    def undrain(self, keep: Collection[str]) -> None:
        names = sorted(self.drained.difference(keep))
        _, errors = on_each(names, self._nodes.undrain, self._clock)
        self._nodes.uncordon(names)
        self.drained.difference_update(names)
        for name, error in errors.items():
            message = f"{name} may still be drained: {error.cause}\nRun this command again when it answers."
            self._context.emit(Notice(message, warning=True))

    def wait_until_idle(self, batch: Batch, is_reboot: bool) -> None:
        began = self._clock.monotonic()
        was_idle = False
        while (found := self._find(batch, is_reboot)) or not was_idle:
            was_idle = not found
            for record in (blocker.lacks_copies for blocker in found if blocker.lacks_copies):
                self._nodes.resend_secrets(record.lead, record.spec.id)
            if was_idle:  # nodes answer at different instants, and someone may have ended a drain, so look again
                self.drain(batch)
            elif not self._move_jobs(batch, found):
                self._pause(batch, found, waited=self._clock.monotonic() - began)

    def preview(self, batches: Sequence[Batch], rebooting: Collection[str]) -> None:
        names = {name for batch in batches for name in batch.names}
        reports, errors = on_each(self._nodes.names, lambda name: self._nodes.workloads(name, name in names))
        _require_answers(errors, Batch(list(names)))
        pods = self._nodes.pods()
        for batch in batches:
            is_reboot = any(name in rebooting for name in batch.names)
            if found := self._heeded(blockers.find(batch, reports, errors, pods, is_reboot)):
                self._say_once(f"{list_some(batch.names)} would wait for {_describe(found)}.")

    def _find(self, batch: Batch, is_reboot: bool) -> list[Blocker]:
        nodes = self._nodes
        reports, errors = on_each(nodes.names, lambda name: nodes.workloads(name, name in batch.names), self._clock)
        _require_answers(errors, batch)
        return self._heeded(blockers.find(batch, reports, errors, nodes.pods(), is_reboot))

    def _heeded(self, found: Sequence[Blocker]) -> list[Blocker]:
        return [blocker for blocker in found if blocker.is_job or not self._options.force]

    def _pause(self, batch: Batch, found: Sequence[Blocker], waited: float) -> None:
        timeout, names = self._options.timeout, list_some(batch.names)
        hint = "" if any(blocker.is_job for blocker in found) else " --force waits only for jobs."
        if timeout is not None and waited >= timeout:
            raise GpufabError(
                f"after {format_duration(timeout)}, {names} still had to wait for {_describe(found)}",
                f"Run again later, or with a longer --timeout.{hint}",
            )
        self._say_once(f"{names}: waiting for {_describe(found)}.{hint}")
        for name in batch.names:
            self._context.emit(Progress(name, "waiting"))
        self._clock.sleep(min(1 + waited / 20, _MAX_POLL_SECONDS))

    def _move_jobs(self, batch: Batch, found: Sequence[Blocker]) -> bool:
        """False if there was none to move."""
        if not self._options.move:
            return False
        has_moved, name = False, batch.names[0]
        for record in (blocker.record for blocker in found if blocker.record):
            job, attempts = record.spec.id, len(record.attempts)
            if reason := blockers.why_not_movable(record):
                self._say_once(f"Job {job} is not moved, because {reason}.")
                continue
            self._context.emit(Progress(name, f"moving job {job}"))
            self._nodes.save_progress(name, moving={job: attempts})
            self._move(job, attempts)
            self._nodes.save_progress(name, moving=None)
            has_moved = True
        return has_moved

    def finish_moves(self, name: str, moving: Mapping[str, int]) -> None:
        """Those of an interrupted run. A job that cannot be resumed must not stop every later run."""
        for job, attempts in moving.items():
            try:
                self._move(job, attempts)
            except GpufabError as error:
                self._context.emit(Notice(f"{error.cause}\n{error.fix}", warning=True))
            self._nodes.save_progress(name, moving=None)


def _require_answers(errors: Mapping[str, GpufabError], batch: Batch) -> None:
    """Other nodes may be down. But before a service stops, none that answers may leave its jobs in doubt."""
    for name, error in errors.items():
        if name in batch.names or (batch.services and not isinstance(error, UnreachableError)):
            raise GpufabError(f"{name}: {error.cause}", error.fix)


def _describe(found: Sequence[Blocker]) -> str:
    more = f"; and {len(found) - _MAX_LISTED} more" if len(found) > _MAX_LISTED else ""
    return "; ".join(blocker.text for blocker in found[:_MAX_LISTED]) + more
