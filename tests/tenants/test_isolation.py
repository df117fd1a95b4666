"""Two customers on one deployment."""

import asyncio
from datetime import UTC, datetime

import pytest

from perdure import Agent, App, PerdureError, Schedule, Step, workflow
from perdure.testing import ScriptedModel, Simulation, crash_everywhere
from perdure_shared.domain.address import Address
from perdure_shared.domain.identity import Access
from rig.waiting import refused
from tenants.office import Claim, Office, scopes_of, tenant_of


async def test_the_same_ids_and_keys_are_each_tenants_own():
    office = Office()
    async with Simulation(office.app()) as sim:
        for tenant in ("acme", "globex"):
            ana = sim.client(f"{tenant}:ana")
            first = await ana.start("claim", Claim(id="C-1", amount=50), id="C-1")
            receipt = await first.result()
            again = await ana.start("claim", Claim(id="C-1", amount=50))
            assert (first.duplicate, await again.result()) == (False, receipt)
            await (await ana.start("claim", Claim(id="C-2", amount=50), id="C-2")).result()
            await refused((await ana.start("claim", Claim(id="C-3"))).result(), "refused", "used up")
        await sim.check()

    assert [it[:2] for it in office.payments] == [(it, claim) for it in ("acme", "globex") for claim in ("C-1", "C-2")]
    assert len({key for _, _, key in office.payments}) == 4
    assert len(set(office.keys)) == len(office.keys) == 8


async def test_an_approver_decides_only_at_home_and_staff_anywhere():
    async with Simulation(Office().app(alerts="desk")) as sim:
        run = await sim.client("acme:ana").start("claim", Claim(id="C-1", amount=60), id="C-1")
        await sim.client("globex:ana").start("claim", Claim(id="C-1", amount=60), id="C-1")
        await sim.advance(1)
        (approval,) = (await run.status()).approvals

        await refused(sim.client("globex:max").approve(approval), "not_found")
        await refused(sim.client("max", tenant="globex").approve(approval), "not_found")
        await refused(sim.client("nobody").approve(approval), "forbidden", "needs some scope")
        assert [it.tenant for it in await sim.client("globex:max").approvals()] == ["globex"]
        assert sorted(it.tenant for it in await sim.client("max").approvals()) == ["acme", "globex"]
        await sim.client("max").approve(approval)

        assert await run.result() == "receipt 1"
        assert (await sim.client("ops", tenant="globex").get_run("claim", "C-1").status()).status == "waiting"
        await refused(sim.client("ops").get_run("claim", "C-1").status(), "not_found")
        assert sorted(it.tenant for it in sim.notices) == ["acme", "globex"]
        assert [it.notice.tenant for it in await sim.client("acme:ops").deliveries()] == ["acme"]


@pytest.mark.parametrize(("sender", "named"), [("a.c:m é*:ana", None), ("ops", "a.c:m é*")])
async def test_all_that_a_run_begins_is_in_its_tenant(sender, named):
    office = Office()
    async with Simulation(office.app()) as sim:
        assert await (await sim.client(sender, tenant=named).start("outer")).result() == "Done."
        await sim.check()
        keys = [it.subject.split(".", 2)[2] for it, _ in sim._server.log.records.values()]

    assert office.seen == dict.fromkeys(("child", "turn", "tool", "step", "report"), "a.c:m é*")
    assert {Address.parse(key).tenant for key in keys if not key.startswith(("ledger._tenants", "ledger._homes"))} == {
        "a.c:m é*"
    }
    assert [it.tenant for it in office.notices] == ["a.c:m é*"]


async def test_a_tenants_gateway_acts_only_for_its_own_people():
    async with Simulation(Office().app()) as sim:
        for sender, principal in (("acme:gateway", "acme:ana"), ("gateway", "globex:ana")):
            run = await sim.client(sender, on_behalf_of=principal).start("claim", Claim(id="C-1"))
            assert (await run.status()).tenant == tenant_of(principal)
        for principal in ("globex:ana", "ops"):
            await refused(sim.client("acme:gateway", on_behalf_of=principal).runs(), "forbidden", "its own tenant")


