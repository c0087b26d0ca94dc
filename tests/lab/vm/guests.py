"""Clusters of guests. An emulated CPU is many times slower than a real one, so they get no torch, and more time."""

from contextlib import contextmanager

from tests.lab.harness import NO_DOCKER, fresh_site

SLOW = {"ssh_connect_timeout": 20, "ssh_silence_timeout": 120, "ssh_confirm_timeout": 180, "train_lease_timeout": 60}
DOCKER_ROLES = [*NO_DOCKER, "docker", "registry", "image"]


@contextmanager
def docker_site(folder, hosts, hardware=None, **settings):
    """Guests that have Docker's package, and an image that has only Python. `site.settings` has the variables."""
    with fresh_site(folder, hosts, vm=True, preinstalled=["apparmor", "docker.io"], **(hardware or {})) as site:
        site.settings = {
            **SLOW,
            "cluster_roles": DOCKER_ROLES,
            "registry_image": f"docker-archive:{site.lab.image_archive('registry')}",
            "train_image": f"docker-archive:{site.lab.image_archive('python')}",
            "train_launcher": "env",
            "slots": 1,
            **settings,
        }
        site.configure(**site.settings)
        yield site
