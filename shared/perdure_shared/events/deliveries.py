"""The events of one notice on its way through one channel."""

from datetime import datetime

from perdure_shared.domain.shapes import Notice
from perdure_shared.errors import Failure
from perdure_shared.events.event import Event


class Queued(Event):
    TOPIC = "queued"
    notice: Notice


class DeliveryFailed(Event):
    """With `retry_at`, only this attempt failed."""

    TOPIC = "delivery_failed"
    PROGRESS = True
    error: Failure
    retry_at: datetime | None = None


class Delivered(Event):
    TOPIC = "delivered"
    PROGRESS = True


class Resent(Event):
    TOPIC = "resent"
    reason: str | None = None
