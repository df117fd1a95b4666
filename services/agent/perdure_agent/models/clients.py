"""Clients of the Anthropic SDK. It is slow to import, so that waits until an agent service starts."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from perdure_shared.errors import Refusal

_REQUESTS_EACH = 32


class Clients:
    """A client that the user gave, or else as many of the SDK's own as the turns in flight need.

    A client walks all its connections whenever a request starts or ends, and allows only 1,000 of them.
    """

    def __init__(self, given: Any = None) -> None:
        # The SDK would sleep through any retry-after inside the call, holding a slot. Turns retry durably instead.
        self._clients = [(_default() if given is None else given).with_options(max_retries=0)]
        self._requests = [0]
        self._may_grow = given is None
        self._tls: Any = None

    @contextmanager
    def one(self) -> Iterator[Any]:
        index = next((index for index, count in enumerate(self._requests) if count < _REQUESTS_EACH), None)
        if index is None:
            index = self._grow() if self._may_grow else 0
        self._requests[index] += 1
        try:
            yield self._clients[index]
        finally:
            self._requests[index] -= 1

    def _grow(self) -> int:
        import anthropic
        import httpx2

        self._tls = self._tls or httpx2.create_ssl_context()  # most of what a client costs
        connections = anthropic.DefaultAsyncHttpxClient(verify=self._tls)
        self._clients.append(self._clients[0].with_options(http_client=connections))
        self._requests.append(0)
        return len(self._clients) - 1


def _default() -> Any:
    import anthropic

    try:
        client = anthropic.AsyncAnthropic()
    except anthropic.AnthropicError as error:
        raise Refusal("invalid", f"cannot set up the Anthropic client: {error}") from None
    if not (client.api_key or client.auth_token or client.credentials):
        raise Refusal(
            "invalid",
            "ANTHROPIC_API_KEY is not set, and an agent uses Claude (to try one without, give it a ScriptedModel)",
        )
    return client
