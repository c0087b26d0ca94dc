"""The health check, quarantines, and the way back."""

import json
import shutil

import pytest

from provision.lab.waiting import wait_until
from tests.standins import clear_xids, plant_xid

STANDIN = "/var/lib/nvidia-standin"
EVENTS = "/mnt/shared/health-events"


def tick(site, *names, times=1):
    for _ in range(times):
        for name in names:
            site.sh(name, "systemctl start gpufab-health.service")


def status(site, code):
    return site.run("gpufab", "status", "--json", "--timeout", "20", code=code).events[-1]["nodes"]


def stored(site, name):
    """The node's quarantines, as its last check left them."""
    return json.loads(site.sh(name, "cat /run/gpufab-health/health.json"))["quarantines"]


def release(site, name, *flags, code=0):
    return site.run("gpufab", "release", name, "--seconds", "1", "--json", *flags, code=code).events[-1]


def placed(site, *flags):
    plan = site.run("gpufab", "train", "--script", "hold.py", "--dry-run", "--json", *flags).events[-1]
    return {node["node"]: node["gpus"] for node in plan["nodes"]}


@pytest.fixture
def site(admin):
    yield admin
    admin.recover()
    for name in admin.names:
        clear_xids(admin.lab, name)


@pytest.fixture
def events(site, set_policy):
    """A function that returns the kinds and ids of the health check's events that the command has been given."""
    path = site.lab.shared / "health-events"
    path.touch()
    path.chmod(0o666)
    set_policy(notify_command=f'echo "$GPUFAB_EVENT_KIND $GPUFAB_EVENT_ID" >> {EVENTS}')

    def read():
        for name in site.names:
            site.wait_for(name, "! systemctl list-jobs | grep -q gpufab-notify")
        lines = [line.split() for line in path.read_text().splitlines()]
        return [(kind, identity) for kind, identity in lines if identity.startswith("quarantine-")]

    tick(site, *site.names)  # delivers what earlier tests have left
    read()
    path.write_text("")
    yield read
    path.unlink()


def test_a_restart_avoids_the_node_that_logged_xid_79_until_it_is_released(site, alice):
    job = site.submit("--script", "hold.py", "--np", "2", "--limit", "node2,node3", "--max-restarts", "1")
    (first,) = site.await_job(job, state="running")["nodes"]
    site.await_log(job, "alive 1", 2)
    site.sh(first, "systemctl stop gpufab-health.timer")  # so that only the restart can have seen the Xid
    try:
        plant_xid(site.lab, first, 79)
        site.sh(first, "pkill -KILL -f '[h]old.py'")
        assert first not in site.await_job(job, state="running", attempt=2)["nodes"]
        node = status(site, code=1)[first]
    finally:
        site.sh(first, "systemctl start gpufab-health.timer")
    assert (node["state"], node["free"]) == ("quarantined", 0)
    assert "Xid 79" in node["problems"][0]
    assert f"gpufab release {first}" in node["fix"]
    assert "gpufab-health.timer is stopped" in node["problems"][1]

    assert "only an admin" in alice.run("gpufab", "release", first, code=1).err
    assert len(release(site, first)["tested_gpus"]) == 2
    assert status(site, code=0)[first]["free"] == 2


@pytest.mark.heavy
def test_one_gpu_is_quarantined_beside_its_job_and_returns_by_itself_after_a_reboot(site, events):
    job = site.submit("--script", "hold.py", "--np", "2", "--limit", "node2")
    site.await_log(job, "alive 1", 2)
    bus = plant_xid(site.lab, "node2", 48, gpu=1)
    tick(site, "node2", times=2)
    assert site.jobs()[job]["state"] == "running"
    assert f"job {job} uses it" in release(site, "node2", code=1)["kept"][0]["cause"]
    site.run("gpufab", "stop", "--grace", "0", job)
    assert site.leftovers() == {}
    assert placed(site, "--limit", "node2") == {"node2": site.gpus["node2"][:1]}
    findings = site.run("gpufab", "doctor", "--json", "--skip", "speed", "--limit", "node2", code=1).events[-1]
    assert [one["nodes"] for one in findings["findings"] if one["kind"] == "quarantine"] == [["node2"]]

    site.lab.reboot("node2")
    tick(site, "node2")
    assert [one["gpu"] for one in stored(site, "node2")] == [bus]
    tick(site, "node2")
    site.wait_for("node2", "grep -q '\"entries\": \\[\\]' /var/lib/gpufab/health/quarantine.json")
    site.wait_for("node2", f"grep -q gpu-up {EVENTS}")
    (down, identity), up = events()
    assert (down, up) == ("gpu-down", ("gpu-up", identity))


