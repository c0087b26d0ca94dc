"""The requests that place, run and watch jobs."""

from __future__ import annotations

from typing import Any, Literal, Mapping, Protocol, Sequence, TypedDict

from provision.shared.protocol.call import Json, time_limit

Term = Sequence[Any]  # a number and a tiebreaker, where a higher term supersedes a lower one

# "ready": the node would take the job over. "watching": it could only report the loss. "reported": it has been.
Standby = Literal["", "ready", "watching", "reported"]


class UnderTerm(TypedDict):
    """The arguments with which a coordinator's requests begin."""

    job: str
    term: Term


class Account(TypedDict):
    uid: int
    gid: int
    groups: list[int]


class Awaited(TypedDict):
    nodes: Sequence[str]  # those that the job waits for
    silent: Sequence[str]  # those that did not answer it, and that it must see again before a later job takes them


class TicketRequest(UnderTerm, Awaited):
    owner: str
    number: int | None  # the one that the job has from any node
    seconds: float  # how long the ticket lasts unless it is renewed
    output: str
    on_gpus: bool  # jobs on GPUs and jobs on CPUs never compete for a slot


def ticket_order(ticket: Json) -> tuple[int, str]:
    """Two nodes may have issued the same number, so the job's id settles a tie."""
    return ticket["number"], ticket["job"]


class Claim(UnderTerm):
    owner: str
    image: str
    slots: int
    cpu_slots: int  # those of a GPU node, for a job with --cpu, which has no `slots` there
    gpus: Sequence[str]
    ports: Sequence[int]
    output: str


class Reservation(TypedDict):
    """The slots that a job had when this node went down, and that are kept for its restart."""

    job: str
    owner: str
    slots: int
    gpus: Sequence[str]
    ports: Sequence[int]


class Enrolment(TypedDict):
    node: str  # the name that the record has for the node
    secrets: Mapping[str, str]  # they stay in memory


class LogPiece(TypedDict):
    name: str
    attempt: int
    rank: int | None  # None for the launcher
    lines: list[str]
    bar: str  # the latest drawing of a progress bar whose line has not ended
    offset: int
    has_more: bool


class LogExcerpt(TypedDict):
    rank: int | None
    age: float
    lines: list[str]


class NodePolicy(TypedDict):
    """What the cluster's policy lets jobs have of one node. A limit of 0 seconds is no limit."""

    takes_jobs: bool  # it is in train_group
    slots: int | None
    excluded_gpus: Sequence[str]
    max_seconds: int
    idle_seconds: int


class Survey(TypedDict):
    facts: Json
    gpu_access: Json
    gpu_users: list[Any]
    rdma_ports: list[Any]
    claims: list[Json]
    reserved: list[Reservation]
    drain: Json
    drain_orders: Json
    ports: list[int]
    images: dict[str, Json]
    account: Account | None
    missing: list[str]  # the mounts that do not exist
    policy: NodePolicy | None


class Drained(TypedDict):
    was: Json
    jobs: list[str]


class PollReply(TypedDict, total=False):
    """A node that has lost its claim sends only `clock`, `phase` and `gone`. The supervisor may add to these."""

    clock: float
    phase: str
    gone: bool
    exits: list[Json]
    start_failure: Json | None
    launcher: int | None  # its exit code
    ranks: int
    printed: float
    progress: float
    can_save_stacks: bool  # the container could save its ranks' stacks, and has not yet
    idle_seconds: float  # since any of the job's GPUs on this node was used


class JobStatus(TypedDict):
    """What one node knows of a job."""

    leading: bool
    alive: bool
    standby: Standby
    has_code: bool
    term: list[Any]
    lapsed: int | None  # the attempt whose lease expired here
    record: Json  # for Record.parse
    time: float


class Watched(JobStatus):
    logs: list[LogPiece]


class Evidence(TypedDict):
    logs: list[LogExcerpt]
    kernel: list[str]
    gpus: list[Json]
    driver_error: str
    disks: dict[str, Json]
    stacks: str  # as the container saved them before a stop, or empty


class TakenStacks(TypedDict):
    state: Literal["taken", "not-started", "too-old", "no-answer"]
    text: str  # as the container wrote it, unchecked


