"""Real Prometheus scrapes the cluster, and real Alertmanager delivers its alerts."""

import json

import pytest

from provision.config import settings
from provision.lab.waiting import wait_until
from tests.lab.monitoring import (
    DIRECTORY,
    PACKAGES,
    UNITS,
    await_instances,
    await_scrapes,
    exporter_url,
    get,
    query,
    run_in_background,
)
from tests.prometheus import RULE_TESTS, unexpected_lint
from tests.standins import clear_xids, plant_gpus, plant_xid

pytestmark = pytest.mark.heavy

TOKEN = "s3cret-t0ken"
RECEIVED = "/tmp/alerts.jsonl"
RECEIVER = f"""
import http.server

class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        with open("{RECEIVED}", "ab") as file:
            file.write(self.rfile.read(int(self.headers["Content-Length"])).strip() + b"\\n")
        self.send_response(200)
        self.end_headers()

open("{RECEIVED}", "w").close()
http.server.HTTPServer(("127.0.0.1", 9999), Handler).serve_forever()
"""
MONITORED = {
    "cluster_roles": [*settings.shipped_defaults()["cluster_roles"], "monitoring"],
    "monitoring_interval": 1,
    "monitoring_down_after": "20s",
    "monitoring_webhook": f"http://127.0.0.1:9999/{TOKEN}",
}
# A reset would take the whole cluster from the other tests. blank/test_monitoring_install.py has one.
UNINSTALL = f"""
systemctl stop test-receiver || true
for unit in {UNITS}; do systemctl disable --now $unit || true; rm -f /etc/systemd/system/$unit.service; done
dpkg --purge {" ".join(PACKAGES)}
rm -rf {DIRECTORY} /var/lib/gpufab/monitoring /etc/systemd/system/prometheus*.d /run/gpufab-health/gpufab.prom
rm -f /etc/apt/sources.list.d/lab-*prometheus*
"""


@pytest.fixture(scope="module", autouse=True)
def _monitoring(admin):
    admin.lab.offer(*PACKAGES)
    try:
        run_in_background(admin, "node1", "test-receiver", RECEIVER)
        assert TOKEN not in apply(admin, "--diff").text
        check_health(admin, *admin.names)
        await_scrapes(admin, admin.names)
        yield
    finally:
        for name in admin.names:
            admin.sh(name, UNINSTALL)
        admin.configure(**admin.settings)
        admin.bootstrap()


def apply(admin, *flags, code=0, **changes):
    admin.configure(**{**admin.settings, **MONITORED, **changes})
    return admin.bootstrap(*flags, code=code)


def check_health(admin, *names):
    """What the timer does each minute."""
    for name in names:
        admin.sh(name, "systemctl start gpufab-health.service")


def received(admin, status="firing"):
    messages = [json.loads(line) for line in admin.sh("node1", f"cat {RECEIVED}").splitlines()]
    alerts = [alert["labels"] for message in messages for alert in message["alerts"] if alert["status"] == status]
    return {(labels["alertname"], labels["instance"]) for labels in alerts}


def await_alert(admin, alert, name, status="firing"):
    assert wait_until(lambda: (alert, name) in received(admin, status), seconds=90), query(admin, "ALERTS")


def test_a_jobs_gpus_are_scraped_under_dcgms_names_and_promtool_agrees(admin):
    job = admin.submit("--np", "8", "--script", "hold.py", "--name", "big-run")
    admin.await_log(job, "alive", 8)
    check_health(admin, *admin.names)
    series = await_instances(admin, f'DCGM_FI_DEV_GPU_TEMP{{instance=~".+", gpu=~".+", hpc_job="{job}"}}', admin.names)
    assert {gpu["UUID"] for gpu in series} == {uuid for uuids in admin.gpus.values() for uuid in uuids}
    assert all(gpu["hostname"] == gpu["Hostname"] == gpu["instance"] for gpu in series)
    assert query(admin, 'sum(gpufab_job_gpus{name="big-run"})') == [{"value": 8}]
    assert query(admin, "max(node_textfile_scrape_error)") == [{"value": 0}]
    lint = admin.sh("node1", "promtool check metrics < /run/gpufab-health/gpufab.prom 2>&1 || true")
    assert unexpected_lint(lint) == []
    assert apply(admin).totals("changed") == dict.fromkeys(admin.names, 0)


