"""What the effects of one turn share for as long as one lease lasts: its stream, its span, and its hooks' code."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from perdure_agent import hooks
from perdure_agent.conversation.conversation import Conversation
from perdure_agent.conversation.turn import Submission, ToolUse
from perdure_agent.models.blocks import Block, has_failed, is_server_call
from perdure_agent.turns import spans
from perdure_agent.turns.chunks import ChunkWriter
from perdure_shared.domain.address import Address
from perdure_shared.domain.shapes import Grant, Lineage, Origin
from perdure_shared.engine.plan import Job
from perdure_shared.events.common import Asked
from perdure_shared.telemetry.monitor import log_fields
from perdure_shared.telemetry.tracing import Span
from perdure_shared.usercode.tool import OUTPUT_TOOL
from perdure_shared.values.json import Json, dumps
from perdure_shared.wire import notices
from perdure_shared.wire.commands import NoticeDraft, SubmissionState
from perdure_shared.wire.targets import inside_turn

_STREAMED_INPUT_BYTES = 16 * 1024


def enter_turn(conversation: Address, submission_id: str) -> None:
    """The current task works for this submission."""
    inside_turn.set(conversation)
    log_fields.set({**log_fields.get(), "submission": submission_id})


class TurnContext:
    def __init__(self, conversation: Conversation, submission_id: str, stream: ChunkWriter, deps: object) -> None:
        self._deps = deps
        self.stream = stream
        self.config: hooks.TurnConfig | None = None  # what `before_turn` gave, which the log cannot keep whole
        self._conversation = conversation
        self._id = submission_id
        self._status: SubmissionState | None = None
        self._announced_step = 0
        self._server_calls: dict[Json, Block] = {}  # that have no result yet, by id

    @property
    def submission(self) -> Submission:
        return self._conversation.submissions[self._id]

    @property
    def info(self) -> hooks.TurnInfo:
        conversation = self._conversation
        return hooks.turn_info(conversation.address, self.submission, conversation.reports.state, self._deps)

    @cached_property
    def span(self) -> Span:
        return spans.turn(self._conversation.address, self.submission)

    @contextmanager
    def entered(self) -> Iterator[None]:
        enter_turn(self._conversation.address, self._id)
        with self.span.current():
            yield

    def close(self) -> None:
        self.stream.close()
        if "span" in vars(self):
            if (end := self.submission.end) is not None and end.error is not None:
                self.span.fail(end.error.code)
            self.span.end()

    # For those who watch the stream

    def announce_status(self, status: SubmissionState) -> None:
        if status != self._status and status in ("running", "waiting"):
            self.stream.write("status", status=status)
        self._status = status

    def announce_calls(self, calls: Sequence[ToolUse]) -> None:
        step = len(self.submission.begun_turn.steps)
        if step == self._announced_step:
            return
        self._announced_step = step
        for call in calls:
            if call.name != OUTPUT_TOOL:
                self._announce_call(step, call.id, call.name, call.input)

    def _announce_call(self, step: int, id: str, name: str, input: Json) -> None:
        input = input if len(dumps(input)) <= _STREAMED_INPUT_BYTES else None
        self.stream.write("tool_call", step=step, call_id=id, name=name, input=input)

    def announce_server_tool(self, step: int, block: Block) -> None:
        if is_server_call(block):
            self._server_calls[block["id"]] = block
            return self._announce_call(step, block["id"], block["name"], block.get("input"))
        id = block["tool_use_id"]
        call = self._server_calls.pop(id, None) or self._conversation.transcript.shown().open_calls.get(id)
        if call is not None:
            self.stream.write("tool_result", step=step, call_id=id, name=call["name"], is_error=has_failed(block))

    def announce_result(self, call: ToolUse) -> None:
        if call.name != OUTPUT_TOOL and call.result is not None:
            self.stream.write("tool_result", call_id=call.id, name=call.name, is_error=call.result.error is not None)


class TurnSource:
    """The conversation, as the `Context` of a tool or an action reaches it."""

    def __init__(self, job: Job[Any], submission: Submission, grants: Sequence[Grant] = ()) -> None:
        self._job = job
        self._conversation: Conversation = job.work.aggregate
        self._submission = submission
        self._grants = grants

    @property
    def address(self) -> Address:
        return self._conversation.address

    @property
    def origin(self) -> Origin:
        return Origin(agent=self._conversation.address.name, conversation=self._conversation.id)

    @property
    def state(self) -> dict[str, Json]:
        return copy.deepcopy(self._conversation.reports.state)

    @property
    def metadata(self) -> dict[str, Json]:
        submitted = self._submission.submitted
        return copy.deepcopy(submitted.metadata or {}) if submitted else {}

    @property
    def run_id(self) -> str | None:
        asker = self._submission.reply_to
        return asker.id if asker is not None and asker.kind == "workflow" else None

    @property
    def deps(self) -> object:
        return self._job.work.world.resources.deps

    def handed_down(self) -> Lineage:
        submission = self._submission
        return submission.lineage.handed_down(scopes=submission.scope_limit, home=self.origin, grants=self._grants)

    async def ask_once(self, asked: Asked) -> None:
        await self._job.record(lambda: [] if asked.ref in self._conversation.asked_once else [asked])

    async def notice_once(self, draft: NoticeDraft) -> None:
        self._job.work.world.routing.check(draft.channel)
        noticed = notices.noticed(draft, f"agent {self.origin.agent}", self._submission.principal)
        await self._job.record(lambda: [] if self._conversation.has_notice(draft) else [noticed])
