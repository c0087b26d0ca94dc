"""The role nfs, on the kernel's NFS server and client."""

import pytest

from tests.lab.harness import NET, NO_DOCKER, fresh_site, read_until
from tests.lab.vm.guests import DOCKER_ROLES, SLOW, docker_site

pytestmark = pytest.mark.heavy

NFS = {**SLOW, "cluster_roles": [*NO_DOCKER, "site", "nfs"], "nfs_server": "node2"}
CLIENTS = "exportfs -s | sed 's/(.*//' | sort"
DOCTOR = ("doctor", "--json", "--skip", "speed", "--skip", "all-reduce")
JOB = """
import os
os.listdir("/sets")
for folder in ("/shared", os.environ["GPUFAB_OUTPUT"], "."):
    with open(f"{folder}/from-{os.environ['GPUFAB_NODE']}", "w") as file:
        file.write("x")
"""


class TestRole:
    @pytest.fixture
    def site(self, tmp_path):
        with fresh_site(tmp_path, 3, vm=True) as site:
            yield site

    def test_the_folder_is_shared_with_the_nodes_only_and_outlasts_them(self, site):
        site.configure(**NFS, site_users=[{"name": "alice", "home": "/shared/home/alice"}])
        site.sh("node1", "touch ~ops/.sudo_as_admin_successful")
        before = site.files_state("node1")
        site.bootstrap("--check")
        assert site.files_state("node1") == before
        site.bootstrap()
        site.assert_settled()
        assert site.sh("node2", CLIENTS).split() == ["/shared", f"{NET}.11", "/shared", f"{NET}.13"]
        assert site.sh("node1", "findmnt --noheadings --output FSTYPE /shared") == "nfs4"
        site.sh("node1", "su ops -c 'echo hello > /shared/file'")
        assert site.sh("node3", "cat /shared/file; stat -c %U /shared/home/*") == "hello\nalice"

        site.sh("node3", "umount /shared")
        site.sh("node2", f"exportfs -u {NET}.13:/shared")
        mount, home = site.bootstrap("--limit", "node3", code=1).results("failed")
        assert "failed to mount" in mount["message"]
        assert "The server must export it to this node" in mount["fix"]
        assert home["message"] == "/shared is not mounted"
        assert site.bootstrap().totals("changed") == {"node1": 0, "node2": 1, "node3": 1}

        exports = site.sh("node2", "exportfs -s | sort")
        site.configure(**NFS, nfs_export_options=["rw", "nonsense"])
        assert 'unknown keyword "nonsense"' in site.bootstrap("--limit", "node2", code=1).only("failed")["message"]
        assert site.sh("node2", "exportfs -s | sort") == exports

        site.configure(**NFS)
        site.lab.power_off("node3")
        site.bootstrap(code=1)
        assert site.sh("node2", "exportfs -s | sort") == exports
        site.run("gpufab", "remove", "node3")
        assert site.sh("node2", CLIENTS).split() == ["/shared", f"{NET}.11"]

        site.keep_hosts("node1", "node2")
        site.run("gpufab", "reset", "--yes", "--data", "--limit", "node1")
        site.sh("node1", "! test -e /shared || exit 1; ! grep shared /etc/fstab")
        site.run("gpufab", "reset", "--yes", "--data")
        left = site.sh("node2", "cat /shared/file; grep -s shared /var/lib/nfs/etab || :; ls /shared/home")
        assert left == "hello\nalice"


