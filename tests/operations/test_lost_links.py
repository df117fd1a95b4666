"""A connection whose server goes away, on asyncio's own loop, which heartbeats and most users' clients run on."""

import json

import pytest

from perdure.local.deployment import LocalDeployment
from perdure_shared.jetstream.connection import Connection
from perdure_shared.settings import Settings
from rig.certificates import write_certificate
from rig.processes import nats_server
from rig.waiting import until


class Server:
    def __init__(self, folder, how):
        write_certificate(folder)
        self.deployment = LocalDeployment(folder / "nats", {})
        self.port, self.config, self.settings = -1, "", {}
        if how != "in the clear":
            is_first = how == "TLS first"
            tls = {"cert_file": f"{folder}/cert", "key_file": f"{folder}/key", "handshake_first": is_first}
            self.config = f"tls: {json.dumps(tls)}"
            self.settings = {"nats_tls_ca": f"{folder}/cert", "nats_tls_first": is_first}

    async def start(self):
        self.process = await self.deployment.start_nats(nats_server(), self.port, self.config)
        self.port = int(self.deployment.url.rpartition(":")[2])

    async def connect(self):
        connection = Connection(Settings(nats_url=self.deployment.url, **self.settings), "ana")
        await connection.open(30)
        return connection

    async def die_under(self, connection):
        """Returns once the connection has tried again in vain."""
        await self.process.stop(grace=0)
        await until(lambda: not connection.is_up and connection.nats._server_pool[0].reconnects)


@pytest.fixture(params=["in the clear", "TLS", "TLS first"])
async def server(tmp_path, request):
    server = Server(tmp_path, request.param)
    try:
        await server.start()
        yield server
    finally:
        await server.deployment.stop(grace=0)


async def test_it_comes_back_each_time(server):
    connection = await server.connect()
    try:
        for _ in range(2):
            await server.die_under(connection)
            await server.start()

            await connection.wait_until_up(30)
            assert (await connection.api("INFO"))["streams"] == 0
    finally:
        await connection.close()


async def test_it_closes_whole_with_something_unsent(server):
    connection = await server.connect()
    connection.nats.options["reconnect_time_wait"] = 60  # so that it still has the lost link when it closes
    await server.process.stop(grace=0)
    await until(lambda: not connection.is_up)
    await connection.nats.subscribe("news")

    await connection.close()

    assert connection.closed.is_set()
