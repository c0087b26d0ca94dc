"""Which jobs a command needs, so that the nodes do not read and send the records of all that have ever ended."""

from __future__ import annotations

import fnmatch
import re
from typing import Any, Mapping, NamedTuple, Sequence

ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}")


class Heading(NamedTuple):
    """As much of a job's record as it takes to select it. The index of ended jobs stores these fields in order."""

    submitted: float
    ended: float
    state: str  # empty if the job is unfinished
    owner: str
    name: str
    unregistered_output: str  # its output, if it ran under record format 1, which kept no register of outputs


class Selection(NamedTuple):
    """A job must match one value of each field that has any. `states` and `last` apply only to ended jobs."""

    words: Sequence[str] = ()  # parts of ids, names, and patterns. A name means only each owner's latest ended job.
    owners: Sequence[str] = ()
    states: Sequence[str] = ()
    patterns: Sequence[str] = ()
    last: int | None = None  # how many of the latest
    is_per_owner: bool = False  # `last` is for each owner

    def apply(self, headings: Mapping[str, Heading]) -> dict[str, Heading]:
        """Applying it to what it has selected on each node gives the selection for the whole cluster."""
        matching = [job for job, heading in headings.items() if self._matches(job, heading)]
        selected = {}
        counts: dict[str, int] = {}
        names: set[tuple[str, str]] = set()
        for job in sorted(matching, key=lambda job: headings[job].submitted, reverse=True):
            heading = headings[job]
            if heading.state:
                group, name = heading.owner if self.is_per_owner else "", (heading.owner, heading.name or job)
                if counts.get(group, 0) == self.last:
                    continue
                if self.words and name in names and not any(word in job for word in self.words):
                    continue
                counts[group] = counts.get(group, 0) + 1
                names.add(name)
            selected[job] = heading
        return selected

    def _matches(self, job: str, heading: Heading) -> bool:
        if self.owners and heading.owner not in self.owners:
            return False
        if self.states and heading.state and heading.state not in self.states:
            return False
        name = heading.name or job
        if self.patterns and not any(fnmatch.fnmatchcase(name, pattern) for pattern in self.patterns):
            return False
        if not self.words or name in self.words:
            return True
        return any(word in job or fnmatch.fnmatchcase(name, word) for word in self.words)


def parse_headings(rows: Mapping[str, Sequence[Any]]) -> dict[str, Heading]:
    return {job: Heading._make(row) for job, row in rows.items()}
