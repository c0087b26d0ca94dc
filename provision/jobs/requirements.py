"""The file that names a job's Python packages, and a hash of all that decides what it installs."""

import hashlib
import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from provision.config import shipped
from provision.config.settings import Settings
from provision.entrypoints.installer import requirement_files
from provision.jobs.request import Request
from provision.jobs.snapshot import Snapshot
from provision.packing import archives
from provision.shared.errors import InputError
from provision.shared.jobs.masking import MASK

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_PYPROJECT, _LOCK = "pyproject.toml", "uv.lock"
_FORMATS = "Give a requirements.txt, a pyproject.toml or a uv.lock."
_OTHER_FORMATS = re.compile(r".*\.(ya?ml|toml|py|cfg|json)|Pipfile(\.lock)?|(poetry|pdm|pixi)\.lock")
# What decides an editable project's dependencies, its console scripts and its compiled extensions.
_BUILD_INPUTS = re.compile(
    r"(.*/)?(pyproject\.toml|setup\.(py|cfg)|CMakeLists\.txt|meson\.build|Cargo\.(toml|lock))"
    r"|.*requirements.*\.(txt|in)|.*\.(c|cc|cpp|cxx|cu|cuh|h|hpp|pyx|pxd|rs)"
)
_LOCAL_PATH = re.compile(
    r"(?:[\w.-]+(?:\[.*?\])?\s*@\s*)?(?:file:)?(\.[^\s;\[#]*|\w[\w.+-]*(?:/[^\s;\[#]*|\.whl|\.tar\.gz))"
)
_INSTALL_VARIABLES = re.compile(r"PATH|(PIP|UV)_\w+")


@dataclass(frozen=True)
class Requirements:
    """The spec's fields `requirements`, `unused_requirements` and `requirements_*`."""

    path: str = ""
    content_hash: str = ""
    unused: str = ""
    editable: bool = False
    secrets: Sequence[str] = ()  # the names of those that the installer gets


def find_requirements(request: Request, settings: Settings, snapshot: Snapshot) -> Requirements:
    name = request.requirements
    origin = ""
    if snapshot.root == shipped.TRAINER and Path.cwd() != shipped.TRAINER:
        if name:
            raise InputError("the bundled example takes no --requirements", "Name your own code with --script.")
        return Requirements()
    if name is None:
        name = settings.text("train_requirements")
        origin = settings.where("train_requirements")
    if not name:
        return Requirements(unused=_file_to_suggest(snapshot))
    inputs = _Inputs(snapshot)
    path = inputs.add_file(snapshot.root / os.path.expanduser(name), name, origin)
    editable = False
    if path.name in (_PYPROJECT, _LOCK):
        editable = inputs.add_project(path)
    elif _OTHER_FORMATS.fullmatch(path.name):
        raise InputError(f"{origin}{name} is in a format that --requirements does not install", _FORMATS)
    else:
        inputs.add_requirements(path)
    relative = path.relative_to(snapshot.root).as_posix()
    secrets = sorted(filter(inputs.uses_variable, set(request.secrets)))
    # Only a secret's name is hashed, so its value cannot be guessed from the hash, and may change without a rebuild.
    content_hash = inputs.content_hash(relative, {**request.env, **dict.fromkeys(secrets, MASK)})
    return Requirements(relative, content_hash, editable=editable, secrets=secrets)


def _file_to_suggest(snapshot: Snapshot) -> str:
    """The file to suggest if the job fails because a module is missing."""
    for name in (_LOCK, "requirements.txt"):
        if snapshot.root / name in snapshot.files:
            return name
    pyproject = snapshot.root / _PYPROJECT
    try:
        return _PYPROJECT if pyproject in snapshot.files and _names_packages(pyproject, _read_toml(pyproject)) else ""
    except InputError:
        return ""


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}", "Correct the file and run again.") from None


def _table(document: Any, *keys: str) -> Mapping[str, Any]:
    """The nested table at `keys`, or an empty one if that is not a table. uv reports such a mistake itself."""
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else {}


def _is_package(pyproject: Path, document: Mapping[str, Any]) -> bool:
    """Whether the project itself is installed, and not only its dependencies."""
    explicit = _table(document, "tool", "uv").get("package")
    has_setup = (pyproject.parent / "setup.py").exists()
    inferred = "build-system" in document or has_setup or bool(_table(document, "project", "scripts"))
    return inferred if explicit is None else bool(explicit)


def _names_packages(pyproject: Path, document: Mapping[str, Any]) -> bool:
    return "project" in document or _is_package(pyproject, document)


