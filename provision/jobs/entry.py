"""What a job runs, and under which launcher."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from provision import shipped
from provision.agent.jobs.launchers import LAUNCHERS
from provision.agent.jobs.spec import SCRIPT
from provision.cluster.settings import Settings
from provision.errors import InputError
from provision.jobs import snapshot
from provision.jobs.request import Request

_IMPORTS_HOROVOD = re.compile(rb"^\s*(from\s+|import\s+(.*,\s*)?)horovod\b", re.MULTILINE)


@dataclass(frozen=True)
class Code:
    """A job's script, the files that go with it, and its launcher."""

    launcher: str
    script: str
    snapshot: snapshot.Snapshot
    why: str  # it is that script
    entry: str = SCRIPT


def find_code(request: Request, launcher: str, settings: Settings, private: Collection[Path], cwd: Path) -> Code:
    """Without a `launcher`, the script's imports choose one."""
    script = request.script or settings.text("train_script")
    if script:
        why = "as asked" if request.script else "the inventory's train_script"
        root = cwd.resolve()
        files = snapshot.take(root, settings, private, request.include)
        path = _find_script(root, script, files, "" if request.script else settings.where("train_script"))
        launcher = launcher or ("horovodrun" if _IMPORTS_HOROVOD.search(path.read_bytes()) else "torchrun")
    else:
        why = "the bundled example, as neither --script nor train_script is set"
        launcher = launcher or "torchrun"
        root, path = shipped.TRAINER, shipped.TRAINER / LAUNCHERS[launcher].example
        files = snapshot.Snapshot(root, tuple(sorted(root.glob("*.py"))))
    return Code(launcher, path.relative_to(root).as_posix(), files, why)


def _find_script(root: Path, script: str, files: snapshot.Snapshot, origin: str) -> Path:
    path = Path(os.path.realpath(root / os.path.expanduser(script)))
    if not os.path.isfile(path):
        raise InputError(f"{origin}there is no script {script} in {root}", "Give its path from this folder.")
    if not path.is_relative_to(root):
        raise InputError(
            f"{origin}{path} is outside {root}, the folder that is shipped",
            "Run train from a folder that holds the script.",
        )
    files.require(path, f"{origin}{script}")
    return path
