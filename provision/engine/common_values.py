"""Values that every node is sent, such as a list with a line for each node. They are examined only once.

A request has only a large value's digest. A node that lacks the value asks for it: see provision/node/common_values.py.
"""

import hashlib
import json
import threading
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar, cast

from provision.shared.protocol.call import Json

T = TypeVar("T", str, list[Any], dict[str, Any])

MIN_BYTES = 32_000  # a smaller value is not worth a round trip and a file on each node
_CHUNK_BYTES = 32_000  # fits in one SSH packet
_compressing = threading.Lock()


class CommonValue:
    name: str
    digest: str
    encoded: bytes
    _compressed = b""

    def chunks(self) -> Iterator[bytes]:
        with _compressing:  # or each node's thread would make its own
            self._compressed = self._compressed or zlib.compress(self.encoded)
        for start in range(0, len(self._compressed), _CHUNK_BYTES):
            yield self._compressed[start : start + _CHUNK_BYTES]


class _Text(CommonValue, str):
    pass


class _List(CommonValue, list[Any]):
    pass


class _Mapping(CommonValue, dict[str, Any]):
    pass


def common(name: str, value: T) -> T:
    """Return an equal value, for a field of every node's resource. It must not be changed, or hold a secret.

    Nodes keep the latest large value of each `name` in a file of that name.
    """
    encoded = json.dumps(value, separators=(",", ":")).encode()
    has_placeholder = b"\\u0000" in encoded
    if has_placeholder:
        return value
    marked: CommonValue = {str: _Text, list: _List, dict: _Mapping}[type(value)](value)
    marked.name, marked.digest, marked.encoded = name, hashlib.sha256(encoded).hexdigest(), encoded
    return cast(T, marked)


class Offered:
    """The common values of one request."""

    def __init__(self) -> None:
        self._by_digest: dict[str, CommonValue] = {}

    def by_reference(self, item: Mapping[str, Any]) -> Json:
        """Return the request's item, with a name and a digest in place of each large common value."""
        values = {
            field: value
            for field, value in item["fields"].items()
            if isinstance(value, CommonValue) and len(value.encoded) >= MIN_BYTES
        }
        if not values:
            return dict(item)
        self._by_digest.update({value.digest: value for value in values.values()})
        return {
            **item,
            "fields": {field: value for field, value in item["fields"].items() if field not in values},
            "common": {field: [value.name, value.digest] for field, value in values.items()},
        }

    def upload(self, digest: str) -> Iterator[bytes]:
        return self._by_digest[digest].chunks()
