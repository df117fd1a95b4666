"""`perdure schedules`."""

from typing import Any

import typer

from perdure.cli.arguments import AsJson, Reason, Tenant, send
from perdure.cli.lists import print_list

commands = typer.Typer(name="schedules", rich_markup_mode=None)


@commands.callback(invoke_without_command=True)
def schedules(context: typer.Context, as_json: AsJson = False, tenant: Tenant = None) -> None:
    """List schedules, with their last and next ticks; or control one."""
    from perdure.terminal import local_time

    def row(it: Any) -> list[str]:
        last = f"{local_time(it['last']['due'])} {it['last']['status']}" if it["last"] else "never"
        last += f" ({it['running']} running)" * (
            it["running"] > (it["last"] is not None and it["last"]["status"] == "running")
        )
        following = "paused" if it["paused"] else local_time(it["next"]) if it["next"] else "never"
        return [it["name"], f"{it['when']} ({it['timezone']})", f"{it['kind']} {it['target']}", last, following]

    if context.invoked_subcommand is None:
        print_list("schedule", "list", {}, as_json, ["schedule", "when", "starts", "last", "next"], row, tenant)


@commands.command()
def pause(name: str, reason: Reason = None, as_json: AsJson = False, tenant: Tenant = None) -> None:
    """Drop its ticks until it is resumed."""
    send("schedule", name, "pause", {"reason": reason}, as_json, lambda _: f"paused {name}", tenant)


@commands.command()
def resume(name: str, reason: Reason = None, as_json: AsJson = False, tenant: Tenant = None) -> None:
    """Go on with its next tick."""
    send("schedule", name, "resume", {"reason": reason}, as_json, lambda _: f"resumed {name}", tenant)


@commands.command()
def trigger(name: str, reason: Reason = None, as_json: AsJson = False, tenant: Tenant = None) -> None:
    """Start it now."""
    send("schedule", name, "trigger", {"reason": reason}, as_json, lambda it: f"started {it['id']}", tenant)
