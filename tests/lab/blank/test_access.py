"""Logging in, host keys, nodes that are down, and the roles that need no Docker."""

import os
import re
import subprocess

import paramiko
import pytest

from provision.config import inventory
from provision.config.access import Access
from provision.engine.bootstrap import Options, bootstrap
from provision.lab.waiting import wait_until
from provision.ssh import Session
from tests.lab.harness import BASICS, NO_DOCKER, REPOSITORY
from tests.lab.networks import remove_python

NODES = ["node1", "node2", "node3"]
NO_KEY = {**BASICS, "ansible_ssh_private_key_file": None}
APT_INSTALL = "apt-get -qq update; DEBIAN_FRONTEND=noninteractive apt-get -qqy --no-install-recommends install"


def test_login_by_password_agent_or_a_key_given_to_fab(site, tmp_path):
    site.configure(**NO_KEY, ansible_password=site.lab.password, ansible_become_password=None)
    assert all(site.bootstrap().totals("changed").values())

    site.configure(**NO_KEY, ansible_become_password=None)
    assert "no key or password" in site.run("gpufab", "bootstrap", code=1).err
    site.bootstrap(env={"GPUFAB_PASSWORD": site.lab.password})

    site.configure(**NO_KEY)
    site.run("fab", "-i", site.lab.key_file, "-i", "inventory.yml", "bootstrap")
    site.run("fab", "-i", "inventory.yml", "bootstrap", "-i", site.lab.key_file)

    socket = tmp_path / "agent"
    with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.DEVNULL) as agent:
        try:
            assert wait_until(socket.exists, seconds=30)
            subprocess.run(["ssh-add", "-q", site.lab.key_file], env={"SSH_AUTH_SOCK": socket}, check=True)
            site.bootstrap(env={"SSH_AUTH_SOCK": str(socket)})
        finally:
            agent.terminate()


def test_wrong_passwords_get_one_message_for_all_nodes(site):
    site.configure(**NO_KEY, ansible_password="not-the-password")
    done = site.run("fab", "bootstrap", code=1)
    assert done.err.count("the login as ops was refused (tried: the password)") == 1
    assert "node[1-3]" in done.err
    assert "not-the-password" not in done.text
    assert not (site.folder / "inventory.known_hosts").exists()

    site.configure(**BASICS, ansible_become_password="not-the-password")
    assert "sudo refused the password for ops" in site.run("fab", "bootstrap", code=1).err
    site.configure(**BASICS, ansible_become_password=None)
    assert "sudo needs a password for ops" in site.run("fab", "bootstrap", code=1).err

    site.sh("node1", "echo 'ops ALL=(ALL) NOPASSWD: ALL' > /etc/sudoers.d/ops")
    site.sh("node2", "gpasswd -d ops sudo")
    site.configure(**BASICS)
    refused = site.bootstrap(code=1).only("unreachable")
    assert refused["node"] == "node2"
    assert "sudoers" in refused["message"]


def test_root_is_not_locked_out_of_a_password_login(site):
    allow = "echo PermitRootLogin yes > /etc/ssh/sshd_config.d/root.conf; chpasswd; systemctl restart ssh"
    site.sh("node1", allow, f"root:{site.lab.password}\n")
    site.configure(**NO_KEY, ansible_user="root", ansible_password=site.lab.password)
    assert "would turn that login off" in site.bootstrap("--limit", "node1", code=1).only("failed")["message"]
    assert "permitrootlogin yes" in site.sh("node1", "sshd -T")
    site.configure(**BASICS)
    site.bootstrap()
    assert "permitrootlogin yes" not in site.sh("node1", "sshd -T")


