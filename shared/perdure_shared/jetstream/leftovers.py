"""Removes what is left of uploads that were cut off, say by the death of their process."""

import asyncio
import logging
from datetime import datetime

from perdure_shared import limits
from perdure_shared.errors import Unavailable
from perdure_shared.jetstream.connection import ApiError, Connection
from perdure_shared.jetstream.log import NO_MESSAGE, NatsLog
from perdure_shared.jetstream.payloads import NatsPayloads
from perdure_shared.wire import uploads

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


async def remove_lone_parts_for_ever(connection: Connection) -> None:
    """Those of a large command that never came. A command that waits in its queue keeps its parts."""
    commands = NatsLog(connection, connection.subjects.stream("CMD"))
    earlier: dict[str, int] = {}
    while True:
        try:
            found = await commands.subjects(connection.subjects.command("*", uploads.UPLOADS, "*", "*"))
            for subject in [subject for subject, count in found.items() if earlier.get(subject) == count]:
                if not set(subject) & set("*>") and not await _may_have_a_command(connection, subject):
                    await commands.purge(subject)
            earlier = found
        except Unavailable as error:
            logger.debug("cannot look for leftovers of commands: %s", error)
            earlier = {}
        await asyncio.sleep(limits.LEFTOVER_SECONDS)


async def _may_have_a_command(connection: Connection, parts: str) -> bool:
    """One that came much later than the last part is another."""
    uploaded_at = await _time_of(connection, {"last_by_subj": parts})
    oldest_at = await _time_of(connection, {"seq": 1, "next_by_subj": uploads.commands_subject(parts)})
    if uploaded_at is None or oldest_at is None:
        return False
    return (oldest_at - uploaded_at).total_seconds() < limits.LEFTOVER_SECONDS


async def _time_of(connection: Connection, which: dict[str, str | int]) -> datetime | None:
    try:
        found = await connection.api(f"STREAM.MSG.GET.{connection.subjects.stream('CMD')}", which)
    except ApiError as error:
        if error.number != NO_MESSAGE:
            raise
        return None
    return datetime.fromisoformat(found["message"]["time"])
