"""One notice on its way through one channel. Each channel has its own queue and slots, so a dead one delays no other.

pending ──▶ delivered
   ⇅ resent
 failed
"""

import logging
from collections.abc import Mapping
from datetime import datetime, timedelta
from functools import partial

from perdure_notifier.channels.channel import RETRY, TIMEOUT_SECONDS, Channel, NatsSubject, PartlyDelivered, Undelivered
from perdure_shared.domain.address import NOTIFIER, Address
from perdure_shared.domain.identity import Caller
from perdure_shared.domain.shapes import Notice
from perdure_shared.engine.lease import Lease
from perdure_shared.engine.plan import Effect, Job, Plan, Results, Work
from perdure_shared.engine.query_server import Query, Reply
from perdure_shared.engine.service import AggregateService
from perdure_shared.engine.verbs import Verb
from perdure_shared.errors import Failure, Refusal, Spinning
from perdure_shared.events import deliveries as events
from perdure_shared.events.event import Event
from perdure_shared.ports import Queue
from perdure_shared.store.aggregate import Aggregate, Verdict
from perdure_shared.usercode import functions
from perdure_shared.usercode.signatures import Function
from perdure_shared.wire import commands, queries
from perdure_shared.wire.links import path_of, path_of_ask
from perdure_shared.world import World

logger = logging.getLogger("perdure")

AnyChannel = Channel | Function

_ASKS = {"approval": "approval", "in_doubt": "doubt", "question": "question"}


class ChannelDelivery(Aggregate):
    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self.notice: Notice | None = None
        self.status: commands.DeliveryState = "pending"
        self.failures = 0
        self.reached: list[str] = []
        self.retry_at: datetime | None = None

    @property
    def outcome(self) -> str | None:
        return None if self.status == "pending" or self.awake else self.status

    def deliver(self, command: commands.Deliver, caller: Caller) -> Verdict:
        return Verdict() if self.exists else Verdict([events.Queued(notice=command.notice)], wakes=True)

    def resend(self, command: commands.Control, caller: Caller) -> Verdict:
        if not self.exists:
            raise Refusal("not_found", f"there is no {self.address}")
        if self.status != "failed":
            raise Refusal("conflict", f"{self.address} has not failed: it is {self.status}")
        return Verdict([events.Resent(reason=command.reason)], {"id": self.id}, wakes=True)

    def is_due(self, now: datetime) -> bool:
        return self.status == "pending" and (self.retry_at is None or self.retry_at <= now)

    def on_queued(self, event: events.Queued) -> None:
        self.notice, self.owner = event.notice, NOTIFIER

    def on_delivery_failed(self, event: events.DeliveryFailed) -> None:
        self.failures += 1
        self.retry_at = event.retry_at
        self.status = "pending" if event.retry_at else "failed"
        self.reached = event.reached or self.reached

    def on_delivered(self, event: events.Delivered) -> None:
        self.status, self.retry_at = "delivered", None

    def on_resent(self, event: events.Resent) -> None:
        self.status, self.failures = "pending", 0


class ChannelService(AggregateService[ChannelDelivery]):
    def __init__(self, world: World, named: Mapping[str, AnyChannel]) -> None:
        super().__init__(world, "channel", ChannelDelivery)
        verbs: dict[str, Verb[ChannelDelivery]] = {
            "deliver": Verb(commands.Deliver, ChannelDelivery.deliver, internal=True),
            "resend": Verb(commands.Control, ChannelDelivery.resend),
        }
        self._on_nats = [it for it in named.values() if isinstance(it, NatsSubject)]
        for name, given in named.items():
            channel = given if isinstance(given, Channel) else FunctionChannel(given)
            channel.check(world)
            self.serve(
                name,
                verbs,
                {"describe": Query(queries.Describe, partial(_describe, name))},
                partial(DeliveryWork, channel),
            )

    async def start(self) -> None:
        for channel in self._on_nats:
            outbox = self.world.subjects.outbox(channel.subject)
            for reader in channel.readers:
                await self.world.bus.declare(Queue(outbox, reader, channel.subject, is_outbox=True))
        await super().start()


class FunctionChannel(Channel):
    def __init__(self, fn: Function) -> None:
        super().__init__(RETRY, TIMEOUT_SECONDS)
        self._fn = fn

    async def send(self, notice: Notice, world: World) -> None:
        await functions.call(self._fn, [notice])


async def _describe(name: str, query: queries.Describe, caller: Caller) -> Reply:
    return {"name": name}


class DeliveryWork(Work[ChannelDelivery]):
    def __init__(self, channel: Channel, lease: Lease[ChannelDelivery]) -> None:
        super().__init__(lease)
        self.channel = channel

    def plan(self, results: Results, now: datetime) -> Plan:
        deliver = Deliver()
        if (outcome := results.take(deliver.slot)) is not None:
            return Plan([outcome], due=getattr(outcome, "retry_at", None), rests=True)
        if deliver.slot in results.running:
            return Plan()
        if self.aggregate.is_due(now):
            return Plan(effects=[deliver])
        return Plan(due=self.aggregate.retry_at, rests=True)

    def give_up(self, failure: Failure, now: datetime) -> Plan:
        if self.aggregate.is_due(now):
            return Plan([events.DeliveryFailed(error=failure)], rests=True)
        return Plan(due=self.aggregate.retry_at, rests=True)


class Deliver(Effect[DeliveryWork]):
    slot = "deliver"

    async def perform(self, job: Job[DeliveryWork]) -> Event:
        channel = job.work.channel
        delivery = job.work.aggregate
        world = job.work.world
        assert delivery.notice is not None
        send = partial(channel.send_to_the_rest, _linked(delivery.notice, world), world, delivery.reached)
        error = (await job.run_user_code(send, channel.timeout)).error
        if error is None:
            return events.Delivered()
        failure = Failure.of(error).model_copy(update={"traceback": None})
        if isinstance(error, PartlyDelivered) and error.is_final:
            logger.warning("%s did not reach everyone: %s", delivery.address, failure.message)
            return events.Delivered(error=failure)
        reached = error.reached if isinstance(error, PartlyDelivered) else None
        pause = channel.retry.pause_after(delivery.failures + 1, error, world.entropy)
        if pause is None or (isinstance(error, Spinning) and delivery.failures):  # or it blocks each replica in turn
            logger.error("gave up on %s: %s", delivery.address, failure)
            return events.DeliveryFailed(error=failure, reached=reached)
        if isinstance(error, Undelivered):
            pause = max(pause, error.retry_after or 0)
        retry_at = job.work.lease.now() + timedelta(seconds=pause)
        return events.DeliveryFailed(error=failure, retry_at=retry_at, reached=reached)


def _linked(notice: Notice, world: World) -> Notice:
    if (console := world.settings.console_url) is None:
        return notice
    path = path_of(Address.parse(notice.about))
    if notice.type in _ASKS and notice.command:  # its own page says so if another has dealt with it already
        path = path_of_ask(_ASKS[notice.type], notice.command.split()[-1])
    return notice.model_copy(update={"url": console.rstrip("/") + path})
