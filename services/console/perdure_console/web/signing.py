"""Signing in and out."""

from urllib.parse import urlsplit

from fastapi import APIRouter, Request
from fastapi.responses import RedirectResponse, Response

from perdure_console.web import forms
from perdure_console.web.auth import COOKIE, TOKEN_COOKIE, Keys
from perdure_console.web.rendering import render

router = APIRouter(include_in_schema=False)


def ask_to_sign_in(request: Request) -> Response:
    """And then to go on to the page that was asked for, or back to the one whose form was sent."""
    if request.method == "GET":
        return render(request, "sign_in", 401, next=f"{request.scope['path']}?{request.url.query}".rstrip("?"))
    page = urlsplit(request.headers.get("referer", "").replace("[", "%5B").replace("]", "%5D"))
    problem = "You were signed out, so nothing was done."
    return render(request, "sign_in", 401, next=f"{page.path}?{page.query}".rstrip("?"), problem=problem)


@router.api_route("/sign-in", methods=["GET", "POST"])
async def sign_in(request: Request) -> Response:
    """A link with a token signs in too. If another site sent the browser to it, its holder is asked first."""
    keys: Keys = request.app.state.keys
    given = await forms.read(request) if request.method == "POST" else dict(request.query_params)
    token = given.get("token", "").strip()
    next = forms.own_path(given.get("next"), "/")
    if not token:
        return render(request, "sign_in", next=next)
    if (owner := keys.tokens.owner(token)) is None:
        return render(request, "sign_in", 401, next=next, problem="That token is not known. It may have been revoked.")
    if request.headers.get("sec-fetch-site") in ("cross-site", "same-site"):
        return render(request, "sign_in", next=next, token=token, owner=owner)
    await keys.end_session(request)
    response = RedirectResponse(next, 303)
    keys.sign_in(response, token)
    return response


@router.post("/sign-out")
async def sign_out(request: Request) -> Response:
    await request.app.state.keys.end_session(request)
    response = RedirectResponse("/sign-in", 303)
    response.delete_cookie(COOKIE)
    response.delete_cookie(TOKEN_COOKIE)
    return response
