"""The commands that change the log, or rebuild what follows from it."""

from typing import TYPE_CHECKING, Annotated

import typer

from perdure.cli.arguments import JSON_HELP, AsJson, Reason, read_json, read_time, run_async
from perdure.cli.lists import Tags, pairs_of
from perdure.cli.logs import Conversation, OfTenant, Run, Yes, chosen, deployment

if TYPE_CHECKING:
    from perdure.operations.recover import Recovered
    from perdure.operations.removal import Removal

commands = typer.Typer()
audit_commands = typer.Typer()

_LISTED = 50


@audit_commands.command()
@run_async
async def prune(
    before: Annotated[str, typer.Option(help='What last changed before this date, or this long ago ("90 days").')],
    archive: Annotated[str | None, typer.Option(help="A new file. Default: one named after the time.")] = None,
    yes: Yes = False,
    as_json: AsJson = False,
    tenant: OfTenant = None,
) -> None:
    """Archive finished runs, conversations and deliveries, and the old generations of runs that live on."""
    from perdure.operations import removal

    time = read_time(before, "--before")
    assert time is not None
    async with deployment() as (admin, progress):
        archive = (
            archive or f"{admin.world.settings.namespace}-archive-{admin.world.clock.now():%Y%m%dT%H%M%S}.jsonl.gz"
        )
        done = await removal.prune(admin, time, archive if yes else None, progress, tenant)
    _print_removal(done, "prune", yes, as_json)


@audit_commands.command()
@run_async
async def erase(
    run: Run = None,
    conversation: Conversation = None,
    metadata: Tags = None,
    reason: Reason = None,
    yes: Yes = False,
    as_json: AsJson = False,
    tenant: OfTenant = None,
) -> None:
    """Remove for good a finished run or conversation, or all with this metadata or tenant, and what they caused."""
    from perdure.operations import removal

    root = chosen(run, conversation, tenant)
    wanted = pairs_of(metadata)
    if (root and wanted) or not (root or wanted or tenant):
        raise typer.BadParameter("give one of --run, --conversation and --metadata, or --tenant alone for all of one")
    if len(wanted) < len(metadata or ()):
        raise typer.BadParameter("--metadata names a key twice; erase for one value at a time")
    if yes and not (reason or "").strip():
        raise typer.BadParameter("give --reason, for the log to keep")
    async with deployment() as (admin, progress):
        if root is None:
            done = await removal.erase_by_metadata(admin, wanted, reason if yes else None, progress, tenant)
        else:
            done = await removal.erase(admin, root, reason if yes else None, progress)
    _print_removal(done, "erase", yes, as_json)


def _print_removal(removal: "Removal", verb: str, done: bool, as_json: bool) -> None:
    from itertools import islice

    from perdure.terminal import print_json, say
    from perdure_shared.domain.address import Address

    if as_json:
        return print_json({"ok": True, "done": done, **vars(removal)})
    for key, outcome in islice(removal.outcomes.items(), _LISTED):
        say(f"{Address.parse(key)} ({outcome})")
    if len(removal.outcomes) > _LISTED:
        say(f"and {len(removal.outcomes) - _LISTED:,} more; --json lists all")
    for key, commits in islice(removal.generations.items(), _LISTED):
        say(f"{Address.parse(key)} (stays, without {commits:,} commits of old generations)")
    for key, why in removal.kept.items():
        say(f"kept: {key}: {why}")
    count = f"{len(removal.outcomes):,}"
    if removal.generations:
        count += f", and old generations of {len(removal.generations):,}"
    if not done:
        say(f"would {verb} {count}; add --yes to do it", "bold")
    elif removal.archive:
        say(f"{verb}d {count}, archived in {removal.archive}", "bold")
    else:
        say(f"{verb}d {count}", "bold")


@audit_commands.command()
@run_async
async def restore(file: str, as_json: AsJson = False) -> None:
    """Load an export into an empty deployment, while its services are stopped. Actions stay on hold."""
    from perdure.audit.exports import Export
    from perdure.operations.restore import restore as load
    from perdure.terminal import say

    async with deployment() as (admin, progress):
        recovered = await load(admin, Export(file, progress), progress)
    _print_recovered(recovered, as_json)
    if not as_json:
        say("Restored. Start the services. Actions are on hold until `perdure audit release`.", "bold")


@audit_commands.command()
@run_async
async def release(
    happened: Annotated[str | None, typer.Option(metavar="KEY", help="Record that this held call took effect.")] = None,
    result: Annotated[str | None, typer.Option(help=f"Its result: {JSON_HELP}")] = None,
    reason: Reason = None,
    yes: Yes = False,
) -> None:
    """After a restore: list the open calls of actions, record those that did happen, and release the rest."""
    from perdure.operations import restore as held
    from perdure.terminal import say
    from perdure_shared.values.json import dumps

    if happened is not None and yes:
        raise typer.BadParameter("record what happened first, and then release the rest with --yes alone")
    async with deployment() as (admin, progress):
        if happened is not None:
            await held.record_as_happened(admin.world, happened, read_json(result, "result"), reason)
            return say("recorded; the rest are still on hold")
        if yes:
            await held.release(admin.world)
            return say("released")
        calls = await held.open_calls(admin.world, progress)
    for it in calls:
        request = it.request
        state = it.waits_for if it.wait else "it has not come to the hold yet"
        say(f"{request.entry}  {request.action} {dumps(request.input).decode()}\n  in {it.requester.address}: {state}")
    say(
        f"Open calls: {len(calls):,}. Record any that the receiver has with --happened KEY, and then add --yes.",
        "bold",
    )


@commands.command()
@run_async
async def recover(as_json: AsJson = False) -> None:
    """Rebuild the queues, the timers and the notifier's position from the log."""
    from perdure.operations.recover import recover as rebuild

    async with deployment() as (admin, progress):
        recovered = await rebuild(admin, progress)
    _print_recovered(recovered, as_json)


def _print_recovered(recovered: "Recovered", as_json: bool) -> None:
    from perdure.terminal import print_json, say

    if as_json:
        print_json({"ok": not recovered.unreadable, **vars(recovered)})
    else:
        for message in recovered.unreadable:
            say(f"unreadable: {message}", "red")
        say(f"issued again: work {recovered.work:,}, timers {recovered.timers:,}, commands {recovered.commands:,}")
    if recovered.unreadable:
        raise typer.Exit(1)
