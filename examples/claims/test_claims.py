"""The routes, the database and all of Perdure's services, in a simulation. Run `pytest` in this folder."""

import json
import os
from pathlib import Path

import httpx2
import pytest

os.environ.pop("ANTHROPIC_API_KEY", None)  # before the agents choose their models

from app import app
from database import Claim, Database
from resources import Bank, Deps, Vendor
from web import api

PDF = Path(__file__).with_name("claim.pdf").read_bytes()


class Office(Bank, Vendor):
    """Also the bank and the vendor, to see what they are asked."""

    def __init__(self, simulation, folder):
        self.db = Database(f"sqlite:///{folder}/claims.db")
        self.sim = simulation(app, deps=Deps(self.db, vendor=self, bank=self))
        self.paid, self.screened_at = [], []
        api.state.client = self.sim.client("web")
        api.state.db = self.db

    def transfer(self, to, cents, reference):
        self.paid.append((to, cents))
        return reference

    def is_suspicious(self, customer, cents):
        self.screened_at.append(self.sim.now)
        return super().is_suspicious(customer, cents)

    async def ask(self, user, method, path, **options):
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(api), base_url="http://office") as browser:
            return await browser.request(method, path, auth=(user, "any"), **options)

    async def upload(self, user, id, pdf=PDF):
        return await self.ask(user, "POST", "/claims", data={"id": id, "customer": "Dana"}, files={"pdf": ("a", pdf)})

    async def statuses(self, user):
        return {it["id"]: it["status"] for it in (await self.ask(user, "GET", "/claims")).json()}

    async def approvals(self, user):
        return [it["id"] for it in (await self.ask(user, "GET", "/approvals")).json()]

    async def decide(self, user, id, approved=True):
        return (await self.ask(user, "POST", "/approvals", json={"id": id, "approved": approved})).status_code

    async def say(self, user, message):
        """The words that are streamed back."""
        if isinstance(message, str):
            message = {"id": message, "role": "user", "parts": [{"type": "text", "text": message}]}
        lines = (await self.ask(user, "POST", "/chat/Dana", json={"messages": [message]})).text.splitlines()
        events = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]
        return "".join(event.get("delta", "") for event in events)


@pytest.fixture
def office(simulation, tmp_path):
    return Office(simulation, tmp_path)


async def test_a_claim_is_read_screened_at_night_and_paid_once_two_managers_agree(office):
    await office.upload("ana@acme", "C-1")
    assert await office.statuses("ana@acme") == {"C-1": "read"}

    await office.sim.advance("1 day")
    (approval,) = await office.approvals("max@acme")
    assert await office.decide("ana@acme", approval) == 403
    assert [await office.decide("max@acme", approval) for _ in range(2)] == [200, 200]
    assert office.paid == []

    await office.sim.restart("workflow")
    await office.decide("eve@acme", approval)
    await office.sim.advance("2 days")
    assert office.paid == [("Dana", 42_050)]
    assert await office.statuses("ana@acme") == {"C-1": "paid"}
    await office.sim.check()


async def test_what_is_rejected_suspicious_or_unreadable_is_not_paid(office):
    for id, pdf in (("C-1", PDF), ("C-2", PDF.replace(b"420.50", b"99000.00")), ("C-3", b"%PDF-1.4")):
        await office.upload("ana@acme", id, pdf)
    assert (await office.upload("ana@acme", "C-4", b"a letter")).status_code == 400

    await office.ask("max@acme", "POST", "/nightly")
    await office.decide("max@acme", *await office.approvals("max@acme"), approved=False)

    assert await office.statuses("ana@acme") == {"C-1": "rejected", "C-2": "suspicious", "C-3": "unreadable"}
    assert office.paid == []


async def test_two_tenants_may_use_one_number_and_see_nothing_of_each_other(office):
    await office.upload("ana@acme", "C-1")
    assert await office.statuses("bob@globex") == {}
    await office.upload("bob@globex", "C-1", PDF.replace(b"420.50", b"100.00"))
    await office.sim.advance("1 day")

    (of_acme,), (of_globex,) = await office.approvals("max@acme"), await office.approvals("kim@globex")
    assert await office.decide("kim@globex", of_acme) == 404
    await office.decide("kim@globex", of_globex)
    await office.decide("lee@globex", of_globex)

    assert office.paid == [("Dana", 10_000)]
    assert await office.statuses("ana@acme") == {"C-1": "waits for approval"}


async def test_the_batches_of_both_tenants_together_keep_to_the_vendors_limit(office):
    for number in range(40):
        office.db.save(Claim(("acme", "globex")[number % 2], f"C-{number}", "Dana", "read", cents=2_000_000))

    await office.sim.advance("3h")

    times = office.screened_at
    assert len(times) == 40
    assert all((later - earlier).total_seconds() >= 60 for earlier, later in zip(times, times[30:], strict=False))


async def test_the_chat_remembers_a_customer_for_colleagues_and_not_for_other_tenants(office):
    await office.say("ana@acme", "Remember she prefers the phone")

    assert "she prefers the phone" in await office.say("max@acme", "Who is this?")
    assert "she prefers the phone" not in await office.say("bob@globex", "Who is this?")


async def test_the_chat_asks_which_claim_and_still_waits_the_next_day(office):
    for id in ("C-1", "C-2"):
        await office.upload("ana@acme", id)
    await office.say("ana@acme", "How is the claim doing?")
    await office.sim.advance("1 day")

    reply = (await office.ask("ana@acme", "GET", "/chat/Dana")).json()[-1]
    assert reply["parts"][-1]["toolMetadata"]["question"]["text"] == "Which claim: C-1 or C-2?"
    reply["parts"][-1] |= {"state": "output-available", "output": "C-2"}

    assert await office.say("ana@acme", reply) == "C-2: read."
