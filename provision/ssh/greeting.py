"""The first login to each node, which may read its stamp. It runs in the background, and the command reuses it."""

import threading
import time
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from provision.config.stamps import Stamp
from provision.shared.errors import GpufabError, InputError
from provision.shared.protocol.call import Call
from provision.shared.protocol.cluster import Cluster

if TYPE_CHECKING:
    from provision.ssh import Session

_FRESH_SECONDS = 15  # after this, a failed login says too little about the node
_POLL_SECONDS = 0.01


class Greeting:
    def __init__(self, log_in: Callable[[], "Session"], reads_stamp: bool = True) -> None:
        self._reads_stamp = reads_stamp
        self.stamp: Stamp | None = None
        self.error: Exception | None = None
        self.session: Session | None = None
        self.started = time.monotonic()
        self.ended: float | None = None
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, args=(log_in,), daemon=True)
        self._thread.start()

    def _run(self, log_in: Callable[[], "Session"]) -> None:
        try:
            self.session = log_in()
            if self._reads_stamp and not self._is_closed:
                self.stamp = Stamp.parse(self.session.call(Call(Cluster.stamp)))
        except Exception as error:  # `take` raises it in the command's own thread
            self.error = error
        if self.error or self._is_closed:
            self.close()
        self.ended = time.monotonic()

    def take(self) -> "Session | None":
        """Wait for the session, or raise what the login raised, so that a dead node costs its timeout only once."""
        self._thread.join()
        if self.error and time.monotonic() - (self.ended or 0) < _FRESH_SECONDS:
            raise self.error
        return None if self._is_closed else self.session

    def close(self) -> None:
        self._is_closed = True
        if self.session:
            self.session.close()


def wait(greetings: Collection[Greeting], grace: float, limit: float | None = None) -> None:
    """Wait for most nodes, and `grace` seconds for each further answer. With a `limit`, one node is enough.

    A command that needs only some nodes is then not held up by a dead one, and no single node decides the policy.
    """
    began = time.monotonic()
    while any(greeting.ended is None for greeting in greetings):
        now = time.monotonic()
        answers = [(greeting.ended, greeting.started) for greeting in greetings if greeting.ended and greeting.stamp]
        if limit is not None and now - began > limit:
            break
        if answers and (limit is not None or 2 * len(answers) > len(greetings)):
            # Healthy nodes answer at about the same time, however slow the link or large the cluster.
            quickest = min(ended - started for ended, started in answers)
            if now > max(began, max(answers)[0]) + max(grace, quickest):
                break
        time.sleep(_POLL_SECONDS)
    for greeting in greetings:
        error = greeting.error
        if error and (isinstance(error, InputError) or not isinstance(error, GpufabError)):
            raise error
