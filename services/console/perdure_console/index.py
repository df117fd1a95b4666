"""A SQLite projection of the log. It holds nothing of its own: delete the file, and it is built again."""

import asyncio
import logging
import sqlite3
from contextlib import aclosing
from pathlib import Path

from perdure_console import projection
from perdure_shared.domain.address import Address
from perdure_shared.errors import Corrupt, Newer, Refusal, Unavailable
from perdure_shared.events import TOPICS
from perdure_shared.events.event import Event
from perdure_shared.ports import Record
from perdure_shared.settings import Settings
from perdure_shared.store import commits
from perdure_shared.store.aside import leave_to_newer
from perdure_shared.world import World

logger = logging.getLogger("perdure")

_BATCH = 1_000
_BATCH_BYTES = 16 * 1024 * 1024

Decoded = tuple[Record, Address | None, list[Event]]


def _matters(topic: str) -> bool:
    """One that this release does not know might."""
    return topic in projection.INDEXED or topic not in TOPICS


def index_path(settings: Settings) -> Path:
    return settings.index or Path(".perdure", f"{settings.namespace}-index.sqlite")


class Index:
    def __init__(self, world: World, path: Path | None) -> None:
        """Without a path, in memory."""
        self._world = world
        self._path = path
        self._lock = asyncio.Lock()
        self._begun = self._finished = 0  # the numbers of the latest readings
        try:
            self._db: sqlite3.Connection | None = self._open()
        except (OSError, sqlite3.Error) as error:
            raise Refusal("invalid", f"PERDURE_INDEX: cannot use {path}: {error}") from None

    @property
    def db(self) -> sqlite3.Connection:
        if self._db is None:  # a query was under way
            raise Unavailable("the console is shutting down")
        return self._db

    async def catch_up(self) -> None:
        """Returns once the index holds all that was in the log when this was called."""
        begun_before = self._begun
        async with self._lock:
            if self._finished <= begun_before:  # or one that began since has done it for all who waited
                self._begun += 1
                await self._read_on()
                self._finished = self._begun

    async def _read_on(self) -> None:
        if self._path is not None and not self._path.exists():
            self._rebuild()
        end = await self._world.log.end()
        if not await self._is_of_this_log(end):
            logger.info("the index is of another log, and is being built again")
            self._rebuild()
        position = self._position()[0]
        batch: list[Decoded] = []
        size = 0
        async with aclosing(self._world.log.read(self._world.subjects.log(">"), position, end, end - position)) as log:
            async for record in log:
                batch.append(await self._decode(record))
                size += len(record.data)
                is_huge = b'"stored":' in record.data  # it may have brought payloads along
                if is_huge or len(batch) >= _BATCH or size > _BATCH_BYTES:
                    self._apply(batch)
                    batch, size = [], 0
        self._apply(batch)

    def close(self) -> None:
        if self._db is not None:
            self._db.close()
            self._db = None

    def _open(self) -> sqlite3.Connection:
        if self._path is not None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
        db = sqlite3.connect(self._path or ":memory:", isolation_level=None, timeout=30)
        db.row_factory = sqlite3.Row
        try:
            db.execute("PRAGMA journal_mode = WAL")
            db.execute("PRAGMA synchronous = NORMAL")
            db.execute("PRAGMA secure_delete = ON")
            with db:
                db.execute("BEGIN IMMEDIATE")  # replicas may share the file
                tables = {row["name"] for row in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
                if tables and "position" not in tables:
                    raise OSError("it is some other database")
                if db.execute("PRAGMA user_version").fetchone()[0] != projection.VERSION:
                    self._create(db)
        except BaseException:
            db.close()
            raise
        return db

    @staticmethod
    def _create(db: sqlite3.Connection) -> None:
        for row in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            db.execute(f'DROP TABLE "{row["name"]}"')
        for statement in projection.SCHEMA.split(";"):
            db.execute(statement)
        db.execute(f"PRAGMA user_version = {projection.VERSION}")

    def _rebuild(self) -> None:
        self.db.close()
        self._db = self._open()
        with self.db:
            self.db.execute("BEGIN IMMEDIATE")
            self._create(self.db)
        self.db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def _position(self) -> tuple[int, str]:
        sequence, hash = self.db.execute("SELECT sequence, hash FROM position").fetchone()
        return sequence, hash

    async def _is_of_this_log(self, end: int) -> bool:
        """The last record that was indexed must still be there, unchanged."""
        sequence, hash = self._position()
        if sequence == 0 or sequence > end:
            return sequence == 0
        async with aclosing(self._world.log.read(self._world.subjects.log(">"), sequence - 1, sequence, 1)) as log:
            return [commits.sha256(record.data) async for record in log] == [hash]

    async def _decode(self, record: Record) -> Decoded:
        if not any(_matters(topic) for topic in commits.topics_in(record.headers) if topic):
            return record, None, []
        try:
            commit = commits.decode(record.data)
            address = Address.parse(commit.aggregate)
            wanted = [event for event in commit.events if _matters(event.get("type", ""))]
            events = await commits.events_of(
                commit.model_copy(update={"events": wanted}), address, self._world.payloads
            )
        except Newer as unknown:
            key = record.subject.split(".", 2)[2]
            await leave_to_newer(self._world, key, f"a commit of {key} is not in this console's lists: {unknown}")
            self.db.execute("PRAGMA user_version = 0")  # so that the next console to open it builds it again
            return record, None, []
        except (Corrupt, ValueError, TypeError) as error:
            logger.warning("left record %d out of the index: %s", record.sequence, error)
            return record, None, []
        return record, address, events

    def _apply(self, batch: list[Decoded]) -> None:
        if not batch:
            return
        with self.db:
            self.db.execute("BEGIN IMMEDIATE")
            position, last = self._position()[0], batch[-1][0]
            for record, address, events in batch:
                if address is not None and record.sequence > position:
                    for event in events:
                        projection.project(self.db, address, event, record.sequence)
            if last.sequence > position:
                self.db.execute(
                    "UPDATE position SET sequence = ?, hash = ?", (last.sequence, commits.sha256(last.data))
                )
        if any(getattr(event, "how", None) == "erased" for _, _, events in batch for event in events):
            self.db.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # the journal still has the old pages
