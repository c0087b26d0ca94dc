"""Training stacks beyond torch, offered by the lab's pip index for the time of a test."""

import platform
import shutil
import sys
from contextlib import contextmanager

from provision.lab import commands
from provision.lab.cache import cached

# For each stack, the arguments of one `pip download` after another.
STACKS = {
    "lightning": [["lightning==2.6.6"]],
    # Its master cannot read a pod's template through the newest client.
    "dlrover": [["dlrover[k8s]==0.6.1", "protobuf", "kubernetes==33.1.0"]],
    # tf_keras asks for `tensorflow`, which is the same again with GPU kernels.
    "tensorflow": [["tensorflow-cpu==2.22.0"], ["--no-deps", "tf_keras==2.22.0"]],
    "accelerate": [["accelerate==1.16.0"]],
    "transformers": [["transformers==5.27.1", "accelerate==1.16.0"]],
    "deepspeed": [["deepspeed==0.20.4"]],
    # With what the dashboard and the client server need, so that a test can see that neither is open.
    "ray": [["ray[default,train]==2.61.0"]],
}
# PyPI has only the source of these. Their wheels are pure Python, and so fit the image wherever they are built.
_FROM_SOURCE = ("deepspeed",)
# The lab's image is Debian 12 with Python 3.11.
_TAGS = ("manylinux1", "manylinux2010", "manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 37)))
_FOR_IMAGE = (
    *("--only-binary=:all:", "--implementation=cp", "--python-version=3.11"),
    *(f"--platform={tag}_{platform.machine()}" for tag in _TAGS),
)


@contextmanager
def offered(lab, stack):
    """Yields the stack and all it needs but torch, as requirements for `pip install --no-deps`.

    The lab must be up with torch in its index.
    """
    files = sorted(stack_wheels(stack, max(lab.wheelhouse.glob("torch-*+cpu-*.whl"))).iterdir())
    added = [file for file in files if not (lab.wheelhouse / file.name).exists()]
    try:
        for file in added:
            try:
                (lab.wheelhouse / file.name).hardlink_to(file)
            except OSError:  # another filesystem
                shutil.copyfile(file, lab.wheelhouse / file.name)
        yield ["==".join(file.name.split("-")[:2]) for file in files]
    finally:
        # The index outlasts the lab, and these versions would find their way into later images.
        for file in added:
            (lab.wheelhouse / file.name).unlink(missing_ok=True)


def stack_wheels(stack, torch):
    """The cached folder of a stack's wheels. Given the CPU wheel `torch`, pip never fetches the CUDA build."""

    def download(folder):
        pip = [sys.executable, "-m", "pip", "download", "--quiet", f"--dest={folder}", *_FOR_IMAGE]
        fix = "Check that pip reaches its index."
        if stack in _FROM_SOURCE:
            build = [
                sys.executable,
                "-m",
                "pip",
                "wheel",
                "--quiet",
                "--no-deps",
                "--use-pep517",
                f"--wheel-dir={folder}",
            ]
            commands.run([*build, *STACKS[stack][0]], fix=fix, contained=False)
            pip.append(f"--find-links={folder}")
        for arguments in STACKS[stack]:
            commands.run([*pip, torch, *arguments], fix=fix, contained=False)
        (folder / torch.name).unlink()

    return cached(f"wheels-{stack}", (STACKS[stack], _FOR_IMAGE, torch.name), download)
