"""A queued message's id is its sequence and when it was stored, since a stream that is made again reuses sequences."""

from datetime import datetime

from perdure_shared.jetstream.connection import ApiError, Connection
from perdure_shared.jetstream.streams import SECOND


def sequence_of(message_id: str) -> int:
    return int(message_id.partition("@")[0])


async def is_stored(connection: Connection, stream: str, message_id: str) -> bool:
    return await subject_of(connection, stream, message_id) is not None


async def subject_of(connection: Connection, stream: str, message_id: str) -> str | None:
    """None if it is no longer stored."""
    try:
        found = await connection.api(f"STREAM.MSG.GET.{stream}", {"seq": sequence_of(message_id)})
    except ApiError:
        return None
    stored_at = int(message_id.partition("@")[2]) / SECOND
    is_same = abs(datetime.fromisoformat(found["message"]["time"]).timestamp() - stored_at) < 1e-4
    return str(found["message"]["subject"]) if is_same else None
