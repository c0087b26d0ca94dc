"""A host's variables, with their templates evaluated on demand."""

import functools
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from provision.config import limits
from provision.config.inventory.masking import is_secret, masked
from provision.config.project import Project
from provision.config.secrets import MASK, SECRETS
from provision.config.source import Encrypted, Lazy, Place, Unsupported, Var, Verbatim
from provision.config.vault import PASSWORD_FIX, VaultError
from provision.shared.errors import InputError

_REFERENCE = re.compile(r"\{\{\s*([A-Za-z_]\w*)\s*\}\}")
_TEMPLATE = re.compile(r"\{[{%#]")
_TEMPLATE_FIX = (
    "Give it a plain value. gpufab evaluates inventory variables, Jinja's own filters and "
    "lookup('env', ...), but not facts or Ansible plugins. Tag text with literal braces as !unsafe."
)
# These only choose among roles, hosts, groups or gpufab's own words, which no output could do without.
_NEVER_SECRET = re.compile(
    r"cluster_roles|train_(group|queue_node|backend|launcher)|(registry|monitoring|kubernetes_control)_node|nfs_server"
    r"|rdma_gpudirect|docker_source|mirror_preset|ansible_(connection|become_user|sudo_user)"
)


class UnresolvedError(InputError):
    """A value cannot be decrypted, or its template cannot be evaluated."""


class _UndefinedError(UnresolvedError):
    """The template needs a variable that is not set."""


@dataclass(frozen=True)
class Scope:
    """What every template of one inventory can see."""

    groups: Mapping[str, tuple[str, ...]]
    hosts: Mapping[str, "Variables"]
    encrypted: tuple[str, ...] = ()  # the files that were skipped for want of a password
    project: Project = field(default_factory=Project)
    merges: bool = False
    # Templates that read nothing of the host that has them, by their text and by whether secrets are masked.
    # Each has its result, and whether that is secret.
    common_results: dict[tuple[str, bool], tuple[object, bool]] = field(default_factory=dict)

    @functools.cached_property
    def group_lists(self) -> dict[str, list[str]]:
        return {name: list(hosts) for name, hosts in self.groups.items()}


class Variables:
    """One host's variables as written. Later layers win."""

    def __init__(
        self,
        host: str,
        place: Place,
        groups: tuple[str, ...],
        layers: list[Mapping[str, Var]],
        scope: Scope,
        file: Path = Path(),
    ) -> None:
        self.host = host
        self.place = place
        self.groups = groups
        self.scope = scope
        self.file = file
        self.layers: Sequence[Mapping[str, Var]] = layers

    def over(self, defaults: Mapping[str, Var]) -> "Variables":
        """These variables, and `defaults` for those that are not set."""
        return Variables(self.host, self.place, self.groups, [defaults, *self.layers], self.scope, self.file)

    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for layer in self.layers for name in layer))

    def find(self, name: str) -> Var | None:
        if self.scope.merges:
            merged = None
            for layer in self.layers:
                if name in layer:
                    merged = layer[name].merged_into(merged)
            return merged
        for layer in reversed(self.layers):
            if name in layer:
                return layer[name]
        return None

    def origin(self, name: str) -> Place:
        var = self.find(name)
        return var.place if var else self.place

    def resolve(self, name: str, *, mask: bool = False, spelled: bool = False) -> object:
        """The value of a variable that the host has.

        With `mask`, templates see secrets masked, so that none leaks through a harmless name.
        With `spelled`, numbers and booleans are the text that was written.
        """
        return _Evaluation(mask).variable(self, name, spelled)

    def is_decrypted(self, name: str) -> bool:
        """Whether a variable that the host has is, contains, or is made from a decrypted value."""
        evaluation = _Evaluation(mask=False)
        evaluation.variable(self, name, spelled=False)
        return evaluation.secrets_read > 0

    def render(self, name: str, source: str) -> object:
        return _Evaluation(mask=False).text(self, name, source)


