"""What each command to a run comes to. No I/O."""

from dataclasses import replace

from perdure_shared import limits
from perdure_shared.domain.identity import Caller
from perdure_shared.domain.shapes import Lineage
from perdure_shared.engine.verbs import Verb
from perdure_shared.engine.waits import parent_of
from perdure_shared.errors import Failure, NotYet, Refusal
from perdure_shared.events import common, runs
from perdure_shared.store.aggregate import Verdict
from perdure_shared.usercode.limit import Limit
from perdure_shared.values.json import Packed, digest
from perdure_shared.wire.commands import (
    Cancel,
    Control,
    Count,
    HearWaits,
    LookAgain,
    Receipt,
    Resolve,
    Restart,
    Signal,
    Start,
)
from perdure_workflow import restarts
from perdure_workflow.run import Run


def begin(run: Run, command: Start, caller: Caller, input: Packed, limit: Limit | None = None) -> Verdict:
    started = runs.Started(
        input=input.json,
        exact=input.exact,
        digest=_fingerprint(command),
        owner=caller.principal,
        metadata=command.metadata,
        origin=command.origin,
        reply_to=command.reply_to,
        lineage=command.lineage_for(caller.sender, caller.principal),
    )
    caller.check_new_id(run.id, "id")
    priority = started.lineage.priority if started.lineage else None
    queued = [] if limit is None else [run.tickets.want(limit, "run", run.place_name, started.owner, priority)]
    return Verdict([started, *queued], {"id": run.id, "duplicate": False}, wakes=True)


def repeated_start(run: Run, command: Start, caller: Caller) -> Verdict | None:
    if run.start is None and run.end is None:
        return None
    if run.start is not None and run.start.digest != _fingerprint(command):
        raise Refusal("conflict", f"id: {run.address} exists, and was started with another payload")
    return Verdict([], {"id": run.id, "duplicate": True})


def _fingerprint(command: Start) -> str:
    return digest(command.model_dump(include={"input", "metadata", "origin", "reply_to"}))


def signal(run: Run, command: Signal, caller: Caller) -> Verdict:
    _must_exist(run)
    if (repeated := repeated_signal(run, command)) is not None:
        return repeated
    _must_be_live(run)
    return _deliver(run, command, caller, None)


def repeated_signal(run: Run, command: Signal) -> Verdict | None:
    is_repeat = run.is_repeat("signal", command.idempotency_key, _signal_fingerprint(command))
    return Verdict([], {"id": run.id, "duplicate": True}) if is_repeat else None


def signal_with_start(run: Run, command: Signal, caller: Caller, input: Packed, limit: Limit | None) -> Verdict:
    if run.id.startswith("_") or (run.start is None and run.end is not None):
        raise Refusal("invalid", f"start: {run.address} is for the services alone to start")
    if run.start is None:
        start = Start(id=run.id, input=command.start, lineage=command.lineage, priority=command.priority)
        begun = begin(run, start, caller, input, limit)
        return replace(begun, events=[*begun.events, *_deliver(run, command, caller, None).events])
    lineage = command.lineage_for(caller.sender, caller.principal)
    if caller.principal != run.owner:  # it will act as its owner, on an input that this caller must then not approve
        lineage = (lineage or Lineage()).model_copy(update={"via": caller.principal})
    verdict = _deliver(run, command, caller, runs.Beginning(input=input.json, exact=input.exact, lineage=lineage))
    if run.end is None:
        return verdict
    signalled = next(it for it in verdict.events if isinstance(it, runs.Signalled))
    return replace(verdict, events=[*verdict.events, run.started_again(run.inbox.received + 1, signalled)], wakes=True)


def _signal_fingerprint(command: Signal) -> str | None:
    return None if command.idempotency_key is None else digest(command.name, command.payload)


def _deliver(run: Run, command: Signal, caller: Caller, start: runs.Beginning | None) -> Verdict:
    if len(run.inbox) >= limits.UNREAD_SIGNALS:
        raise Refusal("too_large", f"{run.address} already has {limits.UNREAD_SIGNALS:,} unread signals")
    event = runs.Signalled(
        name=command.name,
        payload=command.payload,
        exact=command.exact,
        sent_at=caller.sent_at,
        idempotency_key=command.idempotency_key,
        digest=_signal_fingerprint(command),
        start=start,
        came_with_start=command.start is not None or None,
    )
    taken = [] if command.reply_to is None else [runs.SignalTaken(reply_to=command.reply_to)]
    awaited = any(record.signal == command.name for record in run.history.open.values())
    return Verdict([event, *taken], {"id": run.id, "duplicate": False}, wakes=awaited and not run.paused)


def pause(run: Run, command: Control, caller: Caller) -> Verdict:
    _must_be_live(run)
    if run.unwinding:
        raise Refusal("conflict", f"{run.address} is already ending")
    return Verdict([] if run.paused else [runs.Paused(reason=command.reason)], {"id": run.id})


