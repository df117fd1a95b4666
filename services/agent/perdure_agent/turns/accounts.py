"""Budgets that turns share. Each is an account in the ledger, on which a turn reserves before it calls its model.

Fifty prompts that start together all see that nothing is spent yet. So each first reserves the most that its call can
cost, and a call waits while the others' reservations could use up what is left. Only model calls are waited for, never
a whole turn, so a turn that waits for a person holds nothing up.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from perdure_shared import limits
from perdure_shared.aio.tasks import Tasks, wait_for_event
from perdure_shared.domain import usage
from perdure_shared.domain.address import Address
from perdure_shared.domain.shapes import Allowance
from perdure_shared.domain.usage import Budget, Usage
from perdure_shared.engine.lease import Fenced, Lease
from perdure_shared.errors import Failure, Unavailable
from perdure_shared.events import ledger as events
from perdure_shared.store.aggregate import Aggregate
from perdure_shared.store.cache import Cached
from perdure_shared.store.commits import By, Cause, Change
from perdure_shared.store.repository import Repository
from perdure_shared.world import World

ACCOUNTS = "_budget"  # in place of an action's name

_LOOK_SECONDS = 0.5  # for what another replica has released
_WAIT_SECONDS = 30  # after that, the turn gives up its slot for a while
_WAIT_IN_A_PLACE = 2  # under a limit, which others may be waiting for


class Account(Aggregate):
    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self.spend: usage.Spend = {}
        self.reserved: dict[str, events.Reserved] = {}
        self.largest = Usage()  # of the calls so far

    @property
    def outcome(self) -> str:
        return "free"

    def has_room(self, budget: Budget, ref: str, model: str, now: datetime) -> bool:
        """Whether anything is left if every other call in flight costs all that it reserved."""
        spend = self.spend
        for other in self.reserved.values():
            if other.ref != ref and other.until > now:
                spend = usage.combine(spend, {other.model: other.usage})
        return budget.less(spend).objection(model) is None

    def on_reserved(self, event: events.Reserved) -> None:
        self.reserved[event.ref] = event

    def on_released(self, event: events.Released) -> None:
        if (reserved := self.reserved.get(event.ref)) is not None and reserved.lease == event.lease:
            del self.reserved[event.ref]
        if event.usage is not None:
            self.spend = usage.combine(self.spend, {event.model: event.usage})
            self.largest = max(self.largest, event.usage, key=lambda it: it.total_tokens)


class Accounts:
    def __init__(self, world: World) -> None:
        self.world = world
        self.repository = Repository(world, Account)
        self.tasks = Tasks()
        self.waiting = 0  # turns that hold a slot while they wait for room

    @property
    def is_crowded(self) -> bool:
        """Most slots stay free for turns that can get on."""
        return self.waiting >= max(1, self.world.settings.concurrency // 4)

    async def stop(self) -> None:
        await self.tasks.stop(1)


class Exhausted(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Draw:
    """One model call's reservations."""

    def __init__(
        self, accounts: Accounts, lease: Lease[Any], by: By, ref: str, model: str, *, has_a_place: bool
    ) -> None:
        self._patience = _WAIT_IN_A_PLACE if has_a_place else _WAIT_SECONDS
        self._accounts = accounts
        self._lease = lease
        self._by = by
        self._ref = ref
        self._model = model
        self._held: list[Address] = []
        self._renewing: asyncio.Task[None] | None = None

    async def reserve(self, allowances: Sequence[Allowance], most: Usage) -> bool:
        """False if there is no room yet. Raises `Exhausted` if there never will be."""
        patience = self._accounts.world.clock.monotonic() + self._patience
        for allowance in allowances:
            address = self._lease.aggregate.address.beside("ledger", ACCOUNTS, allowance.account)
            with self._accounts.repository.open(address) as entry:
                if not await self._reserve_on(entry, allowance.budget, most, patience):
                    return False
        self._renewing = self._accounts.tasks.spawn(self._renew())
        return True

    def release(self, cost: Usage | None) -> asyncio.Task[None] | None:
        """In a task of its own, since the turn's may be cancelled."""
        held, self._held = self._held, []
        if self._renewing is not None:
            self._renewing.cancel()
        return self._accounts.tasks.spawn(self._release(held, cost)) if held else None

    async def _reserve_on(self, entry: Cached[Account], budget: Budget, most: Usage, patience: float) -> bool:
        repository = self._accounts.repository
        clock = self._accounts.world.clock
        changed = asyncio.Event()

        def change() -> Change | None:
            account = entry.aggregate
            standing = account.reserved.get(self._ref)
            if standing is not None and standing.lease > self._lease.since:  # that is its successor's
                raise Fenced
            now = clock.now()
            if failure := budget.less(account.spend).objection(self._model):
                raise Exhausted(failure)
            if not account.has_room(budget, self._ref, self._model, now):
                return None
            if account.address not in self._held:  # already now, as a cancel may come while it is appended
                self._held.append(account.address)
            reserved = events.Reserved(
                ref=self._ref,
                lease=self._lease.since,
                model=self._model,
                usage=max(most, account.largest, key=lambda it: it.total_tokens),
                until=now + timedelta(seconds=limits.RESERVATION_SECONDS),
                budget=budget,
            )
            return Change([reserved], self._by, Cause())

        with entry.listening(changed.set):
            while clock.monotonic() < patience and not self._lease.closing:
                await self._lease.confirm()
                is_stale = clock.monotonic() - entry.confirmed_at >= _LOOK_SECONDS
                with suppress(Unavailable):
                    if await repository.commit(entry, change, confirm=is_stale):
                        return True
                if self._accounts.is_crowded:
                    break
                changed.clear()
                self._accounts.waiting += 1
                try:
                    await wait_for_event(changed, _LOOK_SECONDS)
                finally:
                    self._accounts.waiting -= 1
        return False

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(limits.RESERVATION_SECONDS / 3)
            for address in self._held:
                with self._accounts.repository.open(address) as entry, suppress(Unavailable):
                    await self._accounts.repository.commit(entry, partial(self._renewal, entry))

    def _renewal(self, entry: Cached[Account]) -> Change | None:
        """Not of one that has lapsed: others may have taken its room."""
        account = entry.aggregate
        now = self._accounts.world.clock.now()
        standing = account.reserved.get(self._ref)
        if not self._held or standing is None or standing.lease != self._lease.since or standing.until <= now:
            return None
        until = now + timedelta(seconds=limits.RESERVATION_SECONDS)
        return Change([standing.model_copy(update={"until": until})], self._by, Cause())

    async def _release(self, held: list[Address], cost: Usage | None) -> None:
        released = events.Released(ref=self._ref, lease=self._lease.since, model=self._model, usage=cost)
        for address in held:
            with self._accounts.repository.open(address) as entry:
                await self._accounts.repository.insist(entry, lambda: Change([released], self._by, Cause()))
