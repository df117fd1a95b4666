"""Every service in this one process, where a debugger can reach it. There is no watchdog to mind a pause."""

import asyncio
import copy
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from functools import partial

from perdure.app import App
from perdure.hosting import telemetry
from perdure.hosting.probes import application, listening
from perdure.hosting.serving import build_service
from perdure.local.deployment import SERVICES
from perdure.terminal import say
from perdure_shared.aio.threads import Executor
from perdure_shared.jetstream.host import Host
from perdure_shared.settings import Settings
from perdure_shared.usercode.resources import Resources


@asynccontextmanager
async def serving_here(app: App, settings: Settings, console_port: int) -> AsyncIterator[None]:
    telemetry.set_up_logging("dev", settings)
    asyncio.get_running_loop().set_default_executor(Executor())
    async with AsyncExitStack() as stack:
        resources = Resources(app.lifespan)  # once, since it may fill in globals
        await resources.open(lambda why: say(f"{why}. Start it again.", "bold"))
        stack.push_async_callback(resources.close)
        app = copy.copy(app)
        app.lifespan = None if app.lifespan is None else partial(nullcontext, resources.deps)
        for name in SERVICES:
            host = Host(name, settings, partial(build_service, name, app), lambda: None)
            host.world.monitor.on_commit.append(telemetry.log_commit)
            if name == "console":
                web = await stack.enter_async_context(application(name, host, app))
                await stack.enter_async_context(listening(web, "127.0.0.1", console_port))
            await stack.enter_async_context(host.running())
        yield
