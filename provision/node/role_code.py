"""Loading a role's node.py, which defines resource kinds of its own, into the agent."""

from __future__ import annotations

import builtins
import functools
import sys
import types
from typing import Any, TypedDict

from provision.node.machine import Machine
from provision.node.resources.base import Drift, Resource, fingerprint
from provision.shared.errors import GpufabError

# What `provision.role` offers on a node.
ROLE_NAMES = {"Resource": Resource, "Drift": Drift, "Machine": Machine, "GpufabError": GpufabError}
_MODULE_PREFIX = "gpufab_role_code_"
_BUILT_IN_PREFIX = "gpufab_built_in_code_"


class RoleCode(TypedDict):
    path: str  # on the controller, for messages
    text: str
    is_built_in: bool  # then a bug in it is gpufab's, and is not blamed on the role


def _import(name: str, *arguments: Any, **options: Any) -> Any:
    if name == "provision.role":
        return types.SimpleNamespace(**ROLE_NAMES)
    return builtins.__import__(name, *arguments, **options)


@functools.lru_cache(maxsize=None)
def load(path: str, text: str, is_built_in: bool = False) -> types.ModuleType:
    name = (_BUILT_IN_PREFIX if is_built_in else _MODULE_PREFIX) + fingerprint(path, text)
    module = sys.modules[name] = types.ModuleType(name)  # dataclasses look a class's module up there
    vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import}
    # Annotations are compiled as text, as this module's own are, so `list[str]` works in Python 3.8.
    exec(compile(text, path, "exec"), vars(module))
    return module


def as_failure(error: Exception) -> GpufabError | None:
    """An error that names the file and line if a role's code raised `error`, and otherwise None."""
    import traceback

    locations = [
        f"{frame.f_code.co_filename}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith(_MODULE_PREFIX)
    ]
    if not locations:
        return None
    return GpufabError(
        f"{locations[-1]}: {type(error).__name__}: {error}", "Fix this error in the role or on the node."
    )
