"""When something is tried again: a failed step, or a look at what Perdure itself waits for."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from perdure_shared.errors import NonRetryable, Refusal
from perdure_shared.ports import Entropy
from perdure_shared.usercode.signatures import accepts
from perdure_shared.values.durations import Duration, seconds

Backoff = Literal["exponential", "linear", "constant"] | Callable[[int, BaseException], Duration | None]


@dataclass(frozen=True)
class Retry:
    """How to try again after a failure: `retries` further attempts, the first after `delay`.

    `backoff` may be a function of the failed attempt's number and its error. It returns the delay, or None to give up.
    """

    retries: int = 5
    delay: Duration = 10
    backoff: Backoff = "exponential"
    max_delay: Duration = "1 day"

    def __post_init__(self) -> None:
        if not isinstance(self.retries, int) or not 0 <= self.retries <= 10_000:
            raise Refusal("invalid", f"retries: {self.retries!r} must be a whole number from 0 to 10,000")
        if not callable(self.backoff) and self.backoff not in ("exponential", "linear", "constant"):
            raise Refusal("invalid", f"backoff: {self.backoff!r} must be exponential, linear, constant or a function")
        if callable(self.backoff) and not accepts(self.backoff, 2):
            raise Refusal("invalid", "backoff must be a function of two arguments: the attempt and its error")
        seconds(self.delay, "delay")
        seconds(self.max_delay, "max_delay")

    def pause_after(self, failures: int, error: BaseException, entropy: Entropy) -> float | None:
        if failures > self.retries or isinstance(error, NonRetryable):
            return None
        if callable(self.backoff):
            chosen = self.backoff(failures, error)
            return None if chosen is None else seconds(chosen, "backoff")
        if self.backoff == "exponential":
            factor = 2.0 ** min(failures - 1, 100) * entropy.between(1, 1.25)
        else:
            factor = failures if self.backoff == "linear" else 1
        return min(seconds(self.delay) * factor, max(seconds(self.max_delay), seconds(self.delay)))


def doubling_pause(waits_so_far: int) -> timedelta:
    """From a second to an hour."""
    return timedelta(seconds=min(2 ** min(waits_so_far, 20), 3_600))


def growing_pause(waited: timedelta, shortest: timedelta) -> timedelta:
    """A quarter of the wait so far, and at most five minutes."""
    return min(max(waited / 4, shortest), timedelta(minutes=5))
