"""What a step, tool or action is told about its own attempt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Generic, NamedTuple, Protocol, TypedDict, Unpack, overload

from typing_extensions import TypeVar

from perdure_shared.domain.address import Address
from perdure_shared.domain.shapes import Lineage, Origin
from perdure_shared.events.common import Asked
from perdure_shared.values.json import Json, digest
from perdure_shared.wire.commands import NoticeDraft
from perdure_shared.wire.targets import NeedsNoInput, Takes, WorkflowLike, notice_draft, start_body, workflow_name

Deps = TypeVar("Deps", covariant=True, default=object)
Input = TypeVar("Input")


class ContextSource(Protocol):
    """The run or conversation in which the code runs."""

    @property
    def address(self) -> Address: ...

    @property
    def origin(self) -> Origin | None: ...

    @property
    def state(self) -> dict[str, Json]: ...

    @property
    def metadata(self) -> dict[str, Json]: ...

    @property
    def run_id(self) -> str | None: ...

    @property
    def deps(self) -> Any: ...

    def handed_down(self) -> Lineage: ...

    async def ask_once(self, asked: Asked) -> None: ...

    async def notice_once(self, draft: NoticeDraft) -> None: ...


class _Starting(TypedDict, total=False):
    id: str | None
    metadata: Mapping[str, Json] | None


class Settlement(NamedTuple):
    input: Any
    output: Any


@dataclass
class Context(Generic[Deps]):
    """What a step, tool or action is told about its attempt. Give the function a parameter of this type to get it.

    As `Context[Deps]`, it has `deps` of that type.
    """

    idempotency_key: str
    """The same in every attempt. Pass it to whatever has an effect."""
    attempt: int
    deadline: datetime
    principal: str
    _source: ContextSource = field(repr=False)
    settled: Sequence[Settlement] = ()
    """In an action's check: what has settled under its lock, apart from this call's own key."""
    _series: str = field(default="", repr=False)  # tells an action's calls from those of its check and reconciler
    _calls: int = field(default=0, repr=False)

    @property
    def deps(self) -> Deps:
        """What the App's `lifespan` yielded in this process. None if it has none."""
        deps: Deps = self._source.deps
        return deps

    @property
    def metadata(self) -> dict[str, Json]:
        """A copy of the metadata that the run was started with, or that the turn was submitted with."""
        return self._source.metadata

    @property
    def run_id(self) -> str | None:
        """The id of the run. In a turn, that of the run which prompted it, if one did."""
        return self._source.run_id

    @property
    def conversation(self) -> str | None:
        """The id of the conversation. In a workflow's step, that of the run's origin, if it has one."""
        origin = self._source.origin
        return None if origin is None else origin.conversation

    @property
    def tenant(self) -> str | None:
        """The tenant of the run or conversation. None in an app without tenants, and in staff's own work."""
        return self._source.address.tenant

    @property
    def state(self) -> dict[str, Json]:
        """A copy of the conversation's state. Empty in a workflow's step."""
        return self._source.state

    @overload
    async def start_workflow(
        self, workflow: NeedsNoInput[Any], input: None = None, **options: Unpack[_Starting]
    ) -> str: ...

    @overload
    async def start_workflow(self, workflow: Takes[Input, Any], input: Input, **options: Unpack[_Starting]) -> str: ...

    @overload
    async def start_workflow(
        self, workflow: WorkflowLike[Any], input: Mapping[str, Any], **options: Unpack[_Starting]
    ) -> str: ...

    @overload
    async def start_workflow(self, workflow: str, input: object = None, **options: Unpack[_Starting]) -> str: ...

    async def start_workflow(  # type: ignore[misc]
        self,
        workflow: WorkflowLike[Any] | str,
        input: object = None,
        *,
        id: str | None = None,
        metadata: Mapping[str, Json] | None = None,
    ) -> str:
        """Start a run that reports to this conversation: once, however often the caller is retried. Returns its id."""
        ref = self._next_ref()
        body = start_body(workflow, input, id=id, metadata=metadata, origin=self._source.origin)
        body = self._source.handed_down().added_to(body)
        to = self._source.address.beside("workflow", workflow_name(workflow), body.pop("id", ref))
        await self._source.ask_once(Asked(ref=ref, to=to, body=body, principal=self.principal, awaited=False))
        return to.id

    async def notice(
        self,
        text: str,
        *,
        source: str | None = None,
        channel: str | None = None,
        inform_model: bool = False,
        idempotency_key: str | None = None,
    ) -> None:
        """Tell a person, and perhaps this conversation's model: once, however often the caller is retried."""
        key = idempotency_key or self._next_ref()
        await self._source.notice_once(notice_draft(text, source, channel, inform_model, key))

    def _next_ref(self) -> str:
        self._calls += 1
        return f"_{digest(self._series, self.idempotency_key, self._calls)}"
