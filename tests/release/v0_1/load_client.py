"""A user's program, which the release itself runs from before the upgrade until after it.

It starts every case, and sees most of them through. It prints a line for each run that is accepted or has ended.
"""

import asyncio

from perdure import Client, PerdureError
from release.v0_1.load_app import Case, Refund, refunding

RUNS = 320
KEYS = 80
AT_ONCE = 30


def case_of(number):
    """Each key comes twice in a row, and twice again much later. Two keys share a lock, and one needs approval."""
    key = number // 2 % KEYS
    refund = Refund(order=key // 2, amount="500.00" if key % 2 else "9.90")
    return Case(refund=refund, waits_for=("approval", "signal", "nothing")[number % 3], nap=1 + number % 5)


def is_left_waiting(order):
    """For today's code to approve and signal."""
    return order % 4 == 0


async def see_through(client, number, slots):
    case = case_of(number)
    async with slots:
        run = await client.start(refunding, case, id=f"r{number}")
        print("accepted", run.id, flush=True)
        if is_left_waiting(case.refund.order):
            return
        if case.waits_for == "signal":
            await run.signal("confirmed")
        print("ended", run.id, await run.result(), flush=True)


async def approve(client):
    while True:
        try:
            for approval in await client.approvals(limit=200):
                if not is_left_waiting(approval.input["order"]):
                    await client.approve(approval)
        except PerdureError as error:
            # The console is down for the upgrade, or another call has settled the key.
            if error.code not in ("unavailable", "conflict"):
                raise
        await asyncio.sleep(0.2)


async def look_around(client):
    """The kinds of request that the load has not made, once only today's services are left to answer."""
    conversation = client.conversation("support", "last")
    stream = conversation.run_turn(case_of(0).refund.model_dump_json(), "stream")
    chunks = [chunk async for chunk in stream]
    assert chunks[-1].status == "completed"
    assert (await conversation.history())[-1].text == (await stream.result()).output
    assert (await conversation.status()).pending == 0
    assert [it.status for it in await conversation.submissions()] == ["completed"]
    assert (await client.start(refunding, case_of(8), id="r8")).duplicate
    assert (await client.get_run(refunding, "r8").status()).steps[-1].id == "book"
    assert len(await client.runs(refunding, status="completed", limit=10)) == 10


async def main():
    slots = asyncio.Semaphore(AT_ONCE)
    async with (
        Client(sender="ana", timeout=120) as ana,
        Client(sender="max", timeout=10) as approver,
        asyncio.TaskGroup() as tasks,
    ):
        print("connected", flush=True)
        approving = tasks.create_task(approve(approver))
        await asyncio.gather(*(see_through(ana, number, slots) for number in range(RUNS)))
        approving.cancel()
        await look_around(ana)


if __name__ == "__main__":
    asyncio.run(main())
