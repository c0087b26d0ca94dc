"""The server behind `gpufab shell`, and the breakpoint hook, as real processes in a copy of a job's kit."""

import os
import signal
import socket
import tempfile
import time
from pathlib import Path

import pytest

from provision.node.jobs import rank_reports
from provision.shared import wire
from tests.node.kit_container import Container, wait_until

SAVER = """
import os, signal, sys, time
def save(*_):
    open("saving", "w").close()
    while not os.path.exists("may-finish"):
        time.sleep(0.02)
    open("saved", "w").close()
    sys.exit(0)
signal.signal(signal.SIGTERM, save)
print("trains", flush=True)
for _ in range(100):
    time.sleep(1)
"""
DEBUGGED = """
import signal
signal.signal(signal.SIGTERM, signal.SIG_IGN)
loss = 41
for step in range(2):
    breakpoint()
    print("loss", loss)
"""


class User:
    def __init__(self, container, **request):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(str(container.run / "shell.sock"))
        self._deadline = time.monotonic() + 60
        self.output, self.messages = {1: b"", 2: b""}, {}
        defaults = {"rank": 0, "command": [], "size": None, "offset": None, "is_submitter": False, "ssh_key": None}
        self.socket.sendall(wire.message_frame({**defaults, **request}))

    def type(self, data):
        self.socket.sendall(wire.data_frame(data))

    def _read(self):
        assert time.monotonic() < self._deadline, self.output  # heartbeats keep this from blocking
        frame = wire.read_frame(self.socket.recv)
        if isinstance(frame, bytes):
            self.output[frame[0]] += frame[1:]
        else:
            self.messages[frame["type"]] = frame

    def see(self, text):
        while text not in self.output[1]:
            self._read()

    def message(self, name):
        while name not in self.messages:
            self._read()
        return self.messages[name]


@pytest.fixture
def container():
    with tempfile.TemporaryDirectory() as root:  # pytest's paths are too long for a socket
        container = Container(Path(root))
        (container.work / "saver.py").write_text(SAVER)
        (container.work / "debugged.py").write_text(DEBUGGED)
        yield container
        (container.work / "may-finish").touch()
        container.stop()
        for process in container.processes:
            process.kill()
            process.wait()


def test_the_terminal_outlives_its_client_and_is_drawn_again(container):
    server = container.serve("--terminal")
    first = User(container, size=[100, 30])
    first.type(b"kept=$((6 * 7)); stty size; printf '\\033[6n'; echo $TOKEN.$GPUFAB_JOB\n")
    first.see(b"hush-hush.j1")
    assert b"30 100" in first.output[1]
    first.socket.close()
    server.send_signal(signal.SIGTERM)  # as `pkill` would

    second = User(container, size=[90, 20])
    second.see(b"hush-hush.j1")
    assert b"\x1b[6n" not in second.output[1]
    second.socket.sendall(wire.message_frame({"size": [70, 25]}))
    second.type(b"echo $kept $(stty size)\n")
    second.see(b"42 25 70")
    assert "python" not in Path(f"/proc/{server.pid}/comm").read_text()

    second.type(b"exit 5\n")
    assert second.message("exit")["code"] == 5
    assert (container.report()["code"], server.wait()) == (0, 0)


def test_ctrl_c_ends_the_program_and_not_the_shell(container):
    container.serve("--terminal")
    user = User(container, size=[80, 24])
    user.type(b"python saver.py\n")
    user.see(b"trains")
    user.type(b"\x03")
    user.see(b"KeyboardInterrupt")
    user.type(b"echo code $?; exit\n")
    user.see(b"code 130")


def test_a_client_that_reconnects_gets_only_what_it_has_missed(container):
    container.serve("--terminal", words=["sh", "-c", "echo one; read x; echo two; read x"])
    first = User(container, size=[80, 24])
    first.see(b"one\r\n")
    first.type(b"\n")
    first.see(b"two")
    second = User(container, size=[80, 24], offset=len(b"one\r\n"))
    second.see(b"two\r\n")
    assert second.output[1] == b"\r\ntwo\r\n"


def test_a_client_that_reads_nothing_does_not_block_the_program(container):
    line = "read x; head -c 5000000 /dev/zero | tr '\\0' x; touch done"
    container.serve("--terminal", words=["sh", "-c", line])
    user = User(container, size=[80, 24])
    user.type(b"\n")
    assert container.report()["code"] == 0
    assert (container.work / "done").exists()


@pytest.mark.parametrize("words", [(), ("sh", "-c", "python saver.py; true")], ids=["typed", "command"])
def test_a_stop_lets_programs_save_and_then_ends_the_shell(container, words):
    container.serve("--terminal", words=words, grace=1000)
    user = User(container, size=[80, 24])
    user.type(b"python saver.py\n")
    user.see(b"trains")
    container.stop()
    wait_until((container.work / "saving").exists)
    assert (container.run / "command.running").exists()
    (container.work / "may-finish").touch()
    wait_until(lambda: not (container.run / "command.running").exists())
    assert (container.work / "saved").exists()
    assert user.message("exit")["is_stopping"]


