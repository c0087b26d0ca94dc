"""Two blank hosts become a cluster through bootstrap, and every kind of workload really trains on it."""

import json
import random
import re
import signal

import pytest
import yaml

from provision.config.kubernetes import nfs_volume
from provision.lab.layout import SERVER_ADDRESS
from provision.lab.waiting import wait_until
from tests.lab.harness import REPOSITORY, read_until
from tests.lab.kubernetes.cluster import TRAIN, kubectl, needs_crds, objects, ready_nodes
from tests.standins import kubernetes
from tests.standins.stacks import offered

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("no_pod_is_left_running")]

EXAMPLES = REPOSITORY / "examples/kubernetes"
PROJECTS = "/usr/local/python_projects"
PINNED = "registry.invalid/train@sha256:" + "0" * 64
ON_CPUS = ("--set", "gpus=false", "--set", "resources={}", "--image", "train", "--set", "pull_policy=IfNotPresent")
HOLD = """
import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved")))
print("alive")
for _ in range(600):
    time.sleep(1)
"""
FAULTY = """
import os, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
print(sys.argv[1:], os.environ.get("TOKEN"), "attempt", os.environ["GPUFAB_ATTEMPT"])
if dist.get_rank() == 1 and os.environ["GPUFAB_ATTEMPT"] == "1":
    print("FileNotFoundError: [Errno 2] No such file or directory: '/data/missing'")
    os._exit(7)
dist.all_reduce(torch.ones(1))
dist.barrier()
dist.destroy_process_group()
"""


def assert_trained(done, ranks):
    ends = re.findall(rf"(?m)^\[(\w+) rank (\d+)\] rank \2 of {ranks} on \S+: weights (\w+)$", done.out)
    assert sorted(int(rank) for _, rank, _ in ends) == list(range(ranks)), repr(done)
    assert {node for node, *_ in ends} == {"node1", "node2"}
    assert len({weights for *_, weights in ends}) == 1
    losses = [float(loss) for loss in re.findall(r"rank 0\] step \d+ loss (\S+)", done.out)]
    assert losses[-1] < losses[0]


def install(site, stack):
    """Put a stack in every node's project folder, which spares building an image. Returns the flags that find it."""
    variable = f"PYTHONUSERBASE={PROJECTS}/{stack}"
    pip = ["python", "-m", "pip", "install", "--quiet", "--user", "--break-system-packages", "--no-deps"]
    pip += ["--no-cache-dir", "--no-compile", f"--index-url={site.lab.url}/simple", f"--trusted-host={SERVER_ADDRESS}"]
    with offered(site.lab, stack) as requirements:
        for name in site.names:
            site.run("gpufab", "shell", name, "--", "env", variable, *pip, *requirements)
    return "--env", variable


def shared_volume(mount):
    return "--set", f"volumes=[{{mount: {mount}, nfs: 'node1:/shared'}}]"


def test_the_cluster_is_up_and_a_second_run_changes_nothing(site):
    assert ready_nodes(site) == ["node1", "node2"]
    assert wait_until(lambda: objects(site, "pvc")["shared"]["status"]["phase"] == "Bound", seconds=60)
    site.assert_settled()
    site.assert_settled("--check")
    site.run("gpufab", "doctor", "--skip", "speed")


def test_a_job_trains_across_both_nodes_and_leaves_its_outputs_on_the_shared_folder(site):
    done = site.run("fab", "train", "--np", "4", "--backend", "kubernetes", "--kind", "job", "--output", "first")
    assert_trained(done, 4)
    assert "Outputs: /shared/outputs/first" in done.out
    assert site.sh("node1", "ls /shared/outputs/first")
    job = list(site.jobs().values())[-1]
    assert (job["state"], job["backend"], job["np"], job["exit_code"]) == ("succeeded", "kubernetes", 4, 0)
    assert "@sha256:" in job["image"]
    assert_trained(site.run("gpufab", "logs"), 4)


@pytest.mark.promise("kubernetes")
def test_a_rendered_job_trains_by_kubectl_apply_alone(site):
    manifests = site.run("gpufab", "render", "job", "--np", "2", "--per-node", "1", "--set", "name=by-hand")
    assert manifests.err == ""
    kubectl(site, "apply -f -", manifests.out)
    assert_trained(site.run("gpufab", "logs", "-f", "by-hand"), 2)


