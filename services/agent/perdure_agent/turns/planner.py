"""What to do next about a conversation: its owed hooks, its actions, and the one turn that is up. No I/O.

The planner tries each event on a draft of the agenda and goes on from there, until all that is left is to run effects
or to wait. So a turn starts in the commit of its submission and ends in that of its last reply, unless a hook must run
in between.
"""

from collections.abc import Container, Sequence
from datetime import datetime, timedelta
from itertools import takewhile
from typing import Any

from perdure_agent import hooks
from perdure_agent.conversation.conversation import Conversation
from perdure_agent.conversation.turn import Submission, ToolUse, TurnState
from perdure_agent.conversation.withholding import Suspects
from perdure_agent.models.failures import is_of_the_settings
from perdure_agent.turns import follow_up
from perdure_agent.turns import hook_effects as effects
from perdure_agent.turns.answers import Answers
from perdure_agent.turns.connected import ConnectedAgent
from perdure_agent.turns.hook_effects import FLUSH, OWED, TURN
from perdure_agent.turns.model_effect import CallModel, CheckAnswers
from perdure_agent.turns.tool_effect import Cleared, RunTool
from perdure_agent.turns.work import TurnWork
from perdure_shared import limits
from perdure_shared.actions.action import Action
from perdure_shared.actions.call import CallState
from perdure_shared.actions.effects import slot_of
from perdure_shared.actions.planner import plan_calls, put_off
from perdure_shared.admission.planner import Admissions
from perdure_shared.admission.work import Place
from perdure_shared.domain.people import Waits
from perdure_shared.domain.shapes import SettledAction
from perdure_shared.engine import waits
from perdure_shared.engine.plan import Effect, Plan, Results
from perdure_shared.errors import Failure, Refusal
from perdure_shared.events import actions
from perdure_shared.events import conversations as events
from perdure_shared.events.event import Event
from perdure_shared.events.tickets import OF_A_CALL, Use
from perdure_shared.store.tickets import Ticket
from perdure_shared.usercode.limit import Limit
from perdure_shared.usercode.tool import OUTPUT_TOOL, Tool

_ROUNDS = 16  # in one commit; the rest goes into the next
_GATHER_APPROVALS = timedelta(seconds=5)


class ConversationWork(TurnWork):
    def plan(self, results: Results, now: datetime) -> Plan:
        unsent = self.unsent
        admissions = Admissions(self.aggregate.tickets, results, now, self.lease.since, self.used)
        plan = Planner(self.aggregate, self.connected, results, now, unsent, self.answers, admissions).plan()
        if plan.rests and unsent and not (results.running or plan.effects):
            results.taken.clear()
            return Plan(effects=[effects.FlushStreams()])
        if any(waits.parent_of(it.reply_to) for it in self.aggregate.agenda.begun):
            waits.add_news(plan, lambda: self._news_of_waits(plan, now))
        return plan

    def _news_of_waits(self, plan: Plan, now: datetime) -> list[Event]:
        conversation, news = self.aggregate, []
        for it in conversation.agenda.begun:
            if (parent := waits.parent_of(it.reply_to)) is None:
                continue
            needs = conversation.waits_of(it)
            if (until := self._gathers_approvals_until(it, needs)) is not None and until > now:
                plan.due = min(plan.due or until, until)
            else:
                news += waits.news_for(parent, needs, it.waits_told, conversation.commits, it.id)
        return news

    def _gathers_approvals_until(self, submission: Submission, needs: Waits) -> datetime | None:
        """A chat's stream ends at the first approval that it hears of, so those of one reply are told together."""
        told = {it.id for it in submission.waits_told.approvals}
        untold = [it.requested_at for it in needs.approvals if it.id not in told]
        if untold and any(map(self._may_yet_ask, submission.open_calls)):
            return min(untold) + _GATHER_APPROVALS
        return None

    def _may_yet_ask(self, use: ToolUse) -> bool:
        if (call := self.aggregate.actions.open.get(use.ref)) is not None:
            return call.state is CallState.REQUESTED
        return use.action is None and use.name in self.connected.actions

    def give_up(self, failure: Failure, now: datetime) -> Plan:
        """One suspect at a time, since each commit gives the others a fresh start."""
        agenda = self.aggregate.agenda
        slot = self.aggregate.blocked_slot
        submission = agenda.next_up(now)
        awake = agenda.actions.awake(now)
        is_alone = submission is None and not awake
        if agenda.owed_hooks and (slot in (OWED, None) or is_alone):  # first, or it could outlive every pending turn
            return Plan([events.HookRan(hook=agenda.owed_hooks[0].name, error=failure)])
        blocking = [call for call in awake if slot_of(call.ref) == slot]
        if submission is not None and not blocking:
            return Plan(agenda.end(submission, events.Errored, failure))
        if awake:
            call = (blocking or awake)[0]
            if call.is_recalled:
                return Plan([put_off(call, now)])
            return Plan(agenda.end(agenda.submissions[agenda.makers[call.ref]], events.Errored, failure))
        if agenda.active is not None and agenda.queued_for(agenda.active):
            return Plan(agenda.end(agenda.active, events.Errored, failure))
        return Plan(due=now, rests=True) if agenda.tickets.open else self.plan(Results(), now)


