"""Running gpufab without a lab, and measuring that process alone."""

import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

GPUFAB = Path(sys.executable).with_name("gpufab")


class Usage(NamedTuple):
    code: int
    cpu: float  # user and system time, with that of the programs that it has run
    megabytes: float
    output: str  # its end


def run(argv: Sequence[str | Path], directory: Path, limits: Mapping[int, int] | None = None) -> Usage:
    """`directory` is also its home, so it reads none of the user's SSH or Ansible files. `limits` are setrlimit's."""

    def set_limits() -> None:
        for kind, most in (limits or {}).items():
            resource.setrlimit(kind, (most, most))

    environment = {"HOME": str(directory), "PATH": os.environ["PATH"], "LANG": "C.UTF-8"}
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            argv,
            cwd=directory,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            preexec_fn=set_limits,
        )
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(max(output.seek(0, os.SEEK_END) - 2000, 0))
        end = output.read().decode(errors="replace")
    return Usage(process.returncode, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, end)
