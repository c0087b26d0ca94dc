"""The role kubernetes through a cluster's life: from a bundle, growing and shrinking, and back to blank. In order."""

import json
import threading
from contextlib import contextmanager

import pytest

from provision.lab.waiting import wait_until
from tests.lab.kubernetes.cluster import kubectl, kubernetes_site, objects, ready_nodes
from tests.standins import kubernetes, plant_gpus

pytestmark = pytest.mark.heavy

TRAIN = ("gpufab", "train", "--backend", "kubernetes")
# Each rank reaches the first by its name, and the API server through its Service.
MEET = """
import os, socket, time
socket.create_connection(("kubernetes.default", 443), 20).close()
ranks, address = int(os.environ["WORLD_SIZE"]), (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
if os.environ["RANK"] == "0":
    server = socket.create_server(address)
    for _ in range(ranks - 1):
        print("heard", len(server.accept()[0].makefile("rb").read()))
else:
    while (link := socket.socket()).connect_ex(address):
        time.sleep(0.2)
    link.sendall(bytes(1_000_000))
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    settings = {"train_image": "python:3.11-slim-bookworm", "train_launcher": "env", "slots": 1}
    with kubernetes_site(tmp_path_factory.mktemp("role"), 3, **settings) as site:
        site.settings |= kubernetes.serve_operators(site.lab) if kubernetes.CRDS.is_dir() else {}
        site.configure(**site.settings)
        yield site


def assert_pods_meet(site, nodes):
    assert ready_nodes(site) == nodes
    done = site.run(
        *TRAIN, "--np", len(nodes), "--set", "gpus=false", "--script", site.write("meet.py", MEET), "--json"
    )
    assert sorted(one["node"] for event in done.events if event["event"] == "plan" for one in event["nodes"]) == nodes
    assert done.out.count("heard 1000000") == len(nodes) - 1


def test_two_nodes_become_a_cluster_from_a_bundle_with_no_source(site):
    site.run("gpufab", "bundle", "cluster.gpufab", "--on", "node3")
    site.lab.reinstall("node3")
    site.configure(**site.settings)
    site.keep_hosts("node1", "node2")
    checked = site.bootstrap("--check", "--bundle", "cluster.gpufab")
    assert "make the cluster" in [one["message"] for one in checked.results("changed")]
    hidden = site.lab.served.with_name("hidden")
    site.lab.served.rename(hidden)
    try:
        site.bootstrap("--bundle", "cluster.gpufab")
        site.assert_settled()
    finally:
        hidden.rename(site.lab.served)
    assert_pods_meet(site, ["node1", "node2"])
    assert site.sh("node1", "ip route show proto 213").split()[1:3] == ["via", site.lab.host("node2").address]


def test_a_node_is_added_unless_it_has_an_etcd_and_no_token_is_left(site):
    site.configure(**site.settings)
    site.sh("node3", "mkdir -p /var/lib/etcd/default")
    assert "whose data kubeadm would delete" in site.bootstrap(code=1).only("failed")["message"]
    site.sh("node3", "rmdir /var/lib/etcd/default")
    site.bootstrap()
    assert_pods_meet(site, ["node1", "node2", "node3"])
    site.assert_settled()
    assert wait_until(lambda: not objects(site, "secrets -n kube-system"), seconds=90)


def test_pods_meet_through_the_tunnel_and_after_a_reboot(site):
    site.configure(**site.settings, kubernetes_network="vxlan")
    site.bootstrap()
    site.lab.reboot("node2")
    site.assert_settled()
    for name in site.names:
        site.wait_for(name, "ip route show proto 213 | grep -q vxlan")
        assert "eth0" not in site.sh(name, "ip route show proto 213")
    assert_pods_meet(site, site.names)
    site.configure(**site.settings)


def test_what_a_cluster_cannot_take_is_refused(site):
    for change in ({"kubernetes_control_node": "node2"}, {"kubernetes_pod_subnet": "10.245.0.0/16"}):
        site.configure(**site.settings, **change)
        assert "is in a cluster that was made with" in site.bootstrap(code=2).events[-1]["cause"]
    site.configure(**site.settings, kubernetes_join=False)
    assert "the whole cluster would go" in site.bootstrap("--limit", "node1", code=1).only("failed")["message"]
    site.configure(**site.settings)


@contextmanager
def offering(site, name, count):
    """What the real device plugin's registration would do, once its pod runs."""
    done = threading.Event()

    def offer():
        if wait_until(lambda: done.is_set() or f"nvidia-device-plugin-{name}" in objects(site, "pods -A"), seconds=300):
            status = json.dumps({"status": {"capacity": {"nvidia.com/gpu": str(count)}}})
            kubectl(site, f"patch node {name} --subresource status --patch-file /dev/stdin", status)

    thread = threading.Thread(target=offer)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_a_gpu_belongs_to_kubernetes_or_to_ssh_jobs_and_never_changes_hands_in_use(site):
    gpus = [gpu.uuid for gpu in plant_gpus(site.lab, "node2", 3)]
    hold = site.write("hold.py", "import time; print('alive'); time.sleep(600)")
    site.write("host_vars/node2.yml", "{slots: 3, kubernetes_keep_gpus: [0]}")
    with offering(site, "node2", 2):
        site.bootstrap()
    plugin = objects(site, "pods -A")["nvidia-device-plugin-node2"]
    assert plugin["spec"]["containers"][0]["env"][0]["value"] == ",".join(gpus[1:])
    assert wait_until(
        lambda: objects(site, "pods -A")[plugin["metadata"]["name"]]["status"]["phase"] == "Running", seconds=60
    )
    assert "Kubernetes has GPUs of node2" in site.run("gpufab", "train", "--np", "2", code=2).err
    assert "Kubernetes" in site.run("gpufab", "status").out
    assert "but the cluster has 2 (node2: 2)" in site.run(*TRAIN, "--np", "3", code=2).err

    # The stand-in device plugin gives a pod no driver, so only a job that turns CUDA off can hold its GPUs.
    assert "CUDA does not start" in site.run(*TRAIN, "--script", hold, code=1).out
    over_ssh = site.submit("--script", hold)
    in_pods = site.submit("--script", hold, "--backend", "kubernetes", "--env", "CUDA_VISIBLE_DEVICES=-1")
    jobs = site.jobs()
    assert (jobs[over_ssh]["nodes"]["node2"]["gpus"], jobs[in_pods]["np"]) == (gpus[:1], 2)
    (pod,) = objects(site, f"pods -l gpufab/job={in_pods}").values()
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "2"}
    for kept, why in (("[]", f"job {over_ssh} is using them"), ("all", f"the pod default/{pod['metadata']['name']}")):
        site.write("host_vars/node2.yml", f"{{slots: 3, kubernetes_keep_gpus: {kept}}}")
        assert why in site.bootstrap().only("deferred")["message"]
    for job in (over_ssh, in_pods):
        site.run("gpufab", "stop", job, "--grace", "0")
    site.bootstrap()
    assert (
        site.run("gpufab", "train", "--np", "3", "--script", site.write("hi.py", "print('hi')")).out.count("] hi") == 3
    )
    site.write("host_vars/node2.yml", "{slots: 1, kubernetes_keep_gpus: all}")


