"""What known failures look like in a log. They are data, in this directory's YAML files, one for each topic.

The files are read in the order of their names, and the first entry that matches a line is that line's meaning.
An entry's key is its kind, and its fields are:

match   Text as the log has it. * is anything, ^ and $ are the line's ends, and {name} or {name:regex} is a value for
        cause and fix. {host} is the node at fault, {peer} the other end, and {late} ranks that were waited for.
        patterns.py has the regexes of common names, and those that names such as PACKAGES stand for.
signal  Also a launcher's report of a rank that this signal ended.
role    cause      The default.
        waiting, victim   Another rank is at fault.
        stopped    The job was told to stop.
        echo       It only repeats that something failed.
        hint       A warning that is never the failure by itself, but may explain one through `unless`.
        reason     A line that says why a wrapper failed, but matches no other entry. It is the value {reason}.
        context    A fact that means something only through `unless`.
        harmless   It is understood, and not worth showing.
unless  More specific entries, which are reported instead if the log matches them too. `any` means every cause, and
        makes the entry a wrapper. The entry's own name means another line of its kind that gives more values.
warns   The entry also matches in a warning, but is then never the failure while the log has another error.
shell   A shell continues after this error, so it is not the failure if an exception, a crash or such a line follows.
general It is a family of exceptions that programs often catch, so a later one of the same chain is reported instead,
        if that has a more specific entry. Its message without the exception's name is only a warning.
in_library   It matches only if the traceback gives {caller}.
cause, fix   {node} is the node's name, and {caller} the installed package in which the exception was raised.
        <A part in angle brackets> is left out if a value in it is unknown.
        A cause states only what every line of `match` proves, and then the usual reasons, the likeliest first.
        Give each NAME=value or "set NAME" of a fix its own sentence, which advice.py drops if it is set already.
source  The programs that print this text, and a public report with this cause if the tally of reports has one.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from provision.config.settings import read_yaml
from provision.diagnose.explain.patterns import Pattern


@dataclass(frozen=True)
class Signature:
    kind: str
    role: str = "cause"
    patterns: Sequence[Pattern] = ()
    signal: int = 0
    unless: Sequence[str] = ()
    warns: bool = False
    shell: bool = False
    general: bool = False
    in_library: bool = False
    cause: str = ""
    fix: str = ""
    source: str = ""

    @property
    def is_wrapper(self) -> bool:
        """Whether it only says that something failed, for a reason that another line may give."""
        return "any" in self.unless


class Catalog:
    """Signatures, in order of precedence."""

    def __init__(self, signatures: Iterable[Signature]) -> None:
        self.signatures = tuple(signatures)
        self._patterns = [
            (pattern.literal, pattern, signature) for signature in self.signatures for pattern in signature.patterns
        ]

    def literals(self) -> list[str]:
        return [literal for literal, _, _ in self._patterns]

    def matches(self, text: str) -> list[tuple[Signature, dict[str, str]]]:
        return [
            (signature, values)
            for literal, pattern, signature in self._patterns
            if literal in text and (values := pattern.search(text)) is not None
        ]

    def of_signal(self, number: int) -> Signature | None:
        return next((signature for signature in self.signatures if number and signature.signal == number), None)


@functools.cache
def built_in() -> Catalog:
    """The files are read only when a log is, so a job that succeeds never pays for them."""
    topics = sorted(Path(__file__).parent.glob("*.yml"))
    return Catalog(signature for path in topics for signature in _read_topic(path))


def _read_topic(path: Path) -> Iterator[Signature]:
    entries: dict[str, dict[str, Any]] = read_yaml(path)
    for kind, entry in entries.items():
        patterns = tuple(map(Pattern.parse, entry.pop("match")))
        yield Signature(kind, patterns=patterns, **entry)
