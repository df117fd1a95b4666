"""A dead link, a full disk, an upload that is cut off, and a clock that steps."""

import asyncio
import resource
import sys
from contextlib import suppress
from datetime import timedelta

import pytest

from operations.conftest import composed as composed
from perdure import App, Step, workflow
from perdure.testing import Simulation
from perdure_shared import limits
from perdure_shared.errors import StoreFull, Unavailable
from perdure_shared.jetstream.connection import Connection
from perdure_shared.jetstream.leftovers import remove_leftovers_for_ever
from perdure_shared.jetstream.payloads import upload_prefix
from perdure_shared.settings import Settings
from rig.processes import ROOT, nats_server, perdure, probe, version_of
from rig.waiting import refused, until

MIB = 1024 * 1024


class Link:
    """To a server. Once it has died it stays open, and moves nothing more; a new connection works."""

    def __init__(self, url):
        self._port = int(url.rpartition(":")[2])
        self._pumps = []
        self._writers = []

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.url = f"nats://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *error):
        self.die()
        self._server.close()
        for writer in self._writers:
            writer.transport.abort()

    def die(self):
        for pump in self._pumps:
            pump.cancel()

    async def _connect(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
        self._writers += [writer, far_writer]
        self._pumps += [asyncio.create_task(self._pump(*it)) for it in ((reader, far_writer), (far_reader, writer))]

    async def _pump(self, reader, writer):
        with suppress(OSError):
            while data := await reader.read(MIB):
                writer.write(data)


async def stuffed(link, monkeypatch, ping_interval):
    """A connection with more to send than any buffer takes, and the requests that wait on it."""
    options = Connection.options
    monkeypatch.setattr(Connection, "options", lambda it: options(it) | {"ping_interval": ping_interval})
    connection = Connection(Settings(nats_url=link.url), "_test")
    await connection.open(5)
    link.die()
    requests = [asyncio.create_task(connection.request("nowhere", b"x" * MIB, 600)) for _ in range(40)]
    await asyncio.sleep(0)
    return connection, asyncio.gather(*requests, return_exceptions=True)


async def test_a_dead_link_with_unsent_bytes_is_left_and_none_of_them_is_sent_later(rig, monkeypatch):
    heard = await rig.bare.nats.subscribe("nowhere")
    async with Link(rig.url) as link:
        connection, requests = await stuffed(link, monkeypatch, 0.3)

        await until(lambda: connection.reconnected_at)

        assert {type(it) for it in await requests} == {Unavailable}
        await connection.send("nowhere", b"afterwards")
        assert (await heard.next_msg(30)).data == b"afterwards"
        await connection.close()


async def test_a_dead_link_does_not_keep_a_process_from_ending(rig, monkeypatch):
    async with Link(rig.url) as link:
        connection, requests = await stuffed(link, monkeypatch, 600)

        await asyncio.wait_for(connection.close(), 30)

        assert connection.nats.is_closed
        requests.cancel()
        await asyncio.gather(requests, return_exceptions=True)


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the size of another process's files")
async def test_a_server_that_can_no_longer_write_is_named_by_all_and_the_shipped_one_comes_back(composed):
    if version_of(nats_server()) < (2, 15):
        pytest.skip("older servers go on by themselves")
    await composed.secure()
    server, service = await asyncio.gather(composed.start_nats(), composed.start("workflow", ROOT / "examples/report"))
    assert await composed.is_healthy("nats") and await probe(service) == (200, "")
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (MIB // 4, resource.RLIM_INFINITY))
    async with composed.admin() as admin:
        await admin.world.bus.store("perdure.log.stray", b"x" * (MIB // 4 - 500))  # so the log has no room left

    async with composed.client("local") as client:
        starting = asyncio.create_task(client.start("report", {"topic": "disks"}, id="r"))
        await until(lambda: any("NATS takes no writes to the log" in line for line in service.lines))
        status, problems = await probe(service)
        monitor = f"http://127.0.0.1:{composed.port('nats', 8222)}"
        examined = await perdure("doctor", "--monitor", monitor, env=composed.env_of("auditor"))
        assert status == 503 and "make room and restart the server" in problems
        assert "write error" in examined.out and "the workflow service: NATS takes no writes" in examined.out

        assert not await composed.is_healthy("nats")
        await server.process.wait()
        await composed.start_nats()  # as Compose would

        await asyncio.gather(starting, return_exceptions=True)

        async def has_gone_on():
            return (await client.get_run("report", "r").status()).steps and await probe(service) == (200, "")

        await until(has_gone_on, 60)


async def payload_bytes(rig):
    return (await rig.bare.js.stream_info(f"OBJ_{rig.bare.stream('PAYLOADS')}")).state.bytes


async def test_a_payload_that_does_not_fit_leaves_nothing_and_a_smaller_one_is_stored(rig):
    world = await rig.world()
    config = (await rig.bare.js.stream_info(f"OBJ_{rig.bare.stream('PAYLOADS')}")).config
    await rig.bare.js.update_stream(config.evolve(max_bytes=2 * MIB))

    for _ in range(2):
        with pytest.raises(StoreFull):
            await world.payloads.put("workflow.w.r/large", b"x" * 3 * MIB)
        assert await payload_bytes(rig) == 0

    await world.payloads.put("workflow.w.r/small", b"x" * MIB)
    assert await world.payloads.get("workflow.w.r/small") == b"x" * MIB


async def test_an_upload_that_is_cancelled_or_loses_a_race_leaves_nothing(rig):
    payloads = (await rig.world()).payloads
    upload = asyncio.create_task(payloads.put("workflow.w.r/cancelled", b"x" * 60 * MIB))
    await until(lambda: payload_bytes(rig))
    upload.cancel()
    await asyncio.wait([upload])

    await asyncio.gather(*(payloads.put("workflow.w.r/twice", b"x" * MIB) for _ in range(2)))

    assert sum((await payloads.unlisted()).values()) <= 1  # a chunk that was on its way is left to the notifier
    assert await payloads.get("workflow.w.r/twice") == b"x" * MIB


async def cut_off_upload(rig, nuid):
    await rig.bare.js.publish(f"$O.{rig.bare.stream('PAYLOADS')}.C.{nuid}", b"a secret")


async def test_what_a_dead_process_had_uploaded_is_removed_and_nothing_else(rig, monkeypatch):
    monkeypatch.setattr(limits, "LEFTOVER_SECONDS", 0.05)
    payloads = (await rig.world()).payloads
    await payloads.put("workflow.w.r/whole", b"x" * MIB)
    for nuid in ("dead", "*"):
        await cut_off_upload(rig, nuid)

    async def is_removed():
        return "dead" not in await payloads.unlisted()

    removing = asyncio.create_task(remove_leftovers_for_ever(payloads))
    await until(is_removed)
    removing.cancel()

    assert await payloads.get("workflow.w.r/whole") == b"x" * MIB


async def test_an_upload_that_was_taken_for_dead_is_not_trusted(rig, monkeypatch):
    payloads, write = (await rig.world()).payloads, Connection.write
    written = []

    async def write_and_lose_the_first(connection, subject, *rest):
        written.append(subject)
        if len(written) == 2:
            await payloads.remove_chunks(subject.rpartition(".")[2])
        return await write(connection, subject, *rest)

    monkeypatch.setattr(Connection, "write", write_and_lose_the_first)
    await refused(payloads.put("workflow.w.r/slow", b"x" * MIB), "unavailable", "cleared away")
    await payloads.put("workflow.w.r/slow", b"x" * MIB)

    assert await payloads.get("workflow.w.r/slow") == b"x" * MIB


@workflow
async def nap(step: Step, seconds: float) -> None:
    await step.sleep("nap", seconds)


async def test_an_erasure_takes_the_chunks_that_were_never_listed(rig):
    await (await (await rig.serve(nap)).start(nap, 0, id="r")).result()
    await cut_off_upload(rig, f"{upload_prefix('workflow.nap.r')}cut")
    env = {"PERDURE_NATS_URL": rig.url, "PERDURE_NAMESPACE": rig.namespace}

    await perdure("audit", "erase", "--run", "nap/r", "--reason", "asked", "--yes", env=env)

    assert await payload_bytes(rig) == 0


def set_clocks(sim, ahead):
    for process in sim._processes:
        process.skew = ahead


@pytest.mark.parametrize("step", [-3_600, 3_600])
async def test_after_the_clock_steps_new_timers_are_on_time_and_no_old_one_is_lost(step):
    async with Simulation(App(workflows=[nap])) as sim:
        client = sim.client()
        set_clocks(sim, -step)
        old = [await client.start(nap, 15) for _ in range(300)]
        await sim.advance(1)
        set_clocks(sim, 0)

        began = sim.now
        await (await client.start(nap, 6)).result()

        assert timedelta(seconds=6) <= sim.now - began < timedelta(seconds=7)
        await sim.advance(3_615)
        assert {(await run.status()).status for run in old} == {"completed"}


async def test_notifiers_whose_clocks_differ_do_not_pass_a_timer_to_and_fro():
    async with Simulation(App(workflows=[nap]), replicas=2) as sim:
        next(it for it in sim._processes if it.name.startswith("notifier")).skew = -20

        await (await sim.client().start(nap, 15)).result()

        assert sim.trace.count("stores perdure.timer.") < 50


async def test_a_run_that_woke_while_the_clock_was_ahead_sleeps_no_longer_for_that():
    @workflow
    async def twice(step: Step) -> None:
        await step.sleep("first", 1)
        await step.wait_for_signal("go")
        await step.sleep("second", 6)

    async with Simulation(App(workflows=[twice])) as sim:
        set_clocks(sim, 3_600)
        run = await sim.client().start(twice)
        await sim.advance(5)
        set_clocks(sim, 0)

        began = sim.now
        await run.signal("go")
        await run.result()

        assert sim.now - began < timedelta(seconds=7)


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the size of another process's files")
async def test_a_service_with_nothing_to_write_is_not_ready_while_no_command_can_be_stored(composed):
    if version_of(nats_server()) < (2, 15):
        pytest.skip("older servers go on by themselves")
    await composed.secure()
    server, service = await asyncio.gather(composed.start_nats(), composed.start("workflow", ROOT / "examples/report"))
    assert await probe(service) == (200, "")
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (MIB // 4, resource.RLIM_INFINITY))

    async with composed.admin() as admin:
        await admin.connection.send("perdure.cmd.local.workflow.report.start", b"x" * (MIB // 2))
        await until(lambda: any("Critical write error" in line for line in server.lines))

    status, problems = await probe(service)
    assert status == 503 and "NATS takes no commands" in problems and "restart the server" in problems
