"""Whether a step costs more late in a long run: milliseconds for each, in each fifth of it. Usage: long_runs.py"""

import asyncio
import tempfile
from itertools import pairwise
from pathlib import Path

from perdure import App, Client, Step, workflow
from perdure.local import LocalDeployment, find_nats_server
from perdure_shared.settings import Settings


async def nothing() -> None: ...


@workflow
async def loop(step: Step, shape: tuple[str, int]) -> list[float]:
    (kind, count), marks = shape, [await step.now()]
    for number in range(1, count + 1):
        await (step.do(f"s{number}", nothing) if kind == "steps" else step.child(f"s{number}", brief))
        if number % (count // 5) == 0:
            marks.append(await step.now())
    return [5000 * (end - start).total_seconds() / count for start, end in pairwise(marks)]


@workflow
async def brief(step: Step) -> None: ...


app = App(workflows=[loop, brief])


async def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        deployment = LocalDeployment(Path(folder), {})
        try:
            await deployment.start_nats(find_nats_server(Settings.load().nats_server))
            await deployment.start_services(f"{Path(__file__).resolve()}:app", ["workflow", "notifier"])
            async with Client(deployment.url, namespace="perdure") as client, asyncio.timeout(900):
                for kind, count in (("steps", 50_000), ("waits", 5_000)):
                    times = await (await client.start(loop, (kind, count))).result()
                    print(f"{count:,} {kind}: {', '.join(f'{it:.2f}' for it in times)} ms")
        finally:
            await deployment.stop(grace=0)


if __name__ == "__main__":
    asyncio.run(main())
