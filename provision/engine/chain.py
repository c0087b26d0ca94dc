"""The order in which nodes pass an image's layers on to each other."""

import itertools
import json
import threading
from collections.abc import Sequence

_MAX_UPSTREAMS = 3  # a node falls back to the registry when all of these fail


class Chain:
    """For each layer, the nodes that lack it, in the order in which they asked, so that none waits for a slow one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._chains: dict[str, dict[str, tuple[str, str, str]]] = {}  # by layer, and then by node

    def join(self, name: str, python: str, directory: str, layers: Sequence[str]) -> list[bytes]:
        """Add a node. Return, as an upload, the nodes that it can fetch each layer from, nearest first."""
        with self._lock:
            upstreams = {}
            for layer in layers:
                links = self._chains.setdefault(layer, {})
                links.pop(name, None)
                upstreams[layer] = list(itertools.islice(reversed(links.values()), _MAX_UPSTREAMS))
                links[name] = (name, python, directory)
        return [json.dumps(upstreams).encode()]

    def leave(self, name: str) -> None:
        with self._lock:
            for links in self._chains.values():
                links.pop(name, None)
