import asyncio

LONGEST_DAY = 5400  # virtual seconds. Most take three minutes, but a command with very bad luck rests for an hour.


async def within_a_day(work):
    """Virtual time is free, so somebody who waits in vain would otherwise hang the test."""
    day = asyncio.create_task(work)
    await asyncio.wait([day], timeout=LONGEST_DAY)
    assert day.done(), "somebody waits for ever"
    return day.result()
