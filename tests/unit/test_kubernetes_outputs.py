"""An --output on Kubernetes has one live job, and stays on the node whose disk has it."""

import json
import time
from pathlib import Path
from unittest.mock import Mock

import pytest

from provision.jobs.kubernetes import follow, manage, outputs, train
from provision.jobs.kubernetes.build_spec import build_job
from provision.jobs.kubernetes.client import Choice
from provision.jobs.kubernetes.manifest import manifest
from provision.jobs.kubernetes.pending_reasons import pending_reasons
from provision.jobs.kubernetes.status import find_jobs
from provision.jobs.request import read_request
from provision.shared.disk import record_text
from provision.shared.errors import GpufabError
from provision.shared.kubernetes_jobs import JOB_LABEL, NODES, RECORD
from tests.unit.test_kubernetes_records import FIELDS, holder
from tests.unit.test_kubernetes_runs import pod
from tests.unit.test_render import IMAGE

CLAIM = "volumes=[{mount: /data, claim: data}]"


class Cluster:
    """Stands in for the client, with the API's objects in a list."""

    is_own, choice, scope = False, Choice(namespace="team"), list

    def __init__(self):
        self.items = []

    def user(self):
        return "ann"

    def max_seconds(self):
        return 0

    def get(self, what, *flags):
        kinds = {"configmaps": ["ConfigMap"], "nodes": []}.get(what, ["Job", "Pod"])
        selector = "".join(flags).removeprefix("--selector=")
        label = selector.partition("=")[0].partition(" ")[0]
        return [item for item in self.items if item["kind"] in kinds and label in item["metadata"]["labels"]]

    def run(self, verb, *words, feed=""):
        if verb == "apply":
            self.items.append(json.loads(feed))
        elif verb == "annotate":
            self.items[0]["metadata"]["annotations"].update([words[-1].split("=", 1)])
        elif verb == "delete":
            self.items = [item for item in self.items if JOB_LABEL not in item["metadata"]["labels"]]

    def add(self, job, nodes=("node1",), has_ended=True, phase="Failed"):
        record = holder(job.id, manifest(job)[0]["metadata"]["annotations"])
        workload = {"kind": "Job", "metadata": record["metadata"] | {"annotations": {}}, "spec": {}}
        workload["status"] = {"conditions": [{"type": "Failed", "status": str(has_ended)}]}
        self.items += [record, workload]
        for index, node in enumerate(nodes):
            raw = pod(f"p{index}", phase=phase).raw
            labels = {JOB_LABEL: job.id, "batch.kubernetes.io/job-completion-index": str(index)}
            raw["metadata"] |= {"namespace": "team", "labels": labels}
            raw["spec"]["nodeName"] = node
            self.items.append({"kind": "Pod", **raw})

    def build(self, *sets, skips=False, **flags):
        flags = {"np": "2", "image": IMAGE, "output": "sweep/a", "mounts": ["/disk"], **flags}
        request = read_request(flags, None, ["gpus=false", *sets])
        return build_job(request, None, self, Path.cwd(), Mock(), "must", skips)


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Cluster()


@pytest.mark.parametrize(("has_ended", "phase"), [(False, "Pending"), (True, "Running")])
def test_a_second_job_is_refused_while_the_first_may_write(cluster, has_ended, phase):
    first = cluster.build(CLAIM)
    cluster.add(first, has_ended=has_ended, phase=phase)
    with pytest.raises(GpufabError, match=f"in use by job {first.id}"):
        outputs.require_exclusive(cluster, cluster.build(CLAIM.replace("/data", "/elsewhere")))
    for job in (first, cluster.build(CLAIM, output="b"), cluster.build(CLAIM.replace("claim: data", "claim: other"))):
        outputs.require_exclusive(cluster, job)


def test_an_output_may_follow_that_of_an_earlier_release_but_not_contain_it(cluster):
    record = {"id": "j", **FIELDS, "outputs": "/data/outputs/sweep/a", "outputs_last": True}
    cluster.items.append(holder("j", {RECORD: record_text(record)}))
    cluster.items[0]["metadata"]["creationTimestamp"] = "2020-01-01T00:00:00Z"
    for name in ("sweep/a", "sweep/ab"):
        outputs.require_exclusive(cluster, cluster.build(CLAIM, output=name))
    for name in ("sweep", "sweep/a/b"):
        with pytest.raises(GpufabError, match=r"the output sweep/a\n"):
            outputs.require_exclusive(cluster, cluster.build(CLAIM, output=name))


def test_a_job_that_is_submitted_at_the_same_moment_is_seen_before_the_workload_is_made(cluster):
    job, rival = cluster.build(CLAIM), cluster.build(CLAIM)
    record = holder(rival.id, manifest(rival)[0]["metadata"]["annotations"])
    record["metadata"]["creationTimestamp"] = time.strftime("%FT%TZ", time.gmtime())
    cluster.create = Mock(side_effect=lambda *_: cluster.items.append(record))
    with pytest.raises(GpufabError, match="in use"):
        train.submit(cluster, job, manifest(job), {})
    assert cluster.create.call_count == 1


def test_a_rerun_stays_on_the_node_of_its_output_also_after_its_pods_and_its_job_are_gone(cluster):
    cluster.add(cluster.build(), ["node2"])
    assert (cluster.build().hosts, cluster.build(output="b").hosts, cluster.build(CLAIM).hosts) == (["node2"], (), ())
    follow.record_nodes(cluster, *find_jobs(cluster))
    cluster.items.pop()
    assert cluster.build().hosts == ["node2"]
    manage.prune(cluster, Mock(check=False))
    assert (find_jobs(cluster), cluster.build().hosts, cluster.build(skips=True).hosts) == ([], ["node2"], ())
    with pytest.raises(GpufabError, match="on the disk of node2, and the job asks for other nodes"):
        cluster.build(nodes="2")


def test_an_output_on_several_disks_is_refused(cluster):
    cluster.add(cluster.build(), ["node1", "node2"])
    with pytest.raises(GpufabError, match="on the disks of node1, node2"):
        cluster.build()
    assert not cluster.build(skips=True).hosts


@pytest.mark.parametrize(("first", "skips", "ends"), [("node2", False, 1), ("node1", False, 0), ("node2", True, 0)])
def test_a_pod_that_is_replaced_on_another_node_ends_the_job(cluster, first, skips, ends):
    cluster.add(cluster.build(skips=skips, np="1"), has_ended=False, phase="Running")
    cluster.items[0]["metadata"]["annotations"][NODES] = f"0={first}"
    reasons = list(pending_reasons(*find_jobs(cluster), ()))
    assert [(reason.key, reason.tolerated_seconds) for reason in reasons] == [("moved p0", 0)] * ends


def test_the_new_node_of_a_moved_pod_has_no_outputs(cluster):
    cluster.add(cluster.build(np="1"), has_ended=False, phase="Running")
    cluster.items[0]["metadata"]["annotations"][NODES] = "0=node2"
    assert [job.nodes for job in find_jobs(cluster)] == [["node2"]]


def test_a_job_that_failed_with_nobody_attached_names_its_moved_pod(cluster):
    cluster.add(cluster.build(np="1"))
    cluster.items[0]["metadata"]["annotations"][NODES] = "0=node2"
    (job,) = find_jobs(cluster)
    assert (job.outcome.code, job.outcome.message.endswith("on the disk of node2")) == (1, True)
