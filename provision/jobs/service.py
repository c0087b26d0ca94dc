"""The job verbs, across all the backends in use."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TypeVar

from provision.diagnose.findings import Finding
from provision.events import Event
from provision.jobs import backends, summary
from provision.jobs.backend import Backend, Context, Pruned, PruneOptions, SubmitOptions
from provision.jobs.events import JobEnd
from provision.jobs.request import Request
from provision.jobs.summary import JobSummary, NoSuchJob, choose, require_owner, require_ranks
from provision.shared.clock import SYSTEM_CLOCK, Clock
from provision.shared.errors import GpufabError, InputError
from provision.shared.jobs.selection import Selection
from provision.shared.text import counted, format_duration, list_some

T = TypeVar("T")

_FIRST_POLL_SECONDS = 0.5
_MAX_POLL_SECONDS = 5


class WaitTimeout(GpufabError):
    exit_code = 124  # as of timeout(1)


class JobService:
    """Opens each backend when it is first needed, and closes them all on leaving the `with` block."""

    def __init__(self, context: Context, clock: Clock = SYSTEM_CLOCK) -> None:
        self._clock = clock
        self._context = context
        self._opened: dict[str, Backend] = {}
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> "JobService":
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def submit(self, request: Request, job_flags: Iterable[str], options: SubmitOptions) -> Event:
        name = backends.for_new_job(self._context, job_flags, backend=request.backend, kind=request.kind)
        return self._backend(name).submit(request, options)

    def list_jobs(self, selection: Selection) -> list[JobSummary]:
        """At least these, oldest first."""
        listings = self._ask_all(lambda backend: backend.list_selected(selection))
        return sorted((job for listing in listings for job in listing), key=lambda job: job.submitted)

    def find(self, text: str | None) -> JobSummary:
        """The job that `text` names, or without it the user's latest."""
        jobs = self._candidates(text, backends.in_use(self._context))
        next_step = f"See `{self._context.command('jobs')}`."
        if not text:
            if not jobs:
                raise InputError("you have no job on the cluster", next_step)
            return jobs[-1]
        if not jobs:
            raise NoSuchJob(text, next_step)
        return choose(text, jobs)

    def find_without_kept_outputs(self, text: str) -> JobSummary | None:
        """The job that `text` names, if it is on a backend other than SSH, where `resume` does not work."""
        in_use = backends.in_use(self._context)
        names = [name for name in in_use if not backends.BACKENDS[name].keeps_outputs]
        jobs = self._candidates(text, names)
        if not jobs:
            return None
        if not _has_exact_match(text, jobs):
            jobs += self._candidates(text, [name for name in in_use if name not in names], has_answer=True)
        job = choose(text, sorted(jobs, key=lambda job: job.submitted))
        return job if job.backend in names else None

    def logs(self, text: str | None, ranks: Collection[int], until_end: bool, tail: int | None) -> JobEnd | None:
        job = self.find(text)
        require_ranks(job, ranks)
        return self._backend(job.backend).follow(job, ranks, until_end, tail)

    def stop(
        self, texts: Sequence[str], grace: int | None, force: bool, assume_off: bool
    ) -> Iterator[tuple[JobSummary, JobEnd]]:
        """Each job as it was before, and its end. A job that cannot be stopped does not keep the others running."""
        last = 0 if all(map(summary.is_pattern, texts)) else None
        jobs = self._resolve(texts, lambda pattern, listed: summary.to_stop(pattern, listed, force), last)
        for job in jobs:
            require_owner(job, "stop", force)
        for name in _by_backend(job for job in jobs if not job.is_own):
            self._backend(name).require_admin("stop another user's job")
        if len(jobs) == 1:
            yield jobs[0], self._backend(jobs[0].backend).stop(jobs[0], grace, assume_off)
            return
        # The end of the queue goes first, so that no job starts in the place of one that has just been stopped.
        waiting = [job for job in reversed(jobs) if job.state == "waiting"]
        failed: list[str] = []
        for group in (waiting, [job for job in jobs if job.state != "waiting"]):
            yield from self._stop_together(group, grace, assume_off, failed)
        if failed:
            cause = f"{counted(len(failed), 'job')} could not be stopped: {list_some(failed)}"
            raise GpufabError(cause, "Fix the errors above, and run the command again.")

    def _stop_together(
        self, jobs: Sequence[JobSummary], grace: int | None, assume_off: bool, failed: list[str]
    ) -> Iterator[tuple[JobSummary, JobEnd]]:
        for name, unfinished in _by_backend(job for job in jobs if not job.has_ended).items():
            with contextlib.suppress(GpufabError):  # `stop` meets it again, and names the job
                self._backend(name).begin_stop(unfinished, grace)
        for job in jobs:
            try:
                yield job, self._backend(job.backend).stop(job, grace, assume_off)
            except GpufabError as error:
                failed.append(job.id)
                self._context.warn(f"job {job.id} was not stopped: {error.cause}\n    Next: {error.fix}")

    def wait(self, texts: Sequence[str], timeout: float | None) -> Iterator[tuple[JobSummary, JobEnd]]:
        """Each job and its end, as they come."""
        deadline = self._clock.monotonic() + (math.inf if timeout is None else timeout)
        pending = {job.id: job for job in self._resolve(texts, summary.to_wait_for)}
        pause = _FIRST_POLL_SECONDS
        while True:
            for name, jobs in _by_backend(pending.values()).items():
                for end in self._backend(name).poll_ends(jobs):
                    yield pending.pop(end.job), end
            if not pending:
                return
            seconds_left = deadline - self._clock.monotonic()
            if seconds_left <= 0:
                cause = f"{counted(len(pending), 'job')} did not end within {format_duration(timeout or 0)}"
                raise WaitTimeout(f"{cause}: {list_some(pending)}", "Nothing was stopped. Wait again, or stop them.")
            self._clock.sleep(min(pause, seconds_left))
            pause = min(pause * 1.1, _MAX_POLL_SECONDS)

    def _resolve(
        self,
        texts: Sequence[str],
        expand: Callable[[str, Sequence[JobSummary]], Sequence[JobSummary]],
        last: int | None = None,
    ) -> list[JobSummary]:
        """The jobs that these ids, names and patterns mean, each once and oldest first. `last` limits ended jobs."""
        if "" in texts:  # such as an unset shell variable
            raise InputError("JOB is empty", "Give a job's id or name.")
        if len(texts) == 1 and not summary.is_pattern(texts[0]):
            return [self.find(texts[0])]
        listings = self._ask_all(lambda backend: backend.find_selected(Selection(words=texts, last=last)))
        listed = sorted((job for listing in listings for job in listing), key=lambda job: job.submitted)
        ids = {job.id for job in listed}
        chosen: set[str] = set()
        for text in texts:
            if summary.is_pattern(text):
                chosen.update(job.id for job in expand(text, listed))
            else:
                chosen.add(text if text in ids else choose(text, listed).id)
        return [job for job in listed if job.id in chosen]

    def explain(self, text: str | None) -> tuple[JobSummary, Sequence[Finding]]:
        job = self.find(text)
        return job, self._backend(job.backend).explain(job)

    def prune(self, options: PruneOptions) -> Pruned:
        names = list(options.names)

        def prune_on(backend: Backend) -> Pruned:
            if options.names and not names:
                return Pruned()
            if options.force:
                backend.require_admin("prune other users' jobs")
            pruned = backend.prune(dataclasses.replace(options, names=tuple(names)))
            names[:] = [name for name in names if name not in pruned.names]
            return pruned

        results = self._ask_all(prune_on)
        return Pruned(
            jobs=[job for result in results for job in result.jobs],
            outputs=[usage for result in results for usage in result.outputs],
            is_complete=all(result.is_complete for result in results),
        )

    def _backend(self, name: str) -> Backend:
        if name not in self._opened:
            self._opened[name] = self._cleanup.enter_context(backends.BACKENDS[name].open(self._context))
        return self._opened[name]

    def _ask_all(self, query: Callable[[Backend], T]) -> list[T]:
        answers = []
        for name in backends.in_use(self._context):
            try:
                answers.append(query(self._backend(name)))
            except GpufabError as error:
                self._skip_or_raise(name, error)
        return answers

    def _candidates(self, text: str | None, names: Sequence[str], has_answer: bool = False) -> list[JobSummary]:
        """The matching jobs, oldest first. An exact id or name ends the search."""
        jobs: list[JobSummary] = []
        for name in names:
            try:
                backend = self._backend(name)
                found = backend.find(text) if text else backend.find_selected(Selection(is_latest_of_each_owner=True))
                jobs += [job for job in found if text or job.is_own]
            except GpufabError as error:
                self._skip_or_raise(name, error, has_answer=has_answer or bool(jobs))
            if text and _has_exact_match(text, jobs):
                break
        return sorted(jobs, key=lambda job: job.submitted)

    def _skip_or_raise(self, name: str, error: GpufabError, has_answer: bool = False) -> None:
        """An additional backend that is down must not hide the jobs of the others."""
        is_essential = name == backends.main_backend(self._context)
        if not has_answer and (is_essential or isinstance(error, InputError)):
            raise error
        self._context.warn(f"jobs {backends.BACKENDS[name].location} are left out: {error.cause}")


def _has_exact_match(text: str, jobs: Sequence[JobSummary]) -> bool:
    return any(text in (job.id, job.name) for job in jobs)


def _by_backend(jobs: Iterable[JobSummary]) -> dict[str, list[JobSummary]]:
    groups: dict[str, list[JobSummary]] = {}
    for job in jobs:
        groups.setdefault(job.backend, []).append(job)
    return groups
