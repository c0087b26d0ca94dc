"""pod.sh, pod.py and the rank wrapper, really run from a rendered manifest; and the same wrapper as SSH runs it."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
from contextlib import closing

import pytest

from provision.config import shipped
from provision.jobs.kubernetes import status
from provision.lab.waiting import wait_until
from provision.shared import loader
from provision.shared.jobs import stored
from tests.ports import free_port
from tests.standins.pods import Pod
from tests.standins.wheels import write_wheel
from tests.unit.test_jobs import offers, spec  # noqa: F401
from tests.unit.test_render import IMAGE, REPOSITORY, gpufab  # noqa: F401

ON_CPUS = ("--image", IMAGE, "--set", "gpus=false", "--json")
FULL_DISK = "import sys; print('OSError: [Errno 28] No space left on device'); sys.exit(5)"
# As much of torchrun as the wrapper can tell: it starts one rank again and again, and exits with 1 if that never works.
TORCHRUN = """
import os, subprocess, sys
flags = dict(word[2:].split("=", 1) for word in sys.argv[1:] if word.startswith("--"))
place = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "a"}
argv = [os.environ.get("PYTHON_EXEC", sys.executable), sys.argv[-1]]
starts = range(int(flags.get("max_restarts", 0)) + 1)
sys.exit(all(subprocess.call(argv, env={**os.environ, **place}) for _ in starts))
"""


@pytest.fixture
def make_pods(tmp_path_factory):
    made = []

    def make_pods(objects, count, secrets=()):
        port = str(free_port(12))
        for index in range(count):
            number = "JOB_COMPLETION_INDEX" if objects[-1]["kind"] == "Job" else "RANK"
            env = {number: str(index), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "PET_NNODES": "operator's"}
            made.append(Pod(tmp_path_factory.mktemp("pod"), objects, env, dict(secrets)))
        return [pod.start() for pod in made[-count:]]

    yield make_pods
    for pod in made:
        pod.close()


@pytest.fixture
def start(gpufab, make_pods, tmp_path):  # noqa: F811
    """Starts the pods of a job whose project has `program` as train.py."""
    (tmp_path / "torch/distributed").mkdir(parents=True)
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/distributed/run.py").write_text(TORCHRUN)

    def start(program, *flags, pods=1, per_pod=1, kind="job", secrets=()):
        (tmp_path / "train.py").write_text(program)
        size = ("--np", pods * per_pod, "--per-node", per_pod)
        entry = () if {"--command", "--module"} & set(flags) else ("--script", "train.py")
        objects = json.loads(gpufab("render", kind, *ON_CPUS, *size, *entry, *flags).out)["objects"]
        return make_pods(objects, pods, secrets)

    return start


def outcome_of(code, message):
    """As `train` reads the pod's status."""
    container = {"name": "main", "state": {"terminated": {"exitCode": code, "message": message}}}
    placed = {"nodeName": "node1", "containers": [{"name": "main"}]}
    pod = status.Pod({"metadata": {"name": "a"}, "spec": placed, "status": {"containerStatuses": [container]}})
    return pod.failure("torchrun")[1]


def test_the_ranks_of_a_module_get_their_places_their_arguments_and_no_secret_in_their_log(start):
    program = """
import os, sys
print(*map(os.getenv, ["RANK", "WORLD_SIZE", "GPUFAB_ATTEMPT", "TOKEN", "PET_NNODES"]), sys.argv[1:])
"""
    flags = ("--launcher", "env", "--module", "train", "--secret", "TOKEN", "--", "$HOME", "--", "x")
    for index, pod in enumerate(start(program, *flags, pods=2, per_pod=2, secrets={"TOKEN": "hunter22"})):
        code, log = pod.wait()
        wanted = [f"[rank {rank}] {rank} 4 1 *** None ['$HOME', '--', 'x']" for rank in (2 * index, 2 * index + 1)]
        assert (code, sorted(log.splitlines())) == (0, wanted)


