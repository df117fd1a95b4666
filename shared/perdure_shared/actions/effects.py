"""The effects of an action call. Each is given the findings so far, and returns them with its own."""

import asyncio
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, Literal

from perdure_shared.actions.action import Action
from perdure_shared.actions.before_tenants import old_key
from perdure_shared.actions.call import ActionCall, CallState
from perdure_shared.actions.findings import Findings, Reconciled
from perdure_shared.actions.gate import Gate
from perdure_shared.actions.ledger import HOLD, Decide, LedgerEntry, lock_of
from perdure_shared.actions.work import ActionWork
from perdure_shared.admission.effects import waiter_for
from perdure_shared.admission.work import Place
from perdure_shared.engine.plan import Effect, Job
from perdure_shared.errors import ActionFailed, Failure, Refusal, Spinning
from perdure_shared.events.event import Event
from perdure_shared.events.ledger import Attempted
from perdure_shared.telemetry.monitor import log_failure
from perdure_shared.usercode import functions
from perdure_shared.usercode.context import Context
from perdure_shared.values.json import Json

CallJob = Job[ActionWork[Any]]
Book = Literal["key", "hold"]  # the ledger entries that a call deals with, besides its lock


def slot_of(ref: str) -> str:
    return f"action {ref}"


@dataclass
class CallEffect(Effect[ActionWork[Any]]):
    call: ActionCall

    @property
    def slot(self) -> str:
        return slot_of(self.call.ref)

    def is_wanted(self, work: ActionWork[Any]) -> bool:
        """What it finds out is of one input, which an approver may have changed since."""
        call = work.calls.open.get(self.call.ref)
        return call is not None and (call.original is None or call.request is self.call.request)

    async def perform(self, job: CallJob) -> Findings:
        with job.work.working_on(job.work.calls.by_ref[self.call.ref]):  # the plan may have had only a draft of it
            return await self.find_out(job)

    @abstractmethod
    async def find_out(self, job: CallJob) -> Findings: ...


@dataclass
class ReadLedger(CallEffect):
    may_retry: bool = False  # without a person or a reconciler

    @property
    def may_start_at_shutdown(self) -> bool:
        return self.call.state is CallState.BEGUN

    async def find_out(self, job: CallJob) -> Findings:
        findings = await self._read(job)
        old = await old_key(job.work.ledger, job.work.world.access.before_tenants, self.call.request)
        if old is None or findings.key.attempts:
            return findings
        return replace(findings, key=old.entry, may_be_anothers=not old.is_own)

    async def _read(self, job: CallJob) -> Findings:
        call, read = self.call, job.work.ledger.read
        is_only_asking = call.doubt is not None and not self.may_retry  # its reconciler, perhaps for days
        lock = lock_of(call.request)
        if call.state is not CallState.BEGUN or is_only_asking:
            key = await job.work.read_key(call)
            attempts = key.attempts_of(call.ref)
            is_over = bool(attempts) and attempts[-1].attempt in key.conclusions
            return Findings(call.wakes, key, await read(lock) if lock and is_over else None)
        others = map(read, filter(None, [HOLD, lock]))
        key, hold, *locks = await asyncio.gather(job.work.read_key(call), *others)
        return Findings(call.wakes, key, locks[0] if locks else None, hold, job.work.lease.since)


@dataclass
class AppendLedger(CallEffect):
    """With `version`, only if the entry is still at that, and only after the lease is confirmed."""

    findings: Findings
    book: Book
    decide: Decide
    version: int | None = None
    if_done: Mapping[str, Any] = field(default_factory=dict)  # what that adds to the findings
    ends_the_call: bool = False

    @property
    def may_start_at_shutdown(self) -> bool:
        return self.ends_the_call

    async def find_out(self, job: CallJob) -> Findings:
        def decide(entry: LedgerEntry) -> list[Event]:
            return list(self.decide(entry)) if self.version in (None, entry.commits) else []

        if self.version is not None:
            await job.confirm(afresh=self.version > 0)
        address = getattr(self.findings, self.book).address
        is_done, entry = await job.work.ledger.append(address, job.work.by(self.call.requester.principal), decide)
        changes: dict[str, Any] = {self.book: entry, **(self.if_done if is_done else {})}
        return replace(self.findings, **changes)


@dataclass
class Lock(CallEffect):
    """Takes the call's lock, or joins its line, or claims either for this lease."""

    findings: Findings

    async def find_out(self, job: CallJob) -> Findings:
        call = self.call
        work = job.work
        lock = self.findings.lock
        assert lock is not None
        who = call.requester
        waiter = waiter_for(who.address, call.ref, lock.address, who.principal, who.priority)
        await job.confirm()
        appended = await work.ledger.append(
            lock.address, work.by(who.principal), lambda it: it.lock(waiter, work.lease.since)
        )
        return replace(self.findings, lock=appended.entry, checked=None, has_unlocked=False)


