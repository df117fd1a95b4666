"""Whom a limit wakes."""

from datetime import UTC, datetime

from perdure_shared.admission.limiter import Limiter
from perdure_shared.domain.address import Address
from perdure_shared.domain.shapes import ReplyTo, Terms, Waiter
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
