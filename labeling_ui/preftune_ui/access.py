"""The gate that every request passes."""

import re
import secrets
from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from preftune.labels.team import clean_name
from preftune_ui.project import Team
from preftune_ui.sessions import is_owner, is_signed_in, redirect

MAX_BODY_BYTES = 256 * 1024
MAX_UPLOAD_BYTES = 32 * 1024 * 1024
UPLOADS = ("/do/start", "/do/import")
# Gradio also has routes that serve, take and fetch files. Only those that the page needs are let through.
ROUTES = re.compile(
    r"/(|(api|view|do|get)/[\w.-]+|login|logout|config|theme\.css|favicon\.ico|gradio_api/info"
    r"|(assets|static|svelte|ui)/[\w./@-]+)"
)
# Gradio's page needs inline scripts and eval. No other host is allowed for anything.
HEADERS = {
    "Content-Security-Policy": "default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval';"
    " frame-ancestors 'none'; form-action 'self'",
    "X-Content-Type-Options": "nosniff",
}
Handler = Callable[[Request], Awaitable[Response]]


def gate(team: Team) -> Callable[[Request, Handler], Awaitable[Response]]:
    async def check(request: Request, proceed: Handler) -> Response:
        refusal = _misdirected(request) or _identify(request, team) or _oversized(request, team)
        response = refusal or await proceed(request)
        response.headers.update(HEADERS)
        return response

    return check


def _misdirected(request: Request) -> Response | None:
    path, headers = request.scope["path"], request.headers
    if not ROUTES.fullmatch(path) or ".." in path:
        return _error(404, "not found")
    hosts = headers.get("host"), headers.get("x-forwarded-host")  # another site's page can set neither
    if "origin" in headers and urlsplit(headers["origin"]).netloc not in hosts:
        return _error(403, "requests from other sites are refused")
    return None


def _identify(request: Request, team: Team) -> Response | None:
    """Puts the person's name in the session, or answers in place of the route."""
    path = request.scope["path"]
    if team.logins:
        if is_signed_in(request, team) or path == "/login":
            return None
        return redirect(request, "login") if path == "/" else _error(401, "sign in first")
    if path == "/" and (name := clean_name(request.query_params.get("name", ""))):
        request.session["name"] = name
    elif "name" not in request.session:
        request.session["name"] = f"guest-{secrets.token_hex(3)}"
    return None


def _oversized(request: Request, team: Team) -> Response | None:
    limit = (
        MAX_UPLOAD_BYTES if request.scope["path"] in UPLOADS and is_owner(request, team) else MAX_BODY_BYTES
    )
    if "transfer-encoding" in request.headers or int(request.headers.get("content-length", 0)) > limit:
        return _error(413, f"a request must state its length, of at most {limit // 1024:,} KiB")
    return None


def _error(status: int, detail: str) -> Response:
    return JSONResponse({"detail": detail}, status)
