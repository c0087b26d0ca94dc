"""What is known of a node's NVIDIA hardware and driver, whether or not the driver runs."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import shutil
from typing import Any, Mapping

from provision.node.state import State
from provision.node.system import boot, holds
from provision.shared import disk, process

UNINSTALLER = "/usr/bin/nvidia-uninstall"  # left by NVIDIA's .run installer
NVIDIA_PACKAGE = re.compile(r"(?!linux-|/).*nvidia|linux-\w+-nvidia-\d{3}|libcuda|libnv|cuda-drivers")
VERSION = re.compile(r"(?:\d+:)?([3-9]\d\d\.\d+(?:\.\d+)?)(?:-|$)")

_PCI = "/sys/bus/pci/devices"
_FIRST_NVSWITCH = 0x1AC0  # older bridges of that class are nForce chipsets
_FIRST_BLACKWELL = 0x2900
_PREBUILT = re.compile(r"linux-(modules|objects)-nvidia-\d{3}|kmod-nvidia-(?!.*dkms$)|nvidia-open-kmod")
_NOT_THE_DRIVER = re.compile(r"nvidia-(detect|settings|driver-pinning|driver-local-repo)|nvidia-libXNVCtrl")
_MODULE_NAMES = ("nvidia", "nvidia-current-open", "nvidia-current")  # Debian's own packages rename it
_KERNEL = re.compile(r"linux-(image|modules|base|binary)(?!-nvidia-\d)|kernel(-64k)?(-core|-modules|$)")
_BUILDS_MODULES = re.compile(r"dkms|linux-(headers|kbuild)|kernel.*-devel|.*versionlock|.*/gpufab-driver")


def survey(facts: Mapping[str, Any], state: State) -> dict[str, Any]:
    """The fields of the controller's `Driver`, for a node that has GPUs."""
    devices = [_describe_device(f"{_PCI}/{bus}") for bus in facts["gpu_buses"]]
    installed = _installed(facts["family"])
    next_kernel = boot.next_kernel(facts["kernel"])
    kernels = dict.fromkeys([facts["kernel"], next_kernel]) if shutil.which("modinfo") else {}
    modules = {kernel: _module_flavour(kernel) for kernel in kernels}
    choice = state.get("driver", "choice") or {}
    driver_packages = _driver_packages(installed)
    return {
        "devices": devices,
        "fabric": fabric(max(device["model"] for device in devices)),
        "rejects_built_modules": boot.rejects_built_modules(),
        "next_kernel": next_kernel,
        "kernel_series": sorted(name for name in installed if re.match(r"linux-image-(?!\d|unsigned)", name)),
        "modules": modules,
        "packages": driver_packages,
        "is_held": holds.are_held(facts["family"], list(driver_packages)),
        "is_prebuilt": any(map(_PREBUILT.match, installed)),
        "from_installer": os.path.exists(UNINSTALLER),
        "from_container": os.path.isdir("/run/nvidia/driver/usr"),
        "has_fabric_manager": bool(shutil.which("nv-fabricmanager")),
        "chosen_version": choice.get("version", ""),
        "chosen_flavour": choice.get("flavour", ""),
        "is_swapping": bool(state.get("driver", "swapping")),
        "chosen_since_boot": state.get("driver", "chosen_in") == boot.boot_id(),
        "swapped_since_boot": state.get("driver", "swapped_in") == boot.boot_id(),
    }


def _read_hex(path: str) -> int:
    return int((disk.read(path) or "").strip() or "0", 16)


def _describe_device(directory: str) -> dict[str, Any]:
    bound = os.path.basename(os.readlink(f"{directory}/driver")) if os.path.islink(f"{directory}/driver") else ""
    return {"bus": os.path.basename(directory), "model": _read_hex(f"{directory}/device"), "bound": bound}


def fabric(newest_gpu: int, root: str = _PCI) -> str:
    """How the fabric manager reaches the node's NVSwitches: "pci", "infiniband", or "" if there are none."""
    for directory in sorted(glob.glob(f"{root}/*")):
        vendor = _read_hex(f"{directory}/vendor")
        if vendor == 0x10DE and _read_hex(f"{directory}/class") >> 8 == 0x0680:
            if _read_hex(f"{directory}/device") >= _FIRST_NVSWITCH:
                return "pci"
        elif vendor == 0x15B3 and newest_gpu >= _FIRST_BLACKWELL:  # reading an adapter's product data is slow
            with contextlib.suppress(OSError):
                if "SMDL=SW_MNG" in (disk.read(f"{directory}/vpd") or ""):  # a ConnectX that bridges to the switches
                    return "infiniband"
    return ""


def _module_flavour(kernel: str) -> str:
    for name in _MODULE_NAMES:
        result = process.run(["modinfo", "-k", kernel, "-F", "license", name])
        if result.code == 0:
            return "open" if "GPL" in result.out else "proprietary"
    return ""


def next_kernel_without_module() -> str:
    """The kernel that boots next, if it lacks the module that the running kernel has. Otherwise empty."""
    running = os.uname().release
    kernel = boot.next_kernel(running)
    return kernel if kernel != running and _module_flavour(running) and not _module_flavour(kernel) else ""


def _installed(family: str) -> dict[str, str]:
    """The version of each installed package, including those whose install was interrupted."""
    if family == "rhel":
        listing = process.run(["rpm", "-qa", "--qf", "%{name} %{version} installed\n", "*nvidia*", "cuda-drivers*"])
    else:
        listing = process.run(["dpkg-query", "-W", "-f", "${Package} ${Version} ${db:Status-Status}\n"])
    rows = (line.split() for line in listing.out.splitlines())
    return {row[0]: row[1] for row in rows if len(row) == 3 and row[2] not in ("not-installed", "config-files")}


def _driver_packages(installed: Mapping[str, str]) -> dict[str, str]:
    """The driver's packages are recognised by version too, since the toolkit and CUDA have similar names."""
    names = [name for name in installed if NVIDIA_PACKAGE.match(name) and not _NOT_THE_DRIVER.match(name)]
    versions = {name: VERSION.match(installed[name]) for name in sorted(names)}
    return {name: version[1] for name, version in versions.items() if version}


def packages(family: str) -> dict[str, str]:
    """The installed packages of a driver, each with the driver's version."""
    return _driver_packages(_installed(family))


def survives_reset(state: State, name: str) -> bool:
    """Whether `reset` must keep a package, unit or file that gpufab added.

    Kernel headers can pull in a newer kernel, which the node may be running by now. And a driver that replaced
    another is the only driver that the node has.
    """
    belongs_to_driver = (NVIDIA_PACKAGE.match(name) and "container" not in name) or _BUILDS_MODULES.match(name)
    keeps_driver = state.get("driver", "replaced") and (belongs_to_driver or name in ("nvlsm", "infiniband-diags"))
    return bool(_KERNEL.match(name) or keeps_driver)
