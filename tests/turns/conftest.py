import pytest

from perdure import File
from perdure.audit.log_copy import LogCopy
from perdure.audit.replay import rebuild
from perdure.audit.source import Live
from perdure_shared.domain.address import Address

PNG = File(b"\x89PNG\r\n\x1a\n a picture", name="dent.png")
PDF = File(b"%PDF-1.7 a claim", name="claim.pdf")


def linked(url):
    return {"type": "image", "source": {"type": "url", "url": url}}


def user(*content):
    return [{"role": "user", "content": list(content)}]


async def chat_with(rig, agent, *others, **settings):
    return (await rig.serve(agent, *others, services=["agent", "notifier"], **settings)).conversation(agent, "c")


@pytest.fixture
def replayed(rig):
    """The requests of the conversation `c`, as `audit replay` rebuilds them."""

    async def requests(agent="a"):
        log_copy = await LogCopy.of(await Live.of(await rig.world()))
        return (await rebuild(log_copy, Address("agent", agent, "c"), None)).requests

    return requests
