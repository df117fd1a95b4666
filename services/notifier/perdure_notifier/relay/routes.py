"""Which commands follow from which event. Each event carries all that is needed, so the notifier keeps no state."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from perdure_notifier.relay.alerts import notice_for
from perdure_shared.domain.address import NOTIFIER, Address
from perdure_shared.domain.shapes import Addressee, Origin, ReplyTo
from perdure_shared.errors import Failure
from perdure_shared.events import actions, common, conversations, ledger, runs
from perdure_shared.events.event import Alerting, Ended, Event
from perdure_shared.store.commits import Commit, is_tombstone
from perdure_shared.values.json import Json

RELAYED = frozenset(
    {"asked", "recalled", "refused", "reported", "timer_set", "completed", "errored", "cancelled", "aborted", "skipped"}
    | {"spent", "settled", "freed", "unlocked", "late_result"}
    | {"noticed", "approval_requested", "action_in_doubt", "action_ended", "stalled"}
)


class Outgoing(NamedTuple):
    to: Address
    verb: str
    body: dict[str, Json]


def relays(source: Address, commit: Commit, events: Sequence[Event]) -> Iterator[tuple[str, Outgoing]]:
    """Each with its request id, in the order in which they must be stored. What a tombstone restates is old news."""
    for number, event in enumerate(() if is_tombstone(commit) else events, 1):
        for index, outgoing in enumerate(_route(source, event, f"{commit.id}-{number}")):
            yield f"{commit.id}-{number}-{index}", outgoing


def _route(source: Address, event: Event, ref: str) -> list[Outgoing]:
    commands = _commands(source, event)
    if isinstance(event, Alerting | common.Noticed) and event.channel is not None:
        body = {"id": ref, "notice": notice_for(source, event, ref)}
        commands.append(Outgoing(Address("channel", event.channel, ref), "deliver", body))
    return commands


def _commands(source: Address, event: Event) -> list[Outgoing]:
    body: dict[str, Json]
    match event:
        case common.Asked():
            return [_ask(source, event)]
        case common.Recalled(to=to) if to.kind == "agent":
            body = {"conversation": to.id, "submission_id": event.ref, "reason": event.reason}
            return [Outgoing(to, "cancel", body)]
        case common.Recalled(to=to):
            return [Outgoing(to, "cancel", {"id": to.id, "reason": event.reason})]
        case common.Refused(reply_to=ReplyTo() as waiter):
            return [Outgoing(waiter.address, "resolve", {"id": waiter.id, "ref": waiter.ref, "error": event.error})]
        case common.Refused(origin=Origin() as origin):
            # Generation 0: a run that never began has no order to keep.
            to_origin = Addressee(
                origin=origin, principal=event.principal or NOTIFIER, generation=0, number=1, scopes=event.scopes
            )
            return [_report(source, to_origin, {"kind": "error", "error": event.error})]
        case runs.Reported(to=Addressee() as addressee):
            body = {"kind": event.kind, "data": event.data, "mode": event.mode, "error": event.error}
            return [_report(source, addressee, body)]
        case common.Noticed(to=Addressee() as addressee):
            data = event.model_dump(include={"text", "source", "sent_by", "inform_model"})
            return [_report(source, addressee, {"kind": "notice", "data": data})]
        case runs.RunEnded(report_to=Addressee() as addressee):
            body = {"kind": "error" if event.error else "complete", "data": event.output, "error": event.error}
            return [*_resolve(event), _report(source, addressee, body)]
        case conversations.SubmissionEnded(reply_to=ReplyTo()):
            body = {"conversation": source.id, "submission_id": event.submission_id}
            return [*_resolve(event), Outgoing(source, "notified", body)]
        case common.Spent(reply_to=ReplyTo() as waiter):
            body = {"id": waiter.id, "ref": waiter.ref, "usage": event.usage, "actions": event.actions}
            return [Outgoing(waiter.address, "count", body)]
        case actions.ActionEnded(reply_to=ReplyTo() as waiter):
            return [Outgoing(waiter.address, "count", {"id": waiter.id, "ref": waiter.ref, "actions": [event.settled]})]
        case ledger.Waking():
            return [Outgoing(it.address, "look_again", {"id": it.id, "ref": it.ref}) for it in event.wake or ()]
        case ledger.LateResult(owner=ReplyTo() as owner):
            body = {"id": owner.id, "ref": owner.ref, "late": True, "output": event.output}
            return [Outgoing(owner.address, "look_again", body)]
        case Ended():
            return _resolve(event)
    return []


def _ask(source: Address, event: common.Asked) -> Outgoing:
    body = event.body | {"on_behalf_of": event.principal}
    if event.awaited:
        body["reply_to"] = source._asdict() | {"ref": event.ref}
    if event.to.kind == "agent":
        return Outgoing(event.to, "submit", body | {"conversation": event.to.id, "submission_id": event.ref})
    return Outgoing(event.to, "start", body | {"id": event.to.id})


def _resolve(event: Ended) -> list[Outgoing]:
    if (waiter := event.reply_to) is None:
        return []
    body = {"id": waiter.id, "ref": waiter.ref, "output": event.output, "error": event.error, "usage": event.usage}
    if waiter.kind == "schedule":  # it keeps no content, so that erasing a run need not reach it
        error = event.error and Failure(code=event.error.code, message=f"it is {event.TOPIC}")
        return [Outgoing(waiter.address, "resolve", {"id": waiter.id, "ref": waiter.ref, "error": error})]
    if isinstance(event, conversations.SubmissionEnded):
        body["actions"] = event.actions
    if isinstance(event, runs.RunEnded):
        body["grants"] = event.grants
    if isinstance(event, runs.Completed):
        body["exact"] = event.exact
    if isinstance(event, conversations.Completed) and event.stop_reason == "max_steps" and event.output == "":
        body["error"] = Failure(code="max_steps", message="the turn ran out of steps before the model said anything")
    return [Outgoing(waiter.address, "resolve", body)]


def _report(source: Address, to: Addressee, body: dict[str, Json]) -> Outgoing:
    place = {"workflow": source.name, "run_id": source.id, "generation": to.generation, "number": to.number}
    acting = {"on_behalf_of": to.principal, "scopes": to.scopes}
    conversation = Address("agent", to.origin.agent, to.origin.conversation)
    return Outgoing(conversation, "report", {"conversation": conversation.id, **acting, **place, **body})
