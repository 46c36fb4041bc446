"""Puts the app together and serves it from a thread."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import gradio as gr
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.middleware.sessions import SessionMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware

from preftune_ui.access import gate, login_routes
from preftune_ui.api import labeling_routes
from preftune_ui.page import STATIC, build_page, theme
from preftune_ui.project import Project

SESSION_SECONDS = 365 * 24 * 3600


def build_app(project: Project, host: str = "127.0.0.1") -> FastAPI:
    app = FastAPI(openapi_url=None, exception_handlers={RequestValidationError: _explain})
    app.include_router(login_routes(project.logins))
    app.include_router(labeling_routes(project))
    app.middleware("http")(gate(project.logins))
    # Browsers share cookies between ports, so each run has its own. New logins sign everyone out.
    run_id = project.desk.store.run_id()
    app.add_middleware(
        SessionMiddleware,
        secret_key=f"{run_id}{sorted(project.logins.items())}",
        session_cookie=f"preftune-{run_id[:8]}",
        max_age=SESSION_SECONDS,
    )
    if not project.logins:  # or a web page could reach the app by pointing its own name at 127.0.0.1
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=["localhost", "127.0.0.1", "[::1]", host])
    return gr.mount_gradio_app(
        app,
        build_page(project),
        "/",
        theme=theme(),
        css=(STATIC / "cards.css").read_text("utf-8"),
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
    thread.start()
    while not server.started:
        if not thread.is_alive():
            raise OSError("the labeling app did not start")
        time.sleep(0.01)
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


async def _explain(request: Request, error: RequestValidationError) -> Response:
    problem = error.errors()[0]
    return JSONResponse({"detail": f"{problem['loc'][-1]}: {problem['msg']}"}, 422)
