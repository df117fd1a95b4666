"""A submission and its turn, as the log has them. Both are values: `after` gives the next, and changes nothing.

    PENDING ──▶ ASKING ──▶ CALLING ──▶ REVIEWING ──▶ ENDED
                 ▲  └─────────┼──────────▶ │ ▲
                 └────────────┼────────────┘ │
                              └──▶ PARKED ───┘

A turn asks its model, calls the tools in the reply, and reviews that step: it ends there, or asks again. If it waits
only on actions and people while another turn could run, it is parked. A cancel ends it in any state.

`TRANSITIONS` has every move. What to do in each state is decided in turns/planner.py.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from enum import Enum, auto
from typing import Literal

from perdure_agent.models.blocks import Block
from perdure_shared.domain import usage
from perdure_shared.domain.address import Address
from perdure_shared.domain.people import Waits
from perdure_shared.domain.shapes import Lineage, ReplyTo, SettledAction
from perdure_shared.errors import Failure
from perdure_shared.events import common
from perdure_shared.events import conversations as events
from perdure_shared.events.event import Event
from perdure_shared.usercode.tool import OUTPUT_TOOL
from perdure_shared.values.json import Json
from perdure_shared.wire.replies import text_of


class TurnState(Enum):
    PENDING = auto()  # in line behind other turns
    ASKING = auto()  # the model is to be called, or is being called
    CALLING = auto()  # its last reply has tool calls with no result yet
    REVIEWING = auto()  # the last step is complete
    PARKED = auto()
    ENDED = auto()


TRANSITIONS = {
    TurnState.PENDING: {TurnState.ASKING, TurnState.ENDED},
    TurnState.ASKING: {TurnState.CALLING, TurnState.REVIEWING, TurnState.ENDED},
    TurnState.CALLING: {TurnState.REVIEWING, TurnState.PARKED, TurnState.ENDED},
    # To ask again needs no event, so the next reply can follow at once.
    TurnState.REVIEWING: {TurnState.ASKING, TurnState.CALLING, TurnState.ENDED},
    TurnState.PARKED: {TurnState.REVIEWING, TurnState.ENDED},
    TurnState.ENDED: set[TurnState](),
}

KEPT_REPLIES = ("end_turn", "stop_sequence", "tool_use", "pause_turn")  # the others never enter the history
MAY_BE_OF_THE_HISTORY = ("invalid_request", "context_overflow", "refusal", "provider_error", "model_not_found")
NEVER_RAN = ("invalid_input", "unknown_tool", "blocked", "hook_failed", "not_run")  # codes of a tool's error


@dataclass(frozen=True, slots=True)
class ToolUse:
    """One tool call in a reply. If it is an action, that call's own state is found by `ref`."""

    id: str
    name: str
    input: dict[str, Json]
    ref: str  # names it outside the conversation
    interruptions: int = 0
    began: bool = False  # a tool that must not run twice
    asked: Address | None = None  # a sub-agent
    answer: common.Answered | None = None
    heard: common.WaitsHeard | None = None  # the latest of what that sub-agent needs of people
    question: events.QuestionAsked | None = None
    question_closed: events.QuestionClosed | None = None
    action: Literal["open", "ended"] | None = None
    deferred: bool = False  # the history has it as pending
    result: events.ToolReturned | None = None

    @property
    def is_elsewhere(self) -> bool:
        return self.is_with_a_sub_agent or self.open_question is not None or self.action == "open"

    @property
    def is_with_a_sub_agent(self) -> bool:
        return self.asked is not None and self.answer is None

    @property
    def open_question(self) -> events.QuestionAsked | None:
        return self.question if self.question_closed is None else None

    @property
    def waits(self) -> Waits:
        """What its sub-agent needs of people."""
        return self.heard.waits if self.heard is not None and self.is_with_a_sub_agent else Waits()

    @property
    def has_run(self) -> bool:
        return self.result is None or self.result.error is None or self.result.error.code not in NEVER_RAN


@dataclass(frozen=True, slots=True)
class TurnStep:
    """One reply of the model, and the tool calls in it."""

    number: int
    content: list[Block]
    stop_reason: str
    usage: usage.Usage
    calls: tuple[ToolUse, ...]
    places: Mapping[str, int]  # among the calls, by id and by ref

    @property
    def text(self) -> str:
        return text_of(self.content)

    @property
    def is_kept(self) -> bool:
        return self.stop_reason in KEPT_REPLIES


