"""The command loop of one agent or workflow: validate, load, decide, append, queue work, send the receipt, acknowledge.

Nothing here waits on a model or a step, so a cancel gets through a saturated service.

A receipt is final. Say that `resume` finds its run not paused, its acknowledgement is lost, and the sender then pauses
the run. The `resume` comes again, and must not act. So its receipt is committed, though it changed nothing. A refusal
that is not committed, say because the store is full, is sent only once its command has certainly left the queue.
"""

import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any, Generic

from pydantic import ValidationError

from perdure_shared import limits
from perdure_shared.domain.address import Address, Kind
from perdure_shared.domain.identity import OPERATE, Caller
from perdure_shared.engine.consumer import Consumer
from perdure_shared.engine.work_queue import CORRUPT_RETRY_SECONDS, WorkQueue, queue_work
from perdure_shared.errors import (
    Corrupt,
    Failure,
    Gone,
    Newer,
    NotYet,
    Refusal,
    ScopesUnavailable,
    StoreFull,
    Unavailable,
    Unreadable,
)
from perdure_shared.events.common import Leased, Refused, Woken
from perdure_shared.events.event import Event
from perdure_shared.ports import PART_HEADER, PROBE_HEADER, Delivery, Queue
from perdure_shared.store import commits
from perdure_shared.store.aggregate import Aggregate, Verdict, command_identity
from perdure_shared.store.aside import leave_to_newer, pause_for_newer
from perdure_shared.store.commits import Cause, Change
from perdure_shared.store.repository import A, Cached, Repository
from perdure_shared.telemetry import tracing
from perdure_shared.telemetry.monitor import log_fields
from perdure_shared.values.json import Json, digest, dumps
from perdure_shared.wire.commands import Command, refusal_body
from perdure_shared.wire.inbound import Envelope, salvage_request_id
from perdure_shared.world import World

logger = logging.getLogger("perdure")

_LEASE_BYTES = 64 * 1024  # a larger command leaves its queue at once, rather than serve as the lease
_EARLY_SECONDS = 2  # how long a command waits for a run that another replica may be starting
_EARLY_DELIVERIES_AT_LEAST = 5
_EARLY_DELIVERIES_AT_MOST = 40
_FAULT_DELIVERIES = 3
_LASTING = ("invalid", "too_large", "conflict")  # of refusals that the log does not keep, those that time will not mend


# What its holder would commit first after these events. That rides along if the command becomes the lease.
FirstEvents = Callable[[A, Sequence[Event], datetime], Sequence[Event]]
Decide = Callable[[A], Verdict | None]  # None only looks for an earlier receipt


@dataclass(frozen=True)
class Verb(Generic[A]):
    body: type[Command]
    decide: Callable[[A, Any, Caller], Verdict]
    internal: bool = False
    scope: str | None = OPERATE  # what anyone but the owner needs; None leaves that to the decision
    prepare: Callable[[Any, Caller], Awaitable[Any]] | None = None  # I/O before the decision; gives it its command
    prepare_acts: bool = False  # on another aggregate, so a probe or a repeat must not get that far


@dataclass
class Job:
    """One delivery of a command, and how far it has got."""

    delivery: Delivery
    envelope: Envelope
    fields: dict[str, Json] = field(default_factory=dict)
    receipt: dict[str, Json] = field(default_factory=dict)
    refusal: Refusal | None = None  # one that the log does not keep
    scope_limit: list[str] | None = None
    committed: bool = False
    has_slot: bool = False
    is_lease: bool = False  # then only its holder may acknowledge it

    @property
    def request_id(self) -> str | None:
        request_id = self.fields.get("request_id")
        return request_id if isinstance(request_id, str) and 0 < len(request_id) <= limits.ID_LENGTH else None

    @property
    def is_probe(self) -> bool:
        return PROBE_HEADER in self.delivery.headers

    @property
    def gets_receipt(self) -> bool:
        return self.request_id is not None and not self.envelope.from_service

    @property
    def identity(self) -> tuple[str, str]:
        return command_identity(self.envelope.sender, self.request_id, self.delivery.id)


def _refuse_with(refusal: Refusal, aggregate: object) -> Verdict:
    raise refusal


