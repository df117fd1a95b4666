"""`Step`: all that a workflow's code may do. To add helpers, annotate the workflow with a subclass."""

import asyncio
from collections.abc import Awaitable, Generator, Mapping
from datetime import UTC, datetime
from typing import Any, Literal, NoReturn, TypeVar, Unpack, overload
from uuid import UUID

from perdure_shared.actions.terms import checked_approvers
from perdure_shared.domain.address import check_name
from perdure_shared.domain.identity import APPROVE
from perdure_shared.domain.kinds import Kind
from perdure_shared.errors import Failure, PromptTimeout, Refusal, StepFailed, WaitTimeout, prompt_error
from perdure_shared.events.runs import Reported
from perdure_shared.values.codec import Codec, codec, offer
from perdure_shared.values.durations import Duration, seconds
from perdure_shared.values.exact.likeness import Likeness
from perdure_shared.values.json import Json, to_json
from perdure_shared.wire.commands import Start, Submit
from perdure_shared.wire.replies import Decision
from perdure_shared.wire.targets import (
    AgentLike,
    NeedsNoInput,
    Takes,
    TurnInput,
    WorkflowLike,
    agent_name,
    checked,
    notice_draft,
    signal_body,
    start_body,
    submit_body,
    workflow_name,
)
from perdure_workflow.call_types import ChildOptions, Key
from perdure_workflow.calls import Calls, checked_text
from perdure_workflow.execution import Execution
from perdure_workflow.requests import (
    ApprovalWait,
    Ask,
    Note,
    NoticeNote,
    Request,
    SendSignal,
    SignalWait,
    SleepUntil,
)

T = TypeVar("T")
Input = TypeVar("Input")
_SUPPLIED = {"id", "submission_id", "idempotency_key", "request_id", "on_behalf_of", "tenant", *Start.SERVICE_FIELDS}


class Patched:
    """True or false with or without `await`, since a forgotten one would silently take the new path."""

    def __init__(self, value: bool) -> None:
        self._value = value

    def __bool__(self) -> bool:
        return self._value

    def __await__(self) -> Generator[Any, None, bool]:
        yield from ()
        return self._value


class _ChildBody(dict[str, Json]):
    """Takes through `ask`, which users may override, what the input's JSON no longer shows."""

    likeness: Likeness


