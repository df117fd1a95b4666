"""Whatever is sent, the sender is told what is wrong, and the service carries on."""

import asyncio
import json

import pytest
from pydantic import BaseModel, field_validator

from perdure import Agent, Step, workflow
from perdure.testing import ScriptedModel
from perdure_shared.limits import MIB
from rig.waiting import refused


class Order(BaseModel):
    amount: int
    note: object = None

    @field_validator("amount")
    @classmethod
    def careless(cls, amount):
        return amount if amount != 13 else {}["unlucky"]


@workflow
async def order(step: Step, params: Order) -> object:
    return params.note


agent = Agent("helper", model=ScriptedModel(["Hello."]))
START, SUBMIT = "workflow.order.start", "agent.helper.submit"
PROMPT = {"conversation": "c", "prompt": "Hi"}


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


BAD = [
    (START, b'{"request_id": "ID", "input": {', "invalid", "not valid JSON"),
    (START, b'{"request_id": "ID", "input": NaN}', "invalid", "not valid JSON"),
    (START, b'{"request_id": "ID", "input": 1e999}', "invalid", "number"),
    (START, b'{"request_id": "ID", "id": "\\ud800"}', "invalid", "not valid JSON"),
    (START, b'{"request_id": "ID", "id": "\xff"}', "invalid", "not valid JSON"),
    (START, b'[{"request_id": "ID"}]', "invalid", "JSON object"),
    (START, b'{"request_id": "ID", "input": ' + b"[" * 100_000, "too_large", "100 deep"),
    (START, {"input": {"amount": 1, "note": nested(100)}}, "too_large", "100 deep"),
    (START, {"input": {"amount": 1}, "inptu": 1}, "invalid", "inptu: unknown field"),
    (START, {"input": {"amount": "many"}}, "invalid", "input.amount"),
    (START, {"input": {"amount": 13}}, "invalid", "unlucky"),
    (START, {}, "invalid", "input.amount"),
    (START, {"input": {"amount": 1}, "id": ""}, "invalid", "id:"),
    (START, {"input": {"amount": 1}, "id": 7}, "invalid", "id:"),
    (START, {"input": {"amount": 1}, "id": "x" * 201}, "invalid", "id:"),
    (START, {"input": {"amount": 1}, "id": "_mine"}, "invalid", "id:"),
    (START, {"input": {"amount": 1}, "origin": {"agent": "a.b", "conversation": "c"}}, "invalid", "origin.agent"),
    (START, {"input": {"amount": 1}, "metadata": {"a": "x" * 70_000}}, "too_large", "metadata"),
    ("workflow.order.strat", {}, "invalid", "verb: 'strat'"),
    ("workflow.order.resolve", {"id": "r", "ref": "x"}, "forbidden", "only services"),
    ("workflow.order.approve", {"approval": "nonsense"}, "invalid", "approval:"),
    (SUBMIT, {"prompt": "Hi"}, "invalid", "conversation:"),
    (SUBMIT, {"conversation": "c"}, "invalid", "prompt"),
    (SUBMIT, {"conversation": "c", "prompt": " "}, "invalid", "prompt: is empty"),
    (SUBMIT, {"conversation": "c", "messages": [{"role": "system", "content": "x"}]}, "invalid", "messages.0.role"),
    (SUBMIT, {"conversation": "c", "messages": [{"role": "assistant", "content": "x"}]}, "invalid", "messages:"),
    (SUBMIT, {"conversation": "c", "messages": [{"role": "user", "content": [{}]}]}, "invalid", "messages.0"),
    (
        SUBMIT,
        PROMPT | {"reply_to": {"kind": "workflow", "name": "order", "id": "r", "ref": "x"}},
        "invalid",
        "reply_to",
    ),
    (SUBMIT, PROMPT | {"output_schema": {"type": "integr"}}, "invalid", "output_schema.type"),
    (SUBMIT, PROMPT | {"output_schema": {"pattern": "("}}, "invalid", "output_schema"),
    (SUBMIT, PROMPT | {"output_schema": {"$ref": "#/$defs/none"}}, "invalid", "output_schema: $ref"),
    (SUBMIT, PROMPT | {"output_schema": {"title": "t", "$ref": "#/title"}}, "invalid", "output_schema: $ref"),
    ("agent.helper.notified", {"conversation": "c", "submission_id": "s"}, "forbidden", "only services"),
]


