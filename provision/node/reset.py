"""Removing what gpufab added to a node, according to the node's own state file."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import stat
from typing import Any, Mapping

from provision.node import common_values, deferrals, guard, timer
from provision.node.converge import Item
from provision.node.health import files as health_files
from provision.node.jobs import boot_unit, claims, tickets, units
from provision.node.jobs.outputs import nesting
from provision.node.kubernetes import leaving
from provision.node.machine import Machine
from provision.node.resources import lists
from provision.node.resources.base import AdHocResource, Resource
from provision.node.resources.files import restored
from provision.node.resources.services import Service, is_unit_file
from provision.node.slurm import leaving as slurm
from provision.node.state import State
from provision.node.system import docker, driver, storage
from provision.node.usage import LEDGER_DIRECTORY
from provision.shared import disk, loader, paths, process
from provision.shared.errors import GpufabError
from provision.shared.text import list_some

_LOCAL_FILESYSTEMS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "overlay", "tmpfs"}
# Jobs and image pushes create these, so the state file does not list them.
_DATA_DIRECTORIES = (paths.JOBS, f"{paths.STATE}/outputs", paths.CACHE, paths.PUBLISHED_IMAGES, LEDGER_DIRECTORY)
_MAX_JOBS_NAMED = 10


def items(machine: Machine, data: bool) -> list[Item]:
    """The steps of a reset. Each depends on the one before, so that a failure leaves the state for the next try."""
    machine.defer_if_busy("the node will be reset", halts=True)
    state = machine.state
    entries = {path: state.get("files", path) for path in _to_remove(state, "files")}
    # Other nodes use shared storage too, and accessing it may hang.
    shared = storage.not_local(entries, state)
    kept_data = [_kept_directory_step(path) for path in shared if data and entries[path].get("data")]
    entries = {path: entry for path, entry in entries.items() if path not in shared}
    if "json" in entries.get(paths.DOCKER_SETTINGS, {}) and _will_docker_remain(machine):
        entries[paths.DOCKER_SETTINGS] = _without_essential_keys(entries[paths.DOCKER_SETTINGS])
    files = [restored(state, path, entry) for path, entry in entries.items() if not entry.get("directory")]
    directories = [
        _directory_step(path, entry, data) for path, entry in reversed(entries.items()) if entry.get("directory")
    ]
    notified = sorted({unit for file in files for unit in file.units()})
    resources: list[Resource] = [
        AdHocResource("jobs", _jobs_to_stop, units.stop_all),
        AdHocResource("usage records", _ledger_to_stop, units.stop_ledger),
        AdHocResource("Kubernetes", _kubernetes_to_undo, leaving.leave),
        AdHocResource("Slurm", slurm.describe, slurm.leave),
        *(Service(unit, running=None, enabled=False) for unit in _to_remove(state, "units")),
        # A unit cannot be restarted once its file is removed, so it is stopped first.
        *(Service(unit, running=False, enabled=None) for unit in notified if _is_defined_by(entries, unit)),
        *_docker_steps(machine),
        *lists.early_reset_steps(machine),
        _packages_step(machine),
        *files,
        *(Service(unit, running=None, enabled=None) for unit in notified),
        *(_directory_step(path, {"existed": False, "data": True}, data) for path in _DATA_DIRECTORIES),
        *directories,
        *kept_data,
        *lists.late_reset_steps(machine),
    ]
    return [Item("reset", ["reset"], resource) for resource in resources]


def _without_essential_keys(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Exempt the Docker settings whose removal would hide Docker's data or break the node's routes."""
    essential = {*guard.NETWORK_KEYS, "data-root", "storage-driver", "features"}
    return {**entry, "json": {key: value for key, value in entry["json"].items() if key not in essential}}


def _jobs_to_stop() -> str:
    return "stop the running and waiting jobs" if units.any_up() else ""


def _ledger_to_stop() -> str:
    return "stop copying them to other nodes" if units.is_ledger_up() else ""


