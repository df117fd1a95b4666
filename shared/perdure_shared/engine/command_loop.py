"""The command loop of one agent or workflow: validate, load, decide, append, queue work, send the receipt, acknowledge.

Nothing here waits on a model or a step, so a cancel gets through a saturated service.

A receipt is final. Say that `resume` finds its run not paused, its acknowledgement is lost, and the sender then pauses
the run. The `resume` comes again, and must not act. So its receipt is committed, though it changed nothing. A refusal
that is not committed, say because the store is full, is sent only once its command has certainly left the queue.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Generic, NamedTuple

from perdure_shared import limits
from perdure_shared.aio.allowance import WITHOUT_A_TIMEOUT, Allowance
from perdure_shared.aio.room import Room
from perdure_shared.domain.address import Address
from perdure_shared.domain.identity import Caller
from perdure_shared.domain.kinds import APP_KINDS, Kind
from perdure_shared.engine import senders
from perdure_shared.engine.consumer import Consumer, Intake, SpareSlot
from perdure_shared.engine.incoming import Ack, Drop, Incoming, Lease, Leave, Outcome, Retry
from perdure_shared.engine.lines import Lines
from perdure_shared.engine.placing import Placing
from perdure_shared.engine.reading import body_of, read_command
from perdure_shared.engine.refusals import (
    LASTING,
    after_fault,
    as_event,
    is_early,
    is_worth_keeping,
    past_the_bound,
    turn_down,
)
from perdure_shared.engine.suspects import Suspects
from perdure_shared.engine.verbs import Locate, Verb
from perdure_shared.engine.work_queue import CORRUPT_RETRY_SECONDS, WorkQueue, queue_work
from perdure_shared.errors import (
    Corrupt,
    Gone,
    NeedsAnotherRelease,
    NotYet,
    PerdureError,
    Refusal,
    ScopesUnavailable,
    Spinning,
    Unavailable,
    Unreadable,
)
from perdure_shared.events.common import Leased, Woken
from perdure_shared.events.event import Event
from perdure_shared.ports import PART_HEADER, Delivery, Queue
from perdure_shared.store import commits
from perdure_shared.store.aggregate import Verdict, refusal_id
from perdure_shared.store.aside import pause_for_newer
from perdure_shared.store.cache import Cached
from perdure_shared.store.commits import Cause, Change
from perdure_shared.store.repository import A, Repository
from perdure_shared.telemetry import tracing
from perdure_shared.telemetry.monitor import log_fields
from perdure_shared.values.json import Json, digest, dumps
from perdure_shared.wire import uploads
from perdure_shared.wire.commands import Command, Relayable, refusal_body
from perdure_shared.wire.inbound import Envelope, salvage_request_id
from perdure_shared.world import World

logger = logging.getLogger("perdure")

_LEASE_BYTES = 64 * 1024  # a larger command leaves its queue at once, rather than serve as the lease


# What its holder would commit first after these events. That rides along if the command becomes the lease.
FirstEvents = Callable[[A, Sequence[Event], datetime], Sequence[Event]]
Decide = Callable[[A], Verdict | None]  # None only looks for an earlier receipt


class _Decided(NamedTuple):
    change: Change | None
    receipt: dict[str, Json]
    put_off: float | None = None


def _refuse_with(refusal: PerdureError, aggregate: object) -> Verdict:
    raise refusal


def _without_its_parts(incoming: Incoming) -> Outcome:
    """A large command's parts are removed once it is dealt with. So their absence is no reason to refuse it."""
    gone = PerdureError("the parts of this command are gone, or do not have its hash", code=uploads.UPLOAD_GONE)
    return Ack(dict(refusal_body(gone)))


def _is_done_with(incoming: Incoming, outcome: Outcome) -> bool:
    """Whether its parts can go. Not after a probe that found no receipt: the command itself may be yet to come."""
    if outcome == _without_its_parts(incoming):  # its sender may be storing them again
        return False
    return isinstance(outcome, Drop) or (isinstance(outcome, Ack) and bool(outcome.receipt or not incoming.is_probe))


