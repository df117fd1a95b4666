"""What the client commands share: their options, how they read JSON, and how they connect."""

import functools
import re
import sys
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ParamSpec, TypeVar

import typer

if TYPE_CHECKING:
    from perdure_shared.client.wire import Wire
    from perdure_shared.domain.kinds import Kind

P = ParamSpec("P")
T = TypeVar("T")

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Reason = Annotated[str | None, typer.Option(help="Recorded in the log.")]
Priority = Annotated[int | None, typer.Option(help="Higher goes first at every limit. Default: 0.")]
_HOW_TO_QUOTE = """in a shell, write text as '"some text"' and an object as '{"name": "value"}'"""
JSON_HELP = "JSON, @file.json, or - for standard input."


def checked_tenant(tenant: str | None) -> str | None:
    from perdure_shared.domain.address import check_tenant

    return check_tenant(tenant, "--tenant")


Tenant = Annotated[str | None, typer.Option(callback=checked_tenant, help="For staff: the tenant to act in.")]


def read_json(argument: str | None, field: str) -> Any:
    from perdure_shared import limits
    from perdure_shared.errors import Refusal
    from perdure_shared.values.json import check_size, parse

    if argument is None:
        return None
    if argument != "-" and not argument.startswith("@"):
        try:
            return parse(argument.encode(errors="surrogateescape"), field)
        except Refusal as refusal:
            if argument.lstrip().startswith(("{", "[", '"')):
                raise
            raise Refusal("invalid", f"{refusal.message}; {_HOW_TO_QUOTE}") from None
    try:
        with sys.stdin.buffer if argument in ("-", "@-") else Path(argument[1:]).expanduser().open("rb") as file:
            data = file.read(limits.VALUE_BYTES + 1)
    except OSError as error:
        raise Refusal("invalid", f"{field}: cannot read {argument[1:]}: {error.strerror}") from None
    check_size(len(data), f"{field} {argument}")
    return parse(data, f"{field} {argument}")


def read_time(argument: str | None, option: str) -> datetime | None:
    """ISO 8601, in this machine's time zone unless it has one; or how long ago."""
    from perdure_shared.errors import Refusal
    from perdure_shared.values.durations import seconds

    if argument is None:
        return None
    text = argument.strip().lower()
    midnight = datetime.now().astimezone().replace(hour=0, minute=0, second=0, microsecond=0, tzinfo=None)
    if text in ("today", "yesterday"):
        return (midnight - timedelta(days=text == "yesterday")).astimezone()
    padded = re.sub(r"^(\d{4})[-/.](\d\d?)[-/.](\d\d?)", lambda it: f"{it[1]}-{it[2]:0>2}-{it[3]:0>2}", text)
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(re.sub(r" ?(utc|z)$", "+00:00", padded).upper()).astimezone()
    if not text.replace(".", "").isdigit():  # a bare number could be a year, or seconds
        with suppress(Refusal):
            return datetime.now().astimezone() - timedelta(seconds=seconds(text.removesuffix(" ago")))
    problem = "could be day or month first" if re.match(r"\d\d?[-/.]\d\d?[-/.]", text) else "is not a time"
    raise Refusal("invalid", f'{option}: {argument!r} {problem}; write 2026-03-01, "2026-03-01 14:30", or "2h"')


def read_window(since: str | None, until: str | None) -> tuple[datetime | None, datetime | None]:
    first = read_time(since, "--since")
    last = read_time(until, "--until")
    if first is not None and last is not None and first >= last:
        raise typer.BadParameter("--since must be earlier than --until")
    return first, last


def run_async(command: Callable[P, Coroutine[Any, Any, None]]) -> Callable[P, None]:
    @functools.wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        from perdure.hosting.loops import run_loop

        run_loop(command(*args, **kwargs))

    return run


def with_wire(use: Callable[["Wire"], Awaitable[T]], tenant: str | None) -> T:
    import asyncio

    from perdure.hosting.telemetry import exporting_traces
    from perdure_shared.client.client import Client

    async def run() -> T:
        async with Client(tenant=tenant) as client:
            return await use(client._wire)

    with exporting_traces("perdure-cli"):
        return asyncio.run(run())


async def find_kind(wire: "Wire", name: str, *kinds: "Kind") -> "Kind":
    """Checked before anything is sent, since a command for a mistyped name would wait in its queue for ever."""
    import asyncio

    from perdure_shared.domain.address import check_name
    from perdure_shared.errors import Denied, NoResponders, Unavailable

    check_name(name, " or ".join(kinds))
    deadline = wire.clock.monotonic() + 1.5  # a service may be restarting
    while True:
        problems = []
        for kind in kinds:
            try:
                await wire.query(kind, name, "describe", {}, timeout=0)
                return kind
            except NoResponders as error:
                problems.append(error.message)
            except Denied:
                raise
            except Unavailable:
                return kind  # it is served, by a replica that is busy
        if wire.clock.monotonic() > deadline:
            raise NoResponders("; ".join(problems))
        await asyncio.sleep(0.2)


async def deliver(wire: "Wire", kind: "Kind", name: str, verb: str, body: dict[str, Any]) -> dict[str, Any]:
    from perdure_shared.client.removed import route_to_end
    from perdure_shared.errors import NoResponders

    try:
        await find_kind(wire, name, kind)
    except NoResponders:
        route, more = await route_to_end(wire, kind, name, verb)
        if route == name:
            raise
        return await wire.command(kind, route, verb, body | more)
    return await wire.command(kind, name, verb, body)


def send(
    kind: "Kind",
    name: str,
    verb: str,
    body: dict[str, Any],
    as_json: bool,
    done: Callable[[dict[str, Any]], str],
    tenant: str | None,
) -> None:
    """One command, and a line about its receipt."""

    async def run(wire: "Wire") -> dict[str, Any]:
        return await deliver(wire, kind, name, verb, body)

    print_receipt(with_wire(run, tenant), as_json, done)


def print_receipt(receipt: dict[str, Any], as_json: bool, done: Callable[[dict[str, Any]], str]) -> None:
    from perdure.terminal import print_json, say

    if as_json:
        print_json(receipt)
    else:
        say(done(receipt))
