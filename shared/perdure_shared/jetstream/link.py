"""nats-py's client, mended so that no dead, frozen or reset link keeps it from the next server."""

import asyncio
from contextlib import suppress
from typing import Any

from nats.aio.client import Client, Srv

_DIAL_SECONDS = 5


class Link(Client):
    def abort(self) -> None:
        """nats-py closes a link politely, and so waits for its unsent bytes to go: on a dead link, for ever.

        What is unsent is dropped, and not sent to the next server: a late ack can hit another's delivery.
        """
        self._pending, self._pending_data_size = [], 0
        link: Any = self._transport
        writer = getattr(link, "_io_writer", None) or getattr(getattr(link, "_ws", None), "_writer", None)
        if writer is not None:
            with suppress(AttributeError):  # early Python 3.11 raises it if a TLS link is closed already
                writer.transport.abort()

    async def _connect_to_server(self, s: Srv) -> None:
        self.abort()
        async with asyncio.timeout(_DIAL_SECONDS):  # nats-py's own timeout leaves out a WebSocket's handshake
            await super()._connect_to_server(s)

    async def _process_connect_init(self) -> None:
        try:
            await super()._process_connect_init()
        except RuntimeError as error:  # from uvloop, on a socket that has just closed
            raise ConnectionResetError(str(error)) from error

    async def _attempt_reconnect(self) -> None:
        """nats-py stops trying at any error that it does not expect, and tells nobody."""
        while not self.is_closed:
            self.abort()
            try:
                return await super()._attempt_reconnect()
            except Exception as error:
                await self._error_cb(error)
            if not self.is_closed:
                self._status = Client.RECONNECTING
                await asyncio.sleep(self.options["reconnect_time_wait"])

    async def _close(self, status: int, do_cbs: bool = True) -> None:
        if not self.is_connected:
            self.abort()
        await super()._close(status, do_cbs)


async def dial(**options: Any) -> Link:
    link = Link()
    await link.connect(**options)
    return link
