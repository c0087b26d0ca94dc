"""One fault at a time: the right node and cause come first, and where the fix says bootstrap, bootstrap mends it."""

import dataclasses
import re

import pytest

from tests.lab.harness import NET

NODE = {f"node{number}": f"{NET}.{10 + number}" for number in (1, 2, 3)}
BOOTSTRAP = "bootstrap"
GPU = "/var/lib/nvidia-standin"
DEAD_MOUNT = (
    "exec 3<>/dev/fuse; mount -i -t fuse -o fd=3,rootmode=40000,user_id=0,group_id=0 dead /mnt/shared; sleep 600"
)
XID = "[ 512.1] NVRM: Xid (PCI:$bus): 79, pid=7, name=python, GPU has fallen off the bus."


@dataclasses.dataclass
class Fault:
    """`cause` is a pattern. `nodes`: those that the first finding names, if not the one where it is planted."""

    node: str
    plant: str
    undo: str
    kind: str
    cause: str
    nodes: tuple = ()
    severity: str = "error"


def rule(node, text, *finding, **more):
    return Fault(node, f"iptables -I {text}", f"iptables -D {text}", *finding, **more)


def over_the_share(node, options, then, *finding):
    return Fault(node, f"mount -t tmpfs -o {options} none /mnt/shared; {then}", "umount /mnt/shared", *finding)


def moved(node, path, *finding):
    return Fault(node, f"mv {path} /tmp/moved", f"mv /tmp/moved {path}", *finding)


def edited(node, path, script, *finding, **more):
    return Fault(node, f"cp {path} /tmp/kept; sed -i '{script}' {path}", f"cp /tmp/kept {path}", *finding, **more)


NEW = "-p tcp --syn --dport 10000:65535"
# Real changes to hosts and links.
REAL = {
    "loopback": Fault(
        "node2", "sed -i '1i 127.0.1.1 node2' /etc/hosts", BOOTSTRAP, "loopback", "127.0.1.1 in containers"
    ),
    "unknown name": Fault("node3", "sed -i '/ node2/d' /etc/hosts", BOOTSTRAP, "name", "cannot resolve node2"),
    "stale address": edited("node1", "/etc/hosts", f"s/^{NODE['node3']}/{NET}.99/", "name", f"node3 to {NET}.99"),
    "twin": Fault("node3", "hostname node1", "hostname node3", "hostname", "share the host name", ("node3", "node1")),
    "localhost": Fault("node2", "hostname localhost", "hostname node2", "hostname", "is localhost"),
    "firewall in": rule("node2", f"INPUT {NEW} -j DROP", "blocked", "from node1, node3 to node2"),
    "firewall out": rule("node3", f"OUTPUT {NEW} -j REJECT", "blocked", "from node3 to node1, node2"),
    "one direction": rule(
        "node3", f"INPUT {NEW} -s {NODE['node2']} -j DROP", "blocked", r"node2 to node3 \(", ("node3", "node2")
    ),
    "no route": Fault(
        "node2",
        f"ip route add prohibit {NODE['node3']}",
        f"ip route delete prohibit {NODE['node3']}",
        *("blocked", "from node2 to node3, and back", ("node2", "node3")),
    ),
    "path mtu": rule(
        "node3", f"INPUT -s {NODE['node1']},{NODE['node2']} -m length --length 1300:65535 -j DROP", "path-mtu", "node3"
    ),
    "mtu": Fault(
        "node2", "ip link set eth0 mtu 1400", "ip link set eth0 mtu 1500", "mtu", "MTU 1400", severity="warning"
    ),
    "throttled": Fault(
        "node3",
        "tc qdisc add dev eth0 root tbf rate 50mbit burst 64k latency 50ms",
        "tc qdisc delete dev eth0 root",
        *("slow-node", "from node3 to"),
        severity="warning",
    ),
    "docker stopped": Fault("node3", "systemctl stop docker.socket docker", BOOTSTRAP, "docker", "not running"),
    "docker hung": Fault(
        "node2", "kill -STOP $(pidof dockerd)", "kill -CONT $(pidof dockerd)", "docker", "not answer|hangs"
    ),
    "registry stopped": Fault("node1", "docker stop gpufab-registry", BOOTSTRAP, "registry", "does not answer"),
    "registry's CA": Fault("node3", "rm /etc/docker/certs.d/*/ca.crt", BOOTSTRAP, "registry", "does not answer"),
    "no image": Fault(
        "node3", "docker rm -f horovod-env; docker rmi -f $(docker images -q)", BOOTSTRAP, "image", "does not have"
    ),
    "disk full": over_the_share(
        "node2", "size=4m", "cat /dev/zero > /mnt/shared/x || true", "disk", "/mnt/shared is full"
    ),
    "inodes": over_the_share("node3", "nr_inodes=20", "touch $(seq -f /mnt/shared/%g 19)", "inodes", "0 of 20 inodes"),
    "read-only": over_the_share("node2", "ro", "true", "read-only", "/mnt/shared is read-only"),
    "not shared": over_the_share(
        "node1", "size=1g", "true", "shared-storage", "not the storage that node2, node3 share"
    ),
    "dead mount": Fault(
        "node3",
        f"[ -e /dev/fuse ] || mknod /dev/fuse c 10 229; systemd-run --unit=dead sh -c '{DEAD_MOUNT}';"
        "until grep -q ^dead /proc/1/mounts; do systemctl -q is-active dead; done",
        "systemctl stop dead; umount -l /mnt/shared",
        *("mount", "/mnt/shared does not respond"),
    ),
    "root refused": Fault(
        "node2", ": > /root/.ssh/authorized_keys", BOOTSTRAP, "root-ssh", "from node1, node3 to node2"
    ),
    "root's key lost": moved("node3", "/root/.ssh/gpufab_ed25519", "root-ssh", "from node3 to node1, node2"),
    "host keys unknown": Fault(
        "node1", ": > /etc/ssh/ssh_known_hosts", BOOTSTRAP, "root-ssh", "from node1 to node2, node3"
    ),
    "toolkit broken": moved("node2", "/usr/bin/nvidia-container-runtime-hook", "container", "does not start"),
    "no runc": moved("node3", "/usr/sbin/runc", "container", "does not start"),
}
# What stand-ins say.
REPLAYED = {
    "driver mismatch": edited("node2", f"{GPU}/driver", "s/working/mismatch/", "driver", "driver/library mismatch"),
    "driver not loaded": edited("node3", f"{GPU}/driver", "s/working/not-loaded/", "driver", "no working driver for 2"),
    "one GPU gone": moved("node1", f"{GPU}/gpus/03", "driver", "1 of the 4"),
    "ecc": edited("node2", f"{GPU}/gpus/01", "1i ecc.errors.uncorrected.volatile.total=3", "ecc", "3 uncorrected"),
    "xid": Fault(
        "node3",
        f"bus=$(sed -n 's/^pci.bus_id=0000\\(.*\\)\\..*/\\1/p' {GPU}/gpus/00);"
        f'printf \'#!/bin/sh\\necho "%s"\' "{XID}" | install /dev/stdin /usr/local/bin/dmesg',
        "rm /usr/local/bin/dmesg",
        *("xid", "Xid 79"),
    ),
    "mixed": edited(
        "node3", f"{GPU}/gpus/00", "s/^name=.*/name=Tesla T4/", "mixed-gpus", "Tesla T4", severity="warning"
    ),
}
IN_CI = ("loopback", "firewall in", "not shared", "xid")