def test_changed_code_of_several_pieces_reaches_the_pods(site):
    site.write("noise.txt", random.Random(0).randbytes(500_000).hex())
    for word in ("one", "two"):
        script = site.write("changing.py", f"import os; print('{word}', os.path.getsize('noise.txt'))")
        assert f"rank 0] {word} 1000000\n" in site.run(*TRAIN, "--np", "1", "--script", script).out
    (site.folder / "noise.txt").unlink()


def test_the_first_rank_to_fail_gives_the_code_and_the_cause_and_secrets_stay_out_of_sight(site):
    flags = ("--np", "2", "--per-node", "1", "--script", site.write("faulty.py", FAULTY), "--secret", "TOKEN")
    done = site.run(*TRAIN, *flags, "--json", "--", "$(GPUFAB_JOB)", "$$", env={"TOKEN": "hunter22"}, code=7)
    end = done.events[-1]
    assert "['$(GPUFAB_JOB)', '$$'] *** attempt 1" in end["last_lines"]
    assert "hunter22" not in done.text + kubectl(site, "get pods,jobs,configmaps -o json")
    assert not objects(site, f"secrets,configmaps -l gpufab/until-end-of={end['job']}")
    for findings in (end["findings"], site.run("gpufab", "explain", "--json", end["job"]).events[-1]["findings"]):
        assert (findings[0]["kind"], findings[0]["cause"][:9]) == ("missing-file", "rank 1 on")
    assert site.run("gpufab", "logs", end["job"]).out.count("attempt 1") == 2


@pytest.mark.parametrize("launcher", ["torchrun", "env"])
def test_a_crash_is_restarted(site, launcher):
    flags = ("--np", "2", "--per-node", "1", "--script", site.write("faulty.py", FAULTY), "--launcher", launcher)
    assert len(re.findall("attempt [23]", site.run(*TRAIN, *flags, "--max-restarts", "3").out)) >= 2


def test_a_detached_job_is_followed_and_stopped_and_its_logs_outlive_its_pods(site):
    job = site.submit("--backend", "kubernetes", "--np", "4", "--script", site.write("hold.py", HOLD))
    site.await_log(job, "alive", 4)
    assert site.jobs()[job]["state"] == "running"
    site.write("host_vars/node2.yml", "kubernetes_join: false")
    try:
        assert {one["node"] for one in site.bootstrap().results("deferred")} == {"node1", "node2"}
    finally:
        (site.folder / "host_vars/node2.yml").unlink()
    site.bootstrap()
    assert "has stopped" in site.run("gpufab", "stop", job[-6:]).out
    assert site.jobs()[job]["state"] == "stopped"
    assert site.run("gpufab", "logs", job).out.count("saved") == 4
    assert site.run("gpufab", "logs", "-f", job, "--rank", "3", code=130).out.count("saved") == 1
    assert "is on Kubernetes" in site.run("gpufab", "resume", job, code=2).err


def test_ctrl_c_stops_the_job_and_a_hang_up_does_not(site):
    flags = ("--np", "2", "--launcher", "env", "--script", site.write("hold.py", HOLD))
    for ending, code, state in ((signal.SIGINT, 130, "stopped"), (signal.SIGHUP, 143, "running")):
        process = site.start(*TRAIN, *flags)
        read_until(process, "alive", 2)
        process.send_signal(ending)
        assert site.finish(process, code).out.count("saved") == 2 * (state == "stopped")
        job = list(site.jobs().values())[-1]
        assert job["state"] == state
    site.run("gpufab", "stop", job["id"], "--grace", "0")


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (("--set", "resources={cpu: 900}"), "cannot be scheduled: 0/2 nodes are available: 2 Insufficient cpu"),
        (("--image", "node1:5123/absent@sha256:" + "1" * 64), "cannot pull node1:5123/absent.*not found"),
        (("--mount", "/absent", "--set", "start_timeout=3"), "/absent is not a directory"),
        (("--set", "service_account=absent"), 'pods cannot be made.*serviceaccount "absent" not found'),
    ],
)
def test_a_job_that_cannot_start_is_given_up_with_the_reason(site, flags, reason):
    end = site.run(*TRAIN, "--np", "1", "--json", *flags, code=1).events[-1]
    assert re.search(reason, end["message"])
    assert site.run("gpufab", "explain", "--json").events[-1]["findings"] == end["findings"] != []


