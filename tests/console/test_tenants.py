"""Every route of the API and of the pages, as another tenant's owner, approver and operator."""

import asyncio
import html
import itertools
import re
from urllib.parse import quote

import pytest

from apps.shop import SCOPES
from console.conftest import ROUTES
from perdure import App
from rig.waiting import until

SECRET = "A-77"
BODIES = {
    "signal": {"name": "word"},
    "settle": {"happened": True},
    "submit": {"prompt": "Refund 1 for B"},
    "notice": {"text": "Hi"},
    "add_messages": {"messages": [{"role": "user", "content": "Hi"}]},
}
VERBS = {
    "/approvals": ["approve", "reject"],
    "/doubts": ["happened", "did-not-happen"],
    "/schedules": ["pause", "resume", "trigger", "delete"],
    "/runs": ["pause", "resume", "cancel", "restart"],
    "/conversations": ["submit", "cancel"],
}


def tenant_of(principal):
    tenant = principal.rpartition("-")[0] or "acme"
    return None if tenant == "staff" else tenant


@pytest.fixture
async def console(unstarted):
    shop = unstarted.shop.app()
    unstarted.shop.app = lambda: App(
        agents=shop.agents.values(),
        workflows=shop.workflows.values(),
        schedules=shop.schedules.values(),
        channels=shop.channels,
        alerts="ops",
        scopes=lambda it: SCOPES.get(it.rpartition("-")[2]),
        tenant=tenant_of,
    )
    return await unstarted.start()


@pytest.fixture
async def things(console):
    """Acme's, as the name and the id that each collection's routes take."""
    _, doubt = await console.ask_for(13, SECRET, "of-acme-2")
    turn, approval = await console.ask_for(250, SECRET, "of-acme")
    await console.rig.client.start("echo", "wait", id="of-acme", metadata={"order": SECRET})
    delivery = (await until((await console.rig.client_of("ops")).deliveries))[0]
    await console.rig.bare.drained()
    log = f"{console.rig.namespace.upper()}_LOG"
    return {
        "/runs": ("echo", "of-acme"),
        "/workflows": ("echo", ""),
        "/conversations": ("support", "of-acme"),
        "/agents": ("support", ""),
        "/approvals": ("", approval.id),
        "/doubts": ("", doubt.id),
        "/deliveries": ("ops", delivery.id),
        "/questions": ("", approval.id),  # which has the form of a question's id
        "/schedules": ("leap", ""),
        "submission": turn.id,
        "sequence": (
            await console.rig.bare.js.get_last_msg(log, f"{console.rig.namespace}.log.agent.support.acme:of-acme")
        ).seq,
    }


def requests(things):
    for route in ROUTES:
        collection = "/" + route.path.removeprefix("/api").split("/")[1]
        name, id = things.get(collection, ("", ""))
        for verb in VERBS[collection] if re.search("{verb}|{outcome}", route.path) else [""]:
            given = {"name": name, "id": quote(id, safe=""), "submission": things["submission"]}
            path = route.path.format(**given, verb=verb, outcome=verb, sequence=things["sequence"], index=0, key="none")
            named = {"/start": {"name": "echo"}, "/chat": {"name": "support"}}.get(path, {})
            named = {"submission": things["submission"]} if path.endswith("/draft") else named
            yield next(iter(route.methods)), path, named


async def answer(console, person, method, path, query):
    verb, body = path.rpartition("/")[2], {}
    if method == "PUT":
        body = {"json": {"when": "yearly", "workflow": "echo", "input": "Hi"}}
    elif method == "POST" and path.startswith("/api"):
        body = {
            "json": {"submission_id": "s"} if "/conversations" in path and verb == "cancel" else BODIES.get(verb, {})
        }
    elif method == "POST":
        body = {"data": {"signal": "word", "prompt": "Refund 1 for B", "submission": "s", "reason": "Why not"}}
    token = {"Authorization": f"Bearer {console.tokens.issue(person)}"}
    async with console.shared.stream(method, path, params=query, headers=token, **body) as response:
        is_stream = response.headers.get("content-type", "").startswith("text/event-stream")
        return response.status_code, "" if is_stream else (await response.aread()).decode()


async def test_no_route_shows_or_changes_anything_of_another_tenants(console, things):
    numbers, console.shared = itertools.count(), console.http()

    async def of_acme():
        commits = await console.rig.bare.commits()
        return [it for it in commits if ".acme:" in it["aggregate"] or it["aggregate"].startswith("schedule.leap.")]

    async def compare(role, method, path, query):
        asked = [path, path.replace("of-acme", "of-nobody")]
        (status, text), (ghost_status, _) = await asyncio.gather(
            *(answer(console, f"globex{next(numbers)}-{role}", method, it, query) for it in asked)
        )
        assert status == ghost_status and status < 500, (role, method, path, text)
        assert SECRET not in text and ("of-acme" in path or "of-acme" not in text), (role, method, path)
        return status

    before, routes = await of_acme(), list(requests(things))
    statuses = []
    for role in ("ana", "max", "ops"):
        statuses += await asyncio.gather(*(compare(role, *it) for it in routes))

    assert len(routes) > 60 and {200, 202, 303, 403, 404} <= set(statuses)
    assert await of_acme() == before
    assert (await answer(console, "globex-ops", "GET", "/api/runs/echo/of-acme", {"tenant": "acme"}))[0] == 403
    assert (await answer(console, "ops", "GET", "/metrics", {}))[0] == 403
    assert (await answer(console, "staff-ops", "GET", "/metrics", {}))[0] == 200


async def test_staff_follow_links_into_a_tenant(console, things):
    staff = console.http("staff-ops")

    def links(page, attribute):
        return [html.unescape(it) for it in re.findall(rf'{attribute}="(/runs/echo/[^"]+)"', page.text)]

    (link,) = links(await staff.get("/runs"), "href")
    page = await staff.get(link)
    assert link == "/runs/echo/of-acme?tenant=acme" and "in the tenant <bdi>acme" in page.text

    (cancel,) = [it for it in links(page, "action") if "/cancel" in it]
    assert (await staff.post(cancel, data={})).headers["location"] == link
    listed = (await staff.get("/api/runs", params={"tenant": "acme"})).json()["items"]
    assert [(it["tenant"], it["status"]) for it in listed] == [("acme", "cancelled")]
    assert (await staff.get("/api/runs", params={"tenant": "globex"})).json()["items"] == []