def resume(run: Run, command: Control, caller: Caller) -> Verdict:
    _must_be_live(run)
    events = [runs.Resumed(reason=command.reason)] if run.paused or run.stall else []
    return Verdict(events, {"id": run.id}, wakes=True)


def cancel(run: Run, command: Cancel, caller: Caller) -> Verdict:
    verdict = _cancel(run, command, caller)
    if not command.final or next(run.inbox.starters(), None) is None:
        return verdict
    ending = [event for event in verdict.events if not isinstance(event, runs.Continued)]
    return replace(verdict, events=[runs.StartsWithdrawn(), *ending])


def _cancel(run: Run, command: Cancel, caller: Caller) -> Verdict:
    if not caller.is_service:  # a parent's cancel may overtake its start, and then keeps its place
        _must_exist(run)
    if run.end is not None or (run.unwinding and not run.stall):
        return Verdict([], {"id": run.id, "status": run.status})
    if run.unwinding:  # its compensations no longer fit the code, and someone insists
        events = run.finish(run.unwinding.status, run.unwinding.error)
    else:
        reason = command.reason or f"cancelled by {caller.principal}"
        events = run.halt("cancelled", Failure(code="cancelled", type="Cancelled", message=reason))
    status = next((it.TOPIC for it in events if isinstance(it, runs.RunEnded)), "running")
    goes_on = not isinstance(events[-1], runs.RunEnded)  # to unwind, or in a generation that a signal starts
    return Verdict(events, {"id": run.id, "status": status}, wakes=goes_on or run.has_more_to_do)


def restart(run: Run, command: Restart, caller: Caller) -> Verdict:
    _must_exist(run)
    if run.start is None or (run.unwinding and run.end is None and not run.stall):
        raise Refusal("conflict", f"{run.address} is ending, or was cancelled before it began")
    kept = restarts.kept_by(run.history, command.from_step, run.address)
    scopes = restarts.check_approvals(kept, run.lineage, caller)
    signals = [number for number, it in run.inbox.unread.items() if command.keep_signals or it.came_with_start]
    restarted = runs.Restarted(
        generation=run.generation + 1,
        from_step=command.from_step,
        reason=command.reason,
        scopes=scopes,
        kept_signals=signals or None,
    )
    receipt: Receipt = {"id": run.id, "generation": restarted.generation}
    if dropped := len(run.inbox) - len(signals):
        receipt["dropped_signals"] = dropped
    return Verdict([*run.abandon(run.history.open.values(), "the run was restarted"), restarted], receipt, wakes=True)


def hear_waits(run: Run, command: HearWaits, caller: Caller) -> Verdict:
    record = run.history.by_ref.get(command.ref)
    if run.start is None or record is None or record.id not in run.history.open or command.number <= record.waits_heard:
        return Verdict()
    heard = common.WaitsHeard(ref=command.ref, number=command.number, waits=command.waits)
    return Verdict([heard], wakes=parent_of(run.start.reply_to) is not None)


def resolve(run: Run, command: Resolve, caller: Caller) -> Verdict:
    record = run.history.by_ref.get(command.ref)
    if record is not None and record.id in run.history.open:
        return Verdict([common.Answered(**command.outcome())], wakes=True)
    if record is None or record.status == "abandoned" or record.timed_out:
        return count(run, command, caller)  # too late, but it was paid for
    return Verdict()


def count(run: Run, command: Count, caller: Caller) -> Verdict:
    if run.start is None or not command.usage:
        return Verdict()
    return Verdict([common.Spent(usage=command.usage, reply_to=run.start.reply_to if run.end else None)])


def look_again(run: Run, command: LookAgain, caller: Caller) -> Verdict:
    return run.tickets.look_again(command.ref) or run.actions.look_again(command)


def _must_exist(run: Run) -> None:
    if run.start is None and run.end is None:
        raise NotYet(f"there is no {run.address}")


def _must_be_live(run: Run) -> None:
    _must_exist(run)
    if run.end is not None:
        raise Refusal("conflict", f"{run.address} has ended: it is {run.status}")


# The service adds what needs the app: `start`, `settle`, `approve`, and a `signal` that may start its run.
VERBS: dict[str, Verb[Run]] = {
    "signal": Verb(Signal, signal),
    "pause": Verb(Control, pause),
    "resume": Verb(Control, resume),
    "cancel": Verb(Cancel, cancel),
    "restart": Verb(Restart, restart),
    "look_again": Verb(LookAgain, look_again, internal=True),
    "waits": Verb(HearWaits, hear_waits, internal=True),
    "count": Verb(Count, count, internal=True),
    "resolve": Verb(Resolve, resolve, internal=True),
}