def test_a_job_bears_a_claim_that_is_slow_to_be_bound_and_names_one_that_never_is(site):
    volume, claim = map(json.dumps, nfs_volume("late", "default", "node1", "/shared"))
    kubectl(site, "create -f -", claim)
    train = (*TRAIN, "--np", "1", "--script", site.write("hi.py", "print('hi')"))
    train += ("--set", "volumes=[{mount: /late, claim: late}]")
    assert "kubectl describe pvc" in site.run(*train, "--set", "start_timeout=3", code=1).err
    process = site.start(*train)
    read_until(process, "has a claim that no volume is bound to")
    kubectl(site, "create -f -", volume)
    assert "] hi" in site.finish(process).out


def test_with_wait_a_job_that_does_not_fit_stays_in_the_queue(site):
    job = site.submit("--backend", "kubernetes", "--np", "1", "--wait", "--set", "resources={cpu: 900}")
    assert (site.jobs()[job]["state"], "Insufficient cpu" in site.jobs()[job]["message"]) == ("waiting", True)
    site.run("gpufab", "stop", job)


def test_any_kubeconfig_serves_without_an_inventory(site, tmp_path):
    path = site.run("gpufab", "kubeconfig", "--json").events[-1]["path"]
    image = site.run("gpufab", "image", "list", "--json").events[-1]["images"][0]["reference"]
    (tmp_path / "hi.py").write_text("print('hi')")
    away = {"cwd": tmp_path, "env": {"PATH": f"{kubernetes.programs()}:/usr/bin:/bin"}}
    flags = ("--kubeconfig", path, "--image", image, "--script", "hi.py", "--np", "2")
    assert "no node of the cluster offers nvidia.com/gpu" in site.run("gpufab", "train", *flags, code=2, **away).err
    assert site.run("gpufab", "train", *flags, "--set", "gpus=false", **away).out.count("] hi") == 2
    assert site.run("gpufab", "logs", "--kubeconfig", path, **away).out.count("] hi") == 2
    script = site.write("look.py", "import os; print(os.listdir())")
    shipped = re.search(r"rank 0\] (.*)", site.run(*TRAIN, "--np", "1", "--script", script).out)[1]
    assert "look.py" in shipped
    assert "kubeconfig" not in shipped


@needs_crds
def test_a_missing_operator_and_one_that_does_nothing_are_named(site):
    assert "has no operator for a TrainJob" in site.run(*TRAIN, "--kind", "trainjob", code=1).err
    idle = site.run(*TRAIN, "--kind", "pytorchjob", "--set", "start_timeout=3", code=1)
    assert "the PyTorchJob controller has made 0 of its 2 pods" in idle.err
    kubectl(site, "delete pytorchjobs --all")


@needs_crds
def test_the_operators_are_installed_with_their_images_from_the_registry(site):
    pods = [*objects(site, "pods -n kubeflow").values(), *objects(site, "pods -n dlrover").values()]
    images = sorted(one["image"] for pod in pods for one in pod["spec"]["containers"])
    assert images == [
        f"node1:5123/kubernetes/{name}" for name in ("dlrover-operator:master", "kubeflow-operator:v1-93c5489")
    ]


