"""Lets a test count what a process did, and hold it there."""

import asyncio
import os
from pathlib import Path

FOLDER = Path(os.environ["TEST_FOLDER"])


def note(name, detail=""):
    with (FOLDER / "effects").open("a") as file:
        file.write(f"{name}\t{os.getpid()}\t{detail}\n")


def is_held(name):
    return (FOLDER / f"hold {name}").exists()


async def effect(name, detail=""):
    note(name, detail)
    while is_held(name):
        await asyncio.sleep(0.02)
