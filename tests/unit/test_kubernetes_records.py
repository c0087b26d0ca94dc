"""Listing Kubernetes jobs when a record cannot be read."""

from unittest.mock import Mock

import pytest

from provision.jobs.kubernetes import follow, status
from provision.jobs.kubernetes.backend import KubernetesBackend
from provision.jobs.kubernetes.status import JOB_LABEL, OUTCOME, RECORD
from provision.shared.disk import parse_record, record_text
from provision.shared.jobs.record import Outcome

FIELDS = {"kind": "job", "launcher": "torchrun", "owner": "ann", "script": "train.py", "image": "train", "pods": 1}
FIELDS |= {"per_pod": 1, "on_gpus": False, "outputs": ""}


def holder(job, annotations=None):
    metadata = {"name": f"gpufab-{job}", "namespace": "team", "labels": {JOB_LABEL: job}}
    metadata |= {"creationTimestamp": "2026-01-01T00:00:00Z", "uid": f"uid-{job}"}
    metadata["annotations"] = {RECORD: record_text({"id": job, **FIELDS}), **(annotations or {})}
    return {"kind": "ConfigMap", "metadata": metadata}


@pytest.mark.parametrize(
    "damage",
    [
        {RECORD: "{"},
        {RECORD: "[]"},
        {RECORD: record_text({"id": "bad"})},
        {RECORD: record_text({"id": "bad", **FIELDS, "kind": "from-a-later-release"})},
        {RECORD: record_text({"id": "bad", **FIELDS}, 99)},
        {OUTCOME: "stopped"},
        {OUTCOME: record_text({"message": "no state"})},
    ],
)
def test_a_damaged_record_hides_no_other_job_and_is_named_when_asked_for(damage):
    holders = [holder("bad", damage), holder("good")]
    client = Mock(scope=list, get=lambda what, *_: holders if what == "configmaps" else [])
    warnings = []
    backend = KubernetesBackend(Mock(warn=warnings.append), None, client)
    assert [job.id for job in backend.list_jobs()] == ["good"]
    assert len(warnings) == 1
    assert "team/gpufab-bad is damaged" in warnings[0]
    with pytest.raises(status.DamagedRecord) as refusal:
        backend.find("bad")
    assert f"{JOB_LABEL}=bad" in refusal.value.fix


def test_an_outcome_is_stored_with_only_the_fields_that_earlier_releases_read():
    job, client = status.JobStatus(holder("j"), FIELDS, None, []), Mock()
    outcome = Outcome("failed", 1, "no room", "node1", fix="Add a node.", at=5)
    follow.record_outcome(client, job, outcome)
    text = client.run.call_args.args[-1].removeprefix(f"{OUTCOME}=")
    assert set(parse_record(text, "j")) - {"format"} == {"state", "code", "message", "fix", "node", "rank", "at"}
    assert status.JobStatus(holder("j", {OUTCOME: text}), FIELDS, None, []).recorded_outcome == outcome
