"""`upgrade` with the driver's hold under apt and dnf, and on a Slurm cluster that gpufab did not install."""

import shutil

import pytest

from tests.lab.harness import BASICS, fresh_site, read_until
from tests.lab.maintenance.cluster import changes, install_tool, note_boots, publish, steps
from tests.standins import rhel
from tests.standins.drivers import WHOLE, driver_repository, rpm_driver_repository
from tests.standins.gpus import plant_cards

pytestmark = pytest.mark.heavy

SLURM = ("slurmctld", "slurmd", "slurm-client", "munge")
SLURM_CONF = """
ClusterName=lab
SlurmctldHost=node1({first})
SlurmUser=slurm
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
NodeName=gpu1 NodeHostname=node1 NodeAddr={first}
NodeName=gpu2 NodeHostname=node2 NodeAddr={second}
PartitionName=main Nodes=ALL Default=YES
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with fresh_site(tmp_path_factory.mktemp("systems"), hosts=4) as site:
        note_boots(site)
        yield site


def use(site, *names, **settings):
    site.configure(**BASICS | settings)
    site.keep_hosts(*names)
    steps(site)


def slurm_nodes(site):
    return site.sh("node1", "sinfo -Nh -o '%N %t %E'").replace("*", "").splitlines()


def test_slurm_is_drained_until_its_jobs_have_ended_and_an_earlier_drain_stays(site):
    site.lab.offer(*SLURM)
    install_tool(site, ["node1", "node2"])
    conf = SLURM_CONF.format(first=site.lab.hosts[0].address, second=site.lab.hosts[1].address)
    for name, packages in (("node1", SLURM), ("node2", SLURM[1:])):
        site.sh(name, f"apt-get -qqy --no-install-recommends install {' '.join(packages)}")
        site.sh(name, "cat > /etc/slurm/slurm.conf; printf %064d 7 > /etc/munge/munge.key", conf)
        site.sh(name, "echo CgroupPlugin=cgroup/v1 > /etc/slurm/cgroup.conf")  # the host is a container
        site.sh(name, f"systemctl restart munge; systemctl restart {' '.join(packages[:-2])}")
    site.wait_for("node1", "[ $(sinfo -Nh -o %t | grep -cx idle) = 2 ]")
    site.sh("node1", "scontrol update NodeName=gpu1 State=DRAIN Reason='new fans'")
    submit = "sbatch --parsable --no-requeue --chdir=/mnt/shared --wrap"
    job = site.sh("node1", f"{submit} 'touch began; until [ -e go ]; do sleep 0.1; done; touch first'")
    site.sh("node1", f"{submit} 'touch second'")
    site.wait_for("node1", "test -e /mnt/shared/began")
    use(site, "node1", "node2")
    publish(site)

    process = site.start("gpufab", "upgrade")
    read_until(process, f"node2: waiting for Slurm job {job} (root)")
    assert slurm_nodes(site) == ["gpu1 drain new fans", "gpu2 drng gpufab upgrade or reboot"]
    (site.lab.shared / "go").touch()
    site.finish(process)
    assert steps(site) == ["install node2", "reboot node2", "install node1", "reboot node1"]
    site.wait_for("node1", "test -e /mnt/shared/first -a -e /mnt/shared/second && squeue -h | wc -l | grep -qx 0")
    assert slurm_nodes(site) == ["gpu1 drain new fans", "gpu2 idle none"]

    site.sh("node1", "scontrol update NodeName=gpu2 State=DOWN Reason='bad cable'")
    site.run("gpufab", "reboot", "--limit", "node2")
    assert slurm_nodes(site)[1] == "gpu2 down bad cable"


def test_apt_keeps_the_drivers_hold_and_a_kernel_without_the_driver_is_not_booted(site):
    plant_cards(site.lab, "node3", switches="pci", nouveau=False)
    install_tool(site, ["node3"])
    use(site, "node3", cluster_roles=["driver"], slots=None, **driver_repository(site.lab).settings)
    site.bootstrap()
    version = publish(site, tail="")
    done = site.run("gpufab", "upgrade", "--json")
    assert changes(done) == {("node3", "packages"): f"install 1 package: lab-tool {version}"}
    assert site.sh("node3", "dpkg-query -W -f '${Version}' libnvidia-ml1") == f"{WHOLE}-1"

    publish(site, "mkdir -p /lib/modules/99.0; touch /boot/vmlinuz-99.0 /run/reboot-required")
    assert "kernel 99.0 has no NVIDIA module" in site.run("gpufab", "upgrade", code=1).err
    assert steps(site) == ["install node3", "install node3"]
    assert site.host("node3").file("/var/lib/gpufab/drain.json").exists
    site.run("gpufab", "upgrade", "--abort")
    assert not site.host("node3").file("/var/lib/gpufab/drain.json").exists

    site.sh("node3", "rm /boot/vmlinuz-99.0 /run/reboot-required")
    site.sh("node3", f"echo 'deb [trusted=yes] {site.lab.url}/nowhere ./' > /etc/apt/sources.list.d/broken.list")
    publish(site, "exit 1")
    done = site.run("gpufab", "upgrade", "--json", code=1)
    sources, install = done.results("failed")
    assert (sources["resource"], "post-installation script" in install["message"]) == ("package sources", True)
    site.sh("node3", "rm /etc/apt/sources.list.d/broken.list")
    publish(site, tail="")
    site.run("gpufab", "upgrade")
    assert site.sh("node3", "dpkg --audit; ls /var/lib/gpufab | grep -e drain -e maintenance || true") == ""


def test_dnf_keeps_the_drivers_hold_and_a_new_glibc_needs_a_reboot(site, monkeypatch):
    monkeypatch.setattr(site, "names", ["node4"])
    site.lab.offer("dnf-plugins-core")
    rhel.install_dnf(site)
    repository = rpm_driver_repository(site, "node4", rhel.rpm_repositories(site, "node4").fingerprint)
    site.sh("node4", "apt-get -qqy --no-install-recommends install dnf-plugins-core")
    site.sh("node4", "rm /usr/lib/python3/dist-packages/dnf-plugins/local.py")  # only Debian has it in there
    rhel.pass_for_rocky(site, "node4")
    plant_cards(site.lab, "node4", switches="pci", nouveau=False)
    sources = {"mirror_dnf": f"{site.lab.url}/el", "driver_epel_url": "none"}
    use(site, "node4", cluster_roles=["driver"], slots=None, **repository.settings, **sources)
    site.bootstrap()
    for version in ("1", "2"):
        spec = rhel._SPEC.format(name="glibc", version=version, head="")
        site.sh("node4", f"mkdir -p /tmp/tree; set -- /mnt/shared/rpms\n{rhel._BUILD}", spec)
    site.sh("node4", "rpm -i /mnt/shared/rpms/glibc-1-*; createrepo_c -q /mnt/shared/rpms")
    shutil.copytree(site.lab.shared / "rpms", site.lab.served / "rpms")
    site.sh("node4", "cat > /etc/yum.repos.d/new.repo", f"[new]\nbaseurl={site.lab.url}/rpms\ngpgcheck=0\n")
    site.lab.reboot("node4")
    steps(site)

    expected = {"packages": "install 1 package: glibc 2-1.el9", "reboot": "to load the new glibc"}
    for flags in (["--check"], []):
        done = site.run("gpufab", "upgrade", "--json", *flags)
        assert {resource: message for (_, resource), message in changes(done).items()} == expected
    assert steps(site) == ["reboot node4"]
    assert site.sh("node4", "rpm -q --qf '%{version} ' glibc libnvidia-ml") == f"2 {WHOLE}"
    assert site.run("gpufab", "upgrade", "--json").only("skipped")
