"""Serves an app's schedules, and settles whose definition holds while old and new replicas both run.

Only a replica that has a schedule takes its commands, so one that was removed stops with its last replica. A definition
that the log has not seen takes over at once. One that was superseded comes back only when nobody has answered the roll
call for the current one in two leases: so a rollback works, and an old replica that restarts changes nothing.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial

from pydantic import BaseModel

from perdure_notifier.schedules import listing, runtime
from perdure_notifier.schedules.schedule import Schedule
from perdure_notifier.schedules.ticker import Ticker, digest_of
from perdure_shared.aio.tasks import Tasks
from perdure_shared.domain.address import ALL, RUNTIME, TICKS, Address
from perdure_shared.domain.identity import READ, Caller
from perdure_shared.engine.query_server import Queries, Query, Reply
from perdure_shared.engine.service import AggregateService
from perdure_shared.engine.verbs import Locate, Verb
from perdure_shared.errors import PerdureError, Refusal
from perdure_shared.ports import Message
from perdure_shared.store.aggregate import Verdict
from perdure_shared.store.commits import Cause, Change
from perdure_shared.values.json import dumps
from perdure_shared.wire import commands, queries
from perdure_shared.wire.replies import ScheduleStatus
from perdure_shared.world import World

_ANSWER_SECONDS = 0.2


class RollCall(BaseModel):
    asks: bool
    has: dict[str, str]  # the digest of each schedule


class ScheduleService(AggregateService[Ticker]):
    def __init__(self, world: World, schedules: Iterable[Schedule], targets: runtime.Targets) -> None:
        super().__init__(world, "schedule", Ticker)
        self._definitions = {schedule.name: schedule.definition for schedule in schedules}
        self._digests = {name: digest_of(definition) for name, definition in self._definitions.items()}
        self._unplaced = set(self._definitions) if world.access.has_tenants else set()  # its tenant is not known yet
        self._heard: dict[tuple[str, str], float] = {}
        self._contending: set[str] = set()
        self._tasks = Tasks()
        self._stop_hearing: Callable[[], Awaitable[None]] | None = None
        self._targets = targets
        for name in self._definitions:
            verbs = self._verbs(commands.ScheduleControl) | {"wake": Verb(commands.Wake, self._wake, internal=True)}
            self.serve(name, verbs, {"describe": Query(queries.Describe, partial(self._describe, name))}, None)
        clock = world.clock.now
        verbs = self._verbs(commands.RuntimeControl, self._made_or_declared) | {
            "put": Verb(commands.PutSchedule, self._put),
            "delete": Verb(commands.RuntimeControl, self._delete),
            "wake": Verb(commands.Wake, partial(Ticker.tick, clock=clock), internal=True),
        }
        asking = {"status": Query(queries.ScheduleQuery, self._status), "has": Query(queries.ScheduleQuery, self._has)}
        self.serve(RUNTIME, verbs, asking, None)
        of_all = {"list": Query(queries.ScheduleList, self._list)}
        self.queries.append(Queries(world, world.subjects.query("*", "schedule", ALL, "list"), of_all))

    def _verbs(self, control: type[commands.Command], locate: Locate | None = None) -> dict[str, Verb[Ticker]]:
        clock = self.world.clock.now
        return {
            "pause": Verb(control, partial(Ticker.pause, clock=clock), locate=locate),
            "resume": Verb(control, partial(Ticker.resume, clock=clock), locate=locate),
            "trigger": Verb(control, partial(Ticker.trigger, clock=clock), locate=locate),
            "resolve": Verb(commands.Resolve, partial(Ticker.resolve, clock=clock), internal=True),
            "count": Verb(commands.Count, lambda *_: Verdict(), internal=True),
        }

    def _put(self, ticker: Ticker, command: commands.PutSchedule, caller: Caller) -> Verdict:
        if not ticker.is_there and command.id in self.names_for(caller):
            raise Refusal("conflict", f"id: the App declares a schedule {command.id!r}, which only a deploy changes")
        return runtime.put(ticker, command, caller, self._targets, self.world.clock.now)

    def _delete(self, ticker: Ticker, command: commands.RuntimeControl, caller: Caller) -> Verdict:
        if not ticker.is_there and command.id in self.names_for(caller):
            raise Refusal(
                "conflict", f"id: the App declares the schedule {command.id!r}; pause it, or deploy without it"
            )
        return ticker.delete(command, caller, self.world.clock.now)

    async def _has(self, query: queries.ScheduleQuery, caller: Caller) -> Reply:
        """Whether commands for this name belong here, since it was made at run time."""
        if await self._was_made(query.id, caller):
            return {"has": True}
        declared = await listing.status_of(self.repository, Address("schedule", query.id, TICKS))
        is_known = query.id in self._definitions if declared is None else caller.may_see(declared.tenant)
        if not is_known and query.id not in self.names_for(caller):
            raise self._unknown(query.id, caller)
        return {"has": False}

    async def _was_made(self, name: str, caller: Caller) -> bool:
        """One that was made at run time keeps its name, also if a later deploy declares another."""
        return await listing.status_of(self.repository, caller.address("schedule", RUNTIME, name)) is not None

    def _unknown(self, name: str, caller: Caller) -> Refusal:
        there_is = ", ".join(self.names_for(caller)) or "none"
        return Refusal("not_found", f"no service has a schedule named {name!r} (there is: {there_is})")

    async def _status(self, query: queries.ScheduleQuery, caller: Caller) -> ScheduleStatus:
        """Of the one that was made with this name, or else of the one that is declared."""
        made = caller.address("schedule", RUNTIME, query.id)
        for address in (made, Address("schedule", query.id, TICKS)):
            status = await listing.status_of(self.repository, address)
            if status is not None and caller.may_see(status.tenant):
                caller.check_access(status.principal, READ, address)
                return status
        raise Refusal("not_found", f"there is no {made}")

    async def start(self) -> None:
        self._stop_hearing = await self.world.bus.subscribe(self.world.subjects.roll_call(), self._hear)
        for name in self._definitions:  # first, so that an overdue tick does not start what was replaced
            with suppress(PerdureError):
                if await self._define(name, lambda _: False):
                    continue
            self._contend(name)
        await self._call(asks=False)
        await super().start()

    async def stop(self) -> None:
        await self._tasks.stop()
        await super().stop()
        if self._stop_hearing is not None:
            await self._stop_hearing()

    async def _place(self, name: str) -> None:
        """Gives the schedule its principal's tenant. It stays there if they move, since its input is that tenant's."""
        if name not in self._unplaced:
            return
        definition = self._definitions[name]
        with self.repository.open(Address("schedule", name, TICKS)) as entry:
            await self.repository.refresh(entry)
            plan = entry.aggregate.plan
        kept = plan.definition.tenant if plan and plan.definition.principal == definition.principal else None
        tenant = definition.tenant or kept or await self.world.access.tenant_of(definition.principal)
        self._definitions[name] = definition.model_copy(update={"tenant": tenant})
        self._digests[name] = digest_of(self._definitions[name])
        self._unplaced.discard(name)

    async def locate(self, name: str, id: str, caller: Caller) -> Address:
        """The names of declared schedules are not within tenants. Their definitions say whose they are."""
        if name == RUNTIME:
            return caller.address("schedule", name, id)
        if name not in self.names_for(caller):
            raise self._unknown(name, caller)
        return Address("schedule", name, id)

    async def _made_or_declared(self, name: str, id: str, caller: Caller) -> Address:
        """While no notifier runs, a client cannot ask which of the two a name is."""
        if id in self.names_for(caller) and not await self._was_made(id, caller):
            return Address("schedule", id, TICKS)
        return caller.address("schedule", name, id)

    def names_for(self, caller: Caller) -> list[str]:
        tenants = {name: None if name in self._unplaced else it.tenant for name, it in self._definitions.items()}
        return sorted(name for name, tenant in tenants.items() if caller.may_see(tenant))

    async def _describe(self, name: str, query: queries.Describe, caller: Caller) -> Reply:
        return {"name": (await self.locate(name, TICKS, caller)).name}

    def _wake(self, ticker: Ticker, command: commands.Wake, caller: Caller) -> Verdict:
        if ticker.address.name in self._unplaced:
            return Verdict(put_off=self.world.settings.lease)
        if ticker.plan is not None and digest_of(ticker.plan.definition) != self._digests[ticker.address.name]:
            self._contend(ticker.address.name)
        return ticker.tick(command, caller, self.world.clock.now)

    async def _call(self, *, asks: bool) -> None:
        await self.world.bus.publish(self.world.subjects.roll_call(), dumps(RollCall(asks=asks, has=self._digests)))

    def _hear(self, message: Message) -> None:
        with suppress(ValueError):
            call = RollCall.model_validate_json(message.data)
            now = self.world.clock.monotonic()
            recent = {key: at for key, at in self._heard.items() if now - at < 3 * self.world.settings.lease}
            self._heard = recent | dict.fromkeys(call.has.items(), now)
            for name in sorted(self._digests.keys() & call.has.keys()):
                if call.has[name] != self._digests[name]:
                    self._contend(name)
            if call.asks and self._digests and not self.stopping:
                self._tasks.spawn(self._call(asks=False))

    def _contend(self, name: str) -> None:
        if name not in self._contending and not self.stopping:
            self._contending.add(name)
            self._tasks.spawn(self._outlast(name)).add_done_callback(lambda _: self._contending.discard(name))

    async def _outlast(self, name: str) -> None:
        world = self.world
        began = self.world.clock.monotonic()
        asked = 0

        def is_deserted(current: str) -> bool:
            last = max(began, self._heard.get((name, current), began), world.bus.reconnected_at or -math.inf)
            return asked >= 4 and world.clock.monotonic() - last >= 2 * world.settings.lease

        while True:
            await self._call(asks=True)
            await asyncio.sleep(world.settings.lease / 2)
            asked += 1
            with suppress(PerdureError):
                if await self._define(name, is_deserted):
                    return

    async def _define(self, name: str, is_deserted: Callable[[str], bool]) -> bool:
        """Whether this replica's definition now holds."""
        await self._place(name)
        mine = self._digests[name]
        with self.repository.open(Address("schedule", name, TICKS)) as entry:

            def change() -> Change | None:
                ticker, plan = entry.aggregate, entry.aggregate.plan
                current = None if plan is None else digest_of(plan.definition)
                is_superseded = plan is not None and mine in plan.superseded
                if current == mine or (current and is_superseded and not is_deserted(current)):
                    return None
                events = ticker.define(self._definitions[name], self.world.clock.now())
                return Change(events, ticker.by_service, Cause())

            await self.repository.commit(entry, change)
            return entry.aggregate.plan is not None and digest_of(entry.aggregate.plan.definition) == mine

    async def _list(self, query: queries.ScheduleList, caller: Caller) -> Reply:
        """The first page begins with all that are declared."""
        declared = await self._declared() if query.cursor is None else []
        made, cursor = await listing.page_of(self.world, self.repository, query, caller)
        return {"items": [it for it in declared if listing.may_list(caller, it)] + made, "cursor": cursor}

    async def _declared(self) -> list[ScheduleStatus]:
        """Other deployments on the bus may have schedules too."""
        asked_at = self.world.clock.monotonic()
        await self._call(asks=True)
        await asyncio.sleep(_ANSWER_SECONDS)
        names = sorted({*self._digests, *(name for (name, _), at in self._heard.items() if at >= asked_at)})
        found = [await listing.status_of(self.repository, Address("schedule", name, TICKS)) for name in names]
        return list(filter(None, found))
