"""A shell, into which the examples of a page are typed."""

import asyncio
import os
import re
import shlex
import signal
import subprocess
from contextlib import asynccontextmanager


class Terminal:
    def __init__(self, folder):
        self.folder = folder

    async def begin(self, script):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return await asyncio.create_subprocess_exec(
            "bash", "-ec", script, cwd=self.folder, start_new_session=True, **pipes
        )

    async def type(self, script, **placeholders):
        for name, value in placeholders.items():
            script = re.sub(rf"(?<= |/)\$?{name}\b", lambda _, value=value: shlex.quote(value), script)
        process = await self.begin(script)
        out = (await process.communicate())[0].decode()
        assert process.returncode == 0, out
        return out

    @asynccontextmanager
    async def running(self, script):
        process = await self.begin(script)
        try:
            yield process
        finally:
            os.killpg(process.pid, signal.SIGINT)
            await process.wait()

    @asynccontextmanager
    async def meanwhile(self, script, until_it_says):
        async with self.running(script) as process:
            yield (await process.stdout.readuntil(until_it_says)).decode()
