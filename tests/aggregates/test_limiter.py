"""Whom a limit wakes, and who may give a ticket up."""

from datetime import UTC, datetime, timedelta

import pytest

from perdure_shared.admission import limiter as limiting
from perdure_shared.admission.limiter import Limiter
from perdure_shared.domain.address import Address
from perdure_shared.domain.shapes import ReplyTo, Terms, Waiter
from perdure_shared.events.ledger import Claimed
from perdure_shared.events.limiters import Joined, Left, TermsSet

NOW = datetime(2026, 1, 1, tzinfo=UTC)


def joined(ticket):
    return Joined(waiter=Waiter(owner=ReplyTo(kind="workflow", name="job", id=ticket, ref=ticket), party="ana"))


def limit_of_one(*asked):
    limiter = Limiter.blank(Address("ledger", "_limit_vendor", "all"))
    for event in limiter.decide([TermsSet(terms=Terms(at_once=1)), *asked], NOW):
        limiter.handle(event)
    return limiter


def test_one_who_is_granted_a_place_as_it_joins_is_not_woken():
    _, granted = limit_of_one().decide([joined("a")], NOW, awake={"a"})

    assert (granted.ticket, granted.wake) == ("a", None)


def test_one_who_was_in_line_is_woken_though_a_replaced_holder_asks_in_its_name():
    limiter = limit_of_one(joined("a"), joined("b"))

    _, granted = limiter.decide([Left(ticket="a", at=NOW)], NOW, awake={"b"})

    assert (granted.ticket, [it.ref for it in granted.wake]) == ("b", ["b"])


def test_one_who_leaves_the_line_is_woken_and_one_who_leaves_a_place_is_not():
    limiter = limit_of_one(joined("a"), joined("b"))

    waiter, holder = limiter.decide([Left(ticket="b", at=NOW), Left(ticket="a", at=NOW)], NOW)

    assert ([it.ref for it in waiter.wake], holder.wake) == (["b"], None)


@pytest.mark.parametrize("is_loaded_from_a_snapshot", [False, True])
@pytest.mark.parametrize(
    ("before", "after"),
    [([], []), ([joined("b")], []), ([], [Left(ticket="a", at=NOW, until=NOW + timedelta(minutes=1), lease=5)])],
    ids=["in its place", "in line", "lingering"],
)
def test_a_replaced_holder_cannot_give_up_a_ticket_that_its_successor_has_claimed(
    monkeypatch, before, after, is_loaded_from_a_snapshot
):
    limiter = limit_of_one(*before, joined("a"), Claimed(ref="a", lease=5))
    for event in limiter.decide(after, NOW):
        limiter.handle(event)
    if is_loaded_from_a_snapshot:
        monkeypatch.setattr(limiting, "_EVENTS_PER_SNAPSHOT", -100)
        snapshot = limiter.snapshot_if_due()
        limiter = Limiter.blank(limiter.address)
        limiter.handle(snapshot)

    assert limiter.decide([Left(ticket="a", at=NOW, lease=4)], NOW) == []
    assert [it.TOPIC for it in limiter.decide([Left(ticket="a", at=NOW, lease=5)], NOW)] == ["left"]
