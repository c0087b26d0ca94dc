"""`status` and `run`, without a lab."""

import copy
import json
import threading
from pathlib import Path

import click
import pytest

from provision.cli.ranges import fold
from provision.cli.status_view import screen
from provision.config.access import Access
from provision.config.slots import job_host
from provision.engine.deferrals import Deferrals
from provision.events import Result
from provision.jobs.ssh import monitor
from provision.jobs.ssh.monitor import Monitor, Overview
from provision.jobs.ssh.overview import NodeStatus, jobs_of, node_status, unreported_jobs
from provision.node.health import status
from provision.node.system.probes import Probe
from provision.shared.jobs.record import Record
from provision.ssh import UnreachableError
from tests.standins.captures import capture_csv
from tests.unit.test_cli import both_fronts, run, write_inventory  # noqa: F401

ENDED = json.loads((Path(__file__).parent / "formats/record-1.json").read_text())


def report(gpus=8, job="", free=500, **changes):
    cards = status.parse_gpus(capture_csv(None, status._FIELDS, count=gpus))
    claims = [{"job": job, "owner": "ann", "slots": gpus, "gpus": [one["uuid"] for one in cards]}] if job else []
    return {
        "gpus": {"gpus": cards, "gpu_buses": [one["bus"] for one in cards], "driver_error": "", "users": []},
        "jobs": {"job_statuses": {}, "claims": claims, "drain": {}},
        "disks": {"/": {"mount": "/", "size": 1000 << 30, "free": free << 30, "free_inodes": 9}},
        **{"docker": {"state": "running"}, "deferred": {"changes": []}},
        **{"managed": True, "load": 0.5, "cpus": 8, "is_whole": True, **changes},
    }


@pytest.fixture
def node(make_fleet):
    host = job_host(make_fleet().first)
    return lambda name, **changes: node_status(name, host, True, report(**changes))


@pytest.mark.parametrize(("capture", "has_use"), [("h100", True), ("h200-mig", False), ("rtx4080-desktop", True)])
def test_what_real_gpus_say(capture, has_use):
    (gpu,) = status.parse_gpus(capture_csv(capture, status._FIELDS))
    assert gpu["name"].startswith("NVIDIA")
    assert (gpu["use"] is not None, gpu["memory_total"] > 16000) == (has_use, True)


@pytest.mark.parametrize("count", [1, 3, 12, 500])
@pytest.mark.parametrize("height", [5, 12, 23, 49])
def test_any_cluster_fits_on_one_screen_with_its_troubles(node, count, height):
    busy = [node(f"gpu{index}", job=f"j-{index // 4}" * (index > 7)) for index in range(count)]
    nodes = [*busy, node("full", free=10), NodeStatus("dead", "unreachable", ["no route"], "Check it.")]
    lines = list(map(click.unstyle, screen(Overview(nodes, []), height)))
    assert len(lines) <= height
    assert lines[0].startswith(f"Nodes: {count + 1} up, 1 unreachable. GPUs: {min(count, 8) * 8 + 8} of")
    assert height < 12 or {"full: / is 99% full", "dead: no route"} <= set(lines)
    assert len(screen(Overview(nodes, []), None)) > count * 8


def test_a_broken_driver_a_blank_node_and_text_that_would_drive_the_terminal(node, make_fleet):
    cards = {"gpus": [], "gpu_buses": ["0000:1a:00.0"], "users": [], "driver_error": "\x1b[2Jversion mismatch\x1bc"}
    broken = node_status("a", job_host(make_fleet().first), True, {**report(), "gpus": cards})
    blank = node("b", gpus=0, managed=False, docker={"state": "absent"})
    text = click.unstyle("\n".join(screen(Overview([broken, blank], []), 40)))
    assert (
        "a: no working driver for 1 of the 1 NVIDIA GPUs: version mismatch?c\n    Next: The driver was upgraded" in text
    )
    assert "b: not bootstrapped" in text


def test_a_stale_copy_of_an_ended_job_is_not_taken_for_a_lost_job():
    job, stale = ENDED["spec"]["id"], {**copy.deepcopy(ENDED), "outcome": None, "ended": None, "revision": 0}
    behind = {"jobs": {"job_statuses": {job: {"record": stale, "standby": "", "alive": False}}}}
    ended = Record.parse(ENDED)
    empty = {"jobs": {"job_statuses": {}}}
    reports = {"behind": behind, ended.lead: empty, "uninvolved": empty}
    assert [one["state"] for one in jobs_of(reports)] == ["lost"]
    assert unreported_jobs(reports, str) == {ended.lead: {job}}
    assert jobs_of(reports, [ended]) == []


