"""Starting and ending a unit that serves all jobs of one release: the standby, or the queue watcher."""

from __future__ import annotations

import contextlib
from typing import Callable, Iterator

from provision.node.jobs import units
from provision.node.jobs.local_node import LocalNode


def _leaving_file(kind: str, node: LocalNode) -> str:
    """It exists once the unit has decided to exit, and so will not see a new job."""
    return f"{units.runtime_directory(kind, node.agent_id())}/leaving.json"


@contextlib.contextmanager
def running(kind: str, node: LocalNode) -> Iterator[None]:
    """Start the unit if need be. It does not exit during the block, which can therefore give it a job."""
    agent = node.agent_id()
    with node.lock(kind):
        if node.exists(_leaving_file(kind, node)):
            node.stop_unit(kind, agent)
        if not node.is_unit_up(kind, agent):
            node.start_unit(kind, agent, ["Restart=on-failure", "RestartSec=3"])
        yield


def may_leave(kind: str, node: LocalNode, find_jobs: Callable[[], object]) -> bool:
    """If so, the unit must exit."""
    with node.lock(kind):
        if find_jobs():
            return False
        node.write_record(_leaving_file(kind, node), {})
        return True
