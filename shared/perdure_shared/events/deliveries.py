"""The events of one notice on its way through one channel."""

from datetime import datetime

from perdure_shared.domain.shapes import Notice
from perdure_shared.errors import Failure
from perdure_shared.events.event import Event


class Queued(Event):
    TOPIC = "queued"
    notice: Notice


class DeliveryFailed(Event):
    """With `retry_at`, only this attempt failed. `reached` are the recipients who have it by now."""

    TOPIC = "delivery_failed"
    PROGRESS = True
    error: Failure
    retry_at: datetime | None = None
    reached: list[str] | None = None


class Delivered(Event):
    """With `error`, some of its recipients were refused for good."""

    TOPIC = "delivered"
    PROGRESS = True
    error: Failure | None = None


class Resent(Event):
    TOPIC = "resent"
    reason: str | None = None
