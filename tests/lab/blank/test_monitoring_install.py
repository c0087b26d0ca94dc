"""Installing and removing the role monitoring. team/test_monitoring.py has its metrics and alerts."""

import json

import pytest

from provision.lab.waiting import wait_until
from tests.lab.harness import BASICS, NO_DOCKER
from tests.lab.monitoring import (
    DIRECTORY,
    PACKAGES,
    UNITS,
    await_instances,
    await_scrapes,
    exporter_url,
    get,
    run_in_background,
)
from tests.lab.networks import cut_off, proxied, start_proxy

pytestmark = pytest.mark.heavy

NODES = ["node1", "node2"]
DATA = "/var/lib/gpufab/monitoring/prometheus"
# It also tries sshd, which shows that it can see an open port.
WATCHER = """
import socket, sys, threading, time

def watch(address, port):
    while True:
        try:
            socket.create_connection((address, port), 0.1).close()
        except OSError:
            time.sleep(0.05)
        else:
            return print(port, file=open("/tmp/open-ports", "a"), flush=True)

for address in sys.argv[1:]:
    for port in (22, 9090, 9093, 9094, 9100):
        threading.Thread(target=watch, args=(address, port)).start()
"""


def configure(site, names=NODES, **settings):
    site.configure(**{**BASICS, "cluster_roles": [*NO_DOCKER, "monitoring"], "monitoring_interval": 1, **settings})
    site.keep_hosts(*names)


def listeners(site, name):
    rows = site.sh(name, "ss -Hltun '( sport >= 9090 and sport <= 9101 )'").splitlines()
    return sorted(row.split()[4] for row in rows)


def main_pid(site, name, unit):
    return site.sh(name, f"systemctl show -p MainPID --value {unit}")


def test_through_a_proxy_no_port_is_ever_open_to_a_stranger_and_reset_undoes_it(site):
    proxy = start_proxy(site, "node3")
    site.lab.offer(*PACKAGES)
    cut_off(site, *NODES)
    addresses = [site.lab.host(name).address for name in NODES]
    run_in_background(site, "node3", "watcher", WATCHER, *addresses)
    configure(site, proxy=proxy)

    assert site.bootstrap("--check").totals("failed") == dict.fromkeys(NODES, 0)
    assert site.sh("node1", "find /etc -name '*prometheus*' -not -path '/etc/apt/*'") == ""
    assert "nobody is told" in site.bootstrap().only("warning")["message"]
    site.assert_settled()
    site.assert_settled("--check")
    await_scrapes(site, NODES)
    await_instances(site, "gpufab_metrics_timestamp_seconds", NODES)
    assert any("/prometheus-node-exporter_" in request for request in proxied(site, "node3"))
    assert not any(":9100" in request for request in proxied(site, "node3"))
    assert get(site, "node2", exporter_url(site, "node1")).returncode != 0

    # A run that is killed just after the install leaves the packages' own units enabled.
    site.sh("node1", f"systemctl enable {' '.join(PACKAGES)}")
    site.lab.reboot("node1")
    await_scrapes(site, NODES)
    wait_until(lambda: len(listeners(site, "node1")) >= len(PACKAGES), seconds=60)
    assert listeners(site, "node1") == [f"{addresses[0]}:9100", "127.0.0.1:9090", "127.0.0.1:9093"]
    assert site.bootstrap().totals("changed") == {"node1": 3, "node2": 0}

    site.run("gpufab", "reset", "--yes")
    for name in NODES:
        assert listeners(site, name) == []
        assert not any(site.host(name).package(package).is_installed for package in PACKAGES)
        assert site.sh(name, "find /etc -path '*gpufab*'; find /etc/systemd -name '*prometheus*'") == ""
    assert site.sh("node1", f"ls {DATA}")
    site.run("gpufab", "reset", "--yes", "--data")
    assert not site.host("node1").file(DATA).exists
    assert site.sh("node3", "sort -u /tmp/open-ports") == "22"


def test_from_a_bundle_and_as_nodes_come_and_go_and_the_server_moves(site):
    site.lab.offer(*PACKAGES)
    cut_off(site, "node2", "node3")
    configure(site, monitoring_node="node2")
    site.run("gpufab", "bundle")
    bundle = ("--bundle", "bundle.gpufab")
    site.bootstrap(*bundle)
    await_scrapes(site, NODES, on="node2")
    pid = main_pid(site, "node2", "gpufab-prometheus")
    site.sh("node2", f"HOME={DIRECTORY} amtool alert add alertname=Trial; systemctl start gpufab-health.service")
    assert "Alert Trial" in site.sh("node2", "journalctl --sync; journalctl -t gpufab-health")

    configure(site, site.names)
    site.bootstrap(*bundle)
    await_scrapes(site, site.names, on="node2")
    site.run("gpufab", "remove", "node3")
    await_instances(site, 'up{job="gpufab"}', NODES, on="node2")
    assert main_pid(site, "node2", "gpufab-prometheus") == pid

    configure(
        site, monitoring_node="node1", monitoring_server=False, monitoring_scrapers=[site.lab.host("node3").address]
    )
    site.bootstrap(*bundle)
    site.assert_settled(*bundle)
    (site.folder / "bundle.gpufab").unlink()
    assert len(listeners(site, "node1")) == len(listeners(site, "node2")) == 1
    assert site.sh("node2", f"ls {DATA}")
    assert not site.host("node1").package("prometheus").is_installed
    groups = json.loads(site.sh("node1", f"runuser -u nobody cat {DIRECTORY}/targets.json"))
    assert len(groups) == 2
    for group in groups:
        assert "node_load1" in get(site, "node3", f"http://{group['targets'][0]}/metrics").stdout


def test_someone_elses_exporter_is_left_alone_and_an_unprotected_one_does_not_start(site):
    site.lab.offer(*PACKAGES)
    site.sh("node2", "apt-get -qq update; apt-get -qqy --no-install-recommends install prometheus-node-exporter")
    site.wait_for("node2", "ss -Hltn sport = 9100 | grep -q .")
    theirs = main_pid(site, "node2", "prometheus-node-exporter")
    site.sh(
        "node3", "printf '[Service]\\nExecStart=/bin/true\\n' > /etc/systemd/system/prometheus-node-exporter.service"
    )
    # To the exporter, this is the same as a kernel in which systemd cannot filter.
    no_filter = "/etc/systemd/system/gpufab-node-exporter.service.d"
    site.sh("node1", f"mkdir {no_filter}; printf '[Service]\\nIPAddressAllow=any\\n' > {no_filter}/open.conf")
    own = {"monitoring_server": False, "monitoring_scrapers": [site.lab.host("node3").address]}

    configure(site, site.names, **own)
    failures = {result["node"]: result["message"] for result in site.bootstrap(code=1).results("failed")}
    assert "does not enforce IPAddressDeny" in failures["node1"], failures
    assert "port 9100 is in use" in failures["node2"]
    assert "is someone else's" in failures["node3"]
    assert listeners(site, "node1") == []

    site.sh("node1", f"rm -r {no_filter}; systemctl daemon-reload")
    configure(site, monitoring_exporter_port=9101, **own)
    site.bootstrap()
    assert "node_load1" in get(site, "node3", exporter_url(site, "node2", 9101)).stdout
    site.run("gpufab", "reset", "--yes")
    assert main_pid(site, "node2", "prometheus-node-exporter") == theirs
    assert site.host("node2").service("prometheus-node-exporter").is_enabled
    assert "active" not in site.sh("node2", f"systemctl is-active {UNITS} || true").split()
