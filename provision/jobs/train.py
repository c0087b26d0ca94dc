"""`train` and `resume`: start a job on the cluster, and stay with it unless told not to."""

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from provision.agent.jobs.offers import Offer
from provision.agent.jobs.record import Record
from provision.cluster.events import Notice
from provision.errors import GpufabError, Terminated
from provision.jobs import takeover
from provision.jobs.events import Detached, JobEnd, Plan
from provision.jobs.follow import Follower
from provision.jobs.request import Request
from provision.jobs.roster import Roster
from provision.jobs.spec import read_secrets, specify
from provision.jobs.submit import Submission


class Prospect(NamedTuple):
    """A job that is about to start."""

    offers: Sequence[Offer]  # the nodes that it would get
    launcher: str


def train(
    roster: Roster,
    request: Request,
    cwd: Path,
    dry_run: bool,
    detach: bool,
    vet: Callable[[Prospect], None],
    skip_missing_outputs: bool = False,
) -> Plan | JobEnd | Detached:
    """`vet` raises if the job should not start there."""
    draft = specify(request, roster.fleet, cwd)
    submission = Submission(roster, draft, request.image)
    roster.emit(Notice(f"Script: {draft.spec.script} ({draft.why_script})"))
    if draft.code.snapshot.summary:
        roster.emit(Notice(draft.code.snapshot.summary))
    if dry_run:
        return submission.dry_run()
    record = submission.record()
    record.skips_missing_outputs = skip_missing_outputs
    try:
        vet(Prospect(submission.placed_on, draft.spec.launcher))
    except GpufabError:
        submission.withdraw(record)
        raise
    return attend(roster, record, draft.secrets, detach, lambda: submission.send(record))


def resume(roster: Roster, job: str, detach: bool, force: bool, **options: Any) -> JobEnd | Detached:
    """`options` are those of `takeover.resume`."""
    known = roster.find(job)
    roster.require_owner(known.record, "resume", force)
    spec = known.record.spec
    if spec.secrets and not roster.is_owner(known.record):
        raise GpufabError(f"job {spec.id} has secrets, and would run {spec.owner}'s code with yours", "Ask them.")
    secrets = read_secrets(spec.secrets)
    record = takeover.resume(roster, known, secrets, by_hand=True, **options)
    return attend(roster, record, secrets, detach, lambda: None)


def attend(
    roster: Roster, record: Record, secrets: Mapping[str, str], detach: bool, send: Callable[[], None]
) -> JobEnd | Detached:
    """Ctrl-C stops the job. A hang-up, SIGTERM or a closed pipe leaves it running."""
    job, past = record.spec.id, len(record.attempts)
    with Follower(roster, record, logs=not detach, after=past) as follower:
        is_sent = False
        try:
            send()
            is_sent = True
            roster.hang_up(but=record.nodes)
            if detach:
                return follower.run(lambda now: len(now.attempts) > past or bool(now.waiting_for)) or Detached(job)
            while (end := follower.run()) and end.state == "lost" and follower.record.restarts_left:
                roster.emit(Notice(f"Job {job}: {end.message}. Resuming it on another node."))
                known = roster.find(job, quietly=True)
                if known.state == "lost":
                    follower.update(takeover.resume(roster, known, secrets))
            return end or Detached(job)
        except (Terminated, OSError):
            if not is_sent:
                raise
            return Detached(job)
        except KeyboardInterrupt:
            if not is_sent and not roster.look(job, quietly=True):
                raise
            return _stop(roster, follower)


def _stop(roster: Roster, follower: Follower) -> JobEnd | Detached:
    """The ranks' last words are shown while they save. A second Ctrl-C takes their grace period away."""
    job, grace = follower.record.spec.id, roster.fleet.first.number("train_stop_grace")
    failures: list[GpufabError] = []

    def stop(grace: int) -> None:
        try:
            follower.update(takeover.stop(roster, roster.find(job, quietly=True), grace, assume_off=False))
        except GpufabError as error:
            failures.append(error)

    for seconds, words in ((grace, f" Ranks have {grace} s to save; Ctrl-C again ends them now."), (0, "")):
        threading.Thread(target=stop, args=(seconds,), daemon=True).start()
        with contextlib.suppress(OSError):  # Ctrl-C also ends a `| tee`
            roster.emit(Notice(f"Stopping job {job}.{words}"))
        try:
            while not failures:
                with contextlib.suppress(OSError):
                    if (end := follower.run(lambda _: bool(failures))) and end.state != "lost":
                        return end
        except Terminated:
            return Detached(job)
        except KeyboardInterrupt:
            continue
        raise GpufabError(f"job {job} may not have stopped: {failures[0].cause}", failures[0].fix)
    raise KeyboardInterrupt
