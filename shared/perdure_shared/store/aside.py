"""Reports on aggregates that this process cannot read, and on incidents, kept where `doctor` finds them."""

import logging
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Literal

from pydantic import AwareDatetime, BaseModel

from perdure_shared.errors import Corrupt, Newer, NotApplied, PerdureError
from perdure_shared.values.json import digest, dumps
from perdure_shared.world import World

logger = logging.getLogger("perdure")

NEWER_REPORT_SECONDS = 60
_NEWER_RETRY_SECONDS = 0.1, 30


class Incident(BaseModel):
    """Something that killed or blocked a process. `doctor` shows it until this time."""

    level: Literal["warning", "problem"] = "warning"
    message: str
    remedy: str
    until: AwareDatetime

    @classmethod
    def lately(cls, message: str, remedy: str, now: datetime) -> "Incident":
        return cls(message=f"{now:%Y-%m-%dT%H:%M:%SZ}: {message}", remedy=remedy, until=now + timedelta(days=1))


async def report_incident(world: World, name: str, incident: Incident) -> None:
    """It replaces the last of that name."""
    with suppress(PerdureError):
        await world.bus.store(world.subjects.aside(f"_incident.{digest(name)}"), dumps({"incident": incident}))


async def set_aside(world: World, key: str, reason: str) -> Corrupt:
    logger.error("set aside as corrupt: %s", reason)
    await _report(world, key, reason)
    return Corrupt(reason)


async def report_own_fault(world: World, key: str, reason: str, fault: NotApplied) -> NotApplied:
    reason = f"{reason}. If `perdure audit verify` finds no fault, this is a bug in Perdure, and nothing is lost"
    logger.error("%s", reason, exc_info=fault.__cause__)
    await _report(world, key, reason)
    return NotApplied(reason)


async def leave_to_newer(world: World, key: str, reason: str) -> Newer:
    """During an upgrade this may happen to every aggregate, so it is logged once, and reported once a minute."""
    reason = f"{reason}; it comes from a newer release, and is left to a replica of that"
    monitor = world.monitor
    now = world.clock.monotonic()
    if monitor.met_newer_at is None:
        logger.warning("%s. So is all such work from now on: finish the upgrade", reason)
    if monitor.met_newer_at is None or now - monitor.met_newer_at >= NEWER_REPORT_SECONDS:
        monitor.met_newer_at = now
        await _report(world, key, reason, newer=True)
    return Newer(reason)


def pause_for_newer(deliveries: int) -> float:
    """Short at first, since the next delivery may well reach a newer replica."""
    shortest, longest = _NEWER_RETRY_SECONDS
    return float(min(shortest * 1.5 ** min(deliveries, 20), longest))


async def _report(world: World, key: str, reason: str, **more: bool) -> None:
    with suppress(PerdureError):
        report = {"aggregate": key, "reason": reason, "at": world.clock.now(), **more}
        await world.bus.store(world.subjects.aside(key), dumps(report))
