"""The backend that runs jobs on Kubernetes."""

import contextlib
import dataclasses
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from secrets import token_hex

from provision.config import inventory
from provision.diagnose.explain import custom
from provision.diagnose.findings import Finding
from provision.events import Event, Notice
from provision.jobs.attach import with_findings
from provision.jobs.backend import Backend, Context, Pruned, PruneOptions, SubmitOptions
from provision.jobs.events import JobEnd, Log, Rendered
from provision.jobs.kubernetes import logs, manage, outputs, train
from provision.jobs.kubernetes.build_spec import build_job
from provision.jobs.kubernetes.client import Choice, Client, connect, is_permanent
from provision.jobs.kubernetes.explain import explain
from provision.jobs.kubernetes.follow import Follower, job_end, plan
from provision.jobs.kubernetes.kinds import KINDS
from provision.jobs.kubernetes.logs import Reader
from provision.jobs.kubernetes.manifest import manifest
from provision.jobs.kubernetes.status import JobStatus, find_jobs, find_records, with_workloads
from provision.jobs.labelled_logs import as_events
from provision.jobs.request import Request
from provision.jobs.submission import read_secrets
from provision.jobs.summary import JobSummary
from provision.shared.errors import GpufabError, InputError
from provision.ssh.fleet import Fleet


@contextlib.contextmanager
def open_backend(context: Context) -> Iterator["KubernetesBackend"]:
    """An external cluster needs no inventory."""
    choice = Choice(**{name: value for name, value in context.cluster.items() if name != "backend"})
    if choice.kubeconfig and not os.path.isfile(choice.kubeconfig):
        raise InputError(f"there is no kubeconfig {choice.kubeconfig}", "Check its path.")
    with contextlib.ExitStack() as cleanup:
        fleet = None
        if inventory.is_available(context.inventory_paths, os.environ, Path.cwd()):
            fleet = cleanup.enter_context(Fleet(context.inventory(), for_jobs=True))
        yield KubernetesBackend(context, fleet, cleanup.enter_context(connect(fleet, context.access, choice)))