def test_a_changed_host_key_is_refused_until_it_is_trusted(site):
    fingerprint = "ssh-keygen -lf /etc/ssh/ssh_host_ed25519_key.pub | cut -d' ' -f2"
    site.bootstrap()
    old = site.sh("node2", fingerprint)
    site.lab.reinstall("node2")
    refused = site.bootstrap(code=1).only("unreachable")
    assert old in refused["message"]
    assert site.sh("node2", fingerprint) in refused["message"]
    assert "gpufab trust node2" in refused["fix"]
    assert not site.host("node2").file("/var/lib/gpufab").exists
    site.run("fab", "trust", "node2")
    assert site.sh("node1", "ssh -o BatchMode=yes node2 hostname") == "node2"


def test_a_node_that_is_down_or_outside_the_limit_stays_in_the_cluster_files(site):
    files = "cat /etc/hosts /root/.ssh/authorized_keys /etc/ssh/ssh_known_hosts /etc/ssh/ssh_config.d/*"
    site.bootstrap()
    whole = site.sh("node1", files)
    site.sh("node1", ": > /etc/ssh/ssh_known_hosts")
    assert site.bootstrap("--limit", "node1").totals("changed") == {"node1": 1}
    assert site.sh("node1", files) == whole
    site.lab.power_off("node3")
    done = site.bootstrap(code=1)
    assert done.totals("unreachable") == {"node1": False, "node2": False, "node3": True}
    assert done.totals("changed") == done.totals("failed") == dict.fromkeys(NODES, 0)
    assert site.sh("node1", files) == whole


def test_the_setting_in_effect_is_checked_and_the_winning_line_named(site):
    site.sh("node1", "echo PermitRootLogin no > /etc/ssh/sshd_config.d/50-cloud-init.conf")
    site.sh("node2", "printf 'Match User root\\n  PermitRootLogin yes\\n' >> /etc/ssh/sshd_config")
    failure = site.bootstrap(code=1).only("failed")
    assert failure["node"] == "node2"
    assert re.search(r"/etc/ssh/sshd_config:\d+: +PermitRootLogin yes", failure["message"])
    assert site.sh("node3", "ssh -o BatchMode=yes node1 hostname") == "node1"


def test_a_login_that_sshd_refuses_is_found(site):
    site.sh("node2", "echo AllowUsers ops > /etc/ssh/sshd_config.d/users.conf")
    assert "root cannot log in to node2" in site.bootstrap(code=1).only("failed")["message"]


@pytest.mark.parametrize("manage", ["true", "localhost"])
@pytest.mark.heavy
def test_names_stay_off_loopback_after_cloud_init_runs(site, manage):
    seed = "/var/lib/cloud/seed/nocloud"
    site.sh("node2", f"{APT_INSTALL} cloud-init; mkdir -p {seed}")
    site.sh("node2", f"cat > {seed}/meta-data", "instance-id: one\nlocal-hostname: node2\n")
    site.sh("node2", f"cat > {seed}/user-data", f"#cloud-config\nmanage_etc_hosts: {manage}\nssh_deletekeys: false\n")
    config = "datasource_list: [NoCloud]\nnetwork: {config: disabled}\n"  # so that it looks for no metadata server
    site.sh("node2", "cat > /etc/cloud/cloud.cfg.d/99-local.cfg", config)
    boot = "rm -rf /run/cloud-init; cloud-init init --local >&2; cloud-init init >&2 || true; getent ahostsv4 node2"
    site.sh("node2", "echo 127.0.0.1 localhost > /etc/hosts")
    assert site.sh("node2", boot).startswith("127.0.1.1")
    site.bootstrap()
    assert {line.split()[0] for line in site.sh("node2", boot).splitlines()} == {site.lab.host("node2").address}
    assert site.bootstrap().totals("changed")["node2"] == 0


@pytest.mark.heavy
def test_python_is_installed_where_there_is_none(site):
    remove_python(site, "node3")
    assert "has no python3" in site.bootstrap("--check", code=1).only("unreachable")["message"]
    assert "package python3" in [result["resource"] for result in site.bootstrap().results("changed")]


