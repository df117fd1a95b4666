"""A run of a workflow, as a state machine.

    started ──▶ running ⇄ waiting ──▶ (unwinding) ──▶ completed | errored | cancelled
                   ⇅ paused, stalled                      └── restarted, continued: a new generation

Commands are decided in decisions.py. What the workflow's code does next is decided in planner.py.
"""

import copy
from collections.abc import Iterable, Sequence
from typing import Literal

from perdure_shared.actions.call import Requester
from perdure_shared.actions.calls import ActionCalls
from perdure_shared.domain import usage
from perdure_shared.domain.address import Address
from perdure_shared.domain.people import Waits
from perdure_shared.domain.shapes import Addressee, Lineage
from perdure_shared.errors import Failure
from perdure_shared.events import common, runs, tickets
from perdure_shared.events.actions import ActionRequested
from perdure_shared.events.event import Ended, Event
from perdure_shared.store.commits import Commit
from perdure_shared.values.json import Json, Packed, digest
from perdure_shared.wire import notices
from perdure_shared.wire.commands import (
    NoticeDraft,
    RunState,
)
from perdure_workflow.acts import Acts
from perdure_workflow.history import ATTEMPTED, Child, History, StepRecord
from perdure_workflow.lives import LastingRun

_WATCHED = (
    runs.Reported,
    runs.Controlled,
    runs.Continued,
    runs.Stalled,
    common.Idled,
    common.ApprovalRequested,
    common.WaitsHeard,
)


