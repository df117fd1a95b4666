"""One pull request to a consumer. nats-py's `fetch` would hold messages back until its batch is full."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from nats.aio.msg import Msg

from perdure_shared.errors import NoResponders, Unavailable
from perdure_shared.jetstream.connection import LINK_ERRORS, Connection
from perdure_shared.jetstream.streams import SECOND
from perdure_shared.values.json import dumps

_OVERTAKEN_SECONDS = 1


def delivery_numbers(message: Msg) -> list[str]:
    """Its delivery count, its sequence in the stream and in the consumer, and when it was stored."""
    tokens = message.reply.split(".")
    return tokens[4:8] if len(tokens) == 9 else tokens[6:10]


async def pull(
    connection: Connection, consumer: str, count: int, wait: float, max_bytes: int, receive: Callable[[Msg], None]
) -> None:
    """Hand over up to `count` messages that are there, or come within `wait`. `consumer` is `stream.name`."""
    await connection.wait_until_up(5)
    over: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    count = min(count, connection.max_batch or count)
    left = count
    unsent = 0
    status = "200"

    def end() -> None:
        if not over.done():
            over.set_result(None)

    async def on_message(message: Msg) -> None:
        nonlocal left, unsent, status
        if message.reply:  # only the server's own status messages lack one
            left -= 1
            receive(message)
        elif not over.done():
            headers = message.headers or {}
            status = f"{headers.get('Status', '200')} {headers.get('Description', '')}"
            unsent = int(headers.get("Nats-Pending-Messages", left))
            if left > unsent:  # a cluster holds messages back until a majority knows of them, but not its last word
                asyncio.get_running_loop().call_later(_OVERTAKEN_SECONDS, end)
        if left <= unsent:
            end()

    request = {"batch": count, "max_bytes": max_bytes}
    request |= {"expires": int(wait * SECOND)} if wait else {"no_wait": True}
    inbox = connection.nats.new_inbox()
    try:
        subscription = await connection.nats.subscribe(inbox, cb=on_message)
    except LINK_ERRORS as error:
        raise Unavailable(f"cannot subscribe: {error}") from None
    try:
        await connection.send(
            f"{connection.settings.nats_api}.CONSUMER.MSG.NEXT.{consumer}", dumps(request), reply=inbox
        )
        await connection.wait_for(over, wait + (2 if wait else 10))
    except Unavailable:
        if not (wait and over.done() and connection.is_up):
            raise
        # 2.9 says nothing of a request that expires just as a message comes. If the consumer is there, that was all.
        await connection.api(f"CONSUMER.INFO.{consumer}")
        return
    finally:
        with suppress(Unavailable, *LINK_ERRORS):
            if over.done() and not over.cancelled() and over.exception() is None:
                await subscription.unsubscribe()
            elif connection.nats.is_connected:  # what is already on its way must not be dropped
                async with asyncio.timeout(1):
                    await subscription.drain()  # type: ignore[no-untyped-call]
                    # This makes the server forget the request. While it has only a dead one, 2.9 loses a NAK.
                    await connection.api(f"CONSUMER.INFO.{consumer}")
            else:
                await subscription.unsubscribe()
    if status.startswith("503"):
        raise NoResponders(f"consumer {consumer} does not answer")
    if not status.startswith(("200", "404", "408", "409 Message Size", "409 Batch Completed")):
        raise Unavailable(f"consumer {consumer} answered {status}")
