"""Answering requests about the cluster's policy and this node's identity."""

from __future__ import annotations

from typing import Collection

from provision.shared import disk, paths
from provision.shared.protocol.call import Json
from provision.shared.protocol.cluster import Cluster


class Requests(Cluster):
    def stamp(self) -> Json:
        stamp = disk.read_record(paths.POLICY_STAMP)
        traits = stamp.get("removed", {})
        # A cluster without a policy has the record of removed nodes too.
        record = disk.read_record(paths.REMOVED_RECORD) or {"serial": 0, "nodes": list(traits)}
        removed = {name: traits.get(name, []) for name in record["nodes"]}
        suspended = _host_keys(record.get("suspended", ()))
        return {**stamp, "removed": removed, "removed_serial": record["serial"], "suspended": suspended}

    def policy(self) -> Json:
        return disk.read_record(paths.POLICY_RECORD)


def _host_keys(names: Collection[str]) -> dict[str, list[str]]:
    """What a controller can recognize these nodes by. Machines from one image may share keys, which are left out."""
    entries = disk.read_record(paths.POLICY_RECORD).get("nodes", ()) if names else ()
    keys = {entry["name"]: set(entry["host_keys"]) for entry in entries}
    of_others = {key for name in keys if name not in names for key in keys[name]}
    return {name: sorted(keys.get(name, set()) - of_others) for name in names}
