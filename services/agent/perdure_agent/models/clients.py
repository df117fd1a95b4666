"""Clients of the providers' SDKs. Those are slow to import, so that waits until an agent service starts."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Self

from perdure_shared.aio.recent import Recent
from perdure_shared.errors import Refusal

_REQUESTS_EACH = 32
_ENDPOINTS_KNOWN = 64


class Clients:
    """A client that the user gave, or else as many of the SDK's own as the turns in flight need.

    A client walks all its connections whenever a request starts or ends, and allows only 1,000 of them.
    """

    def __init__(self, first: Any, sdk: Any = None) -> None:
        """With its `sdk`, there may come to be more."""
        # An SDK would sleep through any retry-after inside the call, holding a slot. Turns retry durably instead.
        self._clients = [first.with_options(max_retries=0)]
        self._requests = [0]
        self._sdk = sdk
        self._tls: Any = None

    @classmethod
    def of_anthropic(cls, first: Any, sdk: Any = None) -> Self:
        """The turn has a span for each call. With the SDK's as well, its tokens would count twice."""
        return cls(first.with_options(open_telemetry=False), sdk)

    @contextmanager
    def one(self) -> Iterator[Any]:
        index = next((index for index, count in enumerate(self._requests) if count < _REQUESTS_EACH), None)
        if index is None:
            index = 0 if self._sdk is None else self._grow()
        self._requests[index] += 1
        try:
            yield self._clients[index]
        finally:
            self._requests[index] -= 1

    def _grow(self) -> int:
        import httpx2

        self._tls = self._tls or httpx2.create_ssl_context()  # most of what a client costs
        connections = self._sdk.DefaultAsyncHttpxClient(verify=self._tls)
        self._clients.append(self._clients[0].with_options(http_client=connections))
        self._requests.append(0)
        return len(self._clients) - 1


class SharedClients:
    """For all the models of one service that have no client of their own."""

    def __init__(self) -> None:
        self._openai: Recent[tuple[str | None, str | None], Clients] = Recent(_ENDPOINTS_KNOWN)

    @cached_property
    def anthropic(self) -> Clients:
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
        return Clients.of_anthropic(client, anthropic)

    def openai(self, base_url: str | None, api_key: str | None) -> Clients:
        if (clients := self._openai.get((base_url, api_key))) is None:
            clients = self._openai[base_url, api_key] = _of_openai(base_url, api_key)
        return clients


def _of_openai(base_url: str | None, api_key: str | None) -> Clients:
    try:
        import openai
    except ImportError:
        raise Refusal("invalid", "an agent uses OpenAICompatible: install Perdure with its openai extra") from None
    if base_url is not None and not api_key:  # or the SDK would send it the key that is meant for OpenAI
        api_key = "none"
    try:
        return Clients(openai.AsyncOpenAI(base_url=base_url, api_key=api_key), openai)
    except openai.OpenAIError as error:
        raise Refusal("invalid", f"OpenAICompatible: {error}") from None
