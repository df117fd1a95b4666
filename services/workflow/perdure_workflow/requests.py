"""What workflow code can ask for. Each kind says which events start it, and what its record means to the code."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

from perdure_shared import limits
from perdure_shared.actions.action import Action
from perdure_shared.actions.keys import own_key
from perdure_shared.admission.planner import Admissions
from perdure_shared.domain.kinds import Kind
from perdure_shared.domain.shapes import Predecessors
from perdure_shared.domain.usage import Budget
from perdure_shared.errors import (
    ActionFailed,
    ApprovalRejected,
    Failure,
    PerdureError,
    Refusal,
    StepFailed,
    WaitTimeout,
)
from perdure_shared.events import common, runs
from perdure_shared.events.actions import ActionRequested
from perdure_shared.events.event import Event
from perdure_shared.ports import Entropy
from perdure_shared.store import approvals
from perdure_shared.usercode.limit import Limit
from perdure_shared.usercode.retry import Retry
from perdure_shared.usercode.signatures import Function
from perdure_shared.values.codec import Codec, codec
from perdure_shared.values.exact.likeness import Likeness
from perdure_shared.values.json import Json, Packed, digest, dumps
from perdure_shared.wire.commands import NoticeDraft
from perdure_shared.wire.notices import Routing
from perdure_workflow.earlier import Earlier
from perdure_workflow.history import StepRecord
from perdure_workflow.run import Run

_MAY_BE_A_REPEAT = (
    "this may repeat what was done before a restart, at this step or by another child, so nothing was done; "
    "if it is another effect, give the action a once_per"
)


@dataclass
class NextCommit:
    """The commit in which steps are about to start."""

    run: Run
    now: datetime
    entropy: Entropy
    budgets: Sequence[Budget]  # the workflow's own
    routing: Routing
    actions: Mapping[str, Action[..., Any]]  # the app's
    obstacle: str | None  # why this process cannot call them, or use a limit
    earlier: Earlier | None  # it has been read, if an act or a child is to start
    admissions: Admissions
    claims: set[Hashable] = field(default_factory=set)
    reports: int = 0
    notice_keys: set[str | None] = field(default_factory=set)

    @property
    def principal(self) -> str:
        return self.run.owner or ""

    def __contains__(self, claim: object) -> bool:
        """Whether a step has claimed it: here, in an earlier commit, or before the run continued as new."""
        if self.earlier is not None and claim in self.earlier.past.claims:
            return True
        return claim in self.claims or claim in self.run.history.claims

    def after(self, seconds: float | None) -> datetime | None:
        return None if seconds is None else self.now + timedelta(seconds=seconds)


@dataclass(kw_only=True)
class Request:
    kind: str
    id: str = ""
    output: Codec[Any] = field(default_factory=lambda: codec(Any))
    timeout: float | None = None

    @property
    def needs_earlier(self) -> bool:
        return self.kind in ("act", "child")

    def start(self, commit: NextCommit) -> list[Event]:
        return [runs.StepStarted(step=self.id, kind=self.kind, deadline=commit.after(self.timeout))]

    def result(self, record: StepRecord) -> Any:
        return self.output.unpack(record.output, "result")

    def failure(self, record: StepRecord) -> PerdureError:
        assert record.error is not None
        if record.timed_out:
            return WaitTimeout(record.error.message)
        return StepFailed(f"step {record.id!r} failed", record.error.model_copy(update={"step": record.id}))


@dataclass(kw_only=True)
class DoRequest(Request):
    """A `do`, or its `undo`."""

    kind: str = "do"
    timeout: float
    fn: Function
    args: Sequence[Any]
    retry: Retry
    undo: Function | None = None
    undoes: StepRecord | None = None  # an act
    limit: Limit | None = None

    def start(self, commit: NextCommit) -> list[Event]:
        return [runs.StepStarted(step=self.id, kind=self.kind, undoable=True if self.undo else None)]

    def queue(self, commit: NextCommit) -> list[Event]:
        """In place of `start`, until it has a place under its limit."""
        assert self.limit is not None
        run = commit.run
        first = [] if self.id in run.history.steps else [runs.StepQueued(step=self.id, kind=self.kind)]
        return [*first, *commit.admissions.want(self.limit, "step", self.id, commit.principal, run.lineage.priority)]


@dataclass(kw_only=True)
class ActRequest(Request):
    """`requested` lacks what follows from the step's id. It is a `Failure` if the arguments or the key are no good."""

    kind: str = "act"
    action: Action[..., Any]
    requested: ActionRequested | Failure
    undo: Function | None = None

    def start(self, commit: NextCommit) -> list[Event]:
        started = runs.StepStarted(step=self.id, kind=self.kind, undoable=True if self.undo else None)
        requested = self._with_its_key(commit)
        if isinstance(requested, Failure):
            return [started, runs.StepFailed(step=self.id, error=requested.model_copy(update={"step": self.id}))]
        commit.claims.add(requested.entry)
        return [started, requested.model_copy(update={"ref": commit.run.ref(self.id)})]

    def _with_its_key(self, commit: NextCommit) -> ActionRequested | Failure:
        action = self.action
        requested = self.requested
        run = commit.run
        earlier = commit.earlier
        assert earlier is not None
        if commit.actions.get(action.name) is not action:
            message = f"the App lacks this action, so nothing was done: add {action.name} to App(actions=[...])"
            return Failure(code="unknown_tool", message=message)
        if isinstance(requested, Failure):
            return requested
        if not action.has_shared_keys:
            requested = requested.model_copy(update={"entry": own_key(action.name, run.first_ref(self.id))})
        if (same := earlier.same_call(action, requested, commit)) is not None:
            return same.model_copy(update={"again": True})
        if action.has_shared_keys:
            return requested
        if earlier.may_be_a_repeat(action, requested, self.id, commit):
            return Failure(code="conflict", message=_MAY_BE_A_REPEAT)
        if requested.entry in commit or earlier.has_used(requested.entry):  # that call is another step's to take over
            return requested.model_copy(update={"entry": own_key(action.name, f"{run.ref(self.id)} afresh")})
        return requested

    def result(self, record: StepRecord) -> Any:
        if record.output == Packed(None):  # a person may settle an action without giving its result
            return None
        try:
            return super().result(record)
        except Refusal as refusal:
            raise Refusal("invalid", f"{refusal}; the action did happen, so correct its return annotation") from None

    def failure(self, record: StepRecord) -> PerdureError:
        assert record.error is not None
        code = record.error.code
        message = f"step {record.id!r}: {record.error.message}"
        if code == "rejected":
            return ApprovalRejected(message, by=record.output.json["by"], reason=record.output.json["reason"])
        return WaitTimeout(message) if code == "expired" else ActionFailed(message, code=code)


