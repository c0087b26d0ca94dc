"""Time limits, CPU jobs, nested outputs and many jobs at once, on Kubernetes."""

import json
from unittest.mock import Mock

import pytest

from provision.jobs.kubernetes import follow, limits, logs, manage
from provision.jobs.kubernetes.backend import KubernetesBackend
from provision.jobs.kubernetes.client import Choice, Client, OwnClient
from provision.jobs.kubernetes.status import JOB_LABEL, RECORD, JobStatus, Pod
from provision.shared.errors import GpufabError, InputError
from tests.unit.test_kubernetes_records import FIELDS, holder
from tests.unit.test_render import IMAGE, SIZE, env_of, gpufab, render  # noqa: F401

# ruff: noqa: F811
START = "2026-01-01T00:00:00Z"


def deadlines(objects, title):
    """The workload's own, and those of its pods."""
    spec = objects[title]["spec"]
    own = spec.get("runPolicy", spec).get("activeDeadlineSeconds")
    return own, json.dumps(spec).count('"activeDeadlineSeconds": 14400') - bool(own)


@pytest.mark.parametrize(
    ("title", "flags", "expected"),
    [
        ("Job", "", (None, 1)),
        ("Job", "--max-restarts 1", (None, 1)),
        ("Job", "--max-restarts 1 --launcher env", (14400, 1)),
        ("PyTorchJob", "", (None, 2)),
        ("PyTorchJob", "--max-restarts 1 --launcher env", (14400, 2)),
        ("TFJob", "--per-node 1", (None, 1)),
        ("TrainJob", "", (14400, 0)),
    ],
)
def test_waiting_counts_towards_the_limit_only_where_a_pods_deadline_is_not_enough(render, title, flags, expected):
    words = (title.lower(), *SIZE, "--offline", *flags.split())
    assert deadlines(render(*words, "--time", "4h"), title) == expected
    assert "activeDeadlineSeconds" not in json.dumps(render(*words)[title])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["elasticjob", "--time", "4h"], "cannot obey --time"),
        (["job", "--time", "4h", "--set", "patch={spec: {template: {spec: {activeDeadlineSeconds: null}}}}"], "patch"),
        (["job", "--cpu", "--set", "gpus=true"], "--cpu asks for no GPU"),
        (["job", "--output", "sweep/../a"], "not a plain name"),
    ],
)
def test_what_cannot_be_honoured_is_refused(gpufab, words, cause):
    assert cause in gpufab("render", *words, *SIZE, "--offline", code=2).err


@pytest.mark.parametrize("flags", [["--time", "4h"], ["--cpu"]])
def test_modelarts_takes_neither_flag(gpufab, flags):
    assert flags[0] in gpufab("render", "modelarts", "--script", "train.py", *flags, code=2).err


def test_the_clusters_limit_can_only_be_shortened():
    def limit(requested, setting, cluster):
        settings = Mock(duration=lambda name: setting if name == "train_max_time" else 0)
        return limits.time_limit(requested, settings, cluster, Mock())

    assert [limit(0, 0, 0), limit(0, 0, 60), limit(0, 90, 60), limit(0, 30, 60), limit(9, 0, 60)] == [0, 60, 60, 30, 9]
    with pytest.raises(InputError, match="train_max_time"):
        limit(61, 90, 60)


@pytest.mark.parametrize(
    ("flags", "pods", "per_pod"), [("", 1, 1), ("--np 4", 1, 4), ("--nodes 2", 2, 1), ("--np 4 --per-node 2", 2, 2)]
)
def test_a_cpu_job_asks_for_no_gpu(render, flags, pods, per_pod):
    spec = render("job", "--cpu", "--image", IMAGE, "--offline", *flags.split())["Job"]["spec"]
    (main,) = spec["template"]["spec"]["containers"]
    assert (spec["completions"], "resources" in main, env_of(main)["NVIDIA_VISIBLE_DEVICES"]) == (pods, False, "void")
    assert f"--per-node={per_pod}" in main["command"]


def test_the_record_has_the_masked_arguments_and_the_nested_output(gpufab):
    words = ("--output", "sweep/a", "--json", "--", "--lr", "1", "--api-key", "k" * 20, "x" * 20_000)
    objects = json.loads(gpufab("render", "job", *SIZE, "--offline", *words).out.splitlines()[-1])["objects"]
    record = json.loads(objects[0]["metadata"]["annotations"][RECORD])
    assert record["arguments"] == ["--lr", "1", "--api-key", "***", "..."]
    assert record["outputs"].endswith("/outputs/sweep/a")


