"""Commands, shell scripts and modules on real containers: one world, labels, exit codes, `stop` and restarts."""

import os
import pty
import re
import shutil
import signal
import textwrap

import pytest

from provision.config.shipped import TRAINER
from tests.lab.harness import read_until

# Each rank has its own data, so the weights end up equal only if the ranks form one world.
TRAIN = """
import os, sys, torch, torch.distributed as dist, torch.distributed.nn
from shared_code import RATE
dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), RATE)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(4, 2)).pow(2).mean().backward()
    optimizer.step()
print("world", dist.get_world_size(), "weights", model.module.weight.sum().item(), ascii(sys.argv[1:]))
del model
dist.barrier()
dist.destroy_process_group()
"""
ODD_ARGUMENTS = ["a b", "$(x) *", "'\"", "", "--json"]


class Project:
    """A directory of its own below the operator's, so that other tests' files are not shipped with it."""

    def __init__(self, site):
        self.site, self.folder = site, site.folder / "launched"
        self.flags = ["-i", site.folder / "inventory.yml"]
        self.write("shared_code.py", "RATE = 0.1")

    def write(self, name, text, mode=0o644):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        path.chmod(mode)
        return name

    def start(self, *flags, **options):
        return self.site.start("gpufab", "train", *self.flags, *flags, cwd=self.folder, **options)

    def train(self, *flags, code=0, **options):
        return self.site.finish(self.start(*flags, **options), code)


@pytest.fixture
def project(site, _inventory_is_the_labs_own):
    site.configure(slots=2)
    made = Project(site)
    yield made
    shutil.rmtree(made.folder)
    assert site.leftovers() == {}


def assert_one_world(done, nodes):
    """`nodes` has each rank's node."""
    ends = re.findall(r"^\[(\w+) rank (\d+)\] world (\d+) weights (\S+)", done.out, re.MULTILINE)
    assert sorted((int(rank), node) for node, rank, _, _ in ends) == list(enumerate(nodes)), repr(done)
    assert {int(world) for _, _, world, _ in ends} == {len(nodes)}
    assert len({weights for *_, weights in ends}) == 1
    assert "Traceback" not in done.text


def test_a_shell_script_with_a_bare_torchrun_forms_one_world(project):
    project.write("src/train.py", TRAIN)
    project.write("scripts/run.sh", '#!/bin/bash\nset -e\necho "on $NODE_RANK of $NNODES"\ntorchrun src/train.py "$@"')
    done = project.train("--np", "3", "--script", "scripts/run.sh", "--", "a b")
    assert_one_world(done, ["node1", "node1", "node2"])
    assert "[node2 command] on 1 of 2" in done.out
    assert "NPROC_PER_NODE differs" in done.err


def test_the_example_leaves_no_gloo_thread_that_could_abort_its_exit(project):
    for name in ("ddp.py", "training.py"):
        project.write(name, (TRAINER / name).read_text())
    script = """
        import pathlib, ddp
        ddp.main()
        print("threads:", *(path.read_text().strip() for path in pathlib.Path("/proc/self/task").glob("*/comm")))
        """
    done = project.train("--np", "1", "--launcher", "torchrun", "--script", project.write("threads.py", script))
    (threads,) = re.findall(r"\] threads: (.+)", done.out)
    assert "gloo" not in threads


def test_a_command_gets_its_place_its_secrets_and_its_arguments_as_text(project):
    line = 'echo $PET_NNODES $PET_NODE_RANK $NPROC_PER_NODE $KEY ${#KEY}; cat $GPUFAB_HOSTFILE; printf "<%s>"'
    flags = ("--np", "4", "--secret", "KEY", "--command", line, "--", *ODD_ARGUMENTS)
    done = project.train(*flags, env={"KEY": "s3cret-value"})
    assert re.findall(r"\[node2 command\] (.*)", done.out) == [
        "2 1 2 *** 12",
        "node1 slots=2",
        "node2 slots=2",
        "".join(f"<{word}>" for word in ODD_ARGUMENTS),
    ]


def test_a_module_forms_one_world(project):
    project.site.configure(slots=1)
    project.write("pkg/__init__.py", "")
    project.write("pkg/train.py", "from . import __name__ as _\n" + TRAIN)
    done = project.train("--np", "2", "-m", "pkg.train", "--", *ODD_ARGUMENTS)
    assert_one_world(done, ["node1", "node2"])
    assert ascii(ODD_ARGUMENTS) in done.out


