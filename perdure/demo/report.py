"""The main job: a workflow asks an agent for a typed draft, and the agent is killed in mid-turn."""

from perdure import timeline
from perdure.demo.stage import stage, until
from perdure.terminal import print_json, say
from perdure_shared.client.client import Client
from perdure_shared.client.run import RunHandle
from perdure_shared.domain.address import Address
from perdure_shared.wire.replies import ENDED, RunStatus


async def run_demo() -> None:
    async with stage("report") as running, running.client("demo") as client:
        await running.start_services()
        run: RunHandle[object] = await client.start("report", {"topic": "outages"}, id="demo")
        say("Started the workflow `report`. It asks the agent `analyst` for a Draft.")
        conversation = await until(lambda: _prompted(run))
        await until(lambda: _has_used_a_tool(client, conversation, run))
        say("The agent is in mid-turn: its tool has returned, and the model is writing.")
        await running.crash("agent")

        for approval in (await until(lambda: _waits_or_ended(run))).approvals:
            await client.approve(approval, "reads well")
            say("The run has its draft, and waits for a review. Approved it.")
        draft = await run.result()
        say("\nThe run completed, with this Draft:", "bold green")
        print_json(draft)

        say("\nWhat the log says:", "bold")
        commits = await timeline.fetch(client._wire, Address("workflow", "report", run.id))
        commits += await timeline.fetch(client._wire, conversation)
        timeline.print_timeline(sorted(commits, key=lambda commit: commit["at"]), with_source=True)


async def _prompted(run: RunHandle[object]) -> Address | None:
    return next((Address.parse(step.asked) for step in (await run.status()).steps if step.asked), None)


async def _has_used_a_tool(client: Client, conversation: Address, run: RunHandle[object]) -> bool:
    if (await run.status()).status in ENDED:
        await run.result()  # raises what went wrong, such as a bad key
    history = await client.conversation(conversation.name, conversation.id).history()
    return any(message.source != "submission" for message in history)


async def _waits_or_ended(run: RunHandle[object]) -> RunStatus | None:
    status = await run.status()
    return status if status.approvals or status.status in ENDED else None
