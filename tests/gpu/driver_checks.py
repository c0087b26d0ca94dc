"""gpufab's readers against the real driver. Each check's docstring is its title, and it returns a detail."""

import contextlib
import os
import shlex
import subprocess
import sys
import time

from provision.config import shipped
from provision.diagnose.burn_in import judge_devices
from provision.diagnose.burn_in.results import Device
from provision.diagnose.burn_in.telemetry import NodeHistory
from provision.node.health import faults, gpu_load, readings, sensors, status, telemetry
from provision.node.health.baseline import Baseline
from provision.node.monitoring import gpu_metrics
from provision.node.system import gpus
from provision.node.usage import sampling
from provision.shared import process


def listed_gpus():
    """Not by `gpus.survey`, since a container may show no PCI bus."""
    query = ["nvidia-smi", f"--query-gpu={gpus._FIELDS}", "--format=csv,noheader,nounits"]
    return gpus.parse_query(process.run(query).check("nvidia-smi"))


def check_cuda(count, **env):
    argv = [sys.executable, "-B", shipped.ENTRYPOINTS / "cuda_check.py", str(count)]
    return subprocess.run(argv, capture_output=True, text=True, timeout=60, env={**os.environ, **env})


def reader():
    """The `nvidia-smi` reader"""
    found = listed_gpus()
    assert len(found) == process.run(["nvidia-smi", "-L"]).out.count("(UUID: GPU-")
    assert all(gpu["capability"] for gpu in found), found
    if buses := gpus.on_pci_bus():
        assert {gpu["bus"] for gpu in found} <= set(buses), (found, buses)
        assert set(readings.persistence()) == {gpu["uuid"] for gpu in found}
    return f"{len(found)} x {found[0]['name']}, capability {found[0]['capability']}, driver {found[0]['driver']}"


def samples():
    """Burn-in's telemetry"""
    found = listed_gpus()
    sample = telemetry.sample()
    assert (sample["error"], set(sample["gpus"])) == ("", {gpu["uuid"] for gpu in found}), sample
    first = sample["gpus"][found[0]["uuid"]]
    assert 0 < first["temperature"] < 110, first
    assert first["throttle_reasons"] is not None, first
    nvlinks = telemetry.topology([found[0]["bus"]])["nvlinks"].get(found[0]["uuid"], {"rates": []})
    return f"{first['temperature']:g} C, {len(nvlinks['rates'])} active NVLinks"


def cuda_starts():
    """The proof that CUDA starts"""
    ran = check_cuda(1)
    assert ran.returncode == 0, ran
    return ran.stdout.strip()


def cuda_does_not_start():
    """The same with the GPUs hidden"""
    ran = check_cuda(1, CUDA_VISIBLE_DEVICES="-1")
    assert ran.returncode == 1, ran
    assert "error 100" in ran.stdout, ran
    return ran.stdout.splitlines()[0]


def health_readings():
    """The health check finds no fault, and `monitoring` gets its metrics"""
    found = listed_gpus()
    buses = [gpu["bus"] for gpu in found]
    reader = sensors.Sensors(25, is_exclusive=False)
    baseline = Baseline("node1", "", 0, buses, (), reader.nvlinks(found), (), ())
    read = reader.gpus(baseline, ())
    assert (read["gpu_error"], [card["bus"] for card in read["gpus"]]) == ("", buses), read
    assert not list(faults.of_gpus(baseline, {**read, "gpu_buses": buses, "fabric_manager": sensors.fabric_manager()}))
    metrics = {sample.metric for sample in gpu_metrics.samples({**read, "last_xids": {}}, "node1", {})}
    assert {gpu_metrics.METRICS["memory.used"], gpu_metrics.METRICS["temperature.gpu"]} <= metrics, read
    cost = f"{read['gpu_cpu_seconds']:.2f} s of CPU"
    return f"{len(metrics)} metrics, {len(read['unknown_fields'])} fields unknown to the driver, {cost}"


def device_nodes():
    """The device nodes that a container would be given"""
    found = listed_gpus()
    access = gpus.access(found, docker_has_cdi=False)
    assert set(access["nodes"]) == {gpu["uuid"] for gpu in found}, access
    assert all(map(os.path.exists, access["nodes"].values())), access
    assert {"/dev/nvidiactl", "/dev/nvidia-uvm"} <= set(access["shared"]), access
    return ", ".join(access["nodes"].values())


def load_command(gpu, seconds):
    return [sys.executable, "-I", gpu_load.__file__, gpu["bus"], str(seconds)]


def release_load():
    """The load that tests a quarantined GPU"""
    ran = subprocess.run(load_command(listed_gpus()[0], 5), capture_output=True, text=True, timeout=60)
    assert ran.returncode == 0, ran
    return "no wrong word in 5 s"


def usage_reading(gpu):
    return sampling.parse(process.run(shlex.split(sampling._QUERY)).check("nvidia-smi"))[gpu["uuid"]]


@contextlib.contextmanager
def under_load(gpu):
    with subprocess.Popen(load_command(gpu, 120)) as load:
        try:
            deadline = time.monotonic() + 60
            while usage_reading(gpu).busy < 0.9:
                assert load.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.1)
            yield load
        finally:
            load.kill()


def busy_gpu():
    """`status`, `usage` and `burn-in` see a busy GPU, and its process"""
    gpu = listed_gpus()[0]
    history = NodeHistory()
    history.add(telemetry.sample())
    with under_load(gpu) as load:
        card = status._GpuReader(30).read()
        for _ in range(10):
            history.add(telemetry.sample())
    assert [user["pid"] for user in card["users"] if user["uuid"] == gpu["uuid"]] == [str(load.pid)], card
    assert card["gpus"][0]["memory_used"] > card["gpus"][0]["memory_total"] / 2, card
    summary = history.gpus[gpu["uuid"]]
    assert summary.loaded_samples >= 10, summary
    device = Device("node1", 0, gpu["bus"], gpu["uuid"], gpu["name"], telemetry=summary)
    findings = [*judge_devices.check_health(device), *judge_devices.check_monitoring("node1", [device], history)]
    assert not [finding for finding in findings if finding.severity == "error"], findings
    return "; ".join([f"{summary.watts:g} W", *(finding.cause for finding in findings)])


ALL = (reader, samples, cuda_starts, cuda_does_not_start, health_readings, device_nodes, release_load, busy_gpu)
