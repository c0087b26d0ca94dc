"""Gets the agent into a node's memory: from a controller's disk, or from another node's memory."""

from __future__ import annotations

import functools
import os
import threading
import zlib
from typing import Callable

from provision.shared import paths, wire

READY = "gpufab-is-ready"
AGENT_ARCHIVE = "/usr/lib/gpufab/agent.bin"  # all modules, compiled for the timers
AGENT_CACHE = f"{paths.RUNTIME}/agent.bin"  # for a node without timers, with the modules that bootstrap has compiled
PYTHON_FLAGS = ("-I", "-S", "-B")
# The files of entrypoints/job that every backend needs.
RANK_ENTRYPOINTS = (
    "job_files.py",
    "processes.py",
    "streams.py",
    "reporters.py",
    "supervision.py",
    "rank.py",
    "spawn.py",
    "command.py",
    "torchrun_rank.py",
    "ray_node.py",
    "cuda_check.py",
    "rdma_check.py",
)
_SSH_ENTRYPOINTS = (
    *RANK_ENTRYPOINTS,
    *("job.sh", "launch.sh", "enter.sh", "horovod_launcher.py", "start_check.py"),
    *("shell_start.py", "shell_server.py", "shell_children.py", "shell_streams.py", "shell_sshd.py"),
    *("gpufab_breakpoint.py", "stack_sampler.py", "stack_reader.py", "gpufab_stacks.py", "stacks_sitecustomize.py"),
)
_SENT_PACKAGES = ("shared", "node", "entrypoints/installer")
_packing = threading.RLock()

# One line, because csh cannot take a line break in an argument. Nodes keep a copy for train_users,
# so what it reads must stay as it is.
STUB = (
    "import sys, zlib; "
    "sys.version_info >= (3, 8) or sys.exit('gpufab needs Python 3.8 or later; set ansible_python_interpreter'); "
    f"sys.stdout.write('{READY}' + chr(10)); sys.stdout.flush(); "
    "read = sys.stdin.buffer.read; exec(zlib.decompress(read(int(read(9)))))"
)

# The common start of every program that runs the agent. An archive is read whole, so it can be replaced at any time.
IMPORTER = """
import gc, importlib.machinery, importlib.util, marshal, sys

gc.set_threshold(50000)  # imports make many objects, and no garbage

class Importer:
    def __init__(self, agent_id, sources, entrypoints, compiled):
        self.agent_id, self.sources, self.entrypoints, self.compiled = agent_id, sources, entrypoints, compiled
        self.has_compiled = False

    def find_spec(self, name, path=None, target=None):
        if name in self.sources:
            return importlib.machinery.ModuleSpec(name, self, is_package=self.sources[name][0])

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        name = module.__name__
        if name not in self.compiled:
            self.compiled[name] = marshal.dumps(compile(self.sources[name][1], name, "exec"))
            self.has_compiled = True
        exec(marshal.loads(self.compiled[name]), module.__dict__)

def read_archive(path, wanted_id=None):
    try:
        with open(path, "rb") as file:
            agent_id, magic = marshal.load(file)
            if wanted_id in (None, agent_id):
                archive = marshal.loads(file.read())
                compiled = archive["compiled"] if magic == importlib.util.MAGIC_NUMBER else {}
                return Importer(agent_id, archive["sources"], archive["entrypoints"], compiled)
    except (OSError, EOFError, ValueError, TypeError, KeyError):
        return None

def enter(importer):
    sys.meta_path.insert(0, importer)
    import provision.node.server
    provision.node.server.enter(*sys.argv[1:])
    gc.freeze()
"""

# Compiling is most of an agent's start, so it takes the modules that another release's archive has unchanged.
_WHOLE_AGENT = """
importer = Importer({agent_id!r}, {sources!a}, {entrypoints!a}, {{}})
if stored := read_archive({archive!r}):
    for name, code in stored.compiled.items():
        if importer.sources.get(name) == stored.sources[name]:
            importer.compiled[name] = code
del stored
enter(importer)
"""

