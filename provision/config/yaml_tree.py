"""YAML as a tree that remembers lines, spelling and repeated keys.

It is built from parser events because PyYAML's own composer forgets repeated keys, has no limits,
and in its C form overflows the stack on deep nesting.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import yaml

from provision.config import limits
from provision.config.source import Encrypted, Place, Unsupported, Verbatim
from provision.shared.errors import InputError

LOADER = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
_STANDARD_TAG_PREFIX = "tag:yaml.org,2002:"
_QUOTE_FIX = "Put the value in quotes if it is plain text."
_TOO_DEEP = f"values are nested more than {limits.NESTING} deep", "Flatten them."
_UNKNOWN_TAG = Unsupported("!", "starts with a YAML tag (!) that gpufab does not know", _QUOTE_FIX)


@dataclass(slots=True)
class Node:
    value: object  # a scalar, a list of nodes or a Table
    line: int
    text: str | None = None  # a scalar as written
    height: int = 0

    def plain(self) -> object:
        if isinstance(self.value, Table):
            return {key.plain(): node.plain() for key, node in self.value.entries.values()}
        if isinstance(self.value, list):
            return [node.plain() for node in self.value]
        return self.value

    def lines(self) -> tuple[int, ...]:
        if isinstance(self.value, Table):
            return tuple(key.line for key, _ in self.value.entries.values())
        return tuple(node.line for node in self.value) if isinstance(self.value, list) else ()


@dataclass(slots=True)
class Table:
    entries: dict[str, tuple[Node, Node]]  # key and value, by the key as written
    repeats: list[tuple[Node, Node]]  # a key's earlier and later appearance


def parse(text: str, label: str) -> Node:
    loader = LOADER(text)
    try:
        return _Builder(loader, label).read_document()
    except yaml.MarkedYAMLError as error:
        # YAML rejects a tab even on a blank line or before a comment, where it can mean nothing.
        spaced = re.sub(r"(?m)^[ \t]+(?=#|$)", lambda blank: blank[0].replace("\t", " "), text)
        if spaced != text:
            return parse(spaced, label)
        raise _syntax_error(error, text, label) from None
    finally:
        loader.dispose()


def _syntax_error(error: yaml.MarkedYAMLError, text: str, label: str) -> InputError:
    """Reword the parser's error, whose own text quotes the line and so could reveal a secret."""
    lines = text.rstrip("\n").split("\n")
    problem_line = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
    context_line = min(error.context_mark.line, problem_line) if error.context_mark else problem_line
    context = error.context or ""
    problem = re.sub(r",? but .*", "", error.problem or "")
    if "character" in problem:
        problem = re.sub(r" ['\"].*['\"]", "", problem)
    if re.match(r" *\t", lines[problem_line]):
        return Place(label, problem_line + 1).error("this line is indented with a tab", "YAML needs spaces instead.")
    if "nesting depth" in problem:  # libyaml looks ahead, and may reach its own limit before ours
        return Place(label, problem_line + 1).error(*_TOO_DEEP)
    if "simple key" in context:
        return Place(label, context_line + 1).error("a colon is missing", "Write `name: value`, or `name:` alone.")
    if re.search("quoted|flow", context):
        return Place(label, context_line + 1).error(
            f"malformed YAML in the quotes or brackets that open here: {problem}",
            "Close them. Text with backslashes or braces is safest in single quotes.",
        )
    return Place(label, problem_line + 1).error(
        f"malformed YAML: {problem}",
        "Check the indentation and the colon here and on the line before. "
        "Put quotes around a value that starts with a symbol or holds a colon.",
    )


