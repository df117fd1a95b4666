"""A conversation's page, and their list, in Chromium."""

import html
import re

import pytest
from playwright.async_api import expect

from apps.branch import Branch
from console.conftest import PHONE, button, filter_by, link, total
from console.test_runs import PNG
from perdure import File
from perdure_console.web.markdown import to_html
from rig.messages_api import Reply, files, text
from rig.model_server import Error
from rig.processes import perdure
from rig.waiting import Gate, reaches, until

MARKDOWN = """# Findings

| Item | Cost |
|---|--:|
| **lamp** | 5 |

![pixel](http://127.0.0.1:1/p.png) [run](javascript:alert(1)) [in](/sign-in?token=x) <b>bold</b> &#x202e;

"""


@pytest.fixture
def business():
    return Branch()


async def test_a_long_answer_reads_as_markdown_to_its_end_and_loads_nothing(console, visit, api):
    answer = f"{MARKDOWN}{'All is well. ' * 2_000}The end."
    api.script(Reply([text(answer)]), Reply([text(f"{'More. ' * 20_000}The very end.")]))
    await (await console.rig.client.start("essay", ["claude", "Report"], id="e")).result()
    page, requests = await visit("ana", "/runs/essay/e"), []
    page.on("request", lambda it: requests.append(it.url))
    await expect(page.locator("#output .prose")).to_contain_text("The end.")
    await page.get_by_text("write", exact=True).click()
    await link(page, "The conversation with claude").click()

    reply = page.locator(".assistant .prose")
    await expect(reply.locator("h3")).to_have_text("Findings")
    await expect(reply.locator("td.right")).to_have_text("5")
    await expect(reply).to_contain_text(re.compile(r"<b>bold</b> \\u202e.*The end\.", re.S))
    assert await reply.locator("[href]").evaluate_all("all => all.map(it => it.href)") == ["http://127.0.0.1:1/p.png"]
    assert await reply.locator("img, b").count() == 0 and all(it.startswith(console.url) for it in requests)

    await console.rig.client.conversation("claude", "long").run_turn("More")
    await page.goto("/conversations/claude/long")
    await link(page, "Read it all").click()
    await link(page, "Last").click()
    await expect(page.locator(".prose")).to_contain_text("The very end.")


@pytest.mark.parametrize(
    "words",
    [f"[a]: http://x/{'a' * 2_500}\n\n{'[a] ' * 600}", f"{'|a' * 250}\n{'|-' * 250}\n" + "b\n" * 260],
    ids=["references", "table"],
)
def test_no_markdown_grows_beyond_measure(words):
    assert len(to_html(words)) < 5 * len(words)


async def test_the_view_follows_a_reply_and_all_that_befalls_a_turn_leaves_a_mark(console, visit, api):
    gate = Gate()
    long = Reply([text("line\n" * 200)], midway=gate.wait)
    api.script(Error(500, "api_error"), long, Error(401, "authentication_error"))
    page = await visit("ana", "/conversations/claude/c", **PHONE)
    message = page.get_by_label("Message", exact=True)
    await message.fill("First")
    await button(page, "Send").click()

    await expect(page.locator(".mark").first).to_contain_text("The model failed, and is tried again")
    await expect(page.locator("[data-draft]")).to_contain_text("line line line")
    await until(lambda: page.evaluate("scrollY > 100 && scrollY + innerHeight > document.body.scrollHeight - 5"))
    await expect(button(page, "Stop this turn")).to_be_in_viewport()
    await message.fill("Second")
    await message.press("Enter")
    await expect(page.locator(".message.queued")).to_contain_text("Second")
    await button(page, "Stop this turn").click()

    await expect(page.locator(".mark", has_text="The turn was stopped")).to_contain_text("cancelled by ana")
    await expect(page.locator(".mark", has_text="The turn failed")).to_contain_text("Second")
    await expect(page.locator(".message.queued, [data-draft]")).to_have_count(0)


