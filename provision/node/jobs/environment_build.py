"""Running the installer on this node, in a container of the job's image that has no GPU."""

from __future__ import annotations

import contextlib
import json
import os
import re
import subprocess
import tempfile
import time
from typing import Any, Mapping

from provision.entrypoints import installer
from provision.node import lock
from provision.node.images import registry
from provision.node.jobs import caches, environment_store, locks, store, users
from provision.node.link import Link
from provision.node.sources import network
from provision.node.system import docker
from provision.shared import disk, loader, paths, process
from provision.shared.clock import SYSTEM_CLOCK
from provision.shared.docker_run import ContainerDescription
from provision.shared.errors import BadRequirements, GpufabError
from provision.shared.jobs import cache_layout, masking, plan
from provision.shared.jobs.spec import Spec

_PROGRAM = "/gpufab/installer"  # in the container
_START_SCRIPT = (
    "chmod a+rx /root; "  # where some images have their Python
    "python=$(command -v python || command -v python3) || "
    f"{{ echo 'the image has no Python'; echo 'Use another image.'; exit {installer.EXPLAINED}; }}; "
    f'exec "$python" -u {_PROGRAM}'
)
_LIMIT_HOURS = 6  # compiling CUDA kernels takes hours, and prints nothing meanwhile
_SHOWN_LINES = 30
_SHOWN_COLUMNS = 600
_DISK_FULL = re.compile("No space left on device|Disk quota exceeded")
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)")


def build(link: Link, spec: Spec, node: str, directory: str, pins: str, secrets: Mapping[str, str]) -> None:
    """If two jobs need the same environment, the second waits for the first to build it."""
    user = spec.hosts[node].user
    container = f"gpufab-install-{environment_store.short_name(directory)}"
    with environment_store.open_lock(directory) as lock_file:
        while not lock.try_lock(lock_file):
            if link.disconnected.wait(0.2):
                raise EOFError
        if environment_store.reserve(directory, spec.id):
            return
        if not docker.image(spec.image):
            registry.pull(spec.image, lambda _: None, link.disconnected)
        docker.discard(container)
        order = {
            "requirements": spec.requirements,
            "editable": spec.requirements_editable,
            "environment": installer.ENVIRONMENT,
            "cache": cache_layout.MOUNT,
            "image": spec.image[-12:],
            "pins": pins,
            "distrust_cache": _clear_crashed_builds(user),
            "secrets": list(secrets),
        }
        env = {**network.variables(), **spec.env, **secrets}
        message = {"user": user, "account": users.required_account(user), "env": env, "order": order}
        try:
            _prepare_build_directory(link, spec.id, user, directory)
            code, output = _run_installer(link, _docker_run_command(spec, node, container, directory), message)
            if code:
                raise _failure(spec, node, code, masked(output, env))
            environment_store.remove(f"{directory}/build")
            environment_store.mark_ready(directory, spec.id, spec.requirements, _read_pins(directory))
        finally:
            if not environment_store.record(directory):
                with contextlib.suppress(GpufabError):  # the next build or prune cleans up
                    docker.discard(container)
                    environment_store.remove(directory)


def _clear_crashed_builds(user: str) -> bool:
    """Remove the unfinished builds from before the node's last boot. True if there were any."""
    booted = time.time() - SYSTEM_CLOCK.boot_time()
    crashed = False
    with locks.lock(caches.LOCK):
        for directory in environment_store.directories_of(user):
            with contextlib.suppress(FileNotFoundError):  # another build has failed this instant
                if not environment_store.record(directory) and os.path.getmtime(directory) < booted:
                    environment_store.remove(directory)
                    crashed = True
    return crashed


def _prepare_build_directory(link: Link, job: str, user: str, directory: str) -> None:
    ids = users.required_account(user)
    environment_store.remove(directory)
    os.makedirs(os.path.dirname(directory), 0o700, exist_ok=True)
    os.makedirs(f"{directory}/venv")
    caches.make(user)
    for module, (is_package, text) in loader.sources().items():
        if f"{module}.".startswith(f"{installer.__name__}."):
            name = "__init__" if is_package else module.rpartition(".")[2]
            disk.write(f"{directory}/build/program/installer/{name}.py", text)
    disk.write(f"{directory}/build/program/__main__.py", installer.MAIN)
    unpack = ["tar", "-xz", "--no-same-owner", "-C", f"{directory}/build"]
    if os.path.exists(store.archive(job)):
        result = process.run([*unpack, "-f", store.archive(job), "code"], 600)
    else:
        result = process.stream([*unpack, "-f", "-", "code"], lambda _: None, link.download("code"))
    result.check("unpacking the code")
    owned = [f"{directory}/build/code", f"{directory}/venv"]
    process.run(["chown", "-hR", f"{ids['uid']}:{ids['gid']}", *owned], 600).check("chown")


