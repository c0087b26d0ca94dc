"""The script with which `run` starts a command, under this machine's own shells, and the lines of --stream."""

import os
import shutil
import subprocess

import pytest

from provision.lab.waiting import wait_until
from provision.ssh import command, fan_out

SHELLS = [shell for shell in ("dash", "bash") if shutil.which(shell)]
# It prints until the test lets it end.
DPKG = "#!/bin/sh\necho began\nuntil [ -e go ]; do echo working || exit; sleep 0.02; done\necho ending && touch ended\n"


@pytest.fixture(params=SHELLS)
def start(request, tmp_path):
    (tmp_path / "dpkg").write_text(DPKG)
    (tmp_path / "dpkg").chmod(0o755)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)

    def start(line, hard=0, soft=0):
        argv = [request.param, "-c", command._SCRIPT, "sh", str(hard), str(soft), line]
        return subprocess.Popen(argv, cwd=tmp_path, **pipes)

    yield start
    (tmp_path / "go").touch()


def test_the_exit_code_and_all_output_come_back(start):
    with start("echo out; echo err >&2; yes | head -1; exit 3", soft=60) as process:
        assert (process.wait(), process.stdout.read()) == (3, b"out\nerr\ny\n")


def test_the_default_limit_waits_for_a_package_manager_and_then_ends_the_rest(start, tmp_path):
    with start("./dpkg; sleep 1000", soft=0.3) as process:
        assert os.read(process.stderr.fileno(), 1) == command._STILL_INSTALLING
        (tmp_path / "go").touch()
        assert process.stdout.read().endswith(b"ending\n")
        assert process.stderr.read().endswith(command._STOPPED)


def test_a_limit_that_was_given_spares_nothing(start):
    with start("./dpkg", hard=0.2) as process:
        assert process.wait() == 124


def test_a_package_manager_outlives_the_connection(start, tmp_path):
    with start("./dpkg", soft=60) as process:
        assert process.stdout.readline() == b"began\n"
        process.stdin.close()
        process.stdout.close()
        assert os.read(process.stderr.fileno(), 1) == command._STILL_INSTALLING
        process.stderr.close()
        (tmp_path / "go").touch()
        assert process.wait() == 0
    assert wait_until((tmp_path / "ended").exists, seconds=10)


def test_lines_are_whole_however_the_output_is_cut():
    data = "one\r\n\ndrei ü\r4%\rlast".encode()
    for cut in range(len(data)):
        seen = []
        lines = fan_out._Lines(seen.append)
        lines.add(data[:cut])
        lines.add(data[cut:])
        lines.flush()
        assert seen == ["one", "", "drei ü", "4%", "last"]
