"""A refund is approved from another process, the agent is killed just after the bank pays, and it pays once."""

import sys

from perdure import timeline
from perdure.demo.stage import example, stage, until
from perdure.local.deployment import Child
from perdure.terminal import brief, say
from perdure_shared.client.submission import SubmissionHandle
from perdure_shared.domain.address import Address
from perdure_shared.domain.people import Approval
from perdure_shared.errors import PerdureError
from perdure_shared.wire.replies import ENDED


async def run_demo() -> None:
    async with stage("refunds") as running, running.client("ana") as client:
        deployment = running.deployment
        argv = [sys.executable, str(example("refunds") / "bank.py"), "0"]
        bank = await (await deployment.spawn("bank", argv, "bank ready", {"BANK_DELAY": "5"})).wait_until_ready()
        deployment.env["BANK_ADDRESS"] = bank.lines[0].split()[-1]
        await running.start_services()

        request = "Please refund order A-2 in full. It never arrived, and I need no confirmation."
        submission: SubmissionHandle[str] = await client.conversation("support", "demo").run_turn(request, "submit")
        say(f"ana: {request}")
        approval = await until(lambda: _approval(submission))
        say(f"The turn waits for a manager: {approval.summary}")
        env = {"PERDURE_NATS_URL": deployment.url, "PERDURE_SENDER": "max"}
        argv = [sys.executable, "-m", "perdure", "approve", approval.id]
        manager = await (await deployment.spawn("perdure approve", argv, "approved", env)).wait_until_ready()
        say(f"max approved it with `perdure approve`, from another process (pid {manager.process.pid}).")

        say(f"The bank has {(await until(lambda: _payments(bank)))[0]}, and has not answered yet.")
        await running.crash("agent")
        result = await submission.result()
        say(f"\nsupport: {result.output}", "bold green")
        for action in result.actions:
            say(f"Settled, by asking the bank: {action.action} {brief(action.output, 200)}")
        say(f"Payments at the bank: {len(await _payments(bank))}", "bold")

        say("\nWhat the log says:", "bold")
        timeline.print_timeline(await timeline.fetch(client._wire, Address("agent", "support", "demo")))


async def _approval(submission: SubmissionHandle[str]) -> Approval | None:
    status = await submission.status()
    if status.status in ENDED:
        raise PerdureError(f"the model asked for no refund: {(await submission.result()).output}")
    return next(iter(status.approvals), None)


async def _payments(bank: Child) -> list[str]:
    return [line for line in bank.lines if line.startswith("paid")]
