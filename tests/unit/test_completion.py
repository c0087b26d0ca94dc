"""Completion, in a real bash. The only address here is a closed port on loopback."""

import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from click.shell_completion import ShellComplete

from provision.cli import completion
from provision.cli.main import gpufab

JOBS = [
    {"id": "20270101-000000-3fa9c1", "name": "bert", "state": "running", "backend": "ssh"},
    {"id": "20270101-000001-77aa00", "name": None, "state": "failed", "backend": "ssh"},
    {"id": "odd", "name": "$(reboot)", "state": "succeeded", "backend": "kubernetes"},
]


def press_tab(line, folder):
    words = line.split(" ")
    script = f"""
        eval "$(gpufab completion bash)"
        COMP_WORDS=({shlex.join(words)}) COMP_CWORD={len(words) - 1}
        $(complete -p gpufab | sed 's/.*-F //; s/ .*//') gpufab
        printf '%s\\n' "${{COMPREPLY[@]}}"
    """
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HOME": str(folder)}
    done = subprocess.run(["bash", "-c", script], cwd=folder, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("gpufab up", ["upgrade", "upload"]),
        ("gpufab -i hosts.ini drain g", ["gpu1", "gpu2", "gpus"]),
        ("gpufab reboot -i hosts.ini --limit cpu1,gpus", ["cpu1,gpus"]),
        ("gpufab drain g", []),
        ("gpufab -i hosts.ini logs ", []),
    ],
)
def test_bash_completes_and_stays_quiet_without_an_inventory_or_a_node(tmp_path, line, expected):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hosts = "cpu1\n[gpus]\ngpu1\ngpu2" if "logs" not in line else "cpu1 ansible_host=127.0.0.1"
        (tmp_path / "hosts.ini").write_text(f"{hosts}\n[all:vars]\nansible_port={closed.getsockname()[1]}\n")
        assert press_tab(line, tmp_path) == expected


@pytest.fixture
def complete(monkeypatch):
    monkeypatch.setattr(completion, "_ask", lambda _, verb: {"jobs": JOBS} if verb == "jobs" else {"hosts": ["b1"]})

    def complete(*words):
        completer = ShellComplete(gpufab, {}, "gpufab", "_GPUFAB_COMPLETE")
        return [item.value for item in completer.get_completions(list(words[:-1]), words[-1])]

    return complete


def test_each_verb_offers_the_jobs_that_it_can_act_on(complete):
    assert complete("stop", "") == ["bert", JOBS[0]["id"]]
    assert complete("resume", "") == [JOBS[1]["id"]]
    assert complete("jobs", "fetch", "7") == ["77aa00"]
    assert complete("shell", "b") == ["bert", "b1"]
    assert complete("logs", "$") == []


def test_every_verb_completes_its_flags(complete):
    for verb in gpufab.commands:
        assert "--help" in complete(verb, "--"), verb
