"""Reconciling a user's inventory with the cluster's policy, as a command connects."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from provision.config.access import Access
from provision.config.inventory import Login
from provision.config.narrowing import Narrowing
from provision.config.policy import Policy, PolicyNode, endpoint_trait
from provision.config.stamps import Stamp, policy_sources, removed_hosts, suspended_hosts
from provision.events import Notice
from provision.shared.errors import GpufabError
from provision.shared.fan_out import on_each
from provision.shared.keys import fingerprint
from provision.shared.protocol.call import Call
from provision.shared.protocol.cluster import Cluster
from provision.shared.text import inflect, list_some
from provision.ssh import greeting, inheritance
from provision.ssh.fleet import Fleet, Member
from provision.ssh.greeting import Greeting

_GRACE_SECONDS = 1
_HURRIED_GRACE_SECONDS = 0.3


@dataclasses.dataclass
class _Host:
    """A host of the inventory, or a node of the policy that the inventory lacks."""

    label: str
    login: Login
    is_listed: bool
    endpoints: list[str]  # as traits
    pinned: set[str]
    greeting: Greeting | None = None
    is_suspended: bool = False

    @property
    def stamp(self) -> Stamp | None:
        return self.greeting.stamp if self.greeting else None


def reconcile(
    fleet: Fleet, access: Access, emit: Callable[[Notice], None], save_pins: bool = True, limit: float | None = None
) -> None:
    """Give the fleet the cluster's nodes, names and settings. A command that only reads may `limit` the wait."""
    _Reconciliation(fleet, access, emit, save_pins, limit).run()


