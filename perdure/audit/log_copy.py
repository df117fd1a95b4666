"""A log copied to a temporary database, so that its aggregates can be rebuilt one at a time in bounded memory."""

import re
import sqlite3
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from perdure.audit.generations import PRUNED, PrunedGenerations
from perdure.audit.source import Cut, Payload, Source, Stored, payload_names
from perdure_agent.conversation.conversation import Conversation
from perdure_agent.turns.accounts import ACCOUNTS, Account
from perdure_notifier.channels.delivery import ChannelDelivery
from perdure_notifier.schedules.ticker import Ticker
from perdure_shared.actions.ledger import LedgerEntry
from perdure_shared.admission.limiter import Limiter
from perdure_shared.domain.address import Address
from perdure_shared.errors import Corrupt, Newer, NotApplied
from perdure_shared.events.event import Event
from perdure_shared.store import commits
from perdure_shared.store.aggregate import Aggregate, apply_commit
from perdure_shared.store.commits import Commit
from perdure_shared.store.homes import HOMES, Home
from perdure_shared.store.tenancy import TENANCY, Tenancy
from perdure_shared.usercode.limit import LIMITS
from perdure_shared.values.json import Json
from perdure_workflow.run import Run

_CLASSES: dict[str, type[Aggregate]] = {
    "workflow": Run,
    "agent": Conversation,
    "channel": ChannelDelivery,
    "schedule": Ticker,
}
_IN_THE_LEDGER: dict[str, type[Aggregate]] = {
    ACCOUNTS: Account,
    HOMES: Home,
    TENANCY.name: Tenancy,
    PRUNED: PrunedGenerations,
}
_SCHEMA = """
CREATE TABLE records (sequence INTEGER PRIMARY KEY, key TEXT, data BLOB, stray INTEGER, at REAL, relayed TEXT);
CREATE TABLE payloads (name TEXT PRIMARY KEY, data BLOB);
"""
_AT = re.compile(rb'"at":"([^"]+)"')
_RELAYED = re.compile(
    rb'"by":\{"sender":"_notifier","principal":"(?:[^"\\]|\\.)*"\},"cause":\{"verb":"\w+","request_id":"([\w-]+)"'
)


class Moment(NamedTuple):
    """A commit, and its aggregate as it was before it."""

    aggregate: Aggregate
    stored: Stored
    commit: Commit
    events: list[Event]


def _blank(address: Address) -> Aggregate:
    if address.kind != "ledger":
        return _CLASSES[address.kind].blank(address)
    if address.name.startswith(LIMITS):
        return Limiter.blank(address)
    return _IN_THE_LEDGER.get(address.name, LedgerEntry).blank(address)


def _time(stored: Stored) -> float | None:
    with suppress(ValueError, OverflowError):
        if found := _AT.search(stored.data):
            return datetime.fromisoformat(found[1].decode()).timestamp()
    return None


