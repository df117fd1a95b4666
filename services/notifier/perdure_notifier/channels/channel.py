"""The channels that ship with Perdure. Any async function of a `Notice` is one too."""

import base64
import binascii
import hmac
import logging
import re
import ssl
import time
from collections.abc import Iterable, Sequence
from functools import cache
from urllib.parse import urlsplit

from perdure_shared.domain.address import check_name
from perdure_shared.domain.shapes import Notice
from perdure_shared.errors import NonRetryable, PerdureError, Refusal, Unavailable
from perdure_shared.usercode.options import expect, expect_flag, expect_list, expect_text
from perdure_shared.usercode.retry import Retry
from perdure_shared.values.durations import Duration, retry_after, seconds
from perdure_shared.values.json import dumps
from perdure_shared.world import World

RETRY = Retry(retries=15, delay=5, max_delay="6h")  # about a day in all
TIMEOUT_SECONDS = 30

_TITLES = {
    "notice": "Notice",
    "approval": "Approval needed",
    "in_doubt": "Action in doubt",
    "errored": "Run errored",
    "stalled": "Run stalled",
    "question": "Question",
    "ended": "Ended",
}
_SLACK_SECTION = 3_000
_SLACK_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


class Undelivered(PerdureError):
    code = "undelivered"

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class PartlyDelivered(Undelivered):
    """Some of its recipients have it. With `is_final`, the others never will."""

    def __init__(self, message: str, reached: list[str], *, is_final: bool) -> None:
        super().__init__(message)
        self.reached = reached
        self.is_final = is_final


class Channel:
    def __init__(self, retry: Retry, timeout: Duration) -> None:
        expect(retry, Retry, f"{type(self).__name__}: retry", "a Retry")
        self.retry = retry
        self.timeout = seconds(timeout, "timeout")

    def check(self, world: World) -> None:
        """When the notifier starts."""

    async def send(self, notice: Notice, world: World) -> None:
        raise NonRetryable(f"{type(self).__name__} cannot send")

    async def send_to_the_rest(self, notice: Notice, world: World, reached: Sequence[str]) -> None:
        """For a channel with several recipients, of whom these have had it."""
        await self.send(notice, world)


def title_of(notice: Notice) -> str:
    """One line. Whoever sends a notice chooses its source, so this also says who that was."""
    sender = f", sent by {notice.principal}" if notice.type == "notice" and notice.principal != notice.source else ""
    line = f"{_TITLES[notice.type]} from {notice.source}{sender}"
    return " ".join("".join(character if character.isprintable() else " " for character in line).split())


def footer_of(notice: Notice) -> str:
    return "\n".join(filter(None, [notice.url, notice.command, f"About: {notice.about}"]))


@cache
def tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()


class HttpChannel(Channel):
    """Its URL may be a secret, so no message holds it."""

    def __init__(self, url: str, retry: Retry, timeout: Duration) -> None:
        super().__init__(retry, timeout)
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
        except (ValueError, TypeError, AttributeError):
            valid = False
        if not valid:
            raise Refusal("invalid", f"{type(self).__name__}: url must be an http or https URL")
        self._url = url

    async def _post(self, body: bytes, headers: dict[str, str], final: Sequence[int]) -> None:
        import httpx2

        logging.getLogger("httpx2").setLevel(logging.WARNING)  # at INFO it logs the URL
        headers |= {"content-type": "application/json", "accept-encoding": "identity"}
        try:
            async with (
                httpx2.AsyncClient(timeout=self.timeout, verify=tls_context()) as client,
                client.stream("POST", self._url, content=body, headers=headers) as response,
            ):
                if response.is_success:
                    return
                said = await anext(response.aiter_raw(), b"")
        except httpx2.HTTPError as error:
            raise Undelivered(f"the request failed: {type(error).__name__}: {error}") from None
        words = said[:1_000].decode(errors="replace")
        if len(path := urlsplit(self._url).path) > 1:  # an error page may quote it
            words = words.replace(path, "/...")
        message = f"HTTP {response.status_code} {words[:200]}".strip()
        if response.status_code in final:
            raise NonRetryable(message, code=Undelivered.code)
        raise Undelivered(message, retry_after(response.headers.get("retry-after", "")))