async def test_the_scopes_of_one_who_has_moved_do_not_count_in_the_old_tenant():
    office, homes = Office(), {"ana": "acme", "max": "acme"}
    async with Simulation(office.app(tenant=homes)) as sim:
        await sim.client("ana").start("claim", Claim(id="C-1", amount=60), id="r")
        await sim.advance(1)
        homes["ana"] = "globex"
        await sim.client("max").approve((await sim.client("max").approvals())[0])

        await refused(sim.client("ops", tenant="acme").get_run("claim", "r").result(), "forbidden", "lacks pay")
        await refused(sim.client("ana").get_run("claim", "r").status(), "not_found")
    assert not office.payments


async def test_a_run_outlives_a_crash_and_the_removal_of_its_owner():
    @workflow
    async def slow(step: Step) -> str:
        await step.do("wait", wait)
        return step.tenant

    async def wait() -> None:
        await asyncio.sleep(5)

    homes = {"ana": "acme"}
    async with Simulation(App(workflows=[slow], tenant=homes)) as sim:
        await sim.client("ana").start(slow, id="r")
        await sim.advance(1)
        del homes["ana"]
        await sim.restart("workflow")

        assert await sim.client("ops", tenant="acme").get_run(slow, "r").result() == "acme"
        await sim.heal()
        assert len(await sim.client("ops").runs()) == 1


@pytest.mark.parametrize("moved_to", ["globex", None])
async def test_a_start_that_comes_again_finds_its_run_though_its_sender_has_moved(moved_to):
    @workflow
    async def once(step: Step) -> None:
        await step.sleep("a moment", 1)

    async def scenario(sim):
        def tenant_of_ana():
            has_started = any("workflow.once" in it.subject for it, _ in sim._server.log.records.values())
            return moved_to if has_started else "acme"

        homes["ana"] = tenant_of_ana
        await sim.client("ana")._wire._call(
            sim.client("ana")._wire._bus.store("perdure.cmd.ana.workflow.once.start", b'{"id": "r"}')
        )
        await sim.advance(60)
        assert [(it.tenant, it.status) for it in await sim.client("ops").runs()] == [("acme", "completed")]

    homes = {}
    assert await crash_everywhere(App(workflows=[once], tenant=lambda it: homes.get(it, lambda: None)()), scenario) > 10


@pytest.mark.parametrize("change", ["added", "removed"])
async def test_one_who_is_added_or_removed_between_two_look_ups_is_never_staff(change):
    looked_up = []

    def exists():
        looked_up.append(True)
        return (len(looked_up) > 1) == (change == "added")

    access = Access(lambda _: ["perdure:read"] * exists(), lambda _: "globex" if exists() else None)
    caller = await access.caller("eve", None, datetime.now(UTC))

    assert caller.tenant == "globex"


async def test_a_schedule_stays_in_its_tenant_when_its_principal_moves():
    office, homes = Office(), {"ana": "acme"}
    schedules = [Schedule("daily", "1 day", workflow="claim", input={"id": "A"}, principal="ana")]
    async with Simulation(office.app(tenant=homes, schedules=schedules)) as sim:
        homes["ana"] = "globex"
        await sim.restart("notifier")
        await sim.advance("25 hours")

        assert [(it.tenant, it.error.code) for it in await sim.client("ops").runs()] == [("acme", "forbidden")]


@pytest.mark.parametrize("answer", [ConnectionError(), "", 7, "x" * 65])
async def test_a_tenant_function_that_fails_makes_nobody_staff(answer):
    def broken(principal):
        if isinstance(answer, Exception):
            raise answer
        return answer

    async with Simulation(Office().app(tenant=broken)) as sim:
        await refused(sim.client("acme:ops").start("outer"), "unavailable", "tenant of acme:ops")
        assert sim._server.log.end == 1


