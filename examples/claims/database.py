"""The back office's own tables. Nothing here knows of Perdure."""

import os
from typing import TypeVar

from sqlalchemy import create_engine, select, update
from sqlalchemy.orm import DeclarativeBase, Mapped, MappedAsDataclass, mapped_column, sessionmaker
from sqlalchemy.schema import CreateTable


class Base(MappedAsDataclass, DeclarativeBase):
    pass


class Claim(Base):
    __tablename__ = "claims"

    tenant: Mapped[str | None] = mapped_column(primary_key=True, nullable=False)
    id: Mapped[str] = mapped_column(primary_key=True)
    customer: Mapped[str]
    status: Mapped[str] = mapped_column(default="received")
    summary: Mapped[str] = mapped_column(default="")
    cents: Mapped[int] = mapped_column(default=0)


class Note(Base):
    __tablename__ = "notes"

    tenant: Mapped[str | None] = mapped_column(primary_key=True, nullable=False)
    customer: Mapped[str] = mapped_column(primary_key=True)
    text: Mapped[str] = mapped_column(primary_key=True)


Row = TypeVar("Row", bound=Base)


class Database:
    def __init__(self, url: str | None = None) -> None:
        self.engine = create_engine(url or os.environ.get("CLAIMS_DATABASE", "sqlite:///claims.db"))
        self.session = sessionmaker(self.engine, expire_on_commit=False)
        with self.engine.begin() as connection:  # several processes start at once
            for table in Base.metadata.sorted_tables:
                connection.execute(CreateTable(table, if_not_exists=True))

    def save(self, row: Base) -> None:
        with self.session.begin() as session:
            session.merge(row)

    def update(self, tenant: str | None, id: str, **values: object) -> None:
        with self.session.begin() as session:
            session.execute(update(Claim).filter_by(tenant=tenant, id=id).values(**values))

    def find(self, table: type[Row], tenant: str | None, **where: object) -> list[Row]:
        with self.session() as session:
            return list(session.scalars(select(table).filter_by(tenant=tenant, **where).limit(500)))
