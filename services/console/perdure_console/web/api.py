"""The HTTP API: the wire contract, a route for each verb."""

from typing import Annotated, Any, Generic, Literal, TypeVar

from fastapi import APIRouter, Depends, Header, Query, Request
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPBearer
from pydantic import BaseModel, ConfigDict, Field, create_model

from perdure_console import lists
from perdure_console.web import live
from perdure_console.web.session import Fields, Id, InSession, TheConversation, TheRun
from perdure_shared.domain import people
from perdure_shared.domain.address import ALL, RUNTIME
from perdure_shared.values.json import Json
from perdure_shared.wire import commands, queries, replies
from perdure_shared.wire.commands import owner_of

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


class _Shape(commands.Shape):
    model_config = ConfigDict(defer_build=False)  # a deferred one would warn at its first request


class Reasoned(_Shape):
    reason: commands.Reason | None = None


class Decided(Reasoned):
    changes: dict[str, Json] | None = None


def _body(command: type[commands.Body], name: str, *in_the_path: str) -> Any:
    """The command's own fields. The person, the tenant and the request id are the session's to give."""
    left_out = {"on_behalf_of", "tenant", "request_id", "exact", "start_exact", *in_the_path}
    left_out |= command.SERVICE_FIELDS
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
async def me(session: InSession) -> Fields:
    return {"name": session.person}


def _list(path: str, kind: str, verb: str, query: type[commands.Body], view: Any) -> None:
    own = _body(query, f"{path.title()}Filters", "metadata")
    more: dict[str, Any] = {"tenant": (str | None, Field(None, exclude=True))}  # which the session reads
    if "metadata" in query.model_fields:
        more["metadata"] = list[str], Field([], max_length=20, description="Each is `key=value`.")
    shape: Any = create_model(own.__name__, __base__=own, **more)

    async def handler(session: InSession, filters: Annotated[shape, Query()]) -> Fields:
        given = _given(filters)
        if not (tags := lists.tags_from(given.pop("metadata", ()))):
            return await session.ask(kind, ALL, verb, **given)
        read: Any = lists.runs if kind == "workflow" else lists.submissions  # the wire takes one value for a key
        caller = await session.caller()
        return dict(read(await session.index(), query(**given), caller, tags))

    router.get(f"/{path}", response_model=Page[view], name=f"list {path}")(handler)


_list("runs", "workflow", "list", queries.RunList, replies.RunSummary)
_list("conversations", "agent", "conversations", queries.Listing, replies.ConversationSummary)
_list("submissions", "agent", "list", queries.SubmissionList, replies.SubmissionSummary)
_list("approvals", "agent", "approvals", queries.ApprovalList, people.Approval)
_list("questions", "agent", "questions", queries.QuestionList, people.Question)
_list("doubts", "agent", "in_doubt", queries.DoubtList, replies.Doubt)
_list("deliveries", "channel", "list", queries.DeliveryList, replies.DeliverySummary)
_list("limits", "workflow", "limits", queries.Describe, replies.LimitStatus)
_list("schedules", "schedule", "list", queries.ScheduleList, replies.ScheduleStatus)


@router.get("/overview")
async def overview(session: InSession, hours: int = 24) -> Fields:
    return await session.ask("workflow", ALL, "overview", hours=hours)


@router.get("/inbox")
async def inbox(session: InSession) -> Fields:
    """The approvals that you may decide, and the actions in doubt if you may settle them."""
    return dict(zip(("approvals", "doubts"), await session.inbox(), strict=True))


@router.get("/inbox/events", **_EVENTS)
async def inbox_events(request: Request, session: InSession, last_event_id: LastEventId = None) -> StreamingResponse:
    return await live.stream(request, live.inbox(session), last_event_id)


@router.get("/approvals/{id}", response_model=replies.ApprovalDetail)
async def approval(session: InSession, id: Id) -> Fields:
    return await session.approval(id)


@router.post("/approvals/{id}/{verb}")
async def decide(session: InSession, id: Id, verb: Literal["approve", "reject"], body: Decided | None = None) -> Fields:
    """Only `approve` takes `changes`."""
    return await session.decide(id, verb, **_given(body))


@router.post("/questions/{id}/answer")
async def answer(session: InSession, id: Id, body: _body(commands.Answer, "Answer", "question")) -> Fields:  # type: ignore[valid-type]
    return await session.tell("agent", owner_of(id, "question").name, "answer", question=id, **_given(body))


@router.post("/doubts/{id}/settle")
async def settle(session: InSession, id: Id, body: _body(commands.Settle, "Settle", "action")) -> Fields:  # type: ignore[valid-type]
    return await session.settle(id, **_given(body))


@router.post("/schedules/{name}/{verb}")
async def control_schedule(
    session: InSession, name: str, verb: Literal["pause", "resume", "trigger"], body: Reasoned | None = None
) -> Fields:
    return await session.control_schedule(name, verb, **_given(body))


