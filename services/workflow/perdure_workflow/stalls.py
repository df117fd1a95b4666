"""Only other code can mend a stalled run. So a process that has tried one puts off its timer, and writes nothing.

The `wake` command goes back to its queue, again and again, until it reaches a process that has not: one of a deploy.
"""

import logging
from datetime import datetime, timedelta

from pydantic import ValidationError

from perdure_shared.aio.recent import Recent
from perdure_shared.domain.address import Address
from perdure_shared.domain.identity import Caller
from perdure_shared.errors import Failure, Refusal
from perdure_shared.ports import Clock
from perdure_shared.store.aggregate import Verdict
from perdure_shared.usercode.retry import growing_pause
from perdure_shared.wire.commands import Wake
from perdure_workflow.run import Run

logger = logging.getLogger("perdure")

_FIRST_LOOK_AGAIN = timedelta(seconds=2)
_TRY_AGAIN_SECONDS = 3_600  # all the same: the code may depend on something besides the deploy
_RUNS_KNOWN = 50_000
_START_AGAIN_SECONDS = 60


def is_among(error: BaseException | None, kinds: tuple[type[Exception], ...]) -> bool:
    """Also inside a `TaskGroup`'s, or behind the refusal of a value."""
    if isinstance(error, BaseExceptionGroup):
        return any(is_among(it, kinds) for it in error.exceptions)
    return isinstance(error, kinds) or typo_behind(error, kinds) is not None


def named(kinds: tuple[type[Exception], ...]) -> tuple[type[Exception], ...]:
    """Without `Exception` itself, which would end all retries, and let any bad payload stall a run."""
    return tuple(it for it in kinds if it is not Exception)


def typo_behind(error: BaseException | None, kinds: tuple[type[Exception], ...]) -> BaseException | None:
    """What a user's validator raised, if that is why a value was refused."""
    if not isinstance(error, Refusal):
        return None
    while isinstance(error, Refusal):
        error = error.__context__
    return error if isinstance(error, named(kinds)) and not isinstance(error, ValidationError) else None


def wait_for_a_deploy(
    run: Run, refusal: Refusal, kinds: tuple[type[Exception], ...], caller: Caller, field: str = ""
) -> Verdict:
    """Raises the refusal of an input, unless a typo caused it and it would error the run that sent that input."""
    if not caller.is_service or (typo := typo_behind(refusal, kinds)) is None:
        raise Refusal("invalid", f"{field}{refusal}") if field else refusal
    logger.warning("%s waits for a deploy, since a validator of its input raises %s", run.address, Failure.of(typo))
    return Verdict(put_off=_START_AGAIN_SECONDS)


def stalled_by(run: Run, error: Failure, step: str | None = None) -> Failure:
    what = "its code" if step is None else f"step {step!r}"
    message = f"{run.address}: {what} raises {error}. Nothing is undone: deploy a fix, or cancel the run."
    return error.model_copy(update={"code": "stalled", "message": message, "step": step})


def pause_of(run: Run, now: datetime) -> timedelta:
    return growing_pause(now - run.stall.timestamp, _FIRST_LOOK_AGAIN) if run.stall else _FIRST_LOOK_AGAIN


class Stalls:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._tried: Recent[Address, tuple[datetime, float]] = Recent(_RUNS_KNOWN)  # which stall, and when

    def note_tried(self, run: Run) -> None:
        if run.stall is not None:
            self._tried[run.address] = run.stall.timestamp, self._clock.monotonic()

    def wake(self, run: Run, command: Wake, caller: Caller) -> Verdict:
        verdict = run.wake(command, caller)
        if verdict.wakes and self._is_in_vain(run):
            return Verdict(put_off=pause_of(run, self._clock.now()).total_seconds())
        return verdict

    def _is_in_vain(self, run: Run) -> bool:
        if run.stall is None or run.awake or run.has_more_to_do or not run.live:
            return False
        stall, tried_at = self._tried.get(run.address) or (None, 0)
        return stall == run.stall.timestamp and self._clock.monotonic() - tried_at < _TRY_AGAIN_SECONDS
