"""Describing a log's first failure, and its other problems, as findings."""

import dataclasses
import signal
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from provision.diagnose.explain.failures import LAST_LINES, VICTIM_ROLES, Failures, may_be_same_process, with_role
from provision.diagnose.explain.labels import LogSource
from provision.diagnose.explain.matches import ERROR_LINE, EXCEPTION, EXIT, Match
from provision.diagnose.explain.patterns import fill
from provision.diagnose.explain.scan import Scan
from provision.diagnose.findings import Finding
from provision.shared.text import inflect, list_some

_MAX_WARNINGS = 3

_Severity = Literal["error", "warning"]


class FailureAnalysis:
    """The analysis of a scan. `first` is the match of the first failure, or None if none is recognised.

    `addresses` maps addresses to nodes. In a log that `is_in_order`, no output was held back in a buffer.
    """

    def __init__(self, scan: Scan, addresses: Mapping[str, str] | None = None, is_in_order: bool = False) -> None:
        self._scan = scan
        self._addresses = addresses or {}
        self._failures = Failures(scan, is_in_order)
        self.first = self._failures.first()

    @property
    def is_indirect(self) -> bool:
        """Whether the cause, if there is one, is in some other log."""
        return not self.first or self.first.signature.role in (*VICTIM_ROLES, "stopped", "echo")

    def findings(self) -> list[Finding]:
        """The failure, followed by a few other problems as warnings."""
        findings = []
        reported_kinds: set[str] = set()
        if self.first:
            findings.append(self._failure_finding(self.first))
            reported_kinds = {self.first.signature.kind, *self.first.signature.unless, findings[0].kind}
        for match in self._scan.matches:
            if len(findings) > _MAX_WARNINGS:
                break
            if match.signature.kind not in reported_kinds and self._is_notable(match) and not self._is_symptom(match):
                reported_kinds.add(match.signature.kind)
                findings.append(self._warning_finding(match))
        return findings or self._unknown_line_findings()

    def _unknown_line_findings(self) -> list[Finding]:
        """A log is never called clean while it has an error or a warning that was not understood."""
        lines = [*(match for match in self._scan.matches if match.signature is ERROR_LINE), *self._scan.suspects()]
        retry = self._scan.retry
        if retry and self._scan.line_number - retry.line_number < LAST_LINES:  # it may never have got through
            lines.append(retry)
        if not lines:
            return []
        lines.sort(key=lambda line: (not line.is_recovered, not line.is_warning, line.line_number))
        shown = sorted(lines[-LAST_LINES:], key=lambda line: line.line_number)
        evidence = list(dict.fromkeys(text for line in shown for text in line.evidence))
        return [self._warning_finding(dataclasses.replace(lines[-1], evidence=evidence))]

    def _is_notable(self, match: Match) -> bool:
        """A known problem always deserves a warning. An unknown one does only if no failure was found."""
        signature = match.signature
        if signature.role == "hint":
            return not match.is_recovered and not (self.first and self.first.signature.cause and not self.is_indirect)
        if signature.cause and signature.role in ("cause", "waiting") and not match.code:
            return True
        is_unknown = signature is EXCEPTION or (signature is ERROR_LINE and not match.is_recovered)
        return is_unknown and not self.first

    def _is_symptom(self, match: Match) -> bool:
        if not self.first or match.is_recovered or match.is_warning:
            return False
        unless = match.signature.unless
        return match.signature.role == "waiting" or match.signature.is_wrapper or self.first.signature.kind in unless

    def _most_specific(self, match: Match) -> Match:
        """The match that says most about the same event, preferably from the same node."""
        kinds = match.signature.unless
        node = self._node(match)

        def is_more_specific(other: Match) -> bool:
            signature = other.signature
            if signature is match.signature:
                return signature.kind in kinds and len(other.values) > len(match.values)
            if signature.role == "context":
                return signature.kind in kinds
            is_cause = signature.role == "cause" and bool(signature.cause) and not (signature.is_wrapper or other.code)
            return ((match.signature.is_wrapper and is_cause) or signature.kind in kinds) and not other.is_recovered

        def distance(other: Match) -> tuple[int, bool, bool]:
            return _weakness(other), self._node(other) != node, other.origin != match.origin

        better = min(filter(is_more_specific, self._scan.matches), key=distance, default=None)
        if not better:
            return match
        is_on_other_node = self._node(better) not in ("", node)
        origin = better.origin if is_on_other_node and match.signature.is_wrapper else match.origin
        origin = dataclasses.replace(origin, node=origin.node or node or self._node(better))
        both = sorted((match, better), key=lambda other: other.line_number)
        evidence = [line for other in both for line in other.evidence]
        values = {**match.values, **better.values}
        signature = better.signature
        if signature.role == "reason":  # it is no better understood, so the kind stays
            signature = dataclasses.replace(signature, kind=match.signature.kind)
        return dataclasses.replace(match, origin=origin, signature=signature, values=values, evidence=evidence)

    def _node(self, match: Match) -> str:
        """The node that the match came from, or "" if that is unknown."""
        origin = match.origin
        node = origin.node
        if not node and origin.rank is not None:
            node = self._scan.nodes.get(origin.rank, "")
        if not node and origin.task is not None:
            node = self._scan.task_nodes.get(origin.task, "")
        return node

    def _locate(self, match: Match) -> LogSource:
        """Fill in the match's node and rank from the launcher's exit reports.

        A launcher names the first rank that it saw die. If the log has victims, that may be one of them.
        """
        node = self._node(match)
        rank = match.origin.rank
        exits = [
            end
            for end in self._failures.exits
            if may_be_same_process(match.origin, end.origin) and node in ("", self._node(end))
        ]
        exit_nodes = _known(map(self._node, exits))
        if len(exit_nodes) <= 1 and not self._failures.victims:
            if rank is None:
                rank = next((end.origin.rank for end in exits if end.origin.rank is not None), None)
            if not node and exit_nodes:
                node = exit_nodes[0]
            if not node and rank is not None:
                node = self._scan.nodes.get(rank, "")
        return LogSource(node, rank, match.origin.task)

    def _failure_finding(self, first: Match) -> Finding:
        match = self._most_specific(first)
        if match.signature.role in VICTIM_ROLES:
            return self._missing_rank_finding(match)
        origin = self._locate(match)
        if not match.signature.cause:
            return self._unknown_finding(match, origin)
        if match.signature.role == "stopped":
            return self._finding(match, [origin.node], severity="warning")
        if host := match.values.get("host"):
            return self._finding(match, [self._addresses.get(host, host)])
        similar = [
            other for other in self._failures.unrecovered if other.signature is first.signature and not other.is_warning
        ]
        nodes = [origin.node]
        if match.signature is first.signature:
            nodes += map(self._node, similar)
        name = _describe_origin(origin)
        if not name:
            return self._finding(match, nodes)
        other_ranks = {other.origin.rank for other in similar} - {None, origin.rank}
        more = f", and {len(other_ranks)} more alike" if other_ranks and origin.rank is not None else ""
        return self._finding(match, nodes, prefix=f"{name} failed first{more}: ")

    def _finding(
        self, match: Match, nodes: Iterable[str], prefix: str = "", suffix: str = "", severity: _Severity = "error"
    ) -> Finding:
        """The signature's cause and fix, filled in with the match's values."""
        named = _known(nodes)
        values = {**match.values, "node": named[0] if named else "NODE"}
        peer = values.get("peer")
        if peer and peer in self._addresses:
            values["peer"] = f"{self._addresses[peer]} ({peer})"
        cause = prefix + fill(match.signature.cause, values) + suffix
        fix = self._scan.settings.adapt(fill(match.signature.fix, values)).replace("on NODE", "on that node")
        return Finding(
            named, severity, match.signature.kind, cause, fix, list(dict.fromkeys(match.evidence)), prefix=prefix
        )

    def _unknown_finding(self, match: Match, origin: LogSource) -> Finding:
        name = _describe_origin(origin)
        summary = f"{name} failed first, for an unknown reason" if name else "the cause is unknown"
        evidence = match.evidence
        only_reports = match.signature.role in ("exit", "echo") or match.is_about_command
        clue = self._last_clue(match) if only_reports else None
        if clue:
            evidence = [*clue.evidence, *evidence]
        if match.signature is EXIT and clue and not clue.is_warning:
            detail = f"The process {describe_exit(match.code)}. The last sign of trouble is: {clue.text.strip()}"
            fix = "Start from the lines above, and read that rank's last lines."
        elif match.signature is EXIT:
            detail = f"The process {describe_exit(match.code)} and showed no error"
            fix = "Look in the script for what exits with that code, and read that rank's last lines."
        elif match.signature.role == "echo":
            detail = "The log says only that a rank failed"
            fix = "Find that rank's own log, and run `gpufab explain` on it."
        else:
            detail = f"The first error is: {match.text.strip()}"
            fix = "This failure matches no known signature. Start from the lines above."
        prefix = f"{name} failed first: " if name else ""
        return Finding(_known([origin.node]), "error", "unknown", f"{summary}. {detail}", fix, evidence, prefix=prefix)

    def _last_clue(self, report: Match) -> Match | None:
        """The last unknown line that the failed process may have printed, preferably one that is not a mere warning."""
        node = self._node(report)
        lines = [
            line
            for line in (*with_role(self._failures.unrecovered, "line"), *self._scan.suspects())
            if line.line_number < report.line_number
            and not line.is_recovered
            and may_be_same_process(line.origin, report.origin)
            and (not node or self._node(line) in ("", node))
        ]
        return max(lines, key=lambda line: (not line.is_warning, line.line_number), default=None)

    def _missing_rank_finding(self, match: Match) -> Finding:
        """Name the ranks that the others waited for, and not the ranks that reported the error."""
        explicit = next((victim for victim in self._failures.victims if victim.values.get("late")), None)
        if explicit:
            ranks = sorted({int(word) for word in explicit.values["late"].split(",")})
            nodes = [self._scan.nodes.get(rank, "") for rank in ranks]
            match = dataclasses.replace(match, evidence=match.evidence + explicit.evidence)
            return self._finding(match, nodes, suffix=f". The others waited for {_describe_ranks(ranks, nodes)}")
        ranks, nodes = self._silent_ranks(*VICTIM_ROLES)
        if not (ranks or nodes) and match.signature.role == "waiting":  # a late rank ends by losing the others
            ranks, nodes = self._silent_ranks("waiting")
        peer = match.values.get("peer", "")
        suffix = ""
        if ranks or nodes:
            suffix = f". Only {_describe_ranks(ranks, nodes)} did not report it, so look there first"
        elif not peer:
            suffix = ". The logs do not show which"
        return self._finding(match, nodes or [self._addresses.get(peer, peer)], suffix=suffix)

    def _silent_ranks(self, *roles: str) -> tuple[list[int], list[str]]:
        """The ranks that reported no error with these roles, and their nodes. Empty if too many did not."""
        scan = self._scan
        reports = with_role(self._failures.victims, *roles)
        reporting_nodes = set(map(self._node, reports))
        reporting_ranks = {match.origin.rank for match in reports if match.origin.rank is not None}
        if not reporting_ranks:
            all_nodes = _known([*scan.nodes.values(), *(origin.node for origin in scan.streams)])
            nodes = sorted(set(all_nodes) - reporting_nodes)
            is_conclusive = "" not in reporting_nodes and len(nodes) <= len(reporting_nodes)
            return [], (nodes if is_conclusive else [])
        all_ranks = {*scan.nodes, *(origin.rank for origin in scan.streams if origin.rank is not None)}
        span = range(min(all_ranks), max(all_ranks) + 1)
        if len(span) <= 2 * len(all_ranks):  # a few gaps are ranks that printed nothing
            all_ranks.update(span)
        ranks = sorted(all_ranks - reporting_ranks)
        nodes = [scan.nodes.get(rank, "") for rank in ranks]
        is_one_silent_node = len(set(nodes)) == 1 and nodes[0] not in {"", *reporting_nodes}
        if len(ranks) <= len(reporting_ranks) or is_one_silent_node:
            return ranks, nodes
        return [], []

    def _warning_finding(self, match: Match) -> Finding:
        origin = LogSource(self._node(match), match.origin.rank, match.origin.task)
        if match.is_recovered:
            when = "earlier, and the job continued"
        elif self.first:
            when = "also"
        else:
            when = "with no progress after it"
        name = _describe_origin(origin)
        prefix = f"{when} ({name}): " if name else f"{when}: "
        if not match.signature.cause:
            fix = "This matches no known signature. If the job did not do what it should, start from the lines above."
            return Finding(
                _known([origin.node]),
                "warning",
                "unknown",
                prefix + match.text.strip(),
                fix,
                match.evidence,
                prefix=prefix,
            )
        return self._finding(match, [match.values.get("host") or origin.node], prefix=prefix, severity="warning")


