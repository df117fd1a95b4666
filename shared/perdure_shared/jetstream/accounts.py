"""What a managed NATS may limit: how Perdure fits in, and what it says at once where it cannot."""

import logging

from perdure_shared import limits
from perdure_shared.errors import StoreFull
from perdure_shared.jetstream.connection import ApiError, Connection
from perdure_shared.values.json import Json

logger = logging.getLogger("perdure")

NEEDS_MAX_BYTES = 10113
INVALID_STREAM = 10052  # also for a duplicate window that is longer than the server allows
TOO_MANY_CONSUMERS = 10026
TOO_MANY_UNACKNOWLEDGED = 10121

_DEFAULT_BYTES = 2_048 * limits.MIB
# In percent, by the end of a stream's name.
_SHARES = {"LOG": 45, "PAYLOADS": 25, "CMD": 10, "TIMERS": 5, "CHUNKS": 5, "WORK": 3, "ASIDE": 2}
_ENABLE = "enable JetStream for this account"
_MORE_ROOM = "give the account more storage, or if its streams must have a size, lower PERDURE_STORAGE_BYTES"
_NEEDS = {
    TOO_MANY_CONSUMERS: "allow a stream one consumer for each agent, workflow, channel and schedule, and at least 20",
    10027: "allow the account seven streams for each namespace",
    10039: _ENABLE,
    10065: "choose another PERDURE_NAMESPACE, or remove the stream that has those subjects",
    10074: "set PERDURE_REPLICAS=1, or run a cluster",
    10076: _ENABLE,
    10120: "set PERDURE_REPLICAS to a number that the account has a tier for",
}


def what_is_needed(error: Exception) -> str | None:
    """If trying again will not help."""
    if isinstance(error, StoreFull):
        return _MORE_ROOM
    return _NEEDS.get(error.number) if isinstance(error, ApiError) else None


async def limits_of(connection: Connection, replicas: int) -> tuple[dict[str, Json], int]:
    """The account's limits on streams with this many replicas, and how many times each byte counts toward them."""
    account = await connection.api("INFO")
    if (tier := account.get("tiers", {}).get(f"R{replicas}")) is not None:
        return tier["limits"], 1
    return account["limits"], replicas


async def size_for(connection: Connection, stream: str, replicas: int) -> int:
    """Its share of the storage, in an account where each stream must have a size."""
    allowed, copies = await limits_of(connection, replicas)
    of_the_account = allowed["max_storage"] // copies if allowed["max_storage"] > 0 else _DEFAULT_BYTES
    size: int = (connection.settings.storage_bytes or of_the_account) * _SHARES[stream.rpartition("_")[2]] // 100
    if (most := allowed.get("storage_max_stream_bytes", -1)) > 0:
        size = min(size, most)
    logger.warning("this account requires a size for each stream, so %s may hold %.0f MB", stream, size / 1e6)
    return size


async def create_consumer(connection: Connection, endpoint: str, stream: str, config: dict[str, Json]) -> Json:
    """Pulls keep to the largest batch that the server then names."""
    try:
        created = await connection.api(endpoint, {"stream_name": stream, "config": config})
    except ApiError as error:
        if error.number != TOO_MANY_UNACKNOWLEDGED:
            raise
        as_allowed = {name: value for name, value in config.items() if name != "max_ack_pending"}
        created = await connection.api(endpoint, {"stream_name": stream, "config": as_allowed})
    connection.max_batch = created["config"].get("max_batch") or None
    return created
