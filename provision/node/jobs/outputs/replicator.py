"""Keeping a replica of a running job's outputs on another node. It runs in a thread of the job's coordinator."""

from __future__ import annotations

import threading
import time
from typing import Any, Callable, Mapping, NamedTuple, Sequence

from provision.node.jobs.outputs.carry import Carried, output_of
from provision.node.jobs.outputs.quiet import MIN_QUIET_SECONDS, Observation, QuietTimer
from provision.node.jobs.peers import LeadershipLost
from provision.shared.errors import GpufabError
from provision.shared.jobs.outputs import locate, versions
from provision.shared.jobs.outputs.locate import NodeFailure
from provision.shared.jobs.outputs.versions import FILE, Manifest, Merged
from provision.shared.jobs.record import Record, Replica
from provision.shared.protocol.call import Ask, Call
from provision.shared.protocol.outputs import OutputActivity, OutputQueries, OutputTransfer
from provision.shared.text import format_duration

_COPY_AFTER_SECONDS = 2  # quiet seconds after which files are copied, in the hope that the save is finished
_CPU_SHARE = 0.01  # of one core, for looking at the files
_LOG_REFRESH_SECONDS = 300
_BEHIND_SECONDS = 60  # beyond the quiet time
_RETRY_SECONDS = 20
_LOG_ADVICE = "If that is not a checkpoint, add it to train_log_patterns."


class _Capture(NamedTuple):
    """The files of all copies at one moment."""

    key: Sequence[str]
    merged: Merged
    logs: Sequence[str]
    taken: float


