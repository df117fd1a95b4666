"""The overview, deliveries, schedules and tenants, in Chromium."""

import re

import pytest
from playwright.async_api import expect

from apps.branch import Branch
from console.conftest import button, filter_by, link, total
from perdure import NonRetryable
from perdure_shared.client.wire import Wire
from perdure_shared.errors import Unavailable
from rig.waiting import reaches


@pytest.fixture
def business():
    async def mail(notice):
        if branch.mail_is_down:
            raise NonRetryable("the mailbox is full")

    branch = Branch()
    branch.channels, branch.mail_is_down = {"mail": mail}, True
    branch.tenant = lambda name: name.rpartition("-")[0] or None
    return branch


async def test_the_overview_counts_a_failed_prompt_once_and_leads_to_all_that_it_counts(console, visit):
    ana = await console.rig.client_of("acme-ana")
    await reaches(await ana.start("essay", ["clerk", "!fail"], id="e"), "errored")
    for number in range(53):
        await ana.conversation("clerk", "c").notice(f"Notice {number}.", channel="mail")
    ops = await visit("ops", "/overview")

    await expect(ops.locator("#failed .figure")).to_have_text("1")
    await expect(ops.locator("dt:has-text('Failed deliveries') + dd")).to_have_text("53")
    await link(ops, "Runs still errored: 1").click()
    await expect(ops.locator("tbody a")).to_have_text(["acme: essay / e"])
    await ops.go_back()
    await link(ops, "Failed deliveries").click()
    await expect(total(ops)).to_have_text(re.compile("1.50 of 53 deliveries"))
    await filter_by(ops, Search="notice 17.")
    console.shop.mail_is_down = False
    await button(ops, "Send again").click()
    await expect(ops.get_by_text("Nothing matches")).to_be_visible()
    await filter_by(ops, Status="delivered")
    await link(ops, "clerk / c").click()
    await expect(ops.locator("#transcript")).to_contain_text("Notice 17.")


async def test_a_schedule_is_made_changed_run_and_deleted(console, visit):
    ana = await console.rig.client_of("acme-ana")
    page = await visit("acme-ana", "/schedules", timezone_id="Europe/Paris")
    await page.get_by_label("What to schedule").select_option("workflow policy")
    await button(page, "New schedule").click()
    await page.get_by_label("Name").fill("renewals")
    await page.get_by_label("When").fill("now and then")
    await page.get_by_label("Input").fill("2030")
    await button(page, "Save").click()
    await expect(page.get_by_role("alert")).to_contain_text("is not a schedule")
    await page.get_by_label("When").fill("0 0 29 2 *")
    await button(page, "Save").click()
    await link(page, "Change").click()
    await page.get_by_label("Input").fill("2031")
    await button(page, "Save").click()

    await button(page, "Pause").click()
    await expect(button(page, "Resume")).to_be_visible()
    status = await ana.schedule("renewals").status()
    assert (status.timezone, status.paused, status.tenant) == ("Europe/Paris", True, "acme")
    await button(page, "Run now").click()
    await expect(page.locator(".summary .badge.running")).to_be_visible()
    await link(page, "All its ticks").click()
    await page.locator("tbody a").click()
    await expect(page.locator("#input")).to_contain_text("2031")
    await link(page, "the schedule renewals").click()
    staff = await visit("ops", "/schedules")
    await expect(staff.locator("tbody td:first-child a")).to_have_text(["leap", "acme: renewals"])
    await button(page, "Delete").click()
    await expect(page.get_by_text("No schedules")).to_be_visible()
    await expect(staff.locator("tbody tr")).to_have_count(1)


async def test_staff_choose_a_tenant_and_act_in_it(console, visit):
    for tenant in ("acme", "globex"):
        await (await console.rig.client_of(f"{tenant}-ana")).start("review", {"of": tenant}, id="r")
    await console.pending(2)
    staff, theirs = await visit("ops", "/runs"), await visit("acme-max")
    await expect(theirs.locator("article")).to_have_text([re.compile("acme")])
    assert (await theirs.goto("/tenants")).status == 403

    await link(staff, "All tenants").click()
    await link(staff, "globex").click()
    await link(staff, "Runs").click()
    await expect(staff.locator("tbody a")).to_have_text(["review / r"])
    await staff.get_by_label("Workflow to start").select_option("policy")
    await button(staff, "Start a run").click()
    await staff.get_by_label("Input").fill("1")
    await button(staff, "Start").click()

    await expect(staff.locator("#heading")).to_contain_text("in the tenant globex")
    assert len(await (await console.rig.client_of("globex-ops")).runs()) == 2


async def test_a_limits_queue_is_paged_and_a_tenant_sees_only_its_own_part(console, visit):
    acme, globex = [await console.rig.client_of(it) for it in ("acme-ana", "globex-ana")]
    for number in range(52):
        await acme.start("survey", False, id=f"s{number}")
    await globex.start("survey", False, id="theirs")
    staff, theirs = await visit("ops", "/limits"), await visit("globex-rita", "/limits")

    for page in (staff, theirs):
        await link(page, "vendor").click()

    await expect(total(staff)).to_have_text(re.compile("1.50 of 53 places"))
    await expect(theirs.locator("tbody a")).to_have_text(["survey / theirs"])
    await filter_by(staff, Only_those="in use")
    await staff.locator("tbody a").click()
    await expect(staff.locator("h1")).to_contain_text("running")


async def test_the_control_of_a_schedule_waits_for_a_notifier_that_is_busy(console, monkeypatch):
    query, timeouts = Wire.query, []

    async def too_busy_at_first(wire, kind, name, verb, body, *, timeout=None):
        if verb == "has":
            timeouts.append(timeout)
            if len(timeouts) == 1:
                raise Unavailable("no answer within 2 s")
        return await query(wire, kind, name, verb, body, timeout=timeout)

    monkeypatch.setattr(Wire, "query", too_busy_at_first)

    assert (await console.http("ops").post("/api/schedules/leap/pause")).status_code == 200
    assert len(timeouts) == 2
