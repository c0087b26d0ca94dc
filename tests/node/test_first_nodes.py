"""The timer's record of where pods started."""

import json

import pytest

from provision.node.kubernetes import first_nodes, kubectl
from provision.shared.errors import GpufabError
from provision.shared.kubernetes_jobs import JOB_LABEL, NODES_VOLUME, RECORD


def metadata(job, **more):
    return {"name": job, "namespace": "default", "uid": job, "labels": {JOB_LABEL: job}, **more}


def pod(job):
    containers = [{"name": "main", "command": ["sh", "/gpufab/kit/pod.sh"]}]
    spec = {"nodeName": "node1", "volumes": [{"name": NODES_VOLUME}], "containers": containers}
    return {"metadata": metadata(job), "spec": spec}


def holder(job):
    return {"metadata": metadata(job, annotations={RECORD: json.dumps({"format": 1, "has_local_output": True})})}


def test_a_job_that_cannot_be_recorded_is_reported_and_the_others_are_recorded(monkeypatch):
    objects = {"pods": [pod("a"), pod("b")], "configmaps": [holder("a"), holder("b")]}
    recorded = {}

    def admin(verb, *arguments, feed=""):
        if verb == "apply":
            config_map = json.loads(feed)
            if config_map["metadata"]["name"] == "a-nodes":
                raise GpufabError("exceeded quota")
            recorded[config_map["metadata"]["name"]] = config_map["data"]

    monkeypatch.setattr(kubectl, "get", lambda kind, *_: objects[kind])
    monkeypatch.setattr(kubectl, "admin", admin)
    with pytest.raises(GpufabError, match="default/a: exceeded quota"):
        first_nodes.record()
    assert recorded == {"b-nodes": {"0": "node1"}}
