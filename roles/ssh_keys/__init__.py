"""Root on any node reaches root on any other, by name, by key, with no prompt."""

import json

from provision.node.resources.removal import RevokedPeers
from provision.role import (
    Block,
    Check,
    Cluster,
    Directory,
    File,
    Keep,
    KeyPair,
    Node,
    Resources,
    common,
    include_drop_in,
    paths,
    programs,
)

KEY = "/root/.ssh/gpufab_ed25519"
CLIENT_CONFIG = "/etc/ssh/ssh_config"
DROP_IN = "/etc/ssh/ssh_config.d/gpufab.conf"
FILES = (f"{KEY}.pub", "/etc/ssh/ssh_host_*_key.pub", CLIENT_CONFIG)


def identity(cluster: Cluster, node: Node) -> Resources:
    yield File(paths.REMOVED_RECORD, cluster.removed_record)
    yield from programs(node, "ssh", "ssh-keygen")
    yield Directory("/root/.ssh", private=True)
    yield KeyPair(KEY)


def trust(cluster: Cluster, node: Node) -> Resources:
    yield from cluster.once(_blocks)
    # Under --check, a client that is not installed yet has no file. Its package brings one with an Include.
    if CLIENT_CONFIG in node.files or "ssh" not in node.facts.missing_programs:
        yield from include_drop_in(CLIENT_CONFIG, node.files.get(CLIENT_CONFIG, ""), DROP_IN)
    yield from cluster.once(_revocations)


def _blocks(cluster: Cluster) -> list[Block]:
    peers = [peer for peer in cluster.nodes if "ssh_keys" in peer.roles]
    removed = json.loads(cluster.removed_record or "{}")
    keys = [_authorized_keys_line(peer) for peer in peers if peer.name not in cluster.suspended]
    known_hosts = [line for peer in peers for line in _known_hosts_lines(peer)]
    config = [*_client_config(peers), *_blocking_config(removed.get("nodes", []))]
    return [
        Block(paths.ROOT_AUTHORIZED_KEYS, "cluster", common("authorized_keys", keys), private=True),
        Block("/etc/ssh/ssh_known_hosts", "cluster", common("known_hosts", known_hosts)),
        Block(DROP_IN, "cluster", common("ssh_config", config)),
    ]


def _revocations(cluster: Cluster) -> list[RevokedPeers]:
    removed = json.loads(cluster.removed_record or "{}")
    if removed.get("identities") or removed.get("suspended"):
        return [RevokedPeers.of(removed, [peer.name for peer in cluster.nodes])]
    return []


def login(cluster: Cluster, node: Node) -> Resources:
    """Each node logs in to the next, so that every client and every sshd is tried once."""
    if node.name in cluster.suspended:
        return
    position = cluster.nodes.index(node)
    following = cluster.nodes[position + 1 :] + cluster.nodes[:position]
    peer = next((peer for peer in following if _is_ready(peer) and peer.name not in cluster.suspended), node)
    yield Check(
        "root's login",
        ["ssh", "-o", "BatchMode=yes", "-o", "ConnectTimeout=15", f"root@{peer.name}", "true"],
        problem=f"root cannot log in to {peer.name} by key:",
        fix=f"Try `ssh -v {peer.name}` as root here. On {peer.name}, `journalctl -u ssh` gives sshd's reason "
        "(often AllowUsers, AllowGroups or a firewall).",
        once_for=[node.files.get(f"{KEY}.pub", ""), *map(str, _known_hosts_lines(peer))],
    )


def _is_ready(peer: Node) -> bool:
    return bool(peer.selected and peer.known and "ssh_keys" in peer.roles and not peer.stopped)


def _tagged(key: str, name: str) -> str:
    return " ".join([*key.split()[:2], f"gpufab:{name}"])


def _authorized_keys_line(peer: Node) -> str | Keep:
    key = peer.files.get(f"{KEY}.pub")
    return _tagged(key, peer.name) if key else Keep(f"gpufab:{peer.name}")


def _known_hosts_lines(peer: Node) -> list[str | Keep]:
    names = dict.fromkeys((peer.name, peer.address))
    hosts = ",".join(name if peer.port == 22 else f"[{name}]:{peer.port}" for name in names)
    keys = [text for path, text in peer.files.items() if path.startswith("/etc/ssh/ssh_host_") and text.strip()]
    return [f"{hosts} {_tagged(key, peer.name)}" for key in keys] or [Keep(f"gpufab:{peer.name}")]


def _client_config(peers: list[Node]) -> list[str | Keep]:
    """Only root-to-root logins within the cluster are affected. A port given with -p still wins."""
    lines: list[str | Keep] = []
    for peer in peers:
        # Only an address from the inventory is listed, so that the file is the same while the node is down.
        is_configured = peer.address in (peer.settings.text("ansible_host"), peer.settings.text("cluster_address"))
        names = f"{peer.name},{peer.address}" if peer.address and is_configured else peer.name
        lines += [f"Match localuser root user root originalhost {names}", f"    IdentityFile {KEY}"]
        if peer.port != 22:
            lines.append(f"    Port {peer.port}")
    return lines


def _blocking_config(removed: list[str]) -> list[str]:
    """Jobs of older releases do not read the record of removals, so ssh itself must refuse to connect."""
    if not removed:
        return []
    return [f"Match localuser root user root originalhost {','.join(removed)}", "    ProxyCommand false"]
