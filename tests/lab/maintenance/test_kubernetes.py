"""`upgrade` on a real Kubernetes cluster, whose control node is node1."""

import pytest

from tests.lab.harness import read_until
from tests.lab.kubernetes.cluster import kubectl, kubernetes_site, objects, ready_nodes
from tests.lab.maintenance.cluster import install_tool, note_boots, publish, steps
from tests.standins.vendors import package

pytestmark = pytest.mark.heavy

WAITING = "import os, time\nprint('alive')\nwhile not os.path.exists('/tmp/go'):\n    time.sleep(0.1)"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    settings = {"train_image": "python:3.11-slim-bookworm", "train_launcher": "env", "slots": 1}
    with kubernetes_site(tmp_path_factory.mktemp("kubernetes"), 2, **settings) as site:
        site.bootstrap()
        install_tool(site, site.names)
        note_boots(site)
        yield site


def cordoned(site):
    return [name for name, node in objects(site, "nodes").items() if node["spec"].get("unschedulable")]


def test_a_node_is_cordoned_until_its_pod_has_ended_and_an_earlier_cordon_stays(site):
    with package(site.lab.served / "updates", "kubelet", "99", "all", {}):
        pass  # an empty one, which would end the cluster
    publish(site)
    kubectl(site, "cordon node1")
    script = site.write("wait.py", WAITING)
    job = site.submit("--backend", "kubernetes", "--np", "1", "--set", "gpus=false", "--script", script)
    site.await_log(job, "alive")
    (pod,) = objects(site, f"pods -l gpufab/job={job}")
    process = site.start("gpufab", "upgrade")
    read_until(process, f"node2: waiting for the pod default/{pod}")
    assert (cordoned(site), steps(site)) == (["node1", "node2"], [])
    kubectl(site, f"exec {pod} -- touch /tmp/go")
    site.finish(process)
    assert steps(site) == ["install node2", "reboot node2", "install node1", "reboot node1"]
    assert (cordoned(site), ready_nodes(site)) == (["node1"], ["node1", "node2"])
    assert site.jobs()[job]["state"] == "succeeded"


def test_a_drain_cordons_the_node_and_waits_for_its_pod(site):
    script = site.write("wait.py", WAITING)
    job = site.submit("--backend", "kubernetes", "--np", "1", "--set", "gpus=false", "--script", script)
    site.await_log(job, "alive")
    (pod,) = objects(site, f"pods -l gpufab/job={job}")
    done = site.run("gpufab", "drain", "all", "--wait", "--timeout", "1", "--json", code=124)
    assert (cordoned(site), done.events[-1]["busy"]) == (site.names, {"node2": [f"the pod default/{pod}"]})
    site.run("gpufab", "drain", "all", "--undo")
    assert cordoned(site) == ["node1"]  # by hand, in the test above
