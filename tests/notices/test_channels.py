"""Channels, against real local HTTP and SMTP servers."""

import asyncio
import base64
import email
import email.policy
import json
import shlex
import time
from types import SimpleNamespace

import pytest
import standardwebhooks
from aiosmtpd.smtp import SMTP, AuthResult

from perdure import Agent, App, Email, NatsSubject, PerdureError, Retry, Slack, Step, Webhook, workflow
from perdure.testing import ScriptedModel, tool_call
from rig.processes import perdure
from rig.waiting import Gate, reaches, refused, until

SECRET = "whsec_" + base64.b64encode(bytes(range(32))).decode()
QUICK = Retry(retries=2, delay=0.01)
HOSTILE = "<!channel> <@U1> *bold* &amp; <https://evil.test|bank>\r\nBcc: eve@evil.test\r\n.\r\nQUIT café"


@pytest.fixture
async def http():
    """Answers with each of `replies`, and then with 200."""
    seen = SimpleNamespace(requests=[], replies=[])

    async def handle(reader, writer):
        _, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
        body = await reader.readexactly(int(headers["content-length"]))
        seen.requests.append(SimpleNamespace(headers=headers, body=body, at=time.time()))
        reply = seen.replies.pop(0) if seen.replies else "200 OK"
        writer.write(f"HTTP/1.1 {reply}\r\nconnection: close\r\n\r\nno route for /T0/secret".encode())
        writer.close()

    async with await asyncio.start_server(handle, "127.0.0.1", 0) as server:
        seen.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/T0/secret"
        yield seen


@pytest.fixture
async def smtp():
    class Mailbox:
        def __init__(self):
            self.envelopes, self.replies, self.refusals, self.options = [], [], {}, {}

        async def handle_RCPT(self, server, session, envelope, address, options):
            if self.refusals.get(address):
                return self.refusals[address].pop(0)
            envelope.rcpt_tos.append(address)
            return "250 OK"

        async def handle_DATA(self, server, session, envelope):
            self.envelopes.append(envelope)
            return self.replies.pop(0) if self.replies else "250 OK"

    box = Mailbox()
    loop = asyncio.get_running_loop()
    async with await loop.create_server(
        lambda: SMTP(box, hostname="localhost", **box.options), "127.0.0.1", 0
    ) as server:
        port = server.sockets[0].getsockname()[1]
        box.channel = lambda **more: Email(
            "127.0.0.1", port, sender="bot@shop.test", retry=QUICK, **{"tls": "none", "to": "ops@shop.test"} | more
        )
        yield box


async def notify(rig, channel, text="Hello", **options):
    app = App(agents=[Agent("bot", model=ScriptedModel([]))], channels={"ops": channel})
    client = await rig.serve(app=app, services=["agent", "notifier", "console"])
    await client.conversation("bot", "c").notice(text, channel="ops", **options)
    return await settled(client)


async def settled(client):
    async def look():
        return next((it for it in await client.deliveries() if it.status != "pending"), None)

    return await until(look)


async def test_a_webhook_verifies_with_the_standards_own_library_and_keeps_its_id_through_retries(rig, http):
    http.replies = ["500 Oops", "429 Slow\r\nretry-after: 1"]

    delivery = await notify(rig, Webhook(http.url, secret=SECRET, retry=QUICK), HOSTILE)

    payloads = [standardwebhooks.Webhook(SECRET).verify(it.body, it.headers) for it in http.requests]
    assert [(it["type"], it["data"]["text"]) for it in payloads] == [("perdure.notice", HOSTILE)] * 3
    assert {it.headers["webhook-id"] for it in http.requests} == {delivery.id}
    assert http.requests[2].at - http.requests[1].at >= 1
    assert (delivery.status, delivery.attempts) == ("delivered", 3)


@pytest.mark.parametrize(("replies", "attempts"), [(["410 Gone"], 1), (["302 Found\r\nlocation: /other"] * 3, 3)])
async def test_a_final_failure_is_listed_without_the_url_and_can_be_sent_again(rig, http, replies, attempts):
    http.replies = list(replies)
    delivery = await notify(rig, Webhook(http.url, secret=SECRET, retry=QUICK))
    assert (delivery.status, len(http.requests)) == ("failed", attempts)
    assert "secret" not in json.dumps(await rig.bare.commits())
    env = {"PERDURE_NATS_URL": rig.url, "PERDURE_NAMESPACE": rig.namespace}
    assert f"HTTP {replies[0][:3]}" in (await perdure("deliveries", "--status", "failed", env=env)).out

    assert (await perdure("resend", "ops", delivery.id, env=env)).status == 0

    assert (await settled(rig.client)).status == "delivered"
    assert http.requests[-1].headers["webhook-id"] == delivery.id
    await refused(rig.client.resend(delivery), "conflict")


