"""Reducing a log of any size and encoding to the few lines that are worth matching, in constant memory."""

import codecs
import collections
import functools
import gzip
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import IO

_BLOCK_BYTES = 1 << 20
_CONTEXT_LINES = 30  # lines that are kept after one with a keyword, and at the end of each block
_MAX_REPEATS = 3000  # a line that has occurred this often, ignoring its digits, is skipped
_MAX_SHAPES = 20_000
_MAX_MINOR_SHAPES = 200  # in each block
_DIGITS = b"0123456789"
_ESCAPES = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))")


class NotTextError(ValueError):
    pass


def blocks(stream: IO[bytes]) -> Iterator[bytes]:
    """Read blocks, converting UTF-16 and UTF-32 to UTF-8. Other encodings agree on ASCII, which all keywords are."""
    buffered = stream if isinstance(stream, io.BufferedReader) else io.BufferedReader(stream)  # type: ignore[type-var]
    source = gzip.open(buffered) if buffered.peek(2).startswith(b"\x1f\x8b") else buffered  # noqa: SIM115
    first = source.read(_BLOCK_BYTES)
    # logrotate's copytruncate leaves a run of zeros at the start.
    encoding = "utf-8" if first.startswith(bytes(4)) else json.detect_encoding(first)
    start = first[:4096].decode(encoding, "replace").strip("\0")
    if len(re.findall(r"[\x00-\x06\x0e-\x1a]", start)) > len(start) / 25 + 8:
        raise NotTextError
    chunks = itertools.chain([first.removeprefix(codecs.BOM_UTF8)], iter(lambda: source.read(_BLOCK_BYTES), b""))
    if encoding.startswith("utf-8"):
        return chunks
    return (text.encode() for text in codecs.iterdecode(chunks, encoding, "replace"))


def _whole_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        data = rest + chunk
        # A final \r is held back, since it may be the first half of \r\n.
        cut = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        if not cut and len(data) > _BLOCK_BYTES:  # an endless line must not fill the memory
            cut = len(data)
        rest = data[cut:]
        yield data[:cut]
    yield rest


def filter_lines(
    chunks: Iterable[bytes], keywords: Iterable[str], minor_keywords: Iterable[str]
) -> Iterator[tuple[int, str]]:
    """Yield each line that has a keyword, and the next few, with their numbers.

    Each redraw of a progress bar counts as a line. A line's shape is its text without digits. A training log has few
    distinct shapes, so only those are searched. Of the shapes that have only a minor keyword, the last ones are enough.
    """
    needles = _needles(frozenset(keywords))
    minor_needles = _needles(frozenset(minor_keywords))
    repeats: collections.Counter[int] = collections.Counter()  # by a shape's hash, since it may be long
    line_offset = 0
    for block in filter(None, map(_normalise, _whole_lines(chunks))):
        shapes = block.translate(None, _DIGITS).split(b"\n")
        searched = set(shapes[:-_CONTEXT_LINES])  # the last lines are kept anyway, and so is any very long line
        candidates = [shape for shape in searched if repeats.get(hash(shape), 0) < _MAX_REPEATS]
        text = _ESCAPES.sub(b"", b"\n".join(candidates))
        matching = {candidates[index] for index in _lines_containing(text, needles)}
        minor = {candidates[index] for index in _lines_containing(text, minor_needles)} - matching
        if len(minor) > _MAX_MINOR_SHAPES:
            latest_first = dict.fromkeys(shape for shape in reversed(shapes) if shape in minor)
            minor = set(itertools.islice(latest_first, _MAX_MINOR_SHAPES))
        matching |= minor
        selected = set(range(max(len(shapes) - _CONTEXT_LINES, 0), len(shapes)))
        if matching:
            for index, shape in enumerate(shapes):
                if shape in matching and repeats[hash(shape)] < _MAX_REPEATS:
                    repeats[hash(shape)] += 1
                    selected.update(range(index, min(index + _CONTEXT_LINES, len(shapes))))
        lines = block.rsplit(b"\n", len(shapes) - min(selected))
        for index in sorted(selected):
            yield line_offset + index, _ESCAPES.sub(b"", lines[index - len(shapes)]).decode(errors="replace")
        line_offset += len(shapes)
        if len(repeats) > _MAX_SHAPES:
            repeats = collections.Counter(dict(repeats.most_common(_MAX_SHAPES // 2)))


@functools.lru_cache(maxsize=4)
def _needles(keywords: frozenset[str]) -> list[bytes]:
    """The shapes of the keywords, less those that contain another, which finds the same lines and more."""
    needles: list[bytes] = []
    for shape in sorted({keyword.encode().translate(None, _DIGITS) for keyword in keywords}, key=len):
        if not any(needle in shape for needle in needles):
            needles.append(shape)
    return needles


def _normalise(block: bytes) -> bytes:
    if b"\r" in block:
        block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if b"#" in block or b"\\" in block:  # as syslog and JSON write an escape
        block = block.replace(b"#033[", b"\x1b[").replace(b"\\u001b[", b"\x1b[")
    return block.replace(b"\0", b"").removesuffix(b"\n")


def _lines_containing(text: bytes, needles: Iterable[bytes]) -> Iterator[int]:
    """The indexes of the lines that contain any of the needles."""
    line_ends = set()
    words = b" ".join(set(text.split()))  # much shorter than the text, even if no two lines are the same
    for needle in needles:
        if max(needle.split(), key=len) not in words:
            continue
        end = 0
        while (position := text.find(needle, end)) >= 0:
            end = text.find(b"\n", position)
            if end < 0:
                end = len(text)
            line_ends.add(end)
    spans = itertools.pairwise([0, *sorted(line_ends)])
    return itertools.accumulate(text.count(b"\n", start, end) for start, end in spans)
