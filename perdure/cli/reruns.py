"""What `perdure audit rerun` sets up and prints."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import AsyncExitStack, aclosing

from perdure.app import App
from perdure.audit.conversations import Choice, copy_of
from perdure.audit.differences import Comparison
from perdure.audit.log_copy import LogCopy
from perdure.audit.rerun import Rerun
from perdure.cli.logs import opened
from perdure.terminal import brief, print_json, say
from perdure_agent.models.clients import SharedClients
from perdure_agent.models.schemas import Schemas
from perdure_agent.turns.connected import ConnectedAgent
from perdure_shared.domain.address import Address
from perdure_shared.errors import Gone, Refusal
from perdure_shared.settings import Settings
from perdure_shared.telemetry.monitor import Monitor
from perdure_shared.usercode.resources import Resources

_SHOWN = 500


async def rerun(
    file: str | None, choices: Sequence[Choice], app: App, *, limit: int, hooks: bool, as_json: bool
) -> bool:
    """Whether all is as it was."""
    agents = list(dict.fromkeys(it.agent for it in choices))
    if unknown := [name for name in agents if name not in app.agents]:
        raise Refusal("not_found", f"the App has no agent {unknown[0]!r} (there is: {', '.join(app.agents) or 'none'})")
    async with opened(file, f"agent.{agents[0]}.>" if len(agents) == 1 else "agent.>") as source:
        log_copy, addresses = await copy_of(source, choices)
    skipped = [name for name in agents if "before_turn" in app.agents[name].hooks and not hooks]
    notes = [f"the before_turn hook of {name} was not run; --hooks runs it" for name in skipped]
    compared: list[Comparison] = []
    async with aclosing(_comparisons(log_copy, addresses, app, hooks, notes)) as comparisons:
        async for comparison in comparisons:
            compared.append(comparison)
            if not as_json:
                _print(comparison)
            if len(compared) == limit:
                notes.append(f"it stopped at the --limit of {limit:,} turns")
                break
    if not compared:
        raise Refusal("not_found", "there is no turn to run again: none has ended with an answer or an error")
    differing = sum(bool(it.differences) for it in compared)
    if as_json:
        print_json({"ok": not differing, "turns": compared, "notes": notes})
    else:
        for note in notes:
            say(f"note: {note}")
        tokens = sum(it.usage.total_tokens for it in compared)
        say(f"turns run again: {len(compared):,}; that differ: {differing:,}; tokens used: {tokens:,}", "bold")
    return not differing


async def _comparisons(
    log_copy: LogCopy, addresses: Sequence[Address], app: App, hooks: bool, notes: list[str]
) -> AsyncGenerator[Comparison, None]:
    async with AsyncExitStack() as stack:
        schemas = Schemas(Monitor())
        clients = SharedClients()
        resources = Resources(app.lifespan) if hooks else None
        stack.push_async_callback(schemas.close)
        if resources is not None:
            await resources.open(notes.append)
            stack.push_async_callback(resources.close)
        reruns = {}
        for name in dict.fromkeys(it.name for it in addresses):
            connected = ConnectedAgent(app.agents[name], Settings.load(), clients)
            stack.push_async_callback(connected.stop)
            await connected.start()
            reruns[name] = Rerun(connected, schemas, resources)
        for address in addresses:
            try:
                async for comparison in reruns[address.name].of(log_copy, address):
                    yield comparison
            except Gone as gone:
                notes.append(gone.message)


def _print(turn: Comparison) -> None:
    where = f"{turn.agent}/{turn.conversation}" + (f" of {turn.tenant}" if turn.tenant else "")
    say(f"{where}: {brief(turn.text, 60)}: {'differs' if turn.differences else 'the same'}", "bold")
    for it in turn.differences:
        say(f"  {it.kind} {it.name or ''}".rstrip())
        for label, value in (("then", it.then), ("now", it.now)):
            say(f"    {label + ':':5} {'not called' if value is None and it.name else brief(value, _SHOWN)}")
