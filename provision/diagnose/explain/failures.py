"""Choosing the failure that came first among a log's matches."""

from collections.abc import Iterable, Iterator

from provision.diagnose.explain.labels import LogSource
from provision.diagnose.explain.matches import ERROR_LINE, EXCEPTION, Match
from provision.diagnose.explain.scan import Scan

_BUFFERED_LINES = 200  # a program that dies flushes its output after its traceback
LAST_LINES = 5
_WRAPPER_LINES = 4  # from torch's NCCL error to the line after its `Last error:`
VICTIM_ROLES = ("waiting", "victim")  # roles in which another rank is at fault


class Failures:
    """A scan's signs of failure. In a log that `is_in_order`, no output was held back in a buffer."""

    def __init__(self, scan: Scan, is_in_order: bool) -> None:
        self._scan = scan
        self._is_in_order = is_in_order
        current = [match for match in scan.matches if not match.is_recovered]
        self.unrecovered = [match for match in current if match.signature.role not in ("context", "hint", "reason")]
        self._has_unknown_reason = bool(with_role(current, "reason"))
        self.exits = [match for match in self.unrecovered if match.code and match.signature.role != "stopped"]
        self.victims = with_role(self.unrecovered, *VICTIM_ROLES)

    def first(self) -> Match | None:
        """None if no failure is recognised."""
        for candidates in self._tiers():
            if candidates:
                return min(candidates, key=lambda match: match.line_number)
        return None

    def _tiers(self) -> Iterator[list[Match]]:
        """The candidates for the failure, from the strongest kind of evidence to the weakest."""
        errors = [match for match in self.unrecovered if not match.is_warning]
        # A known cause, or an exception.
        yield [match for match in with_role(errors, "cause") if not self._is_consequence(match)]
        if not self._is_in_order:
            yield [match for match in self._scan.matches if self._is_hidden_by_flush(match)]
        # An error line of a process that then exited, and else such an exit with an unusual code.
        exits = [match for match in self.exits if not self._is_explained_exit(match)]
        error_lines = [match for match in errors if match.signature is ERROR_LINE]
        yield [line for line in error_lines if any(may_be_same_process(line.origin, end.origin) for end in exits)]
        yield [match for match in exits if match.code != 1]
        # A warning with a known cause counts only if something did fail.
        if any(match.signature.role != "line" for match in errors):
            yield [match for match in with_role(self.unrecovered, "cause") if match.is_warning]
        yield exits
        # The effects of a failure that this log does not show.
        yield with_role(self.victims, "waiting")
        yield with_role(errors, "victim", "stopped")
        # An error line counts if it is at the end of the log, or if there is another sign of failure.
        if len(error_lines) < len(errors):
            yield error_lines
        else:
            yield [line for line in error_lines if self._scan.line_number - line.line_number < LAST_LINES]
        yield with_role(errors, "echo", "exit")

    def _is_consequence(self, match: Match) -> bool:
        """A rank's exception or exit is not the cause if the rank had already lost a peer or timed out.

        Nor is a wrapper, if the reason that it gives is a lost peer.
        """
        if match.signature.is_wrapper:
            return not self._has_unknown_reason and any(
                victim.origin == match.origin and 0 < victim.line_number - match.line_number <= _WRAPPER_LINES
                for victim in self.victims
            )
        rank = match.origin.rank
        if rank is None or not (match.signature is EXCEPTION or match.code):
            return False
        return any(
            victim.origin.rank == rank and victim.line_number < match.line_number and not victim.is_warning
            for victim in self.victims
        )

    def _is_hidden_by_flush(self, match: Match) -> bool:
        """Whether a fatal exception only seems recovered from, because buffered progress lines came after it."""
        if not match.is_raised or match.is_obsolete or match.latest_step - match.line_number >= _BUFFERED_LINES:
            return False
        has_died = any(end.code == 1 and may_be_same_process(match.origin, end.origin) for end in self.exits)
        return has_died and match.signature.role == "cause" and not self._is_consequence(match)

    def _is_explained_exit(self, end: Match) -> bool:
        """An uncaught exception gives code 1, and one in a C++ thread gives an abort (134)."""
        reasons = [match for match in with_role(self.unrecovered, *VICTIM_ROLES, "stopped") if not match.code]
        return end.code in (1, 134) and any(may_be_same_process(match.origin, end.origin) for match in reasons)


def with_role(matches: Iterable[Match], *roles: str) -> list[Match]:
    return [match for match in matches if match.signature.role in roles]


def may_be_same_process(first: LogSource, second: LogSource) -> bool:
    pairs = ((first.rank, second.rank), (first.task, second.task))
    return all(None in pair or pair[0] == pair[1] for pair in pairs)
