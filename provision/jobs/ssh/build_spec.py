"""From a request and an inventory to a job's spec, and the code archive that goes with it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from provision.config.settings import Settings
from provision.config.site import job_mounts
from provision.config.slots import job_host
from provision.jobs.entry import Code, find_code
from provision.jobs.request import Request
from provision.jobs.requirements import find_requirements
from provision.jobs.submission import new_id, read_secrets
from provision.shared.errors import InputError
from provision.shared.jobs.launchers import LAUNCHERS
from provision.shared.jobs.spec import Spec
from provision.shared.text import format_duration
from provision.ssh.fleet import Fleet

_RESTARTS_FOR_MIN_NP = 3


@dataclass(frozen=True)
class PreparedJob:
    """What is known of a job before any node is asked. The spec still lacks its image, users and addresses."""

    spec: Spec
    code: Code
    secrets: Mapping[str, str] = field(repr=False)

    @property
    def script_reason(self) -> str:
        return self.code.why

    def archive(self) -> bytes:
        """Packed once, so that every node and every attempt gets the same bytes."""
        return self.code.snapshot.pack({}, "code/")


def build_spec(request: Request, fleet: Fleet, cwd: Path) -> PreparedJob:
    request.require_supported("ssh")
    launcher = request.launcher or fleet.first.text("train_launcher", ("", *LAUNCHERS))
    code = find_code(request, launcher, fleet.first, fleet.private_files, cwd)
    spec = _build_spec(request, fleet, code)
    _validate(request, spec)
    return PreparedJob(spec, code, read_secrets(spec.secrets))


def _build_spec(request: Request, fleet: Fleet, code: Code) -> Spec:
    settings = fleet.first
    launcher = code.launcher
    requirements = find_requirements(request, settings, code.snapshot)
    job = new_id()
    restarts = request.max_restarts
    if restarts is None:
        restarts = _RESTARTS_FOR_MIN_NP if request.min_np else 0
    candidates = fleet.training_nodes(request.limit)
    queue = fleet.inventory.hosts[0].name
    return Spec(
        id=job,
        owner="",
        launcher=launcher,
        script=code.script,
        arguments=list(request.args),
        image="",
        np=request.np or 0,
        min_np=request.min_np or 0,
        on_gpus=False,
        output=request.output or job,
        secrets=sorted(set(request.secrets)),
        mounts=job_mounts([fleet.settings[name] for name in candidates], request.mounts),
        on_end=request.on_end or settings.text("train_on_end"),
        max_restarts=restarts,
        lease_seconds=lease_seconds(settings, restarts),
        restart_seconds=settings.number("train_restart_timeout"),
        ticket_seconds=settings.number("train_ticket_timeout", 5),
        log_mb=settings.number("train_max_log_mb", 1),
        first_port=settings.port("train_ssh_port" if LAUNCHERS[launcher].uses_ssh else "train_master_port"),
        candidates=candidates,
        queue=queue,
        hosts={name: job_host(fleet.settings[name], python=fleet.logins[name].python) for name in fleet.settings},
        entry=code.entry,
        grace_seconds=settings.number("train_stop_grace"),
        silence_seconds=settings.number("ssh_silence_timeout", 5),
        replica_quiet_seconds=settings.number("train_replica_quiet", 1),
        max_seconds=settings.duration("train_max_time"),
        idle_seconds=settings.duration("train_idle_timeout"),
        log_patterns=settings.words("train_log_patterns"),
        left_out=code.snapshot.left_out,
        requirements=requirements.path,
        requirements_editable=requirements.editable,
        requirements_hash=requirements.content_hash,
        requirements_secrets=list(requirements.secrets),
        unused_requirements=requirements.unused,
        **request.spec_fields(),
    )


def lease_seconds(settings: Settings, restarts: int) -> int:
    """A job that cannot restart gains nothing by giving up on a node early."""
    return settings.number("train_lease_timeout" if restarts else "ssh_silence_timeout", 5)


def require_within_max_time(spec: Spec) -> None:
    if 0 < spec.max_seconds < spec.time_seconds:
        raise InputError(
            f"--time is longer than train_max_time, which is {format_duration(spec.max_seconds)}",
            "Ask for less, and resume the job when it has been stopped.",
        )


def _validate(request: Request, spec: Spec) -> None:
    if request.min_np and not spec.max_restarts:
        raise InputError("--min-np shrinks a job when it restarts, but --max-restarts is 0", "Allow some restarts.")
    require_within_max_time(spec)
    if spec.nodes > len(spec.candidates):
        raise InputError(
            f"--nodes {spec.nodes} is more than the number of training nodes ({len(spec.candidates)})", "Lower it."
        )
    if 0 < spec.np < spec.nodes:
        raise InputError(f"--np {spec.np} is too few ranks for --nodes {spec.nodes}", "Give each node at least one.")
    if spec.nodes and spec.np % spec.nodes and LAUNCHERS[spec.launcher].even:
        cause = f"{spec.launcher} needs the same number of ranks on each node, but --np {spec.np} is not a multiple"
        raise InputError(f"{cause} of --nodes {spec.nodes}", "Change one of them.")
    if both := set(spec.env) & set(spec.secrets):
        raise InputError(f"{min(both)} is both a variable and a secret", "Keep only the secret.")
    for name in spec.candidates:
        host = spec.hosts[name]
        if any(mount[1] == host.workspace_mount for mount in spec.mounts):
            raise InputError(
                f"{host.workspace_mount} is reserved for the project directory", "Mount it at another path."
            )
        if spec.checkpoints_on(name) is None:
            raise InputError(
                f"--checkpoints {spec.checkpoints} is not in a writable mount, so it would be lost with the container",
                f"Give a path below {host.workspace_mount}, or below a --mount.",
            )
