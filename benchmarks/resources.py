"""Twenty resources on eight hosts: gpufab, pyinfra, Ansible with Mitogen, and tuned Ansible."""

import functools
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import hosts
from benchmarks.figures import Figure, in_turns, require
from benchmarks.hosts import PEERS, Argv
from tests.lab.harness import Site

_DELAYED_PORT = 2222
_KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA twenty@lab"
_INSTALL = "apt-get -qq update; DEBIAN_FRONTEND=noninteractive apt-get -qq install at cron bzip2 less tree python3-apt"
_KEEP = "cp /etc/hosts /root/.ssh/authorized_keys /var/tmp/"
_BLANK = """
cat /var/tmp/hosts > /etc/hosts; cat /var/tmp/authorized_keys > /root/.ssh/authorized_keys
rm -rf /srv/twenty-* /var/lib/gpufab /var/log/gpufab.log /run/gpufab /root/.ansible
find /etc/systemd -name 'gpufab-*' -delete; sync
"""
_DRIFT = """
sed -i '/ node2$/s/^10/11/' /etc/hosts; sed -i '/ twenty@lab$/d' /root/.ssh/authorized_keys
chmod 777 /srv/twenty-[012]; rmdir /srv/twenty-3
cd /srv/twenty-0; rm plain-0; chmod 600 plain-1; echo other | tee -a plain-2 plain-3 > plain-4
cd /srv/twenty-1; rm rendered-0; chmod 666 rendered-1; echo other | tee -a rendered-2 > rendered-3
dpkg --remove bzip2 less tree; systemctl stop atd; systemctl disable --now cron
"""
_STATE = """
grep '^1[01]\\.' /etc/hosts | sort; grep ' twenty@lab$' /root/.ssh/authorized_keys
stat -c '%a' /srv/twenty-? /srv/twenty-?/*; cat /srv/twenty-?/*
dpkg-query -W -f '${db:Status-Status}\\n' bzip2 less tree; systemctl is-active atd cron; systemctl is-enabled atd cron
"""
_TIMES = "stat -c '%n %i %y' /etc/hosts /root/.ssh/authorized_keys /srv/twenty-?/*"


def _add_delay(site: Site, round_trip_ms: int) -> None:
    for host in site.lab.hosts:
        start = f"systemd-run python3 /var/tmp/delay.py {host.address} {_DELAYED_PORT} {round_trip_ms}"
        site.sh(host.name, f"cat > /var/tmp/delay.py; {start}", (hosts.PROGRAMS / "delay.py").read_text())
        site.wait_for(host.name, f"ss -Hltn sport = {_DELAYED_PORT} | grep -q .")
    known = site.home / ".ssh/known_hosts"
    known.write_text(re.sub(r"(?m)^\S+", rf"[\g<0>]:{_DELAYED_PORT}", known.read_text()))
    site.configure(**site.settings, ansible_port=_DELAYED_PORT)


def _sides(site: Site, port: int) -> dict[str, tuple[Argv, dict[str, str]]]:
    shutil.copytree(Path(__file__).parent / "twenty", site.folder, dirs_exist_ok=True)
    known = f"{site.home}/.ssh/known_hosts"
    data = {"ssh_user": "root", "ssh_key": str(site.lab.key_file), "ssh_known_hosts_file": known, "twenty_key": _KEY}
    nodes = [(host.name, {"ssh_hostname": host.address, "ssh_port": port, **data}) for host in site.lab.hosts]
    site.write("hosts.py", f"nodes = {nodes}")
    ansible = {
        "ANSIBLE_FORKS": str(len(site.names)),
        "ANSIBLE_PIPELINING": "1",
        "ANSIBLE_SSH_ARGS": f"{hosts.ssh_options(site)} -oControlMaster=auto -oControlPersist=30m",
        "ANSIBLE_SSH_CONTROL_PATH_DIR": str(site.home),
        "ANSIBLE_STRATEGY": "free",
    }
    (plugins,) = PEERS.parent.glob("lib/*/site-packages/ansible_mitogen/plugins/strategy")
    mitogen = {**ansible, "ANSIBLE_STRATEGY_PLUGINS": str(plugins), "ANSIBLE_STRATEGY": "mitogen_free"}
    playbook: Argv = [PEERS / "ansible-playbook", "-i", "inventory.yml", "playbook.yml"]
    playbook = [*playbook, "-e", "ansible_python_interpreter=/usr/bin/python3 ansible_ssh_common_args=''"]
    return {
        "gpufab": (["gpufab", "bootstrap"], {}),
        "pyinfra": ([PEERS / "pyinfra", "--yes", "--no-wait", "hosts.py", "deploy.py"], {}),
        "Ansible with Mitogen": (playbook, mitogen),
        "Ansible": (playbook, ansible),
    }


