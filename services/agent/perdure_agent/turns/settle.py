"""A person's word on an action in doubt. It goes straight to the ledger, so its receipt says whether it won."""

from perdure_agent.action import Action
from perdure_agent.conversation.conversation import Conversation
from perdure_agent.ledger import Ledger, LedgerEntry, as_output
from perdure_agent.turns.connected import ConnectedAgent
from perdure_shared.domain.identity import OPERATE, Caller
from perdure_shared.errors import Refusal
from perdure_shared.events import ledger as events
from perdure_shared.events.event import Event
from perdure_shared.store.commits import By
from perdure_shared.values.json import Packed
from perdure_shared.wire.commands import Settle


async def settle(
    ledger: Ledger, connected: ConnectedAgent, conversation: Conversation, command: Settle, caller: Caller
) -> bool:
    """False if it was already settled that way."""
    caller.require(OPERATE, "settle an action")
    ref, _, number = command.action.rpartition(".")[2].partition("-")
    _, call = conversation.calls_by_ref.get(f"_{ref}", (None, None))
    if call is None or call.action is None or not (number.isascii() and number.isdecimal() and len(number) < 9):
        raise Refusal("not_found", f"{conversation.address} has no such action")
    request, attempt, result = call.action.request, int(number), Packed(command.result)
    action = connected.tools.get(request.action)
    if command.happened and command.result is not None and isinstance(action, Action):
        result = action.output.accept(Packed(command.result, command.exact), "result", trusted=False)

    def decide(entry: LedgerEntry) -> list[Event]:
        if not any(it.attempt == attempt for it in entry.attempts_of(call.ref)):
            raise Refusal("not_found", f"{conversation.address} has no such action")
        if (earlier := entry.conclusions.get(attempt)) is not None:
            happened = isinstance(earlier, events.Settled)
            if happened == command.happened and command.result in (None, getattr(earlier, "output", None)):
                return []
            says = f"it {'happened' if happened else 'did not happen'}, says {earlier.by or earlier.witness}"
            raise Refusal("conflict", f"it is no longer in doubt: {says}")
        if not entry.is_open(attempt) or entry.state != "in_doubt":
            raise Refusal("conflict", "it is being attempted again")
        said = {"by": caller.principal, "reason": command.reason}
        if command.happened:
            return entry.conclude(events.Settled, attempt, "person", **as_output(result), **said)
        return entry.conclude(events.Freed, attempt, "person", **said)

    return await ledger.commit(
        request.action, request.entry, By(sender=caller.sender, principal=caller.principal), decide
    )
