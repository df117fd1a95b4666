"""How an app calls the driver. Older releases import this too, so it uses nothing of Perdure."""

import asyncio
import json
import os


async def outside(what, **fields):
    reader, writer = await asyncio.open_connection("127.0.0.1", int(os.environ["DRIVER_PORT"]))
    try:
        writer.write(json.dumps({"what": what, "pid": os.getpid(), **fields}).encode() + b"\n")
        return json.loads(await reader.readline())
    finally:
        writer.close()
