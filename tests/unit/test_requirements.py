"""What --requirements accepts, when it installs anew, and what is said when it is missing."""

import dataclasses

import pytest

from provision.diagnose.findings import Finding
from provision.jobs.request import Request
from provision.jobs.ssh.build_spec import build_spec
from provision.jobs.ssh.missing_modules import refine
from provision.node.jobs import environment_build, environments
from provision.shared.errors import BadRequirements, GpufabError, InputError
from provision.shared.jobs import cache_layout

PROJECT = '[project]\nname = "mine"\nversion = "1"\n'
FILES = {
    "train.py": "",
    "requirements.txt": "-r more/base.txt  # shared\n-e .[train]\n./vendor/lib\n--find-links wheels\nx==${X_VERSION}\n",
    "more/base.txt": "--constraint=limits.txt\n--requirement \\\n  ../requirements.txt\n",
    "more/limits.txt": "a<2\n",
    "pyproject.toml": PROJECT,
    "mine/model.py": "",
    "mine/kernel.cu": "",
    "vendor/lib/lib.py": "",
    "wheels/a-1-py3-none-any.whl": "",
    "README.md": "",
}


@pytest.fixture
def spec(tmp_path, make_fleet):
    def spec(files, requirements="requirements.txt", variables="", **flags):
        for name, text in {"train.py": "", **files}.items():
            (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "project" / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        request = Request(script="train.py", requirements=requirements, **flags)
        return build_spec(request, make_fleet(variables), tmp_path / "project").spec

    return spec


@pytest.mark.parametrize("name", FILES)
def test_only_what_an_install_reads_makes_a_new_environment(spec, name):
    before, after = spec(FILES), spec({name: FILES[name] + "\n# edited\n"})
    is_same = cache_layout.environment_key(before) == cache_layout.environment_key(after)
    assert is_same == (name in ("train.py", "mine/model.py", "README.md"))


def test_the_image_and_the_variables_that_concern_the_install_count_too(spec):
    first = spec(FILES)
    assert cache_layout.environment_key(spec({}, env={"LR": "0.1"})) == cache_layout.environment_key(first)
    others = [spec({}, env={name: "1"}) for name in ("X_VERSION", "PIP_INDEX_URL", "UV_NO_BUILD_ISOLATION")]
    others.append(dataclasses.replace(first, image="train@sha256:1"))
    assert len({cache_layout.environment_key(one) for one in (first, *others)}) == 5


def test_lines_that_name_no_file_of_the_project(spec):
    lines = [
        "a.b>=1.0 ; sys_platform != 'win32' \\\n    --hash=sha256:00",
        "c @ git+https://example.org/c.git@main",
        "-e git+https://example.org/d.git#egg=d",
        "--extra-index-url https://example.org/whl/cpu",
        "-f /usr/local/python_projects/wheels",
        "# -r gone.txt",
    ]
    text = "\r\n".join(lines).encode("utf-8-sig")
    assert spec({"requirements.txt": text}).requirements == "requirements.txt"


@pytest.mark.parametrize(
    ("files", "name", "said"),
    [
        ({}, "requirements.txt", "there is no requirements.txt"),
        ({"r/a.txt": ""}, "r", "r is not a file"),
        ({"r.txt": "a\n-r gone.txt\n"}, "r.txt", "r.txt:2: there is no gone.txt"),
        ({"r.txt": "-e ..\n"}, "r.txt", r"r.txt:1: \.\. is outside"),
        ({"r.txt": "-c p.txt\n", "p.txt": "", ".gitignore": "p.txt"}, "r.txt", "r.txt:1: p.txt is ignored"),
        ({"r.txt": "-e lib\n", "lib/setup.py": "", ".gitignore": "lib/"}, "r.txt", "nothing in lib would be shipped"),
        ({"r.txt": "a\n".encode("utf-16")}, "r.txt", "is not UTF-8"),
        ({"environment.yml": ""}, "environment.yml", "does not install"),
        ({"uv.lock": ""}, "uv.lock", "there is no pyproject.toml"),
        ({"pyproject.toml": "[project\n"}, "pyproject.toml", "cannot read .* line 1"),
        ({"pyproject.toml": "[tool.ruff]\n"}, "pyproject.toml", "has neither"),
    ],
)
def test_bad_input_is_refused_before_any_node_is_asked(spec, files, name, said):
    with pytest.raises(InputError, match=said):
        spec(files, name)


def test_a_link_that_leaves_the_project_works_once_it_is_included(spec, tmp_path):
    spec({}, "")
    (tmp_path / "shared.txt").write_text("a\n")
    (tmp_path / "project/requirements.txt").symlink_to(tmp_path / "shared.txt")
    with pytest.raises(InputError, match="outside"):
        spec({})
    before = spec({}, include=["requirements.txt"])
    (tmp_path / "shared.txt").write_text("b\n")
    assert spec({}, include=["requirements.txt"]).requirements_hash != before.requirements_hash


@pytest.mark.parametrize(
    ("more", "editable"),
    [
        ("", False),
        ("[build-system]\n", True),
        ('[project.scripts]\ngo = "mine:go"\n', True),
        ("[build-system]\n[tool.uv]\npackage = false\n", False),
    ],
)
def test_a_project_is_installed_itself_if_it_is_a_package(spec, more, editable):
    assert spec({"pyproject.toml": PROJECT + more}, "pyproject.toml").requirements_editable == editable


def test_the_setting_is_the_default_and_an_empty_flag_turns_it_off(spec):
    setting = "train_requirements=requirements.txt"
    assert spec({"requirements.txt": ""}, None, setting).requirements == "requirements.txt"
    assert spec({}, "", setting).requirements == ""
    with pytest.raises(InputError, match=r"train_requirements: there is no other\.txt"):
        spec({}, None, "train_requirements=other.txt")


@pytest.mark.parametrize(
    ("files", "name", "advice"),
    [
        ({"requirements.txt": ""}, None, "Add --requirements requirements.txt,"),
        ({"pyproject.toml": PROJECT}, None, "Add --requirements pyproject.toml,"),
        ({"pyproject.toml": PROJECT, "uv.lock": ""}, None, "Add --requirements uv.lock,"),
        ({"pyproject.toml": "[tool.ruff]\n"}, None, "as before"),
        ({"pyproject.toml": "[broken"}, None, "as before"),
        ({"requirements.txt": ""}, "requirements.txt", "Add its package to requirements.txt."),
    ],
)
def test_the_advice_for_a_missing_module(spec, files, name, advice):
    finding = Finding(["node1"], "error", "missing-module", "Python has no module a", "as before")
    assert refine(finding, spec(files, name)).fix.startswith(advice)
    other = dataclasses.replace(finding, kind="disk-full")
    assert refine(other, spec(files, name)) == other


def test_no_password_survives_in_an_installers_output():
    env = {"https_proxy": "http://ann:s3cret@proxy:3128", "GIT_TOKEN": "ghp_1234", "PIP_INDEX_URL": "http://index/"}
    said = "s3cret ghp_1234 https://bob:other@host/simple http://index/"
    assert environment_build.masked(said, env) == "*** *** https://***@host/simple http://index/"


class Nodes:
    """Answers as the agents would. `have` maps nodes to their environment's record."""

    def __init__(self, have, builds):
        self.have, self.builds, self.pins = have, builds, {}

    def ask(self, names, call_for):
        if all(call_for(name).method == "find" for name in names):
            return {name: self.have.get(name, {}) for name in names}, {}
        self.pins = {name: call_for(name).arguments["pins"] for name in names}
        errors = {name: self.builds[name] for name in names if isinstance(self.builds[name], GpufabError)}
        return {name: self.builds[name] for name in names if name not in errors}, errors


def test_a_spare_gets_the_versions_of_the_first_node_that_installed(spec):
    nodes = Nodes({"node1": {"built": 2, "pins": "a==2"}, "node2": {"built": 1, "pins": "a==1"}}, {"node3": None})
    job = spec({"requirements.txt": "a"})
    assert environments.lacking(nodes.ask, job, ["node2", "node3"]) == ["node3"]
    assert environments.install(nodes.ask, job, ["node3"], {}) == {}
    assert nodes.pins == {"node3": "a==1"}


def test_the_job_fails_only_if_no_node_could_install(spec):
    job, refusal, full = spec({"requirements.txt": "a"}), BadRequirements("no such package"), GpufabError("disk full")
    both = ["node1", "node2"]
    assert list(environments.install(Nodes({}, {"node1": refusal, "node2": None}).ask, job, both, {})) == ["node1"]
    assert list(environments.install(Nodes({}, {"node1": full, "node2": full}).ask, job, both, {})) == both
    with pytest.raises(GpufabError, match="no such package"):
        environments.install(Nodes({}, {"node1": refusal, "node2": full}).ask, job, both, {})


def test_a_build_gets_only_the_secrets_that_concern_it_and_their_values_are_not_in_its_key(spec, monkeypatch):
    def job(value):
        for name in names:
            monkeypatch.setenv(name, value)
        return spec({"requirements.txt": "-r more.txt", "more.txt": "-i https://me:${TOKEN}@index/"}, secrets=names)

    names, sent = ["TOKEN", "UV_INDEX_MINE_PASSWORD", "WANDB_API_KEY"], []
    assert job("first").requirements_hash == job("second").requirements_hash

    def ask(nodes, call_for):
        sent.extend(call_for(node).arguments.get("secrets") for node in nodes)
        return {}, {}

    environments.install(ask, job("hush"), ["node1"], dict.fromkeys(names, "hush"))
    assert sent[-1] == {"TOKEN": "hush", "UV_INDEX_MINE_PASSWORD": "hush"}
