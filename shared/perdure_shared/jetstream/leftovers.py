"""Removes the chunks of uploads that were cut off, say by the death of their process."""

import asyncio
import logging

from perdure_shared import limits
from perdure_shared.errors import Unavailable
from perdure_shared.jetstream.payloads import NatsPayloads

logger = logging.getLogger("perdure")


async def remove_leftovers_for_ever(payloads: NatsPayloads) -> None:
    """An upload that has not grown between two looks is dead. No clock is asked, so none can mislead."""
    earlier: dict[str, int] = {}
    while True:
        try:
            unlisted = await payloads.unlisted()
            for nuid in [nuid for nuid, count in unlisted.items() if earlier.get(nuid) == count]:
                if not set(nuid) & set("*>"):  # a stray's subject may hold those, and they would match every payload
                    await payloads.remove_chunks(nuid)
            earlier = unlisted
        except Unavailable as error:
            logger.debug("cannot look for leftovers of payloads: %s", error)
            earlier = {}
        await asyncio.sleep(limits.LEFTOVER_SECONDS)
