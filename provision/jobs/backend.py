"""What the job verbs need from a scheduler. Placement, options and records stay with each backend."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from provision.config.access import Access
    from provision.config.inventory import Inventory
    from provision.diagnose.findings import Finding
    from provision.events import Emit, Event
    from provision.jobs.events import JobEnd
    from provision.jobs.request import Request
    from provision.jobs.summary import JobSummary
    from provision.shared.jobs.selection import Selection

_SECONDS_PER_DAY = 86400


@dataclass(frozen=True, kw_only=True)
class Context:
    """What a backend is opened with."""

    inventory: Callable[[], "Inventory"]  # read on demand, since someone else's cluster needs none
    inventory_paths: Sequence[str]
    access: "Access"
    cluster: dict[str, str]  # --backend, --kubeconfig, and so on. Hints repeat what a backend adds here.
    command: Callable[..., str]  # a command line for the user to type next
    emit: "Emit"
    warn: Callable[[str], None]  # to stderr, even with --json
    is_dry_run: bool = False


@dataclass(frozen=True, kw_only=True)
class SubmitOptions:
    directory: Path
    detach: bool
    preflight: bool
    skip_missing_outputs: bool


class OutputUsage(NamedTuple):
    name: str
    nodes: Sequence[str]
    files: int
    bytes: int


@dataclass(frozen=True, kw_only=True)
class PruneOptions:
    names: Sequence[str]  # jobs or outputs. Without any, age decides.
    days: float
    force: bool  # also other users' jobs
    with_outputs: bool
    check: bool
    confirm: Callable[[Sequence[OutputUsage]], None]  # raises if these outputs must not be deleted

    def selects(self, is_own: bool, seconds_since_end: float) -> bool:
        return (self.force or is_own) and seconds_since_end >= self.days * _SECONDS_PER_DAY


class Pruned(NamedTuple):
    jobs: Sequence[str] = ()
    outputs: Sequence[OutputUsage] = ()
    is_complete: bool = True
    names: Sequence[str] = ()  # those of PruneOptions.names that no further backend is to look for


class Backend(Protocol):
    """The methods that take jobs get those that `find` has returned, after the owner and rank checks."""

    def submit(self, request: "Request", options: SubmitOptions) -> "Event":
        """Start a job and attach to it. Returns its end, Detached, or in a dry run what would be started."""

    def list_jobs(self) -> Sequence["JobSummary"]:
        """Everyone's jobs."""

    def find(self, text: str) -> Sequence["JobSummary"]:
        """The jobs with `text` in their id or as their name, oldest first. It changes nothing.

        Of an owner's ended jobs with that name, the latest is enough.
        """

    def list_selected(self, selection: "Selection") -> Sequence["JobSummary"]:
        """At least these of `list_jobs`. Only a backend that keeps very many jobs needs to leave any out."""
        return self.list_jobs()

    def find_selected(self, selection: "Selection") -> Sequence["JobSummary"]:
        """The same, for `find`."""
        return self.find("")

    def follow(self, job: "JobSummary", ranks: Collection[int], until_end: bool, tail: int | None) -> "JobEnd | None":
        """Emit the job's logs so far, or with `until_end` all of them, and then return its end.

        With `tail`, they begin with that many of each rank's last lines.
        """

    def poll_ends(self, jobs: Sequence["JobSummary"]) -> Sequence["JobEnd"]:
        """The ends of those that have ended. It is called repeatedly, and only warns of a failure that may pass."""

    def begin_stop(self, jobs: Sequence["JobSummary"], grace: int | None) -> None:
        """Tell all these jobs to stop, so that their grace periods overlap. `stop` is then called for each."""

    def stop(self, job: "JobSummary", grace: int | None, assume_off: bool) -> "JobEnd":
        """Without `grace`, the ranks get the configured period."""

    def require_admin(self, action: str) -> None:
        """Raise unless the user is an admin. `action` completes "only an admin can ..."."""

    def prune(self, options: PruneOptions) -> Pruned: ...

    def explain(self, job: "JobSummary") -> Sequence["Finding"]: ...
