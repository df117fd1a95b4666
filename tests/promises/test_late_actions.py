"""An action never begins after its deadline, and an effect that happened twice never passes for well."""

import asyncio
import json

import pytest

from perdure import Agent, App
from perdure.testing import ScriptedModel, tool_call
from perdure_shared import limits
from rig.processes import perdure
from rig.waiting import Gate, until


def paying(pay, **options):
    clerk = Agent("clerk", model=ScriptedModel(lambda request: "Done." if request.step else tool_call("pay")))
    clerk.action(name="pay", once_per=lambda _: 1, timeout=0.2, **options)(pay)
    return App(agents=[clerk])


async def test_an_action_that_waits_for_a_thread_past_its_deadline_never_begins(rig, monkeypatch):
    paid = []
    monkeypatch.setattr(limits, "THREADS", 0)
    monkeypatch.setattr(limits, "THREADS_OF_ITS_OWN", 0)
    client = await rig.serve(app=paying(lambda: paid.append(1)))

    result = await (await client.conversation("clerk").run_turn("Pay", "submit")).result(timeout=10)

    assert not result.actions and "did not begin" in (await rig.bare.events("ledger.>", "freed"))[0]["reason"]
    monkeypatch.setattr(limits, "THREADS", 1)
    assert len((await client.conversation("clerk").run_turn("Pay")).actions) == 1 == len(paid)


@pytest.mark.parametrize("first_to_return", ["the second call", "the one given up"])
async def test_an_effect_that_happened_twice_is_a_fault_and_the_log_can_still_be_kept(rig, tmp_path, first_to_return):
    gates = [Gate(), Gate()]

    async def pay() -> str:
        await gates[gates[0].arrivals].wait()
        return "paid"

    client = await rig.serve(app=paying(pay))
    turn = await client.conversation("clerk").run_turn("Pay", "submit")

    async def in_doubt():
        return (await turn.status()).in_doubt

    await client.settle((await until(in_doubt))[0], happened=False)
    await turn.result()
    await client.conversation("clerk").run_turn("Pay", "submit")
    await gates[1].reached()
    order = [(1, "settled"), (0, "late_result")]
    for index, recorded in order if first_to_return == "the second call" else reversed(order):
        gates[index].open()
        await rig.bare.sees("ledger.>", recorded)
    await rig.bare.drained()
    env = {"PERDURE_NATS_URL": rig.url, "PERDURE_NAMESPACE": rig.namespace}

    verified, examined, anchored = await asyncio.gather(
        perdure("audit", "verify", env=env),
        perdure("doctor", "--json", env=env),
        perdure("audit", "anchor", "-o", str(tmp_path / "anchor"), "--key", str(tmp_path / "key"), env=env),
    )

    assert verified.status == 1 and "took effect twice" in verified.out
    assert [it["check"] for it in json.loads(examined.out)["findings"] if it["level"] == "problem"] == [
        "effects made twice"
    ]
    assert anchored.status == 0, anchored
