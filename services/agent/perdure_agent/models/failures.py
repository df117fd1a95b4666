"""How a provider's refusals and a broken stream become `ModelError`s. Each model adds what only its provider says."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from perdure_agent.models.blocks import Block, Place, files_in, link_of
from perdure_agent.models.model import ModelError, ModelRequest
from perdure_shared import limits
from perdure_shared.domain.usage import Usage
from perdure_shared.values.durations import retry_after

_CODES = {
    400: "invalid_request",
    401: "authentication",
    402: "billing",
    403: "permission",
    404: "model_not_found",
    413: "context_overflow",
    422: "invalid_request",
    429: "rate_limited",
    529: "overloaded",
}


class Rejected(ModelError):
    """The provider has said what it will not take: these places in the messages, or else something outside them."""

    def __init__(self, message: str, places: Sequence[Place], usage: Usage | None = None) -> None:
        super().__init__(message, code="invalid_request", usage=usage)
        self.places = places


def is_of_the_settings(error: ModelError) -> bool:
    return isinstance(error, Rejected) and not error.places


def by_status(message: str, status: int, headers: Any, usage: Usage | None) -> ModelError:
    if status == 429 and headers.get("x-should-retry") == "false":  # a cap on spending, which no wait lifts
        return ModelError(message, code="billing", usage=usage)
    transient = status in (408, 409, 429) or status >= 500
    code = _CODES.get(status, "provider_error")
    wait = retry_after(headers.get("retry-after", ""))
    return ModelError(message, code=code, transient=transient, retry_after=wait, usage=usage)


def linked_files(request: ModelRequest, is_meant: Callable[[str, Block], bool]) -> list[Place]:
    """`is_meant` is given the URL or id of each, and its block."""
    return [
        (index, *place)
        for index, message in enumerate(request.messages)
        for place, file in files_in(message["content"])
        if (link := link_of(file)) is not None and is_meant(link, file)
    ]


def patience(client: Any, stall_timeout: float) -> Any:
    """The timeout for a request. It is the socket's, so any bytes count as life, though an SDK passes over pings."""
    import httpx2

    timeouts = httpx2.Timeout(client.timeout).as_dict() | {"read": stall_timeout, "write": stall_timeout}
    return httpx2.Timeout(**timeouts)


def whole_reply() -> asyncio.Timeout:
    return asyncio.timeout(limits.REPLY_SECONDS)


def broken_off(error: Exception | None, stall_timeout: float, usage: Usage | None) -> ModelError:
    """In mid-stream the SDKs let errors of transport and parsing through. None is for a stream that just ended."""
    import httpx2

    cause = error and (error.__cause__ or error)
    if isinstance(error, TimeoutError):
        code = "stalled"
        reason = f"the reply did not end within {limits.REPLY_SECONDS:,} s"
    elif any(isinstance(it, httpx2.ReadTimeout | httpx2.WriteTimeout) for it in (error, cause)):
        code = "stalled"
        reason = f"the reply stalled for {stall_timeout:g} s"
    else:
        code = "connection"
        reason = "the reply ended early" if error is None else f"the request failed: {cause!r}"
    return ModelError(reason, code=code, transient=True, usage=usage)
