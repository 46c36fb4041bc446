"""Where the app listens, and who may come in."""

import ipaddress
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from preftune.config import App
from preftune.console import say
from preftune.errors import PreftuneError
from preftune.labels.team import clean_name, read_logins
from preftune_ui.project import Site, Team

PORTS = range(7860, 7960)  # the first free one, so that open pages find a restarted app again
SESSIONS = ".sessions"


def read_team(settings: App, folder: Path) -> Team:
    logins, owner = read_logins(Path(settings.logins)) if settings.logins else {}, clean_name(settings.owner)
    if not logins and not _is_loopback(settings.host):
        raise PreftuneError(
            f"app.host = {settings.host!r} lets other machines in, so app.logins must name a file of logins"
        )
    if settings.owner and owner not in logins:
        raise PreftuneError(f"app.owner = {settings.owner!r} must be one of the names in app.logins")
    return Team(logins, owner, folder / SESSIONS)


@contextmanager
def opened(site: Site, settings: App, port: int | None) -> Iterator[None]:
    from preftune_ui.server import build_app, serving  # Gradio takes seconds to import

    host, port = settings.host, settings.port if port is None else port
    with _listen(host, port) as listener, serving(build_app(site, host), listener):
        shown = f"[{host}]" if ":" in host else host
        say(f"The app is at http://{shown}:{listener.getsockname()[1]}", "bold")
        yield


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _listen(host: str, port: int) -> socket.socket:
    for candidate in [port] if port else PORTS:
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, candidate), family=family)
        except OSError as error:
            cause = error.strerror
        else:
            # Connections inherit this. Without it, each reply's body waits 40 ms behind its header.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return listener
    raise PreftuneError(f"cannot serve the app on {host} port {candidate}: {cause}")
