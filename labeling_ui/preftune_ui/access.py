"""Who may reach what: sign-in, and the gate that every request passes."""

import re
import secrets
import time
from collections import deque
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import APIRouter, Form, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse
from jinja2 import Template

from preftune.labels.team import clean_name, password_matches

MAX_BODY_BYTES = 256 * 1024
MAX_FAILED_LOGINS = 20  # a minute, from one address
# Gradio also has routes that serve, take and fetch files. Only those that the page needs are let through.
ROUTES = re.compile(
    r"/(|api/\w+|login|logout|config|theme\.css|favicon\.ico|(assets|static|svelte)/[\w./@-]+"
    r"|gradio_api/(info|run/predict))"
)
# Gradio's page needs inline scripts and eval. No other host is allowed for anything.
HEADERS = {
    "Content-Security-Policy": "default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval';"
    " frame-ancestors 'none'; form-action 'self'",
    "X-Content-Type-Options": "nosniff",
}
Handler = Callable[[Request], Awaitable[Response]]


def gate(logins: dict[str, str]) -> Callable[[Request, Handler], Awaitable[Response]]:
    async def check(request: Request, proceed: Handler) -> Response:
        response = _refusal(request) or _identify(request, logins) or await proceed(request)
        response.headers.update(HEADERS)
        return response

    return check


def login_routes(logins: dict[str, str]) -> APIRouter:
    router = APIRouter()
    page = Template((Path(__file__).parent / "static" / "login.html").read_text("utf-8"), autoescape=True)
    failures: deque[tuple[float, str]] = deque()

    @router.get("/login")
    async def form() -> Response:
        return HTMLResponse(page.render()) if logins else RedirectResponse("/")

    @router.post("/login")
    async def sign_in(
        request: Request, name: Annotated[str, Form()] = "", password: Annotated[str, Form()] = ""
    ) -> Response:
        now, address = time.monotonic(), request.client.host if request.client else ""
        while failures and failures[0][0] < now - 60:
            failures.popleft()
        if sum(source == address for _, source in failures) >= MAX_FAILED_LOGINS:
            return HTMLResponse(page.render(problem="Too many tries. Wait a minute."), 429)
        if not password_matches(logins, clean_name(name) or "", password):
            failures.append((now, address))
            return HTMLResponse(page.render(problem="Wrong name or password."), 401)
        request.session["name"] = clean_name(name)
        return RedirectResponse("/", 303)

    @router.post("/logout")
    async def sign_out(request: Request) -> Response:
        request.session.clear()
        return RedirectResponse("/", 303)

    return router


def _refusal(request: Request) -> Response | None:
    path, headers = request.scope["path"], request.headers
    if not ROUTES.fullmatch(path) or ".." in path:
        return _error(404, "not found")
    if "origin" in headers and urlsplit(headers["origin"]).netloc != headers.get("host"):
        return _error(403, "requests from other sites are refused")
    if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
        return _error(413, f"a request must state its length, of at most {MAX_BODY_BYTES} bytes")
    return None


def _identify(request: Request, logins: dict[str, str]) -> Response | None:
    """Puts the person's name in the session, or answers in place of the route."""
    path = request.scope["path"]
    if logins:
        if request.session.get("name") in logins or path == "/login":
            return None
        return RedirectResponse("/login") if path == "/" else _error(401, "sign in first")
    if path == "/" and (name := clean_name(request.query_params.get("name", ""))):
        request.session["name"] = name
    elif "name" not in request.session:
        request.session["name"] = f"guest-{secrets.token_hex(3)}"
    return None


def _error(status: int, detail: str) -> Response:
    return JSONResponse({"detail": detail}, status)
