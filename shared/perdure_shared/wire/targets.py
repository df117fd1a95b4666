"""How callers name a workflow or an agent, and how their arguments become a command's body."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from pydantic import ValidationError

from perdure_shared.domain.address import Address, check_name
from perdure_shared.domain.shapes import Origin
from perdure_shared.errors import Refusal
from perdure_shared.values.codec import Codec, codec, offer
from perdure_shared.values.files import File, file_block, file_json, is_file_json
from perdure_shared.values.json import Json, Packed, explain, to_json
from perdure_shared.wire.commands import NoticeDraft, Shape, Signal, Start

R = TypeVar("R")
Input = TypeVar("Input")

# The conversation whose turn this code runs in, if any. Waiting for it from here would never end.
inside_turn: ContextVar[Address | None] = ContextVar("inside_turn", default=None)

TurnInput = str | File | Sequence[str | File | Mapping[str, Json]]


class WorkflowLike(Protocol[R]):
    @property
    def name(self) -> str: ...

    @property
    def output(self) -> Codec[R]: ...

    def accept(self, input: Packed, *, trusted: bool) -> Packed: ...


class Takes(Generic[Input, R]):
    """For type checkers: a workflow with this input. It is no protocol, in which pyright would widen a `Literal`."""

    if TYPE_CHECKING:

        def _typed(self, input: Input, /) -> R: ...


class NeedsNoInput(WorkflowLike[R], Protocol[R]):
    def _typed(self, input: None, /) -> object: ...


class AgentLike(Protocol):
    @property
    def name(self) -> str: ...


class ScheduleLike(Protocol):
    @property
    def principal(self) -> str | None: ...

    def _put_body(self) -> dict[str, Json]: ...


def workflow_name(workflow: WorkflowLike[Any] | str) -> str:
    return check_name(getattr(workflow, "name", workflow), "workflow")  # type: ignore[arg-type]


def agent_name(agent: AgentLike | str) -> str:
    return check_name(getattr(agent, "name", agent), "agent")  # type: ignore[arg-type]


def checked(shape: type[Shape], fields: Mapping[str, Json]) -> dict[str, Json]:
    """Refuse here what the service would refuse, while the caller can still be told at once."""
    present = {name: value for name, value in fields.items() if value is not None}
    try:
        shape.model_validate(present)
    except ValidationError as error:
        raise Refusal("invalid", explain(error)) from None
    return present


def notice_draft(
    text: str, source: str | None, channel: str | None, inform_model: bool, idempotency_key: str | None
) -> NoticeDraft:
    fields = {"text": text, "source": source, "channel": channel, "inform_model": inform_model}
    return NoticeDraft(**checked(NoticeDraft, to_json(fields | {"idempotency_key": idempotency_key}, "the notice")))


def start_body(
    workflow: WorkflowLike[Any] | str,
    input: object,
    *,
    id: str | None = None,
    metadata: Mapping[str, Json] | None = None,
    origin: Origin | Mapping[str, str] | None = None,
    priority: int | None = None,
) -> dict[str, Json]:
    offered = offer(input, "input")
    value, exact = offered
    if not isinstance(workflow, str) and workflow.accept(offered, trusted=True).exact is None:
        exact = None
    extras = {name: to_json(it, name) for name, it in (("metadata", metadata), ("origin", origin)) if it is not None}
    return checked(Start, {"id": id, "input": value, "exact": exact, "priority": priority, **extras})


def signal_body(
    workflow: WorkflowLike[Any] | str, id: str, name: str, payload: object, start: object, **more: Json
) -> dict[str, Json]:
    json, exact = offer(payload, "payload")
    body = {"id": id, "name": name, "payload": json, "exact": exact, **more}
    if start is not None:
        starting = start_body(workflow, start)
        body |= {"start": starting.get("input", {}), "start_exact": starting.get("exact")}
    return checked(Signal, body)


def messages_of(input: Any) -> Any:
    """Texts and files make one message of the user's. They may also stand for blocks in any message."""
    given = [input] if _is_file(input) else input
    if not isinstance(given, list | tuple):
        return given
    if any(isinstance(part, str) or _is_file(part) for part in given):
        given = [{"role": "user", "content": given}]
    return [_with_blocks(message) if isinstance(message, Mapping) else message for message in given]


def _with_blocks(message: Mapping[str, Json]) -> Mapping[str, Json]:
    content = message.get("content")
    content = [content] if _is_file(content) else content
    return {**message, "content": list(map(_block, content))} if isinstance(content, list | tuple) else message


def _is_file(part: object) -> bool:
    """A value with no declared type has it as JSON."""
    return isinstance(part, File) or is_file_json(part)


def _block(part: Any) -> object:
    if _is_file(part):
        return file_block(file_json(part) if isinstance(part, File) else part)
    return {"type": "text", "text": part} if isinstance(part, str) else part


def submit_body(conversation: str | None, input: TurnInput, output: Any, **more: object) -> dict[str, Json]:
    said = {"prompt": input} if isinstance(input, str) else {"messages": messages_of(input)}
    schema = None if output in (None, str) else codec(output).schema()
    fields = {"conversation": conversation, **said, "output_schema": schema, **more}
    return {name: to_json(value, name) for name, value in fields.items() if value is not None}