@dataclass(kw_only=True)
class SleepUntil(Request):
    kind: str = "sleep"
    until: datetime

    def start(self, commit: NextCommit) -> list[Event]:
        return [runs.StepStarted(step=self.id, kind=self.kind, deadline=self.until)]


@dataclass(kw_only=True)
class SignalWait(Request):
    kind: str = "signal"
    signal: str

    def start(self, commit: NextCommit) -> list[Event]:
        deadline = commit.after(self.timeout)
        schema = self.output.schema_for_a_form()
        shape = schema if schema and len(dumps(schema)) <= limits.SIGNAL_SCHEMA_BYTES else None
        return [
            runs.StepStarted(step=self.id, kind=self.kind, deadline=deadline, signal=self.signal, signal_schema=shape)
        ]


@dataclass(kw_only=True)
class SendSignal(Request):
    """It ends once the other run has the signal, so two that are awaited in turn arrive in that order."""

    kind: str = "send"
    workflow: str
    body: dict[str, Json]

    def start(self, commit: NextCommit) -> list[Event]:
        run = commit.run
        # What it starts is no child, and two runs may start each other for years.
        lineage = run.lineage.handed_down(grants=run.history.grants).model_copy(update={"depth": 0})
        body = lineage.added_to(self.body)
        to = run.address.beside("workflow", self.workflow, body.pop("id"))
        sent = runs.SignalSent(ref=run.ref(self.id), to=to, body=body, principal=commit.principal)
        return [*super().start(commit), sent]


