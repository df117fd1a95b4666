"""Commits as a story that a person can read."""

import textwrap
from collections.abc import Sequence
from datetime import datetime

from perdure.terminal import brief, print_table, print_value, say, warning_about
from perdure_shared.client.wire import Wire
from perdure_shared.domain.address import Address, is_service
from perdure_shared.errors import Unavailable
from perdure_shared.usercode.limit import describe
from perdure_shared.values.json import Json

Stored = dict[str, Json]

_TRACEBACKS = 5
_MACHINERY = {
    "woken",
    "leased",
    "idled",
    "timer_set",
    "timer_fired",
    "configured",
    "action_woken",
    "planned",
    "admitted",
    "limit_waits",
    "limit_woken",
    "limit_counted",
    "limit_left",
    "signal_taken",
    "waits_told",
    "waits_heard",
}


async def fetch(wire: Wire, address: Address, *, latest: bool = False) -> list[Stored]:
    commits: list[Stored] = []
    body: Stored = {"id": address.id, "latest": latest} if address.kind == "workflow" else {"conversation": address.id}
    after = 0
    while after is not None:
        page = await wire.query(address.kind, address.name, "commits", body | {"after": after})
        commits = commits + page["commits"]
        after = page["next"]
    return commits


def state_of(status: Stored) -> str:
    """A conversation has no status of its own."""
    if status.get("status"):
        return str(status["status"])
    if status.get("approvals") or status.get("in_doubt") or status.get("questions"):
        return "waiting"
    return "running" if status["running"] else "idle"


def print_summary(address: Address, status: Stored) -> None:
    say(f"{address.name} {address.id}: {state_of(status)}", "bold")
    if error := status.get("error"):
        say(_error(error, width=2_000))
    if status.get("progress") is not None:
        say(f"progress: {brief(status['progress'], 500)}")
    if status.get("output") is not None:
        print_value(status["output"])
    elif status.get("state"):
        print_value(status["state"])
    if status.get("unread_signals"):
        say(f"unread signals: {status['unread_signals']:,}")
    for step in status.get("steps", ()):
        if step["kind"] == "signal" and not step["ended_at"]:
            say(f"waits for a signal, at the step {brief(step['id'], 200)}")
    for question in status.get("questions", ()):
        say(f"asks {brief(question['text'], 500)}: perdure answer {question['id']}")
    for approval in status.get("approvals", ()):
        say(f"waits for approval of {approval['summary']}: perdure approve {approval['id']}")
        if terms := terms_of(approval):
            say(f"  {terms}")
    for doubt in status.get("in_doubt", ()):
        remedy = f"perdure settle {doubt['id']} --happened, or --did-not-happen"
        say(f"{doubt['action']} is in doubt: {remedy}{warning_about(doubt)}")
    for reason in status.get("waiting_for", ()):
        say(reason)
    used = [f"{count:,} {name.removesuffix('_tokens')}" for name, count in status["usage"].items() if count]
    if used:
        say(f"tokens: {', '.join(used)}")
    say()


def terms_of(approval: Stored) -> str:
    """Nothing, for one that any one approver decides as it is."""
    terms = [f"only {approval['requester']} can confirm it"] if approval["confirm"] else []
    if approval["approvers"] > 1:
        so_far = ", ".join(approval["approved_by"]) or "nobody yet"
        terms.append(f"it needs {approval['approvers']} people, and has {so_far}")
    if approval["may_change"]:
        terms.append(f"--changes may set {', '.join(approval['may_change'])}")
    return "; ".join(terms)


async def print_unserved(wire: Wire, status: Stored) -> None:
    """A prompt or child with a mistyped name waits in a queue that nothing reads."""
    asked = {Address.parse(it["asked"])[:2] for it in status.get("steps", ()) if it["asked"] and not it["ended_at"]}
    for kind, name in sorted(asked):
        try:
            await wire.query(kind, name, "describe", {}, timeout=0)
        except Unavailable as error:
            say(f"It waits on the {kind} {name!r}, but {error}.\n", "bold")