def _is_defined_by(entries: Mapping[str, Any], unit: str) -> bool:
    """Whether gpufab created the unit's file, or that of its template."""
    return any(is_unit_file(path, unit) and not entry["existed"] for path, entry in entries.items())


def _kubernetes_to_undo() -> str:
    if not leaving.has_leftovers():
        return ""
    return "DELETE the cluster and its objects" if os.path.exists(paths.KUBERNETES_ADMIN) else "leave the cluster"


def _to_remove(state: State, section: str) -> list[str]:
    return [name for name in state.keys(section) if not driver.survives_reset(state, name)]


def _mode_to_restore(entry: Mapping[str, Any]) -> int | None:
    return entry.get("mode") if entry.get("chmod") else None


def _is_docker_in_use() -> bool:
    """Whether Docker has containers or volumes that gpufab did not create."""
    if not docker.is_running():
        return False
    own_containers = [container for container in docker.containers() if docker.own_labels(container)]
    volumes = {volume["Name"] for volume in docker.request("GET", "/volumes")["Volumes"] or ()}
    own_volumes = {mount.get("Name") for container in own_containers for mount in container["Mounts"]}
    return len(own_containers) < len(docker.containers()) or bool(volumes - own_volumes)


def _will_docker_remain(machine: Machine) -> bool:
    own_packages = {"docker.io", "docker-ce"}.intersection(machine.state.keys("packages"))
    return bool(shutil.which("dockerd")) and (not own_packages or _is_docker_in_use())


def _docker_steps(machine: Machine) -> list[Resource]:
    if not docker.is_running():
        return []

    steps = [
        _container_step(docker.name_of(container)) for container in docker.containers() if docker.own_labels(container)
    ]
    images = AdHocResource(
        "images",
        describe=lambda: "remove the images that gpufab added" if _removable_images(machine.state) else "",
        apply=lambda: docker.untag(_removable_images(machine.state)),
    )
    return [*steps, images]


def _container_step(name: str) -> Resource:
    return AdHocResource(
        f"container {name}",
        describe=lambda: "remove" if docker.container(name) else "",
        apply=lambda: docker.remove(name),
    )


def _removable_images(state: State) -> list[str]:
    """The names of the images that gpufab added and that nobody else's container uses."""
    in_use = {container["ImageID"] for container in docker.containers() if not docker.own_labels(container)}
    fetched = {name: docker.image(name) for name in state.keys("images")}
    names = [name for image in docker.images() if image["Id"] not in in_use for name in docker.own_names(image)]
    return names + [name for name, image in fetched.items() if image and image["Id"] not in in_use]


def _packages_step(machine: Machine) -> Resource:
    def removable() -> list[str]:
        names = _to_remove(machine.state, "packages")
        return machine.packager.removable([name for name in names if machine.version(name)]) if names else []

    def describe() -> str:
        machine.expect(machine.state.keys("packages"))
        names = removable()
        if names and _is_docker_in_use():
            raise GpufabError(
                "the packages were kept, because Docker holds someone else's containers or volumes",
                "Remove them by hand.",
            )
        return f"remove {', '.join(names)}" if names else ""

    def remove() -> None:
        had_docker = bool(shutil.which("dockerd"))
        machine.packager.remove(removable(), machine.say)
        if had_docker and not shutil.which("dockerd"):
            process.run(["systemctl", "stop", "docker.socket", "docker"])
            process.run(["ip", "link", "delete", "docker0"])

    return AdHocResource("packages", describe, remove, warn_only=True)


def _reaches_other_storage(path: str) -> bool:
    real_path = os.path.realpath(path)
    listing = process.run(["findmnt", "--json", "--list", "--output=TARGET"]).check("findmnt")
    if any(f"{mount['target']}/".startswith(f"{real_path}/") for mount in json.loads(listing)["filesystems"]):
        return True
    filesystems = process.run(["findmnt", "--noheadings", "--output=FSTYPE", "--target", real_path]).out.split()
    return not _LOCAL_FILESYSTEMS.issuperset(filesystems)