@dataclass
class Unlock(CallEffect):
    """Gives up the lock, or the place in its line. Not if a successor has got either since `standing` was read."""

    findings: Findings
    standing: int | None
    under: Mapping[str, Json]

    may_start_at_shutdown = True

    async def find_out(self, job: CallJob) -> Findings:
        ref = self.call.ref
        work = job.work
        lock = self.findings.lock
        assert lock is not None

        def decide(entry: LedgerEntry) -> list[Event]:
            return entry.unlock(ref, work.lease.since, **self.under) if entry.standing.get(ref) == self.standing else []

        await job.confirm()
        appended = await work.ledger.append(lock.address, work.by(self.call.requester.principal), decide)
        return replace(self.findings, lock=appended.entry, has_unlocked=appended.is_done)


@dataclass
class CheckAction(CallEffect):
    findings: Findings
    action: Action[..., Any]
    only_scopes: bool = False

    async def find_out(self, job: CallJob) -> Findings:
        lock = self.findings.lock
        has_lock = lock is None or lock.locked_by == self.call.ref
        checked = await Gate(job, self.action, self.call).check(lock, only_scopes=self.only_scopes)
        return replace(self.findings, checked=checked, is_checked_under_lock=has_lock)


@dataclass
class Reconcile(CallEffect):
    """Asks the receiver about an attempt in doubt, or about one that a restored log may lack."""

    findings: Findings
    action: Action[..., Any]
    attempt: Attempted

    async def find_out(self, job: CallJob) -> Findings:
        """Any check is old by the time that the receiver has answered."""
        return replace(self.findings, reconciled=await self._ask(job), checked=None)

    async def _ask(self, job: CallJob) -> Reconciled:
        action = self.action
        number = self.attempt.attempt
        work = job.work
        # Judged before asking: "nothing happened" says little if the attempt could still act while we asked.
        is_over = work.world.clock.now() >= self.attempt.deadline
        is_over = is_over and not work.attempts.is_running(self.findings.key.address)

        async def reconcile() -> Any:
            assert action.reconciler is not None
            context = _context(job, self.call, self.findings.key, self.attempt)
            context._series = "reconcile"
            return await functions.call(action.reconciler, [action.value(self.call.request.packed)], None, context)

        result, error, _ = await job.run_user_code(reconcile, action.timeout)
        try:
            if error is None:
                return Reconciled(number, action.stored_result(result) if action.is_result(result) else None)
        except Refusal as refusal:
            error = refusal
        if isinstance(error, ActionFailed):
            return Reconciled(number, denial=Failure.of(error).message if is_over else None)
        log_failure(f"reconciling {action.name}", Failure.of(error))
        return Reconciled(number, has_failed=True, has_spun=isinstance(error, Spinning))


@dataclass
class RunAction(CallEffect):
    """Commits the attempt, if the key is still at `version`, and then runs it. `Attempts` records its outcome.

    Any commit up to `version` may be a successor's, so the lease is confirmed after those were read.
    """

    findings: Findings
    action: Action[..., Any]
    version: int
    place: Place | None = None

    async def find_out(self, job: CallJob) -> Findings:
        call = self.call
        work = job.work
        key = self.findings.key
        findings = replace(self.findings, checked=None, reconciled=None)
        await job.confirm(afresh=self.version > 0)
        if work.calls.open[call.ref].is_recalled and not key.attempts_of(call.ref):
            return findings
        deadline = work.world.clock.now() + timedelta(seconds=self.action.timeout)
        attempt = key.next_attempt(call.reply_to, call.request, deadline, idempotent=self.action.idempotent)
        by = work.by(call.requester.principal)
        with work.ledger.repository.open(key.address) as cached:  # so that it is still in the cache afterwards
            is_done, key = await work.ledger.append(
                key.address, by, lambda it: [attempt] if it.commits == self.version else []
            )
            if not is_done:
                return replace(findings, key=key)
            with work.using(self.place):
                work.attempts.launch(self.action, key.address, attempt, _context(job, call, key, attempt), by)
                await _wait_for(work, key, attempt)
            return replace(findings, key=cached.aggregate, has_just_attempted=True)


@dataclass
class AwaitAttempt(CallEffect):
    """For a live attempt that an earlier holder made. Unless it runs in this very process, it is in doubt."""

    findings: Findings
    attempt: Attempted

    may_start_at_shutdown = True

    async def find_out(self, job: CallJob) -> Findings:
        work, key = job.work, self.findings.key
        if work.attempts.is_awaited(key.address):
            await _wait_for(work, key, self.attempt)
            return replace(self.findings, key=await work.ledger.read(key.address))
        await job.confirm(afresh=True)  # or the attempt may be a successor's
        cut_off = Failure(code="crash", message="its process died or fell silent before it recorded an outcome")
        by = work.by(self.call.requester.principal)
        number = self.attempt.attempt
        appended = await work.ledger.append(key.address, by, lambda it: it.doubt_attempt(number, cut_off))
        return replace(self.findings, key=appended.entry)


async def _wait_for(work: ActionWork[Any], key: LedgerEntry, attempt: Attempted) -> None:
    with work.lease.timing((attempt.deadline - work.world.clock.now()).total_seconds()):
        await work.attempts.wait_for(key.address)


def _context(job: CallJob, call: ActionCall, key: LedgerEntry, attempt: Attempted) -> Context:
    earlier = [it for it in key.attempts_of(call.ref) if it.attempt < attempt.attempt]
    source = job.work.source_for(job, call)
    return Context(call.request.entry, len(earlier) + 1, attempt.deadline, call.requester.principal, source)
