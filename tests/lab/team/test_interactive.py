"""Shells, breakpoints, forwarded ports and the SSH entry, as a member who has only her own key."""

import contextlib
import fcntl
import os
import pty
import re
import select
import shutil
import signal
import socket
import struct
import subprocess
import sys
import termios
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from provision.lab import debian
from provision.lab.cache import cached
from provision.lab.handle import silently
from tests.lab.harness import read_until
from tests.ports import free_port

DEBUGGED = """
import os
loss = 40 + int(os.environ["RANK"])
if loss == 45:
    breakpoint()
print("loss", loss)
"""
WHERE = """
import http.server, os, sys
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(os.environ["GPUFAB_NODE"].encode())
server = http.server.ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
print("serving", os.environ["GPUFAB_ATTEMPT"], flush=True)
server.serve_forever()
"""
NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Screen:
    """A command on a terminal of its own."""

    def __init__(self, site, *argv, **options):
        self._ours, theirs = pty.openpty()
        self._unread = b""
        self.text = b""
        self.process = site.start(*argv, stdin=theirs, stdout=theirs, stderr=theirs, **options)
        os.close(theirs)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)

    def type(self, keys):
        os.write(self._ours, keys)

    def resize(self, columns, rows):
        fcntl.ioctl(self._ours, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))
        self.process.send_signal(signal.SIGWINCH)

    def see(self, pattern):
        """The next match, after those that were seen before."""
        while not (match := re.search(pattern, self._unread)):
            data = b""
            with contextlib.suppress(OSError):
                if select.select([self._ours], [], [], 45)[0]:
                    data = os.read(self._ours, 65536)
            assert data, f"no {pattern!r} in:\n{self.text.decode(errors='replace')}"
            self.text += data
            self._unread += data
        self._unread = self._unread[match.end() :]
        return match

    def code(self):
        return self.process.wait(60)


def fetch(port, path="/"):
    """The page, once something serves it."""
    deadline = time.monotonic() + 60
    while True:
        try:
            return NO_PROXY.open(f"http://127.0.0.1:{port}{path}", timeout=30).read().decode()
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def listening(admin, node):
    return set(admin.sh(node, "ss -Hltn | awk '{print $4}'").split())


def start_shell(site, *flags, **options):
    return site.run("gpufab", "shell", "--detach", "--json", *flags, **options).events[-1]["job"]


def drop_connections(admin, node):
    admin.sh(node, "pkill -KILL -u alice sshd")


@pytest.fixture
def behind_node3(admin, alice):
    """Alice's inventory, in which node1 can be reached only through node3."""
    inventory = yaml.safe_load((alice.folder / "inventory.yml").read_text())
    jump = admin.lab.host("node3").address
    inventory["all"]["hosts"]["node1"]["ansible_ssh_common_args"] = f"-o StrictHostKeyChecking=no -J alice@{jump}"
    path = alice.home / "behind 100%.yml"
    path.write_text(yaml.safe_dump(inventory, sort_keys=False))
    return path


def test_a_shell_survives_its_client_and_keeps_its_files(admin, alice, bob):
    ports = listening(admin, "node2")
    flags = ("--gpus", "1", "--limit", "node2", "--name", "dev", "--secret", "TOKEN", "--setup", "export READY=yes")
    with Screen(alice, "gpufab", "shell", *flags, env={"TOKEN": "hush"}) as first:
        job = first.see(rb"Job (\S+): a shell with 1 GPU on node2")[1].decode()
        first.see(rb"/workspace\$ ")
        first.type(b"sleep 999 & echo $(id -un) $GPUFAB_GPUS $TOKEN $READY $HF_HOME $(ls hold.py) | tee notes\n")
        first.see(rb"alice 1 hush yes /gpufab/cache/huggingface hold.py")
    assert listening(admin, "node2") == ports
    assert "belongs to alice" in bob.run("gpufab", "shell", job, "--", "true", code=1).err
    assert "only an admin" in bob.run("gpufab", "shell", job, "--force", "--", "true", code=1).err
    assert admin.run("gpufab", "shell", job, "--force", "--", "id", "-un").out == "alice\n"

    with Screen(alice, "gpufab", "shell", "dev") as second:
        second.see(rb"alice 1 hush")
        second.resize(111, 33)
        second.type(b"jobs; until [ \"$(stty size)\" = '33 111' ]; do :; done\n")
        second.type(b"python -c 'print(6 * 7, end=\"x\\n\"); import time; [time.sleep(1) for _ in range(999)]'\n")
        second.see(rb"Running +sleep 999")
        second.see(rb"42x")
        second.type(b"\x03")
        second.see(rb"KeyboardInterrupt")
        second.type(b"exit 5\n")
        second.see(rb"succeeded")
        assert second.code() == 5
    alice.run("gpufab", "jobs", "fetch", job, alice.home / "fetched")
    assert [path.read_text().split()[0] for path in (alice.home / "fetched").rglob("notes")] == ["alice"]


