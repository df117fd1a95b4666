"""1,000 turns at once in one agent process, through the real SDK, to a model that takes 5 s. Usage: turns.py"""

import asyncio
import sys
from pathlib import Path
from typing import Any

from harness import cpu_seconds, deployed, load, memory

from perdure import Agent, App
from perdure.hosting.loops import run_loop

AT_ONCE, MODEL_SECONDS = 1_000, 5

app = App(agents=[Agent("slow", instructions="You take your time.")])


def messages_api() -> Any:
    """The tests' local server. It is imported late, since the measured services load this file too."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from rig.messages_api import MessagesApi

    return MessagesApi()


async def main() -> None:
    async with messages_api() as api:
        env = {"ANTHROPIC_BASE_URL": api.url, "ANTHROPIC_API_KEY": "local", "PERDURE_CONCURRENCY": str(2 * AT_ONCE)}
        async with deployed(__file__, ["agent", "notifier"], **env) as (deployment, client):

            async def turn(number: int) -> None:
                assert (await client.conversation("slow").run_turn(f"Question {number}")).output == "Hello."

            await load(turn, 100)
            api.respond = lambda request: asyncio.sleep(MODEL_SECONDS, "Hello.")
            agent = next(it for it in deployment.children if it.name == "agent")
            for each in (1, 6):
                before = cpu_seconds(agent)
                seconds = await load(turn, each * AT_ONCE, AT_ONCE)
                print(
                    f"{each * AT_ONCE:,} turns, {AT_ONCE:,} at once: {seconds:.1f} s, "
                    f"{seconds / (each * MODEL_SECONDS):.2f} times the ideal; "
                    f"{1000 * (cpu_seconds(agent) - before) / (each * AT_ONCE):.1f} CPU-ms each; {memory(deployment)}"
                )


if __name__ == "__main__":
    run_loop(main())
