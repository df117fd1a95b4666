"""What each service opens once: the database, and the clients of the fraud vendor and the bank."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from database import Database


class Vendor:
    """Stands in for a fraud service that allows two calls at once, and thirty a minute."""

    def is_suspicious(self, customer: str, cents: int) -> bool:
        return cents > 1_000_000


class Bank:
    """Stands in for a bank that pays once for each reference."""

    def transfer(self, to: str, cents: int, reference: str) -> str:
        print(f"the bank pays {to} {cents / 100:.2f}")
        return f"transfer-{reference[:8]}"


@dataclass
class Deps:
    db: Database
    vendor: Vendor
    bank: Bank


@asynccontextmanager
async def resources() -> AsyncIterator[Deps]:
    db = Database()
    yield Deps(db, Vendor(), Bank())
    db.engine.dispose()
