"""--requirements and the users' caches, in real containers."""

import re

import pytest

from provision.lab.layout import SERVER_ADDRESS
from tests.lab.harness import read_until
from tests.lab.networks import proxied, start_proxy
from tests.standins.wheels import write_wheel

CACHE = "/var/cache/gpufab/ops"
REPORT = """
import os, sys, torch, lab_helper
print("has", lab_helper.VERSION, torch.__version__, torch.__file__.startswith(sys.prefix), os.environ["VIRTUAL_ENV"])
"""
# A build that goes on only once the file `go` is in the project directory, and counts how often it has begun.
SLOW_SETUP = """
import os, sys, time, setuptools
if "bdist_wheel" in sys.argv:
    with open("/usr/local/python_projects/slow/builds", "a") as file:
        print(os.getuid(), file=file)
    while not os.path.exists("/usr/local/python_projects/slow/go"):
        time.sleep(0.05)
setuptools.setup(name="slow", version="1", py_modules=["slow"])
"""
PACKAGE_SETUP = """
import setuptools
open("src/mine/version.py", "w").write("VERSION = 7")
scripts = {"console_scripts": ["mine-train = mine:main"]}
setuptools.setup(name="mine", version="1", package_dir={"": "src"}, packages=["mine"], entry_points=scripts)
"""
USES_CACHES = """
import os, pathlib
for name in ("PIP_CACHE_DIR", "UV_CACHE_DIR", "HF_HOME", "TORCH_HOME", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"):
    path = pathlib.Path(os.environ[name], "blob")
    print(name, "found" if path.exists() else "empty", path.parent)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(bytes(1 << 20))
"""


class Project:
    """A directory of its own, whose jobs get their packages from the lab's index."""

    def __init__(self, site, root):
        self.site, self.root = site, root
        self.options = {"cwd": root, "env": {"GPUFAB_INVENTORY": str(site.folder / "inventory.yml")}}
        self.index = ("--env", f"PIP_INDEX_URL={site.lab.url}/simple", "--env", f"PIP_TRUSTED_HOST={SERVER_ADDRESS}")
        self.flags = ("--requirements", "requirements.txt", *self.index)

    def write(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text)

    def train(self, *flags, code=0):
        return self.site.run("gpufab", "train", *flags, code=code, **self.options)

    def submit(self, *flags):
        return self.site.submit(*flags, **self.options)

    def begin_installing(self, *flags):
        """Returns the job, which goes on without its submitter."""
        with self.site.start("gpufab", "train", *flags, **self.options) as process:
            said = read_until(process, "is installing")
            process.kill()
        return re.search(r"Job (\S+) is installing", said)[1]


@pytest.fixture
def project(site, tmp_path, _inventory_is_the_labs_own):
    site.configure(slots=1)
    wheel = write_wheel(site.lab.wheelhouse, "lab_helper", "1.0", ["torch", "numpy"])
    site.run("gpufab", "cache", "prune", "--force")
    yield Project(site, tmp_path)
    wheel.unlink()
    for job in site.jobs().values():
        if not job["ended"]:
            site.run("gpufab", "stop", job["id"], "--grace", "0")
    assert site.leftovers() == {}


def environments(site, node):
    return site.sh(node, f"stat -c '%n %U %Y' {CACHE}/environments/*/venv 2>/dev/null || true").splitlines()


def pruned(site, *flags):
    entries = site.run("fab", "cache", "prune", "--json", *flags).events[-1]["entries"]
    return {(one["node"], one["kind"]): one["spared"] for one in entries}


@pytest.mark.promise("requirements")
def test_requirements_are_installed_once_and_every_launcher_has_them_with_the_images_torch(site, project):
    project.write({"train.py": REPORT, "requirements.txt": "lab-helper\ntorch>=2\n"})
    job = ("--np", "2", "--script", "train.py")
    assert "Add --requirements requirements.txt" in project.train("--np", "1", "--script", "train.py", code=1).text

    first = project.train(*job, *project.flags)
    assert "installing requirements.txt on node1, node2" in first.text
    built = environments(site, "node2")
    assert [line.split()[1] for line in built] == ["ops"]
    second = project.train(
        *job, *project.flags, "--launcher", "horovodrun", "--setup", "pip install -q wheel --user -I"
    )
    assert "installing" not in second.text
    assert environments(site, "node2") == built
    for done in (first, second):
        assert "[node2 rank 1] has 1.0 2.13.0+cpu False /gpufab/env" in done.out


def test_requirements_that_cannot_be_met_are_explained_and_leave_nothing(site, project):
    project.write({"train.py": REPORT, "requirements.txt": "torch==1.13.1\n"})
    done = project.train("--np", "2", "--script", "train.py", *project.flags, code=1)
    assert "The image's torch 2.13.0+cpu is kept" in done.text
    assert max(site.jobs().values(), key=lambda job: job["submitted"])["started"] is None
    assert environments(site, "node1") == []


