"""Relays a port of a lab host to its sshd, and holds all data back, since the lab's kernel may have no netem.

Usage: delay.py ADDRESS PORT ROUND_TRIP_MS
"""

import asyncio
import contextlib
import sys
import time

ADDRESS, PORT, ONE_WAY_SECONDS = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]) / 2000


async def forward(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
    under_way: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

    async def deliver() -> None:
        while True:
            due, data = await under_way.get()
            await asyncio.sleep(due - time.monotonic())
            if not data:
                target.close()
                return
            target.write(data)

    delivery = asyncio.create_task(deliver())
    with contextlib.suppress(OSError):
        while data := await source.read(1 << 16):
            under_way.put_nowait((time.monotonic() + ONE_WAY_SECONDS, data))
    under_way.put_nowait((time.monotonic() + ONE_WAY_SECONDS, b""))
    await delivery


async def relay(from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
    await asyncio.sleep(3 * ONE_WAY_SECONDS)  # TCP's handshake
    from_sshd, to_sshd = await asyncio.open_connection(ADDRESS, 22)
    await asyncio.gather(forward(from_client, to_sshd), forward(from_sshd, to_client))


async def main() -> None:
    server = await asyncio.start_server(relay, ADDRESS, PORT)
    await server.serve_forever()


asyncio.run(main())