class _LazyMapping(Mapping[str, object]):
    """A mapping whose values are computed when a template reads them."""

    def __init__(self, keys: Callable[[], Collection[str]], value: Callable[[str], object]) -> None:
        self._keys = keys
        self._value = value

    def __getitem__(self, key: str) -> object:
        return self._value(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys())

    def __len__(self) -> int:
        return len(self._keys())

    def __repr__(self) -> str:
        return repr(dict(self))


class _Evaluation:
    """The evaluation of one variable, with all the references that it follows."""

    def __init__(self, mask: bool) -> None:
        self._mask = mask
        self._stack: list[tuple[Variables, str]] = []
        self._cache: dict[tuple[str, str, bool], tuple[object, bool]] = {}  # with whether the value is secret
        self.secrets_read = 0

    def variable(self, owner: Variables, name: str, spelled: bool) -> object:
        var = owner.find(name)
        assert var is not None
        key = (owner.host, name, spelled)
        if key not in self._cache:
            secrets_before = self.secrets_read
            if (owner, name) in self._stack:
                chain = " > ".join([*(other for _, other in self._stack), name])
                raise self._error(f"refers to itself: {chain}", "Give one of these a plain value.")
            if len(self._stack) > limits.NESTING:
                raise self._error(f"is more than {limits.NESTING} references deep", "Shorten the chain.")
            self._stack.append((owner, name))
            try:
                value = self._expand(owner, var.text if spelled and var.text is not None else var.value, spelled)
                if value != var.value and _is_too_large(value):
                    raise self._error("is too large once its templates are evaluated", "Make it smaller.")
            except RecursionError:
                raise self._error("is nested too deep", "Flatten it.") from None
            finally:
                self._stack.pop()
            if var.is_secret and (self._mask or not _NEVER_SECRET.fullmatch(name)):
                value = self._secret(value)
            self._cache[key] = masked(name, value) if self._mask else value, self.secrets_read > secrets_before
        value, is_secret_value = self._cache[key]
        self.secrets_read += is_secret_value
        return value

    def _secret(self, value: object) -> object:
        self.secrets_read += 1
        if self._mask:
            return MASK
        SECRETS.add(value)
        return value

    def _decrypt(self, owner: Variables, value: Encrypted) -> object:
        try:
            text = owner.scope.project.vault.decrypt(value.text).decode()
        except VaultError as error:
            raise self._error(error.problem, error.fix) from None
        except UnicodeDecodeError:
            raise self._error("is not UTF-8 text once it is decrypted", "Encrypt binary data as a file.") from None
        return text if _NEVER_SECRET.fullmatch(self._stack[-1][1]) and not self._mask else self._secret(text)

    def text(self, owner: Variables, name: str, source: str) -> object:
        self._stack.append((owner, name))
        return self._expand(owner, source, spelled=True)

    def _expand(self, owner: Variables, value: object, spelled: bool) -> object:
        if isinstance(value, str):
            if not _TEMPLATE.search(value):
                return value
            secrets_before = self.secrets_read
            result = self._template(owner, value, spelled)
            if self.secrets_read > secrets_before and not self._mask:  # a filter may have changed the secret
                SECRETS.add(result, template=value)
            return result
        if isinstance(value, Encrypted):
            return self._decrypt(owner, value)
        if isinstance(value, Lazy):
            return value.read()
        if isinstance(value, dict):
            return {key: self._expand(owner, item, spelled=False) for key, item in value.items()}
        if isinstance(value, list):
            return [self._expand(owner, item, spelled=False) for item in value]
        if isinstance(value, Unsupported):
            raise self._error(value.cause, value.fix)
        return value.text if isinstance(value, Verbatim) else value

    def _template(self, owner: Variables, source: str, spelled: bool) -> object:
        reference = _REFERENCE.fullmatch(source)
        if reference and owner.find(reference[1]):
            return self.variable(owner, reference[1], spelled)
        from provision.config.inventory import templates

        try:
            return self._render(owner, source)
        except templates.TemplateError as error:
            # Braces inside a password are more likely part of it than a template, so quote none of it.
            holder, name = self._stack[-1]
            var = holder.find(name)
            may_be_secret = (is_secret(name) or bool(var and var.is_secret)) and not re.fullmatch(r"\{\{.*\}\}", source)
            cause = "has a template that cannot be evaluated"
            if not may_be_secret:
                cause += f": {error}"
            failure = self._error(cause, _TEMPLATE_FIX)
            if isinstance(error, templates.UndefinedError):
                vaults = ", ".join(owner.scope.encrypted)
                hint = f"It may be set in {vaults}, which Ansible Vault encrypts. {PASSWORD_FIX}"
                failure = _UndefinedError(failure.cause, hint if vaults else _TEMPLATE_FIX)
            failure.detail = "" if may_be_secret else str(error)
            raise failure from None

    def _render(self, owner: Variables, source: str) -> object:
        """A template that loops over all hosts would take quadratic time if each host evaluated it."""
        from provision.config.inventory import templates

        key = (source, self._mask)
        if key in owner.scope.common_results:
            result, is_secret_result = owner.scope.common_results[key]
            self.secrets_read += is_secret_result
            return result
        names = set()

        def find(name: str) -> object:
            names.add(name)
            return self._lookup(owner, name)

        secrets_before = self.secrets_read
        result = templates.render(source, find, os.environ, self._mask)
        if names and names <= {"groups", "hostvars"}:
            owner.scope.common_results[key] = result, self.secrets_read > secrets_before
        return result

    def _lookup(self, owner: Variables, name: str) -> object:
        """What a name means in one of this host's templates. Raises KeyError if it is not set."""
        scope = owner.scope
        match name:
            case "inventory_hostname":
                return owner.host
            case "inventory_hostname_short":
                return owner.host if re.fullmatch(r"[\d.]+", owner.host) else owner.host.partition(".")[0]
            case "inventory_file":
                return str(owner.file)
            case "inventory_dir":
                return str(owner.file.parent)
            case "group_names":
                return sorted(owner.groups)
            case "groups":
                return _LazyMapping(scope.groups.keys, scope.group_lists.__getitem__)
            case "hostvars":
                return _LazyMapping(scope.hosts.keys, lambda host: self._host_view(scope.hosts[host]))
        if owner.find(name) is None:
            raise KeyError(f"{name} is not set")
        try:
            return self.variable(owner, name, spelled=False)
        except _UndefinedError:
            raise KeyError(f"{name} ({owner.origin(name)}) needs a variable that is not set") from None

    def _host_view(self, owner: Variables) -> _LazyMapping:
        return _LazyMapping(owner.names, lambda name: self._lookup(owner, name))

    def _error(self, cause: str, fix: str) -> UnresolvedError:
        first, requested = self._stack[0]
        owner, name = self._stack[-1]
        subject = f"{name} of {owner.host}"
        if len(self._stack) > 1:
            subject += f", which {requested} ({first.origin(requested)}) needs,"
        return UnresolvedError(f"{owner.origin(name)}: {subject} {cause}", fix)


def has_template(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(has_template, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(_TEMPLATE.search(value))


def _is_too_large(value: object) -> bool:
    """References share their results, so a few lines can describe a value that no memory would hold."""
    budget, pending = limits.TEMPLATE_CHARS, [value]
    while pending and budget >= 0:
        item = pending.pop()
        if isinstance(item, str):
            budget -= len(item)
        elif isinstance(item, int):
            budget -= item.bit_length() ** 2 // 64
        elif isinstance(item, dict | list):
            budget -= 8 * len(item)
            pending.extend(item.values() if isinstance(item, dict) else item)
    return budget < 0
