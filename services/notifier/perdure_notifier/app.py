"""The notifier service: the relay and the timers, which need none of the app's code; its channels and schedules."""

import asyncio
from collections.abc import Iterable, Mapping

from perdure_notifier.channels.delivery import AnyChannel, ChannelService
from perdure_notifier.relay.relay import Relay
from perdure_notifier.relay.timers import Timers
from perdure_notifier.schedules.runtime import Targets
from perdure_notifier.schedules.schedule import Schedule
from perdure_notifier.schedules.scheduler import ScheduleService
from perdure_shared.engine.service import Service
from perdure_shared.store.tenancy import agree_on_tenants
from perdure_shared.world import World


class NotifierService:
    def __init__(
        self, world: World, channels: Mapping[str, AnyChannel], schedules: Iterable[Schedule], targets: Targets
    ) -> None:
        self._world = world
        timers = Timers(world)
        self._consumers = [Relay(world, timers).consumer, *timers.consumers]
        self._parts: list[Service] = [ChannelService(world, channels), ScheduleService(world, schedules, targets)]
        self.verbs = {target: verbs for part in self._parts for target, verbs in part.verbs.items()}
        self.queries = [queries for part in self._parts for queries in part.queries]

    async def start(self) -> None:
        await agree_on_tenants(self._world)
        for part in self._parts:
            await part.start()
        for consumer in self._consumers:
            await consumer.start()

    async def stop(self) -> None:
        await asyncio.gather(*(it.stop(0.5) for it in self._consumers), *(part.stop() for part in self._parts))