def test_what_ignores_sigterm_is_killed_after_the_shell_has_exited(container):
    container.serve("--terminal", words=["sh", "-c", "trap '' TERM; sleep 1000 & echo $TOKEN failed; exit 3"], grace=0)
    assert container.report()["code"] == 3
    assert container.log("launcher") == "*** failed\n"


def test_a_shell_on_pipes_is_binary_clean(container):
    container.serve("--pipes", words=["sh", "-c", "cat; echo oops >&2; exit 4"])
    data = bytes(range(256)) * 64
    user = User(container, is_submitter=True)
    user.type(data)
    user.type(b"")
    assert user.message("exit")["code"] == container.report()["code"] == 4
    assert user.output == {1: data, 2: b"oops\n"}


def test_a_shell_on_pipes_ends_with_its_client(container):
    container.serve("--pipes", words=["sh", "-c", "echo here; exec sleep 1000"])
    user = User(container, is_submitter=True)
    user.see(b"here")
    user.socket.close()
    assert container.report()["code"] == 128 + signal.SIGTERM


def start_debugged_rank(container, **env):
    container.serve()
    container.start("rank.py", command=["debugged.py"], RANK="3", **env)


def test_a_rank_waits_at_a_breakpoint_until_it_is_told_to_continue(container, monkeypatch):
    start_debugged_rank(container)
    wait_until(lambda: "gpufab shell j1 --rank 3" in container.log("rank-3"))
    monkeypatch.setattr(rank_reports.paths, "running_job", lambda _: str(container.root))
    assert rank_reports.read("j1", 1, now=1)["printed"] != rank_reports.read("j1", 1, now=2)["printed"]

    beside = User(container, rank=3, command=["sh", "-c", "echo $RANK $TOKEN ${PYTHONBREAKPOINT-own}"])
    beside.see(b"3 hush-hush own\n")
    assert "hush-hush" not in (container.run / "context-3.json").read_text()

    dropped = User(container, rank=3, size=[80, 24])
    assert dropped.message("opened")["kind"] == "debugger"
    dropped.type(b"loss += 1; print('set')\n")
    dropped.see(b"set\n")
    dropped.socket.close()

    for step in range(2):
        wait_until(lambda step=step: container.log("rank-3").count("loss 42") == step)
        wait_until(lambda: list(container.run.glob("breakpoint-*")))
        user = User(container, rank=3)
        user.type(b"p step * 1000 + loss\nc\n")
        assert user.message("exit")["code"] == 0
        assert b"%d\n" % (step * 1000 + 42) in user.output[1]
    assert container.report("3")["code"] == 0
    assert not list(container.run.glob("breakpoint-*"))


@pytest.mark.parametrize(
    ("line", "log", "rank"),
    [
        ("python debugged.py", "launcher", 0),
        ("PYTHONPATH=src TORCHELASTIC_RUN_ID=1 RANK=1 WORLD_SIZE=2 $PYTHON_EXEC debugged.py", "rank-1", 1),
    ],
    ids=["alone", "as torchrun starts it"],
)
def test_a_commands_program_can_be_debugged(container, line, log, rank):
    container.serve()
    container.start("command.py", command=["/bin/sh", "-c", line], GPUFAB_HOME=str(container.root))
    wait_until(lambda: f"gpufab shell j1 --rank {rank}" in container.log(log))
    user = User(container, rank=rank)
    user.type(b"p loss + 1000\n")
    user.see(b"1041")


def test_a_stop_releases_a_rank_from_its_breakpoints(container):
    start_debugged_rank(container)
    wait_until(lambda: "waits at a breakpoint" in container.log("rank-3"))
    container.stop()
    assert container.report("3")["code"] == 0
    assert container.log("rank-3").count("loss 41") == 2


def test_the_users_own_breakpoint_setting_wins(container):
    start_debugged_rank(container, PYTHONBREAKPOINT="0")
    assert container.report("3")["code"] == 0
    assert "breakpoint" not in container.log("rank-3")


def test_a_missing_program_gives_the_shells_code(container):
    container.serve()
    assert User(container, command=["no-such-program"]).message("exit")["code"] == 127


def test_sshd_gets_the_environment_as_text(container):
    sshd = container.root / "sshd"
    sshd.write_text('#!/bin/sh\nexec env -i SSH_ORIGINAL_COMMAND=\'echo "$ODD"; pwd\' sh "$(dirname "$4")/login"\n')
    sshd.chmod(0o755)
    odd = "a 'b' $(c)\nd"
    container.serve(PATH=f"{container.root}:{os.defpath}", ODD=odd)
    user = User(container, ssh_key={"private": "", "public": ""})
    assert user.message("exit")["code"] == 0
    assert user.output[1].decode() == f"{odd}\n{container.work}\n"
