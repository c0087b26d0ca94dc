"""The roles site and nfs, and the firewall's peers, as pure functions of the inventory."""

import json
import re
import textwrap
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519

from provision.config import inventory
from provision.engine.bootstrap import Options, choose_roles, describe
from provision.engine.plan import check_conflicts, plan_all
from provision.engine.roles import RoleLoader
from provision.jobs.request import Request
from provision.jobs.ssh.build_spec import build_spec
from provision.role import Export, File, FirewallPeers, Mount, Note, Packages, User, UserAccess, training_container
from provision.shared.errors import InputError
from provision.ssh.fleet import Fleet

_PRIVATE = ed25519.Ed25519PrivateKey.from_private_bytes(bytes(32))
KEY = _PRIVATE.public_key().public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH).decode()
HEAD = """\
all:
  hosts:
    node1: {ansible_host: 192.0.2.1, ansible_user: ops}
    node2: {ansible_host: 192.0.2.2, %s}
    node3: {ansible_host: 192.0.2.3}
  vars:
    cluster_roles: [hosts, site, nfs]
    nfs_server: node1
"""
FIRST_LINE = HEAD.count("\n") + 1


@pytest.fixture
def load(tmp_path):
    """The fleet, the cluster and each node's roles, as far as bootstrap gets before it connects."""

    def load(variables="", node2=""):
        path = tmp_path / "inventory.yml"
        path.write_text(HEAD % node2 + textwrap.indent(variables, "    ") + "\n")
        fleet = Fleet(inventory.load(path))
        cluster = describe(fleet, Options())
        return fleet, cluster, choose_roles(RoleLoader(tmp_path), fleet, cluster, Options())

    return load


@pytest.fixture
def wanted(load, role_loader, make_facts):
    """What one node's roles want. `nodes` changes a node's attributes, by its name."""

    def wanted(kind, variables="", of="node1", family="debian", **nodes):
        _, cluster, roles = load(variables)
        for node in cluster.nodes:
            vars(node).update({"known": make_facts(family=family), **nodes.get(node.name, {})})
        node = next(node for node in cluster.nodes if node.name == of)
        steps = plan_all(role_loader.phases(), roles[of], cluster, node)
        check_conflicts(of, steps)
        return [step.item for step in steps if isinstance(step.item, kind)]

    return wanted


@pytest.mark.parametrize(
    ("name", "entry", "said"),
    [
        ("site_users", "{name: b, key: x}", "key is not a field\nDid you mean keys?"),
        ("site_users", "{uid: 5}", "without a name"),
        ("site_users", "a", "listed twice"),
        ("site_users", "'-o x'", "letters, digits"),
        ("site_users", "{name: b, uid: 0}", "whole number from 1"),
        ("site_users", "{name: b, uid: 2001}", "2001 is also a's"),
        ("site_users", "{name: ops, state: absent}", "gpufab logs in to"),
        ("site_users", "{name: root, state: absent}", "gpufab logs in to"),
        ("site_users", "{name: b, password: hunter2}", "is not a hash"),
        ("site_users", "{name: b, sudo: all}", "true, false or password"),
        ("site_users", f"{{name: b, keys: ['{KEY[:-4]}']}}", "no valid public key"),
        ("site_users", "{name: b, keys: ['-----BEGIN OPENSSH PRIVATE KEY----- hunter2']}", "a private key"),
        ("site_users", "{name: b, keys: [nosuch.pub]}", "cannot be read"),
        ("site_groups", "{name: b, gid: many}", "whole number"),
        ("site_packages", "curl=7", "without a version"),
        ("site_packages", "{name: sudo, state: absent}", "lock gpufab out"),
        ("site_services", "{name: ssh, running: false}", "needed for gpufab to log in"),
        ("site_files", "{path: etc/x, content: x}", "absolute path"),
        ("site_files", "{path: /etc/../x, content: x}", "without . or .."),
        ("site_files", "{path: /x}", "exactly one"),
        ("site_files", "{path: /x, content: x, mode: 644}", "in quotes"),
        ("site_files", "{path: /x, content: hunter2, secret: true, mode: '0644'}", "every user read"),
        ("site_files", "{path: /x, content: '', secret: true}", "wipe the secret"),
        ("site_files", "{path: /x, source: .}", "Is a directory"),
        ("site_files", "{path: /x, template: bad.j2}", "nosuch is not set"),
        ("site_files", "{path: /x, state: directory, content: x}", "does not go with"),
        ("site_mounts", "{path: /usr, source: 'a:/b'}", "in order to boot"),
        ("site_mounts", "{path: /x}", "source is missing"),
        ("site_mounts", "{path: /x, source: /dev/sdb1}", "another disk after a boot"),
        ("site_mounts", "{path: /x, source: //a/b, options: 'user=a,password=hunter2'}", "has a password"),
        ("site_mounts", "{path: /x, source: 'a:/b', options: [noauto]}", "behaves at boot"),
        ("site_time_servers", "'a b'", "host names"),
    ],
)
def test_a_bad_entry_is_refused_at_its_own_line(load, tmp_path, name, entry, said):
    (tmp_path / "bad.j2").write_text("a {{ nosuch }}\n")
    sound = {
        "site_users": "{name: a, uid: 2001}",
        "site_files": "{path: /a, content: a}",
        "site_mounts": "{path: /a, type: tmpfs}",
    }
    with pytest.raises(InputError) as refused:
        load(f"{name}:\n  - {sound.get(name, 'a')}\n  - {entry}")
    assert f"inventory.yml:{FIRST_LINE + 2}: {name}" in refused.value.cause
    assert said in str(refused.value)
    assert "hunter2" not in str(refused.value)


