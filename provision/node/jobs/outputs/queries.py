"""The quick requests about this node's copy of an output. `output` is its path here, and `user` its owner."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import pwd
import shutil
import time
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

from provision.node.jobs import claims, store, units, users
from provision.node.jobs.outputs import PRIVATE, activity, index, make, nesting, replica
from provision.node.jobs.outputs import tree as trees
from provision.node.jobs.outputs.tree import Tree
from provision.node.jobs.users import acting_as
from provision.node.link import Link
from provision.node.state import State
from provision.node.system import boot, storage
from provision.shared import disk, paths
from provision.shared.errors import GpufabError
from provision.shared.jobs.outputs import names
from provision.shared.jobs.outputs.files import is_log_by_name, signature
from provision.shared.jobs.outputs.versions import DIRECTORY
from provision.shared.jobs.queries import MARKER
from provision.shared.protocol.outputs import Entries, Opened, OutputActivity, OutputQueries, OutputState, Settled

_LARGE_FIELDS = ("baseline", "code", "shipped", "carried")  # the large parts of a copy's state
_MARK_SECONDS = 5


class _UnfinishedJob(NamedTuple):
    id: str
    outputs: set[str]  # the paths that its output has on any node
    is_active: bool  # it holds slots, or is between attempts


class Requests(OutputQueries):
    def __init__(self, link: Link) -> None:
        self._link = link

    def look(self, output: str, user: str, patterns: Sequence[str]) -> OutputState:
        tree = Tree(output)
        storage.resolve(tree.parent, State())  # a mount that is missing or hung must not pass for an empty directory
        unfinished = list(_unfinished_jobs())
        report: OutputState = {
            "entry": index.read(output),
            "users": {job.id: job.is_active for job in unfinished if output in job.outputs},
            "overlapping": index.overlapping(output),
            "overlapping_planned": [
                names.split(path)[1] for job in unfinished for path in job.outputs if names.overlap(path, output)
            ],
            "boot": boot.boot_id(),
            "account": users.account(user),
            "state": {},
            "replicas": [],
            "exists": False,
            "has_files": False,
            "foreign_owner": "",  # if the user may not write there
            "is_readable": True,
        }
        if report["account"]:
            with acting_as(user):
                report["overlapping"] += _overlapping_on_disk(tree)
                # Otherwise the files of other outputs would be fetched or deleted as this one's.
                if not report["overlapping"] or report["entry"] or os.path.isdir(tree.home):
                    report.update(_inspect(tree, patterns))
        return report

    def open(self, output: str, user: str, node: str, nonce: str) -> Opened:
        tree = Tree(output)
        for directory in (tree.output, tree.home):
            make(directory, user)
        with acting_as(user):
            for old in glob.glob(f"{glob.escape(tree.home)}/{MARKER}*"):
                if not old.endswith(nonce):
                    disk.remove(old)
            first = _first_to_write(f"{tree.home}/{MARKER}{nonce}", node)
            is_elsewhere = tree.is_output_elsewhere()
        return {"storage": first, "account": users.account(user), "is_elsewhere": is_elsewhere}

    def close(self, output: str, user: str) -> None:
        with acting_as(user):
            os.chmod(Tree(output).home, PRIVATE)

    def enter(self, output: str, user: str, entry: Mapping[str, Any], carried: Sequence[str]) -> None:
        index.write(output, entry)
        if carried:
            tree = Tree(output)
            with acting_as(user):
                state = tree.state()
                if state and [state["epoch"]] == entry["ancestors"][-1:]:
                    disk.write_record(tree.state_file, {**state, "carried": carried})

    def watch(
        self, output: str, user: str, job: str, mounted_at: str, patterns: Sequence[str], quiet: int, in_full: bool
    ) -> OutputActivity:
        began = time.process_time()
        tree = Tree(output)
        running = activity.processes(job, mounted_at)
        with acting_as(user):
            state = _state(tree.state_file, os.stat(tree.state_file).st_mtime_ns)
            scan = tree.scan(state)
            manifest = tree.manifest(state, scan)
            logs = _log_finder(output).find(tree, manifest.files, running.writing, patterns, quiet)
        written = activity.written(manifest, state, logs)
        open_files = [path for path in running.writing if path in manifest.files and path not in logs]
        problem = running.problem
        if not problem and scan.unreadable:
            problem = f"{user} may not read {scan.unreadable[0]}"
        if not problem and open_files:
            problem = f"{open_files[0]} is open for writing"
        printed = sum(map(os.path.getsize, glob.glob(f"{paths.job(job)}/logs/*/*.log")))
        report: OutputActivity = {
            "key": activity.checkpoint_key(written, manifest.deleted, patterns),
            "is_idle": activity.is_idle(manifest, patterns),
            "problem": problem,
            "ranks": running.ranks,
            "files": len(written),
            "newest": max(written, key=lambda path: written[path].mtime, default=""),
            "printed": printed + sum(manifest.files[path].size for path in logs),
            "cpu_seconds": time.process_time() - began,
        }
        if in_full:
            report["manifest"] = manifest
            report["logs"] = sorted(logs)
        return report

    def settle(self, output: str, user: str, patterns: Sequence[str], epoch: int) -> Settled | None:
        tree = Tree(output)
        this_boot = boot.boot_id()
        with acting_as(user):
            state = tree.state()
            if state.get("epoch") != epoch or state["boot"] != this_boot:
                return None
            if state.get("is_open"):
                os.chmod(tree.home, PRIVATE)
            scan = tree.scan(state)
            manifest = tree.manifest(state, scan)
            changed = {
                path: version
                for path, version in manifest.files.items()
                if version.is_changed and version.kind != DIRECTORY
            }
            with contextlib.suppress(PermissionError):
                trees.flush(map(tree.real, changed))
        return {
            "changed": sorted(changed),
            "is_idle": activity.is_idle(manifest, patterns),
            "has_files": any(version.kind != DIRECTORY for version in manifest.files.values()),
            "unreadable": scan.unreadable,
        }

    def drop_replica(self, output: str, user: str) -> None:
        tree = Tree(output)
        with acting_as(user):
            shutil.rmtree(tree.replica, ignore_errors=True)

    def entries(self, parent: str) -> Entries:
        return {"entries": index.entries(parent), "time": time.time()}


def _overlapping_on_disk(tree: Tree) -> list[str]:
    """A directory that is already an output is not searched, since it may be large."""
    found = nesting.outputs_around(tree.output)
    if not os.path.isdir(tree.home):
        found += nesting.outputs_below(tree.output)
    return [names.split(path)[1] for path in found]


def _inspect(tree: Tree, patterns: Sequence[str]) -> Any:
    existing = [path for path in (tree.output, tree.home) if os.path.isdir(path)]
    read_only = [path for path in existing if not os.access(path, os.W_OK | os.X_OK, effective_ids=True)]
    for path in existing:
        if not os.access(path, os.R_OK | os.X_OK, effective_ids=True):
            return {"exists": True, "foreign_owner": _owner(path), "is_readable": False}
    state = disk.read_record(tree.journal_file).get("state") or tree.state()
    summary = {name: value for name, value in state.items() if name not in _LARGE_FIELDS}
    listed = [path for path in (tree.output, tree.workdir) if os.path.isdir(path)]
    return {
        "exists": bool(existing),
        "foreign_owner": _owner(read_only[0]) if read_only else "",
        "has_files": any(not name.startswith(MARKER) for path in listed for name in os.listdir(path)),
        "state": {**summary, "is_intact": _is_intact(tree, state, patterns)} if state else {},
        "replicas": [
            {"number": number, "entry": generation["entry"], "age": max(time.time() - generation["taken"], 0)}
            for number, generation in replica.generations(tree).items()
            if replica.is_whole(tree, generation)
        ],
    }


def _is_intact(tree: Tree, state: Mapping[str, Any], patterns: Sequence[str]) -> bool:
    """Whether this copy alone still has all the checkpoints with which its epoch began."""
    for path, before in state["baseline"].items():
        if not is_log_by_name(path, patterns):
            try:
                if before["is_own"] or signature(os.lstat(tree.real(path))) != before.get("signature"):
                    return False
            except OSError:
                return False
    return True


def _owner(path: str) -> str:
    uid = os.stat(path).st_uid
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"


def _unfinished_jobs() -> Iterator[_UnfinishedJob]:
    held = {claim["job"]: claim.get("output") or "" for claim in claims.held()}
    for job in {*held, *map(os.path.basename, glob.glob(units.runtime_directory(units.COORDINATOR, "*")))}:
        with contextlib.suppress(GpufabError):
            record = store.record(job)
            outputs = index.paths_of(record["spec"]) if record else {held.get(job, "")} - {""}
            if not record.get("outcome"):
                yield _UnfinishedJob(job, outputs, job in held or bool(record.get("attempts") and not record["ticket"]))


def _first_to_write(path: str, text: str) -> str:
    """Create the file unless it exists, and return the text of whichever node created it."""
    with contextlib.suppress(FileExistsError), open(path, "x") as file:
        file.write(f"{text}\n")
    deadline = time.monotonic() + _MARK_SECONDS
    while not (first := disk.read(path) or "").endswith("\n"):
        if time.monotonic() > deadline:
            raise GpufabError(f"{path} stays empty", "Check that storage, and that it is not full.")
        time.sleep(0.02)
    return first.strip()


@functools.lru_cache(maxsize=1)
def _state(path: str, _modified: int) -> dict[str, Any]:
    return disk.read_record(path)


@functools.lru_cache(maxsize=1)
def _log_finder(_output: str) -> activity.LogFinder:
    return activity.LogFinder()