@dataclass(frozen=True, slots=True)
class Turn:
    started: events.TurnStarted
    settings: events.TurnSettings
    model: str
    output_mode: events.OutputMode | None
    api: str | None
    options: Mapping[str, Json]
    carried: Mapping[str, Json] = field(default_factory=dict)  # further options, that its replies have asked for
    may_have_streamed: bool = False  # part of the next reply
    steps: tuple[TurnStep, ...] = ()
    needs_reply: bool = True
    is_parked: bool = False
    corrections: int = 0
    stopping: str | None = None  # why the turn stops, once it has been asked for its answer
    failures: int = 0
    retry_at: datetime | None = None
    fell_back: bool = False
    must_compact: bool = False
    compacting: bool = False  # one round was not enough
    compacted_by_force: bool = False
    halvings: int = 0  # of the part that is summarized at a time, since the model could not take as much
    compacted_at_step: int | None = None
    spent_by_last_reply: tuple[usage.Spend, usage.Spend] = ({}, {})  # in the turn, and in its conversation

    @property
    def calls(self) -> tuple[ToolUse, ...]:
        """Of its last step. Only those can be open."""
        return self.steps[-1].calls if self.steps else ()

    @property
    def open_calls(self) -> list[ToolUse]:
        return [call for call in self.calls if call.result is None]

    def call(self, call_id: str) -> ToolUse:
        return self.calls[self.steps[-1].places[call_id]]

    def is_blocked(self, now: datetime) -> bool:
        if self.retry_at is not None and self.retry_at > now:
            return True
        if any(call.result is None and not call.is_elsewhere for call in reversed(self.calls)):
            return False
        return bool(self.open_calls)

    def with_calls(self, *changed: ToolUse) -> "Turn":
        if not changed:
            return self
        calls = list(self.calls)
        for call in changed:
            calls[self.steps[-1].places[call.id]] = call
        last = replace(self.steps[-1], calls=tuple(calls))
        return replace(self, steps=(*self.steps[:-1], last))

    def with_reply(
        self, step: TurnStep, spent: tuple[usage.Spend, usage.Spend], carried: Mapping[str, Json] | None
    ) -> "Turn":
        return replace(
            self,
            steps=(*self.steps, step),
            spent_by_last_reply=spent,
            carried=carried or self.carried,
            needs_reply=False,
            may_have_streamed=False,
            failures=0,
            retry_at=None,
        )

    def after(self, event: Event) -> "Turn":
        match event:
            case events.ToolReturned():
                call = replace(self.call(event.call_id), result=event)
                is_wrong_answer = call.name == OUTPUT_TOOL and event.error is not None
                return replace(self.with_calls(call), corrections=self.corrections + is_wrong_answer)
            case events.ToolBegan():
                return self.with_calls(replace(self.call(event.call_id), began=True))
            case common.TakenOver() | common.HandedBack() if not self.open_calls:
                return replace(self, may_have_streamed=True)
            case common.TakenOver() | common.HandedBack():
                return self.with_calls(*(replace(it, interruptions=it.interruptions + 1) for it in self.open_calls))
            case events.Parked():
                return replace(self.with_calls(*(replace(it, deferred=True) for it in self.open_calls)), is_parked=True)
            case events.TurnResumed():
                return replace(self, is_parked=False)
        return replace(self._before_asking_again(event), needs_reply=True)

    def _before_asking_again(self, event: Event) -> "Turn":
        match event:
            case events.ModelFailed():
                failures = self.failures + (event.retry_at is not None)
                failed = replace(self, retry_at=event.retry_at, failures=failures, may_have_streamed=True)
                if event.error.code != "context_overflow":
                    return failed
                return replace(failed, must_compact=True, halvings=self.halvings + self.must_compact)
            case events.Adjusted():
                adjusted = replace(self, output_mode=event.output_mode or self.output_mode, failures=0, retry_at=None)
                return adjusted if event.model is None else adjusted._with_model(event.model, event)
            case events.Withheld():
                carried = {} if event.as_text else self.carried
                on_trial = replace(self, carried=carried, compacted_at_step=len(self.steps), retry_at=None)
                return replace(on_trial, must_compact=False, compacting=False)
            case events.Nudged():
                corrections = self.corrections + (event.stop_reason is None)
                return replace(self, stopping=event.stop_reason, corrections=corrections)
            case events.Compacted(partial=True):
                return replace(self, compacting=True, failures=0, retry_at=None)
            case events.Compacted():
                done = replace(self, compacting=False, must_compact=False, compacted_at_step=len(self.steps))
                by_force = self.compacted_by_force or event.forced
                return replace(done, compacted_by_force=by_force, failures=0, retry_at=None)
        assert isinstance(event, events.Postponed)
        return self

    def _with_model(self, model: str, event: events.Adjusted) -> "Turn":
        options = self.options if event.options is None else event.options
        fell_back = self.fell_back or not event.redeployed
        return replace(self, model=model, api=event.api, options=options, carried={}, fell_back=fell_back)