@needs_crds
def test_every_kind_and_example_passes_strict_validation_and_so_would_its_pods(site, operators, tmp_path):
    kubectl(site, "create namespace research")
    rich = "labels={a: '1e3', b: 'y'}", "shm_size=1Gi", "run_as='5:5'", "pull_secrets=[a]", "capabilities=[IPC_LOCK]"
    rich = [word for one in (*rich, "volumes=[{mount: /v, nfs: 'a:/b'}]") for word in ("--set", one)]
    kinds = ("job", "pytorchjob", "tfjob", "elasticjob", "trainjob")
    calls = [
        (kind, "--np", "4", "--per-node", "1", "--image", PINNED, "--secret", "S", "--max-restarts", "2", *rich)
        for kind in kinds
    ]
    calls += [
        (yaml.safe_load(path.read_text())["kind"], "--job", path, "--image", PINNED) for path in EXAMPLES.glob("*.yml")
    ]
    for call in calls:
        manifests = site.run("gpufab", "render", *call, "--offline", cwd=tmp_path).out
        kubectl(site, "apply --dry-run=server --validate=strict -f -", manifests)
        for pod in templates(list(yaml.safe_load_all(manifests))[-1]):
            pod = {"apiVersion": "v1", "kind": "Pod", "metadata": pod["metadata"] | {"name": "a"}, "spec": pod["spec"]}
            pod["spec"]["containers"][0].setdefault("image", PINNED)
            kubectl(site, "create --dry-run=server --validate=strict -f -", json.dumps(pod))
    misspelt = site.run(*TRAIN, "--kind", "tfjob", "--set", "patch={spec: {runPolicy: {ttl: 1}}}", code=2)
    assert 'unknown field "ttl"' in misspelt.err


def templates(value):
    if isinstance(value, dict) and "containers" in value.get("spec", ()):
        yield value
    elif isinstance(value, dict | list):
        for one in value.values() if isinstance(value, dict) else value:
            yield from templates(one)


@needs_crds
@pytest.mark.parametrize("kind", ["pytorchjob", "trainjob"])
def test_torchrun_trains_under_an_operators_variables(site, operators, kind):
    assert_trained(site.run(*TRAIN, "--np", "4", "--kind", kind), 4)


@needs_crds
def test_the_lightning_example_trains(site, operators):
    """With the lab's sizes, and a `conda` that only has to be called."""
    site.sh("node1", "mkdir -p /shared/work")
    for name in site.names:
        script = (
            "mkdir -p /home/python_projects/conda/bin; cd /home/python_projects/conda/bin; cat > conda; chmod +x conda"
        )
        site.sh(name, script, "#!/bin/sh\necho 'conda() { echo \"conda $*\"; }'\n")
    flags = ("--np", "4", "--per-node", "2", "--namespace", "default", "--set", "node_selector={}", "--output", "lit")
    flags += ("--mount", "/home/python_projects/conda:/opt/conda", *shared_volume("/data"), *install(site, "lightning"))
    done = site.run(*TRAIN, "--job", EXAMPLES / "lightning.yml", *ON_CPUS, *flags, env={"WANDB_API_KEY": "secret"})
    assert_trained(done, 4)
    assert "conda activate train" in done.out
    assert len(site.sh("node1", "grep -l weights /shared/outputs/lit/*.log").split()) == 2


@needs_crds
def test_the_keras_example_trains_as_a_tfjob_and_as_a_job(site, operators):
    flags = (*ON_CPUS, *shared_volume("/train"), *install(site, "tensorflow"))
    assert_trained(site.run(*TRAIN, "--job", EXAMPLES / "keras.yml", *flags), 2)
    assert_trained(site.run(*TRAIN, "--np", "2", "--launcher", "tf-config", *flags), 2)


@needs_crds
def test_the_dlrover_example_trains_under_dlrovers_real_master(site, operators):
    kubectl(site, "create clusterrolebinding masters --clusterrole cluster-admin --serviceaccount dlrover:default")
    variable = install(site, "dlrover")
    main = {"name": "main", "env": [dict(zip(("name", "value"), variable[1].split("="), strict=True))]}
    main["volumeMounts"] = [{"name": "stack", "mountPath": PROJECTS}]
    master = {"containers": [main], "volumes": [{"name": "stack", "hostPath": {"path": "/home/python_projects"}}]}
    patch = {"spec": {"replicaSpecs": {"dlrover-master": {"template": {"spec": master}}}}}
    flags = ("--np", "4", "--per-node", "2", "--set", "master_image=train", "--set", f"patch={json.dumps(patch)}")
    flags += (*variable, "--setup", 'export PATH="$PYTHONUSERBASE/bin:$PATH"', *shared_volume("/mnt"))
    assert_trained(site.run(*TRAIN, "--job", EXAMPLES / "dlrover.yml", *ON_CPUS, *flags), 4)


