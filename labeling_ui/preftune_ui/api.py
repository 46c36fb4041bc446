"""The routes behind the cards. A vote and the next question share one round trip, past Gradio's queue."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastapi import APIRouter, HTTPException, Request
from pydantic import BaseModel, Field

from preftune.labels.desk import BadAnswer, Outcome
from preftune.labels.store import PEOPLE
from preftune.labels.team import NAME_RULE, clean_name
from preftune_ui.project import Project

MAX_NOTE = 1000


class Ticket(BaseModel):
    ticket: str = Field(max_length=64)


class Answer(Ticket):
    outcome: Outcome
    card: int | None = Field(default=None, strict=True)
    note: str = Field(default="", max_length=MAX_NOTE)
    halt: bool = False


class Reply(Ticket):
    text: str


class Name(BaseModel):
    name: str = Field(max_length=MAX_NOTE)


def labeling_routes(project: Project) -> APIRouter:
    """Each route returns the person's whole screen."""
    router, desk = APIRouter(prefix="/api"), project.desk

    @router.get("/screen")
    def screen(request: Request) -> dict[str, Any]:
        name = request.session["name"]
        showing, progress = desk.question_for(name), desk.progress()
        return {
            "name": name,
            "signed_in": bool(project.logins),
            "instruction": project.instruction,
            "system": project.system,
            "comparing": desk.task is not None and desk.task.pool != PEOPLE,
            "question": showing and showing._asdict(),
            "draft": desk.draft(showing.ticket) if showing else "",
            "activity": "" if showing else project.activity(),
            "progress": progress and progress._asdict(),
            "undo": desk.last_ticket(name),
            "halted": desk.store.halt_reason(),
        }

    @router.post("/answer")
    def answer(request: Request, given: Answer) -> dict[str, Any]:
        with _refusing():
            is_new = desk.answer(given.ticket, given.outcome, given.card, given.note)
        if given.halt:
            desk.store.halt(request.session["name"], given.note)
        return screen(request) | {"stored": is_new}

    @router.post("/write")
    def write(request: Request, given: Reply) -> dict[str, Any]:
        with _refusing():
            is_new = desk.write(given.ticket, given.text)
        return screen(request) | {"stored": is_new}

    @router.post("/undo")
    def undo(request: Request, given: Ticket) -> dict[str, Any]:
        desk.undo(given.ticket)
        return screen(request)

    @router.post("/name")
    def rename(request: Request, given: Name) -> dict[str, Any]:
        if project.logins:
            raise HTTPException(403, "your name is the one that you signed in with")
        if not (name := clean_name(given.name)):
            raise HTTPException(422, NAME_RULE)
        request.session["name"] = name
        return screen(request)

    return router


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except BadAnswer as error:
        raise HTTPException(422, str(error)) from None
