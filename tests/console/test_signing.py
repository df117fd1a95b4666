"""Sessions, and the way from a notice to its page."""

import re
from datetime import UTC, datetime, timedelta

from playwright.async_api import expect

from console.conftest import button, from_webmail
from perdure_shared.ports import Clock
from rig.processes import perdure


async def signed_in(console, person):
    browser, token = console.http(Origin=console.url), console.tokens.issue(person)
    await browser.post("/sign-in", data={"token": token})
    return token, browser.cookies["perdure_session"]


async def status_with(console, secret, url=""):
    return (await console.http(Cookie=f"perdure_session={secret}").get(f"{url}/api/me")).status_code


async def test_a_session_is_not_the_token_and_ends_at_signing_out_at_revoking_and_after_a_day(console, monkeypatch):
    (token, first), (_, second), (_, third) = [await signed_in(console, it) for it in ("max", "mia", "ana")]
    assert token not in first and [await status_with(console, it) for it in (first, token)] == [200, 401]
    assert (await console.http(Authorization=f"Bearer {first}").get("/api/me")).status_code == 401

    await console.http(Origin=console.url, Cookie=f"perdure_session={first}").post("/sign-out")
    console.tokens.revoke("mia")

    assert [await status_with(console, it) for it in (first, second, third)] == [401, 401, 200]
    monkeypatch.setattr(Clock, "now", lambda _: datetime.now(UTC) + timedelta(hours=24))
    assert await status_with(console, third) == 401
    assert (await console.http(Authorization=f"Bearer {token}").get("/api/me")).status_code == 200


async def test_replicas_that_share_no_folder_know_each_others_sessions(console, tmp_path):
    other = await console.add_replica(index=tmp_path / "elsewhere" / "index.sqlite")
    _, secret = await signed_in(console, "max")
    assert [await status_with(console, it, other) for it in (secret, "guess")] == [200, 401]

    await console.http(Origin=other, Cookie=f"perdure_session={secret}").post(f"{other}/sign-out")

    assert await status_with(console, secret) == 401


async def test_the_cookie_of_the_first_release_is_exchanged_for_a_session(console):
    old = console.http(Cookie=f"perdure_token={console.tokens.issue('max')}")
    of_a_program, answer = await old.get("/api/me"), await old.get("/", headers={"Accept": "text/html"})
    assert of_a_program.status_code == 200 and not of_a_program.cookies

    assert answer.status_code == 200 and await status_with(console, answer.cookies["perdure_session"]) == 200
    assert any(it.startswith('perdure_token="";') for it in answer.headers.get_list("set-cookie"))


async def test_revoking_nothing_is_an_error(tmp_path):
    env = {"PERDURE_CONSOLE_TOKENS": str(tmp_path / "tokens")}
    done = await perdure("token", "max", "--revoke", env=env)

    assert done.status == 1 and "nothing was revoked" in done.err and not (tmp_path / "tokens").exists()


async def test_a_form_acts_only_for_the_person_who_was_shown_it(console, visit):
    _, approval = await console.ask_for(250)
    first = await visit("max", f"/approvals/{approval.id}")
    second = await first.context.new_page()
    await second.goto(f"/sign-in?token={console.tokens.issue('mia')}")
    await expect(first.locator("#stopped")).to_contain_text("shown to max, and this browser is now signed in as mia")

    await button(first, "Approve").click()

    await expect(first.get_by_role("alert")).to_contain_text("Nothing was done")
    assert [it.id for it in await console.pending()] == [approval.id]


async def test_an_open_tab_says_that_it_is_signed_out_and_signing_in_returns_to_it(console, visit):
    _, approval = await console.ask_for(250)
    first = await visit("max", "/?q=refund")
    second, third = await first.context.new_page(), await first.context.new_page()
    await second.goto(f"/approvals/{approval.id}")
    await third.goto("/")
    await button(third, "Sign out").click()

    await second.get_by_label("Reason").fill("Checked")
    await button(second, "Approve").click()
    await expect(second.get_by_role("alert")).to_contain_text("nothing was done")
    await first.locator("#stopped").get_by_role("link", name="Sign in").click()
    await first.get_by_label("Your token").fill(console.tokens.issue("max"))
    await button(first, "Sign in").click()

    await expect(first.get_by_label("Search")).to_have_value("refund")
    await button(second, "Approve").click()
    await expect(second.locator("article")).to_contain_text(re.compile("Approved by you.*: Checked"))


async def test_a_sign_in_link_from_another_site_asks_first(console, visit):
    page = await visit(None)
    await from_webmail(page, f"{console.url}/sign-in?token={console.tokens.issue('max')}&next=/decided")
    await expect(button(page, "Continue as max")).to_be_visible()
    assert not await page.context.cookies()

    await button(page, "Continue as max").click()

    await expect(page).to_have_url(re.compile("/decided$"))
