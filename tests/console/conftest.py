import re
import shutil
from contextlib import AsyncExitStack

import httpx2
import pytest
from playwright.async_api import async_playwright, expect

from apps.shop import Shop
from perdure.hosting.probes import application, listening
from perdure.hosting.serving import build_service
from perdure_console.web import api as api_routes
from perdure_console.web import pages
from perdure_console.web.tokens import Tokens
from perdure_shared.jetstream.host import Host
from perdure_shared.settings import Settings
from rig.processes import needed
from rig.waiting import until

expect.set_options(timeout=30_000)

ROUTES = [route for router in (api_routes.router, *pages.ROUTERS) for route in router.routes]
PHONE = {"viewport": {"width": 360, "height": 700}}
HOSTILE = """<img src=x onerror=alert(1)></pre><script>alert(2)</script>"'{{7*7}}/../?#%2F"""


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def link(page, name):
    return page.get_by_role("link", name=name, exact=True).first


def total(page):
    return page.locator(".pager .total").first


async def filter_by(page, **choices):
    """By the labels of its controls, with spaces as underscores."""
    for label, value in choices.items():
        control = page.get_by_role("search").get_by_label(re.compile(f"^{label.replace('_', ' ')}"))
        is_choice = await control.evaluate("it => it.localName") == "select"
        await (control.select_option(label=value) if is_choice else control.fill(value))
    async with page.expect_navigation():
        await button(page, "Filter").click()


async def from_webmail(page, url):
    """To a browser, `localhost` is another site than `127.0.0.1`."""
    await page.route(
        "http://localhost:1/mail", lambda it: it.fulfill(content_type="text/html", body=f'<a href="{url}">Open</a>')
    )
    await page.goto("http://localhost:1/mail")
    await link(page, "Open").click()


class Console:
    """A business's services, and the console on a port of its own."""

    def __init__(self, rig, stack, folder, shop):
        self.rig, self.stack, self.shop = rig, stack, shop
        self.tokens = Tokens(folder / "tokens")

    async def start(self, **settings):
        app = self.shop.app()
        await self.rig.serve(app=app, console_tokens=self.tokens.path, **settings)
        self.url = await self.add_replica()
        return self

    async def add_replica(self, **settings):
        app, settings = self.rig.app, Settings(**self.rig.settings | settings)
        host = Host("console", settings, lambda it: build_service("console", app, it), lambda: None)
        web = await self.stack.enter_async_context(application("console", host, app))
        port = await self.stack.enter_async_context(listening(web, "127.0.0.1", 0))
        await self.stack.enter_async_context(host.running())
        return f"http://127.0.0.1:{port.number}"

    async def pending(self, count=1):
        """The approvals that wait, once there are so many."""
        staff = await self.rig.client_of("ops")

        async def all_there():
            found = await staff.approvals(limit=1_000)
            return len(found) == count and found

        return await until(all_there)

    def http(self, person=None, **headers):
        headers |= {"Authorization": f"Bearer {self.tokens.issue(person)}"} if person else {}
        client = httpx2.AsyncClient(base_url=self.url, headers=headers, timeout=60, trust_env=False)
        self.stack.push_async_callback(client.aclose)
        return client

    async def ask_for(self, amount, order="A-2", conversation="c"):
        """Returns the submission, once it waits for a person."""
        turn = await self.rig.client.conversation("support", conversation).run_turn(
            f"Refund {amount} for {order}", "submit"
        )

        async def waits():
            status = await turn.status()
            return status.approvals + status.in_doubt

        return turn, (await until(waits))[0]


@pytest.fixture
def business():
    return Shop()


@pytest.fixture
async def unstarted(rig, api, tmp_path, business):
    async with AsyncExitStack() as stack:
        yield Console(rig, stack, tmp_path, business)


@pytest.fixture
async def console(unstarted):
    return await unstarted.start()


@pytest.fixture
async def visit(console):
    """Gives a page in a browser of that person's own. Whatever a page's policy blocks, or a script throws, fails."""
    program, complaints = needed(shutil.which("chromium"), "Chromium"), []

    async def visit(person, path="/", **options):
        page = await (await browser.new_context(base_url=console.url, **options)).new_page()
        page.on("pageerror", complaints.append)
        page.on("console", lambda it: "Content Security" in it.text and complaints.append(it.text))
        page.on("dialog", lambda it: it.accept() if it.type == "confirm" else complaints.append(it.message))
        await page.goto(path)
        if person:
            await page.get_by_label("Your token").fill(console.tokens.issue(person))
            await page.keyboard.press("Enter")
            await expect(page.get_by_role("button", name="Sign out")).to_be_visible()
        return page

    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program)
        yield visit
        await browser.close()
    assert not complaints
