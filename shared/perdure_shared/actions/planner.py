"""What to do next about one call of an action. Nothing here does I/O.

    read the key ─▶ scopes and check ─▶ approval ─▶ began
        ─▶ its lock ─▶ its limit ─▶ scopes and check again ─▶ the attempt ─▶ its outcome ─▶ release the lock ─▶ ended

Each plan works out where the call stands from its events and the ledger, so any replica can take it up at any point.

Worker A reads the key and freezes. Worker B takes over, and the call is cancelled. B writes to the key and to the lock
before it ends the call. A's writes are conditional on what it read, so when it wakes they fail, and it does not pay.
For the same reason B writes to the key before it gives up the lock, whatever it gives it up for.
And B writes to a key or lock that it inherits before it relies on it, since A's last write may still be on its way.
Having lost, A may plan again on the key as it is now. But it first reads its own log, and finds that it was replaced.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from perdure_shared import limits
from perdure_shared.actions import asking, effects
from perdure_shared.actions.action import Action
from perdure_shared.actions.call import ActionCall, CallState
from perdure_shared.actions.findings import Findings, Passed, Reconciled, ScopesUnknown, Stop
from perdure_shared.actions.ledger import LedgerEntry, as_output
from perdure_shared.actions.work import Actions
from perdure_shared.admission.effects import POLL
from perdure_shared.admission.planner import Admissions
from perdure_shared.engine.plan import Effect, Plan, Results
from perdure_shared.errors import Failure
from perdure_shared.events import actions, common, ledger
from perdure_shared.events.event import Event
from perdure_shared.events.tickets import Use
from perdure_shared.store import approvals
from perdure_shared.usercode.retry import doubling_pause
from perdure_shared.values.json import Json

_AFTER_A_CRASH_LOOP = timedelta(hours=1)


def plan_calls(
    calls: Iterable[ActionCall], known: Actions, results: Results, admissions: Admissions, now: datetime
) -> Plan:
    """Plans the next move of each of these awake calls that has no effect running."""
    plan = Plan()
    busy = sum(isinstance(it, effects.CallEffect) for it in results.running.values())
    busy += sum(isinstance(it.effect, effects.CallEffect) for it in results.finished.values())
    for call in calls:
        slot = effects.slot_of(call.ref)
        findings = results.take(slot)
        if findings is None:
            if slot in results.running or busy >= limits.ACTIONS_AT_ONCE:
                continue
            busy += 1
        one = plan_call(call, known.get(call.request.action), findings, admissions, now)
        plan.events += one.events
        plan.effects += one.effects
    return plan


def put_off(call: ActionCall, now: datetime) -> Event:
    """A call that has begun cannot be dropped. It can be kept from killing its process all day."""
    return call.waiting("retry", now + _AFTER_A_CRASH_LOOP, call.wakes)


def plan_call(
    call: ActionCall, action: Action[..., Any] | None, findings: Findings | None, admissions: Admissions, now: datetime
) -> Plan:
    """Either events, or one effect. There is no `action` if a deploy has removed it."""
    if events := _follow_decision(call, action, now):
        return Plan(events)
    if findings is None:
        return _do(effects.ReadLedger(call, may_retry=action is not None and action.idempotent))
    if attempts := findings.key.attempts_of(call.ref):
        return _AfterAnAttempt(call, action, findings, admissions, now).plan(attempts)
    return _BeforeAnAttempt(call, action, findings, admissions, now).plan()


def _follow_decision(call: ActionCall, action: Action[..., Any] | None, now: datetime) -> list[Event]:
    """What an approval comes to needs no look at the ledger."""
    decision = call.decision
    expiry = call.approval.expires_at if call.approval else None
    if call.state is CallState.UNDECIDED and expiry is not None and expiry <= now:
        return call.withdrawal("the request expired")
    if call.state is not CallState.DECIDED:
        return []
    if isinstance(decision, common.Rejected):
        reason = f": {decision.reason}" if decision.reason else ""
        return [call.ended(error=Failure(code="rejected", message=f"rejected by {decision.by}{reason}"))]
    if isinstance(decision, common.ApprovalWithdrawn):
        return [call.ended(error=Failure(code="expired", message=f"nobody approved it, and {decision.reason}"))]
    if action is None or asking.is_asked_of_the_wrong_people(call, action):
        return []
    return [_began(call)]


def _began(call: ActionCall) -> Event:
    return actions.ActionBegan(submission_id=call.request.submission_id, ref=call.ref)


def _do(effect: Effect[Any]) -> Plan:
    return Plan(effects=[effect])


class _Stage:
    """Some steps return None when they have nothing to do, so `a() or b()` is the first that has."""

    def __init__(
        self,
        call: ActionCall,
        action: Action[..., Any] | None,
        findings: Findings,
        admissions: Admissions,
        now: datetime,
    ) -> None:
        self.admissions = admissions
        self.call = call
        self.action = action
        self.findings = findings
        self.key = findings.key
        self.now = now

    @property
    def after_a_pause(self) -> datetime:
        if self.findings.reconciled is not None and self.findings.reconciled.has_spun:
            return self.now + _AFTER_A_CRASH_LOOP
        return self.now + doubling_pause(self.call.waits_so_far)

    @property
    def must_unlock(self) -> bool:
        """Also a lock that it does not hold, so that a frozen worker cannot take it afterwards."""
        return self.findings.lock is not None and not self.findings.has_unlocked

    def unlock(self, **under: Json) -> Plan:
        lock = self.findings.lock
        assert lock is not None
        return _do(effects.Unlock(self.call, self.findings, lock.standing.get(self.call.ref), under))

    def take_place(self, action: Action[..., Any], use: Use) -> Plan | None:
        """None once the call has one, or if the action has no limit."""
        if action.limit is None or self.admissions.place(action.limit, use, self.call.ref) is not None:
            return None
        who = self.call.requester
        return Plan(self.admissions.want(action.limit, use, self.call.ref, who.principal, who.priority))

    def run(self, action: Action[..., Any], use: Use) -> Plan:
        place = self.admissions.place(action.limit, use, self.call.ref)
        return _do(effects.RunAction(self.call, self.findings, action, self.key.commits, place))

    def wait(self, on: actions.ActionWait, until: datetime | None = None, first: Iterable[Event] = ()) -> Plan:
        return Plan([*first, self.call.waiting(on, until, self.findings.wakes)])

    def reconciled(self, attempt: int) -> Reconciled | None:
        """None if the receiver is yet to be asked about this attempt."""
        if self.action is None or self.action.reconciler is None:
            return Reconciled(attempt)
        found = self.findings.reconciled
        return found if found is not None and found.attempt == attempt else None


class _BeforeAnAttempt(_Stage):
    def plan(self) -> Plan:
        call, action = self.call, self.action
        if self.findings.ending is not None:
            return self._end(self.findings.ending)
        if call.is_recalled:
            what = "step" if call.request.submission_id is None else "turn"
            return self._stop(Stop("cancelled", f"its {what} ended before it was attempted"))
        if action is not None and asking.is_asked_of_the_wrong_people(call, action):
            return self._check(action) or self._ask(action)
        if call.state is CallState.UNDECIDED:
            if action is not None and call.has_unchecked_changes and (checking := self._check(action)):
                return checking
            return self._defer_to_the_key() if self.key.settlement else self._await_decision([])
        if action is None:
            return self._stop(Stop("unknown_tool", "the action no longer exists, so nothing was done"))
        if isinstance(self.findings.checked, ScopesUnknown):
            return self._wait_for_scopes()
        if call.request.again and self.key.state != "free":
            return self._defer_to_the_key()
        if self.key.state != "free":
            return self._check(action) or self._defer_to_the_key()
        if call.state is CallState.BEGUN:
            waits = self._take_lock() or self._heed_hold(action) or self.take_place(action, "action")
            return waits or self._check(action) or self._attempt(action)
        return self._check(action) or self._ask(action)

    def _check(self, action: Action[..., Any]) -> Plan | None:
        """None once the call has passed."""
        match self.findings.checked:
            case None:
                return _do(effects.CheckAction(self.call, self.findings, action))
            case Passed():
                return None
            case Stop() as stop:
                return self._stop(stop)
        return self._wait_for_scopes()

    def _wait_for_scopes(self) -> Plan:
        """It lets go of its lock meanwhile, since the scopes of others may be known."""
        if not self.must_unlock:
            return self.wait("scopes", self.after_a_pause)
        if self._holds_lock and (withdrawing := self._withdraw()) is not None:
            return withdrawing
        return self.unlock()

    @property
    def _holds_lock(self) -> bool:
        return self.findings.lock is not None and self.findings.lock.locked_by == self.call.ref

    def _withdraw(self) -> Plan | None:
        """None once no frozen worker can attempt the call any more."""
        call = self.call
        if call.state is not CallState.BEGUN or self.key.state != "free" or self.findings.has_withdrawn:
            return None
        withdraw = effects.AppendLedger(
            call,
            self.findings,
            "key",
            lambda it: it.withdraw(call.ref),
            if_done={"has_withdrawn": True},
            ends_the_call=True,
        )
        return _do(withdraw)

    # Approval

    def _ask(self, action: Action[..., Any]) -> Plan:
        call, checked = self.call, self.findings.checked
        assert isinstance(checked, Passed)
        if checked.proposal is None:
            return Plan([_began(call)])
        if isinstance(checked.proposal, Stop):
            return self._stop(checked.proposal)
        expiry = None if action.approval_timeout is None else self.now + timedelta(seconds=action.approval_timeout)
        requested = asking.approval_request(call, action, checked.proposal, expiry)
        if call.approval is None:
            return self._await_decision([requested])
        return Plan([*call.withdrawal(approvals.OUTDATED), requested])

    def _await_decision(self, first: list[Event]) -> Plan:
        """It also waits on its key, so that nobody is left deciding what another call has settled."""
        if self.action is not None and self.action.has_shared_keys and self.key.add_waiter(self.call.reply_to):
            return self._join_waiters("key", lambda it: it.settlement is None)
        return self.wait("approval", None, first)

    # The ledger

    def _defer_to_the_key(self) -> Plan:
        """Another call has attempted it."""
        key, settlement = self.key, self.key.settlement
        if self.findings.may_be_anothers:
            return self._stop(Stop("conflict", "its key was settled before the App had tenants, so nothing was done"))
        attempt = key.attempts[settlement.attempt - 1 if settlement else -1]
        if attempt.input_hash != self.call.request.input_hash:
            return self._stop(Stop("conflict", "its key was already used with other input, so nothing was done"))
        if key.undone_by is not None:
            return self._stop(Stop("conflict", "its key was settled, and then its undo was run, so nothing was done"))
        if settlement is not None:
            return self._end(self.call.ended(output=settlement.output, exact=settlement.exact, repeat=True))
        if self._holds_lock:  # that call may need it
            return self.unlock()
        return self._wait_on("key", "attempt", lambda it: it.state in ("live", "in_doubt"))

    def _take_lock(self) -> Plan | None:
        """None once the call holds it, or if it has none."""
        lock, ref = self.findings.lock, self.call.ref
        if lock is None:
            return None
        if lock.is_claimed_by(ref, self.findings.lease):
            return None if lock.locked_by == ref else self.wait("lock")
        if ref not in lock.standing and not lock.line.room:
            return self.wait("lock", self.now + POLL)
        return _do(effects.Lock(self.call, self.findings))

    def _heed_hold(self, action: Action[..., Any]) -> Plan | None:
        """A restored log does not know what was done after its export, so the receiver is asked first."""
        call, hold = self.call, self.findings.hold
        assert hold is not None
        if hold.locked_by is None and call.request.timestamp > hold.unlocked_at:
            return None
        deadline = self.now + timedelta(seconds=action.timeout)
        attempt = self.key.next_attempt(call.reply_to, call.request, deadline, idempotent=action.idempotent)
        if (found := self.reconciled(attempt.attempt)) is None:
            return _do(effects.Reconcile(call, self.findings, action, attempt))
        if found.result is not None:
            settled = ledger.Settled(attempt=attempt.attempt, witness="reconcile", **as_output(found.result))
            return _do(effects.AppendLedger(call, self.findings, "key", lambda _: [attempt, settled], self.key.commits))
        if hold.locked_by is not None:
            return self._wait_on("hold", "hold", lambda it: it.locked_by is not None)
        return self.wait("retry", self.after_a_pause) if found.has_failed else None

    def _attempt(self, action: Action[..., Any]) -> Plan:
        if not self.findings.is_checked_under_lock:
            return _do(effects.CheckAction(self.call, self.findings, action))
        return self.run(action, "action")

    def _wait_on(self, book: effects.Book, on: actions.ActionWait, is_taken: Callable[[LedgerEntry], bool]) -> Plan:
        entry: LedgerEntry = getattr(self.findings, book)
        if entry.add_waiter(self.call.reply_to):
            return self._join_waiters(book, is_taken)
        return self.wait(on, None if self.call.ref in entry.waiters else self.now + POLL)

    def _join_waiters(self, book: effects.Book, is_taken: Callable[[LedgerEntry], bool]) -> Plan:
        def join(entry: LedgerEntry) -> list[Event]:
            return entry.add_waiter(self.call.reply_to) if is_taken(entry) else []

        return _do(effects.AppendLedger(self.call, self.findings, book, join))

    # Ending with no attempt

    def _stop(self, stop: Stop) -> Plan:
        return self._end(self.call.ended(error=stop.failure, missing=stop.missing))

    def _end(self, ended: actions.ActionEnded) -> Plan:
        call = self.call
        self.findings = replace(self.findings, ending=ended)
        if (withdrawing := self._withdraw()) is not None:
            return withdrawing
        if self.must_unlock:
            return self.unlock()
        events = call.withdrawal(ended.error.message if ended.error else "its key was settled by another call")
        if ended.missing:
            place = {"submission_id": ended.submission_id, "ref": call.ref}
            events.append(actions.Denied(**place, action=call.request.action, missing=ended.missing))
        return Plan([*events, ended])


class _AfterAnAttempt(_Stage):
    def plan(self, attempts: list[ledger.Attempted]) -> Plan:
        attempt = attempts[-1]
        if (conclusion := self.key.conclusions.get(attempt.attempt)) is not None:
            return self._end(conclusion)
        if self.key.doubt is None:
            return _do(effects.AwaitAttempt(self.call, self.findings, attempt))
        return self._try_again(len(attempts), self.key.doubt) or self._reconcile(attempt, self.key.doubt)

    def _try_again(self, attempts: int, doubt: Failure) -> Plan | None:
        """None if it may not. Without its scopes it stays in doubt."""
        call = self.call
        action = self.action
        findings = self.findings
        if action is None or not action.idempotent or attempts >= limits.IDEMPOTENT_ATTEMPTS:
            return None
        has_paused = call.wait is not None and not findings.has_just_attempted
        if (findings.hold and findings.hold.locked_by) or not (has_paused or doubt.code == "crash"):
            return self.wait("retry", self.after_a_pause)
        if isinstance(findings.checked, Stop) or findings.reconciled is not None:
            return None
        if (waits := self.take_place(action, "retry")) is not None:
            return waits
        if findings.checked is None:
            return _do(effects.CheckAction(call, findings, action, only_scopes=True))
        if isinstance(findings.checked, Passed):
            return self.run(action, "retry")
        return self.wait("retry", self.after_a_pause)

    def _reconcile(self, attempt: ledger.Attempted, doubt: Failure) -> Plan:
        action, number = self.action, attempt.attempt
        if action is None or action.reconciler is None:
            return self._stay_in_doubt(attempt, doubt, None)
        if (found := self.reconciled(number)) is None:
            return _do(effects.Reconcile(self.call, self.findings, action, attempt))
        if found.result is not None:
            return self._conclude(ledger.Settled, number, **as_output(found.result))
        if found.denial is not None:
            return self._conclude(ledger.Freed, number, reason=found.denial)
        until = self.after_a_pause
        if attempt.deadline > self.now:
            until = min(until, attempt.deadline)
        return self._stay_in_doubt(attempt, doubt, until)

    def _conclude(self, kind: type[ledger.Concluded], number: int, **said: Json) -> Plan:
        def conclude(entry: LedgerEntry) -> list[Event]:
            return entry.conclude(kind, number, "reconcile", **said)

        return _do(effects.AppendLedger(self.call, self.findings, "key", conclude, ends_the_call=True))

    def _stay_in_doubt(self, attempt: ledger.Attempted, doubt: Failure, until: datetime | None) -> Plan:
        call, request = self.call, self.call.request
        id = f"{call.requester.address.key}.{call.ref[1:]}-{attempt.attempt}"
        if call.doubt is not None and call.doubt.id == id:
            return self.wait("doubt", until)
        announced = actions.ActionInDoubt(
            submission_id=request.submission_id,
            ref=call.ref,
            id=id,
            action=request.action,
            input=request.input,
            idempotency_key=request.entry,
            requester=call.requester.principal,
            deadline=attempt.deadline,
            error=doubt,
        )
        return self.wait("doubt", until, [announced])

    def _end(self, conclusion: ledger.Concluded) -> Plan:
        request = self.call.request
        if request.lock is not None and self.findings.lock is None:
            return _do(effects.ReadLedger(self.call))
        if isinstance(conclusion, ledger.Settled):
            result = {"output": conclusion.output, "exact": conclusion.exact}
            if self.must_unlock:
                return self.unlock(
                    entry=request.entry, settled=True, input=request.input, input_exact=request.exact, **result
                )
            return Plan([self.call.ended(**result)])
        if self.must_unlock:
            return self.unlock(entry=request.entry)
        who = f" (says {conclusion.by})" if conclusion.by else ""
        why = f": {conclusion.reason}" if conclusion.reason else ""
        return Plan([self.call.ended(error=Failure(code="action_failed", message=f"it did not happen{who}{why}"))])