class KubernetesBackend(Backend):
    def __init__(self, context: Context, fleet: Fleet | None, client: Client) -> None:
        self.client = client
        self._context = context
        self._fleet = fleet
        self._found: dict[str, JobStatus] = {}
        self._stopping: dict[str, Follower] = {}
        self._is_cut_off = False

    def warn_about_inventory(self) -> None:
        for warning in self._fleet.warnings if self._fleet else ():
            self._context.warn(warning)

    def render(self, request: Request, directory: Path, offline: bool) -> Rendered:
        self.warn_about_inventory()
        job = build_job(
            request, self._fleet, self.client, directory, self._context.emit, "nobody" if offline else "may"
        )
        objects = manifest(job)
        if job.secret_names:
            words = ["kubectl create secret generic", job.name]
            if job.namespace:
                words.append(f"--namespace={job.namespace}")
            words += [f"--from-file={name}=FILE" for name in job.secret_names]
            self._context.warn(f"secrets are never written out. Create them with: {' '.join(words)}")
        return Rendered(job.kind, job.id, objects)

    def submit(self, request: Request, options: SubmitOptions) -> Event:
        client, emit = self.client, self._context.emit
        secrets = read_secrets(request.secrets)
        self.warn_about_inventory()
        job = build_job(request, self._fleet, client, options.directory, emit, "must", options.skip_missing_outputs)
        outputs.require_exclusive(client, job)
        objects = train.server_dry_run(client, job, manifest(job))
        if self._context.is_dry_run:
            return Rendered(job.kind, job.id, objects)
        if not client.is_own:
            self._context.cluster.update(backend="kubernetes", namespace=job.namespace)
        emit(Notice(f"Script: {job.script}, as the {KINDS[job.kind].title} {job.namespace}/{job.name}"))
        if job.keeps_workdir:
            emit(Notice(f"Working directory: {job.workdir}"))
        secrets |= {name: token_hex(32) for name in job.secret_names if name not in secrets}  # the launcher's token
        status = train.submit(client, job, objects, secrets)
        follower = Follower(client, status, emit, manages=True, shows_logs=not options.detach)
        last = train.attach_to(client, follower, emit, options.detach, job.grace)
        return self._explained(last, follower) if isinstance(last, JobEnd) else last

    def _explained(self, end: JobEnd, follower: Follower) -> JobEnd:
        return with_findings(
            end, lambda: self._explain(follower.with_deleted_pods, follower.reader), self._context.emit
        )

    def _explain(self, job: JobStatus, reader: Reader | None = None) -> list[Finding]:
        return explain(self.client, job, custom.directory_of(self._context.inventory_paths), reader)

    def list_jobs(self) -> Sequence[JobSummary]:
        jobs = find_jobs(
            self.client, on_damaged=lambda error: self._context.warn(f"{error.cause}\n    Next: {error.fix}")
        )
        manage.sweep_ended(self.client, jobs)
        return [manage.summarize(job, self.client.user()) for job in jobs]

    def find(self, text: str) -> Sequence[JobSummary]:
        jobs = find_jobs(self.client, text)
        self._found |= {job.id: job for job in jobs}
        return [manage.summarize(job, self.client.user()) for job in jobs]

    def follow(self, job: JobSummary, ranks: Collection[int], until_end: bool, tail: int | None) -> JobEnd | None:
        status, emit = self._found[job.id], self._context.emit
        follower = Follower(self.client, status, emit, manages=False, shows_logs=True, ranks=ranks)
        if not until_end or status.outcome:
            emit(plan(status))
            follower.mark_announced("plan")
        for log in self._earlier_logs(status, follower.reader, ranks, until_end, tail):
            emit(log)
        if until_end:
            end = follower.run()
            return self._explained(end, follower) if end else None
        for pod_log in follower.reader.tails.values():
            if pod_log.problem:
                self._context.warn(f"the log of {pod_log.pod.name} could not be read: {pod_log.problem}")
        return None

    def _earlier_logs(
        self, job: JobStatus, reader: logs.Reader, ranks: Collection[int], until_end: bool, tail: int | None
    ) -> Iterator[Log]:
        """What is shown before the job is followed, or in place of that."""
        if tail is not None:
            yield from logs.read_last(self.client, job, reader, tail, ranks)
            return
        earlier = logs.read_saved(self.client, job) if until_end else logs.read_so_far(self.client, job, reader)
        for node, lines in earlier:
            yield from as_events(node, lines, job.attempt, ranks)

    def poll_ends(self, jobs: Sequence[JobSummary]) -> Sequence[JobEnd]:
        ids = {job.id for job in jobs}
        try:
            current = with_workloads(self.client, find_records(self.client, ids=ids))
        except GpufabError as error:
            if is_permanent(error):
                raise
            if not self._is_cut_off:
                self._context.warn(f"{error.cause}\nThe jobs continue without this machine, which keeps trying.")
            self._is_cut_off = True
            return []
        self._is_cut_off = False
        deleted = ids - {job.id for job in current}
        current += [dataclasses.replace(self._found[job], workload=None, pods=[]) for job in sorted(deleted)]
        # Pods that are being deleted may still be saving.
        ended = [job for job in current if job.outcome and not job.has_terminating_pods]
        manage.sweep_ended(self.client, ended)
        return [job_end(job) for job in ended]

    def begin_stop(self, jobs: Sequence[JobSummary], grace: int | None) -> None:
        manage.begin_stop(self.client, [self._stop_follower(job) for job in jobs], grace)

    def stop(self, job: JobSummary, grace: int | None, assume_off: bool) -> JobEnd:
        return manage.stop(self.client, self._stop_follower(job), grace)

    def _stop_follower(self, job: JobSummary) -> Follower:
        if job.id not in self._stopping:
            status = self._found[job.id]
            self._stopping[job.id] = Follower(self.client, status, lambda _: None, manages=True, shows_logs=False)
        return self._stopping[job.id]

    def require_admin(self, action: str) -> None:
        self.client.require_admin(action)

    def prune(self, options: PruneOptions) -> Pruned:
        is_only_backend = bool(self._context.cluster)
        if is_only_backend and (options.names or options.with_outputs):
            raise InputError("on Kubernetes, prune takes neither a job nor --outputs", "Use --days.")
        return Pruned() if options.names else Pruned(manage.prune(self.client, options))

    def explain(self, job: JobSummary) -> Sequence[Finding]:
        if job.state == "running":
            self._context.emit(Notice("On Kubernetes, the ranks' stacks are not taken, so a hang may go unnoticed."))
        return self._explain(self._found[job.id])
