"""The list of runs, and a run's page, in Chromium."""

import asyncio
import re
from datetime import UTC, date, datetime, timedelta

import pytest
from playwright.async_api import expect

from apps.branch import Address, Branch, Claim, Line
from console.conftest import button, filter_by, link, total
from perdure import File
from perdure_shared.ports import Clock
from rig.waiting import reaches

PNG = bytes.fromhex(
    "89504e470d0a1a0a0000000d4948445200000001000000010802000000907753de"
    "0000000c49444154789c63f8cfc0000003010100c9fe92ef0000000049454e44ae426082"
)


@pytest.fixture
def business():
    return Branch()


async def test_a_run_that_began_days_ago_and_failed_today_is_found(console, visit, monkeypatch):
    ana = console.rig.client
    with monkeypatch.context() as patch:
        patch.setattr(Clock, "now", lambda _: datetime.now(UTC) - timedelta(days=2))
        old = await ana.start("policy", 2024, id="old", metadata={"customer": "103"})
        await reaches(old, "waiting")
        await reaches(await ana.start("batch", 0, id="failed-long-ago"), "errored")
    await asyncio.gather(*(ana.start("review", {}, id=f"new-{it}") for it in range(79)))
    await console.pending(79)
    await old.signal("renew", {"plate": "fail", "year": 2000})
    page = await visit("ana", "/runs")

    await expect(page.locator("tbody tr").first).to_contain_text(re.compile("policy / old.*errored.*2 days ago", re.S))
    await expect(total(page)).to_have_text(re.compile("1.50 of 81 runs"))
    await link(page, "Next").click()
    await expect(page.locator("tbody tr")).to_have_count(31)
    await filter_by(page, Status="errored", When="In the last 24 hours")
    await expect(page.locator("tbody a")).to_have_text(["policy / old"])
    yesterday = f"{datetime.now(UTC) - timedelta(days=1):%Y-%m-%dT%H:%M}"
    found = {"q=LAPSED": 1, "q=new-7": 10, "tag=customer=103": 1, "q=%25": 0, f"until={yesterday}": 1}
    for query, count in (found | {f"until={yesterday}&by=start": 2}).items():
        await page.goto(f"/runs?{query}")
        await expect(page.locator("tbody tr")).to_have_count(count)


async def test_the_failed_step_of_a_long_run_is_shown_and_any_other_can_be_found(console, visit):
    await reaches(await console.rig.client.start("batch", 1_600, id="b", metadata={"day": "Monday"}), "errored")
    page = await visit("ana", "/runs/batch/b")

    await expect(total(page)).to_have_text(re.compile("1,502.1,601 of 1,601"))
    await expect(page.locator("#rows > details").last).to_contain_text(re.compile("balance.*failed", re.S))
    await expect(page.locator("#metadata")).to_contain_text("Monday")
    await expect(page.locator("#summary")).to_contain_text(re.compile("Started.*Ended.*Took", re.S))
    await link(page, "Go to the step balance").click()
    await page.locator("#rows").get_by_text("Traceback", exact=True).click()
    await expect(page.locator("#rows pre")).to_contain_text("raise NonRetryable")
    await filter_by(page, Search="post[17]")
    await expect(page.locator("#rows .name bdi")).to_have_text(["post[17]"])
    await link(page, "Events").click()
    await filter_by(page, Event="errored", Search="OUT OF BALANCE")
    await expect(total(page)).to_have_text("1 commit")


async def test_a_signal_has_its_form_a_rejected_one_says_so_and_each_generation_has_its_page(console, visit):
    run = await console.rig.client.start("policy", 2024, id="p")
    page, watching = await visit("ana", "/runs/policy/p"), await visit("rita", "/runs/policy/p")
    await expect(watching.locator("#standing")).to_contain_text("waits for the signal renew, and gives up in 30 days")
    await expect(watching.locator("main form[method=post], main .button")).to_have_count(0)
    await link(page, "Send it").click()
    await page.get_by_label("Plate").fill("B-7")
    await page.get_by_label("Year").fill("7")
    await button(page, "Send").click()

    await expect(watching.locator("#standing")).to_contain_text(re.compile("rejected a signal renew.*year", re.S))
    await expect(page.locator("main")).to_contain_text("rejected a signal")
    await run.signal("renew", {"plate": "B-7", "year": 2007})
    await expect(watching.locator("#progress")).to_contain_text("2025")
    await expect(watching.locator("#state")).to_contain_text("2025")
    await expect(watching.locator("#standing")).not_to_contain_text("rejected")
    await link(watching, "The one before").click()
    await expect(watching.locator("#input")).to_contain_text("2024")
    await expect(watching.locator("#rows .badge")).to_have_text([*["completed"] * 3, "rejected", "read"])
    assert (await watching.goto("/runs/policy/p?generation=3")).status == 404


async def test_a_restart_elsewhere_shows_and_only_those_who_could_approve_may_keep_an_approval(console, visit):
    run, (approval,) = await console.rig.client.start("review", {}, id="r"), await console.pending()
    await (await console.rig.client_of("max")).approve(approval)
    page = await visit("ana", "/runs/review/r")
    await expect(page.locator("#output")).to_contain_text("max")
    offered = page.locator("#rows > details:has(button) .name bdi")
    await expect(offered).to_have_text(["prepare", "review"])

    await run.restart(from_step="review")
    await expect(page.locator("#output")).to_have_count(0)
    await (await console.rig.client_of("mia")).approve((await console.pending())[0])

    await expect(page.locator("#output")).to_contain_text("mia")
    await expect(page.locator("#rows > details").first).to_contain_text("kept by the restart")


