"""Errors, divided by who sees them: a sender, workflow code, or the caller of a finished run or turn."""

import traceback
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from perdure_shared import limits

RefusalCode = Literal[
    "invalid", "not_found", "conflict", "forbidden", "too_large", "corrupt", "crash_loop", "unavailable"
]

HTTP_STATUSES = {
    "invalid": 400,
    "unauthenticated": 401,
    "forbidden": 403,
    "not_found": 404,
    "wrong_method": 405,
    "conflict": 409,
    "length_required": 411,
    "too_large": 413,
    "crash_loop": 500,
    "wrong_host": 421,
    "unavailable": 503,
}

_OURS = ("perdure_shared.", "perdure_agent.", "perdure_workflow.", "perdure_notifier.")


class PerdureError(Exception):
    """The root of Perdure's errors. `code` is stable; `message` is for people."""

    code = "error"

    def __init__(self, message: str = "", *, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        if code is not None:
            self.code = code

    def __reduce__(self) -> tuple[Any, ...]:
        """So that it can cross to another process, though subclasses take other arguments than their `args`."""
        return _blank, (type(self), self.args), vars(self)


def _blank(kind: type[PerdureError], args: tuple[Any, ...]) -> PerdureError:
    return kind.__new__(kind, *args)


class Refusal(PerdureError):
    """A command, query or value was turned down. Trying again would not help."""

    def __init__(self, code: RefusalCode, message: str) -> None:
        super().__init__(message, code=code)


class NotYet(Refusal):
    """It does not exist, though another replica may be about to create it."""

    def __init__(self, message: str) -> None:
        super().__init__("not_found", message)


class Gone(Refusal):
    """It was pruned or erased, and its id stays taken."""


class Unavailable(PerdureError):
    """NATS or a service did not answer. Trying again may work."""

    code = "unavailable"


class NoResponders(Unavailable):
    """Nothing is subscribed there."""


class NotServed(NoResponders):
    """The service is running, and has no agent or workflow of that name."""


class Declined(Unavailable):
    """JetStream answered, and said no."""


class Denied(Declined):
    """NATS does not let this user publish there."""

    code = "forbidden"


class StoreFull(Declined):
    """JetStream has no room. Nothing was stored."""


class ScopesUnavailable(PerdureError):
    """The app's scopes or tenant function failed, which says nothing about what the principal may do."""

    code = "unavailable"


class Unreadable(PerdureError):
    """This process cannot read an aggregate's history, so it must leave that aggregate alone."""


class Corrupt(Unreadable):
    """The history is damaged."""

    code = "corrupt"


class NeedsAnotherRelease(Unreadable):
    """No damage shows, so its work waits for a replica that can read it."""

    code = "unavailable"


class Newer(NeedsAnotherRelease):
    """A newer release wrote it."""


class NotApplied(NeedsAnotherRelease):
    """The chain of hashes holds, and yet this release failed on one of its events."""


class Failure(BaseModel):
    """An error as the log keeps it."""

    model_config = ConfigDict(frozen=True)

    code: str
    message: str
    type: str | None = None
    traceback: str | None = None
    step: str | None = None

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, StepFailed):
            return error.failure
        try:
            message = str(error)
        except Exception:
            message = "(the error has no printable message)"
        frames = error.__traceback__  # from the user's own first frame, if there is one
        while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(_OURS):
            frames = frames.tb_next
        lines = traceback.format_exception(type(error), error, frames or error.__traceback__)
        return cls(
            code=error.code if isinstance(error, PerdureError) else "exception",
            type=type(error).__name__,
            message=_printable(message[: limits.ERROR_CHARACTERS]),
            traceback=_printable("".join(lines)[-limits.ERROR_CHARACTERS :]),
        )

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.type else self.message


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


class RecordedError(PerdureError):
    """An error rebuilt from the log, with the original's type name, message and traceback."""

    def __init__(self, what: str, failure: Failure) -> None:
        super().__init__(f"{what}: {failure}", code=failure.code)
        self.failure = failure
        self.type = failure.type
        self.message = failure.message
        self.traceback = failure.traceback


class StepFailed(RecordedError):
    """A step failed for good."""


class RunFailed(RecordedError):
    """The run whose result was asked for errored or was cancelled."""


class NonRetryable(PerdureError):
    """Raise this in a step to fail it without further attempts."""

    code = "non_retryable"


class ActionFailed(PerdureError):
    """Raise this in an action, its check or its reconciler only when it is certain that nothing happened."""

    code = "action_failed"


class NotBegun(ActionFailed):
    """The attempt's deadline passed before its function could be called."""


class Spinning(PerdureError):
    """Code ran on without ever yielding."""

    code = "spinning"


class WaitTimeout(PerdureError):
    """A wait reached its timeout."""

    code = "timeout"


class ApprovalRejected(PerdureError):
    """An approver said no."""

    code = "rejected"

    def __init__(self, message: str, *, by: str, reason: str | None) -> None:
        super().__init__(message)
        self.by = by
        self.reason = reason


class PromptError(PerdureError):
    """A turn ended without an answer."""


class PromptAborted(PromptError):
    """The submission was cancelled."""

    code = "aborted"


class PromptSkipped(PromptError):
    """The submission was cleared away before its turn."""

    code = "skipped"


class PromptInvalid(PromptError):
    """The answer failed validation."""

    code = "invalid_output"


class PromptFailed(PromptError):
    """The model refused, the provider failed, or the agent refused the submission. `code` says which."""


class PromptTimeout(PromptError, WaitTimeout):
    """No answer came in time."""


_PROMPT_ERRORS = {kind.code: kind for kind in (PromptAborted, PromptSkipped, PromptInvalid)}
OWN_PROMPT_CODES = frozenset({*_PROMPT_ERRORS, WaitTimeout.code})


def prompt_error(what: str, failure: Failure) -> PromptError:
    """A failure with a `type` is an exception of the model's, whose code may happen to be one of ours."""
    kind = _PROMPT_ERRORS.get(failure.code, PromptFailed) if failure.type is None else PromptFailed
    return kind(f"{what}: {failure}", code=failure.code)
