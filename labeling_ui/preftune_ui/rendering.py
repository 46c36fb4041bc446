"""The templates. All text that they are given is escaped."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from preftune.config import Prompts
from preftune.data.conversations import as_messages, pack


class Turn(NamedTuple):
    """The frame is apart from the text, so that its letters do not set the text's direction."""

    speaker: str
    text: str
    prefix: str = ""
    suffix: str = ""


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(f"{template}.html").render(values)


def page(template: str, status: int = 200, /, **values: Any) -> HTMLResponse:
    return HTMLResponse(render(template, **values), status)


def _turns(prompt: str, settings: Prompts) -> list[Turn]:
    if pack(messages := as_messages(prompt)) != messages[0]["content"]:
        return [Turn(message["role"].title(), message["content"]) for message in messages]
    prefix = settings.prefix * prompt.startswith(settings.prefix)
    suffix = settings.suffix * prompt.removeprefix(prefix).endswith(settings.suffix)
    return [Turn("", prompt.removeprefix(prefix).removesuffix(suffix), prefix, suffix)]


def _pieces(text: str) -> Iterator[tuple[str, bool]]:
    """Each with whether it is a run of blank lines, which would push the words out of sight."""
    for index, piece in enumerate(re.split(r"(\A\n+|\n{3,})", text)):
        yield piece, index % 2 == 1


def _duration(seconds: float) -> str:
    minutes = max(1, math.ceil(seconds / 60))
    return f"{minutes / 60:.1f} h" if minutes > 90 else f"{minutes} min"


_TEMPLATES = Environment(loader=PackageLoader("preftune_ui"), autoescape=True, undefined=StrictUndefined)
_TEMPLATES.filters |= {"turns": _turns, "pieces": _pieces, "duration": _duration, "percent": "{:.0%}".format}
