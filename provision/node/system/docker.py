"""A client for the Docker daemon's socket, which is much faster than starting the CLI for each request."""

from __future__ import annotations

import contextlib
import glob
import json
import re
import socket
import subprocess
import threading
import time
from typing import Any, Iterator, Mapping, Sequence
from urllib.parse import quote

from provision.shared import disk, paths, process
from provision.shared.docker_run import NAME_LABEL
from provision.shared.errors import GpufabError, Unknown

LONG_LIVED_ROLES = ("service", "workspace")
RELAY_NAMESPACE = "gpufab-relay"  # part of the temporary name of an image that is pulled through a relay chain


def data_directory() -> str:
    """It is read from Docker's settings, because the daemon may hang."""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return str(json.loads(disk.read(paths.DOCKER_SETTINGS) or "")["data-root"])
    return "/var/lib/docker"


def request(method: str, path: str, timeout: float = 120) -> Any:
    """The daemon's JSON reply, or None for a 404."""
    # HTTP/1.0 needs no chunked decoding, and importing http.client would take a fifth of the agent's start-up time.
    message = f"{method} {quote(path, safe='/?=&:@')} HTTP/1.0\r\nHost: docker\r\nContent-Length: 0\r\n\r\n"
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(timeout)
            connection.connect("/var/run/docker.sock")
            connection.sendall(message.encode())
            head, _, body = b"".join(iter(lambda: connection.recv(1 << 16), b"")).partition(b"\r\n\r\n")
        status = int(head[9:12])
        reply = json.loads(body) if body and status < 400 else {}
    except (FileNotFoundError, ConnectionRefusedError):
        raise Unknown("Docker is not running", "Run `gpufab bootstrap` (admins only) with the docker role.") from None
    except (OSError, ValueError) as error:
        reason = error if isinstance(error, OSError) else "the connection was closed"
        raise GpufabError(f"Docker does not answer: {reason}", "See `journalctl -u docker` on the node.") from None
    if status == 404:
        return None
    if status >= 400:
        raise GpufabError(f"Docker refused {method} {path}: {body.decode(errors='replace').strip()}")
    return reply


def container(name: str) -> Any:
    return request("GET", f"/containers/{name}/json")


def image(reference: str) -> Any:
    return request("GET", f"/images/{reference}/json")


def saved(reference: str, abandon: threading.Event) -> Iterator[bytes]:
    """The image as an archive. If `docker save` fails, the archive is truncated."""
    argv = ["docker", "save", reference]
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        assert child.stdout
        while chunk := child.stdout.read(1 << 20):
            if abandon.is_set():
                raise GpufabError(f"saving {reference} was interrupted", "Run again.")
            yield chunk


def flush_store() -> None:
    """Docker records a layer without flushing its files, so a power cut would leave an image of empty files."""
    directories = [request("GET", "/info")["DockerRootDir"], *glob.glob("/var/lib/containerd")]
    process.run(["sync", "--file-system", *directories], 3600).check("sync")


def remove(name: str, grace: int = 5) -> None:
    request("POST", f"/containers/{name}/stop?t={grace}")
    request("DELETE", f"/containers/{name}?force=1&v=1")


def discard(name: str) -> None:
    """Remove a container immediately, even if Docker is already removing it."""
    deadline = time.monotonic() + 60
    while container(name):
        try:
            request("DELETE", f"/containers/{name}?force=1&v=1")
        except GpufabError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def has_cdi() -> bool:
    return bool(request("GET", "/info").get("CDISpecDirs"))


def has_user_processes(name: str) -> bool:
    """Whether a long-lived container runs anything besides its init, its idle command and a listening sshd."""
    top = request("GET", f"/containers/{name}/top?ps_args=-o pid,args") or {}
    commands = [row[-1] for row in top.get("Processes") or []]
    return len([line for line in commands if "[listener]" not in line]) > 2


def is_running() -> bool:
    """This asks systemd, because a request to Docker's socket would start the daemon."""
    return process.run(["systemctl", "is-active", "--quiet", "docker"]).code == 0


def containers() -> list[dict[str, Any]]:
    return list(request("GET", "/containers/json?all=1"))


def has_saved_start(running: Mapping[str, Any]) -> bool:
    """On a full disk, Docker starts a container but cannot save that. Its listing has only what it has saved."""
    return bool(request("GET", f"/containers/json?filters={json.dumps({'id': [running['Id']]})}"))


def save_state(container: Mapping[str, Any]) -> None:
    """Any update makes Docker save it, even one that changes nothing."""
    policy = container["HostConfig"]["RestartPolicy"]["Name"] or "no"
    process.run(["docker", "update", f"--restart={policy}", container["Id"]]).check("docker update")


def name_of(container: Mapping[str, Any]) -> str:
    return str(container["Names"][0]).lstrip("/")


def own_labels(container: Mapping[str, Any]) -> dict[str, str]:
    """Empty unless gpufab made it. After `docker commit`, other people's containers inherit gpufab's labels."""
    labels = container.get("Labels") or {}
    return labels if labels.get(NAME_LABEL) == name_of(container) else {}


def images() -> list[dict[str, Any]]:
    return list(request("GET", "/images/json"))


def own_names(image: Mapping[str, Any]) -> list[str]:
    """The tags and digests that gpufab gave an image, tags first."""
    records = [disk.read_record(path) for path in glob.glob(f"{paths.NODE_IMAGES}/*.json")]
    repositories = {record["reference"].partition("@")[0] for record in records}
    names = dict.fromkeys([*(image.get("RepoTags") or ()), *(image.get("RepoDigests") or ())])
    # In containerd's store, removing a digest also removes that repository's other tags.
    if any(tag.rpartition(":")[0] in repositories and not tag.endswith(":latest") for tag in names):
        return []
    own_prefix = re.compile(rf"gpufab/|127\.0\.0\.1:\d+/{RELAY_NAMESPACE}/")
    return [name for name in names if own_prefix.match(name) or re.sub(r":latest$|@.*", "", name) in repositories]


def untag(names: Sequence[str]) -> None:
    """Docker deletes an image when its last name is removed."""
    for name in names:
        request("DELETE", f"/images/{name}", 600)