@dataclass(kw_only=True)
class ApprovalWait(Request):
    kind: str = "approval"
    summary: str
    about: Json
    scope: str
    approvers: int | None
    likeness: Likeness  # of `about`
    fits: str | None = None  # the id of a request that was found to be this very question

    def start(self, commit: NextCommit) -> list[Event]:
        return [*super().start(commit), self._ask(commit, 1)]

    def is_outdated(self, run: Run, record: StepRecord) -> bool:
        """Whether the log has another question for this step than the code asks now."""
        if record.approval is None or record.approval == self.fits:
            return False
        asked = run.approvals.requests[record.approval]
        is_for_the_same_people = (asked.scope, asked.approvers) == (self.scope, self.approvers)
        if is_for_the_same_people and self.likeness.agrees(asked.input, self.about):
            self.fits = record.approval
        return record.approval != self.fits

    def ask_again(self, commit: NextCommit) -> list[Event]:
        run = commit.run
        earlier = run.approvals.requests[run.history.steps[self.id].approval or ""]
        withdrawn = common.ApprovalWithdrawn(approval=earlier.approval, reason=approvals.OUTDATED)
        return [
            *([withdrawn] if earlier.approval in run.approvals.pending else []),
            runs.StepReopened(step=self.id, deadline=commit.after(self.timeout)),
            self._ask(commit, earlier.round + 1),
        ]

    def _ask(self, commit: NextCommit, round: int) -> common.ApprovalRequested:
        ref = commit.run.ref(self.id)
        return common.ApprovalRequested(
            approval=approvals.approval_id(commit.run.address, ref, self.about, round),
            ref=ref,
            round=round,
            summary=self.summary,
            input=self.about,
            scope=self.scope,
            approvers=self.approvers,
            requester=commit.principal,
            via=commit.run.lineage.via,
            expires_at=commit.after(self.timeout),
        )

    def failure(self, record: StepRecord) -> PerdureError:
        if record.error is None or record.timed_out:
            return super().failure(record)
        decision = record.output.json
        return ApprovalRejected(record.error.message, by=decision["by"], reason=decision["reason"])


@dataclass(kw_only=True)
class Ask(Request):
    """A submission to an agent, or a child run."""

    to_kind: Kind
    to_name: str
    body: dict[str, Json]
    likeness: Likeness  # of a child's input
    cancel_on_timeout: bool

    def is_outdated(self, record: StepRecord) -> bool:
        """Whether a child was given an approval on the strength of another input than the code gives now."""
        return bool(record.grants) and not self.likeness.agrees(record.input, self.body.get("input"))

    def start(self, commit: NextCommit) -> list[Event]:
        run = commit.run
        left = [budget.less(run.spend) for budget in (*commit.budgets, *(run.lineage.budgets or ()))]
        before = run.spend if run.spent_before_budget is None else run.spent_before_budget
        allowances = run.lineage.allowances_with([it.less(before) for it in commit.budgets], run.address.key)
        ref = run.ref(self.id)
        lineage = run.lineage.handed_down(budgets=left, allowances=allowances, grants=run.history.grants)
        if self.to_kind == "workflow":
            lineage = lineage.model_copy(update={"predecessors": self._predecessors(commit)})
        body = lineage.added_to(self.body)
        to = run.address.beside(self.to_kind, self.to_name, body.pop("conversation", None) or ref)
        started = runs.StepStarted(
            step=self.id,
            kind=self.kind,
            deadline=commit.after(self.timeout),
            keep_on_timeout=None if self.cancel_on_timeout else True,
        )
        return [started, common.Asked(ref=ref, to=to, body=body, principal=commit.principal)]

    def _predecessors(self, commit: NextCommit) -> Predecessors | None:
        assert commit.earlier is not None
        ref = commit.run.ref(self.id)
        first_ref = commit.run.first_ref(self.id)
        found = commit.earlier.predecessors(self.to_name, self.id, digest(self.body.get("input")), ref, commit)
        if found is None and first_ref != ref:  # they were pruned, or are just starting such a child themselves
            found = Predecessors(first_id=first_ref)
        commit.claims.add(ref if found is None else found.first_id)
        return found


@dataclass(kw_only=True)
class Note(Request):
    """Ends in the commit that starts it, with a value that is then fixed for good."""

    value: Callable[[NextCommit], Json] = lambda _: None
    report: runs.Reported | None = None

    def start(self, commit: NextCommit) -> list[Event]:
        events = super().start(commit)
        if self.report is not None:
            events.append(self.report.model_copy(update={"to": commit.run.addressee(commit.reports)}))
            commit.reports += 1
        return [*events, runs.StepCompleted(step=self.id, output=self.value(commit))]


@dataclass(kw_only=True)
class NoticeNote(Note):
    """Its refusal is recorded, so that a deploy which adds or removes the channel does not change a replay."""

    kind: str = "report"
    draft: NoticeDraft

    def start(self, commit: NextCommit) -> list[Event]:
        started, completed = super().start(commit)
        try:
            commit.routing.check(self.draft.channel)
            noticed = commit.run.notice(self.draft, commit.reports)
        except Refusal as refusal:
            return [started, runs.StepFailed(step=self.id, error=Failure(code=refusal.code, message=refusal.message))]
        if (key := self.draft.idempotency_key) is not None and key in commit.notice_keys:
            return [started, completed]
        commit.notice_keys.add(key)
        commit.reports += len(noticed)
        return [started, *noticed, completed]
