"""`Client`: the way in from Python."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Generic, Self, TypedDict, TypeVar, Unpack, overload

from perdure_shared.client.connecting import FilePath, connect, settings_of
from perdure_shared.client.conversation import ConversationHandle
from perdure_shared.client.lists import Page, RunFilters, SubmissionFilters, Window, fetch_page
from perdure_shared.client.run import RunHandle
from perdure_shared.client.schedule import ScheduleHandle
from perdure_shared.client.wire import Wire
from perdure_shared.domain.address import RUNTIME, check_name, check_tenant
from perdure_shared.domain.people import Approval, ApprovalState, Question, QuestionState
from perdure_shared.errors import NotServed, PerdureError, Refusal, Unavailable
from perdure_shared.ports import Clock, Entropy
from perdure_shared.values.codec import codec, offer
from perdure_shared.values.durations import Duration
from perdure_shared.values.json import Json
from perdure_shared.wire import doubts
from perdure_shared.wire.commands import DeliveryState, owner_of
from perdure_shared.wire.replies import (
    DeliverySummary,
    Doubt,
    LimitStatus,
    RunSummary,
    ScheduleStatus,
    SubmissionSummary,
)
from perdure_shared.wire.targets import (
    AgentLike,
    NeedsNoInput,
    ScheduleLike,
    Takes,
    WorkflowLike,
    agent_name,
    start_body,
    workflow_name,
)

logger = logging.getLogger("perdure")

R = TypeVar("R")
H = TypeVar("H")
Input = TypeVar("Input")


class StartOptions(TypedDict, Generic[H], total=False):
    """The keywords of `start`."""

    id: str | None
    metadata: Mapping[str, Json] | None
    origin: H | Mapping[str, str] | None
    priority: int


class Client:
    """A connection to a deployment, through which to start runs, talk to agents and decide approvals.

    Use it as `async with Client() as client`. `on_behalf_of` names another principal to act as, and needs the scope
    `perdure:delegate`. Each other argument defaults to its `PERDURE_*` variable. Staff name in `tenant` the one that
    they act in. `password`, or the path of a `creds` or `nkey` file, replaces all credentials in the environment.

    A call that is refused raises a `PerdureError`, with a `code` such as `forbidden` or `conflict`.
    """

    _close: Callable[[], Awaitable[None]] | None = None
    _borrow: Callable[[], Wire] | None = None  # from the client that it was made of

    def __init__(
        self,
        nats_url: str | None = None,
        *,
        sender: str | None = None,
        namespace: str | None = None,
        timeout: Duration | None = None,
        on_behalf_of: str | None = None,
        tenant: str | None = None,
        password: str | None = None,
        creds: FilePath | None = None,
        nkey: FilePath | None = None,
    ) -> None:
        self._settings = settings_of(nats_url, sender, namespace, timeout, tenant, password, creds, nkey)
        self._on_behalf_of = on_behalf_of
        self._open_wire: Wire | None = None

    @classmethod
    def _on(cls, wire: Wire | None) -> Self:
        """With no connection of its own."""
        client = cls.__new__(cls)
        client._open_wire = wire
        return client

    async def __aenter__(self) -> Self:
        if self._open_wire is not None or self._borrow is not None:
            return self
        bus = await connect(self._settings)
        self._close = bus.close
        self._open_wire = Wire(bus, self._settings, self._on_behalf_of, Clock(), Entropy())
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if self._close is not None:
            if self._open_wire is not None:
                self._open_wire.closed = True
            self._open_wire = None
            await self._close()

    @property
    def _wire(self) -> Wire:
        if self._borrow is not None:
            return self._borrow()
        if self._open_wire is None:
            raise PerdureError("the client is not connected; use `async with Client() as client`", code="invalid")
        return self._open_wire

    def acting_as(self, principal: str, *, tenant: str | None = None) -> Self:
        """Get a client that acts on behalf of `principal`, over this one's connection. It costs nothing to make.

        The sender needs the scope `perdure:delegate`. It is open for as long as this one is, and needs no closing.
        """
        if not isinstance(principal, str) or not principal:  # nobody signed in must not mean the sender's own powers
            raise Refusal("invalid", f"acting_as: give the name of a principal, not {principal!r:.80}")
        check_tenant(tenant)
        client = self._on(None)
        client._borrow = lambda: self._wire.acting_as(principal, tenant)
        return client

    @overload
    async def start(
        self, workflow: NeedsNoInput[R], input: None = None, **options: Unpack[StartOptions[ConversationHandle]]
    ) -> RunHandle[R]: ...

    @overload
    async def start(
        self,
        workflow: Takes[Input, R],
        input: Input,
        **options: Unpack[StartOptions[ConversationHandle]],
    ) -> RunHandle[R]: ...

    @overload
    async def start(
        self,
        workflow: WorkflowLike[R],
        input: Mapping[str, Any],
        **options: Unpack[StartOptions[ConversationHandle]],
    ) -> RunHandle[R]: ...

    @overload
    async def start(
        self, workflow: str, input: object = None, **options: Unpack[StartOptions[ConversationHandle]]
    ) -> RunHandle[Any]: ...

    async def start(  # type: ignore[misc]
        self,
        workflow: WorkflowLike[R] | str,
        input: object = None,
        *,
        id: str | None = None,
        metadata: Mapping[str, Json] | None = None,
        origin: ConversationHandle | Mapping[str, str] | None = None,
        priority: int = 0,
    ) -> RunHandle[R]:
        """Start a run of a workflow, and return a handle on it without waiting for its result.

        Starting the same `id` again with the same payload gives the same run, and with another is a `conflict`.
        `origin` is a conversation that hears how the run goes. A higher `priority` goes first at every `Limit`.
        """
        if isinstance(origin, ConversationHandle):
            origin = {"agent": origin.agent, "conversation": origin.id}
        body = start_body(workflow, input, id=id, metadata=metadata, origin=origin, priority=priority or None)
        receipt = await self._wire.command("workflow", workflow_name(workflow), "start", body)
        run = self.get_run(workflow, receipt["id"])
        run.duplicate = receipt["duplicate"]
        return run

    def get_run(self, workflow: WorkflowLike[R] | str, id: str) -> RunHandle[R]:
        """Get a handle on a run by its id. This does not check that the run exists."""
        if isinstance(workflow, str):
            return RunHandle(self._wire, workflow_name(workflow), id, codec(Any))
        return RunHandle(self._wire, workflow_name(workflow), id, workflow.output, definition=workflow)

    def conversation(self, agent: AgentLike | str, id: str | None = None) -> ConversationHandle:
        """Get a handle on a conversation with an agent. Without an `id`, it is a new one."""
        return ConversationHandle(self._wire, agent_name(agent), self._wire.entropy.new_id() if id is None else id)

    async def runs(
        self, workflow: WorkflowLike[Any] | str | None = None, **filters: Unpack[RunFilters]
    ) -> Page[RunSummary]:
        """List a page of runs, newest first, of every workflow or of the one given. Needs the console service."""
        name = None if workflow is None else workflow_name(workflow)
        return await fetch_page(self._wire, "workflow", "list", RunSummary, **{"name": name, **filters})

    async def submissions(
        self, agent: AgentLike | str | None = None, **filters: Unpack[SubmissionFilters]
    ) -> Page[SubmissionSummary]:
        """List a page of submissions, newest first, to every agent or to the one given. Needs the console service."""
        name = None if agent is None else agent_name(agent)
        return await fetch_page(self._wire, "agent", "list", SubmissionSummary, **{"name": name, **filters})

    async def approvals(
        self, name: str | None = None, *, status: ApprovalState = "pending", **window: Unpack[Window]
    ) -> Page[Approval]:
        """List a page of approvals, of every workflow and agent or of the one named. Needs the console service."""
        return await fetch_page(self._wire, "workflow", "approvals", Approval, name=name, status=status, **window)

    async def approve(
        self, approval: Approval | str, reason: str | None = None, *, changes: Mapping[str, object] | None = None
    ) -> None:
        """Approve a request, given as an `Approval` or its id.

        Repeating it is harmless, and contradicting its outcome is a `conflict`. With `changes` to fields in its
        `may_change`, a new request takes its place, which has this approval and none of the earlier ones.
        """
        edited = None if changes is None else {name: offer(it, "changes").json for name, it in changes.items()}
        await self._decide("approve", approval, reason=reason, changes=edited)

    async def reject(self, approval: Approval | str, reason: str | None = None) -> None:
        """Reject a request, given as an `Approval` or its id.

        The first decision wins. Repeating it is harmless, and contradicting it is a `conflict`.
        """
        await self._decide("reject", approval, reason=reason)

    async def questions(
        self, agent: AgentLike | str | None = None, *, status: QuestionState = "pending", **window: Unpack[Window]
    ) -> Page[Question]:
        """List a page of the questions that models have asked with `AskUser`. Needs the console service."""
        name = None if agent is None else agent_name(agent)
        return await fetch_page(self._wire, "agent", "questions", Question, name=name, status=status, **window)

    async def answer(self, question: Question | str, answer: object) -> None:
        """Answer a question, given as a `Question` or its id. One that does not fit is `invalid`, and it stays open.

        The first answer wins. Repeating it is harmless, and another is a `conflict`.
        """
        id = question if isinstance(question, str) else question.id
        owner = owner_of(id, "question")
        await self._wire.command(
            "agent", owner.name, "answer", {"question": id, "answer": offer(answer, "answer").json}
        )

    async def in_doubt(self, agent: AgentLike | str | None = None, **window: Unpack[Window]) -> Page[Doubt]:
        """List a page of the actions whose outcome is unknown, to `settle` them. Needs the console service."""
        name = None if agent is None else agent_name(agent)
        return await fetch_page(self._wire, "agent", "in_doubt", Doubt, **{"name": name, **window})

    async def settle(
        self, action: Doubt | str, *, happened: bool, result: object = None, reason: str | None = None
    ) -> None:
        """Say what became of an action in doubt, once you have looked at the receiver.

        To say that it did not happen before its `may_be_running_until` can make it happen twice, and logs a warning.
        """
        id = action if isinstance(action, str) else action.id
        json, exact = offer(result, "result")
        body = {"action": id, "happened": happened, "result": json, "exact": exact, "reason": reason}
        owner = owner_of(id, "action")
        asked_at = self._wire.clock.now()
        receipt = await self._wire.command(owner.kind, owner.name, "settle", body)
        if warning := doubts.warning(receipt.get("may_be_running_until"), asked_at):
            logger.warning("settled %s, but %s", id, warning)

    async def deliveries(
        self, channel: str | None = None, *, status: DeliveryState | None = None, **window: Unpack[Window]
    ) -> Page[DeliverySummary]:
        """List a page of what was sent, or is being sent, through the channels. Needs the console service."""
        return await fetch_page(self._wire, "channel", "list", DeliverySummary, name=channel, status=status, **window)

    async def resend(self, delivery: DeliverySummary, reason: str | None = None) -> None:
        """Try a failed delivery again, with the same id."""
        body = {"id": delivery.id, "reason": reason, "tenant": delivery.notice.tenant}
        await self._wire.command("channel", delivery.channel, "resend", body)

    async def limits(self) -> list[LimitStatus]:
        """List the limits, with their use and their queues. Needs the console service."""
        return await fetch_page(self._wire, "workflow", "limits", LimitStatus)

    async def schedules(self) -> list[ScheduleStatus]:
        """List the schedules, with their last and next ticks."""
        page = found = await fetch_page(self._wire, "schedule", "list", ScheduleStatus)
        while page.cursor is not None:
            page = await fetch_page(self._wire, "schedule", "list", ScheduleStatus, cursor=page.cursor)
            found.extend(page)
        found.cursor = None
        return found

    async def put_schedule(self, schedule: ScheduleLike) -> ScheduleHandle:
        """Make a `Schedule`, or change the one of its name. It acts as this client does, and no deploy touches it."""
        if not hasattr(schedule, "_put_body"):
            raise Refusal("invalid", f"put_schedule: give a Schedule, not {schedule!r:.80}")
        if schedule.principal not in (None, self._wire.principal):
            advice = "leave out principal=, or use a client with on_behalf_of="
            raise Refusal("forbidden", f"a schedule acts as whoever makes it, here {self._wire.principal}; {advice}")
        body = schedule._put_body()
        kind = "workflow" if "workflow" in body else "agent"
        try:  # with a mistyped name, its first tick would never end, and hold up the rest
            await self._wire.query(kind, body[kind], "describe", {}, timeout=0)
        except NotServed as error:
            raise Refusal("not_found", error.message) from None
        except Unavailable:
            pass  # its service is only down
        return self.schedule((await self._wire.command("schedule", RUNTIME, "put", body))["id"])

    def schedule(self, name: str) -> ScheduleHandle:
        """Get a handle with which to pause, resume, trigger or delete a schedule."""
        return ScheduleHandle(self._wire, check_name(name, "schedule"))

    async def _decide(self, verb: str, approval: Approval | str, **body: Json) -> None:
        id = approval if isinstance(approval, str) else approval.id
        owner = owner_of(id, "approval")
        await self._wire.command(owner.kind, owner.name, verb, {"approval": id, **body})