class _Inputs:
    """The shipped files that an install reads. One that is named but would not be shipped is refused here."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._root = snapshot.root
        self._files: set[Path] = set()
        self._variables: set[str] = set()

    def _resolve_inside(self, path: Path, name: str, origin: str) -> Path:
        normalized = Path(os.path.normpath(path))
        if any(file.is_relative_to(normalized) for file in self._snapshot.followed):  # --include ships a link's target
            return normalized
        real = Path(os.path.realpath(path))
        if not os.path.exists(real):
            raise InputError(f"{origin}there is no {name} in {self._root}", "Check its path.")
        if not real.is_relative_to(self._root):
            raise InputError(
                f"{origin}{name} is outside {self._root}, the directory that is shipped",
                "Run train from a directory that holds it.",
            )
        return real

    def add_file(self, path: Path, name: str, origin: str) -> Path:
        real = self._resolve_inside(path, name, origin)
        if not real.is_file():
            raise InputError(f"{origin}{name} is not a file", _FORMATS)
        self._snapshot.require(real, f"{origin}{name}")
        self._files.add(real)
        return real

    def _add_local(self, path: Path, name: str, origin: str, editable: bool) -> None:
        """A project, a wheel or a directory of wheels. An editable project's Python code is not installed."""
        real = self._resolve_inside(path, name, origin)
        if not real.is_dir():
            self.add_file(path, name, origin)
            return
        within = [file for file in self._snapshot.files if file.is_relative_to(real)]
        if not within:
            raise InputError(f"{origin}nothing in {name} would be shipped", f"Add --include {shlex.quote(name)}.")
        for file in within:
            if not editable or _BUILD_INPUTS.fullmatch(file.relative_to(real).as_posix()):
                self._files.add(file)

    def add_requirements(self, path: Path) -> None:
        for line in self._lines(path):
            origin = f"{os.path.relpath(line.file, self._root)}:{line.number}: "
            self._variables.update(re.findall(r"\$\{(\w+)\}", line.value))
            local = _LOCAL_PATH.match(line.value)
            if "${" in line.value or "://" in line.value or line.value.startswith("/"):
                continue  # a path in the container, or on the network
            if line.nested_file:
                self.add_file(Path(line.nested_file), os.path.relpath(line.nested_file, self._root), origin)
            elif line.option == "--find-links":
                beside = Path(line.file).parent / line.value
                self._add_local(
                    beside if beside.exists() else self._root / line.value, line.value, origin, editable=False
                )
            elif line.option == "--editable":
                name = local[1] if local else re.split(r"[\s;\[#]", line.value)[0]
                self._add_local(self._root / name, name, origin, editable=True)
            elif local and not line.option:
                self._add_local(self._root / local[1], local[1], origin, editable=False)

    def _lines(self, path: Path) -> Iterator[requirement_files.Line]:
        try:
            yield from requirement_files.read(str(path))
        except UnicodeDecodeError:
            raise InputError(f"{path}, or a file that it names, is not UTF-8", "Save it as UTF-8.") from None
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}", "Check the file.") from None

    def add_project(self, path: Path) -> bool:
        """For a pyproject.toml or a uv.lock. Returns whether the project itself will be installed."""
        directory = path.parent
        shown = os.path.relpath(path.with_name(_PYPROJECT), self._root)
        pyproject = self.add_file(directory / _PYPROJECT, shown, "")
        document = _read_toml(pyproject)
        if not _names_packages(pyproject, document):
            raise InputError(f"{shown} has neither a [project] nor a [build-system] table", _FORMATS)
        if path.name == _LOCK:
            _read_toml(path)
        self._add_local(directory, shown, "", editable=True)
        if (directory / "uv.toml") in self._snapshot.files:
            self._files.add(directory / "uv.toml")
        for source in _table(document, "tool", "uv", "sources").values():
            source_path = _table(source).get("path")
            if isinstance(source_path, str) and not os.path.isabs(source_path):
                self._add_local(directory / source_path, source_path, f"{shown}: ", bool(source.get("editable")))
        return _is_package(pyproject, document)

    def uses_variable(self, name: str) -> bool:
        return name in self._variables or bool(_INSTALL_VARIABLES.fullmatch(name))

    def content_hash(self, name: str, env: Mapping[str, str]) -> str:
        """Hash the files, and those of the job's variables that choose the package index or the Python."""
        followed = self._snapshot.followed
        members = {path.relative_to(self._root).as_posix(): followed.get(path, path) for path in sorted(self._files)}
        variables = {key: env[key] for key in sorted(env) if self.uses_variable(key)}
        try:
            return hashlib.sha256(repr((name, archives.content_hash(members), variables)).encode()).hexdigest()
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}", "Check the file.") from None