def _docker_run_command(spec: Spec, node: str, name: str, directory: str) -> list[str]:
    host = spec.hosts[node]
    mounts = [
        (f"{directory}/venv", installer.ENVIRONMENT),
        (f"{directory}/build/program", _PROGRAM, "readonly"),
        (f"{directory}/build/code", plan.CODE),
        *cache_layout.cache_mounts(host),
        *spec.mounts,
    ]
    if os.path.isdir(host.workspace_dir):  # the node's first job makes it, but only later
        mounts.append((host.workspace_dir, host.workspace_mount))
    options = ["--interactive", "--rm", "--init", "--user=0:0", "--entrypoint=/bin/sh", f"--workdir={plan.CODE}"]
    env = {"NVIDIA_VISIBLE_DEVICES": "void"}
    container = ContainerDescription(name, spec.image, ["-c", _START_SCRIPT], env, mounts, options=options, role="job")
    argv = container.argv({})
    argv.remove("--detach")
    return argv


def _run_installer(link: Link, argv: list[str], message: Mapping[str, Any]) -> tuple[int, str]:
    """The message has passwords, so it goes to the installer's input: not into a file or a process list."""
    deadline = time.monotonic() + _LIMIT_HOURS * 3600
    with tempfile.TemporaryFile(dir=paths.RUNTIME) as output:
        child = subprocess.Popen(argv, 0, stdin=subprocess.PIPE, stdout=output, stderr=subprocess.STDOUT)
        assert child.stdin
        try:
            with contextlib.suppress(BrokenPipeError):
                child.stdin.write(json.dumps(message).encode() + b"\n")
            while child.poll() is None:
                if link.disconnected.wait(0.05):
                    raise EOFError
                if time.monotonic() > deadline:
                    raise BadRequirements(f"the install took over {_LIMIT_HOURS} hours", "Build an image instead.")
        finally:
            child.stdin.close()
            child.kill()
            child.wait()
        output.seek(0)
        return child.returncode, output.read().decode(errors="replace")


def masked(text: str, env: Mapping[str, str]) -> str:
    """The text goes into the job's record. A failed build may have printed its variables."""
    logins = [login for value in env.values() for login in _URL_LOGIN.findall(value)]
    passwords = {f"PASSWORD_{index}": login.rpartition(":")[2] for index, login in enumerate(logins)}
    return masking.mask(_URL_LOGIN.sub(masking.MASK, text), masking.secret_values({**env, **passwords}))


def _failure(spec: Spec, node: str, code: int, output: str) -> GpufabError:
    lines = output.strip().splitlines()
    if _DISK_FULL.search(output):
        return GpufabError(
            f"the disk filled up while {spec.requirements} was being installed in {paths.CACHE}",
            "Free space there, for example with `gpufab cache prune`.",
        )
    if code != installer.EXPLAINED:
        return GpufabError(
            f"installing {spec.requirements} failed (exit {code}):\n{_excerpt(lines)}", "Run `gpufab doctor`."
        )
    *details, fix = lines
    return BadRequirements(f"{spec.requirements} could not be installed on {node}:\n{_excerpt(details)}", fix)


def _excerpt(lines: list[str]) -> str:
    """The first and last lines: uv names the package first, and a compiler's error comes last."""
    if len(lines) > _SHOWN_LINES:
        lines = [*lines[:5], "...", *lines[5 - _SHOWN_LINES :]]
    return "\n".join(f"  {line[:_SHOWN_COLUMNS]}" for line in lines)


def _read_pins(directory: str) -> str:
    """The user owns the file, so it might be a symlink to a file that only root may read."""
    with open(os.open(f"{directory}/venv/{installer.PINS}", os.O_RDONLY | os.O_NOFOLLOW), encoding="utf-8") as file:
        return file.read()
