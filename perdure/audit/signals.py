"""No accepted signal vanishes: each is read once, or is still there, or was dropped by a restart that says so."""

from dataclasses import dataclass, field

from perdure.audit.rule import Broken, Check, Fields
from perdure_shared.values.json import digest


@dataclass(slots=True)
class _Inbox:
    received: int = 0
    unread: dict[int, bool] = field(default_factory=dict)  # whether each may start a generation
    lasting: set[int] = field(default_factory=set, compare=False)  # the unread ones that came with start


class Signals:
    def __init__(self) -> None:
        self._inboxes: dict[str, _Inbox] = {}
        self._beginnings: dict[str, str] = {}  # of the runs that have continued: a digest of the latest
        self._taken: set[str] = set()  # the steps of other runs whose signals have arrived
        self.checks: dict[str, Check] = {
            "signalled": self._accept,
            "signal_taken": self._take,
            "starts_withdrawn": self._withdraw_starts,
            **dict.fromkeys(("step_completed", "signal_rejected"), self._read),
            **dict.fromkeys(("completed", "errored", "cancelled"), self._end),
            "restarted": self._restart,
            "continued": self._continue,
            "restated": self._restate,
        }

    def _of(self, key: str) -> _Inbox:
        return self._inboxes.get(key) or _Inbox()

    def _accept(self, key: str, commit: Fields, event: Fields) -> None:
        inbox = self._inboxes.setdefault(key, _Inbox())
        inbox.received += 1
        inbox.unread[inbox.received] = "start" in event
        if "came_with_start" in event:
            inbox.lasting.add(inbox.received)

    def _withdraw_starts(self, key: str, commit: Fields, event: Fields) -> None:
        self._of(key).unread = dict.fromkeys(self._of(key).unread, False)

    def _take(self, key: str, commit: Fields, event: Fields) -> None:
        if (ref := event["reply_to"]["ref"]) in self._taken:
            raise Broken("the signal of one step arrives twice")
        self._taken.add(ref)

    def _read(self, key: str, commit: Fields, event: Fields) -> None:
        if "signal" in event and self._of(key).unread.pop(event["signal"], None) is None:
            raise Broken(f"signal {event['signal']} is read twice, or never came")
        self._of(key).lasting.discard(event.get("signal", 0))

    def _end(self, key: str, commit: Fields, event: Fields) -> None:
        unread = self._of(key).unread
        if event.get("unread_signals", len(unread)) != len(unread):  # release 0.1 did not count them
            raise Broken(f"the run ends with {len(unread):,} unread signals, and says otherwise")
        if any(unread.values()) and all(it["type"] != "continued" for it in commit["events"]):
            raise Broken("the run ends with a signal unread that should start it again")

    def _restart(self, key: str, commit: Fields, event: Fields) -> None:
        inbox = self._of(key)
        kept = set(event.get("kept_signals", ()))
        inbox.unread = {number: it for number, it in inbox.unread.items() if number in kept}
        if inbox.lasting - kept:
            raise Broken("a restart drops a signal that came with start")

    def _continue(self, key: str, commit: Fields, event: Fields) -> None:
        self._beginnings[key] = _digest_of(event["beginning"])
        if (number := event.get("signal")) is not None:
            if not self._of(key).unread.get(number):
                raise Broken("a signal starts a generation that may not, or has done so before")
            self._of(key).unread[number] = False

    def _restate(self, key: str, commit: Fields, event: Fields) -> None:
        """Whoever loads the run believes this, and reads nothing before it."""
        said = _Inbox(event["signals_received"], {int(number): "start" in it for number, it in event["unread"].items()})
        said.lasting = {int(number) for number, it in event["unread"].items() if "came_with_start" in it}
        known = self._of(key)
        self._inboxes[key] = said
        if (beginning := self._beginnings.pop(key, None)) is None:  # what came before was pruned
            return
        if said != known:
            raise Broken("a generation begins with other unread signals than the last one left")
        if beginning != _digest_of(event["start"]):
            raise Broken("a generation begins with another input or authority than it was continued with")


def _digest_of(beginning: Fields) -> str:
    return digest(beginning.get("input"), beginning.get("lineage"))