def _require_wanted_state(site: Site, side: str) -> None:
    for name, found in hosts.everywhere(site, f"set +e; {_STATE} true").items():
        wanted = [
            *(f"{host.address} {host.name}" for host in site.lab.hosts),
            _KEY,
            *["750"] * 4 + ["644"] * 5 + ["640"] * 4,
            *["The same on every host."] * 5,
            *(f"File {number} of {name}." for number in range(4)),
            *["installed"] * 3 + ["active"] * 2 + ["enabled"] * 2,
        ]
        require(found.splitlines() == wanted, f"{side} left {name} like this:\n{found}")


def _turn(site: Site, side: str, argv: Argv, env: dict[str, str], drifted: set[str]) -> tuple[float, float]:
    """A first run and a no-change run. Each side also has drift to repair, once."""
    hosts.everywhere(site, _BLANK)
    first = hosts.run(site, argv, env).seconds
    _require_wanted_state(site, side)
    before = hosts.everywhere(site, _TIMES)
    again = hosts.run(site, argv, env).seconds
    require(hosts.everywhere(site, _TIMES) == before, f"{side} wrote files in its second run")
    if side not in drifted:
        drifted.add(side)
        hosts.everywhere(site, _DRIFT)
        print(f"  {side} repairs drift in {hosts.run(site, argv, env).seconds} s", flush=True)
        _require_wanted_state(site, side)
    return first, again


def measure(runs: int, round_trip_ms: int = 0) -> Iterator[Figure]:
    print(subprocess.getoutput(f"{PEERS}/pip freeze | grep -iE '^(ansible-core|mitogen|pyinfra)='"))
    with hosts.root_site(8, cluster_roles=["twenty"], twenty_key=_KEY) as site:
        site.lab.offer("at", "bzip2", "cron", "less", "python3-apt", "tree")
        hosts.everywhere(site, f"{_INSTALL}; {_KEEP}")
        port = _DELAYED_PORT if round_trip_ms else 22
        if round_trip_ms:
            _add_delay(site, round_trip_ms)
        drifted: set[str] = set()
        sides: dict[str, Callable[[], tuple[float, float]]] = {
            name: functools.partial(_turn, site, name, *how, drifted) for name, how in _sides(site, port).items()
        }
        floor: Argv = [sys.executable, hosts.PROGRAMS / "floor.py", site.lab.key_file, str(port)]
        floor = [*floor, *hosts.addresses(site)]
        try:
            times = in_turns({**sides, "the floor": lambda: (0.0, hosts.run(site, floor).seconds)}, runs)
        finally:
            for socket in filter(Path.is_socket, site.home.iterdir()):
                subprocess.run(["ssh", "-F/dev/null", "-S", socket, "-O", "exit", "any"], capture_output=True)
    work = f"20 resources, {round_trip_ms} ms away" if round_trip_ms else "20 resources"
    first, again = ({side: [turn[index] for turn in turns] for side, turns in times.items()} for index in (0, 1))
    targets = {"pyinfra": 1 / 4} if round_trip_ms else {"the floor": 1.5}
    for peer in (side for side in sides if side != "gpufab"):
        yield Figure(f"{work}, first run", peer, first["gpufab"], first[peer])
    for peer in (side for side in times if side != "gpufab"):
        yield Figure(f"{work}, no change", peer, again["gpufab"], again[peer], targets.get(peer))
