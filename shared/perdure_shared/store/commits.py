"""Format 1 of the log: a commit as bytes, and back."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

from eventsourcing.persistence import StoredEvent
from pydantic import BaseModel, ConfigDict
from pydantic_core import from_json

from perdure_shared import limits
from perdure_shared.domain.address import Address
from perdure_shared.errors import Corrupt, Newer
from perdure_shared.events.event import Event
from perdure_shared.events.mapper import MAPPERS
from perdure_shared.ports import Headers, Payloads, Record
from perdure_shared.values.json import Json, check_size, dumps

FORMAT = 1
VERSION_HEADER = "Perdure-Version"
EVENTS_HEADER = "Perdure-Events"  # lets a reader skip a commit without decoding it
PAYLOAD_HEADER = "Perdure-Payload"  # on a relayed command whose body is in the object store
_ENVELOPE_BYTES = 16 * 1024
EVENT_BYTES = 2 * limits.VALUE_BYTES + limits.MIB  # a value, and its note


class By(BaseModel):
    model_config = ConfigDict(frozen=True)

    sender: str
    principal: str


@lru_cache(maxsize=1_024)
def by(sender: str, principal: str) -> By:
    return By(sender=sender, principal=principal)


class Cause(BaseModel):
    """The command behind a commit and the receipt that it got, or else the lease under which it was made."""

    model_config = ConfigDict(frozen=True)

    verb: str | None = None
    request_id: str | None = None
    message: str | None = None
    digest: str | None = None
    receipt: dict[str, Json] | None = None
    lease: int | None = None
    trace: str | None = None  # a W3C traceparent
    snapshot_after: int | None = None  # the sequence that the aggregate's latest snapshot is the next commit after


class Commit(BaseModel):
    model_config = ConfigDict(frozen=True)

    format: int = FORMAT
    id: str
    aggregate: str
    version: int
    at: datetime
    by: By
    cause: Cause
    prev: str | None
    events: list[dict[str, Json]]


class Change(NamedTuple):
    """Events that are yet to be committed."""

    events: Sequence[Event]
    by: By
    cause: Cause


@dataclass
class Encoded:
    data: bytes
    headers: dict[str, str]
    payloads: dict[str, bytes]


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def payload_name(key: str, checksum: str) -> str:
    return f"{key}/{checksum}"


def is_stray(record: Record) -> bool:
    """Any publisher can have a JetStream ack sent to a log subject. It cannot put headers on it."""
    return VERSION_HEADER not in record.headers


def is_tombstone(commit: Commit) -> bool:
    return bool(commit.events) and commit.events[0].get("type") == "tombstone"


def may_begin_a_run(commit: Commit) -> bool:
    """What came before it may have been pruned."""
    return bool(commit.events) and commit.events[0].get("type") == "restated"


def headers_for(version: int, topics: Iterable[str]) -> dict[str, str]:
    return {VERSION_HEADER: str(version), EVENTS_HEADER: ",".join(dict.fromkeys(topics))}


def topics_in(headers: Headers) -> list[str]:
    """The types of a commit's events, in order and once each, without decoding it."""
    return headers.get(EVENTS_HEADER, "").split(",")


def encode(change: Change, *, id: str, key: str, version: int, at: datetime, prev: str | None, room: int) -> Encoded:
    """The largest events move to payloads until the commit fits in `room` bytes."""
    mapper = MAPPERS[key.partition(".")[0]]
    parts = [mapper.to_stored_event(event).state for event in change.events]
    excess = sum(map(len, parts)) + len(parts) + _ENVELOPE_BYTES - min(room, limits.INLINE_COMMIT_BYTES)
    payloads = _move_to_payloads(parts, excess, change, key) if excess > 0 else {}
    envelope = {
        "format": FORMAT,
        "id": id,
        "aggregate": key,
        "version": version,
        "at": at,
        "by": change.by,
        "cause": {name: value for name, value in vars(change.cause).items() if value is not None},
        "prev": prev,
    }
    data = dumps(envelope)[:-1] + b',"events":[' + b",".join(parts) + b"]}"
    return Encoded(data, headers_for(version, (event.TOPIC for event in change.events)), payloads)


