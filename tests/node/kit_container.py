"""A job's container as a directory: a copy of the kit, whose programs run as real processes."""

import json
import subprocess
import sys
import time
from pathlib import Path

from provision.node.jobs.staging import kit_programs
from provision.shared.jobs.plan import rank_command
from provision.shared.jobs.spec import INTERACTIVE


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Container:
    def __init__(self, root):
        self.root, self.run, self.work = root, root / "run", root / "work"
        self.processes = []
        for name in ("kit/breakpoint", "kit/stacks", "key", "run", "logs", "work"):
            (root / name).mkdir(parents=True)
        for name, text in kit_programs().items():
            (root / "kit" / name).write_text(text.replace('"/gpufab/', f'"{root}/'))
        (root / "key/secrets.json").write_text(json.dumps({"secrets": {"TOKEN": "hush-hush"}}))
        (root / "key/sources.env").touch()

    def edit(self, name, old, new):
        path = self.root / "kit" / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def hide_other_processes(self):
        """From the reader of stacks, as a real container does."""
        (self.work / self.root.name).touch()
        is_inside = f"os.path.exists('/proc/' + name + '/cwd/{self.root.name}')"
        self.edit("stack_reader.py", "if name.isdigit()]", f"if name.isdigit() and {is_inside}]")

    def start(self, program, *flags, command, grace=60, **env):
        job = {"command": command, "env": {"GPUFAB_JOB": "j1"}, "each_rank": [], "grace": grace, "ranks": 1}
        (self.root / "kit/job.json").write_text(json.dumps({**job, "held_ranks": 0, "gpus": 0, "rdma_ports": None}))
        env = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "HOME": str(self.root), **env}
        with open(self.root / "logs/launcher.log", "ab") as log:
            argv = [sys.executable, self.root / "kit" / program, *flags]
            self.processes.append(subprocess.Popen(argv, env=env, cwd=self.work, stdout=log, stderr=log))
        return self.processes[-1]

    def serve(self, *flags, words=(), **options):
        server = self.start("shell_start.py", *flags, command=rank_command(INTERACTIVE, "", words), **options)
        wait_until((self.run / "shell.sock").exists)
        return server

    def report(self, name="command"):
        wait_until((self.run / f"{name}.exit").exists)
        return json.loads((self.run / f"{name}.exit").read_text())

    def log(self, name):
        path = self.root / f"logs/{name}.log"
        return path.read_text() if path.exists() else ""

    def stop(self):
        (self.run / "stop").touch()
