"""Money moves once, whenever the process dies."""

import asyncio
import json
import signal

import pytest

from rig.processes import perdure
from rig.waiting import reaches, until

SERVICES = ["agent", "notifier"]


async def paying(cluster, mode, services=SERVICES):
    await cluster.serve("payments", services, APP_MODE=mode)
    return await cluster.client.conversation("support").run_turn("Pay", "submit")


@pytest.mark.parametrize(
    ("mode", "payments", "output"), [("reconciled", 1, "by reconciling"), ("idempotent", 2, "by the action")]
)
async def test_killed_after_the_bank_paid(cluster, mode, payments, output):
    cluster.hold("paid")
    handle = await paying(cluster, mode)
    await cluster.reached("paid")

    await cluster.kill("agent")
    cluster.release()
    await cluster.start("agent")

    assert [action.output for action in (await handle.result()).actions] == [output]
    assert cluster.effects()["paid"] == payments
    assert len({key for name, _, key in cluster.entries() if name != "check"}) == 1


async def test_with_no_reconciler_it_waits_for_a_person_at_the_command_line(cluster):
    cluster.hold("paid")
    handle = await paying(cluster, "plain", [*SERVICES, "console"])
    await cluster.reached("paid")
    await cluster.kill("agent")
    cluster.release()
    await cluster.start("agent")
    await reaches(handle, "waiting")
    env = {"PERDURE_NATS_URL": cluster.url}

    (doubt,) = json.loads((await perdure("in-doubt", "--json", env=env)).out)["items"]
    settled = await perdure("settle", doubt["id"], "--happened", "--result", '"by a person"', env=env)

    assert (settled.out, doubt["idempotency_key"]) == ("settled\n", cluster.entries()[-1][2])
    assert [action.output for action in (await handle.result()).actions] == ["by a person"]
    assert cluster.effects()["paid"] == 1


async def test_a_frozen_processs_late_result_settles_the_doubt(cluster):
    cluster.hold("paid")
    handle = await paying(cluster, "plain", ["agent", *SERVICES])
    frozen = await cluster.reached("paid")
    frozen.send(signal.SIGSTOP)
    await cluster.bare.sees("agent.>", "action_in_doubt")

    cluster.release()
    frozen.send(signal.SIGCONT)

    assert [action.output for action in (await handle.result()).actions] == ["by the action"]
    assert cluster.effects()["paid"] == 1


async def test_a_process_frozen_just_before_its_attempt_does_not_pay_for_a_cancelled_turn(cluster):
    handle = await paying(cluster, "gated", ["agent", *SERVICES])
    (approval,) = (await reaches(handle, "waiting")).approvals
    cluster.hold("check")
    await cluster.client.approve(approval)
    frozen = await cluster.reached("check", 2)
    frozen.send(signal.SIGSTOP)
    await handle.cancel()
    await cluster.bare.sees("agent.>", "action_ended")

    cluster.release()
    frozen.send(signal.SIGCONT)
    await asyncio.sleep(1)

    assert not cluster.effects()["paid"]
    assert "unlocked" in await cluster.bare.types("ledger.>") and "attempted" not in await cluster.bare.types(
        "ledger.>"
    )


@pytest.mark.parametrize("when", ["while everything is down", "just before a kill"])
async def test_a_decision_outlives_every_service(cluster, when):
    handle = await paying(cluster, "gated")
    (approval,) = (await reaches(handle, "waiting")).approvals
    if when == "just before a kill":
        cluster.hold("check")
        await cluster.client.approve(approval)
    for service in SERVICES:
        await cluster.kill(service)
    if when == "while everything is down":
        await cluster.bare.post("agent.support.approve", {"approval": approval.id})

    cluster.release()
    await cluster.serve("payments", SERVICES)

    await handle.result()
    assert await until(lambda: cluster.effects()["paid"]) == 1
