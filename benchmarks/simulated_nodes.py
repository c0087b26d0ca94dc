"""An SSH server for many simulated nodes, which answer the agent's requests from memory. It runs nothing.

A node reports a resource as changed unless it has been sent the same one before. Of all that resources would do, it
keeps only the small files that the controller reads back.
"""

import base64
import contextlib
import fnmatch
import hashlib
import io
import json
import os
import resource
import selectors
import socket
import sys
import threading
import zlib
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import paramiko
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from paramiko.common import AUTH_SUCCESSFUL, OPEN_SUCCEEDED

from provision.node.converge import parse
from provision.node.resources.base import Resource
from provision.node.resources.commands import KeyPair
from provision.node.resources.files import File, JoinedFile
from provision.node.resources.images import PublishedImage, PulledImage
from provision.shared import disk, loader, paths, wire
from provision.shared.protocol import frames

Json = dict[str, Any]

_GPUS = 8
_KEY_BYTES = {"ssh-ed25519": 32, "ecdsa-sha2-nistp256": 65, "ssh-rsa": 385}
_GUARDED_PATH = "/etc/ssh/sshd_config.d/00-gpufab.conf"  # a change to it needs a second login
_IDLE_SECONDS = 3000  # Paramiko would wake ten times a second for each connection
_common_values: dict[str, Any] = {}  # by digest, decoded once for all nodes


def new_private_key() -> str:
    encoding, key_format = serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH
    return Ed25519PrivateKey.generate().private_bytes(encoding, key_format, serialization.NoEncryption()).decode()


def _public_key(kind: str) -> str:
    """Random bytes of a real key's size, so that it compresses no better."""
    blob = paramiko.Message().add_string(kind).add_string(os.urandom(_KEY_BYTES[kind])).asbytes()
    return f"{kind} {base64.b64encode(blob).decode()} root\n"


class Node:
    def __init__(self, number: int) -> None:
        self.name = f"node{number}"
        self.address = f"10.1.{number // 250}.{number % 250 + 1}"
        self.host_key = paramiko.Ed25519Key.from_private_key(io.StringIO(new_private_key()))
        self.files = {
            "/etc/ssh/ssh_config": "Include /etc/ssh/ssh_config.d/*.conf\n",
            "/etc/ssh/sshd_config": "Include /etc/ssh/sshd_config.d/*.conf\n",
            "/etc/ssh/ssh_host_ed25519_key.pub": f"ssh-ed25519 {self.host_key.get_base64()} root\n",
            "/etc/ssh/ssh_host_ecdsa_key.pub": _public_key("ecdsa-sha2-nistp256"),
            "/etc/ssh/ssh_host_rsa_key.pub": _public_key("ssh-rsa"),
        }
        self.joined: dict[str, tuple[str, str]] = {}  # files whose tail all nodes share in memory
        self.applied: set[bytes] = set()  # the digests of the resources
        self.common: set[str] = set()  # the digests of the common values that it has been sent
        self.has_agent = False
        self.received = self.sent = 0

    def gpus(self) -> Json:
        model = {"name": "NVIDIA H100", "driver": "580.95.05", "capability": 9.0, "mig": False}
        gpus = [{"uuid": f"GPU-{self.name}-{n}", "bus": f"0000:0{n}:00.0", **model} for n in range(_GPUS)]
        return {"gpus": gpus, "gpu_buses": [gpu["bus"] for gpu in gpus], "driver_error": ""}

    def facts(self) -> Json:
        return {
            **{"hostname": self.name, "system": "Debian 12", "distribution": "debian", "family": "debian"},
            **{"version": "12", "codename": "bookworm", "kernel": "6.1.0", "architecture": "amd64"},
            **{"memory": 1 << 40, "cpus": 128, "can_raise_limits": True, "infiniband": False},
            **{"interfaces": {self.address: "eth0"}, "networks": {"10.1.0.0/16": "a route of eth0"}},
            **{"ssh_address": self.address, "ssh_port": 22, "dockerd": "", "installed_by_gpufab": []},
            **{"driver": {"is_held": True}, **self.gpus()},
        }

    def status(self) -> Json:
        gpus = self.gpus()
        for gpu in gpus["gpus"]:
            gpu.update(use=0, memory_used=0, memory_total=81559, temperature=30)
        return {
            **{"managed": True, "load": 0.0, "cpus": 128, "is_whole": True, "docker": {"state": "running"}},
            **{"gpus": {**gpus, "users": []}, "jobs": {}, "deferred": {}, "caches": {}, "health": {}, "disks": {}},
        }

    def read_files(self, patterns: Sequence[str]) -> dict[str, str]:
        found = sorted(path for pattern in patterns for path in fnmatch.filter([*self.files, *self.joined], pattern))
        return {path: self.read(path) for path in found}

    def read(self, path: str) -> str:
        return "".join(self.joined[path]) if path in self.joined else self.files[path]

    def apply(self, item: Resource) -> None:
        if isinstance(item, KeyPair):
            self.files |= {item.path: new_private_key(), f"{item.path}.pub": _public_key("ssh-ed25519")}
        elif isinstance(item, PublishedImage):
            record = {"reference": f"{item.registry}/{item.name}@sha256:{'0' * 64}", "title": item.source["title"]}
            self.files[item.writes()[0]] = disk.record_text(record)
        elif isinstance(item, PulledImage):
            self.files[f"{paths.NODE_IMAGES}/{item.name}.json"] = item.record
        elif isinstance(item, JoinedFile):
            self.joined[item.path] = (item.head, item.tail)
        elif isinstance(item, File) and item.content:
            self.files[item.path] = item.content