class TestCluster:
    """The project directory is on node2's export, which squashes root."""

    @pytest.fixture(scope="class")
    @classmethod
    def site(cls, tmp_path_factory):
        settings = {
            "cluster_roles": [*DOCKER_ROLES, "site", "nfs", "workspace"],
            "nfs_server": "node2",
            "nfs_export_options": ["rw", "sync", "no_subtree_check"],
            "workspace_dir": "/shared/projects",
            "site_mounts": [{"path": "/sets", "source": "/srv", "type": "bind", "options": ["ro"], "jobs": True}],
        }
        with docker_site(tmp_path_factory.mktemp("nfs"), 2, **settings) as site:
            # As the manual asks of a site that squashes root.
            site.sh("node2", "install -d -m 755 /shared/projects; install -d -m 1777 /shared /shared/projects/outputs")
            site.bootstrap()
            site.train = ("gpufab", "train", "--np", "2", "--script", site.write("job.py", JOB))
            yield site

    def test_a_job_writes_and_is_fetched_where_root_may_not(self, site):
        site.assert_settled()
        assert site.sh("node1", "touch /shared/by-root; stat -c %U /shared/by-root") == "nobody"
        job = site.run(*site.train, "--json").events[-1]["job"]
        assert "Permission denied" in site.lab.run("node1", ["ls", f"/shared/projects/outputs/{job}"]).stderr
        site.run("gpufab", "jobs", "fetch", job, "fetched")
        fetched = sorted(path.name for path in (site.folder / "fetched").rglob("from-*"))
        assert fetched == ["from-node1", "from-node1", "from-node2", "from-node2"]
        seen = site.sh("node1", "docker exec horovod-env sh -c '! touch /sets/x && ls /shared/from-*'")
        assert seen.split() == ["/shared/from-node1", "/shared/from-node2"]
        assert errors(site.run("gpufab", *DOCTOR)) == []

    def test_the_server_is_rebooted_only_when_the_jobs_of_other_nodes_have_ended(self, site):
        line = "echo ready; until [ -e /shared/go ]; do sleep 1; done"
        job = site.submit("--np", "1", "--limit", "node1", "--command", line)
        site.await_log(job, "] ready")
        process = site.start("gpufab", "reboot", "--limit", "node2")
        read_until(process, f"waiting for job {job} (ops), since node2 exports /shared")
        site.sh("node2", "touch /shared/go")
        site.finish(process)
        assert site.jobs()[job]["state"] == "succeeded"
        site.wait_for("node1", "touch /shared/after-reboot")

    def test_jobs_and_the_workspace_never_see_the_disk_beneath_a_missing_mount(self, site):
        site.sh("node1", "docker stop -t 0 horovod-env; umount /shared")
        assert site.lab.run(
            "node1", ["sh", "-c", "docker start horovod-env && docker exec horovod-env touch /shared/lost"]
        ).returncode
        refused = site.run(*site.train, code=None)
        assert refused.code
        assert "/shared is not mounted" in refused.text
        site.bootstrap()
        assert "projects" in site.sh("node1", "docker exec horovod-env ls /shared")

    def test_a_dead_server_hangs_nothing_and_a_boot_does_not_wait_for_it(self, site):
        site.lab.power_off("node2")
        node1 = ("--limit", "node1")
        status = site.run("gpufab", "status", "--json", "--timeout", "30", code=1).events[-1]["nodes"]
        assert (status["node1"]["state"], status["node2"]["state"]) == ("up", "unreachable")
        assert any("/shared" in problem and "no answer" in problem for problem in status["node1"]["problems"])
        assert ("node1", "mount") in errors(site.run("gpufab", *DOCTOR, *node1, code=1))
        refused = site.run("gpufab", "train", "--np", "1", "--script", "job.py", *node1, code=None)
        assert refused.code
        assert "gave no answer" in refused.text
        assert "gave no answer" in failures(site.bootstrap(*node1, code=1))["nfs"]

        site.lab.power_off("node1")
        site.lab.power_on("node1")
        assert f"no NFS server answers at {NET}.12" in failures(site.bootstrap(*node1, code=1))["nfs"]
        site.lab.power_on("node2")
        site.wait_for("node1", "findmnt /shared")

    def test_reset_takes_out_the_mount_of_a_dead_server(self, site):
        site.lab.power_off("node2")
        site.run("gpufab", "reset", "--yes", "--limit", "node1")
        site.sh("node1", "! test -e /shared")


def errors(done):
    findings = done.events[-1]["findings"]
    return [(node, one["kind"]) for one in findings if one["severity"] == "error" for node in one["nodes"]]


def failures(done):
    return {one["role"]: one["message"] for one in done.results("failed")}
