"""Puts the console's web application together, and answers its errors."""

from collections.abc import Callable, Sequence
from http import HTTPStatus

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException
from starlette.routing import Route

from perdure_console.app import ConsoleService
from perdure_console.runs.timelines import Timelines
from perdure_console.web import api, pages, signing
from perdure_console.web.auth import Auth, Keys
from perdure_console.web.markdown import Rendered
from perdure_console.web.rendering import render
from perdure_console.web.visit import Unchanged
from perdure_shared.client.wire import Wire
from perdure_shared.errors import HTTP_STATUSES, PerdureError


def build(
    keys: Keys,
    service: ConsoleService,
    wire_for: Callable[[str], Wire],
    is_stopping: Callable[[], bool],
    probes: Sequence[Route],
) -> FastAPI:
    app = FastAPI(
        title="Perdure", version="1", docs_url=None, redoc_url=None, routes=list(probes), redirect_slashes=False
    )
    app.state.keys = keys
    app.state.service = service
    app.state.timelines = Timelines(service.world)
    app.state.wire_for = wire_for
    app.state.is_stopping = is_stopping
    app.state.streams = 0
    app.state.rendered = Rendered()
    for router in (api.router, *pages.ROUTERS, signing.router):
        app.include_router(router)
    for kind in (PerdureError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _handle)
    app.add_exception_handler(Unchanged, _not_modified)
    app.add_middleware(Auth, keys=keys, refuse=_refuse)
    return app


async def _not_modified(request: Request, error: Exception) -> Response:
    return Response(status_code=HTTPStatus.NOT_MODIFIED)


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
    status = HTTPStatus(HTTP_STATUSES.get(error.code, 500))
    path = request.scope["path"]
    if path.startswith(("/api/", "/metrics")):
        detail = error.message.encode(errors="replace").decode()
        problem = api.Problem(title=status.phrase, status=status, detail=detail, code=error.code)
        challenge = {"WWW-Authenticate": "Bearer"} if status == 401 else None
        return JSONResponse(problem.model_dump(), status, challenge, "application/problem+json")
    if status == 401:
        return signing.ask_to_sign_in(request)
    may_pass = status == 503 and request.method == "GET"
    return render(request, "error", status, code=error.code, message=error.message, may_pass=may_pass)
