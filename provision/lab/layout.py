"""The lab's fixed names, addresses and folders."""

import os
from ipaddress import IPv4Network
from pathlib import Path

NAME = "gpufab-lab"  # of its cgroup, and of this machine's link to its bridge
SUITES = ("bookworm", "trixie", "forky")
USER = "ops"
MAX_HOSTS = 200

SUBNET = IPv4Network("10.213.0.0/24")
SERVER_ADDRESS = str(SUBNET[1])
MACHINE_ADDRESS = str(SUBNET[2])
SERVER_PORT = 8080
URL = f"http://{SERVER_ADDRESS}:{SERVER_PORT}"

FILES = Path(__file__).resolve().parent / "files"
# Leads to the running lab's folder, so that it is found whatever the caller's HOME is.
POINTER = Path("/run") / NAME


def cache() -> Path:
    """What outlasts a lab: root filesystems, packages, images and wheels."""
    if POINTER.is_symlink():
        return POINTER.readlink().parent
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(base).resolve() / "gpufab" / "lab"


def running() -> Path:
    """Every file of the running lab. `down` removes it whole."""
    return cache() / "running"


def shared() -> Path:
    return running() / "shared"


def served() -> Path:
    return running() / "served"


def wheelhouse() -> Path:
    return cache() / "wheelhouse"


def key_file() -> Path:
    return running() / "id_ed25519"


def password_file() -> Path:
    return running() / "password"


def accelerator_file() -> Path:
    """Names what QEMU runs the guests with: kvm or tcg."""
    return running() / "accelerator"


def kubelet_mark() -> Path:
    """While this file exists, hosts boot with what a kubelet needs."""
    return running() / "kubelet"