def test_a_pod_that_finishes_before_the_first_one_starts_is_not_waited_for(start, tmp_path):
    gate = f'[ "$JOB_COMPLETION_INDEX" = 1 ] || until [ -e {tmp_path}/go ]; do sleep 0.05; done'
    first, second = start("print('done')", "--launcher", "env", "--setup", gate, pods=2)
    second.read_until("done")
    assert wait_until((second.root / "gpufab/run/1.exit").exists, seconds=60)
    (tmp_path / "go").touch()
    assert (first.wait()[0], second.wait()[0]) == (0, 0)


def test_a_variable_of_the_job_wins_over_the_launchers(start):
    (pod,) = start("import os; print(os.environ['WORLD_SIZE'])", "--launcher", "env", "--env", "WORLD_SIZE=9")
    assert pod.wait() == (0, "[rank 0] 9\n")


@pytest.mark.parametrize(("first", "code"), [("node1", 0), ("node2", 127)])
def test_a_pod_starts_only_on_the_node_whose_disk_has_its_outputs(start, first, code):
    (pod,) = start("print('trained')", "--launcher", "env")
    assert pod.wait()[0] == 0
    (pod.root / "gpufab/nodes").mkdir()
    (pod.root / "gpufab/nodes/0").write_text(first)
    found, log = pod.start().wait()
    assert (found, "trained" in log, "on the disk of node2" in log) == (code, not code, bool(code))


def test_a_ray_without_authentication_is_refused(start, tmp_path_factory):
    packages = tmp_path_factory.mktemp("packages")
    (packages / "ray-2.51.1.dist-info").mkdir()
    (packages / "ray-2.51.1.dist-info/METADATA").write_text("Name: ray\nVersion: 2.51.1\n")
    (packages / "ray").touch(0o755)
    setup = f"export PYTHONPATH={packages} PATH=$PATH:{packages}"
    (pod,) = start("print('trained')", "--launcher", "ray", "--setup", setup)
    code, log = pod.wait()
    assert (code, "trained" in log, "this Ray has no authentication" in log) == (127, False, True)


def test_the_first_failure_is_reported_and_a_rank_that_ignores_sigterm_is_not_waited_for(start):
    program = """
import os, signal, sys, time
if os.environ["RANK"] == "0":
    signal.signal(signal.SIGTERM, lambda *_: print("told to stop"))
    open("ready", "w").close()
    for _ in range(600):
        time.sleep(1)
while not os.path.exists("ready"):
    time.sleep(0.01)
sys.exit(7)
"""
    (pod,) = start(program, "--launcher", "env", per_pod=2)
    assert pod.wait() == (7, "[rank 0] told to stop\n")
    outcome = outcome_of(7, pod.termination_message)
    assert (outcome.rank, outcome.message) == (1, "rank 1 on node1 exited with code 7")


def test_a_stopped_pod_lets_its_ranks_save_and_has_not_succeeded(start):
    program = """
import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved")))
print("alive")
for _ in range(600):
    time.sleep(1)
"""
    (pod,) = start(program)
    pod.read_until("alive")
    pod.terminate()
    assert pod.wait() == (143, "[rank 0] saved\n")


def test_a_launcher_restarts_a_rank_that_crashes(start):
    program = "import os, sys; attempt = os.environ['GPUFAB_ATTEMPT']; print(attempt); sys.exit(attempt != '3')"
    (pod,) = start(program, "--max-restarts", "5")
    assert pod.wait() == (0, "[rank 0] 1\n[rank 0] 2\n[rank 0] 3\n")


def test_a_full_disk_ends_a_launcher_that_would_restart_for_ever(start):
    (pod,) = start(FULL_DISK, "--max-restarts", "999999")
    assert pod.wait()[0] == 5
    assert outcome_of(5, pod.termination_message).message.endswith("on a full disk")


@pytest.mark.parametrize(("program", "runs_again"), [(FULL_DISK, False), ("print('x'); raise SystemExit(5)", True)])
def test_a_restarted_container_runs_its_program_again_unless_the_disk_was_full(start, program, runs_again):
    (pod,) = start(program, "--launcher", "env", "--max-restarts", "3")
    pod.wait()
    code, log = pod.start().wait()
    assert (code, "[rank 0]" in log) == (5, runs_again)


