"""`SyncClient`, `acting_as`, and credentials that are given."""

import asyncio
import gc
import inspect
import json
import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import nkeys
import pytest

from operations.conftest import composed  # noqa: F401
from operations.test_authentication import new_key
from perdure import Agent, App, Client, Context, PerdureError, Retry, RunFailed, Schedule, Step, SyncClient, workflow
from perdure.hosting.serving import build_service
from perdure.testing import ScriptedModel
from perdure_shared.client import conversation, run, schedule, submission, sync_handles
from perdure_shared.jetstream.host import Host
from rig.waiting import refused, until

helper = Agent("helper", model=ScriptedModel(["Hello."]))
SCOPES = {"web": {"perdure:delegate"}, "ana": set(), "bob": set(), "ops": {"perdure:operate"}}


def whose(ctx: Context) -> str:
    return f"{ctx.principal} of {ctx.tenant}"


@workflow
async def who(step: Step) -> str:
    return await step.do("whose", whose)


@workflow
async def echo(step: Step, number: int) -> int:
    return number or await step.wait_for_signal("number", output=int)


def sync_client(rig, **options):
    return SyncClient(rig.url, namespace=rig.namespace, **options)


@pytest.mark.parametrize(
    ("original", "twin"),
    [
        (Client, SyncClient),
        (run.RunHandle, sync_handles.SyncRunHandle),
        (conversation.ConversationHandle, sync_handles.SyncConversationHandle),
        (submission.SubmissionHandle, sync_handles.SyncSubmissionHandle),
        (schedule.ScheduleHandle, sync_handles.SyncScheduleHandle),
    ],
)
def test_whatever_the_client_can_do_the_sync_client_can(original, twin):
    for name in (it for it in vars(original) if it[0] != "_" or (it == "__init__" and original is Client)):
        ours, theirs = (list(inspect.signature(getattr(it, name)).parameters) for it in (twin, original))
        assert ours == theirs or ours[-1] == "options", name
        assert not inspect.iscoroutinefunction(getattr(twin, name))


async def test_it_serves_many_threads_and_works_inside_a_notebooks_event_loop(rig):
    await rig.serve(echo, helper, services=["agent", "workflow", "notifier", "console"])

    async def notebook():
        with sync_client(rig) as client, ThreadPoolExecutor(8) as pool:
            assert list(pool.map(lambda it: client.start(echo, it).result(), range(1, 25))) == list(range(1, 25))
            chat = client.conversation(helper)
            waiting = client.start(echo, 0, origin=chat)
            waiting.signal("number", 7)
            assert [it.output for it in waiting.watch()][-1] == 7
            assert chat.run_turn("Hi").output == "Hello."
            assert "".join(it.text or "" for it in chat.run_turn("Hi", "stream")) == "Hello."
            assert client.put_schedule(Schedule("s", "daily", workflow=echo, input=1)).status().name == "s"
            with pytest.raises(PerdureError, match="another"):
                client.start(echo, 1, id=waiting.id)

    await asyncio.to_thread(asyncio.run, notebook())


async def test_closing_ends_the_calls_under_way_and_leaves_no_thread(rig):
    await rig.serve(echo)
    client = sync_client(rig)
    waiting = await asyncio.to_thread(client.start, echo, 0)
    watching = waiting.watch()
    await asyncio.to_thread(next, watching)
    loop = client._link._worker.loop
    result = asyncio.ensure_future(asyncio.to_thread(waiting.result))
    await until(lambda: any(it.get_coro().__name__ == "call" for it in asyncio.all_tasks(loop)))

    await asyncio.to_thread(client.close)

    await refused(result, "invalid", "closed during this call")
    await refused(asyncio.to_thread(next, watching, None), "invalid", "during this loop")
    assert (await asyncio.to_thread(waiting.status)).status == "waiting"
    thread = client._link._worker._thread
    del client, waiting, watching, result

    def has_ended():
        gc.collect()
        return not thread.is_alive()

    await until(has_ended)


FORKING = """
import json, os, sys
from perdure import SyncClient

with SyncClient(sys.argv[1], namespace=sys.argv[2]) as client:
    early = client.start("echo", 1)
    for number in (2, 3):
        if os.fork() == 0:
            print(json.dumps([early.result(), client.start("echo", number).result()]), flush=True)
            sys.exit()
        os.wait()
    print(json.dumps([early.result(), client.start("echo", 4).result()]))
"""


