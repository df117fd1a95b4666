"""What the client commands share: their options, how they read JSON, and how they connect."""

import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

if TYPE_CHECKING:
    from perdure_shared.client.wire import Wire
    from perdure_shared.subjects import Kind

T = TypeVar("T")

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Reason = Annotated[str | None, typer.Option(help="Recorded in the log.")]
JSON_HELP = "JSON, @file.json, or - for standard input."


def read_json(argument: str | None, field: str) -> Any:
    from perdure_shared import limits
    from perdure_shared.errors import Refusal
    from perdure_shared.values import check_size, parse

    if argument is None:
        return None
    if argument != "-" and not argument.startswith("@"):
        return parse(argument.encode(errors="surrogateescape"), field)
    try:
        with sys.stdin.buffer if argument in ("-", "@-") else Path(argument[1:]).expanduser().open("rb") as file:
            data = file.read(limits.VALUE_BYTES + 1)
    except OSError as error:
        raise Refusal("invalid", f"{field}: cannot read {argument[1:]}: {error.strerror}") from None
    check_size(len(data), f"{field} {argument}")
    return parse(data, f"{field} {argument}")


def with_wire(use: Callable[["Wire"], Awaitable[T]]) -> T:
    import asyncio

    from perdure_shared.client.client import Client

    async def run() -> T:
        async with Client() as client:
            return await use(client._wire)

    return asyncio.run(run())


async def find_kind(wire: "Wire", name: str, *kinds: "Kind") -> "Kind":
    """Checked before anything is sent, since a command for a mistyped name would wait in its queue for ever."""
    import asyncio

    from perdure_shared.errors import NoResponders, Unavailable
    from perdure_shared.subjects import check_name

    check_name(name, " or ".join(kinds))
    for _ in range(8):  # a service may be restarting
        problems = []
        for kind in kinds:
            try:
                await wire.query(kind, name, "describe", {}, timeout=0)
                return kind
            except NoResponders as error:
                problems.append(error.message)
            except Unavailable:
                return kind  # it is served, by a replica that is busy
        await asyncio.sleep(0.2)
    raise NoResponders("; ".join(problems))
