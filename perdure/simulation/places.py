"""Places under limits and locks: each is someone's who knows of it, and nobody waits who could go."""

from collections.abc import Iterator, Mapping
from datetime import datetime

from perdure.audit.facts import Facts
from perdure.audit.log_copy import Moment
from perdure_agent.conversation.conversation import Conversation
from perdure_shared.actions.ledger import LedgerEntry, lock_of
from perdure_shared.admission.limiter import Limiter
from perdure_shared.domain.address import Address
from perdure_shared.events import actions, ledger, limiters
from perdure_shared.events.tickets import LimitGranted
from perdure_shared.store.tickets import Ticket
from perdure_shared.usercode.limit import describe
from perdure_workflow.run import Run


def leaks(facts: Mapping[str, Facts], now: datetime) -> Iterator[str]:
    aggregates = [it.aggregate for it in facts.values()]
    owners = [it for it in aggregates if isinstance(it, Run | Conversation)]
    tickets = {id: ticket for owner in owners for id, ticket in owner.tickets.open.items()}
    calls = {ref for owner in owners for ref in owner.actions.open}
    known: set[str] = set()
    for aggregate in aggregates:
        if isinstance(aggregate, Limiter):
            known.update(aggregate.room.places, (it.owner.ref for it in aggregate.line.latest_first()))
            yield from (f"the {describe(aggregate.address)} {it}" for it in _of_a_limit(aggregate, tickets, now))
        elif isinstance(aggregate, LedgerEntry) and aggregate.line and not calls >= aggregate.standing.keys():
            yield f"{aggregate.address} has a call in line that has ended"
    for owner in owners:
        for ticket in owner.tickets.open.values():
            if ticket.id not in known:
                yield f"{owner.address} has a ticket that the {describe(ticket.limit)} does not know"
            if ticket.is_granted and not (isinstance(owner, Run) and owner.live and ticket.wanted.use == "run"):
                yield f"{owner.address} rests, and keeps a place under the {describe(ticket.limit)}"


def _of_a_limit(limiter: Limiter, tickets: Mapping[str, Ticket], now: datetime) -> Iterator[str]:
    def comes_back(id: str) -> bool:
        wait = tickets[id].wait if id in tickets else None
        return wait is not None and wait.until is not None

    if any(id not in tickets for id in (*limiter.room.places, *(it.owner.ref for it in limiter.line.latest_first()))):
        yield "keeps a place or a waiter for nobody"
    elif any(not (tickets[id].is_granted or comes_back(id)) for id in limiter.room.places):
        yield "has granted a place to one who sleeps on"
    is_watched = limiter.watcher is not None and comes_back(limiter.watcher[0])
    if limiter.line and limiter.room.next_grant(now) is not None and not is_watched:
        yield "has room, now or soon, and wakes nobody"


class Rates:
    """A rate's period for a place begins only after its owner has taken the place up."""

    def __init__(self) -> None:
        self._taken_up: dict[str, int] = {}  # by ticket, the sequence
        self._used: dict[str, int] = {}

    def note(self, moment: Moment) -> None:
        for event in moment.events:
            if isinstance(event, LimitGranted):
                self._taken_up[event.ticket] = moment.stored.sequence
            elif isinstance(event, limiters.Used):
                self._used[event.ticket] = moment.stored.sequence

    def breaches(self) -> Iterator[str]:
        for ticket, sequence in self._used.items():
            if sequence < self._taken_up.get(ticket, 0):
                yield f"ticket {ticket} was counted against a rate before anything could begin in its place"


class Locks:
    """A call holds its lock from its attempt until the outcome of that is recorded."""

    def __init__(self) -> None:
        self._locks: dict[str, Address] = {}  # by call
        self._holders: dict[Address, list[tuple[int, str | None]]] = {}  # by lock: from which sequence on
        self._attempts: dict[str, list[int]] = {}  # by call: the sequences of its attempts, and of their outcome

    def note(self, moment: Moment) -> None:
        aggregate, sequence = moment.aggregate, moment.stored.sequence
        for event in moment.events:
            if isinstance(event, actions.ActionBegan) and isinstance(aggregate, Run | Conversation):
                self._note_lock(aggregate, moment, event.ref)
            elif isinstance(event, ledger.Locked):
                self._holders.setdefault(aggregate.address, []).append((sequence, event.ref))
            elif isinstance(event, ledger.Unlocked):
                self._holders[aggregate.address].append((sequence, getattr(event, "to", None)))
            elif isinstance(event, ledger.Attempted):
                self._attempts.setdefault(event.owner.ref, []).append(sequence)
            elif isinstance(event, ledger.Concluded) and isinstance(aggregate, LedgerEntry):
                self._note_outcome(aggregate, event, sequence)

    def _note_outcome(self, key: LedgerEntry, event: ledger.Concluded, sequence: int) -> None:
        if key.is_open(event.attempt):  # or else it is a late result
            self._attempts[key.attempts[-1].owner.ref].append(sequence)

    def _note_lock(self, caller: Run | Conversation, moment: Moment, ref: str) -> None:
        requests = [it for it in moment.events if isinstance(it, actions.ActionRequested) and it.ref == ref]
        request = requests[0] if requests else caller.actions.open[ref].request
        if (lock := lock_of(request)) is not None:
            self._locks[ref] = lock

    def breaches(self) -> Iterator[str]:
        for ref, lock in self._locks.items():
            for sequence in self._attempts.get(ref, ()):
                holders = [holder for since, holder in self._holders.get(lock, ()) if since < sequence]
                if holders[-1:] != [ref]:
                    yield f"call {ref} did not hold {lock} all through its attempt"