class Webhook(HttpChannel):
    """Posts JSON, signed by the Standard Webhooks scheme. `secret` is `whsec_` and the key in base64."""

    def __init__(self, url: str, *, secret: str, retry: Retry = RETRY, timeout: Duration = TIMEOUT_SECONDS) -> None:
        super().__init__(url, retry, timeout)
        try:
            self._key = base64.b64decode(secret.strip().removeprefix("whsec_").rstrip("=") + "==")
        except (binascii.Error, ValueError, AttributeError):
            self._key = b""
        if len(self._key) < 24:
            raise Refusal("invalid", "Webhook: secret must be whsec_ and at least 24 random bytes in base64")

    async def send(self, notice: Notice, world: World) -> None:
        body = dumps({"type": f"perdure.{notice.type}", "timestamp": notice.at, "data": notice})
        now = int(time.time())
        signature = base64.b64encode(hmac.digest(self._key, f"{notice.id}.{now}.".encode() + body, "sha256")).decode()
        headers = {"webhook-id": notice.id, "webhook-timestamp": str(now), "webhook-signature": f"v1,{signature}"}
        await self._post(body, headers, final=[410])


class Slack(HttpChannel):
    """Posts to an incoming webhook, as plain text that can hold no markup and mention nobody."""

    def __init__(self, url: str, *, retry: Retry = RETRY, timeout: Duration = TIMEOUT_SECONDS) -> None:
        super().__init__(url, retry, timeout)

    async def send(self, notice: Notice, world: World) -> None:
        parts = [*_sections(title_of(notice)), *_sections(notice.text), *_sections(footer_of(notice))]
        blocks = [{"type": "section", "text": {"type": "plain_text", "text": part, "emoji": False}} for part in parts]
        if notice.url is not None:  # the one piece of markup; an id in it is percent-encoded
            link = {"type": "mrkdwn", "text": f"<{notice.url}|Open in the console>", "verbatim": True}
            blocks.append({"type": "section", "text": link})
        quiet = dict.fromkeys(("mrkdwn", "link_names", "unfurl_links", "unfurl_media"), False)
        await self._post(dumps({"text": parts[0], "blocks": blocks, **quiet}), {}, final=[400, 403, 404, 410])


def _sections(text: str) -> list[str]:
    sections = [""]
    for character in text:
        escaped = character.translate(_SLACK_ESCAPES)
        if len(sections[-1]) + len(escaped) > _SLACK_SECTION:
            sections.append("")
        sections[-1] += escaped
    return [section for section in sections if section.strip()]


class NatsSubject(Channel):
    """Publishes the notice as JSON. With `stream`, it counts as delivered only once a stream has stored it.

    With `readers`, Perdure makes that stream, and in it a durable consumer for each of these names.
    """

    def __init__(
        self,
        subject: str,
        *,
        stream: bool = False,
        readers: Iterable[str] = (),
        retry: Retry = RETRY,
        timeout: Duration = TIMEOUT_SECONDS,
    ) -> None:
        super().__init__(retry, timeout)
        expect_text(subject, "NatsSubject: subject")
        expect_flag(stream, "NatsSubject: stream")
        if not re.fullmatch(r"[\w-]+(\.[\w-]+)*", subject, re.ASCII) or len(subject) > 255:
            raise Refusal("invalid", f"NatsSubject: {subject!r:.80} must be words joined by dots, with no wildcard")
        expect_list(readers, "NatsSubject: readers")
        self.readers = sorted({check_name(name, "NatsSubject: reader") for name in readers})
        self.subject = subject
        self._stream = stream or bool(self.readers)

    def check(self, world: World) -> None:
        if self.subject.partition(".")[0] == world.settings.namespace:
            raise Refusal("invalid", f"NatsSubject: {self.subject!r} is within Perdure's own namespace")

    async def send(self, notice: Notice, world: World) -> None:
        headers = {"Nats-Msg-Id": notice.id}
        connection = world.bus.reconnected_at
        try:
            if self._stream:
                return await world.bus.store(self.subject, dumps(notice), headers)
            await world.bus.publish(self.subject, dumps(notice), headers)
            await world.log.end()  # an answer on the same connection shows that the server has it
        except Unavailable as error:
            raise Undelivered(f"NATS did not take {self.subject}: {error}") from None
        if connection != world.bus.reconnected_at:
            raise Undelivered("the connection to NATS was lost while publishing")
