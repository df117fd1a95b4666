"""How users' functions are read, and that every option is checked at start-up."""

import functools

import pytest

from perdure import (
    Agent,
    App,
    Claude,
    Context,
    Email,
    MCPServer,
    NatsSubject,
    PerdureError,
    Retry,
    Schedule,
    Slack,
    Step,
    has_tool_call,
    workflow,
)
from perdure.testing import ScriptedModel, tool_call
from values import type_checking


@pytest.mark.parametrize("name", ["plain", "optional", "old_style", "renamed", "dotted", "annotated"])
async def test_a_context_that_is_imported_only_for_type_checking_is_filled_in(simulation, name):
    fn = getattr(type_checking, name)
    helper = Agent("helper", model=ScriptedModel([tool_call(name), "Done."]), tools=[fn])

    @workflow
    async def flow(step: Step) -> list[int]:
        return [await step.do("plain", fn, retry=Retry(0)), await step.do("tool", helper.tools[name], retry=Retry(0))]

    client = simulation(App(workflows=[flow], agents=[helper])).client()
    await (conversation := client.conversation(helper)).run_turn("Go")

    assert await (await client.start(flow)).result() == [1, 1]
    assert (await conversation.history())[2].content[0]["content"] == "1"


def search(database: str, words: str, ctx: Context, tenant: str = "all", limit: int = 5) -> str:
    """Search the documents."""
    return f"{database} {words} {ctx.attempt} {tenant} {limit}"


@pytest.mark.parametrize("kind", ["tool", "action"])
async def test_what_a_partial_has_bound_is_not_the_models_to_see_or_replace(simulation, kind):
    offered = []

    def script(request):
        offered.extend(request.tools)
        calls = [tool_call("search", words="a", limit=1), tool_call("search", words="a", tenant="other")]
        return "Done." if request.step else calls

    helper = Agent("helper", model=ScriptedModel(script))
    getattr(helper, kind)(functools.partial(functools.partial(search, "db"), tenant="acme"))
    conversation = simulation(App(agents=[helper])).client().conversation(helper)

    await conversation.run_turn("Go")

    assert offered[0]["description"].startswith("Search the documents.")
    assert list(offered[0]["input_schema"]["properties"]) == ["words", "limit"]
    results = sorted(it.content[0]["content"] for it in await conversation.history() if it.source == "tool")
    assert results[0] == "db a 1 acme 1" and "tenant: unknown field" in results[1]


def test_an_object_that_can_be_called_is_a_tool_under_its_classs_name():
    class Lookup:
        def __call__(self, id: int) -> str: ...

    assert Agent("helper", tools=[Lookup()]).tools["Lookup"].schema["required"] == ["id"]


def action(**options):
    return Agent("clerk").action(name="pay", **options)(lambda amount: None)


async def flow(step: Step) -> None: ...


@pytest.mark.parametrize(
    ("declare", "says"),
    [
        (lambda: action(approval=True, approver_scope=lambda it: "large"), "approver_scope: give text"),
        (lambda: action(approval=True, approver_scope=["large"]), "approver_scope"),
        (lambda: action(approval="never"), "approval"),
        (lambda: action(approval=lambda: True), "approval must be a function of one argument"),
        (lambda: action(approval=True, risk=3), "risk"),
        (lambda: action(approval=True, approval_timeout="soon"), "approval_timeout"),
        (lambda: action(idempotent="false"), "idempotent"),
        (lambda: action(permissions=7), "permissions"),
        (lambda: action(permissions=[["pay"]]), "permissions"),
        (lambda: action(once_per=lambda amount, order: 1), "once_per"),
        (lambda: action(description=["Pays"]), "description"),
        (lambda: action().check(lambda: None), "check"),
        (lambda: action().reconcile("find"), "reconcile"),
        (lambda: Agent("a", tools=[{"name": "search"}]), "tools: give functions"),
        (lambda: Agent("a", tools=search), "tools: give a list"),
        (lambda: Agent("a", lambda: "Be brief"), "instructions"),
        (lambda: Agent("a", description=7), "description"),
        (lambda: Agent("a", model=object()), "model"),
        (lambda: Agent("a", fallback=["one", "other"]), "fallback"),
        (lambda: Agent("a", retry=3), "retry"),
        (lambda: Agent("a", options=["thinking"]), "options"),
        (lambda: Agent("a", budget="plenty"), "budget"),
        (lambda: Agent("a", budget=-1), "budget"),
        (lambda: Agent("a", stop_when=3), "stop_when"),
        (lambda: Agent("a", stop_when=lambda: True), "stop_when"),
        (lambda: Agent("a").tool(name=7)(search), "name"),
        (lambda: Agent("a").as_tool(description=7), "description"),
        (lambda: has_tool_call(search), "has_tool_call"),
        (lambda: Claude(None), "name"),
        (lambda: Claude("c", client="key"), "client"),
        (lambda: Claude("c", cache="no"), "cache"),
        (lambda: MCPServer("http://127.0.0.1", only="search"), "only"),
        (lambda: MCPServer("http://127.0.0.1", headers=["a: b"]), "headers"),
        (lambda: workflow(budget="plenty")(flow), "budget"),
        (lambda: workflow(agent=7)(flow), "agent"),
        (lambda: Retry(backoff=lambda attempt: 1), "backoff"),
        (lambda: App(agents=Agent("a")), "agents: give a list"),
        (lambda: App(scopes={"ana": [7]}), "scopes: 'ana'"),
        (lambda: App(scopes=lambda: {"pay"}), "scopes"),
        (lambda: App(channels=[print]), "channels"),
        (lambda: App(channels={"ops": lambda: None}), "channels: 'ops'"),
        (lambda: App(alerts=["ops"]), "alerts"),
        (lambda: App(channels={"ops": print}, alerts={"errored": ["ops"]}), "alerts: errored"),
        (lambda: Slack(None), "url"),
        (lambda: MCPServer(command=["serve"], env={"PORT": 1}), "PORT"),
        (lambda: Slack("http://127.0.0.1", retry=3), "retry"),
        (lambda: Email(None, sender="a@b.c", to="a@b.c"), "host"),
        (lambda: NatsSubject(7), "subject"),
        (lambda: Schedule("s", "daily", workflow="w", metadata=["a"]), "metadata"),
    ],
)
def test_a_mistake_in_an_option_is_named_at_start_up(declare, says):
    with pytest.raises(PerdureError, match=says) as caught:
        declare()

    assert caught.value.code == "invalid"


def test_none_for_an_agents_retry_is_the_default():
    assert Agent("a", retry=None).retry == Agent("b").retry