def test_a_command_runs_once_in_each_pod_with_the_variables_that_it_has_over_ssh(start):
    line = 'echo "$NODE_RANK/$PET_NNODES $NPROC_PER_NODE ${RANK-none}" $(cat "$GPUFAB_HOSTFILE")'
    pods = start("", "--command", line, "--name", "a", pods=2, per_pod=3, kind="pytorchjob")
    hosts = "a-master-0 slots=3 a-worker-0 slots=3"
    assert [pod.wait() for pod in pods] == [(0, f"{index}/2 3 none {hosts}\n") for index in range(2)]


def test_a_commands_torchrun_has_labelled_ranks_and_their_exit_code(start):
    (pod,) = start(
        "print('mine'); raise SystemExit(9)", "--command", "echo first; python -m torch.distributed.run train.py"
    )
    assert pod.wait() == (9, "first\n[rank 0] mine\n")
    assert outcome_of(9, pod.termination_message).rank == 0


def test_a_command_that_fails_is_named(start):
    (pod,) = start("", "--command", "exit 4")
    assert pod.wait()[0] == 4
    outcome = outcome_of(4, pod.termination_message)
    assert (outcome.rank, outcome.message) == (None, "the command on node1 exited with code 4")


def test_the_termination_message_of_an_earlier_release_is_read():
    outcome = outcome_of(7, '{"rank": 3, "code": 7, "victim": false, "at": 12.5, "attempt": 1}')
    assert (outcome.rank, outcome.at, outcome.message) == (3, 12.5, "rank 3 on node1 exited with code 7")


def test_a_launcher_that_the_image_lacks_is_named(start):
    (pod,) = start("", "--launcher", "deepspeed")
    code, log = pod.wait()
    assert (code, "the image has no deepspeed" in log) == (127, True)


@pytest.mark.parametrize(
    ("wanted", "code", "words"), [("tokens", 0, "[rank 0] 1.5"), ("absent", 127, "not be installed")]
)
def test_requirements_are_installed_before_the_set_up_line(start, tmp_path, wanted, code, words):
    pytest.importorskip("uv")
    write_wheel(tmp_path / "wheels", "tokens", "1.5")
    (tmp_path / "requirements.txt").write_text(f"--no-index\n--find-links wheels\n{wanted}\n")
    flags = ("--launcher", "env", "--requirements", "requirements.txt", "--setup", "python -c 'import tokens'")
    (pod,) = start("import tokens; print(tokens.VERSION)", *flags)
    found, log = pod.wait()
    assert (found, words in log) == (code, True), log


def test_over_ssh_the_same_wrapper_writes_a_log_file_and_a_report(tmp_path):
    for directory in ("kit", "key", "logs", "run"):
        (tmp_path / directory).mkdir()
    for name, text in loader.entrypoints().items():
        (tmp_path / "kit" / name).write_text(text.replace('"/gpufab/', f'"{tmp_path}/'))
    job = {"command": ["-c", FULL_DISK], "env": {}, "each_rank": [], "grace": 1, "ranks": 4, "held_ranks": 0, "gpus": 0}
    (tmp_path / "kit/job.json").write_text(json.dumps({**job, "rdma_ports": None}))
    (tmp_path / "key/secrets.json").write_text('{"secrets": {}}')
    (tmp_path / "key/sources.env").touch()
    # A failed rank waits there for the coordinator to end its container.
    program = "import sys, job_files, rank; job_files.idle = lambda: sys.exit(99); rank.main()"
    env = {**os.environ, "RANK": "3"}
    assert subprocess.call([sys.executable, "-B", "-c", program], cwd=tmp_path / "kit", env=env) == 99
    report = json.loads((tmp_path / "run/3.exit").read_text())
    assert report == {"rank": 3, "code": 5, "victim": False, "disk_full": True, "warning": ""}
    assert "No space left" in (tmp_path / "logs/rank-3.log").read_text()


