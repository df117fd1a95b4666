"""Approvals, doubts and questions, in Chromium."""

import asyncio
import logging
import re
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
from playwright.async_api import expect

from apps.branch import Branch, Payout
from console.conftest import button, filter_by, link, total
from perdure_console.web.pages import inbox
from rig.processes import perdure
from rig.waiting import reaches, until


@pytest.fixture
def business():
    return Branch()


async def test_any_of_sixty_approvals_is_found_and_decided_and_then_listed_with_what_came_of_it(console, visit):
    ana = console.rig.client
    for number in range(60):
        await ana.start("review", {"customer": f"Müller-{number}", "urgent": False}, id=f"r{number}")
    oldest = (await console.pending(60))[-1]
    max, mia = await visit("max"), await visit("mia", "/?q=r59")

    await expect(total(max)).to_have_text(re.compile("1.20 of 60 requests"))
    await expect(max.locator("#sections .count")).to_have_text("60")
    await expect(max.locator("article").first).to_contain_text(f"review / {oldest.id.split('.')[2]}")
    await link(max, "Last").click()
    await expect(total(max)).to_have_text(re.compile("41.60 of 60"))
    await filter_by(max, Search="MÜLLER-59 review")
    await expect(max.get_by_label("The exact input")).to_have_text("Customer Müller-59 Urgent no")
    await mia.get_by_label("Reason").fill("half a thought")
    await button(max, "Approve").click()

    await expect(max.locator("article")).to_contain_text("Approved by you")
    await expect(mia.locator("article")).to_contain_text("Approved by max")
    await expect(mia.locator("#sections .count")).to_have_text("59")
    await link(max, "Decided by you").click()
    await expect(max.locator("tbody tr")).to_have_text(
        [re.compile("review / r59.*approved.*The run has completed", re.S)]
    )
    await link(mia, "Decided by you").click()
    await expect(mia.get_by_text("Nothing here yet")).to_be_visible()


async def test_no_request_is_skipped_or_slips_away_while_others_are_decided(console, visit, monkeypatch):
    for number in range(43):
        await console.rig.client.start("review", {}, id=f"r{number}")
        await console.pending(number + 1)
    max, mia = await visit("max"), await visit("mia", "/?page=2")
    await mia.get_by_label("Reason").first.fill("half a thought")
    other = await console.rig.client_of("max")

    await button(max, "Approve").first.click()
    await expect(max.locator("article").first).to_contain_text("Approved by you")
    await link(max, "Next").click()
    await expect(max.locator("article h2").first).to_have_text("review r20")
    monkeypatch.setattr(inbox, "_LINGER_SECONDS", 0)
    await other.reject((await console.pending(42))[-1])

    await expect(total(mia)).to_have_text(re.compile("19.38 of 41"))
    await expect(mia.get_by_label("Reason").first).to_have_value("half a thought")


async def test_what_is_typed_stays_and_a_button_that_moves_takes_no_press_at_once(console, visit):
    await console.rig.client.start("review", {"n": 1})
    await console.pending()
    max = await visit("max", "/?order=newest")
    await max.get_by_label("Reason").fill("half a thought")
    await button(max, "Approve").evaluate(
        "it => new MutationObserver(() => (window.guarded ||= getComputedStyle(it).pointerEvents))"
        ".observe(it, {attributes: true})"
    )

    await console.rig.client.start("review", {"n": 2})

    await expect(max.get_by_label("Reason")).to_have_count(2)
    await expect(max.get_by_label("Reason").last).to_have_value("half a thought")
    await expect(max.get_by_label("Reason").last).to_be_focused()
    assert await max.evaluate("window.guarded") == "none"


