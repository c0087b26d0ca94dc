"""Upgrading all packages in a transient unit, and telling whether the node must then reboot."""

from __future__ import annotations

import os
import re
import shlex
import time
from typing import Iterable

from provision.node.machine import Machine
from provision.node.sources import network, scratch
from provision.node.system import driver, gpus
from provision.node.system.packager import Packager
from provision.shared import disk, paths, process
from provision.shared.protocol.maintenance import InstallStatus, UpgradePlan
from provision.shared.text import list_some

_UNIT = "gpufab-upgrade"
_RUNNING = f"/run/{_UNIT}"  # the unit's runtime directory
_SCRIPT = f"{paths.RUNTIME}/upgrade.sh"
_EXIT_CODE = f"{paths.RUNTIME}/upgrade.exit"
_REBOOT_REQUIRED = "/run/reboot-required"
_TAIL_BYTES = 4000
# The packages that only a reboot puts into use. Debian does not ask for one after most of them, and dnf never does.
_CORE_PACKAGE = re.compile(
    r"linux-image-.*|kernel(-rt|-64k)?(-core)?|linux-firmware|.*-microcode|microcode_ctl"
    r"|libc6|glibc|systemd|dbus(-daemon|-broker)?"
)
_SOURCE_ERROR = re.compile(r"E: |W: Failed to fetch|W: .*is not updated|Error|Failed to")


def plan(machine: Machine, check: bool) -> UpgradePlan:
    network.use_proxy(network.variables())
    if not check:
        return _plan(machine, machine.packager)
    with scratch.private_sources(machine) as packager:
        upgrade = _plan(machine, packager)
        if upgrade["packages"] and not upgrade["reboot_reason"]:  # so no kernel or driver is downloaded
            upgrade["reboot_reason"] = _asked_for_by(packager.asking_for_reboot(upgrade["packages"], machine.say))
        return upgrade


def _plan(machine: Machine, packager: Packager) -> UpgradePlan:
    errors = [line for line in packager.update(machine.say) if _SOURCE_ERROR.match(line)]
    upgrade = packager.plan_upgrade(_held())
    driver_packages = driver.packages(machine.facts["family"])
    core = [name for name in upgrade.versions if _CORE_PACKAGE.fullmatch(name) or name in driver_packages]
    return {
        "packages": upgrade.versions,
        "kept_back": upgrade.kept_back,
        "source_errors": errors,
        "reboot_reason": _to_load(core),
    }


def _held() -> list[str]:
    """The sources may already offer the next release of Kubernetes, which no kubelet may run before the API server."""
    return ["kubeadm", "kubelet", "kubectl"] if os.path.exists(paths.KUBELET_LOGIN) else []


def _to_load(names: Iterable[str]) -> str:
    listed = list_some(sorted(names))
    return f"to load the new {listed}" if listed else ""


def _asked_for_by(names: Iterable[str]) -> str:
    listed = list_some(sorted(set(names)))
    return f"at the request of {listed}" if listed else ""


def reboot_reason(packager: Packager) -> str:
    """It is derived from the node alone, so an interrupted run, or an upgrade by hand, cannot lose it."""
    if os.path.exists(_REBOOT_REQUIRED):
        return _asked_for_by((disk.read(f"{_REBOOT_REQUIRED}.pkgs") or "").split() or ["a package"])
    if "mismatch" in gpus.survey()["driver_error"]:
        return "to load the new driver in place of the old"
    booted = _boot_time()
    return _to_load(name for name, at in packager.install_times() if at > booted and _CORE_PACKAGE.fullmatch(name))


def _boot_time() -> float:
    """When systemd started. Unlike the kernel's uptime, this is also right in a container."""
    argv = ["systemctl", "show", "--value", "--property=UserspaceTimestampMonotonic"]
    return time.time() - time.monotonic() + int(process.run(argv).check("systemctl")) / 1e6


def start_install(machine: Machine) -> None:
    """The unit runs a shell script, because Python and sshd may be among the packages."""
    if os.path.isdir(_RUNNING):
        return
    machine.packager.wait_for_lock(machine.say)
    lines = [
        f"exec >>{paths.UPGRADE_LOG} 2>&1",
        'echo "--- $(date)"',
        *(f"export {name}={shlex.quote(value)}" for name, value in network.variables().items()),
        *map(shlex.join, machine.packager.upgrade_commands(_held())),
        f"echo $? >{_EXIT_CODE}",
    ]
    disk.write(_SCRIPT, "\n".join(lines) + "\n", 0o600)  # it may have the proxy's password
    if not os.path.exists(paths.UPGRADE_LOG):
        disk.write(paths.UPGRADE_LOG, "", 0o640)
    disk.remove(_EXIT_CODE)
    options = ["--quiet", "--collect", "--service-type=exec", f"--unit={_UNIT}", f"-pRuntimeDirectory={_UNIT}"]
    process.run(["systemd-run", *options, "/bin/sh", _SCRIPT]).check("starting the upgrade")


def install_status(wait_seconds: float) -> InstallStatus:
    """systemd is not asked, since it does not answer while it is being upgraded."""
    deadline = time.monotonic() + wait_seconds
    while os.path.isdir(_RUNNING) and time.monotonic() < deadline:
        time.sleep(0.1)
    is_running = os.path.isdir(_RUNNING)  # first, because the unit writes its exit code and then ends
    code = (disk.read(_EXIT_CODE) or "").strip()
    return {"is_running": is_running, "exit_code": int(code) if code else None, "output": _last_output()}


def _last_output() -> str:
    if not os.path.exists(paths.UPGRADE_LOG):
        return ""
    with open(paths.UPGRADE_LOG, "rb") as file:
        file.seek(max(os.path.getsize(paths.UPGRADE_LOG) - _TAIL_BYTES, 0))
        text = file.read().decode(errors="replace")
    latest = re.split(r"(?m)^--- .*\n", text)[-1]
    return "\n".join(latest.strip().splitlines()[-12:])
