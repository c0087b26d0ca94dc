"""A removed node loses root on the others, and is sent nothing more."""

import contextlib
import shlex

import pytest

HELD = "pgrep -fc '^sleep 777[12]$' || true"
ADMINS_KEY = "/root/.ssh/admins_key"
ROOT_KEY = "/root/.ssh/gpufab_ed25519"
WITH_TOKEN = {"env": {"TOKEN": "hunter2-hunter2"}}
SAVES = """
import os, time
attempt, output = os.environ["GPUFAB_ATTEMPT"], os.environ["GPUFAB_OUTPUT"]
print("found", sorted(name for name in os.listdir(output) if name.startswith("saved")))
open(f"{output}/saved{attempt}", "w").close()
print("alive", attempt, flush=True)
time.sleep(600)
"""


@contextlib.contextmanager
def readmitted_afterwards(admin, name):
    try:
        yield
    finally:
        admin.run("gpufab", "trust", name)
        admin.bootstrap()


def hold_session(admin, source, target, line, *options):
    """Open a root session that stays, as a node's own or, with another key, as an admin's through that node."""
    ssh = shlex.join(["ssh", "-oBatchMode=yes", *options, target, line])
    admin.sh(source, f"systemd-run --quiet --collect --setenv=HOME=/root {ssh}")


def hold_nodes_session(admin, source, target):
    hold_session(admin, source, target, "setsid -f sleep 7771; sleep 7772")
    admin.wait_for(target, f'[ "$({HELD})" = 2 ]')


def start_on_node2_and_node3(admin, *flags):
    """A job with a secret, coordinated from node2, that may also use node1 later."""
    admin.write("saves.py", SAVES)
    admin.run("gpufab", "drain", "node1")
    try:
        job = admin.submit("--script", "saves.py", "--secret", "TOKEN", "--np", 4, *flags, **WITH_TOKEN)
        admin.await_log(job, "alive 1", 4)
    finally:
        admin.run("gpufab", "drain", "--undo", "node1")
    admin.sh("node2", f"test -d /run/gpufab/coordinators/{job}")
    return job


def job_files(admin, name):
    return admin.sh(name, "find /var/lib/gpufab/jobs /run/gpufab/jobs -type f -printf '%p %T@\\n' | sort")


@pytest.fixture
def admins_session(admin):
    """Root's session on node3 that comes from node2's address, with a key that is not node2's."""
    admin.sh("node2", f"rm -f {ADMINS_KEY}*; ssh-keygen -qt ed25519 -N '' -C tester -f {ADMINS_KEY}")
    public = admin.sh("node2", f"cat {ADMINS_KEY}.pub")
    admin.sh("node3", f"echo {shlex.quote(public)} >> /root/.ssh/authorized_keys")
    hold_session(admin, "node2", "node3", "sleep 7773", "-F/dev/null", f"-i{ADMINS_KEY}")
    admin.wait_for("node3", "pgrep -f '^sleep 7773$'")
    yield
    admin.sh("node3", "sed -i '/ tester$/d' /root/.ssh/authorized_keys; pkill -f '^sleep 7773$' || true")
    admin.sh("node2", f"rm {ADMINS_KEY}*")


@pytest.mark.usefixtures("admins_session")
def test_a_removed_node_loses_root_and_the_job_that_it_coordinated_resumes_without_it(admin):
    job = start_on_node2_and_node3(admin)
    hold_nodes_session(admin, "node2", "node3")
    with readmitted_afterwards(admin, "node2"):
        done = admin.run("gpufab", "remove", "node2")
        assert f"job {job} (ops) has failed. Its owner can continue it with `gpufab resume {job}`" in done.err, done
        assert "rotate them: TOKEN (ops)" in done.err
        assert admin.sh("node3", HELD) == "0"
        assert admin.sh("node3", "pgrep -fc '^sleep 7773$'") == "1"
        assert admin.leftovers() == {}
        assert admin.lab.run("node2", ["ssh", "-oBatchMode=yes", "node3", "true"]).returncode == 255
        assert admin.lab.run("node3", ["ssh", "-oStrictHostKeyChecking=no", "node2", "true"]).returncode == 255

        before = job_files(admin, "node2")
        admin.run("gpufab", "resume", "--detach", job, **WITH_TOKEN)
        assert "found ['saved1'" in admin.await_log(job, "alive 2")
        assert "node2" not in admin.jobs()[job]["nodes"]
        admin.run("gpufab", "stop", "--grace", 0, job)
        assert job_files(admin, "node2") == before


