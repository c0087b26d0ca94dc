"""A project that knows nothing of gpufab, run as it is by a gpufab that was installed from its wheel."""

import hashlib
import json
import re
import shutil
import subprocess
import sys

import pytest

from provision.lab.waiting import wait_until
from tests.lab.harness import REPOSITORY, Site, read_until
from tests.standins.stacks import offered

pytestmark = pytest.mark.heavy
PROJECT = REPOSITORY / "tests/projects/char_lm"
TRAIN = ("fab", "train", "--nodes", "2", "--requirements", "requirements.txt")
OUT = "out/char-lm"
CHECKPOINT = {"model.safetensors", "optimizer.pt", "scheduler.pt", "trainer_state.json"}
OF_EACH_RANK = {"rng_state_0.pth", "rng_state_1.pth"}


def install_from_wheel(directory):
    """Returns the directory of its commands. The wheel is built from a copy, since a build leaves files behind."""
    copy = 'git ls-files -zco --exclude-standard | tar -c --null --ignore-failed-read -T - | tar -x -C "$1"'
    (directory / "source").mkdir(parents=True)
    subprocess.run(["sh", "-ec", copy, "sh", directory / "source"], cwd=REPOSITORY, check=True)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", directory, directory / "source"], check=True)
    subprocess.run([sys.executable, "-m", "venv", directory / "venv"], check=True)
    subprocess.run([directory / "venv/bin/pip", "install", "--quiet", *directory.glob("*.whl")], check=True)
    return directory / "venv/bin"


@pytest.fixture
def user(site, tmp_path):
    """Someone in a checkout of the project, on a cluster with a pip mirror and no shared storage."""
    user = Site(site.lab, tmp_path)
    user.bin = install_from_wheel(tmp_path / "gpufab")
    shutil.copytree(PROJECT, user.folder, dirs_exist_ok=True)
    (user.folder / "data").mkdir()
    (user.folder / "data/train.txt").write_text("".join(f"{n} and {n} make {2 * n}.\n" for n in range(2000)))
    user.configure(slots=1, ssh_connect_timeout=3, train_replica_quiet=2, mirror_pip=f"{site.lab.url}/simple")
    try:
        user.bootstrap("--roles", "sources")
        with offered(site.lab, "transformers"):
            yield user
    finally:
        for name in site.names:
            site.lab.power_on(name)
            site.wait_for(name, "docker ps")
            site.sh(name, "rm -rf /home/python_projects/corpus")
        for job in site.jobs().values():
            if not job["ended"]:
                site.run("gpufab", "stop", job["id"], "--grace", "0")
        site.bootstrap("--roles", "sources")
        site.run("gpufab", "cache", "prune")
    assert site.leftovers(60) == {}


def workdir(site, node, job):
    return site.sh(node, f"ls -d /home/python_projects/outputs/{job}*/workdir")


def starts(text):
    return sorted(re.findall(r"\[(node\d)[^]]*\] process \d of 2 starts from (\S+)", text))


def final_weights(text):
    first, second = re.findall(r"final weights (\w+)", text)
    assert first == second
    return first


def test_it_trains_loses_the_node_with_its_checkpoint_resumes_on_the_spare_and_is_fetched_whole(user):
    assert not [path for path in PROJECT.rglob("*") if path.is_file() and b"gpufab" in path.read_bytes().lower()]
    flags = ("--include", "data", "--max-restarts", "1", "--command", "scripts/run.sh --hang_at 25")
    process = user.start(*TRAIN, *flags, stderr=subprocess.STDOUT)
    before = read_until(process, "hanging at step 25", 2)
    assert "installing requirements.txt on node1, node2" in before
    assert starts(before) == [("node1", "None"), ("node2", "None")]
    (job,) = (name for name, job in user.jobs().items() if not job["ended"])
    state = f"{OUT}/checkpoint-20/trainer_state.json"
    saved = float(user.sh("node1", f"stat -c %.6Y {workdir(user, 'node1', job)}/{state}"))
    assert not user.host("node2").file(f"{workdir(user, 'node2', job)}/{state}").exists
    assert wait_until(lambda: (user.jobs()[job]["replica"] or {"taken": 0})["taken"] > saved, seconds=120)

    user.lab.power_off("node1")
    after = "".join(process.stdout)
    assert process.wait() == 0, after
    assert "replica" in after
    assert "installing requirements.txt on node3" in after
    assert starts(after) == [(node, f"{OUT}/checkpoint-20") for node in ("node2", "node3")], after

    user.lab.power_on("node1")
    user.run("fab", "jobs", "fetch", job, user.home / "fetched")
    fetched = user.home / "fetched/workdir"
    for step in (20, 40):
        checkpoint = fetched / OUT / f"checkpoint-{step}"
        assert {path.name for path in checkpoint.iterdir()} >= CHECKPOINT | OF_EACH_RANK
        assert json.loads((checkpoint / "trainer_state.json").read_text())["global_step"] == step
    for node in ("node2", "node3"):
        for line in user.sh(
            node, f"cd {workdir(user, node, job)}; find out -type f -exec sha256sum {{}} +"
        ).splitlines():
            digest, name = line.split()
            assert hashlib.sha256((fetched / name).read_bytes()).hexdigest() == digest, f"{node}: {name}"
    assert (fetched / OUT / "model.safetensors").is_file()

    # The second start is also the undisturbed run that the first must match.
    built = "stat -c '%n %Y' /var/cache/gpufab/ops/environments/*/venv"
    environments = [user.sh(name, built) for name in user.names]
    user.run("fab", "upload", "data", "corpus")
    second = user.run(*TRAIN, "--command", "scripts/run.sh --train_file /usr/local/python_projects/corpus/train.txt")
    assert "installing" not in second.text
    assert [user.sh(name, built) for name in user.names] == environments
    assert {start for _, start in starts(second.out)} == {"None"}
    assert final_weights(second.out) == final_weights(after)
