"""The agent's main loop: answer the controller's requests until it disconnects, then leave nothing running."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from typing import cast

from provision.node.dispatch import Dispatcher, Handlers
from provision.node.link import Link
from provision.shared.errors import GpufabError
from provision.shared.protocol import frames

_PEER_TIMEOUT_SECONDS = 120


def enter(ssh_connection: str, purpose: str = "", job: str = "") -> None:
    """The entry point, both over SSH to serve requests and in a job's systemd units."""
    if purpose == "user":  # on a Slurm login node, where jobs inherit the login's environment and umask
        _serve(ssh_connection, is_peer=False)
        return
    os.chdir("/")
    os.umask(0o022)
    os.environ.update(
        PATH="/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", HOME="/root", LC_ALL="C.UTF-8"
    )
    os.environ.pop("LANGUAGE", None)
    if purpose == "keeper":
        from provision.node.jobs import supervisor

        supervisor.supervise(job)
    elif purpose == "usage-ledger":
        from provision.node.usage import service

        service.serve()
    elif job:
        from provision.node.jobs import coordinator_unit

        if purpose == "wake":
            coordinator_unit.wake_release(job)
        elif purpose == "standby":
            coordinator_unit.stand_by()
        elif purpose == "queue-watcher":
            coordinator_unit.watch_queue()
        else:
            coordinator_unit.coordinate(job)
    else:
        _serve(ssh_connection, is_peer=purpose == "peer")


def _serve(ssh_connection: str, is_peer: bool) -> None:
    link = Link(0, os.dup(1))
    os.dup2(2, 1)  # a stray print must not land between frames
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda *_: sys.exit(1))
    if is_peer:  # a coordinator that loses power never closes its connections
        link.expect_heartbeats(_PEER_TIMEOUT_SECONDS, lambda: None)
    link.start()
    with contextlib.ExitStack() as cleanup, contextlib.suppress(EOFError):
        dispatcher = Dispatcher(Handlers(link, ssh_connection, cleanup).factories())
        while True:
            request = link.receive()
            if isinstance(request, dict):  # bytes are the remainder of an upload that could not be written
                link.send_frame(_answer(dispatcher, cast(frames.Request, request)))


def _answer(dispatcher: Dispatcher, request: frames.Request) -> frames.Reply | frames.Error:
    try:
        return dispatcher.answer(request)
    except EOFError:
        raise
    except Exception:
        import traceback

        bug = GpufabError(f"gpufab's agent has a bug:\n{traceback.format_exc()}", "Please report this text.")
        return frames.encode_error(bug)
