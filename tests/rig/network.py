"""The network between the servers of a cluster, on loopback. Each route goes through here, so it can be cut."""

import asyncio
from contextlib import suppress
from functools import partial
from itertools import combinations, permutations

from rig.ports import free_ports


class Network:
    """A cut link says nothing, as when packets are dropped. What was sent meanwhile arrives once it is mended."""

    def __init__(self, servers):
        *self._ports, self._nowhere = free_ports(servers + 1)
        self._is_whole = {frozenset(pair): asyncio.Event() for pair in combinations(range(servers), 2)}
        self._listeners = {}
        self._connections = set()
        self.mend()

    async def open(self):
        for near, far in permutations(range(len(self._ports)), 2):
            self._listeners[near, far] = await asyncio.start_server(partial(self._join, near, far), "127.0.0.1", 0)

    def close(self):
        for listener in self._listeners.values():
            listener.close()
        for connection in self._connections:
            connection.cancel()

    def config(self, number):
        """It advertises a port that nothing listens on, or the others would find a way around a cut."""
        ports = [it.sockets[0].getsockname()[1] for (near, _), it in self._listeners.items() if near == number]
        routes = ", ".join(f'"nats://127.0.0.1:{port}"' for port in ports)
        return f"""
            cluster {{
                name: chaos
                listen: "127.0.0.1:{self._ports[number]}"
                advertise: "127.0.0.1:{self._nowhere}"
                no_advertise: true
                ping_interval: 5s
                routes: [{routes}]
            }}
        """

    def cut(self, one, others):
        for other in others:
            self._is_whole[frozenset((one, other))].clear()

    def isolate(self, one):
        self.cut(one, set(range(len(self._ports))) - {one})

    def mend(self):
        for link in self._is_whole.values():
            link.set()

    async def _join(self, near, far, reader, writer):
        self._connections.add(asyncio.current_task())
        is_whole = self._is_whole[frozenset((near, far))]
        try:
            with suppress(OSError, asyncio.CancelledError):
                await is_whole.wait()
                far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._ports[far])
                await asyncio.gather(_carry(reader, far_writer, is_whole), _carry(far_reader, writer, is_whole))
        finally:
            writer.close()
            self._connections.discard(asyncio.current_task())


async def _carry(reader, writer, is_whole):
    try:
        with suppress(OSError):
            while data := await reader.read(262_144):
                await is_whole.wait()
                writer.write(data)
                await writer.drain()
        await is_whole.wait()
    finally:
        writer.close()
