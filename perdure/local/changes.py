"""Hears of Python files that are saved, under this folder or the app's."""

import asyncio
import os
import sys
from contextlib import suppress
from importlib.util import cache_from_source
from pathlib import Path

import watchfiles

from perdure.terminal import say


class Changes:
    """Those that come while nobody takes them count as one."""

    def __init__(self) -> None:
        self.next: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    def take(self) -> str:
        """The name of a file that has changed."""
        taken = self.next
        self.next = asyncio.get_running_loop().create_future()
        return taken.result()

    async def watch(self, app: str) -> None:
        source = app.rpartition(":")[0]
        folders = {Path.cwd(), Path(source).resolve().parent} if source.endswith(".py") else {Path.cwd()}
        packages = [it for it in sys.path if Path(it).name == "site-packages"]
        only_python = watchfiles.PythonFilter(ignore_paths=packages)
        try:
            async for changes in watchfiles.awatch(*folders, watch_filter=only_python, ignore_permission_denied=True):
                self._note(sorted(path for _, path in changes))
        except OSError as error:
            say(f"Changes are not reloaded, since the files cannot be watched: {error}", "bold")

    def _note(self, paths: list[str]) -> None:
        for path in paths:
            with suppress(OSError):  # Python takes an edit of the same size, within the same second, for none
                Path(cache_from_source(path)).unlink()
        if not self.next.done():
            self.next.set_result(os.path.relpath(paths[0]))