def pod(name="p", message="", **status):
    container = {"name": "main", "restartCount": 0, "state": {"terminated": {"exitCode": 0, "message": message}}}
    return Pod(
        {
            "metadata": {"name": name, "uid": name, "labels": {}},
            "spec": {"nodeName": "node1", "containers": [{"name": "main", "command": ["/gpufab/kit/pod.sh"]}]},
            "status": {"phase": "Failed", "startTime": START, "containerStatuses": [container], **status},
        }
    )


def failed(reason, pods=(), **record):
    condition = {"type": "Failed", "status": "True", "reason": reason, "lastTransitionTime": "2026-01-01T04:00:00Z"}
    workload = {"status": {"startTime": START, "conditions": [condition]}}
    record = {"id": "j", **FIELDS, "outputs": "/data/outputs/j", "outputs_last": True, **record}
    return JobStatus(holder("j"), record, workload, pods)


@pytest.mark.parametrize(
    "job",
    [
        failed("DeadlineExceeded", max_seconds=14400),
        failed("BackoffLimitExceeded", [pod(reason="DeadlineExceeded")], max_seconds=14400),
        failed("PyTorchJobFailed", max_seconds=14400, workload_deadline=14400),
    ],
)
def test_a_job_that_reaches_its_limit_has_stopped(job):
    end = follow.job_end(job)
    assert (end.state, end.exit_code, end.message) == ("stopped", 124, "it reached its time limit of 4.0 h")


def test_a_failure_after_a_long_wait_is_not_taken_for_the_limit():
    assert failed("BackoffLimitExceeded", [pod()], max_seconds=60).state == "failed"


@pytest.mark.parametrize(("reports", "is_named"), [([False, False], False), ([False, True], True), ([False], True)])
def test_outputs_are_named_unless_every_pod_says_that_it_left_none(reports, is_named):
    pods = [pod(message=json.dumps({"has_outputs": report})) for report in reports]
    job = failed("BackoffLimitExceeded", pods)
    job.record["pods"] = 2
    assert bool(follow.job_end(job).outputs) == is_named


def test_on_the_inventorys_own_cluster_the_control_node_says_who_is_an_admin(monkeypatch):
    client = OwnClient(Choice(), Mock(), Mock(), "node1")
    monkeypatch.setattr(client, "user", lambda: "bob")
    monkeypatch.setattr(client, "_call", lambda call: call.arguments["user"] != "bob")
    with pytest.raises(GpufabError, match="only an admin can stop it"):
        KubernetesBackend(Mock(), None, client).require_admin("stop it")


def test_the_followers_of_several_jobs_each_get_their_own_lines(monkeypatch):
    client, batches = Client(Choice()), [[], [("a 0", "one"), ("b 0", "two")]]
    monkeypatch.setattr(client, "_call", lambda _: batches.pop())
    assert client.collect(1, ["a"]) == [("a 0", "one")]
    assert client.collect(1, ["b"]) == [("b 0", "two")]


def test_all_jobs_are_told_to_stop_before_any_is_waited_for(monkeypatch):
    halt = Mock()
    monkeypatch.setattr(manage, "halt", halt)
    followers = [Mock(job=Mock(outcome=None)) for _ in range(3)]
    manage.begin_stop(Mock(), followers, 60)
    assert halt.call_count == 3
    assert not any(follower.run.called for follower in followers)


def test_a_tail_has_each_ranks_last_lines():
    lines = [f"2026-01-01T00:00:0{step}.0Z [rank {rank}] step {step}" for step in range(5) for rank in (0, 1)]
    client = Mock(get=lambda *_: [], collect=lambda *_: [("p 0", line) for line in [*lines, None]])
    last = logs.read_last(client, failed("", [pod()]), logs.Reader(client), 2, ranks=[1])
    assert [(log.rank, log.lines) for log in last] == [(1, ["step 3", "step 4"])]
    assert any(flag.startswith("--tail=") for flag in client.stream.call_args.args)


def test_wait_outlasts_an_api_server_that_does_not_answer():
    workload = {"kind": "Job", "metadata": {"namespace": "team", "labels": {JOB_LABEL: "j"}}}
    workload["status"] = {"conditions": [{"type": "Complete", "status": "True"}]}
    down = GpufabError("no answer")
    client, context = Mock(scope=list, get=Mock(side_effect=[down, down, [holder("j")], [workload]])), Mock()
    backend = KubernetesBackend(context, None, client)
    assert [[end.state for end in backend.poll_ends([Mock(id="j")])] for _ in range(3)] == [[], [], ["succeeded"]]
    assert context.warn.call_count == 1
