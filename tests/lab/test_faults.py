"""Bootstrap is interrupted at seeded points in four ways, and the next run must end as an undisturbed one does."""

import itertools
import json
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from provision import role
from provision.engine.roles import RoleLoader
from tests.lab.harness import Site, fresh_site, small_images
from tests.standins import plant_gpus, vendor_repositories

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(5400)]

SEED = int(os.environ.get("GPUFAB_TEST_SEED", "1"))
TRIALS = 52
PHASES = RoleLoader(Path(os.devnull)).phases()
KINDS = [name for name, kind in vars(role).items() if role.Resource in getattr(kind, "__mro__", ())[1:]]
# What the default roles do not use on Debian. blank/test_site.py and test_driver.py interrupt some of it.
OPT_IN_PHASES = (
    *("install_driver", "load_driver", "attach", "populate", "lead", "join", "equip"),
    *("install_slurm", "lead_slurm", "join_slurm"),
)
OPT_IN_KINDS = (
    *("Dropped", "Export", "FirewallPeers", "Group", "Mount", "Sysctl", "TimeSync", "User", "UserAccess", "UserGroups"),
    *("Reboot", "DistributionMirror", "DnfRepository"),
    *("MirroredImage", "KernelModules", "KubernetesObjects"),
)
INSTALLING = threading.Lock()  # an inventory is written from all hosts, so none may be half erased
FAULTS = ("kill the controller", "cut the link", "fill the disk", "pull the plug")
LONG = ("apt-get install", "docker load", "docker build", "docker /etc/gpufab/docker", "systemctl restart")
TRAPPED = (Path(__file__).parents[1] / "standins/files/trapped-python").read_text()
ROLE = """
def system(cluster, node):
    yield File('/etc/demo.conf', 'new', restarts='demo')
    yield Command('once', ['touch', '/etc/demo.ran'], ['test', '-e', '/etc/demo.ran'])
"""
DEMO = """
[Service]
ExecStartPre=cp /etc/demo.conf /run/demo.seen
ExecStart=sleep infinity
[Install]
WantedBy=multi-user.target
"""
# Files whose content differs on every install. Their presence, owner and mode are still compared.
# The policy's two files are compared without the host keys, and the ids, serial and time that change with those.
RANDOM = (
    "ssh_host_|ssh_known_hosts|authorized_keys|ed25519|machine-id|shadow|/etc/gpufab/registry/|config.json|ca.crt|key.json"
    "|/var/lib/gpufab/.*json|ld.so.cache|/etc/gpufab/(policy|node).json"
)
STATE = f"""
places='/etc /root /usr/local /home/python_projects /var/lib/gpufab -path /var/lib/gpufab/registry -prune -o'
find $places ! -path '/root/.docker/*/*' -printf '%p %y %u:%g %m %l\\n'
find $places -type f -print | grep -vE '{RANDOM}' | xargs md5sum
for file in /etc/gpufab/policy.json /etc/gpufab/node.json; do
    echo $file $(grep -vE '"(written|serial|id|cluster)":| AAAA' $file)
done
dpkg-query -W -f '${{Package}} ${{Version}} ${{Status}}\\n'; dpkg --audit
for unit in ssh docker demo gpufab-workspace; do echo $unit $(systemctl is-enabled $unit); done
systemctl is-active ssh docker demo
docker ps -a --filter label=gpufab.role --format '{{{{.Names}}}} {{{{.State}}}}'
docker info -f '{{{{.LiveRestoreEnabled}}}} {{{{.RegistryConfig.Mirrors}}}} {{{{index .Runtimes "nvidia"}}}}'
docker exec horovod-env sh -c 'cat /version; nvidia-smi -L'
echo demo runs with $(cat /run/demo.seen)
sshd -T | grep -i permitrootlogin
ssh -o BatchMode=yes $(hostname) hostname
"""
WHOLE = """
import glob, json
for path in glob.glob('/etc/docker/*.json') + glob.glob('/var/lib/gpufab/**/*.json', recursive=True):
    json.load(open(path))
assert open('/etc/demo.conf').read() in ('old', 'new')
hosts = open('/etc/hosts').read()
assert 'localhost' in hosts and hosts.count('# BEGIN') == hosts.count('# END')
"""
SET_IMMUTABLE = """
import fcntl, os, struct, sys
directory = os.open(sys.argv[1], os.O_RDONLY)
flags = struct.unpack_from("i", fcntl.ioctl(directory, 0x80086601, bytes(8)))[0]
fcntl.ioctl(directory, 0x40086602, struct.pack("ii", flags | 0x10 if sys.argv[2] == "on" else flags & ~0x10, 0))
"""


