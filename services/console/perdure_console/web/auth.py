"""What every request passes first: the Host check, sign-in, the check against forged requests, and a size limit."""

from collections.abc import Callable
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from perdure_console.web import browser_sessions
from perdure_console.web.browser_sessions import BrowserSessions
from perdure_console.web.forms import BODY_BYTES
from perdure_console.web.rendering import STYLE_HASH
from perdure_console.web.tokens import Tokens, is_name
from perdure_shared.errors import PerdureError, Refusal
from perdure_shared.settings import Settings

COOKIE = "perdure_session"
TOKEN_COOKIE = "perdure_token"  # release 0.1 kept the token itself in the browser

_FROM_THE_SCRIPT = "perdure-script"
_HEALTH = ("/healthz", "/readyz")
_PUBLIC = ("/openapi.json", "/sign-in", "/sign-out")
_HEADERS = {
    "Content-Security-Policy": f"default-src 'none'; script-src 'self'; style-src '{STYLE_HASH}'; connect-src 'self'; "
    "img-src 'self' data:; form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Visitor(NamedTuple):
    person: str | None
    proof: Literal["bearer", "proxy", "session", "token cookie"]

    @property
    def is_ambient(self) -> bool:
        """Whether a browser would send that proof by itself, for any site that asks."""
        return self.proof != "bearer"


class Keys:
    """Who may come in, and by which names the console may be called."""

    def __init__(self, settings: Settings, sessions: BrowserSessions) -> None:
        self.sessions = sessions
        self.tokens = Tokens(settings.console_tokens or Path(".perdure", "console-tokens"))
        self.url = urlsplit(settings.console_url or "")
        self.hosts = {"localhost", "127.0.0.1", "::1", self.url.hostname} - {None}
        self._header = settings.console_proxy_header
        try:
            self._proxies = [ip_network(it.strip(), False) for it in (settings.console_proxies or "").split(",") if it]
        except ValueError as error:
            raise Refusal("invalid", f"PERDURE_CONSOLE_PROXIES: {error}") from None
        if bool(self._header) != bool(self._proxies):
            raise Refusal("invalid", "set PERDURE_CONSOLE_PROXY_HEADER and PERDURE_CONSOLE_PROXIES together")

    async def visitor(self, request: Request) -> Visitor:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and (name := self.tokens.owner(token.strip())):
            return Visitor(name, "bearer")
        if self._header and request.client and any(ip_address(request.client.host) in it for it in self._proxies):
            names = [it.encode("latin-1").decode(errors="replace") for it in request.headers.getlist(self._header)]
            if len(names) == 1 and is_name(names[0]):
                return Visitor(names[0], "proxy")
            if names:
                return Visitor(None, "proxy")
        if secret := request.cookies.get(COOKIE):
            return Visitor(self.tokens.owner_by_hash(await self.sessions.token_of(secret)), "session")
        return Visitor(self.tokens.owner(request.cookies.get(TOKEN_COOKIE, "")), "token cookie")

    def sign_in(self, response: Response, token: str) -> None:
        secret = self.sessions.begin(token)
        is_secure = self.url.scheme == "https"
        response.set_cookie(COOKIE, secret, browser_sessions.SECONDS, secure=is_secure, httponly=True, samesite="lax")
        response.delete_cookie(TOKEN_COOKIE)

    async def end_session(self, request: Request) -> None:
        if secret := request.cookies.get(COOKIE):
            await self.sessions.end(secret)

    def is_own_origin(self, request: Request) -> bool:
        if (origin := request.headers.get("origin")) is None:
            return request.headers.get("sec-fetch-site") == "same-origin"
        return origin.partition("://")[2] in (request.headers["host"], self.url.netloc or None)


class Auth:
    def __init__(self, app: ASGIApp, keys: Keys, refuse: Callable[[Request, PerdureError], Response]) -> None:
        self._app = app
        self._keys = keys
        self._refuse = refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
                if message["status"] == 303 and _FROM_THE_SCRIPT in Headers(scope=scope):
                    message["status"] = 200  # or `fetch` would follow it, and lose its fragment
                message["headers"] += [it for it in cookies.raw_headers if it[0] == b"set-cookie"]
            await send(message)

        if scope["type"] != "http":
            return
        scope["path"] = scope["raw_path"].decode("latin-1")  # an id may hold an escaped slash
        answer = self._app
        cookies = Response()
        try:
            if scope["path"] not in _HEALTH:
                await self._admit(Request(scope), cookies)
        except PerdureError as error:
            answer = self._refuse(Request(scope), error)
        await answer(scope, receive, send_with_headers)

    async def _admit(self, request: Request, cookies: Response) -> None:
        keys, headers = self._keys, request.headers
        host = headers.get("host", "")
        name = host.rpartition("]")[0][1:] if host.startswith("[") else host.partition(":")[0]
        visitor = request.state.visitor = await keys.visitor(request)
        person, is_ambient = visitor.person, visitor.is_ambient
        if name.lower() not in keys.hosts:
            if request.scope["path"] != "/metrics":
                raise PerdureError("the console does not go by that name; set PERDURE_CONSOLE_URL", code="wrong_host")
            # A scraper knows it by any name. A page on a rebound one has no token of its own to send.
            if is_ambient:
                person = None
        if person is None and request.scope["path"] not in _PUBLIC:
            raise PerdureError("sign in, or send a token as `Authorization: Bearer`", code="unauthenticated")
        request.state.person = person
        is_for_a_page = "text/html" in headers.get("accept", "") and request.scope["path"] not in _PUBLIC
        if person is not None and visitor.proof == "token cookie" and is_for_a_page:
            keys.sign_in(cookies, request.cookies[TOKEN_COOKIE])
        if request.method not in ("GET", "HEAD"):
            if is_ambient and not keys.is_own_origin(request):
                raise Refusal("forbidden", "this request did not come from the console's own pages")
            _check_length(headers)


def _check_length(headers: Headers) -> None:
    if "transfer-encoding" in headers:
        raise PerdureError("send a Content-Length", code="length_required")
    if int(headers.get("content-length", 0)) > BODY_BYTES:
        raise Refusal("too_large", f"a request may have {BODY_BYTES:,} bytes")
