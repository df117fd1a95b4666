"""Claude, through the Anthropic SDK."""

import asyncio
import copy
from collections.abc import Callable
from typing import Any

from perdure_agent.models.clients import Clients
from perdure_agent.models.model import Emit, ModelError, ModelReply, ModelRequest
from perdure_agent.models.output import Schema
from perdure_agent.models.schema_helper import subschemas
from perdure_shared import limits
from perdure_shared.domain.usage import Usage
from perdure_shared.usercode.options import expect, expect_flag, expect_text
from perdure_shared.values.durations import Duration, retry_after, seconds
from perdure_shared.values.json import Json

_TRANSIENT = {
    "rate_limit_error": "rate_limited",
    "overloaded_error": "overloaded",
    "api_error": "provider_error",
    "timeout_error": "provider_error",
}
_CODES = {
    400: "invalid_request",
    401: "authentication",
    402: "billing",
    403: "permission",
    404: "model_not_found",
    413: "context_overflow",
    429: "rate_limited",
    529: "overloaded",
}
_NOT_NATIVE = {"not", "allOf", "if", "prefixItems", "patternProperties", "$dynamicRef", "definitions"}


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
        self._clients = None if client is None else Clients(client)
        self._native_output = native_output
        self._cache = cache
        self._stall_timeout = seconds(stall_timeout, "stall_timeout")
        self._only_reads = type(self) is Claude

    def use(self, shared: Callable[[], Clients]) -> None:
        """Unless it has a client of its own."""
        self._clients = self._clients or shared()

    def renamed(self, name: str) -> "Claude":
        twin = copy.copy(self)
        twin.name = name
        return twin

    def can_enforce(self, schema: Schema) -> bool:
        """Whether to use native structured output for this schema. It must be a closed object with no recursion."""
        from anthropic import transform_schema

        if not (self._native_output and schema.get("type") == "object" and _is_closed(schema, schema, (), [2_000])):
            return False
        try:
            transform_schema(schema)
        except Exception:  # it raises all sorts, on whatever it does not expect
            return False
        return True

    def body(self, request: ModelRequest) -> dict[str, Json]:
        """Exactly what is sent, but for `stream`."""
        from anthropic import transform_schema

        body = {"model": request.model, "max_tokens": request.max_tokens, "messages": request.messages}
        if self._cache and request.purpose == "turn":
            body["messages"] = _with_cache_mark(request.messages)
        if request.system:
            mark = {"cache_control": {"type": "ephemeral"}} if self._cache and request.purpose == "turn" else {}
            body["system"] = [{"type": "text", "text": request.system, **mark}]
        if request.tools:
            body["tools"] = request.tools
        options = dict(request.options)
        if request.output_schema is not None:
            format = {"type": "json_schema", "schema": transform_schema(request.output_schema)}
            options["output_config"] = options.get("output_config", {}) | {"format": format}
        if "tools" in options:  # the provider's own tools, such as web search
            options["tools"] = [*request.tools, *options["tools"]]
        return body | options

    async def reply(self, request: ModelRequest, emit: Emit) -> ModelReply:
        """Call the Messages API, and stream the reply to `emit`. Raises `ModelError` if the call fails."""
        assert self._clients is not None
        with self._clients.one() as client:
            return await self._stream(client, request, emit)

    async def _stream(self, client: Any, request: ModelRequest, emit: Emit) -> ModelReply:
        import anthropic

        body, loop = self.body(request), asyncio.get_running_loop()
        # The rest goes as `extra_body`, so that options newer than the SDK work too.
        required = {name: body.pop(name) for name in ("model", "max_tokens", "messages")}
        message, finished = None, False
        try:
            async with (
                asyncio.timeout(self._stall_timeout) as stall,
                client.messages.stream(**required, extra_body=body) as stream,
            ):
                async for event in stream:
                    stall.reschedule(loop.time() + self._stall_timeout)
                    message, finished = stream.current_message_snapshot, event.type == "message_stop"
                    if event.type in ("text", "thinking"):
                        emit(event.type, getattr(event, event.type))
                    elif event.type == "message_start":
                        emit("usage", _usage(message))
        except anthropic.APIStatusError as error:
            raise _classify(error, request, _usage(message)) from None
        except TimeoutError:
            raise _cut_off(f"the reply stalled for {self._stall_timeout:g} s", "stalled", message) from None
        except anthropic.CredentialsError as error:
            raise ModelError(str(error), code="authentication") from None
        except Exception as error:  # in mid-stream the SDK lets transport and parsing errors through as they are
            raise _cut_off(f"the request failed: {error.__cause__ or error!r}", "connection", message) from None
        if message is None or not finished or message.stop_reason is None:
            raise _cut_off("the reply ended early", "connection", message)
        content = [block.to_dict(mode="json", exclude_none=True) for block in message.content]
        return ModelReply(content, message.stop_reason, _usage(message) or Usage())


