"""The command loop of one agent or workflow: validate, load, decide, append, queue work, send the receipt, acknowledge.

Nothing here waits on a model or a step, so a cancel gets through a saturated service.
"""

import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic

from pydantic import ValidationError

from perdure_shared import commits, limits, tracing
from perdure_shared.aggregate import Verdict, command_identity
from perdure_shared.commits import Cause, Change
from perdure_shared.consumer import Consumer
from perdure_shared.errors import Corrupt, Failure, Gone, NotYet, Refusal, StoreFull, Unavailable
from perdure_shared.events.common import Leased, Refused, Woken
from perdure_shared.events.event import Event
from perdure_shared.identity import OPERATE, Caller
from perdure_shared.inbound import Envelope, salvage_request_id
from perdure_shared.messages import Command, refusal_body
from perdure_shared.monitor import log_fields
from perdure_shared.ports import PART_HEADER, PROBE_HEADER, Delivery, Queue, World
from perdure_shared.repository import A, Entry, Repository
from perdure_shared.subjects import Address, Kind
from perdure_shared.values import Json, digest, dumps
from perdure_shared.work import CORRUPT_RETRY_SECONDS, WorkQueue, queue_work

logger = logging.getLogger("perdure")

_LEASE_BYTES = 64 * 1024  # a larger command leaves its queue at once, rather than serve as the lease
_EARLY_SECONDS = 2  # how long a command waits for a run that another replica may be starting
_EARLY_DELIVERIES_AT_LEAST = 5
_EARLY_DELIVERIES_AT_MOST = 40
_FAULT_DELIVERIES = 3


@dataclass(frozen=True)
class Verb(Generic[A]):
    body: type[Command]
    decide: Callable[[A, Any, Caller], Verdict]
    internal: bool = False
    scope: str | None = OPERATE  # what anyone but the owner needs; None leaves that to the decision
    prepare: Callable[[Any, Caller], Awaitable[Any]] | None = None  # I/O before the decision; gives it its command


@dataclass
class Job:
    """One delivery of a command, and how far it has got."""

    delivery: Delivery
    envelope: Envelope
    fields: dict[str, Json] = field(default_factory=dict)
    receipt: dict[str, Json] = field(default_factory=dict)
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
    def identity(self) -> tuple[str, str]:
        return command_identity(self.envelope.sender, self.request_id, self.delivery.id)


def _refuse_with(refusal: Refusal, aggregate: object) -> Verdict:
    raise refusal