def test_only_the_server_reads_exporters_and_only_root_reads_alertmanager(admin):
    assert get(admin, "node1", exporter_url(admin, "node2")).returncode == 0
    assert "timed out" in get(admin, "node3", exporter_url(admin, "node2")).stderr
    assert "401" in get(admin, "node1", "http://127.0.0.1:9093/api/v2/status").stderr
    assert "group_by" in admin.sh("node1", f"HOME={DIRECTORY} amtool config show")
    assert admin.sh("node1", f"runuser -u alice -- grep -rls {TOKEN} /etc /var/lib/gpufab /var/log || true") == ""


def test_a_reboot_gives_no_alert_and_a_dead_node_and_a_lost_gpu_reach_the_receiver(admin):
    admin.lab.reboot("node2")
    check_health(admin, "node2")
    await_instances(admin, "gpufab_visible_gpus > 0", admin.names)
    await_instances(admin, "ALERTS", [])
    assert received(admin) == set()

    admin.lab.power_off("node3")
    try:
        plant_gpus(admin.lab, "node2", 1, keeps_baseline=True)
        check_health(admin, "node2")
        await_alert(admin, "NodeDown", "node3")
        await_alert(admin, "GpuLost", "node2")
    finally:
        plant_gpus(admin.lab, "node2", 2, keeps_baseline=True)
        admin.lab.power_on("node3")
        clear_xids(admin.lab, "node2")  # and the quarantine for its missing GPU
    await_alert(admin, "NodeDown", "node3", "resolved")
    assert not {name for _, name in received(admin)} - {"node2", "node3"}


def test_only_an_xid_of_a_hardware_class_gives_an_alert(admin):
    try:
        plant_xid(admin.lab, "node1", 94)
        check_health(admin, "node1")
        await_instances(admin, "DCGM_FI_DEV_XID_ERRORS == 94", ["node1"])
        assert query(admin, 'gpufab_health_fault{instance="node1"}') == []
        plant_xid(admin.lab, "node1", 79)
        check_health(admin, "node1")
        await_alert(admin, "GpuHardwareXid", "node1")
        await_instances(admin, 'ALERTS{alertname=~"Quarantine.*", instance="node1"}', ["node1"])
    finally:
        clear_xids(admin.lab, "node1")


def test_a_broken_receiver_file_is_never_loaded_and_no_receiver_means_notify_command(admin):
    before = admin.sh("node1", f"cat {DIRECTORY}/alertmanager.yml")
    broken = admin.write("alertmanager.yml", "route: {receiver: nosuch}\n")
    done = apply(admin, code=1, monitoring_webhook="", monitoring_alertmanager_config=broken)
    assert "does not pass validation" in done.only("failed")["message"]
    assert admin.sh("node1", f"cat {DIRECTORY}/alertmanager.yml") == before

    apply(admin, monitoring_webhook="", monitoring_down_after="10m", notify_command="cat >> /tmp/notified")
    admin.sh("node1", f"mkdir -p /tmp/rules; cp {DIRECTORY}/rules.yml /tmp/rules")
    admin.sh(
        "node1", "cat > /tmp/rules/tests.yml; promtool test rules /tmp/rules/tests.yml >&2", RULE_TESTS.read_text()
    )
    admin.sh("node1", f"HOME={DIRECTORY} amtool alert add alertname=Trial instance=node2")
    check_health(admin, "node1")
    assert "Alert Trial" in admin.sh("node1", "journalctl --sync; journalctl -t gpufab-health")
    admin.wait_for("node1", "grep -q Trial /tmp/notified")
    admin.sh("node1", "rm -r /tmp/notified /tmp/rules")
