"""A server that is cut off from its cluster still answers its own clients' pings."""

import pytest

from chaos.run import Chaos
from perdure_shared.errors import Unavailable
from perdure_shared.jetstream import silence
from perdure_shared.jetstream.admin import Admin
from perdure_shared.jetstream.silence import Silence
from perdure_shared.jetstream.streams import provision
from perdure_shared.settings import Settings
from rig.processes import nats_server, needed, version_of
from rig.waiting import until

LOG, COMMANDS = "perdure.log.workflow.job.r-1", "perdure.cmd.ana.workflow.job.start"


@pytest.fixture
async def servers(tmp_path):
    needed(version_of(nats_server()) >= (2, 10), "nats-server 2.10 or later")
    driver = Chaos(tmp_path, 3)
    try:
        await driver.start_servers()
        yield driver
    finally:
        await driver.stop()


async def test_a_connection_leaves_a_server_that_is_cut_off(servers, monkeypatch):
    monkeypatch.setattr(silence, "SECONDS", 3)
    async with Admin.connect(Settings(nats_url=servers.deployment.url, replicas=3)) as admin:
        connection = admin.connection
        await provision(connection, is_patient=lambda: True)
        cut_off = connection.nats.connected_url.port
        servers.network.isolate(servers.ports.index(cut_off))
        failures = []

        async def has_written():
            try:
                return await connection.write(LOG, b"x") and await admin.log.end()
            except Unavailable as error:
                failures.append(error)

        await until(has_written, 90)

        assert connection.nats.connected_url.port != cut_off
        assert failures


def test_silence_is_timed_for_each_stream_and_ends_with_an_answer_or_a_long_pause():
    one_link_cut, election, long_ago = Silence(), Silence(), Silence()
    for it in (one_link_cut, election, long_ago):
        assert not it.has_lasted(LOG, asked_at=0, now=5)
    one_link_cut.note_answer(COMMANDS)
    election.note_answer(LOG)

    assert one_link_cut.has_lasted(LOG, asked_at=5, now=10)
    assert not election.has_lasted(LOG, asked_at=5, now=10)
    assert not long_ago.has_lasted(LOG, asked_at=60, now=65)


def test_one_long_wait_in_vain_is_not_enough_to_move():
    assert not Silence().has_lasted(LOG, asked_at=0, now=30)


async def test_a_cluster_with_no_leader_is_not_taken_for_a_message_that_is_gone(rig):
    async def no_leader(message):
        await message.respond(b'{"error": {"err_code": 10008, "description": "temporarily unavailable"}}')

    await rig.bare.nats.subscribe(f"{rig.namespace}.api.>", cb=no_leader)
    await rig.bare.nats.flush()
    async with Admin.connect(Settings(nats_url=rig.url, nats_api=f"{rig.namespace}.api")) as admin:
        with pytest.raises(Unavailable, match="no leader"):
            await admin.is_queued("7@1700000000000000000")
