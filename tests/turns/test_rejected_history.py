"""No reply, error or old message leaves a conversation unable to go on."""

import pytest

from perdure import Agent, File, ModelError, Retry
from perdure.testing import ScriptedModel
from perdure_shared import limits
from rig.messages_api import Error, Reply, blocks, citing_a_document, files, results, said, text, use
from rig.waiting import Gate, reaches, refused
from turns.conftest import PDF, PNG, chat_with, linked, user

URL = "https://files.example/signed?until=noon"
WITHHELD = "(Left out, because the provider would not take it.)"
UNNAMED = Error(400, "invalid_request_error", "The request was not accepted.")


def kinds_of_files(request):
    return [block["source"]["type"] for _, block in files(request)]


def looking(result="seen", **options):
    agent = Agent("a", **options)
    agent.tool(name="look")(lambda: result)
    return agent


@pytest.mark.parametrize(
    "expiring", [linked(URL), {"type": "document", "source": {"type": "file", "file_id": "file_01"}}], ids=["url", "id"]
)
async def test_a_file_that_has_expired_is_withheld_and_the_turn_goes_on(rig, api, replayed, expiring):
    chat = await chat_with(rig, Agent("a"))
    await chat.run_turn(user("Look.", PNG, expiring))
    api.expired = {URL, "file_01"}

    assert (await chat.run_turn("And now?")).output == "Hello."
    await rig.deploy(Agent("a"))
    await chat.run_turn("Still there?")

    assert len(api.rejections) == 1 and kinds_of_files(api.requests[-1]) == ["base64"]
    assert said(api.requests[-1]) == ["Look.", WITHHELD, "Hello.", "And now?", "Hello.", "Still there?"]
    assert [it["named"] for it in await rig.bare.events(type="withheld")] == [[[0, 2]]]
    assert (await chat.history())[0].content[2] == expiring
    assert [it.exact for it in await replayed()] == [True] * 4


async def test_a_bad_file_in_a_tools_result_is_withheld_and_the_rest_of_it_is_shown(rig, api):
    chat = await chat_with(rig, looking(["Two scans.", File(b"torn", "image/png"), PDF]))
    api.script(use("look"), "One is torn.")

    assert (await chat.run_turn("Go")).output == "One is torn."
    assert [part.get("text", part["type"]) for part in results(api.requests[-1])[0]] == [
        "Two scans.",
        WITHHELD,
        "document",
    ]


async def test_a_bad_file_in_the_input_fails_its_own_turn_at_once_and_harms_no_other_message(rig, api):
    chat = await chat_with(rig, Agent("a"))
    await chat.add_messages(user(PNG))
    api.expired = {URL}

    await refused(chat.run_turn(user("What is this?", linked(URL))), "invalid_request", "file cannot be used")
    await chat.run_turn("Never mind.")

    assert len(api.requests) == 2
    assert (said(api.requests[-1]), kinds_of_files(api.requests[-1])) == (["Never mind."], ["base64"])


async def test_a_link_in_the_input_that_expires_in_mid_turn_is_withheld_too(rig, api):
    agent = Agent("a")
    agent.tool(name="wait")(lambda: api.expired.add(URL))
    api.script(use("wait"), "Done.")

    assert (await (await chat_with(rig, agent)).run_turn(user("Pay this.", linked(URL)))).output == "Done."


async def test_thinking_whose_signature_fails_is_left_out_and_later_thinking_goes_back(rig, api):
    chat = await chat_with(rig, Agent("a"))
    await chat.run_turn(["One", PNG])
    api.signing_key = "second"

    await chat.run_turn("Two")
    await chat.run_turn("Three")

    assert len(api.rejections) == 1 and kinds_of_files(api.requests[-1]) == ["base64"]
    assert blocks(api.requests[-1], "thinking") == api.replies[1][:1]


async def test_citations_go_with_the_document_that_they_name(rig, api):
    chat = await chat_with(rig, Agent("a"))
    api.script(citing_a_document("It says so."), "Fine.")
    await chat.run_turn(user({"type": "document", "source": {"type": "url", "url": URL}}))
    api.expired = {URL}

    await chat.run_turn("Again?")

    assert blocks(api.requests[-1], "text")[1] == text("It says so.")