class Jobs(Protocol):
    """A request with a `term` raises Superseded if the node has seen a higher one."""

    def survey(self, *, user: str, mounts: list[str], project: str) -> Survey: ...

    def claimants(self) -> list[str]:
        """The jobs that hold a claim. This is much cheaper than a survey."""

    def mark(self, *, path: str, user: str, present: bool) -> None: ...

    def sees(self, *, path: str, user: str) -> bool: ...

    def queue(self) -> list[Json]: ...

    def tickets_renewed_here(self) -> list[Json]:
        """For a node that holds copies: the tickets of the jobs that use its queue."""

    def renew_tickets(self, *, tickets: Sequence[TicketRequest], after: int = 0) -> list[Json]:
        """Join the queue, with a number higher than `after`, or stay in it. Returns all its tickets."""

    def copy_tickets(self, *, tickets: Sequence[Json]) -> None:
        """Keep the first tickets of the queue, in case this node has to take it over."""

    def drop_ticket(self, *, job: str) -> None: ...

    def is_admin(self, *, user: str) -> bool:
        """Whether the account may run any command as root on this node."""

    def drain(self, *, by: str, reason: str) -> Drained: ...

    def claim(self, *, claim: Claim, slots: int, container: str) -> bool: ...

    def store_record(
        self, *, record: Mapping[str, Any], with_code: bool, holds: bool = True, enrolment: Enrolment | None = None
    ) -> None:
        """With `enrolment`, the node also stands by for the job until it ends."""

    @time_limit(900)
    def stage(
        self,
        *,
        job: str,
        term: Term,
        user: str,
        directories: list[str],
        what: Mapping[str, Any],
        files: Mapping[str, str],
    ) -> None: ...

    def poll(
        self, *, job: str, term: Term, attempt: int, order: str, until: float, hold_seconds: float
    ) -> PollReply: ...

    def hold(self, *, job: str, term: Term) -> None: ...

    def renew_witness_lease(self, *, job: str, term: Term, seconds: float) -> None:
        """Renew the witness lease, which confirms that this node has seen no higher term."""

    def release(self, *, job: str, term: Term) -> None: ...

    def fence(self, *, job: str, term: Term) -> Json:
        """Reject all earlier coordinators from now on, stop what they run here, and return this node's record."""

    def coordinate(self, *, record: Mapping[str, Any], start_parameters: Mapping[str, Any]) -> None:
        """Start the job's coordinator here. The start parameters include the secrets, which stay in memory."""

    def job_statuses(self, *, text: str) -> dict[str, JobStatus]:
        """The jobs that have `text` in their id."""

    def select(self, *, selection: Mapping[str, Any]) -> Mapping[str, Sequence[Any]]:
        """The Heading of each job in a Selection. This also brings the index of ended jobs up to date."""

    def statuses_of(self, *, jobs: Sequence[str]) -> dict[str, JobStatus]:
        """Those of these jobs that this node has a record of."""

    def log_tails(self, *, job: str, attempt: int, lines: int) -> dict[str, int]:
        """The `offsets` for `watch` that skip earlier attempts, and all but the last lines of each log of this one."""

    def watch(
        self,
        *,
        job: str,
        version: Sequence[Any],
        offsets: Mapping[str, int] | None,
        ranks: list[int],
        finished: int,
        wait: bool,
    ) -> Watched:
        """Wait briefly for a newer record than `version`, or for more of the logs (unless `offsets` is None)."""

    def status(self, *, directories: Sequence[str], timeout: float, every: float) -> None: ...

    def evidence(
        self, *, job: str, attempt: int, since: float, until: float, size: int, directories: Sequence[str]
    ) -> Evidence: ...

    def take_stacks(self, *, job: str) -> TakenStacks:
        """Sample the stacks of the job's ranks on this node, for several seconds."""

    def request_stop(self, *, jobs: Sequence[str], by: str, grace: int) -> None:
        """Ask the coordinators that run here to stop these jobs, and do not wait."""

    def stop(self, *, job: str, by: str, grace: int) -> None:
        """Ask the coordinator to stop the job, if it runs here, and wait briefly for it to finish."""

    def forget(self, *, jobs: list[str], wait: bool = False) -> None:
        """Delete the jobs' records. With `wait`, first wait for the units of a job that has just ended."""
