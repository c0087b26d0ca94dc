"""The backend that runs jobs in containers over SSH."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence

from provision.diagnose.findings import Finding
from provision.events import Event
from provision.jobs.attach import with_findings
from provision.jobs.backend import Backend, Context, OutputUsage, Pruned, PruneOptions, SubmitOptions
from provision.jobs.events import JobEnd, Preflight
from provision.jobs.request import Request
from provision.jobs.ssh import retention, takeover
from provision.jobs.ssh.client import JobClient, connect
from provision.jobs.ssh.ends import EndWatcher
from provision.jobs.ssh.explain import explain_job
from provision.jobs.ssh.follow import Follower, job_end, replay
from provision.jobs.ssh.manage import summarize
from provision.jobs.ssh.rights import require_admin
from provision.jobs.ssh.submit import UnfitNode
from provision.jobs.ssh.train import PlannedJob, train
from provision.jobs.summary import JobSummary
from provision.shared.jobs.offers import Offer
from provision.shared.jobs.selection import Selection
from provision.shared.jobs.view import JobView
from provision.shared.protocol.call import Call
from provision.shared.protocol.jobs import Jobs
from provision.shared.text import list_some

CheckNodes = Callable[[JobClient, Sequence[Offer], str], Sequence[Finding]]


@contextlib.contextmanager
def open_backend(context: Context, check_nodes: CheckNodes) -> Iterator[Backend]:
    with connect(context.inventory(), context.access, context.emit, save_pins=not context.is_dry_run) as client:
        yield SshBackend(client, check_nodes, context.is_dry_run)


def add_findings(client: JobClient, end: JobEnd) -> JobEnd:
    record = end.record
    if record is None:
        return end
    return with_findings(end, lambda: explain_job(client, record, just_ended=True), client.emit)


class SshBackend(Backend):
    def __init__(self, client: JobClient, check_nodes: CheckNodes, is_dry_run: bool) -> None:
        self._client = client
        self._check_nodes = check_nodes
        self._is_dry_run = is_dry_run
        self._jobs_by_id: dict[str, JobView] = {}
        self._ends = EndWatcher(client)
        self._stopping: set[str] = set()

    def submit(self, request: Request, options: SubmitOptions) -> Event:
        wants_preflight = self._client.fleet.first.flag("train_preflight") and options.preflight
        last = train(
            self._client,
            request,
            options.directory,
            dry_run=self._is_dry_run,
            detach=options.detach,
            preflight=self._preflight if wants_preflight else None,
            skip_missing_outputs=options.skip_missing_outputs,
        )
        return add_findings(self._client, last) if isinstance(last, JobEnd) else last

    def _preflight(self, job: PlannedJob) -> None:
        findings = self._check_nodes(self._client, job.offers, job.launcher)
        if not findings:
            return
        self._client.emit(Preflight([dataclasses.asdict(finding) for finding in findings]))
        if findings[0].severity == "error":
            raise UnfitNode(
                findings[0].nodes[0],
                f"the job was not started: {list_some(findings[0].nodes, 8)}: {findings[0].cause}",
                f"{findings[0].fix} Or ask for fewer ranks, or start anyway with --no-preflight.",
            )

    def list_jobs(self) -> Sequence[JobSummary]:
        return self.find("")

    def find(self, text: str) -> Sequence[JobSummary]:
        return self._summarize(self._client.list_jobs(text))

    def list_selected(self, selection: Selection) -> Sequence[JobSummary]:
        return self.find_selected(selection)

    def find_selected(self, selection: Selection) -> Sequence[JobSummary]:
        return self._summarize(self._client.select(selection))

    def _summarize(self, jobs: Sequence[JobView]) -> Sequence[JobSummary]:
        self._jobs_by_id |= {job.record.spec.id: job for job in jobs}
        return [summarize(job, is_own=self._client.is_owner(job.record)) for job in jobs]

    def follow(self, job: JobSummary, ranks: Collection[int], until_end: bool, tail: int | None) -> JobEnd | None:
        record = self._jobs_by_id[job.id].record
        if not until_end:
            replay(self._client, record, ranks, tail)
            return None
        self._client.close_sessions(keep=record.nodes)
        with Follower(self._client, record, ranks=ranks, tail=tail) as follower:
            end = follower.run()
        return add_findings(self._client, end) if end else None

    def poll_ends(self, jobs: Sequence[JobSummary]) -> Sequence[JobEnd]:
        return self._ends.poll([self._jobs_by_id[job.id].record for job in jobs], close_idle=True)

    def begin_stop(self, jobs: Sequence[JobSummary], grace: int | None) -> None:
        client, seconds = self._client, self._grace(grace)
        jobs_by_node: dict[str, list[str]] = {}
        for job in jobs:
            for name, status in self._jobs_by_id[job.id].statuses.items():
                if status["leading"]:
                    jobs_by_node.setdefault(name, []).append(job.id)
                    self._stopping.add(job.id)
        client.ask(
            jobs_by_node,
            lambda name: Call(Jobs.request_stop, jobs=jobs_by_node[name], by=client.user(name), grace=seconds),
        )

    def stop(self, job: JobSummary, grace: int | None, assume_off: bool) -> JobEnd:
        view = self._jobs_by_id[job.id]
        if job.id in self._stopping:  # asking only its own nodes is much quicker than a search on all
            ends = self._ends.poll([view.record])
            ended = ends[0].record if ends else None
            if ended and ended.outcome and takeover.tell_standbys(self._client, view, ended):
                return ends[0]
        return job_end(takeover.stop(self._client, view, self._grace(grace), assume_off))

    def _grace(self, given: int | None) -> int:
        return self._client.fleet.first.number("train_stop_grace") if given is None else given

    def require_admin(self, action: str) -> None:
        require_admin(self._client, action)

    def prune(self, options: PruneOptions) -> Pruned:
        selection = retention.select(self._client, options)
        usages = [OutputUsage(usage.output.name, usage.nodes, usage.files, usage.bytes) for usage in selection.outputs]
        options.confirm(usages)
        is_complete = options.check or retention.remove(self._client, selection)
        return Pruned([record.spec.id for record in selection.jobs], usages, is_complete)

    def explain(self, job: JobSummary) -> Sequence[Finding]:
        return explain_job(self._client, self._jobs_by_id[job.id].record, is_lost=job.state == "lost")
