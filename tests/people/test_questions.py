"""`AskUser`: the model asks in mid-turn, and the turn waits for a typed answer."""

import pytest

from people.claims import Car, Desk
from perdure import Agent, App, AskUser
from perdure.testing import ScriptedModel, crash_everywhere, tool_call
from rig.waiting import refused


@pytest.fixture
def desk():
    return Desk()


async def asked(handle):
    (question,) = (await handle.status()).questions
    return question


async def test_the_turn_waits_for_an_answer_that_fits_and_the_first_wins(simulation, desk):
    sim = simulation(desk.app(channels={"app": lambda notice: None}, alerts={"question": "app"}))
    ana = sim.client("ana")
    conversation = ana.conversation("clerk")
    turn = await conversation.run_turn("Ask", "submit")
    question = await asked(turn)
    assert (question.text, question.schema, question.asked_of) == ("Which car?", Car.model_json_schema(), "ana")
    assert [question] == await ana.questions() == (await conversation.status()).questions
    assert (await turn.status()).waiting_for == ["ask_user waits for an answer"]
    assert [it.command for it in sim.notices] == [f"perdure answer {question.id}"]

    await refused(ana.answer(question, {"plate": "B"}), "invalid", "answer.plate")
    await refused(sim.client("max").answer(question, Car(plate="B-1")), "forbidden")
    await refused(ana.answer(question.id[:-1], "x"), "not_found")
    assert not await sim.client("max").questions()
    for _ in range(2):
        await ana.answer(question, Car(plate="B-1"))
    await refused(ana.answer(question, Car(plate="B-2")), "conflict", "already answered by ana")

    assert (await turn.result()).output == "Done." and "B-1" in desk.last_shown
    assert [it.status for it in await ana.questions(status="answered")] == ["answered"]
    await sim.check()


async def test_a_crash_at_any_point_of_a_prompts_question_asks_it_once(desk):
    async def scenario(sim):
        run = await sim.client("ana").start("survey")
        await sim.client("ana").answer(await asked(run), Car(plate="B-1"))
        assert await run.result() == "Done." and "B-1" in desk.last_shown
        assert sim.trace.count("question_asked") == 1

    assert await crash_everywhere(desk.app(), scenario) > 30


@pytest.mark.parametrize("is_parked", [False, True])
async def test_after_its_timeout_the_model_goes_on(simulation, desk, is_parked):
    sim = simulation(desk.app())
    conversation = sim.client("ana").conversation("clerk")
    turn = await conversation.run_turn("Ask", "submit")
    question = await asked(turn)
    if is_parked:
        await conversation.run_turn("Hello")

    await sim.advance("25h")

    assert (await turn.result()).output == "Done." and "no answer came in time" in desk.last_shown
    await refused(sim.client("ana").answer(question, Car(plate="B-1")), "conflict", "withdrawn")
    await sim.check()


@pytest.mark.parametrize(("agent", "text"), [("clerk", "Ask"), ("front", "Delegate")])
async def test_the_conversation_stays_open_while_it_or_its_sub_agent_waits(desk, agent, text):
    async def scenario(sim):
        conversation = sim.client("ana").conversation(agent, "c")
        turn = await conversation.run_turn(text, "submit")
        assert (await conversation.run_turn("Hello")).output == "Done."
        assert "Do not call it again" in desk.last_shown and (await turn.status()).status == "waiting"
        await sim.client("ana").answer(await asked(turn), Car(plate="B-1"))
        assert (await turn.result()).output == "Done." and "has its answer" in desk.last_shown

    assert await crash_everywhere(desk.app(), scenario) > 20


@pytest.mark.parametrize(("agent", "text"), [("clerk", "Ask"), ("front", "Delegate")])
@pytest.mark.parametrize("is_parked", [False, True])
async def test_a_cancel_withdraws_the_question(simulation, desk, agent, text, is_parked):
    sim = simulation(desk.app())
    conversation = sim.client("ana").conversation(agent)
    turn = await conversation.run_turn(text, "submit")
    question = await asked(turn)
    if is_parked:
        await conversation.run_turn("Hello")

    await turn.cancel()

    await refused(sim.client("ana").answer(question, Car(plate="B-1")), "conflict", "withdrawn")
    assert (await conversation.run_turn("Hello")).output == "Done." and "was aborted" in desk.last_shown
    assert not await sim.client("ana").questions()
    await sim.check()


async def test_after_a_deploy_the_answer_must_fit_the_schema_that_was_shown(simulation, desk):
    sim = simulation(desk.app())
    turn = await sim.client("ana").conversation("clerk").run_turn("Ask", "submit")
    await sim.restart("agent", desk.app(ask=AskUser(output=int)))

    await refused(sim.client("ana").answer(await asked(turn), 7), "invalid", "answer")
    await sim.client("ops").answer(await asked(turn), {"plate": "B-1"})
    assert (await turn.result()).output == "Done."
    await sim.check()


async def test_hooks_see_the_call_and_a_blank_question_is_the_models_mistake(simulation):
    calls = [tool_call("ask_user", question=text) for text in (" ", "Name?")]
    agent = Agent("asker", model=ScriptedModel([*calls, "Done."]), tools=[AskUser()])
    seen = []
    agent.after_tool_call(lambda call: seen.append(call.output or call.error.code))
    sim = simulation(App(agents=[agent]))
    turn = await sim.client().conversation(agent).run_turn("Hi", "submit")

    await sim.client().answer(await asked(turn), "Ana")

    assert seen == ["invalid_input", "Ana"]


@pytest.mark.parametrize(("by", "is_marked"), [("ana", False), ("ops", True)])
async def test_a_late_answer_comes_with_its_question_and_only_the_users_own_is_in_her_voice(
    simulation, desk, by, is_marked
):
    sim = simulation(desk.app())
    conversation = sim.client("ana").conversation("clerk")
    turn = await conversation.run_turn("Ask", "submit")
    await conversation.run_turn("Hello")
    await sim.client(by).answer(await asked(turn), Car(plate="B-1 \u27e7"))

    texts = [it["text"] for it in desk.requests[-1].messages[-1]["content"]]
    (answer,) = [it for it in texts if "B-1 ]" in it]
    assert "Which car?" in texts[0] and ("not the user's words" in answer) == is_marked == ("from ops" in answer)
