"""Whatever a sender's schema asks for, checking it is bounded, and happens outside the service's event loop."""

import asyncio
import json
import os
import random
import signal
import sys
import time
from decimal import Decimal
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field
from referencing import Registry

from perdure import Agent, Claude, PromptInvalid
from perdure.testing import ScriptedModel
from perdure_agent.models import output
from perdure_agent.models.schemas import Schemas
from perdure_shared import limits
from perdure_shared.errors import Refusal, Unavailable
from perdure_shared.telemetry.monitor import Monitor
from rig.waiting import Gate, refused, until

TOO_COSTLY = "the schema is too costly to check against this answer"
WORDS = r"^(\w+\s?)+$"
SENTENCE = "the quick brown fox jumps over the lazy dog again and again and again!"
HUGE_PATTERN = {"properties": {"a": {"pattern": "((a{1000}){1000}){1000}"}}}


def doubling(levels):
    definitions = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(levels)}
    return {"$defs": definitions | {f"d{levels}": {}}, "$ref": "#/$defs/d0"}


def chain(length):
    def link(n):
        properties = {"next": {"$ref": f"#/$defs/d{n}"}}
        return {"type": "object", "properties": properties, "required": ["next"]}

    definitions = {f"d{n}": link(n + 1) for n in range(length)}
    return link(0) | {"$defs": definitions | {f"d{length}": {"type": "string"}}}


@pytest.fixture
async def schemas(monkeypatch):
    monkeypatch.setattr(limits, "SCHEMA_SECONDS", 0.3)
    schemas = Schemas(Monitor())
    yield schemas
    await schemas.close()


def helpers():
    children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    return [int(pid) for pid in children if b"schema_helper" in Path(f"/proc/{pid}/cmdline").read_bytes()]


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.mark.parametrize(
    ("schema", "answer"),
    [
        ({"pattern": "^(a|a)+$"}, "a" * 80 + "!"),
        ({"$ref": "#"}, 1),
        ({"patternProperties": {WORDS: {}}}, {SENTENCE: 1}),
        ({"uniqueItems": True}, [{"n": n} for n in range(20_000)]),
        (doubling(60), 1),
    ],
    ids=["pattern", "cycle", "property pattern", "unique", "doubling"],
)
async def test_an_answer_that_is_too_costly_to_check_is_not_valid_and_the_next_is_checked(schemas, schema, answer):
    await schemas.check(schema)

    assert await schemas.problems(answer, schema) == TOO_COSTLY
    assert await schemas.problems(1, {"type": "integer"}) is None


@pytest.mark.parametrize("schema", [HUGE_PATTERN, {"allOf": [{}] * 80_000}], ids=["memory", "time"])
async def test_a_schema_that_is_too_costly_to_check_is_refused(schemas, schema):
    await refused(schemas.check(schema), "too_large", "output_schema .* takes more than")


NESTED_ID = {
    "properties": {"a": {"$id": "inner.json", "$defs": {"n": {"type": "integer"}}, "$ref": "#/$defs/n"}},
    "$defs": {"n": {"type": "string"}},
}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