def test_a_pod_that_is_replaced_on_another_node_does_not_go_on_without_its_outputs(site):
    script = site.write("marking.py", f"open('ran', 'w').close(){HOLD}")
    flags = ["--backend", "kubernetes", "--np", "1", "--launcher", "env", "--script", script]
    flags += ["--output", "local", "--mount", "/shared:/shared:ro"]  # which leaves the outputs on the node's disk
    job = site.submit(*flags, "--max-restarts", "1")
    site.await_log(job, "alive", 1)
    (node,) = site.jobs()[job]["nodes"]
    kubectl(site, f"cordon {node}")
    try:
        kubectl(site, f"delete pods -A -l gpufab/job={job}")
        site.run("gpufab", "wait", job, code=1)
    finally:
        kubectl(site, f"uncordon {node}")
    for name in site.names:
        files = site.sh(name, "ls /home/python_projects/outputs/local+gpufab/workdir").split()
        assert ("marking.py" in files, "ran" in files) == (True, name == node)
    assert f"on the disk of {node}, so the job runs only there" in site.run("gpufab", "train", *flags, "--dry-run").text


def test_nor_does_one_of_a_manifest_that_nobody_follows(site):
    script = site.write("marking.py", f"open('ran', 'w').close(){HOLD}")
    flags = ["--np", "1", "--launcher", "env", "--script", script, "--max-restarts", "1", "--name", "unattended"]
    rendered = site.run("gpufab", "render", "job", *flags, "--output", "unattended", "--mount", "/shared:/shared:ro")
    kubectl(site, "apply -f -", rendered.out)
    pods = "pods -l job-name=unattended"
    assert wait_until(lambda: objects(site, f"{pods} --field-selector status.phase=Running"), seconds=120)
    node = kubectl(site, f"get {pods} -o jsonpath={{.items[0].spec.nodeName}}")
    site.wait_for(node, "test -e /home/python_projects/outputs/unattended+gpufab/workdir/ran")
    site.sh("node1", "systemctl start --no-block gpufab-health.service")
    kubectl(site, "wait configmap/unattended-nodes --for=create --timeout=120s")
    kubectl(site, f"cordon {node}")
    try:
        kubectl(site, f"delete {pods}")
        kubectl(site, "wait job/unattended --for=condition=Failed --timeout=180s")
    finally:
        kubectl(site, f"uncordon {node}")
    ran = "ls /home/python_projects/outputs/unattended+gpufab/workdir"
    assert [name for name in site.names if "ran" in site.sh(name, f"{ran} || true").split()] == [node]


def test_prune_leaves_only_the_volumes(site):
    site.run("gpufab", "jobs", "prune", "--days", "0", "--force")
    assert wait_until(lambda: not objects(site, "pods,jobs -A -l gpufab/job"), seconds=60)
    assert not objects(site, "configmaps,services,secrets -A -l gpufab/part-of")
    assert "shared" in objects(site, "pvc")


def test_a_node_that_dies_fails_its_job(site):
    process = site.start(*TRAIN, "--np", "4", "--script", site.write("hold.py", HOLD))
    read_until(process, "alive", 4)
    site.lab.power_off("node2")
    try:
        assert "node2 no longer answers the cluster" in site.finish(process, 1).err
    finally:
        site.lab.power_on("node2")
    assert wait_until(lambda: ready_nodes(site) == site.names, seconds=120)


@pytest.mark.parametrize("flags", [(), ("--max-restarts", "1")], ids=["the pod's deadline", "the Job's deadline"])
def test_a_time_limit_stops_a_job_after_its_ranks_have_saved(site, flags):
    site.write("hold.py", HOLD)
    job = ("--backend", "kubernetes", "--cpu", "--launcher", "env", "--script", "hold.py", "--time", "25")
    done = site.run("gpufab", "train", "--json", *job, *flags, "--", "--lr", "0.1", code=124)
    end = done.events[-1]
    assert (end["state"], end["message"]) == ("stopped", "it reached its time limit of 25 s")
    assert [line for event in done.events if event["event"] == "log" for line in event["lines"]].count("saved") == 1
    row = site.jobs()[end["job"]]
    assert (row["state"], row["np"], row["arguments"]) == ("stopped", 1, ["--lr", "0.1"])
    site.run("gpufab", "wait", end["job"], code=124)
    assert "saved" in site.run("gpufab", "logs", end["job"], "--rank", "0", "--tail", "1").out.splitlines()[-1]
