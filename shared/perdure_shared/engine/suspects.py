"""Finds a command that kills its process.

A command also comes again for harmless reasons, so its count of deliveries proves nothing. Instead, one that comes
again leaves a mark before it is handled, and takes it back if it lives. A mark that is still there is a strike. After
a strike, suspects go one at a time, so that those which only died beside the killer get no second. The probes by
which a client asks after its command share that command's mark.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from datetime import datetime, timedelta

from pydantic import AwareDatetime, BaseModel

from perdure_shared.aio.recent import Recent
from perdure_shared.engine.incoming import Ack, Leave, Outcome, Retry
from perdure_shared.engine.lines import LineIsFull, Lines
from perdure_shared.engine.senders import Senders
from perdure_shared.errors import Declined, Denied, Spinning, Unavailable
from perdure_shared.ports import PROBE_HEADER, Delivery
from perdure_shared.store.aside import Incident
from perdure_shared.store.commits import sha256
from perdure_shared.values.json import digest, dumps
from perdure_shared.wire.inbound import Envelope, salvage_request_id
from perdure_shared.world import World

logger = logging.getLogger("perdure")

STRIKES = 3  # with its first delivery, four deaths: fewer than would end the work that dies beside it

_SURVIVORS = 50_000
_FIRST_REST = timedelta(hours=1)
_LONGEST_REST = timedelta(days=1)
_LOOK_SECONDS = 600
_TAKE_BACK_TRIES = 100
_LEFT_OVER_LEASES = 6  # a command that was still queued would have come again by then
_REMEDY = "find the cause in the service's log, or give the service more memory"

Handle = Callable[[bool], Awaitable[Outcome]]  # told whether to refuse it


class _Mark(BaseModel):
    strikes: int
    at: AwareDatetime
    incident: Incident | None = None

    def without_its_last_strike(self) -> "_Mark":
        return self.model_copy(update={"strikes": self.strikes - 1})


class Suspects:
    def __init__(self, world: World, lines: Lines) -> None:
        self._world = world
        self._lines = lines
        self._survived: Recent[str, bool] = Recent(_SURVIVORS)
        self._may_read_marks = True
        self._in_hand: list[tuple[str, _Mark]] = []  # the marks of what this process is handling, with their subjects

    async def handle(self, senders: Senders, delivery: Delivery, handle: Handle) -> None:
        may_have_killed = self._may_have_killed(delivery)
        if may_have_killed and PROBE_HEADER in delivery.headers:  # its client has sent another since
            return await delivery.ack()
        mark = await self._mark_of(delivery) if may_have_killed else None
        if mark is not None and mark.strikes and mark.incident is None:
            mark = await self._second_look(delivery, mark)
        if mark is not None and (self._subject(delivery), mark) in self._in_hand:
            mark = mark.without_its_last_strike()  # which is this process's own, and it lives
        if mark is None:
            self._note_if_it_stays(delivery, await handle(False))
        elif mark.strikes == 0:
            await self._try(delivery, mark, handle)
        elif (left := (self._rests_until(delivery, mark) - self._world.clock.now()).total_seconds()) > 0:
            await self._let_rest(delivery, mark, left)
        else:
            with suppress(LineIsFull):
                async with self._lines.turn(self, senders, delivery, len(delivery.data)):
                    await self._try(delivery, mark, handle)

    async def try_probe(self, delivery: Delivery, decide: Callable[[], Awaitable[Outcome]]) -> Outcome:
        """It runs the same code as its command, which may have killed a process a moment ago."""
        mark = await self._mark_of(delivery) if self._may_read_marks else None
        if mark is None:
            return await decide()
        if mark.strikes and not self._is_left_over(mark):
            return Ack()
        if mark.strikes:  # it renews that strike, since a second would count against a command that may still be queued
            mark = mark.without_its_last_strike()
        try:
            async with self._marked(delivery, mark):
                outcome = await decide()
        except Spinning:  # the mark stays, and keeps further probes away
            return Ack()
        except Exception:
            await self._take_back(delivery)
            raise
        await self._take_back(delivery)
        return outcome

    def _is_left_over(self, mark: _Mark) -> bool:
        """A probe may die for another reason, after its command has left the queue. Nothing else takes that back."""
        age = (self._world.clock.now() - mark.at).total_seconds()
        return mark.strikes < STRIKES and mark.incident is None and age > _LEFT_OVER_LEASES * self._world.settings.lease

    async def _second_look(self, delivery: Delivery, mark: _Mark | None) -> _Mark | None:
        """Whoever left the mark may yet take it back. And the true killer may come again at this very moment."""
        clock, lease = self._world.clock, self._world.settings.lease
        try:
            for _ in range(STRIKES):  # again if it has changed, since a copy of the command is being tried elsewhere
                delivery.keep_alive(clock.monotonic() + lease)
                await asyncio.sleep(lease / 2)
                earlier = mark
                mark = await self._mark_of(delivery)
                if mark is None or mark == earlier or not mark.strikes:
                    break
            return mark
        finally:
            delivery.let_go()

    def _may_have_killed(self, delivery: Delivery) -> bool:
        if delivery.count == 1 or self._survived.get(delivery.id) or not self._may_read_marks:
            return False
        age = (self._world.clock.now() - delivery.stored_at).total_seconds()
        return abs(age) > self._world.settings.lease / 2  # a death shows only after a lease

    async def _try(self, delivery: Delivery, mark: _Mark, handle: Handle) -> None:
        now = self._world.clock.now()
        must_refuse = mark.strikes >= STRIKES and _can_be_refused(delivery)
        async with self._marked(delivery, mark):
            outcome = await handle(must_refuse)
        if must_refuse:
            incident = self._incident(delivery, "it is refused, unless it was accepted before")
            await self._put(delivery, _Mark(strikes=STRIKES, at=now, incident=incident))
        else:
            self._note_if_it_stays(delivery, outcome)
            await self._take_back(delivery)

    @asynccontextmanager
    async def _marked(self, delivery: Delivery, earlier: _Mark) -> AsyncIterator[None]:
        mark = _Mark(strikes=earlier.strikes + 1, at=self._world.clock.now())
        in_hand = self._subject(delivery), mark
        self._in_hand.append(in_hand)
        try:
            await self._put(delivery, mark)
            yield
        except asyncio.CancelledError:  # the service is stopping, which is no death
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self._put(delivery, earlier)
            raise
        finally:
            self._in_hand.remove(in_hand)

    def _note_if_it_stays(self, delivery: Delivery, outcome: Outcome) -> None:
        if isinstance(outcome, Retry | Leave):
            self._survived[delivery.id] = True

    def _rests_until(self, delivery: Delivery, mark: _Mark) -> datetime:
        """What cannot be refused, or kills even then, must not be lost. It is tried ever less often."""
        beyond = mark.strikes - STRIKES - _can_be_refused(delivery)
        if beyond < 0:
            return self._world.clock.now() - _LONGEST_REST
        rest: timedelta = min(_FIRST_REST * 2 ** min(beyond, 10), _LONGEST_REST)
        return mark.at + rest

    async def _let_rest(self, delivery: Delivery, mark: _Mark, seconds: float) -> None:
        until = self._rests_until(delivery, mark)
        fate = f"it stays queued, and is tried again at {until:%Y-%m-%dT%H:%M:%SZ}"
        if mark.incident is None:
            incident = self._incident(delivery, fate).model_copy(update={"level": "problem", "until": until})
            await self._put(delivery, mark.model_copy(update={"incident": incident}))
        await delivery.nak(min(seconds, _LOOK_SECONDS))

    def _incident(self, delivery: Delivery, fate: str) -> Incident:
        sequence = delivery.id.partition("@")[0]
        message = f"command {sequence}, on {delivery.subject:.200}, keeps killing its process: {fate}"
        logger.error("%s", message)
        return Incident.lately(message, _REMEDY, self._world.clock.now())

    async def _mark_of(self, delivery: Delivery) -> _Mark | None:
        """None if that cannot be known. The command then goes unguarded, rather than not at all."""
        try:
            record = await self._world.aside.last(self._subject(delivery))
        except Denied:
            self._may_read_marks = False
            logger.warning("a command that kills its process cannot be found: run `perdure secure APP` again")
            return None
        except Unavailable:
            return None
        with suppress(ValueError):
            return _Mark.model_validate_json(record.data if record else b"")
        return _Mark(strikes=0, at=self._world.clock.now())

    async def _put(self, delivery: Delivery, mark: _Mark) -> None:
        with suppress(Unavailable):
            await self._world.bus.store(self._subject(delivery), dumps(mark))

    async def _take_back(self, delivery: Delivery) -> None:
        """It outlasts an outage, which would otherwise pass for a death. Nothing stays to crowd out the reports."""
        for _ in range(_TAKE_BACK_TRIES):
            try:
                return await self._world.aside.purge(self._subject(delivery))
            except Declined:
                return
            except Unavailable:
                await asyncio.sleep(0.25)

    def _subject(self, delivery: Delivery) -> str:
        """Without a request id, two commands with the same body are still two."""
        which = sha256(delivery.data) if salvage_request_id(delivery.data) else delivery.id
        return self._world.subjects.aside(f"_command.{digest(delivery.subject, which)}")


def _can_be_refused(delivery: Delivery) -> bool:
    """Somebody hears of that. An answer, a timer or a cancel that a service relays would only be lost."""
    envelope = Envelope.of(delivery.subject)
    return not envelope.from_service or envelope.verb in ("start", "submit")
