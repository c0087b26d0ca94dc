"""Jinja, for templates that are more than a reference. It is slow to import, so it is imported only for those."""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from provision.config import limits, schema
from provision.config.inventory.masking import masked
from provision.shared.errors import InputError

_RESULT = "gpufab_result"
_PASSES = "gpufab_passes"  # the counter of the passes of a template's loops, and the filter that uses it


class TemplateError(Exception):
    """Why a template has no value. The text may quote a word of the template, but never a value."""


class UndefinedError(TemplateError):
    """The template needs a variable that is not set, which `default` in an outer template may still supply."""


class _Undefined(jinja2.ChainableUndefined, jinja2.StrictUndefined):
    """As in Ansible, `a.b | default(1)` works with no `a`, and any other use fails."""

    __slots__ = ()
    __repr__ = jinja2.Undefined._fail_with_undefined_error


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "**":
            too_large = abs(right) > 64 or abs(left) > 2**64
        else:
            count, item = (left, right) if isinstance(left, int) else (right, left)
            too_large = isinstance(item, str | list | tuple) and count * len(item) > limits.TEMPLATE_CHARS
        if too_large:
            raise TemplateError("the result is too large")
        return super().call_binop(context, operator, left, right)


@jinja2.pass_context
def _count_passes(context: Context, items: Iterable[object]) -> Iterator[object]:
    for item in items:
        if next(context[_PASSES]) > limits.LOOP_PASSES:
            raise TemplateError(f"its loops make more than {limits.LOOP_PASSES:,} passes")
        yield item


_JINJA = _Environment(
    undefined=_Undefined,
    trim_blocks=True,
    keep_trailing_newline=True,
    finalize=lambda value: "" if value is None else value,
)
_FUNCTIONS = {name: _JINJA.globals[name] for name in ("range", "dict")}
_JINJA.globals.clear()  # or Jinja's `namespace` would hide a variable of that name
_JINJA.filters.update(
    bool=lambda value: str(value).lower() in schema.TRUE_WORDS,
    ternary=lambda value, yes, no: yes if value else no,
    basename=lambda path: os.path.basename(str(path)),
    dirname=lambda path: os.path.dirname(str(path)),
    expanduser=lambda path: os.path.expanduser(str(path)),
    split=lambda text, *args: str(text).split(*args),
)
_JINJA.filters[_PASSES] = _count_passes


def render(source: str, find: Callable[[str], object], environ: Mapping[str, str], mask: bool) -> object:
    """Evaluate a template. `find` gives a variable's value, or raises KeyError."""

    def lookup(plugin: str, name: str, default: object = "") -> object:
        if plugin not in ("env", "ansible.builtin.env"):
            raise TemplateError("`env` is the only lookup that gpufab has")
        if name not in environ:
            return default
        return masked(name, environ[name]) if mask else environ[name]

    try:
        template, names, is_expression = _compile(source)
        context: dict[str, object] = {"lookup": lookup, _PASSES: itertools.count(1)}
        for name in names - context.keys():
            try:
                context[name] = find(name)
            except KeyError as missing:
                context[name] = _FUNCTIONS.get(name) or _Undefined(hint=missing.args[0])
        if is_expression:
            return _to_plain_data(getattr(template.make_module(context), _RESULT), itertools.count(1))
        return _join(template.generate(context))
    except (InputError, TemplateError):
        raise
    except jinja2.UndefinedError as error:
        raise UndefinedError(error.message) from None
    except jinja2.TemplateSyntaxError as error:
        raise TemplateError((error.message or "").rstrip(".")) from None
    except Exception as error:  # a filter can raise anything, with a secret in its text
        raise TemplateError(f"evaluation failed with {type(error).__name__}") from None


@functools.lru_cache(maxsize=1024)
def _compile(source: str) -> tuple[jinja2.Template, frozenset[str], bool]:
    """The template, the names it reads, and whether it is one expression, which keeps its type."""
    tree = _JINJA.parse(source)
    names = frozenset(meta.find_undeclared_variables(tree))
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = nodes.Filter(loop.iter, _PASSES, [], [], None, None, lineno=loop.lineno)
    match tree.body:
        case [nodes.Output(nodes=[expression])]:
            tree.body = [nodes.Assign(nodes.Name(_RESULT, "store"), expression, lineno=1)]
            return _JINJA.from_string(tree), names, True
    return _JINJA.from_string(tree), names, False


def _join(chunks: Iterable[str]) -> str:
    parts, size = [], 0
    for chunk in chunks:
        parts.append(chunk)
        if (size := size + len(chunk) + 1) > limits.TEMPLATE_CHARS:
            raise TemplateError("the result is too large")
    return "".join(parts)


def _to_plain_data(value: object, counter: Iterator[int]) -> object:
    """Convert filters' generators and tuples, and the lazy mappings of `hostvars`. `counter` counts the values."""
    if next(counter) > limits.TEMPLATE_CHARS:
        raise TemplateError("the result is too large")
    if isinstance(value, jinja2.Undefined):
        value._fail_with_undefined_error()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {key: _to_plain_data(item, counter) for key, item in value.items()}
    if isinstance(value, Iterable):
        return [_to_plain_data(item, counter) for item in value]
    raise TemplateError("the result is not data")
