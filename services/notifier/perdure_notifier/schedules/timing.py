"""When a schedule ticks: from a cron expression, an interval, or plain words."""

import math
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from perdure_shared.errors import Refusal
from perdure_shared.events.schedules import Timing
from perdure_shared.values.durations import Duration, seconds

_SHORTHANDS = {
    "hourly": "0 * * * *",
    "daily": "0 0 * * *",
    "midnight": "0 0 * * *",
    "weekly": "0 0 * * 0",
    "monthly": "0 0 1 * *",
    "yearly": "0 0 1 1 *",
    "annually": "0 0 1 1 *",
}
_WEEK = ("sunday", "monday", "tuesday", "wednesday", "thursday", "friday", "saturday")
_DAYS = {spelling: str(number) for number, day in enumerate(_WEEK) for spelling in (day, day[:3])}
_DAYS |= {"day": "0-6", "weekday": "1-5", "weekend": "0,6"}
_WORDS = re.compile(
    r"every (?:month on the (?P<date>[0-9]{1,2}(?=st|nd|rd|th)|last)(?:st|nd|rd|th| day)?|(?P<days>[a-z, ]+?))"
    r"(?: at (?P<hour>[0-9]{1,2})(?::(?P<minute>[0-9]{2}))? ?(?P<half>am|pm)?)?"
)
_HELP = 'write a cron expression of five fields, an interval such as "15 min", or words like "every weekday at 09:00"'


def parse(when: Duration, timezone: str) -> Timing:
    try:
        ZoneInfo(timezone)
    except (KeyError, ValueError, OSError, TypeError):
        raise Refusal("invalid", f"{timezone!r:.80} is not a time zone, such as Europe/London") from None
    text = " ".join(when.lower().split()) if isinstance(when, str) else None
    if text is not None and (cron := _from_words(text)) is not None:
        return _cron(cron, when, timezone)
    with suppress(Refusal):
        interval = when if text is None else re.sub(r"^every (?=[a-z])", "1 ", text).removeprefix("every ")
        if (every := seconds(interval)) >= 1 and every.is_integer():
            return Timing(every=int(every), timezone=timezone)
    if text is None or len(text.split()) != 5 or text.startswith("every"):
        raise Refusal("invalid", f"{when!r:.80} is not a schedule; {_HELP}")
    return _cron(text, when, timezone)


def _from_words(text: str) -> str | None:
    text = re.sub(r"^every (week|month|year)$", r"\1ly", text)
    text = re.sub(r"^daily at", "every day at", text).replace("at noon", "at 12:00").replace("at midnight", "at 0:00")
    if (words := _WORDS.fullmatch(text)) is None:
        return _SHORTHANDS.get(text.removeprefix("@"))
    named = re.split(r", and |, ?| and ", words["days"] or "day")
    days = [_DAYS.get(name) or _DAYS.get(name.removesuffix("s")) for name in named]
    hour = int(words["hour"] or 0)
    if None in days or (words["half"] and not 1 <= hour <= 12):
        return None
    if words["half"]:
        hour = hour % 12 + (12 if words["half"] == "pm" else 0)
    minute = int(words["minute"] or 0)
    if words["date"]:
        date = "L" if words["date"] == "last" else words["date"]
        return f"{minute} {hour} {date} * *"
    return f"{minute} {hour} * * {','.join(map(str, days))}"


def _cron(expression: str, when: Duration, timezone: str) -> Timing:
    minute, hour, day, month, weekdays = expression.split()
    if hour != "*":  # cronsim makes a time that is skipped or repeated fire once only if neither field has a star
        minute = minute.replace("*", "0-59")
        hour = hour.replace("*", "0-23")
    timing = Timing(cron=" ".join([minute, hour, day, month, _through_sunday(weekdays)]), timezone=timezone)
    try:
        if after(timing, datetime(2026, 1, 1, tzinfo=UTC)) is None:
            raise CronSimError("it never comes")
    except (CronSimError, ValueError, TypeError) as error:
        raise Refusal("invalid", f"{when!r:.80} is not a schedule ({str(error).lower()}); {_HELP}") from None
    return timing


def _through_sunday(weekdays: str) -> str:
    """cronsim takes no range that ends earlier in the week than it begins, such as `sat-sun`."""

    def listed(found: re.Match[str]) -> str:
        first, last = (_DAYS.get(it, it) for it in found.group(1, 2))
        if not (first.isdigit() and last.isdigit() and int(last) < int(first) <= 7):
            return found[0]
        days = range(int(first), int(last) + 8, int(found[3] or 1))
        return ",".join(str(day % 7) for day in days)

    return re.sub(r"(\w+)-(\w+)(?:/([1-9]))?(?=,|$)", listed, weekdays, flags=re.ASCII)


def after(timing: Timing, time: datetime) -> datetime | None:
    """The first tick after this time. Intervals count from the Unix epoch, so all replicas agree on them."""
    if timing.every is not None:
        return datetime.fromtimestamp((math.floor(time.timestamp()) // timing.every + 1) * timing.every, UTC)
    ticks = (tick.astimezone(UTC) for tick in CronSim(timing.cron or "", time.astimezone(ZoneInfo(timing.timezone))))
    return next((tick for tick in ticks if tick > time), None)  # in a repeated hour, cronsim begins with a past one


def latest(timing: Timing, first: datetime, now: datetime) -> datetime:
    """The last tick up to now, given that `first` is one."""
    found = first
    span = timedelta(seconds=1)
    while now - span > first and found == first:
        tick = after(timing, now - span)
        if tick is not None and tick <= now:
            found = tick
        span *= 2
    while (tick := after(timing, found)) is not None and tick <= now:
        found = tick
    return found
