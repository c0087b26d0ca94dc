"""Taking the stacks of real processes, in a copy of a job's kit."""

import contextlib
import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest

from provision.node.jobs import stacks
from provision.node.jobs.orders import STACKS_BEFORE_STOP
from tests.node.kit_container import Container, wait_until

PROGRAM = """
import ctypes, multiprocessing, os, sys, threading, time
def ready():
    open("ready", "w").close()
def sleeps():
    ready(); time.sleep(999)
def holds_the_gil():
    sleep = ctypes.PyDLL(None).sleep
    ready(); sleep(999); print("interrupted")
def releases_the_gil():
    sleep = ctypes.CDLL(None).sleep
    ready(); sleep(999); print("interrupted")
def spins():
    ready()
    while True: pass
def starts(kind):
    worker = kind(target=sleeps, daemon=True)
    worker.start()
    worker.join()
def forks():
    starts(multiprocessing.get_context("fork").Process)
def spawns():
    starts(multiprocessing.get_context("spawn").Process)
def has_a_thread():
    starts(threading.Thread)
if __name__ == "__main__":
    globals()[sys.argv[1]]()
"""
RECORDER = """
import json, sys, types
c10d = types.SimpleNamespace(GroupMember=types.SimpleNamespace(WORLD=types.SimpleNamespace(rank=lambda: 5)))
status = {"pg_status": {"0": {"last_enqueued_collective": "7", "last_completed_collective": "6"}}}
native = types.SimpleNamespace(_dump_nccl_trace_json=lambda includeCollectives: json.dumps(status).encode())
sys.modules.update({"torch.distributed.distributed_c10d": c10d, "torch._C._distributed_c10d": native})
import program; program.forks()
"""


@pytest.fixture
def container(monkeypatch):
    with tempfile.TemporaryDirectory() as root:
        container = Container(Path(root))
        (container.work / "program.py").write_text(PROGRAM)
        container.hide_other_processes()
        container.edit(
            "stack_sampler.py", "seconds=8, interval=0.5, timeout=1", "seconds=0.5, interval=0.1, timeout=30"
        )
        container.edit("stack_sampler.py", "timeout=0.2", "timeout=30")
        (container.root / "logs/1").symlink_to(".")
        monkeypatch.setattr(stacks.paths, "running_job", lambda _: root)
        monkeypatch.setattr(stacks.paths, "job", lambda _: root)
        monkeypatch.setattr(stacks, "_TIMEOUT_SECONDS", 60)
        yield container
        for process in container.processes:
            process.kill()
            process.wait()
        for cwd in Path("/proc").glob("[0-9]*/cwd"):  # the workers
            with contextlib.suppress(OSError):
                if os.readlink(cwd) == str(container.work):
                    os.kill(int(cwd.parent.name), signal.SIGKILL)


def start(container, *command, program="rank.py", **env):
    container.serve(**({"PATH": env["PATH"]} if "PATH" in env else {}))
    if program == "rank.py":
        env["RANK"] = "3"
    container.start(program, command=list(command), GPUFAB_HOME=str(container.root), **env)
    wait_until((container.work / "ready").exists)


def take():
    reply = stacks.take("j1")
    assert reply["state"] == "taken"
    return json.loads(reply["text"])["ranks"]


def innermost(stack):
    file, line, function, is_own = stack["frames"][-1]
    assert (os.path.basename(file), is_own) == ("program.py", True)
    return function, line


@pytest.mark.parametrize(("function", "line"), [("sleeps", 6), ("releases_the_gil", 12), ("spins", 15)])
def test_a_rank_is_read_without_being_interrupted(container, function, line):
    start(container, "program.py", function)
    for _ in range(2):
        (rank,) = take()
        assert (rank["rank"], innermost(rank["stacks"][0])) == (3, (function, line))
    assert not rank["holds_gil"]
    assert (rank["cpu_seconds"] > 0) == (function == "spins")
    assert container.log("rank-3") + container.log("launcher") == ""
    assert not [*container.run.glob("hook-*"), *container.run.glob("stacks-*")]


