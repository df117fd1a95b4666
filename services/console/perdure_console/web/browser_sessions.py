"""The sessions of browsers that have signed in. Each stands for a token, and ends with it if not before.

A session is kept by the replica that began it, as a hash. Another replica asks for it over the bus, each time.
"""

import secrets
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from pydantic import BaseModel

from perdure_console.web.tokens import hash_of
from perdure_shared.aio.tasks import Tasks
from perdure_shared.domain.address import ALL, CONSOLE
from perdure_shared.errors import Refusal, Unavailable
from perdure_shared.ports import Bus, Clock, Message
from perdure_shared.values.json import dumps
from perdure_shared.wire.subjects import Subjects

SECONDS = 24 * 3_600

_PER_TOKEN = 50
_ASKING_SECONDS = 1
_SCHEMA = "CREATE TABLE IF NOT EXISTS sessions (hash TEXT PRIMARY KEY, token TEXT, ends_at REAL)"
_DROP_THE_OLDEST = """
DELETE FROM sessions WHERE ends_at <= :now
OR hash IN (SELECT hash FROM sessions WHERE token = :token ORDER BY ends_at DESC LIMIT -1 OFFSET :kept)
"""


class _Asked(BaseModel):
    hash: str
    end: bool


class BrowserSessions:
    def __init__(self, path: Path, bus: Bus, subjects: Subjects, clock: Clock) -> None:
        self._path = path
        self._bus = bus
        self._subjects = subjects
        self._subject = subjects.query(CONSOLE, "console", ALL, "session")  # only a console may send or hear this
        self._clock = clock
        self._answers = Tasks()

    async def start(self) -> None:
        await self._bus.subscribe(self._subject, self._answer)

    async def stop(self) -> None:
        await self._answers.stop()

    def begin(self, token: str) -> str:
        """Gives the secret for its cookie."""
        secret = secrets.token_urlsafe(32)
        now = self._clock.now().timestamp()
        with closing(self._open()) as db:
            db.execute("INSERT INTO sessions VALUES (?, ?, ?)", (hash_of(secret), hash_of(token), now + SECONDS))
            db.execute(_DROP_THE_OLDEST, {"now": now, "token": hash_of(token), "kept": _PER_TOKEN})
        return secret

    async def token_of(self, secret: str) -> str | None:
        """The hash of the token that it was begun with, if it still holds."""
        return await self._anywhere(_Asked(hash=hash_of(secret), end=False))

    async def end(self, secret: str) -> None:
        await self._anywhere(_Asked(hash=hash_of(secret), end=True))

    async def _anywhere(self, asked: _Asked) -> str | None:
        if (token := self._here(asked)) is not None:
            return token
        with suppress(Unavailable):
            return (await self._bus.request(self._subject, dumps(asked), _ASKING_SECONDS)).decode(errors="replace")
        return None

    def _here(self, asked: _Asked) -> str | None:
        with closing(self._open()) as db:
            sql = "SELECT token FROM sessions WHERE hash = ? AND ends_at > ?"
            found = db.execute(sql, (asked.hash, self._clock.now().timestamp())).fetchone()
            if asked.end:
                db.execute("DELETE FROM sessions WHERE hash = ?", (asked.hash,))
        return None if found is None else str(found[0])

    def _answer(self, message: Message) -> None:
        """Only the replica that has the session does."""
        with suppress(ValueError, Refusal):
            token = self._here(_Asked.model_validate_json(message.data))
            if token is not None and self._subjects.is_inbox(message.reply, CONSOLE):
                self._answers.spawn(self._bus.publish(message.reply, token.encode()))

    def _open(self) -> sqlite3.Connection:
        """Afresh each time, so that deleting the file signs everyone out at once."""
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            db = sqlite3.connect(self._path, isolation_level=None)
            db.execute(_SCHEMA)
        except (OSError, sqlite3.Error) as error:
            raise Refusal(
                "unavailable", f"the console cannot keep its sessions in {self._path.name}: {error}"
            ) from None
        return db
