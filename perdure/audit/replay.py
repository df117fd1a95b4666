"""Rebuilds a run or conversation as it was, with what the model was sent; and holds today's code against old runs."""

from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from perdure.audit.log_copy import LogCopy, Moment
from perdure_agent.conversation import compaction
from perdure_agent.conversation.conversation import Conversation
from perdure_agent.models.model import digest_sent
from perdure_agent.models.providers import forms_of
from perdure_shared.domain.address import Address
from perdure_shared.errors import Refusal, Unreadable
from perdure_shared.events import conversations, runs
from perdure_shared.store.aggregate import Aggregate
from perdure_shared.store.commits import Commit
from perdure_shared.values.json import Json, dumps
from perdure_workflow.execution import Execution
from perdure_workflow.run import Run
from perdure_workflow.status import status_of
from perdure_workflow.workflow import Workflow


@dataclass
class Request:
    """`exact`: it has the digest that was recorded when it was sent. None for a call that left no record."""

    version: int
    submission_id: str
    outcome: str
    exact: bool | None
    body: dict[str, Json]


@dataclass
class Rebuilt:
    aggregate: Aggregate
    at: datetime
    commits: list[dict[str, Json]] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)

    def status(self) -> dict[str, Json]:
        aggregate = self.aggregate
        aggregate.check_not_gone("not_found")
        if isinstance(aggregate, Run):
            return status_of(aggregate, len(aggregate.history.started)).model_dump(mode="json")
        assert isinstance(aggregate, Conversation)
        return aggregate.summary().model_dump(mode="json") | {
            "submissions": [aggregate.view(it, self.at) for it in aggregate.submissions.values()],
            "history": [entry.view() for entry in aggregate.history],
        }


async def rebuild(log_copy: LogCopy, address: Address, at: int | datetime | None, *, requests: bool = True) -> Rebuilt:
    rebuilt = None
    async for moment in log_copy.moments(address.key):
        commit = moment.commit
        if _is_past(commit, at):
            break
        rebuilt = rebuilt or Rebuilt(moment.aggregate, commit.at)
        rebuilt.aggregate, rebuilt.at = moment.aggregate, commit.at
        whole = [{"type": it.TOPIC, **it.model_dump(mode="json", exclude_none=True)} for it in moment.events]
        rebuilt.commits.append(commit.model_dump(mode="json", exclude_none=True) | {"events": whole})
        if requests and isinstance(moment.aggregate, Conversation):
            rebuilt.requests += requests_in(moment.aggregate, moment)
    if rebuilt is None or rebuilt.aggregate.is_blank:
        raise Refusal("not_found", f"the log has no {address}" + ("" if at is None else f" at {at}"))
    return rebuilt


def _is_past(commit: Commit, at: int | datetime | None) -> bool:
    if at is None:
        return False
    return commit.version > at if isinstance(at, int) else commit.at > at


def requests_in(conversation: Conversation, moment: Moment) -> Iterator[Request]:
    submission = conversation.agenda.active
    version = moment.commit.version
    event = next((it for it in moment.events if isinstance(it, conversations.ModelCall)), None)
    if submission is None or (turn := submission.turn) is None:
        return
    if event is not None and event.sent is not None:
        candidates = [] if event.TOPIC == "compacted" else [conversation.request(submission)]
        if event.TOPIC != "replied" and (upto := compaction.cut(conversation.transcript, turn)) is not None:
            summarize = compaction.next_round(conversation.transcript, turn, upto)[0]
            candidates += [summarize, replace(summarize, options={})]  # as release 0.1 sent it
        bodies = (it for request in candidates for it in forms_of(request, turn.api))
        body = next((it for it in bodies if digest_sent(it) == event.sent), None)
        yield Request(version, submission.id, event.TOPIC, body is not None, body or vars(candidates[0]))
    elif not turn.open_calls and any(it.TOPIC in ("aborted", "taken_over") for it in moment.events):
        body = next(forms_of(conversation.request(submission), turn.api))
        yield Request(version, submission.id, "cut off, if it was sent", None, body)


async def divergences(
    log_copy: LogCopy, workflows: Mapping[str, Workflow[Any]], at: int | datetime | None = None
) -> AsyncIterator[tuple[Address, str | None]]:
    """Each run, and how the code departs from its history, if it does. No step, tool or model is called."""
    for key in log_copy.aggregates("workflow."):
        address = Address.parse(key)
        try:
            run, end = await before_its_end(log_copy, key, at)
        except Unreadable as fault:
            yield address, fault.message
            continue
        if run is None or run.start is None:
            continue
        if address.name in workflows:
            yield address, await _diverges(workflows[address.name], run, end)
        elif end is None:
            yield address, f"{address} has not ended, and the app has no such workflow"


async def before_its_end(
    log_copy: LogCopy, key: str, at: int | datetime | None
) -> tuple[Run | None, runs.RunEnded | None]:
    """Its last generation, without the commit that ends it: that abandons steps which the code still waits for."""
    last, end = 0, None
    async for _, _, commit, events in log_copy.moments(key):
        if _is_past(commit, at):
            break
        if any(it.TOPIC in ("restarted", "continued", "tombstone") for it in events):
            last, end = commit.version, None
        elif end is None:
            last = commit.version
            end = next((it for it in events if isinstance(it, runs.RunEnded)), None)
    run = None
    async for aggregate, _, commit, _ in log_copy.moments(key):
        if commit.version > last:
            break
        run = aggregate
        if end is not None and commit.version == last:
            break
    return run if isinstance(run, Run) else None, end


async def _diverges(workflow: Workflow[Any], run: Run, end: runs.RunEnded | None) -> str | None:
    execution = Execution(run, workflow.main, muted=True)
    try:
        await execution.advance()
        if execution.nondeterminism is not None:
            return execution.nondeterminism.message
        if isinstance(end, runs.Completed):
            return _completes_otherwise(execution, run, end)
        return _goes_on_otherwise(execution, run) if end is None else None
    finally:
        execution.drop()


def _completes_otherwise(execution: Execution, run: Run, end: runs.Completed) -> str | None:
    assert execution.task is not None
    if execution.error is not None:
        return f"{run.address} completed, but the code now raises {execution.error}"
    if not execution.task.done():
        step = next(iter(execution.waiting), "something")
        return f"{run.address} completed, but the code now asks for {step!r}"
    if (output := execution.task.result().json) != end.output:
        then = dumps(end.output).decode()
        now = dumps(output).decode()
        return f"{run.address} returned {then:.200}, but the code now returns {now:.200}"
    return None


def _goes_on_otherwise(execution: Execution, run: Run) -> str | None:
    assert execution.task is not None
    is_waiting = not (run.awake or run.paused or run.stall or run.unwinding)
    if is_waiting and execution.continuation is not None:
        return f"{run.address} waits, but the code now continues as new instead"
    if is_waiting and execution.task.done():
        instead = f"raises {execution.error}" if execution.error else "returns"
        return f"{run.address} waits, but the code now {instead} instead"
    for step in run.history.to_undo:
        if step.id not in execution.undoable:
            return f"{run.address}: step {step.id!r} may need undoing, but has no undo now"
    return None
