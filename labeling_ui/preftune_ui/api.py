"""The routes behind the banner and the cards. A vote and the next question share one round trip."""

from typing import Any

from fastapi import APIRouter, HTTPException, Request
from pydantic import BaseModel, Field

from preftune.labels.desk import Desk, Outcome
from preftune.labels.team import NAME_RULE, clean_name
from preftune_ui.rendering import render
from preftune_ui.visit import Anyone

MAX_NOTE = 1000
router = APIRouter(prefix="/api")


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
    ticket: str = Field(default="", max_length=64)  # of the question on screen


@router.get("/now")
def now(visit: Anyone) -> dict[str, Any]:
    project = visit.chosen
    return {
        "page": visit.page_id,
        "task": project and _task_name(project.desk),
        "banner": render("banner", visit=visit, now=project and project.now()),
    }


@router.get("/screen")
def screen(visit: Anyone) -> dict[str, Any]:
    """All that the Label tab shows. The routes below return it too."""
    project, desk = visit.project, visit.project.desk
    task, task_name, showing = desk.task, _task_name(desk), desk.question_for(visit.name)
    values = {"visit": visit, "config": project.config, "task": task, "progress": desk.progress()}
    return {
        "name": visit.name,
        "signed_in": bool(visit.site.team.logins),
        "task": task_name,
        "comparing": bool(task and task.is_comparison),
        "question": showing and {"ticket": showing.ticket, "cards": showing.cards},
        "draft": desk.draft(showing.ticket) if showing else "",
        "undo": desk.last_ticket(visit.name),
        "html": render("screen", showing=showing, **values),
    }


@router.post("/answer")
def answer(visit: Anyone, given: Answer) -> dict[str, Any]:
    (desk := visit.project.desk).require_holder(given.ticket, visit.name)
    is_new = desk.answer(given.ticket, given.outcome, given.card, given.note)
    if given.halt:
        desk.store.halt(visit.name, given.note)
    return screen(visit) | {"stored": is_new}


@router.post("/write")
def write(visit: Anyone, given: Reply) -> dict[str, Any]:
    (desk := visit.project.desk).require_holder(given.ticket, visit.name)
    is_new = desk.write(given.ticket, given.text)
    return screen(visit) | {"stored": is_new}


@router.post("/undo")
def undo(visit: Anyone, given: Ticket) -> dict[str, Any]:
    (desk := visit.project.desk).require_holder(given.ticket, visit.name)
    desk.undo(given.ticket)
    return screen(visit)


@router.post("/name")
def rename(visit: Anyone, request: Request, given: Name) -> dict[str, Any]:
    if visit.site.team.logins:
        raise HTTPException(403, "your name is the one that you signed in with")
    if not (name := clean_name(given.name)):
        raise HTTPException(422, NAME_RULE)
    visit.project.desk.hand_over(given.ticket, visit.name, name)
    request.session["name"] = visit.name = name
    return screen(visit)


def _task_name(desk: Desk) -> str:
    """A question on screen is withdrawn when this changes: at a halt, and when its round has ended."""
    return f"{task.pool} {task.total}" if (task := desk.task) and not desk.store.halt_reason() else ""
