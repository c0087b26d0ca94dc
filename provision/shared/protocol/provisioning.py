"""The requests that read and change a node's configuration."""

from __future__ import annotations

from typing import Any, Mapping, Protocol, Sequence, TypedDict

from provision.shared.protocol.call import Json


class RunSettings(TypedDict):
    check: bool
    force: bool
    diff: bool  # whether results have one. That of a file with a line for each node is large
    operator: str  # who holds the node's lock, or empty to take none
    confirm_seconds: int


class NodeState(TypedDict):
    facts: Json  # for Facts.parse
    files: dict[str, str]


class Applied(TypedDict):
    guarded: bool  # changes will be rolled back unless a fresh login confirms them


class Converged(Applied):
    files: dict[str, str]


class SourceProblem(TypedDict):
    item: int  # the resource's index in the request
    message: str
    fix: str


class Probed(Applied):
    problems: list[SourceProblem]


class HeldImages(TypedDict):
    """Image records by name."""

    published: dict[str, Json]
    pulled: dict[str, Json]
    registry_node: str  # as this node knows it


class DependentJob(TypedDict):
    id: str
    is_alive: bool
    version: list[Any]  # empty if the record cannot be read
    owner: str
    state: str
    nodes: Sequence[str]
    queue: str
    candidates: Sequence[str]


class Dependents(TypedDict):
    jobs: list[DependentJob]
    pods: list[str]
    registry_node: str
    exports: list[str]
    is_control_node: bool
    slurm_jobs: list[str]
    is_slurm_control_node: bool


class Provisioning(Protocol):
    """A run begins with `facts`, which the requests that take resources depend on."""

    def facts(self, *, files: Sequence[str], run_options: RunSettings, timeout: int) -> NodeState:
        """Begin a run. One with an operator locks the node, and undoes what an earlier run left unconfirmed.

        Raises Deferred, with the holder as its cause, if another run has the lock.
        """

    def survey(self) -> Json:
        """Gather the facts again during a run."""

    def has_booted(self, *, since: str) -> bool: ...

    def converge(self, *, items: list[Json], files: Sequence[str]) -> Converged:
        """An item's "common" has the name and digest of each field that the agent may ask for, as that upload."""

    def probe(self, *, items: list[Json]) -> Probed: ...

    def relay_layer(self, *, directory: str, digest: str, offset: int) -> None:
        """Relay a layer that this node is pulling to the next node in the chain."""

    def collect_packages(self, *, items: list[Json]) -> None: ...

    def collect_image(self, *, name: str, source: Mapping[str, Any]) -> None: ...

    def collect_archive(self, *, url: str) -> None: ...

    def defer(self, *, changes: Sequence[Mapping[str, str]]) -> None: ...

    def confirm(self) -> bool: ...

    def undo(self) -> bool: ...

    def reset(self, *, data: bool, check: bool) -> Applied: ...

    def dependents(self) -> Dependents: ...

    def forget(self) -> None: ...

    def needed_images(self) -> list[str]: ...

    def prune(self, *, keep: list[str], registry_too: bool) -> Applied: ...

    def images(self) -> HeldImages: ...
