"""Routing a request to the handler of its service. Only requests that the protocol declares are accepted."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Mapping

from provision.node.link import Link
from provision.shared import paths, protocol
from provision.shared.errors import GpufabError, UndeclaredRequest
from provision.shared.protocol import frames


class Dispatcher:
    """`factories` maps each service's name to a function that creates its handler, on first use."""

    def __init__(self, factories: Mapping[str, Callable[[], object]]) -> None:
        self._factories = factories
        self._handlers: dict[str, object] = {}

    def answer(self, request: frames.Request) -> frames.Reply | frames.Error:
        try:
            handle = self._find_method(request["service"], request["method"])
            return {"type": "reply", "value": handle(**request["arguments"])}
        except GpufabError as error:
            return frames.encode_error(error)
        except OSError as error:
            return frames.encode_error(GpufabError(str(error), "Fix this error on the node and run again."))

    def _find_method(self, service: str, method: str) -> Any:
        if service in self._factories and not method.startswith("_"):
            if service not in self._handlers:
                self._handlers[service] = self._factories[service]()
            handler = self._handlers[service]
            for base in type(handler).__mro__:
                if base.__module__.startswith(f"{protocol.__name__}.") and method in vars(base):
                    return getattr(handler, method)
        raise UndeclaredRequest(f"gpufab's agent has no request {service}.{method}", "Please report this text.")


class Handlers:
    """The handlers of a real node. Imports are late because a module is compiled each time an agent imports it."""

    def __init__(self, link: Link, ssh_connection: str, cleanup: contextlib.ExitStack) -> None:
        self._link = link
        self._ssh_connection = ssh_connection
        self._cleanup = cleanup

    def factories(self) -> dict[str, Callable[[], object]]:
        return {
            "Provisioning": self._provisioning,
            "Jobs": self._jobs,
            "Environments": self._environments,
            "Uploads": self._uploads,
            "OutputQueries": self._output_queries,
            "OutputTransfer": self._output_transfer,
            "OutputFiles": self._output_files,
            "Cluster": self._cluster,
            "Usage": self._usage,
            "Interactive": self._interactive,
            "Notifications": self._notifications,
            "Health": self._health,
            "Maintenance": self._maintenance,
            "Doctor": self._doctor,
            "Telemetry": self._telemetry,
            "Kubernetes": self._kubernetes,
            "SlurmJobs": self._slurm_jobs,
        }

    def _provisioning(self) -> object:
        from provision.node.provisioning import Requests

        return Requests(self._link, self._ssh_connection, self._cleanup)

    def _jobs(self) -> object:
        from provision.node.jobs.requests import Requests

        return Requests(self._link, self._ssh_connection)

    def _environments(self) -> object:
        from provision.node.jobs.environments import Requests

        return Requests(self._link)

    def _uploads(self) -> object:
        from provision.node.jobs.uploads import Requests

        return Requests(self._link)

    def _output_queries(self) -> object:
        from provision.node.jobs.outputs.queries import Requests

        return Requests(self._link)

    def _output_transfer(self) -> object:
        from provision.node.jobs.outputs.transfer import Requests

        return Requests(self._link)

    def _output_files(self) -> object:
        from provision.node.jobs.outputs.maintenance import Requests

        return Requests(self._link)

    def _cluster(self) -> object:
        from provision.node.cluster import Requests

        return Requests()

    def _usage(self) -> object:
        from provision.node.usage.requests import Requests

        return Requests()

    def _interactive(self) -> object:
        from provision.node.jobs.interactive import Requests

        return Requests()

    def _notifications(self) -> object:
        from provision.node.notifications.requests import Requests

        return Requests()

    def _health(self) -> object:
        from provision.node.health.requests import Requests

        return Requests()

    def _maintenance(self) -> object:
        from provision.node.maintenance.requests import Requests

        return Requests(self._link)

    def _doctor(self) -> object:
        from provision.node.health.examination import DoctorRequests

        return DoctorRequests(self._ssh_connection, self._cleanup)

    def _telemetry(self) -> object:
        from provision.node.health.telemetry import Requests

        return Requests()

    def _slurm_jobs(self) -> object:
        from provision.node.jobs.slurm.requests import Requests

        return Requests(self._link)

    def _kubernetes(self) -> object:
        from provision.node.kubernetes import kubectl

        return self._cleanup.enter_context(contextlib.closing(kubectl.as_user_of(paths.KUBERNETES_ADMIN)))