def doctor(site, *flags, code=None):
    done = site.run("gpufab", "doctor", "--json", *flags, code=code)
    findings = done.events[-1]["findings"]
    assert done.code == any(one["severity"] == "error" for one in findings)
    return findings


def assert_first(findings, nodes, kind, cause, severity="error"):
    first = findings[0] if findings else {}
    assert (first.get("nodes"), first.get("kind"), first.get("severity")) == (list(nodes), kind, severity), findings
    assert re.search(cause, first["cause"]), first
    assert first["fix"]


def assert_well(site):
    assert doctor(site, "--skip", "speed", code=0) == []
    left = "docker ps -aq -f name=doctor; ls -A /run/gpufab /mnt/shared | grep doctor- || true"
    assert [site.sh(name, left) for name in site.names] == [""] * 3


def test_a_well_cluster_has_no_finding_and_is_left_as_it_was(site):
    assert_well(site)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in IN_CI else [pytest.mark.heavy]) for name in REAL | REPLAYED]
)
@pytest.mark.promise("doctor")
def test_a_fault_is_named_first(site, name):
    fault = (REAL | REPLAYED)[name]
    site.sh(fault.node, fault.plant)
    try:
        findings = doctor(site, *([] if fault.kind == "slow-node" else ["--skip", "speed"]))
    finally:
        site.bootstrap() if fault.undo == BOOTSTRAP else site.sh(fault.node, fault.undo)
    assert_first(findings, fault.nodes or [fault.node], fault.kind, fault.cause, fault.severity)
    if fault.undo == BOOTSTRAP:
        assert "gpufab bootstrap" in findings[0]["fix"]
        assert_well(site)


