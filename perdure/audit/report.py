"""The usual questions, answered in the same pass that verifies the log."""

from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from perdure.audit.rule import Fields
from perdure.audit.source import Cut, Source
from perdure.audit.unread import UnreadSignals
from perdure.audit.verify import Findings, Verifier
from perdure_shared.domain.address import RUNTIME, Address, tenant_in
from perdure_shared.domain.usage import Usage
from perdure_shared.values.json import Json

COLUMNS = {
    "actions": (
        "at",
        "agent",
        "conversation",
        "action",
        "requester",
        "approver",
        "input",
        "outcome",
        "result",
        "key",
        "workflow",
        "run",
        "changed_by",
        "original_input",
    ),
    "approvals": ("at", "of", "summary", "requester", "input", "decision", "by", "reason"),
    "denials": ("at", "agent", "conversation", "principal", "action", "missing", "workflow", "run"),
    "doubts": ("at", "action", "key", "input", "cause", "outcome", "settled_by", "reason"),
    "questions": ("at", "of", "question", "asked_of", "outcome", "answer", "by"),
    "signals": ("at", "workflow", "run", "signal", "sent_by", "outcome", "reason"),
    "schedules": ("at", "schedule", "change", "by", "when", "starts"),
    "usage": ("agent", "principal", "model", "calls", *Usage.model_fields),
}


@dataclass
class Report:
    cut: Cut
    findings: Findings
    sections: dict[str, list[Fields]]
    columns: dict[str, tuple[str, ...]]  # with the tenant last, if the log has any


async def make(source: Source, since: datetime | None, until: datetime | None) -> Report:
    """A row is in the window if it began there, whenever it ended."""
    verifier = Verifier(source)
    tally = _Tally()
    async for commit in verifier.commits():
        with suppress(KeyError, TypeError, ValueError):  # the verifier has named it
            at = datetime.fromisoformat(commit["at"])
            tally.counting = (since is None or since <= at) and (until is None or at < until)
            if commit["events"][0]["type"] != "tombstone":
                for event in commit["events"]:
                    tally.take(Address.parse(commit["aggregate"]), commit, event)
    tally.add_unread_signals()
    names = "agent", "principal", "model", "tenant"
    usage = [dict(zip(names, who, strict=True)) | sums for who, sums in sorted(tally.usage.items())]
    rows = tally.rows | {"usage": [row | {"tenant": row["tenant"] or None} for row in usage]}
    columns = {name: (*listed, "tenant") if tally.has_tenants else listed for name, listed in COLUMNS.items()}
    sections = {name: [{column: row.get(column) for column in columns[name]} for row in rows[name]] for name in COLUMNS}
    return Report(source.cut, verifier.findings, sections, columns)


def _and_also(names: str | None, name: str) -> str:
    return f"{names}, {name}" if names else name