class LogCopy:
    def __init__(self, cut: Cut) -> None:
        self.cut = cut
        self._db = sqlite3.connect("")  # on disk, private, and gone when it is closed
        self._db.executescript(_SCHEMA)

    @classmethod
    async def of(cls, source: Source, only: str | None = None) -> "LogCopy":
        log_copy = cls(source.cut)
        async for item in source.items():
            if isinstance(item, Payload):
                if only is None or item.name.startswith(f"{only}/"):
                    await log_copy.put(*item)
            elif only in (None, item.key):
                relayed = _RELAYED.search(item.data)
                row = item.sequence, item.key, item.data, item.is_stray, _time(item), relayed and relayed[1].decode()
                log_copy._db.execute("INSERT INTO records VALUES (?, ?, ?, ?, ?, ?)", row)
        log_copy._db.executescript("CREATE INDEX by_key ON records (key); CREATE INDEX by_relay ON records (relayed);")
        return log_copy

    async def put(self, name: str, data: bytes) -> None:
        self._db.execute("REPLACE INTO payloads VALUES (?, ?)", (name, data))

    async def get(self, name: str) -> bytes | None:
        row = self._db.execute("SELECT data FROM payloads WHERE name = ?", (name,)).fetchone()
        return None if row is None else bytes(row[0])

    def aggregates(self, kind: str = "") -> Iterator[str]:
        rows = self._db.execute(
            "SELECT DISTINCT key FROM records WHERE NOT stray AND key >= ? AND key < ? ORDER BY key", (kind, f"{kind}~")
        )
        return (key for (key,) in rows)

    def has(self, key: str) -> bool:
        return self._db.execute("SELECT 1 FROM records WHERE key = ? AND NOT stray", (key,)).fetchone() is not None

    def pruned_until(self, key: str) -> datetime | None:
        """If the run's old generations are gone."""
        first = next((it for it in self.records(key) if not it.is_stray), None)
        if first is None or not commits.may_begin_a_run(commit := commits.decode(first.data)):
            return None
        return commit.at

    def has_taken(self, request_id: str) -> bool:
        """Whether some aggregate has committed this command of the notifier's."""
        return self._db.execute("SELECT 1 FROM records WHERE relayed = ?", (request_id,)).fetchone() is not None

    def callers_with(self, text: str) -> set[str]:
        rows = self._db.execute(
            "SELECT key FROM records WHERE key NOT LIKE 'ledger.%' AND instr(data, ?)", (text.encode(),)
        )
        return {key for (key,) in rows}

    def window(self, since: datetime | None, until: datetime | None) -> tuple[set[str], int]:
        """The aggregates with a commit in it, and the sequence at which it ends."""
        span = since.timestamp() if since else float("-inf"), until.timestamp() if until else float("inf")
        rows = self._db.execute("SELECT key, max(sequence) FROM records WHERE at >= ? AND at < ? GROUP BY key", span)
        last = dict(rows.fetchall())
        return set(last), max(last.values(), default=0)

    def records(self, key: str | None = None) -> Iterator[Stored]:
        which, values = ("", ()) if key is None else ("WHERE key = ?", (key,))
        rows = self._db.execute(f"SELECT sequence, key, data, stray FROM records {which} ORDER BY sequence", values)
        return (Stored(sequence, key, data, {} if stray else None) for sequence, key, data, stray in rows)

    async def moments(self, key: str) -> AsyncIterator[Moment]:
        """Each commit is applied once it has been looked at, so an aggregate that is kept ends up whole."""
        try:
            address = Address.parse(key)
        except ValueError:
            raise Corrupt(f"{key:.300} is not the name of an aggregate") from None
        aggregate = _blank(address)
        hash = None
        for stored in self.records(key):
            if stored.is_stray:
                continue
            try:
                commit = commits.decode(stored.data)
                if commits.is_tombstone(commit) or (hash is None and commits.may_begin_a_run(commit)):
                    aggregate = _blank(address)
                    aggregate.commits = commit.version - 1
                    hash = commit.prev
                commits.check_link(commit, address.key, aggregate.commits, hash)
                events = await commits.events_of(commit, address, self, aggregate.version)
            except Corrupt as fault:
                raise Corrupt(f"{address}: {fault}") from None
            except Newer as unknown:
                if self._was_edited(stored):
                    raise Corrupt(f"{address}: {unknown}") from None
                raise Newer(f"{address}: {unknown}; read it with the newer release that wrote it") from None
            yield Moment(aggregate, stored, commit, events)
            try:
                apply_commit(aggregate, commit, events)
            except (Corrupt, NotApplied) as fault:
                kind = Corrupt if self._was_edited(stored) else type(fault)
                raise kind(f"{address}: {fault}") from None
            hash = commits.sha256(stored.data)

    def _was_edited(self, stored: Stored) -> bool:
        later = (it for it in self.records(stored.key) if it.sequence > stored.sequence and not it.is_stray)
        return (successor := next(later, None)) is not None and commits.disowns(successor.data, stored.data)

    async def rebuild(self, key: str) -> Aggregate:
        aggregate = None
        async for moment in self.moments(key):
            aggregate = moment.aggregate
        address = Address.parse(key)
        return aggregate or _blank(address)

    def part(self, keys: Collection[str] | None, filter: dict[str, Json] | None, end: int | None = None) -> Source:
        return _Part(self, keys, replace(self.cut, filter=filter, end=self.cut.end if end is None else end))


class _Part:
    def __init__(self, log_copy: LogCopy, keys: Collection[str] | None, cut: Cut) -> None:
        self.cut = cut
        self._log_copy = log_copy
        self._keys = keys

    async def items(self) -> AsyncIterator[Stored | Payload]:
        for stored in self._log_copy.records():
            if (self._keys is None or stored.key in self._keys) and stored.sequence <= self.cut.end:
                for name in payload_names(stored):
                    if (data := await self._log_copy.get(name)) is not None:
                        yield Payload(name, data)
                yield stored
