"""The streams of one namespace. Creating them is safe to repeat, and to race."""

import asyncio
import itertools
import logging
from collections.abc import Callable

from perdure_shared import limits
from perdure_shared.errors import Denied, NoResponders, Refusal, Unavailable
from perdure_shared.jetstream.accounts import INVALID_STREAM, NEEDS_MAX_BYTES, size_for, what_is_needed
from perdure_shared.jetstream.connection import ApiError, Connection
from perdure_shared.values.json import Json
from perdure_shared.wire.subjects import Subjects

logger = logging.getLogger("perdure")

SECOND = 1_000_000_000
RESTORING = "being restored"  # the log's description meanwhile
UPGRADING = "being upgraded"
OUTDATED = "the streams have older settings, with which NATS syncs the disk far more often than it need"
HOW_TO_UPGRADE = "stop the services, and run `perdure upgrade` as admin"
STREAM_NOT_FOUND = 10059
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


def tuning(connection: Connection, replicas: int) -> dict[str, dict[str, Json]]:
    """By stream, what spares one server its syncs. A cluster groups its writes by itself."""
    if replicas > 1 or not connection.merges_syncs:
        return {}
    stream = connection.subjects.stream
    batches = {"allow_atomic": True}
    settings: dict[str, dict[str, Json]] = {
        stream("LOG"): batches,
        stream("CMD"): {**batches, "retention": "limits"},  # see sweeping.py
        stream("WORK"): batches,
        stream("TIMERS"): batches,
    }
    if not connection.is_to_a_cluster:  # such a stream can never be given replicas
        settings[stream("CHUNKS")] = {"persist_mode": "async"}
    return settings


def stream_names(subjects: Subjects) -> list[str]:
    return [config["name"] for config in _configs(subjects)]


def subjects_of(subjects: Subjects, stream: str) -> list[str]:
    return next(list(config["subjects"]) for config in _configs(subjects) if config["name"] == stream)


async def provision(
    connection: Connection, is_patient: Callable[[], bool] = lambda: False, replicas: int | None = None
) -> bool:
    """Create what is missing, and leave the rest as its operator has it. False while a restore is unfinished.

    Unless the settings name a number of replicas, each stream gets as many as the log has, and a new log `replicas`.
    """
    whole, settings = True, connection.settings
    is_set = "replicas" in settings.model_fields_set
    replicas = settings.replicas if is_set else replicas or 1
    for config in _configs(connection.subjects):
        common = {"storage": "file", "discard": "new", "num_replicas": replicas}
        config = common | config | tuning(connection, replicas).get(config["name"], {})
        found = await _create_in_the_end(connection, config, is_patient)
        if found.get("description") == UPGRADING:  # a stream that is missing now is on its way back
            raise Unavailable("the streams are being upgraded; run `perdure upgrade` to its end first")
        whole &= found.get("description") != RESTORING
        if not is_set and config["name"] == connection.subjects.stream("LOG"):
            replicas = found["num_replicas"]
    return whole


async def provision_outbox(connection: Connection, stream: str, subject: str) -> None:
    log = await connection.api(f"STREAM.INFO.{connection.subjects.stream('LOG')}")
    config = {
        "name": stream,
        "subjects": [subject],
        "storage": "file",
        "num_replicas": log["config"]["num_replicas"],
        "max_age": limits.OUTBOX_DAYS * 86_400 * SECOND,
        "max_msgs": limits.OUTBOX_NOTICES,
        "discard": "new",  # so that a delivery fails in plain sight, rather than push out one that is unread
    }
    if (found := await _create_in_the_end(connection, config, lambda: False))["subjects"] != [subject]:
        raise Refusal("invalid", f"the stream {stream} is for {', '.join(found['subjects'])}, and not for {subject}")


async def _create_in_the_end(connection: Connection, config: dict[str, Json], is_patient: Callable[[], bool]) -> Json:
    """Another replica may be creating it, or the cluster may have no leader yet."""
    for attempt in itertools.count(1):
        try:
            return (await info_of(connection, config["name"]) or await _create(connection, config))["config"]
        except Unavailable as error:
            need = what_is_needed(error)
            reason = "start nats-server with JetStream (-js)" if isinstance(error, NoResponders) else error
            problem = f"cannot create stream {config['name']}: {reason}" + (f"; {need}" if need else "")
            is_in_vain = attempt >= _ATTEMPTS and (need or not is_patient())
            if is_in_vain or isinstance(error, Denied) or connection.closed.is_set():
                raise Unavailable(problem) from None
            if attempt == _ATTEMPTS:
                logger.warning("still trying: %s", problem)
            await asyncio.sleep(min(0.02 * attempt, 1))


async def _create(connection: Connection, config: dict[str, Json]) -> Json:
    try:
        return await connection.api(f"STREAM.CREATE.{config['name']}", config)
    except ApiError as error:
        if error.number == NEEDS_MAX_BYTES and "max_bytes" not in config:
            config["max_bytes"] = await size_for(connection, config["name"], config["num_replicas"])
        elif error.number == INVALID_STREAM and "duplicate_window" in config:
            del config["duplicate_window"]  # it then gets the longest that is allowed
        else:
            raise
    return await _create(connection, config)


async def info_of(connection: Connection, stream: str) -> dict[str, Json] | None:
    try:
        return await connection.api(f"STREAM.INFO.{stream}")
    except ApiError as error:
        if error.number != STREAM_NOT_FOUND:
            raise
        return None


async def update(connection: Connection, stream: str, change: dict[str, Json]) -> None:
    config = (await connection.api(f"STREAM.INFO.{stream}"))["config"]
    await connection.api(f"STREAM.UPDATE.{stream}", config | change)


async def outdated(connection: Connection) -> dict[str, dict[str, Json]]:
    """By stream, the tuning that it lacks."""
    found = {}
    for name, wanted in tuning(connection, 1).items():
        info = await info_of(connection, name)
        if info is None or info["config"]["num_replicas"] > 1:
            continue
        if lacking := {key: value for key, value in wanted.items() if info["config"].get(key) != value}:
            found[name] = lacking
    return found


def can_change(lacking: dict[str, Json]) -> bool:
    """NATS fixes the rest when it makes a stream."""
    return lacking.keys() <= {"allow_atomic"}


async def tune_in_place(connection: Connection) -> bool:
    """Whether anything is left for `perdure upgrade`. Whoever could change the log could empty it, so few users may."""
    changes = await outdated(connection)
    for name, lacking in changes.items():
        if "allow_atomic" in lacking:
            try:
                await update(connection, name, {"allow_atomic": True})
            except Denied:
                return True
    return not all(map(can_change, changes.values()))
