"""For the report: the signals that were accepted, and that no code has read."""

from perdure.audit.rule import Fields
from perdure_shared.domain.address import Address


class UnreadSignals:
    def __init__(self) -> None:
        self._received: dict[Address, int] = {}
        self._unread: dict[Address, dict[int, Fields]] = {}  # those in the report's window
        self._lost: list[Fields] = []

    def rows(self) -> list[Fields]:
        unread = [row for rows in self._unread.values() for row in rows.values()]
        return sorted([*self._lost, *unread], key=lambda row: row["at"])

    def take(self, run: Address, commit: Fields, event: Fields, *, counts: bool) -> None:
        type = event["type"]
        unread = self._unread.get(run, {})
        if type == "signalled":
            self._received[run] = self._received.get(run, 0) + 1
            if counts:
                self._add(run, self._received[run], event, commit["by"]["principal"])
        elif type == "restated" and run not in self._received:  # what came before was pruned, or had no signal
            self._received[run] = event["signals_received"]
            if counts:
                for number, signal in event["unread"].items():
                    self._add(run, int(number), signal, None)
        elif type == "step_completed":
            unread.pop(event.get("signal", 0), None)
        elif type == "signal_rejected" and event["signal"] in unread:
            self._lost.append(unread.pop(event["signal"]) | {"outcome": "rejected", "reason": event["reason"]})
        elif type in ("restarted", "continued", "completed", "errored", "cancelled"):
            self._follow(unread, commit, event)

    def _add(self, run: Address, number: int, signal: Fields, sent_by: str | None) -> None:
        place = {"at": signal["sent_at"], "workflow": run.name, "run": run.id, "tenant": run.tenant}
        row = place | {"signal": signal["name"], "sent_by": sent_by, "outcome": "unread"}
        self._unread.setdefault(run, {})[number] = row

    def _follow(self, unread: dict[int, Fields], commit: Fields, event: Fields) -> None:
        if event["type"] == "restarted":
            dropped = {"outcome": "dropped", "reason": f"{commit['by']['principal']} restarted the run"}
            for number in sorted(unread.keys() - set(event.get("kept_signals", ()))):
                self._lost.append(unread.pop(number) | dropped)
        has_ended = event["type"] not in ("restarted", "continued")
        for row in unread.values():
            row["reason"] = f"the run is {event['type']}" if has_ended else None
