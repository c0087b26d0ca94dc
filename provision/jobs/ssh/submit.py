"""Checking that a job can run, and handing it to a coordinator on the cluster."""

import dataclasses
import io
import secrets
import time
from collections.abc import Mapping, Sequence
from typing import Any

from provision.events import Notice
from provision.jobs.events import Plan
from provision.jobs.ssh.build_spec import PreparedJob
from provision.jobs.ssh.client import JobClient
from provision.packing import archives
from provision.shared.errors import GpuError, GpufabError, InputError
from provision.shared.jobs import queries
from provision.shared.jobs.launchers import LAUNCHERS
from provision.shared.jobs.offers import Offer
from provision.shared.jobs.outputs import recovery
from provision.shared.jobs.outputs.entry import Output
from provision.shared.jobs.outputs.locate import OutputSurvey
from provision.shared.jobs.placement import Allocation, Shortage, could_fit, place
from provision.shared.jobs.plan import make_plan, setup_script
from provision.shared.jobs.record import Record
from provision.shared.jobs.spec import Host
from provision.shared.protocol.call import Call
from provision.shared.protocol.jobs import Jobs


class UnfitNode(GpufabError):
    """The preflight has found a fault, and `node` is the likeliest place of it."""

    def __init__(self, node: str, cause: str, fix: str) -> None:
        super().__init__(cause, fix)
        self.node = node


