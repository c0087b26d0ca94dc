"""Deciding from the nodes' stamps which nodes have been removed, and which have the newest policy. No I/O."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from provision.shared.errors import GpufabError
from provision.shared.jobs import stored

_MAX_SOURCES = 5


@dataclass(frozen=True)
class Stamp:
    """Who a node is and which policy it has, in a few bytes. All is empty on a node without a policy."""

    name: str = ""
    id: str = ""
    cluster: str = ""
    serial: int = 0
    written: float = 0
    removed: Mapping[str, Sequence[str]] = field(default_factory=dict)  # as in Policy
    removed_serial: int = 0
    suspended: Mapping[str, Sequence[str]] = field(default_factory=dict)  # those that missed a removal, likewise

    @classmethod
    def parse(cls, raw: Mapping[str, Any]) -> "Stamp":
        try:
            stamp = stored.load(cls, raw)
            traits = [trait for traits in (*stamp.removed.values(), *stamp.suspended.values()) for trait in traits]
            numbers = (stamp.serial, stamp.written, stamp.removed_serial)
            has_texts = all(isinstance(text, str) for text in (stamp.name, stamp.id, stamp.cluster, *traits))
            if has_texts and all(isinstance(number, int | float) for number in numbers):
                return stamp
        except (AttributeError, TypeError):
            pass
        raise GpufabError("the node's record of its identity is damaged", "Ask an admin to run `gpufab bootstrap`.")

    def removes(self, name: str, traits: Collection[str]) -> bool:
        """Whether this node holds that the machine with this name and these traits has been removed."""
        return name in self.removed or any(trait in traits for known in self.removed.values() for trait in known)


def policy_sources(stamps: Mapping[str, Stamp]) -> list[str]:
    """A few nodes to read the policy from, the newest first. The cluster is the one that most nodes belong to."""
    clusters = Counter(stamp.cluster for stamp in stamps.values() if stamp.cluster)
    if not clusters:
        return []
    cluster = clusters.most_common(1)[0][0]
    members = [name for name, stamp in stamps.items() if stamp.cluster == cluster]
    return sorted(members, key=lambda name: (stamps[name].serial, stamps[name].written), reverse=True)[:_MAX_SOURCES]


def removed_hosts(stamps: Mapping[str, Stamp], traits: Mapping[str, Collection[str]]) -> set[str]:
    """The hosts of `traits` that the cluster has removed. Those that have answered are in `stamps`.

    A removed node may claim anything, and a node that was down may not know of a removal or a readmission. So the
    hosts that most nodes accuse lose their say first, and only a newer record on a trusted node clears a host.
    """

    def accused_by(stamp: Stamp) -> list[str]:
        return [host for host in traits if stamp.removes(stamps.get(host, Stamp()).name or host, traits[host])]

    # Nearly all nodes have the same record, so each distinct one is compared with the hosts once.
    distinct = {repr(stamp.removed): stamp for stamp in stamps.values()}
    by_record = {record: accused_by(stamp) for record, stamp in distinct.items()}
    trusted = {host: by_record[repr(stamp.removed)] for host, stamp in stamps.items()}
    accusations: dict[str, int] = {}  # the serial of the newest record against each host
    while suspects := _most_accused(trusted.values(), accusations):
        for accuser, accused in trusted.items():
            for host in suspects.intersection(accused):
                accusations[host] = max(accusations.get(host, 0), stamps[accuser].removed_serial)
        trusted = {host: accused for host, accused in trusted.items() if host not in suspects}
    if not trusted:
        return set(accusations)
    newest = max(trusted, key=lambda host: stamps[host].removed_serial)
    uncleared = {host for host, serial in accusations.items() if serial >= stamps[newest].removed_serial}
    return uncleared.union(trusted[newest])


def suspended_hosts(stamps: Mapping[str, Stamp], traits: Mapping[str, Collection[str]]) -> set[str]:
    """The hosts of `traits` that missed a removal. The removed node has had root there, so they lose their say too."""
    if not any(stamp.suspended for stamp in stamps.values()):
        return set()
    merged = {host: replace(stamp, removed={**stamp.suspended, **stamp.removed}) for host, stamp in stamps.items()}
    excluded = removed_hosts(merged, traits)
    trusted = [stamps[host] for host in stamps.keys() - excluded] or list(stamps.values())
    accusers = [Stamp(removed=stamp.suspended) for stamp in trusted]
    return {
        host
        for host in excluded
        if any(accuser.removes(stamps.get(host, Stamp()).name or host, traits[host]) for accuser in accusers)
    }


def _most_accused(lists: Iterable[Sequence[str]], settled: Collection[str]) -> set[str]:
    counts = Counter(host for accused in lists for host in accused if host not in settled)
    most = max(counts.values(), default=0)
    return {host for host, count in counts.items() if count == most}
