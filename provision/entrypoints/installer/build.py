"""Building an environment with uv, on top of the Python that runs this."""

from __future__ import annotations

import os
import re
import shutil
import sys
import tempfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Sequence

from . import GENERATED, NOTES, PINS, InstallError, credentials, image_packages, requirement_files, tools

# Each release of these is built for one release of torch, so a lock file's pins for them go with its torch.
_TORCH_COMPANIONS = ("torchvision", "torchaudio")
_BY_PRODUCTS = re.compile(r"(^|/)(build|__pycache__|\.eggs|[^/]*\.egg-info)/")
_NETWORK_ERROR = re.compile(r"Failed to fetch|error sending request|dns error|tunnel error")


@dataclass(frozen=True)
class Order:
    requirements: str  # a path within the project
    editable: bool  # as Spec.requirements_editable
    environment: str
    cache: str
    image: str  # a few digits of its digest
    pins: str  # of the same environment on another node
    distrust_cache: bool  # the node went down during a build, so files in the cache may be empty
    secrets: Sequence[str] = ()  # the names of the variables whose values must not be stored or shown


def build(order: Order, project: str) -> None:
    """`project` is the working directory, at the path where jobs will have it."""
    environment = Path(order.environment)
    shipped = _files(Path(project))
    with tempfile.TemporaryDirectory() as scratch:
        _Build(order, Path(scratch)).run()
    image_packages.adopt_scripts(environment / "bin")
    for path in _files(Path(project)) - shipped:  # such as a compiled extension, or a version.py
        if not _BY_PRODUCTS.search(path):
            (environment / GENERATED / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(Path(project, path), environment / GENERATED / path, follow_symlinks=False)


def _files(root: Path) -> set[str]:
    return {os.path.relpath(f"{directory}/{name}", root) for directory, _, names in os.walk(root) for name in names}


class _Build:
    def __init__(self, order: Order, scratch: Path) -> None:
        self._order, self._scratch = order, scratch
        self._file = Path(order.requirements)
        self._environment = Path(order.environment)
        self._python = f"--python={self._environment}/bin/python"
        self._packages = image_packages.find()
        self._torch = self._packages["torch"].version if "torch" in self._packages else ""
        self._is_project = self._file.name in ("pyproject.toml", "uv.lock")
        lines = [] if self._is_project else list(requirement_files.read(order.requirements))
        settings = tools.pip_settings()
        self._index_options = tools.index_options(settings, lines)
        self._uv = tools.find_uv(Path(order.cache, "installer"), scratch, settings, lines)
        defaults = {
            **tools.trust_variables(settings, lines),
            # For each image, since a wheel that uv has compiled may be linked to that image's libraries.
            "UV_CACHE_DIR": f"{order.cache}/installer/{order.image}",
            "UV_LINK_MODE": "copy",
            "UV_COMPILE_BYTECODE": "1",  # jobs cannot write to the environment
            "UV_PYTHON_DOWNLOADS": "never",
            "NO_COLOR": "1",
        }
        if not self._is_project:  # the file was written for pip, which looks in all indexes
            defaults["UV_INDEX_STRATEGY"] = "unsafe-best-match"
        self._env = {**defaults, **os.environ}
        if order.secrets:  # uv's cache holds the URLs that it has fetched
            self._env["UV_NO_CACHE"] = "1"

    def run(self) -> None:
        if self._order.distrust_cache:
            self._call("cache", "clean")
        site_packages = self._create()
        constraints = [*self._order.pins.splitlines(), *([f"torch=={self._torch}"] if self._torch else [])]
        arguments = [
            "--requirement",
            self._write("indexes.txt", self._without_secrets(self._index_options)),
            "--constraint",
            self._write("constraints.txt", constraints),
            *self._install_arguments(),
        ]
        with image_packages.placeholders(site_packages, self._packages):
            self._call("pip", "install", self._python, *arguments)
        credentials.scrub(site_packages, self._order.secrets)
        installed = {
            image_packages.normalized(package.metadata["Name"]): package
            for package in metadata.distributions(path=[str(site_packages)])
        }
        if self._torch and "torch" in installed:  # a URL or one of uv's overrides can get round the constraint
            raise InstallError(f"the requirements would replace the image's torch {self._torch}", self._torch_fix())
        pins = [
            f"{name}=={dist.version}\n" for name, dist in installed.items() if not dist.read_text("direct_url.json")
        ]
        (self._environment / PINS).write_text("".join(sorted(pins)))
        if self._is_project and "uv" not in installed:  # for `uv run`
            shutil.copy(self._uv, self._environment / "bin/uv")

    def _without_secrets(self, options: Sequence[str]) -> list[str]:
        """For a file. A value with a secret moves to a variable, which uv expands."""
        lines = list(options)
        for index, line in enumerate(options):
            if "://" in line and credentials.masked(line, self._order.secrets) != line:
                option, _, value = line.partition(" ")
                self._env[f"GPUFAB_INDEX_{index}"] = value
                lines[index] = f"{option} ${{GPUFAB_INDEX_{index}}}"
        return lines

    def _create(self) -> Path:
        """An environment that has the image's packages and none of its own. Returns its site-packages."""
        flags = [] if image_packages.is_virtual() else ["--system-site-packages"]
        flags += ["--no-project", "--allow-existing", f"--python={sys.executable}"]
        self._call("venv", *flags, str(self._environment))
        site_packages = next(self._environment.glob("lib/*/site-packages"))
        if image_packages.is_virtual():
            image_packages.link(site_packages)
        return site_packages

    def _install_arguments(self) -> list[str]:
        """uv's arguments that name the packages to install."""
        if not self._is_project:
            return ["--requirement", f"./{self._file}"]
        directory = self._file.parent.absolute()
        # uv takes a project's settings from the directory in which it runs, and a lock file's paths start there.
        arguments = [f"--directory={directory}", "--requirement", "pyproject.toml"]
        if self._order.editable:
            arguments += ["--editable", "."]
        if self._file.name == "uv.lock":
            arguments += ["--requirement", self._export_lock(directory)]
        return arguments

    def _export_lock(self, directory: Path) -> str:
        """Export without torch and its own dependencies. pyproject.toml says whether the image's torch will do."""
        exported = str(self._scratch / "locked.txt")
        pruned = [f"--prune={name}" for name in ("torch", *_TORCH_COMPANIONS) if self._torch]
        flags = ["--quiet", "--frozen", "--no-dev", "--no-emit-project", f"--output-file={exported}", *pruned]
        self._call("export", f"--directory={directory}", self._python, *flags)
        locked = re.findall(r'^name = "torch"\nversion = "(.+)"', self._file.read_text("utf-8"), re.MULTILINE)
        if self._torch and locked and not {self._torch, self._torch.partition("+")[0]}.intersection(locked):
            note = f"gpufab: {self._file} has torch {locked[0]}, but the job uses the image's torch {self._torch}\n"
            (self._environment / NOTES).write_text(note, "utf-8")
        return exported

    def _write(self, name: str, lines: Sequence[str]) -> str:
        (self._scratch / name).write_text("\n".join([*lines, ""]), "utf-8")
        return str(self._scratch / name)

    def _call(self, *arguments: str) -> None:
        result = tools.run([self._uv, *arguments], self._env)
        if result.returncode:
            noise = ("Using Python ", f"warning: Requirements file `{self._scratch}")
            output = "\n".join(
                line for line in result.stdout.splitlines() if line.strip() and not line.startswith(noise)
            )
            raise InstallError(output, self._fix(" ".join(output.split())))

    def _fix(self, output: str) -> str:
        if _NETWORK_ERROR.search(output):
            return "Check that the node reaches the index. If it cannot, set mirror_pip or proxy and run bootstrap."
        if self._torch and re.search(rf"\btorch=={re.escape(self._torch)}", output):
            return self._torch_fix()
        if "No module named 'torch'" in output:
            return "Add --env UV_NO_BUILD_ISOLATION=1, so that the package is built with the image's torch."
        if any(pin in output.split() or f"{pin}," in output.split() for pin in self._order.pins.splitlines()):
            return "That version is the one that other nodes have. Run `gpufab cache prune` to choose versions anew."
        return f"Correct {self._file} and run again."

    def _torch_fix(self) -> str:
        return f"The image's torch {self._torch} is kept. Loosen the pin, or use --image with the torch that you need."
