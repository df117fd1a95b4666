"""A run's commits as a timeline: a row for each step, with the spans in which it worked and waited."""

from dataclasses import dataclass, field
from datetime import datetime

from perdure_shared.domain.address import Address
from perdure_shared.usercode.limit import describe
from perdure_shared.values.json import Json

Fields = dict[str, Json]


@dataclass
class Span:
    kind: str  # working, waiting or failed
    start: float
    end: float | None = None


@dataclass
class Row:
    id: str
    kind: str
    generation: int
    status: str = "running"
    attempts: int = 0
    takeovers: int = 0
    spans: list[Span] = field(default_factory=list)
    details: list[tuple[str, Json]] = field(default_factory=list)
    asked: Fields | None = None
    tokens: int = 0

    def close(self, at: float, status: str) -> None:
        if self.spans and self.spans[-1].end is None:
            self.spans[-1].end = at
            if status == "failed" and self.spans[-1].kind == "working":
                self.spans[-1].kind = "failed"
        self.status = status


class Timeline:
    def __init__(self, commits: list[Fields], now: datetime, is_over: bool) -> None:
        self.rows: list[Row] = []
        self.input: Json = None
        self.remarks: list[tuple[str, str]] = []
        self._generation = 1
        self._open: dict[str, Row] = {}  # by step, ref and approval
        self._calls: dict[str, Row] = {}  # of acts, by ref and approval; a call may outlive its step and generation
        self._latest: Row | None = None  # a question directly follows the start of its step
        self._signals: dict[int, Json] = {}  # the payloads, by number
        self._signals_received = 0
        self._wanted: dict[str, Fields] = {}  # by ticket
        times = [datetime.fromisoformat(commit["at"]).timestamp() for commit in commits]
        for at, commit in zip(times, commits, strict=True):
            for event in commit["events"]:
                self._take(event, at, commit)
        self.start = min(times, default=0)
        ends = [span.end or times[-1] for row in self.rows for span in row.spans]
        self.end = max(ends, default=self.start) if is_over else max(now.timestamp(), *times)

    def share(self, time: float | None) -> float:
        return 100 * ((self.end if time is None else time) - self.start) / max(self.end - self.start, 1e-6)

    def seconds(self, row: Row) -> float:
        return (row.spans[-1].end or self.end) - row.spans[0].start

    def _take(self, event: Fields, at: float, commit: Fields) -> None:
        type = event["type"]
        row = self._open.get(event.get("step") or event.get("approval") or event.get("ref") or "")
        if type == "signalled":
            self._signals_received += 1
            self._signals[self._signals_received] = event.get("payload")
        if type == "action_requested" and self._latest is not None:
            self._calls[event["ref"]] = self._latest
        if (act := self._calls.get(event.get("ref") or event.get("approval") or "")) is not None:
            self._move_act(act, event, at)
        elif type == "started":
            self.input = event.get("input")
        elif type == "restated":
            self._begin_from(event)
        elif type in ("step_queued", "step_started", "step_reopened"):
            self._begin(row, event, at)
        elif type.startswith("limit_"):
            self._move_ticket(event, at, commit)
        elif type in ("asked", "signal_sent", "approval_requested") and event.get("awaited", True):
            row = self._open[event.get("approval") or event["ref"]] = self._latest or self.rows[-1]
            body, row.asked = event.get("body", event), event.get("to")
            body = body if isinstance(body, dict) else {"input": body}
            row.details.append(
                ("input", body.get("prompt") or body.get("messages") or body.get("input", body.get("payload")))
            )
        elif type == "taken_over":
            self.remarks.append((commit["at"], "taken over, as its process had fallen silent"))
            for working in (it for it in self._open.values() if it.status == "running"):
                working.takeovers += 1
        elif type in ("paused", "resumed", "restarted", "continued", "signalled", "stalled", "cancelled"):
            self._remark(event, commit)
        elif row is not None and type not in ("recalled", "approval_withdrawn", "endorsed", "waits_heard"):
            self._end(row, event, at)

    def _begin_from(self, restated: Fields) -> None:
        self.input, self._generation = restated["start"].get("input"), restated["counts"]["generation"]
        self._signals_received = restated["signals_received"]

    def _begin(self, row: Row | None, event: Fields, at: float) -> None:
        if row is None:
            self.rows.append(row := Row(event["step"], event["kind"], self._generation))
            self._open[row.id] = row
        self._latest = row
        is_attempt = event["type"] != "step_queued"
        works = is_attempt and row.kind in ("do", "undo")
        row.close(at, "failed" if row.status == "running" else row.status)
        row.status, row.attempts = "running" if works else "waiting", row.attempts + is_attempt
        row.spans.append(Span("working" if works else "waiting", at))

    def _move_ticket(self, event: Fields, at: float, commit: Fields) -> None:
        """Only a place that was not to be had at once is worth showing."""
        if event["type"] == "limit_wanted":
            self._wanted[event["ticket"]] = event
        elif event["type"] == "limit_waits" and (wanted := self._wanted.pop(event["ticket"], None)) is not None:
            limit = describe(Address.parse(wanted["limit"]))
            if (row := (self._open if wanted["use"] == "step" else self._calls).get(wanted["of"])) is None:
                return self.remarks.append((commit["at"], f"queued for the {limit}"))
            row.details.append(("waited for", f"the {limit}"))
            if row.status == "running":
                row.close(at, "waiting")
                row.spans.append(Span("waiting", at))

    def _move_act(self, row: Row, event: Fields, at: float) -> None:
        type = event["type"]
        if type == "action_requested":
            row.details.append((f"input of {event['action']}", event["input"]))
        elif type == "approval_requested":
            self._calls[event["approval"]] = row
        elif type == "action_changed":
            row.details.append((f"changed by {event['by']}", event["input"]))
        elif type in ("endorsed", "approved", "rejected"):
            row.details.append((f"{type} by {event['by']}", event.get("reason") or "no reason given"))
        elif type == "action_in_doubt":
            row.details.append(("in doubt", event["error"]["message"]))
        elif type in ("action_began", "action_waits"):
            works = type == "action_began"
            row.close(at, "running" if works else "waiting")
            row.spans.append(Span("working" if works else "waiting", at))
        elif type in ("action_ended", "action_corrected"):
            self._end(row, event, at)
            if event.get("error", {}).get("code") == "cancelled":
                row.status = "abandoned"

    def _end(self, row: Row, event: Fields, at: float) -> None:
        type, error = event["type"], event.get("error")
        row.close(
            at, "abandoned" if type == "step_abandoned" else "failed" if error or type == "rejected" else "completed"
        )
        row.tokens += sum(count for usage in (event.get("usage") or {}).values() for count in usage.values())
        output = event.get("output", self._signals.get(event.get("signal", 0)))
        if error:
            row.details.append((f"error in attempt {row.attempts}", error.get("traceback") or error["message"]))
        elif "by" in event:
            row.details.append((f"{type} by {event['by']}", event.get("reason") or "no reason given"))
        elif output is not None:
            row.details.append(("output", output))
        if "retry_at" in event:
            row.status = "waiting"
            row.spans.append(Span("waiting", at))

    def _remark(self, event: Fields, commit: Fields) -> None:
        if event["type"] in ("restarted", "continued"):
            self._generation, self._open = event["generation"], {}
        who = (
            ""
            if commit["by"]["principal"].startswith("_") or "lease" in commit["cause"]
            else f" by {commit['by']['principal']}"
        )
        what = event.get("name") or event.get("reason") or event.get("from_step")
        self.remarks.append((commit["at"], f"{event['type']}{who}" + (f": {what}" if what else "")))
