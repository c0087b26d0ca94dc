"""What a bootstrap prints in a pipe."""

import json

import pytest

from provision.cli.folding import Row, RowGrouper
from provision.cli.report import Report
from provision.events import Progress, Result, SudoRefusal, Summary, Totals

NODES = ("node1", "node2", "node3")
REFUSAL = SudoRefusal("node1", "", "", "unreachable", "sudo needs a password for ops", "Give it.")


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_like_results_are_folded_and_each_row_has_its_message(capsys):
    with Report(as_json=False, check=False, diff=False) as report:
        for node in NODES:
            report(Progress(node, "connecting"))
        for node in NODES:
            report(Result(node, "hosts", "/etc/hosts", "changed", "update"))
            report(Result(node, "workspace", "", "warning", "it has no GPU:\nmore"))
    assert rows(capsys.readouterr().out) == [
        "node[1-3] changed hosts: /etc/hosts: update",
        "node[1-3] warning workspace: it has no GPU",
    ]


def test_a_row_waits_for_a_slow_node_only_so_long():
    folder, row = RowGrouper(hold_seconds=5), Row("changed", "x")
    folder.add("node1", row, now=0)
    folder.add("node2", row, now=4)
    assert folder.take_ready(NODES, now=4.9) == []
    assert [group.nodes for group in folder.take_ready(NODES, now=5)] == [{"node1", "node2"}]
    for node in NODES:
        folder.add(node, row, now=6)
    assert [group.nodes for group in folder.take_ready(NODES, now=6)] == [set(NODES)]


def test_ctrl_c_loses_nothing(capsys):
    report = Report(as_json=False, check=False, diff=False)

    def interrupted():
        with report:
            report(Progress("node3", "connecting"))
            report(Result("node1", "docker", "", "failed", "no space", "Free some."))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    report(Result("node2", "hosts", "", "changed", "update"))
    out, err = capsys.readouterr()
    assert rows(out) == ["node1 failed docker: no space", "node2 changed hosts: update"]
    assert "Next: Free some." in err


def test_a_sudo_refusal_is_named_in_text(capsys):
    with Report(as_json=False, check=False, diff=False) as report:
        report(REFUSAL)
    report.finish(Summary({"node1": Totals(unreachable=True)}, False, 1, 0), "")
    text = "".join(capsys.readouterr())
    assert "unreachable" not in text
    assert text.count("sudo refused") == 3


def test_a_sudo_refusal_is_unreachable_in_json(capsys):
    with Report(as_json=True, check=False, diff=False) as report:
        report(REFUSAL)
    event = json.loads(capsys.readouterr().out)
    assert (event["event"], event["status"]) == ("result", "unreachable")
