"""Errors, as far as they are for the user of a web application to see."""

import logging

from starlette.responses import JSONResponse, Response

from perdure_shared.errors import HTTP_STATUSES, Failure, PerdureError, RecordedError

logger = logging.getLogger("perdure")

# Their messages are Perdure's own or written for people. Any other may quote an exception.
_TOLD = ("refused", "action_failed", "blocked", "rejected", "unanswered", "cancelled", "in_progress", "timeout")


def error_response(request: object, error: Exception) -> Response:
    """Answer a refusal with its HTTP status and message: `api.add_exception_handler(PerdureError, error_response)`.

    Whatever went wrong on the server's side is logged, and only its code is sent.
    """
    code = error.code if isinstance(error, PerdureError) else "error"
    status = 500 if isinstance(error, RecordedError) else HTTP_STATUSES.get(code, 500)
    return JSONResponse({"error": {"code": code, "message": told(error) if status < 500 else _logged(error)}}, status)


def told(error: Exception) -> str:
    is_a_refusal = isinstance(error, PerdureError) and HTTP_STATUSES.get(error.code, 500) < 500
    return str(error) if is_a_refusal else _logged(error)


def _logged(error: Exception) -> str:
    logger.warning("a request failed: %s", error)
    return f"The request failed ({getattr(error, 'code', 'error')})."


def text_of(failure: Failure, what: str) -> str:
    return failure.message if failure.code in _TOLD else f"{what} failed ({failure.code})."
