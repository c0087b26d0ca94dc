"""What an admin can ask of this node about its quarantines, and about the drains of other nodes."""

from __future__ import annotations

import time
from typing import Any

from provision.node import schedulers
from provision.node.health import drain_orders, release
from provision.shared.protocol.health import Health, Released


class Requests(Health):
    def release(self, accept: bool, seconds: float) -> Released:
        released = release.by_admin(accept, seconds)
        schedulers.synchronize()
        return released

    def hold_drain_order(self, node: str, order: dict[str, Any]) -> None:
        drain_orders.hold(node, order)

    def clock(self) -> float:
        return time.time()
