"""Running one command on many nodes, and grouping identical answers."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from provision.config.access import Access
from provision.shared.errors import InputError
from provision.shared.fan_out import on_each
from provision.shared.text import list_some
from provision.ssh import UnreachableError
from provision.ssh.command import execute
from provision.ssh.fleet import Fleet

_MAX_LINE_BYTES = 1 << 16


@dataclass(frozen=True)
class Answer:
    """`exit_code` is None if the command was not started or was not seen to exit; `error` then says why."""

    nodes: Sequence[str]
    exit_code: int | None
    output: str = ""
    error: str = ""
    fix: str = ""
    digest: str = ""


def run_on(
    fleet: Fleet,
    access: Access,
    names: Sequence[str],
    command: str,
    as_root: bool,
    seconds: int | None,
    on_answer: Callable[[Answer], None],
    *,
    serial: int | None = None,
    on_line: Callable[[str, str], None] | None = None,
) -> None:
    """`serial` nodes run at a time, until the command fails on one. `on_line` gets a node's name and a line."""
    if not command.strip():
        raise InputError("the command is empty", "Give one, as in `gpufab run -- uptime`.")
    connector = fleet.connector(access)

    def run(name: str) -> bool:
        lines = _Lines(functools.partial(on_line, name)) if on_line else None
        on_output = lines.add if lines else lambda _: None
        try:
            result = execute(connector, name, fleet.logins[name], command, as_root, seconds, on_output)
        except UnreachableError as error:
            on_answer(Answer([name], None, error=error.cause, fix=error.fix))
            return False
        if lines:
            lines.flush()
        on_answer(Answer([name], result.code, output=result.output, error=result.error, digest=result.digest))
        return result.code == 0

    size = serial or len(names)
    for start in range(0, len(names), size):
        batch = names[start : start + size]
        succeeded, _ = on_each(batch, run)
        if failed := [name for name in batch if not succeeded.get(name)]:
            for name in names[start + size :]:
                on_answer(Answer([name], None, error=f"not run, because it failed on {list_some(failed)}"))
            return


class _Lines:
    """Cuts output into lines. A carriage return ends one too, so that a progress bar shows."""

    def __init__(self, on_line: Callable[[str], None]) -> None:
        self._on_line = on_line
        self._rest = b""

    def add(self, data: bytes) -> None:
        lines = (self._rest + data).splitlines(keepends=True)
        # A last \r may be half of \r\n.
        is_partial = lines and not lines[-1].endswith(b"\n") and len(lines[-1]) < _MAX_LINE_BYTES
        self._rest = lines.pop() if is_partial else b""
        for line in lines:
            self._on_line(line.rstrip(b"\r\n").decode(errors="replace"))

    def flush(self) -> None:
        if self._rest:
            self.add(b"\n")


def group_answers(names: Sequence[str], answers: Mapping[str, Answer]) -> list[Answer]:
    """Group identical answers, larger groups first. Failures come last, where they stay on the screen."""
    nodes_by_answer: dict[Answer, list[str]] = {}
    for name in names:
        answer = answers.get(name) or Answer([name], None, error="interrupted")
        nodes_by_answer.setdefault(replace(answer, nodes=()), []).append(name)
    groups = [replace(answer, nodes=nodes) for answer, nodes in nodes_by_answer.items()]
    return sorted(groups, key=lambda group: (group.exit_code != 0, -len(group.nodes)))
