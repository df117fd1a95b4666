"""The Python examples do what their pages say."""

import asyncio
import json
import re
from datetime import UTC, datetime
from decimal import Decimal
from types import SimpleNamespace

import httpx2
import pytest

from docs.pages import PAGES, examples, fenced, run
from perdure import Agent, App, PromptFailed, Retry, RunFailed, Step, Usage, workflow
from perdure.testing import ScriptedModel, tool_call
from perdure_shared.store import commits
from rig.messages_api import Error, blocks, results, use
from rig.waiting import reaches, until

ORDER = {"id": "A-1", "amount": 5}
TESTED = {
    "python": {
        "README",
        "workflows",
        "embedding",
        "long-lived",
        "people",
        "values",
        "agents",
        "models",
        "actions",
        "identity",
        "tenants",
        "limits",
        "notices",
        "schedules",
        "testing",
        "audit",
        "tutorial",
    },
    "sh": {"README", "actions", "notices", "schedules", "console", "operations", "wire", "audit", "tutorial"},
    "text": {"tutorial"},
    "js": {"embedding"},  # embedding/test_chat.py runs it
    "json": {"architecture", "values"},
}


def test_no_page_has_examples_that_are_not_run():
    found = {(language, page) for page in PAGES for language, _ in fenced(page)}

    assert found == {(language, page) for language, pages in TESTED.items() for page in pages}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings], (target, anchor)


@pytest.fixture
def connected(rig, monkeypatch):
    monkeypatch.setenv("PERDURE_NATS_URL", rig.url)
    monkeypatch.setenv("PERDURE_NAMESPACE", rig.namespace)
    return rig


async def test_readme(connected, api):
    app, client = examples("README")
    example = run(app, client)
    api.script({"title": "Outages", "summary": "Few."})
    await connected.serve(app=example.app)

    main = asyncio.create_task(example.main())
    (request,) = await connected.bare.sees("workflow.report.r-1", "approval_requested")
    await connected.client.approve(request["approval"])

    await main
    assert await connected.client.get_run(example.report, "r-1").result() == example.Draft(
        title="Outages", summary="Few."
    )


async def test_workflows(simulation):
    first, helper, patched = examples("workflows")
    example = run(first, helper)

    @workflow
    async def sell(step: example.Sales) -> example.Order:
        return await step.quote("quote", "a lamp")

    sim = simulation(App(agents=[Agent("pricer", model=ScriptedModel([ORDER]))], workflows=[example.fulfil, sell]))
    client = sim.client()
    assert await (await client.start(sell)).result() == example.Order(**ORDER)
    paid, unpaid, early = [await client.start("fulfil", ORDER) for _ in range(3)]
    await paid.signal("paid")
    assert (await paid.result()).startswith("hold-")

    await sim.restart("workflow", app=App(workflows=[run(first, patched).fulfil]))
    late = await client.start("fulfil", ORDER)
    await early.signal("paid")
    assert (await early.result()).startswith("hold-")
    assert [it.input for it in (await late.status()).approvals] == [ORDER]
    with pytest.raises(RunFailed, match="timed out"):
        await unpaid.result()
    assert (await unpaid.status()).steps[-1].id == "reserve#undo"


async def test_values(rig):
    (code,), (stored,) = examples("values"), examples("values", "json")
    client = await rig.serve(checkout := run(code).checkout)

    assert await (await client.start(checkout, "A-1")).result() is False
    (event,) = await rig.bare.events(type="step_completed")
    assert json.loads(stored).items() <= event.items()


async def test_models(connected, api, chat_api):
    (example,) = examples("models")
    support = run(example.replace("http://localhost:11434", chat_api.url)).support
    support.retry = Retry(0)
    api.script(Error(529, "overloaded_error"))

    assert (await (await connected.serve(support)).conversation(support).run_turn("Hi")).output == "Hello."
    assert (chat_api.requests[0]["model"], chat_api.requests[0]["temperature"]) == ("qwen3", 0.2)


