"""In a cluster, the answer that a stream or consumer was made can overtake the news that it listens."""

import asyncio
from contextlib import suppress

import pytest

from perdure.audit.exports import Export
from perdure.local.deployment import LocalDeployment
from perdure.operations.restore import restore
from perdure_shared.jetstream.admin import Admin
from perdure_shared.jetstream.streams import provision
from perdure_shared.settings import Settings
from rig.ports import free_ports
from rig.processes import ROOT, nats_server, needed, version_of

LAG = 0.15


async def carry(reader, writer):
    """Holds back each new subscription of the users' account. JetStream's answers have a link of their own."""
    with suppress(OSError):
        while data := await reader.read(65_536):
            if b"RS+ $G " in data:
                await asyncio.sleep(LAG)
            writer.write(data)
    writer.close()


@pytest.fixture
async def urls(tmp_path):
    """Of two servers, with a slow route between them."""
    needed(version_of(nats_server()) >= (2, 10), "nats-server 2.10 or later")
    routes = free_ports(2)

    async def link(reader, writer):
        with suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", routes[0])
            await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))
        writer.close()

    slow = await asyncio.start_server(link, "127.0.0.1", 0)
    address = f"127.0.0.1:{slow.sockets[0].getsockname()[1]}"
    servers = []
    try:
        for number, port in enumerate(routes):
            (folder := tmp_path / str(number)).mkdir()
            servers.append(LocalDeployment(folder, {}))
            cluster = f'name: slow, listen: "127.0.0.1:{port}", routes: ["nats://{address}"]'
            await servers[-1].start_nats(nats_server(), config=f"server_name: n{number}\ncluster {{{cluster}}}")
        yield [server.url for server in servers]
    finally:
        await asyncio.gather(*(server.stop(grace=0) for server in servers))
        slow.close()


async def test_streams_and_consumers_are_used_the_moment_that_they_are_made(urls):
    export = Export(str(ROOT / "tests" / "fixtures" / "format-1.jsonl"))
    async with Admin.connect(Settings(nats_url=urls[0], replicas=1)) as admin:
        await provision(admin.connection, is_patient=lambda: True)
        await restore(admin, export)
        end = await admin.log.end()

    for url in urls:  # one of them does not have the log
        async with Admin.connect(Settings(nats_url=url)) as admin:
            everything = admin.log.read(admin.world.subjects.log(">"), 0, end, end)
            assert [record.sequence async for record in everything] == list(range(1, end + 1))


async def test_a_write_to_a_stream_that_was_just_made_on_another_server_is_stored(urls):
    async with Admin.connect(Settings(nats_url=urls[0], replicas=1)) as admin:
        connection = admin.connection
        await provision(connection, is_patient=lambda: True)
        stored = []
        for name in "ABCDEF":  # the cluster spreads them over both servers
            await connection.api(f"STREAM.CREATE.{name}", {"name": name, "subjects": [f"new.{name}"]})
            stored.append((await connection.write(f"new.{name}", b"x"))["seq"])

    assert stored == [1] * 6
