"""Commands that run services."""

from enum import StrEnum
from typing import Annotated

import typer

commands = typer.Typer()

AppReference = Annotated[str, typer.Argument(metavar="APP", help="module:attribute or file.py:attribute")]


class ServiceName(StrEnum):
    agent = "agent"
    workflow = "workflow"
    notifier = "notifier"
    console = "console"


class DemoName(StrEnum):
    report = "report"
    refunds = "refunds"


@commands.command()
def demo(name: Annotated[DemoName, typer.Argument()] = DemoName.report) -> None:
    """Watch a workflow, or a refund, survive a crash. Needs no setup."""
    import asyncio
    from importlib import import_module

    try:
        asyncio.run(import_module(f"perdure.demo.{name.value}").run_demo())
    except asyncio.CancelledError:
        raise typer.Exit(143) from None


@commands.command()
def dev(
    app: AppReference,
    port: Annotated[int, typer.Option(help="The console's; if it is taken, any free one.")] = 8080,
    in_process: Annotated[
        bool, typer.Option("--in-process", help="Run the services in this process, for a debugger. No reloading.")
    ] = False,
    run: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="Also run this, such as your web server, and reload it.")
    ] = None,
) -> None:
    """Run nats-server and every service, with data in .perdure/, and reload them when the code changes."""
    import asyncio
    from contextlib import suppress

    from perdure.local.dev import Dev
    from perdure.local.pauses import PausingLoop

    with (
        suppress(KeyboardInterrupt, asyncio.CancelledError),
        asyncio.Runner(loop_factory=PausingLoop if in_process else None) as runner,
    ):
        runner.run(Dev(app, run).run(port, in_process=in_process))


@commands.command()
def serve(
    service: ServiceName,
    app: AppReference,
    port: Annotated[
        int | None, typer.Option(help="For health and metrics, and the console's page. Default: none.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address that --port listens on.")] = "127.0.0.1",
) -> None:
    """Run one service."""
    from perdure.hosting import serving
    from perdure.hosting.loading import load_app
    from perdure_shared.settings import Settings

    settings = Settings.load()
    serving.serve(service.value, load_app(app), settings, host, port)
