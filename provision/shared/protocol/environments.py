"""The requests about the Python environments that --requirements builds."""

from __future__ import annotations

from typing import Any, Mapping, Protocol

from provision.shared.protocol.call import UNLIMITED, Json, time_limit


class Environments(Protocol):
    @time_limit(UNLIMITED)
    def find(self, *, user: str, name: str, job: str) -> Json: ...

    @time_limit(UNLIMITED)
    def build(self, *, spec: Mapping[str, Any], node: str, pins: str, secrets: Mapping[str, str]) -> None:
        """Raises BadRequirements if the requirements are at fault, and not the node."""

    @time_limit(UNLIMITED)
    def prune(self, *, user: str | None, days: int, check: bool) -> list[Json]: ...
