"""Restarts, deleted consumers, and several deployments on one bus."""

import asyncio
import signal
import sys

from chaos.run import Chaos
from perdure import Agent, App, Client, Step, workflow
from perdure.testing import ScriptedModel
from perdure_shared.jetstream.admin import Admin
from perdure_shared.jetstream.connection import Connection
from perdure_shared.settings import Settings
from rig.ports import free_ports
from rig.processes import ROOT
from rig.services import Rig
from rig.waiting import refused, until

bot = Agent("bot", model=ScriptedModel(["Hello."]))


@workflow(agent="bot")
async def ask(step: Step) -> str:
    await step.sleep("nap", 0.1)
    return await step.prompt("ask", "Hi")


async def test_a_rolling_restart_under_load_loses_nothing_and_leaves_nothing_in_doubt(tmp_path):
    driver = Chaos(tmp_path, 1)
    bank = await asyncio.start_server(driver.outside.serve, "127.0.0.1", 0)
    driver.deployment.env |= {"DRIVER_PORT": str(bank.sockets[0].getsockname()[1]), "PERDURE_LEASE": "10"}
    runs, rolling = [], True

    async def load():
        while rolling and len(runs) < 400:
            runs.append(await client.start("refunding", {"order": len(runs), "amount": 1}))
            await asyncio.sleep(0.1)

    try:
        await driver.start_server(0)
        await asyncio.gather(*map(driver.start_replica, ["agent", "workflow", "notifier"]))
        async with (
            bank,
            Client(driver.deployment.url) as client,
            Admin.connect(Settings(nats_url=driver.deployment.url)) as admin,
        ):
            loading = asyncio.create_task(load())
            for old in list(driver.replicas):
                await driver.start_replica(old.name)
                kinds = {"agent": ["pay"], "workflow": ["work"]}.get(old.name)
                await until(lambda: kinds is None or driver.outside.busy([old.process.pid], kinds))  # noqa: B023
                old.send(signal.SIGTERM)
                assert await old.process.wait() == 0
            rolling = False
            await loading
            await asyncio.gather(*(run.result() for run in runs))
            figures = await driver.judge(client, admin, [await run.status() for run in runs])
    finally:
        await driver.deployment.stop(grace=0)

    assert figures["payments"] == len(runs) and not figures.keys() & {"doubted", "taken_over"}


async def test_a_service_that_still_waits_for_nats_is_alive_not_ready_and_stops_cleanly(cluster):
    nowhere, port = free_ports(2)
    argv = [
        sys.executable,
        "-m",
        "perdure",
        "serve",
        "workflow",
        f"{ROOT}/examples/report/app.py:app",
        "--port",
        str(port),
    ]
    env = {"PERDURE_NATS_URL": f"nats://127.0.0.1:{nowhere}", "PERDURE_NATS_WAIT": "1h"}
    child = await cluster.deployment.spawn("workflow", argv, "ready", env)

    await until(lambda: probe(port, "healthz"))
    assert await probe(port, "readyz") == 503
    child.send(signal.SIGTERM)

    assert await child.process.wait() == 0 and "Traceback" not in str(child.lines)


async def probe(port, path):
    try:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
    except ConnectionError:
        return None
    writer.write(f"GET /{path} HTTP/1.0\r\n\r\n".encode())
    status = int((await reader.readline()).split()[1])
    writer.close()
    return status


async def test_readiness_follows_the_consumers_and_liveness_outlasts_an_outage(cluster):
    (port,) = free_ports(1)
    argv = [
        sys.executable,
        "-m",
        "perdure",
        "serve",
        "workflow",
        f"{ROOT}/examples/report/app.py:app",
        "--port",
        str(port),
    ]
    env = {"PERDURE_NATS_URL": cluster.url, "PERDURE_LEASE": "1"}
    service = await (await cluster.deployment.spawn("workflow", argv, "ready", env)).wait_until_ready()

    async def becomes(status):
        async def look():
            return await probe(port, "readyz") == status

        await until(look)
        assert await probe(port, "healthz") == 200

    await becomes(200)
    service.send(signal.SIGSTOP)  # or it might make the stream again in between
    await cluster.bare.js.delete_stream("PERDURE_WORK")
    await cluster.bare.js.add_stream(name="SQUATTER", subjects=["perdure.work.>"])
    service.send(signal.SIGCONT)
    await becomes(503)
    await cluster.bare.js.delete_stream("SQUATTER")
    await becomes(200)
    await cluster.kill("nats-server")
    await becomes(503)
    await cluster.start_nats()
    await becomes(200)


async def test_every_deleted_consumer_is_made_again(rig):
    client = await rig.serve(bot, ask, lease=1)
    for stream in ("LOG", "CMD", "WORK", "TIMERS"):
        for consumer in await rig.bare.js.consumers_info(rig.bare.stream(stream)):
            await rig.bare.js.delete_consumer(rig.bare.stream(stream), consumer.name)

    assert await (await client.start(ask)).result() == "Hello."


async def test_deployments_with_different_apps_share_a_bus_and_namespaces_share_nothing(rig):
    for app in (App(agents=[bot]), App(workflows=[ask])):
        await rig.serve(app=app)
    assert await (await rig.client.start(ask, id="r")).result() == "Hello."

    async with Rig(rig.url, f"{rig.namespace}b") as other:
        client = await other.serve(Agent("bot", model=ScriptedModel(["Other."])), ask)
        await refused(client.get_run(ask, "r").status(), "not_found")
        assert await (await client.start(ask, id="r")).result() == "Other."


async def test_a_connection_that_is_cancelled_while_it_closes_is_closed_all_the_same(nats_url):
    """Left open, it would reconnect for ever, and could keep its process from ending after Ctrl-C."""
    connection = Connection(Settings(nats_url=nats_url), "ana")
    await connection.open(5)
    closing = asyncio.create_task(connection.close())
    await asyncio.sleep(0)  # it now waits for the server to confirm its last writes

    closing.cancel()

    await asyncio.wait([closing])
    assert closing.cancelled() and connection.nats.is_closed