async def test_agents(connected, api, capsys, tmp_path, monkeypatch):
    first, files, streaming, _ = examples("agents")
    example = run(first, files, streaming)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "claim.pdf").write_bytes(b"%PDF-1.7")
    api.script([use("lookup_order", order_id="A-1")], {"shipped": True}, "Good morning.", "A dent.")
    client = await connected.serve(app=example.app)

    await example.main()
    await example.watch(client.conversation("support"))
    await example.read_claim(client.conversation("support"))

    assert blocks(api.requests[-1], "document")[0]["title"] == "claim.pdf"
    assert "shipped" in results(api.requests[1])[0]
    assert re.fullmatch(r"True input_tokens=20 .*\nGood morning\.", capsys.readouterr().out)


async def test_budgets(simulation):
    *_, budget = examples("agents")
    model = ScriptedModel(["Hello."], name="claude-sonnet-5-6", usage=Usage(input_tokens=1_000_000))
    conversation = (
        simulation(App(agents=[Agent("a", model=model, budget=run(budget).budget)])).client().conversation("a")
    )

    await conversation.run_turn("One")
    with pytest.raises(PromptFailed, match="cost budget is spent"):
        await conversation.run_turn("Two")


async def test_actions_and_identity(simulation):
    (actions,), (identity,), paid = examples("actions"), examples("identity"), {}

    async def refund(refund, reference):
        paid[reference] = refund.amount
        raise ConnectionResetError

    bank = SimpleNamespace(refund=refund, find=lambda reference: asyncio.sleep(0, f"paid {paid[reference]}"))
    example = run(actions, identity, bank=bank, shop=SimpleNamespace(total=lambda order: asyncio.sleep(0, 200)))

    def model(request):
        amount = request.messages[0]["content"][0]["text"]
        return (
            request.messages[-1]["content"][0]["content"]
            if request.step
            else tool_call("issue_refund", order_id="A-1", amount=amount)
        )

    example.support.model = ScriptedModel(model)
    sim = simulation(example.app)

    def ask(amount, **options):
        return sim.client("ana").conversation("support").run_turn(amount, **options)

    assert "forbidden" in (await ask("10", metadata={"via": "email"})).output
    submission = await ask("150", mode="submit")
    await sim.client("max").approve((await submission.status()).approvals[0])
    assert "paid 150" in (await submission.result()).output
    assert "more than is left" in (await ask("60")).output
    assert list(paid.values()) == [Decimal(150)]
    first, count = next(iter(paid.values())), len(paid)
    run_of_the_same_key = await sim.client("ana").start("lost_parcel", {"order_id": "A-1", "amount": first})
    assert (await run_of_the_same_key.result(), len(paid)) == (f"paid {first}", count)


async def test_notices(simulation, monkeypatch):
    monkeypatch.setenv("SLACK_WEBHOOK_URL", "http://127.0.0.1:1/hook")
    sending, channels, _ = examples("notices")  # the tests of `ended` run the last
    example = run(sending, channels)
    sim = simulation(App(agents=[Agent("a", model=ScriptedModel([]))], channels=example.app.channels))
    conversation = sim.client().conversation("a")

    await example.dispute(conversation)
    await example.dispute(conversation)

    assert [it.text for it in sim.notices] == ["A-2 is disputed"]
    assert [it.shown_to_model for it in await conversation.history()] == [True]


async def test_schedules(simulation):
    schedules, at_run_time = examples("schedules")

    @workflow
    async def digest(step: Step, params: dict) -> int:
        return params["days"]

    agent = Agent("support", model=ScriptedModel(["None."]))
    app = App(agents=[agent], workflows=[digest], schedules=run(schedules).app.schedules.values())
    sim = simulation(app, start=datetime(2026, 7, 1, 7, 50, tzinfo=UTC))

    await sim.advance("26 min")

    assert [it.status for it in await sim.client().runs()] == ["completed"]
    assert [it.conversation for it in await sim.client().submissions()] == ["triage"] * 2

    example, client = run(schedules, at_run_time), sim.client()
    await example.subscribe(client, "acme")
    assert (await client.schedule("digest-acme").status()).next == datetime(2026, 7, 2, 7, tzinfo=UTC)
    await example.unsubscribe(client, "acme")
    assert len(await client.schedules()) == 2


