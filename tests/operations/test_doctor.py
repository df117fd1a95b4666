"""`perdure doctor`."""

import json

from perdure import Agent, Step, workflow
from perdure.operations import doctor
from perdure.testing import ScriptedModel, tool_call
from rig.processes import perdure
from rig.waiting import reaches, refused

SINGLE, CLUSTER = ({"config": {"num_replicas": count, "max_bytes": -1}, "state": {"bytes": 1}} for count in (1, 3))


def build(name):
    @workflow
    async def flow(step: Step) -> None:
        await step.wait_for_signal(name)

    return flow


async def test_each_problem_is_found_with_its_remedy(rig):
    async def examine():
        finished = await perdure(
            "doctor", "--json", env={"PERDURE_NATS_URL": rig.url, "PERDURE_NAMESPACE": rig.namespace}
        )
        problems = [it for it in json.loads(finished.out)["findings"] if it["level"] == "problem"]
        assert all(it["remedy"] for it in problems) and finished.status == bool(problems)
        return {it["check"]: it["message"] for it in problems}

    bot = Agent("bot", model=ScriptedModel([tool_call("pay")]))
    bot.action(name="pay")(lambda: 1 / 0)
    client = await rig.serve(bot, build("old"))
    await reaches(run := await client.start("flow", id="r"), "waiting")
    assert await examine() == {}

    await rig.deploy(bot, build("new"))
    await run.signal("old")
    await reaches(run, "stalled")
    await reaches(await client.conversation(bot).run_turn("Pay", "submit"), "waiting")
    await rig.bare.post("workflow.flwo.start", {})
    await rig.bare.js.publish(f"{rig.namespace}.log.workflow.flow.bad", b"{", headers={"Perdure-Version": "1"})
    await refused(client.get_run("flow", "bad").status(), "corrupt")
    await rig.stop("notifier")
    problems = await examine()

    assert problems.keys() == {"services", "notifier", "set aside", "stalled runs", "actions in doubt"}
    assert "workflow 'flwo'" in problems["services"] and "run 'r'" in problems["stalled runs"]


def test_versions_sync_and_storage():
    versions = [((2, 9, 10), SINGLE), ((2, 9, 20), CLUSTER), ((2, 9, 21), CLUSTER), ((2, 8, 4), SINGLE)]
    syncs = [
        ((2, 9, 10), None),
        ((2, 15, 1), None),
        ((2, 15, 1), {"config": {}}),
        ((2, 15, 1), {"config": {"sync_always": True}}),
    ]
    accounts = [
        {"storage": used, "limits": {"max_storage": limit}}
        for used, limit in ((1, -1), (50, 100), (85, 100), (99, 100))
    ]

    assert [doctor.check_version(*it).level for it in versions] == ["ok", "problem", "ok", "problem"]
    assert [doctor.check_sync(*it).level for it in syncs] == ["warning", "unknown", "warning", "ok"]
    assert [doctor.check_storage(it, None, SINGLE).level for it in accounts] == ["unknown", "ok", "warning", "problem"]
