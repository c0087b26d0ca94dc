"""Applying a plan's changes to the package sources to a private copy of them."""

from __future__ import annotations

import re

from provision.node.machine import Machine
from provision.node.resources.base import Resource
from provision.node.resources.repositories import DistributionMirror, Repository
from provision.node.resources.text_file import TextFile
from provision.node.sources import scratch
from provision.node.system.packager import Packager
from provision.shared import disk


def _is_packager_setting(packager: Packager, resource: Resource) -> bool:
    return isinstance(resource, TextFile) and resource.path.startswith(packager.SETTINGS)


def apply(machine: Machine, packager: Packager, resource: Resource) -> None:
    """Raises the error that the real change would raise."""
    if isinstance(resource, TextFile) and _is_packager_setting(packager, resource):
        text = resource.edit(disk.read(packager.scratch + resource.path))
        if text:
            text = re.sub(r"(?i)(signed-by[=:]\s*)(?=/etc/apt/)", rf"\1{packager.scratch}", text)
        mode = 0o600 if getattr(resource, "secret", False) else 0o644
        scratch.put(packager, {resource.path: text}, mode)
    elif isinstance(resource, DistributionMirror):
        changed = {path: new for path, (_, new) in resource.changes().items()}
        scratch.put(packager, changed)
        resource.require_usable(packager, list(changed), machine.say)
    elif isinstance(resource, Repository):
        if resource.is_listed_by_others(machine):
            scratch.put(packager, {resource.path: None})
        elif resource.read(machine):
            scratch.put(packager, {resource.path: resource.entry(packager.scratch)})
            scratch.put(packager, {resource.key_path: resource.fetch_key()})
            problem = packager.source_problem(resource.path, machine.say)
            if problem:
                raise resource.unusable(problem.replace(packager.scratch, ""))