class Commands(Generic[A]):
    def __init__(
        self,
        world: World,
        repository: Repository[A],
        kind: Kind,
        name: str,
        verbs: Mapping[str, Verb[A]],
        work: WorkQueue[A],
    ) -> None:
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
        await self._send_receipt(job)
        if not job.is_lease:
            await delivery.ack()

    async def _send_receipt(self, job: Job) -> None:
        if job.request_id is not None and not job.envelope.from_service and (job.committed or not job.is_probe):
            subject = self._world.subjects.reply(job.envelope.sender_token, job.request_id)
            await self._world.bus.publish(subject, dumps(job.receipt))

    def _gives_up(self, job: Job, error: Exception) -> bool:
        """What a service sent, or what may be in the log already, is tried for as long as it takes."""
        if not isinstance(error, Unavailable):
            logger.error("command %s failed", job.delivery.subject, exc_info=error)
        if job.envelope.from_service or job.committed:
            return False
        if isinstance(error, StoreFull):
            job.receipt = refusal_body(error)
        elif not isinstance(error, Unavailable) and job.delivery.count >= _FAULT_DELIVERIES:
            job.receipt = refusal_body(Unavailable("the service failed on this command; its log says why"))
        else:
            return False
        return True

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
        if (verb := self.verbs.get(envelope.verb)) is None:
            raise envelope.unknown_verb(self._public)
        if verb.internal and not envelope.from_service:
            raise Refusal("forbidden", f"only services may send {envelope.verb!r}")
        command = envelope.body(verb.body, job.fields)
        derived_id = digest(*job.identity)
        address = Address(self._kind, self._name, command.aggregate_id() or derived_id)
        log_fields.set(address.fields)
        if job.is_probe:
            return await self._apply(job, address, envelope.sender, lambda _: Verdict())
        try:
            caller = await self._world.access.caller(
                envelope.sender, command.on_behalf_of, delivery.stored_at, derived_id
            )
            prepared = await verb.prepare(command, caller) if verb.prepare else command
        except Unavailable:
            raise
        except Refusal as refusal:
            if refusal.code == "unavailable" and envelope.from_service:
                raise Unavailable(refusal.message) from None
            # It may be a repeat of one that was accepted, or even a lease. Then the first answer stands.
            return await self._apply(job, address, envelope.sender, partial(_refuse_with, refusal))

        def decide(aggregate: A) -> Verdict:
            if verb.scope is not None:
                caller.check_access(aggregate.owner, verb.scope, address)
            return verb.decide(aggregate, prepared, caller)

        await self._apply(job, address, caller.principal, decide)

    async def _apply(self, job: Job, address: Address, principal: str, decide: Callable[[A], Verdict]) -> None:
        with self._repository.open(address) as entry:
            appended = await self._repository.commit(entry, lambda: self._change(job, entry, principal, decide))
            aggregate, delivery = entry.aggregate, job.delivery
            holder = aggregate.holder
            job.committed = job.identity in aggregate.answers
            job.is_lease = holder is not None and holder.message == delivery.id
            if job.is_lease and appended:
                job.has_slot = False
                self._work.serve_as_lease(entry, delivery)
            elif job.committed and aggregate.unclaimed:
                assert aggregate.woken_by is not None
                if not appended or aggregate.woken_by == aggregate.commits:
                    await queue_work(self._world, address, aggregate.woken_by)
            elif job.committed and holder is not None and not self._work.holds(entry):
                await self._repository.announce(address)

    def _change(self, job: Job, entry: Entry[A], principal: str, decide: Callable[[A], Verdict]) -> Change | None:
        aggregate, delivery = entry.aggregate, job.delivery
        aggregate.check_not_gone("conflict")
        by = commits.by(job.envelope.sender, principal)
        fingerprint = None
        if job.request_id is not None and not job.envelope.from_service:
            fingerprint = digest(job.envelope.verb, job.fields)
        if (answer := aggregate.answers.get(job.identity)) is not None:
            if answer.digest != fingerprint:
                raise Refusal("conflict", f"request_id: {job.request_id!r} was already used for another command")
            job.receipt = answer.receipt
            return Change([Woken()], by, Cause(message=delivery.id)) if self._holder_fell(entry, delivery) else None
        verdict = decide(aggregate)
        job.receipt = {"ok": True} | verdict.receipt
        if not verdict.events:
            return None
        events: list[Event] = list(verdict.events)
        if verdict.wakes and not aggregate.awake:
            events += (
                [Leased(message=delivery.id, delivery=1), *verdict.if_leased] if self._may_lease(job) else [Woken()]
            )
        message = delivery.id if job.request_id is None else None
        cause = Cause(
            verb=job.envelope.verb, request_id=job.request_id, message=message, digest=fingerprint, receipt=job.receipt
        )
        return Change(events, by, cause)

    def _holder_fell(self, entry: Entry[A], delivery: Delivery) -> bool:
        """This command was the lease, and has come again. The work then goes through the work queue."""
        holder = entry.aggregate.holder
        return (
            holder is not None
            and holder.message == delivery.id
            and holder.delivery < delivery.count
            and not self._work.holds(entry)
        )

    def _may_lease(self, job: Job) -> bool:
        """Only while no other delivery of the command can exist, because that one might acknowledge it."""
        delivery = job.delivery
        age = self._world.clock.monotonic() - delivery.requested_at
        if delivery.count > 1 or age > 0.75 * self._world.settings.lease:
            return False
        if len(delivery.data) > _LEASE_BYTES or commits.PAYLOAD_HEADER in delivery.headers:
            return False
        job.has_slot = job.has_slot or self._work.consumer.borrow_slot()
        return job.has_slot

    async def _refuse(self, job: Job, refusal: Refusal) -> float | None:
        """Returns a delay if the command should come again instead."""
        delivery = job.delivery
        job.receipt = refusal_body(refusal)
        if job.envelope.from_service and await self._commit_refusal(job, refusal):
            return None
        if isinstance(refusal, Corrupt) and (job.envelope.from_service or delivery.count > 1):
            # Nobody would send it again, or it may be a lease. It waits for the aggregate to be mended.
            await self._send_receipt(job)
            return CORRUPT_RETRY_SECONDS
        if isinstance(refusal, NotYet) and delivery.count < _EARLY_DELIVERIES_AT_MOST:
            age = (self._world.clock.now() - delivery.stored_at).total_seconds()
            if delivery.count < _EARLY_DELIVERIES_AT_LEAST or age < _EARLY_SECONDS:
                return 0.25
        if job.request_id is None or job.envelope.from_service:
            logger.warning("refused %s, with nobody to tell: %s", delivery.subject[:200], refusal)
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
        verdict = Verdict([event], job.receipt)
        await self._apply(job, Address(self._kind, self._name, target), job.envelope.sender, lambda _: verdict)
        return True
