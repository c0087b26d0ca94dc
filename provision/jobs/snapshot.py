"""The files of the current directory that go to the nodes with a job."""

import io
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from provision.cluster import packing
from provision.cluster.settings import Settings
from provision.errors import InputError


@dataclass(frozen=True)
class Snapshot:
    root: Path
    files: tuple[Path, ...]
    left_out: Mapping[str, str] = field(default_factory=dict)  # as in a job's spec
    summary: str = ""  # of what was left out, in one line

    def pack(self, beside: Mapping[str, Path], folder: str = "") -> bytes:
        archive = io.BytesIO()
        members = {folder + path.relative_to(self.root).as_posix(): path for path in self.files}
        try:
            packing.pack({**members, **beside}, archive)
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}", "List it in .gitignore.") from None
        return archive.getvalue()

    def require(self, path: Path, what: str) -> None:
        """Refuse a job that needs `path`, which the user calls `what`, unless that is shipped."""
        if path not in self.files:
            raise InputError(f"{what} is ignored, so it would not be shipped", "Take it out of .gitignore.")


def take(root: Path, settings: Settings, private: Collection[Path], include: Sequence[str]) -> Snapshot:
    fix = (
        "List data and checkpoints in .gitignore and keep them in the nodes' project folder, "
        "or raise train_max_code_mb."
    )
    most = settings.number("train_max_code_mb", 1)
    return Snapshot(root, tuple(packing.select(root, packing.gitignore(root), private, most, fix)))