def _shared_storage_error() -> GpufabError:
    return GpufabError(
        "the directory was kept, because it is on network storage or contains a mount", "Delete its content by hand."
    )


def _kept_directory_step(path: str) -> Resource:
    def describe() -> str:
        raise _shared_storage_error()

    return AdHocResource(path, describe, lambda: None, warn_only=True)


def deletion_summary(path: str) -> str:
    """Describe the deletion of a directory. The preview must name the jobs whose outputs would be deleted with it."""
    if path == paths.JOBS:  # jobs of the first release had their working directories here
        contents = "what these jobs wrote in their working directories"
        names = [job for job in os.listdir(path) if os.path.isdir(f"{path}/{job}/code")]
    else:
        contents = "these jobs' outputs"
        names = nesting.list_names(f"{path}/outputs")
    if not names:
        return "DELETE it with all its data"
    return f"DELETE it with all its data, and with {contents}: {list_some(sorted(names), _MAX_JOBS_NAMED)}"


def _directory_step(path: str, entry: Mapping[str, Any], data: bool) -> Resource:
    def describe() -> str:
        if not os.path.isdir(path):
            return ""
        if entry["existed"]:
            status = os.stat(path)
            if "owner" in entry and (entry["owner"], entry["group"]) != (str(status.st_uid), str(status.st_gid)):
                return "restore its owner"
            has_mode = _mode_to_restore(entry) in (None, stat.S_IMODE(status.st_mode))
            return "" if has_mode else "restore its mode"
        if not (data and entry.get("data") and os.listdir(path)):
            return ""
        if _reaches_other_storage(path):
            raise _shared_storage_error()
        return deletion_summary(path)

    def apply() -> None:
        if entry["existed"] and "owner" in entry:
            disk.set_owner(os.path.realpath(path), int(entry["owner"]), int(entry["group"]), entry["mode"])
        elif entry["existed"]:
            os.chmod(path, entry["mode"])
        else:
            process.run(["rm", "-rf", "--one-file-system", "--", path], 3600).check("rm")

    return AdHocResource(path, describe, apply, warn_only=True)


def forget(machine: Machine) -> None:
    """The last step of a reset: remove the empty directories that gpufab created, and its state. The log is kept."""
    state = machine.state
    created = [path for path in state.keys("files") if not state.get("files", path)["existed"]]
    created = sorted(set(created).difference(storage.not_local(created, state)))
    for path in (guard.BOOT_LINK, guard.BOOT_UNIT, boot_unit.LINK, boot_unit.UNIT, claims.DRAIN, tickets.QUEUE):
        disk.remove(path)
    disk.remove(paths.MAINTENANCE_RECORD)
    disk.remove(loader.AGENT_CACHE)
    deferrals.save([])
    if os.path.isdir(timer.RUNTIME):  # a run that began before its timer was stopped would write there again
        process.run(["systemctl", "stop", timer.SERVICE_UNIT, timer.TEST_UNIT])
    for directory in (health_files.STATE, timer.RUNTIME, common_values.DIRECTORY):
        shutil.rmtree(directory, ignore_errors=True)
    for path in reversed(created):
        with contextlib.suppress(OSError):
            os.rmdir(path)
    # The remaining data directories stay on record, so that a later `reset --data` can delete them.
    state.clear_except([path for path in created if state.get("files", path).get("data") and os.path.isdir(path)])
    for directory in (f"{paths.STATE}/originals", paths.NODE_IMAGES, paths.NOTIFY_STATE, paths.NOTIFY_RUNTIME):
        shutil.rmtree(directory, ignore_errors=True)
    for directory in (*_DATA_DIRECTORIES, paths.STATE):
        with contextlib.suppress(OSError):
            os.rmdir(directory)