class Trials:
    """A cluster of `names`, whose first node is reinstalled for every trial, and whose last meets the fault."""

    def __init__(self, lab, folder, vendors, *names):
        folder.mkdir()
        self.site, self.names, self.victim = Site(lab, folder), names, names[-1]
        self.site.add_role("demo", ROLE)
        self.settings = {
            **small_images(self.site),
            **{"docker_source": "docker-ce", "docker_repository": vendors.docker_url, "slots": None},
            **{"nvidia_repository": vendors.nvidia_url, "ssh_silence_timeout": 8, "ssh_connect_timeout": 3},
            **dict.fromkeys(("docker_key_fingerprint", "nvidia_key_fingerprint"), vendors.fingerprint),
            "cluster_roles": [
                "hosts",
                "ssh_keys",
                "sshd",
                "docker",
                "nvidia",
                "registry",
                "image",
                "workspace",
                "demo",
            ],
            "ansible_python_interpreter": "/usr/local/bin/trapped-python",
        }

    def prepare(self, name):
        site = self.site
        with INSTALLING:
            site.lab.reinstall(name, disk_mb=2000)
            site.configure(**self.settings)
        site.keep_hosts(*self.names)
        (site.folder / "inventory.known_hosts").unlink(missing_ok=True)
        plant_gpus(site.lab, name, 2)
        site.sh(name, "cat > /usr/local/bin/trapped-python; chmod 755 /usr/local/bin/trapped-python", TRAPPED)
        site.sh(
            name,
            "printf old > /etc/demo.conf; cat > /etc/systemd/system/demo.service; systemctl enable --now demo",
            DEMO,
        )

    def state(self):
        return {(name, line) for name in self.names for line in self.site.sh(name, STATE).splitlines()}

    def undisturbed(self):
        """Sets the state to reach, and returns the points that the run passed."""
        self.prepare(self.names[0])
        self.site.sh(self.victim, "rm -f /run/points")
        self.site.bootstrap()
        self.wanted = self.state()
        return [json.loads(line) for line in self.site.sh(self.victim, "cat /run/points").splitlines()]

    def attempt(self, point, fault, delay):
        site, name = self.site, self.victim
        self.prepare(self.names[0])
        site.sh(
            name, "rm -f /run/trapped /run/resume; cat > /run/trap", json.dumps({"point": point, "hold": not delay})
        )
        controller = site.start("gpufab", "bootstrap")
        try:
            site.wait_for(name, "test -e /run/trapped")
            time.sleep(delay)  # how far into a long step the fault comes
            if fault == "pull the plug":
                site.lab.power_off(name)
            elif fault == "kill the controller":
                controller.kill()
            elif fault == "cut the link":
                site.sh(name, "ip link set eth0 down")
            else:
                site.sh(
                    name,
                    "fallocate -l $(df --output=avail -k / | tail -1)K /filler || :; cat /dev/zero >> /filler || :",
                )
            if fault != "pull the plug":
                site.sh(name, "touch /run/resume")
        finally:
            site.finish(controller, code=None)
        if fault == "pull the plug":
            site.lab.power_on(name)
        site.sh(name, "ip link set eth0 up; rm -f /filler /run/trap; python3 -", WHOLE)
        site.bootstrap()
        assert sorted(self.state() ^ self.wanted) == []
        site.bootstrap("--check", "--fail-on-change")

    def failures(self, trials):
        found = []
        for trial in trials:
            try:
                self.attempt(*trial)
            except AssertionError as error:
                found.append(f"{trial}: {str(error)[-1500:]}")
            print(trial, "FAILED" if found and found[-1].startswith(str(trial)) else "ok", flush=True)
        return found


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with fresh_site(tmp_path_factory.mktemp("faults"), hosts=2) as site:
        yield site.lab, vendor_repositories(site.lab)


