"""A turn as one caller's chat shows it. No I/O."""

from datetime import datetime

from perdure_agent.conversation.conversation import Conversation
from perdure_agent.conversation.items import shorten
from perdure_agent.conversation.turn import Submission, ToolUse, TurnStep
from perdure_agent.models.blocks import Block, has_failed, is_server_call, is_server_result, without_files
from perdure_shared import limits
from perdure_shared.actions.call import CallState
from perdure_shared.domain.identity import OPERATE, Caller
from perdure_shared.domain.people import Approval, Waits
from perdure_shared.domain.shapes import ChatMessage, Grant
from perdure_shared.errors import Failure, Refusal
from perdure_shared.events.common import Rejected
from perdure_shared.store.approvals import check_approver
from perdure_shared.usercode.tool import OUTPUT_TOOL
from perdure_shared.values.files import readable
from perdure_shared.values.json import Json, dumps
from perdure_shared.wire.replies import describe_question
from perdure_shared.wire.turns import Call, Reply, Turn, Turns, Words, add_words


def latest_ids(conversation: Conversation, count: int) -> list[str]:
    """Since the last clear, in the order of their turns."""
    begun = [it.submission_id for it in conversation.transcript.entries if it.source == "submission"]
    return list(dict.fromkeys(filter(None, [*begun, *conversation.agenda.pending])))[-count:]


def latest(conversation: Conversation, ids: list[str], caller: Caller, now: datetime) -> Turns:
    """As many of the last as fit."""
    turns: list[Turn] = []
    room = limits.TURNS_SHOWN_BYTES
    for id in reversed(ids):
        turns.append(TurnView(conversation, conversation.submissions[id], caller).turn(now))
        room -= len(dumps(turns[-1]))
        if room <= 0:
            break
    return Turns(turns=turns[::-1])


class TurnView:
    def __init__(self, conversation: Conversation, submission: Submission, caller: Caller) -> None:
        self._conversation = conversation
        self._submission = submission
        self._caller = caller
        self._steps = submission.steps
        results = (block for step in self._steps for block in step.content if is_server_result(block))
        self._server_results = {block["tool_use_id"]: block for block in results}

    def turn(self, now: datetime, from_step: int = 1) -> Turn:
        submission = self._submission
        agenda = self._conversation.agenda
        status = agenda.status_of(submission, now)
        end = submission.end
        open_calls = submission.open_calls
        messages = submission.submitted.messages if submission.submitted and from_step == 1 else []
        return Turn(
            submission_id=submission.id,
            status=status,
            messages=[ChatMessage(role=it.role, content=readable(it.content)) for it in messages],
            steps=[Reply(number=step.number, parts=self._parts(step)) for step in self._steps[from_step - 1 :]],
            error=end.error if end else None,
            ended_at=end.timestamp if end else None,
            needs_people=status == "waiting" and bool(open_calls) and all(map(self._waits, open_calls)),
            may_have_acted=self._may_have_acted(),
        )

    def _may_have_acted(self) -> bool:
        """A sub-agent that gave no answer may have left an action under way, or in doubt."""
        submission = self._submission
        calls = [call for step in self._steps for call in step.calls]
        if submission.settled or submission.has_started_runs:
            return True
        if any(it.began or it.ref in self._conversation.actions.open for it in calls):
            return True
        return any(it.asked is not None and (it.answer is None or it.answer.error is not None) for it in calls)

    def _parts(self, step: TurnStep) -> list[Words | Call]:
        parts: list[Words | Call] = []
        if not step.is_kept:
            return parts
        for block in step.content:
            if block["type"] in ("text", "thinking"):
                add_words(parts, block["type"], block.get(block["type"]) or "")
            elif is_server_call(block):
                parts.append(self._server_call(block))
            elif block["type"] == "tool_use" and block["name"] == OUTPUT_TOOL:
                add_words(parts, "text", dumps(block["input"]).decode())
            elif block["type"] == "tool_use":
                parts.append(self._call(step.calls[step.places[block["id"]]]))
        return parts

    def _server_call(self, block: Block) -> Call:
        result = self._server_results.get(block["id"])
        has_ended = result is not None or self._submission.end is not None
        is_failure = has_ended and (result is None or has_failed(result))
        return Call(
            call_id=block["id"],
            name=block["name"],
            input=block.get("input"),
            has_ended=has_ended,
            output=None if result is None else _shown(readable(result.get("content"))),
            error=Failure(code="server_tool", message="the provider's tool failed") if is_failure else None,
        )

    def _call(self, use: ToolUse) -> Call:
        """An action shows the input that is really carried out, which a hook or an approver may have changed."""
        action = self._conversation.actions.by_ref[use.ref] if use.action else None
        rewritten = use.result.input if use.result else None
        input = action.request.input if action else (rewritten or use.input)
        about = {"call_id": use.id, "name": use.name, "input": input}
        if action is not None and action.end is not None:
            output, error = action.outcome
            rejected = action.approval if isinstance(action.decision, Rejected) else None
            approval = None if rejected is None else self._conversation.approvals.view(rejected)
            return Call(**about, has_ended=True, output=_shown(output), error=error, approval=approval)
        if use.result is not None:
            return Call(**about, has_ended=True, output=_shown(use.result.output), error=use.result.error)
        waits = self._waits(use)
        caller = self._caller
        approvals = list(filter(self._may_decide, waits.approvals))
        questions = [it for it in waits.questions if it.asked_of == caller.principal or caller.has(OPERATE)]
        return Call(
            **about,
            waiting_for=self._conversation.agenda.waits_for(use) if waits else None,
            approval=next(iter(approvals), None),
            question=None if approvals else next(iter(questions), None),  # a part carries one response
            asks=(*(it.id for it in approvals), *(it.id for it in questions)),
        )

    def _waits(self, use: ToolUse) -> Waits:
        if use.open_question is not None:
            return Waits(questions=[describe_question(use.open_question)])
        if (action := self._conversation.actions.open.get(use.ref)) is None:
            return use.waits
        if action.approval is not None and action.state is CallState.UNDECIDED:
            return Waits(approvals=[self._conversation.approvals.view(action.approval)])
        return Waits(in_doubt=action.doubt is not None)

    def _may_decide(self, approval: Approval) -> bool:
        caller = self._caller
        if approval.confirm:
            return caller.principal == approval.requester
        own = self._conversation.approvals.pending.get(approval.id)
        several = approval.approvers if approval.approvers > 1 else None
        of_a_sub_agent = Grant(scope=approval.scope, requester=approval.requester, approvers=several)
        try:
            check_approver(own.grant if own else of_a_sub_agent, caller)
        except Refusal:
            return False
        return caller.principal not in approval.approved_by


def _shown(output: Json) -> Json:
    output = without_files(output, [])
    written = dumps(output)
    if len(written) <= limits.SHOWN_VALUE_BYTES:
        return output
    return shorten(written.decode(), limits.SHOWN_VALUE_BYTES // 4)
