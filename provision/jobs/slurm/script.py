"""A Slurm job's batch script and the files that go with it. Neither has a secret."""

import base64
import io
import json
import shlex
import tarfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from provision.config import shipped
from provision.entrypoints import installer
from provision.packing.archives import zipped
from provision.shared.disk import record_text
from provision.shared.errors import InputError
from provision.shared.jobs import cache_layout, launchers
from provision.shared.loader import RANK_ENTRYPOINTS

_PROGRAMS = (
    *RANK_ENTRYPOINTS,
    *("pod.py", "pod_peers.py", "pod_workdir.py", "workdir.py", "horovod_node.py", "slurm.sh"),
    *(f"slurm_{name}.py" for name in ("batch", "files", "install", "network", "node", "task")),
)
_MAX_SCRIPT_BYTES = 4 * 1024 * 1024  # the default of Slurm's max_script_size


@dataclass(frozen=True, kw_only=True)
class Job:
    """A fully resolved job."""

    id: str
    root: str  # the user's directory on shared storage
    python: str  # on the nodes, outside any container
    options: Mapping[str, str]  # of sbatch; an empty value is a switch
    spec: Mapping[str, Any] = field(repr=False)  # job.json, which provision/entrypoints/job/slurm_*.py read
    code: bytes = field(repr=False)  # a tar.gz

    @property
    def directory(self) -> str:
        return f"{self.root}/jobs/{self.id}"


def files(job: Job) -> bytes:
    """The job's directory, as a tar.gz."""
    members = {f"kit/{name}": (shipped.ENTRYPOINTS / name).read_bytes() for name in _PROGRAMS}
    members["kit/launchers.zip"] = zipped(launchers, {})
    if job.spec["requirements"]:
        members["kit/installer.zip"] = zipped(installer, {})
        members["kit/activate.sh"] = "\n".join([*cache_layout.activation_lines("$GPUFAB_ENVIRONMENT"), ""]).encode()
    members |= {"code.tar.gz": job.code, "job.json": record_text(job.spec).encode()}
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=6) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(content), time.time()  # a scratch filesystem purges old files
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def _directive(name: str, value: str) -> str:
    """sbatch has its own quoting, in which a backslash escapes any character. No value has a line break."""
    if not value:
        return f"#SBATCH --{name}"
    if shlex.quote(value) != value:
        value = '"{}"'.format(value.replace("\\", "\\\\").replace('"', '\\"'))
    return f"#SBATCH --{name}={value}"


def batch_script(job: Job, with_files: bool = False) -> str:
    """`with_files` makes it complete, so that it can be submitted by hand, once."""
    spec = job.spec
    lines = [
        "#!/bin/sh",
        *(_directive(name, value) for name, value in job.options.items()),
        f"# gpufab job {job.id}: {json.dumps(spec['script'][:200])} under {spec['launcher']}",
        f"# Image: {json.dumps(spec['image'] or None)}. Ranks on each node: {spec['per_node']}.",
        f"job={shlex.quote(job.directory)}",
        *(_unpacking(job) if with_files else ()),
        '[ -f "$job/job.json" ] || { echo "gpufab: $SLURMD_NODENAME cannot see $job"; exit 78; }',
        f'exec {shlex.quote(job.python)} -EsBu "$job/kit/slurm_batch.py" "$job"',
    ]
    script = "\n".join(lines) + "\n"
    if len(script) > _MAX_SCRIPT_BYTES:
        cause = f"with the code in it, the script has {len(script) / 1e6:.0f} MB, and Slurm takes 4 MB"
        raise InputError(cause, "List data in .gitignore. Or use `train --backend slurm`, which has no such limit.")
    return script


def _unpacking(job: Job) -> list[str]:
    return [
        'if [ "${SLURM_RESTART_COUNT:-0}" = 0 ] || [ ! -d "$job" ]; then',
        '    mkdir -p "${job%/*}" && mkdir -m 700 "$job" || { echo "gpufab: render the script again"; exit 1; }',
        "    base64 -d <<'END-OF-FILES' | tar -xzf - -C \"$job\" || exit",
        base64.encodebytes(files(job)).decode().rstrip(),
        "END-OF-FILES",
        "fi",
    ]
