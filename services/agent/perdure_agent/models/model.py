"""What a turn needs of a model. The blocks that messages are made of are in blocks.py."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

from pydantic_core import from_json

from perdure_agent.models.blocks import Block
from perdure_shared.domain.usage import Usage
from perdure_shared.errors import PerdureError
from perdure_shared.values.json import Json, dumps

# Text as it comes; the Usage so far; and each block that is a call or a result of the provider's own tools.
Emitted = Literal["text", "thinking", "usage", "server_tool"]
Emit = Callable[[Emitted, Any], None]


@dataclass(frozen=True)
class ModelRequest:
    """What a `Model` is asked in one call, in the forms of the Anthropic Messages API.

    `step` is how many replies the turn has had. `purpose` is `summary` when the history is being summarized.
    """

    model: str
    system: str
    messages: list[dict[str, Json]]
    max_tokens: int
    tools: list[dict[str, Json]] = field(default_factory=list)
    output_schema: dict[str, Json] | None = None  # set only for native structured output
    options: dict[str, Json] = field(default_factory=dict)
    step: int = 0  # how many replies the turn has had
    purpose: Literal["turn", "summary"] = "turn"


@dataclass(frozen=True)
class ModelReply:
    """A `Model`'s answer to one request. `content` has content blocks of the Anthropic Messages API."""

    content: list[Block]
    stop_reason: str
    usage: Usage = field(default_factory=Usage)


@dataclass(frozen=True)
class ProviderReply(ModelReply):
    """With the further fields of `Replied`."""

    context_tokens: int | None = None
    carried: dict[str, Json] | None = None


class ModelError(PerdureError):
    """Raise this in a `Model` when a call fails. A `transient` one is retried, under the agent's `retry`.

    `retry_after` is the wait in seconds that the provider asked for, and `usage` is what the failed call used.

    The codes `context_overflow` and `output_unsupported` ask the turn to adapt and try again.
    """

    def __init__(
        self,
        message: str,
        *,
        code: str,
        transient: bool = False,
        retry_after: float | None = None,
        usage: Usage | None = None,
    ) -> None:
        super().__init__(message, code=code)
        self.transient = transient
        self.retry_after = retry_after
        self.usage = usage


class Model(Protocol):
    """What an agent needs of a model. Implement it for a provider that Perdure has no class for."""

    @property
    def name(self) -> str:
        """The model's name, under which a `Budget` looks up its price."""

    def can_enforce(self, schema: dict[str, Json]) -> bool:
        """Whether to use native structured output for this schema, rather than the output tool."""

    async def reply(self, request: ModelRequest, emit: Emit) -> ModelReply:
        """Answer one request. Call `emit("text", words)` to stream, and raise `ModelError` if the call fails."""


def as_sent(model: Model | None, request: ModelRequest) -> dict[str, Json]:
    """The request in the provider's own form, if the model can say what that is."""
    body = getattr(model, "body", None)
    return vars(request) if body is None else dict(body(request))


def digest_sent(body: dict[str, Json]) -> str:
    return hashlib.sha256(dumps(body)).hexdigest()[:32]


def safe_for(model: Model, request: ModelRequest) -> ModelRequest:
    """The messages are the conversation's own, so code that might change them gets a copy."""
    if getattr(model, "_only_reads", False):
        return request
    return replace(request, messages=from_json(dumps(request.messages)))