async def test_two_people_approve_and_one_of_them_edits(console, visit):
    run = await console.rig.client.start("payout", Payout(claim="C-1", amount=5000, note="\n a\u200bb"))
    (first,) = await console.pending()
    max, mia, ana, rita = [await visit(it, f"/approvals/{first.id}") for it in ("max", "mia", "ana", "rita")]
    for page in (ana, rita):
        await expect(page.locator("article")).to_contain_text("It needs 2 people, and has 0")
        await expect(page.locator("main button")).to_have_count(0)
    await button(max, "Approve").click()
    await expect(mia.locator("article")).to_contain_text(re.compile("and has 1.*Approved by max", re.S))
    await expect(max.locator("main button")).to_have_count(0)

    await mia.get_by_label("Amount").fill("lots")
    await mia.keyboard.press("Enter")
    await button(mia, "Approve").click()
    await expect(mia.get_by_role("alert")).to_contain_text("amount")
    await mia.get_by_label("Amount").fill("4000.50")
    await button(mia, "Approve").click()

    await expect(mia.get_by_label("The exact input")).to_contain_text("4000.50")
    for page in (max, rita):
        await link(page, "another request").click()
    await button(max, "Approve").click()
    await run.result()
    assert console.shop.paid == [Payout(claim="C-1", amount=Decimal("4000.50"), note="\n a\u200bb")]
    await expect(rita.locator("article")).to_contain_text(re.compile("by mia.*by max.*It was carried out", re.S))


async def test_an_edit_outlasts_a_restart_and_a_mistyped_one_is_not_sent(console, visit):
    run = await console.rig.client.start("payout", Payout(claim="C-1", amount=5000, due=date(2027, 1, 31)))
    (approval,) = await console.pending()
    mia = await visit("mia", f"/approvals/{approval.id}")
    await mia.get_by_label("Amount").fill("1500")

    await console.rig.stop("workflow")
    await expect(mia.locator("#stopped")).to_contain_text("stopped updating")
    await console.rig.start("workflow")
    await expect(mia.locator("#stopped")).to_be_hidden()
    await mia.get_by_label("Due").press_sequentially("02")  # the 31st of February
    await button(mia, "Approve").click()
    await expect(mia.get_by_label("Due")).to_be_focused()
    await mia.get_by_label("Due").fill("2027-02-28")
    await button(mia, "Approve").click()

    await expect(mia.get_by_label("The exact input")).to_contain_text("1500")
    await (await console.rig.client_of("max")).approve((await console.pending())[0])
    await run.result()
    assert console.shop.paid == [Payout(claim="C-1", amount=1500, due=date(2027, 2, 28))]


async def test_nothing_in_an_input_is_hidden_or_made_to_look_alike(console, visit):
    block = {"type": "image", "context": "one", "source": {"type": "base64", "media_type": "image/png", "iban": "two"}}
    await console.rig.client.start("review", {"file": block, "sums": {"amount": 5, "_amount": 5000}})
    max = await visit("max")

    await expect(max.get_by_label("The exact input")).to_contain_text(re.compile("one.*two", re.S))
    await expect(max.get_by_label("The exact input").locator("dd dl").last.locator("dt")).to_have_text(
        ["amount", "_amount"]
    )


async def test_an_approver_sees_that_the_requester_has_written_since(console, visit):
    chat = console.rig.client.conversation("clerk", "c")
    await chat.run_turn("!pay 2000", "submit")
    await console.pending()
    max = await visit("max")
    await expect(max.locator("article")).not_to_contain_text("has written since")

    await chat.run_turn("Stop, that was a mistake", "submit")

    await expect(max.locator("article")).to_contain_text(re.compile("ana has written since.*a mistake", re.S))
    await expect(max.locator("a[href^='/conversations/']")).to_have_count(0)


async def test_a_question_and_a_confirmation_are_dealt_with_in_the_chat_by_whoever_was_asked(console, visit):
    turn = await console.rig.client.conversation("clerk", "c").run_turn("!ask", "submit")
    ana, rita, max = [await visit(it, "/conversations/clerk/c" * (it != "max") or "/") for it in ("ana", "rita", "max")]
    await expect(rita.locator("article strong", has_text="car")).to_be_visible()
    await expect(rita.locator("main form")).to_have_count(0)

    await ana.get_by_label("Plate").fill("B-7")
    await ana.get_by_label("Year").fill("12")
    await button(ana, "Answer").click()
    await expect(ana.get_by_role("alert")).to_contain_text("year")
    await ana.get_by_label("Year").fill("2012")
    await button(ana, "Answer").click()

    await expect(ana.locator(".mark", has_text="The hook after_tool_call failed")).to_contain_text("no such meter")
    await ana.locator(".mark", has_text="answered by ana").get_by_role("link").click()
    await expect(ana.locator("article")).to_contain_text(re.compile("Answered by you.*B-7.*2012", re.S))
    await turn.result()
    await console.rig.client.conversation("clerk", "c").run_turn("!pay 20", "submit")
    (confirmation,) = await console.pending()
    assert (await max.goto(f"/approvals/{confirmation.id}")).status == 403
    assert not await (await console.rig.client_of("max")).approvals()
    await ana.goto("/conversations/clerk/c")
    await button(ana, "Confirm").click()
    await expect(rita.locator(".mark", has_text="Pay 20 on C-1")).to_contain_text("approved by ana")