async def test_a_file_is_attached_and_can_be_got_back(console, visit, api):
    api.script(Reply([text("A dent.")]))
    page = await visit("ana", "/conversations/claude/c")
    await page.get_by_label("Message", exact=True).fill("Look")
    await page.get_by_label("Attach").set_input_files({"name": "a.txt", "mimeType": "text/plain", "buffer": b"words"})
    await button(page, "Send").click()
    await expect(page.get_by_role("alert")).to_contain_text("a File is one of")
    await page.get_by_label("Attach").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": PNG})
    await button(page, "Send").click()

    await expect(page.locator(".assistant")).to_contain_text("A dent.")
    await expect(page.locator(".user").last).to_contain_text("Look")
    source = await page.locator(".user img").get_attribute("src")
    assert (await console.http("ana").get(source)).content == PNG and len(list(files(api.requests[0]))) == 1
    assert (await console.http("max").get(source)).status_code == 403


async def test_a_pdf_is_a_download_under_its_own_name(console):
    await console.rig.client.conversation("clerk", "c").run_turn(["Read", File(b"%PDF-1.4", name='Zo\u00eb "1"')])
    ana = console.http("ana")

    address = re.search(r'class="file" href="([^"]+)"', (await ana.get("/conversations/clerk/c")).text)[1]
    file = await ana.get(html.unescape(address))

    assert file.content == b"%PDF-1.4"
    assert file.headers["content-disposition"] == "attachment; filename*=UTF-8''Zo%C3%AB%20%221%22.pdf"


async def test_conversations_are_found_by_their_words_and_a_long_one_is_paged(console, visit):
    ana = console.rig.client
    long = ana.conversation("clerk", "long")
    first = await long.run_turn("About my bicycle", "submit")
    await first.result()
    for number in range(55):
        await ana.conversation("clerk").add_messages([{"role": "user", "content": f"Hello {number}"}])
    await long.add_messages([{"role": "user", "content": f"Note {it}."} for it in range(150)])
    await long.run_turn("And my Straße")
    page = await visit("ana", "/conversations")

    await expect(total(page)).to_have_text(re.compile("1.50 of 56 conversations"))
    await expect(page.locator("tbody tr").first).to_contain_text(re.compile("About my bicycle.*Done.", re.S))
    await filter_by(page, Search="strasse")
    await link(page, "About my bicycle").click()
    seen = []
    for earlier in ("94 earlier messages", "34 earlier messages", None):
        seen = await page.locator(".message > :last-child").all_inner_texts() + seen
        if earlier:
            async with page.expect_navigation():
                await link(page, earlier).click()
    assert seen == [it.text for it in await long.history()]
    await page.goto(f"/conversations/clerk/long?turn={first.id}")
    await expect(page.locator(":target")).to_contain_text("About my bicycle")


async def test_neither_new_messages_nor_an_outage_take_away_what_is_read_or_typed(console, visit):
    chat = console.rig.client.conversation("clerk", "c")
    first = await chat.run_turn("About my bicycle", "submit")
    await first.result()
    await chat.add_messages([{"role": "user", "content": f"Note {it}."} for it in range(57)])
    page = await visit("ana", f"/conversations/clerk/c?turn={first.id}")
    await page.get_by_label("Message", exact=True).fill("half a thought")

    await chat.run_turn("One more")
    await expect(page.locator(".message")).to_have_count(61)
    await console.rig.stop("agent")
    await button(page, "Send").click()
    await expect(page.get_by_role("alert")).to_contain_text("agent service")
    await console.rig.start("agent")
    await button(page, "Send").click()

    await expect(page.locator(".user").last).to_contain_text("half a thought")
    await expect(page.get_by_label("Message", exact=True)).to_have_value("")
    await expect(page.locator(".message").first).to_contain_text("About my bicycle")


async def test_what_is_erased_leaves_an_open_page_and_an_open_inbox_goes_on(console, visit):
    rig, chat = console.rig, console.rig.client.conversation("clerk", "c")
    max = await visit("max")
    turn = await chat.run_turn("!pay 2000", "submit")
    ana = await visit("ana", "/conversations/clerk/c")
    await expect(max.locator("article")).to_contain_text("Pay 2000")
    await turn.cancel()
    await reaches(turn, "aborted")
    await rig.bare.drained()
    env = {"PERDURE_NATS_URL": rig.url, "PERDURE_NAMESPACE": rig.namespace}

    erased = await perdure("audit", "erase", "--conversation", "clerk/c", "--reason", "asked", "--yes", env=env)
    await rig.client.start("review", {"n": "later"})

    assert erased.status == 0, erased
    await expect(ana.locator("main")).to_contain_text("was erased")
    await expect(max.locator("article")).to_have_text([re.compile("later")])
    await expect(max.locator("#stopped")).to_be_hidden()