@pytest.mark.heavy
def test_a_shell_waits_its_turn_reconnects_detaches_and_stops_at_once(admin, alice, bob):
    holder = start_shell(bob, "--gpus", "2", "--limit", "node2")
    with Screen(alice, "gpufab", "shell", "--gpus", "1", "--limit", "node2") as impatient:
        job = impatient.see(rb"Job (\S+) is waiting")[1].decode()
        impatient.process.send_signal(signal.SIGINT)
        assert impatient.code() == 130
    assert alice.jobs()[job]["state"] == "stopped"

    with Screen(alice, "gpufab", "shell", "--gpus", "1", "--limit", "node2") as screen:
        job = screen.see(rb"Job (\S+) is waiting")[1].decode()
        bob.run("gpufab", "stop", holder, "--grace", "3000")
        screen.see(rb"/workspace\$ ")
        screen.type(b"kept=$((6 * 7)); echo set$kept\n")
        screen.see(rb"set42")
        drop_connections(admin, "node2")
        screen.see(rb"Reconnected")
        screen.type(b"echo still$kept\n")
        screen.see(rb"still42")
        assert screen.text.count(b"set42") == 1
        screen.type(b"\x1dd")
        screen.see(rb"keeps running")
        assert screen.code() == 0

    with Screen(alice, "gpufab", "shell", job) as screen:
        screen.see(rb"still42")
        admin.run("gpufab", "stop", "--force", job)
        screen.see(rb"stopped by ops")
        assert screen.code() == 130


@pytest.mark.heavy
def test_a_quick_command_and_a_time_limit_on_a_terminal(alice):
    with Screen(alice, "gpufab", "shell", "--cpu", "--", "sh", "-c", "tty; exit 3") as quick:
        quick.see(rb"\n/dev/pts/")
        quick.see(rb"exited with code 3")
        assert (quick.code(), quick.text.count(b"/dev/pts/")) == (3, 1)
    with Screen(alice, "gpufab", "shell", "--gpus", "1", "--time", "20s") as limited:
        limited.see(rb"/workspace\$ ")
        limited.see(rb"reaches its time limit")
        limited.see(rb"stopped after [^\n]*limit")
        assert limited.code() != 0


@pytest.mark.heavy
def test_pipes_are_binary_clean_and_a_member_is_told_about_the_workspace(alice, tmp_path):
    sent, received = tmp_path / "sent", tmp_path / "received"
    sent.write_bytes(os.urandom(5 << 20))
    job = alice.submit("--np", "1", "--script", "hold.py")
    for target in (["--cpu"], [job]):
        with sent.open("rb") as stdin, received.open("wb") as stdout:
            argv = ("gpufab", "shell", *target, "--", "sh", "-c", 'cat; echo "$0" >&2; exit 3', "a 'b' $(c)")
            process = alice.start(*argv, stdin=stdin, stdout=stdout)
            errors = process.communicate(timeout=120)[1]
        assert (process.returncode, received.read_bytes() == sent.read_bytes()) == (3, True), errors
        assert "a 'b' $(c)\n" in errors
    assert errors == "a 'b' $(c)\n"
    assert "shell --gpus 1 --limit node1" in alice.run("gpufab", "shell", "node1", "--", "true", code=1).err

    config = tmp_path / "config"
    config.write_text(alice.run("gpufab", "ssh-config", job).out)
    assert "the job's image has no sshd" in ssh(alice, config, "ssh", f"gpufab-{job}", "true", code=255).err


@pytest.mark.heavy
def test_a_breakpoint_on_another_node(alice):
    alice.write("debugged.py", DEBUGGED)
    job = alice.submit("--np", "6", "--script", "debugged.py", "--stall-timeout", "4")
    alice.await_log(job, f"gpufab shell {job} --rank 5")
    where = alice.run("gpufab", "shell", job, "--rank", "5", "--", "sh", "-c", "echo $RANK $GPUFAB_NODE $PWD").out
    assert where == f"5 {list(alice.jobs()[job]['nodes'])[1]} /workspace\n"
    assert "has no rank 6" in alice.run("gpufab", "shell", job, "--rank", "6", code=2).err
    alice.await_log(job, "loss 4", 5)
    first = next(iter(alice.jobs()[job]["nodes"]))
    alice.wait_for(first, f"test -e /run/gpufab/jobs/{job}/run/launcher")
    assert "has ended" in alice.run("gpufab", "shell", job, "--", "true", code=1).err
    with Screen(alice, "gpufab", "shell", job, "--rank", "5") as dropped:
        dropped.see(rb"\(Pdb\) ")
        dropped.type(b"loss *= 2; print(loss)\n")
        dropped.see(rb"90")
    assert "90" in alice.run("gpufab", "shell", job, "--rank", "5", input="p loss\n").out
    alice.run("gpufab", "shell", job, "--rank", "5", input="c\n")
    assert "rank 5] loss 90" in alice.run("gpufab", "logs", "-f", job).out


