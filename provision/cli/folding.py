"""Holding rows of output back for a moment, so that equal ones from several nodes are shown once."""

from collections import deque
from collections.abc import Collection
from typing import NamedTuple


class Row(NamedTuple):
    status: str
    text: str
    diff: str = ""


class Group(NamedTuple):
    row: Row
    nodes: set[str]
    due: float


class RowGrouper:
    """Groups equal rows, and releases the groups in the order in which they were created."""

    def __init__(self, hold_seconds: float) -> None:
        self._hold_seconds = hold_seconds
        self._groups: deque[Group] = deque()
        self._by_row: dict[Row, list[Group]] = {}

    def add(self, node: str, row: Row, now: float) -> None:
        groups = self._by_row.setdefault(row, [])
        for group in groups:
            if node not in group.nodes:
                group.nodes.add(node)
                return
        groups.append(Group(row, {node}, now + self._hold_seconds))
        self._groups.append(groups[-1])

    def take_ready(self, nodes: Collection[str], now: float) -> list[Group]:
        """The leading groups that all of `nodes` are in, or that have waited long enough."""
        ready = []
        while self._groups and (self._groups[0].due <= now or self._groups[0].nodes.issuperset(nodes)):
            ready.append(self._take_first())
        return ready

    def take_all(self) -> list[Group]:
        return [self._take_first() for _ in range(len(self._groups))]

    def _take_first(self) -> Group:
        group = self._groups.popleft()
        del self._by_row[group.row][0]
        if not self._by_row[group.row]:
            del self._by_row[group.row]
        return group
