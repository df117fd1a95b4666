"""Which commands follow from which event. Each event carries all that is needed, so the notifier keeps no state."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from pydantic import ConfigDict

from perdure_notifier.relay.alerts import notice_for, notice_of_end
from perdure_shared.domain.address import NOTIFIER, Address
from perdure_shared.domain.shapes import Addressee, ReplyTo, ReportKind
from perdure_shared.errors import Failure
from perdure_shared.events import EVENTS, actions, common, conversations, ledger, runs
from perdure_shared.events.event import Alerting, Ended, Event
from perdure_shared.store.commits import Commit, is_tombstone
from perdure_shared.values.json import Json
from perdure_shared.wire import commands


class Forwarded(commands.Command):
    """A `submit`, `start` or `signal`. Its body goes on as it was stored, for the receiver to accept or refuse."""

    model_config = ConfigDict(extra="allow")

    reply_to: ReplyTo | None = None


class Outgoing(NamedTuple):
    to: Address
    verb: str
    command: commands.Command

    @property
    def body(self) -> dict[str, Json]:
        given = self.command.model_fields_set - {"tenant"}
        body = {name: value for name, value in self.command if name in given and value is not None}
        return body | self.to.in_tenant


def relays(source: Address, commit: Commit, events: Sequence[Event]) -> Iterator[tuple[str, Outgoing]]:
    """Each with its request id, in the order in which they must be stored. What a tombstone restates is old news."""
    if is_tombstone(commit):
        return
    for number, event in enumerate(events, 1):
        for index, outgoing in enumerate(_route(source, event, f"{commit.id}-{number}")):
            yield f"{commit.id}-{number}-{index}", outgoing


def _route(source: Address, event: Event, ref: str) -> list[Outgoing]:
    found = [it for kind, route in _ROUTES.items() if isinstance(event, kind) for it in route(source, event)]
    if isinstance(event, Alerting | common.Noticed) and event.channel is not None:
        deliver = commands.Deliver(id=ref, notice=notice_for(source, event, ref))
        found.append(Outgoing(source.beside("channel", event.channel, ref), "deliver", deliver))
    if isinstance(event, Ended) and event.alert is not None:
        id = f"{ref}-ended"  # an error may also have an alert of its own
        deliver = commands.Deliver(id=id, notice=notice_of_end(source, event, event.alert, id))
        found.append(Outgoing(source.beside("channel", event.alert.channel, id), "deliver", deliver))
    return found


def _asked(source: Address, event: common.Asked) -> Iterator[Outgoing]:
    to = event.to
    reply_to = ReplyTo(**source._asdict(), ref=event.ref) if event.awaited else None
    ids = {"conversation": to.id, "submission_id": event.ref} if to.kind == "agent" else {"id": to.id}
    asking = Forwarded.model_validate(event.body | ids | {"on_behalf_of": event.principal, "reply_to": reply_to})
    yield Outgoing(to, "submit" if to.kind == "agent" else "start", asking)


def _signal_sent(source: Address, event: runs.SignalSent) -> Iterator[Outgoing]:
    ids = {"id": event.to.id, "on_behalf_of": event.principal, "reply_to": ReplyTo(**source._asdict(), ref=event.ref)}
    yield Outgoing(event.to, "signal", Forwarded.model_validate(event.body | ids))


def _signal_taken(source: Address, event: runs.SignalTaken) -> Iterator[Outgoing]:
    waiter = event.reply_to
    yield Outgoing(waiter.address, "resolve", commands.Resolve(id=waiter.id, ref=waiter.ref))


def _waits_told(source: Address, event: common.WaitsTold) -> Iterator[Outgoing]:
    waiter = event.reply_to
    waits = commands.HearWaits(id=waiter.id, ref=waiter.ref, number=event.number, waits=event.waits)
    yield Outgoing(waiter.address, "waits", waits)


def _recalled(source: Address, event: common.Recalled) -> Iterator[Outgoing]:
    to = event.to
    if to.kind == "agent":
        cancel = commands.CancelSubmission(conversation=to.id, submission_id=event.ref, reason=event.reason)
        yield Outgoing(to, "cancel", cancel)
    else:
        yield Outgoing(to, "cancel", commands.Control(id=to.id, reason=event.reason))


def _refused(source: Address, event: common.Refused) -> Iterator[Outgoing]:
    if (waiter := event.reply_to) is not None:
        yield Outgoing(waiter.address, "resolve", commands.Resolve(id=waiter.id, ref=waiter.ref, error=event.error))
    elif event.origin is not None:
        # Generation 0: a run that never began has no order to keep.
        principal = event.principal or NOTIFIER
        to = Addressee(origin=event.origin, principal=principal, generation=0, number=1, scopes=event.scopes)
        yield _report(source, to, "error", error=event.error)


def _reported(source: Address, event: runs.Reported) -> Iterator[Outgoing]:
    if event.to is not None:
        yield _report(source, event.to, event.kind, data=event.data, mode=event.mode, error=event.error)


def _noticed(source: Address, event: common.Noticed) -> Iterator[Outgoing]:
    if event.to is not None:
        data = event.model_dump(include={"text", "source", "sent_by", "inform_model"})
        yield _report(source, event.to, "notice", data=data)


def _run_ended(source: Address, event: runs.RunEnded) -> Iterator[Outgoing]:
    if event.reply_to is not None:
        exact = event.exact if isinstance(event, runs.Completed) else None
        yield _resolve(event.reply_to, event, event.error, grants=event.grants, exact=exact)
    if event.report_to is not None:
        kind: ReportKind = "error" if event.error else "complete"
        yield _report(source, event.report_to, kind, data=event.output, error=event.error)


def _submission_ended(source: Address, event: conversations.SubmissionEnded) -> Iterator[Outgoing]:
    if event.reply_to is None:
        return
    error = event.error
    if isinstance(event, conversations.Completed) and event.stop_reason == "max_steps" and event.output == "":
        error = Failure(code="max_steps", message="the turn ran out of steps before the model said anything")
    yield _resolve(event.reply_to, event, error, actions=event.actions)
    yield Outgoing(source, "notified", commands.MarkNotified(conversation=source.id, submission_id=event.submission_id))


def _spent(source: Address, event: common.Spent) -> Iterator[Outgoing]:
    if (waiter := event.reply_to) is not None:
        count = commands.Count(id=waiter.id, ref=waiter.ref, usage=event.usage, actions=event.actions)
        yield Outgoing(waiter.address, "count", count)


def _action_ended(source: Address, event: actions.ActionEnded) -> Iterator[Outgoing]:
    if (waiter := event.reply_to) is not None and event.settled is not None:
        yield Outgoing(waiter.address, "count", commands.Count(id=waiter.id, ref=waiter.ref, actions=[event.settled]))


def _waking(source: Address, event: ledger.Waking) -> Iterator[Outgoing]:
    for waiter in event.wake or ():
        yield Outgoing(waiter.address, "look_again", commands.LookAgain(id=waiter.id, ref=waiter.ref))


def _late_result(source: Address, event: ledger.LateResult) -> Iterator[Outgoing]:
    if (owner := event.owner) is not None:
        late = commands.LookAgain(id=owner.id, ref=owner.ref, late=True, output=event.output, exact=event.exact)
        yield Outgoing(owner.address, "look_again", late)


def _resolve(waiter: ReplyTo, event: Ended, error: Failure | None, **more: Json) -> Outgoing:
    if waiter.kind == "schedule":  # it keeps no content, so that erasing a run need not reach it
        bare = None if event.error is None else Failure(code=event.error.code, message=f"it is {event.TOPIC}")
        return Outgoing(waiter.address, "resolve", commands.Resolve(id=waiter.id, ref=waiter.ref, error=bare))
    resolve = commands.Resolve(
        id=waiter.id, ref=waiter.ref, output=event.output, error=error, usage=event.usage, **more
    )
    return Outgoing(waiter.address, "resolve", resolve)


def _report(source: Address, to: Addressee, kind: ReportKind, **content: Json) -> Outgoing:
    report = commands.Report(
        conversation=to.origin.conversation,
        on_behalf_of=to.principal,
        scopes=to.scopes,
        workflow=source.name,
        run_id=source.id,
        generation=to.generation,
        number=to.number,
        kind=kind,
        **content,
    )
    return Outgoing(source.beside("agent", to.origin.agent, to.origin.conversation), "report", report)


_ROUTES: dict[type[Event], Callable[[Address, Any], Iterator[Outgoing]]] = {
    common.Asked: _asked,
    common.Recalled: _recalled,
    common.Refused: _refused,
    common.Noticed: _noticed,
    common.Spent: _spent,
    common.WaitsTold: _waits_told,
    runs.SignalSent: _signal_sent,
    runs.SignalTaken: _signal_taken,
    runs.Reported: _reported,
    runs.RunEnded: _run_ended,
    conversations.SubmissionEnded: _submission_ended,
    actions.ActionEnded: _action_ended,
    ledger.Waking: _waking,
    ledger.LateResult: _late_result,
}

# The relay reads no further than the headers of a commit that has none of these.
RELAYED = frozenset(
    topic
    for classes in EVENTS.values()
    for topic, kind in classes.items()
    if issubclass(kind, (*_ROUTES, Alerting, common.TimerSet))
)
