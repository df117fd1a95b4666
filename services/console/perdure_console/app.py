"""The console service: follows the log, and answers the queries that span aggregates."""

import asyncio
import logging
import sqlite3
from collections import Counter
from collections.abc import Callable
from typing import Any

from perdure_console import lists
from perdure_console.index import Index, index_path
from perdure_console.tables import activity, limits
from perdure_shared.aio.tasks import Tasks
from perdure_shared.domain.address import ALL
from perdure_shared.domain.identity import READ, Caller
from perdure_shared.engine.query_server import Queries, Query, Reply
from perdure_shared.errors import Unavailable
from perdure_shared.store.tenancy import agree_on_tenants
from perdure_shared.values.json import Json
from perdure_shared.wire import queries
from perdure_shared.wire.replies import LimitStatus
from perdure_shared.world import World

logger = logging.getLogger("perdure")

_FOLLOW_SECONDS = 1
_QUEUES = 50


class ConsoleService:
    def __init__(self, world: World, *, on_demand: bool = False) -> None:
        """`on_demand` keeps the index in memory, and does nothing between queries."""
        self.index = Index(world, None if on_demand else index_path(world.settings))
        self._on_demand = on_demand
        self._has_agreed = False
        self.world = world
        self._tasks = Tasks()
        self.verbs: dict[Any, Any] = {}
        self.queries = [
            Queries(world, world.subjects.query("*", kind, ALL, verb), {verb: self._listing(body, read)})
            for kind, verb, body, read in (
                ("workflow", "list", queries.RunList, lists.runs),
                ("agent", "list", queries.SubmissionList, lists.submissions),
                ("agent", "in_doubt", queries.DoubtList, lists.doubts),
                ("agent", "questions", queries.QuestionList, lists.questions),
                ("agent", "conversations", queries.Listing, lists.conversations),
                ("channel", "list", queries.DeliveryList, lists.deliveries),
                ("*", "approvals", queries.ApprovalList, lists.approvals),
            )
        ]
        overview = {"overview": Query(queries.Overview, self.overview)}
        self.queries.append(Queries(world, world.subjects.query("*", "*", ALL, "overview"), overview))
        of_limits = {"limits": Query(queries.Describe, self._limits)}
        self.queries.append(Queries(world, world.subjects.query("*", "*", ALL, "limits"), of_limits))

    async def start(self) -> None:
        await self._agree()
        if not self._on_demand:
            self._tasks.spawn(self._follow())

    async def stop(self) -> None:
        await self._tasks.stop()
        self.index.close()

    async def _agree(self) -> None:
        """A query may come before the service has started. And a log that was empty then may have got tenants."""
        if not self._has_agreed:
            await agree_on_tenants(self.world)
            self._has_agreed = self.world.access.has_tenants

    async def catch_up(self) -> None:
        await self._agree()
        await self.index.catch_up()

    async def backlog(self, tenant: str | None = None) -> dict[str, int]:
        """What waits for a person."""
        await self.catch_up()
        return lists.backlog(self.index.db, tenant)

    async def limits(self, tenant: str | None = None) -> list[LimitStatus]:
        await self.catch_up()
        return limits.statuses(self.index.db, tenant, self.world.clock.now())

    async def _limits(self, query: queries.Describe, caller: Caller) -> Reply:
        caller.require(READ, "see the limits")
        return {"items": await self.limits(caller.tenant), "cursor": None}

    async def overview(self, query: queries.Overview, caller: Caller) -> dict[str, Json]:
        caller.require(READ, "see the overview")
        waiting = await self.backlog(caller.tenant)
        db = self.index.db
        now = self.world.clock.now()
        over_time = activity.over_time(db, now, query.hours, caller.tenant)
        busiest = limits.statuses(db, caller.tenant, now)[:_QUEUES]
        shared = await self._queues() if caller.tenant is None else {"queues": [], "timers": None}
        return {**waiting, "activity": over_time, **shared, "limits": busiest}

    async def _queues(self) -> dict[str, Json]:
        """All tenants share these."""
        world = self.world
        queues: dict[str, Counter[str]] = {}
        for stream, column, first in (("CMD", "commands", 3), ("WORK", "work", 2)):
            for subject, count in (await world.bus.depths(world.subjects.stream(stream))).items():
                name = " ".join(subject.split(".")[first : first + 2])
                queues.setdefault(name, Counter(commands=0, work=0))[column] += count
        deepest = sorted(queues.items(), key=lambda it: -it[1].total())[:_QUEUES]
        return {
            "queues": [{"name": name, **counts} for name, counts in deepest],
            "timers": sum((await world.bus.depths(world.subjects.stream("TIMERS"))).values()),
        }

    def _listing(self, body: type[queries.Listing], read: Callable[..., Any]) -> Query:
        async def answer(query: queries.Listing, caller: Caller) -> Reply:
            await self.catch_up()
            page: Reply = read(self.index.db, query, caller)
            return page

        return Query(body, answer)

    async def _follow(self) -> None:
        """So that a query never has much to catch up on."""
        while True:
            try:
                await self.index.catch_up()
            except Unavailable as error:
                logger.debug("the index is behind: %s", error)
            except (OSError, sqlite3.Error) as error:
                logger.error("cannot write the index: %s", error)
            await asyncio.sleep(_FOLLOW_SECONDS)