async def test_the_notice_of_a_question_links_to_its_form(unstarted):
    alerts = []

    async def chat(notice):
        alerts.append(notice)

    unstarted.shop.channels, unstarted.shop.alerts = {"chat": chat}, {"question": "chat"}
    console = await unstarted.start(console_url="http://localhost:1")
    await console.rig.client.conversation("clerk", "c").run_turn("!ask", "submit")

    (notice,) = await until(lambda: alerts)

    path = notice.url.removeprefix("http://localhost:1")
    assert path.startswith("/questions/") and ">Answer</button>" in (await console.http("ana").get(path)).text


async def in_doubt(console):
    run = await console.rig.client.start("transfer", Payout(claim="C-1", amount=5))

    async def doubts():
        return (await run.status()).in_doubt

    return run, (await until(doubts))[0]


async def test_an_attempt_that_may_still_run_is_not_denied_without_a_word(console, visit):
    await console.rig.client.start("payout", Payout(claim="C-1", amount=5))
    run, doubt = await in_doubt(console)
    ops = await visit("ops", f"/runs/transfer/{run.id}")
    await expect(ops.locator("article")).to_contain_text("The attempt may still be running")
    await link(ops, "Settle it").click()
    await button(ops, "It did not happen").evaluate("it => it.form.noValidate = true")

    await button(ops, "It did not happen").click()

    await expect(ops.get_by_role("alert")).to_contain_text("Nothing was done")
    assert (await run.status()).in_doubt == [doubt]
    await expect(ops.get_by_label("Number")).to_have_attribute("type", "number")
    await ops.get_by_label("I have made sure").check()
    await button(ops, "It did not happen").click()
    await expect(ops.locator("article")).to_contain_text("It did not happen, according to you")
    await reaches(run, "errored")


async def test_a_run_shows_the_doubt_of_its_child(console, visit):
    await console.rig.client.start("parent", Payout(claim="C-1", amount=5), id="p")
    page = await visit("ana", "/runs/parent/p")

    await expect(page.locator("#waits article")).to_contain_text("Did wire take effect?")


async def test_every_way_to_settle_says_that_the_attempt_may_still_run(unstarted, caplog):
    alerts = []

    async def pager(notice):
        alerts.append(notice)

    unstarted.shop.channels, unstarted.shop.alerts = {"pager": pager}, {"in_doubt": "pager"}
    console, rig = await unstarted.start(console_url="http://localhost:1"), unstarted.rig
    (run, first), (_, second), (_, third), (_, fourth) = await asyncio.gather(*(in_doubt(console) for _ in range(4)))
    env = {"PERDURE_NATS_URL": rig.url, "PERDURE_NAMESPACE": rig.namespace, "PERDURE_SENDER": "ops"}
    ops, warning = await rig.client_of("ops"), "may still be running"

    listed, shown = await asyncio.gather(perdure("in-doubt", env=env), perdure("show", "transfer", run.id, env=env))
    settled = await perdure("settle", first.id, "--did-not-happen", env=env)
    receipt = await console.http("ops").post(f"/api/doubts/{second.id}/settle", json={"happened": False})
    with caplog.at_level(logging.WARNING):
        await ops.settle(fourth, happened=True)
        assert warning not in caplog.text
        await ops.settle(third, happened=False)

    (alert,) = await until(lambda: [it for it in alerts if it.url == f"http://localhost:1/doubts/{first.id}"])
    assert (first.may_be_running_until - first.deadline).total_seconds() == 3_600
    assert all(warning in it for it in (listed.out, shown.out, settled.out, caplog.text, alert.text))
    assert receipt.json()["may_be_running_until"] == second.may_be_running_until.isoformat()


