"""A job never runs on less than it was given without saying so: CUDA that does not start, TCP for RDMA, and MIG."""

from contextlib import contextmanager

STATE = "/var/lib/nvidia-standin"
FORGET_THE_PROOF = "sed -i 's/CUDA on GPU/none/' /var/lib/gpufab/state.json"
# Nothing can be added to the real /sys/class, so a copy of its links goes over it.
PLANT_PORT = """
mkdir /run/class && cp -a /sys/class/net /run/class/ && mkdir -p /run/class/infiniband/mlx5_0/ports/1
cd /run/class/infiniband/mlx5_0/ports/1
echo '4: ACTIVE' > state; echo '5: LinkUp' > phys_state; echo '200 Gb/sec (4X HDR)' > rate; echo InfiniBand > link_layer
mount --bind /run/class /sys/class
"""


@contextmanager
def gpu_with(site, name, line):
    """The first value of a field counts."""
    site.sh(name, f"sed -i '1i {line}' {STATE}/gpus/00")
    try:
        yield
    finally:
        site.sh(name, f"sed -i 1d {STATE}/gpus/00")


@contextmanager
def active_rdma_ports(site, *names):
    for name in names:
        site.sh(name, PLANT_PORT)
    try:
        yield
    finally:
        for name in names:
            site.sh(name, "umount /sys/class; rm -r /run/class")


def train(site, *flags, **options):
    return site.run("gpufab", "train", "--script", site.write("ran.py", "print('it ran')"), *flags, **options)


def errors(site, *flags):
    done = site.run("gpufab", "doctor", "--json", "--skip", "speed", *flags, code=1)
    return [one for one in done.events[-1]["findings"] if one["severity"] == "error"]


def test_cuda_that_does_not_start_stops_bootstrap_a_job_and_doctor(site):
    with gpu_with(site, "node2", "cuInit=802"):
        site.sh("node2", FORGET_THE_PROOF)
        failure = site.bootstrap("--limit", "node2", code=1).only("failed")
        failed = train(site, "--np", "2", "--limit", "node2", code=1)
        moved = train(site, "--np", "2", "--limit", "node2,node3", "--max-restarts", "1")
        on_cpus = train(site, "--np", "1", "--limit", "node2", "--env", "CUDA_VISIBLE_DEVICES=-1")
        (finding,) = errors(site)
    assert "CUDA does not start: cuInit gives error 802" in failure["message"]
    assert "nvidia-fabricmanager" in failure["fix"]
    assert "it ran" not in failed.out
    assert "node2: CUDA does not start" in failed.err
    assert "nvidia-fabricmanager" in failed.err
    assert "CUDA does not start" in moved.text
    assert "[node3 rank 0] it ran" in moved.out
    assert "it ran" in on_cpus.out
    assert (finding["nodes"], finding["kind"]) == (["node2"], "cuda")


def test_bootstrap_leaves_a_gpu_in_use_alone_and_tries_it_later(site):
    with gpu_with(site, "node3", "cuDevicePrimaryCtxRetain=46"):
        site.sh("node3", FORGET_THE_PROOF)
        site.sh("node3", f"echo '{site.gpus['node3'][0]}, 1, 30100, python3' > {STATE}/apps")
        try:
            site.assert_settled("--limit", "node3")
        finally:
            site.sh("node3", f"rm {STATE}/apps")
        failure = site.bootstrap("--limit", "node3", code=1).only("failed")
    assert "CUDA does not start on the GPU at 0000:1a:00.0" in failure["message"]
    site.assert_settled()


def test_a_torch_without_cuda_fails_at_once(site):
    site.write("cpu_only/run.py", "print('it ran')")
    site.write("cpu_only/torch/__init__.py", "")
    site.write("cpu_only/torch/version.py", "cuda: str = None\n")
    flags = ("train", "-i", site.folder / "inventory.yml", "--np", "1", "--script", "run.py", "--max-restarts", "2")
    done = site.run("gpufab", *flags, cwd=site.folder / "cpu_only", code=1)
    assert "the job's torch was built without CUDA" in done.err
    assert "it ran" not in done.out
    assert "attempt 2" not in done.text


def test_an_image_without_the_verbs_library_is_warned_of_and_is_an_error_for_doctor(site):
    two_nodes = ("--np", "4", "--limit", "node2,node3")
    with active_rdma_ports(site, *site.names):
        warned = train(site, *two_nodes)
        disabled = train(site, *two_nodes, "--env", "NCCL_IB_DISABLE=1")
        alone = train(site, "--np", "2", "--limit", "node2")
        findings = errors(site)
    assert "NCCL will use TCP and not RDMA (mlx5_0/1), since the image has no verbs library" in warned.text
    assert warned.out.count("it ran") == 4
    assert "since NCCL_IB_DISABLE is 1" in disabled.text
    assert "TCP" not in alone.text
    assert {one["kind"] for one in findings} == {"rdma"}
    assert sorted(name for one in findings for name in one["nodes"]) == site.names
    assert "no verbs library" in findings[0]["cause"]


def test_a_gpu_in_mig_mode_is_passed_over_with_the_reason(site):
    with gpu_with(site, "node2", "mig.mode.current=Enabled"):
        plan = train(site, "--limit", "node2", "--dry-run", "--json").events[-1]
        refused = train(site, "--np", "2", "--limit", "node2", code=2)
        status = site.run("gpufab", "status", "--json").events[-1]
    assert plan["nodes"][0]["gpus"] == site.gpus["node2"][1:]
    assert "not counting GPUs in MIG mode (1 on node2)" in refused.err
    assert [gpu["mig"] for gpu in status["nodes"]["node2"]["gpus"]] == [True, False]
