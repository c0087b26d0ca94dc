"""`make test-gpu`: everything that needs one GPU, and neither Docker nor a network.

It installs nothing, so it uses only the standard library and this Python's torch. The result is a Markdown table.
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
from pathlib import Path

from tests.gpu import driver_checks, torch_checks

TIME_LIMIT = 450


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
    except Exception as error:
        traceback.print_exc()
        return "FAILED", " ".join(repr(error).split())[-160:]


def main():
    if reason := why_not():
        print(f"Skipped: {reason}.")
        return 0
    began = time.monotonic()
    rows = [(check.__doc__, *outcome(check)) for check in driver_checks.ALL]
    has_torch = importlib.util.find_spec("torch")
    for check in torch_checks.ALL:
        if not has_torch:
            rows.append((check.__doc__, "FAILED", "no torch: run `make test-gpu PYTHON=...` with a Python that has it"))
            continue
        with tempfile.TemporaryDirectory() as directory:
            runner = torch_checks.Runner(Path(sys.executable), "cuda", Path(directory), deadline=began + TIME_LIMIT)
            rows.append((check.__doc__, *outcome(check, runner)))

    torch = importlib.metadata.version("torch") if has_torch else "missing"
    print(f"{datetime.date.today()}, torch {torch}, {time.monotonic() - began:.0f} s\n")
    print("| Check | Result | Detail |\n|---|---|---|")
    for row in rows:
        print("| " + " | ".join(cell.replace("|", "/") for cell in row) + " |")
    return 0 if all(result == "passed" for _, result, _ in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