class Submission:
    """A job ready to send. Creating it queries the nodes read-only, and raises if it can neither start nor wait."""

    def __init__(self, client: JobClient, draft: PreparedJob, image: str, checks_links: bool = False) -> None:
        self._client = client
        self._draft = draft
        self._even = LAUNCHERS[draft.spec.launcher].even
        hosts = {name: dataclasses.replace(host, user=client.user(name)) for name, host in draft.spec.hosts.items()}
        self._spec = spec = dataclasses.replace(draft.spec, hosts=hosts, queue=client.queue_node)
        offers, (replies, self._left_out) = queries.survey(client.ask, spec, spec.candidates)
        client.report(self._left_out)
        if not offers:
            raise GpufabError("no node is ready to train", "Fix the problems above.")
        self._answering = list(replies)
        self._queue_node, self._tickets = queries.ask_queue(client.ask, spec.queue_nodes, Call(Jobs.queue)) or ("", [])
        if spec.wait and not self._queue_node:
            raise GpufabError(queries.queue_is_down(spec.queue), "Bring it up, or drop --wait.")
        self._with_kubernetes_gpus = [offer.name for offer in offers if offer.facts.get("kubernetes_gpus")]
        self._with_slurm_gpus = [offer.name for offer in offers if offer.facts.get("slurm_gpus")]
        self._in_mig_mode = [f"{offer.mig_gpus} on {offer.name}" for offer in offers if offer.mig_gpus]
        self._quarantined = [
            f"{len(buses)} on {offer.name}" for offer in offers if (buses := offer.facts.get("quarantined_gpus"))
        ]
        on_gpus = self._has_gpus(offers)
        self._pool = [offer for offer in offers if offer.on_gpus == on_gpus and offer.slots]
        self._cpu_nodes = [offer.name for offer in offers if offer.on_gpus != on_gpus and offer.slots]
        np = spec.np or self._default_np()
        if spec.min_np > np:
            raise InputError(f"--min-np {spec.min_np} is more than the job's {np} ranks", "Lower it.")
        for name, reply in replies.items():
            spec.hosts[name] = self._with_address(name, reply["facts"])
        self._spec = dataclasses.replace(
            spec,
            owner=spec.hosts[offers[0].name].user,
            image=self._image(image, [reply["images"] for reply in replies.values()]),
            np=np,
            min_np=spec.min_np or np,
            on_gpus=on_gpus,
            checks_links=checks_links,
        )
        self._pool = [self._with_host_address(offer) for offer in self._pool]
        self._passed_over: dict[str, list[str]] = {}  # the cause and the fix, by node
        self._holders: Sequence[str] = ()
        self._is_output_busy = False
        if spec.output != spec.id:
            self._locate_output()
        self._allocations = self._place(self._pool)

    def _has_gpus(self, offers: Sequence[Offer]) -> bool:
        """GPU nodes and CPU nodes never share a job, and CPUs never replace GPUs that are faulty or unavailable."""
        if self._spec.avoids_gpus:
            return False
        has_faulty_gpus = any(isinstance(error, GpuError) for error in self._left_out.values())
        has_unavailable_gpus = bool(
            self._with_kubernetes_gpus or self._with_slurm_gpus or self._in_mig_mode or self._quarantined
        )
        return has_faulty_gpus or has_unavailable_gpus or any(offer.on_gpus and offer.slots for offer in offers)

    def _locate_output(self) -> None:
        spec = self._spec
        census = OutputSurvey(self._client.ask, Output(spec.output, spec.hosts), spec.hosts)
        census.require_usable()
        self._holders = census.holders()
        users = census.users()
        if users and not spec.wait:
            raise recovery.in_use(spec.output, users[0])
        self._is_output_busy = bool(users)

    def _with_address(self, name: str, facts: Mapping[str, Any]) -> Host:
        host = self._spec.hosts[name]
        login_address = self._client.fleet.logins[name].address
        detected = login_address if login_address in facts["interfaces"] else facts["ssh_address"]
        return dataclasses.replace(host, address=host.address or detected)

    def _with_host_address(self, offer: Offer) -> Offer:
        host = self._spec.hosts[offer.name]
        return dataclasses.replace(offer, host=host, address=offer.address if host.network else host.address)

    def _default_np(self) -> int:
        """Every free slot; for a job that waits, every slot. With --cpu, one on each node that it asks for."""
        if self._spec.avoids_gpus:
            return self._spec.nodes or 1
        pool = [offer for offer in self._pool if not offer.drained]
        if not self._spec.wait:
            pool = [dataclasses.replace(offer, slots=offer.free) for offer in pool]
        total = sum(offer.slots for offer in pool)
        fitting = (ranks for ranks in range(total, 0, -1) if could_fit(ranks, pool, self._even, self._spec.nodes))
        return next(fitting, self._spec.nodes or 1)

    def _image(self, name: str, images_by_node: Sequence[Mapping[str, Any]]) -> str:
        """One digest for the whole job. A node that missed the latest bootstrap pulls it before it starts."""
        records = [images[name] for images in images_by_node if name in images]
        if not records:
            names = ", ".join(sorted({other for images in images_by_node for other in images}))
            raise InputError(
                f"the cluster has no image named {name!r}", f"Its images are: {names}. See `gpufab image list`."
            )
        image = max(records, key=lambda record: str(record["pushed"]))
        configured = self._client.fleet.first.text("train_image")
        if name == "train" and configured and configured != image["source"]:
            self._warn(
                f"train_image is {configured}, but the nodes have {image['source']}. "
                "An admin's `gpufab bootstrap` changes that."
            )
        return str(image["reference"])

    def _warn(self, message: str) -> None:
        self._client.emit(Notice(message, warning=True))

    def _place(self, pool: Sequence[Offer]) -> list[Allocation]:
        """Allocate the job's ranks to nodes. Empty if the job must wait."""
        spec = self._spec
        ahead = queries.competing(self._tickets, spec, [offer.name for offer in pool])
        try:
            place(spec.np, spec.np, pool, self._even, {}, nodes=spec.nodes)
        except Shortage as shortage:
            if spec.wait and shortage.is_transient:
                return []
            raise self._shortage_error(shortage) from None
        if self._is_output_busy:
            return []
        try:
            unreserved = [offer for offer in pool if offer.name not in queries.reserved_nodes(ahead)]
            return place(spec.np, spec.np, unreserved, self._even, {}, nodes=spec.nodes, preferred=self._holders)
        except Shortage:
            if spec.wait:
                return []
            raise Shortage(
                f"the free slots are reserved for {queries.describe_tickets(ahead)}", "Add --wait.", is_transient=True
            ) from None

    def _shortage_error(self, shortage: Shortage) -> GpufabError:
        cause = shortage.cause
        if shortage.is_transient:
            return shortage
        if self._spec.avoids_gpus:
            return InputError(cause, shortage.fix)
        if self._cpu_nodes:
            cause += f", not counting CPU slots on {', '.join(self._cpu_nodes)} (to train on those, use --cpu)"
        if self._quarantined:
            cause += f", not counting quarantined GPUs ({', '.join(self._quarantined)})"
            return GpufabError(cause, "Ask for fewer ranks. `gpufab status` shows the way back.")
        if self._in_mig_mode:
            cause += f", not counting GPUs in MIG mode ({', '.join(self._in_mig_mode)})"
            return InputError(cause, "Ask for fewer ranks, or turn MIG off there with `nvidia-smi -mig 0`.")
        if self._with_kubernetes_gpus:
            cause += f", as Kubernetes has GPUs of {', '.join(self._with_kubernetes_gpus)}"
            return InputError(cause, "Add --backend kubernetes, or take GPUs back with kubernetes_keep_gpus.")
        if self._with_slurm_gpus:
            cause += f", as Slurm has GPUs of {', '.join(self._with_slurm_gpus)}"
            return InputError(cause, "Add --backend slurm, or take GPUs back with slurm_keep_gpus.")
        if self._left_out:
            return GpufabError(
                f"{cause} without {', '.join(self._left_out)}", "Fix those nodes, or ask for fewer ranks."
            )
        return InputError(cause, shortage.fix)

    @property
    def on_gpus(self) -> bool:
        return self._spec.on_gpus

    def pass_over(self, error: UnfitNode) -> None:
        """Place the job without the node. Raises `error` if that is not possible."""
        self._pool = [offer for offer in self._pool if offer.name != error.node]
        try:
            self._allocations = self._place(self._pool)
        except GpufabError:
            raise error from None
        self._passed_over[error.node] = ["it failed the preflight", "Run `gpufab doctor`."]
        self._warn(f"{error.node} is passed over")

    def dry_run(self) -> Plan:
        spec = self._spec
        if not self._allocations:
            raise GpufabError("the job would wait, so its nodes are not known yet", "See `gpufab jobs`.")
        plans = make_plan(spec, 1, self._allocations)
        fields = ("command", "rank_command", "rank_env", "each_rank")
        commands = [{"setup": setup_script(spec), **{name: getattr(plan, name) for name in fields}} for plan in plans]
        parts = [plan.part for plan in plans]
        return Plan(
            job=spec.id,
            attempt=1,
            launcher=spec.launcher,
            script=spec.script,
            image=spec.image,
            on_gpus=spec.on_gpus,
            nodes=parts,
            commands=commands,
        )

    def record(self) -> Record:
        spec = self._spec
        sharers = self._shared_storage_nodes() if spec.max_restarts or spec.checkpoints else []
        if sharers:
            self._allocations = self._place([offer for offer in self._pool if offer.name in sharers])
        models = sorted(
            {gpu["name"] for allocation in self._allocations for gpu in allocation.node.free_gpus[: allocation.ranks]}
        )
        if len(models) > 1:
            self._warn(f"the job spans {' and '.join(models)}, and will run at the pace of the slowest")
        # The job's own nodes come first: a job that fills the cluster then depends on no other.
        first = self._placed_names() or [self._node_to_wait_on()]
        nodes = list(dict.fromkeys([*first, *self._answering]))
        witnesses = nodes[: 5 if spec.max_restarts else 3]
        return Record(
            spec=spec,
            term=(1, secrets.token_hex(4)),
            lead=nodes[0],
            witnesses=witnesses,
            submitted=time.time(),
            restarts_left=spec.max_restarts,
            sharers=sharers,
        )

    def _node_to_wait_on(self) -> str:
        """The queue's node, unless something is wrong there, such as a full disk."""
        return self._answering[0] if self._queue_node in self._left_out else self._queue_node

    @property
    def placed_on(self) -> list[Offer]:
        """Empty if the job must wait."""
        return [allocation.node for allocation in self._allocations]

    def _placed_names(self) -> list[str]:
        return [allocation.node.name for allocation in self._allocations]

    def _shared_storage_nodes(self) -> list[str]:
        """The nodes that share the checkpoint directory, if the job fits on them. Otherwise empty."""
        spec = self._spec
        names = [offer.name for offer in self._pool]
        anchor = (self._placed_names() or names)[0]
        sharing = queries.nodes_sharing_checkpoints(self._client.ask, spec, anchor, names)
        fits = could_fit(spec.np, [offer for offer in self._pool if offer.name in sharing], self._even, spec.nodes)
        if fits and (len(sharing) > 1 or len(names) == 1):
            return sharing
        queries.unmark(self._client.ask, spec, anchor)
        if spec.checkpoints and not fits:
            not_sharing = ", ".join(name for name in names if name not in sharing)
            path = spec.checkpoints_on(anchor)
            raise InputError(
                f"the checkpoint directory is not shared: {not_sharing} cannot see {anchor}'s {path}",
                "Name a shared directory, or omit --checkpoints and save to $GPUFAB_OUTPUT or the working directory.",
            )
        return []

    def withdraw(self, record: Record) -> None:
        """Undo what `record` did on the nodes, for a record that will not be sent."""
        if record.sharers:
            queries.unmark(self._client.ask, record.spec, record.sharers[0])

    def send(self, record: Record) -> None:
        archive = self._draft.archive()
        uploads = {"code": lambda: archives.chunks(io.BytesIO(archive))}
        start_params = {
            "secrets": self._draft.secrets,
            "likely": self._placed_names(),
            "shunned": self._passed_over,
            "down": list(self._client.unreachable),
        }
        with self._client.fleet.naming_node_in_errors(record.lead):
            self._client.call(
                record.lead, Call(Jobs.coordinate, record=record.raw(), start_parameters=start_params), uploads=uploads
            )
