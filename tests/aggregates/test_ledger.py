import pytest

from aggregates.story import SOON, Story
from perdure_shared import limits
from perdure_shared.actions.ledger import LedgerEntry
from perdure_shared.domain.address import Address
from perdure_shared.domain.shapes import ReplyTo
from perdure_shared.errors import Failure
from perdure_shared.events import ledger as events
from perdure_shared.events.actions import ActionRequested
from perdure_shared.values.json import Packed


def given(*past):
    return Story(LedgerEntry, Address("ledger", "refund", "key")).given(*past)


def state(story):
    return story.aggregate.state


def outcome(story):
    return story.aggregate.outcome


def call(ref):
    return ReplyTo(kind="agent", name="support", id="chat", ref=ref)


def attempted(number, owner, **more):
    return events.Attempted(attempt=number, owner=owner, input={"order": 7}, input_hash="hash", deadline=SOON, **more)


def attempt(entry, owner, **options):
    request = ActionRequested(
        submission_id="s1", ref=owner.ref, action="refund", input={"order": 7}, input_hash="hash", entry="key"
    )
    return [entry.next_attempt(owner, request, SOON, **options)]


FIRST, SECOND = call("first"), call("second")
TIMEOUT = Failure(code="timeout", message="no answer")
PAID = Packed("paid")
SETTLED = events.Settled(attempt=1, witness="action", output="paid")

LIVE = [attempted(1, FIRST)]
IN_DOUBT = [*LIVE, events.Doubted(error=TIMEOUT)]
FREED = [*IN_DOUBT, events.Freed(attempt=1, witness="person")]
DONE = [*LIVE, SETTLED]
TRIED_BY_ANOTHER = [*FREED, attempted(2, SECOND)]


@pytest.mark.parametrize(
    ("past", "expected", "ended"),
    [
        ([], "free", "free"),
        (LIVE, "live", None),
        (IN_DOUBT, "in_doubt", None),
        (FREED, "free", "free"),
        (DONE, "settled", "settled"),
    ],
)
def test_an_entry_has_an_outcome_only_while_no_attempt_is_open(past, expected, ended):
    story = given(*past)
    assert state(story) == expected
    assert outcome(story) == ended


@pytest.mark.parametrize(("past", "number"), [([], 1), (FREED, 2)])
def test_attempts_are_numbered_in_order(past, number):
    story = given(*past).when(attempt, SECOND).then(attempted(number, SECOND))
    assert state(story) == "live"


def test_an_idempotent_attempt_follows_one_in_doubt():
    story = given(*IN_DOUBT).when(attempt, FIRST, idempotent=True).then(attempted(2, FIRST, idempotent=True))
    assert state(story) == "live"


def test_a_live_attempt_can_be_doubted():
    story = given(*LIVE).when(LedgerEntry.doubt_attempt, 1, TIMEOUT).then(events.Doubted(error=TIMEOUT))
    assert state(story) == "in_doubt"


@pytest.mark.parametrize("past", [[], IN_DOUBT, FREED, DONE, TRIED_BY_ANOTHER])
def test_no_other_attempt_can_be_doubted(past):
    given(*past).when(LedgerEntry.doubt_attempt, 1, TIMEOUT).then()


@pytest.mark.parametrize(("kind", "expected"), [(events.Settled, "settled"), (events.Freed, "free")])
def test_concluding_a_live_attempt_wakes_nobody(kind, expected):
    story = given(*LIVE).when(LedgerEntry.conclude, kind, 1, "action").then(kind(attempt=1, witness="action"))
    assert state(story) == expected


@pytest.mark.parametrize("kind", [events.Settled, events.Freed])
def test_concluding_a_doubt_wakes_its_owner_and_then_the_waiters(kind):
    story = given(*IN_DOUBT, events.WaiterAdded(waiter=SECOND))
    story.when(LedgerEntry.conclude, kind, 1, "person", by="bob", reason="checked")
    story.then(kind(attempt=1, witness="person", by="bob", reason="checked", wake=[FIRST, SECOND]))


@pytest.mark.parametrize("past", [[], FREED, DONE, TRIED_BY_ANOTHER])
@pytest.mark.parametrize("kind", [events.Settled, events.Freed])
def test_only_the_open_attempt_can_be_concluded(past, kind):
    given(*past).when(LedgerEntry.conclude, kind, 1, "person").then()


