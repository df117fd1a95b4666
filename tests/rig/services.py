"""The real services, in the test's own process, on a real nats-server."""

from contextlib import AsyncExitStack

from perdure import App, Client
from perdure.hosting.serving import build_service
from perdure_shared.jetstream.bus import NatsBus
from perdure_shared.jetstream.connection import Connection
from perdure_shared.jetstream.host import Host, world_on
from perdure_shared.jetstream.streams import provision
from perdure_shared.settings import Settings
from rig.bus import Bare


class Rig:
    def __init__(self, url, namespace):
        self.url = url
        self.namespace = namespace
        self.settings = {"nats_url": url, "namespace": namespace, "grace": 0}
        self.app = App()
        self._running = []
        self._stack = AsyncExitStack()

    async def __aenter__(self):
        self.bare = await Bare.connect(self.url, self.namespace)
        self._stack.push_async_callback(self.bare.nats.close)
        self.client = await self.client_of("ana")
        return self

    async def __aexit__(self, *error):
        await self.stop()
        if self.bare.nats.is_connected:
            for stream in await self.bare.js.streams_info():
                if self.namespace.upper() in stream.config.name:
                    await self.bare.js.delete_stream(stream.config.name)
        await self._stack.aclose()

    async def client_of(self, sender, **options):
        return await self._stack.enter_async_context(
            Client(self.url, sender=sender, namespace=self.namespace, **options)
        )

    async def serve(self, *parts, services=("agent", "workflow", "notifier"), app=None, **settings):
        """Serves these agents and workflows, and returns a client."""
        agents = [part for part in parts if hasattr(part, "tools")]
        self.app = app or App(agents=agents, workflows=[part for part in parts if part not in agents])
        self.settings |= settings
        for service in services:
            await self.start(service)
        return self.client

    async def start(self, service, wrap=lambda world: world, **settings):
        """Returns what stops it. `wrap` may put faults between the service and NATS."""
        app, stack = self.app, AsyncExitStack()
        host = Host(
            service,
            Settings(**self.settings | settings),
            lambda it: build_service(service, app, wrap(it)),
            lambda: None,
        )
        await stack.enter_async_context(host.running())
        self._running.append((service, stack))
        return stack.aclose

    async def stop(self, service=None):
        for name, stack in reversed(list(self._running)):
            if service in (None, name):
                self._running.remove((name, stack))
                await stack.aclose()

    async def deploy(self, *parts, **options):
        services = list(dict.fromkeys(name for name, _ in self._running))
        await self.stop()
        await self.serve(*parts, services=services, **options)

    async def world(self, **settings):
        """The ports, for a test that uses them as a service would."""
        connection = Connection(Settings(**self.settings | settings), "_test")
        await connection.open(5)
        bus = NatsBus(connection, "_test")
        self._stack.push_async_callback(bus.close)  # first: left open, it would try to reconnect through the teardown
        await provision(connection)
        return world_on(connection, bus)


class Tampered:
    """A port with some of its methods replaced. Each replacement is given the real one first."""

    def __init__(self, real, **replacements):
        self._real = real
        self._replacements = replacements

    def __getattr__(self, name):
        real = getattr(self._real, name)
        if name in self._replacements:
            return lambda *args, **kwargs: self._replacements[name](real, *args, **kwargs)
        return real
