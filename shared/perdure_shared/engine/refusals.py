"""Which refusals are kept, which are put off, and what becomes of a command that met a fault."""

import logging
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

from pydantic import ValidationError

from perdure_shared import limits
from perdure_shared.engine.incoming import Ack, Drop, Incoming, Leave, Outcome, Retry
from perdure_shared.engine.lines import LineIsFull
from perdure_shared.errors import Failure, NotYet, PerdureError, Refusal, StoreFull, Unavailable
from perdure_shared.events.common import Refused
from perdure_shared.store.aggregate import Aggregate
from perdure_shared.wire.commands import refusal_body

logger = logging.getLogger("perdure")

_EARLY_SECONDS = 2  # how long a command waits for a run that another replica may be starting
_EARLY_DELIVERIES_AT_LEAST = 5
_EARLY_DELIVERIES_AT_MOST = 40
_FAULT_DELIVERIES = 3
_PROBES_SHARE = 10
_PUT_OFF_SECONDS = 5
LASTING = ("invalid", "too_large", "conflict")  # of refusals that the log does not keep, those that time will not mend


def is_worth_keeping(refusal: Refusal, aggregate: Aggregate) -> bool:
    """Bad input must not create aggregates, nor a stranger fill another's history."""
    if refusal.code == "invalid":
        return aggregate.exists
    if refusal.code == "forbidden":
        return aggregate.forbidden < limits.FORBIDDEN_KEPT
    return True


def is_early(incoming: Incoming, refusal: PerdureError, now: datetime) -> bool:
    """Another replica may be about to create what it is for."""
    delivery = incoming.delivery
    if not isinstance(refusal, NotYet) or delivery.count >= _EARLY_DELIVERIES_AT_MOST:
        return False
    age = (now - delivery.stored_at).total_seconds()
    return delivery.count < _EARLY_DELIVERIES_AT_LEAST or age < _EARLY_SECONDS


def as_event(incoming: Incoming, refusal: PerdureError) -> Refused | None:
    """Of a relayed command, with whoever must hear of it. None if even that is malformed."""
    try:
        return Refused(
            verb=incoming.envelope.verb,
            error=Failure(code=refusal.code, message=refusal.message),
            reply_to=incoming.fields.get("reply_to"),
            origin=incoming.fields.get("origin"),
            principal=incoming.fields.get("on_behalf_of"),
            scopes=incoming.scope_limit,
        )
    except ValidationError:
        return None


def turn_down(incoming: Incoming, refusal: PerdureError) -> Outcome:
    """With a refusal that the log does not keep."""
    if not incoming.gets_receipt:
        return Ack()
    if incoming.is_probe:  # the real command may still be queued, so it says only what will be as true of that
        return Ack(dict(refusal_body(refusal))) if refusal.code in LASTING else Ack()
    return Drop(refusal)


def past_the_bound(incoming: Incoming, waiting: int, bound: int) -> tuple[Incoming, Outcome] | None:
    """None if it may join the others of its sender that are `waiting`. What cannot be refused is only put off."""
    delivery = incoming.delivery
    if incoming.is_probe and waiting > bound // _PROBES_SHARE:  # its client will send another
        return incoming, Ack()
    if waiting < bound or incoming.envelope.from_service:
        return None
    with suppress(Refusal):
        incoming = replace(incoming, fields=incoming.envelope.fields(delivery.data))
    if delivery.count > 1 or not incoming.gets_receipt:
        return incoming, Retry(min(_PUT_OFF_SECONDS * delivery.count, 60))
    full = Unavailable(
        f"{incoming.envelope.sender} has {bound:,} commands queued here already, which is all that one sender may "
        "(PERDURE_SENDER_QUEUE). This one was dropped: send it again later, with the same request_id"
    )
    return incoming, Drop(full)


def after_fault(incoming: Incoming, error: Exception, *, may_give_up: bool) -> Outcome:
    """What a service sent, or what is in the log already, is tried for as long as it takes."""
    delivery = incoming.delivery
    if not isinstance(error, Unavailable):
        logger.error("command %s failed", delivery.subject, exc_info=error)
        if may_give_up and delivery.count >= _FAULT_DELIVERIES:
            return turn_down(incoming, Unavailable("the service failed on this command; its log says why"))
    elif may_give_up and isinstance(error, StoreFull) and (delivery.count == 1 or incoming.is_probe):
        return turn_down(incoming, error)
    return Leave() if delivery.count > 1 or isinstance(error, LineIsFull) else Retry(0.2)