def _move_to_payloads(parts: list[bytes], excess: int, change: Change, key: str) -> dict[str, bytes]:
    """Puts stubs in place of the largest `parts` until `excess` bytes are saved, and returns what they stand for."""
    payloads: dict[str, bytes] = {}
    for index in sorted(range(len(parts)), key=lambda index: -len(parts[index])):
        whole = parts[index]
        size = len(whole)
        topic = change.events[index].TOPIC
        check_size(size, f"the event {topic!r}", EVENT_BYTES)
        if (after := change.cause.snapshot_after) is not None:  # so that it shares no payload with what can be pruned
            whole = whole[:-1] + b',"snapshot_after":%d}' % after
        checksum = sha256(whole)
        stub = dumps({"type": topic, "stored": {"sha256": checksum, "size": len(whole)}})
        if excess <= 0 or len(stub) >= size:
            break
        payloads[payload_name(key, checksum)] = whole
        parts[index] = stub
        excess -= size - len(stub)
    return payloads


def decode(data: bytes) -> Commit:
    try:
        fields = from_json(data)
        if isinstance(fields, dict) and fields.get("format") != FORMAT:
            is_later = isinstance(fields.get("format"), int) and fields["format"] > FORMAT
            problem = f"a commit has format {fields.get('format')!r:.20}, and this version reads format {FORMAT}"
            raise Newer(problem) if is_later else Corrupt(problem)
        return Commit.model_validate(fields)
    except ValueError as error:
        raise Corrupt(f"a record is not a commit: {' '.join(str(error).split())[:200]}") from None


def disowns(successor: bytes, data: bytes) -> bool:
    """Whether the next commit names another before it. That tells an edit from the work of a newer release."""
    try:
        return bool(from_json(successor)["prev"] != sha256(data))
    except (KeyError, TypeError, ValueError):
        return False


def check_link(commit: Commit, key: str, last_version: int, last_hash: str | None) -> None:
    if commit.aggregate != key:
        raise Corrupt(f"commit {commit.version} belongs to {commit.aggregate:.200}")
    if commit.version != last_version + 1:
        raise Corrupt(f"commit {commit.version} comes where {last_version + 1} should")
    if commit.prev != last_hash:
        raise Corrupt(f"the hash chain breaks between commits {last_version} and {commit.version}")


async def load_payload(payloads: Payloads, key: str, checksum: str) -> bytes:
    data = await payloads.get(payload_name(key, checksum))
    if data is None or sha256(data) != checksum:
        raise Corrupt(f"payload {checksum} is {'missing' if data is None else 'altered'}")
    return data


async def events_of(
    commit: Commit, address: Address, payloads: Payloads, after: int = 0, at_hand: dict[str, bytes] | None = None
) -> list[Event]:
    """The commit's events, numbered on from `after`, with their payloads fetched. Those are added to `at_hand`."""
    at_hand = {} if at_hand is None else at_hand
    events: list[Event] = []
    mapper = MAPPERS[address.kind]
    for number, fields in enumerate(commit.events, after + 1):
        try:
            if "stored" in fields:
                checksum = fields["stored"]["sha256"]
                name = payload_name(commit.aggregate, checksum)
                state = at_hand[name] = at_hand.get(name) or await load_payload(payloads, commit.aggregate, checksum)
                event = mapper.to_domain_event(StoredEvent(address.id, number, fields["type"], state))
                events.append(event.model_copy(update={"timestamp": commit.at}))
            else:
                events.append(mapper.from_fields(fields, address.id, number, commit.at))
        except (KeyError, TypeError, ValueError) as error:
            raise Corrupt(f"commit {commit.version} has a malformed event: {error!r:.200}") from None
    return events


def weight(commit: Commit, data: bytes) -> int:
    return len(data) + sum(fields["stored"]["size"] for fields in commit.events if "stored" in fields)


def surcharge(data: bytes) -> int:
    """JSON that is dense with lists and objects takes far more memory than its size suggests."""
    return max(0, 32 * (data.count(b"[") + data.count(b"{")) - len(data))
