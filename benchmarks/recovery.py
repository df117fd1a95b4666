"""How soon a second replica resumes a step, and how long `perdure --help` takes. Usage: recovery.py"""

import asyncio
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from harness import app_of, deployed

from perdure import App, Context, Step, workflow

GRACE_SECONDS = 0.5


async def hang_once(marker: str, ctx: Context) -> float:
    if ctx.attempt == 1:
        Path(marker).symlink_to(str(os.getpid()))
        await asyncio.sleep(600)
    return time.time()


@workflow
async def hanging(step: Step, marker: str) -> float:
    return await step.do("hang", hang_once, marker)


app = App(workflows=[hanging])


async def main() -> None:
    async with deployed(__file__, ["workflow", "notifier"], PERDURE_GRACE=str(GRACE_SECONDS)) as (deployment, client):
        for number, grace in ((signal.SIGKILL, 0), (signal.SIGTERM, GRACE_SECONDS)):
            delays = []
            for attempt in range(3):
                await deployment.start_service("workflow", app_of(__file__))
                marker = deployment.folder / f"{number.name}-{attempt}"
                run = await client.start(hanging, str(marker))
                while not marker.is_symlink():
                    await asyncio.sleep(0.01)
                await asyncio.sleep(attempt)  # at different points between heartbeats
                next(it for it in deployment.children if str(it.process.pid) == marker.readlink().name).send(number)
                sent = time.time()
                delays.append(await run.result(timeout=60) - sent - grace)
            print(f"{number.name}: resumed after {', '.join(f'{it:.2f}' for it in delays)} s")
    times = []
    for _ in range(9):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "perdure", "--help"], check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - began)
    print(f"perdure --help: median {median(times):.2f} s")


if __name__ == "__main__":
    asyncio.run(main())
