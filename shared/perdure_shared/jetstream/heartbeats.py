"""Heartbeats for leases, on a thread and a connection of their own.

On the service's event loop, one step that blocks it would lose every lease in the process, and then do the same to
each replica that took the work over.
"""

import asyncio
import math
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

from perdure_shared.errors import Unavailable
from perdure_shared.jetstream.connection import Connection
from perdure_shared.settings import Settings


@dataclass
class Pulse:
    """The heartbeats of one delivery. Its times are by the monotonic clock."""

    ack_subject: str
    lease: float
    renewed_at: float
    until: float = -math.inf

    @property
    def has_lapsed(self) -> bool:
        return time.monotonic() - self.renewed_at > self.lease

    def note_beat(self) -> None:
        now = time.monotonic()
        if now - self.renewed_at <= self.lease:
            self.renewed_at = now


class Heartbeats:
    def __init__(self, settings: Settings, sender_token: str) -> None:
        self._settings = settings
        self._sender_token = sender_token
        self._pulses: dict[str, Pulse] = {}
        self._stopped = False
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()), name="heartbeats", daemon=True)

    def keep(self, pulse: Pulse, until: float) -> None:
        pulse.until = until
        self._pulses[pulse.ack_subject] = pulse
        if self._thread.ident is None:
            self._thread.start()

    def drop(self, pulse: Pulse) -> None:
        pulse.until = -math.inf
        self._pulses.pop(pulse.ack_subject, None)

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
            for pulse in list(self._pulses.values()):
                if time.monotonic() < pulse.until:
                    await connection.send(pulse.ack_subject, b"+WPI")
                    pulse.note_beat()
                    last = pulse.ack_subject
            if last in self._pulses and connection.is_to_a_cluster:
                await connection.request(last, b"+WPI", patience)
