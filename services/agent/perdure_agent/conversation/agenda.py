"""The work of a conversation: its submissions, their actions, and the hooks that it owes. Its words are in history.py.

One turn runs at a time, in log order. This is all that the planner looks at, and it is cheap to copy. So the planner
can try its own events on a draft, see what follows from them, and put all of that into one commit.
"""

import copy
from collections import ChainMap, deque
from collections.abc import MutableMapping
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from perdure_agent.conversation.turn import KEPT_REPLIES, Submission, ToolUse, Turn, TurnState, TurnStep
from perdure_shared.actions.call import CallState, Requester
from perdure_shared.actions.calls import ActionCalls
from perdure_shared.domain import usage
from perdure_shared.domain.address import Address
from perdure_shared.errors import Failure
from perdure_shared.events import actions, common
from perdure_shared.events import conversations as events
from perdure_shared.events.event import Event
from perdure_shared.events.tickets import LimitWanted, TicketEvent
from perdure_shared.store.tickets import Ticket, Tickets
from perdure_shared.values.json import Json, digest
from perdure_shared.wire.commands import SubmissionState

_POSTPONED_FOR = {
    "scopes": "the app's scopes function fails, and is tried again",
    "budget": "other model calls have reserved all that is left of a budget",
}


class OwedHook(NamedTuple):
    name: str
    about: events.ReportReceived | str  # or the id of a submission
    state: dict[str, Json]


def _withdrawn(asked: events.QuestionAsked, reason: str) -> Event:
    about = {"submission_id": asked.submission_id, "ref": asked.ref, "question": asked.question}
    return events.QuestionWithdrawn(**about, reason=reason)


