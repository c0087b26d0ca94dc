"""The cluster as roles see it."""

import re
import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

from provision.config.facts.model import Facts
from provision.config.settings import Settings
from provision.engine.common_values import CommonValue
from provision.engine.image_sources import ImageSources
from provision.shared import disk, paths
from provision.shared.errors import GpufabError

T = TypeVar("T")

_PLACEHOLDER = re.compile(r"\0([^\0:]*):([^\0]*)\0")
_computing = threading.RLock()


def placeholder(node: str, path: str) -> str:
    """Return the marker for an unavailable file. A resource that contains one is never sent to a node."""
    return f"\0{node.replace(':', '.')}:{path.replace(' ', '?')}\0"


def find_placeholder(value: object) -> re.Match[str] | None:
    """Find the first placeholder in a resource's fields: group 1 is the node, and group 2 the file."""
    if isinstance(value, CommonValue):  # it has none
        return None
    if isinstance(value, str):
        return _PLACEHOLDER.search(value)
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    if not isinstance(value, (list, tuple)):
        return None
    # Strings are filtered first for speed, because a list may have a line for each node.
    candidates = (item for item in value if not isinstance(item, str) or "\0" in item)
    return next(filter(None, map(find_placeholder, candidates)), None)


@dataclass(frozen=True)
class Note:
    """Tells the operator why a role does nothing here, or with `warning` what it could not do."""

    message: str
    warning: bool = False


class Postponed(GpufabError):
    """Raised by a role that must wait for another node's GPUs. It is deferred, and has not failed."""


@dataclass(eq=False)
class Node:
    name: str
    settings: Settings
    address: str  # empty if the node is down and the inventory gives no IP address
    port: int  # of its sshd
    roles: tuple[str, ...]  # its cluster_roles
    selected: bool  # by --limit
    known: Facts | None = None  # None if the node is down
    root_by_password: bool = False  # how the operator logged in
    files: Mapping[str, str] = field(default_factory=dict)  # those that roles list in FILES, by path
    stopped: set[str] = field(default_factory=set)  # roles that have failed or been blocked in this run

    @property
    def facts(self) -> Facts:
        """Always available for the node that a role is called for. For any other node, check `known` first."""
        if self.known is None:
            raise GpufabError(f"{self.name} is down, so its facts are not known", "Bring it up and run again.")
        return self.known

    def shared(self, path: str, convert: Callable[[str], str] = str) -> str:
        """Return a file of this node, for use in a resource. If the file is missing, that resource waits for it."""
        text = self.files.get(path)
        return placeholder(self.name, path) if text is None or find_placeholder(text) else convert(text)


@dataclass(frozen=True)
class Cluster:
    nodes: tuple[Node, ...]  # the whole inventory, including nodes that are down or outside --limit
    registry_node: Node
    sources: ImageSources
    arguments: Mapping[str, str] = field(default_factory=dict)  # what the verb passes on to the roles

    removed_record: str | None = None  # the text of paths.REMOVED_RECORD
    removals: int = 0  # secrets that every node knows are rotated when this increases
    suspended: frozenset[str] = frozenset()  # nodes that missed a removal, and must get no access to the others
    # A node's copy of the policy, by path. Each file is the node's own text, and then the text that all nodes have.
    policy_files: Callable[[str], Mapping[str, tuple[str, str]]] = lambda _: {}
    results: dict[Hashable, Any] | None = field(default=None, compare=False, repr=False)  # of `once`

    def remembering(self) -> "Cluster":
        """The same cluster, with new results for `once`. Nodes' files and facts change, so each phase needs its own."""
        return replace(self, results={})

    def once(self, function: Callable[..., T], *arguments: Hashable) -> T:
        """Return `function(cluster, *arguments)`, which is computed for the first node of a phase that needs it.

        A role that looked at every node for each node would take quadratic time. The result must not be changed.
        """
        if self.results is None:
            return function(self, *arguments)
        key = (function, *arguments)
        if key not in self.results:
            with _computing:
                if key not in self.results:
                    self.results[key] = function(self, *arguments)
        return cast(T, self.results[key])

    @property
    def registry(self) -> str:
        """HOST:PORT. Docker rejects an underscore in a registry's name, so such a node's address is used."""
        node = self.registry_node
        host = node.name.lower() if re.fullmatch(r"[A-Za-z0-9.-]+", node.name) else node.address
        if ":" in host:
            host = f"[{host}]"
        return f"{host}:{node.settings.port('registry_port')}"

    @property
    def image(self) -> str:
        """The training image, by digest. Known from the `fetch` phase on."""
        path = f"{paths.PUBLISHED_IMAGES}/train.json"
        return self.registry_node.shared(path, lambda text: str(disk.parse_record(text, path)["reference"]))