def test_a_node_leaves_and_comes_back_and_a_reinstalled_one_joins_again(site):
    site.write("host_vars/node3.yml", "kubernetes_join: false")
    site.bootstrap()
    assert list(objects(site, "nodes")) == ["node1", "node2"]
    assert remains(site, "node3") == ""
    site.assert_settled()
    (site.folder / "host_vars/node3.yml").unlink()
    site.bootstrap()
    assert ready_nodes(site) == site.names
    site.lab.reinstall("node3")
    site.run("gpufab", "trust", "node3")
    site.bootstrap()
    assert_pods_meet(site, site.names)


def test_a_removed_node_cannot_register_again_and_pods_still_pull_with_the_new_password(site):
    site.run("gpufab", "remove", "node3")
    site.sh("node3", "systemctl restart kubelet")
    site.wait_for("node3", "journalctl -u kubelet -n 200 | grep -q 'Unable to register node'")
    itself = json.dumps({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node3"}})
    register = "kubectl --kubeconfig /etc/kubernetes/kubelet.conf create --validate=false -f - 2>&1 || true"
    assert "gpufab-former-nodes" in site.sh("node3", register, itself)
    assert list(objects(site, "nodes")) == ["node1", "node2"]
    site.keep_hosts("node1", "node2")
    assert (
        "] hi"
        in site.run(*TRAIN, "--np", "1", "--script", "hi.py", "--set", "gpus=false", "--set", "pull_policy=Always").out
    )


def remains(site, name):
    return site.sh(
        name,
        "pgrep -a 'kube|^etcd|coredns' || true;"
        "pgrep -af 'gpufab-containerd|pod-network' | grep -v pgrep || true;"
        "iptables-save | grep -E 'KUBE|CNI|GPUFAB-PODS' || true; ip -o link | grep gpufab- || true;"
        "ip route show proto 213; grep -E 'kubelet|gpufab-containerd' /proc/mounts || true;"
        "find /etc/kubernetes /etc/cni /var/lib/etcd /var/lib/containerd/gpufab-* -type f 2>/dev/null || true",
    )


def test_reset_undoes_it(site):
    assert "DELETE the cluster" in site.run("gpufab", "reset", "--yes").out
    for name in ("node1", "node2"):
        assert remains(site, name) == ""
        assert site.sh(name, "ls /usr/bin /etc/gpufab /etc/systemd/system | grep -iE 'kube|gpufab' || true") == ""