async def test_each_bad_command_is_refused_by_name_and_nothing_is_recorded(rig):
    client = await rig.serve(agent, order)

    for target, body, code, named in BAD:
        receipt = await rig.bare.command(target, body)
        assert (receipt["ok"], receipt["error"]["code"]) == (False, code), (body, receipt)
        assert named in receipt["error"]["message"], (body, receipt)

    for junk in (b"", b"\x00", b"null", b'{"request_id": {}}'):
        await rig.bare.nats.publish(f"{rig.namespace}.cmd.*.{START}", junk)
    await rig.bare.drained()
    assert not await rig.bare.commits()
    assert await (await client.start(order, Order(amount=1, note=nested(99)))).result() == nested(99)


async def test_bad_queries_are_refused_by_name(rig):
    await rig.serve(agent, order)

    for target, body, code, named in [
        ("workflow.order.status", {"id": "none"}, "not_found", "'none'"),
        ("workflow.order.status", {"id": "r", "wait": 999}, "invalid", "wait:"),
        ("workflow.order.status", {"di": "r"}, "invalid", "di: unknown field"),
        ("workflow.order.stats", {}, "invalid", "verb:"),
        ("agent.helper.status", {"conversation": "c", "submission_id": "s"}, "not_found", "'s'"),
    ]:
        error = (await rig.bare.query(target, body))["error"]
        assert error["code"] == code and named in error["message"], error


async def test_a_query_is_answered_only_to_an_inbox(rig):
    await rig.serve(order)
    subject = f"{rig.namespace}.query.eve.workflow.order.describe"
    others = await rig.bare.nats.subscribe(f"{rig.namespace}.reply.ana.>")

    for reply in (f"{rig.namespace}.log.workflow.order.r", f"{rig.namespace}.reply.ana.x"):
        await rig.bare.nats.publish(subject, b"{}", reply=reply)

    assert (await rig.bare.query("workflow.order.describe", {}, "eve"))["ok"]
    assert (await rig.bare.depth("LOG"), others.pending_msgs) == (0, 0)


async def test_a_bom_is_tolerated(rig):
    await rig.serve(order)

    assert (await rig.bare.command(START, b'\xef\xbb\xbf{"request_id": "ID", "input": {"amount": 1}}'))["ok"]


async def test_ids_and_senders_may_hold_any_text(rig):
    await rig.serve(agent, order)
    client = await rig.client_of("ana maría@example.com")
    ids = ["a.b", "a b", "*", ">", "a.*", "é", "a%2Eb", "😀" * 200, "a\r\nPUB x 0\r\n"]

    runs = [await client.start(order, Order(amount=1, note=id), id=id) for id in ids]
    turns = [await client.conversation(agent, id).run_turn("Hi", idempotency_key=id) for id in ids]

    assert [await run.result() for run in runs] == ids
    assert (await runs[0].status()).owner == "ana maría@example.com"
    assert [turn.output for turn in turns] == ["Hello."] * len(ids)
    assert (await rig.bare.command(START, {"input": {"amount": 1}}, request_id="a.b *"))["ok"]


async def test_a_schemas_ref_is_never_fetched(rig):
    visits = []
    server = await asyncio.start_server(lambda reader, writer: visits.append(writer.close()), "127.0.0.1", 0)
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/schema.json"
    await rig.serve(agent)

    for schema in ({"$ref": url}, {"properties": {"a": {"$ref": url}}}, {"$id": url, "items": {"$ref": "other.json"}}):
        assert (await rig.bare.command(SUBMIT, PROMPT | {"output_schema": schema}))["error"]["code"] == "invalid"

    server.close()
    assert not visits


async def test_a_command_may_be_larger_than_the_server_allows_and_too_large_a_value_is_refused_at_once(rig):
    client = await rig.serve(order)
    note = "x" * (9 * MIB)

    run = await client.start(order, Order(amount=1, note=note))
    await refused(client.start(order, Order(amount=1, note=note * 4)), "too_large", "33,554,432")

    assert await run.result() == note


async def test_a_mistyped_name_from_python_says_what_is_served(rig):
    await rig.serve(order)
    client = await rig.client_of("ana", timeout=0.3)

    await refused(client.start("ordre", {}), "unavailable", r"named 'ordre' \(there is: order\)")
    await refused(client.get_run("ordre", "r").result(), "unavailable", "named 'ordre'")
    with pytest.raises(Exception, match="must start with a letter"):
        await client.start("a.>", {})
