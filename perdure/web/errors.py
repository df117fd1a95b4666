"""Errors, as far as they are for the user of a web application to see."""

import logging

from starlette.responses import JSONResponse, Response

from perdure_shared.errors import HTTP_STATUSES, Failure, PerdureError, PromptError, RecordedError

logger = logging.getLogger("perdure")

# Their messages are Perdure's own or written for people. Any other may quote an exception.
_TOLD = ("refused", "action_failed", "blocked", "rejected", "unanswered", "cancelled", "in_progress", "timeout")


def error_response(request: object, error: Exception) -> Response:
    """Answer a refusal with its HTTP status and message: `api.add_exception_handler(PerdureError, error_response)`.

    Whatever went wrong on the server's side is logged, and only its code is sent.
    """
    return JSONResponse({"error": {"code": getattr(error, "code", "error"), "message": told(error)}}, status_of(error))


def status_of(error: Exception) -> int:
    """The code of a run that failed is not about this request."""
    is_a_refusal = isinstance(error, PerdureError) and not isinstance(error, RecordedError | PromptError)
    return HTTP_STATUSES.get(getattr(error, "code", ""), 500) if is_a_refusal else 500


def told(error: Exception) -> str:
    if status_of(error) < 500:
        return str(error)
    logger.warning("a request failed: %s", error)
    return f"The request failed ({getattr(error, 'code', 'error')})."


def text_of(failure: Failure, what: str) -> str:
    return failure.message if failure.code in _TOLD else f"{what} failed ({failure.code})."