class Agent:
    """One session with a node."""

    def __init__(self, node: Node, channel: paramiko.Channel) -> None:
        self._node = node
        self._channel = channel

    def _read(self, size: int) -> bytes:
        data = self._channel.recv(size)
        self._node.received += len(data)
        return data

    def _send(self, frame: Json) -> None:
        data = wire.message_frame(frame)
        self._node.sent += len(data)
        self._channel.sendall(data)

    def _receive(self) -> Any:
        while (frame := wire.read_frame(self._read)) == frames.HEARTBEAT:
            pass
        return frame

    def serve(self) -> None:
        self._channel.sendall(f"{loader.READY}\n".encode())
        wire.read_exactly(self._read, int(wire.read_exactly(self._read, 9)))  # the program that finds a stored agent
        self._channel.sendall(b"+" if self._node.has_agent else b"-")
        if not self._node.has_agent:
            wire.read_exactly(self._read, int(wire.read_exactly(self._read, 8)))
            self._node.has_agent = True
        self._send(dict(frames.HEARTBEAT))
        while True:
            request = self._receive()
            self._send({"type": "reply", "value": getattr(self, f"_{request['method']}")(**request["arguments"])})

    def _facts(self, files: Sequence[str], run_options: Json, timeout: int) -> Json:
        return {"facts": self._node.facts(), "files": self._node.read_files(files)}

    def _stamp(self) -> Any:
        return json.loads(self._node.read(paths.POLICY_STAMP))

    def _policy(self) -> Any:
        return json.loads(self._node.read(paths.POLICY_RECORD))

    def _status(self, **_: object) -> None:
        self._send({"type": "event", "event": {"type": "status", "report": self._node.status()}})

    def _probe(self, items: list[Json]) -> Json:
        return {"guarded": False, "problems": []}

    def _confirm(self) -> bool:
        return True

    def _with_common_values(self, item: Json) -> Json:
        fields = dict(item["fields"])
        for field, (_, digest) in item.get("common", {}).items():
            if digest not in self._node.common:
                self._send({"type": "need", "upload": "common", "about": {"digest": digest}})
                compressed = b"".join(iter(self._receive, b""))
                if digest not in _common_values:
                    _common_values[digest] = json.loads(zlib.decompress(compressed))
                self._node.common.add(digest)
            fields[field] = _common_values[digest]
        return {**item, "fields": fields}

    def _converge(self, items: list[Json], files: Sequence[str]) -> Json:
        parsed = parse(list(map(self._with_common_values, items)))
        is_guarded = False
        for index, (raw, item) in enumerate(zip(items, parsed, strict=True)):
            about = {"role": item.role, "resource": item.resource.label()}
            result = {"type": "result", "item": index, "status": "ok", "message": "", "fix": "", "diff": "", **about}
            digest = hashlib.sha256(json.dumps(raw).encode()).digest()
            if digest not in self._node.applied:
                self._send({"type": "event", "event": {"type": "repairing", **about}})
                self._node.applied.add(digest)
                self._node.apply(item.resource)
                is_guarded |= _GUARDED_PATH in item.resource.writes()
                result |= {"status": "changed", "message": "create"}
            self._send({"type": "event", "event": {**result, "halts": False}})
        return {"guarded": is_guarded, "files": self._node.read_files(files)}


class _Sshd(paramiko.ServerInterface):
    """Admits any key. The benchmark's controller is its only client."""

    def __init__(self) -> None:
        self.command = b""
        self.has_command = threading.Event()

    def get_allowed_auths(self, username: str) -> str:
        return "publickey"

    def check_auth_publickey(self, username: str, key: paramiko.PKey) -> int:
        return AUTH_SUCCESSFUL

    def check_channel_request(self, kind: str, chanid: int) -> int:
        return OPEN_SUCCEEDED

    def check_channel_exec_request(self, channel: paramiko.Channel, command: bytes) -> bool:
        self.command = command
        self.has_command.set()
        return True


def _serve_connection(node: Node, connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sshd = _Sshd()
    with paramiko.Transport(connection) as transport, contextlib.suppress(EOFError, OSError):
        connection.settimeout(_IDLE_SECONDS)
        transport.banner_timeout = transport.handshake_timeout = 3600
        transport.add_server_key(node.host_key)
        transport.start_server(threading.Event(), sshd)
        channel = transport.accept()
        assert channel
        sshd.has_command.wait()
        transport.global_request("ping@gpufab")  # its answer shows that the command has been acknowledged
        if loader.READY.encode() in sshd.command:
            Agent(node, channel).serve()
        else:
            channel.sendall(b"ok\n")
            channel.send_exit_status(0)
            channel.close()
            transport.join()


def serve(count: int, control: Connection) -> None:
    """Send the nodes' ports. Then answer each message with the bytes that they have received and sent since."""
    sys.setswitchinterval(1)  # its threads do little between waits, and there are thousands
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    nodes = {socket.create_server(("127.0.0.1", 0)): Node(number) for number in range(1, count + 1)}
    selector = selectors.DefaultSelector()
    selector.register(control, selectors.EVENT_READ)
    for listener in nodes:
        selector.register(listener, selectors.EVENT_READ, listener)
    control.send([listener.getsockname()[1] for listener in nodes])
    while True:
        for key, _ in selector.select():
            if listener := key.data:
                arguments = (nodes[listener], listener.accept()[0])
                threading.Thread(target=_serve_connection, args=arguments, daemon=True).start()
                continue
            control.recv()
            control.send((sum(node.received for node in nodes.values()), sum(node.sent for node in nodes.values())))
            for node in nodes.values():
                node.received = node.sent = 0
