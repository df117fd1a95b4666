"""The HTTP API: the wire contract, a route for each verb."""

from typing import Annotated, Any, Generic, Literal, TypeVar
from urllib.parse import unquote

from fastapi import APIRouter, Depends, Header, Query, Request
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPBearer
from pydantic import BaseModel, ConfigDict, Field, create_model

from perdure_console.web import forms, live
from perdure_console.web.desk import Answer, AtDesk, TheConversation, TheRun
from perdure_shared import messages, questions, views
from perdure_shared.subjects import ALL
from perdure_shared.values import Json

V = TypeVar("V")
LastEventId = Annotated[str | None, Header()]
Wait = Annotated[float, Query(ge=0, le=30, allow_inf_nan=False)]


class Problem(BaseModel):
    """RFC 9457, with the wire contract's `code`."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
    code: str


class Page(BaseModel, Generic[V]):
    items: list[V]
    cursor: str | None


class _Shape(messages.Shape):
    model_config = ConfigDict(defer_build=False)  # a deferred one would warn at its first request


class Reasoned(_Shape):
    reason: messages.Reason | None = None


def _body(command: type[messages.Body], name: str, *in_the_path: str) -> Any:
    """The command's own fields. The person and the request id are the console's to give."""
    left_out = {"on_behalf_of", "request_id", "exact", *getattr(command, "SERVICE_FIELDS", ()), *in_the_path}
    fields: dict[str, Any] = {
        key: (it.annotation, it) for key, it in command.model_fields.items() if key not in left_out
    }
    return create_model(name, __base__=_Shape, **fields)


_PROBLEM = {
    "description": "A problem",
    "content": {"application/problem+json": {"schema": Problem.model_json_schema()}},
}
_EVENTS: dict[str, Any] = {
    "response_class": StreamingResponse,
    "responses": {200: {"content": {"text/event-stream": {}}}},
}

router = APIRouter(prefix="/api", responses={"default": _PROBLEM}, dependencies=[Depends(HTTPBearer(auto_error=False))])


def _given(body: BaseModel | None) -> dict[str, Json]:
    return {} if body is None else body.model_dump(exclude_unset=True)


@router.get("/me")
async def me(desk: AtDesk) -> Answer:
    return {"name": desk.person}


def _list(path: str, kind: str, verb: str, query: type[messages.Body], view: Any) -> None:
    shape = _body(query, f"{path.title()}Filters", "metadata")
    if "metadata" in query.model_fields:
        tags: Any = Field([], description="Each is `key=value`.")
        shape = create_model(shape.__name__, __base__=shape, metadata=(list[str], tags))

    async def handler(desk: AtDesk, filters: Annotated[shape, Query()]) -> Answer:
        given = _given(filters)
        metadata = forms.metadata_from(given.pop("metadata", ()))
        return await desk.ask(kind, ALL, verb, **given, metadata=metadata or None)

    router.get(f"/{path}", response_model=Page[view], name=f"list {path}")(handler)


_list("runs", "workflow", "list", questions.RunList, views.RunSummary)
_list("conversations", "agent", "conversations", questions.Listing, views.ConversationSummary)
_list("submissions", "agent", "list", questions.SubmissionList, views.SubmissionSummary)
_list("approvals", "agent", "approvals", questions.ApprovalList, views.Approval)
_list("doubts", "agent", "in_doubt", questions.DoubtList, views.Doubt)
_list("deliveries", "channel", "list", questions.DeliveryList, views.DeliverySummary)
_list("schedules", "schedule", "list", questions.Describe, views.ScheduleStatus)


@router.get("/overview")
async def overview(desk: AtDesk, hours: int = 24) -> Answer:
    return await desk.ask("workflow", ALL, "overview", hours=hours)


@router.get("/inbox")
async def inbox(desk: AtDesk) -> Answer:
    """The approvals that you may decide, and the actions in doubt if you may settle them."""
    return dict(zip(("approvals", "doubts"), await desk.inbox(), strict=True))


@router.get("/inbox/events", **_EVENTS)
async def inbox_events(request: Request, desk: AtDesk, last_event_id: LastEventId = None) -> StreamingResponse:
    return await live.stream(request, live.inbox(desk), last_event_id)


@router.get("/approvals/{id}", response_model=views.ApprovalDetail)
async def approval(desk: AtDesk, id: str) -> Answer:
    return await desk.approval(unquote(id))


@router.post("/approvals/{id}/{verb}")
async def decide(desk: AtDesk, id: str, verb: Literal["approve", "reject"], body: Reasoned | None = None) -> Answer:
    return await desk.decide(unquote(id), verb, _given(body).get("reason"))


@router.post("/doubts/{id}/settle")
async def settle(desk: AtDesk, id: str, body: _body(messages.Settle, "Settle", "action")) -> Answer:  # type: ignore[valid-type]
    return await desk.settle(unquote(id), **_given(body))


@router.post("/schedules/{name}/{verb}")
async def control_schedule(
    desk: AtDesk, name: str, verb: Literal["pause", "resume", "trigger"], body: Reasoned | None = None
) -> Answer:
    return await desk.tell("schedule", name, verb, **_given(body))


@router.post("/deliveries/{name}/{id}/resend")
async def resend(desk: AtDesk, name: str, id: str) -> Answer:
    return await desk.tell("channel", name, "resend", id=id)


@router.post("/runs/{name}", status_code=202)
async def start(desk: AtDesk, name: str, body: _body(messages.Start, "Start")) -> Answer:  # type: ignore[valid-type]
    return await desk.tell("workflow", name, "start", **_given(body))


@router.get("/runs/{name}/{id}", response_model=views.RunStatus)
async def run(desk: AtDesk, run: TheRun, at: int | None = None, wait: Wait = 0) -> Answer:
    """`at` gives it as it was at that version. `wait` holds the answer until it has ended, for up to 30 seconds."""
    return await desk.ask_about(run, "status", at=at, wait=wait)


@router.get("/conversations/{name}/{id}", response_model=views.ConversationStatus)
async def conversation(desk: AtDesk, conversation: TheConversation, at: int | None = None) -> Answer:
    return await desk.ask_about(conversation, "state", at=at)


@router.get("/conversations/{name}/{id}/history")
async def history(desk: AtDesk, conversation: TheConversation, after: int = 0, at: int | None = None) -> Answer:
    return await desk.ask_about(conversation, "history", after=after, at=at)


@router.get("/conversations/{name}/{id}/submissions/{submission}", response_model=views.SubmissionStatus)
async def submission(desk: AtDesk, conversation: TheConversation, submission: str, wait: Wait = 0) -> Answer:
    return await desk.ask_about(conversation, "status", submission_id=unquote(submission), wait=wait)


@router.get("/conversations/{name}/{id}/submissions/{submission}/stream", **_EVENTS)
async def stream(
    request: Request, desk: AtDesk, conversation: TheConversation, submission: str, last_event_id: LastEventId = None
) -> StreamingResponse:
    return await live.stream(request, live.chunks(desk, conversation, unquote(submission)), last_event_id, pause=0)


def _common(path: str, kind: str, the: Any, commands: dict[str, type[messages.Command]]) -> None:
    """What runs and conversations both have."""

    async def names(desk: AtDesk) -> Answer:
        return await desk.ask(kind, ALL, "names")

    async def describe(desk: AtDesk, name: str) -> Answer:
        return await desk.describe(kind, name)

    async def commits(desk: AtDesk, address: the, after: int = 0) -> Answer:
        return await desk.ask_about(address, "commits", after=after)

    async def verify(desk: AtDesk, address: the) -> Answer:
        return await desk.ask_about(address, "verify")

    async def events(
        request: Request, desk: AtDesk, address: the, after: str | None = None, last_event_id: LastEventId = None
    ) -> StreamingResponse:
        return await live.stream(request, live.commits(desk, address), last_event_id or after)

    def command(verb: str, shape: Any) -> None:
        async def send(desk: AtDesk, address: the, body: shape | None = None) -> Answer:
            return await desk.tell_about(address, verb, **_given(body))

        router.post(f"/{path}/{{name}}/{{id}}/{verb}", name=f"{verb} {kind}", status_code=202)(send)

    router.get(f"/{kind}s", name=f"list {kind}s")(names)
    router.get(f"/{kind}s/{{name}}", name=f"describe {kind}")(describe)
    for handler in (commits, verify, events):
        options = _EVENTS if handler is events else {}
        router.get(f"/{path}/{{name}}/{{id}}/{handler.__name__}", name=f"{handler.__name__} {kind}", **options)(handler)
    for verb, shape in commands.items():
        command(verb, Reasoned if shape is messages.Control else _body(shape, shape.__name__, "id", "conversation"))


_common(
    "runs",
    "workflow",
    TheRun,
    {
        "signal": messages.Signal,
        "restart": messages.Restart,
        **dict.fromkeys(("pause", "resume", "cancel"), messages.Control),
    },
)
_common(
    "conversations",
    "agent",
    TheConversation,
    {
        "submit": messages.Submit,
        "cancel": messages.CancelSubmission,
        "notice": messages.SendNotice,
        "add_messages": messages.AddMessages,
        "clear": messages.Clear,
    },
)
