"""NVIDIA's real nvidia-smi and libcuda, from Debian's non-free, on a machine that has no GPU."""

import os
import subprocess
import sys

import pytest

from provision import shipped
from provision.agent import gpus
from provision.agent.errors import GpuFailure
from provision.lab import machine

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    """The directory with the program and its libraries. Nothing is installed on this machine."""
    if os.path.exists("/dev/nvidiactl"):
        pytest.skip("this machine has an NVIDIA driver of its own; run `make test-gpu`")
    root = tmp_path_factory.mktemp("driver")
    (root / "lists/partial").mkdir(parents=True)
    mirror = machine.debian_mirror() or "http://deb.debian.org/debian"
    keyring = "/usr/share/keyrings/debian-archive-keyring.gpg"
    (root / "sources.list").write_text(f"deb [signed-by={keyring}] {mirror} bookworm non-free\n")
    options = {
        "Dir::Etc::SourceList": root / "sources.list",
        "Dir::Etc::SourceParts": "-",
        "Dir::State::Lists": root / "lists",
        "Dir::Cache": root,
        "APT::Sandbox::User": "root",
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in options.items())]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "download", "nvidia-smi", "libnvidia-ml1", "libcuda1"], cwd=root, check=True)
    for package in root.glob("*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, root / "files"], check=True)
    directory = root / "driver"
    directory.mkdir()
    for name in ("nvidia-smi", "libnvidia-ml.so.1", "libcuda.so.1"):
        (directory / name).symlink_to(next(path for path in (root / "files/usr/lib").rglob(name) if path.is_file()))
    return directory


def check_cuda():
    argv = [sys.executable, "-B", shipped.KIT / "cuda_check.py", "1"]
    return subprocess.run(argv, capture_output=True, text=True)


def test_the_cuda_check_fails_with_cudas_own_error(driver, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver))
    ran = check_cuda()
    assert (ran.returncode, ran.stderr) == (1, "")
    assert ran.stdout.startswith("CUDA does not start: cuInit gives error 100 (CUDA_ERROR_NO_DEVICE)\n")


def test_the_real_libcuda_has_every_function_that_the_stand_in_has(driver):
    source = (shipped.KIT / "cuda_check.py").read_text()
    wanted = {word for word in source.split('"') if word.startswith("cu") and word.isalpha()}
    script = "import ctypes, sys; library = ctypes.CDLL(sys.argv[1]); [getattr(library, name) for name in sys.argv[2:]]"
    assert len(wanted) == 7
    subprocess.run([sys.executable, "-c", script, driver / "libcuda.so.1", *wanted], check=True)


def test_gpus_on_the_bus_with_no_module_loaded_are_not_taken_for_working(driver, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver))
    monkeypatch.setenv("PATH", f"{driver}:{os.environ['PATH']}")
    monkeypatch.setattr(gpus, "on_pci_bus", lambda: ["0000:1a:00.0"])
    with pytest.raises(GpuFailure) as raised:
        gpus.working(gpus.survey(), [])
    assert "couldn't communicate with the NVIDIA driver" in raised.value.cause
    assert "modprobe nvidia" in raised.value.fix
    assert gpus.users() == []
