"""A handle on one schedule."""

from perdure_shared.client.wire import Wire


class ScheduleHandle:
    """One schedule, from `client.schedule`. Controlling it needs the scope `perdure:operate`."""

    def __init__(self, wire: Wire, name: str) -> None:
        self.name = name
        self._wire = wire

    async def pause(self, reason: str | None = None) -> None:
        """Pause the schedule. The ticks that pass until it is resumed are dropped."""
        await self._wire.command("schedule", self.name, "pause", {"reason": reason})

    async def resume(self, reason: str | None = None) -> None:
        """Let a paused schedule go on from its next tick. One that is not paused is left alone."""
        await self._wire.command("schedule", self.name, "resume", {"reason": reason})

    async def trigger(self, reason: str | None = None) -> str:
        """Start a tick now, even if the schedule is paused or running. Returns the id of the run or submission."""
        id: str = (await self._wire.command("schedule", self.name, "trigger", {"reason": reason}))["id"]
        return id
