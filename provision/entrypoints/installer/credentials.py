"""The --secret values that an install needs, such as an index's token. They are only ever in its variables."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Sequence
from urllib.parse import quote, unquote

from . import InstallError

_SHORTEST_MASKED = 4  # masking "1" would ruin a message and hide nothing
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)")


def load(directory: Path, names: Sequence[str]) -> None:
    """Set the variables, from a file for each."""
    for name in names:
        try:
            os.environb[os.fsencode(name)] = (directory / name).read_bytes()
        except (OSError, ValueError) as error:
            raise InstallError(f"the secret {name} cannot be read: {error}", f"Put it in {directory}.") from None


def masked(text: str, names: Sequence[str]) -> str:
    """Tools also print a URL in parts, and with other escapes."""
    words = {word for name in names for word in os.environ[name].split()}
    words |= {login.rpartition(":")[2] for word in words for login in _URL_LOGIN.findall(word)}
    words |= {form for word in words for form in (quote(os.fsencode(word), safe=""), unquote(word))}
    for word in sorted(words, key=len, reverse=True):
        if len(word) >= _SHORTEST_MASKED:
            text = text.replace(word, "***")
    return text


def scrub(site_packages: Path, names: Sequence[str]) -> None:
    """A package that came from a URL records that, and uv removes only a login from it."""
    for path in site_packages.glob("*.dist-info/direct_url.json"):
        origin = json.loads(path.read_bytes())
        url = masked(origin["url"], names)
        if url != origin["url"]:
            path.write_text(json.dumps({**origin, "url": url}))