_STORED_AGENT = """
if importer := read_archive({archive!r}, {agent_id!r}) or read_archive({cache!r}, {agent_id!r}):
    sys.stdout.buffer.write({found!r})
    sys.stdout.flush()
    enter(importer)
else:
    import zlib
    sys.stdout.buffer.write({missing!r})
    sys.stdout.flush()
    exec(zlib.decompress(sys.stdin.buffer.read(int(sys.stdin.buffer.read(8)))))
"""
_UNIT_AGENT = """
if importer := read_archive({archive!r}, {agent_id!r}):
    enter(importer)
else:
    with open({whole!r}, "rb") as file:
        exec(file.read())
"""
_FOUND, _MISSING = b"+", b"-"


def _read(path: str) -> str:
    """`path` is relative to the package `provision` on the controller. On a node, no module has a file."""
    with open(os.path.join(_root(), path), encoding="utf-8") as file:
        return file.read()


def _root() -> str:
    return os.path.dirname(os.path.dirname(__file__))


@functools.lru_cache
def _read_sources() -> dict[str, tuple[bool, str]]:
    root = _root()
    files = ["__init__.py", "entrypoints/__init__.py"]
    for package in _SENT_PACKAGES:
        for directory, _, names in os.walk(f"{root}/{package}"):
            files += [f"{directory[len(root) + 1 :]}/{name}" for name in names if name.endswith(".py")]
    sources = {}
    for file in sorted(files):
        *packages, name = f"provision/{file[:-3]}".split("/")
        is_package = name == "__init__"
        sources[".".join(packages if is_package else [*packages, name])] = (is_package, _read(file))
    return sources


def sources() -> dict[str, tuple[bool, str]]:
    """Map each module's name to whether it is a package, and to its source."""
    return getattr(__spec__.loader, "sources", None) or _read_sources()


@functools.lru_cache
def _read_entrypoints() -> dict[str, str]:
    return {name: _read(f"entrypoints/job/{name}") for name in _SSH_ENTRYPOINTS}


def entrypoints() -> dict[str, str]:
    """The programs that run in a job's containers. They go with the agent, so a resumed job gets the matching ones."""
    return getattr(__spec__.loader, "entrypoints", None) or _read_entrypoints()


def agent_id() -> str:
    """A hash of the agent's code."""
    with _packing:  # or each node's thread would read the sources
        return getattr(__spec__.loader, "agent_id", None) or _hash_sources()


@functools.lru_cache
def _hash_sources() -> str:
    import hashlib

    digest = hashlib.sha256()
    for name, text in [*((name, text) for name, (_, text) in sources().items()), *entrypoints().items()]:
        digest.update(f"{name}\0{text}\0".encode())
    return digest.hexdigest()


@functools.lru_cache
def program() -> str:
    """The whole agent as one Python file."""
    contents = {"agent_id": agent_id(), "sources": sources(), "entrypoints": entrypoints()}
    return IMPORTER + _WHOLE_AGENT.format(archive=AGENT_ARCHIVE, **contents)


def unit_program(whole: str) -> str:
    """Starts this agent from the timers' archive, which is quicker, or else from `program()` in the file `whole`."""
    return IMPORTER + _UNIT_AGENT.format(agent_id=agent_id(), archive=AGENT_ARCHIVE, whole=whole)


def start_agent(write: Callable[[bytes], object], read: Callable[[int], bytes]) -> None:
    """Send STUB what it reads after the line that answers READY. The code is sent only if the node has no copy."""
    answers = {"found": _FOUND, "missing": _MISSING}
    stored = _STORED_AGENT.format(agent_id=agent_id(), archive=AGENT_ARCHIVE, cache=AGENT_CACHE, **answers)
    write(packed(IMPORTER + stored))
    if wire.read_exactly(read, 1) == _MISSING:
        write(payload())
    wire.read_frame(read)  # the stub reads through a buffer, so no request may follow until this first heartbeat


def payload() -> bytes:
    """The whole agent, as STUB reads it."""
    with _packing:  # or each node's thread would make its own
        return _payload()


@functools.lru_cache
def _payload() -> bytes:
    return packed(program())


def packed(source: str) -> bytes:
    """Any program, as STUB reads it."""
    compressed = zlib.compress(source.encode(), 3)
    return b"%08d" % len(compressed) + compressed
