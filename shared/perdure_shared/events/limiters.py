"""The events of a limit, which is an aggregate in the ledger. A ticket is one wish for one place."""

from datetime import datetime

from perdure_shared.domain.shapes import Stored, Terms, Waiter
from perdure_shared.events.event import Event
from perdure_shared.events.ledger import Waking


class TermsSet(Event):
    TOPIC = "terms_set"
    terms: Terms


class Joined(Event):
    """Its ticket is the `ref` of its owner."""

    TOPIC = "joined"
    waiter: Waiter


class Granted(Waking):
    """A place is granted a moment ahead of when the rate allows it, so that its owner is awake by then."""

    TOPIC = "granted"
    ticket: str
    at: datetime
    not_before: datetime


class Used(Event):
    """What was granted has certainly begun by now, and counts against the rate for one period from here."""

    TOPIC = "used"
    ticket: str
    at: datetime


class Left(Waking):
    """With `until`, something may still be running in its place, which stays taken for so long.

    With `unused`, nothing was begun in it for certain, so it does not count against the rate.

    It wakes one who was in line, who may not know that it has left. `lease` is that of the holder who gives it up.
    """

    TOPIC = "left"
    ticket: str
    at: datetime
    until: datetime | None = None
    unused: bool | None = None
    lease: int | None = None


class HeldBack(Event):
    """A provider has asked for no calls until then."""

    TOPIC = "held_back"
    until: datetime


class Watching(Waking):
    """A limit has no timer of its own. When only time stands in the way, this one waiter comes back `at` that time.

    Without `at`, it need not any more.
    """

    TOPIC = "watching"
    ticket: str
    at: datetime | None = None


class Place(Stored):
    not_before: datetime
    is_counted: bool  # against the rate


class Snapshot(Event):
    """The whole state, at the start of a commit. A limit never ends, so it is loaded from the latest of these."""

    TOPIC = "snapshot"
    IS_SNAPSHOT = True
    terms: Terms
    places: dict[str, Place]
    lingering: dict[str, datetime]
    uses: list[datetime]
    held_until: datetime | None = None
    waiters: list[Waiter]  # each party's in order, and the parties in turn
    watcher: tuple[str, datetime] | None = None
    gone: list[str]
    claims: dict[str, int] | None = None
