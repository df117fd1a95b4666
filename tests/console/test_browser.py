"""The pages, in Chromium."""

import pytest
from playwright.async_api import expect

from console.conftest import HOSTILE, PHONE, button, link
from rig.messages_api import Reply, text
from rig.waiting import Gate, until


async def test_a_refund_appears_is_approved_on_a_phone_and_is_paid_once(console, visit):
    max, mia = await visit("max", **PHONE), await visit("mia")
    await expect(max.get_by_text("Nothing needs you")).to_be_visible()
    turn, approval = await console.ask_for(250)
    without_script = await visit("mia", f"/approvals/{approval.id}", java_script_enabled=False)

    await expect(max.get_by_label("The exact input")).to_have_text("Order id A-2 Amount 250")
    await expect(max.locator("article")).to_contain_text("Asked by ana")
    await max.get_by_text("What led here").click()
    await expect(max.get_by_text("Refund 250 for A-2")).to_be_visible()
    await expect(button(mia, "Approve")).to_be_visible()
    from_a_notice = await mia.context.new_page()
    await from_a_notice.goto(f"/approvals/{approval.id}")
    await button(max, "Reject").click()  # the browser asks for a reason
    await button(max, "Approve").click()

    await expect(max.get_by_text("Approved by you")).to_be_visible()
    for page in (mia, from_a_notice):
        await expect(page.get_by_text("Approved by max")).to_be_visible()
    await without_script.get_by_label("Reason").fill("Too much")
    await button(without_script, "Reject").press("Enter")
    await expect(without_script.get_by_role("alert")).to_contain_text("Someone else decided first")
    await turn.result()
    assert console.shop.paid == [("A-2", 250)]
    ana = await visit("ana", "/conversations/support/c")
    await expect(ana.locator(".transcript")).to_contain_text("payment 1")


async def test_an_operator_settles_a_doubt(console, visit):
    turn, doubt = await console.ask_for(13)
    ops = await visit("ops")
    await link(ops, "Settle it").click()

    await expect(ops.locator("article")).to_contain_text("ConnectionResetError: the bank hung up")
    await expect(ops.locator("article")).to_contain_text(doubt.idempotency_key)
    await ops.get_by_label("Result").fill("[bank] payment 77")
    await button(ops, "It happened").click()

    await expect(ops.locator("article")).to_contain_text("It happened, according to you")
    await expect(ops.locator("article")).to_contain_text("It counts as done.")
    await turn.result()
    await ops.goto("/conversations/support/c")
    await expect(ops.locator(".transcript")).to_contain_text("[bank] payment 77")
    assert len(console.shop.paid) == 1


async def test_a_reply_streams_in_and_stays_text(console, visit, api):
    gate = Gate()
    api.script(Reply([text(f"{HOSTILE} {'and so on ' * 20}The end.")], midway=gate.wait))
    page = await visit("ana", "/conversations")
    await page.get_by_label("Agent to talk to").select_option("claude")
    await button(page, "New conversation").click()
    watching = await page.context.new_page()
    await watching.goto(page.url)
    await page.get_by_label("Message", exact=True).fill("Tell me")
    await button(page, "Send").click()

    await expect(page.locator("[data-draft]")).to_contain_text(HOSTILE)
    await expect(page.locator("main")).not_to_contain_text("The end.")
    await page.get_by_label("Message", exact=True).fill("half a thought")
    gate.open()

    for each in (page, watching):
        await expect(each.locator(".transcript .assistant")).to_contain_text("The end.")
    await expect(page.locator("[data-draft], main img")).to_have_count(0)
    await expect(page.get_by_label("Message", exact=True)).to_have_value("half a thought")


async def test_hostile_text_is_text_on_every_page_and_fits_a_phone(console, visit):
    _, approval = await console.ask_for(
        250, f"{HOSTILE}\u202e\u200f\u00ad\U000e0041\ufe01{'w' * 300}", conversation=HOSTILE
    )
    await console.ask_for(13, HOSTILE, conversation="doubt")
    await console.rig.client.start("echo", f"fail {HOSTILE}", id=HOSTILE)
    await until(lambda: console.rig.client.runs(status="errored"))
    ops, max = await visit("ops", **PHONE), await visit("max", **PHONE)

    async def check(page):
        await expect(page.locator("main")).to_contain_text("<img src=x onerror=alert(1)>")
        assert await page.locator("main img, main script").count() == 0
        assert "\u202e" not in await page.content()
        assert await page.evaluate("document.documentElement.scrollWidth") == 360

    await check(max)
    await expect(max.get_by_label("The exact input")).to_contain_text(r"\u202e\u200f\xad\U000e0041\ufe01")
    await check(ops)
    for section in ("Runs", "Conversations"):
        await ops.get_by_role("link", name=section).click()
        await check(ops)
        await ops.locator("tbody a[href*='%3Cimg']").click()
        await expect(ops.locator("h1 bdi")).to_have_text(HOSTILE)
        await check(ops)
        await ops.get_by_role("link", name="Events").click()
        await expect(ops.get_by_text("The hash chain verifies")).to_be_visible()
        await check(ops)
    await button(max, "Approve").click()
    await until(lambda: len(console.shop.paid) == 2)
    assert console.shop.paid[1][0] == approval.input["order_id"]


async def test_a_run_is_started_from_its_schema_followed_and_restarted(console, visit):
    page = await visit("ana", "/start?name=returns")
    await page.get_by_label("Order id").fill("007")
    await page.get_by_label("Amount").fill("40.5")
    await button(page, "Start").click()
    await expect(page.get_by_role("alert")).to_contain_text("amount")
    await page.get_by_label("Amount").fill("40")
    await button(page, "Start").click()

    await expect(page.locator("h1")).to_contain_text("completed")
    assert console.shop.paid == [("007", 40)]
    courier = page.locator("#rows > details", has_text="book courier")
    await expect(courier).to_contain_text("2 attempts")
    await expect(courier).to_contain_text("TimeoutError: the courier did not answer")
    await expect(courier).not_to_contain_text("perdure_shared")
    assert [await it.get_attribute("class") for it in await courier.locator("rect").all()] == [
        "failed",
        "waiting",
        "working",
    ]
    await page.get_by_text("restock", exact=True).click()
    await button(page.locator("details[open]"), "Restart from here").click()
    await expect(page.locator("#summary")).to_contain_text("2 of 2, restarted")
    assert console.shop.attempts == 2
    await page.locator("summary", has_text="prompt").click()
    await page.get_by_role("link", name="The conversation with support").click()
    await expect(page.locator(".action")).to_contain_text("issue_refund")
    await page.locator(".mark", has_text="Prompted by").get_by_role("link").click()
    await page.get_by_text("restock", exact=True).click()
    await link(page, "The run of echo").click()
    await expect(page.locator("#summary")).to_contain_text("Started byreturns /")


@pytest.mark.parametrize("person", [None, "stranger"])
async def test_a_stranger_is_kept_out(console, visit, person):
    _, approval = await console.ask_for(250, "secret order")
    page = await visit(person)

    for path in ("/", "/conversations", "/conversations/support/c", f"/approvals/{approval.id}", "/overview"):
        status = (await page.goto(path)).status
        assert status == (401 if person is None else 200 if path in ("/", "/conversations") else 403)
        assert "secret order" not in await page.content()
    if person is None:
        await page.get_by_label("Your token").fill("perdure_guess")
        await button(page, "Sign in").click()
        await expect(page.get_by_role("alert")).to_contain_text("not known")
