"""Notices by email."""

import smtplib
from base64 import b64encode
from collections.abc import Sequence
from email.message import EmailMessage
from email.utils import format_datetime, getaddresses, parseaddr
from typing import Literal

from perdure_notifier.channels.channel import (
    RETRY,
    TIMEOUT_SECONDS,
    Channel,
    PartlyDelivered,
    Undelivered,
    footer_of,
    title_of,
    tls_context,
)
from perdure_shared.aio.threads import in_thread
from perdure_shared.domain.shapes import Notice
from perdure_shared.errors import NonRetryable, Refusal
from perdure_shared.usercode.options import expect, expect_text
from perdure_shared.usercode.retry import Retry
from perdure_shared.values.durations import Duration
from perdure_shared.world import World


class Email(Channel):
    """Sends plain text by SMTP. `tls` is `starttls`, `implicit` (usually port 465) or `none`."""

    def __init__(
        self,
        host: str,
        port: int = 587,
        *,
        sender: str,
        to: str | Sequence[str],
        username: str | None = None,
        password: str | None = None,
        tls: Literal["starttls", "implicit", "none"] = "starttls",
        retry: Retry = RETRY,
        timeout: Duration = TIMEOUT_SECONDS,
    ) -> None:
        super().__init__(retry, timeout)
        expect_text(host, "Email: host")
        expect(port, int | str, "Email: port", "a number")
        expect_text(username, "Email: username", optional=True)
        expect_text(password, "Email: password", optional=True)
        self._server = (host, port)
        self._tls = tls
        self._sender = sender
        self._to = [to] if isinstance(to, str) else list(to or ())
        self._login = None if username is None else (username, password or "")
        if tls not in ("starttls", "implicit", "none"):
            raise Refusal("invalid", f"Email: tls is {tls!r:.80}, and must be starttls, implicit or none")
        for address in (sender, *(self._to or [""])):
            if not isinstance(address, str) or not address.isprintable() or "@" not in parseaddr(address)[1]:
                raise Refusal("invalid", f"Email: {address!r:.80} is not one address")
        self._addresses = list(dict.fromkeys(address for _, address in getaddresses(self._to)))

    async def send(self, notice: Notice, world: World) -> None:
        await self._send(notice, ())

    async def send_to_the_rest(self, notice: Notice, world: World, reached: Sequence[str]) -> None:
        await (self._send(notice, reached) if reached else self.send(notice, world))

    async def _send(self, notice: Notice, reached: Sequence[str]) -> None:
        message = EmailMessage()
        message["From"] = self._sender
        message["To"] = ", ".join(self._to)
        message["Subject"] = title_of(notice).replace("=?", "= ?")  # an encoded word could hold a line break
        message["Date"] = format_datetime(notice.at)
        message["Message-ID"] = f"<{notice.id}@{parseaddr(self._sender)[1].rpartition('@')[2]}>"
        message["Auto-Submitted"] = "auto-generated"
        message.set_content(f"{notice.text}\n\n{footer_of(notice)}\n", cte="quoted-printable")
        waiting = [it for it in self._addresses if it not in reached]
        if not waiting:  # a deploy has removed the others
            return
        try:
            refused = await in_thread(lambda: self._submit(message, waiting))
            reached = [*reached, *(it for it in waiting if it not in refused)]
        except smtplib.SMTPRecipientsRefused as error:
            refused = error.recipients
        except smtplib.SMTPResponseException as error:
            refused = {"the message": (error.smtp_code, error.smtp_error)}
        except OSError as error:
            raise Undelivered(f"SMTP failed: {type(error).__name__}: {error}") from None
        if not refused:
            return
        why = "; ".join(f"{who} was refused: {code} {words!s:.200}" for who, (code, words) in refused.items())
        # By RFC 5321, 552 for a recipient means too many of them, as 452 does.
        is_final = all(code >= 500 and (code != 552 or who not in waiting) for who, (code, _) in refused.items())
        if reached and refused.keys() <= set(waiting):
            raise PartlyDelivered(why, list(reached), is_final=is_final)
        raise NonRetryable(why, code=Undelivered.code) if is_final else Undelivered(why)

    def _submit(self, message: EmailMessage, to: list[str]) -> dict[str, tuple[int, bytes]]:
        with self._connect() as smtp:
            if self._tls == "starttls":
                smtp.starttls(context=tls_context())
            if self._login is not None:
                _log_in(smtp, *self._login)
            return smtp.send_message(message, to_addrs=to)

    def _connect(self) -> smtplib.SMTP:
        if self._tls == "implicit":
            return smtplib.SMTP_SSL(*self._server, timeout=self.timeout, context=tls_context())
        return smtplib.SMTP(*self._server, timeout=self.timeout)


def _log_in(smtp: smtplib.SMTP, username: str, password: str) -> None:
    """smtplib's own takes only ASCII, though the standard says UTF-8."""
    if (username + password).isascii():
        smtp.login(username, password)
        return
    smtp.ehlo_or_helo_if_needed()
    is_plain = "PLAIN" in smtp.esmtp_features.get("auth", "").upper().split()
    code, words = smtp.docmd("AUTH", "PLAIN" if is_plain else "LOGIN")
    answers = [f"\0{username}\0{password}"] if is_plain else [username, password]
    for answer in answers:
        if code == 334:
            code, words = smtp.docmd(b64encode(answer.encode()).decode())
    if code != 235:
        raise smtplib.SMTPAuthenticationError(code, words)
