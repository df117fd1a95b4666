"""Commands that list things. The console service answers them."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from perdure.cli.arguments import AsJson, Tenant, read_window, with_wire

if TYPE_CHECKING:
    from perdure_shared.client.wire import Wire

commands = typer.Typer()

Name = Annotated[str | None, typer.Argument(help="Only of this workflow or agent.")]
Time = Annotated[
    str | None, typer.Option(help='A date or time (2026-03-01, "2026-03-01 14:30"), or how long ago (2h).')
]
Tags = Annotated[list[str] | None, typer.Option("--metadata", metavar="KEY=VALUE", help="May be repeated.")]
Limit = Annotated[int, typer.Option(help="At most this many.")]
Cursor = Annotated[str | None, typer.Option(help="Go on from an earlier page.")]


def pairs_of(pairs: list[str] | None) -> dict[str, str]:
    from perdure_shared.errors import Refusal

    if (bare := next((pair for pair in pairs or () if "=" not in pair), None)) is not None:
        raise Refusal("invalid", f"--metadata: {bare!r} must be KEY=VALUE")
    return dict(pair.split("=", 1) for pair in pairs or ())


def _tags(pairs: list[str] | None) -> dict[str, Any] | None:
    """A value is JSON if it can be, so that `n=7` finds the number and `n='"7"'` the text."""
    from perdure_shared.errors import Refusal
    from perdure_shared.values.json import parse

    tags = {}
    for key, value in pairs_of(pairs).items():
        try:
            tags[key] = parse(value.encode(errors="replace"), key)
        except Refusal:
            tags[key] = value
    return tags or None


def print_list(
    kind: str,
    verb: str,
    body: dict[str, Any],
    as_json: bool,
    headers: Sequence[str],
    row: Callable[[Any], Sequence[str]],
    tenant: str | None,
) -> None:
    from perdure.terminal import print_json, print_table, say
    from perdure_shared.domain.address import ALL
    from perdure_shared.errors import NoResponders, Unavailable
    from perdure_shared.settings import Settings

    body["since"], body["until"] = read_window(body.get("since"), body.get("until"))

    async def fetch(wire: "Wire") -> dict[str, Any]:
        try:
            return await wire.query(kind, ALL, verb, body, timeout=1)
        except NoResponders:
            raise
        except Unavailable:  # it is there, and catching up
            return await wire.query(kind, ALL, verb, body)

    page = with_wire(fetch, tenant)
    if as_json:
        return print_json(page)
    tenants = [it.get("tenant") or it.get("notice", {}).get("tenant") or "" for it in page["items"]]
    if any(tenants) and any(headers):  # a card has it in its id
        print_table(["tenant", *headers], ([name, *row(it)] for name, it in zip(tenants, page["items"], strict=True)))
    elif page["items"]:
        print_table(headers, map(row, page["items"]))
    else:
        say(f"none that {Settings.load().sender} may see")
    if page["cursor"]:
        say(f"more: --cursor {page['cursor']}", "dim")


@commands.command()
def runs(
    workflow: Name = None,
    status: str | None = None,
    metadata: Tags = None,
    since: Time = None,
    until: Time = None,
    limit: Limit = 50,
    cursor: Cursor = None,
    as_json: AsJson = False,
    tenant: Tenant = None,
) -> None:
    """List runs, newest first."""
    from perdure.terminal import brief, local_time

    def row(run: Any) -> list[str]:
        error = brief(run["error"]["message"], 60) if run["error"] else ""
        return [run["workflow"], run["id"], run["status"], local_time(run["created_at"]), error]

    body = {"name": workflow, "status": status, "metadata": _tags(metadata), "since": since, "until": until}
    headers = ["workflow", "id", "status", "started", ""]
    print_list("workflow", "list", body | {"limit": limit, "cursor": cursor}, as_json, headers, row, tenant)


@commands.command()
def submissions(
    agent: Name = None,
    conversation: str | None = None,
    status: str | None = None,
    metadata: Tags = None,
    since: Time = None,
    until: Time = None,
    limit: Limit = 50,
    cursor: Cursor = None,
    as_json: AsJson = False,
    tenant: Tenant = None,
) -> None:
    """List submissions, newest first."""
    from perdure.terminal import local_time

    def row(it: Any) -> list[str]:
        return [it["agent"], it["conversation"], it["submission_id"], it["status"], local_time(it["created_at"])]

    body = {"name": agent, "status": status, "metadata": _tags(metadata), "since": since, "until": until}
    headers = ["agent", "conversation", "submission", "status", "submitted"]
    print_list(
        "agent",
        "list",
        body | {"conversation": conversation, "limit": limit, "cursor": cursor},
        as_json,
        headers,
        row,
        tenant,
    )


@commands.command()
def approvals(
    name: Name = None,
    status: Annotated[str, typer.Option(help="pending, approved, rejected or withdrawn.")] = "pending",
    since: Time = None,
    until: Time = None,
    limit: Limit = 50,
    cursor: Cursor = None,
    as_json: AsJson = False,
    tenant: Tenant = None,
) -> None:
    """List approvals, each with its whole input."""
    from perdure.terminal import local_time
    from perdure.timeline import terms_of
    from perdure_shared.values.json import dumps

    def card(it: Any) -> list[str]:
        if it["decided_by"]:
            standing = f", {it['status']} by {it['decided_by']}"
        else:
            standing = f", until {local_time(it['expires_at'])}" if it["expires_at"] else ""
        summary = " ".join(it["summary"].split()) + (f" (risk: {it['risk']})" if it["risk"] else "")
        lines = [it["id"], f"{summary}, for {it['requester']}{standing}", dumps(it["input"]).decode()]
        return ["\n  ".join([*lines, *filter(None, [terms_of(it)])])]

    body = {"name": name, "status": status, "since": since, "until": until, "limit": limit, "cursor": cursor}
    print_list("workflow", "approvals", body, as_json, [""], card, tenant)


@commands.command()
def questions(
    agent: Name = None,
    status: Annotated[str, typer.Option(help="pending, answered or withdrawn.")] = "pending",
    limit: Limit = 50,
    cursor: Cursor = None,
    as_json: AsJson = False,
    tenant: Tenant = None,
) -> None:
    """List the questions that models have asked."""
    from perdure.terminal import local_time
    from perdure_shared.values.json import dumps

    def card(it: Any) -> list[str]:
        expiry = f", until {local_time(it['expires_at'])}" if it["expires_at"] else ""
        asked = f"for {it['asked_of']}{expiry}: {' '.join(it['text'].split())}"
        return [f"{it['id']}\n  {asked}\n  the answer must fit {dumps(it['schema']).decode()}"]

    body = {"name": agent, "status": status, "limit": limit, "cursor": cursor}
    print_list("agent", "questions", body, as_json, [""], card, tenant)


@commands.command()
def in_doubt(
    agent: Name = None, limit: Limit = 50, cursor: Cursor = None, as_json: AsJson = False, tenant: Tenant = None
) -> None:
    """List the actions whose outcome is unknown."""
    from perdure.terminal import brief, local_time, warning_about
    from perdure_shared.values.json import dumps

    def card(it: Any) -> list[str]:
        return [
            f"{it['id']}\n  {it['action']} {dumps(it['input']).decode()}, for {it['requester']}\n"
            f"  since {local_time(it['since'])}: {brief(it['error']['message'])}\n"
            f"  look at the receiver for the key {it['idempotency_key']}{warning_about(it)}"
        ]

    print_list("agent", "in_doubt", {"name": agent, "limit": limit, "cursor": cursor}, as_json, [""], card, tenant)


@commands.command()
def limits(as_json: AsJson = False, tenant: Tenant = None) -> None:
    """List the limits, with their use and their queues."""
    from perdure.terminal import local_time

    def row(it: Any) -> list[str]:
        use = f"{it['in_use']:,}" + (f" of {it['at_once']:,}" if it["at_once"] else "")
        since = local_time(it["waiting_since"]) if it["waiting_since"] else ""
        held = f"held back until {local_time(it['held_until'])}" if it["held_until"] else ""
        name = it["name"] + ("" if it["key"] is None else f" of {it['key']}")
        return [name, use, it["rate"] or "", f"{it['waiting']:,}", since, held]

    print_list("workflow", "limits", {}, as_json, ["limit", "in use", "rate", "waiting", "since", ""], row, tenant)