@pytest.mark.heavy
def test_a_dead_node(site):
    site.lab.power_off("node2")
    (finding,) = [one for one in doctor(site) if one["severity"] == "error"]
    assert_first([finding], ["node2"], "unreachable", "")


@pytest.mark.heavy
def test_a_wrong_clock(site):
    """Lab hosts share one real clock, so this node's Python is told another time."""
    ahead = "import time; now = time.time; time.time = lambda: now() + 3600"
    python = f'#!/bin/sh\nexec python3 $1 $2 $3 -c "{ahead}; $5" "$6"\n'
    site.sh("node2", "cat > /usr/local/bin/ahead; chmod +x /usr/local/bin/ahead", python)
    site.write("host_vars/node2.yml", "ansible_python_interpreter: /usr/local/bin/ahead")
    try:
        assert_first(doctor(site, "--skip", "speed"), ["node2"], "clock", "3600 s ahead")
    finally:
        (site.folder / "host_vars/node2.yml").unlink()


@pytest.mark.heavy
def test_an_account_with_another_uid(site):
    site.sh("node3", "usermod -u 2050 bob")
    try:
        assert_first(doctor(site, "-u", "bob", "--skip", "speed"), ["node3"], "uid", "2050 here and 2002")
    finally:
        site.sh("node3", "loginctl terminate-user bob || true; sed -i 's/^bob:x:2050:/bob:x:2002:/' /etc/passwd")
        site.sh("node3", "chown -R bob ~bob")


@pytest.mark.heavy
def test_a_training_link_that_is_down(site):
    site.configure(**site.settings, train_network="10.9.0.0/24")
    for number in (1, 2):
        site.sh(f"node{number}", f"ip address add 10.9.0.{number}/24 dev eth0")
    try:
        assert_first(doctor(site, "--skip", "speed"), ["node3"], "interface", "no address in 10.9.0.0/24")
    finally:
        for number in (1, 2):
            site.sh(f"node{number}", f"ip address delete 10.9.0.{number}/24 dev eth0")


@pytest.mark.heavy
def test_too_little_shared_memory(site):
    site.write("host_vars/node2.yml", "workspace_shm_size: 64m")
    try:
        site.bootstrap("--roles", "policy")
        assert_first(doctor(site, "--skip", "speed"), ["node2"], "shm", "64 MB")
    finally:
        (site.folder / "host_vars/node2.yml").unlink()
        site.bootstrap("--roles", "policy")


@pytest.mark.heavy
def test_an_infiniband_port_that_is_down_and_too_little_locked_memory(site):
    port = "/sys/class/infiniband/mlx5_0/ports/1"
    hide = "mkdir /tmp/class; cp -a /sys/class/net /tmp/class; mount --bind /tmp/class /sys/class"
    for name in site.names:
        state, link = ("1: DOWN", "2: Polling") if name == "node3" else ("4: ACTIVE", "5: LinkUp")
        site.sh(name, f"{hide}; mkdir -p {port}; cd {port}; echo {state} > state; echo {link} > phys_state")
    try:
        assert_first(doctor(site, "--skip", "speed"), ["node3"], "infiniband", "0 of the node's InfiniBand ports")
    finally:
        for name in site.names:
            site.sh(name, "umount /sys/class; rm -r /tmp/class")
    if (
        site.sh("node2", "ulimit -Hl") != "unlimited"
        and not site.lab.run("node2", ["sh", "-c", "ulimit -l unlimited"]).returncode
    ):
        return  # this lab may lift the limit, and so gpufab does
    site.sh("node2", "mkdir /dev/infiniband; mknod /dev/infiniband/uverbs0 c 1 3")
    try:
        assert_first(doctor(site, "--skip", "speed"), ["node2"], "memlock", "may lock only")
    finally:
        site.sh("node2", "rm -r /dev/infiniband")


def test_train_stops_at_a_blocked_port_before_the_job_exists_unless_told_not_to_look(site):
    fault, jobs = REAL["firewall out"], set(site.jobs())
    train = ("gpufab", "train", "--script", site.write("hi.py", "print('hi')"))
    on_any_port = (*train, "--launcher", "env", "--np", "6")
    site.sh(fault.node, fault.plant)
    try:
        assert "blocked from node3 to node1, node2" in site.run(*on_any_port, code=1).err
        assert set(site.jobs()) == jobs
        assert site.run(*on_any_port, "--no-preflight").out.count("] hi") == 6
        warned = site.run(*train, "--np", "8")  # tf-config has fixed ports
        assert "blocked from node3 to node1, node2" in warned.err
        assert warned.out.count("] hi") == 8
    finally:
        site.sh(fault.node, fault.undo)
