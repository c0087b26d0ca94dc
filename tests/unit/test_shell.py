"""`shell`, `--forward` and `ssh-config`, as far as they need no node."""

import contextlib
import shlex
import socket
import subprocess
from unittest.mock import Mock

import pytest

from provision.cli import shell as shell_verb
from provision.cli.common import Invocation
from provision.cli.main import run
from provision.events import Notice
from provision.jobs.request import Request
from provision.jobs.ssh import shell, ssh_entry
from provision.jobs.ssh.build_spec import build_spec
from provision.jobs.ssh.forward import Forwarder
from provision.jobs.ssh.shell_stream import DetachKeys
from provision.shared.errors import InputError
from provision.shared.jobs.record import Message
from provision.shared.jobs.spec import INTERACTIVE
from tests.ports import free_port


@pytest.fixture
def gpufab(make_fleet):
    path = make_fleet().inventory.path
    return lambda line: run(["-i", str(path), "shell", *shlex.split(line)], Invocation())


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "Give --gpus N, --cpu, a JOB or a NODE"),
        ("-- ls", "Give --gpus N, --cpu, a JOB or a NODE"),
        ("--gpus 1 --cpu", "not both"),
        ("--gpus 0", "--gpus"),
        ("--gpus 1 --rank 0", "--rank needs a JOB"),
        ("--gpus 1 python", "A command goes after --"),
        ("dev --secret X", "--secret is for a new shell"),
        ("node1 --forward 80", "node1 is a node"),
        ("dev --forward 99999", "--forward"),
        ("--gpus 1 --json", "--json needs --detach"),
        ("--gpus 1 --backend kubernetes", "only over SSH"),
    ],
)
def test_bad_input_is_refused(gpufab, capfd, line, cause):
    assert gpufab(line) == 2
    assert cause in capfd.readouterr().err


@pytest.mark.parametrize(
    ("line", "function", "expected"),
    [
        ("node1 -- ls -l", "_enter_workspace", ("node1", ("ls", "-l"))),
        ("node1 ls", "_enter_workspace", ("node1", ("ls",))),
        ("node --rank 2 -- node1", "_enter_job", ("node", ("node1",), 2)),
        ("--cpu -- node1 -- x", "_start", (("node1", "--", "x"),)),
    ],
)
def test_only_an_exact_node_name_before_the_dashes_means_a_workspace(gpufab, monkeypatch, line, function, expected):
    called = Mock(return_value=0)
    monkeypatch.setattr(shell_verb, function, called)
    assert gpufab(line) == 0
    assert called.call_args.args[1 : 1 + len(expected)] == expected


def test_a_kubernetes_job_gets_the_kubectl_line(gpufab, monkeypatch, capfd):
    service = Mock()
    service.find_without_kept_outputs.return_value = Mock(id="j1", backend="kubernetes", details={"namespace": "team"})
    monkeypatch.setattr(shell_verb.backend, "job_service", lambda _: contextlib.nullcontext(service))
    assert gpufab("j1 --context lab") == 2
    assert "kubectl --context=lab -n team get pods -l gpufab/job=j1" in capfd.readouterr().err


def test_a_shell_ships_the_directory_and_ignores_the_inventorys_program(make_fleet, tmp_path):
    fleet = make_fleet("train_script=missing.py\ntrain_launcher=horovodrun")
    (tmp_path / "mine.py").touch()
    job = build_spec(Request(is_shell=True, script="shell", np=1, nodes=1), fleet, tmp_path)
    assert (job.spec.entry, job.spec.launcher) == (INTERACTIVE, "command")
    assert [path.name for path in job.code.snapshot.files] == ["mine.py"]


@pytest.mark.parametrize(
    ("typed", "passed", "detaches"),
    [
        ([b"ls\x1d", b"dx"], b"ls", True),
        ([b"\x1d\x1dd"], b"\x1dd", False),
        ([b"\x1d", b"xd"], b"\x1dxd", False),
    ],
)
def test_the_detach_keys(typed, passed, detaches):
    keys = DetachKeys()
    assert (b"".join(map(keys.filter, typed)), keys.were_typed) == (passed, detaches)


def test_only_new_messages_are_shown_even_if_their_text_is_old():
    shown = []
    emit = shell._without_history(shown.append, Mock(messages=[Message(1, 1, "idle", True)], attempts=[None]))
    emit(Notice("idle", True))
    assert shown == []
    emit(Notice("idle", True))
    assert shown == [Notice("idle", True)]


def test_a_busy_port_is_refused_and_the_others_are_released():
    free = free_port()
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(InputError, match="LOCAL:6006"):
        Forwarder(Mock(), [(free, 8888), (busy.getsockname()[1], 6006)])
    socket.create_server(("127.0.0.1", free)).close()


def test_paths_stay_text_for_the_real_ssh(tmp_path):
    directory = tmp_path / "it's 100%h #1"
    key = ssh_entry.load_key(directory)
    assert ssh_entry.load_key(directory) == key
    odd = "a 'b' $(c) %h #d"
    proxy = ["sh", "-c", 'printf %s "$1" > "$2"', "sh", odd, str(tmp_path / "argument")]
    config = tmp_path / "config"
    config.write_text(ssh_entry.entry("dev", "alice", proxy, directory))
    done = subprocess.run(["ssh", "-vF", config, "gpufab-dev"], capture_output=True, text=True, input="")
    assert (tmp_path / "argument").read_text() == odd
    assert f"identity file {directory}/key type" in done.stderr


@pytest.mark.parametrize(("user", "word"), [("alice", "x\nProxyCommand y"), ('a"b', "x")])
def test_what_a_config_cannot_hold_is_refused(tmp_path, user, word):
    with pytest.raises(InputError, match="cannot be written"):
        ssh_entry.entry("dev", user, [word], tmp_path)
