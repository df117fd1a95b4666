"""Builds one service of an app, and runs it."""

import gc
import logging
from dataclasses import replace

from perdure.app import App
from perdure.loops import run_loop
from perdure_shared.identity import Access
from perdure_shared.ports import World
from perdure_shared.service import Service
from perdure_shared.settings import Settings

logger = logging.getLogger("perdure")


def build_service(name: str, app: App, world: World, *, simulated: bool = False) -> Service:
    """Each is imported only by the process that runs it."""
    app.check()
    world = replace(world, access=Access(app.scopes), routing=app.routing)
    if name == "agent":
        from perdure_agent.service import AgentService

        return AgentService(world, app.agents.values())
    if name == "workflow":
        from perdure_workflow.service import WorkflowService

        return WorkflowService(world, app.workflows.values())
    if name == "console":
        from perdure_console.service import ConsoleService

        return ConsoleService(world, on_demand=simulated)
    from perdure_notifier.service import NotifierService

    return NotifierService(world, app.channels, app.schedules.values())


def serve(name: str, app: App, settings: Settings) -> None:
    from perdure_shared.jetstream.host import Host

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logger.setLevel(settings.log_level.upper())
    if name == "workflow":
        for agent in sorted(app.agents_elsewhere()):
            logger.warning("agent %r is not in this App; its prompts wait until some deployment serves it", agent)

    for schedule in app.schedules.values() if name == "notifier" else ():
        if schedule.definition.kind == "workflow" and (target := schedule.definition.target) not in app.workflows:
            logger.warning("schedule %r starts workflow %r, which is not in this App", schedule.name, target)

    def ready() -> None:
        gc.freeze()  # all that was imported stays for good, so collections need not walk it
        print(f"perdure {name} ready on {settings.printable_url}", flush=True)

    async def run() -> None:
        await Host(name, settings, lambda world: build_service(name, app, world), ready).run()

    run_loop(run())
