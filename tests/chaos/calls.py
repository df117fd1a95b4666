"""How an app calls the driver. Older releases import this too, so it uses only 0.1's public names."""

import asyncio
import json
import os

from perdure import ActionFailed
from perdure.testing import tool_call


async def outside(what, **fields):
    reader, writer = await asyncio.open_connection("127.0.0.1", int(os.environ["DRIVER_PORT"]))
    try:
        writer.write(json.dumps({"what": what, "pid": os.getpid(), **fields}).encode() + b"\n")
        return json.loads(await reader.readline())
    finally:
        writer.close()


async def script(request):
    """It asks again for as long as it is told that nothing happened."""
    await outside("work")
    last = request.messages[-1]["content"][-1]
    if request.step and not last.get("is_error"):
        return last["content"]
    return tool_call("refund", **json.loads(request.messages[0]["content"][0]["text"]))


async def pay(ctx):
    if payment := await outside("pay", key=ctx.idempotency_key, deadline=ctx.deadline.timestamp()):
        return payment
    raise ActionFailed("it came after its deadline")


async def find_payment(ctx):
    if payment := await outside("find", key=ctx.idempotency_key):
        return payment
    raise ActionFailed("the bank has no such payment")
