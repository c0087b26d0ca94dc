"""Writing the files from which `provision.shared.loader` starts an agent without being sent its code."""

from __future__ import annotations

import contextlib
import importlib.util
import marshal
from typing import Any, Mapping

from provision.shared import disk, loader


def _header() -> tuple[str, bytes]:
    return loader.agent_id(), importlib.util.MAGIC_NUMBER


def is_current(path: str) -> bool:
    """Whether the archive has this agent, for this Python."""
    try:
        with open(path, "rb") as file:
            return bool(marshal.load(file) == _header())
    except (FileNotFoundError, EOFError, ValueError, TypeError):
        return False


def _text(compiled: Mapping[str, bytes]) -> str:
    """In the form that `disk.write` takes."""
    contents = {"sources": loader.sources(), "entrypoints": loader.entrypoints(), "compiled": compiled}
    return (marshal.dumps(_header()) + marshal.dumps(contents)).decode("utf-8", "surrogateescape")


def with_all_compiled() -> str:
    sources = loader.sources().items()
    return _text({name: marshal.dumps(compile(text, name, "exec", dont_inherit=True)) for name, (_, text) in sources})


def update_cache() -> None:
    """Save what this agent has had to compile, unless the timers' archive serves the next one."""
    importer: Any = __spec__.loader
    if getattr(importer, "has_compiled", False) and not is_current(loader.AGENT_ARCHIVE):
        importer.has_compiled = False
        with contextlib.suppress(OSError):  # the next agent is then sent whole
            disk.write(loader.AGENT_CACHE, _text(importer.compiled), 0o600)