def print_timeline(
    commits: Sequence[Stored], *, everything: bool = False, with_source: bool = False, versions: bool = False
) -> None:
    rows = []
    for commit in commits:
        time = datetime.fromisoformat(commit["at"]).astimezone()
        when = time.strftime("%H:%M:%S.%f" if with_source else "%Y-%m-%d %H:%M:%S.%f")[:-3]
        source = [commit["aggregate"].partition(".")[0]] if with_source else []
        if versions:
            source.append(f"v{commit['version']}")
        for event in commit["events"]:
            if everything or event["type"] not in _MACHINERY:
                sender = commit["by"]["sender"]
                by = "" if is_service(sender) else f" (by {commit['by']['principal']})"
                rows.append([when, *source, event["type"], (_details(event) + by).strip()])
    print_table([""] * (3 + with_source + versions), rows)


def print_tracebacks(commits: Sequence[Stored]) -> None:
    """Each once, though a step may have failed in the same way many times, and its run with it."""
    found: dict[str, str] = {}
    for event in (event for commit in commits for event in commit["events"]):
        if traceback := (event.get("error") or {}).get("traceback"):
            names = [brief(event[field], 60) for field in ("step", "hook", "action") if event.get(field)]
            found.setdefault(traceback, " ".join([event["type"], *names]))
    if len(found) > _TRACEBACKS:
        say(f"\nThe last {_TRACEBACKS} of {len(found):,} tracebacks. --json has them all.")
    for traceback, about in list(found.items())[-_TRACEBACKS:]:
        say(f"\n{about}:", "bold")
        say(textwrap.indent(traceback, "    ").rstrip())


def _error(error: Stored, width: int = 200) -> str:
    return f"{error.get('type') or error['code']}: {brief(error['message'], width)}"


def _details(event: Stored) -> str:
    if "stored" in event:
        return f"({event['stored']['size']:,} bytes, in the payload store)"
    match event["type"]:
        case "submitted" | "messages_added":
            return _content(event["messages"][-1]["content"])
        case "replied":
            return _content(event["content"])
        case "asked" | "recalled":
            return " ".join(event["to"][field] for field in ("kind", "name", "id"))
        case "approval_requested" if "action" in event:
            return brief(event["summary"])
        case "signal_sent":
            return f"{brief(event['body']['name'], 60)} to {event['to']['name']} {event['to']['id']}"
        case "continued":
            return f"generation {event['generation']}  {brief(event['beginning'].get('input'))}"
        case "restated":
            return f"generation {event['counts']['generation']} is loaded from here"
        case "limit_wanted":
            return f"the {describe(Address.parse(event['limit']))}, for " + _USES[event["use"]].format(event["of"])
        case "withheld":
            return _withheld(event)
        case "taken_over":
            return "its last holder fell silent"
    words = [brief(event[field], 60) for field in _NAMES if event.get(field) is not None]
    words += [brief(event[field]) for field in _VALUES if event.get(field) is not None]
    if event.get("error"):
        words.append(_error(event["error"]))
    words += [f"{label} {event[field][:19]}Z" for field, label in _TIMES.items() if field in event]
    return "  ".join(words)


_NAMES = (
    "verb",
    "code",
    "step",
    "name",
    "summary",
    "workflow",
    "hook",
    "from_step",
    "action",
    "missing",
    "on",
    "kind",
    "source",
    "channel",
)
_USES = {
    "run": "the run",
    "step": "{}",
    "action": "an action",
    "retry": "another attempt of an action",
    "model": "a model call",
    "tool": "a tool call",
}
_VALUES = ("input", "output", "payload", "data", "text", "answer", "reason")
_TIMES = {"deadline": "until", "retry_at": "again at", "due": "for"}


def _withheld(event: Stored) -> str:
    def places(field: str) -> str:
        return brief(", ".join(".".join(map(str, it)) if isinstance(it, list) else str(it) for it in event[field]), 60)

    labels = {
        "named": "the rejected blocks",
        "blocks": "blocks",
        "as_text": "the form of messages",
        "messages": "messages",
    }
    words = [f"{label} {places(field)}" for field, label in labels.items() if field in event]
    if "summary" in event:
        words.append("the summary")
    return "; ".join([*words, "earlier thinking and citations"])


def _content(content: str | list[Stored]) -> str:
    if isinstance(content, str):
        return brief(content)
    parts = []
    for block in content:
        if block["type"].endswith("tool_use"):
            parts.append(f"{block['name']}({brief(block['input'], 60)})")
        else:
            parts.append(brief(block["text"]) if block["type"] == "text" else f"[{block['type']}]")
    return " ".join(parts)