def _is_closed(part: Json, root: Schema, within: tuple[str, ...], visits: list[int]) -> bool:
    """Native output has no recursion, open objects or untyped values. Bounds are described to it, and checked here."""
    for inner in subschemas({key: value for key, value in part.items() if key != "$defs"}):
        visits[0] -= _cost_of_visit(inner)
        if inner is False:
            continue
        if inner is True or visits[0] < 0 or not _NOT_NATIVE.isdisjoint(inner):
            return False
        if (reference := inner.get("$ref")) is not None:
            target = root.get("$defs", {}).get(reference.removeprefix("#/$defs/"))
            if reference in within or len(within) == limits.VALUE_DEPTH or not isinstance(target, dict):
                return False
            if not _is_closed(target, root, (*within, reference), visits):
                return False
        elif not _is_plain(inner):
            return False
    return True


def _cost_of_visit(part: Json) -> int:
    return 1 + (len(part) + len(part.get("enum", ()))) // 16 if isinstance(part, dict) else 1


def _is_plain(part: Schema) -> bool:
    kinds = part.get("type", [])
    if "anyOf" in part or "oneOf" in part:
        return not kinds and "properties" not in part
    if "enum" in part or "const" in part:
        values = part.get("enum", [part.get("const")])
        return bool(values) and not any(isinstance(value, dict | list) for value in values)
    if "object" in kinds and (part.get("additionalProperties", False) is not False or not part.get("properties")):
        return False
    return bool(kinds) and ("array" not in kinds or "items" in part)


def _with_cache_mark(messages: list[dict[str, Json]]) -> list[dict[str, Json]]:
    *earlier, last = messages
    if last["role"] != "user":
        return messages
    *blocks, final = last["content"]
    return [*earlier, last | {"content": [*blocks, final | {"cache_control": {"type": "ephemeral"}}]}]


def _usage(message: Any) -> Usage | None:
    if message is None or message.usage is None:
        return None
    return Usage(
        input_tokens=message.usage.input_tokens or 0,
        output_tokens=message.usage.output_tokens or 0,
        cache_read_tokens=message.usage.cache_read_input_tokens or 0,
        cache_write_tokens=message.usage.cache_creation_input_tokens or 0,
    )


def _cut_off(reason: str, code: str, message: Any) -> ModelError:
    return ModelError(reason, code=code, transient=True, usage=_usage(message))


def _classify(error: Any, request: ModelRequest, usage: Usage | None) -> ModelError:
    """An error in mid-stream has status 200, so its type comes first."""
    text, status = str(error.api_message or error.message), error.status_code
    code = _TRANSIENT.get(error.type) if status == 200 else None
    transient = code is not None or status in (408, 409, 429) or status >= 500
    code = code or _CODES.get(status, "provider_error")
    if code == "invalid_request" or error.type == "invalid_request_error":
        lowered = text.lower()
        if "too long" in lowered or "context window" in lowered or "context limit" in lowered:
            code = "context_overflow"
        elif request.output_schema and any(
            word in lowered for word in ("output_config", "output format", "output_format", "schema", "grammar")
        ):
            code = "output_unsupported"
    wait = retry_after(error.response.headers.get("retry-after", ""))
    return ModelError(f"{error.type or status}: {text}", code=code, transient=transient, retry_after=wait, usage=usage)