async def test_a_step_says_when_it_is_tried_next(console, visit):
    await console.rig.client.start("survey", True, id="s")
    page = await visit("ana", "/runs/survey/s")

    await expect(page.locator("#rows")).to_contain_text(re.compile(r"fetch.*next attempt in \d+ min", re.S))


async def test_nested_input_is_given_in_fields(console, visit):
    page = await visit("ana", "/start?name=file_claim", timezone_id="Asia/Tokyo")
    await page.get_by_label("Customer").fill("007")
    await expect(page.get_by_label("Happened on")).to_have_attribute("type", "date")
    await page.get_by_label("Happened on").fill("2026-03-01")
    await page.get_by_label("Reported at").fill("2026-03-02T09:00")
    await page.get_by_label("Street").first.fill("Main St")
    await page.get_by_label("Floor").first.fill("1.5")
    await page.get_by_label("Photo").set_input_files({"name": "dent.jpg", "mimeType": "image/jpeg", "buffer": PNG})
    await button(page, "Add an item").last.click()
    await button(page, "Add an item").nth(1).click()
    for index, (what, price) in enumerate((("lamp", ".5"), ("door", "120"))):
        await page.get_by_label("What").nth(index).fill(what)
        await page.get_by_label("Price").nth(index).fill(price)
    await page.get_by_label("Item", exact=True).last.fill("oak")
    await button(page, "Start").click()
    await expect(page.get_by_role("alert")).to_contain_text("floor")
    await page.get_by_label("Floor").first.fill("")
    await button(page, "Start").click()

    await expect(page.locator("h1")).to_contain_text("completed")
    assert console.shop.filed == [
        Claim(
            customer="007",
            happened_on=date(2026, 3, 1),
            reported_at=datetime(2026, 3, 2, tzinfo=UTC),
            address=Address(street="Main St"),
            lines=[Line(what="lamp", price=0.5), Line(what="door", price=120, tags=["oak"])],
            photo=File(PNG, name="dent.jpg"),
        )
    ]
    await expect(page.get_by_alt_text("dent.jpg")).to_have_js_property("naturalWidth", 1)


async def test_a_form_whose_answer_was_lost_acts_once_whatever_comes_between(console, visit):
    async def lose_the_answer(route):
        await route.fetch()
        await route.abort()

    page = await visit("ana", "/start?name=policy")
    await page.get_by_label("Input").fill("2024")
    await page.route("**/runs/policy", lose_the_answer, times=1)
    await button(page, "Start").click()
    await expect(page.get_by_role("alert")).to_contain_text("did not answer")
    cookies = await page.context.cookies()
    await page.context.clear_cookies()
    await button(page, "Start").click()
    await expect(page.get_by_role("alert")).to_contain_text("signed out")
    await page.context.add_cookies(cookies)

    await page.get_by_label("Input").fill("2025")
    await button(page, "Start").click()

    await expect(page.get_by_role("alert")).to_contain_text("An earlier try, with other values, did arrive")
    assert len(await console.rig.client.runs()) == 1


async def test_nobody_is_offered_what_they_may_not_do(console, visit):
    await console.rig.client.start("review", {}, id="r")
    await console.rig.client.conversation("clerk", "c").run_turn("Hello")
    await console.pending()
    rita, max = await visit("rita"), await visit("max", "/runs")

    await expect(max.get_by_label("Workflow to start")).not_to_contain_text("file_claim")
    await expect(max.locator("#sections")).not_to_contain_text("Overview")
    await max.goto("/conversations")
    await expect(max.get_by_label("Agent to talk to").locator("option")).to_have_text(["claude", "clerk"])
    for path in ("/runs/review/r", "/conversations/clerk/c", "/schedules", "/schedules/leap", "/requests"):
        assert (await rita.goto(path)).status == 200
        await expect(rita.locator("main form[method=post], main .button")).to_have_count(0)


async def test_seven_tabs_all_load_stay_current_and_can_act(console, visit):
    runs = [await console.rig.client.start("policy", 2024, id=f"p{it}") for it in range(8)]
    first = await visit("ana", "/runs/policy/p0")
    tabs = [first, *[await first.context.new_page() for _ in runs[1:]]]
    for tab, run in zip(tabs, runs, strict=True):
        await tab.goto(f"/runs/policy/{run.id}")

    await button(tabs[-1], "Pause").click()
    await asyncio.gather(*(it.pause() for it in runs[:-1]))

    for tab in tabs:
        await expect(tab.locator("h1")).to_contain_text("paused")


async def test_a_page_says_when_it_has_stopped_and_goes_on_by_itself(console, visit):
    run = await console.rig.client.start("policy", 2024, id="p")
    await reaches(run, "waiting")
    page = await visit("ana", "/runs/policy/p")

    await page.context.set_offline(True)
    await expect(page.locator("#stopped")).to_contain_text("This page stopped updating")
    await run.pause()
    await page.context.set_offline(False)

    await expect(page.locator("h1")).to_contain_text("paused")
    await expect(page.locator("#stopped")).to_be_hidden()
    await console.rig.stop("workflow")
    await page.reload()
    await expect(page.locator("#standing")).to_contain_text("not answering")
    await expect(page.locator("#rows")).to_contain_text("paused by ana")
    await expect(page.locator("main form[method=post]")).to_have_count(0)
