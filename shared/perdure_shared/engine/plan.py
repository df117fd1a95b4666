"""How work is described. A planner decides, and the driver in driver.py does:

    plan(state, results, now) ──▶ Plan(events, effects, due)

An effect is anything that takes time or touches the world: a step, a model call, a write to the ledger. Each has a
slot, such as its step's name, and a slot holds one effect at a time. What the effect returns waits in its slot until a
plan takes it. Results live only in memory, so a planner must be able to go on without them, as it does after a crash.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Generic, NamedTuple, TypeVar

from perdure_shared.engine.lease import Lease
from perdure_shared.errors import Failure
from perdure_shared.events.event import Event
from perdure_shared.store.repository import A
from perdure_shared.usercode import functions

W = TypeVar("W", bound="Work[Any]", covariant=True)
V = TypeVar("V", bound="Work[Any]")


class Effect(ABC, Generic[V]):
    @property
    @abstractmethod
    def slot(self) -> str: ...

    @property
    def may_start_at_shutdown(self) -> bool:
        """Only what brings earlier work to its end may."""
        return False

    def is_wanted(self, work: V) -> bool:
        """Once it is not, it is interrupted, and its result is dropped."""
        return True

    def leftovers(self, work: V) -> list[Event]:
        """What must be recorded though it is no longer wanted."""
        return []

    @abstractmethod
    async def perform(self, job: "Job[V]") -> object:
        """Its result, or None if the planner need not hear of it."""


@dataclass
class Plan:
    """The events are committed together, and only then do the effects start."""

    events: list[Event] = field(default_factory=list)
    effects: list[Effect[Any]] = field(default_factory=list)
    due: datetime | None = None  # when to plan again, if nothing else happens
    rests: bool = False  # after these events there is nothing to do, unless an effect is still running


class Finished(NamedTuple):
    effect: Effect[Any]
    result: object


class Results:
    """What a planner is told of its effects. The results that it takes are gone once its plan is committed."""

    def __init__(
        self,
        running: Mapping[str, Effect[Any]] | None = None,
        finished: Mapping[str, Finished] | None = None,
        *,
        is_shutting_down: bool = False,
    ) -> None:
        self.running = dict(running or {})  # a planner may add what it is about to launch
        self.finished = dict(finished or {})
        self.is_shutting_down = is_shutting_down
        self.taken: list[str] = []

    def effect_in(self, slot: str) -> Effect[Any] | None:
        """Whether it is running or has a result that is not yet taken."""
        finished = self.finished.get(slot)
        return self.running.get(slot) if finished is None else finished.effect

    def take(self, slot: str) -> Any:
        finished = self.finished.pop(slot, None)
        if finished is None:
            return None
        self.taken.append(slot)
        return finished.result


class Work(ABC, Generic[A]):
    """One kind of aggregate's side of one lease: its planner, and whatever its effects share."""

    def __init__(self, lease: Lease[A]) -> None:
        self.lease = lease
        self.aggregate = lease.aggregate
        self.world = lease.world

    @abstractmethod
    def plan(self, results: Results, now: datetime) -> Plan:
        """Does no I/O. It runs again whenever another commit gets in first."""

    @abstractmethod
    def give_up(self, failure: Failure, now: datetime) -> Plan:
        """In place of `plan`, for work that keeps killing its process."""

    def trace_of(self, events: Sequence[Event]) -> str | None:
        """The span that these belong to, unless that is the current one."""
        return None

    def on_committed(self, events: Sequence[Event]) -> None:
        """After the commit of a plan, and before its effects start."""

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        """Around all that is done under the lease."""
        yield


class Unwanted(BaseException):
    """Ends an effect that finds out for itself that it is no longer wanted."""


class Job(Generic[W]):
    """What a running effect may ask of the driver."""

    def __init__(self, work: W, effect: Effect[Any]) -> None:
        self.work = work
        self._effect = effect

    async def confirm(self, *, afresh: bool = False) -> None:
        """The process may have been frozen, and have missed a cancel or a takeover."""
        await self.work.lease.confirm(afresh=afresh)
        if not self._effect.is_wanted(self.work):
            raise Unwanted

    async def run_user_code(self, call: Callable[[], Coroutine[Any, Any, Any]], seconds: float) -> functions.Outcome:
        await self.confirm()
        with self.work.lease.timing(seconds):
            return await functions.attempt(call(), seconds)

    async def record(self, decide: Callable[[], Sequence[Event]]) -> None:
        """For what users' code asks of its `Context`, which cannot wait for the effect's end."""
        await self.work.lease.commit(decide)