async def test_long_lived(simulation):
    async def index(document, edits):
        await asyncio.sleep(5)
        indexed.append((document, edits))

    indexed = []
    entity, debounce = examples("long-lived")
    example = run(entity, debounce, index=index)
    sim = simulation(App(workflows=[example.policy, example.reindex]))
    client = sim.client()

    for number in (*range(105), 3):
        await example.on_payment(client, f"payment {number}", 10)
    status = await client.get_run(example.policy, "p-7").status()
    assert (status.state, status.generation) == ({"balance": 1_050}, 2)

    for edit, pause in (("a", 10), ("b", 32), ("while it indexes", 60)):
        await example.on_edit(client, "d-1", edit)
        await sim.advance(pause)
    assert indexed == [("d-1", ["a", "b"]), ("d-1", ["while it indexes"])]


async def test_people(connected, api):
    """Through the real SDK, whose server holds the history to its rules while the turn gives way to another."""
    app, helping = examples("people")
    example = run(app, helping)
    api.script([use("ask_user", question="Which car?")], "Hello.", [use("pay", claim="C-1", amount=5000)], "Paid.")
    ana = await connected.serve(app=example.app)
    conversation = ana.conversation("clerk")
    turn = await conversation.run_turn("My car was hit", "submit")
    await reaches(turn, "waiting")
    assert (await conversation.run_turn("Are you there?")).output == "Hello."

    await example.help_out(ana, turn)
    for name, changes in (("max", {"amount": 4000}), ("eve", None)):
        (approval,) = await until(lambda: approvals_of(turn))
        await (await connected.client_of(name)).approve(approval, changes=changes)

    assert [it.output for it in (await turn.result()).actions] == ["paid 4000"]
    assert "B-1" in str(api.requests[2]) and "max changed the input" in str(api.requests[3])


async def approvals_of(handle):
    return (await handle.status()).approvals


async def test_testing(simulation):
    plain, scripted, crashing = examples("testing")
    example, looked_up = run(plain, scripted, crashing), []
    agent = Agent("a", model=example.model)
    agent.tool(name="lookup_order")(lambda order_id: looked_up.append(order_id))

    await example.test_it_is_published_after_the_embargo(simulation)
    await example.test_it_is_published_whatever_crashes()
    answer = await simulation(App(agents=[agent])).client().conversation(agent).run_turn("A-1")
    assert (answer.output, looked_up) == ("It has shipped.", ["A-1"])


def test_architecture():
    (commit,) = examples("architecture", "json")

    assert commits.decode(commit.encode()).events == [{"type": "step_started", "step": "store", "kind": "do"}]


async def test_tenants(simulation):
    async def pay(**payment):
        payments.append(payment)
        return payment["account"]

    payments = []
    (code,) = examples("tenants")
    sim = simulation(run(code, bank=SimpleNamespace(pay=pay)).app)

    runs = [await sim.client(who).start("settle", "C-1", id="C-1") for who in ("ana", "bob")]

    assert [await it.result() for it in runs] == ["acme", "globex"]
    assert len({it["reference"] for it in payments}) == 2


async def test_limits(simulation):
    async def post(invoice: str) -> str:
        await asyncio.sleep(60)
        return invoice

    (code,) = examples("limits")
    page = run(code, post=post, tenant_of=lambda name: name)
    page.clerk.model = ScriptedModel([])
    sim = simulation(page.app)

    runs = [await sim.client(who).start("import_invoice", "I") for who in ("acme", "acme", "acme", "globex")]

    assert [(await it.status()).status for it in runs] == ["running", "running", "queued", "running"]
    assert [await it.result() for it in runs] == ["I"] * 4


async def test_embedding(connected, api, monkeypatch):
    crm = httpx2.MockTransport(lambda request: httpx2.Response(200, json={"name": f"Dana {request.url.path[-1]}"}))
    lifespan, sync, chat = examples("embedding")
    lifespan = lifespan.replace('crm.example")', 'crm.example", transport=crm_server)')
    example = run(lifespan, sync, chat, crm_server=crm, signed_in_user=lambda: "bob")
    example.app.agents["support"] = Agent("support")
    example.api.state.client = await connected.serve(app=example.app)

    assert await asyncio.to_thread(example.view, "bob", 7) == "Dear Dana 7"
    example.client.close()
    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(example.api), base_url="http://shop") as http:
        message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "Hi"}]}
        assert "lo." in (await http.post("/api/chat", json={"id": "c", "messages": [message]})).text
        assert "Hello." in (await http.get("/api/chat/c/stream")).text
        assert [it["role"] for it in (await http.get("/api/chat/c")).json()] == ["user", "assistant"]
