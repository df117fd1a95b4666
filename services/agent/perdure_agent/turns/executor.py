"""Follows one call of an action to its end.

    permission, check, ledger look-up, approval ─▶ began ─▶ lock ─▶ permission and check again
        ─▶ the ledger's attempt ─▶ the effect ─▶ the ledger's outcome ─▶ unlock ─▶ ended

Each pass works out where the call stands from the conversation and the ledger alone, so any replica can take it up at
any point. Taking a lock or making an attempt is conditional on the very version that was read before the lease was
confirmed, and giving up always moves that version. So a process that was frozen in between can do neither.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta

from perdure_agent import hooks
from perdure_agent.action import Action
from perdure_agent.conversation.action_call import ActionCall
from perdure_agent.ledger import HOLD, Ledger, LedgerEntry, as_output
from perdure_agent.turns import spans
from perdure_agent.turns.context import TurnContext
from perdure_agent.turns.effects import Effects
from perdure_agent.turns.gate import Gate, Stopped
from perdure_shared import limits
from perdure_shared.domain.shapes import ReplyTo
from perdure_shared.errors import Failure, ScopesUnavailable
from perdure_shared.events import common, ledger
from perdure_shared.events import conversations as events
from perdure_shared.events.event import Event
from perdure_shared.store import approvals
from perdure_shared.store.commits import By
from perdure_shared.usercode.context import Context
from perdure_shared.values.json import Json, Note

_LONGEST_PAUSE = 3_600
_POLL_SECONDS = 30  # for a call that found no room among the waiters


class Follower:
    def __init__(self, scope: TurnContext, book: Ledger, effects: Effects, call: ActionCall) -> None:
        self._scope = scope
        self._lease = scope.lease
        self._ledger = book
        self._effects = effects
        self._call = call
        self._request = call.request
        self._me = ReplyTo(**scope.conversation.address._asdict(), ref=call.ref)
        tool = scope.connected.tools.get(call.request.action)
        self._action = tool if isinstance(tool, Action) else None  # a deploy may have removed it
        self._gate = None if self._action is None else Gate(scope, book, self._action, call)
        self._wakes = call.wakes
        self._rested = call.wait is not None  # since its last attempt

    async def run(self) -> None:
        call = self._call
        self._scope.enter()
        with spans.tool(call.call, call.trace) as span:
            await self._run()
            if call.end is not None:
                spans.describe_call(
                    span, self._request.input, call.end.output, call.end.error.code if call.end.error else None
                )

    async def _run(self) -> None:
        call = self._call
        while call.end is None and not call.waits(self._lease.now()):
            self._wakes = call.wakes
            entry = await self._ledger.read(self._request.action, self._request.entry)
            attempts = entry.attempts_of(call.ref)
            if self._lease.closing and not attempts:
                return
            try:
                await (self._follow(entry, attempts) if attempts else self._approach(entry))
            except Stopped as stopped:
                await self._end(error=stopped.failure, missing=stopped.missing)
            except ScopesUnavailable:
                await self._wait_for_scopes(attempted=bool(attempts))
        if call.submission.status(self._lease.now()) == "waiting":
            self._scope.stream.write("status", status="waiting")
            await self._scope.stream.flush()
        if call.end is not None and call.call.deferred:
            await self._scope.tell_hook("after_tool_call", lambda: hooks.tool_call_info(call.call, self._scope.info))

    # Before any attempt

    async def _approach(self, entry: LedgerEntry) -> None:
        call, request, version = self._call, self._request, entry.commits
        self._check_decision()
        if call.undecided and call.due is not None and call.due <= self._lease.now():
            return await self._commit(lambda: call.withdrawal("the request expired"))
        if self._gate is not None and self._is_asked_of_the_wrong_people():
            return await self._ask(self._gate)
        if call.undecided:
            return await (self._defer_to(entry) if entry.settlement else self._await_decision([]))
        if self._gate is None:
            raise Stopped("unknown_tool", "the action no longer exists, so nothing was done")
        if call.began and entry.state == "free":
            return await self._attempt(self._gate, version)
        if call.decision is None or entry.state != "free":
            await self._gate.admit()
        if entry.commits != version:
            return None
        if entry.state != "free":
            return await self._defer_to(entry)
        if call.approval is None and self._gate.rule("approval"):
            return await self._ask(self._gate)
        began = events.ActionBegan(submission_id=request.submission_id, ref=call.ref)
        return await self._commit(lambda: [began])

    def _is_asked_of_the_wrong_people(self) -> bool:
        """A deploy has changed who may decide, and the call has not begun."""
        action, asked = self._action, self._call.approval
        if action is None or asked is None or self._call.began or not action.options.get("approval"):
            return False
        return asked.scope != action.approver_scope

    def _check_decision(self) -> None:
        decision = self._call.decision
        if isinstance(decision, common.Rejected):
            raise Stopped(
                "rejected", f"rejected by {decision.by}" + (f": {decision.reason}" if decision.reason else "")
            )
        if isinstance(decision, common.ApprovalWithdrawn):
            raise Stopped("expired", f"nobody approved it, and {decision.reason}")
        if self._call.submission.end is not None:
            raise Stopped("cancelled", "its turn ended before it was attempted")

    async def _defer_to(self, entry: LedgerEntry) -> None:
        """Another call has the key."""
        attempt = entry.attempts[entry.settlement.attempt - 1 if entry.settlement else -1]
        if attempt.input_hash != self._request.input_hash:
            raise Stopped("conflict", "its key was already used with other input, so nothing was done")
        if entry.settlement is not None:
            return await self._end(output=entry.settlement.output, repeat=True)
        await self._wait_on(self._request.entry, "attempt", lambda it: it.state in ("live", "in_doubt"))

    async def _ask(self, gate: Gate) -> None:
        assert self._action is not None
        action, request, submission = self._action, self._request, self._call.submission
        expiry, earlier = action.approval_timeout, self._call.approval
        round = 1 if earlier is None else earlier.round + 1
        requested = common.ApprovalRequested(
            approval=approvals.approval_id(self._me.address, self._call.ref, request.input, round),
            round=round,
            ref=self._call.ref,
            action=request.action,
            summary=gate.rule("summary"),
            input=request.input,
            permissions=sorted(gate.rule("permissions")),
            risk=action.options.get("risk"),
            scope=action.approver_scope,
            requester=submission.principal,
            via=submission.lineage.via,
            expires_at=None if expiry is None else self._lease.now() + timedelta(seconds=expiry),
        )
        if earlier is None:
            return await self._await_decision([requested])

        def again() -> list[Event]:
            is_rejected = isinstance(self._call.decision, common.Rejected)
            return [] if is_rejected else [*self._call.withdrawal(approvals.OUTDATED), requested]

        await self._commit(again)

    async def _await_decision(self, first: Sequence[Event]) -> None:
        """It also waits on its key, so that nobody is left deciding what another call has settled."""
        if self._action is not None and self._action.options.get("once_per") is not None:
            await self._append(self._request.entry, lambda it: [] if it.settlement else it.add_waiter(self._me))
            if (await self._ledger.read(self._request.action, self._request.entry)).settlement is not None:
                return
        await self._wait("approval", None, first)

    async def _attempt(self, gate: Gate, version: int) -> None:
        ref, lock_id = self._call.ref, self._request.lock
        if lock_id is not None:
            lock = await self._ledger.read(self._request.action, lock_id)
            if lock.locked_by is None:
                await self._swap(lock_id, lock.commits, ledger.Locked(ref=ref))
                return
            if lock.locked_by != ref:
                return await self._wait_on(lock_id, "lock", lambda it: it.locked_by not in (None, ref))
        if await self._is_held(gate, version):
            return None
        await gate.admit()
        await self._lease.confirm()
        self._check_decision()
        await self._launch(version)

    async def _is_held(self, gate: Gate, version: int) -> bool:
        """A restored log does not know what was done after its export, so the receiver is asked first."""
        hold = await self._ledger.read(HOLD.name, HOLD.id)
        if not hold.locked_by and self._request.timestamp > hold.unlocked_at:
            return False
        attempt, count = await self._next_attempt()
        finding = await gate.reconcile(self._context(attempt, count))
        if finding.happened:
            settled = ledger.Settled(attempt=attempt.attempt, witness="reconcile", **as_output(finding.output))
            await self._swap(self._request.entry, version, attempt, settled)
        elif hold.locked_by:
            await self._wait_on(HOLD.id, "hold", lambda it: it.locked_by is not None)
        elif finding.failed:
            await self._wait("retry", self._pause)
        else:
            return False
        return True

    @property
    def _pause(self) -> datetime:
        return self._lease.now() + timedelta(seconds=min(2 ** min(self._call.waits_so_far, 20), _LONGEST_PAUSE))

    async def _next_attempt(self) -> tuple[ledger.Attempted, int]:
        assert self._action is not None
        entry = await self._ledger.read(self._request.action, self._request.entry)
        deadline = self._lease.world.clock.now() + timedelta(seconds=self._action.timeout)
        attempt = entry.next_attempt(self._me, self._request, deadline, idempotent=self._action.idempotent)
        return attempt, len(entry.attempts_of(self._call.ref)) + 1

    async def _launch(self, version: int) -> None:
        assert self._action is not None
        attempt, count = await self._next_attempt()
        if await self._swap(self._request.entry, version, attempt):
            self._rested = False
            self._effects.launch(self._action, self._request.entry, attempt, self._context(attempt, count))

    async def _swap(self, id: str, version: int, *decided: Event) -> bool:
        await self._lease.confirm()
        return await self._append(id, lambda it: decided if it.commits == version else [])

    # After an attempt

    async def _follow(self, entry: LedgerEntry, attempts: list[ledger.Attempted]) -> None:
        request, number = self._request, attempts[-1].attempt
        if isinstance(conclusion := entry.conclusions.get(number), ledger.Settled):
            await self._end(output=conclusion.output, exact=conclusion.exact, attempted=True)
        elif conclusion is not None:
            who = f" (says {conclusion.by})" if conclusion.by else ""
            message = f"it did not happen{who}" + (f": {conclusion.reason}" if conclusion.reason else "")
            await self._end(error=Failure(code="action_failed", message=message), attempted=True)
        elif entry.state == "in_doubt":
            await self._resolve_doubt(entry, attempts)
        elif self._effects.is_awaited(request.entry):
            with self._lease.timing((attempts[-1].deadline - self._lease.world.clock.now()).total_seconds()):
                await self._effects.wait_for(request.entry)
        else:
            await self._lease.confirm()
            cut_off = Failure(code="crash", message="its process died or fell silent before it recorded an outcome")
            await self._append(request.entry, lambda it: it.doubt_attempt(number, cut_off))

    async def _resolve_doubt(self, entry: LedgerEntry, attempts: list[ledger.Attempted]) -> None:
        action, attempt, version, doubt = self._action, attempts[-1], entry.commits, entry.doubt
        assert doubt is not None
        pause = self._pause
        if action is not None and action.idempotent and len(attempts) < limits.IDEMPOTENT_ATTEMPTS:
            held = (await self._ledger.read(HOLD.name, HOLD.id)).locked_by
            if held or self._lease.closing or not (self._rested or doubt.code == "crash"):
                return await self._wait("retry", pause)
            assert self._gate is not None
            with suppress(Stopped):  # without its scopes it stays in doubt
                await self._gate.check_scopes()
                return await self._launch(version)
        if action is None or action.reconciler is None:
            until = None
        elif await self._reconcile(attempt, len(attempts)):
            return None
        else:
            until = min(pause, attempt.deadline) if attempt.deadline > self._lease.now() else pause
        id = f"{self._me.address.key}.{self._call.ref[1:]}-{attempt.attempt}"
        announced = events.ActionInDoubt(
            submission_id=self._request.submission_id,
            ref=self._call.ref,
            id=id,
            action=self._request.action,
            input=self._request.input,
            idempotency_key=self._request.entry,
            requester=self._call.submission.principal,
            deadline=attempt.deadline,
            error=doubt,
        )
        known = self._call.doubt is not None and self._call.doubt.id == id
        return await self._wait("doubt", until, [] if known else [announced])

    async def _reconcile(self, attempt: ledger.Attempted, count: int) -> bool:
        entry, number = self._request.entry, attempt.attempt
        # Judged before asking: "nothing happened" says little if the attempt could still act while we asked.
        is_over = self._lease.world.clock.now() >= attempt.deadline and not self._effects.is_running(entry)
        assert self._gate is not None
        happened, output, denial, _ = await self._gate.reconcile(self._context(attempt, count))
        if happened:
            await self._append(entry, lambda it: it.conclude(ledger.Settled, number, "reconcile", **as_output(output)))
        elif denial is not None and is_over:
            await self._append(entry, lambda it: it.conclude(ledger.Freed, number, "reconcile", reason=denial))
        return happened or (denial is not None and is_over)

    def _context(self, attempt: ledger.Attempted, count: int) -> Context:
        return Context(self._request.entry, count, attempt.deadline, self._call.submission.principal, self._scope)

    # Waiting and ending

    async def _wait_on(self, id: str, on: events.ActionWait, is_taken: Callable[[LedgerEntry], bool]) -> None:
        if on == "attempt" and self._request.lock is not None and self._call.began:
            await self._unlock()  # the key's owner may need it
        await self._append(id, lambda it: it.add_waiter(self._me) if is_taken(it) else [])
        entry = await self._ledger.read(self._book(id), id)
        if is_taken(entry):
            listed = self._call.ref in entry.waiters
            full = len(entry.waiters) >= limits.LEDGER_WAITERS
            if listed or full:
                await self._wait(on, None if listed else self._lease.now() + timedelta(seconds=_POLL_SECONDS))

    async def _wait_for_scopes(self, *, attempted: bool) -> None:
        if self._call.began and self._request.lock is not None and not attempted:
            await self._unlock()  # others' scopes may be known
        await self._wait("retry" if attempted else "scopes", self._pause)

    async def _wait(self, on: events.ActionWait, until: datetime | None, first: Sequence[Event] = ()) -> None:
        submission_id = self._request.submission_id
        waits = events.ActionWaits(
            submission_id=submission_id, ref=self._call.ref, on=on, until=until, wakes=self._wakes
        )
        await self._commit(lambda: [*first, waits])
        self._rested = True

    async def _end(
        self,
        *,
        output: Json = None,
        exact: Note | None = None,
        error: Failure | None = None,
        missing: list[str] | None = None,
        attempted: bool = False,
        repeat: bool = False,
    ) -> None:
        call, request = self._call, self._request
        if call.began and not attempted:
            withdrawn = ledger.Withdrawn(ref=call.ref)
            if not await self._append(request.entry, lambda it: [] if it.attempts_of(call.ref) else [withdrawn]):
                return  # a holder that we replaced made an attempt after all
        if call.began and request.lock is not None:
            values = {"input": request.input, "input_exact": request.exact, "output": output, "exact": exact}
            settled = {"settled": True, **values} if error is None else {}
            await self._unlock(**({"entry": request.entry, **settled} if attempted else {}))
        place = {"submission_id": request.submission_id, "ref": call.ref}
        denied = [events.Denied(**place, action=request.action, missing=missing)] if missing else []
        ended = events.ActionEnded(**place, output=output, error=error, missing=missing, repeat=repeat or None)
        await self._commit(
            lambda: [*call.withdrawal("its key was settled by another call"), *denied, call.passed_up(ended)]
        )

    async def _unlock(self, **under: Json) -> None:
        assert self._request.lock is not None
        await self._swap_always(self._request.lock, lambda it: it.unlock(self._call.ref, **under))

    async def _swap_always(self, id: str, decide: Callable[[LedgerEntry], Sequence[Event]]) -> None:
        """As `_swap`, until it goes through: a frozen process must not release what its successor has taken again."""
        while True:
            entry = await self._ledger.read(self._request.action, id)
            (event,) = decide(entry)
            if await self._swap(id, entry.commits, event):
                return

    async def _append(self, id: str, decide: Callable[[LedgerEntry], Sequence[Event]]) -> bool:
        by = By(sender="_agent", principal=self._call.submission.principal)
        return await self._ledger.commit(self._book(id), id, by, decide)

    def _book(self, id: str) -> str:
        return HOLD.name if id == HOLD.id else self._request.action

    async def _commit(self, decide: Callable[[], Sequence[Event]]) -> None:
        """A cancel ends a call that has not begun."""
        await self._lease.commit(lambda: decide() if self._call.end is None else [])