@pytest.mark.heavy
def test_a_job_that_may_restart_moves_off_a_removed_node_by_itself(admin):
    job = start_on_node2_and_node3(admin, "--max-restarts", 2)
    with readmitted_afterwards(admin, "node3"):
        done = admin.run("gpufab", "remove", "node3")
        assert f"job {job} (ops) restarts by itself" in done.err, done
        before = job_files(admin, "node3")
        assert "found ['saved1'" in admin.await_log(job, "alive 2")
        assert "node3" not in admin.jobs()[job]["nodes"]
        admin.run("gpufab", "stop", "--grace", 0, job)
        everywhere = ("--detach", "--script", "hold.py", "--secret", "TOKEN", "--np", 8)
        assert admin.run("gpufab", "train", *everywhere, code=None, **WITH_TOKEN).code
        admin.assert_settled()
        assert job_files(admin, "node3") == before


@pytest.mark.heavy
def test_a_node_that_missed_the_removal_ends_the_sessions_at_its_next_bootstrap(admin):
    hold_nodes_session(admin, "node3", "node2")
    with readmitted_afterwards(admin, "node3"):
        admin.sh("node1", "systemctl stop gpufab-health.timer gpufab-health.service")  # or it would bring the removal
        admin.keep_hosts("node1", "node3")
        try:
            admin.run("gpufab", "remove", "node3")
        finally:
            admin.configure(**admin.settings)
        assert admin.sh("node2", HELD) == "2"
        assert not logs_in(admin, "node2", "node1")
        changes = admin.bootstrap().results("changed")
        assert ("node2", "end 1 root session") in [(change["node"], change["message"]) for change in changes]
        assert admin.sh("node2", HELD) == "0"


def logs_in(admin, source, target, *options):
    return admin.lab.run(source, ["ssh", "-oBatchMode=yes", *options, target, "true"]).returncode == 0


@pytest.mark.heavy
def test_a_node_that_was_down_is_no_way_to_the_others_and_gets_the_removal_from_their_timer(admin):
    with readmitted_afterwards(admin, "node3"):
        admin.lab.power_off("node2")
        try:
            done = admin.run("gpufab", "remove", "node3", code=1)
            admin.sh("node1", "systemctl stop gpufab-health.timer gpufab-health.service")  # to hold the window open
        finally:
            admin.lab.power_on("node2")
        assert "node2 missed a removal" in done.err, done
        admin.wait_for("node2", "docker ps")
        admin.wait_for("node3", "ssh -oBatchMode=yes -oConnectTimeout=3 node2 true")
        hold_nodes_session(admin, "node3", "node2")
        admin.sh("node2", f"cp -p {ROOT_KEY} /run/copied_key")
        assert not logs_in(admin, "node2", "node1")

        admin.sh("node1", "systemctl start gpufab-health.timer")
        admin.wait_for("node2", "grep -q '\"node2\": ' /etc/gpufab/removed.json")
        assert admin.sh("node2", HELD) == "0"
        assert not logs_in(admin, "node3", "node2")
        status = admin.run("gpufab", "status", "--json", "--timeout", "20", code=1)
        assert status.events[-1]["nodes"]["node2"]["state"] == "unreachable"
        assert "suspended" in status.out

        admin.bootstrap()
        admin.assert_settled()
        assert logs_in(admin, "node2", "node1")
        assert not logs_in(admin, "node2", "node1", "-F/dev/null", "-i/run/copied_key")
        admin.sh("node2", "rm /run/copied_key")
        admin.run("gpufab", "train", "--dry-run", "--script", "hold.py", "--np", 6)
