"""Builds one service of an app, and runs it."""

import gc
import logging
from contextlib import AsyncExitStack
from dataclasses import replace

from perdure.app import App
from perdure.hosting import telemetry
from perdure.hosting.loops import run_loop
from perdure_shared.domain.identity import Access
from perdure_shared.engine.service import Service
from perdure_shared.settings import Settings
from perdure_shared.values.json import dumps
from perdure_shared.world import World

logger = logging.getLogger("perdure")


def build_service(name: str, app: App, world: World, *, simulated: bool = False) -> Service:
    """Each is imported only by the process that runs it."""
    app.check()
    if app._runs_code_in(name):
        world.resources.lifespan = app.lifespan
    world = replace(world, access=Access(app.scopes, app.tenant), routing=app.routing)
    if name == "agent":
        from perdure_agent import app as agent_app

        return agent_app.create_app(world, app.agents.values())
    if name == "workflow":
        from perdure_workflow import app as workflow_app

        needs_ledger = bool(app.actions) or any(it.limit for it in app.workflows.values())
        return workflow_app.create_app(
            world, app.workflows.values(), app.actions_for_workflows(), needs_ledger=needs_ledger
        )
    if name == "console":
        from perdure_console.app import ConsoleService

        return ConsoleService(world, on_demand=simulated)
    from perdure_notifier.app import NotifierService
    from perdure_notifier.schedules.runtime import Target

    targets = {("workflow", name): Target(it.start_scope, it) for name, it in app.workflows.items()}
    targets |= {("agent", name): Target(it.submit_scope) for name, it in app.agents.items()}
    return NotifierService(world, app.channels, app.schedules.values(), targets)


def serve(name: str, app: App, settings: Settings, address: str = "127.0.0.1", port: int | None = None) -> None:
    from perdure.hosting.watchdog import Watchdog
    from perdure_shared.jetstream.host import Host

    telemetry.set_up_logging(name, settings)
    _warn_of_strangers(name, app)
    where = f"on {settings.printable_url}"

    def ready() -> None:
        gc.freeze()  # all that was imported stays for good, so collections need not walk it
        line = f"perdure {name} ready {where}"
        print(dumps({"service": name, "message": line}).decode() if settings.log_format == "json" else line, flush=True)

    async def run() -> None:
        nonlocal where
        host = Host(name, settings, lambda world: build_service(name, app, world), ready)
        host.world.monitor.on_commit.append(telemetry.log_commit)
        async with AsyncExitStack() as stack:
            probes = None
            if port is not None:
                from perdure.hosting.probes import application, listening

                web = await stack.enter_async_context(application(name, host, app))
                probes = await stack.enter_async_context(listening(web, address, port))
                where += f", and at http://{address}:{probes.number}"
            with Watchdog(host, probes.answer_in_its_place if probes else None).watching():
                await host.run()

    with telemetry.exporting_traces(f"perdure-{name}"):
        run_loop(run())


def _warn_of_strangers(name: str, app: App) -> None:
    if name == "workflow":
        for agent in sorted(app.agents_elsewhere()):
            logger.warning("agent %r is not in this App; its prompts wait until some deployment serves it", agent)
    elif name == "notifier":
        for schedule in app.schedules.values():
            target = schedule.definition.target
            if schedule.definition.kind == "workflow" and target not in app.workflows:
                logger.warning("schedule %r starts workflow %r, which is not in this App", schedule.name, target)
