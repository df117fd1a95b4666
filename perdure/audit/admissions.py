"""No limit is exceeded, no lock has two holders, and nothing goes in a place that it was not granted."""

from collections import OrderedDict
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from perdure.audit.rule import Broken, Check, Fields


@dataclass(slots=True)
class _Limit:
    terms: Fields = field(default_factory=dict)
    taken: set[str] = field(default_factory=set)
    lingering: dict[str, datetime] = field(default_factory=dict)
    starts: OrderedDict[str, datetime] = field(default_factory=OrderedDict)  # within the last period, by ticket
    latest: datetime | None = None


class Limits:
    def __init__(self) -> None:
        self._limits: dict[str, _Limit] = {}
        self._wanted: dict[str, str] = {}  # by ticket, its limit
        self._locked: dict[str, str] = {}  # by lock, its holder
        self.of_the_ledger: dict[str, Check] = {
            "terms_set": self._set_terms,
            "granted": self._grant,
            "left": self._leave,
            **dict.fromkeys(("locked", "unlocked", "lock_passed", "tombstone"), self._lock),
        }
        self.of_owners: dict[str, Check] = dict.fromkeys(("limit_wanted", "limit_granted", "limit_left"), self._ticket)
        self.of_owners["restated"] = self._keep_place

    def _set_terms(self, key: str, commit: Fields, event: Fields) -> None:
        limit = self._limits.setdefault(key, _Limit())
        limit.terms, limit.starts = event["terms"], OrderedDict()

    def _grant(self, key: str, commit: Fields, event: Fields) -> None:
        limit = self._limits[key]
        at = datetime.fromisoformat(event["at"])
        limit.taken.add(event["ticket"])
        limit.lingering = {ticket: until for ticket, until in limit.lingering.items() if until > at}
        if (most := limit.terms.get("at_once")) is not None and len(limit.taken) + len(limit.lingering) > most:
            raise Broken(f"more than {most} have a place at once")
        is_behind = limit.latest is not None and at < limit.latest  # the clock of another replica
        limit.latest = max(at, limit.latest or at)
        if "count" in limit.terms and not is_behind:
            start = datetime.fromisoformat(event["not_before"])
            since = start - timedelta(seconds=limit.terms["seconds"])
            while limit.starts and next(iter(limit.starts.values())) <= since:
                limit.starts.popitem(last=False)
            limit.starts[event["ticket"]] = start
            count = limit.terms["count"]
            if len(limit.starts) > count and sum(since < it <= start for it in limit.starts.values()) > count:
                raise Broken(f"more than {count} may begin within {limit.terms['seconds']:g} s")

    def _leave(self, key: str, commit: Fields, event: Fields) -> None:
        limit = self._limits.setdefault(key, _Limit())
        ticket = event["ticket"]
        had_place = limit.lingering.pop(ticket, None) is not None or ticket in limit.taken
        limit.taken.discard(ticket)
        if event.get("unused"):
            limit.starts.pop(ticket, None)
        if had_place and "until" in event:
            limit.lingering[ticket] = datetime.fromisoformat(event["until"])

    def _keep_place(self, key: str, commit: Fields, event: Fields) -> None:
        if place := event.get("place"):
            self._wanted[place["ticket"]] = place["limit"]

    def _ticket(self, key: str, commit: Fields, event: Fields) -> None:
        """A partial export may lack the limit."""
        ticket = event["ticket"]
        if event["type"] == "limit_wanted":
            self._wanted[ticket] = event["limit"]
            return
        limit = self._limits.get(self._wanted[ticket])
        if event["type"] == "limit_left":
            del self._wanted[ticket]
            if limit is not None and ticket in limit.taken:
                raise Broken("a place is taken to be given back, and its limit still counts it")
        elif limit is not None and ticket not in limit.taken:
            raise Broken("something goes on in a place that its limit has not granted")

    def _lock(self, key: str, commit: Fields, event: Fields) -> None:
        holder = self._locked.pop(key, None)
        if event["type"] == "locked" and holder not in (None, event["ref"]):
            raise Broken("a lock is taken that another call holds")
        if event["type"] in ("locked", "lock_passed"):
            self._locked[key] = event["to" if "to" in event else "ref"]