def test_caches_outlast_jobs_show_in_status_and_are_pruned_unless_in_use(site, project):
    project.write({"use.py": USES_CACHES, "idle.py": "print('alive')\nimport time; time.sleep(1000)"})
    job = ("--np", "1", "--limit", "node1", "--script", "use.py")
    assert project.train(*job).out.count(" empty /gpufab/cache/") == 6
    again = project.train(*job, "--env", "HF_HOME=/tmp/mine").out
    assert (again.count(" found /gpufab/cache/"), "HF_HOME empty /tmp/mine" in again) == (5, True)
    assert site.sh("node1", f"stat -c '%U %a' {CACHE}/cache") == "ops 700"
    site.wait_for("node1", "grep -qE '^6[0-9]{6}\\sops' /var/cache/gpufab/.sizes")
    assert site.run("gpufab", "status", "--json").events[-1]["nodes"]["node1"]["caches"]["ops"] >> 20 == 6

    idle = project.submit("--np", "1", "--limit", "node2", "--script", "idle.py")
    site.await_log(idle, "alive")
    assert pruned(site) == {("node1", "cache"): "", ("node2", "cache"): "in use"}
    assert not site.host("node1").file(f"{CACHE}/cache").exists


@pytest.mark.heavy
def test_a_projects_console_script_runs_the_code_of_each_job(site, project):
    project.write(
        {"setup.py": PACKAGE_SETUP, "requirements.txt": "-e .\n", "train.py": "import os; os.system('mine-train')"}
    )
    for word in ("first", "second"):
        code = f"from mine.version import VERSION\ndef main():\n    print('{word} code', VERSION)\n"
        project.write({"src/mine/__init__.py": code})
        done = project.train("--np", "1", "--script", "train.py", *project.flags)
        assert (f"{word} code 7" in done.out, "installing" in done.text) == (True, word == "first")


@pytest.mark.heavy
def test_a_build_holds_no_slot_is_shared_by_two_jobs_and_is_begun_again_after_a_stop_or_a_power_cut(site, project):
    project.write({"lib/setup.py": SLOW_SETUP, "lib/slow.py": "", "requirements.txt": "./lib\n", "a.py": "import slow"})
    flags = ("--np", "1", "--limit", "node1", "--script", "a.py", *project.flags, "--env", "UV_TOKEN=hush-hush")
    site.configure(slots=2)
    slow = "/home/python_projects/slow"
    site.sh("node1", f"rm -rf {slow}; install -d -o ops {slow}")

    def await_builds(count):
        site.wait_for("node1", f'[ "$(cat {slow}/builds | wc -l)" = {count} ]')

    stopped = project.begin_installing(*flags)
    await_builds(1)
    assert site.run("gpufab", "status", "--json").events[-1]["nodes"]["node1"]["free"] == 2
    assert "hush-hush" not in site.sh("node1", "ps axww; docker inspect $(docker ps -q)")
    assert pruned(site) == {("node1", "environment"): "in use", ("node1", "cache"): "in use"}
    site.run("gpufab", "stop", stopped)
    site.wait_for("node1", "! docker ps -a | grep -q gpufab-install")

    lost = project.begin_installing(*flags)
    await_builds(2)
    site.lab.power_off("node1")
    site.lab.power_on("node1")
    site.wait_for("node1", "docker ps")
    site.run("gpufab", "stop", lost)

    jobs = [project.begin_installing(*flags) for _ in range(2)]
    await_builds(3)
    site.sh("node1", f"touch {slow}/go")
    for job in jobs:
        site.run("gpufab", "logs", "-f", job)
    assert site.sh("node1", f"cat {slow}/builds; rm -r {slow}").split() == [site.sh("node1", "id -u ops")] * 3


@pytest.mark.heavy
def test_packages_come_through_the_proxy_whose_password_is_never_shown(site, project):
    proxy = start_proxy(site, "node3", "pr0xy-w0rd")
    try:
        project.write({"lib/setup.py": "import os, sys\nsys.exit(os.environ['http_proxy'])", "train.py": ""})
        project.write({"requirements.txt": "./lib\n"})
        flags = ("--np", "1", "--script", "train.py", *project.flags, "--env", f"http_proxy={proxy}")
        done = project.train(*flags, code=1)
        requests = " ".join(proxied(site, "node3"))
    finally:
        site.sh("node3", "kill $(pidof tinyproxy); apt-get -qqy purge tinyproxy-bin; rm /etc/proxy.conf /tmp/proxy.log")
    assert ("/simple/uv/" in requests, "/simple/setuptools/" in requests) == (True, True)
    assert "http://***@" in done.text
    assert "pr0xy-w0rd" not in done.text + str([job["message"] for job in site.jobs().values()])


@pytest.mark.heavy
def test_the_installer_gets_an_index_that_is_a_secret_and_no_disk_keeps_it(site, project):
    project.write({"a.py": "import lab_helper", "requirements.txt": "lab-helper\n"})
    project.options["env"]["PIP_INDEX_URL"] = f"{site.lab.url}/simple".replace("://", "://me:index-t0ken@")
    index = ("--secret", "PIP_INDEX_URL", "--env", f"PIP_TRUSTED_HOST={SERVER_ADDRESS}")
    done = project.train("--np", "2", "--script", "a.py", "--requirements", "requirements.txt", *index)
    assert "installing requirements.txt on node1, node2" in done.text
    for node in ("node1", "node2"):
        assert site.sh(node, "grep -rls index-t0ken /var/cache/gpufab /var/lib/gpufab /var/log || true") == ""