@dataclass(frozen=True, slots=True)
class Submission:
    id: str
    submitted: events.Submitted | None  # None if its cancel came first
    trace: str | None = None
    turn: Turn | None = None
    spend: usage.Spend = field(default_factory=dict)
    end: events.SubmissionEnded | None = None
    settled: tuple[SettledAction, ...] = ()
    has_started_runs: bool = False
    notified: bool = False
    postponed: events.Postponed | None = None
    postponements: int = 0
    waits_told: Waits = field(default_factory=Waits)

    @property
    def state(self) -> TurnState:
        if self.end is not None:
            return TurnState.ENDED
        if self.turn is None:
            return TurnState.PENDING
        if self.turn.is_parked:
            return TurnState.PARKED
        if any(call.result is None for call in reversed(self.turn.calls)):
            return TurnState.CALLING
        return TurnState.ASKING if self.turn.needs_reply else TurnState.REVIEWING

    def changed(self, **changes: Json) -> "Submission":
        """Every change goes through here, and is held to `TRANSITIONS`."""
        changed = replace(self, **changes)
        before, after = self.state, changed.state
        if after is not before and after not in TRANSITIONS[before]:
            raise ValueError(f"submission {self.id!r} goes from {before.name.lower()} to {after.name.lower()}")
        return changed

    def is_postponed(self, now: datetime) -> bool:
        return self.postponed is not None and self.postponed.until > now

    @property
    def begun_turn(self) -> Turn:
        assert self.turn is not None
        return self.turn

    @property
    def schema(self) -> dict[str, Json] | None:
        return self.submitted.output_schema if self.submitted else None

    @property
    def principal(self) -> str:
        return self.submitted.principal if self.submitted else ""

    @property
    def reply_to(self) -> ReplyTo | None:
        return self.submitted.reply_to if self.submitted else None

    @property
    def lineage(self) -> Lineage:
        return (self.submitted and self.submitted.lineage) or Lineage()

    @property
    def scope_limit(self) -> list[str] | None:
        """The most that `authorize_turn` left, here or above."""
        return self.turn.started.scopes if self.turn else self.lineage.scopes

    @property
    def steps(self) -> tuple[TurnStep, ...]:
        return self.turn.steps if self.turn else ()

    @property
    def open_calls(self) -> list[ToolUse]:
        return self.turn.open_calls if self.turn else []

    def call_by_ref(self, ref: str) -> ToolUse:
        return next(step.calls[step.places[ref]] for step in reversed(self.begun_turn.steps) if ref in step.places)

    # Its events

    def returned(self, call: ToolUse, output: Json = None, error: Failure | None = None) -> events.ToolReturned:
        return events.ToolReturned(submission_id=self.id, call_id=call.id, output=output, error=error)

    def spent(self, spend: usage.Spend, actions: list[SettledAction] | None = None) -> common.Spent:
        reply_to = self.reply_to if self.end else None
        return common.Spent(usage=spend, actions=actions, submission_id=self.id, reply_to=reply_to)

    def ended(
        self, kind: type[events.SubmissionEnded], error: Failure | None = None, **more: Json
    ) -> events.SubmissionEnded:
        return kind(
            submission_id=self.id,
            error=error,
            usage=self.spend or None,
            reply_to=self.reply_to,
            actions=list(self.settled) or None,
            **more,
        )