class Run(LastingRun):
    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self.asked_once: set[str] = set()
        self.acts = Acts()
        self.children: list[Child] = []  # since it started or continued
        self.waits_told = Waits()
        self._outcomes_before_commit = 0
        self._begin_generation(History())

    def _begin_generation(self, history: History) -> None:
        self.history = history
        self.suspects: list[StepRecord] = []
        self.error_just_reported = False
        self.paused = False
        self.stall: runs.Stalled | None = None
        self.unwinding: runs.Unwinding | None = None
        self.end: runs.RunEnded | None = None

    def absorb(self, commit: Commit, events: Sequence[Event], /) -> None:
        self._outcomes_before_commit = len(self.history.outcomes)
        super().absorb(commit, events)

    @property
    def live(self) -> bool:
        return self.start is not None and self.end is None

    @property
    def status(self) -> RunState:
        if self.end is not None:
            return self.end.TOPIC  # type: ignore[return-value]
        if self.paused or self.stall:
            return "paused" if self.paused else "stalled"
        if self.tickets.is_queued("run", self.place_name):
            return "queued"
        if self.awake:
            return "running" if self.holder else "queued"
        return "waiting"

    @property
    def outcome(self) -> str | None:
        if self.live or self.awake or self.has_more_to_do:
            return None
        return self.status if self.end else "refused"

    @property
    def has_more_to_do(self) -> bool:
        """Even once it has ended: calls to follow to their outcomes, or places to give back."""
        return bool(self.actions.open or self.tickets.open)

    @property
    def actions(self) -> ActionCalls:
        return self.acts.calls

    def ref(self, step: str) -> str:
        """Names a step outside the run: as an idempotency key, a submission, or a child."""
        return self._ref(self.id, self.generation, step)

    def first_ref(self, step: str) -> str:
        """As `ref`, but the same after a restart of this run, or of any above it."""
        life = self.counts.life
        return self._ref(self.first_id, 1 if life == 1 else f"life {life}", step)

    def _ref(self, id: str, generation: int | str, step: str) -> str:
        return f"_{digest(self.address.name, id, generation, step, *self.address.in_tenant.values())}"

    @property
    def was_restarted(self) -> bool:
        """Since it started or continued."""
        return self.generation > self.counts.life_began_in

    @property
    def waits(self) -> Waits:
        own = Waits(approvals=self.approvals.views(), in_doubt=any(it.doubt for it in self.actions.open.values()))
        return Waits.of_all([own, *self.history.waits.values()])

    @property
    def first_id(self) -> str:
        predecessors = self.lineage.predecessors
        return self.id if predecessors is None else predecessors.first_id

    def copy_of_metadata(self) -> dict[str, Json]:
        return copy.deepcopy(self.start.metadata or {}) if self.start else {}

    @property
    def lineage(self) -> Lineage:
        return (self.start and self.start.lineage) or Lineage()

    def addressee(self, ahead: int = 0) -> Addressee | None:
        if self.start is None or self.start.origin is None:
            return None
        return Addressee(
            origin=self.start.origin,
            principal=self.start.owner,
            generation=self.counts.reports_began_in,
            number=self.reports + ahead + 1,
            scopes=self.lineage.limit_on_reports(self.start.origin),
        )

    def notice(self, draft: NoticeDraft, ahead: int = 0) -> list[Event]:
        if self.has_notice(draft):
            return []
        return [notices.noticed(draft, f"workflow {self.address.name}", self.owner or "", self.addressee(ahead))]

    def about_end(self, ended: Ended, events: Sequence[Event]) -> dict[str, Json]:
        return {"owner": self.owner, "metadata": self.start and self.start.metadata, "generation": self.generation}

    def is_news(self, event: Event) -> bool:
        return super().is_news(event) or isinstance(event, _WATCHED)

    # Ways to end

    def halt(self, status: Literal["errored", "cancelled"], error: Failure) -> list[Event]:
        """End badly: at once, or after the compensations. A step that may yet need one is left to its holder."""
        history = self.history
        waits = [record for record in history.open.values() if not record.undoable or record.kind == "act"]
        if len(waits) == len(history.open) and not history.to_undo and not self.acts.may_need_undoing(history):
            return self.finish(status, error)
        return [*self.abandon(waits, f"the run is {status}"), runs.Unwinding(status=status, error=error)]

    def finish(self, status: str, error: Failure | None = None, output: Packed | None = None) -> list[Event]:
        ending = {"completed": runs.Completed, "errored": runs.Errored, "cancelled": runs.Cancelled}[status]
        reply_to = self.start.reply_to if self.start else None
        grants = dict(self.history.grants)
        if self.counts.life > 1:  # those of its earlier lives are in its lineage
            grants |= dict.fromkeys(self.lineage.grants or ())
        ended = ending(
            output=output and output.json,
            error=error,
            usage=self.spend or None,
            reply_to=reply_to,
            grants=list(grants) if reply_to and grants else None,
            unread_signals=len(self.inbox) or None,
            report_to=None if status == "errored" and self.error_just_reported else self.addressee(),
        )
        if output is not None:
            ended = ended.model_copy(update={"exact": output.exact})
        events = [*self.abandon(self.history.open.values(), f"the run is {status}"), ended]
        if (number := next(self.inbox.starters(), None)) is not None:
            events.append(self.started_again(number, self.inbox.unread[number]))
        return events

    def started_again(self, number: int, signal: runs.Signalled) -> runs.Continued:
        assert signal.start is not None
        return runs.Continued(generation=self.generation + 1, beginning=signal.start, signal=number)

    def continue_with(self, input: Packed) -> list[Event]:
        """The approvals that it was given go with it, since its next input may follow from them."""
        grants = list(dict.fromkeys([*(self.lineage.grants or ()), *self.history.grants]))
        lineage = self.start.lineage if self.start else None
        if grants:
            lineage = self.lineage.model_copy(update={"grants": grants})
        beginning = runs.Beginning(input=input.json, exact=input.exact, lineage=lineage)
        continued = runs.Continued(generation=self.generation + 1, beginning=beginning)
        return [*self.abandon(self.history.open.values(), "the run has continued as new"), continued]

    def abandon(self, records: Iterable[StepRecord], reason: str) -> list[Event]:
        events: list[Event] = []
        for record in records:
            events += [*self._recall(record, reason), runs.StepAbandoned(step=record.id)]
            if record.request is not None:
                events += self.actions.open[record.request.ref].cut_short(reason)
        return events

    def expire(self, record: StepRecord) -> list[Event]:
        if record.kind == "sleep":
            return [runs.StepCompleted(step=record.id)]
        recalled = [] if record.keep_on_timeout else self._recall(record, "it timed out")
        error = Failure(code="timeout", message=f"{record.kind} {record.id!r} timed out", step=record.id)
        return [*recalled, runs.StepFailed(step=record.id, error=error)]

    def _recall(self, record: StepRecord, reason: str) -> list[Event]:
        if record.approval is not None:
            return [common.ApprovalWithdrawn(approval=record.approval, reason=reason)]
        if record.asked is not None and record.ref is not None:
            return [common.Recalled(ref=record.ref, to=record.asked, reason=reason)]
        return []

    # Events

    def note_progress(self) -> None:
        """Another branch getting on does not clear a step that was running at each takeover."""
        self.suspects = [record for record in self.suspects if record.status == "running" and record.strikes]
        self.strikes = max((record.strikes for record in self.suspects), default=0)

    def on_taken_over(self, event: common.TakenOver) -> None:
        super().on_taken_over(event)
        self.suspects = [record for record in self.history.open.values() if record.status == "running"]
        for record in self.suspects:
            record.strikes += event.strike

    def on_started(self, event: runs.Started) -> None:
        self.start, self.owner = event, event.owner

    def _record_of(self, event: runs.StepQueued | runs.StepStarted) -> StepRecord:
        history = self.history
        history.seen = self._outcomes_before_commit
        self.is_admitted = True
        if event.step not in history.steps:
            history.add(StepRecord(event.step, event.kind, event.timestamp, len(history.outcomes)))
        return history.steps[event.step]

    def on_step_queued(self, event: runs.StepQueued) -> None:
        self._record_of(event)

    def _move_ticket(self, event: tickets.TicketEvent) -> None:
        ticket = self.tickets.absorb(event)
        self.actions.follow(ticket, self.tickets)
        is_its_own = (ticket.wanted.use, ticket.wanted.of) == ("run", self.place_name)
        self.is_admitted |= is_its_own and isinstance(event, tickets.LimitGranted)

    on_limit_wanted = on_limit_waits = on_limit_woken = _move_ticket
    on_limit_granted = on_limit_counted = on_limit_left = _move_ticket

    def on_step_started(self, event: runs.StepStarted) -> None:
        record = self._record_of(event)
        record.attempts += 1
        record.status = "running" if event.kind in ATTEMPTED else "waiting"
        record.deadline = event.deadline
        record.signal = event.signal
        record.undoable = bool(event.undoable)
        record.keep_on_timeout = bool(event.keep_on_timeout)
        if event.kind != "undo":
            self.error_just_reported = False

    def on_step_completed(self, event: runs.StepCompleted) -> None:
        record = self.history.open[event.step]
        record.output = Packed(event.output, event.exact)
        record.error = None
        if event.signal is not None and record.signal is not None:
            payload = self.inbox.read(event.signal).payload
            if event.output is None and event.exact is None:
                record.output = Packed(payload)
        self.history.close(record, "completed", event.timestamp)

    def on_step_failed(self, event: runs.StepFailed) -> None:
        record = self.history.open[event.step]
        record.error = event.error
        record.strikes = 0
        record.stalls = bool(event.stalls)
        record.failures += not event.stalls
        if event.retry_at is None:
            self.history.close(record, "failed", event.timestamp)
        else:
            record.status, record.deadline = "waiting", event.retry_at

    def on_step_abandoned(self, event: runs.StepAbandoned) -> None:
        record = self.history.open[event.step]
        self.history.close(record, "abandoned", event.timestamp)
        if record.request is not None:
            self.actions.recall(record.request.ref)

    def on_action_requested(self, event: ActionRequested) -> None:
        lineage = self.lineage
        requester = Requester(self.address, self.owner or "", lineage.via, lineage.scopes, priority=lineage.priority)
        self.acts.add(event, requester, self._link(event.ref), self.history)

    def _move_action(self, event: Event) -> None:
        self.acts.absorb(event, self.history)

    on_action_began = on_action_waits = on_action_woken = on_action_in_doubt = _move_action
    on_action_changed = on_action_ended = on_action_corrected = on_denied = _move_action

    def on_approval_withdrawn(self, event: common.ApprovalWithdrawn) -> None:
        super().on_approval_withdrawn(event)
        self._move_action(event)

    def on_asked(self, event: common.Asked) -> None:
        if not event.awaited:
            self.asked_once.add(event.ref)
            return
        record = self._link(event.ref)
        record.asked, record.input = event.to, event.body.get("input")
        handed_down = event.body.get("lineage", {})
        if event.to.kind == "workflow":
            first_id = handed_down.get("predecessors", {}).get("first_id", event.to.id)
            child = Child(record, event.to, first_id, digest(record.input))
            self.children.append(child)
            self.history.claim(record, first_id)
        record.is_budgeted = len(handed_down.get("allowances", ())) > len(self.lineage.allowances or ())
        if self.spent_before_budget is None and record.is_budgeted:
            self.spent_before_budget = self.spend

    def on_signal_sent(self, event: runs.SignalSent) -> None:
        self._link(event.ref).signalled = event.to

    def on_waits_heard(self, event: common.WaitsHeard) -> None:
        self.history.hear(self.history.by_ref[event.ref], event.number, event.waits)

    def on_waits_told(self, event: common.WaitsTold) -> None:
        self.waits_told = event.waits

    def on_answered(self, event: common.Answered) -> None:
        self.spend = usage.combine(self.spend, event.usage)
        record = self.history.by_ref[event.ref]
        if self.spent_before_budget is not None and not record.is_budgeted:
            self.spent_before_budget = usage.combine(self.spent_before_budget, event.usage)
        record.output = Packed(event.output, event.exact)
        record.error = event.error
        record.grants = event.grants or ()
        self.history.close(record, "failed" if event.error else "completed", event.timestamp)

    def on_spent(self, event: common.Spent) -> None:
        self.spend = usage.combine(self.spend, event.usage)

    def on_answer_checked(self, event: runs.AnswerChecked) -> None:
        record = self.history.steps[event.step]
        record.output = Packed(event.output, event.exact)
        record.error = event.error
        record.checked = True
        record.status = "failed" if event.error else "completed"

    def on_approval_requested(self, event: common.ApprovalRequested) -> None:
        super().on_approval_requested(event)
        if self.acts.absorb(event, self.history):
            return
        record = self._link(event.ref) if event.round == 1 else self.history.by_ref[event.ref]
        record.approval = event.approval

    def on_decided(self, event: common.Decided) -> None:
        if self.acts.absorb(event, self.history):
            return
        request = self.approvals.requests[event.approval]
        record = self.history.by_ref[request.ref]
        record.decided_unattended = self.paused or self.stall is not None
        approvers = event.approvers if isinstance(event, common.Approved) else []
        said = {"by": event.by, "approvers": approvers, "reason": event.reason}
        record.output = Packed(said | {"at": event.timestamp.isoformat()})
        if isinstance(event, common.Rejected):
            message = f"{record.id!r} was rejected by {event.by}" + (f": {event.reason}" if event.reason else "")
            record.error = Failure(code="rejected", message=message, step=record.id)
        else:
            record.grants = [request.grant]
        self.history.close(record, "failed" if record.error else "completed", event.timestamp)

    def on_step_reopened(self, event: runs.StepReopened) -> None:
        record = self.history.steps[event.step]
        record.attempts += 1
        record.deadline = event.deadline
        self.history.reopen(record)

    def _link(self, ref: str) -> StepRecord:
        """A question directly follows the start of its step."""
        record = self.history.by_ref[ref] = self.history.started[-1]
        record.ref = ref
        return record

    def on_signal_taken(self, event: runs.SignalTaken) -> None:
        """For the notifier alone."""

    def on_signal_rejected(self, event: runs.SignalRejected) -> None:
        self.inbox.read(event.signal)

    def on_reported(self, event: runs.Reported) -> None:
        self.reports += 1
        self.error_just_reported = event.kind == "error"
        if event.kind == "progress":
            self.progress = event.data
        elif event.kind == "state":
            self.state = (self.state if event.mode == "merge" else {}) | (event.data or {})

    def on_idled(self, event: common.Idled) -> None:
        super().on_idled(event)
        if not (self.paused or self.stall):
            self.history.seen = len(self.history.outcomes)

    def on_paused(self, event: runs.Paused) -> None:
        self.paused = True

    def on_resumed(self, event: runs.Resumed) -> None:
        self.paused = False

    def on_stalled(self, event: runs.Stalled) -> None:
        self.stall = event

    def on_mended(self, event: runs.Mended) -> None:
        self.stall = None

    def on_restarted(self, event: runs.Restarted) -> None:
        self._begin_generation(self.history.before(event.from_step) if event.from_step else History())
        counts = dict.fromkeys(("generation", "reports_began_in", "admitted_in"), event.generation)
        self.counts = self.counts.model_copy(update=counts)
        self.inbox = self.inbox.only(set(event.kept_signals or ()))
        self.strikes = 0
        self.reports = 0
        self.is_admitted = False

    def on_continued(self, event: runs.Continued) -> None:
        assert self.start is not None
        counts = {"generation": event.generation, "life_began_in": event.generation, "life": self.counts.life + 1}
        counts["empty_lives"] = 0 if self.history.outcomes or event.signal else self.counts.empty_lives + 1
        start = {**dict(event.beginning), "timestamp": event.timestamp, "closes_generators": True}
        if event.signal is not None:  # it had ended, so its parent has its result, and its place is given back
            self.inbox.spend_start(event.signal)
            self.progress = None
            self.state = {}
            self.is_admitted = False
            counts["admitted_in"] = event.generation
            start["reply_to"] = None
        self.start = self.start.model_copy(update=start)
        self.counts = self.counts.model_copy(update=counts)
        self.acts.forget_earlier_lives()
        self.children = []
        self.asked_once = set()
        self._begin_generation(History())

    def on_restated(self, event: runs.Restated) -> None:
        super().on_restated(event)
        # Or this replica would know of calls that one which loads it from here does not.
        self.acts = Acts()
        self.asked_once = set()

    def on_starts_withdrawn(self, event: runs.StartsWithdrawn) -> None:
        for number in list(self.inbox.starters()):
            self.inbox.spend_start(number)

    def on_unwinding(self, event: runs.Unwinding) -> None:
        self.unwinding = event
        self.paused = False
        self.stall = None
        self.suspects = []

    def on_completed(self, event: runs.RunEnded) -> None:
        self.end, self.suspects = event, []
        self.reports += event.report_to is not None  # an action that outlives the run may still send a notice

    on_errored = on_cancelled = on_completed
