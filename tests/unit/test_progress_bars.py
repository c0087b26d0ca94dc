"""Progress bars on a terminal and in a pipe."""

import queue

import pytest

from provision.cli import output, progress_bars
from provision.cli.progress_bars import ProgressBars
from provision.jobs.events import Bar, Detached, Log


def bar(text, rank=0):
    return Bar("node1", rank, text, 1)


def test_a_pipe_gets_the_first_drawing_and_the_finished_line():
    said = []
    bars = ProgressBars(said.append)
    for event in (*(bar(f"{n}%") for n in range(100)), Log("node1", 0, ["100%"], 1), Detached("j")):
        bars.show(event)
    assert [event.lines for event in said[:-1]] == [["0%"], ["100%"]]


def test_a_pipe_gets_the_latest_drawing_after_a_pause_even_if_no_more_come(monkeypatch):
    monkeypatch.setattr(progress_bars, "PAUSE_SECONDS", 0.01)
    said = queue.Queue()
    bars = ProgressBars(said.put)
    bars.show(bar("1%"))
    bars.show(bar("2%"))
    assert [said.get(timeout=60).lines for _ in range(2)] == [["1%"], ["2%"]]


def test_a_bar_that_never_ends_its_line_is_kept_unless_it_was_erased():
    said = []
    bars = ProgressBars(said.append, label=lambda log: "")
    for event in (bar("1%"), bar("2%"), bar("9%", 1), bar("", 1), Detached("j")):
        bars.show(event)
    assert said == [Log("node1", 0, ["2%"], 1), Detached("j")]


@pytest.fixture
def screen(capsys, monkeypatch):
    """The rows of a terminal of 30 columns, after all that has been written to it."""
    monkeypatch.setenv("COLUMNS", "30")
    written = []

    def rows():
        written.append(capsys.readouterr().out)
        return [output.plain(row.rpartition("\r")[2]) for row in "".join(written).split("\n")]

    yield rows
    output.set_live_line()


def test_a_terminal_has_one_live_line_below_all_others(screen):
    bars = ProgressBars(lambda log: output.say(log.lines[0]), label=lambda log: f"[{log.rank}]")
    for event in (bar("1%", 1), bar("1%"), bar("2%"), bar("3%", 1), Log("node1", 2, ["a line"], 1)):
        bars.show(event)
    assert screen() == ["a line", "[0] 2%"]
    bars.show(bar(f"50% |{'#' * 100}| 5/10"))
    assert screen() == ["a line", "[0] 50% |###…##########| 5/10"]
    bars.show(Log("node1", 0, ["100%"], 1))
    assert screen() == ["a line", "100%", "[1] 3%"]
