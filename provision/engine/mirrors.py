"""The URL that a node downloads from: the inventory's, or else the preset's, or else the default."""

import functools
import re

from provision.config import settings
from provision.engine.model import Node

_URL = re.compile(r"https?://[^/\s@#\"]+(/[!$-~]*)?")


@functools.cache
def _presets() -> dict[str, dict[str, str]]:
    return dict(settings.read_yaml(settings.CORE / "presets.yml"))


@functools.cache
def _defaults() -> dict[str, object]:
    return settings.shipped_defaults()


def mirror(node: Node, name: str) -> str:
    """Return the URL setting `name`, without a trailing slash. `none` turns a preset's mirror off."""
    preset = _presets().get(node.settings.text("mirror_preset", ("", *_presets())), {})
    url = node.settings.text(name)
    node.settings.refuse_decrypted(name, "the nodes' package sources")
    default = str(_defaults().get(name, ""))
    if url.lower() == "none":
        url = default
    elif url == default:
        url = preset.get(name, url)
    if name.startswith("mirror_") and url and not _URL.fullmatch(url):
        problem = "has a password, which every user of a node could read" if "@" in url else f"is {url!r}"
        raise node.settings.error(name, problem, "Write a URL such as https://mirror.example/PATH.")
    return url.rstrip("/")


def pip_variables(node: Node, *other_indexes: str) -> dict[str, str]:
    """Return the variables that point pip at its mirror. pip ignores a plain HTTP index unless its host is trusted."""
    index = mirror(node, "mirror_pip")
    hosts = dict.fromkeys(url.split("/")[2] for url in (index, *other_indexes) if url.startswith("http://"))
    variables = {"PIP_INDEX_URL": index, "PIP_TRUSTED_HOST": " ".join(hosts)}
    return {name: text for name, text in variables.items() if text}
