"""How long an attempt in doubt may yet take effect, and how people are told."""

from datetime import UTC, datetime, timedelta

from perdure_shared import limits
from perdure_shared.errors import Failure


def may_be_running_until(deadline: datetime, why: Failure) -> datetime:
    """Its request may be on its way until its deadline. One that timed out is left to run for longer still."""
    return deadline + timedelta(seconds=limits.LATE_RESULT_SECONDS if why.type == "TimeoutError" else 0)


def warning(until: datetime | str | None, now: datetime) -> str | None:
    """None once that time has passed."""
    until = datetime.fromisoformat(until) if isinstance(until, str) else until
    if until is None or until <= now:
        return None
    return (
        f"the attempt may still be running, until {until.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC; "
        "if it is settled as not having happened, and is asked for again, it can take effect twice"
    )