async def test_an_id_that_the_provider_would_refuse_is_refused_at_the_door(rig, api):
    call = {"type": "tool_use", "id": "functions.look:0", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": "seen"}
    chat = await chat_with(rig, Agent("a"))

    await refused(chat.add_messages([{"role": "assistant", "content": [call]}, *user(result)]), "invalid", "look:0")


async def test_such_an_id_that_is_in_the_history_already_gets_a_stand_in(rig, api, monkeypatch):
    monkeypatch.setattr("perdure_agent.conversation.decisions.check_messages", lambda *given: None)
    call = {"type": "tool_use", "id": "functions.look:0", "name": "functions.look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": "seen"}
    chat = await chat_with(rig, Agent("a"))
    await chat.add_messages([{"role": "assistant", "content": [call]}, *user(result)] * 2)

    await chat.run_turn("Go")

    assert results(api.requests[0]) == ["seen", "seen"]


@pytest.mark.parametrize(
    ("is_spoilt", "files_left", "calls_left"),
    [
        (lambda it: blocks(it, "thinking"), ["base64", "url"], 1),
        (lambda it: "url" in kinds_of_files(it), ["base64"], 1),
        (lambda it: "base64" in kinds_of_files(it), [], 1),
        (lambda it: blocks(it, "tool_use"), ["base64", "url"], 0),
        (lambda it: "Added." in said(it), ["base64", "url"], 1),
        (lambda it: blocks(it, "tool_use") or kinds_of_files(it), [], 0),
    ],
    ids=["thinking", "link", "file", "call", "new message", "several"],
)
async def test_when_the_provider_names_nothing_trials_find_the_least_that_must_go(
    rig, api, replayed, is_spoilt, files_left, calls_left
):
    chat = await chat_with(rig, looking())
    api.script(use("look"), "Seen.")
    await chat.run_turn(user("One", PNG, linked(URL)))
    await chat.add_messages(user("Added."))
    api.respond = lambda request: UNNAMED if is_spoilt(request) else "Fine."

    assert (await chat.run_turn("Two")).output == "Fine."

    last = api.requests[-1]
    assert (kinds_of_files(last), len(results(last)), said(last)[0], said(last)[-1]) == (
        files_left,
        calls_left,
        "One",
        "Two",
    )
    assert all(it.exact for it in await replayed())


async def test_trials_that_do_not_help_are_undone_and_only_the_input_is_withdrawn(rig, api):
    chat = await chat_with(rig, looking())
    api.script(use("look"), "Seen.")
    await chat.run_turn(["One", PNG])
    api.respond = lambda request: UNNAMED if "Poison" in said(request) else "Fine."

    await refused(chat.run_turn("Poison"), "invalid_request")
    await chat.run_turn("Three")

    last = api.requests[-1]
    assert (said(last), kinds_of_files(last), len(blocks(last, "thinking"))) == (
        ["One", "Seen.", "Three"],
        ["base64"],
        2,
    )


async def test_a_cancel_undoes_the_trial_that_was_under_way(rig, api):
    chat, gate = await chat_with(rig, Agent("a")), Gate()
    api.script("Seen.", UNNAMED, UNNAMED, Reply([text("Slow")], midway=gate.wait), "Fine.")
    await chat.run_turn(["One", PNG])
    second = await chat.run_turn("Two", "submit")
    await gate.reached()
    assert not kinds_of_files(api.requests[-1])

    await second.cancel()
    await chat.run_turn("Three")

    assert kinds_of_files(api.requests[-1]) == ["base64"]


async def test_old_words_that_are_no_longer_taken_are_left_out_once_two_turns_have_failed(rig, api):
    chat = await chat_with(rig, Agent("a"))
    await chat.run_turn("Old")
    api.respond = lambda request: UNNAMED if "Old" in said(request) else "Fine."

    await refused(chat.run_turn("Two"), "invalid_request")

    assert (await chat.run_turn("Three")).output == "Fine."
    assert [it.shown_to_model for it in await chat.history()] == [False, False, False, True, True]


async def test_the_trials_of_one_step_are_bounded(rig, api):
    chat = await chat_with(rig, Agent("a"))
    await chat.run_turn(user(*[linked(f"{URL}{number}") for number in range(30)]))

    def names_one_at_a_time(request):
        first = next((path for path, _ in files(request)), None)
        return "Fine." if first is None else Error(400, "invalid_request_error", f"{first}.image.source: bad")

    api.respond = names_one_at_a_time

    assert (await chat.run_turn("Two")).output == "Fine."
    assert len(api.requests) == 1 + limits.NAMED_REJECTIONS + 2


async def test_a_model_of_ones_own_gets_the_same_help(rig):
    def script(request):
        has_image = any(block["type"] == "image" for it in request.messages for block in it["content"])
        return ModelError("no images", code="invalid_request") if has_image else "Fine."

    chat = await chat_with(rig, Agent("a", model=ScriptedModel(script)))
    await chat.add_messages(user(PNG))

    assert (await chat.run_turn("Go")).output == "Fine."


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (Error(429, "rate_limit_error", headers={"x-should-retry": "false"}), "billing"),
        (Error(429, "rate_limit_error", details={"error_code": "enforced_spend_limit_reached"}), "billing"),
        (Error(400, "invalid_request_error", details={"error_code": "contract_spend_limit_reached"}), "billing"),
        (Error(400, "invalid_request_error", "You have reached your specified workspace API usage limits."), "billing"),
        (Error(400, "invalid_request_error", "Your credit balance is too low to access the API."), "billing"),
        (Error(400, "invalid_request_error", "max_tokens: 16000 > 8192, the most for this model"), "invalid_request"),
        (Error(400, "invalid_request_error", details={"error_code": "inference_geo_required"}), "invalid_request"),
    ],
)
async def test_an_error_that_is_not_about_the_messages_ends_the_turn_at_once_and_hides_nothing(rig, api, error, code):
    chat = await chat_with(rig, Agent("a", fallback="claude-spare", retry=Retry(retries=2, delay=0.01)))
    api.script("Seen.", error, "Fine.")
    await chat.run_turn(["One", PNG])

    await refused(chat.run_turn("Two"), code)
    await chat.run_turn("Three")

    assert len(api.requests) == 3 and said(api.requests[-1]) == ["One", "Seen.", "Two", "Three"]