@pytest.mark.heavy
def test_a_vanished_gpu_is_named_and_only_an_admin_can_accept_its_loss(site, tmp_path):
    device = site.lab.host("node3").pci / "0000:22:00.0"
    shutil.move(device, tmp_path / "device")
    site.sh("node3", f"mv {STANDIN}/gpus/01 {STANDIN}/lost")
    try:
        assert "0000:22:00.0 has left the PCI bus" in status(site, code=1)["node3"]["problems"][0]
        assert "node3" not in placed(site)
        tick(site, "node3", times=2)
        warnings = site.bootstrap("--roles", "health").results("warning")
        assert ["--accept" in warning["fix"] for warning in warnings] == [True]
        assert release(site, "node3", code=1)["kept"]
        assert release(site, "node3", "--accept")["accepted"] == ["the GPU at 0000:22:00.0"]
        assert status(site, code=0)["node3"]["free"] == 1
    finally:
        shutil.move(tmp_path / "device", device)
        site.sh("node3", f"mv {STANDIN}/lost {STANDIN}/gpus/01")
        site.bootstrap("--roles", "health")
    assert "0000:22:00.0" in site.sh("node3", "cat /var/lib/gpufab/health/baseline.json")


@pytest.mark.heavy
def test_a_driver_mismatch_fails_status_before_any_check(site):
    site.sh("node2", f"echo mismatch > {STANDIN}/driver")
    try:
        assert "mismatch" in " ".join(status(site, code=1)["node2"]["problems"])
    finally:
        site.sh("node2", f"echo working > {STANDIN}/driver")


@pytest.mark.heavy
def test_nothing_is_quarantined_when_every_node_looks_bad_at_once(site):
    for name in site.names:
        site.sh(name, "systemctl stop gpufab-health.timer")
    try:
        for name in site.names:
            plant_xid(site.lab, name, 119)
        tick(site, *site.names)
    finally:
        for name in site.names:
            site.sh(name, "systemctl start gpufab-health.timer")
    assert [one["withheld"] for name in site.names for one in stored(site, name)] == [True] * 3
    assert placed(site) == site.gpus
    assert "most nodes look bad at once" in site.run("gpufab", "status", "--timeout", "20", code=1).out


@pytest.mark.heavy
def test_a_node_that_is_down_can_be_drained_and_undrained(site):
    def drain(*flags):
        return site.run("gpufab", "drain", "node3", "--json", *flags).events[-1]

    def is_delivered():
        """An offer may time out, or belong to a check that began during the partition. The next check repeats it."""
        tick(site, "node1")
        return not site.host("node1").file("/var/lib/gpufab/health/drain-orders.json").exists

    site.lab.power_off("node3")
    try:
        assert drain("--reason", "new fan")["held_by"] == ["node1", "node2"]
        assert site.run("gpufab", "status", "--json", code=1).events[-1]["nodes"]["node3"]["drain"]["by"] == "ops"
        site.recover()
        refused = site.run("gpufab", "train", "--script", "hold.py", "--np", "1", "--limit", "node3", code=None)
        assert (refused.code != 0, "new fan" in refused.err) == (True, True)

        site.lab.partition("node3")
        drain("--undo")
        site.lab.partition("node3", healed=True)
        assert wait_until(is_delivered, seconds=60)
        assert list(placed(site, "--limit", "node3")) == ["node3"]
    finally:
        site.recover()
        drain("--undo")


@pytest.mark.heavy
def test_reboots_and_harmless_xids_cause_no_quarantine_and_no_event(site, events):
    for name in site.names:
        for code in (13, 31, 43, 94):
            plant_xid(site.lab, name, code)
        tick(site, name, times=2)
        assert json.loads(site.sh(name, "cat /run/gpufab-health/health.json"))["last_xids"] == {"0000:1a:00.0": 94}
    for name in ("node1", "node3"):
        site.lab.reboot(name)
        site.wait_for(name, "docker ps")
        tick(site, *site.names, times=2)
    assert [node["problems"] for node in status(site, code=0).values()] == [[], [], []]
    assert placed(site) == site.gpus
    events()
    assert (site.lab.shared / "health-events").read_text() == ""
    site.assert_settled()
