"""One notice on its way through one channel. Each channel has its own queue and slots, so a dead one delays no other.

pending ──▶ delivered
   ⇅ resent
 failed
"""

import logging
from collections.abc import Mapping
from datetime import datetime, timedelta
from functools import partial
from urllib.parse import quote

from perdure_notifier import channels
from perdure_shared import functions, messages, questions
from perdure_shared.aggregate import Aggregate, Verdict
from perdure_shared.commands import Verb
from perdure_shared.errors import Failure, Refusal
from perdure_shared.events import deliveries as events
from perdure_shared.events.event import Event
from perdure_shared.identity import Caller
from perdure_shared.lease import Lease
from perdure_shared.links import path_of
from perdure_shared.ports import World
from perdure_shared.queries import Answer, Query
from perdure_shared.service import AggregateService
from perdure_shared.shapes import Notice
from perdure_shared.signatures import Function
from perdure_shared.subjects import NOTIFIER, Address

logger = logging.getLogger("perdure")

AnyChannel = channels.Channel | Function


class Delivery(Aggregate):
    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self.notice: Notice | None = None
        self.status: messages.DeliveryState = "pending"
        self.failures = 0
        self.retry_at: datetime | None = None

    @property
    def outcome(self) -> str | None:
        return None if self.status == "pending" or self.awake else self.status

    def deliver(self, command: messages.Deliver, caller: Caller) -> Verdict:
        return Verdict() if self.exists else Verdict([events.Queued(notice=command.notice)], wakes=True)

    def resend(self, command: messages.Control, caller: Caller) -> Verdict:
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
        self.failures, self.retry_at = self.failures + 1, event.retry_at
        self.status = "pending" if event.retry_at else "failed"

    def on_delivered(self, event: events.Delivered) -> None:
        self.status, self.retry_at = "delivered", None

    def on_resent(self, event: events.Resent) -> None:
        self.status, self.failures = "pending", 0


class ChannelService(AggregateService[Delivery]):
    def __init__(self, world: World, named: Mapping[str, AnyChannel]) -> None:
        super().__init__(world, "channel", Delivery)
        verbs: dict[str, Verb[Delivery]] = {
            "deliver": Verb(messages.Deliver, Delivery.deliver, internal=True),
            "resend": Verb(messages.Control, Delivery.resend),
        }
        for name, given in named.items():
            channel = given if isinstance(given, channels.Channel) else FunctionChannel(given)
            channel.check(world)
            self.serve(
                name, verbs, {"describe": Query(questions.Describe, partial(_describe, name))}, partial(_work, channel)
            )


class FunctionChannel(channels.Channel):
    def __init__(self, fn: Function) -> None:
        super().__init__(channels.RETRY, channels.TIMEOUT_SECONDS)
        self._fn = fn

    async def send(self, notice: Notice, world: World) -> None:
        await functions.call(self._fn, [notice])


async def _describe(name: str, query: questions.Describe, caller: Caller) -> Answer:
    return {"name": name}


async def _work(channel: channels.Channel, lease: Lease[Delivery]) -> None:
    delivery = lease.aggregate
    while not (lease.idled or lease.closing):
        if delivery.is_due(lease.now()):
            outcome = await _attempt(channel, lease)
            await lease.commit(lambda: [outcome, *delivery.rest(getattr(outcome, "retry_at", None))])  # noqa: B023
        else:
            await lease.commit(lambda: [] if delivery.is_due(lease.now()) else delivery.rest(delivery.retry_at))


def _linked(notice: Notice, world: World) -> Notice:
    if (console := world.settings.console_url) is None:
        return notice
    path = "/" if notice.type == "in_doubt" else path_of(Address.parse(notice.about))
    if notice.type == "approval" and notice.command:  # its own page says so if another has decided already
        path = f"/approvals/{quote(notice.command.split()[-1], safe='')}"
    return notice.model_copy(update={"url": console.rstrip("/") + path})


async def _attempt(channel: channels.Channel, lease: Lease[Delivery]) -> Event:
    delivery = lease.aggregate
    assert delivery.notice is not None
    if lease.struck_out:
        return events.DeliveryFailed(error=lease.struck_out)
    await lease.confirm()
    with lease.timing(channel.timeout):
        _, error, _ = await functions.attempt(
            channel.send(_linked(delivery.notice, lease.world), lease.world), channel.timeout
        )
    if error is None:
        return events.Delivered()
    failure = Failure.of(error).model_copy(update={"traceback": None})
    if (pause := channel.retry.pause_after(delivery.failures + 1, error, lease.world.chance)) is None:
        logger.error("gave up on %s: %s", delivery.address, failure)
        return events.DeliveryFailed(error=failure)
    asked = error.retry_after if isinstance(error, channels.Undelivered) else None
    return events.DeliveryFailed(error=failure, retry_at=lease.now() + timedelta(seconds=max(pause, asked or 0)))
