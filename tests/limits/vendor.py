import asyncio


class Vendor:
    """Notes who calls it and when, and how many at once."""

    def __init__(self, seconds=1.0):
        self.seconds = seconds
        self.order, self.times = [], []
        self.inside = self.most = 0

    async def call(self, label: str = "") -> str:
        self.order.append(label)
        self.times.append(asyncio.get_running_loop().time())
        self.inside += 1
        self.most = max(self.most, self.inside)
        try:
            await asyncio.sleep(self.seconds)
        finally:
            self.inside -= 1
        return label

    def most_within(self, seconds):
        return max(sum(first <= it < first + seconds - 1e-6 for it in self.times) for first in self.times)


def tenant_of(principal):
    return principal.rpartition(":")[0] or None


async def results(runs):
    return [await run.result() for run in runs]