def test_two_roles_that_claim_one_file_are_refused_before_any_change(site):
    site.add_role("mine", "def workload(cluster, node):\n    yield File('/etc/hosts', '')")
    site.configure(cluster_roles=[*NO_DOCKER, "mine"])
    assert "the roles mine and hosts both claim /etc/hosts" in site.bootstrap(code=2).err
    assert not site.host("node1").file("/var/lib/gpufab").exists


def test_a_second_operator_is_told_who_holds_the_nodes(site):
    wait = "['sh', '-c', 'touch /run/waiting; until test -e /run/go; do sleep 0.1; done']"
    site.add_role("slow", f"def system(cluster, node):\n    yield Command('w', {wait}, ['test', '-e', '/run/go'])")
    site.configure(cluster_roles=["slow"])
    first = site.start("gpufab", "bootstrap", "--limit", "node2")
    try:
        assert wait_until(lambda: site.host("node2").file("/run/waiting").exists, seconds=60)
        assert re.search(rf"node2 is locked by \S+@{os.uname().nodename}, since 20", site.bootstrap(code=1).err)
        assert not site.host("node1").file("/run/waiting").exists
    finally:
        site.sh("node2", "touch /run/go")
        site.finish(first)


def test_the_role_in_the_manual_works(site):
    manual = (REPOSITORY / "docs/reference/role-api.md").read_text()
    (site.folder / "roles/motd/templates").mkdir(parents=True)
    for path, text in re.findall(r"`(roles/motd/\S+)`:\n\n```\w*\n(.*?)```", manual, re.DOTALL):
        (site.folder / path).write_text(text)
    site.configure(cluster_roles=["motd"], motd_contact="ops@lab.example")
    assert site.bootstrap().totals("changed") == dict.fromkeys(NODES, 2)
    assert site.sh("node2", "cat /etc/motd") == "node2 is one of 3 nodes. Problems: ops@lab.example"
    assert site.host("node2").package("curl").is_installed
    site.assert_settled()


MANY = """
def system(cluster, node):
    for n in range({count}):
        yield Directory(f'/srv/{count}/{{n}}')
        yield File(f'/srv/{count}/{{n}}/file', 'text', reloads='ssh')
        yield Block('/srv/{count}/shared', str(n), ['line'])
        yield JsonKeys('/srv/{count}/keys.json', {{str(n): n}})
        yield Command(str(n), ['touch', f'/srv/{count}/{{n}}/ran'], ['test', '-e', f'/srv/{count}/{{n}}/ran'])
        yield Packages(['sudo'])
        yield Service('ssh')
"""


def test_round_trips_do_not_grow_with_the_number_of_resources(site, monkeypatch):
    """Counted at Paramiko: each time that the controller speaks after having listened."""
    turns = []

    def counting(method, turn):
        def counted(*arguments, **options):
            if turns[-1:] != [turn]:
                turns.append(turn)
            return method(*arguments, **options)

        return counted

    for owner, name, turn in (
        (paramiko.Channel, "send", "speak"),
        (paramiko.Channel, "exec_command", "speak"),
        (paramiko.Channel, "recv", "listen"),
    ):
        monkeypatch.setattr(owner, name, counting(getattr(owner, name), turn))
    monkeypatch.setattr(Session, "keep_alive", lambda self, sessions: None)  # heartbeats get no answer
    monkeypatch.setenv("HOME", str(site.home))
    site.configure(cluster_roles=["many"])
    path = site.folder / "inventory.yml"
    site.keep_hosts("node1")
    trips = []
    for count in (1, 40):
        site.add_role("many", MANY.format(count=count))
        for changes in (6 * count, 0):
            turns.clear()
            summary = bootstrap(inventory.load(path), Access(), Options(), lambda event: None)
            assert (summary.nodes["node1"].changed, summary.nodes["node1"].failed) == (changes, 0)
            trips.append(turns.count("speak"))
    # Start sudo, its password, the agent, facts, the sources, and the one phase. At first, no agent is stored.
    assert trips == [7, 6, 6, 6]
