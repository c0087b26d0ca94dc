"""The lab's network: a bridge in a namespace of its own, and one link from this machine to it.

Keeping the bridge out of this machine's namespace keeps its firewall (Docker's, ufw) out of the
hosts' traffic, and leaves no path from the hosts to anything beyond this machine.
"""

import socket
import subprocess
from pathlib import Path

from provision.lab import commands, layout

BRIDGE = "bridge0"


def on_bridge(argv: commands.Argv) -> commands.Argv:
    """The command that runs `argv` in the bridge's namespace."""
    return ["nsenter", f"--net={_namespace()}", *argv]


def create() -> None:
    prefix = layout.SUBNET.prefixlen
    _namespace().touch()
    commands.run(["unshare", f"--net={_namespace()}", "true"])
    commands.run(["ip", "link", "add", layout.NAME, "type", "veth", "peer", "uplink", "netns", _namespace()])
    for step in (
        "link set lo up",
        # Without an address of its own, a bridge takes another each time a port comes or goes.
        f"link add {BRIDGE} address {mac(layout.SERVER_ADDRESS)} type bridge",
        f"address add {layout.SERVER_ADDRESS}/{prefix} dev {BRIDGE}",
        f"link set {BRIDGE} up",
        f"link set uplink master {BRIDGE} up",
    ):
        commands.run(on_bridge(["ip", *step.split()]))
    Path("/proc/sys/net/ipv4/conf", layout.NAME, "forwarding").write_text("0")
    ipv6 = Path("/proc/sys/net/ipv6/conf", layout.NAME, "disable_ipv6")
    if ipv6.exists():
        ipv6.write_text("1")
    commands.run(["ip", "address", "add", f"{layout.MACHINE_ADDRESS}/{prefix}", "dev", layout.NAME])
    commands.run(["ip", "link", "set", layout.NAME, "up"])


def exists() -> bool:
    return any(name == layout.NAME for _, name in socket.if_nameindex())


def add_tap(port: str) -> None:
    """Give the bridge a port that QEMU can open."""
    commands.run(on_bridge(["ip", "tuntap", "add", port, "mode", "tap"]))
    commands.run(on_bridge(["ip", "link", "set", port, "master", BRIDGE, "up"]))


def unplug(port: str) -> None:
    """Remove a host's link to the bridge, if it has one."""
    subprocess.run(on_bridge(["ip", "link", "delete", port]), env=commands.environment(), capture_output=True)


def destroy() -> None:
    if exists():
        commands.run(["ip", "link", "delete", layout.NAME], contained=False)
    if _namespace().exists() and _namespace().stat().st_dev != layout.running().stat().st_dev:
        commands.run(["umount", "--lazy", _namespace()], contained=False)


def mac(address: str) -> str:
    """A hardware address that follows from the IP address, so that no ARP entry goes stale."""
    return "02:00:" + socket.inet_aton(address).hex(":")


def _namespace() -> Path:
    return layout.running() / "network"