@pytest.mark.parametrize(
    ("schema", "fits", "misfits"),
    [
        (NESTED_ID, {"a": 1}, {"a": "x"}),
        (
            {"$defs": {"a": {"$id": "urn:a", "$defs": {"n": {"minimum": 1}}, "$ref": "#/$defs/n"}}, "$ref": "urn:a"},
            1,
            0,
        ),
        (DRAFT_7 | {"items": [{"type": "integer"}], "additionalItems": False}, [1], [1, 2]),
        (DRAFT_7 | {"type": "object", "dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "minimum": 1, "exclusiveMinimum": True}, 2, 1),
        ({"$ref": "https://json-schema.org/draft/2020-12/schema"}, {"type": "string"}, {"type": 7}),
    ],
    ids=["nested id", "urn", "tuple", "dependencies", "draft 4", "meta-schema"],
)
async def test_a_schema_means_what_its_dialect_says_also_as_the_model_is_told_it(schema, fits, misfits):
    schemas, tool = Schemas(Monitor()), output.output_tool(schema)
    try:
        await schemas.check(schema)
        assert [await schemas.problems(it, schema) is None for it in (fits, misfits)] == [True, False]
    finally:
        await schemas.close()
    Draft202012Validator.check_schema(tool["input_schema"])
    as_told = Draft202012Validator(tool["input_schema"], registry=Registry())
    assert [as_told.is_valid(output.as_tool_input(it, tool)) for it in (fits, misfits)] == [True, False]


async def test_cheap_checks_overtake_costly_ones(schemas):
    costly = [asyncio.create_task(schemas.problems({SENTENCE: 1}, {"patternProperties": {WORDS: {}}})) for _ in "abc"]
    await asyncio.sleep(0)

    assert await schemas.problems("x", {"type": "integer"}) == "$: 'x' is not of type 'integer'"
    assert not costly[-1].done()
    assert await asyncio.gather(*costly) == [TOO_COSTLY] * 3


async def test_only_a_few_costly_schemas_wait_their_turn(schemas, monkeypatch):
    costly = [HUGE_PATTERN | {"title": str(n)} for n in range(3)]

    async def outcomes(places):
        monkeypatch.setattr("perdure_agent.models.schemas._COSTLY_IN_LINE", places)
        return [type(it) for it in await asyncio.gather(*map(schemas.check, costly), return_exceptions=True)]

    # After this each is known to be costly, so that all come to the line at the same moment.
    assert await outcomes(places=0) == [Unavailable] * 3

    assert await outcomes(places=1) == [Refusal, Unavailable, Unavailable]  # which leave their slots, and come again
    assert await outcomes(places=1) == [Refusal, Refusal, Unavailable]


async def test_a_large_and_honest_answer_is_checked_to_its_end():
    schemas, rows = Schemas(Monitor()), [{"n": n} for n in range(15_000)]
    schema = {"items": {"properties": {"n": {"type": "integer"}}}}
    try:
        assert await schemas.problems([*rows, {"n": "x"}], schema) == "$[15000].n: 'x' is not of type 'integer'"
    finally:
        await schemas.close()


@on_linux
async def test_a_helper_that_is_killed_gives_no_wrong_verdict(schemas):
    await schemas.check({})
    (helper,) = helpers()
    os.kill(helper, signal.SIGSTOP)
    asked = [asyncio.create_task(schemas.problems(n, {"maximum": 1})) for n in range(3)]
    await asyncio.sleep(0)
    os.kill(helper, signal.SIGKILL)

    assert await asyncio.gather(*asked) == [None, None, "$: 2 is greater than the maximum of 1"]


async def test_a_helper_that_cannot_start_is_a_trouble_and_no_verdict(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/nowhere/python")
    schemas = Schemas(monitor := Monitor())

    with pytest.raises(Unavailable, match="cannot start the process that checks schemas"):
        await schemas.check({})

    assert [it.topic for it in monitor.troubles] == ["schemas"]


async def test_a_costly_schema_fails_only_its_own_submission(rig, monkeypatch):
    monkeypatch.setattr(limits, "SCHEMA_SECONDS", 0.3)
    client = await rig.serve(Agent("echo", model=ScriptedModel(lambda it: {SENTENCE: 1})), services=["agent"])

    def submit(id, schema):
        body = {"conversation": "c", "submission_id": id, "prompt": "Hi", "output_schema": schema}
        return rig.bare.command("agent.echo.submit", body)

    assert (await submit("refused", HUGE_PATTERN))["error"]["code"] == "too_large"
    assert (await submit("costly", {"type": "object", "patternProperties": {WORDS: {}}}))["ok"]
    assert (await client.conversation("echo", "c").run_turn("Hi", output=dict[str, int])).output == {SENTENCE: 1}
    (errored,) = await rig.bare.events("agent.echo.c", "errored")
    assert errored["submission_id"] == "costly" and errored["error"]["message"].endswith(TOO_COSTLY)


@pytest.mark.parametrize("amount", ["1.50", "much"])
async def test_a_successor_checks_the_answer_that_another_recorded(rig, amount):
    class Price(BaseModel):
        amount: Decimal = Field(json_schema_extra={"pattern": r"^(?!\.)[\d.]+$"})  # it looks ahead

    gate = Gate()
    agent = Agent("shop", model=ScriptedModel(lambda it: json.dumps({"amount": amount})))

    @agent.after_step
    async def wait(step):
        await gate.wait()

    client = await rig.serve(agent, services=["agent"])
    submission = await client.conversation(agent).run_turn("How much?", "submit", output=Price)
    await gate.reached()
    await rig.stop()
    gate.open()
    await rig.start("agent")

    if amount == "much":
        with pytest.raises(PromptInvalid, match="does not fit the schema"):
            await submission.result()
    else:
        assert (await submission.result()).output == Price(amount="1.50")
        assert len(await rig.bare.events(type="replied")) == 1


@pytest.mark.parametrize(
    ("text", "answer"),
    [("Here:\n```json\n[1]\n```\nDone.", [1]), ('So ``` \r\n\n"```"\r\n  ```', "```"), ("7", 7)],
)
def test_an_answer_may_be_fenced(text, answer):
    assert output.from_text(text) == answer


def test_a_fence_that_never_closes_is_refused_at_once():
    with pytest.raises(Refusal, match="not valid JSON"):
        output.from_text("So:\n```" + "\n" * 200_000)


# Schemas and answers from a seed

PATTERNS = [WORDS, "^(a|a)+$", "(a*)*b", "((a{1000}){1000}){1000}", "(?=(a+)+b)", r"(a+)\1+b", "^a", "(", r"\p{L}+"]


def some_schema(chance, depth):
    def inner():
        return some_schema(chance, depth - 1)

    def many():
        return [inner()] * chance.choice([1, 2, 2, 30])

    leaves = [
        lambda: {"type": chance.choice(["object", "array", "string", "number"])},
        lambda: {"pattern": chance.choice(PATTERNS)},
        lambda: {chance.choice(["$ref", "$dynamicRef"]): chance.choice(["#", "#/$defs/a", "#/$defs/b"])},
        lambda: {"uniqueItems": True},
        lambda: {"enum": [[n] for n in range(chance.choice([1, 2_000]))]},
        lambda: {"multipleOf": chance.choice([1e-300, 3, 10**400])},
        lambda: {f"x{n}": 0 for n in range(chance.choice([0, 3_000]))},
    ]
    branches = [
        lambda: {chance.choice(["allOf", "anyOf", "oneOf", "prefixItems"]): many()},
        lambda: {chance.choice(["items", "contains", "not", "propertyNames", "additionalProperties"]): inner()},
        lambda: {chance.choice(["unevaluatedProperties", "unevaluatedItems"]): inner(), "anyOf": many()},
        lambda: {"patternProperties": {chance.choice(PATTERNS): inner()}, "additionalProperties": False},
        lambda: {"type": "object", "properties": {"a": inner()}, "required": ["a"]},
        lambda: {"if": inner(), "then": inner(), "dependentSchemas": {"a": inner()}},
    ]
    return chance.choice(branches if depth else leaves)() | chance.choice(leaves)()


def some_answer(chance):
    answer = chance.choice([SENTENCE, "a" * 50_000 + "!", 10**1000, 1e308, [{"n": n} for n in range(5_000)], None])
    for _ in range(chance.choice([0, 1, 2, 90])):
        answer = chance.choice([[answer], {"a": answer}, {SENTENCE: answer, "a" * 60: 1}])
    return answer


def some_case(seed):
    chance = random.Random(seed)
    if seed % 10 == 0:
        return chance.choice([doubling, chain])(chance.choice([40, 1_500])), some_answer(chance)
    definitions = {name: some_schema(chance, chance.randrange(2)) for name in "ab"}
    return some_schema(chance, chance.randrange(3)) | {"$defs": definitions}, some_answer(chance)


@on_linux
async def test_no_schema_and_answer_is_unbounded(schemas, monkeypatch):
    """Ten seconds' worth of seeds, or as many as TEST_SCHEMA_SECONDS gives. What is unbounded meets the timeouts."""
    model, checked = Claude("claude-test"), 0
    model.can_enforce({})
    until_then = time.monotonic() + float(os.environ.get("TEST_SCHEMA_SECONDS", 10))
    for seed in range(1_000_000):
        schema, answer = some_case(seed)
        before = time.thread_time()
        try:
            async with asyncio.timeout(60):
                await schemas.check(schema)
                model.can_enforce(schema)
                output.output_tool(schema)
                problem = await schemas.problems(answer, schema)
            checked += 1
            assert problem is None or len(problem) < 6_000, seed
        except Refusal as refusal:
            assert len(refusal.message) < 1_000, seed
        assert time.thread_time() - before < 2, f"seed {seed} ran on the event loop"
        for helper in helpers():
            pages = int(Path(f"/proc/{helper}/statm").read_text().split()[1])
            assert pages * os.sysconf("SC_PAGE_SIZE") < 1.2 * limits.SCHEMA_MEMORY, seed
        if time.monotonic() > until_then and checked >= 10:
            break
    print(f"{seed + 1} seeds, of which {checked} had a valid schema")
    await schemas.close()
    await until(lambda: not helpers())


def test_a_long_chain_of_references_is_not_for_native_output():
    assert Claude("claude-test").can_enforce(chain(3))
    assert not Claude("claude-test").can_enforce(chain(990))