def start_holding_the_gil(container, first_line):
    container.edit("stack_sampler.py", "seconds=0.5, interval=0.1, timeout=30", "seconds=0, interval=0, timeout=0.7")
    start(container, "-c", f"import program, signal; {first_line}; program.holds_the_gil()")
    wait_until(lambda: take()[0]["holds_gil"])


def test_a_rank_that_keeps_the_gil_is_read_without_calling_its_handlers(container):
    start_holding_the_gil(container, "[signal.signal(s, print) for s in (signal.SIGURG, signal.SIGUSR1)]")
    wait_until(lambda: [innermost(stack) for stack in take()[0]["stacks"]] == [("holds_the_gil", 9)])
    assert container.log("rank-3") + container.log("launcher") == ""


def test_a_rank_whose_threads_run_on_is_not_signalled(container):
    """Starving the hook is a matter of chance, so a thread that waits for the GIL is made to seem to run as well."""
    container.edit("stack_reader.py", "thread_ticks(self._pid, thread)", "time.monotonic_ns()")
    start_holding_the_gil(container, "import threading as t; t.Thread(target=exec, args=['while 1: pass']).start()")
    assert [take()[0].get("stacks") for _ in range(3)] == [[]] * 3


def test_a_rank_that_has_removed_the_handler_is_not_signalled(container):
    start_holding_the_gil(container, "signal.signal(59, signal.SIG_DFL)")
    assert [take()[0].get("stacks") for _ in range(3)] == [[]] * 3


def test_a_worker_runs_on_when_threads_are_replaced_as_gevent_does(container):
    start(container, "-c", "import _thread, program; _thread.start_new_thread = lambda f, a: f(*a); program.forks()")
    assert innermost(take()[0]["helpers"][0]) == ("sleeps", 6)


@pytest.mark.parametrize("has_thread", [False, True])
def test_python_warns_of_a_fork_only_for_the_programs_own_threads(container, has_thread):
    thread = "threading.Thread(target=time.sleep, args=[999]).start()" if has_thread else "pass"
    start(container, "-c", f"import os, program, threading, time; {thread}; os.fork() or os._exit(0); program.sleeps()")
    assert ("multi-threaded" in container.log("rank-3")) == (has_thread and sys.version_info >= (3, 12))


@pytest.mark.parametrize(
    ("function", "kind"), [("forks", "process"), ("spawns", "process"), ("has_a_thread", "thread")]
)
def test_a_ranks_workers_are_read_too(container, function, kind):
    start(container, "program.py", function)
    (rank,) = take()
    assert (rank["helpers"][0]["kind"], innermost(rank["helpers"][0])) == (kind, ("sleeps", 6))


@pytest.mark.parametrize(
    ("line", "number"),
    [
        ("python program.py sleeps", 0),
        ("PYTHONPATH=src TORCHELASTIC_RUN_ID=1 RANK=1 WORLD_SIZE=2 $PYTHON_EXEC program.py sleeps", 1),
    ],
    ids=["alone", "as torchrun starts it"],
)
def test_a_commands_program_is_read(container, line, number):
    start(container, "/bin/sh", "-c", line, program="command.py")
    (rank,) = take()
    assert (rank["rank"], innermost(rank["stacks"][0])) == (number, ("sleeps", 6))


def test_torch_gives_the_rank_and_the_count_of_collectives(container):
    start(container, "-c", RECORDER)
    (rank,) = take()
    assert (rank["rank"], rank["collectives"], rank["has_advanced"]) == (5, 7, False)
    assert rank["stacks"][0]["has_unfinished"]