async def test_slack_gets_plain_text_within_its_limits(rig, http):
    text = (HOSTILE + "&" * 20_000)[:20_000]

    await notify(rig, Slack(http.url), text, source="<!here>")

    message = json.loads(http.requests[0].body)
    parts = [block["text"] for block in message["blocks"]]
    assert len(parts) <= 50 and all(it["type"] == "plain_text" and len(it["text"]) <= 3_000 for it in parts)
    assert not set("<>") & set(http.requests[0].body.decode()) and message["mrkdwn"] is False
    shown = "".join(it["text"] for it in parts[1:-1]).replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&")
    assert shown == text


@pytest.mark.parametrize("source", ["x\r\nBcc: eve@evil.test", "=?utf-8?q?x=0D=0ABcc:_eve@evil.test?=", "x\u2028é"])
async def test_mail_takes_no_header_or_recipient_from_the_text(rig, smtp, source):
    smtp.replies = ["451 Try later"]

    delivery = await notify(rig, smtp.channel(), HOSTILE, source=source)

    assert [it.rcpt_tos for it in smtp.envelopes] == [["ops@shop.test"]] * 2
    for envelope in smtp.envelopes:
        message = email.message_from_bytes(envelope.content, policy=email.policy.default)
        assert "Bcc" not in message and message["Subject"].isprintable() and not message.defects
        assert message["Message-ID"].strip() == f"<{delivery.id}@shop.test>"
        assert message.get_content().splitlines()[:4] == HOSTILE.splitlines()


async def test_mail_that_is_refused_for_good_is_not_retried(rig, smtp):
    smtp.replies = ["554 No"]

    delivery = await notify(rig, smtp.channel())

    assert (delivery.status, delivery.attempts, "554" in delivery.error.message) == ("failed", 1, True)


async def test_mail_is_not_sent_in_the_clear_when_the_server_lacks_starttls(rig, smtp):
    delivery = await notify(rig, smtp.channel(tls="starttls"))

    assert (delivery.status, smtp.envelopes, "STARTTLS" in delivery.error.message) == ("failed", [], True)


async def test_a_nats_subject(rig):
    subject = f"ops-{rig.namespace}.notices"
    subscription = await rig.bare.nats.subscribe(subject)
    await rig.bare.nats.flush()

    delivery = await notify(rig, NatsSubject(subject), HOSTILE)

    message = await subscription.next_msg(30)
    assert (json.loads(message.data)["text"], message.headers["Nats-Msg-Id"]) == (HOSTILE, delivery.id)


async def test_a_nats_stream_must_store_it(rig):
    subject = f"ops-{rig.namespace}.notices"
    delivery = await notify(rig, NatsSubject(subject, stream=True, retry=QUICK))
    assert "no stream" in delivery.error.message
    await rig.bare.js.add_stream(name=rig.bare.stream("OPS"), subjects=[subject])

    await rig.client.resend(delivery)

    assert ((await settled(rig.client)).status, await rig.bare.depth("OPS")) == ("delivered", 1)


async def test_a_dead_channel_delays_nothing_else_and_what_was_cut_off_is_sent_again(rig):
    gate, cut_off, heard = Gate(), [], []

    async def dead(notice):
        cut_off.append(notice.id)
        await gate.wait()

    @workflow(agent="bot")
    async def flow(step: Step) -> None:
        for number in range(6):
            await step.notice(str(number), channel="dead")
        await step.notice(await step.prompt("ask", "Hi"), channel="live")

    channels = {"dead": dead, "live": lambda notice: heard.append(notice.text)}
    app = App(agents=[Agent("bot", model=ScriptedModel(["Hello"]))], workflows=[flow], channels=channels)
    await (await rig.serve(app=app, concurrency=2)).start(flow)

    assert await until(lambda: heard) == ["Hello"]
    await gate.reached(2)
    await rig.stop("notifier")
    gate.open()
    await rig.start("notifier")
    await rig.bare.sees("channel.dead.>", "delivered", 6)
    assert (len(cut_off), len(set(cut_off))) == (8, 6)


