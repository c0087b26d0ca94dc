"""The kit's handling of a program's children: who gets SIGTERM and when, and who is waited for."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from provision.shared import paths

KIT = Path(paths.__file__).parents[1] / "entrypoints/job"
SUPERVISOR = """
import os, sys
from processes import Program, stop_event
program = Program([os.fsencode(word) for word in sys.argv[2:]], os.environb, stop_event())
program.exited.wait()
warning = program.await_children(int(sys.argv[1]), lambda _: None)
print("ended:", program.code, warning)
"""
SAVER = """
import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved")))
print("alive", flush=True)
for _ in range(1000):
    time.sleep(1)
"""


def supervised(*argv, grace=60, stop=False):
    """What the program and then its supervisor print."""
    command = [sys.executable, "-B", "-c", SUPERVISOR, str(grace), *argv]
    env = {**os.environ, "PYTHONPATH": str(KIT), "PYTHON": sys.executable, "SAVER": SAVER}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        if stop:
            assert process.stdout.readline() == "alive\n"
            process.send_signal(signal.SIGTERM)
        return [line.strip() for line in process.stdout]


def test_a_child_that_outlives_its_parent_is_waited_for():
    script = "setsid sh -c 'while kill -0 $0 2>/dev/null; do sleep 0.05; done; echo saved' $$ &"
    assert supervised("sh", "-c", script) == ["saved", "ended: 0"]


def test_a_child_that_stays_gets_sigterm_and_is_reported():
    (ended,) = supervised("sh", "-c", "sleep 1000 &", grace=1)
    assert "sleep (pid" in ended
    assert ended.endswith("was ended with SIGTERM")


def test_a_child_that_ignores_sigterm_is_killed_and_reported():
    (ended,) = supervised("sh", "-c", "trap '' TERM; sleep 1000 &", grace=1)
    assert "sleep (pid" in ended
    assert ended.endswith("was killed")


def test_a_checkpoint_that_grows_outlasts_the_grace_period(tmp_path):
    script = f"(for n in $(seq 25); do echo $n; sleep 0.2; done) > {tmp_path}/model.pt.tmp &"
    assert supervised("sh", "-c", script, grace=2) == ["ended: 0"]
    assert (tmp_path / "model.pt.tmp").read_text().endswith("25\n")


def test_a_checkpoint_that_is_cut_short_fails_the_program(tmp_path):
    (ended,) = supervised("sh", "-c", f"sleep 1000 > {tmp_path}/model.pt &", grace=1)
    assert ended.startswith("ended: 1 sleep")
    assert ended.endswith(f"while it was writing {tmp_path}/model.pt")


def test_stop_reaches_the_child_of_a_wrapper_that_dies_and_its_output_gets_through_a_pipe():
    assert supervised("sh", "-c", '"$PYTHON" -c "$SAVER" | cat; echo went on', stop=True) == ["saved", "ended: 143"]


def test_stop_reaches_the_child_of_a_wrapper_that_stays_but_not_what_its_handler_starts():
    script = """trap 'sleep 0.5 && echo copied; exit 3' TERM; "$PYTHON" -c "$SAVER" """
    assert supervised("sh", "-c", script, stop=True) == ["saved", "copied", "ended: 3"]


def test_stop_spares_a_programs_workers_and_services_while_it_saves():
    script = """
import multiprocessing, signal, subprocess, sys, time
def save(*_):
    worker.join(1)
    sys.exit(print("they live:", worker.is_alive(), service.poll() is None))
service = subprocess.Popen(["sleep", "1000"], start_new_session=True)
worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(1000,), daemon=True)
worker.start()
signal.signal(signal.SIGTERM, save)
print("alive", flush=True)
for _ in range(1000):
    time.sleep(1)
"""
    assert supervised(sys.executable, "-c", script, stop=True) == ["they live: True True", "ended: 0"]