class Replicator:
    """`spares` are the nodes outside the attempt that may keep the replica, the best first."""

    def __init__(
        self,
        ask: Ask,
        record: Record,
        carried: Carried,
        spares: Sequence[str],
        publish: Callable[[], object],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._ask = ask
        self._record = record
        self._carried = carried
        self._publish = publish
        self._clock = clock
        self._spec = record.spec
        self._output = output_of(record)
        self._entry = carried.entry
        self._readers = {number: nodes[0] for number, nodes in enumerate(self._entry.copies)}
        self._spares = list(spares)
        self._targets: list[str] = []
        self._failed_at: dict[str, float] = {}
        self._timer = QuietTimer(self._spec.replica_quiet_seconds, clock())
        untouched = [""] * len(self._readers)
        self._stored_key: Sequence[str] | None = untouched if self._entry.began_empty else None  # the replica's key
        self._trusted_key = untouched if carried.is_from_replica else None
        self._copied_key: Sequence[str] | None = None
        self._began = clock()
        self._committed_at = self._retry_at = 0.0
        self._pending_since: float | None = None
        self._delay_reason = ""

    def run(self, done: threading.Event) -> None:
        pause = 0.0
        while not done.wait(pause):
            pause = self.step()

    def step(self) -> float:
        """Look once, and do what is due. Returns the seconds until the next look."""
        replies: Mapping[str, OutputActivity] = {}
        try:
            replies = self._watch(in_full=False)
            self._report_if_behind()  # only while all nodes answer: the restart reports a lost node
            self._replicate_if_due(replies)
        except NodeFailure as error:
            self._delay_reason = error.cause
            self._copied_key = None
            if error.node in self._targets and replies:
                self._failed_at[error.node] = self._clock()
                self._targets = []
                self._retry_at = self._clock() + min(_RETRY_SECONDS, self._spec.replica_quiet_seconds)
        except LeadershipLost:
            raise
        except Exception as error:  # the job must continue, but its owner must know
            self._delay_reason = f"gpufab has a bug: {error!r}"
            self._pending_since = self._pending_since or self._clock()
        return max([MIN_QUIET_SECONDS, *(reply["cpu_seconds"] / _CPU_SHARE for reply in replies.values())])

    def _watch(self, in_full: bool) -> dict[str, Any]:
        spec, nodes = self._spec, self._record.attempts[-1].nodes

        def request(name: str) -> Call[OutputActivity]:
            mounted_at = f"{spec.hosts[name].workspace_mount}/outputs/{spec.output}"
            return Call(
                OutputQueries.watch,
                **self._output.on(name),
                job=spec.id,
                mounted_at=mounted_at,
                patterns=spec.log_patterns,
                quiet=spec.replica_quiet_seconds,
                in_full=in_full,
            )

        asked = self._clock()
        replies, errors = self._ask(nodes, request)
        if errors:
            self._timer.interrupt("a node gives no answer", self._clock())
            locate.raise_first(errors)
        problems = [f"{reply['problem']} on {name}" for name, reply in replies.items() if reply["problem"]]
        observation = Observation(
            [replies[name]["key"] for name in self._readers.values()],
            problems[0] if problems else "",
            frozenset((name, pid) for name, reply in replies.items() for pid in reply["ranks"]),
            sum(reply["files"] for reply in replies.values()),
            sum(reply["printed"] for reply in replies.values()),
        )
        self._timer.observe(observation, self._clock())
        if self._clock() - asked > 3 + 10 * max(reply["cpu_seconds"] for reply in replies.values()):
            self._timer.interrupt("a node is slow to answer", self._clock())  # it may have been frozen in mid-save
        return replies

    def _replicate_if_due(self, replies: Mapping[str, OutputActivity]) -> None:
        now = self._clock()
        key = self._key(replies)
        quiet = self._timer.seconds(now)
        required = self._timer.required(now)
        if key == self._stored_key:
            self._pending_since = None
            has_results = bool(self._committed_at) or not all(reply["is_idle"] for reply in replies.values())
            is_due = has_results and now - (self._committed_at or self._began) > _LOG_REFRESH_SECONDS
        else:
            self._pending_since = self._pending_since or now
            is_due = now - self._committed_at >= self._spec.replica_quiet_seconds / 2 or not self._committed_at
        newest = next((reply["newest"] for reply in replies.values() if reply["newest"]), "")
        if self._timer.problem or quiet < required:
            self._delay_reason = self._timer.problem or f"{newest} keeps changing. {_LOG_ADVICE}"
        # A node counts as one that saves nothing only once it has taken no part in a whole save.
        trusted = replies if quiet >= _COPY_AFTER_SECONDS and any(key) else self._record.attempts[-1].idle
        self._note_idle([name for name in trusted if replies[name]["is_idle"]])
        if not is_due or self._timer.problem or now < self._retry_at:
            return
        if quiet >= required or key == self._trusted_key:
            self._copy_and_commit(key)
        elif quiet >= _COPY_AFTER_SECONDS and self._copied_key != key and (capture := self._capture(key)):
            checkpoints = {path: variants for path, variants in capture.merged.items() if path not in capture.logs}
            self._copy(capture._replace(merged=checkpoints))

    def _key(self, replies: Mapping[str, OutputActivity]) -> list[str]:
        return [replies[name]["key"] for name in self._readers.values()]

    def _capture(self, key: Sequence[str]) -> _Capture | None:
        """None if the files are no longer as `key` says."""
        replies = self._watch(in_full=True)
        if self._key(replies) != key or self._timer.problem:
            return None
        logs = sorted({path for reply in replies.values() for path in reply["logs"]})
        return _Capture(key, versions.merge(self._manifests(replies)), logs, self._clock())

    def _manifests(self, replies: Mapping[str, OutputActivity]) -> dict[int, Manifest]:
        return {number: Manifest.parse(replies[name]["manifest"]) for number, name in self._readers.items()}

    def _copy_and_commit(self, key: Sequence[str]) -> None:
        was_copied = self._copied_key == key
        capture = self._capture(key)
        if not capture or not self._copy(capture) or not (was_copied or self._is_unchanged(capture)):
            return
        age = self._clock() - capture.taken
        checkpoints = [self._entry.epoch, *key]
        generation = {"entry": self._entry.raw(), "merged": capture.merged, "checkpoints": checkpoints, "age": age}

        def commit(name: str) -> Call[None]:
            return Call(
                OutputTransfer.commit,
                **self._output.on(name),
                job=self._spec.id,
                term=self._record.term,
                generation=generation,
                logs=capture.logs,
            )

        locate.ask_all(self._ask, self._targets, commit)
        self._stored_key = key
        self._committed_at = self._clock()
        self._pending_since = None
        self._announce(Replica(self._entry.epoch, time.time() - age, self._targets))

    def _copy(self, capture: _Capture) -> bool:
        """False if the job has changed a file meanwhile."""
        if not self._targets:
            self._targets = self._choose_targets()
        if not set(self._targets) <= set(self._record.replica_nodes):
            self._record.replica_nodes = sorted({*self._record.replica_nodes, *self._targets})
            self._publish()

        def request(name: str) -> Call[None]:
            sources = locate.sources_for(name, self._output, self._readers, self._carried.accounts)
            return Call(
                OutputTransfer.replicate,
                **self._output.on(name),
                merged=capture.merged,
                logs=capture.logs,
                sources=sources,
            )

        _, errors = self._ask(self._targets, request)
        if errors and not self._is_unchanged(capture):
            return False
        locate.raise_first(errors)
        self._copied_key = capture.key
        return True

    def _is_unchanged(self, capture: _Capture) -> bool:
        """Whether every checkpoint file of the capture is still there as it was, and so was copied whole."""
        manifests = self._manifests(self._watch(in_full=True))
        present = {version.id for manifest in manifests.values() for version in manifest.files.values()}
        logs = set(capture.logs)
        variants = [
            variant for path, path_variants in capture.merged.items() if path not in logs for variant in path_variants
        ]
        return all(variant.version.id in present for variant in variants if variant.version.kind == FILE)

    def _choose_targets(self) -> list[str]:
        """One node outside the job, or else two of its own: the death of any one node then leaves a whole replica."""
        by_last_failure = {name: self._failed_at.get(name, 0) for name in (*self._spares, *self._readers.values())}
        last_first = list(reversed(self._readers.values()))
        own = sorted(last_first, key=by_last_failure.__getitem__)[:2]
        options = [[name] for name in self._spares]
        if len(own) == 2:
            options.append(own)
        options.sort(key=lambda names: max(by_last_failure[name] for name in names))
        for names in options:
            if names is own or self._has_separate_storage(names[0]):
                return names
        raise NodeFailure(self._readers[0], GpufabError("no node with separate storage answers"))

    def _has_separate_storage(self, name: str) -> bool:
        try:
            opened = locate.open_on(self._ask, self._output, [name, *self._readers.values()])
        except NodeFailure:
            self._failed_at[name] = self._clock()
            return False
        return locate.storage_groups(opened)[0] == [name]

    def _note_idle(self, idle: Sequence[str]) -> None:
        attempt = self._record.attempts[-1]
        if list(attempt.idle) != list(idle):
            attempt.idle = idle
            self._publish()

    def _announce(self, replica: Replica) -> None:
        record = self._record
        if record.replica_problem:
            record.add_message(f"The replica on {', '.join(replica.nodes)} is up to date again.")
        record.replica = replica
        record.replica_problem = ""
        self._publish()
        former = [name for name in record.replica_nodes if name not in replica.nodes]
        dropped, _ = self._ask(former, lambda node: Call(OutputQueries.drop_replica, **self._output.on(node)))
        record.replica_nodes = [name for name in record.replica_nodes if name not in dropped]

    def _report_if_behind(self) -> None:
        record, now = self._record, self._clock()
        if self._pending_since is None or record.replica_problem:
            return
        waited = now - self._pending_since
        if waited > self._spec.replica_quiet_seconds + _BEHIND_SECONDS or self._all_have_failed():
            record.replica_problem = self._delay_reason
            behind = format_duration(waited)
            record.add_message(f"The replica of the outputs is {behind} behind: {self._delay_reason}", warning=True)
            self._publish()

    def _all_have_failed(self) -> bool:
        since = self._pending_since or 0
        failed = {name for name, when in self._failed_at.items() if when >= since}
        has_own = len(self._readers) > 1 and failed.isdisjoint(self._readers.values())
        return bool(failed) and failed >= set(self._spares) and not has_own
