"""`perdure schedules`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from perdure.cli.arguments import JSON_HELP, AsJson, Reason, Tenant, find_kind, print_receipt, read_json, with_wire
from perdure.cli.lists import Cursor, print_list

if TYPE_CHECKING:
    from perdure_shared.client.wire import Wire

commands = typer.Typer(name="schedules", rich_markup_mode=None)


@commands.callback(invoke_without_command=True)
def schedules(context: typer.Context, cursor: Cursor = None, as_json: AsJson = False, tenant: Tenant = None) -> None:
    """List schedules, with their last and next ticks; or make or control one."""
    if context.invoked_subcommand is None:
        headers = ["schedule", "when", "starts", "last", "next"]
        print_list("schedule", "list", {"cursor": cursor}, as_json, headers, _row, tenant)


def _row(it: Any) -> list[str]:
    from perdure.terminal import local_time

    last = f"{local_time(it['last']['due'])} {it['last']['status']}" if it["last"] else "never"
    shown_as_running = 1 if it["last"] and it["last"]["status"] == "running" else 0
    if it["running"] > shown_as_running:
        last += f" ({it['running']} running)"
    following = local_time(it["next"]) if it["next"] else "never"
    if it["paused"]:
        following = "paused"
    return [it["name"], f"{it['when']} ({it['timezone']})", f"{it['kind']} {it['target']}", last, following]


@commands.command()
def pause(name: str, reason: Reason = None, as_json: AsJson = False, tenant: Tenant = None) -> None:
    """Drop its ticks until it is resumed."""
    _control(name, "pause", reason, as_json, lambda _: f"paused {name}", tenant)


@commands.command()
def resume(name: str, reason: Reason = None, as_json: AsJson = False, tenant: Tenant = None) -> None:
    """Go on with its next tick."""
    _control(name, "resume", reason, as_json, lambda _: f"resumed {name}", tenant)


@commands.command()
def trigger(name: str, reason: Reason = None, as_json: AsJson = False, tenant: Tenant = None) -> None:
    """Start it now."""
    _control(name, "trigger", reason, as_json, lambda it: f"started {it['id']}", tenant)


@commands.command()
def put(
    name: str,
    when: Annotated[str, typer.Argument(help='Cron, an interval, or words such as "daily at 7am".')],
    workflow: Annotated[str | None, typer.Option(help="Start this, with --input.")] = None,
    input: Annotated[str | None, typer.Option(help=JSON_HELP)] = None,
    agent: Annotated[str | None, typer.Option(help="Or run a turn of this, with --prompt.")] = None,
    prompt: str | None = None,
    conversation: str | None = None,
    metadata: Annotated[str | None, typer.Option(help=JSON_HELP)] = None,
    timezone: str = "UTC",
    missed: Annotated[str, typer.Option(help="latest, all or none.")] = "latest",
    overlap: Annotated[str, typer.Option(help="skip, queue, allow or replace.")] = "skip",
    as_json: AsJson = False,
    tenant: Tenant = None,
) -> None:
    """Make a schedule that acts as you, or change one."""
    from perdure_shared.domain.address import RUNTIME

    if (workflow is None) == (agent is None):
        raise typer.BadParameter("give --workflow or --agent")
    body = {"id": name, "when": when, "timezone": timezone, "missed": missed, "overlap": overlap}
    starts = {"workflow": workflow, "agent": agent, "prompt": prompt, "conversation": conversation}
    values = {"input": read_json(input, "input"), "metadata": read_json(metadata, "metadata")}

    async def run(wire: "Wire") -> dict[str, Any]:
        await find_kind(wire, workflow or agent or "", "agent" if workflow is None else "workflow")
        return await wire.command("schedule", RUNTIME, "put", {**body, **starts, **values})

    print_receipt(with_wire(run, tenant), as_json, lambda _: f"scheduled {name}")


@commands.command()
def delete(name: str, reason: Reason = None, as_json: AsJson = False, tenant: Tenant = None) -> None:
    """Delete one that `put` made. A tick that is running goes on."""
    _control(name, "delete", reason, as_json, lambda _: f"deleted {name}", tenant)


def _control(
    name: str, verb: str, reason: str | None, as_json: bool, done: Callable[[Any], str], tenant: str | None
) -> None:
    from perdure_shared.client.schedule import subject_of
    from perdure_shared.domain.address import RUNTIME, check_name

    async def run(wire: "Wire") -> dict[str, Any]:
        subject, naming = await subject_of(wire, check_name(name, "schedule"), timeout=1.5)
        if verb == "delete":  # which says why a declared one cannot be
            subject = RUNTIME
            naming = {"id": name}
        if subject != RUNTIME:
            await find_kind(wire, name, "schedule")
        return await wire.command("schedule", subject, verb, {**naming, "reason": reason})

    print_receipt(with_wire(run, tenant), as_json, done)
