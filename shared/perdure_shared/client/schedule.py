"""A handle on one schedule."""

from perdure_shared.client.wire import Wire
from perdure_shared.domain.address import RUNTIME
from perdure_shared.errors import Unavailable
from perdure_shared.values.json import Json
from perdure_shared.wire.replies import ScheduleStatus

_ASKING_SECONDS = 2


async def subject_of(wire: Wire, name: str, timeout: float | None = None) -> tuple[str, dict[str, Json]]:
    """The name in the subject of this schedule's commands, and what their bodies need besides."""
    is_made = (await wire.query("schedule", RUNTIME, "has", {"id": name}, timeout=timeout))["has"]
    return (RUNTIME, {"id": name}) if is_made else (name, {})


class ScheduleHandle:
    """One schedule, from `client.schedule`. Whoever has not made it needs the scope `perdure:operate` to control it."""

    def __init__(self, wire: Wire, name: str) -> None:
        self.name = name
        self._wire = wire

    async def status(self) -> ScheduleStatus:
        """Fetch how the schedule stands, with its last and next ticks."""
        return ScheduleStatus.model_validate(await self._wire.query("schedule", RUNTIME, "status", {"id": self.name}))

    async def pause(self, reason: str | None = None) -> None:
        """Pause the schedule. The ticks that pass until it is resumed are dropped."""
        await self._send("pause", reason)

    async def resume(self, reason: str | None = None) -> None:
        """Let a paused schedule go on from its next tick. One that is not paused is left alone."""
        await self._send("resume", reason)

    async def trigger(self, reason: str | None = None) -> str:
        """Start a tick now, even if the schedule is paused or running. Returns the id of the run or submission."""
        id: str = (await self._send("trigger", reason))["id"]
        return id

    async def delete(self, reason: str | None = None) -> None:
        """Delete a schedule that `put_schedule` made. A tick that is running goes on, and the name is free again."""
        await self._wire.command("schedule", RUNTIME, "delete", {"id": self.name, "reason": reason})

    async def _send(self, verb: str, reason: str | None) -> dict[str, Json]:
        try:
            name, body = await subject_of(self._wire, self.name, timeout=_ASKING_SECONDS)
        except Unavailable:  # it is queued all the same, and the notifier finds out which kind it is
            name = RUNTIME
            body = {"id": self.name}
        return await self._wire.command("schedule", name, verb, {**body, "reason": reason})