def choose(points, seeded):
    """A point in every phase and kind, the middle of every long step, and the rest by chance."""
    seeded.shuffle(points)
    one_each = [*dict(points).values(), *{point[0]: point for _, point in points}.values()]
    long = [point for _, point in points if point[2] in LONG]
    trials = [(point, 0) for point in one_each]
    trials += [(point, round(seeded.uniform(0.05, 3 if "apt" in point[2] else 0.5), 2)) for point in long]
    trials += [(point, 0) for _, point in points if point not in one_each][: TRIALS - len(trials)]
    return [(point, fault, delay) for (point, delay), fault in zip(trials, itertools.cycle(FAULTS))]


def test_from_blank_hosts(lab, tmp_path):
    workers = [Trials(lab[0], tmp_path / name, lab[1], name) for name in ("node1", "node2")]
    with ThreadPoolExecutor() as pool:
        passed = list(pool.map(Trials.undisturbed, workers))
        # 0 is a confirmation; refill is below
        assert {phase for phase, _ in passed[0]} == set(range(len(PHASES) - len(OPT_IN_PHASES)))
        # Both draw the same trials, in terms of their own node's name, and each runs half of them.
        trials = [choose(points, random.Random(SEED)) for points in passed]
        assert len(trials[0]) >= TRIALS
        kinds = {*KINDS, "GpuCheck", "InstalledAgent", "ExpectedHardware", "confirm"}
        assert {point[0] for point, _, _ in trials[0]} == kinds - {"RefilledImage", *OPT_IN_KINDS}
        halves = [trials[0][: TRIALS // 2], trials[1][TRIALS // 2 :]]
        failures = [line for found in pool.map(Trials.failures, workers, halves) for line in found]
    assert not failures, "\n\n".join(failures)


def test_while_a_survivor_refills_the_registry(lab, tmp_path):
    trials = Trials(lab[0], tmp_path / "pair", lab[1], "node1", "node2")
    trials.prepare("node2")
    trials.undisturbed()
    point = [point for _, point in trials.undisturbed() if point[0] == "RefilledImage"][-1]
    failures = trials.failures([(point, fault, 0.1 * index) for index, fault in enumerate(FAULTS)])
    assert not failures, "\n\n".join(failures)


def test_a_container_whose_start_docker_could_not_save_comes_back_after_a_reboot(lab, tmp_path):
    trials = Trials(lab[0], tmp_path / "unsaved", lab[1], "node1")
    trials.undisturbed()
    site = trials.site
    directory = site.sh("node1", "dirname $(docker inspect -f '{{.HostsPath}}' gpufab-registry)")
    # From runc's start on, an immutable directory keeps Docker from saving the state, as a disk does that fills then.
    runc = f'#!/bin/sh\ncase "$*" in *" start "*) python3 /run/immutable.py {directory} on;; esac\n'
    site.sh("node1", "cat > /run/immutable.py; docker stop -t 1 gpufab-registry", SET_IMMUTABLE)
    site.sh("node1", "cat > /usr/local/sbin/runc; chmod +x /usr/local/sbin/runc", f'{runc}exec /usr/sbin/runc "$@"\n')
    site.sh("node1", "docker start gpufab-registry; rm /usr/local/sbin/runc")
    site.sh("node1", f"python3 /run/immutable.py {directory} off")
    assert "gpufab-registry" not in site.sh("node1", "docker ps")
    started = site.sh("node1", "docker inspect -f '{{.State.Status}} {{.State.Pid}}' gpufab-registry")
    assert started.startswith("running")
    site.bootstrap()
    assert site.sh("node1", "docker inspect -f '{{.State.Status}} {{.State.Pid}}' gpufab-registry") == started
    assert sorted(trials.state() ^ trials.wanted) == []
    site.lab.reboot("node1")
    site.wait_for("node1", "docker ps | grep gpufab-registry")