class _Tally:
    def __init__(self) -> None:
        self.counting = True
        self.has_tenants = False
        self.rows: dict[str, list[Fields]] = {name: [] for name in COLUMNS}
        self.usage: dict[tuple[str, str, str, str], Counter[str]] = defaultdict(Counter)
        self._principals: dict[tuple[Address, str], str] = {}  # of open submissions
        self._open: dict[str, Fields] = {}  # rows that later events add to, by ref, approval or ledger key
        self._inputs: dict[str, Json] = {}
        self._signals = UnreadSignals()

    def take(self, address: Address, commit: Fields, event: Fields) -> None:
        self.has_tenants |= address.tenant is not None
        if address.kind == "ledger":
            self._ledger(address, commit, event)
        elif "approval" in event:
            self._approval(address, commit, event)
        elif event["type"].startswith("action_") or event["type"] == "denied":
            self._action(address, commit, event)
        elif "question" in event:
            self._question(address, commit, event)
        elif address.kind == "agent":
            self._conversation(address, commit, event)
        elif address.kind == "workflow":
            self._signals.take(address, commit, event, counts=self.counting)
        elif address.name == RUNTIME and event["type"] in ("defined", "deleted", "paused", "resumed"):
            self._schedule(address, commit, event)

    def add_unread_signals(self) -> None:
        self.rows["signals"] = self._signals.rows()

    def _question(self, address: Address, commit: Fields, event: Fields) -> None:
        if event["type"] == "question_asked":
            asked = {"of": str(address), "question": event["text"], "asked_of": event["asked_of"]}
            self._open[event["question"]] = self._add("questions", commit, **asked, outcome="pending")
        else:
            outcome = event.get("reason", "answered")
            self._open.pop(event["question"]).update(outcome=outcome, answer=event.get("answer"), by=event.get("by"))

    def _schedule(self, address: Address, commit: Fields, event: Fields) -> None:
        it = commit["events"][-1]["plan"]["definition"]
        what = {"when": f"{it['when']} ({it['timing']['timezone']})", "starts": f"{it['kind']} {it['target']}"}
        self._add("schedules", commit, schedule=address.id, change=event["type"], by=commit["by"]["principal"], **what)

    def _add(self, section: str, commit: Fields, **row: Json) -> Fields:
        row |= {"at": commit["at"], "tenant": tenant_in(commit["aggregate"])}
        if self.counting:
            self.rows[section].append(row)
        return row

    def _approval(self, address: Address, commit: Fields, event: Fields) -> None:
        if event["type"] == "approval_requested":
            asked = {name: event.get(name) for name in ("summary", "requester", "input", "ref")}
            self._open[event["approval"]] = self._add("approvals", commit, of=str(address), decision="pending", **asked)
            self._open.get(event["ref"], {}).update(outcome="waits for approval")
        elif event["type"] == "endorsed":
            row = self._open[event["approval"]]
            row["by"] = _and_also(row.get("by"), event["by"])
        else:
            row = self._open.pop(event["approval"])
            by = ", ".join([*event.get("others", ()), event.get("by", "")])
            decision = event["type"].removeprefix("approval_")
            row.update(decision=decision, by=by or row.get("by"), reason=event.get("reason"))
            if event["type"] == "approved":
                self._open.get(row["ref"], {}).update(approver=by, outcome="open")

    def _conversation(self, address: Address, commit: Fields, event: Fields) -> None:
        type = event["type"]
        submission = (address, event.get("submission_id", ""))
        principal = self._principals.get(submission, commit["by"]["principal"])
        if type == "submitted":
            self._principals[submission] = event["principal"]
        elif type in ("completed", "skipped", "errored"):  # an aborted one may yet have spent tokens
            self._principals.pop(submission, None)
        elif type in ("replied", "model_failed", "compacted"):
            self._spend(address, principal, {event["model"]: event.get("usage", {})})
        elif type == "spent" and "lease" in commit["cause"]:  # otherwise it is a sub-agent's, and counted there
            self._spend(address, principal, event["usage"])

    def _action(self, address: Address, commit: Fields, event: Fields) -> None:
        type = event["type"]
        submission = (address, event.get("submission_id", ""))
        principal = self._principals.get(submission, commit["by"]["principal"])
        names = ("agent", "conversation") if address.kind == "agent" else ("workflow", "run")
        place = dict(zip(names, (address.name, address.id), strict=True))
        if type == "action_requested":
            asked = {"action": event["action"], "input": event["input"], "key": event["entry"]}
            self._open[event["ref"]] = self._add(
                "actions", commit, **place, **asked, requester=principal, outcome="open"
            )
        elif type == "action_changed":
            row = self._open[event["ref"]]
            row.setdefault("original_input", row["input"])
            changed_by = _and_also(row.get("changed_by"), event["by"])
            row.update(input=event["input"], key=event["entry"], changed_by=changed_by)
        elif type == "action_in_doubt":
            self._open[event["ref"]]["outcome"] = "in doubt"
        elif type == "action_ended" and (error := event.get("error")):
            self._open[event["ref"]].update(outcome=error["code"], result=error["message"])
        elif type in ("action_ended", "action_corrected"):
            self._open[event["ref"]].update(
                outcome="repeat" if event.get("repeat") else "settled", result=event.get("output")
            )
        elif type == "denied":
            denied = {"action": event.get("action", "(the turn)"), "missing": " ".join(event.get("missing", ()))}
            self._add("denials", commit, **place, principal=principal, **denied)

    def _spend(self, address: Address, principal: str, spend: Fields) -> None:
        if not self.counting:
            return
        for model, usage in spend.items():
            who = address.name, principal, model, address.tenant or ""
            self.usage[who].update(dict.fromkeys(Usage.model_fields, 0) | usage, calls=1)

    def _ledger(self, address: Address, commit: Fields, event: Fields) -> None:
        type, key = event["type"], address.key
        if type == "attempted":
            self._inputs[key] = event.get("input")
        elif type == "doubted" and key not in self._open:
            about = {"action": address.name, "key": address.id, "input": self._inputs.get(key)}
            self._open[key] = self._add("doubts", commit, **about, cause=event["error"]["message"], outcome="in doubt")
        elif type in ("settled", "freed"):
            self._inputs.pop(key, None)
            outcome = "happened" if type == "settled" else "did not happen"
            who = event.get("by") or f"({event['witness']})"
            self._open.pop(key, {}).update(outcome=outcome, settled_by=who, reason=event.get("reason"))
