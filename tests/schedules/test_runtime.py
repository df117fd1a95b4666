"""Schedules that are made, changed and deleted at run time."""

from datetime import timedelta

import pytest

from perdure import Agent, App, Context, Schedule, Step, workflow
from perdure.operations import removal
from perdure.operations.adoption import adopt
from perdure.testing import ScriptedModel, crash_everywhere
from perdure_notifier.schedules import listing
from perdure_shared.client.schedule import subject_of
from perdure_shared.errors import Unavailable
from perdure_shared.jetstream.admin import Admin
from perdure_shared.settings import Settings
from rig.waiting import refused

SCOPES = {"ops": {"perdure:operate"}, "gateway": {"perdure:delegate", "perdure:approve"}}
helper = Agent("helper", model=ScriptedModel(["Done."]))


class Shop:
    def __init__(self):
        self.ticks = {}

        def note(customer: str, ctx: Context) -> None:
            self.ticks[ctx.idempotency_key] = customer, ctx.principal, ctx.tenant

        @workflow
        async def digest(step: Step, customer: str) -> None:
            await step.do("note", note, customer)
            if customer == "careful":
                await step.wait_for_approval("send")

        self.digest = digest

    def app(self, **options):
        return App(workflows=[self.digest], agents=[helper], **options)

    def hourly(self, customer, name="digest-7", when="1h", **options):
        return Schedule(name, when, workflow=self.digest, input=customer, **options)

    @property
    def customers(self):
        return [it[0] for it in self.ticks.values()]


@pytest.fixture
def shop():
    return Shop()


async def test_it_is_made_changed_paused_and_deleted_and_a_deploy_leaves_it_alone(simulation, shop):
    sim = simulation(shop.app(scopes=SCOPES))
    ana = sim.client("ana")
    schedule = await ana.put_schedule(shop.hourly("first", when=timedelta(hours=1)))
    await sim.advance("61 min")
    await ana.put_schedule(shop.hourly("second", when="30 * * * *", timezone="Asia/Kolkata"))
    await sim.restart("notifier", shop.app(scopes=SCOPES))
    await sim.advance("61 min")
    assert list(shop.ticks.values()) == [("first", "ana", None), ("second", "ana", None)]

    await schedule.pause()
    await sim.advance("2h")
    status = await schedule.status()
    assert (status.paused, status.declared, status.last.status) == (True, False, "completed")
    assert await ana.schedules() == [status]
    await schedule.resume()
    await schedule.trigger()
    await schedule.delete()
    await schedule.delete()
    await sim.advance("2h")
    assert len(shop.ticks) == 3 and await ana.schedules() == []
    await refused(schedule.trigger(), "not_found", "schedule named 'digest-7'")
    await refused(ana.schedule("never").pause(), "not_found", "schedule named 'never'")

    await sim.client("bob").put_schedule(shop.hourly("third"))
    await sim.advance("61 min")
    assert list(shop.ticks.values())[3:] == [("third", "bob", None)]
    await sim.check()


@pytest.mark.parametrize("tenant", [None, lambda principal: "acme"])
async def test_commands_wait_for_a_notifier_that_is_down_whichever_kind_the_schedule_is(simulation, shop, tenant):
    sim = simulation(shop.app(schedules=[shop.hourly("declared", name="declared", principal="ana")], tenant=tenant))
    client = sim.client("ana")
    made = await client.put_schedule(shop.hourly("made"))
    await sim.crash("notifier")

    for schedule in (client.schedule("declared"), made):
        for command in (schedule.pause, schedule.resume, schedule.pause, schedule.trigger):
            with pytest.raises(Unavailable, match="The command is queued"):
                await command()
    await sim.restart("notifier")
    await sim.advance("3h")

    assert sorted(shop.customers) == ["declared", "made"]
    assert [it.paused for it in await client.schedules()] == [True, True]
    await sim.check()


async def test_a_crash_at_any_point_starts_each_tick_once(shop):
    async def scenario(sim):
        shop.ticks.clear()
        schedule = await sim.client().put_schedule(shop.hourly("only"))
        await sim.advance("90 min")
        await schedule.delete()
        await sim.advance("61 min")
        assert shop.customers == ["only"]

    assert await crash_everywhere(shop.app(), scenario) > 20


async def test_it_has_all_that_a_declared_one_has(simulation, shop):
    sim = simulation(shop.app())
    client = sim.client()
    await client.put_schedule(shop.hourly("all", missed="all", metadata={"customer": 7}))
    await client.put_schedule(Schedule("triage", "daily at 2am", agent=helper, input="Triage", conversation="c"))
    await sim.crash("notifier")
    await sim.advance("190 min")
    await sim.restart("notifier")
    await sim.advance("5 min")

    assert len(await client.runs(metadata={"customer": 7, "schedule": "digest-7"})) == 3
    assert [it.text for it in await client.conversation(helper, "c").history()] == ["Triage", "Done."]
    await sim.check()


