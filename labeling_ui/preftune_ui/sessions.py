"""Signing in and out. A session is a signed cookie, and one that has ended leaves a mark on disk."""

import secrets
import time
from collections import deque
from typing import Annotated

from fastapi import APIRouter, Form, Request, Response
from fastapi.responses import RedirectResponse

from preftune.labels.team import clean_name, password_matches
from preftune_ui.project import Team
from preftune_ui.rendering import page

MAX_FAILED_LOGINS = 20  # a minute, for one name from one address: behind a proxy, everyone shares an address


def secret(team: Team) -> str:
    """Random, and fixed at first use."""
    team.sessions.mkdir(exist_ok=True)
    if not (path := team.sessions / "key").exists() or not path.stat().st_size:
        path.touch(0o600)
        path.write_text(secrets.token_hex(32))
    return path.read_text()


def is_signed_in(request: Request, team: Team) -> bool:
    session = request.session
    return session.get("name") in team.logins and not (team.sessions / f"ended-{session['id']}").exists()


def is_owner(request: Request, team: Team) -> bool:
    return not team.logins or request.session.get("name") == team.owner


def redirect(request: Request, place: str) -> Response:
    """Relative, so that it holds behind a proxy's prefix. The query names the run."""
    return RedirectResponse(f"./{place}" + f"?{request.url.query}" * bool(request.url.query), 303)


def session_routes(team: Team) -> APIRouter:
    router = APIRouter()
    failures: deque[tuple[float, tuple[str, str]]] = deque()

    def end(request: Request) -> None:
        if "id" in request.session:
            (team.sessions / f"ended-{request.session['id']}").touch()
        request.session.clear()

    @router.get("/login")
    async def form(request: Request) -> Response:
        return page("login", problem="") if team.logins else redirect(request, "")

    @router.post("/login")
    async def sign_in(
        request: Request, name: Annotated[str, Form()] = "", password: Annotated[str, Form()] = ""
    ) -> Response:
        now, name = time.monotonic(), clean_name(name) or ""
        source = request.client.host if request.client else "", name
        while failures and failures[0][0] < now - 60:
            failures.popleft()
        if sum(earlier == source for _, earlier in failures) >= MAX_FAILED_LOGINS:
            return page("login", 429, problem="Too many tries. Wait a minute.")
        if not password_matches(team.logins, name, password):
            failures.append((now, source))
            return page("login", 401, problem="Wrong name or password.")
        end(request)
        request.session.update(name=name, id=secrets.token_hex(16))
        return redirect(request, "")

    @router.post("/logout")
    async def sign_out(request: Request) -> Response:
        end(request)
        return redirect(request, "")

    return router
