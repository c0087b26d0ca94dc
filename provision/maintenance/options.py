"""What the operator has asked of `upgrade` or `reboot`."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Options:
    with_packages: bool  # `upgrade`, and not `reboot`
    limit: str | None = None
    serial: int | None = None  # nodes in a batch. Without it, driver_reboot_batch
    check: bool = False
    move: bool = False
    force: bool = False
    timeout: int | None = None  # of each wait for jobs
    abort: bool = False
