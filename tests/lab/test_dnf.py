"""Rocky, Alma and RHEL, as far as real dnf and rpm on Debian hosts can show. The tests follow one cluster's life."""

import pytest

from tests.lab.harness import NET, fresh_site
from tests.lab.networks import cut_off, vendor_settings
from tests.standins import plant_gpus
from tests.standins.rhel import BASE_REPOSITORY, install_dnf, pass_for_rocky, rpm_repositories

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with fresh_site(tmp_path_factory.mktemp("dnf"), hosts=2) as site:
        install_dnf(site)
        vendors = rpm_repositories(site, "node1")
        for name in site.names:
            pass_for_rocky(site, name)
            plant_gpus(site.lab, name, 1)
        site.settings = vendor_settings(vendors) | {
            "docker_rpm_key_fingerprint": vendors.fingerprint,
            "mirror_dnf": f"{site.lab.url}/el",
            "train_image": "python:3.11-slim-bookworm",
            "train_launcher": "tf-config",
            "slots": None,
        }
        yield site


def use(site, *names, **settings):
    site.configure(**site.settings | settings)
    site.keep_hosts(*names)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"docker_rpm_key_fingerprint": "0" * 40}, "has the fingerprint"),
        ({"nvidia_toolkit_min_version": "1.100"}, "offer only nvidia-container-toolkit 1.20.0-1.el9"),
        ({"mirror_dnf": f"http://{NET}.1:8080/nosuch"}, "cannot be used"),
    ],
)
def test_a_bad_source_is_refused_before_any_change(site, settings, reason):
    use(site, "node1", **settings)
    done = site.bootstrap(code=1)
    assert reason in done.only("failed")["message"]
    assert not done.results("changed")


@pytest.mark.promise("dnf")
def test_a_blank_node_reaches_a_job(site):
    use(site, "node1")
    assert site.bootstrap("--check").totals("failed") == {"node1": 0}
    site.bootstrap()
    site.assert_settled()
    assert site.sh("node1", "rpm -q --qf '%{version} ' docker-ce nvidia-container-toolkit") == "29.0.0 1.20.0"
    assert "] hello" in site.run("fab", "train", "--np", "1", "--script", site.write("hi.py", "print('hello')")).out


def test_an_old_toolkit_is_upgraded_but_not_under_someones_container(site):
    use(site, "node1")
    site.sh("node1", "dnf -qy downgrade nvidia-container-toolkit-1.17.8")
    site.sh("node1", "docker run -d --name theirs --network none python:3.11-slim-bookworm sleep 1000")
    site.add_role("mine", "def system(cluster, node):\n    yield Packages(['curl', 'needs-containers'])")
    assert "theirs" in site.bootstrap().results("deferred")[0]["message"]
    use(site, "node1", cluster_roles=["mine"])
    changes = [one["message"] for one in site.bootstrap().results("changed") if one["role"] != "policy"]
    assert changes == ["install curl, needs-containers"]
    site.assert_settled()
    site.sh("node1", "docker rm -f theirs")
    use(site, "node1")
    site.bootstrap()
    assert site.sh("node1", "rpm -q --qf '%{version}' nvidia-container-toolkit") == "1.20.0"


def test_a_node_with_no_source_reaches_a_job_from_a_bundle(site):
    use(site, "node1", "node2")
    cut_off(site, "node2")
    made = site.run("gpufab", "bundle", "--json").events[-1]
    assert made["platforms"][0].startswith("rocky-9-")
    use(site, "node2")
    site.bootstrap("--bundle", made["file"])
    site.assert_settled()
    assert "] hello" in site.run("fab", "train", "--np", "1", "--script", site.write("hi.py", "print('hello')")).out


def test_reset_takes_out_what_nothing_else_needs(site):
    use(site, "node1")
    site.sh("node1", "rpm -e needs-containers; sed -i '/needs-containers/d' /var/lib/gpufab/state.json")
    site.sh("node1", "dnf -qy install needs-containers")
    site.run("gpufab", "reset", "--yes")
    left = site.sh("node1", "rpm -qa --qf '%{name}\n' | grep -v gpg-pubkey | sort").split()
    assert left == ["container-selinux", "needs-containers", "rocky-release"]
    assert site.sh("node1", "cat /etc/yum.repos.d/*") == BASE_REPOSITORY.strip()