def test_a_forked_worker_is_not_taken_for_its_stopped_rank(container):
    start(container, "-c", RECORDER.replace("lambda: 5", "lambda: 3"))
    pid = take()[0]["pid"]
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: ") T " in Path(f"/proc/{pid}/stat").read_text())
    assert [(rank["pid"], rank["state"]) for rank in take()] == [(pid, "T")]


def test_at_a_breakpoint_the_last_line_of_the_users_is_the_scripts(container):
    container.serve()
    (container.work / "debugged.py").write_text("breakpoint()\nprint()\n")
    container.start("rank.py", command=["debugged.py"], RANK="3")
    wait_until(lambda: "waits at a breakpoint" in container.log("rank-3"))
    frames = take()[0]["stacks"][0]["frames"]
    assert [os.path.basename(file) for file, *_, is_own in frames if is_own] == ["debugged.py"]
    assert any(file.endswith("/pdb.py") for file, *_ in frames)


def test_a_rank_that_has_exited_is_reported(container):
    start(container, "program.py", "sleeps")
    os.kill(take()[0]["pid"], signal.SIGKILL)
    container.report("3")
    assert take() == [{"rank": 3, "exit_code": 137}]


def test_a_hook_that_fails_is_silent_and_the_users_sitecustomize_still_runs(container):
    container.edit("stacks/gpufab_stacks.py", "_DUMP_SIGNAL = 59", "_DUMP_SIGNAL = 999")
    (container.work / "sitecustomize.py").write_text("print('mine')")
    start(container, "program.py", "sleeps", PYTHONPATH=str(container.work))
    assert container.log("rank-3").splitlines()[-1:] == ["mine"]
    assert "Error" not in container.log("rank-3")


def test_the_users_sitecustomize_and_handlers_are_kept(container):
    (container.work / "sitecustomize.py").write_text("import signal\nsignal.signal(signal.SIGUSR1, print)\nmine = 41\n")
    script = "import sitecustomize as s, threading, program; print(s.mine, threading.active_count()); program.sleeps()"
    start(container, "-c", script, PYTHONPATH=str(container.work))
    assert innermost(take()[0]["stacks"][0]) == ("sleeps", 6)
    assert container.log("rank-3") == "41 1\n"


def test_a_rank_without_the_hook_is_listed_and_left_alone(container):
    start(container, "program.py", "sleeps", GPUFAB_STACKS="0")
    (rank,) = take()
    assert (rank["rank"], rank["stacks"], rank["state"]) == (3, [], "S")


@pytest.mark.skipif(not shutil.which("py-spy") or os.geteuid() != 0, reason="needs py-spy, and the right to trace")
def test_py_spy_reads_a_rank_without_the_hook(container):
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    start(container, "program.py", "sleeps", GPUFAB_STACKS="0", PATH=path)
    assert innermost(take()[0]["stacks"][0]) == ("sleeps", 6)


def test_the_last_stacks_are_kept_with_the_logs_without_secrets(container):
    (container.work / "hush-hush.py").write_text(PROGRAM)
    start(container, "hush-hush.py", "sleeps")
    assert stacks.can_be_saved("j1", 1)
    stacks.request("j1", STACKS_BEFORE_STOP)
    wait_until(lambda: not stacks.can_be_saved("j1", 1))
    assert json.loads(stacks.saved("j1", 1))["ranks"][0]["stacks"][0]["frames"][-1][0].endswith("***.py")


def test_only_a_regular_file_is_read_as_an_answer(container):
    saved = container.root / "logs/stacks.json"
    saved.symlink_to(container.root / "key/secrets.json")
    assert stacks.saved("j1", 1) == ""
    saved.unlink()
    os.mkfifo(saved)
    assert stacks.saved("j1", 1) == ""


def test_a_job_that_has_not_started_is_told_from_one_of_an_older_release(container):
    assert stacks.take("j1")["state"] == "not-started"
    (container.root / "kit/stack_sampler.py").unlink()
    (container.run / "shell.sock").touch()
    assert stacks.take("j1")["state"] == "too-old"
