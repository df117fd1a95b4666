"""Lets a test on any event loop await the simulation. Virtual time moves only while it does."""

import asyncio
import contextvars
import math
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, TypeVar

from pydantic_core import from_json

from perdure.simulation.loop import VirtualLoop
from perdure.simulation.observations import Answered, Observations
from perdure.simulation.server import Server
from perdure_shared.client.wire import Wire
from perdure_shared.domain.address import Address
from perdure_shared.errors import PerdureError
from perdure_shared.values.durations import Duration
from perdure_shared.values.json import Json
from perdure_shared.wire.replies import ENDED
from perdure_shared.world import World

T = TypeVar("T")

PATIENCE_DAYS = 400
_SLICE = 5_000  # callbacks, between turns of the test's own loop
_SLICES_AT_ONE_INSTANT = 10_000


# The task in which the test itself waits for a result, with no timeout.
_unlimited: contextvars.ContextVar[asyncio.Task[Any] | None] = contextvars.ContextVar("unlimited", default=None)


class _Waiting(Exception):
    """For something that time will not bring."""


class Bridge:
    def __init__(
        self, loop: VirtualLoop, waits: Callable[[], Awaitable[list[str]]], on_call: Callable[[], None] = lambda: None
    ) -> None:
        self.closed = False
        self.alarm: PerdureError | None = None  # for the test, whatever it is waiting for
        self._on_call = on_call
        self._loop = loop
        self._waits = waits
        self._calls: dict[asyncio.Future[Any], tuple[asyncio.Task[Any], float]] = {}
        self._driving = False
        self._slices = 0

    async def call(self, work: Coroutine[Any, Any, T], context: contextvars.Context, seconds: float = 0) -> T:
        """Returns once it is done, and so is all that can be done at that instant."""
        if self.closed:
            work.close()
            raise PerdureError("the Simulation has ended, and its clients are closed", code="invalid")
        self._on_call()
        if (outer := asyncio.get_running_loop()) is self._loop:
            return await work
        done: asyncio.Future[T] = outer.create_future()
        task = self._loop.create_task(work, context=context.copy())
        self._calls[done] = task, self._loop.now + seconds + PATIENCE_DAYS * 86_400
        if not self._driving:
            self._driving = True
            outer.call_soon(self._drive, outer)
        try:
            return await done
        except _Waiting as waiting:
            problem = str(waiting)
        finally:
            task.cancel()
            self._calls.pop(done, None)
        raise PerdureError("\n".join([problem, *await self._waits()]), code="stuck")

    def is_only_call(self, task: asyncio.Task[Any] | None) -> bool:
        """Whether the test waits for this, and does nothing else."""
        return [it for it, _ in self._calls.values()] == [task]

    def _drive(self, outer: asyncio.AbstractEventLoop, grace: int = 0) -> None:
        """After a call ends, the test's tasks get a few turns to make their next before time moves."""
        loop = self._loop
        with loop.entered():
            for _ in range(200):
                loop.run_ready(_SLICE)
                self._slices += 1
                if loop.is_busy and self._slices < _SLICES_AT_ONE_INSTANT:
                    break
                if self._finish():
                    grace = 5
                if grace or not self._calls:
                    break
                self._pass_time()
        self._driving = bool(self._calls or grace)
        if self._driving:
            outer.call_soon(self._drive, outer, max(grace - 1, 0))

    def _finish(self) -> bool:
        if self.alarm is not None and (waiting := [done for done in self._calls if not done.done()]):
            for done in waiting:
                done.set_exception(self.alarm)
            self.alarm = None
        ended = [done for done, (task, _) in self._calls.items() if task.done() or done.done()]
        for done in ended:
            task, self._slices = self._calls.pop(done)[0], 0
            if done.done():
                continue
            error = asyncio.CancelledError() if task.cancelled() else task.exception()
            if error:
                done.set_exception(error)
            else:
                done.set_result(task.result())
        return bool(ended)

    def _pass_time(self) -> None:
        time = self._loop.next_time()
        limit = min(limit for _, limit in self._calls.values())
        if self._loop.is_busy:
            error: Exception = PerdureError("the simulation is spinning, and time does not pass", code="stuck")
        elif time is None or time > limit:
            problem = "nothing more will happen" if time is None else f"{PATIENCE_DAYS} days have passed"
            error = _Waiting(f"{problem}, and this still waits.")
        else:
            self._slices = 0
            return self._loop.move_to(time)
        for done in self._calls:
            done.set_exception(error)


