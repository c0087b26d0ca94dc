"""A rendered job's pods as processes on this machine, each with a directory in place of its container's root."""

import base64
import contextlib
import io
import os
import re
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

_CONTAINER_PATHS = re.compile(rb"(?<![\w./-])(?=/gpufab/|/workspace\b|/dev/termination-log)")


class Pod:
    """`env` is what the cluster would give it. Every start is a new container, with the same volumes."""

    def __init__(self, root, objects, env, secrets):
        self.root, self._processes = root, []
        spec = objects[-1]["spec"]
        replicas = {**spec.get("pytorchReplicaSpecs", {}), **spec.get("replicaSpecs", {})}
        template = (replicas.get("Master") or replicas.get("worker") or spec)["template"]
        (main,) = template["spec"]["containers"]
        for directory in ("/dev", *(mount["mountPath"] for mount in main["volumeMounts"])):
            Path(f"{root}{directory}").mkdir(parents=True, exist_ok=True)
        for holder in (thing for thing in objects if thing["kind"] == "ConfigMap"):
            self._mount(holder)
        for name, value in secrets.items():
            (root / "gpufab/secrets" / name).write_text(value)
        self._argv = [self._expanded(word) for word in (*main["command"], *main["args"])]
        self._env = {
            "PATH": f"{root}/bin:{Path(sys.executable).parent}:/usr/bin:/bin",
            "HOME": str(root),
            "GPUFAB_ADDRESS": "127.0.0.1",
            "GPUFAB_NODE": "node1",
            **{variable["name"]: self._expanded(variable["value"]) for variable in main["env"] if "value" in variable},
            **env,
        }

    def _moved(self, content):
        return _CONTAINER_PATHS.sub(bytes(self.root), content)

    def _expanded(self, word):
        return self._moved(word.replace("$$", "$").encode()).decode()

    def _mount(self, holder):
        for name, text in holder.get("data", {}).items():
            (self.root / "gpufab/kit" / name).write_bytes(self._moved(text.encode()))
        for name, text in holder["binaryData"].items():
            if not name.endswith(".zip"):
                (self.root / "gpufab/code" / name).write_bytes(base64.b64decode(text))
                continue
            source = zipfile.ZipFile(io.BytesIO(base64.b64decode(text)))
            with source, zipfile.ZipFile(self.root / "gpufab/kit" / name, "w") as target:
                for member in source.namelist():
                    target.writestr(member, self._moved(source.read(member)))

    def start(self):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
        self._processes.append(subprocess.Popen(self._argv, env=self._env, cwd=self.root, **options))
        return self

    def read_until(self, text):
        assert any(text in line for line in iter(self._processes[-1].stdout.readline, ""))

    def terminate(self):
        self._processes[-1].terminate()

    def wait(self):
        """Its exit code and its log. As in a container, the end of the first process ends all the others."""
        process = self._processes[-1]
        process.wait(60)
        self.kill()
        return process.returncode, process.stdout.read()

    def kill(self):
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def close(self):
        self.kill()
        for process in self._processes:
            process.wait()
            process.stdout.close()

    @property
    def termination_message(self):
        return (self.root / "dev/termination-log").read_text()
