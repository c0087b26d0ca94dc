"""A host's settings: its inventory variables over the documented defaults, checked as they are read."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml

from provision.config import schema, shipped, vault, yaml_tree
from provision.config.inventory import Host, Inventory, empty_host
from provision.config.secrets import SECRETS
from provision.shared.errors import InputError
from provision.shared.text import did_you_mean

T = TypeVar("T")

CORE = Path(__file__).parent  # holds the defaults.yml of the settings that belong to no role
_CONNECTION_NAMES = (
    "ansible_host",
    "ansible_port",
    "ansible_user",
    "ansible_password",
    "ansible_become_password",
    "ansible_ssh_private_key_file",
    "ansible_python_interpreter",
)
_ALIASES = ("ansible_become_pass", "ansible_private_key_file", "ansible_ssh_password")
# Job records and images carry these. The policy's settings are checked as it is built.
_IN_JOB_RECORDS = ("train_script", "train_requirements", "train_on_end", "train_image")


def read_yaml(path: Path) -> Any:
    return yaml.load(path.read_bytes(), yaml_tree.LOADER)


def read_defaults(directory: Path) -> dict[str, Any]:
    path = directory / "defaults.yml"
    try:
        return dict(read_yaml(path) or {}) if path.exists() else {}
    except (OSError, yaml.YAMLError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a YAML mapping: {error}", "Write one `name: default` per line.") from None


def shipped_defaults() -> dict[str, Any]:
    directories = [CORE, *sorted(path.parent for path in shipped.ROLES.glob("*/defaults.yml"))]
    return {name: value for directory in directories for name, value in read_defaults(directory).items()}


def role_directories(directory: Path) -> dict[str, Path]:
    """Each role's directory by name. Ansible's roles may be beside gpufab's, which are those with an __init__.py."""
    return {path.parent.name: path.parent for path in sorted(directory.glob("*/__init__.py"))}


def project_defaults(inventory_directory: Path) -> dict[str, Any]:
    """The shipped defaults plus those of the user's own roles, which may override a built-in role's."""
    defaults = shipped_defaults()
    for directory in role_directories(inventory_directory / "roles").values():
        defaults |= read_defaults(directory)
    return defaults