class Shares:
    """What the command loops of one service share."""

    def __init__(self, world: World, kind: Kind) -> None:
        self.placing = Placing(world, f"_{kind}") if kind in APP_KINDS else None
        self.intake = Intake(limits.COMMAND_BYTES_IN_FLIGHT)
        self.lines = Lines(world.clock)
        self.suspects = Suspects(world, self.lines)
        self.stored_bodies = Room(limits.PAYLOAD_BYTES_IN_FLIGHT)


class Commands(Generic[A]):
    def __init__(
        self,
        world: World,
        repository: Repository[A],
        kind: Kind,
        name: str,
        verbs: Mapping[str, Verb[A]],
        work: WorkQueue[A],
        first_events: FirstEvents[A] | None,
        shares: Shares,
        locate: Locate,
    ) -> None:
        self._locate = locate
        self._shares = shares
        self._first_events = first_events
        self._world = world
        self._repository = repository
        self._kind = kind
        self._name = name
        self.verbs = verbs
        self._work = work
        queue = Queue(world.subjects.stream("CMD"), f"{kind}_{name}", world.subjects.command("*", kind, name, "*"))
        self.consumer = Consumer(world, queue, senders.SLOTS, self._handle, shares.intake)
        self._senders = senders.Senders(world, self.consumer)

    async def _handle(self, delivery: Delivery) -> None:
        if PART_HEADER in delivery.headers:  # a piece of an answer, aimed here in another's name by its reply subject
            return await delivery.ack()
        envelope = Envelope.of(delivery.subject)
        waiting = self._senders.waiting_of(envelope.sender)
        bound = self._world.settings.sender_queue
        if (turned_away := past_the_bound(Incoming(delivery, envelope), waiting, bound)) is not None:
            return await self._carry_out(*turned_away)
        verb = envelope.verb if envelope.verb in self.verbs else "unknown"
        async with self._senders.turn(envelope.sender, delivery):
            with tracing.span(f"process {verb} {self._name}", delivery.headers.get(tracing.HEADER), kind="CONSUMER"):
                await self._shares.suspects.handle(
                    self._senders, delivery, partial(self._deal_with, delivery, envelope)
                )

    async def _deal_with(self, delivery: Delivery, envelope: Envelope, is_killer: bool) -> Outcome:
        is_stored = envelope.from_service and commits.PAYLOAD_HEADER in delivery.headers
        parts = uploads.parts_subject(delivery.subject, delivery.headers)
        async with self._shares.stored_bodies.taken(limits.VALUE_BYTES) if is_stored or parts else nullcontext():
            incoming, outcome = await self._process(Incoming(delivery, envelope, is_killer=is_killer))
        if parts is not None and _is_done_with(incoming, outcome):
            with suppress(Unavailable):  # then the notifier will: see leftovers.py
                await self._world.commands.purge(parts)
        await self._carry_out(incoming, outcome)
        return outcome

    async def _carry_out(self, incoming: Incoming, outcome: Outcome) -> None:
        """All that is said to the sender and to the queue."""
        match outcome:
            case Ack(receipt):
                await self._send_receipt(incoming, receipt)
                await incoming.delivery.ack()
            case Lease(receipt):
                await self._send_receipt(incoming, receipt)
            case Drop(refusal):
                with suppress(Unavailable):
                    await incoming.delivery.ack_for_certain()
                    may_have_come_again = self._age(incoming.delivery) >= self._world.settings.lease
                    if refusal.code in LASTING or not may_have_come_again:
                        await self._send_receipt(incoming, refusal_body(refusal))
            case Retry(delay):
                await incoming.delivery.nak(delay)

    async def _send_receipt(self, incoming: Incoming, receipt: Mapping[str, Json]) -> None:
        if incoming.gets_receipt and receipt:
            subject = self._world.subjects.reply(incoming.envelope.sender_token, incoming.request_id or "")
            await self._world.bus.publish(subject, dumps(receipt))

    async def _process(self, incoming: Incoming) -> tuple[Incoming, Outcome]:
        """The command, as far as it could be read, and what becomes of it."""
        try:
            try:
                if incoming.delivery.headers.get(uploads.UPLOAD_HEADER):
                    incoming = replace(incoming, fields={"request_id": salvage_request_id(incoming.delivery.data)})
                if (data := await body_of(self._world, incoming)) is None:
                    return incoming, _without_its_parts(incoming)
                try:
                    incoming = replace(incoming, fields=incoming.envelope.fields(data), size=len(data))
                except Refusal:
                    incoming = replace(incoming, fields={"request_id": salvage_request_id(data)})
                    raise
                queue = Address(self._kind, self._name, "_commands")
                verb, command = await read_command(self._world, incoming, self.verbs, queue)
                if (scope_limit := command.scope_limit()) is not None:
                    incoming = replace(incoming, scope_limit=scope_limit)
                return incoming, await self._execute(incoming, verb, command)
            except (Refusal, Unreadable, ScopesUnavailable) as refusal:
                return incoming, await self._refuse(incoming, refusal)
        except Exception as error:
            return incoming, after_fault(incoming, error, may_give_up=not incoming.envelope.from_service)

    async def _caller_of(self, incoming: Incoming, command: Command) -> Caller:
        with self._kept_here(incoming):
            caller = await self._world.access.caller(
                incoming.envelope.sender,
                command.on_behalf_of,
                incoming.delivery.stored_at,
                digest(*incoming.identity),
                tenant=command.tenant,
                implied=command.implied_tenant(),
            )
        if isinstance(command, Relayable) and command.for_a_sender:
            caller = replace(caller, stands_for_a_sender=True)
        return caller.within(incoming.scope_limit)

    async def _execute(self, incoming: Incoming, verb: Verb[A], command: Command) -> Outcome:
        envelope, placing = incoming.envelope, self._shares.placing
        id = command.aggregate_id() or digest(*incoming.identity)
        name = command.aggregate_name() or self._name
        address = Address(self._kind, name, id, command.tenant if envelope.from_service else None)
        if placing is not None:
            await placing.check_log()
        if (self._world.access.has_tenants or verb.locate) and not envelope.from_service:
            if placing and (earlier := await placing.earlier(incoming, command, address, self._repository)):
                return await self._apply(incoming, earlier, envelope.sender, lambda _: None)
            caller = await self._caller_of(incoming, command)
            incoming = replace(incoming, caller=caller)
            address = await (verb.locate or self._locate)(name, id, caller)
            if placing is not None:
                await placing.note(command, caller)
        log_fields.set(address.fields)
        async with self._shares.lines.turn(address, self._senders, incoming.delivery, incoming.size):
            return await self._execute_in_turn(incoming, verb, command, address)

    async def _execute_in_turn(self, incoming: Incoming, verb: Verb[A], command: Command, address: Address) -> Outcome:
        envelope = incoming.envelope
        if incoming.is_killer:
            killer = Refusal("crash_loop", "the service died each time that it took up this command")
            return await self._apply(incoming, address, envelope.sender, partial(_refuse_with, killer))
        if verb.prepare_acts or incoming.is_probe:
            earlier = await self._apply(incoming, address, envelope.sender, lambda _: None)
            if earlier != Ack() or (verb.prepare_acts and incoming.is_probe):
                return earlier
        afresh = partial(self._execute_afresh, incoming, verb, command, address)
        return await (self._shares.suspects.try_probe(incoming.delivery, afresh) if incoming.is_probe else afresh())

    async def _execute_afresh(self, incoming: Incoming, verb: Verb[A], command: Command, address: Address) -> Outcome:
        envelope = incoming.envelope
        try:
            caller = incoming.caller or await self._caller_of(incoming, command)
            with self._kept_here(incoming):
                prepared = await verb.prepare(command, caller) if verb.prepare else command
        except (Refusal, ScopesUnavailable) as refusal:
            if isinstance(refusal, ScopesUnavailable) and envelope.from_service:
                raise Unavailable(refusal.message) from None
            # It may be a repeat of one that was accepted, or even a lease. Then the first answer stands.
            return await self._apply(incoming, address, envelope.sender, partial(_refuse_with, refusal))

        def decide(aggregate: A) -> Verdict:
            verb.check_allowed(envelope.verb, aggregate, caller, self._world.access.before_tenants)
            with self._kept_here(incoming), Allowance(0 if incoming.is_probe else None):
                return verb.decide(aggregate, prepared, caller)

        try:
            return await self._apply(incoming, address, caller.principal, decide)
        except Spinning as error:
            if incoming.is_probe:
                raise
            refuse = partial(_refuse_with, Refusal("invalid", error.message))
        return await self._apply(incoming, address, caller.principal, refuse)

    @contextmanager
    def _kept_here(self, incoming: Incoming) -> Iterator[None]:
        """A user's validator or scopes function may block. Its command must not go on to block the other replicas."""
        longest = (WITHOUT_A_TIMEOUT + 1) * self._world.settings.watchdog_seconds
        incoming.delivery.keep_alive(self._world.clock.monotonic() + longest)
        try:
            yield
        finally:
            incoming.delivery.let_go()

    async def _apply(self, incoming: Incoming, address: Address, principal: str, decide: Decide[A]) -> Outcome:
        decided = _Decided(None, {})
        delivery = incoming.delivery

        def change() -> Change | None:
            nonlocal decided
            decided = self._decide(incoming, cached, principal, decide, slot)
            return decided.change

        with self._repository.open(address) as cached, self._work.consumer.spare_slot() as slot:
            appended = await self._repository.commit(cached, change)
            holder = cached.aggregate.holder
            is_lease = holder is not None and holder.message == delivery.id
            if is_lease and appended:
                slot.keep()
                self._work.serve_as_lease(cached, delivery)
            elif cached.aggregate.has_answered(incoming.identity):
                try:
                    await self._pass_on(cached, appended=appended)
                except Exception as error:
                    return Leave() if is_lease else after_fault(incoming, error, may_give_up=False)
        if decided.put_off is not None:
            return Retry(decided.put_off)
        return Lease(decided.receipt) if is_lease else Ack(decided.receipt)

    async def _pass_on(self, cached: Cached[A], *, appended: bool) -> None:
        """Queues the work that a command woke, or tells whoever holds it elsewhere."""
        aggregate = cached.aggregate
        if aggregate.unclaimed:
            assert aggregate.woken_by is not None
            if not appended or aggregate.woken_by == aggregate.commits:
                await queue_work(self._world, aggregate.address, aggregate.woken_by)
        elif aggregate.holder is not None and not self._work.holds(cached):
            await self._repository.announce(aggregate.address)

    def _decide(
        self, incoming: Incoming, cached: Cached[A], principal: str, decide: Decide[A], slot: SpareSlot
    ) -> _Decided:
        aggregate = cached.aggregate
        delivery = incoming.delivery
        word = incoming.envelope.verb
        aggregate.check_not_gone("conflict")
        by = commits.by(incoming.envelope.sender, principal)
        fingerprint = digest(word, incoming.fields) if incoming.gets_receipt else None
        if (kept := aggregate.kept_receipt(incoming.identity, fingerprint, incoming.first_sent)) is not None:
            if kept.digest != fingerprint:
                raise Refusal("conflict", f"request_id: {incoming.request_id!r} was already used for another command")
            if self._holder_fell(cached, delivery):
                return _Decided(Change([Woken()], by, Cause(message=delivery.id)), kept.receipt)
            return _Decided(None, kept.receipt)
        if (verdict := self._verdict(incoming, aggregate, decide)) is None:
            return _Decided(None, {})
        receipt = {"ok": True, **verdict.receipt, **aggregate.address.in_tenant}
        events = list(verdict.events)
        if not events:
            return _Decided(None, receipt, verdict.put_off)
        if verdict.wakes and not aggregate.awake:
            may_work = self._work.has_code and self._repository.cache.may_work_on(cached)
            is_lease = may_work and self._may_lease(delivery) and slot.borrow()
            events += self._first_commit(aggregate, delivery, verdict.events) if is_lease else [Woken()]
        message = delivery.id if incoming.request_id is None else None
        cause = Cause(verb=word, request_id=incoming.request_id, message=message, digest=fingerprint, receipt=receipt)
        return _Decided(Change(self._world.routing.with_alerts(events, aggregate.about_end), by, cause), receipt)

    def _first_commit(self, aggregate: A, delivery: Delivery, decided: Sequence[Event]) -> list[Event]:
        events: list[Event] = [Leased(message=delivery.id, delivery=1)]
        if self._first_events is not None:
            now = max(self._world.clock.now(), aggregate.time_reached)
            events += self._first_events(aggregate, decided, now)
        return events

    def _verdict(self, incoming: Incoming, aggregate: A, decide: Decide[A]) -> Verdict | None:
        """What the command comes to, with the event that keeps its receipt if it has no other."""
        word = incoming.envelope.verb
        now = self._world.clock.now()
        try:
            verdict = decide(aggregate)
        except Refusal as refusal:
            if (
                not incoming.gets_receipt
                or is_early(incoming, refusal, now)
                or not is_worth_keeping(refusal, aggregate)
            ):
                raise
            return Verdict(aggregate.leave_unchanged(word, refusal.code, now), refusal_body(refusal))
        if verdict is None or verdict.events:
            return None if incoming.is_probe else verdict
        stays_a_duplicate = verdict.receipt.get("duplicate") and not self.verbs[word].keeps_duplicates
        if stays_a_duplicate or not incoming.gets_receipt:
            return verdict
        return Verdict(aggregate.leave_unchanged(word, None, now), verdict.receipt)

    def _age(self, delivery: Delivery) -> float:
        return self._world.clock.monotonic() - delivery.requested_at

    def _holder_fell(self, cached: Cached[A], delivery: Delivery) -> bool:
        """This command was the lease, and has come again. The work then goes through the work queue."""
        holder = cached.aggregate.holder
        return (
            holder is not None
            and holder.message == delivery.id
            and holder.delivery < delivery.count
            and not self._work.holds(cached)
        )

    def _may_lease(self, delivery: Delivery) -> bool:
        """Only while no other delivery of the command can exist, because that one might acknowledge it."""
        if delivery.count > 1 or self._age(delivery) > 0.75 * self._world.settings.lease:
            return False
        is_elsewhere = commits.PAYLOAD_HEADER in delivery.headers or uploads.UPLOAD_HEADER in delivery.headers
        return len(delivery.data) <= _LEASE_BYTES and not is_elsewhere

    async def _refuse(self, incoming: Incoming, refusal: PerdureError) -> Outcome:
        delivery = incoming.delivery
        from_service = incoming.envelope.from_service
        if isinstance(refusal, NeedsAnotherRelease):
            return Retry(pause_for_newer(delivery.count))
        if is_early(incoming, refusal, self._world.clock.now()) and not incoming.is_probe:
            return Retry(0.25)
        if from_service and (outcome := await self._commit_refusal(incoming, refusal)) is not None:
            return outcome
        came_before = delivery.count > 1 and not incoming.is_probe  # so it may be a lease, or in other hands
        if isinstance(refusal, Corrupt) and (from_service or came_before):
            return Retry(CORRUPT_RETRY_SECONDS)
        if isinstance(refusal, ScopesUnavailable) and came_before:
            return Retry(self._world.settings.lease)
        if not incoming.gets_receipt:
            logger.warning("refused %s, with nobody to tell: %s", delivery.subject[:200], refusal)
        return turn_down(incoming, refusal)

    async def _commit_refusal(self, incoming: Incoming, refusal: PerdureError) -> Outcome | None:
        """So that whoever waits hears of it, and so that `recover` knows that it is not owed."""
        fields = incoming.fields
        if (event := as_event(incoming, refusal)) is None:
            return None
        unheard = event.reply_to is None and event.origin is None
        if unheard and (incoming.request_id is None or isinstance(refusal, Corrupt | Gone | NotYet)):
            return None
        target = fields.get("conversation") or fields.get("id")
        if isinstance(refusal, Gone) and str(target).startswith("_") and event.verb != "signal":
            return Ack()  # a derived id is used once, so this is a repeat
        is_an_id = isinstance(target, str) and len(target) <= limits.ID_LENGTH
        kept_apart = refusal_id(*incoming.identity)
        id = str(target) if is_an_id and not (unheard or isinstance(refusal, Corrupt | Gone)) else kept_apart
        verdict = Verdict([event], refusal_body(refusal))
        address = Address(self._kind, self._name, id, fields.get("tenant"))
        try:
            return await self._apply(incoming, address, incoming.envelope.sender, lambda _: verdict)
        except Gone as gone:
            if id == kept_apart:  # its refusal was kept, and has since been pruned
                return Ack()
            return await self._commit_refusal(incoming, gone)
