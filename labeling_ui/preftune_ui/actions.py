"""What the tabs' forms do. A reply may tell the page what to say, to show, or where to go."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated
from urllib.parse import urlencode

from fastapi import APIRouter, Depends, Form, HTTPException, Request, UploadFile

from preftune.errors import PreftuneError
from preftune.labels import review
from preftune_ui.api import MAX_NOTE
from preftune_ui.project import Controls, Order, Project
from preftune_ui.rendering import render
from preftune_ui.visit import Anyone, Owner

# All that a page may set. They are numbers, so none names a file or a function.
SETTINGS = {
    "labels.total": "Answers to learn from",
    "labels.rounds": "Rounds of answering and tuning",
    "ppo.episodes": "Replies to practise on",
    "ppo.kl_target": "How far the model may move",
    "ppo.sameness_penalty": "Reward for variety",
    "sampling.max_tokens": "Longest reply, in tokens",
    "eval.comparisons": "Blind comparisons",
    "seed": "Seed",
}
router = APIRouter(prefix="/do")
Text = Annotated[str, Form()]
Number = Annotated[int, Form(ge=0, le=2**62)]
Reply = dict[str, str]


@router.post("/change-answer")
def change_answer(visit: Anyone, ticket: Text, choice: Text, text: Text = "") -> Reply:
    with _changing_answers(project := visit.project):
        project.desk.require_holder(ticket, visit.name)
        if not re.fullmatch(r"\d|write|all_bad", choice):
            raise HTTPException(422, "that is no choice")
        review.change(
            project.desk, ticket, int(choice) if choice.isdecimal() else {"write": text}.get(choice)
        )
    return {"say": "Changed"}


@router.post("/halt")
def halt(visit: Anyone, note: Annotated[str, Form(max_length=MAX_NOTE)] = "") -> Reply:
    visit.project.desk.store.halt(visit.name, note)
    return {"say": "Halted"}


@router.post("/try")
def try_prompt(visit: Anyone, prompt: Text) -> Reply:
    trial = visit.project.try_prompt(prompt.replace("\r\n", "\n"))
    return {"show": render("trial", trial=trial, config=visit.project.config)}


@router.post("/unhalt")
def unhalt(visit: Owner) -> Reply:
    visit.project.desk.store.unhalt()
    return {}


@router.post("/leave-out")
def leave_out(visit: Owner, name: Text, excluded: Annotated[bool, Form()]) -> Reply:
    with _changing_answers(project := visit.project):
        project.desk.store.set_excluded(name, excluded)
    return {}


@router.post("/lift-flag")
def lift_flag(visit: Owner, question: Number) -> Reply:
    with _changing_answers(project := visit.project):
        project.desk.store.lift_flags(question)
    return {}


@router.post("/import")
def import_answers(visit: Owner, file: UploadFile) -> Reply:
    with _changing_answers(project := visit.project), _saved(file.filename, file.file.read()) as path:
        return {"say": project.take_in(path)}


def _controls(visit: Owner) -> Controls:
    if not visit.project.controls:
        raise HTTPException(409, "a program is in charge of this run")
    return visit.project.controls


async def _settings(request: Request) -> dict[str, float]:
    given = await request.form()
    if unknown := given.keys() - SETTINGS.keys():
        raise HTTPException(422, f"{min(unknown)} cannot be set from a page")
    try:
        return {key: float(str(value)) for key, value in given.items()}
    except ValueError:
        raise HTTPException(422, "each setting must be a number") from None


Controlling = Annotated[Controls, Depends(_controls)]


@router.post("/go-on")
def go_on(controls: Controlling) -> Reply:
    controls.go_on()
    return {}


@router.post("/settings")
def change_settings(
    controls: Controlling, settings: Annotated[dict[str, float], Depends(_settings)]
) -> Reply:
    controls.change(settings)
    return {}


@router.post("/finish")
def finish(controls: Controlling) -> Reply:
    controls.finish()
    return {"say": "Tuning ends after this step"}


@router.post("/restore")
def restore(controls: Controlling, number: Number) -> Reply:
    controls.restore(number)
    return {}


@router.post("/start")
def start(
    visit: Owner,
    name: Text,
    kind: Text,
    taste: Annotated[str, Form(max_length=4 * MAX_NOTE)],
    answers: Number,
    file: UploadFile | None = None,
    pasted: Text = "",
    column: Text = "",
    model: Text = "",
) -> Reply:
    if not visit.site.home:
        raise HTTPException(409, "this app serves a single run")
    upload = (file.filename, file.file.read()) if file and file.filename else None
    if bool(upload) == bool(pasted.strip()):
        raise HTTPException(422, "either paste the prompts or choose a file")
    with _saved(*(upload or ("pasted.txt", pasted.encode()))) as path:
        taste = taste.replace("\r\n", "\n")
        visit.site.home.start(Order(name.strip(), kind, model, taste, answers, path, column))
    return {"go": f"?{urlencode({'run': name.strip()})}#Run"}


@contextmanager
def _changing_answers(project: Project) -> Iterator[None]:
    if project.now().uses_answers:
        raise HTTPException(
            409, "the answers are in use, and can be changed when the model has been compared"
        )
    yield
    project.follow_answers()


@contextmanager
def _saved(name: str | None, content: bytes) -> Iterator[Path]:
    """An upload, under its own name less anything that could make that a path."""
    with TemporaryDirectory() as scratch:
        path = Path(scratch, re.sub(r"[^\w.-]", "_", name or "")[-60:].lstrip(".") or "upload")
        path.write_bytes(content)
        try:
            yield path
        except PreftuneError as error:
            raise PreftuneError(str(error).replace(scratch + os.sep, "")) from None
