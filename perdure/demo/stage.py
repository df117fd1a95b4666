"""What a demo runs on: a throwaway deployment, and a client of it."""

import asyncio
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from perdure.hosting.package_data import package_data
from perdure.local.deployment import SERVICES, LocalDeployment, cancel_on_termination, find_nats_server
from perdure.terminal import say
from perdure_shared.client.client import Client
from perdure_shared.errors import PerdureError, Unavailable
from perdure_shared.settings import Settings

T = TypeVar("T")

_PATIENCE_SECONDS = 300


def example(name: str) -> Path:
    return package_data(f"examples/{name}")


@dataclass
class Stage:
    deployment: LocalDeployment
    app: str

    def client(self, sender: str) -> Client:
        return Client(self.deployment.url, sender=sender, namespace="perdure")

    async def crash(self, service: str) -> None:
        child = next(child for child in self.deployment.children if child.name == service)
        await child.stop(grace=0)
        say(f"Killed the {service} service (pid {child.process.pid}) with SIGKILL.", "bold red")
        successor = await self.deployment.start_service(service, self.app)
        say(f"Started another (pid {successor.process.pid}). It takes over once the lease runs out.")

    async def start_services(self) -> None:
        await self.deployment.start_services(self.app, [name for name in SERVICES if name != "console"])
        say("Started " + ", ".join(f"{it.name} (pid {it.process.pid})" for it in self.deployment.children) + ".")


@asynccontextmanager
async def stage(name: str) -> AsyncIterator[Stage]:
    """With NATS running, and the named example ready to be served."""
    program = find_nats_server(Settings.load().nats_server)
    if os.environ.get("ANTHROPIC_API_KEY"):
        app = f"{example(name) / 'app.py'}:app"
        say("Using Claude, since ANTHROPIC_API_KEY is set.")
    else:
        app = f"perdure.demo.{name}_app:app"
        say("Using a scripted model. Set ANTHROPIC_API_KEY to use Claude.")
    cancel_on_termination()
    with tempfile.TemporaryDirectory(prefix="perdure-demo-") as folder:
        deployment = LocalDeployment(Path(folder), {"PERDURE_LEASE": "2", "PERDURE_NAMESPACE": "perdure"})
        try:
            await deployment.start_nats(program)
            yield Stage(deployment, app)
        finally:
            await deployment.stop(grace=0)


async def until(look: Callable[[], Awaitable[T | None]]) -> T:
    for _ in range(_PATIENCE_SECONDS * 20):
        try:
            if found := await look():
                return found
        except PerdureError as refusal:
            if refusal.code != "not_found":
                raise
        await asyncio.sleep(0.05)
    raise Unavailable(f"the demo made no progress for {_PATIENCE_SECONDS} s")
