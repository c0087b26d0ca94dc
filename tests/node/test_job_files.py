"""Logs, tickets and terms on a node, and the masking of secrets in a rank's output."""

import importlib.util
import random
from pathlib import Path

import pytest

from provision.node.jobs import logs, store, tickets
from provision.node.jobs.local_node import THIS_NODE
from provision.shared import paths
from provision.shared.errors import Superseded


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "JOBS", str(tmp_path / "jobs"))
    monkeypatch.setattr(paths, "RUNTIME", str(tmp_path / "run"))
    monkeypatch.setattr(tickets, "QUEUE", str(tmp_path / "queue.json"))
    monkeypatch.setattr(tickets, "_RENEWED", str(tmp_path / "renewed.json"))


def read_all(offsets, finished):
    lines = []
    while pieces := logs.read("j", offsets, [], finished):
        for piece in pieces:
            offsets[piece["name"]] = piece["offset"]
            lines += piece["lines"]
    return lines


def test_a_log_is_read_in_whole_lines_however_it_was_written(tmp_path):
    path = tmp_path / "jobs/j/logs/1/rank-0.log"
    path.parent.mkdir(parents=True)
    data, chance, offsets, lines = "é one\r\n\n10%\r20%\r\nlast".encode() * 40, random.Random(1), {}, []
    with path.open("wb", buffering=0) as file:
        while file.tell() < len(data):
            file.write(data[file.tell() :][: chance.randint(1, 9)])
            lines += read_all(offsets, finished=0)
    assert lines + read_all(offsets, finished=1) == ["é one", "", "20%", *["lasté one", "", "20%"] * 39, "last"]


def test_a_lower_term_is_refused_and_an_older_record_ignored():
    def record(term, revision):
        return {"spec": {"id": "j"}, "term": term, "revision": revision}

    store.save(record([1, "b"], 5), THIS_NODE)
    store.save(record([1, "b"], 4), THIS_NODE)
    assert store.record("j")["revision"] == 5
    store.admit("j", [2, "a"], THIS_NODE)
    with pytest.raises(Superseded):
        store.save(record([1, "b"], 6), THIS_NODE)


def ticket(job, **fields):
    return {"job": job, "term": [1, "a"], "seconds": 10, "number": None, **fields}


def test_a_replaced_coordinator_does_not_change_its_successors_ticket():
    def renew(term, nodes):
        return tickets.renew([ticket("j", term=[term, "a"], nodes=nodes)], THIS_NODE)[0]["nodes"]

    assert [renew(1, ["n1"]), renew(2, ["n2"]), renew(1, []), renew(2, ["n3"])] == [["n1"], ["n2"], ["n2"], ["n3"]]


def test_tickets_keep_their_order_and_expire_unless_renewed(monkeypatch):
    def renew(job, now):
        monkeypatch.setattr(THIS_NODE.clock, "boot_time", lambda: now)
        return [one["number"] for one in tickets.renew([ticket(job)], THIS_NODE)]

    assert [renew("a", 0), renew("b", 1), renew("a", 2), renew("b", 9)] == [[1], [1, 2], [1, 2], [1, 2]]
    assert [renew("b", 13), renew("a", 14)] == [[2], [2, 3]]


def test_a_copied_ticket_counts_as_renewed_here_only_while_its_job_renews_it(monkeypatch):
    def renewed_here(now):
        monkeypatch.setattr(THIS_NODE.clock, "boot_time", lambda: now)
        return [one["job"] for one in tickets.renewed_here(THIS_NODE)]

    copies = [ticket(job, number=number) for number, job in enumerate("ab", 1)]
    tickets.keep_copies(copies, THIS_NODE)
    assert renewed_here(0) == []
    tickets.renew(copies[1:], THIS_NODE)
    tickets.keep_copies(copies, THIS_NODE)
    assert [renewed_here(9), renewed_here(500)] == [["b"], []]
    assert tickets.waiting(THIS_NODE) == copies


def test_secrets_are_masked_wherever_the_stream_is_cut():
    module = importlib.util.spec_from_file_location(
        "rank", Path(paths.__file__).parents[1] / "entrypoints/job/streams.py"
    )
    rank = importlib.util.module_from_spec(module)
    module.loader.exec_module(rank)
    text, chance = b"abab.ababab s3cret s3cret-long s3cre", random.Random(2)
    for _ in range(200):
        cuts = sorted(chance.sample(range(len(text)), 6))
        chunks = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None])]
        assert b"".join(rank.masked(chunks, [b"abab", b"s3cret", b"s3cret-long", b"."])) == b"***.***ab *** *** s3cre"


def test_a_bar_is_read_at_once_and_only_once_and_then_as_its_finished_line(tmp_path):
    path = tmp_path / "jobs/j/logs/1/rank-0.log"
    path.parent.mkdir(parents=True)
    offsets = {}

    def after(data):
        with path.open("ab") as file:
            file.write(data)
        pieces = logs.read("j", offsets, [], 0)
        offsets.update({piece["name"]: piece["offset"] for piece in pieces})
        return [(piece["lines"], piece["bar"]) for piece in pieces]

    assert after(b"start\n\r1%\r2%") == [(["start"], "2%")]
    assert after(b"") == []
    assert after(b"\r3%") == [([], "3%")]
    assert after(b"\n") == [(["3%"], "")]
    assert after(b"\rinner 1\x1b[A") == [([], "inner 1\x1b[A")]  # tqdm's second bar
    assert after(b"\n\rinner 2\x1b[A\n") == [([], "inner 2")]
    assert after(b"\r" + b"x" * 5000) == [([], "")]  # too long for a bar
    assert after(b"y\n") == [(["x" * 5000 + "y"], "")]
