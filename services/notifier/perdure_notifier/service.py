"""The notifier service. It needs none of the app's code."""

import asyncio
from collections.abc import Sequence

from perdure_notifier.relay import Relay
from perdure_notifier.timers import Timers
from perdure_shared.ports import World
from perdure_shared.queries import Queries


class NotifierService:
    queries: Sequence[Queries] = ()

    def __init__(self, world: World) -> None:
        timers = Timers(world)
        self._consumers = [Relay(world, timers).consumer, *timers.consumers]

    async def start(self) -> None:
        for consumer in self._consumers:
            await consumer.start()

    async def stop(self) -> None:
        await asyncio.gather(*(consumer.stop(0.5) for consumer in self._consumers))
