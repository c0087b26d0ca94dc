"""Which lab tests each make target runs. This is the one place to rebalance them.

Paths are relative to tests/. Within a table, a file belongs to the entry that names it most closely,
so a single file can be moved out of its directory's part.
"""

from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

# What the README promises. Each has a test with `@pytest.mark.promise(NAME)`, which `make test-lab` runs.
PROMISES = (
    *("bootstrap", "idempotence", "check", "no-lock-out", "job-survives-bootstrap", "workspace"),
    *("add-node", "reinstall", "remove", "reset"),
    *("jump-host", "proxy", "mirrors", "offline-bundle", "image-relay", "dnf", "driver", "gpus", "site"),
    *("launchers", "requirements", "upload", "detach", "outputs", "resume", "fetch", "restarts", "queue"),
    *("doctor", "explain", "status", "scaling", "burn-in", "kubernetes"),
    "time-limit",
    "takeover",
    "slurm",
)

# `make test-lab` runs these two lanes at once, each in its own lab, so they should take equally long.
LANES = {
    "1": ("lab/chain", "lab/kubernetes"),
    "2": ("lab",),
}
# Beside the promises, it runs every test that is not marked `heavy`, except in these files.
PROMISES_ONLY = (
    "lab/test_tutorial.py",  # `make test` has just run it
    "lab/test_two_labs.py",
    "lab/blank/test_access.py",
    "lab/blank/test_bundle.py",
    "lab/blank/test_existing.py",
    "lab/blank/test_found_hosts.py",
    "lab/blank/test_jump.py",
    "lab/blank/test_own_roles.py",
    "lab/blank/test_sources.py",
    "lab/chain/test_data.py",
    "lab/chain/test_dependencies.py",
    "lab/chain/test_launch.py",
    "lab/chain/test_outputs.py",
    "lab/chain/test_power_cuts.py",
    "lab/chain/test_workspace.py",
    "lab/jobs/test_caps.py",
    "lab/jobs/test_detached.py",
    "lab/jobs/test_gpu_faults.py",
    "lab/jobs/test_sharing.py",
    "lab/team/test_many_runs.py",
    "lab/team/test_rights.py",
    "lab/team/test_usage.py",
)

# `make test-all-NAME` runs every test of one part. Each part has to fit in an hour, with an empty cache.
PARTS = {
    "blank": ("lab/blank",),
    "chain": ("lab/chain",),
    "jobs": ("lab/jobs", "lab/test_gpus.py", "lab/test_slow_node.py"),
    "team": ("lab/team",),
    "soak": ("lab/test_soak.py",),
    "frameworks": ("lab/chain/test_frameworks.py", "lab/chain/test_ordinary_project.py", "lab/test_launchers.py"),
    "power-cuts": ("lab/chain/test_power_cuts.py",),
    "maintenance": ("lab/maintenance",),
    "faults": ("lab/test_faults.py",),
    "nodes": (
        "lab/test_lab.py",
        "lab/test_tutorial.py",
        "lab/test_membership.py",
        "lab/test_relay.py",
        "lab/test_two_labs.py",
        "lab/test_upgrade.py",
    ),
    "networks": ("lab/test_behind_jump.py", "lab/test_networks.py"),
    "systems": (
        "lab/test_dnf.py",
        "lab/test_driver.py",
        "lab/test_driver_dnf.py",
        "lab/test_forky.py",
        "lab/test_real_driver.py",
    ),
    "stacks": ("lab/test_stacks.py", "lab/test_trainer.py"),
    "kubernetes": ("lab/kubernetes",),
    "slurm": ("lab/slurm", "lab/test_slurm_lifecycle.py", "lab/test_slurm_release.py"),
    "vm": ("lab/vm",),
    "vm-slurm": ("lab/vm/test_slurm.py",),
    "cuda": ("cuda",),
}


def owners(file: str, table: Mapping[str, Sequence[str]]) -> list[str]:
    """The parts or lanes that name a file, or else its nearest directory."""
    for path in (PurePosixPath(file), *PurePosixPath(file).parents):
        if names := [name for name, paths in table.items() if str(path) in paths]:
            return names
    return []


if __name__ == "__main__":
    print(*PARTS)  # for the Makefile
