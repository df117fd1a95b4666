"""Gives the streams of an older release, or of an older nats-server, the settings that new ones get.

NATS cannot change how a stream keeps its messages. Such a stream is mirrored into a spare one and back, which keeps
each message's sequence and time. Every step can be repeated, and services do not start until the last is done.
"""

import asyncio
import time

from perdure_shared.errors import Refusal, Unavailable
from perdure_shared.jetstream.accounts import limits_of
from perdure_shared.jetstream.admin import Admin
from perdure_shared.jetstream.connection import Connection
from perdure_shared.jetstream.log import NatsLog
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
_MAX_BYTES = "perdure.max_bytes"  # kept aside, or NATS would reserve that much twice


async def upgrade(admin: Admin) -> list[str]:
    """The streams that it changed."""
    connection = admin.connection
    log = (await admin.log_info())["config"]
    if log.get("description") == RESTORING:
        raise Refusal("conflict", "the log is being restored; run `perdure audit restore` to its end first")
    changes = await outdated(connection)
    if log.get("description") != UPGRADING and all(map(can_change, changes.values())):
        for name, change in changes.items():
            await update(connection, name, change)
        return list(changes)
    if running := await admin.running_services():
        raise Refusal("conflict", f"stop the services first; these are running: {', '.join(running)}")
    if (await limits_of(connection, 1))[0].get("max_bytes_required"):
        raise Refusal(
            "conflict", "this account requires a size for each stream, so none can be copied; they work as is"
        )
    await update(connection, log["name"], {"description": UPGRADING})
    try:
        changed = await _change_all(connection, changes)
    except Unavailable as error:
        advice = "Delete no stream: mend that, and run this again. The services wait for it"
        raise Unavailable(f"{error.message}. {advice}") from None
    await update(connection, log["name"], {"description": ""})
    return changed


async def _change_all(connection: Connection, changes: dict[str, dict[str, Json]]) -> list[str]:
    changed = []
    for name, wanted in tuning(connection, 1).items():
        if await info_of(connection, _spare(name)) is not None or not can_change(changes.get(name, {})):
            await _make_again(connection, name, wanted)
        elif name in changes:
            await update(connection, name, changes[name])
        else:
            continue
        changed.append(name)
    return changed


def _spare(name: str) -> str:
    return f"{name}_MOVING"


async def _make_again(connection: Connection, name: str, wanted: dict[str, Json]) -> None:
    spare = _spare(name)
    if await info_of(connection, spare) is None:
        await _begin_moving(connection, name, wanted)
    config = (await connection.api(f"STREAM.INFO.{spare}"))["config"]
    if "mirror" in config:
        await _wait_for_copy(connection, name, spare)
        await update(connection, spare, {"mirror": None, "subjects": [f"{name}.moving"]})
    metadata = config["metadata"]
    config |= wanted | {"name": name, "mirror": None, "max_bytes": int(metadata.pop(_MAX_BYTES))}
    subjects = subjects_of(connection.subjects, name)
    found = await info_of(connection, name)
    if found is None or found["config"].get("subjects") != subjects:
        if found is not None:
            await connection.api(f"STREAM.DELETE.{name}")
        await connection.api(f"STREAM.CREATE.{name}", _as_mirror(config, spare))
        await _wait_for_copy(connection, spare, name)
        await connection.api(f"STREAM.UPDATE.{name}", config | {"subjects": subjects})
    await connection.api(f"STREAM.DELETE.{spare}")


async def _begin_moving(connection: Connection, name: str, wanted: dict[str, Json]) -> None:
    """A mirror takes messages out of a work queue, so from here on the spare may have the only copy of some."""
    await update(connection, name, {"subjects": [f"{name}.closed"]})  # senders now fail, and try again
    while consumers := (await connection.api(f"CONSUMER.NAMES.{name}"))["consumers"]:
        for consumer in consumers:  # a work queue lets no mirror in beside them
            await connection.api(f"CONSUMER.DELETE.{name}.{consumer}")
    old = (await connection.api(f"STREAM.INFO.{name}"))["config"]
    metadata = old.get("metadata", {}) | {_MAX_BYTES: str(old["max_bytes"])}
    spare = old | wanted | {"name": _spare(name), "metadata": metadata, "max_bytes": -1}
    await connection.api(f"STREAM.CREATE.{_spare(name)}", _as_mirror(spare, name))


def _as_mirror(config: dict[str, Json], source: str) -> dict[str, Json]:
    return config | {"mirror": {"name": source}, "subjects": None, "allow_atomic": False}


async def _wait_for_copy(connection: Connection, source: str, mirror: str) -> None:
    """By sequence, since the source may shrink meanwhile."""
    original = NatsLog(connection, source)
    reached = 0
    moved_at = time.monotonic()
    while await original.next(">", copied := await NatsLog(connection, mirror).end()) is not None:
        if copied > reached:
            reached = copied
            moved_at = time.monotonic()
        if time.monotonic() - moved_at > _STUCK_SECONDS:
            raise Unavailable(f"NATS has stopped copying {source} to {mirror}; see its log")
        await asyncio.sleep(0.05)
