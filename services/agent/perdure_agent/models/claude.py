"""Claude, through the Anthropic SDK."""

import copy
from typing import Any

from perdure_agent.models import claude_errors, claude_request
from perdure_agent.models.blocks import Block, is_server_call, is_server_result
from perdure_agent.models.clients import Clients, SharedClients
from perdure_agent.models.closed_schemas import is_closed_object
from perdure_agent.models.failures import broken_off, patience, whole_reply
from perdure_agent.models.model import Emit, ModelError, ModelReply, ModelRequest, ProviderReply
from perdure_shared.domain.usage import Usage
from perdure_shared.usercode.options import expect, expect_flag, expect_text
from perdure_shared.values.durations import Duration, seconds
from perdure_shared.values.json import Json, dumps


class Claude:
    """A Claude model, called through the Anthropic SDK.

    `client` is any async client of that SDK, such as Bedrock's or Vertex's. Set `native_output=False` for an endpoint
    that ignores structured output. `cache` turns prompt caching on. A reply that is silent for `stall_timeout` fails.
    """

    def __init__(
        self,
        name: str,
        *,
        client: Any = None,
        native_output: bool = True,
        cache: bool = True,
        stall_timeout: Duration = "5 min",
    ) -> None:
        expect_text(name, "Claude: name")
        expect_flag(native_output, "Claude: native_output")
        expect_flag(cache, "Claude: cache")
        if client is not None and not hasattr(client, "with_options"):
            expect(client, type(None), "Claude: client", "an async client of the Anthropic SDK")
        self.name = name
        self._clients = None if client is None else Clients.of_anthropic(client)
        self._native_output = native_output
        self._cache = cache
        self._stall_timeout = seconds(stall_timeout, "stall_timeout")
        self._only_reads = type(self) is Claude

    def use(self, shared: SharedClients) -> None:
        """Unless it has a client of its own."""
        self._clients = self._clients or shared.anthropic

    def renamed(self, name: str) -> "Claude":
        twin = copy.copy(self)
        twin.name = name
        return twin

    def can_enforce(self, schema: dict[str, Json]) -> bool:
        """Whether to use native structured output for this schema. It must be a closed object with no recursion."""
        from anthropic import transform_schema

        if not (self._native_output and is_closed_object(schema)):
            return False
        try:
            transform_schema(schema)
        except Exception:  # it raises all sorts, on whatever it does not expect
            return False
        return True

    def body(self, request: ModelRequest) -> dict[str, Json]:
        """Exactly what is sent, but for `stream`."""
        return claude_request.body(request, cache=self._cache)

    async def reply(self, request: ModelRequest, emit: Emit) -> ModelReply:
        """Call the Messages API, and stream the reply to `emit`. Raises `ModelError` if the call fails."""
        assert self._clients is not None
        with self._clients.one() as client:
            return await self._stream(client, request, emit)

    async def _stream(self, client: Any, request: ModelRequest, emit: Emit) -> ModelReply:
        import anthropic

        body = self.body(request)
        timeout = patience(client, self._stall_timeout)
        # The rest goes as `extra_body`, so that options newer than the SDK work too.
        required = {name: body.pop(name) for name in ("model", "max_tokens", "messages")}
        message = None
        at_start = None
        finished = False
        try:
            async with whole_reply(), client.messages.stream(**required, extra_body=body, timeout=timeout) as stream:
                async for event in stream:
                    message = stream.current_message_snapshot
                    finished = event.type == "message_stop"
                    if event.type in ("text", "thinking"):
                        emit(event.type, getattr(event, event.type))
                    elif event.type == "message_start":
                        at_start = _usage(message)
                        emit("usage", at_start)
                    elif event.type == "content_block_stop" and _is_the_servers({"type": event.content_block.type}):
                        emit("server_tool", _block(event.content_block))
        except anthropic.APIStatusError as error:
            raise claude_errors.classify(error, request, _usage(message)) from None
        except anthropic.CredentialsError as error:
            raise ModelError(str(error), code="authentication") from None
        except Exception as error:
            raise broken_off(error, self._stall_timeout, _usage(message)) from None
        if message is None or not finished or message.stop_reason is None:
            raise broken_off(None, self._stall_timeout, _usage(message))
        content = claude_request.with_real_names(list(map(_block, message.content)), request)
        usage = _usage(message) or Usage()
        context_tokens = _context_tokens(at_start or usage, usage, content)
        return ProviderReply(content, message.stop_reason, usage, context_tokens, _container(message, request))


def _is_the_servers(block: Block) -> bool:
    return is_server_call(block) or is_server_result(block)


def _block(block: Any) -> Block:
    """With its nulls, since the API requires some of them back."""
    return dict(block.to_dict(mode="json", warnings=False))


def _usage(message: Any) -> Usage | None:
    if message is None or message.usage is None:
        return None
    return Usage(
        input_tokens=message.usage.input_tokens or 0,
        output_tokens=message.usage.output_tokens or 0,
        cache_read_tokens=message.usage.cache_read_input_tokens or 0,
        cache_write_tokens=message.usage.cache_creation_input_tokens or 0,
    )


def _context_tokens(at_start: Usage, at_end: Usage, content: list[Block]) -> int | None:
    """With the provider's own tools the model is called several times, and the usage at the end sums all of those."""
    results = [block for block in content if is_server_result(block)]
    if not results:
        return None
    given = at_start.total_tokens - at_start.output_tokens
    return min(given + at_end.output_tokens + len(dumps(results)) // 4, at_end.total_tokens)


def _container(message: Any, request: ModelRequest) -> dict[str, Json] | None:
    """Code that waits for the result of a tool goes on only in the container where it began."""
    if message.container is None:
        return None
    asked_for = request.options.get("container")
    id = message.container.id
    return {"container": asked_for | {"id": id} if isinstance(asked_for, dict) else id}
