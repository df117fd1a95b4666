"""A turn as it happens."""

import pytest

from perdure import Agent, Retry
from perdure_agent.turns.chunks import Chunks, ChunkWriter
from rig.messages_api import Reply, text, thinking, use
from rig.waiting import Gate


def story(chunks):
    """Consecutive text is joined, since batches may split it anywhere."""
    told = []
    for chunk in chunks:
        what = chunk.text or chunk.name or chunk.status or chunk.step
        if told and chunk.text and told[-1][0] == chunk.type:
            what = told.pop()[1] + what
        told.append((chunk.type, what))
    return told


async def chat_with(rig, replicas=1):
    agent = Agent("a", retry=Retry(1, 0.01))
    agent.tool(name="look")(lambda: "seen")
    return (await rig.serve(agent, services=["notifier", *["agent"] * replicas])).conversation(agent, "c")


async def test_text_thinking_tool_calls_and_status_stream_and_stay_out_of_the_log(rig, api):
    api.script([thinking("Hmm."), text("Looking."), use("look")], "Found it.")

    chunks = [chunk async for chunk in await (await chat_with(rig)).run_turn("Go", mode="stream")]

    assert story(chunks) == [
        ("status", "running"),
        ("thinking", "Hmm."),
        ("text", "Looking."),
        ("tool_call", "look"),
        ("tool_result", "look"),
        ("text", "Found it."),
        ("status", "completed"),
    ]
    assert not {"text", "thinking", "chunks"} & set(await rig.bare.types())
    assert (await rig.bare.js.stream_info(rig.bare.stream("CHUNKS"))).config.max_age == 600


@pytest.mark.parametrize("others_meanwhile", [0, 2, 5])
async def test_a_reader_goes_on_where_it_was_when_a_crash_of_nats_takes_the_last_chunks(rig, others_meanwhile):
    world = await rig.world()
    chunks, subject = Chunks(world), world.subjects.chunks("agent.a.c.s")

    async def write(*words):
        for word in words:
            writer.write("status", status=word)
            await writer.flush()

    writer = ChunkWriter(chunks, subject, 1)
    await write("one")
    (survivor,) = await rig.bare.records(stream="CHUNKS", prefix="chunks")
    await write("two", "three")
    cursor = (await chunks.read(subject, None))[-1]["cursor"]
    await rig.bare.js.delete_stream(rig.bare.stream("CHUNKS"))
    await rig.world()
    await rig.bare.js.publish(subject, survivor.data, headers=survivor.headers)
    for _ in range(others_meanwhile):
        await rig.bare.js.publish(world.subjects.chunks("agent.a.other.s"), survivor.data, headers=survivor.headers)
    await write("four", "five")

    assert [chunk["status"] for chunk in await chunks.read(subject, cursor)] == ["four", "five"]


async def test_a_reader_who_leaves_resumes_from_its_cursor_and_the_turn_goes_on(rig, api):
    gate = Gate()
    api.script(Reply([text("first second")], midway=gate.wait))
    chat = await chat_with(rig, replicas=2)
    handle = await chat.run_turn("Go", "submit")

    async for chunk in handle.stream():
        if chunk.text:
            break
    assert chunk.text == "first "  # it came while the reply was still open
    gate.open()
    await handle.result()

    rest = [later async for later in chat.submission(handle.id).stream(chunk.cursor)]
    assert story(rest) == [("text", "second"), ("status", "completed")]


async def test_a_retried_reply_is_marked_for_discarding(rig, api):
    api.script(Reply([text("wrong half")], fault="overloaded_error"), "Right.")

    told = story([chunk async for chunk in (await chat_with(rig)).run_turn("Go", mode="stream")])

    assert [it for it in told if it[0] != "status"] == [("text", "wrong"), ("discard", 1), ("text", "Right.")]


async def test_a_reply_cut_off_by_a_new_holder_is_marked_for_discarding(rig, api):
    gate = Gate()
    api.script(Reply([text("wrong half")], midway=gate.wait), "Right.")
    chunks = []

    async for chunk in (await chat_with(rig)).run_turn("Go", mode="stream"):
        chunks.append(chunk)
        if chunk.text == "wrong":
            await rig.stop("agent")
            await rig.start("agent")

    assert [it for it in story(chunks) if it[0] != "status"] == [("text", "wrong"), ("discard", 1), ("text", "Right.")]


async def test_chunks_are_batched_and_come_once_and_in_order_from_any_cursor(rig):
    world = await rig.world()
    chunks, subject = Chunks(world), world.subjects.chunks("test")
    fenced, holder = ChunkWriter(chunks, subject, 1), ChunkWriter(chunks, subject, 2)
    for batch in range(3):
        for n in range(4):
            holder.write("status", step=4 * batch + n)
        await holder.flush()
        fenced.write("status", step=-1)
        await fenced.flush()

    everything = await chunks.read(subject, None)

    assert [chunk["step"] for chunk in everything] == list(range(12))
    assert await rig.bare.depth("CHUNKS") == 6
    for index, chunk in enumerate(everything, 1):
        assert await chunks.read(subject, chunk["cursor"]) == everything[index:]