async def test_another_tenants_declared_schedule_is_as_unknown_as_any_name(simulation, shop):
    declared = shop.hourly("theirs", name="theirs", principal="acme:ana")
    sim = simulation(shop.app(schedules=[declared], tenant=lambda it: it.partition(":")[0]))
    await sim.advance("1 min")

    assert await subject_of(sim.client("acme:ana")._wire, "theirs") == ("theirs", {})
    await refused(subject_of(sim.client("globex:bob")._wire, "theirs"), "not_found", "there is: none")


async def test_it_is_its_makers_and_its_tenants(simulation, shop):
    app = shop.app(scopes=lambda it: SCOPES.get(it.rpartition(":")[2]), tenant=lambda it: it.rpartition(":")[0] or None)
    sim = simulation(app)
    for tenant in ("acme", "globex"):
        await sim.client(f"{tenant}:ana").put_schedule(shop.hourly(tenant))
    bob, ops = sim.client("acme:bob"), sim.client("acme:ops")

    for call in ("pause", "trigger", "delete", "status"):
        await refused(getattr(bob.schedule("digest-7"), call)(), "forbidden")
    await refused(bob.put_schedule(shop.hourly("bob's")), "forbidden")
    await refused(bob.put_schedule(shop.hourly("x", "other", principal="acme:ana")), "forbidden", "whoever makes it")
    await refused(bob.put_schedule(shop.hourly("x", "other", tenant="globex")), "forbidden", "only in the tenant")
    assert [len(await it.schedules()) for it in (bob, ops, sim.client("ops"))] == [0, 1, 2]
    await sim.advance("61 min")
    assert sorted(shop.ticks.values()) == [("acme", "acme:ana", "acme"), ("globex", "globex:ana", "globex")]

    await ops.put_schedule(shop.hourly("changed"))
    await sim.advance("61 min")
    assert ("changed", "acme:ops", "acme") in shop.ticks.values()
    await sim.check()


async def test_it_can_start_nothing_that_its_maker_could_not_and_its_delegate_cannot_approve(simulation, shop):
    scopes = {"ana": {"digests"}, **SCOPES}
    shop.digest.start_scope = "digests"
    sim = simulation(shop.app(scopes=scopes))
    await refused(sim.client("bob").put_schedule(shop.hourly("x")), "forbidden", "digests")
    await refused(sim.client("ana").put_schedule(Schedule("s", "1h", workflow="digest", input=1)), "invalid", "input")
    await refused(sim.client("ana").put_schedule(shop.hourly("x" * 300_000)), "too_large")
    await refused(sim.client("ana").put_schedule(Schedule("s", "1h", workflow="digets")), "not_found", "digets")
    its_own = Schedule("s", "1h", agent=helper, input="Hi", conversation="_theirs")
    await refused(sim.client("ana").put_schedule(its_own), "invalid", "services' own")

    schedule = await sim.client("gateway", on_behalf_of="ana").put_schedule(shop.hourly("careful", overlap="allow"))
    await sim.advance("61 min")
    await refused(sim.client("gateway").approve((await sim.client("ana").approvals())[0]), "forbidden")
    del scopes["ana"]
    await sim.advance("61 min")

    assert shop.customers == ["careful"] and (await schedule.status()).last.status == "failed"
    await sim.check()


async def test_declared_ones_are_left_to_deploys(simulation, shop):
    sim = simulation(shop.app(schedules=[shop.hourly("declared", "nightly")]))
    client = sim.client()
    await refused(client.put_schedule(shop.hourly("x", "nightly")), "conflict", "declares")
    await refused(client.schedule("nightly").delete(), "conflict", "declares")
    assert (await client.schedule("nightly").status()).declared

    await client.put_schedule(shop.hourly("made"))
    await sim.restart("notifier", shop.app(schedules=[shop.hourly("declared later")]))
    await sim.advance("61 min")
    assert sorted(shop.customers) == ["declared later", "made"]


async def test_many_need_no_consumer_are_listed_in_pages_and_are_erased_with_their_customer(rig, shop, monkeypatch):
    monkeypatch.setattr(listing, "_LOOKED_AT", 4)
    client = await rig.serve(app=shop.app())
    consumers = len(await rig.bare.js.consumers_info(rig.bare.stream("CMD")))
    for number in range(10):
        await client.put_schedule(shop.hourly("secret", f"s{number}", "yearly", metadata={"customer": number}))

    assert [it.name for it in await client.schedules()] == [f"s{number}" for number in range(10)]
    assert len(await rig.bare.js.consumers_info(rig.bare.stream("CMD"))) == consumers
    async with Admin.connect(Settings(**rig.settings, sender="ops")) as admin:
        await refused(adopt(admin, shop.app(tenant={}), acting=False), "conflict", "schedule 's0'")
        await refused(removal.erase_by_metadata(admin, {"customer": "3"}, "asked"), "conflict", "not been deleted")
        await client.schedule("s3").delete()
        assert not (await removal.prune(admin, admin.world.clock.now(), None)).outcomes
        await removal.erase_by_metadata(admin, {"customer": "3"}, "asked")
    assert await rig.bare.types("schedule._runtime.s3") == ["tombstone"] and len(await client.schedules()) == 9
