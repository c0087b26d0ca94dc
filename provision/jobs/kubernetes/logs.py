"""Reading the logs of a job's pods: each line once, also across broken streams and restarts."""

import collections
import contextlib
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from provision.jobs.events import Log
from provision.jobs.kubernetes.client import Client
from provision.jobs.kubernetes.status import JobStatus, Pod
from provision.jobs.labelled_logs import as_events
from provision.shared.disk import record_text
from provision.shared.errors import GpufabError
from provision.shared.kubernetes_jobs import owned_config_map

TAIL_LINES = 2000  # lines of a pod that are read where only its end matters
_KEPT_BYTES = 500_000  # of all deleted pods together; a ConfigMap holds 1 MiB
_STAMPED = re.compile(r"(\d{4}-\d\d-\d\dT[\d:.]+)(Z|[+-][\d:]+) ?(.*)", re.DOTALL)


@dataclass
class Tail:
    pod: Pod
    stream: str = ""  # the key of the open stream
    is_last_stream: bool = False  # the pod had ended before it began
    is_done: bool = False
    problem: str = ""  # kubectl's error, in place of the log
    stamp: str = ""  # of the latest line, and its time zone
    zone: str = ""
    at_stamp: int = 0  # how many lines have had that timestamp
    repeats: int = 0  # how many of those the open stream has yet to repeat
    lines: collections.deque[str] = field(default_factory=lambda: collections.deque(maxlen=TAIL_LINES))

    def take(self, raw: str) -> str | None:
        """A line's text, unless it has been seen."""
        match = _STAMPED.match(raw)
        if not match:
            self.problem = raw
            return None
        stamp, self.zone, text = match.groups()
        if self.repeats and stamp <= self.stamp:
            if stamp == self.stamp:
                self.repeats -= 1
            return None
        self.repeats = 0
        self.at_stamp = self.at_stamp + 1 if stamp == self.stamp else 1
        self.stamp = stamp
        self.lines.append(text)
        return text


class Reader:
    def __init__(self, client: Client, tail_only: bool = False) -> None:
        self.tails: dict[str, Tail] = {}
        self.first_lines = TAIL_LINES if tail_only else None  # of a log's lines so far, how many are read
        self._client = client
        self._serial = itertools.count()

    def attach(self, job: JobStatus, follow: bool = True) -> None:
        """Open a stream for each pod that has none. Without `follow`, that is its last."""
        pods = {pod.raw["metadata"]["uid"]: pod for pod in job.pods if pod.has_started}
        for uid, pod in pods.items():
            tail = self.tails.setdefault(uid, Tail(pod))
            tail.pod = pod
            if pod.is_cut_off:
                tail.problem = "its node does not answer"
            elif not (tail.stream or tail.is_done):
                tail.is_last_stream = pod.has_ended or not follow
                tail.repeats = tail.at_stamp
                tail.problem = ""
                key = f"{uid} {next(self._serial)}"
                self._client.stream(key, "logs", pod.name, job.namespace_flag, *self._flags(tail))
                tail.stream = key
        for uid in self.tails.keys() - pods.keys():
            self.tails[uid].is_last_stream = True
            self.tails[uid].is_done |= not self.tails[uid].stream

    def _flags(self, tail: Tail) -> list[str]:
        flags = [f"--container={tail.pod.container}", "--timestamps"]
        if tail.stamp:
            flags.append(f"--since-time={tail.stamp[:19]}{tail.zone}")
        elif self.first_lines is not None:
            flags.append(f"--tail={self.first_lines}")
        if not tail.is_last_stream:
            flags.append("--follow")
        return flags

    def detach(self) -> None:
        """Forget the streams, which may have closed with the connection."""
        for tail in self.tails.values():
            tail.stream = ""

    @property
    def is_drained(self) -> bool:
        return all(tail.is_done or tail.pod.is_cut_off for tail in self.tails.values())

    @property
    def has_caught_up(self) -> bool:
        """Whether each open stream has delivered a line, and has repeated those that were already seen."""
        return all(tail.stamp and not tail.repeats for tail in self.tails.values() if tail.stream)

    def read(self, seconds: float) -> list[tuple[Pod, list[str]]]:
        batches = []
        for key, group in itertools.groupby(self._client.collect(seconds, self.tails), lambda pair: pair[0]):
            tail, raws = self.tails[key.partition(" ")[0]], [raw for _, raw in group]
            if key == tail.stream:
                lines = [text for raw in raws if raw is not None and (text := tail.take(raw)) is not None]
                if lines:
                    batches.append((tail.pod, lines))
                if raws[-1] is None:
                    tail.stream, tail.is_done = "", tail.is_last_stream
        return batches


def save_deleted(client: Client, job: JobStatus, tails: Iterable[Tail]) -> None:
    """Kubernetes deletes a pod's log with the pod, so save the last lines of deleted pods in a ConfigMap."""
    existing = {pod.name for pod in job.pods if not pod.raw["metadata"].get("deletionTimestamp")}
    deleted = [tail for tail in tails if tail.pod.name not in existing and tail.lines]
    pods = {}
    for tail in deleted:
        sizes = itertools.accumulate(len(json.dumps(line)) + 12 for line in reversed(tail.lines))
        count = sum(size < _KEPT_BYTES / len(deleted) for size in sizes)
        pods[tail.pod.name] = {"node": tail.pod.node, "lines": list(tail.lines)[len(tail.lines) - count :]}
    if pods:
        config_map = owned_config_map(job.holder, f"{job.name}-logs", {"logs": record_text({"pods": pods})})
        with contextlib.suppress(GpufabError):  # another observer has saved them, or this user may not write here
            client.create([config_map])


def read_saved(client: Client, job: JobStatus) -> Iterator[tuple[str, list[str]]]:
    """The node and the last lines of each deleted pod."""
    for config_map in client.get(f"configmap/{job.name}-logs", job.namespace_flag):
        for name, saved in json.loads(config_map["data"]["logs"])["pods"].items():
            if all(pod.name != name or pod.is_cut_off for pod in job.pods):
                yield saved["node"], saved["lines"]


def read_so_far(client: Client, job: JobStatus, reader: Reader) -> Iterator[tuple[str, list[str]]]:
    yield from read_saved(client, job)
    reader.attach(job, follow=False)
    while not reader.is_drained:
        yield from ((pod.node, lines) for pod, lines in reader.read(1))


def read_last(client: Client, job: JobStatus, reader: Reader, count: int, ranks: Collection[int]) -> Iterator[Log]:
    """Each rank's last lines so far. The `reader` can then follow from there.

    A pod's ranks share one log, so more of it is read than is shown. A quiet rank may still come up short.
    """
    reader.first_lines = count * (job.record["per_pod"] + 1) + TAIL_LINES
    last: dict[tuple[str, int | None], collections.deque[str]] = {}
    for node, lines in read_so_far(client, job, reader):
        for log in as_events(node, lines, job.attempt, ranks):
            last.setdefault((node, log.rank), collections.deque(maxlen=count)).extend(log.lines)
    reader.first_lines = None
    for tail in reader.tails.values():
        tail.is_done = tail.pod.has_ended
    for node, rank in sorted(last, key=lambda source: -1 if source[1] is None else source[1]):
        if last[node, rank]:
            yield Log(node, rank, list(last[node, rank]), job.attempt)
