"""The installer with the real uv. A virtual environment takes the image's place, and the lab's server is the index."""

import base64
import functools
import http.server
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from provision.entrypoints import installer
from provision.lab.server import Server
from tests.standins.wheels import write_wheel

UV = pytest.importorskip("uv").find_uv_bin()
PACKAGE = """
[project]
name = "mine"
version = "1"
requires-python = ">=3.10"
dependencies = {dependencies}
scripts = {{mine-train = "mine:main"}}
[build-system]
requires = ["uv_build"]
build-backend = "uv_build"
"""
OWN_INDEXES = """
[project]
name = "mine"
version = "1"
dependencies = ["tokens", "torch"]
[tool.uv]
index = [{{url = "{index}", default = true}}, {{name = "cuda", url = "{index}/", explicit = true}}]
sources = {{torch = {{index = "cuda"}}}}
"""


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """Its torch is on no index, lacks one of its dependencies, and has another version of a second."""
    root = tmp_path_factory.mktemp("image")
    wheels = [
        write_wheel(root, "torch", "2.1.0+image", ["nccl==1.0", "triton==1.0", "numeric"], ["torchrun"]),
        write_wheel(root, "nccl", "1.5"),
        write_wheel(root, "numeric", "1.0", ["tokens; extra == 'text'"], extras=["text"]),
    ]
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", root / "venv"], check=True)
    install = [UV, "pip", "install", "--no-config", "--no-cache", "--no-deps", f"--python={root}/venv", *wheels]
    subprocess.run(install, check=True)
    (root / "venv/bin/uv").symlink_to(UV)
    return root / "venv"


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    root = tmp_path_factory.mktemp("index")
    for name, version, requires in [
        *(("torch", version, ["cublas"]) for version in ("2.1.0", "2.9.0")),
        ("torchvision", "0.16", ["torch==2.1.0"]),
        ("torchvision", "0.24", ["torch==2.9.0"]),
        ("trainer", "1.0", ["torch>=2", "numeric"]),
        *((name, version, []) for name in ("numeric", "tokens", "nccl", "cublas") for version in ("1.0", "2.0")),
    ]:
        write_wheel(root / "wheels", name, version, requires)
    with Server(str(root), "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_address[1]}/simple"
        server.shutdown()


class Project:
    def __init__(self, directory, image, index):
        self.directory, self.root, self.environment = directory, directory / "project", directory / "environment"
        self.env = {"PATH": f"{image}/bin:/usr/bin:/bin", "HOME": str(directory), "PIP_INDEX_URL": index}
        self.env["UV_SYSTEM_PYTHON"] = "1"  # as many images have it
        self.root.mkdir()
        shutil.copytree(Path(installer.__file__).parent, directory / "program/installer")
        (directory / "program/__main__.py").write_text(installer.MAIN)

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def install(self, requirements="requirements.txt", code=0, editable=False, pins="", secrets=()):
        order = {"requirements": requirements, "editable": editable, "pins": pins, "distrust_cache": False}
        order |= {"environment": str(self.environment), "cache": str(self.directory / "cache"), "image": "abc"}
        order["secrets"] = secrets
        with subprocess.Popen(
            ["python", self.directory / "program"],
            cwd=self.root,
            env={**self.env, "GPUFAB_INSTALL": json.dumps(order)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process:
            said = process.stdout.read()
            assert process.wait() == code, said
        return said

    def run(self, *argv):
        env = {"PATH": f"{self.environment}/bin:{self.env['PATH']}", "PYTHONDONTWRITEBYTECODE": "1"}
        return subprocess.check_output(argv, env=env, cwd=self.root, text=True).strip()

    def version(self, name):
        return self.run("python", "-c", f"import {name}; print({name}.VERSION)")

    @property
    def installed(self):
        return (self.environment / installer.PINS).read_text().split()


@pytest.fixture
def project(tmp_path, image, index):
    return Project(tmp_path, image, index)


def test_only_what_the_image_lacks_is_installed_and_its_scripts_see_that(project):
    project.write("requirements.txt", "-r more/base.txt\ntorch==2.1.0\nnumeric[text]\ntorchvision\n")
    project.write("more/base.txt", "-c limits.txt\ntrainer\n")
    project.write("more/limits.txt", "tokens<2\n")
    project.install()
    assert project.installed == ["tokens==1.0", "torchvision==0.16", "trainer==1.0"]
    assert project.run("torchrun", "import trainer, torch; print(torch.VERSION)") == "2.1.0+image"
    located = project.run(
        "python", "-c", "import importlib.metadata as m; print(m.distribution('torch').locate_file(''))"
    )
    assert not located.startswith(str(project.environment))


def test_another_package_of_the_image_yields_to_a_pin(project, image):
    project.write("requirements.txt", "numeric>=2\n")
    project.install()
    assert project.version("numeric") == "2.0"
    assert (
        project.run(image / "bin/python", "-c", "import importlib.metadata as m; print(m.version('numeric'))") == "1.0"
    )


@pytest.mark.parametrize("line", ["torch==2.9.0", "torchvision==0.24", "torch @ {wheels}/torch-2.9.0-py3-none-any.whl"])
def test_a_pin_that_conflicts_with_the_images_torch_is_refused(project, index, line):
    project.write("requirements.txt", line.format(wheels=index.replace("simple", "wheels")))
    assert "torch 2.1.0+image is kept" in project.install(code=installer.EXPLAINED).splitlines()[-1]


def test_an_override_cannot_replace_torch_either(project):
    project.write("requirements.txt", "torch\n")
    project.write("uv.toml", 'override-dependencies = ["torch==2.9.0"]\n')
    assert "torch 2.1.0+image is kept" in project.install(code=installer.EXPLAINED).splitlines()[-1]


def test_a_requirement_that_no_index_has_is_named(project):
    project.write("requirements.txt", "trainer\nnonesuch==3\n")
    *cause, fix = project.install(code=installer.EXPLAINED).splitlines()
    assert "nonesuch" in " ".join(cause)
    assert fix == "Correct requirements.txt and run again."


def test_a_restarted_pod_installs_again_after_a_failure(project):
    order = {"requirements": "requirements.txt", "editable": False, "pins": "", "distrust_cache": False, "secrets": []}
    order |= {"environment": str(project.environment), "cache": str(project.directory / "cache"), "image": "abc"}
    (project.directory / "install.json").write_text(json.dumps(order))
    argv = ["python", project.directory / "program", project.directory / "install.json"]
    for requirement, code in (("absent", installer.EXPLAINED), ("tokens==1.0", 0)):
        project.write("requirements.txt", requirement)
        assert subprocess.run(argv, cwd=project.root, env=project.env).returncode == code
    assert project.version("tokens") == "1.0"


def test_the_files_own_index_wins_over_the_mirror(project, index):
    project.env["PIP_INDEX_URL"] = index.replace("simple", "empty")
    project.write("requirements.txt", "-r index.txt\ntokens\n")
    project.write("index.txt", f"-i {index}\n")
    project.install()
    assert project.installed == ["tokens==2.0"]


def test_wheels_in_the_project_need_no_index(project):
    write_wheel(project.root / "wheels", "local", "3.0", ["torch"])
    project.write("requirements.txt", "--no-index\n--find-links wheels\nlocal\n")
    project.install()
    assert project.installed == ["local==3.0"]


def test_a_node_gets_the_versions_that_another_has(project):
    project.write("requirements.txt", "tokens\n")
    project.install(pins="tokens==1.0\n")
    assert project.installed == ["tokens==1.0"]


@pytest.mark.parametrize("file", ["pyproject.toml", "requirements.txt"])
def test_a_projects_console_script_runs_its_present_code(project, file):
    project.write("pyproject.toml", PACKAGE.format(dependencies=["trainer"]))
    project.write("requirements.txt", "-e .\n")
    project.write("src/mine/__init__.py", "def main():\n    print('old')\n")
    project.install(file, editable=file == "pyproject.toml")
    project.write("src/mine/__init__.py", "import trainer\ndef main():\n    print('new')\n")
    assert project.run("mine-train") == "new"
    assert project.installed == ["trainer==1.0"]


def test_a_projects_own_index_wins_over_the_mirror(project, index):
    project.env["PIP_INDEX_URL"] = index.replace("simple", "empty")
    project.write("sub/pyproject.toml", OWN_INDEXES.format(index=index))
    project.install("sub/pyproject.toml")
    assert project.installed == ["tokens==2.0"]


def lock(project, index, dependencies):
    """With tokens at 1.0, though 2.0 would fit."""
    project.write("src/mine/__init__.py", "def main():\n    print('mine')\n")
    for pin in ("==1.0", ""):
        project.write("pyproject.toml", PACKAGE.format(dependencies=[f"tokens{pin}", *dependencies]))
        subprocess.run(["uv", "lock", f"--default-index={index}"], cwd=project.root, env=project.env, check=True)


def test_a_lock_file_decides_all_but_torch_and_says_so(project, index):
    lock(project, index, ["trainer", "torchvision"])
    project.install("uv.lock", editable=True)
    assert project.installed == ["numeric==2.0", "tokens==1.0", "torchvision==0.16", "trainer==1.0"]
    note = (project.environment / installer.NOTES).read_text()
    assert "uv.lock has torch 2.9.0, but the job uses the image's torch 2.1.0+image" in note
    settings = [f"UV_PROJECT_ENVIRONMENT={project.environment}", "UV_NO_SYNC=1", "UV_NO_CACHE=1"]
    assert project.run("env", *settings, project.environment / "bin/uv", "run", "mine-train") == "mine"
    assert not os.path.exists(project.root / ".venv")


def test_a_locked_project_that_needs_another_torch_is_refused(project, index):
    lock(project, index, ["torch>=2.9"])
    assert "is kept" in project.install("uv.lock", installer.EXPLAINED, editable=True).splitlines()[-1]


class PrivateIndex(http.server.SimpleHTTPRequestHandler):
    """It takes the token as a password, or in the query."""

    def do_GET(self):
        login = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic "))
        if login == b"me:hunter22" or self.path.endswith("?token=hunter22"):
            super().do_GET()
        else:
            self.send_error(401)


@pytest.fixture
def private_host(tmp_path_factory):
    root = tmp_path_factory.mktemp("private")
    for name in ("first", "second"):
        write_wheel(root / name, name, "1.0")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(PrivateIndex, directory=root)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_address[1]}"
        server.shutdown()


@pytest.mark.parametrize("variable", ["", "PIP_INDEX_URL", "UV_INDEX"])
def test_a_secret_opens_a_private_index_and_is_neither_shown_nor_stored(project, private_host, variable):
    def install(token, code):
        secrets = {"TOKEN": token, **({variable: f"http://me:{token}@{private_host}"} if variable else {})}
        project.env |= secrets
        return project.install(code=code, secrets=list(secrets))

    index = "" if variable else f"--index-url http://me:${{TOKEN}}@{private_host}"
    wheel = f"http://{private_host}/second/second-1.0-py3-none-any.whl?token=${{TOKEN}}"
    project.write("requirements.txt", f"{index}\nfirst\nsecond @ {wheel}\n")
    said = install("mistyped", installer.EXPLAINED)
    assert ("token=***" in said, "mistyped" in said) == (True, False), said
    shutil.rmtree(project.environment)
    install("hunter22", 0)
    assert (project.version("first"), project.version("second")) == ("1.0", "1.0")
    assert subprocess.run(["grep", "-rl", "hunter22", project.directory]).returncode == 1