class Step(Calls):
    """A workflow's first argument, through which it does all that is recorded: calls, prompts and waits.

    On replay, a step's result is found by its name. A repeated name is numbered: `fetch`, `fetch#2`. If the order of a
    loop can vary, pass `key=`.
    """

    def __init__(self, execution: Execution, agent: str | None) -> None:
        super().__init__(execution)
        self._agent = agent

    @property
    def run_id(self) -> str:
        """The id of this run."""
        return self._execution.run.id

    @property
    def tenant(self) -> str | None:
        """The run's tenant. None in an app without tenants, and in staff's own runs."""
        return self._execution.run.address.tenant

    @property
    def metadata(self) -> dict[str, Json]:
        """A copy of the metadata that the run was started with. A schedule adds `schedule` and `tick`."""
        return self._execution.run.copy_of_metadata()

    @overload
    async def prompt(
        self,
        name: str,
        text: TurnInput,
        *,
        output: type[T],
        timeout: Duration | None = ...,
        key: Key = ...,
        agent: AgentLike | str | None = ...,
        conversation: str | None = ...,
        cancel_on_timeout: bool = ...,
    ) -> T: ...

    @overload
    async def prompt(
        self,
        name: str,
        text: TurnInput,
        *,
        output: None = ...,
        timeout: Duration | None = ...,
        key: Key = ...,
        agent: AgentLike | str | None = ...,
        conversation: str | None = ...,
        cancel_on_timeout: bool = ...,
    ) -> str: ...

    async def prompt(
        self,
        name: str,
        text: TurnInput,
        *,
        output: Any = None,
        timeout: Duration | None = None,
        key: Key = None,
        agent: AgentLike | str | None = None,
        conversation: str | None = None,
        cancel_on_timeout: bool = True,
    ) -> Any:
        """Ask an agent, in a fresh conversation unless one is named, and wait for its answer.

        The answer is text, or of type `output`. Raises a `PromptError` if there is none. After `timeout` that is a
        `PromptTimeout`, and the submission is cancelled unless `cancel_on_timeout` is false.
        """
        if (agent := agent or self._agent) is None:
            raise Refusal("invalid", f"prompt {name!r} has no agent: give agent= to it, or to @workflow")
        try:
            return await self.ask(
                name,
                "agent",
                agent_name(agent),
                submit_body(conversation, text, output),
                output=output or str,
                timeout=timeout,
                key=key,
                cancel_on_timeout=cancel_on_timeout,
            )
        except WaitTimeout as timed_out:
            raise PromptTimeout(timed_out.message) from None
        except StepFailed as failed:
            raise prompt_error(f"prompt {name!r}", failed.failure) from None

    @overload
    async def child(
        self, name: str, workflow: NeedsNoInput[T], input: None = None, **options: Unpack[ChildOptions]
    ) -> T: ...

    @overload
    async def child(self, name: str, workflow: Takes[Input, T], input: Input, **options: Unpack[ChildOptions]) -> T: ...

    @overload
    async def child(
        self, name: str, workflow: WorkflowLike[T], input: Mapping[str, Any], **options: Unpack[ChildOptions]
    ) -> T: ...

    @overload
    async def child(self, name: str, workflow: str, input: object = None, **options: Unpack[ChildOptions]) -> Any: ...

    async def child(  # type: ignore[misc]
        self,
        name: str,
        workflow: WorkflowLike[T] | str,
        input: object = None,
        *,
        timeout: Duration | None = None,
        key: Key = None,
        metadata: Mapping[str, Json] | None = None,
    ) -> T:
        """Run another workflow and wait for its result. It is cancelled if this run stops waiting.

        Raises `StepFailed` if it fails, or `WaitTimeout` after `timeout`.
        """
        body = _ChildBody(start_body(workflow, input, metadata=metadata))
        body.likeness = Likeness.of(input)
        output = codec(Any) if isinstance(workflow, str) else workflow.output
        return await self.ask(name, "workflow", workflow_name(workflow), body, output=output, timeout=timeout, key=key)

    async def ask(
        self,
        name: str,
        kind: Kind,
        target: str,
        body: Mapping[str, Json],
        *,
        output: type[T] | Codec[T],
        timeout: Duration | None = None,
        key: Key = None,
        cancel_on_timeout: bool = True,
    ) -> T:
        """Send an agent this `submit` body, or a workflow this `start` body, and wait for the outcome.

        `prompt` and `child` are built on this. The step supplies the ids. It raises `StepFailed` or `WaitTimeout`.
        """
        fields = {field: to_json(value, field) for field, value in body.items() if field != "input"}
        if "input" in body:
            fields["input"], exact = offer(body["input"], "input")
            if exact is not None:
                fields["exact"] = exact
        if taken := fields.keys() & _SUPPLIED:
            raise Refusal("invalid", f"{min(taken)}: the step supplies this")
        if kind == "agent":
            checked(Submit, {"conversation": "fresh"} | fields)
        else:
            checked(Start, fields)
        request = Ask(
            kind="prompt" if kind == "agent" else "child",
            to_kind="agent" if kind == "agent" else "workflow",
            to_name=check_name(target, kind),
            body=fields,
            likeness=body.likeness if isinstance(body, _ChildBody) else Likeness.of(body.get("input")),
            output=output if isinstance(output, Codec) else codec(output),
            timeout=_optional(timeout),
            cancel_on_timeout=cancel_on_timeout,
        )
        answer: T = await self._request(name, key, request)
        return answer

    async def sleep(self, name: str, duration: Duration, *, key: Key = None) -> None:
        """Wait on a timer that survives a crash. `duration` is a `timedelta`, seconds, or text such as "3 days"."""
        await self._request(name, key, Request(kind="sleep", timeout=seconds(duration)))

    async def sleep_until(self, name: str, time: datetime, *, key: Key = None) -> None:
        """Wait until `time`, on a timer that survives a crash. Raises `PerdureError` if `time` has no time zone."""
        if not isinstance(time, datetime) or time.tzinfo is None:
            raise Refusal("invalid", f"sleep_until {name!r} needs a datetime with a time zone")
        await self._request(name, key, SleepUntil(until=time.astimezone(UTC)))

    @overload
    async def wait_for_signal(self, name: str, *, output: type[T], timeout: Duration | None = ...) -> T: ...

    @overload
    async def wait_for_signal(self, name: str, *, output: None = ..., timeout: Duration | None = ...) -> Json: ...

    async def wait_for_signal(self, name: str, *, output: Any = None, timeout: Duration | None = None) -> Any:
        """Wait for a signal of this name, and return the payload of the oldest unread one that fits `output`.

        Raises `WaitTimeout` after `timeout`.
        """
        wait = SignalWait(signal=name, output=codec(output or Any), timeout=_optional(timeout))
        return await self._request(name, None, wait)

    async def signal(
        self,
        name: str,
        workflow: WorkflowLike[Any] | str,
        id: str,
        signal: str,
        payload: object = None,
        *,
        start: object = None,
        key: Key = None,
    ) -> None:
        """Send the run `id` of `workflow` a signal, once, and wait until it has it. `start` is as in `run.signal`.

        Raises `StepFailed` if that run refuses it, with a `code` such as `not_found`, `conflict` or `forbidden`.
        """
        body = signal_body(workflow, id, signal, payload, start)
        await self._request(name, key, SendSignal(workflow=workflow_name(workflow), body=body))

    async def continue_as_new(self, input: object = None) -> NoReturn:
        """Run the workflow again from the top with this input, as a new generation of this run. It never returns.

        The run keeps its id, its unread signals and its state. Steps that are open are abandoned, and none is undone.
        """
        assert self._execution.workflow is not None
        await self._execution.continue_with(self._execution.workflow.accept(offer(input, "input"), trusted=True))
        raise AssertionError("a generation went on after its end")

    async def wait_for_approval(
        self,
        name: str,
        *,
        about: object = None,
        approver_scope: str = APPROVE,
        timeout: Duration | None = None,
        key: Key = None,
        approvers: int | None = None,
    ) -> Decision:
        """Wait for a person to approve `about`, or for so many different `approvers`, none of them the run's owner.

        Raises `ApprovalRejected` at the first rejection, or `WaitTimeout`.
        """
        wait = ApprovalWait(
            summary=name,
            about=offer(about, "about").json,
            likeness=Likeness.of(about),
            scope=checked_text(approver_scope, "approver_scope"),
            approvers=None if approvers is None else checked_approvers(approvers, "approvers"),
            output=codec(Decision),
            timeout=_optional(timeout),
        )
        decision: Decision = await self._request(name, key, wait)
        return decision

    @overload
    async def race(self, first: Awaitable[T], /, *others: Awaitable[T]) -> T: ...

    @overload
    async def race(self, /, **labelled: Awaitable[Any]) -> tuple[str, Any]: ...

    async def race(self, /, *plain: Any, **labelled: Any) -> Any:
        """Wait for whichever step ends first, and return or raise as it does. The rest are abandoned.

        With keywords, it returns `(label, result)`.
        """
        self._execution.check_caller()
        if bool(plain) == bool(labelled):
            raise Refusal("invalid", "race takes steps, either all by position or all by keyword")
        tasks = [asyncio.ensure_future(entrant) for entrant in plain or labelled.values()]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            index = next(index for index, task in enumerate(tasks) if task.done())
        finally:
            for task in tasks:
                task.cancel()
        return tasks[index].result() if plain else (list(labelled)[index], tasks[index].result())

    async def now(self) -> datetime:
        """Get the current time, and record it so that a replay sees the same."""
        note = Note(kind="now", value=lambda opening: opening.now.isoformat(), output=codec(datetime))
        time: datetime = await self._request("step.now", None, note)
        return time

    async def uuid(self) -> UUID:
        """Make a random UUID, and record it so that a replay sees the same."""
        note = Note(kind="uuid", value=lambda it: str(UUID(it.entropy.new_id(), version=4)), output=codec(UUID))
        value: UUID = await self._request("step.uuid", None, note)
        return value

    def patched(self, name: str) -> Patched:
        """Say whether to take the new path, when a deploy adds, removes or renames a step.

        False for a run that passed this point before the patch was deployed, and true for all others.
        """
        return Patched(self._execution.patched(checked_text(name, "name")))

    async def report_progress(self, progress: object) -> None:
        """Set the `progress` in the run's status. If it has an origin, `on_workflow_progress` is given it too."""
        await self._report(Reported(kind="progress", data=to_json(progress, "progress")))

    async def send_event(self, event: object) -> None:
        """Send an event to the run's origin conversation. Its agent's `on_workflow_event` hook is given it."""
        await self._report(Reported(kind="event", data=to_json(event, "event")))

    async def report_error(self, error: BaseException | str) -> None:
        """Report an error to the run's origin conversation, and go on.

        If the run errors before its next step, the origin is not told again.
        """
        if isinstance(error, BaseException):
            failure = Failure.of(error)
        else:
            failure = Failure(code="reported", message=Failure.of(Exception(error)).message)
        await self._report(Reported(kind="error", error=failure))

    async def update_state(self, state: object = None, *, mode: Literal["set", "merge", "reset"] = "merge") -> None:
        """Change the run's `state`, and its origin's. `merge` replaces only the top-level keys that are given."""
        data = to_json(state, "state")
        fits = data is None if mode == "reset" else isinstance(data, dict)
        if mode not in ("set", "merge", "reset") or not fits:
            raise Refusal("invalid", 'update_state takes an object with mode "merge" or "set", or only mode="reset"')
        await self._report(Reported(kind="state", data=data, mode=mode))

    async def notice(
        self,
        text: str,
        *,
        source: str | None = None,
        channel: str | None = None,
        inform_model: bool = False,
        idempotency_key: str | None = None,
    ) -> None:
        """Tell a person through `channel`. It also enters the history of the run's origin, if it has one."""
        note = NoticeNote(draft=notice_draft(text, source, channel, inform_model, idempotency_key))
        await self._execution.request("step.notice", self._execution.last_step, note)

    async def _report(self, report: Reported) -> None:
        """Known by the step before it, so that removing one report does not shift the later ones onto its record."""
        await self._execution.request(
            f"step.report {report.kind}", self._execution.last_step, Note(kind="report", report=report)
        )


def _optional(timeout: Duration | None) -> float | None:
    return None if timeout is None else seconds(timeout, "timeout")