@pytest.mark.parametrize(
    ("variables", "node2", "said"),
    [
        ("site_users: [{name: a, uid: 5}]", "site_users: [{name: a, uid: 6}]", "not the same for every host"),
        ("site_sysctls:\n  vm.a: 1\n  ../x: 1", "", f":{FIRST_LINE + 2}: site_sysctls has '../x'"),
        ("site_sysctls: {vm.a: true}", "", "bad value"),
        ("site_users: {a: 1}", "", "must be a list"),
        ("", "nfs_server: ''", "nfs_server is not set"),
        ("", "nfs_server: nas", "not a node of this cluster"),
        ("", "nfs_server: node2", "differs between node2 and node1"),
        ("", "nfs_dir: /other", "differs between node2 and node1"),
        ("nfs_export_options: ['rw) *(rw']", "", "options of exports"),
    ],
)
def test_bad_settings_are_refused(load, variables, node2, said):
    with pytest.raises(InputError, match=re.escape(said)):
        load(variables, node2)


def test_a_uid_is_the_same_everywhere_and_follows_the_nodes_that_have_one(wanted):
    (first,), (last,) = (wanted(User, "site_users: [ann]", of=name) for name in ("node1", "node3"))
    assert first == last
    assert first.uid == 43347  # it must never change: nodes that are added later get it too
    has = {"files": {"/etc/passwd": "ann:x:1005:1007::/h:/s\n", "/etc/group": "ann:x:1007:\n"}}
    (user,) = wanted(User, "site_users: [ann]", node2=has)
    assert (user.uid, user.gid) == (1005, 1007)
    (note,) = wanted(Note, "site_users: [ann]", node2=has, node3={"files": {"/etc/passwd": "ann:x:9:9::/h:/s\n"}})
    assert "1005 on node2, 9 on node3" in note.message


def test_keys_come_before_packages_unless_they_need_a_package_or_a_mount(wanted):
    listed = "site_packages: [zsh]\nsite_users: [{name: z, shell: /bin/zsh}, {name: n, home: /shared/n}, a]"
    labels = [one.label() for one in wanted((Packages, UserAccess, Mount), listed, of="node2")]
    assert labels == ["access of a", "package zsh", "package nfs-common", "mount /shared", "access of z", "access of n"]


def test_chrony_is_installed_only_where_there_is_no_time_daemon(wanted):
    has = {"files": {"/lib/systemd/system/systemd-timesyncd.service": ""}}
    assert Packages(["chrony"]) in wanted(Packages, "site_time_sync: true")
    assert Packages(["chrony"]) not in wanted(Packages, "site_time_sync: true", node1=has) + wanted(Packages)


