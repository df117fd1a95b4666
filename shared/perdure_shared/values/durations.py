"""Durations as users write them: a timedelta, seconds, or text such as "1h 30m"."""

import math
import re
from datetime import UTC, datetime, timedelta
from functools import lru_cache

from perdure_shared import limits
from perdure_shared.errors import Refusal

Duration = timedelta | float | str

_UNITS = {
    spelling: length
    for spellings, length in {
        "ms msec millisecond milliseconds": 0.001,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3_600,
        "d day days": 86_400,
        "w week weeks": 604_800,
    }.items()
    for spelling in spellings.split()
}
_LONGEST_TEXT = 1_000
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)(?:,?\s+and\s+|,?\s*)")


def seconds(duration: Duration, field: str = "duration") -> float:
    length: float | None = None
    if isinstance(duration, timedelta):
        length = duration.total_seconds()
    elif isinstance(duration, str):
        text = duration.strip().lower()
        length = _parse(text) if len(text) <= _LONGEST_TEXT else None
    elif isinstance(duration, int | float) and not isinstance(duration, bool):
        length = duration
    if length is None:
        raise Refusal(
            "invalid", f'{field}: {duration!r:.80} is not a duration; write seconds, or text like "90s" or "1h 30m"'
        )
    if not 0 <= length <= limits.DURATION_DAYS * 86_400:
        raise Refusal("invalid", f"{field}: {duration!r:.80} must be between zero and 100 years")
    return float(length)


@lru_cache(maxsize=256)
def _parse(text: str) -> float | None:
    if re.fullmatch(_NUMBER, text):
        return float(text)
    total, position = 0.0, 0
    while (part := _PART.match(text, position)) and part[2] in _UNITS:
        total += float(part[1]) * _UNITS[part[2]]
        position = part.end()
    return total if text and position == len(text) else None


def retry_after(header: str) -> float | None:
    """The seconds that an HTTP `Retry-After` asks for, up to a day."""
    from email.utils import parsedate_to_datetime

    try:
        wait = float(header)
    except ValueError:
        try:
            wait = (parsedate_to_datetime(header) - datetime.now(UTC)).total_seconds()
        except (ValueError, TypeError):
            return None
    return min(max(wait, 0), 86_400) if math.isfinite(wait) else None
