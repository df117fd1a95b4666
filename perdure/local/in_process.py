"""Every service in this one process, where a debugger can reach it. There is no watchdog to mind a pause."""

import asyncio
import copy
import os
import pdb
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, nullcontext
from functools import partial
from typing import Any

from perdure.app import App
from perdure.hosting import telemetry
from perdure.hosting.probes import application, listening
from perdure.hosting.serving import build_service
from perdure.local.deployment import SERVICES
from perdure_shared.aio.threads import Executor
from perdure_shared.errors import Unavailable
from perdure_shared.jetstream.host import Host
from perdure_shared.settings import Settings
from perdure_shared.usercode.resources import Resources


@asynccontextmanager
async def serving_here(app: App, settings: Settings, console_port: int) -> AsyncIterator[None]:
    telemetry.set_up_logging("dev", settings)
    asyncio.get_running_loop().set_default_executor(Executor())
    if "PYTHONBREAKPOINT" not in os.environ and sys.breakpointhook is sys.__breakpointhook__:
        sys.breakpointhook = _set_trace
    async with AsyncExitStack() as stack:
        resources = Resources(app.lifespan)  # once, since it may fill in globals
        await resources.open(stack.enter_context(_ending_when_told()))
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


@contextmanager
def _ending_when_told() -> Iterator[Callable[[str], None]]:
    """Gives a function that unwinds the current task, which then raises its reason."""
    task = asyncio.current_task()
    reasons = []
    assert task is not None

    def end(reason: str) -> None:
        reasons.append(reason)
        task.cancel()

    try:
        yield end
    except asyncio.CancelledError:
        if reasons:
            raise Unavailable(reasons[0]) from None
        raise


def _set_trace(*, header: str | None = None, **options: Any) -> None:
    """As `breakpoint()`, but that pdb would keep Ctrl-C for itself afterwards."""
    debugger = pdb.Pdb(nosigint=True)
    if header is not None:
        debugger.message(header)
    debugger.set_trace(sys._getframe(1), **options)