def _is_worth_keeping(refusal: Refusal, aggregate: Aggregate) -> bool:
    """Bad input must not create aggregates, nor a stranger fill another's history."""
    if refusal.code == "invalid":
        return aggregate.exists
    if refusal.code == "forbidden":
        return aggregate.forbidden < limits.FORBIDDEN_KEPT
    return refusal.code != "unavailable"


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
    ) -> None:
        self._first_events = first_events
        self._world = world
        self._repository = repository
        self._kind = kind
        self._name = name
        self.verbs = verbs
        self._public = [word for word, verb in verbs.items() if not verb.internal]
        self._work = work
        queue = Queue(world.subjects.stream("CMD"), f"{kind}_{name}", world.subjects.command("*", kind, name, "*"))
        self.consumer = Consumer(world, queue, limits.COMMANDS_IN_FLIGHT, self._handle)

    async def _handle(self, delivery: Delivery) -> None:
        if PART_HEADER in delivery.headers:  # a piece of an answer, aimed here in another's name by its reply subject
            return await delivery.ack()
        job = Job(delivery, Envelope.of(delivery.subject))
        verb = job.envelope.verb if job.envelope.verb in self.verbs else "unknown"
        with tracing.span(f"process {verb} {self._name}", delivery.headers.get(tracing.HEADER), kind="CONSUMER"):
            await self._process(job)

    async def _process(self, job: Job) -> None:
        delivery = job.delivery
        try:
            try:
                await self._execute(job)
            except Unavailable:
                raise
            except Refusal as refusal:
                if (delay := await self._refuse(job, refusal)) is not None:
                    return await delivery.nak(delay)
        except Exception as error:
            if not self._gives_up(job, error):
                # It may be the lease of a holder that lives, and a NAK would act on that.
                return None if job.is_lease or delivery.count > 1 else await delivery.nak(0.2)
        finally:
            if job.has_slot:
                self._work.consumer.return_slot()
        if job.refusal is not None and job.gets_receipt:
            return await self._drop_and_refuse(job, job.refusal)
        await self._send_receipt(job)
        if not job.is_lease:
            await delivery.ack()

    async def _drop_and_refuse(self, job: Job, refusal: Refusal) -> None:
        delivery = job.delivery
        if job.is_probe:  # the real command may still be queued, so it says only what will be as true of that
            job.receipt = refusal_body(refusal) if refusal.code in _LASTING else {}
            await self._send_receipt(job)
            return await delivery.ack()
        with suppress(Unavailable):
            await delivery.ack_for_certain()
            may_have_come_again = self._age(delivery) >= self._world.settings.lease
            if refusal.code in _LASTING or not may_have_come_again:
                job.receipt = refusal_body(refusal)
                await self._send_receipt(job)

    async def _send_receipt(self, job: Job) -> None:
        if job.gets_receipt and job.receipt:
            subject = self._world.subjects.reply(job.envelope.sender_token, job.request_id or "")
            await self._world.bus.publish(subject, dumps(job.receipt))

    def _gives_up(self, job: Job, error: Exception) -> bool:
        """What a service sent, or what may be in the log already, is tried for as long as it takes."""
        if not isinstance(error, Unavailable):
            logger.error("command %s failed", job.delivery.subject, exc_info=error)
        if job.envelope.from_service or job.committed:
            return False
        if isinstance(error, StoreFull) and (job.delivery.count == 1 or job.is_probe):
            job.refusal = error
        elif not isinstance(error, Unavailable) and job.delivery.count >= _FAULT_DELIVERIES:
            job.refusal = Unavailable("the service failed on this command; its log says why")
        return job.refusal is not None

    async def _execute(self, job: Job) -> None:
        envelope, delivery = job.envelope, job.delivery
        data = delivery.data
        if envelope.from_service and (stored := delivery.headers.get(commits.PAYLOAD_HEADER)):
            data = await commits.load_payload(self._world.payloads, *stored.rsplit("/", 1))
        try:
            job.fields = envelope.fields(data)
        except Refusal:
            job.fields = {"request_id": salvage_request_id(data)}
            raise
        verb, command = await self._read(job)
        job.scope_limit = command.scope_limit()
        derived_id = digest(*job.identity)
        address = Address(self._kind, self._name, command.aggregate_id() or derived_id)
        log_fields.set(address.fields)
        if verb.prepare_acts:
            await self._apply(job, address, envelope.sender, lambda _: None)
            if job.committed or job.is_probe:
                return None
        try:
            caller = await self._world.access.caller(
                envelope.sender, command.on_behalf_of, delivery.stored_at, derived_id
            )
            caller = caller.within(job.scope_limit)
            prepared = await verb.prepare(command, caller) if verb.prepare else command
        except (Unavailable, Unreadable):
            raise
        except Refusal as refusal:
            if isinstance(refusal, ScopesUnavailable) and envelope.from_service:
                raise Unavailable(refusal.message) from None
            # It may be a repeat of one that was accepted, or even a lease. Then the first answer stands.
            return await self._apply(job, address, envelope.sender, partial(_refuse_with, refusal))

        def decide(aggregate: A) -> Verdict:
            if verb.scope is not None:
                caller.check_access(aggregate.owner, verb.scope, address)
            return verb.decide(aggregate, prepared, caller)

        await self._apply(job, address, caller.principal, decide)

    async def _read(self, job: Job) -> tuple[Verb[A], Command]:
        envelope = job.envelope
        try:
            if (verb := self.verbs.get(envelope.verb)) is None:
                raise envelope.unknown_verb(self._public)
            if verb.internal and not envelope.from_service:
                raise Refusal("forbidden", f"only services may send {envelope.verb!r}")
            return verb, envelope.body(verb.body, job.fields)
        except Newer as unknown:
            queue = Address(self._kind, self._name, "_commands")
            raise await leave_to_newer(self._world, queue.key, f"{self._kind} {self._name!r}: {unknown}") from None

    async def _apply(self, job: Job, address: Address, principal: str, decide: Decide[A]) -> None:
        with self._repository.open(address) as cached:
            appended = await self._repository.commit(cached, lambda: self._change(job, cached, principal, decide))
            aggregate, delivery = cached.aggregate, job.delivery
            holder = aggregate.holder
            job.committed = job.identity in aggregate.answers
            job.is_lease = holder is not None and holder.message == delivery.id
            if job.is_lease and appended:
                job.has_slot = False
                self._work.serve_as_lease(cached, delivery)
            elif job.committed and aggregate.unclaimed:
                assert aggregate.woken_by is not None
                if not appended or aggregate.woken_by == aggregate.commits:
                    await queue_work(self._world, address, aggregate.woken_by)
            elif job.committed and holder is not None and not self._work.holds(cached):
                await self._repository.announce(address)

    def _change(self, job: Job, cached: Cached[A], principal: str, decide: Decide[A]) -> Change | None:
        aggregate, delivery = cached.aggregate, job.delivery
        aggregate.check_not_gone("conflict")
        by = commits.by(job.envelope.sender, principal)
        fingerprint = digest(job.envelope.verb, job.fields) if job.gets_receipt else None
        if (answer := aggregate.answers.get(job.identity)) is not None:
            if answer.digest != fingerprint:
                raise Refusal("conflict", f"request_id: {job.request_id!r} was already used for another command")
            job.receipt = answer.receipt
            return Change([Woken()], by, Cause(message=delivery.id)) if self._holder_fell(cached, delivery) else None
        verdict = self._verdict(job, aggregate, decide)
        job.receipt = {} if verdict is None else {"ok": True} | verdict.receipt
        if verdict is None or not verdict.events:
            return None
        events: list[Event] = list(verdict.events)
        if verdict.wakes and not aggregate.awake:
            events += self._wake_up(job, aggregate, verdict.events)
        message = delivery.id if job.request_id is None else None
        cause = Cause(
            verb=job.envelope.verb, request_id=job.request_id, message=message, digest=fingerprint, receipt=job.receipt
        )
        return Change(events, by, cause)

    def _wake_up(self, job: Job, aggregate: A, decided: Sequence[Event]) -> list[Event]:
        if not self._may_lease(job):
            return [Woken()]
        events: list[Event] = [Leased(message=job.delivery.id, delivery=1)]
        if self._first_events is not None:
            now = max(self._world.clock.now(), aggregate.time_reached)
            events += self._world.routing.with_alerts(self._first_events(aggregate, decided, now))
        return events

    def _verdict(self, job: Job, aggregate: A, decide: Decide[A]) -> Verdict | None:
        """What the command comes to, with the event that keeps its receipt if it has no other."""
        word, now = job.envelope.verb, self._world.clock.now()
        try:
            verdict = decide(aggregate)
        except Refusal as refusal:
            if not job.gets_receipt or self._is_early(job, refusal) or not _is_worth_keeping(refusal, aggregate):
                raise
            return Verdict(aggregate.leave_unchanged(word, refusal.code, now), refusal_body(refusal))
        if verdict is None or verdict.events:
            return None if job.is_probe else verdict
        stays_a_duplicate = verdict.receipt.get("duplicate") and not self.verbs[word].prepare_acts
        if stays_a_duplicate or not job.gets_receipt:
            return verdict
        return Verdict(aggregate.leave_unchanged(word, None, now), verdict.receipt)

    def _is_early(self, job: Job, refusal: Refusal) -> bool:
        """Another replica may be about to create what it is for."""
        delivery = job.delivery
        if not isinstance(refusal, NotYet) or delivery.count >= _EARLY_DELIVERIES_AT_MOST:
            return False
        age = (self._world.clock.now() - delivery.stored_at).total_seconds()
        return delivery.count < _EARLY_DELIVERIES_AT_LEAST or age < _EARLY_SECONDS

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

    def _may_lease(self, job: Job) -> bool:
        """Only while no other delivery of the command can exist, because that one might acknowledge it."""
        delivery = job.delivery
        if delivery.count > 1 or self._age(delivery) > 0.75 * self._world.settings.lease:
            return False
        if len(delivery.data) > _LEASE_BYTES or commits.PAYLOAD_HEADER in delivery.headers:
            return False
        job.has_slot = job.has_slot or self._work.consumer.borrow_slot()
        return job.has_slot

    async def _refuse(self, job: Job, refusal: Refusal) -> float | None:
        """Returns a delay if the command should come again instead."""
        delivery = job.delivery
        if isinstance(refusal, Newer):
            return pause_for_newer(delivery.count)
        if job.envelope.from_service and await self._commit_refusal(job, refusal):
            return None
        came_before = delivery.count > 1 and not job.is_probe  # so it may be a lease, or in another replica's hands
        if isinstance(refusal, Corrupt) and (job.envelope.from_service or came_before):
            return CORRUPT_RETRY_SECONDS
        if refusal.code == "unavailable" and came_before:
            return self._world.settings.lease
        if self._is_early(job, refusal) and not job.is_probe:
            return 0.25
        if not job.gets_receipt:
            logger.warning("refused %s, with nobody to tell: %s", delivery.subject[:200], refusal)
        job.refusal = refusal
        return None

    async def _commit_refusal(self, job: Job, refusal: Refusal) -> bool:
        """So that whoever waits hears of it, and so that `recover` knows that it is not owed."""
        fields = job.fields
        try:
            event = Refused(
                verb=job.envelope.verb,
                error=Failure(code=refusal.code, message=refusal.message),
                reply_to=fields.get("reply_to"),
                origin=fields.get("origin"),
                principal=fields.get("on_behalf_of"),
                scopes=job.scope_limit,
            )
        except ValidationError:
            return False
        unheard = event.reply_to is None and event.origin is None
        if unheard and (job.request_id is None or isinstance(refusal, Corrupt | Gone | NotYet)):
            return False
        target = fields.get("conversation") or fields.get("id")
        if isinstance(refusal, Gone) and str(target).startswith("_"):
            return True  # a derived id is used once, so this is a repeat
        if (
            unheard
            or isinstance(refusal, Corrupt | Gone)
            or not isinstance(target, str)
            or len(target) > limits.ID_LENGTH
        ):
            target = f"_refused-{digest(*job.identity)}"
        verdict = Verdict([event], refusal_body(refusal))
        await self._apply(job, Address(self._kind, self._name, target), job.envelope.sender, lambda _: verdict)
        return True