@pytest.mark.parametrize("where", ["added", "accepted"])
async def test_an_old_message_that_the_model_refuses_fails_one_turn_and_not_all(rig, api, where):
    chat = await chat_with(rig, Agent("a"))
    await chat.run_turn("Poison" if where == "accepted" else "Harmless")
    await chat.add_messages(user("Poison" if where == "added" else "Harmless"))
    api.respond = lambda request: Reply([], stop="refusal") if "Poison" in said(request) else "Fine."

    await refused(chat.run_turn("Two"), "refusal")

    assert (await chat.run_turn("Three")).output == "Fine."
    assert said(api.requests[-1]) == (["Harmless", "Hello.", "Three"] if where == "added" else ["Three"])


async def test_inputs_that_the_model_refuses_cost_no_history(rig, api):
    chat = await chat_with(rig, Agent("a"))
    await chat.run_turn("One")
    api.respond = lambda request: Reply([], stop="refusal") if "Bad" in said(request) else "Fine."

    for _ in range(3):
        await refused(chat.run_turn("Bad"), "refusal")
    await chat.run_turn("Good")

    assert said(api.requests[-1]) == ["One", "Hello.", "Good"]


async def test_a_file_on_which_the_server_breaks_down_fails_one_turn_and_an_outage_costs_no_file(rig, api):
    chat = await chat_with(rig, Agent("a", retry=Retry(0)))
    await chat.run_turn(["One", PNG])
    api.respond = lambda request: Error(500, "api_error")
    for _ in range(2):
        await refused(chat.run_turn("In an outage"), "provider_error")
    api.script("Back.")
    await chat.run_turn("After it")
    assert kinds_of_files(api.requests[-1]) == ["base64"]
    api.respond = lambda request: Error(500, "api_error") if kinds_of_files(request) else "Fine."

    await refused(chat.run_turn("Two"), "provider_error")

    assert (await chat.run_turn("Three")).output == "Fine."


async def test_an_error_that_passes_costs_nothing(rig, api):
    chat = await chat_with(rig, Agent("a"))
    await chat.add_messages(user("Imported", PNG))
    api.script(UNNAMED, "Fine.")

    await chat.run_turn("Go")

    assert api.requests[0] == api.requests[1]


async def test_a_bad_message_takes_neither_its_neighbours_nor_an_actions_outcome_and_file_with_it(rig, api):
    agent = Agent("a")
    agent.action(name="refund", approval=True)(lambda: ["Paid.", PDF])
    chat = await chat_with(rig, agent)
    api.script(use("refund"), "Meanwhile.")
    parked = await chat.run_turn("Refund", "submit")
    (approval,) = (await reaches(parked, "waiting")).approvals
    await chat.run_turn("Hello?")
    await chat.add_messages([*user("Before"), *user("Poison"), *user("After")])
    api.respond = lambda request: UNNAMED if "Poison" in said(request) else "Fine."

    await (await rig.client_of("max")).approve(approval)

    assert (await parked.result()).output == "Fine."
    *_, before, after, outcome, _ = said(api.requests[-1])
    assert (before, after, "Paid." in outcome, kinds_of_files(api.requests[-1])) == (
        "Before",
        "After",
        True,
        ["base64"],
    )


async def test_an_input_that_does_not_fit_even_after_a_summary_leaves_the_history_as_it_was(rig, api, replayed):
    chat, too_large = await chat_with(rig, Agent("a")), Error(413, "request_too_large")
    api.script("Read.", too_large, "A summary.", too_large, "Fine.")
    await chat.run_turn(["The contract", PDF])
    await chat.add_messages(user(PNG))

    await refused(chat.run_turn("Too much"), "context_overflow")
    await chat.run_turn("And the contract?")

    last = api.requests[-1]
    assert (said(last), len(kinds_of_files(last))) == (["The contract", "Read.", "And the contract?"], 2)
    assert all(it.exact for it in await replayed())
