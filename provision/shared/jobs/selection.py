"""Which jobs a command needs, so that the nodes do not read and send the records of all that have ever ended."""

from __future__ import annotations

import fnmatch
import re
from typing import Any, Iterable, Mapping, NamedTuple, Sequence

ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}")


class Heading(NamedTuple):
    """As much of a job's record as it takes to select it."""

    submitted: int  # in microseconds, since JSON's integers are read much faster than its fractions
    ended: int
    state: str  # empty if the job is unfinished
    owner: str
    name: str
    unregistered_output: str  # its output, if it ran under record format 1, which kept no register of outputs


class Selection(NamedTuple):
    """A job must match one value of each field that has any. The last three fields leave out only ended jobs."""

    words: Sequence[str] = ()  # parts of ids, names, and patterns. A name means only each owner's latest ended job.
    owners: Sequence[str] = ()
    patterns: Sequence[str] = ()
    states: Sequence[str] = ()
    last: int | None = None  # how many of the latest
    is_latest_of_each_owner: bool = False

    def apply(self, headings: Mapping[str, Heading]) -> dict[str, Heading]:
        """Applying it to what it has selected on each node gives the selection for the whole cluster."""
        jobs = self._matching(headings)
        unfinished = [job for job in jobs if not headings[job].state]
        ended = sorted((job for job in jobs if headings[job].state), key=lambda job: headings[job].submitted)
        if self.words:
            latest = {(headings[job].owner, headings[job].name or job): job for job in ended}
            kept = set(latest.values())
            ended = [job for job in ended if job in kept or any(word in job for word in self.words)]
        if self.is_latest_of_each_owner:
            ended = list({headings[job].owner: job for job in ended}.values())
        if self.last is not None:
            ended = ended[max(len(ended) - self.last, 0) :]
        return {job: headings[job] for job in (*unfinished, *ended)}

    def _matching(self, headings: Mapping[str, Heading]) -> list[str]:
        jobs = list(headings)
        if self.owners:
            jobs = [job for job in jobs if headings[job].owner in self.owners]
        if self.states:
            jobs = [job for job in jobs if not headings[job].state or headings[job].state in self.states]
        if self.patterns:
            is_wanted = _any_of(map(fnmatch.translate, self.patterns)).match
            jobs = [job for job in jobs if is_wanted(headings[job].name or job)]
        if self.words:
            is_named = _any_of(map(fnmatch.translate, self.words)).match
            has_word = _any_of(map(re.escape, self.words)).search
            jobs = [
                job
                for job in jobs
                if headings[job].name in self.words or is_named(headings[job].name or job) or has_word(job)
            ]
        return jobs


def _any_of(expressions: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(expressions))


def parse_headings(rows: Mapping[str, Sequence[Any]]) -> dict[str, Heading]:
    return {job: Heading._make(row) for job, row in rows.items()}