def test_a_node_that_never_answers_is_not_waited_for(make_fleet, monkeypatch):
    class Session:
        def call(self, call, on_event):
            on_event({"type": "status", "report": report()})

        def close(self):
            pass

    def log_in(_, name):
        if name == "node1":
            over.wait()
            raise UnreachableError("no route")
        return Session()

    fleet, over = make_fleet(), threading.Event()
    monkeypatch.setattr(fleet, "log_in", log_in)
    monkeypatch.setattr(monitor, "_FIRST_SECONDS", 1e6)
    with Monitor(fleet, Access(), list(fleet.settings), None, 0) as watching:
        order = [(one.name, one.state) for nodes in watching.gather() for one in nodes]
    over.set()
    assert (sorted(order[:2]), order[2]) == ([("node2", "up"), ("node3", "up")], ("node1", "unreachable"))


def test_a_question_that_hangs_is_not_asked_again():
    asked, over = [], threading.Event()
    probe = Probe(lambda: {"waited": (asked.append(1), over.wait())[1]})
    assert (probe.ask().ask().wait(0), probe.is_overdue(0)) == (None, True)
    over.set()
    assert (probe.wait(600), asked) == ({"waited": True}, [1])


def test_a_node_forgets_a_deferred_change_only_when_its_role_has_gone_through_or_is_gone():
    before = [{"role": role, "resource": "x", "message": "m"} for role in ("done", "left out", "failing", "gone")]
    put_off = Deferrals(lambda _: None)
    put_off(Result("a", "failing", "y", "failed"))
    put_off(Result("a", "done", "new", "deferred", "later"))
    put_off(Result("b", "done", "other", "deferred", "later"))
    after = put_off.updated("a", before, ["done", "failing"], ["done", "left out", "failing"])
    assert [(one["role"], one["resource"]) for one in after] == [("left out", "x"), ("failing", "x"), ("done", "new")]


def test_names_fold_into_ranges():
    assert fold(["n10", "n9", "n08", "n3", "login", "r1-gpu2.lan"]) == "n[3,08-10], login, r1-gpu2.lan"


@both_fronts
def test_a_node_that_refuses_the_connection_and_bad_flags(run, write_inventory, front):  # noqa: F811
    assert "node1  unreachable" in run(f"{front} status", code=1).stdout
    assert json.loads(run(f"{front} status --json", code=1).stdout.splitlines()[-1])["nodes"]["node1"]["fix"]
    (group,) = json.loads(run(f"{front} run --json -- ls -l", code=1).stdout.splitlines()[-1])["groups"]
    assert (group["nodes"], group["exit_code"], "refused" in group["error"]) == (["node1"], None, True)
    assert "goes after --" in run(f"{front} run ls -l", code=2).stderr
    assert "the command is empty" in run(f"{front} run", code=2).stderr


def test_the_size_of_a_nodes_caches(node):
    nodes = [node("a", caches={"bytes": {"ann": 3 << 30, "bob": 1 << 29}}), node("b", caches=None)]
    headings, first, *rest = map(click.unstyle, screen(Overview(nodes, []), None)[2:])
    assert first[headings.index("CACHE") :] == "3.5G"
    assert "3.5G" not in "".join(rest)


def test_a_quarantine_takes_its_slots_and_each_problem_has_its_way_back(node):
    def health(gpu, withheld=False):
        quarantine = {"gpu": gpu, "cause": "Xid 48", "fix": "Release it.", "withheld": withheld}
        return {"quarantines": [quarantine], "problems": [{"cause": "the timer is stopped", "fix": "Start it."}]}

    one_gpu, whole, withheld = (node("a", health=health(*case)) for case in (("0000:1a:00.0",), ("",), ("", True)))
    assert [(one.state, one.free) for one in (one_gpu, whole, withheld)] == [("up", 7), ("quarantined", 0), ("up", 8)]
    assert [gpu.quarantined for gpu in one_gpu.gpus[:2]] == [True, False]
    text = click.unstyle("\n".join(screen(Overview([one_gpu], []), None)))
    assert ("Next: Release it." in text, "Next: Start it." in text) == (True, True)


def test_an_order_counts_until_its_node_has_applied_it_or_a_later_one(make_fleet):
    host, order = job_host(make_fleet().first), {"by": "ann", "reason": "", "since": 5}
    reports = [report(health={"drain_orders": {"applied": applied}}) for applied in (0, 6)]
    assert [node_status("a", host, True, one, order).state for one in reports] == ["drained", "up"]