class _Reconciliation:
    def __init__(
        self, fleet: Fleet, access: Access, emit: Callable[[Notice], None], save_pins: bool, limit: float | None
    ) -> None:
        self._fleet = fleet
        self._emit = emit
        self._limit = limit
        self._connector = fleet.connector(access, save_pins)
        self._pins = self._connector.pins
        self._hosts: dict[str, _Host] = {}
        self._removed = self._pins.removed & fleet.logins.keys()
        self._policy: Policy | None = None

    def run(self) -> None:
        try:
            for label, login in self._fleet.logins.items():
                self._add_host(label, login, is_listed=True)
            self._read_cluster()
            if self._add_unlisted():  # one of them may have a newer policy, or know of a removal
                self._read_cluster()
                self._add_unlisted()
            members = self._members()
        except BaseException:
            self._close(self._hosts)
            raise
        self._close(self._hosts.keys() - {member.label for member in members})
        policy = self._policy
        removed = self._removed.union(policy.removed if policy else ())
        self._fleet.adopt(members, policy.queue if policy else members[0].name, removed, self._connector)

    def _close(self, labels: Iterable[str]) -> None:
        for label in labels:
            if pending := self._hosts[label].greeting:
                pending.close()

    def _warn(self, message: str) -> None:
        self._emit(Notice(message, warning=True))

    # Asking the nodes

    def _add_host(self, label: str, login: Login, is_listed: bool) -> None:
        route = self._connector.route(login)
        endpoints = [endpoint_trait(address, route.port) for address in (login.address, route.host)]
        pinned = {key for name in route.labels(label) for key in self._pins.of(name)}
        self._hosts[label] = host = _Host(label, login, is_listed, endpoints, pinned)
        if label not in self._removed:
            timeout = self._fleet.silence_timeout(label if is_listed else next(iter(self._fleet.settings)))
            host.greeting = Greeting(
                functools.partial(self._fleet.start_session, self._connector, label, login, timeout)
            )

    def _read_cluster(self) -> None:
        greetings = [host.greeting for host in self._hosts.values() if host.greeting]
        greeting.wait(greetings, _GRACE_SECONDS if self._limit is None else _HURRIED_GRACE_SECONDS, self._limit)
        stamps = {label: stamp for label, host in self._hosts.items() if (stamp := host.stamp)}
        traits = {label: {*host.endpoints, *host.pinned} for label, host in self._hosts.items()}
        # A few nodes may all have been down during a removal, so it takes most of them to clear a host.
        remembered = set() if 2 * len(stamps) > len(greetings) else self._removed
        for label in suspended_hosts(stamps, traits):
            self._close([label])
            self._hosts[label].greeting = None
            self._hosts[label].is_suspended = True
            stamps.pop(label, None)
        self._removed = removed_hosts(stamps, traits) | remembered
        self._pins.remember_removed(self._removed & self._fleet.logins.keys())
        self._policy = self._read_policy({label: stamps[label] for label in stamps if label not in self._removed})

    def _read_policy(self, stamps: Mapping[str, Stamp]) -> Policy | None:
        failure = None
        for label in policy_sources(stamps):
            stamp, known = stamps[label], self._policy
            if known and (stamp.cluster, stamp.serial, stamp.written) == (known.cluster, known.serial, known.written):
                return known
            source = self._hosts[label].greeting
            assert source
            assert source.session
            try:
                return Policy.parse(source.session.call(Call(Cluster.policy)), label)
            except GpufabError as error:
                source.close()
                failure = failure or error
        if failure:
            raise GpufabError(f"cannot read the cluster's policy: {failure.cause}", failure.fix)
        return None

    def _match(self, policy: Policy) -> dict[str, _Host]:
        """The host of each node that has one: by what it says that it is, then by its address, key or name."""
        hosts = [
            host
            for host in self._hosts.values()
            if host.label not in self._removed and not (host.stamp and host.stamp.cluster not in ("", policy.cluster))
        ]
        counts = Counter(trait for node in policy.nodes for trait in set(node.traits))
        by_trait = {trait: node.name for node in policy.nodes for trait in node.traits if counts[trait] == 1}
        by_name = {name: node.name for node in policy.nodes for name in node.former_names}
        by_name |= {node.name: node.name for node in policy.nodes}
        clues: tuple[tuple[Mapping[str, str], Callable[[_Host], Iterable[str]]], ...] = (
            ({node.id: node.name for node in policy.nodes}, lambda host: [host.stamp.id] if host.stamp else []),
            (by_trait, lambda host: host.endpoints),
            (by_trait, lambda host: sorted(host.pinned)),
            (by_name, lambda host: [host.label]),
        )
        matched: dict[str, _Host] = {}
        for index, keys_of in clues:
            unmatched = []
            for host in hosts:
                name = next((index[key] for key in keys_of(host) if key in index and index[key] not in matched), None)
                if name:
                    matched[name] = host
                else:
                    unmatched.append(host)
            hosts = unmatched
        return matched

    def _add_unlisted(self) -> bool:
        """Greet the nodes that the inventory lacks, since they may have jobs or the queue. Whether there are any."""
        if not self._policy:
            return False
        matched = self._match(self._policy)
        missing = {node.name: node for node in self._policy.nodes if node.name not in matched and node.endpoints}
        known = [(node, matched[node.name]) for node in self._policy.nodes if node.name in matched]
        if not missing or not known:
            return False
        usage = Counter(host.login.ssh_args for _, host in known)
        model = max(known, key=lambda pair: (usage[pair[1].login.ssh_args], len(pair[1].login.ssh_args)))
        logins, _ = on_each(missing, lambda name: self._login_like(*model, missing[name]))
        for name, login in logins.items():
            label = login.address if name in self._fleet.logins else name
            if label not in self._hosts and missing[name].host_keys:
                self._pins.expect(self._connector.route(login).labels(label), missing[name].host_keys)
                self._add_host(label, login, is_listed=False)
        return True

    def _login_like(self, model_node: PolicyNode, model: _Host, node: PolicyNode) -> Login:
        route = self._connector.route(model.login)
        is_inside = endpoint_trait(model_node.address, model_node.port) in model.endpoints
        address, port = node.endpoints[-1 if is_inside else 0]
        login = dataclasses.replace(
            model.login, address=address, port=port, user=model.login.user or route.user, python=node.python or None
        )
        plain = self._connector.route(login)
        inherited = [*inheritance.jump_args(route, plain), *inheritance.credential_args(route, plain)]
        login = dataclasses.replace(login, ssh_args=(*login.ssh_args, *inherited))
        self._connector.route(login)  # here, in parallel, since it runs ssh
        return login

    # The result

    def _members(self) -> list[Member]:
        fleet = self._fleet
        listed = [self._hosts[label] for label in fleet.logins if label not in self._removed]
        if removed := [label for label in fleet.logins if label in self._removed]:
            cause = f"{list_some(removed)} {inflect(len(removed), 'has', 'have')} been removed from the cluster"
            if not listed:
                raise GpufabError(cause, "Write a new inventory with `gpufab init --from NODE`.")
            self._warn(f"{cause}, and is not used. Delete it from {fleet.inventory.path.name}.")
        training = set(fleet.training_nodes())
        if self._policy:
            return self._members_under(self._policy, listed, training)
        return [self._as_listed(host, {}, takes_jobs=host.label in training) for host in listed]

    def _as_listed(self, host: _Host, values: Mapping[str, object], takes_jobs: bool) -> Member:
        settings = self._fleet.settings[host.label].with_values(values)
        return Member(
            host.label,
            host.label,
            True,
            host.login,
            settings,
            takes_jobs,
            greeting=host.greeting,
            is_suspended=host.is_suspended,
        )

    def _members_under(self, policy: Policy, listed: list[_Host], training: set[str]) -> list[Member]:
        first = self._fleet.first
        narrowing = Narrowing(policy, first)
        matched = self._match(policy)
        members = []
        for node in policy.nodes:
            if host := matched.get(node.name):
                self._renew_pin(host, node)
                members.append(self._member(host, node, narrowing, training))
        labels = {member.label for member in members}
        strangers = [host for host in listed if host.label not in labels]
        # They stay visible to `status`, and their jobs to `jobs`.
        members += [
            self._as_listed(host, narrowing.cluster_values, takes_jobs=False)
            for host in strangers
            if host.label not in matched
        ]
        differences = narrowing.differences(len(listed))
        if strangers:
            differences.append(f"hosts ({list_some((host.label for host in strangers), 2)}: not in the cluster)")
        if swapped := [host.label for name, host in matched.items() if host.label != name and host.label in matched]:
            differences.append(f"names ({list_some(swapped, 2)}: another node in the cluster)")
        if differences:
            self._warn(
                f"the cluster's policy overrides {self._fleet.inventory.path.name}: {list_some(differences, 6)}. "
                "Admins: run `gpufab bootstrap` to change the policy. "
                "Members: remove that from the inventory, or run `gpufab init --from NODE` again."
            )
        return members

    def _member(self, host: _Host, node: PolicyNode, narrowing: Narrowing, training: set[str]) -> Member:
        first = self._fleet.first
        if host.is_listed:
            own = self._fleet.settings[host.label]
            is_wanted = host.label in training
            if is_wanted and not node.takes_jobs and first.is_set("train_group"):
                narrowing.note("train_group", node.name)
        else:
            own = first.without_host()
            is_new = 0 < first.number("cluster_policy_serial") < node.since
            is_wanted = is_new and first.text("train_group") in ("", "all")
        return Member(
            name=node.name,
            label=host.label,
            is_listed=host.is_listed,
            login=dataclasses.replace(host.login, python=node.python or host.login.python),
            settings=own.with_values(narrowing.values(node, own)),
            takes_jobs=node.takes_jobs and is_wanted,
            former_names=node.former_names,
            greeting=host.greeting,
            is_suspended=host.is_suspended,
        )

    def _renew_pin(self, host: _Host, node: PolicyNode) -> None:
        """Accept a key that the login refused, if the policy has it. The policy came from another node, then."""
        key = self._pins.presented.get(host.label)
        has_failed = host.greeting and host.greeting.error
        if not (key and has_failed and host.pinned) or key in host.pinned or key not in node.host_keys:
            return
        labels = self._connector.route(host.login).labels(host.label)
        self._pins.forget(labels)
        self._pins.pin(labels, key)
        host.greeting = None
        self._warn(f"{node.name} has a new host key, which an admin has trusted. Pinned {fingerprint(key)}.")
