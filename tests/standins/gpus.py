"""Stand-in GPUs in a lab host: PCI devices, device nodes and a driver's nvidia-smi and libcuda."""

import base64
import functools
import json
import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.standins.captures import describe_gpus, mig_lines

FILES = Path(__file__).parent / "files"
DRIVERS = ("working", "missing", "not-loaded", "mismatch")
LIBCUDA = "/usr/lib/libcuda.so.1"

_STATE = "/var/lib/nvidia-standin"
_INSTALL = """
import json, os, sys
for path, text in json.load(sys.stdin).items():
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "w") as file:
        file.write(text)
    os.chmod(path, 0o755 if text.startswith("#!") else 0o644)
"""


@dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str
    name: str
    address: str  # as in sysfs


def plant_gpus(lab, name, count=2, *, driver="working", capture=None, keeps_baseline=False):
    """Give a host `count` GPUs in place of any that it had. They outlast reboots.

    `capture` is "h100", "h200-mig", "rtx4080-desktop" or a path; None gives a made-up A100.
    With `keeps_baseline`, the health check still expects the earlier GPUs.
    """
    assert driver in DRIVERS, f"driver must be one of {DRIVERS}"
    described = describe_gpus(capture, count, host=name)
    gpus = _as_gpus(described)
    _fill_bus(lab.host(name).pci, gpus, described, is_bound=driver in ("working", "mismatch"))
    _run(lab, name, ["sh", "-c", f"rm -rf {_STATE} /usr/bin/nvidia-smi {LIBCUDA} /dev/nvidia*"])
    if not keeps_baseline:
        _run(lab, name, ["rm", "-rf", "/var/lib/gpufab/health"])
    if gpus and driver != "missing":
        _install_driver(lab, name, described, driver, mig_lines(capture))
    # The toolkit's own service does this when the real driver changes.
    lab.run(name, ["systemctl", "restart", "nvidia-cdi-refresh.service"])
    return gpus


def plant_cards(lab, name, model=0x20B2, count=2, *, nouveau=True, switches=""):
    """Give a host GPUs of this PCI id, with no driver, and a kernel that the stand-in driver packages load into.

    `switches` is "pci" for NVSwitches on the bus, or "infiniband" for the ConnectX that bridges to them.
    """
    described = [{**gpu, "pci.device_id": f"0x{model:04X}10DE"} for gpu in describe_gpus(None, count, host=name)]
    gpus, bus = _as_gpus(described), lab.host(name).pci
    _fill_bus(bus, gpus, described, is_bound=False)
    if switches == "pci":
        _add_device(bus / "0000:07:00.0", vendor="0x10de", kind="0x068000", model="0x22a3")
    elif switches:
        _add_device(bus / "0000:07:00.0", vendor="0x15b3", kind="0x020700", model="0x1021")
        (bus / "0000:07:00.0/vpd").write_bytes(b"\x82\x20\x00ConnectX7 mezz\x90\xffVA\x2bMLX:MN=MLNX:SMDL=SW_MNG")
    files = {
        f"{_STATE}/kernel": (FILES / "kernel").read_text(),
        "/etc/systemd/system/standin-kernel.service": (FILES / "standin-kernel.service").read_text(),
        "/usr/sbin/update-initramfs": f"#!/bin/sh\n{_STATE}/kernel initramfs $3\n",
        **({f"/boot/initrd.img-{os.uname().release}": "load nouveau\n"} if nouveau else {}),
        **_gpu_files(described, []),
    }
    _run(lab, name, ["python3", "-c", _INSTALL], json.dumps(files))
    _run(lab, name, ["systemctl", "enable", "--now", "standin-kernel.service"])
    _install_libcuda(lab, name)
    return gpus


def set_gpu_use(lab, name, utilization, *, uuids=None, memory_used=None):
    """Set what nvidia-smi reports for these GPUs of a host, by default all: a percentage or "[N/A]", and MiB."""
    edits = [f"s|^utilization.gpu=.*|utilization.gpu={utilization}|"]
    if memory_used is not None:
        edits.append(f"s|^memory.used=.*|memory.used={memory_used}|")
    pattern = "|".join(uuids) if uuids else "GPU-"
    # sed's temporary file would be listed as a GPU if it were in the same directory.
    edit = f"sed '{'; '.join(edits)}' $gpu >{_STATE}/edited.$$; mv {_STATE}/edited.$$ $gpu"
    _run(lab, name, ["sh", "-ec", f"for gpu in $(grep -lE '^uuid=({pattern})' {_STATE}/gpus/*); do {edit}; done"])


@functools.cache
def libcuda():
    """The stand-in library, compiled."""
    with tempfile.NamedTemporaryFile() as output:
        subprocess.run(["cc", "-shared", "-fPIC", "-o", output.name, FILES / "libcuda.c"], check=True)
        return Path(output.name).read_bytes()


def _install_libcuda(lab, name):
    _run(lab, name, ["sh", "-c", f"base64 -d > {LIBCUDA}"], base64.b64encode(libcuda()).decode())


def _as_gpus(described):
    return [Gpu(int(gpu["index"]), gpu["uuid"], gpu["name"], gpu["pci.bus_id"][4:].lower()) for gpu in described]


def _gpu_files(described, mig):
    files = {}
    for gpu in described:
        lines = [*(f"{field}={value}" for field, value in gpu.items()), *(f"mig={line}" for line in mig)]
        files[f"{_STATE}/gpus/{int(gpu['index']):02}"] = "\n".join(lines) + "\n"
    return files


def _fill_bus(bus, gpus, described, *, is_bound):
    for device in bus.iterdir():
        shutil.rmtree(device)
    _add_device(bus / "0000:00:02.0", vendor="0x1a03", kind="0x030000", model="0x2000")  # a server's own VGA
    for gpu, fields in zip(gpus, described, strict=True):
        _add_device(bus / gpu.address, vendor="0x10de", kind="0x030200", model=fields["pci.device_id"][:6].lower())
        _add_device(bus / f"{gpu.address[:-1]}1", vendor="0x10de", kind="0x040300", model="0x22bb")  # its audio
        if is_bound:
            (bus / gpu.address / "driver").symlink_to("../../drivers/nvidia")


def _add_device(folder, *, vendor, kind, model):
    folder.mkdir()
    for name, value in {"vendor": vendor, "class": kind, "device": model}.items():
        (folder / name).write_text(f"{value}\n")


def _install_driver(lab, name, described, driver, mig):
    files = {
        "/usr/bin/nvidia-smi": (FILES / "nvidia-smi").read_text(),
        "/etc/systemd/system/nvidia-standin.service": (FILES / "nvidia-standin.service").read_text(),
        f"{_STATE}/driver": f"{driver}\n",
        **_gpu_files(described, mig),
    }
    _run(lab, name, ["python3", "-c", _INSTALL], json.dumps(files))
    _install_libcuda(lab, name)
    _run(lab, name, ["systemctl", "enable", "--now", "nvidia-standin.service"])


def _run(lab, name, argv, input=None):
    done = lab.run(name, argv, input)
    assert done.returncode == 0, done.stderr
