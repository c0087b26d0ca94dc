"""The role slurm from blank hosts to a reset. Each test has a lab of its own."""

import pytest

from tests.lab.harness import NO_DOCKER
from tests.lab.networks import cut_off, proxied, start_proxy
from tests.lab.slurm.cluster import NO_CONTAINERS, as_user, await_job, job_state, sbatch, slurm_site
from tests.standins import slurm


def accounted(site, job):
    return site.sh("node1", f"sacct -nPX -j {job} -o user,state,alloctres")


def lasting_files(site):
    """Every run takes a lock in /run, and sudo leaves a file in the home."""
    rows = {(name, row) for name in site.names for row in site.files_state(name)}
    return {(name, row) for name, row in rows if not row.startswith(("/run/", "/home/"))}


def hosts_in_reach(site, count):
    return sorted(as_user(site, "bob", f"srun -N{count} hostname", "node2").split())


@pytest.mark.promise("slurm")
def test_blank_hosts_become_a_cluster_where_a_plain_user_runs_jobs(tmp_path):
    with slurm_site(tmp_path, **NO_CONTAINERS) as site:
        site.bootstrap()
        site.assert_settled()
        assert hosts_in_reach(site, 2) == site.names
        job = sbatch(site, "alice", "--gpus 2 -o out", "echo $CUDA_VISIBLE_DEVICES")
        await_job(site, job, "COMPLETED")
        assert (site.lab.shared / "alice/out").read_text() == "0,1\n"
        site.wait_for("node1", f"sacct -nPX -j {job} -o user,state,alloctres | grep 'alice|COMPLETED|.*gres/gpu=2'")


@pytest.mark.heavy
@pytest.mark.parametrize("suite", ["bookworm", "trixie"])
def test_nodes_come_and_go_beside_a_running_job_and_a_reset_keeps_the_accounting(tmp_path, suite):
    with slurm_site(tmp_path, 3, suite, **NO_CONTAINERS) as site:
        site.keep_hosts("node1", "node2")
        assert site.bootstrap("--check").totals("failed") == {"node1": 0, "node2": 0}
        site.bootstrap()
        job = sbatch(
            site, "alice", "-N2 --gpus-per-node 1 --no-requeue", "srun sh -c 'until [ -e stop ]; do sleep 1; done'"
        )
        await_job(site, job, "RUNNING")

        site.configure(**site.settings)
        assert site.bootstrap().results("deferred") == []
        site.assert_settled()
        assert hosts_in_reach(site, 3) == site.names

        site.run("gpufab", "remove", "node3")
        site.keep_hosts("node1", "node2")
        assert site.sh("node1", "sinfo -hN -p main -o %N").split() == ["node1", "node2"]
        assert site.lab.run("node1", ["unmunge"], site.sh("node3", "munge -n")).returncode != 0
        assert hosts_in_reach(site, 2) == ["node1", "node2"]
        site.assert_settled()

        assert f"Slurm job {job}" in site.run("gpufab", "reset", "--yes", code=1).text
        assert job_state(site, job)[0] == "RUNNING"
        (site.lab.shared / "alice/stop").touch()
        await_job(site, job, "COMPLETED")

        site.run("gpufab", "reset", "--yes")
        for name in ("node1", "node2"):
            assert (
                site.sh(name, "pgrep -l 'slurm|munge|maria' || true; ls /usr/bin/sbatch /etc/slurm/slurm.conf || true")
                == ""
            )
        site.bootstrap()
        assert accounted(site, job).startswith("alice|COMPLETED|")
        running = sbatch(site, "alice", "-N2", "srun sleep infinity")
        assert int(running) > int(job)
        await_job(site, running, "RUNNING")
        site.run("gpufab", "reset", "--yes", "--data", "--force")
        for name in ("node1", "node2"):
            site.wait_for(name, "! pgrep -u alice")
            assert site.sh(name, "ls -A /var/lib/gpufab-slurm || true") == ""


@pytest.mark.heavy
def test_an_existing_slurm_and_a_wrong_package_are_refused_and_a_bundle_needs_no_source(tmp_path):
    with slurm_site(tmp_path, gpus=0, cluster_roles=[*NO_DOCKER, "slurm"]) as site:
        site.lab.offer("dbus")  # the hosts have it, but a bundle must hold it too
        site.sh("node2", "mkdir /etc/slurm; echo ClusterName=theirs > /etc/slurm/slurm.conf")
        before = lasting_files(site)
        assert "node2 has a Slurm" in site.bootstrap(code=2).text
        assert lasting_files(site) == before
        site.sh("node2", "rm -r /etc/slurm")

        site.configure(**{**site.settings, "slurm_apptainer_sha256": "0" * 64})
        assert site.settings["slurm_apptainer_sha256"] in site.run("gpufab", "bundle", code=1).text
        site.configure(**site.settings)
        site.run("gpufab", "bundle")
        cut_off(site, *site.names)
        site.bootstrap("--bundle", "bundle.gpufab")
        site.assert_settled()
        assert as_user(site, "alice", "srun -N2 apptainer --version").count("apptainer version") == 2


@pytest.mark.heavy
def test_slurm_and_apptainer_come_through_a_proxy(tmp_path):
    with slurm_site(tmp_path, gpus=0, cluster_roles=[*NO_DOCKER, "slurm"]) as site:
        proxy = start_proxy(site, "node2")
        slurm.offer_packages(site.lab)  # again, since the proxy's set-up has removed that source
        cut_off(site, "node1")
        site.configure(**site.settings, proxy=proxy)
        site.keep_hosts("node1")
        site.bootstrap()
        site.assert_settled()
        assert "apptainer version" in as_user(site, "alice", "srun apptainer --version")
        requests = "\n".join(proxied(site, "node2"))
        assert ("/slurmd_" in requests, "/apptainer" in requests) == (True, True), requests
