"""Heartbeats for leases, on a thread and a connection of their own.

On the service's event loop, one step that blocks it would lose every lease in the process, and then do the same to
each replica that took the work over.
"""

import asyncio
import threading
import time
from contextlib import suppress

from perdure_shared.errors import Unavailable
from perdure_shared.jetstream.connection import Connection
from perdure_shared.settings import Settings


class Heartbeats:
    def __init__(self, settings: Settings, sender_token: str) -> None:
        self._settings = settings
        self._sender_token = sender_token
        self._until: dict[str, float] = {}
        self._stopped = False
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()), name="heartbeats", daemon=True)

    def keep(self, ack_subject: str, until: float) -> None:
        self._until[ack_subject] = until
        if self._thread.ident is None:
            self._thread.start()

    def drop(self, ack_subject: str) -> None:
        self._until.pop(ack_subject, None)

    def stop(self) -> None:
        self._stopped = True

    async def _run(self) -> None:
        while not self._stopped:
            connection = Connection(self._settings, self._sender_token)
            try:
                await connection.open(self._settings.lease)
            except Unavailable:
                await asyncio.sleep(0.2)
                continue
            while not (self._stopped or connection.closed.is_set()):
                pause = min(self._settings.lease / 5, 2)
                await asyncio.gather(self._beat(connection, pause), asyncio.sleep(pause))
            await connection.close()

    async def _beat(self, connection: Connection, patience: float) -> None:
        """In a cluster the last asks for an answer, or this connection would never leave a server that is cut off."""
        last = None
        with suppress(Unavailable):
            for subject in list(self._until):
                if time.monotonic() < self._until.get(subject, 0):
                    await connection.send(subject, b"+WPI")
                    last = subject
            if last in self._until and connection.is_to_a_cluster:
                await connection.request(last, b"+WPI", patience)