class _Builder:
    def __init__(self, loader: Any, label: str) -> None:
        self._loader = loader
        self._label = label
        self._anchors: dict[str, tuple[Node, int]] = {}
        self._count = 0

    def read_document(self) -> Node:
        root = Node(None, 1)
        while not isinstance(event := self._loader.get_event(), yaml.StreamEndEvent):
            if isinstance(event, yaml.NodeEvent) and (node := self._read_node(event, 0)).value is not None:
                if root.value is not None:
                    raise self._error(node.line, "a second YAML document starts here", "Remove the `---`.")
                root = node
        return root

    def _error(self, line: int, cause: str, fix: str) -> InputError:
        return Place(self._label, line).error(cause, fix)

    def _read_node(self, event: Any, depth: int) -> Node:
        line = event.start_mark.line + 1
        count_before = self._count
        self._count += 1
        if isinstance(event, yaml.ScalarEvent):
            node = Node(self._read_scalar(event), line, event.value)
            self._count += len(event.value) // limits.CHARS_PER_VALUE
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(line, "a YAML alias (*) has no finished anchor (&) before it", _QUOTE_FIX)
            node, count = self._anchors[event.anchor]
            self._count += count
            self._check_depth(depth + node.height, line)
        else:
            self._check_depth(depth + 1, line)
            node = self._read_collection(event, line, depth)
        if self._count > limits.VALUES:
            raise self._error(
                line,
                f"the file has more than {limits.VALUES:,} values, with its aliases expanded",
                "Put shared values in group variables.",
            )
        if event.anchor and not isinstance(event, yaml.AliasEvent):
            self._anchors[event.anchor] = node, self._count - count_before
        return node

    def _check_depth(self, depth: int, line: int) -> None:
        if depth > limits.NESTING:
            raise self._error(line, *_TOO_DEEP)

    def _read_scalar(self, event: Any) -> object:
        text, tag = event.value, event.tag
        if tag in (None, "!"):
            tag = self._loader.resolve(yaml.ScalarNode, text, event.implicit)
        if tag == "!unsafe":
            return Verbatim(text)
        if not tag.startswith(_STANDARD_TAG_PREFIX):
            return Encrypted(text) if tag.startswith("!vault") else _UNKNOWN_TAG
        kind = tag[len(_STANDARD_TAG_PREFIX) :]
        if kind in ("str", "timestamp", "merge", "value") or len(text) > 100:
            return text
        if kind not in ("null", "bool", "int", "float"):
            return _UNKNOWN_TAG
        try:
            return self._loader.yaml_constructors[tag](self._loader, yaml.ScalarNode(tag, text))
        except (ValueError, LookupError):
            return text

    def _read_collection(self, start: Any, line: int, depth: int) -> Node:
        items: list[Node] = []
        while not isinstance(event := self._loader.get_event(), yaml.CollectionEndEvent):
            items.append(self._read_node(event, depth + 1))
        if start.tag == "!unsafe":
            for item in items:
                _make_verbatim(item)
        height = 1 + max([item.height for item in items], default=0)
        value = self._build_table(items) if isinstance(start, yaml.MappingStartEvent) else items
        return Node(value, line, None, height)

    def _build_table(self, items: list[Node]) -> Table:
        table = Table({}, [])
        merged: dict[str, tuple[Node, Node]] = {}
        for key, node in zip(items[::2], items[1::2], strict=True):
            if key.text is None:
                raise self._error(
                    key.line,
                    "found a list or mapping where a name is expected",
                    'Put quotes around what starts with a bracket or brace, as in "{{ name }}".',
                )
            if key.text == "<<":
                sources = node.value if isinstance(node.value, list) else [node]
                for other in reversed(sources):
                    if not isinstance(other.value, Table):
                        raise self._error(key.line, "`<<` merges only mappings", "Write `<<: *anchor`.")
                    merged.update(other.value.entries)
                continue
            if key.text in table.entries:
                table.repeats.append((table.entries[key.text][0], key))
            table.entries[key.text] = key, node
        if merged:
            table.entries = merged | table.entries
        return table


def _make_verbatim(node: Node) -> None:
    if isinstance(node.value, str) and "{" in node.value:
        node.value = Verbatim(node.value)
    elif isinstance(node.value, Table):
        for _, item in node.value.entries.values():
            _make_verbatim(item)
    elif isinstance(node.value, list):
        for item in node.value:
            _make_verbatim(item)
