"""Puts the console's web application together: its door, its errors, and signing in and out."""

import re
from collections.abc import Callable, Sequence
from http import HTTPStatus

from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse, Response
from starlette.exceptions import HTTPException
from starlette.routing import Route

from perdure_console.web import api, forms, pages
from perdure_console.web.auth import COOKIE, Auth, Keys
from perdure_console.web.rendering import render
from perdure_shared.client.wire import Wire
from perdure_shared.errors import HTTP_STATUSES, PerdureError

_COOKIE_SECONDS = 30 * 86_400

_signing = APIRouter(include_in_schema=False)


def build(
    keys: Keys, wire_for: Callable[[str], Wire], is_stopping: Callable[[], bool], probes: Sequence[Route]
) -> FastAPI:
    app = FastAPI(
        title="Perdure", version="1", docs_url=None, redoc_url=None, routes=list(probes), redirect_slashes=False
    )
    app.state.keys, app.state.wire_for, app.state.is_stopping, app.state.streams = keys, wire_for, is_stopping, 0
    for router in (api.router, pages.router, _signing):
        app.include_router(router)
    for kind in (PerdureError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _handle)
    app.add_middleware(Auth, keys=keys, refuse=_refuse)
    return app


async def _handle(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        problems = (f"{'.'.join(map(str, it['loc'][1:] or it['loc']))}: {it['msg']}" for it in error.errors()[:10])
        error = PerdureError("; ".join(problems), code="invalid")
    elif isinstance(error, HTTPException):
        code = next((code for code, status in HTTP_STATUSES.items() if status == error.status_code), "invalid")
        error = PerdureError("there is nothing at this address" if code == "not_found" else error.detail, code=code)
    elif not isinstance(error, PerdureError):
        error = PerdureError("the console failed; its log says why")
    return _refuse(request, error)


def _refuse(request: Request, error: PerdureError) -> Response:
    status, path = HTTPStatus(HTTP_STATUSES.get(error.code, 500)), request.scope["path"]
    if path.startswith(("/api/", "/metrics")):
        detail = error.message.encode(errors="replace").decode()
        problem = api.Problem(title=status.phrase, status=status, detail=detail, code=error.code)
        challenge = {"WWW-Authenticate": "Bearer"} if status == 401 else None
        return JSONResponse(problem.model_dump(), status, challenge, "application/problem+json")
    if status == 401:
        back = f"{path}?{request.url.query}".rstrip("?") if request.method == "GET" else "/"
        return render(request, "sign_in", status, next=back)
    return render(request, "error", status, code=error.code, message=error.message)


@_signing.api_route("/sign-in", methods=["GET", "POST"])
async def sign_in(request: Request) -> Response:
    """A link with a token signs in too, unless another site sent the browser to it."""
    keys: Keys = request.app.state.keys
    given = await forms.read(request) if request.method == "POST" else dict(request.query_params)
    token, next = given.get("token", "").strip(), given.get("next", "/")
    next = next if re.fullmatch(r"/(?![/\\])[!-~]*", next) else "/"
    if not token or request.headers.get("sec-fetch-site") in ("cross-site", "same-site"):
        return render(request, "sign_in", next=next)
    if keys.tokens.owner(token) is None:
        return render(request, "sign_in", 401, next=next, problem="That token is not known. It may have been revoked.")
    response, is_secure = RedirectResponse(next, 303), keys.url.scheme == "https"
    response.set_cookie(COOKIE, token, _COOKIE_SECONDS, secure=is_secure, httponly=True, samesite="lax")
    return response


@_signing.post("/sign-out")
async def sign_out() -> Response:
    response = RedirectResponse("/sign-in", 303)
    response.delete_cookie(COOKIE)
    return response
