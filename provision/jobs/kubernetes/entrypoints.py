"""The files that a job's pods find in /gpufab/kit. They travel in one ConfigMap, which has no directories."""

import json

from provision.config import shipped
from provision.entrypoints import installer
from provision.jobs.requirements import Requirements
from provision.packing.archives import zipped
from provision.shared.jobs import cache_layout, launchers
from provision.shared.jobs.variables import RUN
from provision.shared.loader import RANK_ENTRYPOINTS

_PROGRAMS = ("pod.sh", "pod.py", "pod_peers.py", "pod_workdir.py", "workdir.py", "slurm_files.py", *RANK_ENTRYPOINTS)


def entrypoint_files(requirements: Requirements) -> dict[str, str | bytes]:
    files: dict[str, str | bytes] = {name: (shipped.ENTRYPOINTS / name).read_text("utf-8") for name in _PROGRAMS}
    files["launchers.zip"] = zipped(launchers, {})
    if requirements.path:
        request = {
            "requirements": requirements.path,
            "editable": requirements.editable,
            "environment": installer.ENVIRONMENT,
            "cache": f"{RUN}/cache",
            "image": "pod",
            "pins": "",
            "distrust_cache": False,
            "secrets": requirements.secrets,
        }
        files["installer.zip"] = zipped(installer, {"__main__.py": installer.MAIN})
        files["install.json"] = json.dumps(request)
        files["activate.sh"] = "\n".join([*cache_layout.activation_lines(), ""])
    return files
