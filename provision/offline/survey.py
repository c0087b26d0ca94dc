"""The facts of a cluster's nodes, gathered over SSH or read from a file made at an air-gapped site."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from provision.config.access import Access
from provision.config.facts.model import Facts
from provision.engine.context import RunContext
from provision.events import Emit
from provision.offline.records import read_record
from provision.shared import programs
from provision.shared.disk import record_text
from provision.shared.errors import GpufabError, InputError
from provision.shared.fan_out import on_each
from provision.shared.protocol.call import Call
from provision.shared.protocol.provisioning import Provisioning, RunSettings
from provision.ssh.fleet import Fleet

Survey = Mapping[str, Mapping[str, Any]]  # node -> its facts
_OMITTED_FACTS = ("interfaces", "networks", "ssh_address", "ssh_client", "boot_id")  # no package depends on them


def ask(fleet: Fleet, access: Access, emit: Emit) -> tuple[Survey, dict[str, GpufabError]]:
    """Return the facts of the nodes that answer, and the errors of the others. No node is changed."""
    connector = RunContext(fleet, access, [], emit).connector

    def facts(name: str) -> dict[str, Any]:
        run_options = RunSettings(check=True, force=False, diff=False, operator="", confirm_seconds=0)
        raw = fleet.open(connector, name).call(
            Call(Provisioning.facts, files=[], run_options=run_options, timeout=fleet.silence_timeout(name))
        )["facts"]
        return {key: value for key, value in raw.items() if key not in _OMITTED_FACTS}

    return on_each(fleet.settings, facts)


def save(survey: Survey, path: Path) -> None:
    try:
        if path.exists():
            load(path)
    except InputError:
        raise InputError(f"{path} exists, and is not a survey", "Give another name.") from None
    try:
        path.write_text(record_text({"nodes": survey}), "utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}", "Give another name.") from None


def load(path: Path) -> Survey:
    fix = "Make the file with `gpufab bundle --survey FILE`, where the nodes can be reached."
    try:
        nodes = {str(name): dict(facts) for name, facts in read_record(path.read_bytes(), path)["nodes"].items()}
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}", fix) from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{path} is not a complete survey", fix) from None
    return nodes


def as_blank(surveyed: Mapping[str, Any], fallback: Facts) -> Facts:
    """Return the node's facts as they would be after a reinstall, so that the bundle can rebuild it too.

    Facts that the survey lacks, because it is from an earlier release or the node was down, come from `fallback`.
    """
    defaults = dataclasses.asdict(fallback)
    blank = {"dockerd": "", "installed_by_gpufab": [], "interfaces": {}, "networks": {}, "slurm_install": {}}
    blank["missing_programs"] = list(programs.PACKAGES)
    try:
        for name in surveyed.keys() & defaults.keys():
            if isinstance(defaults[name], str) != isinstance(surveyed[name], str):
                raise TypeError(name)
        return Facts.parse({name: surveyed.get(name, value) for name, value in defaults.items()} | blank)
    except TypeError as error:
        raise InputError(f"the survey is damaged: {error}", "Make it again with `gpufab bundle --survey`.") from None
