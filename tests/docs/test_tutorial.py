"""The tutorial, from top to bottom, as a newcomer would go through it."""

import os
import re
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from docs.pages import fenced
from docs.terminal import Terminal
from perdure import Client
from rig.ports import free_ports
from rig.waiting import until


class Newcomer:
    def __init__(self, folder, stack):
        self.terminal = Terminal(folder)
        self.stack = stack
        self.dev = None
        self.approval = ""
        self.screen = ""  # since the last output that the page shows

    async def save(self, code):
        name = re.match(r"# (\w+\.py)\n", code)[1]
        (self.terminal.folder / name).write_text(code)
        if self.dev is not None:
            await self.dev.stdout.readuntil(b"Reloaded.")

    async def type(self, line):
        if line.startswith("cd "):
            self.terminal.folder /= line.removeprefix("cd ")
        elif line.startswith("perdure dev"):
            self.dev = await self.stack.enter_async_context(self.terminal.running(line))
            self.screen += (await self.dev.stdout.readuntil(b"stops it.")).decode()
        elif line == "perdure approvals":
            async with Client() as client:  # nobody types as fast as this
                await until(client.approvals)
            listed = await self.terminal.type(line)
            self.screen += listed
            self.approval = listed.split()[0]
        else:
            self.screen += await self.terminal.type(line, ID=self.approval)

    def sees(self, lines):
        """In this order, among others. An ellipsis stands for anything."""
        patterns = (re.escape(line).replace("…", ".*") for line in lines.splitlines())
        assert re.search(r"(?s:.*?)".join(f"^{it}$" for it in patterns), self.screen, re.M), self.screen
        self.screen = ""


@pytest.mark.timeout(300)
async def test_it_goes_as_it_says(tmp_path, monkeypatch):
    monkeypatch.setenv("PERDURE_NATS_URL", f"nats://127.0.0.1:{free_ports(1)[0]}")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    async with AsyncExitStack() as stack:
        newcomer = Newcomer(tmp_path, stack)
        for language, block in fenced("tutorial"):
            if language == "python":
                await newcomer.save(block)
            elif language == "text":
                newcomer.sees(block)
            else:
                for line in block.splitlines():
                    await newcomer.type(line)

    shop = tmp_path / "shop"
    assert [line.split()[0] for line in (shop / "payments.txt").read_text().splitlines()] == ["A-2", "A-3"]
    assert "(reconcile)" in (shop / "report.html").read_text()

    app = shop / "app.py"
    app.write_text(app.read_text().replace("(ApprovalRejected, ActionFailed)", "ApprovalRejected"))
    assert re.search(r"crashed .*\(crash point \d+\)", await newcomer.terminal.type("! pytest -q"))
