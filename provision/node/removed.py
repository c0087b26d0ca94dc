"""This node's record of the nodes that have been removed from the cluster, and of those that missed a removal."""

from __future__ import annotations

from typing import Any, Mapping

from provision.shared import disk, paths


def names() -> list[str]:
    return list(disk.read_record(paths.REMOVED_RECORD).get("nodes", ()))


def suspended() -> list[str]:
    return list(disk.read_record(paths.REMOVED_RECORD).get("suspended", ()))


def is_suspended_here() -> bool:
    """A node knows this only once another one has brought it the record."""
    listed = suspended()
    return bool(listed) and disk.read_record(paths.POLICY_STAMP).get("name") in listed


def revoked_keys(record: Mapping[str, Any]) -> list[str]:
    """The fingerprints of the root keys that no node may accept."""
    of_removed = [key for identity in record.get("identities", {}).values() for key in identity["keys"]]
    of_suspended = [key for keys in record.get("suspended", {}).values() for key in keys]
    return sorted({*of_removed, *of_suspended, *record.get("retired_keys", ())})