class SimulatedWire(Wire):
    def __init__(
        self,
        world: World,
        on_behalf_of: str | None,
        bridge: Bridge,
        context: contextvars.Context,
        server: Server,
        observations: Observations,
    ) -> None:
        super().__init__(world.bus, world.settings, on_behalf_of, world.clock, world.entropy)
        self._call: Callable[[Coroutine[Any, Any, Any]], Awaitable[Any]] = lambda work: bridge.call(work, context)
        self._bridge = bridge
        self._server = server
        self._observations = observations
        self._sender_name = world.settings.sender

    async def command(
        self, kind: str, name: str, verb: str, body: Mapping[str, Json], request_id: str | None = None
    ) -> dict[str, Json]:
        receipt: dict[str, Json] = await self._call(super().command(kind, name, verb, body, request_id))
        target = Address.parse(f"{kind}.{name}.")._replace(tenant=receipt.get("tenant"))
        self._observations.receipts.append((target, verb, {**body, **receipt}))
        return receipt

    def _on_receipt(self, request_id: str, receipt: bytes) -> None:
        answer = Answered(self._server.log.end, from_json(receipt))
        self._observations.answers.setdefault((self._sender_name, request_id), []).append(answer)

    async def query(
        self, kind: str, name: str, verb: str, body: Mapping[str, Json], *, timeout: float | None = None
    ) -> dict[str, Json]:
        answer: dict[str, Json] = await self._call(super().query(kind, name, verb, body, timeout=timeout))
        return answer

    async def within(self, timeout: Duration | None, work: Callable[[], Awaitable[T]]) -> T:
        within = super().within
        from_outside = asyncio.get_running_loop() is not self._server.loop

        async def wait() -> T:
            _unlimited.set(asyncio.current_task() if timeout is None and from_outside else None)
            return await within(timeout, work)

        result: T = await self._call(wait())
        return result

    async def follow(self, kind: str, name: str, verb: str, body: Mapping[str, Json]) -> dict[str, Json]:
        answer: dict[str, Json] = await self._call(self._follow(kind, name, verb, body))
        return answer

    async def _follow(self, kind: str, name: str, verb: str, body: Mapping[str, Json]) -> dict[str, Json]:
        """Asks only when something was stored: three days of long polls would be fifty thousand."""
        with self._server.stalls.waiting():
            while True:
                stored = asyncio.Event()
                for stream in ("LOG", "CHUNKS"):
                    self._server.streams[self._subjects.stream(stream)].watchers.append(stored.set)
                answer = await super().query(kind, name, verb, body, timeout=math.inf)
                has_news = "after" in body and answer["version"] > body["after"]
                if has_news or answer.get("chunks") or answer["status"] in ENDED:
                    return answer
                if answer["status"] == "stalled" and self._waits_in_vain(
                    Address("workflow", name, body["id"], answer.get("tenant"))
                ):
                    problem = answer["error"]["message"]
                    raise PerdureError(f"the run is stalled, so it will have no result: {problem}", code="stuck")
                if answer["status"] == "stalled":
                    self._server.stalls.watchers.append(stored.set)
                await stored.wait()

    def _waits_in_vain(self, run: Address) -> bool:
        return self._server.stalls.is_hopeless(run) and self._bridge.is_only_call(_unlimited.get())
