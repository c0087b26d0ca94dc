"""`--move`: stopping a job, so that it saves a checkpoint, and resuming it on nodes that are not drained."""

from provision.config.access import Access
from provision.config.inventory import Inventory
from provision.events import Emit, Notice
from provision.jobs.ssh import takeover
from provision.jobs.ssh.client import JobClient, connect
from provision.shared.errors import GpufabError


def move(inventory: Inventory, access: Access, emit: Emit, job: str, attempts: int) -> None:
    """Does nothing if the job has ended by itself, or has gone on, since it had made that many `attempts`."""
    try:
        with connect(inventory, access, lambda _: None) as client:
            if _stop_and_resume(client, job, attempts):
                emit(Notice(f"Job {job} was stopped, and resumes on the first nodes that are free."))
    except GpufabError as error:
        fix = f"{error.fix} If the job has stopped, `gpufab resume {job} --wait --force` continues it."
        raise GpufabError(f"job {job} could not be moved: {error.cause}", fix.lstrip()) from None


def _stop_and_resume(client: JobClient, job: str, attempts: int) -> bool:
    views = client.list_jobs(job, quietly=True)
    if not views or len(views[0].record.attempts) != attempts:
        return False
    view = views[0]
    if view.record.current:
        takeover.stop(client, view, client.fleet.first.number("train_stop_grace"), assume_off=False)
        view = client.find(job, quietly=True)
    outcome = view.record.outcome
    if not outcome or outcome.message not in {f"stopped by {client.user(name)}" for name in view.statuses}:
        return False
    takeover.resume(client, view, secrets={}, is_manual=True, wait=True)
    return True
