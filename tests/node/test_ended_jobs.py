"""The index of ended jobs, on a real disk."""

import contextlib
import errno
import json
import os
from pathlib import Path

import pytest

from provision.node.jobs import listing, store
from provision.node.jobs.local_node import LocalNode
from provision.node.jobs.outputs import index
from provision.node.jobs.requests import Requests
from provision.shared import paths
from provision.shared.clock import SYSTEM_CLOCK
from provision.shared.jobs.selection import Selection

OLD_RECORD = json.loads((Path(__file__).parents[1] / "unit/formats/record-1.json").read_text())


class Node(LocalNode):
    """It notes which records are read, and raises `failure` once it has no writes left."""

    def __init__(self):
        super().__init__(SYSTEM_CLOCK)
        self.read_jobs = set()
        self.writes_left = -1
        self.failure = KeyboardInterrupt

    def read_record(self, path, newest_format=1):
        record = super().read_record(path, newest_format)
        if record and path.endswith("/record.json"):
            self.read_jobs.add(record["spec"]["id"])
        return record

    def write_record(self, path, record, **options):
        if path.startswith(paths.JOBS):
            if not self.writes_left:
                raise self.failure
            self.writes_left -= 1
        super().write_record(path, record, **options)


@pytest.fixture
def node(tmp_path, monkeypatch):
    for name in ("STATE", "JOBS", "RUNTIME", "RUNNING_JOBS", "COORDINATED_JOBS"):
        monkeypatch.setattr(paths, name, str(tmp_path / name))
    return Node()


def job_id(number):
    return f"20260101-000000-{number:05x}0"  # all in one file of the index


def record(number, state, revision=1, **spec):
    outcome = {"state": state, "code": 0} if state else None
    fields = {"outcome": outcome, "ended": number if state else None, "submitted": number, "revision": revision}
    return {**OLD_RECORD, **fields, "spec": {**OLD_RECORD["spec"], "id": job_id(number), **spec}}


def store_as_older_release(raw):
    path = Path(paths.job(raw["spec"]["id"]), "record.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(raw))


def selected(node, **fields):
    return sorted(int(job[-6:-1], 16) for job in Requests(None, "", node).select(Selection(**fields)._asdict()))


def test_only_unfinished_records_are_read_once_those_of_older_releases_are_indexed(node):
    store_as_older_release(record(1, "succeeded"))
    store.save(record(2, "failed"), node)
    store.save(record(3, ""), node)
    for expected in ({job_id(1), job_id(3)}, {job_id(3)}):
        node.read_jobs.clear()
        assert selected(node) == [1, 2, 3]
        assert node.read_jobs == expected


def test_a_reader_that_must_not_write_leaves_the_index_alone(node):
    store_as_older_release(record(1, "succeeded"))
    assert listing.headings(node)[job_id(1)].state == "succeeded"
    assert os.listdir(paths.JOBS) == [job_id(1)]


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError(errno.ENOSPC, "full")])
@pytest.mark.parametrize("writes", [0, 1])
@pytest.mark.parametrize(("before", "after"), [("failed", ""), ("", "failed"), ("failed", "succeeded")])
def test_the_listing_agrees_with_the_record_wherever_a_save_is_cut_short(node, before, after, writes, failure):
    store.save(record(1, "stopped"), node)
    store.save(record(2, before), node)
    node.writes_left, node.failure = writes, failure
    with contextlib.suppress(KeyboardInterrupt, OSError):
        store.save(record(2, after, revision=2), node)
    node.writes_left = -1
    for _ in ("before a reboot", "after it"):
        stored_state = (store.record(job_id(2), node)["outcome"] or {}).get("state", "")
        states = {job: heading.state for job, heading in listing.headings(node, updates_index=True).items()}
        assert states == {job_id(1): "stopped", job_id(2): stored_state}
        node.remove_tree(paths.RUNTIME)


def test_a_job_that_an_older_release_has_resumed_is_unfinished(node):
    store.save(record(1, "failed"), node)
    store_as_older_release(record(1, "", revision=2))
    coordinator = Path(paths.COORDINATED_JOBS, job_id(1))
    coordinator.mkdir(parents=True)
    assert selected(node, last=0) == [1]
    coordinator.rmdir()
    assert selected(node, last=0) == [1]


@pytest.mark.parametrize("text", ["{", '{"format": 9}', '{"format": 1, "jobs": {"x": []}}'])
def test_an_unreadable_index_is_rebuilt_and_goes_with_the_last_job(node, text):
    store.save(record(1, "failed"), node)
    Path(paths.JOBS, ".ended-0.json").write_text(text)
    assert selected(node) == [1]
    node.remove_tree(paths.job(job_id(1)))
    assert selected(node) == []
    assert os.listdir(paths.JOBS) == []


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"last": 2}, [1, 4, 5]),
        ({"is_latest_of_each_owner": True}, [1, 3, 5]),
        ({"last": 1, "owners": ["bob"]}, [3]),
        ({"states": ["failed"]}, [1, 2, 5]),
        ({"patterns": ["a*"]}, [1, 2, 3, 4]),
        ({"words": ["a"]}, [1, 3, 4]),
        ({"words": ["a*"], "last": 0}, [1]),
        ({"words": ["a", "000020", "b"]}, [1, 2, 3, 4, 5]),
    ],
)
def test_selections(node, fields, expected):
    jobs = [("", "ann", "a"), ("failed", "ann", "a"), ("stopped", "bob", "a"), ("stopped", "ann", "a")]
    for number, (state, owner, name) in enumerate([*jobs, ("failed", "ann", "b")], 1):
        store.save(record(number, state, owner=owner, name=name), node)
    assert selected(node, **fields) == expected


def test_the_output_of_an_indexed_job_of_the_first_format_is_found(node):
    for number, output in enumerate(["bert", "bert", "other"], 1):
        store_as_older_release(record(number, "succeeded", output=output))
    selected(node)
    path = min(index.paths_of(record(1, "", output="bert")["spec"]))
    assert index.read(path)["job"] == job_id(2)
    assert index.read(f"{path}2") == {}