def test_names_follow_the_family(wanted):
    listed = "site_packages: [git, {name: vim, rhel: vim-enhanced}, {name: ncdu, rhel: ''}]\n"
    listed += "site_mounts: [{path: /nas, source: 'nas:/a'}]"
    for family, names in (
        ("debian", [["git", "vim", "ncdu", "nfs-common"], ["nfs-kernel-server"]]),
        ("rhel", [["git", "vim-enhanced", "nfs-utils"], ["nfs-utils"]]),
    ):
        assert [one.names for one in wanted(Packages, listed, family=family)] == names
    (file,) = wanted(File, "site_files: [{path: /etc/ssh/sshd_config.d/a.conf, content: x}]", family="rhel")
    assert file.restarts == "sshd"


def test_peers_have_their_training_addresses_and_are_named_when_down(wanted, make_facts):
    nodes = {
        "node2": {"known": make_facts(interfaces={"10.1.0.2": "ib0", "10.2.0.2": "ipmi", "fd00::2": "eth0"})},
        "node3": {"known": None},
    }
    for one in wanted((FirewallPeers, Export), "train_network: 10.1.0.0/24", **nodes):
        peers = {name: addresses for name, addresses in one.peers.items() if name != getattr(one, "own", "")}
        assert (peers, one.down) == ({"node2": ["192.0.2.2", "10.1.0.2"], "node3": ["192.0.2.3"]}, ["node3"])
    assert wanted(FirewallPeers, "hosts_open_firewall: false") == [FirewallPeers({}, [])]


def test_a_client_keeps_its_source_while_the_server_is_down(wanted):
    fstab = {"files": {"/etc/fstab": "[fd00::1]:/shared /shared nfs hard 0 0\n"}}
    assert wanted(Mount) == []
    assert wanted(Mount, of="node2", node2=fstab)[0].source == "192.0.2.1:/shared"
    assert wanted(Mount, of="node2", node2=fstab, node1={"known": None})[0].source == "[fd00::1]:/shared"


def test_jobs_get_the_folders_that_all_their_nodes_have(load, tmp_path):
    sets = "site_mounts: [{path: /sets, source: 'a:/b', options: ro, jobs: true}, {path: /x, type: tmpfs}]"

    def mounts(node2="", **request):
        return build_spec(Request(1, **request), load(sets, node2)[0], tmp_path).spec.mounts

    assert mounts(checkpoints="/shared/run") == [("/shared", "/shared"), ("/sets", "/sets", "readonly")]
    assert mounts("site_mounts: []", mounts=[("/other", "/shared")]) == [("/other", "/shared")]
    assert mounts("cluster_roles: [hosts], slots: 0") == mounts()


def test_the_workspace_follows_a_mount_that_comes_later(load, make_facts):
    def mounts(variables, node2=""):
        settings = load(variables, node2)[0].settings["node2"]
        usual = {"gpus": [], "entrypoints": "/kit", "key": "/key", "command": [], "workdir": "/", "env": {}}
        made = training_container("w", "workspace", "i", settings=settings, facts=make_facts(), **usual)
        return [mount[:2] for mount in made.mounts if "bind-propagation=rslave" in mount]

    assert mounts("workspace_dir: /shared") == [("/shared", "/usr/local/python_projects"), ("/shared", "/shared")]
    assert mounts("", "cluster_roles: [hosts]") == []


def test_a_secret_file_is_neither_shown_nor_shipped_as_code(load, tmp_path):
    for name in ("token.txt", "train.py"):
        (tmp_path / name).write_text("x")
    files = "site_files: [{path: /a, content: hunter2, secret: yes}, {path: /b, source: token.txt, secret: true}]"
    fleet = load(f"{files}\nsite_users: [{{name: a, password: '$6${'hunter2' * 4}'}}]")[0]
    assert "hunter2" not in json.dumps(fleet.inventory.hosts[0].shown())
    shipped = build_spec(Request(1, script="train.py"), fleet, tmp_path).code.snapshot.files
    assert [path.name for path in shipped] == ["train.py"]


def test_the_manuals_examples_are_sound(load, tmp_path):
    for name, text in {"keys/alice.pub": KEY, "files/motd.j2": "{{ inventory_hostname }}\n", "files/nas": "x"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    page = (Path(__file__).parents[2] / "docs/guides/provisioning.md").read_text()
    examples = re.findall(r"```yaml\n(.*?)```", page.partition("## Users, packages and files")[2], re.DOTALL)
    assert examples
    for example in examples:
        assert load(example.replace("ssh-ed25519 AAAA...", KEY))[2]["node1"]
