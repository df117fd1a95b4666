"""A handle on one schedule."""

from perdure_shared.client.wire import Wire


class ScheduleHandle:
    def __init__(self, wire: Wire, name: str) -> None:
        self.name = name
        self._wire = wire

    async def pause(self, reason: str | None = None) -> None:
        """The ticks that pass until it is resumed are dropped."""
        await self._wire.command("schedule", self.name, "pause", {"reason": reason})

    async def resume(self, reason: str | None = None) -> None:
        await self._wire.command("schedule", self.name, "resume", {"reason": reason})

    async def trigger(self, reason: str | None = None) -> str:
        """Start it now, even if it is paused or running. Returns the id of the run or submission."""
        id: str = (await self._wire.command("schedule", self.name, "trigger", {"reason": reason}))["id"]
        return id
