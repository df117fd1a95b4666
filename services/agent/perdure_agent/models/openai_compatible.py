"""Any server with OpenAI's Chat Completions API, through the `openai` package."""

from collections.abc import Mapping
from typing import Any

from perdure_agent.models import openai_errors, openai_request
from perdure_agent.models.clients import Clients, SharedClients
from perdure_agent.models.closed_schemas import is_closed_object
from perdure_agent.models.failures import broken_off, patience, whole_reply
from perdure_agent.models.model import Emit, ModelReply, ModelRequest
from perdure_agent.models.openai_reply import StreamedReply
from perdure_shared.errors import Refusal
from perdure_shared.usercode.options import expect, expect_flag, expect_text
from perdure_shared.values.durations import Duration, seconds
from perdure_shared.values.json import Json, to_json


class OpenAICompatible:
    """A model behind the Chat Completions API: OpenAI's, vLLM's, Ollama's or llama.cpp's. It needs the `openai` extra.

    Without `base_url` and `api_key`, that package's own variables apply. Or give any async `client` of it, such as
    Azure's. `options` are further fields of each request. The other arguments are as for `Claude`.
    """

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        client: Any = None,
        options: Mapping[str, Json] | None = None,
        native_output: bool = True,
        stall_timeout: Duration = "5 min",
    ) -> None:
        expect_text(name, "OpenAICompatible: name")
        expect_text(base_url, "OpenAICompatible: base_url", optional=True)
        expect_text(api_key, "OpenAICompatible: api_key", optional=True)
        expect(options, Mapping | None, "OpenAICompatible: options", "a mapping")
        expect_flag(native_output, "OpenAICompatible: native_output")
        if base_url is not None and not base_url.startswith(("http://", "https://")):
            raise Refusal("invalid", "OpenAICompatible: base_url must begin with http:// or https://")
        if client is not None and (base_url or api_key or not hasattr(client, "chat")):
            raise Refusal("invalid", "OpenAICompatible: client must be of the openai package, and have the URL and key")
        self.name = name
        self._options: dict[str, Json] = to_json(options or {}, "OpenAICompatible: options")
        if reserved := {"model", "messages", "stream"} & self._options.keys():
            raise Refusal("invalid", f"OpenAICompatible: options: {min(reserved)!r} is set by the agent itself")
        self._endpoint = base_url, api_key
        self._clients = None if client is None else Clients(client)
        self._native_output = native_output
        self._stall_timeout = seconds(stall_timeout, "stall_timeout")
        self._only_reads = type(self) is OpenAICompatible

    def _use(self, shared: SharedClients) -> None:
        self._clients = self._clients or shared.openai(*self._endpoint)

    def can_enforce(self, schema: dict[str, Json]) -> bool:
        """Whether to use native structured output for this schema. It must be a closed object with no recursion."""
        return self._native_output and is_closed_object(schema)

    def body(self, request: ModelRequest) -> dict[str, Json]:
        """Exactly what is sent, but for `stream`."""
        return openai_request.body(request)

    async def reply(self, request: ModelRequest, emit: Emit) -> ModelReply:
        """Call the server, and stream the reply to `emit`. Raises `ModelError` if the call fails."""
        self._use(SharedClients())  # for a model of the user's own that wraps this one
        assert self._clients is not None
        with self._clients.one() as client:
            return await self._stream(client, request, emit)

    async def _stream(self, client: Any, request: ModelRequest, emit: Emit) -> ModelReply:
        import openai

        body = self.body(request)
        timeout = patience(client, self._stall_timeout)
        # The SDK would walk the messages against its types, which takes longer than all else in a turn.
        asking = {"model": body.pop("model"), "messages": [], "extra_body": body, "timeout": timeout}
        reply = StreamedReply(request, emit)
        try:
            async with whole_reply(), await client.chat.completions.create(**asking, stream=True) as stream:
                async for chunk in stream:
                    reply.add(chunk)
        except openai.APIConnectionError as error:
            raise broken_off(error, self._stall_timeout, reply.usage) from None
        except openai.APIError as error:
            raise openai_errors.classify(error, request, reply.usage) from None
        except Exception as error:
            raise broken_off(error, self._stall_timeout, reply.usage) from None
        if not reply.is_finished:
            raise broken_off(None, self._stall_timeout, reply.usage)
        return reply.whole()
