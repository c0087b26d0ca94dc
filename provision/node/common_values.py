"""The large values that a request names only by their digest, and the node's copies of them."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import zlib
from typing import Any, Sequence

from provision.node.link import Link
from provision.shared import disk, paths

DIRECTORY = f"{paths.STATE}/common"


def fill_in(items: Sequence[dict[str, Any]], link: Link, may_write: bool) -> None:
    """Put each value in its item's fields. It is downloaded unless the node's copy has the right digest."""
    for item in items:
        for field, (name, digest) in item.get("common", {}).items():
            path = f"{DIRECTORY}/{name}.json"
            text = _read(path)
            if hashlib.sha256(text).hexdigest() != digest:
                text = zlib.decompress(b"".join(link.download("common", digest=digest)))
                if may_write:
                    _save(path, text)
            item["fields"][field] = json.loads(text)


def _read(path: str) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read()
    return b""


def _save(path: str, text: bytes) -> None:
    with contextlib.suppress(OSError):  # without a copy, the next run only downloads it again
        os.makedirs(DIRECTORY, 0o700, exist_ok=True)
        disk.write(path, text.decode(), 0o600)
