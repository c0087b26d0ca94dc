"""`make test-gpu`: everything that needs one GPU, and neither Docker nor a network.

It installs nothing, so it uses only this Python's torch and PyYAML. The result is a Markdown table.
"""

import datetime
import importlib.metadata
import importlib.util
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
import unittest
from pathlib import Path

from tests.gpu import driver_checks, explain_checks, nccl_checks, torch_checks
from tests.gpu.runner import Runner

TIME_LIMIT = 560


def why_not():
    if not shutil.which("nvidia-smi"):
        return "this machine has no nvidia-smi"
    listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60)
    if "GPU 0" not in listed.stdout:
        return f"nvidia-smi lists no GPU: {(listed.stdout + listed.stderr).strip()}"
    return None


def outcome(check, *arguments):
    """The result and the detail for the table. A failure's traceback goes to stderr."""
    try:
        return "passed", check(*arguments)
    except unittest.SkipTest as reason:
        return "skipped", str(reason)
    except Exception as error:
        traceback.print_exc()
        return "FAILED", " ".join(repr(error).split())[-160:]


def chosen(*modules):
    """The checks whose full names, such as `nccl_checks.probe`, contain a word of the command line, or else all."""
    checks = [check for module in modules for check in module.ALL]
    words = sys.argv[1:] or [""]
    return [check for check in checks if any(word in f"{check.__module__}.{check.__name__}" for word in words)]


def main():
    if reason := why_not():
        print(f"Skipped: {reason}.")
        return 0
    began = time.monotonic()
    rows = [(check.__doc__, *outcome(check)) for check in chosen(driver_checks)]
    has_torch = importlib.util.find_spec("torch")
    for check in chosen(torch_checks, nccl_checks, explain_checks):
        if not has_torch:
            rows.append((check.__doc__, "FAILED", "no torch: run `make test-gpu PYTHON=...` with a Python that has it"))
            continue
        with tempfile.TemporaryDirectory() as directory:
            runner = Runner(Path(sys.executable), "cuda", Path(directory), deadline=began + TIME_LIMIT)
            rows.append((check.__doc__, *outcome(check, runner)))

    torch = importlib.metadata.version("torch") if has_torch else "missing"
    print(f"{datetime.date.today()}, torch {torch}, {time.monotonic() - began:.0f} s\n")
    print("| Check | Result | Detail |\n|---|---|---|")
    for row in rows:
        print("| " + " | ".join(cell.replace("|", "/") for cell in row) + " |")
    return 1 if any(result == "FAILED" for _, result, _ in rows) else 0


if __name__ == "__main__":
    sys.exit(main())
