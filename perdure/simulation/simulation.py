"""`Simulation`: an app's real services, with no server and no waiting."""

import asyncio
import contextvars
import itertools
import logging
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, Self, TypeVar

from perdure.app import App
from perdure.hosting.serving import build_service
from perdure.local.deployment import SERVICES
from perdure.simulation import network
from perdure.simulation.bridge import Bridge, SimulatedWire
from perdure.simulation.checks import Checks
from perdure.simulation.faults import Faults
from perdure.simulation.loop import VirtualLoop, current, of_a_lifespan
from perdure.simulation.observations import Observations
from perdure.simulation.ports import MemoryBus, world_of
from perdure.simulation.process import Process
from perdure.simulation.server import Server
from perdure.simulation.stand_ins import THE_APPS_OWN, StandIns
from perdure_shared import limits
from perdure_shared.aio.tasks import Tasks
from perdure_shared.client.client import Client
from perdure_shared.domain.shapes import Notice
from perdure_shared.engine.query_server import Queries
from perdure_shared.engine.service import Service
from perdure_shared.errors import PerdureError, Refusal
from perdure_shared.ports import Message
from perdure_shared.settings import Settings
from perdure_shared.usercode import functions
from perdure_shared.usercode.signatures import Function
from perdure_shared.values.durations import Duration, seconds
from perdure_shared.wire.subjects import Subjects

T = TypeVar("T")

_START = datetime(2026, 1, 5, tzinfo=UTC)
_REST_SECONDS = 2 * 3_600


