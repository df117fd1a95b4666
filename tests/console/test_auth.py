"""Who gets in."""

import re

import pytest

from console.conftest import ROUTES
from perdure import PerdureError
from perdure_console.web.tokens import Tokens
from rig.processes import perdure
from rig.waiting import until


async def test_with_no_tokens_only_health_and_the_description_answer(console):
    nobody, guesser = console.http(Origin=console.url), console.http(Authorization="Bearer x", Cookie="perdure_token=")
    routes = [(next(iter(it.methods)), re.sub(r"{\w+}", "x", it.path)) for it in ROUTES]

    for method, path in [*routes, ("GET", "/metrics"), ("GET", "/docs"), ("GET", "/healthz/%2e%2e/api/me")]:
        for client in (nobody, guesser):
            assert (await client.request(method, path)).status_code == 401, path
    assert len(routes) > 50
    assert [(await nobody.get(it)).status_code for it in ("/healthz", "/readyz", "/openapi.json")] == [200] * 3


async def test_a_token_from_the_command_line_works_until_it_is_revoked(console):
    env = {"PERDURE_CONSOLE_TOKENS": str(console.tokens.path)}
    token = (await perdure("token", "Zoë Ng", env=env)).out.strip()
    client = console.http(Authorization=f"Bearer {token}")

    assert (await client.get("/api/me")).json() == {"name": "Zoë Ng"}
    assert token not in console.tokens.path.read_text()
    console.tokens.revoke("Zoë Ng")
    assert (await client.get("/api/me")).status_code == 401


@pytest.mark.parametrize("name", ["_console", "", "a\nb", " a"])
def test_a_token_is_for_a_person(tmp_path, name):
    with pytest.raises(PerdureError, match="cannot be a person's name"):
        Tokens(tmp_path / "tokens").issue(name)


async def test_a_cookie_acts_only_from_the_consoles_own_pages(console):
    browser, token = console.http(), console.tokens.issue("ana")
    link = {"token": token, "next": "//elsewhere.example"}
    assert (
        "set-cookie"
        not in (await browser.get("/sign-in", params=link, headers={"Sec-Fetch-Site": "cross-site"})).headers
    )
    signed_in = await browser.get("/sign-in", params=link)
    assert signed_in.headers["location"] == "/" and "HttpOnly" in signed_in.headers["set-cookie"]

    for path in ("/api/runs/echo", "/runs/echo", "/sign-out", "/sign-in"):
        for headers in ({}, {"Origin": "null"}, {"Origin": "http://127.0.0.1:1"}, {"Sec-Fetch-Site": "same-site"}):
            assert (await browser.post(path, json={"input": "x"}, headers=headers)).status_code == 403
    assert (
        await browser.post("/api/runs/echo", json={"input": "x"}, headers={"Origin": console.url})
    ).status_code == 202
    policy = (await browser.get("/")).headers["content-security-policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy


async def test_it_answers_to_its_own_names_and_notices_link_there(unstarted):
    console = await unstarted.start(console_url="https://perdure.example/")
    max = console.http("max", Host="perdure.example")
    await console.ask_for(250, conversation="a/b c")

    assert (await console.http("max", Host="rebound.example").get("/api/me")).status_code == 421
    (notice,) = await until(lambda: console.shop.alerts)
    assert notice.url.startswith("https://perdure.example/approvals/")
    assert ">Approve<" in (await max.get(notice.url.removeprefix("https://perdure.example"))).text


@pytest.mark.parametrize(("proxies", "status"), [(None, 401), ("192.0.2.0/24", 401), ("192.0.2.1, 127.0.0.1", 200)])
async def test_a_proxys_header_counts_only_from_a_trusted_address(unstarted, proxies, status):
    console = await unstarted.start(console_proxy_header=proxies and "X-User", console_proxies=proxies)
    client = console.http(**{"X-Forwarded-For": "192.0.2.1"})

    assert (await client.get("/api/me", headers={"X-User": "max"})).status_code == status
    for names in (["_agent"], ["ops", "max"], [""]):
        assert (await client.get("/api/me", headers=[("X-User", it) for it in names])).status_code == 401
    assert (await client.post("/api/runs/echo", json={}, headers={"X-User": "max"})).status_code in (401, 403)


async def test_a_scraper_with_a_token_may_call_it_by_any_name_and_a_cookie_may_not(console):
    cookie = f"perdure_token={console.tokens.issue('ops')}"

    assert (await console.http("ops", Host="console:8000").get("/metrics")).status_code == 200
    assert (await console.http(Host="rebound.example", Cookie=cookie).get("/metrics")).status_code == 401
