import shutil
from contextlib import AsyncExitStack

import httpx2
import pytest
from playwright.async_api import async_playwright, expect

from apps.shop import Shop
from perdure.hosting.probes import application, listening
from perdure.hosting.serving import build_service
from perdure_console.web.tokens import Tokens
from perdure_shared.jetstream.host import Host
from perdure_shared.settings import Settings
from rig.processes import needed
from rig.waiting import until

expect.set_options(timeout=30_000)


class Console:
    """The shop's services, and the console on a port of its own."""

    def __init__(self, rig, stack, folder):
        self.rig, self.stack, self.shop = rig, stack, Shop()
        self.tokens = Tokens(folder / "tokens")

    async def start(self, **settings):
        app = self.shop.app()
        await self.rig.serve(app=app, console_tokens=self.tokens.path, **settings)
        host = Host(
            "console", Settings(**self.rig.settings), lambda it: build_service("console", app, it), lambda: None
        )
        web = await self.stack.enter_async_context(application("console", host, app))
        port = await self.stack.enter_async_context(listening(web, "127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{port.number}"
        await self.stack.enter_async_context(host.running())
        return self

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
async def unstarted(rig, api, tmp_path):
    async with AsyncExitStack() as stack:
        yield Console(rig, stack, tmp_path)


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