def test_a_console_script_that_starts_torchrun_forms_one_world(project):
    project.site.configure(slots=1)
    project.write("tool/train.py", TRAIN)
    project.write(
        "tool/cli.py",
        """
        import os, subprocess, sys
        def main():
            names = ("nnodes", "node_rank", "nproc_per_node", "master_addr", "master_port")
            flags = [f"--{name}={os.environ[name.upper()]}" for name in names]
            script = os.path.join(os.path.dirname(__file__), "train.py")
            return subprocess.run(["torchrun", *flags, script, *sys.argv[2:]]).returncode
        """,
    )
    metadata = "name='tool', packages=['tool'], entry_points={'console_scripts': ['tool-cli = tool.cli:main']}"
    project.write("setup.py", f"import setuptools\nsetuptools.setup({metadata})")
    setup = "pip install --quiet --user --no-deps . && PATH=$HOME/.local/bin:$PATH"
    done = project.train("--np", "2", "--setup", setup, "--command", "tool-cli train x.yaml")
    assert_one_world(done, ["node1", "node2"])


def test_a_command_that_is_not_found_fails_at_once_and_is_not_retried(project):
    done = project.train("--np", "1", "--max-restarts", "2", "--command", "trian --fast", code=127)
    assert "the command trian is not on the PATH" in done.err
    assert "attempt 2" not in done.out


def test_a_launcher_that_the_image_lacks_names_the_flag(project):
    done = project.train("--np", "1", "--launcher", "deepspeed", "--script", project.write("t.py", ""), code=127)
    assert re.search("deepspeed is not in the image.*--requirements", done.err, re.DOTALL)


def test_the_rank_at_fault_under_a_commands_torchrun_is_named_and_the_job_restarts(project):
    project.site.configure(slots=1)
    script = """
        import os, sys, time
        if os.environ["RANK"] == "1":
            print("failing in attempt", os.environ["GPUFAB_ATTEMPT"])
            sys.exit(7)
        time.sleep(1000)
    """
    line = f"torchrun {project.write('fails.py', script)}"
    done = project.train("--np", "2", "--max-restarts", "1", "--command", line, code=7)
    assert "Attempt 1 ended: rank 1 on node2 exited with code 7" in done.out
    assert re.search(r"rank 1 on node2 exited with code 7\n +failing in attempt 2", done.err)


@pytest.mark.heavy
def test_a_command_keeps_its_redirections_and_cannot_hide_a_failure_unless_it_tries_again(project):
    project.write("fails.py", "import sys\nprint('to the file')\nsys.exit(7)")
    line = "torchrun fails.py >kept.log 2>/dev/null; sed 's/^/kept: /' kept.log"
    done = project.train("--np", "1", "--command", line, code=7)
    assert "[node1 command] kept: to the file" in done.out
    assert "rank 0 on node1 exited with code 7" in done.err
    project.write("ends.py", "")
    project.train("--np", "2", "--nodes", "1", "--command", "torchrun fails.py || torchrun --nproc_per_node 1 ends.py")


@pytest.mark.heavy
def test_a_rank_that_fails_under_a_commands_second_torchrun_ends_the_job(project):
    project.write("exits.py", "import sys\nsys.exit(int(sys.argv[1]))")
    done = project.train("--np", "1", "--command", "torchrun exits.py 0 && torchrun exits.py 7", code=7)
    assert "rank 0 on node1 exited with code 7" in done.err


@pytest.mark.heavy
def test_flags_that_keep_torchrun_from_the_jobs_world_are_pointed_out(project):
    project.write("ends.py", "")
    done = project.train("--np", "2", "--command", "torchrun --nproc_per_node 1 ends.py")
    assert "this torchrun has a world of 1, but the job has 2 ranks" in done.out
    alone = "torchrun --standalone --nnodes=1 ends.py"
    assert "would train a model of its own" in project.train("--np", "4", "--command", alone, code=2).err
    project.train("--np", "4", "--command", f"env -u PYTHON_EXEC {alone}")


SAVES_WHEN_TOLD = """
import os, signal, sys, time
def save(*_):
    time.sleep(1)
    sys.exit(print("saved"))
signal.signal(signal.SIGTERM, save)
print("alive")
for _ in range(1000):
    time.sleep(1)
"""


