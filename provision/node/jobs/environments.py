"""The Python environments that --requirements builds on top of an image, once for each user, content and image.

/var/cache/gpufab/USER/environments/KEY/venv/        the user's; read-only in jobs
/var/cache/gpufab/USER/environments/KEY/ready.json   written last, and again by each job that asks for it
"""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from provision.node.link import Link
from provision.shared.errors import BadRequirements, GpufabError
from provision.shared.jobs import stored
from provision.shared.jobs.cache_layout import environment_directory, environment_key
from provision.shared.jobs.spec import Spec
from provision.shared.protocol.call import Ask, Call, Json
from provision.shared.protocol.environments import Environments


def lacking(ask: Ask, spec: Spec, nodes: Sequence[str]) -> list[str]:
    """Those of `nodes` that have yet to install the job's requirements."""
    if not spec.requirements:
        return []
    installed = _find(ask, spec, nodes)
    return [name for name in nodes if name not in installed]


def _find(ask: Ask, spec: Spec, nodes: Sequence[str]) -> dict[str, Mapping[str, Any]]:
    def request(name: str) -> Call[Json]:
        return Call(Environments.find, user=spec.hosts[name].user, name=environment_key(spec), job=spec.id)

    replies, _ = ask(nodes, request)
    return {name: reply for name, reply in replies.items() if reply}


def install(ask: Ask, spec: Spec, nodes: Sequence[str], secrets: Mapping[str, str]) -> dict[str, GpufabError]:
    """Returns the errors of the nodes to exclude. Raises BadRequirements if the install would fail on any node."""
    # A spare that installs weeks later must get the versions that the job's other nodes have.
    elsewhere = _find(ask, spec, [name for name in spec.candidates if name not in nodes])
    pins = min(elsewhere.values(), key=lambda record: record["built"])["pins"] if elsewhere else ""
    needed = {name: secrets[name] for name in spec.requirements_secrets}

    def request(name: str) -> Call[None]:
        return Call(Environments.build, spec=stored.dump(spec), node=name, pins=pins, secrets=needed)

    replies, errors = ask(nodes, request)
    refusals = [error for error in errors.values() if isinstance(error, BadRequirements)]
    if refusals and not replies:
        raise refusals[0]
    return errors


class Requests(Environments):
    """Imports are late because every coordinator needs this module, and few jobs have requirements."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def find(self, user: str, name: str, job: str) -> dict[str, Any]:
        from provision.node.jobs import environment_store

        return environment_store.reserve(environment_directory(user, name), job)

    def build(self, spec: Mapping[str, Any], node: str, pins: str, secrets: Mapping[str, str]) -> None:
        from provision.node.jobs import environment_build

        parsed = Spec.parse(spec)
        directory = environment_directory(parsed.hosts[node].user, environment_key(parsed))
        environment_build.build(self._link, parsed, node, directory, pins, secrets)

    def prune(self, user: str | None, days: int, check: bool) -> list[dict[str, Any]]:
        from provision.node.jobs import cache_pruning

        return cache_pruning.prune(user, days, check)
