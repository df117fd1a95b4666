"""The way from a notice to its approval, in Chromium."""

import email
import email.policy
import json
import re

import pytest
from playwright.async_api import expect

from apps.branch import Branch
from console.conftest import button, from_webmail
from notices import test_channels
from perdure import Webhook
from rig.waiting import until

http, smtp = test_channels.http, test_channels.smtp


@pytest.fixture(params=["webhook", "mail"])
def business(request, http, smtp):
    branch = Branch()
    channel = smtp.channel() if request.param == "mail" else Webhook(http.url, secret=test_channels.SECRET)
    branch.channels, branch.alerts = {"approvers": channel}, {"approval": "approvers"}
    return branch


async def test_the_link_in_a_notice_leads_through_signing_in_to_its_approval(console, visit, http, smtp):
    await console.rig.deploy(app=console.rig.app, console_url=console.url)
    run = await console.rig.client.start("review", {"customer": "Zoë"}, id="a/b c.é%41")
    await until(lambda: http.requests or smtp.envelopes)
    if smtp.envelopes:
        body = email.message_from_bytes(smtp.envelopes[0].content, policy=email.policy.default).get_content()
        url = re.search(r"http://\S+", body)[0]
    else:
        url = json.loads(http.requests[0].body)["data"]["url"]
    page = await visit(None)

    await from_webmail(page, url)
    await page.get_by_label("Your token").fill(console.tokens.issue("max"))
    await button(page, "Sign in").click()
    await expect(page.get_by_label("The exact input")).to_have_text("Customer Zoë")
    await from_webmail(page, url)  # and at once, for one who is signed in
    await button(page, "Approve").click()

    assert await run.result() == "max"
