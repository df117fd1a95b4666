"""Gives the streams of an older release, or of an older nats-server, the settings that new ones get.

NATS cannot change how a stream keeps its messages. Such a stream is mirrored into a spare one and back, which keeps
each message's sequence and time. Every step can be repeated, and services do not start until the last is done.
"""

import asyncio
import time

from perdure_shared.errors import Refusal, Unavailable
from perdure_shared.jetstream.admin import Admin
from perdure_shared.jetstream.connection import Connection
from perdure_shared.jetstream.streams import (
    RESTORING,
    UPGRADING,
    can_change,
    info_of,
    outdated,
    subjects_of,
    tuning,
    update,
)
from perdure_shared.values.json import Json

_STUCK_SECONDS = 30


async def upgrade(admin: Admin) -> list[str]:
    """The streams that it changed."""
    connection, log = admin.connection, (await admin.log_info())["config"]
    if log.get("description") == RESTORING:
        raise Refusal("conflict", "the log is being restored; run `perdure audit restore` to its end first")
    changes = await outdated(connection)
    if log.get("description") != UPGRADING and all(map(can_change, changes.values())):
        for name, change in changes.items():
            await update(connection, name, change)
        return list(changes)
    if running := await admin.running_services():
        raise Refusal("conflict", f"stop the services first; these are running: {', '.join(running)}")
    await update(connection, log["name"], {"description": UPGRADING})
    changed = []
    for name, wanted in tuning(connection, 1).items():
        if await info_of(connection, _spare(name)) is not None or not can_change(changes.get(name, {})):
            await _make_again(connection, name, wanted)
        elif name in changes:
            await update(connection, name, changes[name])
        else:
            continue
        changed.append(name)
    await update(connection, log["name"], {"description": ""})
    return changed


def _spare(name: str) -> str:
    return f"{name}_MOVING"


async def _make_again(connection: Connection, name: str, wanted: dict[str, Json]) -> None:
    spare = await info_of(connection, _spare(name))
    if spare is None or "mirror" in spare["config"]:
        if spare is not None:
            await connection.api(f"STREAM.DELETE.{_spare(name)}")
        await update(connection, name, {"subjects": [f"{name}.closed"]})  # senders now fail, and try again
        old = (await connection.api(f"STREAM.INFO.{name}"))["config"]
        while consumers := (await connection.api(f"CONSUMER.NAMES.{name}"))["consumers"]:
            for consumer in consumers:  # a work queue lets no mirror in beside them
                await connection.api(f"CONSUMER.DELETE.{name}.{consumer}")
        await _copy(connection, name, old | wanted | {"name": _spare(name), "subjects": [f"{name}.moving"]})
    config = (await connection.api(f"STREAM.INFO.{_spare(name)}"))["config"]
    config |= {"name": name, "subjects": subjects_of(connection.subjects, name)}
    found = await info_of(connection, name)
    if found is None or found["config"].get("subjects") != config["subjects"]:
        if found is not None:
            await connection.api(f"STREAM.DELETE.{name}")
        await _copy(connection, _spare(name), config)
    await connection.api(f"STREAM.DELETE.{_spare(name)}")


async def _copy(connection: Connection, source: str, config: dict[str, Json]) -> None:
    """The new stream is a mirror until it has everything, and only then takes its own subjects."""
    name = config["name"]
    mirror = {"mirror": {"name": source}, "subjects": None, "allow_atomic": False}
    await connection.api(f"STREAM.CREATE.{name}", config | mirror)
    most, moved_at = 0, time.monotonic()
    while (copied := await _count(connection, name)) < await _count(connection, source):
        if copied > most:
            most, moved_at = copied, time.monotonic()
        if time.monotonic() - moved_at > _STUCK_SECONDS:
            raise Unavailable(f"NATS has stopped copying {source}, which is still whole; run this again")
        await asyncio.sleep(0.05)
    await connection.api(f"STREAM.UPDATE.{name}", config)


async def _count(connection: Connection, name: str) -> int:
    return int((await connection.api(f"STREAM.INFO.{name}"))["state"]["messages"])
