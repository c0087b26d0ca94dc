"""The real ufw and firewalld, opened between the nodes only."""

import pytest

from tests.lab.harness import BASICS, NET

INSTALL = "apt-get -qq update; apt-get -qqy --no-install-recommends install"
START = {
    # Without IPT_SYSCTL, ufw leaves the kernel's settings alone.
    "ufw": f"{INSTALL} ufw; sed -i /^IPT_SYSCTL/s/=.*/=/ /etc/default/ufw; ufw allow 22/tcp; ufw --force enable",
    "firewalld": f"{INSTALL} iptables netbase firewalld; until firewall-cmd --state; do sleep 0.1; done",
}
RULES = {"ufw": "ufw status", "firewalld": "firewall-cmd --list-all-zones; firewall-cmd --permanent --list-all-zones"}
DRIFT = {
    "ufw": f"iptables -D ufw-user-input -s {NET}.12 -j ACCEPT",
    "firewalld": f'firewall-cmd --remove-rich-rule="$(firewall-cmd --list-rich-rules | grep -F {NET}.12)"',
}
LISTEN = "systemd-run python3 -m http.server --directory /var/empty 7000"
FAST = "10.99.0"  # a second network, for training


def protect(site, firewall):
    site.lab.offer(*{"ufw": ["ufw"], "firewalld": ["firewalld", "iptables", "netbase"]}[firewall])
    site.sh("node1", f"timeout 200 sh -ec '{START[firewall]}'")
    listen(site)


def listen(site):
    site.sh("node1", LISTEN)
    site.wait_for("node1", "ss -Hltn sport = 7000 | grep -q .")


def reaches(site, name, address=f"{NET}.11"):
    connect = f"import socket; socket.create_connection(('{address}', 7000), 1)"
    return site.lab.run(name, ["python3", "-c", connect]).returncode == 0


def bootstrap(site, *hosts, code=0, **settings):
    site.configure(**{**BASICS, "cluster_roles": ["hosts"], "train_network": f"{FAST}.0/24", **settings})
    site.keep_hosts(*hosts)
    return site.bootstrap(code=code)


@pytest.mark.parametrize("firewall", ["ufw", pytest.param("firewalld", marks=pytest.mark.heavy)])
def test_only_the_other_nodes_get_in(site, firewall):
    protect(site, firewall)
    for number in (1, 2):
        site.sh(f"node{number}", f"ip address add {FAST}.{number}/24 dev eth0")
    site.sh("node2", "ip address add 10.98.0.2/24 dev eth0")
    site.sh("node1", "iptables -N DOCKER-USER; iptables -A DOCKER-USER -j RETURN; iptables -A FORWARD -j DOCKER-USER")
    before = site.sh("node1", RULES[firewall])
    assert not reaches(site, "node2")
    bootstrap(site, "node1", "node2")
    assert [reaches(site, "node2"), reaches(site, "node2", f"{FAST}.1"), reaches(site, "node3")] == [True, True, False]
    assert "10.98" not in site.sh("node1", RULES[firewall])
    site.assert_settled()

    site.sh("node1", DRIFT[firewall])
    assert site.bootstrap("--check").totals("changed") == {"node1": 1, "node2": 0}
    assert not reaches(site, "node2")
    site.bootstrap()
    assert reaches(site, "node2")

    site.run("gpufab", "reset", "--yes")
    assert site.sh("node1", RULES[firewall]) == before
    site.sh("node1", "iptables -C FORWARD -j DOCKER-USER; iptables -C DOCKER-USER -j RETURN")


@pytest.mark.heavy
@pytest.mark.parametrize("firewall", list(START))
def test_nodes_come_go_and_are_down(site, firewall):
    protect(site, firewall)
    site.sh("node2", f"ip address add {FAST}.2/24 dev eth0")
    bootstrap(site, "node1", "node2")
    site.lab.power_off("node2")
    bootstrap(site, *site.names, code=1)
    assert f"{FAST}.2" in site.sh("node1", RULES[firewall])
    site.lab.power_on("node2")
    site.lab.reboot("node1")
    site.wait_for("node1", RULES[firewall])
    listen(site)
    assert reaches(site, "node2")
    assert reaches(site, "node3")

    site.run("gpufab", "remove", "node3")
    assert reaches(site, "node2")
    assert not reaches(site, "node3")

    # One that is off stays off, but forgets whom it is no longer to let in.
    site.sh("node1", {"ufw": "ufw disable", "firewalld": "systemctl stop firewalld"}[firewall])
    bootstrap(site, "node1", "node2", hosts_open_firewall=False)
    assert reaches(site, "node3")
    site.sh("node1", f"! grep -rs {NET}.12 /etc/ufw/user.rules /etc/firewalld/zones/public.xml")


@pytest.mark.heavy
def test_ufw_rules_of_the_nodes_own_stand(site):
    protect(site, "ufw")
    before = site.sh("node1", f"ufw allow from {NET}.12 >&2; ufw deny from {NET}.13 >&2; ufw status")
    assert f"rule blocks {NET}.13" in bootstrap(site, *site.names).only("warning")["message"]
    site.run("gpufab", "reset", "--yes")
    assert site.sh("node1", "ufw status") == before


@pytest.mark.heavy
def test_firewalld_with_the_nodes_in_a_zone_of_their_own(site):
    protect(site, "firewalld")
    site.sh("node1", f"firewall-cmd --zone=internal --add-source={NET}.0/24")
    bootstrap(site, "node1", "node2")
    assert [reaches(site, "node2"), reaches(site, "node3")] == [True, False]
    assert site.sh("node1", "firewall-cmd --zone=internal --list-sources") == f"{NET}.0/24"


@pytest.mark.heavy
def test_closing_the_way_that_the_operator_comes_by_is_undone(site):
    protect(site, "ufw")
    site.use_resources(f"FirewallPeers({{'jump': ['{NET}.2']}})")
    site.bootstrap()
    site.sh("node1", "ufw delete allow 22/tcp")
    site.use_resources("FirewallPeers({})")
    assert "The change has been undone" in site.bootstrap(code=1).only("failed")["message"]
    assert site.bootstrap("--check").totals("changed") == {"node1": 1}