@pytest.fixture
def tensorboard(admin):
    """TensorBoard for the image's Python, on shared storage. The value is its path in a container."""

    def install(directory):
        for_image = ["--only-binary=:all:", "--python-version=3.11", f"--platform=manylinux2014_{os.uname().machine}"]
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", f"--target={directory}/packages"]
        subprocess.run([*pip, *for_image, *requirements], check=True)

    requirements = ("tensorboard==2.20.0", "setuptools<80")
    target = admin.lab.shared / "tensorboard"
    shutil.copytree(cached("tensorboard", requirements, install) / "packages", target, dirs_exist_ok=True)
    yield "/usr/local/python_projects/tensorboard"
    shutil.rmtree(target)


@pytest.mark.heavy
def test_tensorboard_through_a_jump_host(admin, alice, behind_node3, tensorboard):
    port = free_port()
    flags = ("--gpus", "1", "--limit", "node1", "--forward", f"{port}:6006", "--env", f"PYTHONPATH={tensorboard}")
    command = ("python", "-m", "tensorboard.main", "--logdir", "runs", "--load_fast", "false")
    started = alice.run("gpufab", "shell", "-i", behind_node3, "--detach", "--name", "tb", *flags, "--", *command)
    assert f"--forward {port}:6006" in started.out
    with alice.start("gpufab", "shell", "-i", behind_node3, "tb", "--forward", f"{port}:6006") as process:
        try:
            assert '"data_location": "runs"' in fetch(port, "/data/environment")
            assert admin.sh("node3", f"ss -Htnp dst {admin.lab.host('node1').address}:22 | grep -c sshd") != "0"
            bound = subprocess.run(["ss", "-Hltn", f"sport = {port}"], capture_output=True, text=True).stdout
            assert re.findall(rf"\S+:{port}", bound) == [f"127.0.0.1:{port}"]
            jobs = alice.jobs().keys()
            assert "cannot be used" in alice.run("gpufab", "train", "--np", "1", "--forward", port, code=2).err
            assert alice.jobs().keys() == jobs
            drop_connections(admin, "node3")
            assert "TensorBoard" in fetch(port)
        finally:
            process.terminate()
    assert [job["state"] for job in alice.jobs().values() if job["name"] == "tb"][-1] == "running"


@contextlib.contextmanager
def forwarding_forbidden(admin, node):
    path = "/etc/ssh/sshd_config.d/00-no-forwarding.conf"
    admin.sh(node, f"printf 'AllowTcpForwarding no\\nMaxSessions 3\\n' > {path}; systemctl reload ssh")
    try:
        yield
    finally:
        admin.sh(node, f"rm {path}; systemctl reload ssh")


@pytest.mark.heavy
def test_a_forwarded_port_follows_a_restart_to_a_node_that_forbids_forwarding(admin, alice):
    alice.write("where.py", WHERE)
    port = free_port()
    flags = ("--np", "1", "--limit", "node2,node3", "--max-restarts", "1", "--forward", f"{port}:8123")
    with contextlib.ExitStack() as cleanup:
        for node in ("node2", "node3"):
            cleanup.enter_context(forwarding_forbidden(admin, node))
        process = cleanup.enter_context(alice.start("gpufab", "train", *flags, "--script", "where.py", "--", "8123"))
        cleanup.callback(process.terminate)
        read_until(process, "serving 1")
        first = fetch(port)
        for _ in range(5):  # idle connections, as a browser keeps them, beyond MaxSessions
            cleanup.enter_context(socket.create_connection(("127.0.0.1", port)))
        with ThreadPoolExecutor() as pool:
            assert set(pool.map(fetch, [port] * 4)) == {first}
        admin.run("gpufab", "drain", first)
        cleanup.callback(admin.run, "gpufab", "drain", "--undo", first)
        admin.sh(first, "systemctl stop 'gpufab-keeper-*'")
        read_until(process, "serving 2")
        assert {first, fetch(port)} == {"node2", "node3"}