async def test_a_client_and_its_handles_outlive_a_fork_on_both_sides(rig):
    await rig.serve(echo)
    pipes = dict.fromkeys(("stdout", "stderr"), asyncio.subprocess.PIPE)
    argv = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKING, rig.url, rig.namespace]

    out, err = await (await asyncio.create_subprocess_exec(*argv, **pipes)).communicate()

    assert (list(map(json.loads, out.splitlines())), err) == ([[1, 2], [1, 3], [1, 4]], b"")


async def test_it_refuses_to_block_a_service_and_works_in_a_sync_step(rig):
    client = sync_client(rig)

    def in_a_thread() -> int:
        return client.start(echo, 1).result()

    async def on_the_loop() -> int:
        return in_a_thread()

    @workflow
    async def outer(step: Step) -> int:
        assert await step.do("fine", in_a_thread) == 1
        return await step.do("blocking", on_the_loop, retry=Retry(0))

    with pytest.raises(RunFailed, match="would block this service"):
        await (await (await rig.serve(outer, echo)).start(outer)).result()
    client.close()


def test_it_connects_when_it_is_first_used_and_says_if_it_cannot(monkeypatch):
    monkeypatch.setenv("PERDURE_NATS_WAIT", "0")
    run = SyncClient("nats://127.0.0.1:1").get_run(echo, "r")

    with pytest.raises(PerdureError, match="cannot reach NATS"):
        run.status()


async def test_users_share_one_connection_and_each_has_only_its_own_powers(rig):
    await rig.serve(app=App(workflows=[who], scopes=SCOPES, tenant={"ana": "acme", "bob": "globex"}))
    web = Client(rig.url, sender="web", namespace=rig.namespace)
    ana = web.acting_as("ana")
    async with web:
        async with web.acting_as("bob") as bob:
            runs = await asyncio.gather(ana.start(who, id="r"), bob.start(who, id="r"))
        runs.append(await web.acting_as("ops", tenant="acme").start(who))
        assert [await it.result() for it in runs] == ["ana of acme", "bob of globex", "ops of acme"]
        assert ana._wire._bus is web._wire._bus
        await refused(web.acting_as("ana", tenant="globex").start(who), "forbidden")
        await refused(rig.client.acting_as("bob").start(who), "forbidden", "perdure:delegate")
        for nobody in (None, ""):
            with pytest.raises(PerdureError, match="name of a principal"):
                web.acting_as(nobody)
    await refused(runs[0].status(), "invalid", "closed")

    with sync_client(rig, sender="web") as sync:
        assert await asyncio.to_thread(lambda: sync.acting_as("bob").start(who).result()) == "bob of globex"


async def test_a_step_can_use_a_client_on_a_secured_deployment(composed, monkeypatch):  # noqa: F811
    await composed.secure("--sender", "ana", "--sender", "web")
    await composed.start_nats()
    password = composed.env_of("web")["PERDURE_NATS_PASSWORD"]

    async def delegate() -> str:
        async with Client(sender="web", password=password) as client:
            return await (await client.start(who)).result()

    @workflow
    async def outer(step: Step) -> str:
        return await step.do("delegate", delegate, retry=Retry(0))

    for name, value in composed.env_of("_workflow").items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PERDURE_NATS_USER", "_workflow")
    app = App(workflows=[outer, who])
    host = Host(
        "workflow", composed.settings_of("_workflow"), lambda it: build_service("workflow", app, it), lambda: None
    )
    async with host.running(), composed.client("ana") as ana:
        assert await (await ana.start(outer)).result() == "web of None"


def test_a_credential_that_is_given_replaces_all_of_the_environments(monkeypatch, tmp_path):
    (tmp_path / "seed").write_text(new_key(nkeys.PREFIX_BYTE_USER)[1])
    monkeypatch.setenv("PERDURE_NATS_CREDS", os.fspath(tmp_path / "gone"))
    monkeypatch.setenv("PERDURE_NATS_PASSWORD", "the service's")

    settings = Client(nkey=tmp_path / "seed")._settings

    assert (settings.nats_nkey, settings.nats_creds, settings.nats_password) == (tmp_path / "seed", None, None)
    for options in ({"nkey": "SUSECRET" * 99}, {"password": ""}, {"password": "SECRET", "nkey": tmp_path / "seed"}):
        with pytest.raises(PerdureError) as caught:
            Client(**options)
        assert "SECRET" not in str(caught.value) and caught.value.code == "invalid"
    with pytest.raises(PerdureError, match=r"^creds: the file has no user JWT"):
        Client(creds=tmp_path / "seed")


async def test_errors_can_cross_to_another_process(simulation):
    client = simulation(App(workflows=[echo])).client()
    await (run := await client.start(echo, 0)).cancel()

    for error in (
        await refused(run.result(), "cancelled"),
        await refused(client.get_run(echo, "x").status(), "not_found"),
    ):
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
