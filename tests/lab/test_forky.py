"""Debian testing, the nearest thing to Ubuntu 26.04: new Docker, containerd and Python, with sudo-rs and uutils."""

import re

import pytest

from tests.lab.harness import fresh_site

pytestmark = pytest.mark.heavy

JOB = """
import os
with open(f"{os.environ['GPUFAB_OUTPUT']}/rank{os.environ['RANK']}", "w") as file:
    file.write(os.environ["GPUFAB_NODE"])
"""


def version(site, command):
    return tuple(map(int, re.search(r"(\d+)\.(\d+)", site.sh("node2", command)).groups()))


def test_bootstrap_a_job_and_reset(tmp_path):
    with fresh_site(tmp_path, 2, "forky") as site:
        site.configure(
            docker_daemon_json={"features": {"containerd-snapshotter": True}},
            registry_image=f"docker-archive:{site.lab.image_archive('registry')}",
            train_image=f"docker-archive:{site.lab.image_archive('python')}",
            train_launcher="env",
            slots=1,
        )
        # Over SSH and under sudo, as gpufab sees them.
        assert "sudo-rs" in site.run("gpufab", "run", "sudo --version").out
        assert "uutils" in site.run("gpufab", "run", "--become", "ls --version").out
        assert version(site, "python3 --version") >= (3, 14)

        site.bootstrap()
        site.assert_settled()
        assert version(site, "dockerd --version") >= (28, 0)
        assert version(site, "containerd --version") >= (2, 0)

        job = site.run("gpufab", "train", "--json", "--script", site.write("job.py", JOB)).events[-1]["job"]
        site.run("gpufab", "jobs", "fetch", job, "fetched")
        assert [(site.folder / f"fetched/rank{rank}").read_text() for rank in (0, 1)] == site.names
        site.run("gpufab", "doctor", "--skip", "speed")

        site.run("gpufab", "reset", "--yes", "--data")
        for name in site.names:
            assert site.sh(name, "ls -d /etc/gpufab /var/lib/gpufab || command -v dockerd || true") == ""