class Simulation:
    """Runs an app's real services in memory, with a virtual clock, for tests.

    Use it as `async with Simulation(app) as sim`. Time moves only while the test awaits it or one of its clients.

    With `faults`, services crash and freeze and messages go astray until `heal`, the same way for the same `seed`.
    `deps` stands in for what the App's `lifespan` yields. Without it, each simulated service opens the real one.
    """

    def __init__(
        self,
        app: App,
        *,
        start: datetime = _START,
        replicas: int = 1,
        seed: int = 0,
        faults: bool = False,
        deps: object = THE_APPS_OWN,
    ) -> None:
        if start.tzinfo is None:
            raise Refusal("invalid", "start: give a datetime with a time zone")
        self._start = start.astimezone(UTC)
        self._replicas = replicas
        self._seed = seed
        self._settings = Settings.model_construct()
        self._loop = VirtualLoop()  # type: ignore[abstract]
        self._faults = Faults(self._loop, seed, active=faults)
        self._server = Server(self._loop, Subjects(self._settings.namespace), self._settings.lease)
        self._bridge = Bridge(self._loop, lambda: self.run(self._checks().waits()), self._server.stalls.release)
        self._observations = Observations()
        self._loop.on_stray_generator = self._observations.stray_generators.append
        self._stand_ins = StandIns(self._observations, deps)
        self._app = self._stand_ins.prepare(app)
        self._numbers = itertools.count(1)
        self._processes: list[Process] = []
        self._running: dict[Process, str] = {}
        self._services: list[Service] = []
        self._test = self._new_process("test")
        self._own_failures = _OwnFailures(self._loop)
        for service in SERVICES:
            self._fill(service)
        logging.getLogger("perdure").addFilter(self._own_failures)

    async def __aenter__(self) -> Self:
        await self.advance(0)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        closed = asyncio.get_running_loop().create_future()
        asyncio.get_running_loop().call_soon(self._close)  # outside any task
        asyncio.get_running_loop().call_soon(closed.set_result, None)
        await closed

    @property
    def now(self) -> datetime:
        """The virtual time, in UTC."""
        return self._start + timedelta(seconds=self._loop.now)

    @property
    def notices(self) -> list[Notice]:
        """What has gone out through the app's channels. Only those that are functions are really called."""
        return self._stand_ins.notices

    @property
    def trace(self) -> str:
        """All that has happened in the simulation, a line each."""
        return "\n".join(map(str, self._faults.trace))

    def client(self, sender: str = "local", *, on_behalf_of: str | None = None, tenant: str | None = None) -> Client:
        """Make a `Client` that is already connected to the simulation, and sends as `sender`."""
        process = self._new_process(sender)
        own = {"sender": sender, "timeout": 600, "tenant": tenant}
        world = world_of(process, self._settings.model_copy(update=own))
        return Client._on(
            SimulatedWire(world, on_behalf_of, self._bridge, process.context, self._server, self._observations)
        )

    def replace(self, what: str | Function, stand_in: Function) -> None:
        """Call `stand_in` in place of a step, tool or action with this name, or of any function of the app."""
        self._stand_ins.replacements[getattr(what, "fn", what)] = stand_in

    async def advance(self, duration: Duration) -> None:
        """Let this much time pass, with all that happens in it."""
        length = seconds(duration)
        await self._bridge.call(asyncio.sleep(length), self._test.context, length)

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Await a coroutine in virtual time, so that its own sleeps, timeouts and tasks are simulated too."""
        return await self._bridge.call(work, self._test.context)

    async def crash(self, service: str) -> None:
        """Kill every replica of `agent`, `workflow`, `notifier` or `console`. Their leases then run out."""
        if service not in SERVICES:
            raise Refusal("invalid", f"{service!r:.80} is not one of {', '.join(SERVICES)}")
        for process in [it for it, name in self._running.items() if name == service]:
            self._kill(process)

    async def restart(self, service: str, app: App | None = None) -> None:
        """Start a service afresh, killing it first if it runs. With `app`, this is a deploy."""
        await self.crash(service)
        self._app = self._app if app is None else self._stand_ins.prepare(app)
        self._fill(service)
        await self.advance(0)

    async def heal(self) -> None:
        """End the faults, start what is down, and let time pass until no work is left."""
        self._faults.active = False
        for service in SERVICES:
            self._fill(service)
        await self.run(self._come_to_rest())

    async def check(self) -> None:
        """Heal, and raise `AssertionError` unless the log verifies and every promise has been kept."""
        await self.heal()
        checks = self._checks()

        async def collect() -> list[str]:
            return [violation async for violation in checks.violations()]

        if violations := [*self._loop.errors, *await self.run(collect())]:
            raise AssertionError("\n".join([f"with seed {self._seed}:", *violations[:20]]))

    def _checks(self) -> Checks:
        world = world_of(self._test, self._settings)
        return Checks(self._app, world, self._server, self._faults.trace, self._observations)

    async def _come_to_rest(self) -> None:
        subjects = Subjects(self._settings.namespace)
        streams = [self._server.streams[subjects.stream(name)] for name in ("LOG", "CMD", "WORK")]
        for _ in range(_REST_SECONDS * 2):
            well = not (self._loop.is_busy or any(it.stopped or it.offline for it in self._running))
            if well and all(it.is_drained for stream in streams for it in stream.consumers.values()):
                return
            await asyncio.sleep(0.499)

    def _new_process(self, name: str) -> Process:
        self._processes.append(Process(f"{name}-{next(self._numbers)}", self._server, self._faults, self._start))
        return self._processes[-1]

    def _fill(self, name: str) -> None:
        for _ in range(self._replicas - list(self._running.values()).count(name)):
            process = self._new_process(name)
            process.context.run(functions.interceptor.set, self._stand_ins.intercept)
            world = replace(world_of(process, self._settings), resources=process.resources)
            self._observations.apps[process.name] = self._app
            service = build_service(name, self._app, world, simulated=True)
            self._services.append(service)
            self._running[process] = name
            process.on_death = partial(self._crash_and_return, process)
            self._loop.create_task(self._serve(name, service, process), context=process.context.copy())

    async def _serve(self, name: str, service: Service, process: Process) -> None:
        tasks = Tasks()
        bus = MemoryBus(process)

        def answer(queries: Queries, message: Message) -> None:
            tasks.spawn(queries.answer(queries.read(message)))

        of_a_lifespan.set(True)
        try:
            with network.watching("the App's lifespan", "replace it, with Simulation(app, deps=...)", PerdureError):
                await process.resources.open(self._loop.errors.append)
        except PerdureError as error:
            self._bridge.alarm = error
            return
        of_a_lifespan.set(False)
        for queries in service.queries:
            await bus.subscribe(queries.subject, partial(answer, queries), name)
        try:
            await service.start()
        except Exception as error:
            self._loop.errors.append(f"the {name} service did not start: {error!r}")

    def _kill(self, process: Process) -> None:
        process.kill()
        del self._running[process]

    def _crash_and_return(self, process: Process, pause: float) -> None:
        name = self._running[process]
        self._kill(process)
        self._loop.call_later(pause, self._fill, name, context=contextvars.Context())
        if pause:
            return
        for stream in self._server.streams.values():  # so that the crash takes no time at all
            for consumer in stream.consumers.values():
                consumer.release_from(lambda delivery: getattr(delivery, "process", None) is process)

    def _close(self) -> None:
        self._own_failures.closing = self._bridge.closed = True
        for process in self._processes:
            process.dead = True
            self._loop.resume(process)
        for service in self._services:
            self._loop.create_task(service.stop(), context=self._test.context.copy())
        with self._loop.entered():
            self._loop.run_ready(1_000_000)
        opened = [it for it in self._processes if it.resources.is_open]
        if opened:
            self._loop.discard(but_lifespans=True)
            for process in opened:
                self._loop.create_task(process.resources.close(), context=process.context.copy())
            self._loop.run_for(2 * limits.CLOSE_SECONDS)
        self._loop.discard()
        logging.getLogger("perdure").removeFilter(self._own_failures)


class _OwnFailures(logging.Filter):
    """An exception that a service logs is a fault of Perdure's, even if it then recovers."""

    def __init__(self, loop: VirtualLoop) -> None:
        super().__init__()
        self.closing = False
        self._loop = loop

    def filter(self, record: logging.LogRecord) -> bool:
        if getattr(current.get(), "loop", None) is not self._loop:
            return True
        if record.exc_info and not self.closing:
            self._loop.errors.append(logging.Formatter().format(record))
        return not self.closing


async def crash_everywhere(app: App, scenario: Callable[[Simulation], Awaitable[object]], **options: Any) -> int:
    """Run `scenario` as it is, and then with a crash before and after each append, effect and acknowledgement.

    It must pass each time, and so must `check`. Returns the number of crashes that were tried.
    """
    for point in itertools.count():
        simulation = Simulation(app, **options)
        faults = simulation._faults
        faults.crash_at = point
        async with simulation:
            try:
                await scenario(simulation)
                await simulation.check()
            except BaseException as error:
                error.add_note(f"{faults.crashed or 'nothing crashed'} (crash point {point})")
                raise
        if point and faults.crashed is None:
            break
    return point - 1