def first_events(
    connected: ConnectedAgent, conversation: Conversation, decided: Sequence[Event], now: datetime
) -> list[Event]:
    """What the holder would commit first, up to the end of a call: a stream and a hook must be told of that."""
    results = Results()
    planner = Planner(
        conversation, connected, results, now, (), Answers(), Admissions(conversation.tickets, results, now)
    )
    planner.add(decided)
    planned = planner.plan().events[len(decided) :]
    return list(takewhile(lambda it: not isinstance(it, events.ToolReturned | actions.ActionEnded), planned))


class Planner:
    def __init__(
        self,
        conversation: Conversation,
        connected: ConnectedAgent,
        results: Results,
        now: datetime,
        unsent: Container[str],
        answers: Answers,
        admissions: Admissions,
    ) -> None:
        """`unsent` are the submissions whose streams have chunks that are not stored yet."""
        self._conversation = conversation
        self._agenda = conversation.agenda
        self._connected = connected
        self._hooks = connected.agent.hooks
        self._results = results
        self._now = now
        self._unsent = unsent
        self._answers = answers
        self._admissions = admissions
        self._plan = Plan()
        self._has_results_to_stream = False  # once they are committed

    def plan(self) -> Plan:
        plan = self._plan
        self.add(self._admissions.news())
        for _ in range(_ROUNDS):
            before = len(plan.events)
            self._plan_owed_hook()
            self._plan_actions()
            self._plan_answers()
            self._plan_turn()
            if len(plan.events) == before:
                break
        plan.due = self._agenda.next_due(self._now)
        plan.rests = not (plan.effects or self._has_results_to_stream or self._agenda.has_work(self._now))
        self._admissions.conclude(plan, self._limit_of)
        return plan

    def add(self, decided: Sequence[Event]) -> None:
        if decided and self._agenda is self._conversation.agenda:
            self._agenda = self._agenda.draft()
        for event in decided:
            self._agenda.absorb(event)
        self._plan.events += decided

    def _launch(self, effect: Effect[Any]) -> None:
        self._plan.effects.append(effect)
        self._results.running[effect.slot] = effect

    def _is_busy(self, slot: str) -> bool:
        return slot in self._results.running

    # Limits

    def _place(self, limit: Limit, use: Use, of: str, submission: Submission) -> Place | None:
        """If there is none yet, it is asked for."""
        self.add(self._admissions.want(limit, use, of, submission.principal, submission.lineage.priority))
        return self._admissions.place(limit, use, of)

    def _limit_of(self, ticket: Ticket) -> Limit | None:
        wanted, active = ticket.wanted, self._agenda.active
        if wanted.use in OF_A_CALL:
            return self._agenda.actions.limit_of(ticket, self._connected.actions, self._now)
        if active is None or active.is_postponed(self._now) or active.begun_turn.is_blocked(self._now):
            return None
        if wanted.use == "model":
            return self._connected.agent.limit if active.id == wanted.of and active.state is TurnState.ASKING else None
        call = next((call for call in active.begun_turn.open_calls if call.ref == wanted.of), None)
        tool = None if call is None else self._connected.tools.get(call.name)
        return None if tool is None or isinstance(tool, Action) else tool.limit

    # Owed hooks and actions

    def _plan_owed_hook(self) -> None:
        if (ran := self._results.take(OWED)) is not None:
            self.add([ran])
        if self._agenda.owed_hooks and not self._is_busy(OWED):
            self._launch(effects.RunOwedHook(self._agenda.owed_hooks[0]))

    def _plan_actions(self) -> None:
        if not self._agenda.actions.open:
            return
        calls = self._agenda.actions.awake(self._now)
        plan = plan_calls(calls, self._connected.actions, self._results, self._admissions, self._now)
        for effect in plan.effects:
            self._launch(effect)
        for event in plan.events:
            if isinstance(event, actions.ActionEnded):
                self._end_action(event)
            else:
                self.add([event])

    def _end_action(self, ended: actions.ActionEnded) -> None:
        submission = self._agenda.submissions[self._agenda.makers[ended.ref]]
        request = self._agenda.actions.open[ended.ref].request
        parent = submission.reply_to
        is_news = submission.end is not None and not (ended.error or ended.repeat)
        if is_news and parent is not None and parent.kind == "agent":  # the turn's own end could not tell of it
            settled = SettledAction(action=request.action, input=request.input, output=ended.output)
            ended = ended.model_copy(update={"reply_to": parent, "settled": settled})
        self.add([ended])
        if submission.call_by_ref(ended.ref).deferred and "after_tool_call" in self._hooks:
            self._launch(effects.AfterToolCall(submission.id, ended.ref))

    def _plan_answers(self) -> None:
        self.add(self._agenda.expired_questions(self._now))
        for call, result in self._agenda.results_for_parked():
            self._add_result(result, call)

    def _add_result(self, result: events.ToolReturned, call: ToolUse) -> None:
        self.add([result])
        if call.name != OUTPUT_TOOL:
            self._has_results_to_stream = True
            if "after_tool_call" in self._hooks:
                self._launch(effects.AfterToolCall(result.submission_id, call.ref))

    # The turn

    def _plan_turn(self) -> None:
        effect = self._results.effect_in(TURN)
        if self._is_busy(TURN) or self._is_busy(FLUSH):
            return
        if isinstance(effect, effects.TurnEffect):
            return self._follow(self._agenda.submissions[effect.submission_id], effect, self._results.take(TURN))
        if (active := self._agenda.active) is not None and self._agenda.should_park(self._now):
            if not any(self._is_busy(it.ref) or self._is_busy(slot_of(it.ref)) for it in active.begun_turn.calls):
                self.add([events.Parked(submission_id=active.id)])
        elif (submission := self._agenda.next_up(self._now)) is not None:
            self._advance(submission)

    def _advance(self, submission: Submission) -> None:
        match submission.state:
            case TurnState.PENDING:
                self._open(submission)
            case TurnState.PARKED:
                self.add([events.TurnResumed(submission_id=submission.id)])
            case TurnState.ASKING:
                self._ask(submission)
            case TurnState.CALLING | TurnState.REVIEWING if self._has_unchecked_answers(submission):
                self._launch(CheckAnswers(submission.id))
            case TurnState.CALLING:
                self._plan_tool_calls(submission)
            case TurnState.REVIEWING:
                self._review(submission)

    def _has_unchecked_answers(self, submission: Submission) -> bool:
        return submission.steps[-1].is_kept and submission.schema is not None and self._answers.of(submission) is None

    def _after_step(self, submission: Submission, stop: str | None) -> list[Event]:
        turn = submission.begun_turn
        if turn.steps[-1].stop_reason == "refusal" and len(turn.steps) < turn.settings.max_steps:
            withheld = Suspects(self._conversation.transcript, submission.id).after_refusal()
            if withheld is not None:
                return [withheld]
        return follow_up.after_step(self._agenda, submission, stop, self._answers.of(submission))

    def _follow(self, submission: Submission, effect: effects.TurnEffect, result: object) -> None:
        match result:
            case effects.Opened(config, scopes):
                self._start(submission, config, scopes)
            case effects.Unauthorized(reason):
                self.add([actions.Denied(submission_id=submission.id)])
                self._fail(submission, Failure(code="forbidden", message=reason))
            case effects.Reviewed(stop):
                self._conclude(submission, self._after_step(submission, stop), after_a_hook=True)
            case follow_up.FailedCall():
                self._record_failure(submission, result)
            case effects.TurnFailed(error, is_of_a_hook):
                if isinstance(effect, CallModel) and effect.cost:
                    self.add([submission.spent(effect.cost)])
                has_no_reply = submission.turn is not None and not submission.turn.steps
                self._fail(submission, error, withdrawn=is_of_a_hook and has_no_reply)
            case Event():
                self.add([result])

    def _fail(self, submission: Submission, error: Failure, **flags: bool) -> None:
        current = self._agenda.submissions[submission.id]
        raised = {name: True for name, is_set in flags.items() if is_set}
        self.add(self._agenda.end(current, events.Errored, error, **raised))

    def _end_must_wait(self, submission: Submission) -> bool:
        """Whether it has chunks that are not stored yet. If so, this has them flushed."""
        if submission.id not in self._unsent and not self._has_results_to_stream:
            return False
        self._launch(effects.FlushStreams())
        return True

    def _open(self, submission: Submission) -> None:
        """A commit is in the trace of one submission, so the next turn starts in a commit of its own."""
        has_ended_one = any(isinstance(event, events.SubmissionEnded) for event in self._plan.events)
        if self._results.is_shutting_down or has_ended_one:
            return
        if "authorize_turn" in self._hooks or "before_turn" in self._hooks:
            self._launch(effects.OpenTurn(submission.id))
        else:
            self._start(submission, hooks.TurnConfig(), submission.scope_limit)

    def _start(self, submission: Submission, config: hooks.TurnConfig, scopes: list[str] | None) -> None:
        try:
            starting = self._connected.start_turn(submission, self._agenda.settings, config, scopes)
        except Refusal as refusal:
            return self._fail(submission, Failure(code=refusal.code, message=refusal.message))
        self.add(starting)

    def _ask(self, submission: Submission, *, after_a_hook: bool = False) -> None:
        for budget in self._connected.budgets_left(submission, self._agenda.spend):
            if objection := budget.objection(submission.begun_turn.model):
                return None if self._end_must_wait(submission) else self._fail(submission, objection)
        limit, place = self._connected.agent.limit, None
        if limit is not None and (place := self._place(limit, "model", submission.id, submission)) is None:
            return None
        if "before_step" not in self._hooks:  # otherwise those that come during the hook are admitted with them
            self.add(self._conversation.admit_notices(submission))
        return self._launch(CallModel(submission.id, after_a_hook, place))

    def _record_failure(self, submission: Submission, failed: follow_up.FailedCall) -> None:
        model, fallback = self._connected.fallback, None
        if model is not None and not submission.begun_turn.fell_back:
            fallback = self._connected.change_to(model, submission)
        recorded, fatal = follow_up.after_failure(submission, failed, self._now, fallback)
        self.add(recorded)
        if fatal is None:
            return
        # Input that the provider cannot read would fail every later turn too. Trials have cleared the rest.
        is_withdrawn = fatal.code in ("invalid_request", "context_overflow") and not is_of_the_settings(failed.error)
        self._fail(submission, fatal, withdrawn=is_withdrawn, input_only=is_withdrawn)

    def _review(self, submission: Submission) -> None:
        turn = submission.begun_turn
        if any(self._is_busy(call.ref) for call in turn.calls):  # `after_tool_call` comes first
            return
        has_functions = any(not isinstance(it, hooks.NamedCondition) for it in self._connected.agent.stop_when)
        if "after_step" in self._hooks or (turn.calls and (has_functions or turn.started.hook_code)):
            return self._launch(effects.ReviewStep(submission.id))
        stop = "stop_condition" if turn.calls and hooks.meets_a_named_condition(turn) else None
        decided = self._after_step(submission, stop)
        ends = bool(decided) and isinstance(decided[-1], events.SubmissionEnded)
        if not (ends and self._end_must_wait(submission)):
            self._conclude(submission, decided)

    def _conclude(self, submission: Submission, decided: list[Event], *, after_a_hook: bool = False) -> None:
        if decided:
            self.add(decided)
        else:
            self._ask(submission, after_a_hook=after_a_hook)

    # Tool calls

    def _plan_tool_calls(self, submission: Submission) -> None:
        calls = submission.begun_turn.calls
        room = limits.TOOLS_AT_ONCE - sum(self._results.effect_in(call.ref) is not None for call in calls)
        for call in calls:
            if call.result is not None or call.is_elsewhere or self._is_busy(call.ref):
                continue
            if self._results.effect_in(call.ref) is not None:
                room += 1
            elif room <= 0:
                continue
            self._plan_tool_call(submission, call)
            if self._is_busy(call.ref):
                room -= 1

    def _plan_tool_call(self, submission: Submission, call: ToolUse) -> None:
        effect = self._results.effect_in(call.ref)
        result = self._results.take(call.ref) or self._result_without_running(submission, call)
        if isinstance(result, events.ToolReturned):
            self._add_result(result, call)
        elif isinstance(result, Event):
            self.add([result])
        elif isinstance(result, Cleared) and isinstance(effect, RunTool) and not self._results.is_shutting_down:
            self.add([events.ToolBegan(submission_id=submission.id, call_id=call.id)])
            self._launch(RunTool(submission.id, call, effect.tool, result))
        else:
            self._run_tool(submission, call, self._connected.tools[call.name])

    def _run_tool(self, submission: Submission, call: ToolUse, tool: Tool) -> None:
        """An action takes its place later, for its attempt."""
        if tool.limit is None or isinstance(tool, Action):
            self._launch(RunTool(submission.id, call, tool))
        elif (place := self._place(tool.limit, "tool", call.ref, submission)) is not None:
            self._launch(RunTool(submission.id, call, tool, place=place))

    def _result_without_running(self, submission: Submission, call: ToolUse) -> events.ToolReturned | None:
        def refused(code: str, message: str) -> events.ToolReturned:
            return submission.returned(call, error=Failure(code=code, message=message))

        turn = submission.begun_turn
        if call.name == OUTPUT_TOOL and turn.output_mode == "tool":
            checked = self._answers.of(submission)
            assert checked is not None
            return follow_up.output_call_result(submission, call, checked.problems[call.id])
        if (result := self._agenda.result_from_elsewhere(submission, call)) is not None:
            return result
        if call.began:
            return refused("in_doubt", "the call was cut off, and was not repeated: whether it took effect is unknown")
        if turn.stopping or turn.steps[-1].stop_reason != "tool_use":
            return refused("not_run", "the turn is stopping, so this call was not run")
        offered = [tool["name"] for tool in turn.settings.tools]
        if call.name not in offered or call.name not in self._connected.tools:
            return refused("unknown_tool", f"there is no such tool; the tools are: {', '.join(offered)}")
        return None
