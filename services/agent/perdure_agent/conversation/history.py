"""What each event adds to a conversation's transcript. It is given an event after the agenda has absorbed it.

Nothing may come between a tool call and its result, so what arrives during a turn waits: a notice until the next model
call, and an added message until the turn is over.
"""

from collections.abc import Sequence
from datetime import datetime

from perdure_agent.conversation.agenda import Agenda
from perdure_agent.conversation.items import HistoryItem, blocks_of, notice_entry, result_block, sent_notice, shorten
from perdure_agent.conversation.message_checks import call_ids
from perdure_agent.conversation.transcript import Transcript
from perdure_agent.conversation.turn import KEPT_REPLIES, MAY_BE_OF_THE_HISTORY, Submission, ToolUse
from perdure_agent.models.blocks import Block, text_block, without_files
from perdure_shared.events import actions, common
from perdure_shared.events import conversations as events
from perdure_shared.events.event import Event
from perdure_shared.store.forgetting import Fingerprints
from perdure_shared.values.json import dumps

_SHOWN_CHARACTERS = 10_000


class History:
    def __init__(self, agenda: Agenda) -> None:
        self.transcript = Transcript()
        self.notices: list[HistoryItem] = []  # that came during a turn
        self.call_ids = Fingerprints()
        self._agenda = agenda
        self._held_back: list[HistoryItem] = []  # added during a turn
        self._prefix: object = None
        self._model: object = None

    def absorb(self, event: Event) -> None:
        if (handler := getattr(self, f"on_{event.TOPIC}", None)) is not None:
            handler(event)

    def add_notice(self, item: HistoryItem) -> None:
        items = self.notices if self._agenda.active_id else self.transcript.entries
        items.append(item)

    def _submission(self, event: events.TurnEvent | events.SubmissionEnded) -> Submission:
        return self._agenda.submissions[event.submission_id]

    def _note_prefix(self, submission: Submission) -> None:
        turn = submission.begun_turn
        model = (turn.model, turn.api)
        tools = (turn.settings.tools, turn.options.get("tools"))
        prefix = model, turn.settings.instructions, tools, turn.output_mode, submission.schema
        if model != self._model:
            self._model = model
            self.transcript.model_changed()
        if prefix != self._prefix:
            self._prefix = prefix
            self.transcript.prefix_changed()

    def _add_result(self, submission: Submission, block: Block, at: datetime) -> None:
        limit = submission.begun_turn.settings.tool_result_limit
        self.transcript.entries.append(HistoryItem("user", [block], "tool", at, submission.id, limit))

    def _let_in_what_waited(self, event: Event) -> None:
        self.on_admitted(event)
        self.transcript.entries += self._held_back
        self._held_back = []

    # Events

    def on_submitted(self, event: events.Submitted) -> None:
        self.call_ids.update(call_ids(event.messages))

    def on_turn_started(self, event: events.TurnStarted) -> None:
        submission = self._submission(event)
        assert submission.submitted is not None
        self._note_prefix(submission)
        input = [
            HistoryItem(message.role, blocks_of(message), "submission", event.timestamp, submission.id, index=index)
            for index, message in enumerate(submission.submitted.messages, len(self.transcript.entries))
        ]
        self.transcript.inputs[submission.id] = input
        self.transcript.entries += input

    def on_replied(self, event: events.Replied) -> None:
        if event.stop_reason in KEPT_REPLIES:
            turn = self._submission(event).begun_turn
            self.call_ids.update(call.id for call in turn.calls)
            reply = HistoryItem("assistant", event.content, "model", event.timestamp, event.submission_id, api=turn.api)
            reply.is_verbatim = bool(event.verbatim)
            reply.is_paused = event.stop_reason == "pause_turn"
            self.transcript.add_reply(reply, event.context_tokens or event.usage.total_tokens)

    def on_withheld(self, event: events.Withheld) -> None:
        self.transcript.begin_trial(event)

    def on_adjusted(self, event: events.Adjusted) -> None:
        self._note_prefix(self._submission(event))

    def on_nudged(self, event: events.Nudged) -> None:
        nudge = HistoryItem("user", [text_block(event.text)], "runtime", event.timestamp, event.submission_id)
        self.transcript.entries.append(nudge)

    def on_tool_returned(self, event: events.ToolReturned) -> None:
        submission = self._submission(event)
        call = submission.begun_turn.call(event.call_id)
        if not call.deferred:
            self._add_result(submission, result_block(event.call_id, event.output, event.error), event.timestamp)
        elif call.action is None:
            self._tell_of_result(submission, call, event)

    def _tell_of_result(self, submission: Submission, call: ToolUse, event: events.ToolReturned) -> None:
        """Of a question or a sub-agent. The call is quoted, since a summary may have taken its place."""
        at = event.timestamp
        limit = submission.begun_turn.settings.tool_result_limit
        files: list[Block] = []
        output = shorten(dumps(without_files(event.output, files)).decode(), limit)
        closed = call.question_closed
        answerer = closed.by if isinstance(closed, events.QuestionAnswered) else None
        is_the_users_own = answerer is not None and answerer == submission.principal
        if event.error is not None:
            outcome = f"failed: {event.error}"
        elif is_the_users_own:
            outcome = "has its answer, which the user gives next."
        elif answerer:
            outcome = f"has its answer, from {answerer}: {output}"
        else:
            outcome = f"has its answer: {output}"
        asked = shorten(dumps(call.input).decode(), _SHOWN_CHARACTERS)
        text = f"The call {call.id} of {call.name} with {asked} {outcome}"
        told = [notice_entry(text, f"tool {call.name}", "tool", at, submission.id)]
        if is_the_users_own:  # a notice would say that they are not the user's words
            told.append(HistoryItem("user", [text_block(output)], "tool", at, submission.id))
        told[-1].content += files
        for item in told:
            self.add_notice(item)

    def on_action_changed(self, event: actions.ActionChanged) -> None:
        text = f"{event.by} changed the input of a call of {event.action} to {dumps(event.input).decode()}"
        self._tell_of_action(event.action, text, event.timestamp, event.submission_id)

    def on_spent(self, event: common.Spent) -> None:
        for it in event.actions or ():
            what = f"{it.action} with {dumps(it.input).decode()}: {dumps(without_files(it.output, [])).decode()}"
            text = f"A sub-agent that was cancelled had carried out {what}"
            self._tell_of_action(it.action, text, event.timestamp, event.submission_id)

    def on_action_ended(self, event: actions.ActionEvent) -> None:
        """A notice gives the outcome if the call's own place in the history has passed."""
        submission = self._agenda.maker_of(event.ref)
        action = self._agenda.actions.by_ref[event.ref]
        assert submission is not None
        call = submission.call_by_ref(event.ref)
        request = action.request
        if call.result is None and not isinstance(event, actions.ActionCorrected):
            return
        output, error = action.outcome
        files: list[Block] = []
        output = without_files(output, files)
        outcome = f"was not carried out: {error}" if error else f"is done: {dumps(output).decode()}"
        decision = action.decision
        approver = f", approved by {' and '.join(decision.approvers)}," if isinstance(decision, common.Approved) else ""
        text = f"The call {call.id} of {request.action} with {dumps(request.input).decode()}{approver} {outcome}"
        self._tell_of_action(request.action, text, event.timestamp, submission.id, files)

    on_action_corrected = on_action_ended

    def _tell_of_action(
        self, action: str, text: str, at: datetime, submission_id: str | None, files: Sequence[Block] = ()
    ) -> None:
        notice = notice_entry(shorten(text, _SHOWN_CHARACTERS), f"action {action}", "action", at, submission_id)
        notice.content += files
        self.add_notice(notice)

    def on_noticed(self, event: common.Noticed) -> None:
        self.add_notice(sent_notice(event.text, event.source, event.sent_by, event.inform_model, event.timestamp))

    def on_admitted(self, event: Event) -> None:
        self.transcript.entries += self.notices
        self.notices = []

    def on_parked(self, event: events.Parked) -> None:
        submission = self._submission(event)
        for call in submission.begun_turn.open_calls:
            waits_for = self._agenda.waits_for(call)
            message = f"{waits_for}. Do not call it again: a notice will give its outcome."
            pending = result_block(call.id, {"status": "pending", "message": message}, None)
            self._add_result(submission, pending, event.timestamp)
        self._let_in_what_waited(event)

    def on_turn_resumed(self, event: events.TurnResumed) -> None:
        self._note_prefix(self._submission(event))
        text = "What was pending has ended, as reported above. Carry on with the request that it was for."
        self.transcript.entries.append(notice_entry(text, "runtime", "runtime", event.timestamp, event.submission_id))

    def on_compacted(self, event: events.Compacted) -> None:
        transcript = self.transcript
        if event.summary is not None:
            input = transcript.inputs[event.submission_id]
            is_covered = input[-1] not in transcript.entries[event.upto :]
            transcript.compact(event.summary, event.upto, kept=input if is_covered else [])

    def on_completed(self, event: events.SubmissionEnded) -> None:
        self.transcript.inputs.pop(event.submission_id, None)
        if any(trial.submission_id == event.submission_id for trial in self.transcript.trials):
            self.transcript.end_trials()
        if self._agenda.active_id is None:
            self.transcript.keep_the_summary()
            self._let_in_what_waited(event)

    on_aborted = on_skipped = on_completed

    def on_errored(self, event: events.Errored) -> None:
        transcript = self.transcript
        code = event.error and event.error.code
        if (input := transcript.inputs.get(event.submission_id)) is not None:
            is_explained = code == "invalid_request" and not transcript.trials  # as the provider named the cause
            if code in MAY_BE_OF_THE_HISTORY and not is_explained:
                transcript.failed_turns += 1
            if event.input_only and code == "context_overflow" and input[0].index >= transcript.accepted:
                transcript.undo_the_summary()
            if event.withdrawn:
                transcript.withdraw(input, others_too=not event.input_only, results_too=code == "refusal")
        self.on_completed(event)

    def on_messages_added(self, event: events.MessagesAdded) -> None:
        self.call_ids.update(call_ids(event.messages))
        items = self._held_back if self._agenda.active_id else self.transcript.entries
        items += [HistoryItem(message.role, blocks_of(message), "added", event.timestamp) for message in event.messages]

    def on_cleared(self, event: events.Cleared) -> None:
        self.transcript = Transcript()
