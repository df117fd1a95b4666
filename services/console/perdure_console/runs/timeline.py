"""One generation of a run as a timeline: its steps, the signals that came, and all else that befell it."""

import itertools
from datetime import datetime
from typing import NamedTuple

from perdure_console.outline import outline
from perdure_console.runs.rows import Detail, Row, Value
from perdure_shared.domain import usage
from perdure_shared.domain.address import Address
from perdure_shared.domain.identity import Caller
from perdure_shared.domain.shapes import Grant, Origin
from perdure_shared.events import actions, common, runs, tickets
from perdure_shared.events.event import Event
from perdure_shared.store.approvals import could_give
from perdure_shared.store.commits import Commit
from perdure_shared.usercode.limit import describe
from perdure_shared.values.json import Json

_STEP_CHARACTERS = 1_500
_RUN_CHARACTERS = 4_000
_ANSWER_CHARACTERS = 100_000


class _Place(NamedTuple):
    """Of the event that is being absorbed."""

    commit: Commit
    sequence: int
    event: int


class Timeline:
    """Each `on_<type>` method takes one kind of event. The others are of no interest here."""

    def __init__(self) -> None:
        self.generation = 1
        self.began_at: datetime | None = None
        self.how_begun = "started"
        self.rows: list[Row] = []
        self.input: Value | None = None
        self.output: Value | None = None
        self.end: runs.RunEnded | None = None
        self.origin: Origin | None = None
        self.grants: list[Grant] = []  # that it was started with
        self._numbers = itertools.count(1)
        self._steps: dict[str, Row] = {}
        self._by_ref: dict[str, Row] = {}  # and by the id of an approval
        self._outcomes: list[Row] = []
        self._latest: Row | None = None  # a question directly follows the start of its step
        self._unread: dict[int, Row] = {}
        self._signals_received = 0
        self._wanted: dict[str, tickets.LimitWanted] = {}

    def absorb(self, event: Event, commit: Commit, sequence: int, index: int) -> None:
        self._here = _Place(commit, sequence, index)
        getattr(self, f"on_{event.TOPIC}")(event)

    @classmethod
    def heeds(cls, topic: str) -> bool:
        return hasattr(cls, f"on_{topic}")

    def awaited_signals(self) -> list[Row]:
        """One for each name."""
        return list({it.signal: it for it in self._steps.values() if it.signal and it.status == "waiting"}.values())

    def rejected_signals(self) -> list[Row]:
        return [it for it in self.rows if it.status == "rejected"]

    def is_about_to_read(self, signal: str | None) -> bool:
        is_unread = any(it.id == signal for it in self._unread.values())
        return is_unread and any(it.signal == signal for it in self.awaited_signals())

    def outcomes_to_keep(self, caller: Caller) -> int | None:
        """How many a restart by this caller may keep. None if they may not restart it at all."""
        if not all(could_give(grant, caller) for grant in self.grants):
            return None
        for count, row in enumerate(self._outcomes):
            if row.is_undone or not all(could_give(grant, caller) for grant in row.grants):
                return count
        return len(self._outcomes)

    def _value(self, value: Json, *path: str, characters: int = _STEP_CHARACTERS) -> Value:
        return Value(outline(value, characters), self._here.sequence, ("events", str(self._here.event), *path))

    def _add_row(self, id: str, kind: str, status: str = "") -> Row:
        self.rows.append(Row(next(self._numbers), id, kind, self._here.commit.at, status))
        return self.rows[-1]

    def _by_whom(self) -> str:
        commit = self._here.commit
        is_its_own = commit.by.principal.startswith("_") or commit.cause.lease is not None
        return "" if is_its_own else f" by {commit.by.principal}"

    def _remark(self, what: str, why: str | None = None) -> Row:
        row = self._add_row(what, "remark")
        if why:
            row.add(Detail("why", why))
        return row

    # Generations

    def on_started(self, event: runs.Started) -> None:
        self._begin_with(event, event.timestamp)
        self.origin = event.origin

    def on_restated(self, event: runs.Restated) -> None:
        """If the reading began here, it is all that is known of what came before."""
        if self.began_at is None:
            self.generation = event.counts.generation
            self.how_begun = "continued"
            self.origin = event.start.origin
            self._begin_with(event.start, event.started_at, "start")
            self._signals_received = event.signals_received
            for number, signal in event.unread.items():
                self._add_signal(number, signal, "unread", str(number))

    def _begin_with(self, start: runs.Started | runs.Beginning, at: datetime, *path: str) -> None:
        self.began_at = at
        self.grants = [] if start.lineage is None else list(start.lineage.grants or ())
        self.input = self._value(start.input, *path, "input", characters=_RUN_CHARACTERS)

    def on_continued(self, event: runs.Continued) -> None:
        self._begin_generation(event, [], self._unread)
        self._begin_with(event.beginning, event.timestamp, "beginning")

    def on_restarted(self, event: runs.Restarted) -> None:
        first = self._steps.get(event.from_step or "")
        unread = {number: row for number, row in self._unread.items() if number in (event.kept_signals or ())}
        self._begin_generation(event, self._outcomes[: first.outcomes_before] if first else [], unread)
        self._remark(f"restarted{self._by_whom()}" + (f", from {first.id}" if first else ""), event.reason)

    def _begin_generation(
        self, event: runs.Restarted | runs.Continued, kept: list[Row], unread: dict[int, Row]
    ) -> None:
        self.generation = event.generation
        self.how_begun = event.TOPIC
        self.began_at = event.timestamp
        self._steps = {row.id: row for row in kept if row.is_step}
        self._outcomes = kept
        self._unread = unread
        self.rows = sorted([*self._steps.values(), *unread.values()], key=lambda row: row.number)
        self._by_ref = {}
        self._wanted = {}
        self.end = None
        self.output = None
        for row in kept:
            row.is_kept = True

    def on_completed(self, event: runs.RunEnded) -> None:
        self.end = event.model_copy(update={"output": None, "exact": None})
        if event.output is not None:
            room = _ANSWER_CHARACTERS if isinstance(event.output, str) else _RUN_CHARACTERS
            self.output = self._value(event.output, "output", characters=room)

    on_errored = on_cancelled = on_completed

    # Steps

    def _step(self, event: runs.StepQueued | runs.StepStarted) -> Row:
        if (row := self._steps.get(event.step)) is None:
            row = self._steps[event.step] = self._add_row(event.step, event.kind)
            row.is_step = True
            row.outcomes_before = len(self._outcomes)
        self._latest = row
        return row

    def on_step_queued(self, event: runs.StepQueued) -> None:
        self._step(event).begin("waiting", event.timestamp)

    def on_step_started(self, event: runs.StepStarted) -> None:
        row = self._step(event)
        if row.status == "running":  # that attempt was cut off
            row.close(event.timestamp, "failed")
        row.begin("working" if event.kind in ("do", "undo") else "waiting", event.timestamp)
        row.attempts += 1
        row.deadline = event.deadline
        row.signal = event.signal
        row.signal_schema = event.signal_schema
        if event.kind == "undo" and (undone := self._steps.get(event.step.removesuffix("#undo"))) is not None:
            undone.is_undone = True

    def on_step_reopened(self, event: runs.StepReopened) -> None:
        row = self._steps[event.step]
        if row.outcome is not None:  # a void takes its place, so that later ones keep theirs
            self._outcomes[row.outcome] = Row(0, "", "void", event.timestamp)
        row.begin("waiting", event.timestamp)
        row.attempts += 1
        row.deadline = event.deadline
        row.grants = ()
        row.outcome = None

    def _finish(self, row: Row, event: Event, status: str | None = None) -> None:
        """With the event's `output` or `error`, if it has either."""
        error = getattr(event, "error", None)
        output = getattr(event, "output", None)
        if error is not None:
            row.add(Detail(f"error in attempt {row.attempts}" if row.kind == "do" else "error", error=error))
        elif output is not None:
            row.add(Detail("output", value=self._value(output, "output")))
        row.close(event.timestamp, status or ("failed" if error else "completed"))
        row.ended_at, row.retry_at = event.timestamp, None
        if row.outcome is None and row.status != "abandoned" and row.kind != "undo":
            row.outcome = len(self._outcomes)
            self._outcomes.append(row)

    def on_step_completed(self, event: runs.StepCompleted) -> None:
        row = self._steps[event.step]
        if (signal := self._unread.pop(event.signal or 0, None)) is not None:
            signal.status = "read"
            for detail in signal.details:
                row.add(detail)
        self._finish(row, event)

    def on_step_failed(self, event: runs.StepFailed) -> None:
        row = self._steps[event.step]
        if event.retry_at is None:
            return self._finish(row, event)
        row.add(Detail(f"error in attempt {row.attempts}", error=event.error))
        row.close(event.timestamp, "failed")
        row.begin("waiting", event.timestamp)
        row.retry_at = None if event.stalls else event.retry_at

    def on_step_abandoned(self, event: runs.StepAbandoned) -> None:
        self._finish(self._steps[event.step], event, "abandoned")

    def on_answer_checked(self, event: runs.AnswerChecked) -> None:
        if event.error is not None:
            row = self._steps[event.step]
            row.add(Detail("error", error=event.error))
            row.status = "failed"

    def on_taken_over(self, event: common.TakenOver) -> None:
        self._remark("taken over, as its process had fallen silent")
        for row in self._steps.values():
            row.takeovers += row.status == "running"

    def on_limit_wanted(self, event: tickets.LimitWanted) -> None:
        self._wanted[event.ticket] = event

    def on_limit_waits(self, event: tickets.LimitWaits) -> None:
        """Only a place that was not to be had at once is worth showing."""
        if (wanted := self._wanted.pop(event.ticket, None)) is None:
            return
        limit = Address.parse(wanted.limit)
        row = (self._steps if wanted.use == "step" else self._by_ref).get(wanted.of)
        if row is None:
            row = self._remark(f"queued for the {describe(limit)}")
        else:
            row.add(Detail("waited for", f"the {describe(limit)}"))
            if row.ended_at is None:
                row.begin("waiting", event.timestamp)
        row.other = limit

    def on_limit_left(self, event: tickets.LimitLeft) -> None:
        self._wanted.pop(event.ticket, None)

    # What it asks of others

    def _link(self, ref: str) -> Row:
        assert self._latest is not None
        return self._by_ref.setdefault(ref, self._latest)

    def on_asked(self, event: common.Asked) -> None:
        row = self._link(event.ref) if event.awaited else self._remark(f"started {event.to.name}")
        row.other = event.to
        row.turn = event.ref if event.to.kind == "agent" else None
        self._add_input(row, event.body)

    def on_signal_sent(self, event: runs.SignalSent) -> None:
        row = self._link(event.ref)
        row.other = event.to
        self._add_input(row, event.body)

    def _add_input(self, row: Row, body: dict[str, Json]) -> None:
        for name in ("prompt", "messages", "input", "payload"):
            if body.get(name) is not None:
                row.add(Detail(name, value=self._value(body[name], "body", name)))

    def on_answered(self, event: common.Answered) -> None:
        if (row := self._by_ref.get(event.ref)) is not None:
            row.tokens = usage.total(event.usage or {}).total_tokens
            row.grants = tuple(event.grants or ())
            self._finish(row, event)

    def on_approval_requested(self, event: common.ApprovalRequested) -> None:
        row = self._by_ref[event.approval] = self._link(event.ref)
        row.ask = ("approval", event.approval)
        row.deadline = event.expires_at
        if row.kind != "act":
            row.grants = (event.grant,)
            row.add(Detail("about", value=self._value(event.input, "input")))

    def on_endorsed(self, event: common.Endorsed | common.Decided) -> None:
        if (row := self._by_ref.get(event.approval)) is None:
            return
        is_rejected = isinstance(event, common.Rejected)
        verdict = "rejected" if is_rejected else "approved"
        row.add(Detail(f"{verdict} by {event.by}", event.reason or "no reason given"))
        if isinstance(event, common.Decided) and row.kind != "act":
            if is_rejected:
                row.grants = ()
            self._finish(row, event, "failed" if is_rejected else "completed")

    on_approved = on_rejected = on_endorsed

    def on_approval_withdrawn(self, event: common.ApprovalWithdrawn) -> None:
        if (row := self._by_ref.get(event.approval)) is not None:
            row.grants = ()

    # Actions. A call may outlive its generation, and then has no row.

    def on_action_requested(self, event: actions.ActionRequested) -> None:
        self._link(event.ref).add(Detail(f"input of {event.action}", value=self._value(event.input, "input")))

    def _move_action(self, event: actions.ActionEvent) -> None:
        if (row := self._by_ref.get(event.ref)) is None:
            return
        match event:
            case actions.ActionChanged():
                row.add(Detail(f"changed by {event.by}", value=self._value(event.input, "input")))
            case actions.ActionInDoubt():
                row.add(Detail("in doubt", error=event.error))
                row.ask = "doubt", event.id
            case actions.ActionBegan() | actions.ActionWaits() if row.ended_at is None:
                row.begin("working" if isinstance(event, actions.ActionBegan) else "waiting", event.timestamp)
                if getattr(event, "on", None) != "approval":
                    row.deadline = None
            case actions.ActionEnded() if row.ended_at is None:
                self._finish(row, event)
            case actions.ActionEnded() if event.error is not None:
                row.add(Detail("afterwards", error=event.error))
            case actions.ActionEnded() | actions.ActionCorrected():
                row.add(Detail("it happened after all", value=self._value(event.output, "output")))
                row.status = "completed"

    on_action_changed = on_action_in_doubt = on_action_began = on_action_waits = _move_action
    on_action_ended = on_action_corrected = _move_action

    # Signals

    def on_signalled(self, event: runs.Signalled) -> None:
        self._signals_received += 1
        self._add_signal(self._signals_received, event).kind += self._by_whom()

    def _add_signal(self, number: int, signal: runs.Signalled, *path: str) -> Row:
        row = self._unread[number] = self._add_row(signal.name, "signal sent", "unread")
        if signal.payload is not None:
            row.add(Detail("payload", value=self._value(signal.payload, *path, "payload")))
        return row

    def on_signal_taken(self, event: runs.SignalTaken) -> None:
        self._unread[self._signals_received].other = event.reply_to.address

    def on_signal_rejected(self, event: runs.SignalRejected) -> None:
        row = self._unread.pop(event.signal)
        row.status, row.ended_at = "rejected", event.timestamp
        row.add(Detail("why it was rejected", event.reason))

    # Remarks

    def on_paused(self, event: runs.Controlled) -> None:
        self._remark(f"{event.TOPIC}{self._by_whom()}", event.reason)

    on_resumed = on_paused

    def on_stalled(self, event: runs.Stalled | runs.Unwinding) -> None:
        what = "stalled" if isinstance(event, runs.Stalled) else "began to undo its steps"
        self._remark(what).add(Detail("error", error=event.error))

    on_unwinding = on_stalled

    def on_mended(self, event: runs.Mended) -> None:
        self._remark("went on, as its code fits again")

    def on_noticed(self, event: common.Noticed) -> None:
        self._remark("sent a notice").add(Detail("text", value=self._value(event.text, "text")))

    def on_reported(self, event: runs.Reported) -> None:
        if event.kind == "event":
            self._remark("reported an event").add(Detail("data", value=self._value(event.data, "data")))
        elif event.kind == "error" and event.error is not None:
            self._remark("reported an error").add(Detail("error", error=event.error))