@pytest.fixture
def rsync(admin, tmp_path):
    """Builds the image `ssh`, which has sshd and rsync. The value is an rsync for this machine."""
    packages = debian.repository("bookworm", silently, ["rsync"])
    context = tmp_path / "image"
    context.mkdir()
    for name in ("rsync", "libpopt0", "libxxhash0"):
        package = next(packages.glob(f"{name}_*.deb"))
        subprocess.run(["dpkg-deb", "--extract", package, context / "rsync"], check=True)
    install = "apt-get -q update && apt-get -qy --no-install-recommends install openssh-server"
    lines = ["FROM python:3.11-slim-bookworm", f"RUN {install}", "COPY rsync/usr /usr"]
    (context / "Dockerfile").write_text("\n".join(lines))
    admin.run("gpufab", "image", "build", context, "--name", "ssh")
    libraries = next((context / "rsync/usr/lib").glob("*-linux-gnu"))
    return ["env", f"LD_LIBRARY_PATH={libraries}", context / "rsync/usr/bin/rsync"]


def start_ssh(site, config, program, *words, **options):
    """From another directory than the project's, as an editor would."""
    return site.start(shutil.which(program), *(["-F", config] if config else []), *words, cwd="/", **options)


def ssh(site, config, program, *words, code=0, input=None):
    stdin = {} if input is None else {"stdin": subprocess.PIPE}
    return site.finish(start_ssh(site, config, program, *words, **stdin), code, input)


def fetch_through_socks(proxy_port, port):
    with socket.create_connection(("127.0.0.1", proxy_port), 30) as proxy, proxy.makefile("rb") as replies:
        proxy.sendall(struct.pack("!BBH4Bx", 4, 1, port, 127, 0, 0, 1))
        assert replies.read(8)[1] == 0x5A
        proxy.sendall(b"GET / HTTP/1.0\r\n\r\n")
        return replies.read().decode().splitlines()[-1]


@pytest.mark.heavy
def test_real_ssh_scp_sftp_and_rsync_through_the_entry(admin, alice, bob, behind_node3, rsync, tmp_path):
    alice.write("where.py", WHERE)
    ports = listening(admin, "node1")
    flags = ("--name", "dev", "--image", "ssh", "--secret", "TOKEN")
    job = start_shell(alice, "--gpus", "1", "--limit", "node1", *flags, env={"TOKEN": "it's\nhush"})
    config = tmp_path / "config"
    config.write_text(alice.run("gpufab", "ssh-config", "-i", behind_node3).out)
    assert {path.stem for path in (alice.home / ".ssh").iterdir()} == {"id_ed25519"}
    assert "belongs to alice" in bob.run("gpufab", "ssh-config", job, code=1).err

    done = ssh(
        alice, config, "ssh", "gpufab-dev", 'touch ~/x; echo "$(id -un) $PWD $GPUFAB_JOB $TOKEN"; exit 3', code=3
    )
    assert (done.out, done.err) == (f"alice /workspace {job} it's\nhush\n", "")
    assert "/dev/pts/" in ssh(alice, config, "ssh", "-tt", "gpufab-dev", input="tty; exit\n").out

    sent = tmp_path / "sent"
    sent.write_bytes(os.urandom(3 << 20))
    ssh(alice, config, "scp", sent, "gpufab-dev:one")
    ssh(alice, config, "sftp", "-b", "-", "gpufab-dev", input="rename one two\n")
    ssh(alice, None, *rsync, "-e", f"ssh -F {config}", "gpufab-dev:two", tmp_path / "received")
    assert (tmp_path / "received").read_bytes() == sent.read_bytes()

    socks, local = free_port(), free_port()
    tunnels = ("-T", "-D", socks, "-L", f"{local}:localhost:8124")
    with start_ssh(alice, config, "ssh", *tunnels, "gpufab-dev", "python where.py 8124") as editor:
        try:
            read_until(editor, "serving")
            assert fetch_through_socks(socks, 8124) == fetch(local) == "node1"
            assert listening(admin, "node1") - ports == {"127.0.0.1:8124"}
        finally:
            editor.terminate()

    alice.run("gpufab", "stop", "dev")
    assert "is not running" in ssh(alice, config, "ssh", "gpufab-dev", "true", code=255).err
    start_shell(alice, "--gpus", "1", "--limit", "node2", *flags, env={"TOKEN": "x"})
    assert ssh(alice, config, "ssh", "gpufab-dev", "echo $GPUFAB_NODE").out == "node2\n"
