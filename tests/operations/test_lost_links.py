"""A connection whose server goes away. Heartbeats and most clients use asyncio's own loop, and services uvloop."""

import asyncio
import json
import socket
import struct

import pytest

from perdure.hosting.loops import run_loop
from perdure.local.deployment import LocalDeployment
from perdure_shared.jetstream import link
from perdure_shared.jetstream.connection import Connection
from perdure_shared.settings import Settings
from rig.certificates import write_certificate
from rig.processes import free_ports, nats_server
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


async def reset_after_greeting(port, times):
    """As a load balancer may, while the server behind it restarts."""
    greeted = []

    async def greet(reader, writer):
        await asyncio.sleep(0.05)  # so that the reset finds it reading, and not still connecting
        writer.write(b'INFO {"version": "2.12.0", "max_payload": 1000}\r\n')
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        writer.transport.abort()
        greeted.append(writer)

    async with await asyncio.start_server(greet, "127.0.0.1", port):
        await until(lambda: len(greeted) >= times)


def test_on_a_services_loop_it_outlasts_resets_in_the_handshake(tmp_path):
    async def twice(server):
        (server.port,) = free_ports(1)
        connection = Connection(Settings(nats_url=f"nats://127.0.0.1:{server.port}"), "ana")
        opening = asyncio.create_task(connection.open(60))
        try:
            await reset_after_greeting(server.port, 3)
            await server.start()
            await opening

            await server.die_under(connection)
            await reset_after_greeting(server.port, 3)
            await server.start()
            await connection.wait_until_up(30)
            assert (await connection.api("INFO"))["streams"] == 0
            await connection.close()
        finally:
            await server.deployment.stop(grace=0)

    run_loop(twice(Server(tmp_path, "in the clear")))


async def test_it_goes_on_trying_after_an_error_that_nats_py_does_not_expect(tmp_path, monkeypatch):
    server, errors, real = Server(tmp_path, "in the clear"), [PermissionError()], link.Link._process_connect_init

    async def handshake(it):
        if errors:
            raise errors.pop()
        await real(it)

    try:
        await server.start()
        connection = await server.connect()
        monkeypatch.setattr(link.Link, "_process_connect_init", handshake)
        await server.die_under(connection)
        await server.start()

        await connection.wait_until_up(30)
        await connection.close()
        assert not errors
    finally:
        await server.deployment.stop(grace=0)


async def test_a_websocket_that_never_answers_is_left_for_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(link, "_DIAL_SECONDS", 0.5)
    options = Connection.options
    monkeypatch.setattr(Connection, "options", lambda it: options(it) | {"dont_randomize": True})
    server, (port,) = Server(tmp_path, "in the clear"), free_ports(1)
    server.config = f'websocket {{listen: "127.0.0.1:{port}", no_tls: true}}'
    try:
        await server.start()
        with socket.create_server(("127.0.0.1", 0)) as frozen:
            urls = f"ws://127.0.0.1:{frozen.getsockname()[1]},ws://127.0.0.1:{port}"
            connection = Connection(Settings(nats_url=urls), "ana")
            await connection.open(30)

        assert (await connection.api("INFO"))["streams"] == 0
        await connection.close()
    finally:
        await server.deployment.stop(grace=0)
