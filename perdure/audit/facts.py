"""What the log says about one aggregate: how it stands, what it caused, and what it still owes to others."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any

from perdure.audit.generations import PrunedGenerations, record_of
from perdure.audit.log_copy import LogCopy
from perdure.audit.source import Source
from perdure.audit.whose import Whose
from perdure_agent.conversation import decisions
from perdure_notifier.relay.routes import Outgoing, relays
from perdure_notifier.schedules.ticker import Ticker
from perdure_shared.actions.ledger import key_of, lock_of
from perdure_shared.domain.address import NOTIFIER, Address
from perdure_shared.domain.identity import Caller
from perdure_shared.engine.verbs import Verb
from perdure_shared.errors import PerdureError, Refusal
from perdure_shared.events import actions
from perdure_shared.events.common import Tombstone, Unchanged
from perdure_shared.events.event import NEVER, Event
from perdure_shared.events.runs import start_in
from perdure_shared.store.aggregate import Aggregate, Verdict, refusal_id
from perdure_shared.values.json import to_json
from perdure_shared.wire import commands
from perdure_shared.wire.notices import Routing
from perdure_workflow import decisions as run_decisions

# A command that changes nothing leaves no trace, so the receiver's own decision says whether it is still owed.
# A `submit` or a `deliver` always leaves one.
_VERBS: dict[str, Mapping[str, Verb[Any]]] = {
    "workflow": {
        **run_decisions.VERBS,
        "start": Verb(commands.Start, lambda *given: run_decisions.repeated_start(*given) or Verdict(wakes=True)),
    },
    "agent": decisions.verbs(Routing(), frozenset()),
    "schedule": {
        "resolve": Verb(commands.Resolve, partial(Ticker.resolve, clock=lambda: NEVER)),
        "count": Verb(commands.Count, lambda *_: Verdict()),
    },
}


@dataclass
class Facts:
    aggregate: Aggregate
    last_at: datetime = NEVER
    made: set[str] = field(default_factory=set)  # aggregates that exist only for it
    used: set[str] = field(default_factory=set)  # conversations with names of their own, that it prompted
    ledger: set[str] = field(default_factory=set)
    calls: set[str] = field(default_factory=set)  # of actions
    told: set[str] = field(default_factory=set)  # its parent and its origin
    origin: str | None = None
    owed: list[tuple[str, Outgoing]] = field(default_factory=list)
    owed_from: int | None = None  # the first version that owes something
    pruned_up_to: int = 0  # the last version of a run's old generations that a prune has taken

    def note(self, event: Event) -> None:
        if isinstance(event, actions.ActionRequested):
            self.calls.add(event.ref)
            self.ledger |= {it.key for it in (key_of(event), lock_of(event)) if it}
        elif isinstance(event, Tombstone):
            self.made.update(event.caused or ())
            self.calls.update(event.calls or ())
        elif (start := start_in(event)) is not None and start.origin is not None:
            self.origin = self.aggregate.address.beside("agent", start.origin.agent, start.origin.conversation).key

    @property
    def links(self) -> dict[str, list[str] | None]:
        """For its tombstone."""
        return {"caused": sorted(self.made | self.ledger) or None, "calls": sorted(self.calls) or None}

    @property
    def needs(self) -> set[str]:
        """The conversations that it would miss, while it is unfinished."""
        if not isinstance(self.aggregate, Ticker):
            return self.used | ({self.origin} if self.origin else set())
        if self.aggregate.plan is None:
            return set()
        definition = self.aggregate.plan.definition
        named = definition.body.get("conversation")
        return {Address("agent", definition.target, named, definition.tenant).key} if named else set()

    @property
    def unfinished(self) -> str | None:
        is_gone = self.aggregate.tombstone is not None and self.aggregate.address.kind != "ledger"
        if self.aggregate.outcome is None and not is_gone:
            return "it has not been deleted" if isinstance(self.aggregate, Ticker) else "it has not finished"
        owed = next((it for _, it in self.owed if it.to.kind != "schedule"), None)  # which may have been removed
        return None if owed is None else f"its {owed.verb} has not yet reached {owed.to}"


async def facts_of(log_copy: LogCopy, key: str) -> Facts:
    facts: Facts | None = None
    answered: set[str] = set()
    async for aggregate, _, commit, events in log_copy.moments(key):
        facts = facts or Facts(aggregate)
        facts.aggregate = aggregate
        if not isinstance(events[0], Unchanged):
            facts.last_at = commit.at
        for event in events:
            facts.note(event)
        for request_id, outgoing in relays(aggregate.address, commit, events):
            to = outgoing.to
            refusal = to._replace(id=refusal_id(NOTIFIER, request_id))  # which shows even once it is pruned
            taken = log_copy.has_taken(request_id) or log_copy.has(refusal.key)
            if outgoing.verb in ("resolve", "report", "signal", "waits"):
                facts.told.add(to.key)
            elif outgoing.verb in ("start", "submit", "deliver"):
                (facts.made if _is_made_by(log_copy, to, request_id) else facts.used).add(to.key)
            if outgoing.verb == "resolve":
                if outgoing.body["ref"] in answered:  # a child that was restarted ends again, and nothing waits for it
                    continue
                if taken:
                    answered.add(outgoing.body["ref"])
            if not taken and await _is_owed(log_copy, outgoing, commit.at):
                facts.owed.append((request_id, outgoing))
                facts.owed_from = facts.owed_from or commit.version
    if facts is None:
        raise Refusal("not_found", f"the log has no {Address.parse(key)}")
    if key.startswith("workflow.") and log_copy.has(record := record_of(facts.aggregate.address).key):
        pruned = await log_copy.rebuild(record)
        assert isinstance(pruned, PrunedGenerations)
        facts.made |= pruned.caused
        facts.calls |= pruned.calls
        facts.ledger.add(record)
        facts.pruned_up_to = pruned.up_to
    return facts


def _is_made_by(log_copy: LogCopy, target: Address, request_id: str) -> bool:
    """Whether it exists only because of this command."""
    if target.kind == "channel" or target.id.startswith("_"):
        return True
    if target.kind != "workflow":
        return False
    first = next((it for it in log_copy.records(target.key) if b'"events":[{"type":"unchanged"' not in it.data), None)
    return first is not None and request_id.encode() in first.data


async def _is_owed(log_copy: LogCopy, outgoing: Outgoing, at: datetime) -> bool:
    try:
        if at < (log_copy.pruned_until(outgoing.to.key) or NEVER):  # a prune first waits for all that is relayed
            return False
        target = await log_copy.rebuild(outgoing.to.key)
        if target.tombstone is not None:
            must_be_refused = outgoing.verb in ("start", "submit", "signal")
            return must_be_refused and at > target.tombstone.timestamp
        if (verb := _VERBS.get(outgoing.to.kind, {}).get(outgoing.verb)) is None:
            return True
        command = verb.body.model_validate(to_json(outgoing.body, "a relay"))
        verdict = verb.decide(target, command, Caller(NOTIFIER, NOTIFIER, NEVER))
    except (PerdureError, ValueError, OverflowError):
        return True
    return bool(verdict.events or verdict.wakes)


async def with_all_it_caused(log_copy: LogCopy, root: str, *, shared_too: bool) -> dict[str, Facts]:
    """In the order in which they were reached. `shared_too` also follows conversations that others may use."""
    found = {}
    queue = [root]
    for key in queue:
        if key not in found and (key == root or log_copy.has(key)):
            facts = found[key] = await facts_of(log_copy, key)
            queue += sorted(facts.made | facts.ledger | (facts.used if shared_too else set()))
    return found


async def select(
    source: Source, root: Address | None, since: datetime | None, until: datetime | None, tenant: str | None = None
) -> Source:
    """Each aggregate comes with its history from the start, so that its chain can be checked."""
    log_copy = await LogCopy.of(source)
    keys, end = log_copy.window(since, until)
    if root is not None:
        keys &= (await with_all_it_caused(log_copy, root.key, shared_too=True)).keys()
    if tenant is not None:
        whose = await Whose.of(log_copy)
        keys = {key for key in keys if await whose.tenant_of(key) == tenant}
    filter = {"of": root and root.key, "since": since, "until": until, "tenant": tenant}
    return log_copy.part(keys, {name: value for name, value in filter.items() if value}, end if until else None)
