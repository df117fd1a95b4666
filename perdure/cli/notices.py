"""Commands about notices and their delivery."""

from typing import Annotated, Any

import typer

from perdure.cli.arguments import AsJson, Reason, Tenant, send
from perdure.cli.lists import Cursor, Limit, Time, print_list

commands = typer.Typer()


@commands.command()
def notice(
    agent: str,
    conversation: str,
    text: str,
    source: Annotated[str | None, typer.Option(help="Whom it is from. Default: you.")] = None,
    channel: Annotated[str | None, typer.Option(help="One of the app's channels.")] = None,
    inform_model: Annotated[bool, typer.Option("--inform-model", help="Show it to the model too.")] = False,
    idempotency_key: str | None = None,
    as_json: AsJson = False,
    tenant: Tenant = None,
) -> None:
    """Add a notice to a conversation, without starting a turn."""
    body = {"conversation": conversation, "text": text, "source": source, "channel": channel}
    more = {"inform_model": inform_model, "idempotency_key": idempotency_key}
    send(
        "agent", agent, "notice", body | more, as_json, lambda it: "already sent" if it["duplicate"] else "sent", tenant
    )


@commands.command()
def deliveries(
    channel: Annotated[str | None, typer.Argument(help="Only of this channel.")] = None,
    status: Annotated[str | None, typer.Option(help="pending, delivered or failed.")] = None,
    since: Time = None,
    until: Time = None,
    limit: Limit = 50,
    cursor: Cursor = None,
    as_json: AsJson = False,
    tenant: Tenant = None,
) -> None:
    """List what was sent through the channels, newest first."""
    from perdure.terminal import brief, local_time

    def row(it: Any) -> list[str]:
        error = brief(it["error"]["message"], 60) if it["error"] else ""
        return [
            it["channel"],
            it["id"],
            it["status"],
            local_time(it["notice"]["at"]),
            brief(it["notice"]["text"], 40),
            error,
        ]

    body = {"name": channel, "status": status, "since": since, "until": until, "limit": limit, "cursor": cursor}
    print_list("channel", "list", body, as_json, ["channel", "id", "status", "made", "text", ""], row, tenant)


@commands.command()
def resend(channel: str, id: str, reason: Reason = None, as_json: AsJson = False, tenant: Tenant = None) -> None:
    """Try a failed delivery again."""
    send("channel", channel, "resend", {"id": id, "reason": reason}, as_json, lambda _: f"sending {id} again", tenant)