@router.get("/schedules/{name}", response_model=replies.ScheduleStatus)
async def schedule(session: InSession, name: str) -> Fields:
    return await session.ask("schedule", RUNTIME, "status", id=name)


@router.put("/schedules/{name}")
async def put_schedule(session: InSession, name: str, body: _body(commands.PutSchedule, "Schedule", "id")) -> Fields:  # type: ignore[valid-type]
    given = _given(body)
    kind = "workflow" if given.get("workflow") else "agent"
    if given.get(kind):  # with a mistyped name, its first tick would never end
        await session.describe(kind, given[kind])
    return await session.tell("schedule", RUNTIME, "put", id=name, **given)


@router.delete("/schedules/{name}")
async def delete_schedule(session: InSession, name: str, reason: str | None = None) -> Fields:
    return await session.tell("schedule", RUNTIME, "delete", id=name, reason=reason)


@router.post("/deliveries/{name}/{id}/resend")
async def resend(session: InSession, name: str, id: str) -> Fields:
    return await session.tell("channel", name, "resend", id=id)


@router.post("/runs/{name}", status_code=202)
async def start(session: InSession, name: str, body: _body(commands.Start, "Start")) -> Fields:  # type: ignore[valid-type]
    return await session.tell("workflow", name, "start", **_given(body))


@router.get("/runs/{name}/{id}", response_model=replies.RunStatus)
async def run(
    session: InSession, run: TheRun, at: int | None = None, wait: Wait = 0, after: int | None = None
) -> Fields:
    """`at` gives it as it was at that version.

    `wait` holds the answer for up to 30 seconds: until the run has ended, or until it is past the version `after`.
    """
    return await session.ask_about(run, "status", at=at, wait=wait, after=after)


@router.get("/conversations/{name}/{id}", response_model=replies.ConversationStatus)
async def conversation(session: InSession, conversation: TheConversation, at: int | None = None) -> Fields:
    return await session.ask_about(conversation, "state", at=at)


@router.get("/conversations/{name}/{id}/history")
async def history(session: InSession, conversation: TheConversation, after: int = 0, at: int | None = None) -> Fields:
    return await session.ask_about(conversation, "history", after=after, at=at)


@router.get("/conversations/{name}/{id}/submissions/{submission}", response_model=replies.SubmissionStatus)
async def submission(session: InSession, conversation: TheConversation, submission: Id, wait: Wait = 0) -> Fields:
    return await session.ask_about(conversation, "status", submission_id=submission, wait=wait)


@router.get("/conversations/{name}/{id}/submissions/{submission}/stream", **_EVENTS)
async def stream(
    request: Request,
    session: InSession,
    conversation: TheConversation,
    submission: Id,
    last_event_id: LastEventId = None,
) -> StreamingResponse:
    return await live.stream(request, live.chunks(session, conversation, submission), last_event_id, pause=0)


def _common(path: str, kind: str, the: Any, shapes: dict[str, type[commands.Command]]) -> None:
    """What runs and conversations both have."""

    async def names(session: InSession) -> Fields:
        return await session.ask(kind, ALL, "names")

    async def describe(session: InSession, name: str) -> Fields:
        return await session.describe(kind, name)

    async def commits(session: InSession, address: the, after: int = 0) -> Fields:
        return await session.ask_about(address, "commits", after=after)

    async def verify(session: InSession, address: the) -> Fields:
        return await session.ask_about(address, "verify")

    async def events(
        request: Request, session: InSession, address: the, after: str | None = None, last_event_id: LastEventId = None
    ) -> StreamingResponse:
        return await live.stream(request, live.commits(session, address), last_event_id or after)

    def command(verb: str, shape: Any) -> None:
        async def send(session: InSession, address: the, body: shape | None = None) -> Fields:
            return await session.tell_about(address, verb, **_given(body))

        router.post(f"/{path}/{{name}}/{{id}}/{verb}", name=f"{verb} {kind}", status_code=202)(send)

    router.get(f"/{kind}s", name=f"list {kind}s")(names)
    router.get(f"/{kind}s/{{name}}", name=f"describe {kind}")(describe)
    for handler in (commits, verify, events):
        options = _EVENTS if handler is events else {}
        router.get(f"/{path}/{{name}}/{{id}}/{handler.__name__}", name=f"{handler.__name__} {kind}", **options)(handler)
    for verb, shape in shapes.items():
        command(verb, Reasoned if shape is commands.Control else _body(shape, shape.__name__, "id", "conversation"))


_common(
    "runs",
    "workflow",
    TheRun,
    {
        "signal": commands.Signal,
        "restart": commands.Restart,
        "cancel": commands.Cancel,
        **dict.fromkeys(("pause", "resume"), commands.Control),
    },
)
_common(
    "conversations",
    "agent",
    TheConversation,
    {
        "submit": commands.Submit,
        "cancel": commands.CancelSubmission,
        "notice": commands.SendNotice,
        "add_messages": commands.AddMessages,
        "clear": commands.Clear,
    },
)
