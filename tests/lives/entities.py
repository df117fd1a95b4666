"""An entity that rolls over, and a debounce."""

import asyncio
from contextlib import suppress

from pydantic import BaseModel

from perdure import Context, Step, WaitTimeout, workflow


class Policy(BaseModel):
    paid: list[int] = []


def policy_of(every, **options):
    """It continues after so many premiums, and ends at a premium of 0."""

    @workflow(**options)
    async def policy(step: Step, policy: Policy) -> list[int]:
        for _ in range(every):
            if (amount := await step.wait_for_signal("premium", output=int)) == 0:
                return policy.paid
            policy.paid.append(amount)
            await step.update_state({"paid": policy.paid})
        await step.continue_as_new(policy)

    return policy


def debounce_into(batches, quiet="10s"):
    async def flush(batch: list[int], ctx: Context) -> None:
        await asyncio.sleep(1)
        batches[ctx.idempotency_key] = batch

    @workflow
    async def debounce(step: Step) -> None:
        batch = [await step.wait_for_signal("edit", output=int)]
        with suppress(WaitTimeout):
            while True:
                batch.append(await step.wait_for_signal("edit", output=int, timeout=quiet))
        await step.do("flush", flush, batch)

    return debounce
