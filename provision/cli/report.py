"""Showing a bootstrap: changes and problems as they come, the rest counted, totals at the end."""

import dataclasses
import sys
import threading
import time
from typing import TYPE_CHECKING

import click

from provision.cli import asking, output
from provision.cli.folding import Group, Row, RowGrouper
from provision.cli.ranges import fold
from provision.events import Event, Notice, Progress, Result, SudoRefusal, Summary, Totals

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live

_COLOURS = {
    "changed": "yellow",
    "skipped": "cyan",
    "unknown": "cyan",
    "deferred": "magenta",
    "warning": "magenta",
}
_PROBLEMS = ("unreachable", "failed", "blocked", "deferred", "warning")
_LIVE_ROWS = 12
_PIPE_QUIET_SECONDS = 15
# How long a row waits for the same row from other nodes. The wait is shorter on a terminal, where someone is watching.
_HOLD_SECONDS_IN_PIPE = 5
_HOLD_SECONDS_ON_TERMINAL = 2
_TICK_SECONDS = 0.25
_MAX_NAMES_WIDTH = 24
_SUDO_REFUSED = "sudo refused"


class Report:
    """Takes events from any thread. On a terminal, the last rows show what each node is doing now."""

    def __init__(self, as_json: bool, check: bool, diff: bool) -> None:
        self._as_json = as_json
        self._check = check
        self._diff = diff
        self._lock = threading.Lock()
        self._activity: dict[str, tuple[Progress, float]] = {}
        self._problems: dict[Result, list[str]] = {}
        self._width = 0
        self._last_line = time.monotonic()
        self._live: Live | None = None
        self._row_grouper = RowGrouper(_HOLD_SECONDS_ON_TERMINAL if sys.stdout.isatty() else _HOLD_SECONDS_IN_PIPE)
        self._nodes: set[str] = set()
        self._refused_by_sudo: set[str] = set()
        self._paused = threading.Event()
        self._paused.set()

    def __enter__(self) -> "Report":
        self.resume(self._check)
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self.pause()
        if error_type:  # `finish` will not be reached
            self.explain()

    def resume(self, check: bool) -> None:
        self._check = check
        self._paused = threading.Event()
        threading.Thread(target=self._show_rows_when_due, args=(self._paused,), daemon=True).start()
        if sys.stdout.isatty() and not self._as_json:
            from rich.live import Live

            self._live = Live(get_renderable=self._live_rows, transient=True, refresh_per_second=8)
            self._live.start()
            asking.displays.add(self._live)

    def pause(self) -> None:
        with self._lock:
            self._paused.set()
            self._show(self._row_grouper.take_all())
            if self._live:
                asking.displays.discard(self._live)
                self._live.stop()
                self._live = None

    def __call__(self, event: Event) -> None:
        if isinstance(event, Result) and event.status == "ok" and not self._as_json:
            return  # most events are these, and every node's thread would queue for the lock
        with self._lock:
            if isinstance(event, Result) and not self._diff:
                event = dataclasses.replace(event, diff="")
            if isinstance(event, Notice):  # it may be about the rows before it
                self._show(self._row_grouper.take_all())
            if self._as_json:
                output.say_event(event)
            elif isinstance(event, Notice) and not event.warning:
                self._say(output.plain(event.message))
            elif isinstance(event, Notice):
                self._say(f"{click.style('warning:', fg='yellow')} {output.plain(event.message)}", err=True)
            elif isinstance(event, Progress):
                self._progress(event)
            elif isinstance(event, Result):
                self._result(event)

    def _say(self, text: str, err: bool = False) -> None:
        self._last_line = time.monotonic()
        if self._live:
            from rich.text import Text

            self._live.console.print(Text.from_ansi(text), soft_wrap=True)
        else:
            output.say(text, err)

    def _show_rows_when_due(self, paused: threading.Event) -> None:
        while not paused.wait(_TICK_SECONDS):
            with self._lock:
                self._show(self._row_grouper.take_ready(self._nodes, time.monotonic()))

    def _show(self, groups: list[Group]) -> None:
        for (status, text, diff), nodes, _ in groups:
            names = fold(sorted(nodes))
            self._width = max(self._width, min(len(names), _MAX_NAMES_WIDTH))
            label = click.style(f"{status:<12}", fg=_COLOURS.get(status.replace("would change", "changed"), "red"))
            self._say(f"{names:<{self._width}}  {label}  {output.plain(text)}")
            for line in output.indent(diff).splitlines():
                self._say(click.style(line, fg={"+": "green", "-": "red"}.get(line[4:5])))

    def _progress(self, event: Progress) -> None:
        if event.doing and event.node not in self._nodes:
            self._nodes.add(event.node)
            self._width = max(self._width, len(event.node))
        before, since = self._activity.get(event.node, (None, 0.0))
        now = time.monotonic()
        if event.doing:
            self._activity[event.node] = (event, since if before and before.doing == event.doing else now)
        else:
            self._activity.pop(event.node, None)
        if event.detail and not self._live and now - self._last_line > _PIPE_QUIET_SECONDS:
            detail = event.detail.strip()[:100]
            self._say(output.plain(f"{event.node:<{self._width}}  {'working':<12}  {event.doing}: {detail}"))

    def _live_rows(self) -> "RenderableType":
        from rich.text import Text

        doing = self._activity.copy()  # a copy, because the display's thread does not hold the lock
        busy = sorted(doing.values(), key=lambda entry: (not entry[0].detail, entry[0].node))
        rows = [
            Text.assemble(
                f"{event.node:<{self._width}}  {time.monotonic() - since:>4.0f} s  {output.plain(event.doing)}  ",
                (output.plain(event.detail), "dim"),
            )
            for event, since in busy[:_LIVE_ROWS]
        ]
        if len(busy) > _LIVE_ROWS:
            rows.append(Text(f"and {len(busy) - _LIVE_ROWS} more nodes"))
        return Text("\n", no_wrap=True, overflow="ellipsis").join(rows)

    def _result(self, result: Result) -> None:
        status = "would change" if self._check and result.status == "changed" else _status_in_words(result)
        message, diff = result.message, result.diff
        if result.status in _PROBLEMS:
            # Show one line now. The full message is shown once, at the end, for all the nodes that share it.
            message = message.partition("\n")[0].rstrip(":")
            diff = ""
            if result.fix or result.status not in ("blocked", "deferred"):
                self._problems.setdefault(dataclasses.replace(result, node=""), []).append(result.node)
        if isinstance(result, SudoRefusal):
            self._refused_by_sudo.add(result.node)
        text = ": ".join(filter(None, (result.role, result.resource, message)))
        self._row_grouper.add(result.node, Row(status, text, diff), time.monotonic())
        if self._paused.is_set():  # a node's thread can outlive a Ctrl-C
            self._show(self._row_grouper.take_all())

    def explain(self) -> None:
        """Print each problem in full, once for all the nodes that share it."""
        with self._lock:
            problems, self._problems = self._problems, {}
        for problem, nodes in sorted(problems.items(), key=lambda pair: _PROBLEMS.index(pair[0].status)):
            where = ": ".join(filter(None, (fold(sorted(set(nodes))), problem.role, problem.resource)))
            heading = click.style(_status_in_words(problem), fg=_COLOURS.get(problem.status, "red"), bold=True)
            fix = f"\n    Next: {output.plain(problem.fix)}" if problem.fix else ""
            output.say(f"\n{heading} {output.plain(where)}\n{output.indent(problem.message)}{fix}", err=True)

    def finish(self, summary: Summary, next_step: str) -> None:
        if self._as_json:
            output.say_event(summary)
            return
        self.explain()
        output.say()
        rows = [(name, *_cells(totals, name in self._refused_by_sudo)) for name, totals in summary.nodes.items()]
        for line in output.table(rows):
            output.say(line)
        done = "Checked, with nothing written," if summary.check else "Done"
        if summary.has_failures:
            done = "Ended with problems"
            next_step = "fix the problems above, and run the same command again"
        hint = f" Next: {next_step}" if next_step else ""
        output.say(f"\n{done} in {summary.seconds:.1f} s.{hint}")


def _status_in_words(result: Result) -> str:
    return _SUDO_REFUSED if isinstance(result, SudoRefusal) else result.status


def _cells(totals: Totals, is_refused_by_sudo: bool) -> tuple[str, ...]:
    counts = {"blocked": totals.blocked, "deferred": totals.deferred, "unknown": totals.unknown}
    notes = [f"{name}={count}" for name, count in counts.items() if count]
    if totals.unreachable:
        notes.append(click.style(_SUDO_REFUSED if is_refused_by_sudo else "unreachable", fg="red"))
    return (
        f"ok={totals.ok}",
        click.style(f"changed={totals.changed}", fg="yellow" if totals.changed else None),
        click.style(f"failed={totals.failed}", fg="red" if totals.failed else None),
        "  ".join(notes),
    )
