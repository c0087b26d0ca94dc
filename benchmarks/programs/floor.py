"""The least that a tool on Paramiko can do: log in to all hosts, start Python, and ask dpkg and systemd once.

It checks no host key, reads no inventory, and compares and repairs nothing. Usage: floor.py KEY PORT ADDRESS...
"""

import shlex
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import paramiko

ASK = "import json, subprocess as s; s.run(['dpkg-query', '-W', 'less']); s.run(['systemctl', 'is-active', 'cron'])"
key = paramiko.Ed25519Key(filename=sys.argv[1])


def context(address: str) -> int:
    link = socket.create_connection((address, int(sys.argv[2])))
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with paramiko.Transport(link) as transport:
        transport.connect(username="root", pkey=key)
        channel = transport.open_session()
        channel.exec_command(shlex.join(["python3", "-ISc", ASK]))
        return channel.recv_exit_status()


with ThreadPoolExecutor(len(sys.argv)) as pool:
    sys.exit(max(pool.map(context, sys.argv[3:])))
