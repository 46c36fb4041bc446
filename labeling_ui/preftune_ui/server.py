"""Puts the app together and serves it from a thread."""

import re
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gradio as gr
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.middleware.sessions import SessionMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware

from preftune.digest import digest
from preftune.errors import PreftuneError, first_line
from preftune_ui import actions, api, views
from preftune_ui.access import Handler, gate
from preftune_ui.page import STATIC, build_page, theme
from preftune_ui.project import Site
from preftune_ui.sessions import secret, session_routes

SESSION_SECONDS = 365 * 24 * 3600
SWITCH_SECONDS = (
    0.0005  # a pick waits this long for a busy thread after each of its queries; Python's own is 5 ms
)
# Only the browser knows the app's address: a proxy may have given it another scheme, host and prefix.
ROOT = b"""<script>gradio_config.root = new URL(".", location.href).href.slice(0, -1)</script>"""
STYLE = b'<link rel="stylesheet" href="ui/app.css">'


def build_app(site: Site, host: str = "127.0.0.1") -> FastAPI:
    app = FastAPI(
        openapi_url=None, exception_handlers={RequestValidationError: _explain, PreftuneError: _refuse}
    )
    app.state.site, team, key = site, site.team, secret(site.team)
    for router in (session_routes(team), api.router, views.router, actions.router):
        app.include_router(router)
    app.mount("/ui", StaticFiles(directory=STATIC))
    app.middleware("http")(_complete_page)
    app.middleware("http")(gate(team))
    # Browsers share cookies between ports, so each app has its own. New logins sign everyone out.
    app.add_middleware(
        SessionMiddleware,
        secret_key=f"{key}{sorted(team.logins.items())}",
        session_cookie=f"preftune-{digest(key)[:8]}",
        max_age=SESSION_SECONDS,
    )
    if not team.logins:  # or a web page could reach the app by pointing its own name at 127.0.0.1
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=["localhost", "127.0.0.1", "[::1]", host])
    return gr.mount_gradio_app(
        app,
        build_page(),
        "/",
        theme=theme(),
        auth_dependency=lambda request: request.session.get("name"),
        footer_links=[],
        run_history=False,
        ssr_mode=False,
        mcp_server=False,
        enable_monitoring=False,
    )


@contextmanager
def serving(app: FastAPI, listener: socket.socket) -> Iterator[None]:
    config = uvicorn.Config(app, log_level="error", access_log=False, timeout_graceful_shutdown=2)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    sys.setswitchinterval(SWITCH_SECONDS)
    thread.start()
    while not server.started:
        if not thread.is_alive():
            raise OSError("the app did not start")
        time.sleep(0.01)
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


async def _complete_page(request: Request, proceed: Handler) -> Response:
    response: Any = await proceed(request)
    if request.scope["path"] == "/" and response.status_code == 200:
        html = b"".join([piece async for piece in response.body_iterator])
        html = html.replace(b"</script>", b"</script>" + ROOT, 1)  # the first one holds Gradio's config
        html = re.sub(rb"const root = .*;", b"const root = gradio_config.root;", html, count=1)
        response = HTMLResponse(html.replace(b"</head>", STYLE + b"</head>", 1))
    if not request.scope["path"].startswith(("/assets/", "/static/")):  # named by their content
        response.headers["Cache-Control"] = "no-cache"
    return response


async def _refuse(request: Request, error: PreftuneError) -> Response:
    return JSONResponse({"detail": first_line(error)}, 422)


async def _explain(request: Request, error: RequestValidationError) -> Response:
    problem = error.errors()[0]
    return JSONResponse({"detail": f"{problem['loc'][-1]}: {problem['msg']}"}, 422)
