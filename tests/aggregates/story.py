"""Given these events, when this is decided, then those events follow."""

from collections import deque
from dataclasses import fields, is_dataclass
from datetime import UTC, datetime, timedelta

from perdure_shared import limits
from perdure_shared.domain.identity import Caller
from perdure_shared.errors import Refusal
from perdure_shared.events.mapper import MAPPERS
from perdure_shared.store import commits
from perdure_shared.store.aggregate import Verdict

NOW = datetime(2030, 1, 1, tzinfo=UTC)
SOON = NOW + timedelta(minutes=1)
LATER = NOW + timedelta(hours=1)


def person(name, *scopes, at=NOW):
    return Caller(name, name, at, frozenset(scopes), derived_id="derived")


ANN = person("ann")
SERVICE = Caller("_notifier", "_notifier", NOW)


class Like:
    """An event of this type with these fields, whatever its others are. `error__code` is `error.code`."""

    def __init__(self, kind, **wanted):
        self.kind = kind
        self.wanted = wanted

    def check(self, event):
        for path, wanted in self.wanted.items():
            found = event
            for name in path.split("__"):
                found = getattr(found, name)
            assert found == wanted, f"{self.kind.__name__}.{path} is {found!r}, not {wanted!r}"


class Story:
    def __init__(self, kind, address):
        self.address = address
        self.aggregate = kind.blank(address)
        self.verdict = None
        self.refusal = None
        self._commits = 0
        self._events = 0

    def given(self, *events):
        for event in events:
            self._commit([event])
        return self

    def when(self, decision, *arguments, **options):
        """Deciding must change nothing. What it decides is then folded in, as one commit."""
        before = snapshot(self.aggregate)
        self.verdict, self.refusal = None, None
        try:
            decided = decision(self.aggregate, *arguments, **options)
            self.verdict = Verdict(decided) if isinstance(decided, list) else decided
        except Refusal as refusal:
            self.refusal = refusal
        assert snapshot(self.aggregate) == before, "deciding changed the aggregate"
        if self.verdict is not None and self.verdict.events:
            self._commit(self.verdict.events)
        return self

    def then(self, *expected, receipt=None, wakes=None):
        assert self.refusal is None, f"it was refused: {self.refusal!r}"
        found = [type(event) for event in self.verdict.events]
        kinds = [it.kind if isinstance(it, Like) else type(it) for it in expected]
        assert found == kinds, f"it decided {self.verdict.events}"
        for event, wanted in zip(self.verdict.events, expected, strict=True):
            if isinstance(wanted, Like):
                wanted.check(event)
            else:
                assert event.model_dump() == wanted.model_dump(), f"{event!r} is not {wanted!r}"
        if receipt is not None:
            assert self.verdict.receipt == receipt, f"the receipt is {self.verdict.receipt}"
        if wakes is not None:
            assert self.verdict.wakes == wakes, f"wakes is {self.verdict.wakes}"
        return self

    def refused(self, code):
        assert self.refusal is not None, f"it decided {self.verdict}"
        assert self.refusal.code == code, f"it was refused as {self.refusal.code}: {self.refusal}"
        return self

    def _commit(self, events):
        self._commits += 1
        change = commits.Change(events, commits.by("ann", "ann"), commits.Cause())
        encoded = commits.encode(
            change, id="commit", key=self.address.key, version=self._commits, at=NOW, prev=None, room=limits.MIB
        )
        commit = commits.decode(encoded.data)
        mapper = MAPPERS[self.address.kind]
        numbered = enumerate(commit.events, self._events + 1)
        read = [mapper.from_fields(stored, self.address.id, number, commit.at) for number, stored in numbered]
        self._events += len(read)
        self.aggregate.absorb(commit, read)


def snapshot(value, seen=None):
    """A copy of all that can be reached from the value, which compares by content."""
    seen = set() if seen is None else seen
    if isinstance(value, dict):
        return [(key, snapshot(item, seen)) for key, item in value.items()]
    if isinstance(value, list | tuple | deque):
        return [snapshot(item, seen) for item in value]
    if isinstance(value, set):
        return frozenset(value)
    if callable(value) or id(value) in seen:
        return id(value)
    if hasattr(value, "__dict__"):
        seen.add(id(value))
        return snapshot(vars(value), seen)
    if is_dataclass(value):  # one with slots
        seen.add(id(value))
        return snapshot({field.name: getattr(value, field.name) for field in fields(value)}, seen)
    return value
