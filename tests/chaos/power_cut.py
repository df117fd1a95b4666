"""Cuts the power under load, again and again. Usage: python -m chaos.power_cut [CUTS] [unsynced].

NATS stores on an ext4 file system of its own, which is told to drop all that is not yet on its device. Every process
dies with it, but for the client and the bank. `unsynced` turns syncing off, and so shows that this can fail.
Needs Linux and root, for the loop mount. Bounded in count and time, and on loopback.
"""

import asyncio
import fcntl
import os
import signal
import struct
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from chaos.run import SECONDS_AT_MOST, Chaos
from perdure import Client, WaitTimeout
from perdure_shared.jetstream.admin import Admin
from perdure_shared.settings import Settings
from rig.waiting import until

RUNS_A_CUT = 100
CUTS_A_RUN = 3  # five with no progress between them would end it as a crash loop
SERVICES = ["agent", "workflow", "notifier"] * 2
_EXT4_IOC_SHUTDOWN, _WITHOUT_FLUSHING = 0x8004587D, 2


class Disk:
    def __init__(self, image, place):
        self.image, self.place = image, place
        place.mkdir()
        subprocess.run(["mkfs.ext4", "-q", image, "1G"], check=True, stdout=subprocess.DEVNULL)

    def mount(self):
        """The journal is committed only for a sync."""
        subprocess.run(["mount", "-o", "loop,commit=600", self.image, self.place], check=True)

    def unmount(self):
        subprocess.run(["umount", self.place], check=True)

    def lose_power(self):
        descriptor = os.open(self.place, os.O_RDONLY)
        try:
            fcntl.ioctl(descriptor, _EXT4_IOC_SHUTDOWN, struct.pack("I", _WITHOUT_FLUSHING))
        finally:
            os.close(descriptor)


class PowerCuts(Chaos):
    def __init__(self, folder):
        super().__init__(folder, 1)
        self.disk = Disk(folder / "disk", folder / "n0")

    async def boot(self):
        self.disk.mount()
        await self.start_server(0)

    async def start_services(self):
        self.replicas.clear()
        await asyncio.gather(*map(self.start_replica, SERVICES))

    async def cut(self, admin):
        """The last commit that anyone could have seen must still be there."""
        seen = await admin.log.last(admin.world.subjects.log(">"))
        machine = [self.servers[0], *self.replicas]
        for child in machine:
            child.send(signal.SIGSTOP)
        self.counts["cuts inside an effect"] += self.outside.busy([it.process.pid for it in self.replicas], ["pay"])
        self.counts["cuts just after a batch"] += "Nats-Batch-Id" in seen.headers
        self.disk.lose_power()
        await asyncio.gather(*(child.stop(grace=0) for child in machine))
        self.disk.unmount()
        await self.boot()
        await admin.connection.wait_until_up(30)
        assert await admin.log.next(seen.subject, seen.sequence - 1) == seen, f"commit {seen.sequence} was lost"
        await self.start_services()

    async def let_end(self, starts):
        """One that stays in doubt is left to the judge."""
        with suppress(WaitTimeout):
            for run in await asyncio.gather(*starts):
                await run.result(timeout=60)

    async def run(self, cuts):
        bank = await self.open_the_bank()
        await self.boot()
        await self.start_services()
        os.sync()  # so that even an unsynced server keeps its streams
        settings, starts = Settings(nats_url=self.deployment.url), []
        async with bank, Client(settings.nats_url, timeout=300) as client, Admin.connect(settings) as admin:
            for _ in range(cuts):
                await self.let_end(starts[-CUTS_A_RUN * RUNS_A_CUT : (1 - CUTS_A_RUN) * RUNS_A_CUT])
                starts += [self.begin(client, len(starts) + index) for index in range(RUNS_A_CUT)]
                await until(starts[-RUNS_A_CUT].done)
                await asyncio.sleep(self.chance.uniform(0, 2))
                await self.cut(admin)
            return await self.see_to_the_end(client, admin, starts)


async def main(cuts, *, is_synced):
    if os.geteuid() != 0:
        sys.exit("the power cut needs root, to mount a file system of its own")
    with tempfile.TemporaryDirectory() as folder:
        driver = PowerCuts(Path(folder))
        driver.is_synced = is_synced
        try:
            async with asyncio.timeout(SECONDS_AT_MOST):
                print(f"{cuts} power cuts: {await driver.run(cuts)}")
        finally:
            await driver.deployment.stop(grace=0)
            if os.path.ismount(driver.disk.place):
                driver.disk.unmount()


if __name__ == "__main__":
    numbers = [int(it) for it in sys.argv[1:] if it != "unsynced"]
    asyncio.run(main(numbers[0] if numbers else 20, is_synced="unsynced" not in sys.argv))