def describe_exit(code: int) -> str:
    if code - 128 in signal.valid_signals() and code < 160:
        return f"was ended by {signal.Signals(code - 128).name}"
    return f"exited with code {code}"


def _weakness(match: Match) -> int:
    """How poor an explanation of another line's error this is: a known error is the best, and a mere fact the worst."""
    if match.signature.role == "context":
        return 3
    if match.is_warning and not match.is_background:
        return 2
    return 1 if match.signature.role == "reason" else 0


def _known(nodes: Iterable[str]) -> list[str]:
    """The nodes without duplicates, and without the "" that stands for an unknown one."""
    return [node for node in dict.fromkeys(nodes) if node]


def _describe_origin(origin: LogSource) -> str:
    """`rank 3 on node2`, or as much of that as is known."""
    parts = []
    if origin.rank is not None:
        parts.append(f"rank {origin.rank}")
    elif origin.task is not None:
        parts.append(f"task {origin.task}")
    if origin.node:
        parts.append(origin.node)
    return " on ".join(parts)


def _describe_ranks(ranks: Sequence[int], nodes: Iterable[str]) -> str:
    """`ranks 2, 3 on node2`, or as much of that as is known."""
    parts = []
    if ranks:
        parts.append(f"{inflect(len(ranks), 'rank')} {list_some(ranks, 8)}")
    if named := _known(nodes):
        parts.append(list_some(named, 8))
    return " on ".join(parts)
