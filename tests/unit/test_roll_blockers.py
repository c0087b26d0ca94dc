"""Which jobs and pods keep `upgrade` and `reboot` from which nodes."""

import dataclasses
import json
from pathlib import Path

import pytest

from provision.maintenance import blockers
from provision.maintenance.blockers import Batch
from provision.maintenance.kubernetes import Kubernetes, Pod
from provision.shared.jobs.record import Attempt, Outcome, Part, Record

NODES = ["n1", "n2", "n3", "n4"]
SPEC = Record.parse(json.loads((Path(__file__).parent / "formats/record-1.json").read_text())).spec
IDLE = {"statuses": {}, "claims": [], "slurm_jobs": [], "others": [], "inhibitors": []}


def record(on=(), witnessed=False, spec=None, **fields):
    attempts = [Attempt(1, 0, [Part(name, 0, 1, [], []) for name in on], witnessed)] if on else []
    job_spec = dataclasses.replace(SPEC, **{"secrets": [], **(spec or {})})
    return Record(job_spec, (1, "a"), on[0] if on else "n1", NODES[:3], 0, 0, attempts=attempts, **fields)


def reports(job, alive, ready=()):
    """The first of the nodes on which it is `alive` has its coordinator."""

    def status(name):
        standby = "ready" if name in ready else ""
        return {"record": job.raw(), "leading": name in alive[:1], "alive": name in alive, "standby": standby}

    return {name: IDLE | {"statuses": {job.spec.id: status(name)}} for name in NODES}


def blocks(cluster, *names, is_reboot=True, services=()):
    return bool(blockers.find(Batch(names, services), cluster, [], [], is_reboot))


def test_a_running_job_blocks_its_nodes_and_every_server():
    cluster = reports(record(["n2", "n4"]), ["n2", "n4"])
    assert [blocks(cluster, name) for name in NODES] == [False, True, False, True]
    assert blocks(cluster, "n1", is_reboot=False, services=["n1 has the registry"])


def test_a_job_on_one_node_keeps_most_of_its_witnesses():
    job = record(["n3"], witnessed=True)
    cluster = reports(job, ["n3", "n1", "n2"])
    assert not blocks(cluster, "n1")
    assert blocks(cluster, "n1", "n2")
    assert not blocks(cluster, "n1", "n2", is_reboot=False)
    assert blocks(reports(job, ["n3", "n2"]), "n2"), "n1 is back, but has no lease yet"


def test_a_queued_job_blocks_nothing_unless_a_reboot_would_lose_its_secrets():
    queued = {"ticket": 1, "waiting_for": "slots"}
    assert not blocks(reports(record(**queued), ["n1"], ready=["n1"]), "n1", services=["n1 has the registry"])
    with_secrets = record(spec={"secrets": ["TOKEN"]}, **queued)
    assert not blocks(reports(with_secrets, ["n1"], ready=["n1", "n2"]), "n1")
    assert blocks(reports(with_secrets, ["n1"], ready=["n1", "n2"]), "n1", "n2")


@pytest.mark.parametrize("job", [record(), record(["n2"], preparing="copying its outputs to n2")])
def test_a_job_that_is_starting_may_need_any_node(job):
    assert blocks(reports(job, [job.lead]), "n4")


def test_an_ended_job_blocks_only_while_its_on_end_command_runs():
    job = record(["n2"], outcome=Outcome("succeeded", 0))
    assert [blocks(reports(job, ["n2"]), name) for name in ("n1", "n2")] == [False, True]


def test_a_lost_job_blocks_a_server_only_if_it_may_be_running_out_of_sight():
    cluster = reports(record(["n4"]), [])
    assert not blocks(cluster, "n1", "n4", services=["n1 has the registry"])
    del cluster["n4"]
    assert blocks(cluster, "n1", services=["n1 has the registry"])


def test_slurm_jobs_pods_and_other_work():
    cluster = {"n1": IDLE | {"inhibitors": ["backup"]}, "n2": IDLE | {"slurm_jobs": ["Slurm job 7"], "others": ["x"]}}
    pods = [Pod("trainer", "n2", is_job=True), Pod("web", "n2", is_job=False)]

    def found(batch, is_reboot=False):
        return {one.text: one.is_job for one in blockers.find(batch, cluster, ["n3"], pods, is_reboot)}

    assert found(Batch(["n1"])) == {}
    assert found(Batch(["n1"]), is_reboot=True) == {"the shutdown inhibitor backup": False}
    assert found(Batch(["n2"])) == {"Slurm job 7": True, "trainer": True, "web": False, "x": False}
    server = Batch(["n1"], ["n1 exports /data"], has_exports=True)
    assert found(server) == {"Slurm job 7": True, "trainer": True, "any job on n3, which does not answer": False}


@pytest.mark.parametrize(
    ("spec", "is_movable"),
    [({}, True), ({"max_restarts": 0}, False), ({"secrets": ["TOKEN"]}, False), ({"entry": "shell"}, False)],
)
def test_only_a_job_that_can_resume_without_its_owner_is_moved(spec, is_movable):
    assert (not blockers.why_not_movable(record(["n1"], spec={"max_restarts": 1, **spec}))) == is_movable


def test_pods_that_belong_to_the_node_or_to_the_cluster_are_not_waited_for():
    def pod(name, owner="", namespace="default", node="gpu-1"):
        owners = {"ownerReferences": [{"kind": owner}]} if owner else {}
        return {
            "metadata": {"name": name, "namespace": namespace, **owners},
            "spec": {"nodeName": node} if node else {},
        }

    items = [pod("a"), pod("b", "Job"), pod("c", "ReplicaSet"), pod("d", "DaemonSet"), pod("e", node="")]
    items.append(pod("f", "ReplicaSet", "kube-system"))
    pods = Kubernetes(lambda _: json.dumps({"items": items}), ["GPU_1"]).pods()
    assert [(one.title[-1], one.node, one.is_job) for one in pods] == [
        ("a", "GPU_1", True),
        ("b", "GPU_1", True),
        ("c", "GPU_1", False),
    ]


def test_only_the_rolls_own_cordons_are_ended():
    specs = {"n1": {"unschedulable": True}, "n2": {}, "n3": {}}
    nodes = {name: {"metadata": {"name": name}, "spec": spec} for name, spec in specs.items()}

    def kubectl(arguments):
        if arguments[0] == "patch":
            node, patch = nodes[arguments[2]], json.loads(arguments[-1].removeprefix("--patch="))
            node["spec"] |= patch["spec"]
            node["metadata"]["annotations"] = {
                key: text for key, text in patch["metadata"]["annotations"].items() if text
            }
        return json.dumps({"items": list(nodes.values())})

    def cordoned():
        return [name for name, spec in specs.items() if spec.get("unschedulable")]

    for _ in range(2):  # as an interrupted run and the next do
        Kubernetes(kubectl, specs).cordon(["n1", "n2", "n4"])
        assert cordoned() == ["n1", "n2"]
    Kubernetes(kubectl, specs).uncordon(NODES)
    assert cordoned() == ["n1"]