NEW_LAUNCHER = """
from .base import COMMAND_PROGRAM, Launch, Launcher

def _launches(job):
    first = Launch(["python", COMMAND_PROGRAM, "--driver"], env={"GREETING": f"hello from {job.ranks} ranks"})
    return [first, *(Launch(["sleep", "600"]) for _ in job.nodes[1:])]

LAUNCHER = Launcher(_launches, runs_once=True, has_driver=True)
"""
SSH_PLAN = """
import json, sys
from provision.diagnose.explain.labels import Labels, LogSource
from provision.shared.jobs.offers import Offer
from provision.shared.jobs.placement import Allocation
from provision.shared.jobs.plan import make_plan
from provision.shared.jobs.spec import Host, Spec
assert Labels().split("[node1 greeter] text", LogSource()) == (LogSource("node1"), "text")
spec, offer = json.load(sys.stdin)
node = Offer(**{**offer, "host": Host(**offer["host"])})
print(*make_plan(Spec.parse(spec), 1, [Allocation(node, 0, 2)])[0].command)
"""


@pytest.fixture
def with_new_launcher(tmp_path_factory, tmp_path):
    """Runs Python with a copy of gpufab that has one more module, and its entry in the table."""
    copy = tmp_path_factory.mktemp("source")
    shutil.copytree(REPOSITORY / "provision", copy / "provision")
    for directory in (shipped.ROLES, shipped.TRAINER):
        (copy / directory.name).symlink_to(directory)
    (copy / "provision/shared/jobs/launchers/greeter.py").write_text(NEW_LAUNCHER)
    with open(copy / "provision/shared/jobs/launchers/__init__.py", "a") as table:
        table.write('from . import greeter\nLAUNCHERS["greeter"] = greeter.LAUNCHER\n')

    def python(program, *words, input=""):
        env = {"PYTHONPATH": str(copy), "HOME": str(tmp_path), "PATH": os.environ["PATH"]}
        argv = [sys.executable, "-c", program, *words]
        return subprocess.run(
            argv, cwd=tmp_path, env=env, input=input, stdout=subprocess.PIPE, text=True, check=True
        ).stdout

    return python


def test_a_new_launcher_takes_two_files_and_plans_a_job_over_ssh(with_new_launcher, offers, spec):  # noqa: F811
    (offer,) = offers(2)
    job = stored.dump(dataclasses.replace(spec, launcher="greeter", hosts={offer.name: offer.host}))
    plan = with_new_launcher(SSH_PLAN, input=json.dumps([job, dataclasses.asdict(offer)], default=list))
    assert "--env=GREETING=hello from 2 ranks" in plan
    assert plan.endswith("command.py --driver\n")


def test_a_new_launcher_takes_two_files_and_runs_in_pods_that_end_with_its_driver(with_new_launcher, make_pods):
    flags = ("--np", "4", "--per-node", "2", "--launcher", "greeter", "--command", "echo $GREETING")
    rendered = with_new_launcher("from provision.cli.main import main; main()", "render", "job", *ON_CPUS, *flags)
    first, second = make_pods(json.loads(rendered)["objects"], 2)
    assert (second.wait(), first.wait()) == ((0, ""), (0, "hello from 4 ranks\n"))


@pytest.mark.parametrize(("kind", "number"), [("job", "JOB_COMPLETION_INDEX"), ("elasticjob", "NODE_RANK")])
def test_a_pod_does_not_start_away_from_the_outputs_of_the_one_it_replaces(gpufab, tmp_path, kind, number):  # noqa: F811
    (tmp_path / "train.py").touch()
    flags = ("--np", 2, "--per-node", 1, "--script", "train.py")
    objects = json.loads(gpufab("render", kind, *ON_CPUS, *flags).out)["objects"]
    env = {number: "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    with closing(Pod(tmp_path / "pod", objects, env, {})) as pod:
        (pod.root / "gpufab/nodes").mkdir(exist_ok=True)
        (pod.root / "gpufab/nodes/0").write_text("node1")
        (pod.root / "gpufab/nodes/1").write_text("node2")
        code, log = pod.start().wait()
    assert (code, "outputs are on the disk of node2" in log) == (127, True), log