class Settings:
    def __init__(self, host: Host, defaults: Mapping[str, Any], directory: Path) -> None:
        self._host = host
        self._defaults = defaults
        self._directory = directory
        self._overrides: Mapping[str, Any] = {}
        self._text_cache: dict[str, str] = {}  # each node's plan reads some settings of every other node

    def with_values(self, values: Mapping[str, Any]) -> "Settings":
        """These settings under the policy's `values`, which are plain data and never templates."""
        settings = Settings(self._host, self._defaults, self._directory)
        settings._overrides = values
        return settings

    def without_host(self) -> "Settings":
        """The defaults alone."""
        return Settings(empty_host(), self._defaults, self._directory)

    def is_set(self, name: str) -> bool:
        """Whether the inventory gives it a value."""
        return self._host.get(name) is not None

    def value(self, name: str) -> Any:
        if name in self._overrides:
            return self._overrides[name]
        value = self._host.get(name)
        return self._defaults.get(name) if value is None else value

    def refuse_decrypted(self, name: str, holder: str) -> None:
        """Reject a value from Ansible Vault in a setting that `holder`, which is not secret, would carry."""
        if self.value(name) and self._host.is_decrypted(name):
            problem = f"comes from Ansible Vault, but {holder} would show it to the cluster's users"
            raise self.error(name, problem, "Set it in a file that is not encrypted, without any secret in it.")

    def where(self, name: str) -> str:
        """The start of a message about a setting."""
        return f"{self._host.origin(name)}: {name}: "

    def error(self, name: str, problem: str, fix: str) -> InputError:
        return InputError(f"{self._host.origin(name)}: {name} {problem}", fix)

    def item_error(self, name: str, index: int, problem: str, fix: str) -> InputError:
        """An error at the line of one item of a list or mapping."""
        return InputError(f"{self._host.origin(name, index)}: {name} {problem}", fix)

    def entries(self, name: str, key: str, fields: Mapping[str, Any] | None = None) -> list["Entry"]:
        """A list of mappings, each identified by the field `key`. An item that is plain text is that field alone.

        `fields` gives the other fields with their defaults. If it is given, any other field is rejected.
        """
        items = self.value(name) or []
        if not isinstance(items, list):
            raise self.error(name, "must be a list", f"Start each entry with `- {key}: ...`.")
        entries: dict[str, Entry] = {}
        for index, item in enumerate(items):
            values = {key: item} if isinstance(item, str) else item
            if not isinstance(values, dict) or not isinstance(values.get(key), str) or not values[key].strip():
                raise self.item_error(name, index, f"has an entry without a {key}", f"Give it `{key}: ...`, as text.")
            entry = Entry(self, name, index, values[key], values, fields or {})
            if fields is not None:
                entry.refuse_other_fields([key, *fields])
            if entries.setdefault(values[key].strip().rstrip("/"), entry) is not entry:
                raise entry.error(key, "is listed twice", "Keep one of the entries.")
        return list(entries.values())

    def text(self, name: str, choices: Sequence[str] = ()) -> str:
        if (text := self._text_cache.get(name)) is None:
            text = self._text_cache[name] = self._parse(name, schema.text, self.value(name))
        return self._parse(name, schema.one_of(*choices), text) if choices else text

    def number(self, name: str, least: int = 0, most: int = 1_000_000) -> int:
        return self._parse(name, schema.whole_number(least, most), str(self.value(name)))

    def duration(self, name: str) -> int:
        """In seconds, and 0 if it is not set."""
        return self._parse(name, schema.duration(), self.text(name) or "0")

    def port(self, name: str) -> int:
        return self._parse(name, schema.port, str(self.value(name)))

    def flag(self, name: str) -> bool:
        return self._parse(name, schema.boolean, str(self.value(name)))

    def words(self, name: str) -> list[str]:
        """A list, which may also be written with commas."""
        return self._parse(name, schema.words, self.value(name))

    def mapping(self, name: str) -> dict[str, Any]:
        return self._parse(name, schema.mapping, self.value(name))

    def node_path(self, name: str) -> str:
        return self._parse(name, schema.absolute_path(normalize=False), self.text(name))

    def _parse(self, name: str, parse: Callable[[Any], T], value: object) -> T:
        try:
            return parse(value)
        except schema.Invalid as error:
            is_shown = error.value is not None and not self._host.is_decrypted(name)
            problem = f"is {error.value!r}, which {error.problem}" if is_shown else error.problem
            raise self.error(name, problem, error.fix) from None

    def local_path(self, text: str) -> Path:
        """A path on the controller, relative to the inventory unless it exists only in the working directory."""
        path = Path(os.path.expanduser(text))
        beside_inventory = self._directory / path
        if os.path.exists(path) and not os.path.exists(beside_inventory):
            return path.absolute()
        return beside_inventory

    def decrypt(self, name: str, data: bytes) -> bytes | None:
        """The content of the file that `name` names, if Ansible Vault encrypts it."""
        if not data.startswith(vault.HEADER.encode()):
            return None
        try:
            return self._host.decrypt(data.decode(errors="replace"))
        except vault.VaultError as error:
            raise self.error(name, error.problem, error.fix) from None

    def check_types(self) -> None:
        """Reject a value whose type differs from its default's. This runs before any connection is made."""
        readers = {bool: self.flag, int: self.number, str: self.text, list: self.words, dict: self.mapping}
        for name in filter(self._host.has, self._defaults):  # an Ansible project may have thousands of others
            if reader := readers.get(type(self._defaults[name])):
                reader(name)  # type: ignore[operator]
        if self.value("slots") is not None:
            self.number("slots", most=4096)
        for name in _IN_JOB_RECORDS:
            self.refuse_decrypted(name, "the records of jobs and images")


def default_settings() -> Settings:
    """The shipped defaults alone, for a command that does not need an inventory."""
    return Settings(empty_host(), shipped_defaults(), Path.cwd())


class Entry(Settings):
    """One entry of a list. Its fields are read like settings, and an error has the entry's own line."""

    def __init__(
        self,
        parent: Settings,
        name: str,
        index: int,
        title: str,
        values: Mapping[str, Any],
        defaults: Mapping[str, Any],
    ) -> None:
        super().__init__(parent._host, defaults, parent._directory)
        self._name = name
        self._index = index
        self._title = title
        self._values = values

    def value(self, name: str) -> Any:
        value = self._values.get(name)
        return self._defaults.get(name) if value is None else value

    def where(self, name: str) -> str:
        return f"{self._host.origin(self._name, self._index)}: {self._name}: {self._title[:80]!r}: {name} "

    def error(self, name: str, problem: str, fix: str) -> InputError:
        return InputError(self.where(name) + problem, fix)

    def refuse_other_fields(self, known: Sequence[str]) -> None:
        for field in map(str, self._values):
            if field not in known:
                fix = did_you_mean(field, known) or f"The fields are: {', '.join(known)}."
                raise self.error(field, "is not a field", fix)

    def is_decrypted(self, text: str) -> bool:
        """Whether a field's value, or a result of `render`, comes from Ansible Vault in whole or in part."""
        return SECRETS.includes(text)

    def render(self, template: str) -> object:
        """Evaluate Jinja text with the host's variables, as a value in the inventory is."""
        return self._host.render(self._name, template)


def misspelling_warnings(inventory: Inventory, known: Iterable[str]) -> Iterator[str]:
    """Warnings for variables that look like misspelled settings. Variables meant for other tools get no warning."""
    names = [*known, *_CONNECTION_NAMES]
    correct = {*names, *_ALIASES}
    for name, host in inventory.variable_names():
        if name not in correct and (suggestion := did_you_mean(name, names, cutoff=0.88)):
            yield f"{host.origin(name)}: {name} is not a setting. {suggestion}"
