"""The streams of one namespace. Creating them is safe to repeat, and to race."""

import asyncio
import itertools
from collections.abc import Callable

from perdure_shared import limits
from perdure_shared.errors import Denied, NoResponders, Unavailable
from perdure_shared.jetstream.connection import ApiError, Connection
from perdure_shared.values.json import Json
from perdure_shared.wire.subjects import Subjects

SECOND = 1_000_000_000
RESTORING = "being restored"  # the log's description meanwhile
_STREAM_NOT_FOUND = 10059
_ATTEMPTS = 20


def _configs(subjects: Subjects) -> list[dict[str, Json]]:
    bucket = subjects.stream("PAYLOADS")
    queue = {"retention": "workqueue"}
    return [
        {"name": subjects.stream("LOG"), "subjects": [subjects.log(">")], "duplicate_window": 30 * SECOND},
        {"name": subjects.stream("CMD"), "subjects": [subjects.command("*", "*", "*", "*")], **queue},
        {"name": subjects.stream("WORK"), "subjects": [subjects.work("*", "*")], **queue},
        {"name": subjects.stream("TIMERS"), "subjects": [subjects.timer("*")], **queue},
        {
            "name": subjects.stream("ASIDE"),
            "subjects": [subjects.aside(">")],
            "max_msgs_per_subject": 1,
            "max_msgs": 10_000,
            "discard": "old",
        },
        {
            "name": subjects.stream("CHUNKS"),
            "subjects": [subjects.chunks(">")],
            "max_age": limits.CHUNK_SECONDS * SECOND,
            "max_msgs": limits.CHUNK_BATCHES,
            "discard": "old",
        },
        {"name": f"OBJ_{bucket}", "subjects": [f"$O.{bucket}.C.>", f"$O.{bucket}.M.>"], "allow_rollup_hdrs": True},
    ]


def stream_names(subjects: Subjects) -> list[str]:
    return [config["name"] for config in _configs(subjects)]


async def provision(connection: Connection, is_patient: Callable[[], bool] = lambda: False) -> bool:
    """Create what is missing, and leave the rest as its operator has it. False while a restore is unfinished."""
    whole = True
    common = {"storage": "file", "discard": "new", "num_replicas": connection.settings.replicas}
    for config in _configs(connection.subjects):
        for attempt in itertools.count(1):
            try:
                whole &= (await _create(connection, common | config)).get("description") != RESTORING
                break
            except Unavailable as error:  # another replica is creating it, or the cluster has no leader yet
                if (
                    (attempt >= _ATTEMPTS and not is_patient())
                    or isinstance(error, Denied)
                    or connection.closed.is_set()
                ):
                    reason = "start nats-server with JetStream (-js)" if isinstance(error, NoResponders) else error
                    raise Unavailable(f"cannot create stream {config['name']}: {reason}") from None
                await asyncio.sleep(min(0.02 * attempt, 1))
    return whole


async def _create(connection: Connection, config: dict[str, Json]) -> Json:
    try:
        return (await connection.api(f"STREAM.INFO.{config['name']}"))["config"]
    except ApiError as error:
        if error.number != _STREAM_NOT_FOUND:
            raise
        return (await connection.api(f"STREAM.CREATE.{config['name']}", config))["config"]
