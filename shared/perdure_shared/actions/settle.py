"""A person's word on an action in doubt. It goes straight to the ledger, so its receipt says whether it won.

The notifier then wakes the call, as it does whoever else waits on the key.
"""

from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import Any

from perdure_shared.actions.call import ActionCall
from perdure_shared.actions.calls import ActionCalls
from perdure_shared.actions.ledger import Ledger, LedgerEntry, as_output, key_of
from perdure_shared.actions.work import Actions
from perdure_shared.aio.allowance import Allowance
from perdure_shared.domain.identity import OPERATE, Caller
from perdure_shared.engine.verbs import Verb
from perdure_shared.errors import Refusal, Spinning
from perdure_shared.events import ledger as events
from perdure_shared.events.event import Event
from perdure_shared.store.aggregate import Verdict
from perdure_shared.store.commits import by
from perdure_shared.values.json import Packed
from perdure_shared.wire.commands import Receipt, Settle, owner_of
from perdure_shared.wire.doubts import may_be_running_until


def call_named(calls: ActionCalls, command: Settle) -> ActionCall | None:
    return calls.by_ref.get(_ref_and_attempt(command.action)[0])


def _ref_and_attempt(doubt_id: str) -> tuple[str, str]:
    """Such an id is `<aggregate>.<ref without its _>-<attempt>`."""
    name, _, attempt = doubt_id.rpartition(".")[2].partition("-")
    return f"_{name}", attempt


async def settle(ledger: Ledger, known: Actions, calls: ActionCalls, command: Settle, caller: Caller) -> Verdict:
    caller.require(OPERATE, "settle an action")
    not_found = Refusal("not_found", f"{owner_of(command.action, 'action')} has no such action")
    ref, number = _ref_and_attempt(command.action)
    call = calls.by_ref.get(ref)
    if call is None or not (number.isascii() and number.isdecimal() and len(number) < 9):
        raise not_found
    attempt = int(number)
    result = Packed(command.result)
    action = known.get(call.request.action)
    if command.happened and command.result is not None and action is not None:
        try:
            with Allowance():  # for users' validators
                result = action.output.accept(Packed(command.result, command.exact), "result", trusted=False)
        except Spinning as error:
            raise Refusal("invalid", error.message) from None

    def decide(entry: LedgerEntry) -> list[Event]:
        if not any(it.attempt == attempt for it in entry.attempts_of(call.ref)):
            raise not_found
        if (earlier := entry.conclusions.get(attempt)) is not None:
            _check_agrees(earlier, command)
            return []
        if not entry.is_open(attempt) or entry.state != "in_doubt":
            raise Refusal("conflict", "it is being attempted again")
        said = {"by": caller.principal, "reason": command.reason}
        if command.happened:
            return entry.conclude(events.Settled, attempt, "person", **as_output(result), **said)
        return entry.conclude(events.Freed, attempt, "person", **said)

    appended = await ledger.append(key_of(call.request), by(caller.sender, caller.principal), decide)
    receipt: Receipt = {"action": command.action, "duplicate": not appended.is_done}
    if not command.happened and (until := _running_until(appended.entry, attempt, call)) > caller.sent_at:
        receipt["may_be_running_until"] = until.isoformat()
    return Verdict([], receipt)


def _running_until(entry: LedgerEntry, attempt: int, call: ActionCall) -> datetime:
    deadline = entry.attempts[attempt - 1].deadline
    return deadline if call.doubt is None else may_be_running_until(deadline, call.doubt.error)


def _check_agrees(earlier: events.Concluded, command: Settle) -> None:
    happened = isinstance(earlier, events.Settled)
    if happened != command.happened or command.result not in (None, getattr(earlier, "output", None)):
        says = f"it {'happened' if happened else 'did not happen'}, says {earlier.by or earlier.witness}"
        raise Refusal("conflict", f"it is no longer in doubt: {says}")


def settle_verb(settling: Callable[[Settle, Caller], Awaitable[Verdict]]) -> Verb[Any]:
    """It has its verdict before the run or conversation is asked, which only keeps the receipt."""
    return Verb(Settle, lambda _, verdict, caller: verdict, prepare=settling, prepare_acts=True, keeps_duplicates=True)