@pytest.mark.parametrize(("past", "wake"), [(LIVE, None), (IN_DOUBT, [FIRST])])
def test_a_result_settles_its_open_attempt(past, wake):
    story = given(*past).when(LedgerEntry.record_result, 1, PAID)
    story.then(events.Settled(attempt=1, witness="action", output="paid", wake=wake))
    assert state(story) == "settled"


def test_the_result_of_an_earlier_attempt_settles_the_retry_of_the_same_call():
    story = given(*IN_DOUBT, attempted(2, FIRST, idempotent=True)).when(LedgerEntry.record_result, 1, PAID)
    story.then(events.Settled(attempt=2, witness="action", output="paid"))


def test_a_late_result_settles_a_freed_entry_and_tells_its_owner():
    story = given(*FREED).when(LedgerEntry.record_result, 1, PAID)
    story.then(events.LateResult(attempt=1, output="paid", owner=FIRST), SETTLED)
    assert state(story) == "settled"


def test_a_late_result_that_confirms_a_settlement_is_only_recorded():
    story = given(*IN_DOUBT, events.Settled(attempt=1, witness="person")).when(LedgerEntry.record_result, 1, PAID)
    story.then(events.LateResult(attempt=1, output="paid"))
    assert state(story) == "settled"


def test_a_late_result_leaves_the_attempt_of_another_call_open():
    story = given(*TRIED_BY_ANOTHER).when(LedgerEntry.record_result, 1, PAID)
    story.then(events.LateResult(attempt=1, output="paid", owner=FIRST))
    assert state(story) == "live"


def test_freeing_an_entry_that_has_a_late_result_settles_it_with_the_first_such_result():
    story = given(*TRIED_BY_ANOTHER, events.LateResult(attempt=1, output="paid", owner=FIRST))
    story.given(events.LateResult(attempt=1, output="paid again", owner=FIRST))
    story.when(LedgerEntry.conclude, events.Freed, 2, "action").then(events.Freed(attempt=2, witness="action"), SETTLED)
    assert state(story) == "settled"


def test_a_waiter_is_added_once():
    story = given(*LIVE).when(LedgerEntry.add_waiter, SECOND).then(events.WaiterAdded(waiter=SECOND))
    story.when(LedgerEntry.add_waiter, SECOND).then()


def test_waiters_are_bounded():
    waiters = [events.WaiterAdded(waiter=call(str(number))) for number in range(limits.LEDGER_WAITERS - 1)]
    story = given(*LIVE, *waiters).when(LedgerEntry.add_waiter, SECOND).then(events.WaiterAdded(waiter=SECOND))
    story.when(LedgerEntry.add_waiter, call("third")).then()


@pytest.mark.parametrize(
    "since",
    [
        [events.Withdrawn(ref="second")],
        [attempted(2, SECOND)],
        [events.Freed(attempt=1, witness="action"), attempted(2, FIRST)],
    ],
    ids=["withdrew", "attempted", "was woken"],
)
def test_a_call_that_no_longer_waits_is_not_woken(since):
    number = 1 + sum(isinstance(event, events.Attempted) for event in since)
    story = given(*LIVE, events.WaiterAdded(waiter=SECOND), *since)
    story.when(LedgerEntry.conclude, events.Freed, number, "action")
    story.then(events.Freed(attempt=number, witness="action"))


def test_unlocking_wakes_the_waiters_and_says_what_settled():
    story = given(events.Locked(ref="first"), events.WaiterAdded(waiter=SECOND))
    assert outcome(story) is None
    story.when(LedgerEntry.unlock, "first", entry="key", settled=True, output="paid")
    story.then(events.Unlocked(ref="first", wake=[SECOND], entry="key", settled=True, output="paid"))
    assert outcome(story) == "free"


def test_a_call_that_does_not_hold_the_lock_only_withdraws():
    story = given(events.Locked(ref="first"), events.WaiterAdded(waiter=SECOND))
    story.when(LedgerEntry.unlock, "second").then(events.Withdrawn(ref="second"))
    assert outcome(story) is None
    story.when(LedgerEntry.unlock, "first").then(events.Unlocked(ref="first"))


def test_the_next_holder_of_a_lock_inherits_no_waiters():
    story = given(events.Locked(ref="first"), events.WaiterAdded(waiter=SECOND), events.Unlocked(ref="first"))
    story.given(events.Locked(ref="third")).when(LedgerEntry.unlock, "third").then(events.Unlocked(ref="third"))