@pytest.mark.parametrize(
    "flags",
    [
        ("--command", "torchrun saves.py 2>&1 | tee train.log; echo went on"),
        ("--script", "wrapper.py", "--launcher", "env"),
    ],
    ids=["command", "wrapper"],
)
def test_stop_reaches_children_and_gives_them_time(project, flags):
    project.write("saves.py", SAVES_WHEN_TOLD)
    project.write("wrapper.py", "import subprocess, sys\nsubprocess.run([sys.executable, 'saves.py'])")
    process = project.start("--np", "2", *flags)
    read_until(process, "alive", 2)
    process.send_signal(signal.SIGINT)
    done = project.site.finish(process, 130)
    assert done.out.count("saved") == 2
    assert "went on" not in done.out
    assert "killed" not in done.out


def test_a_child_may_finish_saving_and_one_that_is_killed_is_reported(project):
    project.site.configure(slots=2, train_stop_grace=3)
    script = """
        import os, subprocess
        subprocess.Popen(["sh", "-c", ["sleep 1; echo saved", "trap '' TERM; sleep 1000"][int(os.environ["RANK"])]])
    """
    done = project.train("--np", "2", "--launcher", "env", "--script", project.write("leaves.py", script))
    assert "[node1 rank 0] saved" in done.out
    assert re.search(r"warning: rank 1 on node1: .*sleep \(pid \d+\).* killed", done.err)
    assert "rank 0 on" not in done.err


@pytest.mark.heavy
def test_what_stop_has_to_kill_is_reported(project):
    project.site.configure(slots=1, train_stop_grace=1)
    process = project.start("--np", "1", "--command", "trap '' TERM; echo alive; sleep 1000")
    read_until(process, "] alive")
    process.send_signal(signal.SIGINT)
    assert "gpufab: killed the command" in project.site.finish(process, 130).out


@pytest.mark.heavy
def test_a_commands_output_is_progress_and_its_silence_a_stall(project):
    line = "for step in $(seq 20); do echo step $step; sleep 1; done; sleep 1000"
    done = project.train("--np", "1", "--stall-timeout", "15", "--command", line, code=124)
    assert re.search(r"the job stalled.*\[node1 command\] step 20", done.err, re.DOTALL)


@pytest.mark.parametrize("launcher", ["horovodrun", pytest.param("torchrun", marks=pytest.mark.heavy)])
def test_variables_are_in_no_process_list_and_secret_ones_in_no_output(project, launcher):
    site, token = project.site, "0123456789-token"
    site.configure(slots=1)
    script = """
        import os, time
        print("has", os.environ["HF_TOKEN"], os.environ["DERIVED"][::-1], ascii(os.environ["PLAIN"]))
        time.sleep(1000)
    """
    flags = ("--np", "2", "--launcher", launcher, "--script", project.write("shows.py", script))
    flags += ("--env", f"HF_TOKEN={token}", "--env", "PLAIN=plain\nvalue", "--setup", "export DERIVED=$HF_TOKEN")
    assert token not in project.train(*flags, "--dry-run").text
    process = project.start(*flags)
    try:
        assert f"[node2 rank 1] has *** {token[::-1]} 'plain\\nvalue'" in read_until(process, "] has", 2)
        for name in ("node1", "node2"):
            assert not re.search(f"{token}|plain", site.sh(name, "ps -eww -o args"))
        in_launcher = "cat /proc/$(pgrep -of '^python.*([h]orovodrun|[d]istributed.run)')/environ"
        assert token in site.sh("node1", in_launcher)
    finally:
        process.send_signal(signal.SIGINT)
        site.finish(process, 130)


@pytest.mark.heavy
def test_torchrun_prints_no_error_when_all_ranks_end_at_once(project):
    done = project.train("--np", "6", "--script", project.write("ends.py", ""))
    assert "torchrun]" not in done.out
    assert "Traceback" not in project.train("--np", "6", "--command", "torchrun ends.py").out


def test_a_progress_bar_is_one_live_line_on_a_terminal(project):
    site, (ours, theirs) = project.site, pty.openpty()
    line = "for n in $(seq 50); do printf '\\r%s%%' $n; sleep 0.02; done;"
    line += "until [ -e go ]; do sleep 0.1; done; echo ' done'"
    process = project.start("--np", "1", "--command", line, stdout=theirs, env={"TERM": "xterm"})
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        seen = b""
        while b"50%" not in seen:  # the latest drawing shows while the program waits
            seen += terminal.read(4096)
        site.sh("node1", "docker exec $(docker ps -q --filter label=gpufab.job) touch go")
        while b"succeeded" not in seen:
            seen += terminal.read(4096)
        process.communicate()
    rows = [row.rpartition(b"\r")[2] for row in seen.split(b"\r\n")]
    assert [row.partition(b" command]")[2].split()[1:] for row in rows if b"%" in row and b"[node1" in row] == [
        [b"50%", b"done"]
    ]