async def test_an_approval_keeps_its_page_after_its_run_has_continued(console, visit):
    run = await console.rig.client.start("policy", 2024)
    await run.signal("renew", {"plate": "ask", "year": 2000})
    (approval,) = await console.pending()
    late, max = await visit("mia", f"/approvals/{approval.id}", java_script_enabled=False), await visit("max")

    await button(max, "Approve").click()

    async def has_continued():
        return (await run.status()).state == {"renewed": 2025}

    await until(has_continued)
    await button(late, "Approve").press("Enter")
    await expect(late.get_by_role("alert")).to_contain_text("Someone else decided first")
    await expect(late.locator("article")).to_contain_text("Approved by max")


async def test_a_prune_of_old_generations_takes_their_approvals_and_timelines(console, tmp_path):
    rig, ops = console.rig, console.http("ops")
    run = await rig.client.start("policy", 2024, id="p")
    await run.signal("renew", {"plate": "ask", "year": 2000})
    (old,) = await console.pending()
    await (await rig.client_of("max")).approve(old)
    for plate in (*["x" * 30_000] * 3, "ask"):
        await run.signal("renew", {"plate": plate, "year": 2000})
    (new,) = await console.pending()
    await rig.bare.drained()
    paths = [f"/approvals/{old.id}", "/runs/policy/p?generation=1", f"/approvals/{new.id}", "/runs/policy/p"]
    assert [(await ops.get(it)).status_code for it in paths] == [200] * 4

    pruned = await perdure(
        *(
            "audit",
            "prune",
            "--before",
            datetime.now(UTC).isoformat(),
            "--archive",
            str(tmp_path / "old.jsonl"),
            "--yes",
        ),
        env={"PERDURE_NATS_URL": rig.url, "PERDURE_NAMESPACE": rig.namespace},
    )

    assert [(await ops.get(it)).status_code for it in paths] == [404, 404, 200, 200], pruned


async def test_work_that_a_deploy_left_behind_can_be_rejected_and_cancelled(console, visit):
    ana = console.rig.client
    run = await ana.start("review", {"n": 1}, id="r")
    turn = await ana.conversation("clerk", "c").run_turn("!pay 2000", "submit")
    await console.pending(2)
    other = await ana.start("review", {"n": 2}, id="other")
    typed = (await console.pending(3))[0]
    await console.rig.bare.drained()
    console.shop.without = ("review", "clerk")
    await console.rig.deploy(app=console.shop.app())
    env = {"PERDURE_NATS_URL": console.rig.url, "PERDURE_NAMESPACE": console.rig.namespace}
    rejected = await perdure("reject", typed.id, env=env | {"PERDURE_SENDER": "max"})
    cancelled = await perdure("cancel", "review", other.id, env=env | {"PERDURE_SENDER": "ana"})
    assert "rejected" in rejected.out and "cancelled" in cancelled.out
    max, owner, stranger = (
        await visit("max", "/?name=review"),
        await visit("ana", "/runs/review/r"),
        console.http("mia"),
    )

    await expect(max.locator("article")).to_contain_text("No running service has the workflow review")
    await expect(button(max, "Approve")).to_have_count(0)
    await max.get_by_label("Reason").fill("Obsolete")
    await button(max, "Reject").click()
    await expect(max.locator("article")).to_contain_text("Rejected by you")
    assert (await console.http("rita").post("/api/runs/review/r/cancel")).status_code == 403
    assert "there is:" in (await stranger.post("/api/runs/reveiw/r/cancel")).json()["detail"]
    await button(owner, "Cancel").click()
    await expect(owner.locator("h1")).to_contain_text("cancelled")
    await owner.goto("/conversations/clerk/c")
    unknown = await console.http("ana").post("/api/conversations/clerk/c/cancel", json={"submission_id": "typo"})
    assert unknown.status_code == 404 and "no submission 'typo'" in unknown.text
    await button(owner, "Stop this turn").click()
    await expect(owner.get_by_text("The turn was stopped")).to_be_visible()
    await max.goto("/")
    await expect(max.get_by_text("Nothing needs you")).to_be_visible()

    console.shop.without = ()
    await console.rig.deploy(app=console.shop.app())
    await console.rig.bare.drained()
    assert [(await it.status()).status for it in (run, turn)] == ["cancelled", "aborted"] and not console.shop.paid