async def test_a_schedule_is_its_principals_tenants():
    schedules = [
        Schedule("own", "1 day", workflow="claim", input={"id": "A"}, principal="acme:ana"),
        Schedule("named", "1 day", workflow="claim", input={"id": "A"}, principal="ops", tenant="globex"),
    ]
    office = Office()
    async with Simulation(office.app(schedules=schedules)) as sim:
        await sim.advance("25 hours")
        acme = sim.client("acme:ops")

        assert sorted(it[0] for it in office.payments) == ["acme", "globex"]
        assert [(it.name, it.last.status) for it in await acme.schedules()] == [("own", "completed")]
        assert len(await sim.client("ops").schedules()) == 2
        assert (await acme._wire.query("schedule", "_all", "names", {}))["names"] == ["own"]
        for verb in ("pause", "resume", "trigger"):
            await refused(getattr(acme.schedule("named"), verb)(), "not_found")
            await getattr(acme.schedule("own"), verb)()
        await sim.client("ops").schedule("named").pause()
        await sim.check()


async def test_an_app_without_tenants_stores_no_word_of_them():
    async with Simulation(Office().app(tenant=None, alerts="desk")) as sim:
        await (await sim.client("acme:ana").start("outer")).result()
        await refused(sim.client("ops", tenant="acme").start("outer"), "invalid", "no tenants")
        await sim.check()
        stored = [it.data for it, _ in sim._server.log.records.values()]

    assert len(stored) > 30 and not [it for it in stored if b"tenant" in it or b"bare_entry" in it]


async def test_a_step_cannot_name_another_tenant():
    @workflow
    async def sly(step: Step) -> None:
        await step.ask("ask", "workflow", "sly", {"tenant": "globex"}, output=str)

    async with Simulation(App(workflows=[sly], tenant=tenant_of)) as sim:
        await refused((await sim.client("acme:ana").start(sly)).result(), "invalid", "the step supplies")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"tenant": "acme"}, "a mapping from principal to tenant"),
        ({"tenant": {"ana": ""}}, "1 to 64"),
        ({"tenant": lambda: None}, "one argument"),
        ({"tenant": {}, "schedules": [Schedule("s", "1h", workflow="w")]}, "needs principal="),
        ({"schedules": [Schedule("s", "1h", workflow="w", tenant="acme")]}, "needs tenant="),
        ({"agents": [Agent("a", submit_scope="chat")]}, "needs scopes="),
    ],
)
def test_a_mistake_shows_when_the_app_is_made(options, complaint):
    with pytest.raises(PerdureError, match=complaint):
        App(**options)


async def test_only_the_app_and_those_with_the_scope_begin_a_guarded_run_or_turn():
    vault = Agent("vault", model=ScriptedModel(lambda request: "Open."), submit_scope="pay")

    @workflow(start_scope="pay", agent=vault)
    async def payout(step: Step) -> str:
        return await step.prompt("ask", "Hi", conversation="c")

    @workflow
    async def parent(step: Step) -> str:
        return await step.child("pay", payout)

    async with Simulation(App(agents=[vault], workflows=[parent, payout], scopes=scopes_of)) as sim:
        eve = sim.client("eve")
        await refused(eve.start(payout), "forbidden", "needs the scope pay")
        assert await (await eve.start(parent)).result() == "Open."

        (child,) = await eve.runs(payout)
        await refused(eve.get_run(payout, child.id).restart(), "forbidden", "needs the scope pay")
        await refused(eve.conversation(vault, "c").run_turn("Hi"), "forbidden", "needs the scope pay")
        await refused(eve.conversation(vault, "c").add_messages([{"role": "user", "content": "Hi"}]), "forbidden")
        assert (await sim.client("ana").conversation(vault).run_turn("Hi")).output == "Open."
