"""What the commands that read a log share: their options, and how they open one."""

import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from perdure.cli.arguments import checked_tenant

if TYPE_CHECKING:
    from perdure.audit.source import Progress, Source
    from perdure_shared.domain.address import Address
    from perdure_shared.jetstream.admin import Admin

File = Annotated[str | None, typer.Argument(help="An export, or - for standard input. Default: the live log.")]
Run = Annotated[str | None, typer.Option(metavar="WORKFLOW/ID")]
Conversation = Annotated[str | None, typer.Option(metavar="AGENT/ID")]
OfTenant = Annotated[str | None, typer.Option("--tenant", callback=checked_tenant, help="Only this tenant's.")]
Yes = Annotated[bool, typer.Option("--yes", help="Do it. Without this, it only shows what would be done.")]


def chosen(run: str | None, conversation: str | None, tenant: str | None) -> "Address | None":
    from perdure_shared.domain.address import Address, check_name
    from perdure_shared.domain.kinds import Kind
    from perdure_shared.errors import Refusal

    if run is not None and conversation is not None:
        raise Refusal("invalid", "give --run or --conversation, not both")
    if (given := conversation if run is None else run) is None:
        return None
    kind: Kind = "agent" if run is None else "workflow"
    name, _, id = given.partition("/")
    if not id:
        raise Refusal("invalid", f"{given!r:.80} must be the {kind}'s name, a slash and the id, such as report/r-1")
    return Address(kind, check_name(name, kind), id, tenant)


@contextmanager
def progress_bar() -> Iterator["Progress"]:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not sys.stderr.isatty(), redirect_stdout=False) as bar:
        task = bar.add_task("the log", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@asynccontextmanager
async def deployment() -> AsyncIterator[tuple["Admin", "Progress"]]:
    from perdure_shared.jetstream.admin import Admin
    from perdure_shared.settings import Settings

    async with Admin.connect(Settings.load()) as admin:
        with progress_bar() as progress:
            yield admin, progress


@asynccontextmanager
async def opened(file: str | None, only: str | None = None) -> AsyncIterator["Source"]:
    """`only` spares reading all of the live log."""
    from perdure.audit.exports import Export
    from perdure.audit.source import Live

    if file is not None:
        with progress_bar() as progress:
            yield Export(file, progress)
    else:
        async with deployment() as (admin, progress):
            await admin.log_info()
            yield await Live.of(admin.world, progress, only)
