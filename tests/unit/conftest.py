import dataclasses
import sys
from pathlib import Path

import pytest

from provision.config import inventory
from provision.config.facts.model import Facts, Gpu
from provision.config.secrets import SECRETS
from provision.config.slots import job_host
from provision.diagnose.doctor.node_report import NodeReport
from provision.engine.image_sources import ImageSources
from provision.engine.model import Cluster, Node
from provision.engine.plan import plan_all
from provision.engine.roles import RoleLoader
from provision.ssh.fleet import Fleet


@pytest.fixture(autouse=True)
def forget_secrets():
    """They are process-wide, and would be masked in later tests' output."""
    yield
    SECRETS.__init__()


@pytest.fixture(autouse=True)
def restore_switch_interval():
    """A command with a large inventory raises it, which would slow the threads of later tests."""
    interval = sys.getswitchinterval()
    yield
    sys.setswitchinterval(interval)


@pytest.fixture
def make_fleet(tmp_path):
    """Three hosts, which are never connected to, with these variables."""

    def make_fleet(variables=""):
        path = tmp_path / "inventory.ini"
        path.write_text(f"node[1:3]\n[all:vars]\n{variables}\n")
        return Fleet(inventory.load(path))

    return make_fleet


@pytest.fixture
def make_facts():
    def make_facts(gpus=0, capability=9.0, driver="580.1", **others):
        cards = tuple(Gpu(f"GPU-{n}", f"0000:0{n}:00.0", "Card", driver, capability) for n in range(gpus))
        usual = {
            **{"hostname": "h", "system": "Debian", "distribution": "debian", "codename": "bookworm"},
            **{"family": "debian", "version": "12", "kernel": "6.1.0-40-amd64"},
            **{
                "architecture": "amd64",
                "memory": 500 << 30,
                "cpus": 64,
                "interfaces": {},
                "networks": {},
                "ssh_address": "",
            },
            **{"ssh_port": 22, "dockerd": "", "installed_by_gpufab": [], "can_raise_limits": True, "infiniband": False},
            **{"gpu_buses": tuple(card.bus for card in cards), "gpus": cards, "driver_error": ""},
        }
        return Facts(**usual | others)

    return make_facts


@pytest.fixture
def role_loader(tmp_path):
    return RoleLoader(tmp_path)


@pytest.fixture
def wanted(role_loader, make_fleet):
    """What a role wants of node1, of one kind, in a cluster whose nodes have these facts."""

    def wanted(role, kind, *facts, variables="", files=None):
        fleet = make_fleet(variables)

        def roles(name, role):
            return tuple(fleet.settings[name].words("cluster_roles")) if "cluster_roles" in variables else (role,)

        nodes = tuple(
            Node(
                name, fleet.settings[name], f"192.0.2.{name[-1]}", 22, roles(name, role), True, known, files=files or {}
            )
            for name, known in zip(fleet.settings, facts, strict=False)
        )
        home = fleet.first.text("registry_node")
        cluster = Cluster(nodes, next((one for one in nodes if one.name == home), nodes[0]), ImageSources(Path, ()))
        getattr(role_loader.load(role, "").module, "validate", lambda *_: None)(cluster, nodes[0])
        steps = plan_all(role_loader.phases(), [role_loader.load(role, "")], cluster, nodes[0])
        return [step.item for step in steps if isinstance(step.item, kind)]

    return wanted


@pytest.fixture
def ward(make_fleet, make_facts):
    def ward(*each, variables=""):
        """Each node's `facts`, and any other field of a patient."""
        fleet = make_fleet(variables)
        return [
            NodeReport(
                *(
                    name,
                    own,
                    job_host(own, "ops"),
                    dataclasses.asdict(make_facts(**one.get("facts", {}))),
                    None,
                    "192.0.2.1",
                ),
                **{key: value for key, value in one.items() if key != "facts"},
            )
            for (name, own), one in zip(fleet.settings.items(), each, strict=False)
        ]

    return ward