class Agenda:
    def __init__(self, address: Address) -> None:
        self.address = address
        self.submissions: MutableMapping[str, Submission] = {}
        self.makers: MutableMapping[str, str] = {}  # for the ref of each tool call, its submission
        self.questions: dict[str, events.QuestionAsked] = {}  # the open ones, by ref
        self.pending: dict[str, None] = {}
        self.parked: dict[str, None] = {}
        self.active_id: str | None = None
        self.actions = ActionCalls()
        self.tickets = Tickets(address)
        self.owed_hooks: deque[OwedHook] = deque()
        self.settings: events.TurnSettings | None = None
        self.spend: usage.Spend = {}
        self.state: dict[str, Json] = {}  # that runs have reported
        self.trace: str | None = None  # of the commit that is being absorbed

    def draft(self) -> "Agenda":
        """It costs no more for all that has ended."""
        draft = copy.copy(self)
        draft.submissions = ChainMap({}, self.submissions)
        draft.makers = ChainMap({}, self.makers)
        draft.pending = dict(self.pending)
        draft.parked = dict(self.parked)
        draft.actions = self.actions.draft()
        draft.owed_hooks = self.owed_hooks.copy()
        draft.tickets = self.tickets.draft()
        draft.questions = dict(self.questions)
        return draft

    @property
    def active(self) -> Submission | None:
        return None if self.active_id is None else self.submissions[self.active_id]

    @property
    def is_empty(self) -> bool:
        has_turns = self.active_id or self.pending or self.parked
        return not (has_turns or self.actions.open or self.owed_hooks or self.tickets.open)

    @property
    def begun(self) -> list[Submission]:
        return [self.submissions[id] for id in (*self.parked, self.active_id) if id is not None]

    def maker_of(self, ref: str) -> Submission | None:
        return self.submissions[self.makers[ref]] if ref in self.makers else None

    # What is next

    def next_up(self, now: datetime) -> Submission | None:
        """The submission whose turn there is work on."""
        if (active := self.active) is None:
            return self._next_in_line(now)
        is_held_up = active.begun_turn.is_blocked(now) or active.is_postponed(now) or self.queued_for(active)
        return None if is_held_up else active

    def queued_for(self, submission: Submission) -> list[Ticket]:
        """The tickets with which its turn stands in line for limits. Empty if the turn has anything else to do."""
        if not self.tickets.open or submission.turn is None:
            return []
        calls = [call for call in submission.turn.open_calls if not call.is_elsewhere]
        if calls:
            tickets = [self.tickets.latest("tool", call.ref) for call in calls]
        else:
            tickets = [self.tickets.latest("model", submission.id)]
        queued = [ticket for ticket in tickets if ticket is not None and not ticket.is_granted]
        return queued if len(queued) == len(tickets) else []

    def _next_in_line(self, now: datetime) -> Submission | None:
        ready = (id for id in self.parked if not self.submissions[id].begun_turn.open_calls)
        first = next(ready, None) or next(iter(self.pending), None)
        if first is None or self.submissions[first].is_postponed(now):
            return None
        return self.submissions[first]

    def should_park(self, now: datetime) -> bool:
        """A turn that waits only on actions and people gives way to one that can run."""
        active = self.active
        if active is None or active.state is not TurnState.CALLING or self._next_in_line(now) is None:
            return False
        return all(self._is_asleep(call, now) for call in active.begun_turn.open_calls)

    def _is_asleep(self, call: ToolUse, now: datetime) -> bool:
        if call.action == "open":
            return self.actions.open[call.ref].is_asleep(now)
        return call.open_question is not None or bool(call.waits)

    def waits_for(self, call: ToolUse) -> str:
        if call.action is not None:
            return self.actions.by_ref[call.ref].waits_for
        if call.question is not None:
            return f"{call.name} waits for an answer"
        return f"{call.name} is with a sub-agent" + (", which waits for a person" if call.waits else "")

    def expired_questions(self, now: datetime) -> list[Event]:
        expired = [it for it in self.questions.values() if it.expires_at is not None and it.expires_at <= now]
        return [_withdrawn(it, "no answer came in time") for it in expired]

    def results_for_parked(self) -> list[tuple[ToolUse, events.ToolReturned]]:
        """Of questions and sub-agents. An action's needs no event of its own."""
        found = []
        for submission in map(self.submissions.__getitem__, self.parked):
            for call in submission.begun_turn.open_calls:
                if (result := self.result_from_elsewhere(submission, call)) is not None:
                    found.append((call, result))
        return found

    def has_work(self, now: datetime) -> bool:
        if self.next_up(now) or self.owed_hooks or self.actions.awake(now) or self.should_park(now):
            return True
        return bool(self.expired_questions(now) or self.results_for_parked())

    def next_due(self, now: datetime) -> datetime | None:
        times = self.actions.due_times() + [it.expires_at for it in self.questions.values() if it.expires_at]
        for id in filter(None, [self.active_id, next(iter(self.pending), None)]):
            submission = self.submissions[id]
            if submission.postponed is not None:
                times.append(submission.postponed.until)
            if submission.turn is not None and submission.turn.retry_at is not None:
                times.append(submission.turn.retry_at)
        return min((time for time in times if time > now), default=None)

    def status_of(self, submission: Submission, now: datetime) -> SubmissionState:
        if submission.end is not None:
            return submission.end.TOPIC  # type: ignore[return-value]
        if submission.turn is None:
            return "pending"
        return "waiting" if self.waiting_for(submission, now) else "running"

    def waiting_for(self, submission: Submission, now: datetime) -> list[str]:
        turn = submission.turn
        if submission.end is not None:
            return []
        if submission.postponed is not None and submission.is_postponed(now):
            return [_POSTPONED_FOR[submission.postponed.on]]
        if turn is not None and turn.is_parked and not turn.open_calls:
            return ["what it waited for has ended, and it goes on after the turn that is under way"]
        if (queued := self.queued_for(submission)) and all(ticket.has_to_wait for ticket in queued):
            names = {call.ref: call.name for call in submission.begun_turn.calls}
            return [f"{names.get(ticket.wanted.of, 'the model call')} {ticket.waits_for}" for ticket in queued]
        if turn is None or not turn.is_blocked(now):
            return []
        if any(call.action is not None and not self._is_asleep(call, now) for call in turn.open_calls):
            return []
        reasons = [self.waits_for(call) for call in turn.open_calls]
        return reasons or [f"the model is tried again at {turn.retry_at:%Y-%m-%dT%H:%M:%SZ}"]

    # Ending a turn

    def end(
        self, submission: Submission, kind: type[events.SubmissionEnded], error: Failure | None = None, **more: Json
    ) -> list[Event]:
        """Every open call gets a result that says what became of it, so that the history stays valid."""
        closing: list[Event] = []
        for call in submission.open_calls:
            closing += self._cut_short(submission, call, f"the turn was {kind.TOPIC}")
        return [*closing, submission.ended(kind, error, **more)]

    def result_from_elsewhere(self, submission: Submission, call: ToolUse) -> events.ToolReturned | None:
        """Of a sub-agent or a person that has answered, or an action that has ended."""
        if call.answer is not None:
            return submission.returned(call, call.answer.output, call.answer.error)
        if isinstance(closed := call.question_closed, events.QuestionAnswered):
            return submission.returned(call, closed.answer)
        if isinstance(closed, events.QuestionWithdrawn):
            return submission.returned(call, error=Failure(code="unanswered", message=closed.reason))
        if call.action == "ended":
            return submission.returned(call, *self.actions.by_ref[call.ref].outcome)
        return None

    def _cut_short(self, submission: Submission, call: ToolUse, why: str) -> list[Event]:
        def returned(code: str, message: str) -> Event:
            return submission.returned(call, error=Failure(code=code, message=message))

        if (result := self.result_from_elsewhere(submission, call)) is not None:
            return [result]
        if call.action == "open":
            action = self.actions.open[call.ref]
            if action.state is CallState.BEGUN:
                return [returned("in_progress", f"{why} after this had begun; a notice will give its outcome")]
            ending = action.cut_short(why)
            return ending if call.deferred else [*ending, returned("cancelled", f"{why}, so nothing was done")]
        message = f"{why} before this call returned"
        if call.question is not None:
            return [_withdrawn(call.question, why), returned("cancelled", message)]
        if call.asked is not None:
            recalled = common.Recalled(ref=call.ref, to=call.asked, reason=why)
            return [recalled, returned("cancelled", f"{message}; a notice will tell of any action that it took")]
        if call.began:
            return [returned("in_doubt", f"{message}: whether it took effect is unknown")]
        return [returned("cancelled", message)]

    # Events

    def absorb(self, event: Event) -> None:
        if (handler := getattr(self, f"on_{event.TOPIC}", None)) is not None:
            handler(event)

    def _change(self, id: str, **changes: Json) -> Submission:
        changed = self.submissions[id] = self.submissions[id].changed(**changes)
        return changed

    def _change_call(self, ref: str, **changes: Json) -> Submission:
        submission = self.submissions[self.makers[ref]]
        call = replace(submission.call_by_ref(ref), **changes)
        return self._change(submission.id, turn=submission.begun_turn.with_calls(call))

    def _count(self, id: str, spend: usage.Spend | None, settled: Json = None) -> Submission:
        submission = self.submissions[id]
        self.spend = usage.combine(self.spend, spend)
        all_settled = (*submission.settled, *(settled or ()))
        return self._change(id, spend=usage.combine(submission.spend, spend), settled=all_settled)

    def _move_turn(self, event: events.TurnEvent) -> None:
        self._change(event.submission_id, turn=self.submissions[event.submission_id].begun_turn.after(event))

    on_adjusted = on_withheld = on_nudged = on_tool_began = on_tool_returned = _move_turn

    def on_submitted(self, event: events.Submitted) -> None:
        self.submissions[event.submission_id] = Submission(event.submission_id, event, self.trace)
        self.pending[event.submission_id] = None

    def on_configured(self, event: events.Configured) -> None:
        self.settings = event.settings

    def on_turn_started(self, event: events.TurnStarted) -> None:
        assert self.settings is not None
        del self.pending[event.submission_id]
        self.active_id = event.submission_id
        settings = self.settings
        turn = Turn(event, settings, settings.model, event.output_mode, settings.api, settings.options)
        self._change(event.submission_id, turn=turn, postponed=None)

    def on_replied(self, event: events.Replied) -> None:
        submission = self._count(event.submission_id, {event.model: event.usage})
        turn, calls = submission.begun_turn, []
        number = len(turn.steps) + 1
        for block in event.content:
            if block["type"] == "tool_use" and event.stop_reason in KEPT_REPLIES:
                ref = f"_{digest(self.address.key, submission.id, number, block['id'])}"
                calls.append(ToolUse(block["id"], block["name"], block["input"], ref))
                self.makers[ref] = submission.id
        places = {name: place for place, call in enumerate(calls) for name in (call.id, call.ref)}
        step = TurnStep(number, event.content, event.stop_reason, event.usage, tuple(calls), places)
        self._change(submission.id, turn=turn.with_reply(step, (submission.spend, self.spend), event.carried))

    def on_model_failed(self, event: events.ModelFailed | events.Compacted) -> None:
        if event.usage is not None:
            self._count(event.submission_id, {event.model: event.usage})
        self._move_turn(event)

    on_compacted = on_model_failed

    def on_postponed(self, event: events.Postponed) -> None:
        count = self.submissions[event.submission_id].postponements + 1
        if self._change(event.submission_id, postponed=event, postponements=count).turn is not None:
            self._move_turn(event)

    def on_taken_over(self, event: Event) -> None:
        if (active := self.active) is not None:
            self._change(active.id, turn=active.begun_turn.after(event))

    on_handed_back = on_taken_over

    def on_parked(self, event: events.Parked) -> None:
        self._move_turn(event)
        self.parked[event.submission_id] = None
        self.active_id = None

    def on_turn_resumed(self, event: events.TurnResumed) -> None:
        self._move_turn(event)
        del self.parked[event.submission_id]
        self.active_id = event.submission_id

    def on_asked(self, event: common.Asked) -> None:
        if event.awaited:
            self._change_call(event.ref, asked=event.to)
        elif self.active_id is not None:
            self._change(self.active_id, has_started_runs=True)

    def on_answered(self, event: common.Answered) -> None:
        self._count(self._change_call(event.ref, answer=event).id, event.usage, event.actions)

    def on_waits_heard(self, event: common.WaitsHeard) -> None:
        self._change_call(event.ref, heard=event)

    def on_waits_told(self, event: common.WaitsTold) -> None:
        self._change(event.submission_id or "", waits_told=event.waits)

    def on_question_asked(self, event: events.QuestionAsked) -> None:
        self._change_call(event.ref, question=event)
        self.questions[event.ref] = event

    def on_question_answered(self, event: events.QuestionClosed) -> None:
        self._change_call(event.ref, question_closed=event)
        del self.questions[event.ref]

    on_question_withdrawn = on_question_answered

    def on_spent(self, event: common.Spent) -> None:
        self._count(event.submission_id or "", event.usage, event.actions)

    def on_action_requested(self, event: actions.ActionRequested) -> None:
        it = self._change_call(event.ref, action="open")
        lineage = it.lineage
        self.actions.add(
            event, Requester(self.address, it.principal, lineage.via, it.scope_limit, self.trace, lineage.priority)
        )

    def _move_ticket(self, event: TicketEvent) -> None:
        self.actions.follow(self.tickets.absorb(event), self.tickets)

    on_limit_waits = on_limit_woken = on_limit_granted = on_limit_left = _move_ticket

    def on_limit_wanted(self, event: LimitWanted) -> None:
        self._move_ticket(event)
        if event.use == "model":  # its last step has been reviewed, and is not again
            self._change(event.of, turn=replace(self.submissions[event.of].begun_turn, needs_reply=True))

    def _move_action(self, event: Event) -> None:
        self.actions.absorb(event)

    on_approval_requested = on_approved = on_rejected = on_approval_withdrawn = _move_action
    on_action_changed = on_action_began = on_action_waits = on_action_woken = on_action_in_doubt = _move_action

    def on_action_corrected(self, event: actions.ActionEvent) -> None:
        was_settled = self.actions.by_ref[event.ref].settled is not None
        self.actions.absorb(event)
        if not was_settled and (settled := self.actions.by_ref[event.ref].settled) is not None:
            self._count(self.makers[event.ref], None, [settled])

    def on_action_ended(self, event: actions.ActionEnded) -> None:
        self.on_action_corrected(event)
        submission = self._change_call(event.ref, action="ended")
        call = submission.call_by_ref(event.ref)
        if call.deferred and call.result is None:
            self._change_call(event.ref, result=self.result_from_elsewhere(submission, call))

    def on_completed(self, event: events.SubmissionEnded) -> None:
        id = event.submission_id
        self.submissions.setdefault(id, Submission(id, None))
        turn = self._change(id, end=event).turn
        self.pending.pop(id, None)
        self.parked.pop(id, None)
        if id == self.active_id:
            self.active_id = None
        if turn is None:
            return
        for call in turn.calls:
            self.actions.recall(call.ref)
        if turn.started.end_hook:
            self.owed_hooks.append(OwedHook("on_turn_end", id, self.state))

    on_aborted = on_skipped = on_errored = on_completed

    def on_notified(self, event: events.Notified) -> None:
        self._change(event.submission_id, notified=True)

    def on_hook_ran(self, event: events.HookRan) -> None:
        self.owed_hooks.popleft()