async def test_what_needs_a_person_is_routed_with_the_command_that_resolves_it(rig):
    heard = {}
    bot = Agent("bot", model=ScriptedModel([tool_call("pay", amount=250), "Done."]))
    bot.action(name="pay", approval=True)(lambda amount: 1 / 0)

    def build(step_name):
        @workflow
        async def flow(step: Step) -> None:
            await step.wait_for_signal(step_name)
            raise ValueError("no stock")

        channels = {"ops": lambda notice: heard.update({notice.type: notice})}
        return App(agents=[bot], workflows=[flow], channels=channels, alerts="ops")

    async def resolve(alert, says, *more):
        notice = await until(lambda: heard.get(alert))
        env = {"PERDURE_NATS_URL": rig.url, "PERDURE_NAMESPACE": rig.namespace}
        finished = await perdure(*shlex.split(notice.command)[1:], *more, env=env)
        assert says in notice.text and finished.status == 0, finished

    client = await rig.serve(app=build("go"))
    turn = await client.conversation(bot).run_turn("Pay", "submit")
    await resolve("approval", '{"amount":250}')
    await resolve("in_doubt", "ZeroDivisionError", "--did-not-happen")
    await turn.result()

    run = await client.start("flow", id="-it's $(odd)")
    await reaches(run, "waiting")
    await rig.deploy(app=build("renamed"))
    await run.signal("go")
    await until(lambda: "stalled" in heard)
    await resolve("stalled", "'go'")
    await rig.deploy(app=build("go"))
    await resolve("errored", "no stock")
    assert (await run.status()).generation == 2


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda: Webhook("ftp://x", secret=SECRET), "http"),
        (lambda: Webhook("https://shop.test", secret="hunter2"), "whsec_"),
        (lambda: Email("mail", sender="a@shop.test", to="b@shop.test\nBcc: c@shop.test"), "one address"),
        (lambda: NatsSubject("ops.>"), "wildcard"),
        (lambda: App(channels={"ops": "https://shop.test"}), "neither a channel"),
        (lambda: App(alerts="ops"), "no channel 'ops'"),
        (lambda: App(channels={"ops": print}, alerts={"doubt": "ops"}), "in_doubt"),
    ],
)
def test_a_bad_configuration_fails_at_start_up(make, says):
    with pytest.raises(PerdureError, match=says):
        make()


@pytest.mark.parametrize(
    ("refusals", "status", "gets_it"),
    [(["452 Too many"] * 2, "delivered", 1), (["550 No such user"], "delivered", 0), (["452 Full"] * 3, "failed", 1)],
)
async def test_each_of_several_recipients_gets_a_mail_once(rig, smtp, refusals, status, gets_it):
    smtp.refusals["b@shop.test"] = list(refusals)

    delivery = await notify(rig, smtp.channel(to=["a@shop.test", "Bea <b@shop.test>", "c@shop.test"]))
    if status == "failed":
        await rig.deploy(app=rig.app)
        await rig.bare.command("channel.ops.resend", {"id": delivery.id})
        await rig.bare.sees("channel.>", "delivered")

    reached = sorted(address[0] for envelope in smtp.envelopes for address in envelope.rcpt_tos)
    assert (delivery.status, reached) == (status, ["a", *["b"] * gets_it, "c"])
    assert gets_it or "b@shop.test was refused: 550" in delivery.error.message


@pytest.mark.parametrize("lacks", ["LOGIN", "PLAIN"])
@pytest.mark.parametrize(("password", "status"), [("schön€", "delivered"), ("schöner", "failed")])
async def test_a_password_need_not_be_ascii(rig, smtp, lacks, password, status):
    def authenticator(server, session, envelope, mechanism, given):
        return AuthResult(success=given == ("zoë".encode(), "schön€".encode()), handled=False)

    smtp.options = {"authenticator": authenticator, "auth_require_tls": False, "auth_exclude_mechanism": [lacks]}

    delivery = await notify(rig, smtp.channel(username="zoë", password=password))

    assert (delivery.status, delivery.attempts) == (status, 1)
